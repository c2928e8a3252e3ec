"""From one machine's fresh readings to verdicts and alarms. No reading is stored."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch

from flower_ppfl.detection.alarms import Alarm, AlarmOptions, places
from flower_ppfl.detection.classifier import Classifier
from flower_ppfl.detection.lasting import Lasting
from flower_ppfl.detection.sealed import MAX_RECORDS, SENSOR_FAULT, Findings
from flower_ppfl.detection.sensors import Placed, SensorChecks
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.records import Factory, Inputs, Readings, ReadOptions, read_file
from flower_ppfl.records.inputs import InputSteps, fresh_options
from flower_ppfl.records.names import folded, listed
from flower_ppfl.records.reading.files import naming
from flower_ppfl.records.steps import Window

_NORMAL = -1
_NORMAL_NAMES = ("normal", "healthy", "ok", "good", "none", "0", "false")


def normal_classes(factory: Factory, options: AlarmOptions) -> list[str]:
    """Return the classes that are no fault."""
    classes = {folded(name): name for name in factory.classes}
    if unknown := [name for name in options.normal if folded(name) not in classes]:
        raise ConfigError(
            f"--normal names {listed(unknown)}, but the classes are {listed(factory.classes)}."
        )
    named = [folded(name) for name in options.normal] or _NORMAL_NAMES
    return [name for key, name in classes.items() if key in named] or [factory.classes[0]]


class Detector:
    """Follows one machine, through any number of files.

    A fault is raised once it lasts, but not on the word of a sensor that is repeating itself or
    out of range. A sensor that did not jump into that state is excused once the model has called
    the machine normal in spite of it, for as long: it is then not what the model sees as a fault.
    """

    def __init__(self, classifier: Classifier, options: AlarmOptions) -> None:
        factory = classifier.factory
        self._classifier, self._classes = classifier, factory.classes
        normal = normal_classes(factory, options)
        self._states = [_NORMAL if name in normal else n for n, name in enumerate(self._classes)]
        windows = [s for device in factory.devices for s in device.steps if isinstance(s, Window)]
        # One odd reading shows in every window that holds it.
        self._overlap = max(((w.size - 1) // (w.hop or w.size) for w in windows), default=0)
        self._persist = options.persist + self._overlap
        self._machine = Lasting[str](_NORMAL, self._persist)
        self.sensors = SensorChecks(factory, options, self._overlap)
        self._sensor_fault = [*self._classes, SENSOR_FAULT].index(SENSOR_FAULT)
        self._places: list[str] = []
        self._verdicts: list[int] = []
        self._last_place = ""
        self.records = self._normal_streak = 0
        # Numbers of records: where the newest normal stretch began, and the last in doubt or stuck.
        self._normal_from = self._doubted_until = self._stuck_until = -1
        self.restart_windows()

    @property
    def waiting(self) -> int:
        """The number of records that `take_findings` would return."""
        return len(self._verdicts)

    def restart_windows(self) -> None:
        """Drop any unfinished window. As in training, none spans two files."""
        self._steps = InputSteps(self._classifier.factory, drop_missing=True)

    def feed(self, readings: Readings) -> list[Alarm]:
        """Take the next readings, and return the alarms that they raise or clear."""
        finished = list(self._steps.feed(readings))  # An error here must lose no alarm.
        alarms = self.sensors.check_readings(readings)
        for records in finished:
            alarms += self._judge(records)
        return [alarm for _, alarm in sorted(alarms, key=lambda placed: placed[0])]

    def finish(self) -> list[Alarm]:
        """Settle a fault that is waiting to see whether a sensor is stuck, as no more will come."""
        if (due := self._machine.due()) is None:
            return []
        return self.sensors.stopped_moving(self._last_place) or self._change(due, self._last_place)

    def take_findings(self) -> Findings:
        """Return the verdicts since the last call."""
        classes = list(self._classes)
        if len(classes) in self._verdicts:
            classes.append(SENSOR_FAULT)
        digest = self._classifier.digest
        findings = Findings(int(time.time()), digest, classes, self._places, self._verdicts)
        self._places, self._verdicts = [], []
        return findings

    def _judge(self, records: Inputs) -> Iterator[Placed]:
        where = places(records.times, records.positions)
        doubts, sensor_alarms = self.sensors.check_records(records, where)
        yield from sensor_alarms
        machine = self._machine
        for row, verdict in enumerate(self._classifier.classify(records.x)):
            number, state = self.records + row, self._states[verdict]
            self._normal_streak = self._normal_streak + 1 if state == _NORMAL else 0
            if self._normal_streak >= self._persist:
                self._normal_from = number - self._persist + 1
            # Doubts that began after this record stand.
            excused = -1 if doubts.jumped[row] else self._normal_from
            outside = doubts.out_of_range[row]
            self._verdicts.append(verdict)
            if outside > excused or (outside >= 0 and state == _NORMAL):
                self._verdicts[-1] = self._sensor_fault
            if doubts.stuck[row] > excused:
                count = number - max(doubts.stuck[row] - 1, self._stuck_until)
                self._verdicts[-count:] = [self._sensor_fault] * min(count, self.waiting)
                self._stuck_until = number
                machine.forget()
                continue
            if outside > excused:
                continue
            if state == machine.state and machine.due() is not None:
                machine.forget()  # The fault that was waiting has gone with the sensor's doubt.
            machine.see(state, where[row])
            if doubts.repeating[row] > excused:
                self._doubted_until = number + self._overlap
            elif number > self._doubted_until and machine.due() == state:
                position = int(records.positions[row])
                yield from ((position, alarm) for alarm in self._change(state, where[row]))
        self._places += where
        self.records, self._last_place = self.records + len(where), where[-1]

    def _change(self, state: int, at: str) -> list[Alarm]:
        before, since = self._machine.state, self._machine.change(state)
        return [
            Alarm(self._classes[fault], None, raised, since, at)
            for fault, raised in ((before, False), (state, True))
            if fault != _NORMAL
        ]


def read_through(detector: Detector, path: Path, options: ReadOptions) -> Iterator[list[Alarm]]:
    """Feed a whole file to a detector, and yield the alarms of each chunk."""
    machines = set()
    for readings in read_file(path, options):
        with naming(path):
            machines.add(readings.machine)
            if len(machines) > 1:
                raise DataError("there are several machines. Choose one with --machine.")
            alarms = detector.feed(readings)
        yield alarms
    yield detector.finish()


def detect(
    readings: Path,
    factory: Factory,
    model: Path,
    network: torch.nn.Module | None = None,
    options: ReadOptions | None = None,
) -> Findings:
    """Return the verdict on each record of a file. See `Classifier` for the model's arguments."""
    detector = Detector(Classifier(factory, model, network), AlarmOptions())
    for _ in read_through(detector, readings, fresh_options(factory, options)):
        require_room(detector, readings)
    require_records(detector, readings)
    return detector.take_findings()


def require_room(detector: Detector, path: Path) -> None:
    if detector.waiting > MAX_RECORDS:
        raise DataError(f"A report holds {MAX_RECORDS:,} records at most. Split {path}.")


def require_records(detector: Detector, path: Path) -> None:
    if not detector.records:
        raise DataError(f"{path} gives no record. Collect a whole window with no reading missing.")
