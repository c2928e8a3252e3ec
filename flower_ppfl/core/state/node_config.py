"""Reading an operator's policy from node config."""

import difflib
from collections.abc import Mapping
from pathlib import Path

from flower_ppfl.core.protocol.messages import MAX_BLINDERS, Reveal
from flower_ppfl.core.protocol.node.policy import SMALLEST_COHORT, Policy
from flower_ppfl.core.state.roster import parse_identity, read_roster
from flower_ppfl.errors import ConfigError

_KEYS = [
    f"ppfl-{name}"
    for name in (
        *("home", "role", "roster", "blinders", "min-cohort", "max-reveal", "max-share"),
        *("allow-loosening", "allow-mixed-config", "public-evaluation"),
        *("data-size", "payout-address"),
        *("cap-device", "cap-dp-sgd", "cap-update", "cap-delta"),
    )
]


def read_policy(config: Mapping[str, object], max_share: float) -> Policy:
    """Return the node's policy. A misspelt pin would protect nothing, so it is an error."""
    for key in config:
        if key.lower().startswith("ppfl") and key not in _KEYS:
            [closest] = difflib.get_close_matches(key.lower(), _KEYS, n=1, cutoff=0)
            raise ConfigError(f"Node config has the unknown key {key!r}. Did you mean {closest}?")
    path = config.get("ppfl-roster")
    roster = None if path is None else read_roster(Path(str(path)).expanduser())
    min_cohort = config.get("ppfl-min-cohort", SMALLEST_COHORT)
    if type(min_cohort) is not int or min_cohort < SMALLEST_COHORT:
        raise ConfigError(f"ppfl-min-cohort must be a whole number from {SMALLEST_COHORT}.")
    return Policy(
        marked_blinder=_choice(config, "ppfl-role", ["blinder", "trainer"]) == "blinder",
        roster=None if roster is None else frozenset(roster),
        blinders=_blinders(config.get("ppfl-blinders"), roster),
        min_cohort=min_cohort,
        max_reveal=Reveal(_choice(config, "ppfl-max-reveal", list(Reveal))),
        max_share=checked_share("ppfl-max-share", config.get("ppfl-max-share", max_share)),
        allow_loosening=_flag(config, "ppfl-allow-loosening"),
        allow_mixed_config=_flag(config, "ppfl-allow-mixed-config"),
    )


def checked_share(name: str, value: object) -> float:
    if not isinstance(value, int | float) or value is True or not 0 < value <= 1:
        raise ConfigError(f"{name} must be a number above 0 and up to 1, such as 0.5.")
    return float(value)


def _flag(config: Mapping[str, object], key: str) -> bool:
    if not isinstance(value := config.get(key, False), bool):
        raise ConfigError(f"{key} must be true or false, without quotes.")
    return value


def _choice(config: Mapping[str, object], key: str, choices: list[str]) -> str:
    """The last choice is the default."""
    value = str(config.get(key, choices[-1])).strip().lower()
    if value not in choices:
        raise ConfigError(f"{key} is {value!r}. Set it to one of: {', '.join(choices)}.")
    return value


def _blinders(listed: object, roster: Mapping[bytes, str] | None) -> frozenset[bytes]:
    if listed is None:
        return frozenset()
    by_name = {name: key for key, name in (roster or {}).items()}
    try:
        entries = [entry.strip() for entry in str(listed).split(",")]
        blinders = frozenset(by_name.get(entry) or parse_identity(entry) for entry in entries)
    except ConfigError as error:
        raise ConfigError(f"ppfl-blinders takes roster names or identity keys. {error}") from None
    if len(blinders) > MAX_BLINDERS or (roster is not None and not blinders <= roster.keys()):
        raise ConfigError(f"ppfl-blinders may name up to {MAX_BLINDERS} nodes, all in the roster.")
    return blinders
