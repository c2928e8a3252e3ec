"""The workflow and the ServerApp, for strategies of Flower's older API."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Unpack, cast

from flwr.app import Context
from flwr.server import LegacyContext, Server, ServerAppComponents
from flwr.server.strategy import Strategy
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import Grid, ServerApp

from flower_ppfl.errors import ConfigError
from flower_ppfl.flower_internals import CONFIG_RECORD, CURRENT_ROUND, PARAMETERS_RECORD, is_flowers
from flower_ppfl.strategies.compatibility import examine
from flower_ppfl.strategies.legacy_api import LegacyAdapter
from flower_ppfl.strategies.legacy_replies import api_of
from flower_ppfl.strategies.options import Keywords, Options
from flower_ppfl.strategies.run import Run

# The methods of Flower's Server that talk to nodes. The workflow runs in their place.
_LOOP = ("fit", "fit_round", "evaluate_round", "_get_initial_parameters", "disconnect_all_clients")


class BlindedPaillierServerApp(ServerApp):
    """Stands in for ``ServerApp(server_fn=...)``, with `BlindedPaillierStrategy`'s options.

    The strategy needs ``initial_parameters``. The final model is left in
    ``context.state["parameters"]``.
    """

    def __init__(
        self, server_fn: Callable[[Context], ServerAppComponents], **options: Unpack[Keywords]
    ) -> None:
        super().__init__()
        checked = Options(**options)  # A wrong one is refused when the app is loaded.

        @self.main()
        def main(grid: Grid, context: Context) -> None:
            parts = server_fn(context)
            strategy, clients = parts.strategy, parts.client_manager
            if parts.server:
                _require_flowers_loop(parts.server)
                strategy, clients = parts.server.strategy, parts.server.client_manager()
            fit = _FitStep(checked)
            try:
                workflow = DefaultWorkflow(fit, evaluate_workflow=_restore_strategy)
                workflow(grid, LegacyContext(context, parts.config, strategy, clients))
            finally:
                fit.log_report_command()


class BlindedPaillierWorkflow:
    """Blinded Paillier aggregation for a strategy from ``flwr.server.strategy``.

    Pass it to ``DefaultWorkflow`` as ``fit_workflow``. It also does each round's evaluation. The
    strategy needs ``initial_parameters``, and the options are `BlindedPaillierStrategy`'s.
    The final model is left in ``context.state["parameters"]``.
    """

    def __init__(self, **options: Unpack[Keywords]) -> None:
        self._fit = _FitStep(Options(**options))

    def __call__(self, grid: Grid, context: Context) -> None:
        try:
            self._fit(grid, context)
        finally:
            self._fit.log_report_command()


class _FitStep:
    """Plays a whole round where DefaultWorkflow would only train."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._rounds: Generator[None, None, None] | None = None
        self._ended: Run | None = None

    def log_report_command(self) -> None:
        """Log the command once, when the run has ended."""
        if self._ended:
            self._ended.log_report_command()
        self._ended = None

    def __call__(self, grid: Grid, context: Context) -> None:
        if not isinstance(context, LegacyContext):
            raise ConfigError("Give the workflow a LegacyContext, through DefaultWorkflow.")
        _restore_strategy(grid, context)
        if context.state.config_records[CONFIG_RECORD][CURRENT_ROUND] == 1:
            self._rounds = self._play(grid, context)
        assert self._rounds is not None
        next(self._rounds, None)
        context.strategy = cast(Strategy, _AlreadyEvaluated(context.strategy, context))

    def _play(self, grid: Grid, context: LegacyContext) -> Generator[None, None, None]:
        """Pause after each round but the last, as DefaultWorkflow calls us once a round."""
        options, num_rounds = self._options, context.config.num_rounds
        needs = examine(context.strategy, "aggregate_fit", options)
        if evaluate_fn := getattr(needs.core, "evaluate_fn", None):
            options.require_central_evaluation()
        initial = context.state.array_records[PARAMETERS_RECORD]
        if not initial or not all(array.data for array in initial.values()):
            raise ConfigError(
                "The initial model is empty. Give the strategy initial_parameters: nodes give no "
                "model away."
            )
        options.log_who_reads_what(
            evaluates_centrally=bool(evaluate_fn) or not is_flowers(needs.core.evaluate)
        )
        run = Run(
            options, needs, api_of(needs), grid, initial, num_rounds, context.config.round_timeout
        )
        try:
            with run.opened(), (adapter := LegacyAdapter(run, context, initial)).installed():
                for number in range(1, num_rounds + 1):
                    if number >= run.first_evaluation:
                        adapter.play(number)
                    if number < num_rounds:
                        yield
                adapter.finish()
                # Flower warns where a record changes its class, so the old one goes first.
                del context.state[PARAMETERS_RECORD]
                context.state[PARAMETERS_RECORD] = adapter.model
        finally:
            self._ended = run


def _require_flowers_loop(server: Server) -> None:
    if own := [name for name in _LOOP if not is_flowers(getattr(server, name))]:
        raise ConfigError(
            f"The loop of {type(server).__name__} would not run, and it overrides "
            f"{', '.join(own)}. Move that logic into the strategy, and end server_fn with:\n"
            "    return ServerAppComponents(strategy=strategy, config=config)"
        )


def _restore_strategy(grid: Grid, context: Context) -> None:
    if isinstance(context, LegacyContext) and isinstance(context.strategy, _AlreadyEvaluated):
        context.strategy = context.strategy.strategy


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
