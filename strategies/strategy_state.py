"""What a checkpoint keeps of the wrapped strategy, so that a resumed run equals a whole one."""

import copy
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import Any

from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.errors import ConfigError
from flower_ppfl.flower_internals import ROUND_KEY, is_flowers, state_attributes
from flower_ppfl.logs import logger
from flower_ppfl.strategies import plain_data
from flower_ppfl.strategies.compatibility import Needs

Config = MutableMapping[str, Any]


@dataclass
class _Watched:
    """A config that a loop passes to the strategy in every round."""

    config: Config
    start: dict[str, Any]

    def changes(self) -> dict[str, list[Any]]:
        """Return each changed key's starting and present value. None stands for its absence."""
        keys = [key for key in {**self.start, **self.config} if key != ROUND_KEY]
        pairs = {key: [self.start.get(key), self.config.get(key)] for key in keys}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


class StrategyState:
    """The configs, the attributes of Flower's optimisers, and any ``state_dict()``."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs
        self._watched: dict[str, _Watched | None] = {}
        """By phase. None where the loop makes a new config for each round."""
        self._unrestored: dict[str, dict[str, list[Any]]] = {}
        """By phase, the stored changes that no config has been given yet."""
        for layer in needs.layers:
            if hasattr(layer, "state_dict") != hasattr(layer, "load_state_dict"):
                raise ConfigError(
                    f"{type(layer).__name__} has only one of state_dict and load_state_dict, so "
                    "its state could not be resumed. Give it both."
                )

    def capture(self) -> Arrays:
        configs = {phase: watched.changes() for phase, watched in self._watched.items() if watched}
        layers = [
            {name: getattr(layer, name) for name in state_attributes(layer)}
            | ({"state_dict": layer.state_dict()} if _offers_state(layer) else {})
            for layer in self._needs.layers
        ]
        configs |= self._unrestored
        if not any([*configs.values(), *layers]):
            return {}
        return plain_data.pack({"configs": configs, "layers": layers})

    def restore(self, stored: Arrays) -> None:
        """Give the strategy its state. The configs get theirs in `note_config`."""
        state, layers = plain_data.unpack(stored) if stored else {}, self._needs.layers
        self._unrestored, saved = state.get("configs", {}), state.get("layers", [])
        if len(saved) != len(layers):
            saved = [{} for _ in layers]
        for layer, own in zip(layers, saved, strict=True):
            name, attributes = type(layer).__name__, state_attributes(layer)
            if own.keys() >= set(attributes):
                vars(layer).update({attribute: own[attribute] for attribute in attributes})
            elif hasattr(layer, "aggregate_fit"):
                raise ConfigError(
                    f"The checkpoint has no state of {name}, which on the older API keeps its own "
                    "copy of the model. Resume with the strategy that the training had."
                )
            else:
                logger.warning("The checkpoint has no state of %s, which starts from zero.", name)
            if restored := _offers_state(layer) and "state_dict" in own:
                layer.load_state_dict(own["state_dict"])
            if not is_flowers(type(layer)):
                logger.info(
                    "%s's own attributes start afresh, except %s.",
                    name,
                    "those in its state_dict()"
                    if restored
                    else "if it offers state_dict() and load_state_dict()",
                )

    def note_config(self, phase: Phase, config: object, *, is_used: bool) -> None:
        """Hear of a config that the loop passes, and restore it before the strategy first uses it.

        A key that differs from its stored starting value is left alone: the user has changed it,
        or the loop sets it itself.
        """
        watched = self._watched.get(phase)
        if not isinstance(config, MutableMapping) or (watched and watched.config is not config):
            watched = self._watched[phase] = None
        elif phase not in self._watched:
            watched = self._watched[phase] = _Watched(config, copy.deepcopy(dict(config)))
        changes = self._unrestored.get(phase, {})
        for key in [
            key for key in changes if not watched or watched.config.get(key) != changes[key][0]
        ]:
            del changes[key]
        if watched and is_used:
            for key, (_, value) in self._unrestored.pop(phase, {}).items():
                if value is None:
                    del watched.config[key]
                else:
                    watched.config[key] = value


def _offers_state(layer: Any) -> bool:
    """A wrapper that only passes attributes on has no state of its own."""
    return hasattr(type(layer), "state_dict")
