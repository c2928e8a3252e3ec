"""Follow a growing file, or the files of a folder, with a detector for each machine."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from os import stat_result
from pathlib import Path
from stat import S_ISREG

from flower_ppfl.detection.alarms import Alarm, Problem
from flower_ppfl.detection.detector import Detector
from flower_ppfl.errors import DataError
from flower_ppfl.records import Readings, ReadOptions
from flower_ppfl.records.reading.files import SUFFIXES, naming
from flower_ppfl.records.reading.growing import GrowingFile

_ERRORS_KEPT = 5


@dataclass
class Machine:
    """A detector, and the file that it is reading."""

    detector: Detector
    path: Path


@dataclass
class _File:
    reader: GrowingFile
    inode: int = 0
    stamp: tuple[int, int] | None = None
    last_error: str = ""
    #: By name, the machines that it has given readings of, and at which of its starts.
    machines: dict[str, tuple[Machine, int]] = field(default_factory=dict)


class Watcher:
    """Reads what is new each time it is polled.

    A machine that the options or a column name has one detector, through all its files. Otherwise
    each file has its own, so that two machines never mix.

    Parameters
    ----------
    path : Path
        A file, which need not exist yet, or a folder.
    new_detector : function
        Makes a machine's detector.
    options : ReadOptions
        As `fresh_options` completes them.
    pattern : str, optional
        Which files of a folder to read; by default all of a known type.
    """

    def __init__(
        self,
        path: Path,
        new_detector: Callable[[], Detector],
        options: ReadOptions,
        *,
        pattern: str | None,
    ) -> None:
        self._path, self._new_detector, self._options = path, new_detector, options
        self._pattern = pattern
        #: The first few rows or files that could not be read, and how many there were in all.
        self.errors: list[Exception] = []
        self.skipped = 0
        self._files: dict[Path, _File] = {}
        self.machines: list[Machine] = []
        self._named: dict[str, Machine] = {}
        self._heard, self._heard_at, self._silent = time.monotonic(), _now(), False
        self._records = 0

    def poll(self) -> Iterator[tuple[Machine, list[Alarm]]]:
        """Yield the alarms of each new chunk of readings."""
        found = self._list()
        self._follow_renames(found)
        for path, status in found.items():
            if path not in self._files:
                self._files[path] = _File(GrowingFile(path, self._options))
            file, stamp = self._files[path], (status.st_size, status.st_mtime_ns)
            if (file.inode, file.stamp) != (status.st_ino, stamp):
                file.inode, file.stamp = status.st_ino, stamp
                yield from self._read(path, file)

    def silence(self, seconds: float) -> list[Alarm]:
        """Raise an alarm if no record has come for so long, and clear it when one does."""
        records = sum(machine.detector.records for machine in self.machines)
        if records > self._records:
            self._records, self._heard, self._heard_at = records, time.monotonic(), _now()
        silent = 0 < seconds < time.monotonic() - self._heard
        if silent == self._silent:
            return []
        self._silent = silent
        return [Alarm(str(self._path), Problem.SILENT, silent, self._heard_at, _now())]

    def _list(self) -> dict[Path, stat_result]:
        """Return the files to read, oldest first."""
        if not self._path.is_dir():
            paths = [self._path]
        elif self._pattern:
            paths = [path for path in self._path.iterdir() if path.match(self._pattern)]
        else:
            # Hidden files and Excel's lock files are no logs.
            paths = [p for p in self._path.glob("[!.~]*") if p.suffix.casefold() in SUFFIXES]
        found = []
        for path in paths:
            with suppress(FileNotFoundError):
                if S_ISREG((status := path.stat()).st_mode):
                    found.append((path, status))
        return dict(sorted(found, key=lambda one: (one[1].st_mtime_ns, one[0])))

    def _follow_renames(self, found: dict[Path, stat_result]) -> None:
        """Go on where a renamed file had got to, and forget the files that have gone."""
        paths = {status.st_ino: path for path, status in found.items() if status.st_ino}
        staying, moved = {}, {}
        for old, file in self._files.items():
            in_place = old in found and found[old].st_ino == file.inode
            if in_place or file.inode not in paths:
                if old in found:
                    staying[old] = file
                continue
            new = file.reader.path = paths[file.inode]
            moved[new] = file
            for machine, _ in file.machines.values():
                machine.path = new if machine.path == old else machine.path
        self._files = staying | moved

    def _read(self, path: Path, file: _File) -> Iterator[tuple[Machine, list[Alarm]]]:
        while True:
            try:
                for readings in filter(len, file.reader.read()):
                    machine = self._machine(path, file, readings)
                    with naming(path):
                        alarms = machine.detector.feed(readings)
                    yield machine, alarms
                return
            except (DataError, OSError) as error:
                # The reader goes on after a bad row, but a bad header stays as it is.
                if str(error) == file.last_error:
                    return
                file.last_error = str(error)
                self.errors = [*self.errors, error][:_ERRORS_KEPT]
                self.skipped += 1
                for machine, _ in file.machines.values():
                    if machine.path == path:
                        machine.detector.restart_windows()

    def _machine(self, path: Path, file: _File, readings: Readings) -> Machine:
        name = readings.machine.casefold()
        machine, starts = file.machines.get(name) or (self._named.get(name), 0)
        if machine is None:
            machine = Machine(self._new_detector(), path)
            self.machines.append(machine)
        elif starts != file.reader.starts or machine.path != path:
            machine.path = path
            machine.detector.restart_windows()
        if name:
            self._named[name] = machine
        file.machines[name] = machine, file.reader.starts
        return machine


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
