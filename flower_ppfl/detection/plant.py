"""Sets up a detector for each machine, from what the node has."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from flower_ppfl.detection.alarms import AlarmOptions, normal_classes
from flower_ppfl.detection.announcer import note
from flower_ppfl.detection.baseline import Baseline
from flower_ppfl.detection.detector import Detector
from flower_ppfl.detection.healthy import Healthy
from flower_ppfl.detection.signals import steady_signals, value_names, window_overlap
from flower_ppfl.errors import DataError
from flower_ppfl.records import Factory
from flower_ppfl.records.names import counted, folded, listed

if TYPE_CHECKING:
    from flower_ppfl.detection.classifier import Classifier


@dataclass
class Plant:
    """Machines of one kind. They share a config and any model, and each has its own baseline."""

    factory: Factory
    options: AlarmOptions
    classifier: "Classifier | None" = None
    healthy: Healthy | None = None
    _judges: dict[str, tuple["Classifier | None", Baseline | None]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        steady_signals(self.factory, self.options)  # A wrong option is named before any file comes.
        self._normal = normal_classes(self.factory, self.options)

    def detector(self, machine: str) -> Detector:
        """Return a new detector. Raises `DataError` if the machine's baseline will not do."""
        if (key := machine.casefold()) not in self._judges:
            whose = f", machine {machine!r}" if machine else ""
            try:
                self._judges[key] = self._learn(machine, f"{self.healthy}{whose}")
            except DataError as error:
                raise DataError(f"{self.healthy}{whose}: {error}") from None
        return Detector(self.factory, self.options, *self._judges[key], machine)

    def _learn(self, machine: str, source: str) -> tuple["Classifier | None", Baseline | None]:
        if not self.healthy:
            return self.classifier, None
        records = self.healthy.records(machine)
        labels = {folded(label) for label in set(records.labels.tolist()) if label}
        faults = [c for c in self.factory.classes if c not in self._normal and folded(c) in labels]
        if faults:
            raise DataError(
                f"a baseline must be healthy, and this one has records labelled {listed(faults)}. "
                "Give a stretch without them, or name a class that is no fault with --normal."
            )
        baseline = Baseline(value_names(self.factory), records.values, window_overlap(self.factory))
        length = counted(len(records.values), "record")
        note(f"{source}: a baseline of {length}, for {listed(baseline.names)}.")
        if baseline.constant:
            note(f"  Left out, as they never change in it: {listed(baseline.constant)}.")
        if baseline.counters:
            note(f"  Left out, as they only rise in it: {listed(baseline.counters)}.")
        if fault := Detector(self.factory, self.options, self.classifier).first_fault(records):
            note(
                f"  The model finds {fault!r} in it. So it is not healthy, or the model does not "
                "suit this machine. Going by the baseline alone."
            )
            return None, baseline
        return self.classifier, baseline
