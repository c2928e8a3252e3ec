"""The rounds of a strategy of Flower's older API."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common import EvaluateRes, FitRes, Parameters
from flwr.server import LegacyContext

from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.core.protocol.server.collection import Task
from flower_ppfl.errors import TrainingError
from flower_ppfl.flower_internals import (
    LEGACY_EVALUATE,
    LEGACY_EVALUATE_CONFIG,
    LEGACY_FIT,
    LEGACY_FIT_CONFIG,
    ClientProxy,
    is_flowers,
)
from flower_ppfl.logs import logger
from flower_ppfl.strategies import legacy_replies as replies
from flower_ppfl.strategies.aggregation import Aggregation
from flower_ppfl.strategies.cohort import Cohort
from flower_ppfl.strategies.compatibility import MINIMUMS, has_flowers_own
from flower_ppfl.strategies.global_model import altered_model
from flower_ppfl.strategies.hidden import Reading, source_of
from flower_ppfl.strategies.interception import Hooks, Views, intercepted
from flower_ppfl.strategies.legacy_clients import TrainersOnly
from flower_ppfl.strategies.legacy_replies import FUNCTIONS, OK, to_parameters
from flower_ppfl.strategies.metrics_function import is_self_contained
from flower_ppfl.strategies.run import Run
from flower_ppfl.strategies.tasks import task_of

_STEPS = {
    Phase.TRAIN: ("configure_fit", LEGACY_FIT, LEGACY_FIT_CONFIG),
    Phase.EVALUATE: ("configure_evaluate", LEGACY_EVALUATE, LEGACY_EVALUATE_CONFIG),
}
_Results = list[tuple[ClientProxy, Any]]


class Rounds:
    def __init__(self, run: Run, context: LegacyContext, initial: ArrayRecord) -> None:
        self._run, self._strategy, self._history = run, context.strategy, context.history
        self._clients = context.client_manager
        self._flowers_evaluation = has_flowers_own(run.needs.layers, "aggregate_evaluate")
        self._served: dict[str, Any] = {}
        self._proxies: dict[int, ClientProxy] = {}
        self._cohort: Cohort | None = None
        self._aggregation: Aggregation | None = None
        self.model = run.models.newest() if run.resumed else initial
        self._last_central = 0

    @property
    def _defers(self) -> bool:
        function = getattr(self._run.needs.core, FUNCTIONS[Phase.EVALUATE], None)
        return self._flowers_evaluation and (not function or is_self_contained(function))

    @contextmanager
    def installed(self) -> Iterator[None]:
        hooks: Hooks = {
            "configure_fit": partial(self._sample, Phase.TRAIN),
            "configure_evaluate": partial(self._sample, Phase.EVALUATE),
            "aggregate_fit": self._serve_fit,
            "aggregate_evaluate": self._serve_evaluate,
        }
        needs, names = self._run.needs, [*MINIMUMS[Phase.TRAIN], *MINIMUMS[Phase.EVALUATE]]
        views: Views = dict.fromkeys(names, needs.raised) | {
            name: partial(self._served.get, name) for name in FUNCTIONS.values()
        }
        with ExitStack() as stack:
            stack.enter_context(intercepted(needs.core, hooks if needs.averages else {}, views))
            if needs.noising:
                stack.enter_context(
                    intercepted(needs.noising, {"aggregate_fit": self._serve_noise}, {})
                )
            yield

    def play(self, number: int) -> None:
        if tasks := self._configure(Phase.TRAIN, number):
            cohort = self._run.train(number, tasks)
            self._take_late_evaluations()
            self._aggregate_fit(number, cohort)
        if self._run.session.failing:
            return
        if not source_of(self.model):
            self._evaluate_centrally(number)
        try:
            tasks = self._configure(Phase.EVALUATE, number)
        except TrainingError as error:
            self._run.skip_evaluation(error)
            return
        evaluation = self._run.evaluate(number, tasks, defer=self._defers) if tasks else None
        self._take_late_evaluations()
        if evaluation:
            self._aggregate_evaluate(evaluation)

    def finish(self) -> None:
        run, history = self._run, self._history
        run.finish()
        self._take_late_evaluations()
        self.model = run.models.readable(run.models.newest())
        if not source_of(self.model) and self._last_central < run.round:
            self._evaluate_centrally(run.round)
        metrics = (
            history.metrics_distributed_fit,
            history.metrics_distributed,
            history.metrics_centralized,
        )
        undone = run.undone
        series: list[list[Any]] = [history.losses_distributed, history.losses_centralized]
        for entries in [*series, *(entries for some in metrics for entries in some.values())]:
            entries[:] = [entry for entry in entries if entry[0] not in undone]

    def _configure(self, phase: Phase, number: int) -> dict[int, Task]:
        method, model_record, config_record = _STEPS[phase]
        clients = TrainersOnly(self._clients, partial(self._run.nodes, phase))
        instructions = getattr(self._strategy, method)(
            server_round=number, parameters=to_parameters(self.model), client_manager=clients
        )
        tasks = {}
        for proxy, ins in instructions:
            if proxy.node_id in tasks or ins.parameters != instructions[0][1].parameters:
                raise altered_model()
            content = RecordDict({config_record: ConfigRecord(ins.config)})
            carrier = Message(content, proxy.node_id, phase.value, group_id=str(number))
            tasks[proxy.node_id] = task_of(carrier, model_record)
            self._proxies[proxy.node_id] = proxy
        if tasks:
            self._run.models.sent(replies.to_record(instructions[0][1].parameters), phase)
        return tasks

    def _aggregate_fit(self, number: int, cohort: Cohort) -> None:
        self._aggregation = aggregation = Aggregation(self._run, cohort) if cohort.members else None
        arrays = aggregation.in_reply if aggregation else ArrayRecord()
        results = self._results(
            cohort, lambda _, count, metrics: FitRes(OK, to_parameters(arrays), count, metrics)
        )
        failures = _failures(cohort)
        logger.info(
            "aggregate_fit: received %d results and %d failures", len(results), len(failures)
        )
        parameters, metrics = self._strategy.aggregate_fit(number, results, failures)
        self._aggregation = self._cohort = None
        model = replies.to_record(parameters) if parameters else None
        if aggregation and (model := aggregation.conclude(model)) is not None:
            self.model = model
            self._history.add_metrics_distributed_fit(number, metrics)

    def _aggregate_evaluate(self, cohort: Cohort) -> None:
        number, results = cohort.server_round, self._results(cohort, replies.HidingEvaluateRes)
        loss, metrics = self._strategy.aggregate_evaluate(number, results, _failures(cohort))
        if loss is not None:
            logger.info(
                "Federated evaluation of round %d: loss %s, metrics %s", number, loss, metrics
            )
            self._history.add_loss_distributed(number, loss)
            self._history.add_metrics_distributed(number, metrics)

    def _take_late_evaluations(self) -> None:
        late = self._run.late_evaluations
        while late:
            self._aggregate_evaluate(late.pop(0))

    def _evaluate_centrally(self, number: int) -> None:
        self._last_central = number
        if (
            result := self._strategy.evaluate(number, parameters=to_parameters(self.model))
        ) is None:
            return
        loss, metrics = result
        logger.info("Global evaluation: loss %s, metrics %s", loss, metrics)
        self._history.add_loss_centralized(number, loss)
        self._history.add_metrics_centralized(number, metrics)
        numeric = {name: float(v) for name, v in metrics.items() if not isinstance(v, str | bytes)}
        self._run.note_central({"loss": float(loss), **numeric})

    def _results(self, cohort: Cohort, result: Callable[[Any, Any, Any], Any]) -> _Results:
        self._cohort = cohort
        # A node that restarted during the round has a new id, and a new proxy.
        self._proxies |= {proxy.node_id: proxy for proxy in self._clients.all().values()}
        values = replies.values_of(
            cohort, Reading.MEAN if self._run.options.needs_only_mean else Reading.ERROR
        )
        return [
            (self._proxies[peer.node_id], result(loss, weight, metrics))
            for peer, weight, (loss, metrics) in zip(
                cohort.members, cohort.weights, values, strict=True
            )
        ]

    # What stands before Flower's own methods.

    def _sample(
        self,
        phase: Phase,
        method: Callable[..., _Results],
        server_round: int,
        parameters: Parameters,
        client_manager: Any,
    ) -> _Results:
        instructions = method(server_round, parameters, client_manager)
        flowers = isinstance(client_manager, TrainersOnly) and is_flowers(
            type(self._clients).sample
        )
        if not (flowers and instructions):
            return instructions
        proxies = {proxy.node_id: proxy for proxy in self._clients.all().values()}
        drawn = self._run.redraw(phase, [proxy.node_id for proxy, _ in instructions])
        return [(proxies[node_id], instructions[0][1]) for node_id in drawn if node_id in proxies]

    def _serve_fit(
        self, method: Callable[..., Any], server_round: int, results: _Results, failures: Any
    ) -> Any:
        if not (aggregation := self._aggregation):
            return method(server_round, results, failures)
        with self._metrics_served(Phase.TRAIN, results) as members:
            inner = aggregation.for_flower(
                [replies.to_record(res.parameters) for _, res in members]
            )
            bare = [
                (proxy, FitRes(OK, to_parameters(arrays), res.num_examples, {}))
                for (proxy, res), arrays in zip(members, inner, strict=True)
            ]
            parameters, metrics = method(server_round, bare, failures)
        model = aggregation.from_flower(replies.to_record(parameters) if parameters else None)
        return None if model is None else to_parameters(model), metrics

    def _serve_noise(
        self, method: Callable[..., Any], server_round: int, results: _Results, failures: Any
    ) -> Any:
        parameters, metrics = method(server_round, results, failures)
        if parameters and self._aggregation:
            model = self._aggregation.with_model_dtypes(replies.to_record(parameters))
            parameters = None if model is None else to_parameters(model)
        return parameters, metrics

    def _serve_evaluate(
        self, method: Callable[..., Any], server_round: int, results: _Results, failures: Any
    ) -> Any:
        if not (self._cohort and self._cohort.members):
            return method(server_round, results, failures)
        with self._metrics_served(Phase.EVALUATE, results) as members:
            if (loss := replies.mean_loss(self._cohort, [res for _, res in members])) is None:
                return None, {}
            return method(
                server_round,
                [(p, EvaluateRes(OK, loss, res.num_examples, {})) for p, res in members],
                failures,
            )

    @contextmanager
    def _metrics_served(
        self, phase: Phase, results: Sequence[tuple[ClientProxy, Any]]
    ) -> Iterator[_Results]:
        """Yield the members' results, while Flower gets true ones from its metrics function."""
        cohort, core = self._cohort, self._run.needs.core
        assert cohort is not None
        cohort.require_whole([(proxy.node_id, res.num_examples) for proxy, res in results])
        members = list(results)
        if function := getattr(core, FUNCTIONS[phase], None):
            each = [res for _, res in members]
            self._served[FUNCTIONS[phase]] = lambda _: replies.aggregate_metrics(function, each)
        try:
            yield members
        finally:
            self._served.clear()


def _failures(cohort: Cohort) -> list[Any]:
    return [TrainingError(why) for why in cohort.failures.values()]
