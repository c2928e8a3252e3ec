"""The workflow, for strategies of Flower's older API."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, cast

from flwr.app import Context
from flwr.server import LegacyContext
from flwr.server.strategy import Strategy
from flwr.server.workflow.constant import MAIN_CONFIGS_RECORD, MAIN_PARAMS_RECORD, Key
from flwr.serverapp import Grid

from flower_ppfl.core.protocol.incentives import Incentives
from flower_ppfl.errors import ConfigError
from flower_ppfl.flower_records import to_arrays
from flower_ppfl.logs import logger
from flower_ppfl.strategies.compatibility import examine
from flower_ppfl.strategies.legacy_api import LegacyStrategy
from flower_ppfl.strategies.options import Options
from flower_ppfl.strategies.run import open_run


class BlindedPaillierWorkflow:
    """Blinded Paillier aggregation for a strategy from ``flwr.server.strategy``.

    Pass it to ``DefaultWorkflow`` as ``fit_workflow``. It also does each round's evaluation. The
    strategy needs ``initial_parameters``, and the options are `BlindedPaillierStrategy`'s.
    The final model is left in ``context.state["parameters"]``.
    """

    def __init__(
        self,
        *,
        reveal: str = "never",
        min_cohort: int = 3,
        cipher: str = "auto",
        key_bits: int = 3072,
        incentives: Incentives | None = None,
        resume: bool | str = False,
        needs_only_mean: bool = False,
        patience: float = 180,
    ) -> None:
        self._options = Options(
            reveal, min_cohort, cipher, key_bits, incentives, resume, needs_only_mean, patience
        )
        self._rounds: Generator[None, None, None] | None = None

    def __call__(self, grid: Grid, context: Context) -> None:
        if not isinstance(context, LegacyContext):
            raise ConfigError("Give the workflow a LegacyContext, through DefaultWorkflow.")
        if isinstance(context.strategy, _AlreadyEvaluated):
            context.strategy = context.strategy.strategy
        if context.state.config_records[MAIN_CONFIGS_RECORD][Key.CURRENT_ROUND] == 1:
            self._rounds = self._play(grid, context)
        assert self._rounds is not None
        next(self._rounds, None)
        context.strategy = cast(Strategy, _AlreadyEvaluated(context.strategy, context))

    def _play(self, grid: Grid, context: LegacyContext) -> Generator[None, None, None]:
        """Pause after each round but the last, as DefaultWorkflow calls us once a round."""
        options, num_rounds = self._options, context.config.num_rounds
        needs = examine(context.strategy, "aggregate_fit", options)
        if getattr(needs.core, "evaluate_fn", None):
            options.require_central_evaluation()
        if options.resume and needs.optimises:
            raise ConfigError(
                "On the older API a server optimiser keeps its own copy of the model, so it cannot "
                "resume. Drop resume, or move to flwr.serverapp.strategy."
            )
        for line in options.who_reads_what():
            logger.info("\t├── %s", line)
        inner = LegacyStrategy(context.strategy, needs, context.client_manager, context.history)
        record = context.state.array_records[MAIN_PARAMS_RECORD]
        initial = to_arrays(record) if all(array.data for array in record.values()) else {}
        with open_run(options, inner, grid, initial, context.config.round_timeout) as run:
            run.enrol(num_rounds)
            for number in range(1, num_rounds + 1):
                if number >= run.first_round:
                    run.play(number)
                if number < num_rounds:
                    yield
            run.finish(num_rounds)
            context.state.array_records[MAIN_PARAMS_RECORD] = run.model


@dataclass
class _AlreadyEvaluated:
    """Stands in for the strategy while DefaultWorkflow would evaluate in the clear."""

    strategy: Strategy
    context: LegacyContext

    def evaluate(self, *args: Any, **kwargs: Any) -> None:
        return None

    def configure_evaluate(self, *args: Any, **kwargs: Any) -> list[Any]:
        self.context.strategy = self.strategy
        return []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.strategy, name)
