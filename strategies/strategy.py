"""The strategy wrapper, for Flower's Message API."""

from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Unpack

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.errors import ConfigError, PpflError
from flower_ppfl.logs import logger
from flower_ppfl.strategies.compatibility import examine, has_flowers_own
from flower_ppfl.strategies.hidden import source_of
from flower_ppfl.strategies.message_api import Awaited, MessageAdapter, cannot_resume
from flower_ppfl.strategies.message_replies import api_of
from flower_ppfl.strategies.options import Keywords, Options
from flower_ppfl.strategies.run import Run
from flower_ppfl.strategies.start_arguments import StartArguments

_EvaluateFn = Callable[[int, ArrayRecord], MetricRecord | None]
_OWN = ("strategy", "_options", "_needs")


class BlindedPaillierStrategy(Strategy):
    """Run a strategy so that the server adds updates which it cannot read.

    Every node needs `flower_ppfl.clients.BlindedPaillierMod`.

    Parameters
    ----------
    strategy : Strategy
        Its own ``start``, ``configure_*`` and ``aggregate_*`` run, unless they read what is hidden.
        Its attributes can be read and set through this wrapper.
    reveal : {"never", "final", "every-round"} (default: "never")
        When the server may read the global model.
    min_cohort : int (default: 3)
        The fewest nodes whose updates may be unblinded together; at least 2.
    cipher : {"auto", "paillier", "hybrid"} (default: "auto")
        ``"auto"`` takes Paillier up to 32,768 parameters, and the hybrid cipher above.
    key_bits : int (default: 3072)
        The size of the Paillier modulus; at least 2048.
    incentives : Incentives, optional
        Told who is selected for each round and who contributes. See `ContractRewards`.
    resume : bool or str (default: False)
        True continues this app's last training if it is unfinished. A training's id, as logged,
        continues that one. ``num_rounds`` counts the rounds already done.
    needs_only_mean : bool (default: False)
        Declares that the strategy's own code is right when every reply holds the weighted means.
        A false promise, as for an unweighted mean, gives wrong numbers and no error.
    patience : float (default: 180)
        Seconds to wait for missing nodes, and for a blinder's answer.
    max_change : float, optional
        The largest L2 norm by which a round may move the model's float arrays.
    fixed_groups : bool (default: True)
        Whether Flower's sampling is replaced by drawing fixed groups of nodes.
    keep_best : (str, {"min", "max"}), optional
        End on the model whose federated evaluation has the best value of this metric.
    """

    def __init__(self, strategy: Strategy, **options: Unpack[Keywords]) -> None:
        if not isinstance(strategy, Strategy):
            raise ConfigError(
                "Wrap an instance of a flwr.serverapp.strategy class, such as FedAvg(). For a "
                "strategy from flwr.server.strategy, use BlindedPaillierServerApp."
            )
        self.strategy = strategy
        self._options = Options(**options)
        self._needs = examine(strategy, "aggregate_train", self._options)

    def start(self, grid: Grid, initial_arrays: ArrayRecord, *args: Any, **kwargs: Any) -> Result:
        """Run the wrapped strategy's ``start``, with its arguments and its result.

        ``evaluate_fn`` sees the initial model and those that ``reveal`` allows. With
        ``reveal="never"`` the result's arrays cannot be read: see `flower_ppfl.load_model`.

        Raises
        ------
        TrainingError
            If too few nodes can take part, or if the last round or three in a row fail.
        """
        arguments = StartArguments(self.strategy, args, kwargs)
        if evaluate_fn := arguments.get("evaluate_fn"):
            self._options.require_central_evaluation()
        self._options.log_who_reads_what(evaluates_centrally=bool(evaluate_fn))
        api = api_of(self._needs)
        num_rounds, timeout = arguments.num_rounds, arguments.get("timeout")
        run = Run(self._options, self._needs, api, grid, initial_arrays, num_rounds, timeout)
        writes_messages = not (
            has_flowers_own([self.strategy], "start")
            and has_flowers_own(self._needs.layers, "configure_train")
        )
        try:
            with run.opened(own_types=writes_messages):
                adapter = MessageAdapter(run, grid, api.weight_key)
                return self._play(run, adapter, initial_arrays, arguments)
        finally:
            run.log_report_command()

    def summary(self) -> None:
        """Log who can read what, and the wrapped strategy's settings."""
        self._options.log_who_reads_what(evaluates_centrally=False)
        self.strategy.summary()

    def __getattr__(self, name: str) -> Any:
        if name in _OWN:
            raise AttributeError(name)
        return getattr(self.strategy, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OWN:
            super().__setattr__(name, value)
        else:
            setattr(self.strategy, name, value)

    def _play(
        self, run: Run, adapter: MessageAdapter, initial: ArrayRecord, arguments: StartArguments
    ) -> Result:
        central = _CentralEvaluation(run, arguments.get("evaluate_fn"))
        if arguments.get("evaluate_fn"):
            arguments.set("evaluate_fn", central)
        with adapter.installed():
            result = self._loop(
                run, adapter, run.models.newest() if run.resumed else initial, arguments
            )
            arrays = getattr(result, "arrays", None)
            if arrays and run.training.mean is not None:
                run.models.sent(arrays, Phase.TRAIN)
            adapter.finish()
        if isinstance(result, Result):
            _complete(result, run, central)
        return result

    def _loop(
        self, run: Run, adapter: MessageAdapter, arrays: ArrayRecord, arguments: StartArguments
    ) -> Result:
        own_loop = not has_flowers_own([self.strategy], "start")
        try:
            result: Result = arguments.call(adapter.grid, arrays)
        except Exception as error:
            if own_loop and adapter.catching_up and not isinstance(error, PpflError):
                raise cannot_resume(self.strategy) from error
            raise
        if adapter.configured < run.first_round and 1 < run.first_round <= run.num_rounds:
            raise cannot_resume(self.strategy)
        return result

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> NoReturn:
        raise _not_stepwise()

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> NoReturn:
        raise _not_stepwise()

    configure_evaluate = configure_train
    aggregate_evaluate = aggregate_train


def _not_stepwise() -> ConfigError:
    return ConfigError(
        "A round takes BlindedPaillierStrategy several trips, so it must be the outermost "
        "strategy. Put other wrappers inside it, and call its start()."
    )


class _CentralEvaluation:
    """Calls ``evaluate_fn`` only with a readable model, and only for the round that made it."""

    def __init__(self, run: Run, function: _EvaluateFn | None) -> None:
        self._run, self._function = run, function
        self.saw_revealed = False

    def __call__(self, server_round: int, arrays: ArrayRecord) -> MetricRecord | None:
        run, source = self._run, source_of(arrays)
        is_finished = run.first_round > 1 and server_round < run.first_evaluation
        if (is_finished and not run.models.ended) or not self._function or run.failing:
            return None
        # Flower's own loop can do without the result, and the end reveals the model in fewer trips.
        waits = has_flowers_own(run.needs.layers[:1], "start") and not run.models.ended
        if source and (waits or not run.models.can_read(source.round)):
            return None
        if source:
            arrays, self.saw_revealed = source.read(), True
        metrics = self._function(server_round, arrays)
        run.note_central(dict[str, Any](metrics or {}))
        return metrics


def _complete(result: Result, run: Run, central: _CentralEvaluation) -> None:
    """Add what was not known while the loop ran, and take out the rounds that were undone."""
    evaluations = result.evaluate_metrics_clientapp.items()
    result.evaluate_metrics_clientapp = {n: m for n, m in evaluations if not isinstance(m, Awaited)}
    for history in (
        result.train_metrics_clientapp,
        result.evaluate_metrics_clientapp,
        result.evaluate_metrics_serverapp,
    ):
        for number in run.undone:
            history.pop(number, None)
    is_ours = not result.arrays or run.models.is_newest(result.arrays) or run.options.keep_best
    if is_ours:
        result.arrays = run.models.final()
    if run.training.revealed is None or central.saw_revealed or run.hands_over:
        return
    if (metrics := central(run.final_round, run.models.final())) is not None:
        logger.info("Global evaluation of the final model: %s", metrics)
        result.evaluate_metrics_serverapp[run.final_round] = metrics
