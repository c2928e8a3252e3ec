"""The two ways in which ``flower-ppfl detect`` runs: over one file, or watching."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from flower_ppfl.core import storage
from flower_ppfl.core.protocol.identity import Identity
from flower_ppfl.detection.alarms import Alarm
from flower_ppfl.detection.announcer import Announcer, note
from flower_ppfl.detection.detector import Detector, no_records, require_room
from flower_ppfl.detection.plant import Plant
from flower_ppfl.detection.sealed import Findings, seal_report
from flower_ppfl.detection.watcher import Machine, Watcher
from flower_ppfl.errors import ConfigError
from flower_ppfl.records import ReadOptions, read_file
from flower_ppfl.records.reading.files import naming

_POLL_SECONDS = 0.5
_RECORDS_KEPT = 100_000


@dataclass(frozen=True)
class Sealer:
    """Writes a factory's reports to a centre."""

    identity: Identity
    centre_key: bytes
    next_path: Callable[[], Path]

    def write(self, findings: Findings) -> Path:
        sealed, path = seal_report(findings, self.identity, self.centre_key), self.next_path()
        with storage.atomic_file(path) as file:
            file.write(sealed)
        return path


@dataclass(frozen=True)
class WatchOptions:
    """How to watch. ``detect --help`` explains each option."""

    pattern: str | None = None
    silence: float = 600
    skip_old: bool = False
    stop_on_alarm: bool = False


def read_once(
    path: Path, plant: Plant, options: ReadOptions, out: Announcer, sealer: Sealer | None
) -> None:
    """Read a file to its end. Each machine in it has its own alarms and its own report."""
    detectors: dict[str, Detector] = {}
    for readings in read_file(path, options):
        if (key := readings.machine.casefold()) not in detectors:
            detectors[key] = plant.detector(readings.machine)
        detector = detectors[key]
        with naming(path):
            out.alarms(detector.feed(readings), path, detector.machine)
        if sealer:
            require_room(detector, path)
        elif detector.waiting > _RECORDS_KEPT:
            _hand_over(detector, out, None)
    # A sensor that is dead throughout is a finding, and leaves no record.
    if not out.status and not any(detector.records for detector in detectors.values()):
        raise no_records(path)
    for detector in detectors.values():
        if detector.machine and not detector.records:
            note(no_records(f"The machine {detector.machine!r}"))
    reports = [(_hand_over(one, out, sealer), one.machine) for one in detectors.values()]
    out.summary([detector.gaps for detector in detectors.values()])
    for report, machine in reports:
        if report:
            out.report(report, machine)


def watch(
    path: Path,
    plant: Plant,
    options: ReadOptions,
    settings: WatchOptions,
    out: Announcer,
    sealer: Sealer | None,
) -> None:
    """Watch until interrupted, or until the first alarm if the settings say so."""
    if not path.parent.is_dir():
        raise ConfigError(f"There is no folder {path.parent}. Correct the path.")
    watcher = Watcher(path, plant, options, pattern=settings.pattern)
    note(f"Watching {path}{'' if path.exists() else ', which is not there yet'}. Ctrl-C stops.")

    def hand_over(machine: Machine) -> None:
        if machine.detector and (report := _hand_over(machine.detector, out, sealer)):
            out.report(report, machine.name)

    def announce(machine: Machine, alarms: list[Alarm]) -> None:
        out.alarms(alarms, machine.path, machine.name)
        if alarms or (machine.detector and machine.detector.waiting > _RECORDS_KEPT):
            hand_over(machine)

    with _stop_requests() as stops:

        def done() -> bool:
            return bool(stops or (settings.stop_on_alarm and out.status))

        if settings.skip_old:
            _catch_up(watcher, out, done)
        starting = True
        while True:
            for machine, alarms in watcher.poll():
                announce(machine, alarms)
                if done():
                    break
            heard = starting and any(m.detector and m.detector.records for m in watcher.machines)
            if starting and watcher.errors and not heard and not path.is_dir():
                raise watcher.errors[0]
            _show_errors(watcher)
            for machine, alarms in watcher.silence(settings.silence):
                announce(machine, alarms)
            if not done():
                time.sleep(_POLL_SECONDS)
            if done():
                break
            starting = False
    for machine in watcher.machines:
        hand_over(machine)
    out.summary([one.detector.gaps for one in watcher.machines if one.detector])
    if stops:
        raise KeyboardInterrupt


@contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collect Ctrl-C and SIGTERM, so that watching ends between two chunks and loses no verdict."""
    stops: list[int] = []
    with ExitStack() as handlers:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                before = signal.signal(number, lambda received, _: stops.append(received))
                handlers.callback(signal.signal, number, before)
        yield stops


def _catch_up(watcher: Watcher, out: Announcer, done: Callable[[], bool]) -> None:
    """Read what is there already, and announce only the alarms that are still raised."""
    raised: dict[object, tuple[Alarm, Path, str]] = {}
    for machine, alarms in watcher.poll():
        if done():
            return
        if machine.detector:
            machine.detector.take_counts()
        for alarm in alarms:
            key = id(machine), alarm.kind, alarm.problem, alarm.problem and alarm.name
            if alarm.raised:
                raised[key] = alarm, machine.path, machine.name
            else:
                del raised[key]
    for alarm, path, name in raised.values():
        out.alarms([alarm], path, name)


def _hand_over(detector: Detector, out: Announcer, sealer: Sealer | None) -> Path | None:
    """Count the detector's waiting verdicts, and seal them if there is a centre."""
    if not sealer or not detector.waiting:
        out.counts.update(detector.take_counts())
        return None
    findings = detector.take_findings()
    out.counts.update(findings.counts())
    return sealer.write(findings)


def _show_errors(watcher: Watcher) -> None:
    for error in watcher.errors:
        note(f"Skipped: {error}")
    if more := watcher.skipped - len(watcher.errors):
        note(f"Skipped {more:,} more.")
    watcher.errors, watcher.skipped = [], 0
