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
from flower_ppfl.detection.detector import Detector, read_through, require_records, require_room
from flower_ppfl.detection.sealed import Findings, seal_report
from flower_ppfl.detection.watcher import Watcher
from flower_ppfl.errors import ConfigError
from flower_ppfl.records import ReadOptions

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
    """How to watch. docs/detection.md explains each option."""

    pattern: str | None = None
    silence: float = 600
    skip_old: bool = False
    stop_on_alarm: bool = False


def read_once(
    path: Path, detector: Detector, options: ReadOptions, out: Announcer, sealer: Sealer | None
) -> None:
    for alarms in read_through(detector, path, options):
        out.alarms(alarms, path)
        if sealer:
            require_room(detector, path)
        elif detector.waiting > _RECORDS_KEPT:
            _hand_over(detector, out, None)
    if not out.status:  # A sensor that is dead throughout is a finding, and leaves no record.
        require_records(detector, path)
    report = _hand_over(detector, out, sealer)
    out.summary(detector.sensors.incomplete_rows)
    if report:
        out.report(report)


def watch(
    path: Path,
    new_detector: Callable[[], Detector],
    options: ReadOptions,
    settings: WatchOptions,
    out: Announcer,
    sealer: Sealer | None,
) -> None:
    """Watch until interrupted, or until the first alarm if the settings say so."""
    if not path.parent.is_dir():
        raise ConfigError(f"There is no folder {path.parent}. Correct the path.")
    watcher = Watcher(path, new_detector, options, pattern=settings.pattern)
    note(f"Watching {path}{'' if path.exists() else ', which is not there yet'}. Ctrl-C stops.")

    def hand_over(detector: Detector) -> None:
        if report := _hand_over(detector, out, sealer):
            out.report(report)

    with _stop_requests() as stops:

        def done() -> bool:
            return bool(stops or (settings.stop_on_alarm and out.status))

        if settings.skip_old:
            _catch_up(watcher, out, done)
        starting = True
        while True:
            for machine, alarms in watcher.poll():
                out.alarms(alarms, machine.path)
                if alarms or machine.detector.waiting > _RECORDS_KEPT:
                    hand_over(machine.detector)
                if done():
                    break
            if starting and watcher.errors and not watcher.machines and not path.is_dir():
                raise watcher.errors[0]
            _show_errors(watcher)
            out.alarms(watcher.silence(settings.silence), path)
            if not done():
                time.sleep(_POLL_SECONDS)
            if done():
                break
            starting = False
    for machine in watcher.machines:
        hand_over(machine.detector)
    out.summary(sum(one.detector.sensors.incomplete_rows for one in watcher.machines))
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
    raised: dict[object, tuple[Alarm, Path]] = {}
    for machine, alarms in watcher.poll():
        if done():
            return
        machine.detector.take_findings()
        for alarm in alarms:
            key = id(machine), alarm.name, alarm.problem
            if alarm.raised:
                raised[key] = alarm, machine.path
            else:
                del raised[key]
    for alarm, path in raised.values():
        out.alarms([alarm], path)


def _hand_over(detector: Detector, out: Announcer, sealer: Sealer | None) -> Path | None:
    """Count the detector's waiting verdicts, and seal them if there is a centre."""
    findings = detector.take_findings()
    out.counts.update(findings.counts())
    return sealer.write(findings) if sealer and findings.verdicts else None


def _show_errors(watcher: Watcher) -> None:
    for error in watcher.errors:
        note(f"Skipped: {error}")
    if more := watcher.skipped - len(watcher.errors):
        note(f"Skipped {more:,} more.")
    watcher.errors, watcher.skipped = [], 0
