"""Keeps apart the devices and the tags that share a file, and puts rows in order."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import folded, listed, quoted
from flower_ppfl.records.reading.description import Description
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.readings import MAX_SIGNALS, UNENDED, Readings

#: A row's device and tag. Each is empty if the file has no such column.
Series = tuple[str, str]

_CHUNK_CELLS = 32_768
_MISSING = np.float64("nan").tobytes()


@dataclass(frozen=True)
class Chunk:
    """Rows in the order of the file."""

    readings: Readings
    series: Sequence[Series] | None


class _Row(NamedTuple):
    time: int
    device: str
    #: The column of its tag, or 0.
    column: int
    line: int
    doubt: int
    label: str | None
    data: bytes


class MixtureCheck:
    """Refuses a column that tells devices or tags apart, unless the options say that it does.

    A column with a ``telling`` name may have one value. Any other may change now and then, as a
    shift does, but its values may not take turns, nor cover the same times.
    """

    def __init__(self, name: str, *, telling: bool) -> None:
        self._name, self._telling = name, telling
        self._last: dict[Series | None, tuple[str, int, int]] = {}

    def check(self, cells: Sequence[str], chunk: Chunk, lines: Sequence[int]) -> None:
        readings = chunk.readings
        times = readings.positions if readings.times is None else readings.times.view(np.int64)
        seen, returns = set(), 0
        rows = zip(map(folded, cells), times.tolist(), chunk.series or repeat(None), strict=False)
        for row, (value, time, series) in enumerate(rows):
            if not value:
                continue
            before, then, direction = self._last.get(series, (value, time, 0))
            step = time - then
            if value != before:
                returns += (series, value) in seen
                if self._telling or not step or step * direction < 0 or returns * 10 >= len(cells):
                    self._last.pop(series)
                    raise DataError(
                        f"line {lines[row]}: a second device or signal, {quoted(cells[row])}, "
                        f"appears in the column {quoted(self._name)}. Name that column with "
                        "--device-column or --tag-column. If it is neither, name it with "
                        "--label-column or --ignore."
                    )
            seen.add((series, value))
            self._last[series] = value, time, step or direction


class Arranger:
    """Gives each device its own `Readings`, with a signal for each tag and a row for each time.

    Tags and ``duplicates`` need the rows sorted. They wait in a temporary SQLite file, which has
    no name and keeps memory flat.
    """

    def __init__(self, options: ReadOptions, description: Description) -> None:
        self._options, self._description = options, description
        self._counts: defaultdict[str, int] = defaultdict(int)
        self._wanted = {folded(name): name for name in options.signals or ()}
        #: For each device, the column of each of its tags.
        self._tags: dict[str, dict[str, int]] = {}
        self._found: set[str] = set()
        self._waiting: sqlite3.Connection | None = None
        self._model: Readings | None = None
        #: The time for which a logger may have further tags to write.
        self._open_time: int | None = None

    def close(self) -> None:
        if self._waiting:
            self._waiting.close()

    def add(self, chunk: Chunk) -> Iterator[Readings]:
        """Take the next rows, and yield them unless they must wait for `finish`."""
        readings, options = chunk.readings, self._options
        if readings.times is not None and (options.tag_column or options.duplicates):
            self._keep(chunk)
        elif chunk.series is None:
            yield self._of("", readings)
        else:
            rows = defaultdict(list)
            for row, (device, _) in enumerate(chunk.series):
                rows[device].append(row)
            yield from (self._of(name, readings[np.array(own)]) for name, own in rows.items())

    def finish(self, *, growing: bool = False) -> Iterator[Readings]:
        """Yield what waits. In a ``growing`` file, the newest time waits until it has every tag."""
        absent = [name for key, name in self._wanted.items() if key not in self._found]
        if self._options.tag_column and absent and not growing:
            raise DataError(f"no row has the tag {listed(absent)}. Check the signals' names.")
        if self._waiting is None:
            return
        newest, tags = self._waiting.execute(
            "SELECT time, count(DISTINCT tag) FROM rows WHERE time = (SELECT max(time) FROM rows)"
        ).fetchone()
        if newest is None:
            return
        if growing and self._options.tag_column and tags < len(self._wanted):
            newest -= 1
        self._open_time = None if growing or self._options.finished else newest
        query = "SELECT * FROM rows WHERE time <= ? ORDER BY time, device, rowid"
        done: defaultdict[str, list[_Row]] = defaultdict(list)
        cells = 0
        try:
            ordered = map(_Row._make, self._waiting.execute(query, [newest]))
            for (_, device), rows in groupby(ordered, itemgetter(0, 1)):
                done[device].append(merged := self._merged(device, rows))
                cells += 4 + len(merged.data) // 8
                if cells > _CHUNK_CELLS:
                    yield from (self._built(*item) for item in done.items())
                    done, cells = defaultdict(list), 0
        except DataError:
            self._waiting.execute("DELETE FROM rows")
            raise
        self._waiting.execute("DELETE FROM rows WHERE time <= ?", [newest])
        yield from (self._built(*item) for item in done.items())

    def _of(self, device: str, readings: Readings) -> Readings:
        first = self._counts[device]
        self._counts[device] += len(readings)
        positions = np.arange(first, first + len(readings))
        return readings.replaced(device=device or None, positions=positions)

    def _keep(self, chunk: Chunk) -> None:
        readings = self._model = chunk.readings
        if self._waiting is None:
            self._waiting = sqlite3.connect("")
            self._waiting.execute("CREATE TABLE rows (time, device, tag, line, doubt, label, data)")
        series = chunk.series or [("", "")] * len(readings)
        columns = {pair: self._column(*pair) for pair in dict.fromkeys(series)}
        assert readings.lines is not None
        rows = zip(
            readings.keys()[1].tolist(),
            (device for device, _ in series),
            map(columns.get, series),
            readings.lines.tolist(),
            readings.doubt.tolist(),
            readings.labels.tolist(),
            map(np.ndarray.tobytes, readings.values),
            strict=True,
        )
        try:
            self._waiting.executemany("INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)", rows)
        except sqlite3.OperationalError as error:
            raise OSError(f"The rows cannot be sorted ({error}). Free space in TMPDIR.") from None

    def _column(self, device: str, tag: str) -> int:
        if not tag:
            return 0
        if device not in self._tags:
            self._tags[device] = {name: c for c, name in enumerate(self._wanted.values())}
        columns = self._tags[device]
        if self._wanted:
            self._found.add(folded(tag))
            return columns[self._wanted[folded(tag)]]
        if len(columns) == MAX_SIGNALS and tag not in columns:
            raise DataError(f"there are over {MAX_SIGNALS:,} tags. Choose some with --signals.")
        return columns.setdefault(tag, len(columns))

    def _merged(self, device: str, rows: Iterable[_Row]) -> _Row:
        """Make one row of a device's rows with one time."""
        keep = self._options.duplicates
        chosen: dict[int, _Row] = {}
        labelled = None
        for row in rows:
            earlier = chosen.setdefault(row.column, row)
            other = earlier if row.data != earlier.data else None
            if labelled and row.label not in (None, labelled.label):
                other = labelled
            if other and not keep:
                raise DataError(
                    f"line {row.line}: the time repeats that of line {other.line}, with another "
                    "reading or label. Give --duplicates first or last, or --device-column."
                )
            if earlier is not row:
                self._description.skip(1, "whose time repeats")
            if keep == "last":
                chosen[row.column] = row
            if row.label and (keep == "last" or not labelled):
                labelled = row
        if not self._tags:
            return chosen[0]
        data = [_MISSING] * len(self._tags[device])
        for column, row in chosen.items():
            data[column] = row.data
        doubt = max(row.doubt for row in chosen.values())
        if row.time == self._open_time and len(chosen) < len(data):
            doubt = max(doubt, UNENDED)
        return row._replace(doubt=doubt, label=labelled and labelled.label, data=b"".join(data))

    def _built(self, device: str, rows: list[_Row]) -> Readings:
        assert self._model is not None
        times, _, _, lines, doubt, labels, data = zip(*rows, strict=True)
        readings = self._model.replaced(
            signals=tuple(self._tags[device]) if self._tags else self._model.signals,
            values=np.frombuffer(b"".join(data)).reshape(len(rows), -1),
            times=np.array(times, dtype="datetime64[us]"),
            labels=np.array(labels, dtype=object),
            lines=np.array(lines, dtype=np.int64),
            doubt=np.array(doubt, dtype=np.int8),
        )
        return self._of(device, readings)
