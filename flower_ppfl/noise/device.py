"""Noise at the source: how an edge node's budget is split over its devices."""

import math
import secrets
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

import flower_ppfl.noise.checks as checks
from flower_ppfl.errors import ConfigError, DataError
from flower_ppfl.noise.accounting import gaussian_multiplier
from flower_ppfl.noise.gaussian import Gaussian
from flower_ppfl.noise.kept import Noised, draw_once
from flower_ppfl.noise.ledger import Ledger
from flower_ppfl.noise.references import RADIUS, Balls, Scaling
from flower_ppfl.noise.release import Device, RandomisedResponse, as_labels, as_readings
from flower_ppfl.noise.spending import SpendingPlan

if TYPE_CHECKING:
    from torch.utils.data import Dataset, TensorDataset

Bounds = Sequence[tuple[float, float]]


@dataclass(frozen=True, kw_only=True)
class DeviceNoise:
    """Clip and noise each record once, at its source, which protects its readings from everyone.

    Parameters
    ----------
    epsilon, delta : float
        The budget of one record, over all the devices that measure a part of it.
    bounds : mapping of device name to a sequence of (low, high)
        Each signal's range. It must be public knowledge, not measured on the protected records.
    split : {"exact", "even"} (default: "exact")
        How devices share the budget. "even" gives each of m devices (epsilon/m, delta/m).
        "exact" composes their noise exactly, for the same guarantee with less of it.
    block : int (default: 1)
        Release the mean of this many records of one label, with noise that many times smaller.
    classes : sequence (default: none)
        Every label that can occur. Randomised response needs them.
    public_labels : bool (default: False)
        Declare that labels need no protection. Blocks of labelled records need this.
    label_share : float (default: 0.25)
        The part of epsilon that randomised response spends.
    label_device : str, optional
        The one device that reports a private label; by default the first.
    references : (features, labels), optional
        Records that everyone may see, of every class. A record is then clipped to a ball about its
        class's mean, which needs far less noise than the bounds do. It needs public labels.
    """

    epsilon: float
    delta: float
    bounds: Mapping[str, Bounds]
    split: Literal["exact", "even"] = "exact"
    block: int = 1
    classes: Sequence[Hashable] = ()
    public_labels: bool = False
    label_share: float = 0.25
    label_device: str | None = None
    references: tuple[Any, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        checks.settle(
            self,
            epsilon=checks.epsilon(self.epsilon),
            delta=checks.delta(self.delta),
            bounds=_checked_bounds(self.bounds),
            block=checks.count("block", self.block),
            classes=tuple(self.classes),
            public_labels=checks.flag("public_labels", self.public_labels),
            label_share=checks.number("label_share", self.label_share, 0.01, 0.99),
        )
        if self.split not in ("exact", "even"):
            raise ConfigError(f'split is {self.split!r}. Set it to "exact" or "even".')
        if len(set(self.classes)) < len(self.classes) or len(self.classes) == 1:
            raise ConfigError("classes must list two or more labels, each of them once.")
        if self.block > 1 and self._label_epsilon():
            raise ConfigError(
                "Blocks group records by label, which gives the labels away. Declare "
                "public_labels, or set block to 1."
            )
        if self.label_device is not None:
            self._bounds_of(self.label_device)
        if self.references is not None:
            if not self.public_labels:
                raise ConfigError(
                    "A record is clipped about its class's references, which gives its label "
                    "away. Declare public_labels, or leave references out."
                )
            values = as_readings(self.references[0], sum(map(len, self.bounds.values())))
            labels = as_labels(self.references[1])
            if not labels or len(labels) != len(values):
                raise DataError("references must hold one or more records, and a label for each.")
            checks.settle(self, references=(values.tolist(), labels))

    def sigmas(self, device: str) -> NDArray[np.float64]:
        """Return the noise's standard deviation for each of a device's signals, in their units."""
        low, high = self._bounds_of(device).T
        balls = self._balls(device)
        units = balls.units / 2 if balls else 1
        return np.asarray(self._unit_sigma(device) * units * (high - low))

    def open(self, device: str, *, ledger: Ledger, dataset: str) -> Device:
        """Charge the ledger for a data set, and return the mechanism of one of its devices.

        The charge covers one release of each record by each device, so the caller must never
        give a device the same record twice. Opening the data set again costs nothing.
        """
        mechanism = self._mechanism(device)
        once = {name: Gaussian(self._multiplier(name)) for name in self.bounds}
        labels = {self._labeller(): self._label_epsilon()} if self._label_epsilon() else {}
        ledger.charge_records(
            dataset, SpendingPlan(self.epsilon, self.delta, once=once, labels=labels)
        )
        return mechanism

    def apply(
        self,
        features: ArrayLike,
        labels: ArrayLike | None = None,
        *,
        ledger: Ledger,
        name: str = "train",
    ) -> Noised:
        """Noise records that are held in arrays, once.

        The noised copy is kept in the node's folder, and later calls return it at no cost.

        Parameters
        ----------
        features : array
            One record per row, with the devices' signals in the order of ``bounds``.
        labels : array, optional
            One label per record.
        ledger : Ledger
            The node's ledger: ``Ledger.of_node(context.node_config)`` in a ClientApp.
        name : str (default: "train")
            Tells apart the node's data sets. Other records under a used name are refused.

        Returns
        -------
        features, labels : arrays
            The noised records, one for each whole block.
        """
        readings = as_readings(features, sum(map(len, self.bounds.values())))
        label_list = as_labels(labels)
        self._mechanism(self._labeller()).check_labels(label_list, len(readings))

        def draw() -> Noised:
            # Each draw is a new data set, or deleting the kept copy would buy a free one.
            dataset = f"{name} ({secrets.token_hex(6)})"
            edges = np.cumsum([len(bounds) for bounds in self.bounds.values()])[:-1]
            parts = {
                device: self.open(device, ledger=ledger, dataset=dataset).release(part, label_list)
                for device, part in zip(self.bounds, np.hsplit(readings, edges), strict=True)
            }
            reported = parts[self._labeller()].labels
            values = np.hstack([part.values for part in parts.values()])
            return values, None if reported is None else np.array(reported)

        settings = asdict(self)
        if self.references is None:  # The settings name the kept copy, and older ones lack this.
            del settings["references"]
        values, reported = draw_once(draw, ledger.folder, name, settings, readings, label_list)
        original = np.asarray(features)
        dtype = np.float64 if original.dtype == np.float64 else np.float32
        return values.reshape(-1, *original.shape[1:]).astype(dtype), reported

    def apply_to_dataset(
        self, dataset: "Dataset[Any]", *, ledger: Ledger, name: str = "train"
    ) -> "TensorDataset":
        """Do as `apply` does, for a PyTorch data set of (features, label) pairs."""
        import torch
        from torch.utils.data import DataLoader, TensorDataset

        records = list(DataLoader(dataset, batch_size=None))
        if not records or not all(isinstance(r, list | tuple) and len(r) == 2 for r in records):
            raise DataError(
                "The data set must hold (features, label) pairs, at least one. For any other "
                "kind, pass its arrays to DeviceNoise.apply."
            )
        features = [np.asarray(features) for features, _ in records]
        labels = [np.asarray(label) for _, label in records]
        if any(label.dtype.kind not in "biuf" for label in labels):
            raise DataError("A tensor cannot hold these labels. Number the classes first.")
        noised = self.apply(features, labels, ledger=ledger, name=name)
        return TensorDataset(*map(torch.as_tensor, noised))

    def _mechanism(self, device: str) -> Device:
        labels: RandomisedResponse | Literal["public", "dropped", "refused"]
        if self.public_labels:
            labels = "public"
        elif not self.classes:
            labels = "refused"
        elif device == self._labeller():
            labels = RandomisedResponse(self.classes, self._label_epsilon())
        else:
            labels = "dropped"
        bounds, sigma = self._bounds_of(device), self._unit_sigma(device)
        return Device(bounds, sigma, self.block, labels, self._balls(device))

    def _balls(self, device: str) -> Balls | None:
        if self.references is None:
            return None
        low, high = np.vstack([self._bounds_of(name) for name in self.bounds]).T
        values = 2 * (np.clip(self.references[0], low, high) - low) / (high - low) - 1
        labels = np.array(self.references[1])
        own = np.array([name == device for name, pairs in self.bounds.items() for _ in pairs])
        return Balls(
            {label: values[labels == label].mean(axis=0)[own] for label in set(labels.tolist())},
            Scaling.of(values, labels).units[own],
            self._radius(device),
        )

    def _radius(self, device: str) -> float:
        return RADIUS * math.sqrt(self._share(device))

    def _share(self, device: str) -> float:
        return len(self.bounds[device]) / sum(map(len, self.bounds.values()))

    def _labeller(self) -> str:
        return self.label_device or next(iter(self.bounds))

    def _bounds_of(self, device: str) -> NDArray[np.float64]:
        if device not in self.bounds:
            raise ConfigError(
                f"Device {device!r} has no bounds. Add them, or use one of: "
                f"{', '.join(self.bounds)}."
            )
        return np.array(self.bounds[device])

    def _label_epsilon(self) -> float:
        return self.epsilon * self.label_share if self.classes and not self.public_labels else 0.0

    def _multiplier(self, device: str) -> float:
        epsilon, devices = self.epsilon - self._label_epsilon(), len(self.bounds)
        if self.split == "even":
            return gaussian_multiplier(epsilon / devices, self.delta / devices)
        # Shares in proportion to the number of signals give the least total variance.
        return gaussian_multiplier(epsilon, self.delta) / math.sqrt(self._share(device))

    def _unit_sigma(self, device: str) -> float:
        """The noise on signals scaled to [0, 1], or else to the references' units."""
        box = math.sqrt(len(self.bounds[device]))
        diameter = box if self.references is None else 2 * self._radius(device)
        return self._multiplier(device) * diameter / self.block


@dataclass(frozen=True, kw_only=True)
class NoisedRecords:
    """Tell the mod that the app trains on records with device noise. The mod adds none itself.

    Parameters
    ----------
    public_evaluation : bool (default: False)
        Declare that the evaluate function reads no raw protected data. Otherwise it is not called.
    """

    public_evaluation: bool = False

    def __post_init__(self) -> None:
        checks.flag("public_evaluation", self.public_evaluation)


def _checked_bounds(bounds: Mapping[str, Bounds]) -> dict[str, Bounds]:
    if not isinstance(bounds, Mapping) or not bounds:
        raise ConfigError('bounds must name each device, as in {"pump": [(0, 10), (-1, 1)]}.')
    checked: dict[str, Bounds] = {}
    for device, pairs in bounds.items():
        try:
            table = np.array(pairs, dtype=np.float64)
        except (TypeError, ValueError):
            table = np.empty(0)
        if not (
            table.shape[1:] == (2,)
            and table.size
            and (np.abs(table) < 1e100).all()
            and (table[:, 0] < table[:, 1]).all()
        ):
            raise ConfigError(
                f"Device {device!r} needs one finite (low, high) for each signal, with low "
                "below high."
            )
        checked[device] = tuple((low, high) for low, high in table.tolist())
    return checked
