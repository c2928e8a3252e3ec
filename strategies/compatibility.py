"""What a wrapped strategy needs to see, and whether it may."""

from dataclasses import dataclass
from typing import Any

from flower_ppfl.core.protocol.messages import Phase, Reveal
from flower_ppfl.core.protocol.server.rounds import Tally
from flower_ppfl.errors import ConfigError
from flower_ppfl.strategies.options import Options

# Flower's classes that define the aggregation. Both of its APIs use these names.
_AVERAGING = {"FedAvg", "FaultTolerantFedAvg"}
_OPTIMISING = {"FedAvgM", "FedAdam", "FedYogi", "FedAdagrad"}
_NOISING = {"DifferentialPrivacyClientSideFixedClipping"}

_MINIMUMS = {
    Phase.TRAIN: ("min_train_nodes", "min_fit_clients"),
    Phase.EVALUATE: ("min_evaluate_nodes", "min_evaluate_clients"),
}
_FRACTIONS = {Phase.TRAIN: "fraction_train", Phase.EVALUATE: "fraction_evaluate"}


@dataclass(frozen=True)
class Needs:
    core: Any
    """The strategy inside any wrappers, which holds the sampling settings."""
    mean: bool
    """Whether it computes on the mean, beyond taking it as the new model."""
    optimises: bool
    exact_cohort: int | None
    """The number of equal weights that its noise is sized for."""

    def fewest_nodes(self, phase: Phase) -> int:
        """Return how many nodes it waits for. It would wait forever, so we do the waiting."""
        if getattr(self.core, _FRACTIONS[phase], 1) == 0:
            return 0
        names = (*_MINIMUMS[phase], "min_available_nodes", "min_available_clients")
        wanted: list[int] = [getattr(self.core, name, 1) for name in names]
        return max(*wanted, self.exact_cohort or 1 if phase is Phase.TRAIN else 1)

    def objection(self, tally: Tally) -> str | None:
        weights = list(tally.weights.values())
        if self.exact_cohort and (len(weights), len(set(weights))) != (self.exact_cohort, 1):
            return (
                f"client-side clipping sizes its noise for exactly {self.exact_cohort} nodes of "
                f"equal weight, and {len(weights)} contributed, with {len(set(weights))} different "
                "weights; have every node report the same weight"
            )
        return None


def examine(strategy: Any, method: str, options: Options) -> Needs:
    """Refuse a strategy that cannot work with these options. ``method`` is its aggregation."""
    layers = [strategy]
    while hasattr(inner := getattr(layers[-1], "strategy", None), method) and inner not in layers:
        layers.append(inner)
    kinds = {kind for layer in layers for kind in _kinds(layer, method, options)}
    name = type(strategy).__name__
    needs = Needs(
        core=layers[-1],
        mean=not kinds <= _AVERAGING,
        optimises=bool(kinds & _OPTIMISING),
        exact_cohort=next(
            (s.num_sampled_clients for s in layers if _NOISING & set(_kinds(s, method, options))),
            None,
        ),
    )
    if needs.mean and options.reveal != Reveal.EVERY_ROUND:
        raise ConfigError(
            f"{name} computes on each round's mean, which the server cannot read with "
            f'reveal="{options.reveal}". Pass reveal="every-round", or use FedAvg or FedProx.'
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
    # Flower samples as few as 2 nodes by default, which could never be unblinded.
    for minimum in (*_MINIMUMS[Phase.TRAIN], *_MINIMUMS[Phase.EVALUATE]):
        if 0 < getattr(needs.core, minimum, 0) < options.min_cohort:
            setattr(needs.core, minimum, options.min_cohort)
    return needs


def _kinds(strategy: Any, method: str, options: Options) -> list[str]:
    """Name the classes whose aggregation the strategy uses or builds on."""
    name = type(strategy).__name__
    definers = [
        kind
        for kind in type(strategy).__mro__
        if method in vars(kind) and not getattr(vars(kind)[method], "__isabstractmethod__", False)
    ]
    ours = [kind.__name__ for kind in definers if kind.__module__.startswith("flwr.")]
    if not set(ours) <= _AVERAGING | _OPTIMISING | _NOISING:
        raise ConfigError(
            f"{name} needs each node's own update, which the server never sees. Use FedAvg, "
            "FedProx, or a strategy that computes on the mean, such as FedAdam."
        )
    if len(ours) == len(definers) and method not in vars(strategy):
        return ours
    if not options.needs_only_mean:
        raise ConfigError(
            f"{name} has its own {method}, which would get the mean in place of every node's "
            'update. If that is all it needs, pass needs_only_mean=True and reveal="every-round".'
        )
    return [*ours, "custom"]
