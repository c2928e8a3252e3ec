"""Read any supported file as chunks of `Readings`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

import numpy as np

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import checked_name, listed
from flower_ppfl.records.reading.delimited import DelimitedFile, Progress
from flower_ppfl.records.reading.layout import find_layout
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.reading.rigs import read_cwru, seu_label, seu_layout
from flower_ppfl.records.reading.table import CsvReader
from flower_ppfl.records.readings import Readings

FilePath = str | os.PathLike[str]

_SAMPLE_ROWS = 300


def read_file(path: FilePath, options: ReadOptions | None = None) -> Iterator[Readings]:
    """Read a CSV file, a CWRU ``.mat`` recording or a Southeast University file, in chunks.

    Raises
    ------
    DataError
        At the first thing that cannot be read, naming the file and the line.
    """
    with naming(path):
        yield from chunks(Path(path), options or ReadOptions())


def read_whole(path: FilePath, options: ReadOptions | None = None) -> Readings:
    """Read a file into memory, as `read_file` does in chunks."""
    first, *later = read_file(path, options)
    return first.joined(later)


@contextmanager
def naming(source: FilePath | Readings) -> Iterator[None]:
    """Put the file's name before any complaint about its data."""
    try:
        yield
    except DataError as error:
        if isinstance(source, Readings):
            raise
        raise DataError(f"{source}: {error}") from None


def chunks(
    path: Path, options: ReadOptions, progress: Progress | None = None
) -> Iterator[Readings]:
    """Do the work of `read_file`, for callers that name the file in errors themselves."""
    if path.suffix.casefold() == ".mat":
        recording = read_cwru(path)
        if options.signals:
            recording = recording.select(options.signals)
        yield _described(recording, options.source, options.label)
        return
    # Bytes that are not text matter only in a name that we keep, which is checked.
    file = DelimitedFile(path, options.encoding or "utf-8-sig", errors="surrogateescape")
    sample = list(islice(file.rows(), _SAMPLE_ROWS))
    source, label = options.source, options.label
    if layout := seu_layout(sample, options.signals):
        source, label = source or path.stem, label or seu_label(path)
    else:
        layout = find_layout(
            sample,
            signals=options.signals,
            time_column=options.time_column,
            label_column=options.label_column,
        )
    if label and layout.label is not None:
        raise DataError("the file has a label column. Leave out --label.")
    if not layout.time and not source:
        raise DataError(
            f"none of the columns {listed(layout.names)} holds times. Name one with --time-column, "
            "or name this recording with --source so that its rows are known by position."
        )
    for readings in CsvReader(file, layout, options).chunks(progress):
        yield _described(readings, source, label)


def _described(readings: Readings, source: str | None, label: str | None) -> Readings:
    if source:
        readings = readings.replaced(source=checked_name(source, "source"))
    if label:
        labels = np.full(len(readings), checked_name(label, "label"), dtype=object)
        readings = readings.replaced(labels=labels, labelled_whole=True)
    return readings
