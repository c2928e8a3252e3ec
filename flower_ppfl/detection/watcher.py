"""Follow a growing file, or the files of a folder, with a detector for each machine."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from os import stat_result
from os.path import commonprefix
from pathlib import Path
from stat import S_ISREG

import numpy as np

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
    last_time: np.datetime64 | None = None


@dataclass
class _File:
    reader: GrowingFile
    inode: int = 0
    stamp: tuple[int, int] | None = None
    starts: int = 0
    last_error: str = ""
    machine: Machine | None = None


class Watcher:
    """Reads what is new each time it is polled.

    Each file has a detector of its own, so that two machines never mix. A file that continues
    another, as a rotated log does, takes over that one's detector and so its alarms.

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
            if file.machine and file.machine.path == old:
                file.machine.path = new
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
                if file.machine and file.machine.path == path:
                    file.machine.detector.restart_windows()

    def _machine(self, path: Path, file: _File, readings: Readings) -> Machine:
        machine = file.machine
        if file.starts != file.reader.starts:
            file.starts, machine = file.reader.starts, self._continued(path, readings)
            if machine:
                machine.path = path
                machine.detector.restart_windows()
        # A file that grows after another took its detector was not continued by that one.
        if machine is None or machine.path != path:
            machine = Machine(self._new_detector(), path)
            self.machines.append(machine)
        file.machine = machine
        machine.last_time = None if readings.times is None else readings.times[-1]
        return machine

    def _continued(self, path: Path, readings: Readings) -> Machine | None:
        """Find the machine whose file has a name like this one's, and ended before it begins."""
        earlier = [
            machine
            for machine in reversed(self.machines)
            if _series(machine.path) == _series(path)
            and (
                machine.last_time is None
                or readings.times is None
                or machine.last_time < readings.times[0]
            )
        ]

        def likeness(machine: Machine) -> int:
            return len(commonprefix([machine.path.name, path.name]))  # noqa: RUF071 (not paths)

        return max(earlier, key=likeness, default=None)


def _series(path: Path) -> str:
    """Return a file's name without its dates and numbers."""
    return re.sub(r"[\W\d_]+", "", path.name)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")
