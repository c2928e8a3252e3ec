"""Follow a file that a logger is still writing."""

import codecs
import io
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from flower_ppfl.errors import DataError
from flower_ppfl.records.reading.description import Description
from flower_ppfl.records.reading.files import (
    READ_WHOLE,
    FilePath,
    chunks,
    described,
    naming,
    open_reader,
)
from flower_ppfl.records.reading.options import ReadOptions
from flower_ppfl.records.reading.series import Arranger
from flower_ppfl.records.reading.table import MAX_LINE, NOT_TEXT, TOO_LONG, NoRowsError, TextFile
from flower_ppfl.records.readings import Readings

_BLOCK = 2**18
_TAIL = 256


class GrowingFile:
    """Gives each complete row of a file once.

    A text file is read on from where it was left, and from the top if it has been replaced.
    Any other is read again when it changes, and gives the rows after those that it gave.
    """

    def __init__(self, path: FilePath, options: ReadOptions) -> None:
        #: Assign it when the file is renamed.
        self.path = Path(path)
        #: How often the rows have begun at the top.
        self.starts = 0
        self._options = options
        self._text: _GrowingText | None = None
        self._version: tuple[int, int] | None = None
        self._newest: dict[str | None, int] = {}

    def read(self) -> Iterator[Readings]:
        """Yield the new rows. After a `DataError`, the next call goes on below the bad row."""
        whole = self.path.name.casefold().endswith(READ_WHOLE)
        with naming(self.path):
            try:
                yield from self._read_whole() if whole else self._read_on()
            except (FileNotFoundError, NoRowsError):
                return

    def _read_on(self) -> Iterator[Readings]:
        if self._text is not None and self._text.replaced(self.path):
            self._text.arranger.close()
            self._text = None
        if self._text is None:
            self._text, self._newest = _GrowingText(self.path, self._options), {}
            self.starts += 1
        for readings in self._text.read():
            # What was given cannot be taken back, so of two rows with one time the first stays.
            yield from self._later(readings) if self._options.duplicates else [readings]

    def _read_whole(self) -> Iterator[Readings]:
        status = self.path.stat()
        if status.st_size and self._version != (version := (status.st_mtime_ns, status.st_size)):
            self._version, self.starts = version, 1
            for readings in chunks(self.path, self._options):
                yield from self._later(readings[readings.doubt == 0])

    def _later(self, readings: Readings) -> Iterator[Readings]:
        keys = readings.positions if readings.times is None else readings.times.view(np.int64)
        new = keys > self._newest.get(readings.device, -(2**63))
        if new.any():
            self._newest[readings.device] = int(keys.max())
            yield readings[new]


class _GrowingText:
    def __init__(self, path: Path, options: ReadOptions) -> None:
        description = Description()
        self._reader, self._options = open_reader(path, options, description, growing=True)
        assert isinstance(self._reader.table, TextFile)
        self._file = self._reader.table
        self.arranger = Arranger(self._options, description)
        decoder = codecs.getincrementaldecoder(self._file.encoding)(self._file.errors)
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self._offset, self._tail, self._unended, self._line = 0, b"", "", 1
        #: Runs of whole lines that are not read yet, each with the number of its first line.
        self._pending: deque[tuple[int, list[str]]] = deque()

    def replaced(self, path: Path) -> bool:
        """Tell whether the file, which is now at ``path``, has lost what was read last."""
        self._file.path = path
        with path.open("rb") as file:
            file.seek(self._offset - len(self._tail))
            return file.read(len(self._tail)) != self._tail

    def read(self) -> Iterator[Readings]:
        while self._pending or self._fetch():
            first, lines = self._pending.popleft()
            try:
                rows = list(self._reader.body(self._file.parse(lines, first)))
                chunk = self._reader.read(rows) if rows else None
            except DataError:
                if len(lines) == 1:
                    raise
                half = len(lines) // 2
                self._pending.extendleft([(first + half, lines[half:]), (first, lines[:half])])
                continue
            if chunk:
                yield from (described(rows, self._options) for rows in self.arranger.add(chunk))
        yield from (described(rows, self._options) for rows in self.arranger.finish(growing=True))

    def _fetch(self) -> bool:
        with self._file.path.open("rb") as file:
            file.seek(self._offset)
            data = file.read(_BLOCK)
        if not data:
            return False
        self._offset, self._tail = self._offset + len(data), (self._tail + data)[-_TAIL:]
        try:
            *lines, self._unended = (self._unended + self._decoder.decode(data)).split("\n")
        except UnicodeError:
            raise DataError(NOT_TEXT) from None
        self._pending.append((self._line, [f"{line}\n" for line in lines]))
        self._line += len(lines)
        if len(self._unended) >= MAX_LINE:
            self._unended = ""
            raise DataError(TOO_LONG)
        return True
