"""Read any supported file, or a data frame, as chunks of `Readings`."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import checked_name, counted, listed, quoted
from flower_ppfl.records.reading.delimited import DelimitedFile
from flower_ppfl.records.reading.description import Description
from flower_ppfl.records.reading.formats import ArrowTable, DataFrame, JsonLines, Workbook
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.reading.reader import Reader
from flower_ppfl.records.reading.rigs import labview_rows, read_cwru, seu_label, seu_roles
from flower_ppfl.records.reading.roles import find_roles
from flower_ppfl.records.reading.series import Arranger
from flower_ppfl.records.reading.table import (
    CellTable,
    CutRowError,
    NoRowsError,
    Progress,
    Row,
    TextFile,
    Unended,
)
from flower_ppfl.records.readings import Readings

FilePath = str | os.PathLike[str]
Source = FilePath | DataFrame | Readings

_JSON_LINES, _WORKBOOKS, _PARQUET = (
    (".jsonl", ".ndjson", ".json"),
    (".xlsx", ".xlsm"),
    (".parquet", ".pq"),
)
#: The endings of the files that are not read line by line as they grow.
READ_WHOLE = (*_WORKBOOKS, *_PARQUET, ".mat", ".gz")
#: The usual endings of sensor files. A file with any other is read as CSV.
SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".log", ".lvm", ".jsonl", ".ndjson", *READ_WHOLE)

_NOT_READ = {
    "this kind of workbook": ".xls .xlsb .ods",
    "an archive": ".zip .7z .tar .tgz .rar .bz2 .xz .zst",
    "a database": ".db .sqlite .sqlite3 .mdb .accdb .dbf .duckdb",
    "Arrow": ".feather .arrow",
    "audio": ".wav .flac",
    "Avro": ".avro",
    "HDF5": ".h5 .hdf .hdf5 .nc",
    "MDF": ".mdf .mf4",
    "NumPy's format": ".npy .npz",
    "a pickle": ".pkl .pickle",
    "TDMS": ".tdms",
    "XML": ".xml",
}
_SAMPLE_ROWS = 300


def read_file(path: FilePath | DataFrame, options: ReadOptions | None = None) -> Iterator[Readings]:
    """Read a file or a data frame in chunks. Each chunk is one machine's and one device's.

    Raises
    ------
    DataError
        At the first thing that cannot be read, naming the file and the line.
    """
    description = Description()
    with naming(path):
        yield from chunks(path, options or ReadOptions(), description=description)
    description.warn()


def read_whole(path: FilePath | DataFrame, options: ReadOptions | None = None) -> Readings:
    """Read one machine's and device's readings into memory, as `read_file` does in chunks."""
    first, *later = read_file(path, options)
    if any((one.machine, one.device) != (first.machine, first.device) for one in later):
        raise DataError("There are several machines or devices. read_file keeps them apart.")
    return first.joined(later)


@contextmanager
def naming(source: Source) -> Iterator[None]:
    """Put the file's name before any complaint about its data."""
    try:
        yield
    except DataError as error:
        if not isinstance(source, str | os.PathLike):
            raise
        raise DataError(f"{source}: {error}") from None


def chunks(
    source: Source,
    options: ReadOptions,
    progress: Progress | None = None,
    description: Description | None = None,
) -> Iterator[Readings]:
    """Do the work of `read_file`, for callers that name the file in errors themselves."""
    description = description or Description()
    if isinstance(source, Readings):
        description.rows += len(source)
        yield described(source, ReadOptions(machine=options.machine))
        return
    for readings in _chunks(source, options, progress, description):
        description.add(readings)
        yield readings
    require_rows(description)


def require_rows(description: Description) -> None:
    if not description.rows:
        skipped = (f"{counted(n, 'row')} {why}" for why, n in description.skipped.items())
        but = f" but {' and '.join(skipped)}" if description.skipped else ""
        raise NoRowsError(description.held_back or f"there are no rows of readings{but}.")


def open_reader(
    source: Path | DataFrame | CellTable,
    options: ReadOptions,
    description: Description,
    *,
    growing: bool = False,
) -> tuple[Reader, ReadOptions]:
    """Find the columns' roles. The options come back with what the format says about the file."""
    table = source if isinstance(source, CellTable) else _table(source, options)
    sample: list[Row] = []
    try:
        for row in islice(table.rows(), _SAMPLE_ROWS):
            if not (growing and isinstance(row[1], Unended)):
                sample.append(row)
    except CutRowError:
        if not sample and not growing:
            raise
    if isinstance(source, Path) and (roles := seu_roles(sample, options.signals)):
        label = options.label or seu_label(source)
        options = replace(options, source=options.source or source.stem, label=label)
    else:
        roles = find_roles(labview_rows(sample), options, headed=table.headed)
    if options.label and roles.label is not None:
        raise DataError("the file has a label column. Leave out --label.")
    if not roles.time and (not options.source or roles.tag is not None):
        raise DataError(
            f"none of the columns {listed(roles.names)} holds times. Name one with --time-column, "
            "or name this recording with --source so that its rows are known by position."
        )
    used = {*roles.time, *roles.signals, *(flags.column for flags in roles.flags)}
    named = used | {roles.milliseconds, roles.label, roles.machine, roles.device, roles.tag}
    description.flags = [flags.name for flags in roles.flags]
    description.left_out = [name for c, name in enumerate(roles.names) if name and c not in named]
    description.text = [roles.names[c] for c in roles.text]
    description.skip(roles.unit_rows, "of units")
    if roles.label is not None:
        description.label = quoted(roles.names[roles.label])
    return Reader(table, roles, options, description), options


def described(readings: Readings, options: ReadOptions) -> Readings:
    """Add the machine, the source and the label that the options give."""
    if options.machine:
        readings = readings.replaced(machine=checked_name(options.machine, "machine name"))
    if options.source:
        readings = readings.replaced(source=checked_name(options.source, "source"))
    if options.label:
        labels = np.full(len(readings), checked_name(options.label, "label"), dtype=object)
        readings = readings.replaced(labels=labels, labelled_whole=True)
    return readings


def _chunks(
    source: FilePath | DataFrame,
    options: ReadOptions,
    progress: Progress | None,
    description: Description,
) -> Iterator[Readings]:
    origin = source if isinstance(source, DataFrame) else Path(source)
    if isinstance(origin, Path) and origin.suffix.casefold() == ".mat":
        recording = read_cwru(origin)
        yield described(recording.select(options.signals or recording.signals), options)
        return
    reader, options = open_reader(origin, options, description)
    if not isinstance(reader.table, TextFile):
        options = replace(options, finished=True)
    with closing(Arranger(options, description)) as arranger:
        for chunk in reader.chunks(progress):
            yield from (described(readings, options) for readings in arranger.add(chunk))
        yield from (described(readings, options) for readings in arranger.finish())


def _table(source: Path | DataFrame, options: ReadOptions) -> CellTable:
    if not isinstance(source, Path):
        return ArrowTable(source)
    name = source.name.casefold()
    if name.endswith(_PARQUET):
        return ArrowTable(source)
    if name.endswith(_WORKBOOKS):
        return Workbook(source, options.sheet)
    for format_name, suffixes in _NOT_READ.items():
        if source.suffix.casefold() in suffixes.split():
            raise DataError(
                f"{format_name} ({source.suffix}) is not read. Save the table as CSV, xlsx or "
                "Parquet, or pipe its CSV into flower-ppfl ingest -"
            )
    kind = JsonLines if name.removesuffix(".gz").endswith(_JSON_LINES) else DelimitedFile
    # Bytes that are not text matter only in a name that we keep, which is checked.
    return kind(source, options.encoding or "utf-8-sig", "surrogateescape")
