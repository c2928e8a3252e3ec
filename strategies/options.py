"""The options that the strategy and the workflow share."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TypedDict

from flower_ppfl.core.ciphers.cipher import choose_cipher
from flower_ppfl.core.ciphers.paillier.keys import require_key_bits
from flower_ppfl.core.ciphers.sizing import MAX_NODES
from flower_ppfl.core.protocol.messages import Reveal
from flower_ppfl.core.protocol.node.policy import SMALLEST_COHORT
from flower_ppfl.core.protocol.server.context import SessionSettings
from flower_ppfl.core.protocol.server.training import Criterion
from flower_ppfl.core.state.names import NodeNames
from flower_ppfl.errors import ConfigError
from flower_ppfl.flower_internals import MESSAGE_TTL_SECONDS
from flower_ppfl.logs import logger
from flower_ppfl.strategies.incentives import Incentives

_FOR_EVER_SECONDS = 1e9  # A message needs a finite lifetime.


class Keywords(TypedDict, total=False):
    """`Options`, as keyword arguments."""

    reveal: str
    min_cohort: int
    cipher: str
    key_bits: int
    incentives: Incentives | None
    resume: bool | str
    needs_only_mean: bool
    patience: float
    max_change: float | None
    fixed_groups: bool
    keep_best: tuple[str, str] | None


@dataclass(frozen=True)
class Options:
    """See `BlindedPaillierStrategy`."""

    reveal: str = "never"
    min_cohort: int = 3
    cipher: str = "auto"
    key_bits: int = 3072
    incentives: Incentives | None = None
    resume: bool | str = False
    needs_only_mean: bool = False
    patience: float = 180
    max_change: float | None = None
    fixed_groups: bool = True
    keep_best: tuple[str, str] | None = None

    def __post_init__(self) -> None:
        if self.reveal not in list(Reveal):
            raise ConfigError(
                f'reveal is {self.reveal!r}. Choose "never", "final" or "every-round".'
            )
        whole = isinstance(self.min_cohort, Integral)
        if not (whole and SMALLEST_COHORT <= self.min_cohort <= MAX_NODES):
            raise ConfigError(
                f"min_cohort is {self.min_cohort!r}. Give a whole number from {SMALLEST_COHORT} "
                f"to {MAX_NODES}: the sum over one node is that node's update."
            )
        choose_cipher(self.cipher, 1)
        require_key_bits(self.key_bits)
        _require_positive("patience", self.patience, "of seconds")
        if self.max_change is not None:
            _require_positive("max_change", self.max_change, "for the L2 norm, or None")
        for name in ("needs_only_mean", "fixed_groups"):
            if not isinstance(getattr(self, name), bool):
                raise ConfigError(f"{name} is {getattr(self, name)!r}. Give True or False.")
        if not isinstance(self.resume, bool | str):
            raise ConfigError(f"resume is {self.resume!r}. Give True, False or a training's id.")
        match self.keep_best:
            case None | [str(), "min" | "max"]:
                pass
            case other:
                raise ConfigError(
                    f'keep_best is {other!r}. Give a metric and a direction, as in ("loss", "min") '
                    'or ("accuracy", "max").'
                )
        methods = ("selected", "finished", "close")
        if self.incentives is not None and not all(hasattr(self.incentives, m) for m in methods):
            raise ConfigError(
                "incentives needs the methods selected, finished and close. "
                "Pass ContractRewards(), or see flower_ppfl.strategies.Incentives."
            )

    def require_central_evaluation(self) -> None:
        if self.reveal == Reveal.NEVER:
            raise ConfigError(
                'evaluate_fn needs a model that the server can read, and reveal is "never". Pass '
                'reveal="final" or "every-round", or evaluate on the nodes.'
            )

    def who_reads_what(self) -> list[str]:
        model = {
            Reveal.NEVER: "never the global model",
            Reveal.FINAL: "the final model only",
            Reveal.EVERY_ROUND: "the global model of every round",
        }[Reveal(self.reveal)]
        if self.min_cohort > SMALLEST_COHORT:
            secrecy = (
                "A node's update stays hidden unless every blinder, or all the other members of "
                "its cohort, work against it."
            )
        else:
            secrecy = "In a cohort of two, each node can work out the other's update from the mean."
        return [
            f"The server reads each node's weight, one total of each metric, and {model}.",
            f"Nodes read the global model, a mean over at least {self.min_cohort} of them.",
            secrecy,
        ]

    def log_who_reads_what(self, *, evaluates_centrally: bool) -> None:
        logger.info("Under blinded Paillier encryption:")
        for line in self.who_reads_what():
            logger.info("\t├── %s", line)
        if evaluates_centrally and self.reveal == Reveal.FINAL:
            logger.info(
                "\t├── evaluate_fn is called for the first and the last model only, and skipped in "
                'between. For every round, pass reveal="every-round".'
            )

    def settings(
        self, run_id: int, timeout: float | None, *, summing: bool = False
    ) -> SessionSettings:
        return SessionSettings(
            run_id=run_id,
            reveal=Reveal(self.reveal),
            min_cohort=int(self.min_cohort),
            cipher=self.cipher,
            key_bits=int(self.key_bits),
            patience=self.patience,
            timeout=checked_timeout(timeout),
            max_change=self.max_change and float(self.max_change),
            keep_best=Criterion(best[0], best[1] == "min") if (best := self.keep_best) else None,
            summing=summing,
            wants_attachments=self.incentives is not None,
            name_of=NodeNames(),
        )


def checked_timeout(timeout: float | None) -> float:
    """Without a timeout, Flower waits until the message expires."""
    if timeout is not None and not timeout > 0:
        raise ConfigError(f"timeout is {timeout!r}. Give a positive number of seconds.")
    return min(timeout or MESSAGE_TTL_SECONDS, _FOR_EVER_SECONDS)


def _require_positive(name: str, value: object, unit: str) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ConfigError(f"{name} is {value!r}. Give a positive number {unit}.")
