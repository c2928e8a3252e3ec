"""Keeps a log from being noised again under other times.

A noised reading is known by its time alone, since a digest of its values would give them away.
So the store remembers how each file's times were read, and refuses to read them in another way.
"""

from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from sqlalchemy import select

from flower_ppfl.errors import DataError
from flower_ppfl.records import schema
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.times import EARLIEST, LATEST, as_datetime
from flower_ppfl.records.writer import Writer

_TIME_OPTIONS = (
    "source",
    "time_column",
    "start",
    "timezone",
    "time_format",
    "time_unit",
    "date_order",
)
_TWICE = "and under other times its readings would be noised twice"


@dataclass
class FileClock:
    """How one file's times are read for one device."""

    #: Tells the file from any other, and from its own later states.
    file: str = ""
    options: str = ""
    zone: str = ""
    earliest: int = LATEST
    latest: int = EARLIEST

    @classmethod
    def of(cls, path: Path | None, options: ReadOptions | None) -> "FileClock":
        if path is None:
            return cls()
        given = ((name.replace("_", "-"), getattr(options, name, None)) for name in _TIME_OPTIONS)
        stat = path.stat()
        return cls(
            f"{stat.st_dev}:{stat.st_ino}:{stat.st_mtime_ns}",
            " ".join(f"--{name} {value}" for name, value in given if value is not None),
        )

    def require_same_options(self, writer: Writer) -> None:
        table = schema.files.c
        query = select(table.options).where(table.device == writer.device, table.file == self.file)
        for (earlier,) in writer.select(schema.files, query) if self.file else ():
            if earlier != self.options:
                raise DataError(
                    f"this file was ingested with {earlier or 'no option for its times'}, "
                    f"{_TWICE}. Read it as before, or into a new --db, which the ledger charges."
                )

    def extend(self, readings: Readings) -> None:
        """Note that these rows are taken to be noised."""
        if local := _local_range(readings):
            self.zone = str(readings.zone)
            self.earliest, self.latest = min(self.earliest, local[0]), max(self.latest, local[1])

    def save(self, writer: Writer) -> None:
        if self.file or self.zone:
            writer.connection.execute(
                schema.files.insert(), {"device": writer.device, **vars(self)}
            )


def require_same_zone(writer: Writer, readings: Readings) -> None:
    """Refuse clock times that were noised in another zone, from whichever file."""
    if (local := _local_range(readings)) is None:
        return
    table = schema.files.c
    query = select(table.zone).where(
        table.device == writer.device,
        table.latest >= local[0],
        table.earliest <= local[1],
        table.zone != str(readings.zone),
    )
    for (zone,) in writer.select(schema.files, query.limit(1)):
        raise DataError(
            f"a log of the device {writer.device!r} with these clock times was ingested in the "
            f"time zone {zone}, {_TWICE}. Give that --timezone, or a new --db, which the ledger "
            "charges."
        )


def _local_range(readings: Readings) -> tuple[int, int] | None:
    if readings.zone is None or readings.times is None:
        return None
    times = [int(readings.keys()[1].min()), int(readings.keys()[1].max())]
    offsets = (as_datetime(time).astimezone(readings.zone).utcoffset() for time in times)
    ends = [
        time + (offset or timedelta()) // timedelta.resolution
        for time, offset in zip(times, offsets, strict=True)
    ]
    return min(ends), max(ends)
