"""Follow a growing file, or the files of a folder, with a detector for each machine."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from os import stat_result
from pathlib import Path
from stat import S_ISREG

from flower_ppfl.detection.alarms import Alarm, Problem
from flower_ppfl.detection.detector import Detector
from flower_ppfl.detection.plant import Plant
from flower_ppfl.errors import DataError
from flower_ppfl.records import Readings, ReadOptions
from flower_ppfl.records.reading.files import SUFFIXES, naming
from flower_ppfl.records.reading.growing import GrowingFile

_ERRORS_KEPT = 5


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds").replace("+00:00", "Z")


class Machine:
    """A watched machine: its detector, the file that it is reading, and when it was last heard."""

    def __init__(self, name: str, path: Path, detector: Detector | None) -> None:
        #: It has no detector if it has no baseline that will do. It then falls silent.
        self.name, self.path, self.detector = name, path, detector
        self.silent = False
        self._records, self._heard, self._heard_at = 0, time.monotonic(), _now()

    def silence(self, seconds: float) -> list[Alarm]:
        """Raise an alarm if no record has come for so long, and clear it when one does."""
        if self.detector and self.detector.records > self._records:
            self._records = self.detector.records
            self._heard, self._heard_at = time.monotonic(), _now()
        if self.silent == (0 < seconds < time.monotonic() - self._heard):
            return []
        self.silent = not self.silent
        log = str(self.path)
        return [Alarm("sensor", self.silent, self._heard_at, _now(), log, Problem.SILENT)]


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
    plant : Plant
        Makes each machine's detector.
    options : ReadOptions
        As `fresh_options` completes them.
    pattern : str, optional
        Which files of a folder to read; by default all of a known type.
    """

    def __init__(
        self, path: Path, plant: Plant, options: ReadOptions, *, pattern: str | None
    ) -> None:
        self._path, self._plant, self._options, self._pattern = path, plant, options, pattern
        #: The first few rows or files that could not be read, and how many there were in all.
        self.errors: list[Exception] = []
        self.skipped = 0
        self._files: dict[Path, _File] = {}
        self.machines: list[Machine] = []
        self._named: dict[str, Machine] = {}
        self._anything = Machine("", path, None)
        # A machine that is expected can be silent from the start.
        expected = [options.machine, *(plant.healthy.machines if plant.healthy else ())]
        for name in filter(None, expected):
            if name.casefold() not in self._named:
                self._add(name, path)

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
                named = self._options.machine or self._options.machine_column
                # A logger may die before its first row.
                if not (named or file.machines or file.last_error):
                    file.machines[""] = self._add("", path), 0

    def silence(self, seconds: float) -> Iterator[tuple[Machine, list[Alarm]]]:
        """Yield the machines that have fallen silent or come back; with none, the watched path."""
        if self._anything.silent and any(machine.detector for machine in self.machines):
            yield self._anything, self._anything.silence(0)
        for machine in self.machines or [self._anything]:
            if alarms := machine.silence(seconds):
                yield machine, alarms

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
        """Go on where a renamed file had got to, and forget a folder's files that have gone."""
        paths = {status.st_ino: path for path, status in found.items() if status.st_ino}
        staying, moved = {}, {}
        for old, file in self._files.items():
            in_place = old in found and found[old].st_ino == file.inode
            if in_place or file.inode not in paths:
                if old in found or old == self._path:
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
                    yield from self._feed(path, file, readings)
                return
            except (DataError, OSError) as error:
                # The reader goes on after a bad row, but a bad header stays as it is.
                if str(error) == file.last_error:
                    return
                file.last_error = str(error)
                self._skip(error)
                for machine, _ in file.machines.values():
                    if machine.path == path and machine.detector:
                        machine.detector.restart_windows()

    def _feed(
        self, path: Path, file: _File, readings: Readings
    ) -> Iterator[tuple[Machine, list[Alarm]]]:
        """One machine's bad rows must not cost the others theirs, so errors end here."""
        name = readings.machine.casefold()
        known, starts = file.machines.get(name) or (self._named.get(name), 0)
        machine = known or self._add(readings.machine, path)
        goes_on = starts == file.reader.starts and machine.path == path
        machine.path, file.machines[name] = path, (machine, file.reader.starts)
        if not (detector := machine.detector):
            return
        if not goes_on:
            detector.restart_windows()
        try:
            with naming(path):
                alarms = detector.feed(readings)
        except DataError as error:
            self._skip(error)
            detector.restart_windows()
        else:
            yield machine, alarms

    def _add(self, name: str, path: Path) -> Machine:
        machine = Machine(name, path, None)
        try:
            machine.detector = self._plant.detector(name)
        except DataError as error:
            self._skip(error)
        self.machines.append(machine)
        if name:
            self._named[name.casefold()] = machine
        return machine

    def _skip(self, error: Exception) -> None:
        self.errors = [*self.errors, error][:_ERRORS_KEPT]
        self.skipped += 1
