"""What a file does not say about itself, as a caller gives it and as the config holds it."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from typing import Annotated, Literal
from zoneinfo import ZoneInfo

from pydantic import BeforeValidator, PlainValidator, StrictBool

from flower_ppfl.records.settings import ConfigTable
from flower_ppfl.records.times import microseconds

DateOrder = Literal["dmy", "mdy", "ymd"]
DecimalMark = Literal[".", ","]
TimeUnit = Literal["ns", "us", "ms", "s", "min", "h", "d", "excel"]
Duplicates = Literal["first", "last"]

DECIMAL_MARKS: dict[str, DecimalMark] = {"point": ".", "comma": ","}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What a file does not say about itself. None leaves it to the config, or to the file.

    Parameters
    ----------
    signals
        The columns to read; by default, all that hold numbers.
    ignore
        Columns to leave out.
    time_column, label_column
        The names of these columns, if they are not recognised. ``"Date,Time"`` joins two.
    tag_column
        The column that names the signal of each row's one value.
    device_column
        The column that names the device of each row.
    machine_column
        The column that names the machine of each row.
    machine
        The machine that the file is from. With ``machine_column``, the only one to read.
    quality_column, good
        A column that flags readings, if it is not recognised, and the flags that mean good.
        A reading with another flag is missing.
    label
        One label for the whole file.
    source
        The name by which a file without times is recognised when it comes again.
    start
        When a file without times, or with elapsed times, begins.
    timezone
        The zone of times that have no offset; by default the one in the header, or UTC.
    time_format
        How times are written, in the codes of ``datetime.strptime``.
    time_unit
        The unit of times that are numbers; ``"excel"`` is a spreadsheet's day number.
    date_order
        ``"dmy"``, ``"mdy"`` or ``"ymd"``, where the dates themselves leave it open.
    decimal
        ``"."`` or ``","``, where the numbers themselves leave it open.
    missing
        Words and numbers that stand for a missing reading.
    drop_missing
        Leave out the rows or windows that lack a reading, instead of refusing the file.
    duplicates
        Sort the rows by time, and keep the ``"first"`` or the ``"last"`` of those with one time.
    encoding
        The text encoding; by default UTF-8.
    sheet
        The sheet of a workbook that has several.
    finished
        Nothing is writing the file, so its last line is whole even without a line end.
    """

    signals: Sequence[str] | None = None
    ignore: Sequence[str] | None = None
    time_column: str | None = None
    label_column: str | None = None
    tag_column: str | None = None
    device_column: str | None = None
    machine_column: str | None = None
    quality_column: str | None = None
    good: Sequence[str] | None = None
    machine: str | None = None
    label: str | None = None
    source: str | None = None
    start: datetime | None = None
    timezone: tzinfo | None = None
    time_format: str | None = None
    time_unit: TimeUnit | None = None
    date_order: DateOrder | None = None
    decimal: DecimalMark | None = None
    missing: Sequence[str | float] | None = None
    drop_missing: bool | None = None
    duplicates: Duplicates | None = None
    encoding: str | None = None
    sheet: str | None = None
    finished: bool | None = None
    #: The options that the config supplied. They are meant for files in general, so a header's own
    #: zone comes first, and a label column or an ignored one may be absent.
    from_config: frozenset[str] = frozenset()
    #: The config's classes. A column of "good" and "bad" holds labels if these are classes.
    classes: tuple[str, ...] = ()

    @property
    def start_time(self) -> int | None:
        if self.start is None:
            return None
        return microseconds(self.start.replace(tzinfo=self.start.tzinfo or self.timezone))


def time_zone(name: object) -> tzinfo:
    try:
        return ZoneInfo(str(name))
    except (KeyError, ValueError, OSError):
        raise ValueError("name a zone like Europe/Berlin") from None


class ReadingSettings(ConfigTable):
    """The ``[reading]`` table: the options that hold for all of a factory's files."""

    ignore: tuple[str, ...] | None = None
    time_column: str | None = None
    label_column: str | None = None
    tag_column: str | None = None
    device_column: str | None = None
    machine_column: str | None = None
    quality_column: str | None = None
    good: tuple[str, ...] | None = None
    timezone: Annotated[tzinfo | None, PlainValidator(time_zone)] = None
    time_format: str | None = None
    time_unit: TimeUnit | None = None
    date_order: DateOrder | None = None
    decimal: Annotated[
        DecimalMark | None, BeforeValidator(lambda word: DECIMAL_MARKS.get(str(word), word))
    ] = None
    missing: tuple[str, ...] | None = None
    drop_missing: StrictBool | None = None
    duplicates: Duplicates | None = None
    encoding: str | None = None
    sheet: str | None = None
    finished: StrictBool | None = None
