"""The options that the strategy and the workflow share."""

import math
from dataclasses import dataclass
from numbers import Integral, Real

from flower_ppfl.core.ciphers.cipher import choose_cipher
from flower_ppfl.core.ciphers.encoding import MAX_NODES
from flower_ppfl.core.ciphers.keys import require_key_bits
from flower_ppfl.core.protocol.incentives import Incentives
from flower_ppfl.core.protocol.messages import Reveal
from flower_ppfl.core.protocol.node.policy import SMALLEST_COHORT
from flower_ppfl.errors import ConfigError


@dataclass(frozen=True)
class Options:
    """See `BlindedPaillierStrategy`."""

    reveal: str
    min_cohort: int
    cipher: str
    key_bits: int
    incentives: Incentives | None
    resume: bool | str
    needs_only_mean: bool
    patience: float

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
        if not (isinstance(self.patience, Real) and 0 < float(self.patience) < math.inf):
            raise ConfigError(f"patience is {self.patience!r}. Give a positive number of seconds.")
        if not isinstance(self.resume, bool | str):
            raise ConfigError(f"resume is {self.resume!r}. Give True, False or a training's id.")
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
        return [
            f"The server reads each node's weight, the mean of the metrics, and {model}.",
            f"Nodes read the global model, a mean over at least {self.min_cohort} of them.",
            "Nobody reads a node's update, unless every blinder helps the server.",
        ]
