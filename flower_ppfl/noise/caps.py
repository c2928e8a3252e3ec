"""An operator's limits on what a node may spend in its lifetime."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import flower_ppfl.noise.checks as checks
from flower_ppfl.errors import ConfigError
from flower_ppfl.noise.spending import Account

PREFIX = "ppfl-cap-"
_DELTA_KEY = f"{PREFIX}delta"
_DEFAULT_DELTA = 1e-5


@dataclass(frozen=True)
class Caps:
    """The most epsilon for each capped account.

    The delta is the operator's too, as a run could make any noise look cheap with a large one.
    """

    epsilons: Mapping[Account, float] = field(default_factory=dict)
    delta: float = _DEFAULT_DELTA

    @classmethod
    def from_node_config(cls, node_config: Mapping[str, object]) -> Self:
        accounts = {f"{PREFIX}{account}": account for account in Account}
        known = [*accounts, _DELTA_KEY]
        for key in node_config:
            # A misspelt cap would otherwise be no cap.
            if key.lower().replace("_", "-").startswith(PREFIX[:-1]) and key not in known:
                raise ConfigError(f"Node config has no key {key!r}. Use {', '.join(known)}.")
        return cls(
            {
                account: checks.epsilon(node_config[key], key)
                for key, account in accounts.items()
                if key in node_config
            },
            checks.delta(node_config.get(_DELTA_KEY, _DEFAULT_DELTA), _DELTA_KEY),
        )
