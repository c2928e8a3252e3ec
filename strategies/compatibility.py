"""What a wrapped strategy needs to see, and whether it may."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from flower_ppfl.core.protocol.messages import Phase, Reveal
from flower_ppfl.errors import ConfigError
from flower_ppfl.flower_internals import is_flowers
from flower_ppfl.strategies.options import Options

# Flower's classes that define the aggregation. Both of its APIs use these names.
_AVERAGING = {"FedAvg", "FaultTolerantFedAvg"}
_OPTIMISING = {"FedAvgM", "FedAdam", "FedYogi", "FedAdagrad"}
_ADAPTIVE = "DifferentialPrivacyClientSideAdaptiveClipping"
_NOISING = {"DifferentialPrivacyClientSideFixedClipping", _ADAPTIVE}

MINIMUMS = {
    Phase.TRAIN: ("min_train_nodes", "min_fit_clients"),
    Phase.EVALUATE: ("min_evaluate_nodes", "min_evaluate_clients"),
}
FRACTIONS = {Phase.TRAIN: "fraction_train", Phase.EVALUATE: "fraction_evaluate"}


@dataclass(frozen=True)
class Needs:
    """What a wrapped strategy is made of, and what it asks of a cohort."""

    layers: list[Any]
    """The strategy's wrappers from the outside in, and then the strategy."""
    optimises: bool
    noising: Any
    """The layer that adds Flower's central noise, if there is one."""
    adapts_clipping: bool
    averages: bool
    """Whether the innermost layer builds on Flower's FedAvg."""
    min_cohort: int

    @property
    def core(self) -> Any:
        return self.layers[-1]

    @property
    def exact_cohort(self) -> int | None:
        """The number of equal weights that Flower's central noise is sized for."""
        return int(self.noising.num_sampled_clients) if self.noising else None

    def fewest_nodes(self, phase: Phase) -> int:
        """Return how many nodes the strategy needs. The run waits, as Flower would for ever."""
        if getattr(self.core, FRACTIONS[phase], 1) == 0:
            return 0
        names = (*MINIMUMS[phase], "min_available_nodes", "min_available_clients")
        wanted: list[int] = [getattr(self.core, name, 1) for name in names]
        exact = self.exact_cohort if phase is Phase.TRAIN else None
        return max(*wanted, self.min_cohort, exact or 1)

    def raised(self, minimum: int) -> int:
        """Flower samples as few as 2 nodes by default, which could never be unblinded."""
        return minimum and max(minimum, self.min_cohort)

    def objection(self, weights: Collection[float]) -> str:
        """Say why the strategy cannot use a cohort, before anything is unblinded."""
        if self.exact_cohort and (len(weights), len(set(weights))) != (self.exact_cohort, 1):
            return (
                f"client-side clipping sizes its noise for exactly {self.exact_cohort} nodes of "
                f"equal weight, and {len(weights)} contributed, with {len(set(weights))} different "
                "weights; have every node report the same weight"
            )
        return ""


def examine(strategy: Any, method: str, options: Options) -> Needs:
    """Refuse those of Flower's strategies that cannot work. ``method`` is their aggregation.

    The user's own code is not judged here. It runs, and fails if it reads what is hidden.
    """
    layers = [strategy]
    while (inner := _wrapped_by(layers[-1], method)) is not None and inner not in layers:
        layers.append(inner)
    kinds = [_flowers_classes(layer, method) for layer in layers]
    everything, name = set().union(*kinds), type(strategy).__name__
    if "QFedAvg" in everything:
        raise ConfigError(
            "Flower's QFedAvg needs each node's own update, which the server never sees. Use "
            "FedAvg, and have each node report h as its weight and w - delta/h as its arrays, as "
            "in flower-ppfl's examples/recipes."
        )
    if not everything <= _AVERAGING | _OPTIMISING | _NOISING:
        raise ConfigError(
            f"{name} needs each node's own update, which the server never sees. Use FedAvg, "
            "FedProx, or a strategy that computes on the mean, such as FedAdam."
        )
    if not everything <= _AVERAGING and options.reveal != Reveal.EVERY_ROUND:
        raise ConfigError(
            f"{name} computes on each round's mean, which the server cannot read with "
            f'reveal="{options.reveal}". Pass reveal="every-round", or use FedAvg or FedProx.'
        )
    needs = Needs(
        layers=layers,
        optimises=bool(kinds[-1] & _OPTIMISING),
        noising=next(
            (layer for layer, kind in zip(layers, kinds, strict=True) if kind & _NOISING), None
        ),
        adapts_clipping=_ADAPTIVE in everything,
        averages=bool(kinds[-1] & _AVERAGING),
        min_cohort=options.min_cohort,
    )
    if needs.exact_cohort and needs.exact_cohort < options.min_cohort:
        raise ConfigError(
            f"num_sampled_clients is {needs.exact_cohort}, below min_cohort. Sample more nodes."
        )
    if options.resume and any(getattr(layer, "accountant", None) for layer in layers):
        raise ConfigError(
            "A resumed run would forget what Flower's privacy accountant has spent. Drop resume, "
            "or use the mod's UpdateNoise, whose ledger is durable."
        )
    return needs


def has_flowers_own(layers: Collection[Any], method: str) -> bool:
    """Tell whether no code of the user's runs when this method is called."""
    return all(is_flowers(getattr(layer, method)) for layer in layers)


def _wrapped_by(layer: Any, method: str) -> Any:
    """Return a layer's ``strategy``, or the only one that a layer with no aggregation holds."""
    if hasattr(named := getattr(layer, "strategy", None), method):
        return named
    held = [value for value in vars(layer).values() if hasattr(type(value), method)]
    return held[0] if len(held) == 1 and not _flowers_classes(layer, method) else None


def _flowers_classes(strategy: Any, method: str) -> set[str]:
    """Name Flower's classes whose aggregation the strategy uses or builds on."""
    return {
        kind.__name__
        for kind in type(strategy).__mro__
        if is_flowers(kind)
        and method in vars(kind)
        and not getattr(vars(kind)[method], "__isabstractmethod__", False)
    }
