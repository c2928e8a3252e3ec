"""Keeps a reading from being noised again under another time, machine or set of steps.

A noised reading is known by its machine and time alone, since a digest of its values would give
them away. So the store remembers how each file was read, and refuses to read it in another way.
"""

from dataclasses import dataclass
from datetime import timedelta
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from sqlalchemy import Select, bindparam, select

from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import schema
from flower_ppfl.records.names import folded
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.readings import Readings
from flower_ppfl.records.schema import Tables
from flower_ppfl.records.store import parse_readings
from flower_ppfl.records.times import DAY, EARLIEST, LATEST, as_datetime
from flower_ppfl.records.writer import Writer

_OPTIONS = (
    "source",
    "time_column",
    "start",
    "timezone",
    "time_format",
    "time_unit",
    "date_order",
    "machine_column",
)
_TWICE = "so its readings would be noised twice"
_NEW_DB = "a new --db, which the ledger charges"


@dataclass(frozen=True)
class NoisedFile:
    """A file, and the options that say when and where its readings were taken."""

    #: Tells the file from any other, and from its own later states. Empty if there is no file.
    file: str = ""
    options: str = ""

    @classmethod
    def of(cls, path: Path | None, options: ReadOptions) -> Self:
        if path is None:
            return cls()
        given = {name.replace("_", "-"): getattr(options, name) for name in _OPTIONS}
        if options.machine and not options.machine_column:
            given["machine"] = options.machine.casefold()
        stat = path.stat()
        return cls(
            f"{stat.st_dev}:{stat.st_ino}:{stat.st_mtime_ns}",
            " ".join(f"--{name} {value}" for name, value in given.items() if value is not None),
        )

    def remember(self, writer: Writer, readings: Readings) -> None:
        """Note that these rows of it are taken to be noised."""
        local, table = _local_range(readings), schema.files
        if not self.file and not local:
            return
        earliest, latest = local or (LATEST, EARLIEST)
        fields = {**vars(self), "zone": str(readings.zone) if local else ""}
        query = writer.own(table, "id", "earliest", "latest").filter_by(**fields)
        if not self.file:  # A stream gets one row for as long as it runs on.
            query = query.where(table.c.latest.between(earliest - DAY, latest))
        if row := writer.connection.execute(query.limit(1)).first():
            ends = {"earliest": min(earliest, row.earliest), "latest": max(latest, row.latest)}
            writer.connection.execute(table.update().filter_by(id=row.id).values(ends))
        else:
            owner = {"machine": writer.machine, "device": writer.device}
            writer.connection.execute(
                table.insert().values(earliest=earliest, latest=latest, **owner, **fields)
            )


def require_not_noised(writer: Writer, readings: Readings, file: NoisedFile) -> None:
    """Refuse readings that may be in a noised record which their key would not find."""
    if not writer.feed.checked:
        _require_same_steps(writer)
        _require_same_options(writer, file)
        writer.feed.checked = True
    _require_same_zone(writer, readings)
    _require_same_naming(writer, readings)
    if readings.misread:
        _require_none_misread(writer, readings.keys()[1], readings.misread)


def _require_same_steps(writer: Writer) -> None:
    device = writer.feed.device

    def first_record(tables: Tables) -> Select[Any]:
        query = writer.own(tables.records, "id", "readings")
        return query.where(tables.records.c.noised == 1).limit(1)

    def origins(tables: Tables) -> Select[Any]:
        return writer.own(tables.origins, "steps", "sample_rate").filter_by(noised=1)

    others = [device.other_steps(*origin) for origin in writer.select(origins)]
    for record in writer.select(first_record):
        stored = parse_readings(record.id, record.readings)
        if {*map(folded, stored)}.isdisjoint(map(folded, device.outputs)):
            others.append("with other signals or steps than the config has now")
    for other in filter(None, others):
        raise ConfigError(
            f"The device {device.name!r} has noised records that were made {other}, {_TWICE}. "
            f"Restore the config, or use {_NEW_DB}."
        )


def _require_same_options(writer: Writer, file: NoisedFile) -> None:
    def earlier(tables: Tables) -> Select[Any]:
        table = tables.files.c
        query = select(table.options).where(table.device == writer.device, table.file == file.file)
        return query.where(table.options != file.options).limit(1)

    for (options,) in writer.select(earlier) if file.file else ():
        raise DataError(
            f"this file was ingested with {options or 'no option for its times or machine'}, "
            f"{_TWICE}. Read it as before, or into {_NEW_DB}."
        )


def _require_same_zone(writer: Writer, readings: Readings) -> None:
    """Refuse clock times that were noised in another zone, from whichever file."""
    if (local := _local_range(readings)) is None:
        return

    def other_zone(tables: Tables) -> Select[Any]:
        table = tables.files.c
        overlapping = table.latest >= local[0], table.earliest <= local[1]
        query = writer.own(tables.files, "zone").where(*overlapping)
        return query.where(table.zone != str(readings.zone)).limit(1)

    for (zone,) in writer.select(other_zone):
        raise DataError(
            f"a log of the device {writer.device!r} with these clock times was ingested in the "
            f"time zone {zone}, {_TWICE}. Give that --timezone, or {_NEW_DB}."
        )


def _require_none_misread(writer: Writer, keys: Any, shift: tuple[int, int]) -> None:
    """Refuse rows that release 0.2 may have noised under other times."""

    def earlier(tables: Tables) -> Select[Any]:
        table = tables.records.c
        near = table.position.between(int(keys.min()) + shift[0], int(keys.max()) + shift[1])
        query = select(table.id).where(table.machine == "", table.device == writer.device, near)
        return query.where(table.source == "", table.noised == 1, table.origin == 0).limit(1)

    if writer.select(earlier):
        raise DataError(
            "an earlier release noised this log without its milliseconds or in the wrong century, "
            f"{_TWICE}. Give only later readings, or use {_NEW_DB}."
        )


def _require_same_naming(writer: Writer, readings: Readings) -> None:
    """The unnamed machine may be any of the named ones, so their times must not overlap."""
    source, keys = readings.keys()
    last = int((keys if readings.ends is None else readings.ends).max())
    query = partial(_named_otherwise, named=bool(writer.machine))
    for (machine,) in writer.select(query, source=source, first=int(keys.min()), last=last):
        earlier = f"with --machine {machine}" if machine else "without --machine"
        raise DataError(
            f"a log of these times was noised {earlier}. This may be the same machine, {_TWICE}. "
            f"Read it as before, give only later readings, or use {_NEW_DB}."
        )


@cache
def _named_otherwise(tables: Tables, *, named: bool) -> Select[Any]:
    """Find the unnamed machine, or else a named one, among the noised readings of a range."""
    others = select(tables.origins.c.machine).where(tables.origins.c.machine != "")

    def first(table: Any, *conditions: Any) -> Select[Any]:
        query = select(table.machine).where(
            table.machine == "" if named else table.machine.in_(others),
            table.device == bindparam("device"),
            table.source == bindparam("source"),
            table.position.between(bindparam("first"), bindparam("last")),
            *conditions,
        )
        return select(query.limit(1).subquery())

    records = tables.records.c
    return select(first(records, records.noised == 1).union(first(tables.members.c)).subquery())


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
