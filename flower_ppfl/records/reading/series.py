"""Keeps apart the machines, devices and tags that share a file, and puts rows in order."""

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, repeat
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from flower_ppfl.errors import DataError
from flower_ppfl.records.names import folded, listed, quoted
from flower_ppfl.records.reading.description import Description
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.readings import MAX_SIGNALS, UNENDED, Readings

#: A row's machine, device and tag. Each is empty if the file has no such column.
Series = tuple[str, str, str]
#: A machine and a device.
_Owner = tuple[str, str]

_CHUNK_CELLS = 32_768
_INSERT = "INSERT INTO rows VALUES (?, ?, ?, ?, ?, ?, ?)"
_MISSING = np.float64("nan").tobytes()


@dataclass(frozen=True)
class Chunk:
    """Rows in the order of the file."""

    readings: Readings
    series: Sequence[Series] | None


class _Row(NamedTuple):
    time: int
    #: Its owner's number.
    owner: int
    #: The column of its tag, or 0.
    column: int
    line: int
    doubt: int
    label: str | None
    data: bytes


class MixtureCheck:
    """Refuses a column that tells machines or tags apart, unless the options say that it does.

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
        values = (cell.strip().casefold() for cell in cells)
        rows = zip(values, times.tolist(), chunk.series or repeat(None), strict=False)
        numbered = list(enumerate(rows))
        if chunk.series is None and len(set(cells)) == 1:
            del numbered[1:-2]  # Only a change matters, and the step before it.
        for row, (value, time, series) in numbered:
            if not value:
                continue
            before, then, direction = self._last.get(series, (value, time, 0))
            step = time - then
            if value != before:
                returns += (series, value) in seen
                if self._telling or not step or step * direction < 0 or returns * 10 >= len(cells):
                    self._last.pop(series)
                    raise DataError(
                        f"line {lines[row]}: a second machine or signal, {quoted(cells[row])}, "
                        f"appears in the column {quoted(self._name)}. Name that column with "
                        "--machine-column, --device-column or --tag-column. Otherwise "
                        "name it with --label-column or --ignore."
                    )
            seen.add((series, value))
            self._last[series] = value, time, step or direction


class Arranger:
    """Gives each machine's device its own `Readings`: a signal for each tag, a row for each time.

    Tags and ``duplicates`` need the rows sorted. They wait in a temporary SQLite file, which has
    no name and keeps memory flat.
    """

    def __init__(self, options: ReadOptions, description: Description) -> None:
        self._options, self._description = options, description
        self._owners: dict[_Owner, int] = {}
        self._names: list[_Owner] = []
        self._counts: defaultdict[int, int] = defaultdict(int)
        self._wanted = {folded(name): name for name in options.signals or ()}
        #: For each owner, the column of each of its tags.
        self._tags: dict[int, dict[str, int]] = {}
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
            yield self._of(self._owner("", ""), readings)
        else:
            numbers = {one: self._owner(*one[:2]) for one in dict.fromkeys(chunk.series)}
            owners = np.array(list(map(numbers.__getitem__, chunk.series)))
            order = np.argsort(owners, kind="stable")
            for rows in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
                yield self._of(int(owners[rows[0]]), readings[rows])

    def finish(self, *, growing: bool = False) -> Iterator[Readings]:
        """Yield what waits. In a ``growing`` file, the newest time waits until it has every tag."""
        absent = [name for key, name in self._wanted.items() if key not in self._found]
        if self._options.tag_column and absent and not growing:
            raise DataError(f"no row has the tag {listed(absent)}. Check the signals' names.")
        if self._waiting is None:
            return
        newest = self._waiting.execute("SELECT max(time) FROM rows").fetchone()[0]
        self._open_time = None if growing or self._options.finished else newest
        query = "SELECT * FROM rows ORDER BY time, owner, rowid"
        # The rows of each owner's newest time, while that lacks a tag.
        lacking: dict[int, list[_Row]] = {}
        done: defaultdict[int, list[_Row]] = defaultdict(list)
        cells = 0
        try:
            for (_, owner), group in groupby(
                map(_Row._make, self._waiting.execute(query)), itemgetter(0, 1)
            ):
                rows = list(group)
                if owner in lacking:
                    done[owner].append(self._merged(lacking.pop(owner)))
                if growing and self._tags and len({row.column for row in rows}) < len(self._wanted):
                    lacking[owner] = rows
                    continue
                done[owner].append(merged := self._merged(rows))
                cells += 4 + len(merged.data) // 8
                if cells > _CHUNK_CELLS:
                    yield from (self._built(*item) for item in done.items())
                    done, cells = defaultdict(list), 0
        except DataError:
            self._waiting.execute("DELETE FROM rows")
            raise
        self._waiting.execute("DELETE FROM rows")
        self._waiting.executemany(_INSERT, chain.from_iterable(lacking.values()))
        yield from (self._built(*item) for item in done.items())

    def _owner(self, machine: str, device: str) -> int:
        if (machine, device) not in self._owners:
            self._owners[machine, device] = len(self._names)
            self._names.append((machine, device))
        return self._owners[machine, device]

    def _of(self, owner: int, readings: Readings) -> Readings:
        first, (machine, device) = self._counts[owner], self._names[owner]
        self._counts[owner] += len(readings)
        positions = np.arange(first, first + len(readings))
        return readings.replaced(machine=machine, device=device or None, positions=positions)

    def _keep(self, chunk: Chunk) -> None:
        readings = self._model = chunk.readings
        if self._waiting is None:
            self._waiting = sqlite3.connect("")
            self._waiting.execute("CREATE TABLE rows (time, owner, tag, line, doubt, label, data)")
        series = chunk.series or [("", "", "")] * len(readings)
        owners = {one: self._owner(*one[:2]) for one in dict.fromkeys(series)}
        columns = {one: self._column(owner, one[2]) for one, owner in owners.items()}
        assert readings.lines is not None
        rows = zip(
            readings.keys()[1].tolist(),
            map(owners.get, series),
            map(columns.get, series),
            readings.lines.tolist(),
            readings.doubt.tolist(),
            readings.labels.tolist(),
            map(np.ndarray.tobytes, readings.values),
            strict=True,
        )
        try:
            self._waiting.executemany(_INSERT, rows)
        except sqlite3.OperationalError as error:
            raise OSError(f"The rows cannot be sorted ({error}). Free space in TMPDIR.") from None

    def _column(self, owner: int, tag: str) -> int:
        if not tag:
            return 0
        if owner not in self._tags:
            self._tags[owner] = {name: c for c, name in enumerate(self._wanted.values())}
        columns = self._tags[owner]
        if self._wanted:
            self._found.add(folded(tag))
            return columns[self._wanted[folded(tag)]]
        if len(columns) == MAX_SIGNALS and tag not in columns:
            raise DataError(f"there are over {MAX_SIGNALS:,} tags. Choose some with --signals.")
        return columns.setdefault(tag, len(columns))

    def _merged(self, rows: list[_Row]) -> _Row:
        """Make one row of an owner's rows with one time."""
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
                    "reading or label. Give --duplicates first or last, or --machine-column."
                )
            if earlier is not row:
                self._description.skip(1, "whose time repeats")
            if keep == "last":
                chosen[row.column] = row
            if row.label and (keep == "last" or not labelled):
                labelled = row
        if not self._tags:
            return chosen[0]
        data = [_MISSING] * len(self._tags[rows[0].owner])
        for column, row in chosen.items():
            data[column] = row.data
        doubt = max(row.doubt for row in chosen.values())
        if row.time == self._open_time and len(chosen) < len(data):
            doubt = max(doubt, UNENDED)
        return row._replace(doubt=doubt, label=labelled and labelled.label, data=b"".join(data))

    def _built(self, owner: int, rows: list[_Row]) -> Readings:
        assert self._model is not None
        times, _, _, lines, doubt, labels, data = zip(*rows, strict=True)
        readings = self._model.replaced(
            signals=tuple(self._tags[owner]) if self._tags else self._model.signals,
            values=np.frombuffer(b"".join(data)).reshape(len(rows), -1),
            times=np.array(times, dtype="datetime64[us]"),
            labels=np.array(labels, dtype=object),
            lines=np.array(lines, dtype=np.int64),
            doubt=np.array(doubt, dtype=np.int8),
        )
        return self._of(owner, readings)
