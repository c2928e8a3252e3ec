"""From one machine's fresh readings to verdicts and alarms. No reading is stored."""

import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from flower_ppfl.detection.alarms import Alarm, AlarmOptions, Places, normal_classes
from flower_ppfl.detection.baseline import MEAN_OF, Baseline, scores
from flower_ppfl.detection.gaps import Gaps
from flower_ppfl.detection.lasting import Lasting
from flower_ppfl.detection.levels import Levels
from flower_ppfl.detection.sealed import (
    MAX_RECORDS,
    OTHER_CLASSES,
    OUT_OF_RANGE,
    SENSOR_FAULT,
    UNUSUAL,
    Findings,
)
from flower_ppfl.detection.signals import Placed, signal_names, window_overlap
from flower_ppfl.errors import DataError
from flower_ppfl.records import Factory, Inputs, Readings, ReadOptions, read_file
from flower_ppfl.records.inputs import InputSteps, fresh_options
from flower_ppfl.records.reading.files import naming

if TYPE_CHECKING:
    from flower_ppfl.detection.classifier import Classifier

_NORMAL = -1


class Detector:
    """Follows one machine through any number of files, by a model, a baseline or both.

    Each raises its own alarms, so that adding one hides nothing that the other finds.
    """

    def __init__(
        self,
        factory: Factory,
        options: AlarmOptions,
        classifier: "Classifier | None" = None,
        baseline: Baseline | None = None,
        machine: str = "",
    ) -> None:
        self.machine, self._factory = machine, factory
        self._classifier, self._baseline = classifier, baseline
        self._own_classes = factory.classes if classifier else ("normal",)
        self._classes = list(dict.fromkeys([*self._own_classes, *OTHER_CLASSES]))
        normal = normal_classes(factory, options) if classifier else self._own_classes
        self._states = np.array(
            [_NORMAL if c in normal else n for n, c in enumerate(self._classes)]
        )
        # One odd reading shows in every window, and in every running mean, that holds it.
        persist = options.persist + window_overlap(factory)
        self._fault, self._unusual = Lasting(persist, _NORMAL), Lasting(persist + MEAN_OF - 1)
        self._earlier = baseline.start() if baseline else np.zeros(0)
        self.gaps, self._signals = Gaps(factory, options), signal_names(factory)
        self._levels = Levels(factory, options, baseline.constant if baseline else ())
        self._kept: list[tuple[Places, NDArray[np.int64]]] = []
        #: How many records there have been, and how many of them `take_findings` would return.
        self.records = self.waiting = 0
        self.restart_windows()

    def restart_windows(self) -> None:
        """Drop any unfinished window. As in training, none spans two files."""
        self._steps = InputSteps(self._factory, drop_missing=True)
        self.gaps.restart_windows()

    def feed(self, readings: Readings) -> list[Alarm]:
        """Take the next readings, and return the alarms that they raise or clear."""
        finished = list(self._steps.feed(readings))  # An error here must lose no alarm.
        alarms = self.gaps.check(readings)
        for records in finished:
            alarms += self._judge(records)
        return [alarm for _, alarm in sorted(alarms, key=lambda placed: placed[0])]

    def take_counts(self) -> Counter[str]:
        """Return how many records of each class came since the last call, and forget them."""
        counts = Counter(dict.fromkeys(self._own_classes, 0))
        for _, verdicts in self._kept:
            found = zip(self._classes, np.bincount(verdicts).tolist(), strict=False)
            counts.update({name: count for name, count in found if count})
        self._kept, self.waiting = [], 0
        return counts

    def take_findings(self) -> Findings:
        """Return the verdicts since the last call, and forget them."""
        kept, classes = self._kept, list(self.take_counts())
        indexes = np.array([classes.index(c) if c in classes else 0 for c in self._classes])
        return Findings(
            int(time.time()),
            self._classifier.digest if self._classifier else "",
            classes,
            [name for places, _ in kept for name in places.names()],
            [index for _, verdicts in kept for index in indexes[verdicts].tolist()],
            self.machine,
        )

    def first_fault(self, records: Inputs) -> str | None:
        """Return the first fault that the model would raise on these records."""
        alarms = self._ask_model(records, Places.of(records))[0]
        return alarms[0][1].name if alarms else None

    def _judge(self, records: Inputs) -> list[Placed]:
        places, outside = Places.of(records), self._levels.beyond_bounds(records)
        alarms, verdicts, faults = self._ask_model(records, places)
        changes, far, unusual = self._ask_baseline(records, places, faults)
        alarms = self._levels.check_bounds(records, outside) + changes + alarms
        if (filled := self.gaps.filled(records)).any():
            for number, (position, alarm) in enumerate(alarms):
                signals = np.flatnonzero(filled[records.positions.searchsorted(position)])
                names = tuple(self._signals[signal] for signal in signals)
                alarms[number] = position, replace(alarm, filled=names)
        sensors, stuck = self._levels.check_stuck(records, outside, unusual | (faults != _NORMAL))
        found = {OUT_OF_RANGE: outside.any(axis=1), UNUSUAL: far, SENSOR_FAULT: stuck}
        others = np.select(list(found.values()), list(map(self._classes.index, found)), verdicts)
        self._kept.append((places, np.where(self._states[verdicts] == _NORMAL, others, verdicts)))
        self.records, self.waiting = self.records + len(far), self.waiting + len(far)
        return alarms + sensors

    def _ask_model(
        self, records: Inputs, places: Places
    ) -> tuple[list[Placed], NDArray[np.int64], NDArray[np.int64]]:
        """Return the alarms, each record's class, and the fault that is raised after each."""
        verdicts = np.zeros(len(records.x), np.int64)
        if self._classifier:
            verdicts = np.asarray(self._classifier.classify(records.x))
        changes, faults = self._fault.follow(self._states[verdicts], places.keys)
        alarms = [
            (
                int(records.positions[change.row]),
                Alarm("fault", raised, *places.span(change), self._classes[fault]),
            )
            for change in changes
            for fault, raised in ((change.before, False), (change.after, True))
            if fault != _NORMAL
        ]
        return alarms, verdicts, faults

    def _ask_baseline(
        self, records: Inputs, places: Places, faults: NDArray[np.int64]
    ) -> tuple[list[Placed], NDArray[np.bool_], NDArray[np.bool_]]:
        """Return the alarms, whether each record is over the limit, and whether one is raised."""
        if not self._baseline:
            return [], np.zeros(len(faults), bool), np.zeros(len(faults), bool)
        distances, self._earlier = self._baseline.distances(records.values, self._earlier)
        far = scores(distances) > self._baseline.limit
        changes, unusual = self._unusual.follow(far, places.keys)
        alarms = []
        for change in changes:
            raised, fault = bool(change.after), faults[change.row]
            name = self._classes[fault] if raised and fault != _NORMAL else None
            score = self._baseline.explain(distances[change.row])
            alarm = Alarm("unusual", raised, *places.span(change), name, score=score)
            alarms.append((int(records.positions[change.row]), alarm))
        return alarms, far, unusual > 0


def detect(
    readings: Path, factory: Factory, model: Path, options: ReadOptions | None = None
) -> Findings:
    """Return a saved model's verdict on each record of one machine's file."""
    from flower_ppfl.detection.classifier import Classifier  # A baseline needs no PyTorch.

    classifier, detector = Classifier(factory, model, None), None
    for chunk in read_file(readings, fresh_options(factory, options)):
        detector = detector or Detector(factory, AlarmOptions(), classifier, machine=chunk.machine)
        with naming(readings):
            if chunk.machine != detector.machine:
                raise DataError("there are several machines. Choose one in the options.")
            detector.feed(chunk)
        require_room(detector, readings)
    if not detector or not detector.records:
        raise no_records(readings)
    return detector.take_findings()


def require_room(detector: Detector, path: Path) -> None:
    if detector.waiting > MAX_RECORDS:
        raise DataError(f"A report holds {MAX_RECORDS:,} records at most. Split {path}.")


def no_records(source: object) -> DataError:
    return DataError(f"{source} gives no record. Collect a whole window with no reading missing.")
