"""Stand between a node's own functions and the mod, so that nothing leaves around the noise."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from flwr.app import Context

from flower_ppfl.core.protocol.outcome import Arrays, Outcome
from flower_ppfl.errors import BudgetError, ConfigError
from flower_ppfl.logs import logger
from flower_ppfl.noise import Account, DpSgd, Ledger, NoisedRecords, UpdateNoise, checks
from flower_ppfl.noise.caps import PREFIX
from flower_ppfl.noise.dp_sgd import RECORD_COUNT, protecting_records
from flower_ppfl.noise.reply import as_sent, forms_of
from flower_ppfl.noise.sampling import add_gaussian
from flower_ppfl.noise.spending import SpendingPlan
from flower_ppfl.noise.update import check_shareable, noised_model

if TYPE_CHECKING:
    from flower_ppfl.clients.dp_sgd_guards import Guard

__all__ = ["DpSgd", "NoiseOption", "UpdateNoise", "protect", "refuse_if_protected"]

Noise = UpdateNoise | DpSgd | NoisedRecords | None
NoiseOption = Noise | Callable[[Context], Noise]
"""The mod's ``noise``: the settings, or a function that makes them, say from run config."""

_DATA_SIZE_KEY = "ppfl-data-size"
_PUBLIC_EVALUATION_KEY = "ppfl-public-evaluation"


@dataclass
class DpSgdRound:
    """What `protect` and `private_batches` tell each other while a train function runs."""

    settings: DpSgd
    plan: SpendingPlan
    ledger: Ledger
    run: str
    public_size: int | None
    guard: "Guard"
    size: float | None = None
    """The number of records as others may know it. It is set once the round is charged."""

    @property
    def largest_size(self) -> float:
        """A public figure that the number of records is unlikely to pass."""
        assert self.size
        count = self.plan.once.get(RECORD_COUNT)
        return self.size + (5 * count.multiplier if count else 0)

    @property
    def multiplier(self) -> float:
        """Each step's noise, over the clip norm."""
        assert self.plan.each_round
        return self.plan.each_round.multiplier

    def charge(self, records: int) -> float:
        """Pay for a round, and return the number of records as others may know it."""
        estimate = None
        if self.public_size is None:
            sigma = self.plan.once[RECORD_COUNT].multiplier
            noised = add_gaussian(np.array([float(records)]), sigma).item()
            # Gradients are divided by it, so an estimate lost in its noise must not be near zero.
            estimate = max(noised, sigma, 1.0)
        entry = self.ledger.charge_round(Account.DP_SGD, self.run, self.plan, estimate)
        self.size = float(self.public_size or entry.noised_count or 1)
        return self.size


dp_sgd_round: ContextVar[DpSgdRound | None] = ContextVar("dp_sgd_round", default=None)


def resolve(noise: NoiseOption, context: Context) -> Noise:
    """Return the settings that the mod's ``noise`` option stands for in this run."""
    settings = noise(context) if callable(noise) else noise
    if not isinstance(settings, Noise):
        raise ConfigError(
            f"noise is a {type(settings).__name__}. Give UpdateNoise, DpSgd, NoisedRecords, or a "
            "function of the Context that returns one. Device noise belongs where records are "
            "collected."
        )
    return settings


def protect(
    run: Callable[[], Outcome],
    *,
    noise: NoiseOption,
    context: Context,
    training: bool,
    received: Arrays,
    min_cohort: int,
    training_id: str,
) -> Outcome:
    """Call the node's train or evaluate function, and return what may leave the node.

    One budget covers the training, however many runs resume it.
    """
    settings = resolve(noise, context)
    if not (training and isinstance(settings, UpdateNoise | DpSgd)):
        received = {}  # Only noise needs the model, and the app is about to make its own copy.
    ledger = Ledger.of_node(context.node_config)
    _require_capped_noise(settings, ledger)
    if not training:
        return _evaluate(run, settings, ledger, context)
    if not isinstance(settings, UpdateNoise | DpSgd):
        return run()
    declared = context.node_config.get(_DATA_SIZE_KEY, settings.public_size)
    public_size = checks.public_size(declared, _DATA_SIZE_KEY)
    if isinstance(settings, UpdateNoise):
        return Outcome(
            weight=1.0,
            data_size=public_size or 1,
            arrays=_noise_update(run, settings, ledger, training_id, received, min_cohort),
            metrics={},
            largest_step=settings.largest_step(min_cohort),
            noise=settings.sigma(min_cohort),
            shares_noise=settings.plan(min_cohort).shared_over > 1,
        )
    from flower_ppfl.clients.dp_sgd_guards import Guard  # It loads PyTorch.

    plan = settings.plan(count_records=public_size is None)
    ledger.check_round(Account.DP_SGD, training_id, plan)
    current = DpSgdRound(settings, plan, ledger, training_id, public_size, Guard(received))
    sent = forms_of(received)
    del received
    weight, trained = _run_dp_sgd(run, current)
    arrays = as_sent(sent, trained)
    current.guard.check_reply(arrays)
    return Outcome(weight=weight, data_size=public_size or 1, arrays=arrays, metrics={})


def refuse_if_protected(noise: NoiseOption, context: Context) -> None:
    """Raise `BudgetError` if the node has noise or a cap, as a secure sum would go around both."""
    ledger = Ledger.of_node(context.node_config)
    if resolve(noise, context) or ledger.caps().epsilons or ledger.has_device_noise():
        raise BudgetError(
            "This node protects its data with noise or a cap, and a secure sum has no noise. "
            "Leave the node out of the sum."
        )


def _evaluate(
    run: Callable[[], Outcome], settings: Noise, ledger: Ledger, context: Context
) -> Outcome:
    def is_public() -> bool:
        if (declared := context.node_config.get(_PUBLIC_EVALUATION_KEY)) is not None:
            return checks.flag(_PUBLIC_EVALUATION_KEY, declared)
        if settings:
            return settings.public_evaluation
        return not (ledger.has_device_noise() or Account.DEVICE in ledger.caps().epsilons)

    if is_public():
        outcome = run()
        if is_public():  # The function may have been the first to noise the node's records.
            return outcome
    logger.info(
        "Evaluation is skipped, as its metrics would leave without noise. If its data needs no "
        "protection, set public_evaluation=True in the mod's noise (for device noise, give it "
        "NoisedRecords), or %s=true in node config.",
        _PUBLIC_EVALUATION_KEY,
    )
    return Outcome(weight=1, data_size=0, arrays={}, metrics={})


def _require_capped_noise(settings: Noise, ledger: Ledger) -> None:
    """A cap would mean nothing if a run could avoid it by adding no noise, or another kind."""
    capped = sorted(ledger.caps().epsilons.keys() - {Account.DEVICE})
    used = Account.UPDATE if isinstance(settings, UpdateNoise) else Account.DP_SGD
    # Records may have been noised before the ledger knew of the cap, or in overlapping windows.
    ledger.check_cap(Account.DEVICE)
    if capped and (not isinstance(settings, UpdateNoise | DpSgd) or used not in capped):
        raise BudgetError(
            f"This node's operator set {' and '.join(PREFIX + account for account in capped)}, so "
            f"it joins only runs with {' or '.join(capped)} noise. Set the mod's noise option."
        )


def _noise_update(
    run: Callable[[], Outcome],
    settings: UpdateNoise,
    ledger: Ledger,
    training_id: str,
    received: Arrays,
    min_cohort: int,
) -> Arrays:
    plan, sigma = settings.plan(min_cohort), settings.sigma(min_cohort)
    if plan.shared_over > 1:
        check_shareable(received, settings.clip_norm, sigma)
    ledger.check_round(Account.UPDATE, training_id, plan)
    arrays = noised_model(received, run().arrays, settings.clip_norm, sigma)
    ledger.charge_round(Account.UPDATE, training_id, plan)
    return arrays


def _run_dp_sgd(run: Callable[[], Outcome], current: DpSgdRound) -> tuple[float, Arrays]:
    token, protecting = dp_sgd_round.set(current), protecting_records.set(True)
    try:
        with current.guard.watching():
            arrays = run().arrays
    finally:
        dp_sgd_round.reset(token)
        protecting_records.reset(protecting)
    if current.size is None:
        raise ConfigError(
            "The mod is set to DP-SGD, but the train function did not use it, so its model stays "
            "on the node. Train inside `with private_batches(model, optimizer, data) as batches`."
        )
    return current.size, arrays
