"""The adapter for a strategy of Flower's older API, which has no loop of its own."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.common import EvaluateRes, FitRes, Parameters
from flwr.server import LegacyContext

from flower_ppfl.core.protocol.messages import Phase
from flower_ppfl.core.protocol.server.phases import Task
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
from flower_ppfl.strategies.adapter import Adapter, Method
from flower_ppfl.strategies.cohort import Cohort
from flower_ppfl.strategies.global_model import altered_model
from flower_ppfl.strategies.hidden import source_of
from flower_ppfl.strategies.legacy_clients import TrainersOnly
from flower_ppfl.strategies.legacy_replies import OK, to_parameters
from flower_ppfl.strategies.run import Run
from flower_ppfl.strategies.tasks import task_of

_RECORDS = {
    Phase.TRAIN: (LEGACY_FIT, LEGACY_FIT_CONFIG),
    Phase.EVALUATE: (LEGACY_EVALUATE, LEGACY_EVALUATE_CONFIG),
}
_Result = tuple[ClientProxy, Any]


class LegacyAdapter(Adapter[_Result]):
    """Plays the rounds of a strategy from ``flwr.server.strategy``, and fills its History."""

    names = replies.NAMES

    def __init__(self, run: Run, context: LegacyContext, initial: ArrayRecord) -> None:
        super().__init__(run)
        self._strategy, self._history = context.strategy, context.history
        self._clients = context.client_manager
        self._proxies: dict[int, ClientProxy] = {}
        self.model = run.models.newest() if run.resumed else initial

    def play(self, number: int) -> None:
        """Train and evaluate once, as Flower's DefaultWorkflow does, or do what is left of that."""
        if number >= self._run.first_round:
            self._run.finish_round()
            if tasks := self._configure(Phase.TRAIN, number):
                self._fit(number, tasks)
        if self._run.failing:
            return
        if not source_of(self.model):
            self._evaluate_centrally(number)
        try:
            tasks = self._configure(Phase.EVALUATE, number)
        except TrainingError as error:
            self._run.skip_evaluation(error)
            return
        if tasks and (cohort := self._evaluate(number, tasks)):
            self._report_evaluation(cohort)

    def finish(self) -> None:
        """Also evaluate the final model, and take the rounds that were undone out of History."""
        super().finish()
        run, history = self._run, self._history
        self.model = run.models.final()
        if run.training.revealed is not None and not run.hands_over:
            self._evaluate_centrally(run.final_round)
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
        model_record, config_record = _RECORDS[phase]
        clients = TrainersOnly(self._clients, partial(self._run.sampler.nodes, phase))
        instructions = getattr(self._strategy, self.names[phase].configure)(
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

    def _fit(self, number: int, tasks: dict[int, Task]) -> None:
        cohort, arrays = self._train(number, tasks)
        results = self._results(
            cohort, lambda _, count, metrics: FitRes(OK, to_parameters(arrays), count, metrics)
        )
        failures = _failures(cohort)
        logger.info(
            "aggregate_fit: received %d results and %d failures", len(results), len(failures)
        )
        parameters, metrics = self._strategy.aggregate_fit(number, results, failures)
        model = self._conclude(self._to_record(parameters))
        if cohort.members and model is not None:
            self.model = model
            self._history.add_metrics_distributed_fit(number, metrics)

    def _report_evaluation(self, cohort: Cohort) -> None:
        number, results = cohort.server_round, self._results(cohort, replies.HidingEvaluateRes)
        loss, metrics = self._strategy.aggregate_evaluate(number, results, _failures(cohort))
        if cohort.members:
            self._run.note_evaluation(cohort, {**metrics, "loss": loss})
        if loss is not None:
            logger.info(
                "Federated evaluation of round %d: loss %s, metrics %s", number, loss, metrics
            )
            self._history.add_loss_distributed(number, loss)
            self._history.add_metrics_distributed(number, metrics)

    def _evaluate_centrally(self, number: int) -> None:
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

    def _results(self, cohort: Cohort, result: Callable[[Any, Any, Any], Any]) -> list[_Result]:
        # A node that restarted during the round has a new id, and a new proxy.
        self._proxies |= {proxy.node_id: proxy for proxy in self._clients.all().values()}
        values = replies.values_of(cohort, self._reading)
        return [
            (self._proxies[peer.node_id], result(loss, weight, metrics))
            for peer, weight, (loss, metrics) in zip(
                cohort.members, cohort.weights, values, strict=True
            )
        ]

    # What the base class leaves to each API.

    def _sample(self, phase: Phase, flowers: Method, *arguments: Any) -> Any:
        instructions, clients = flowers(*arguments), arguments[-1]
        at_random = isinstance(clients, TrainersOnly) and is_flowers(type(self._clients).sample)
        if not (at_random and instructions):
            return instructions
        proxies = {proxy.node_id: proxy for proxy in self._clients.all().values()}
        drawn = self._run.sampler.redraw(phase, [proxy.node_id for proxy, _ in instructions])
        return [(proxies[node_id], instructions[0][1]) for node_id in drawn if node_id in proxies]

    def _aggregate_metrics(
        self, function: Method, cohort: Cohort, members: Sequence[_Result]
    ) -> Any:
        return replies.aggregate_metrics(function, [res for _, res in members])

    def _is_error(self, reply: _Result) -> bool:
        return False

    def _node_and_weight(self, reply: _Result) -> tuple[int, Any]:
        return reply[0].node_id, reply[1].num_examples

    def _arrays_in(self, reply: _Result) -> ArrayRecord:
        return replies.to_record(reply[1].parameters)

    def _bare_update(self, reply: _Result, arrays: ArrayRecord) -> _Result:
        return reply[0], FitRes(OK, to_parameters(arrays), reply[1].num_examples, {})

    def _bare_evaluations(self, cohort: Cohort, members: Sequence[_Result]) -> list[_Result]:
        if (loss := replies.mean_loss(cohort, [res for _, res in members])) is None:
            return []
        return [(proxy, EvaluateRes(OK, loss, res.num_examples, {})) for proxy, res in members]

    def _to_record(self, model: Parameters | None) -> ArrayRecord | None:
        return replies.to_record(model) if model else None

    def _from_record(self, model: ArrayRecord | None) -> Parameters | None:
        return None if model is None else to_parameters(model)


def _failures(cohort: Cohort) -> list[Any]:
    return [TrainingError(why) for why in cohort.failures.values()]
