"""What both of Flower's APIs put around a `Session`: sampling, rewards, the journal and the log."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from flower_ppfl import quality
from flower_ppfl.core.ciphers.sizing import MAX_NODES
from flower_ppfl.core.protocol.messages import Phase, Reveal
from flower_ppfl.core.protocol.outcome import Metrics
from flower_ppfl.core.protocol.server.context import Server
from flower_ppfl.core.protocol.server.enrolment import NoHandler
from flower_ppfl.core.protocol.server.phases import Job, Sampling, Tally, Task
from flower_ppfl.core.protocol.server.session import KeyClosed, Session
from flower_ppfl.core.protocol.server.training import Stage
from flower_ppfl.errors import ConfigError, PpflError, TrainingError
from flower_ppfl.flower_records import view_arrays
from flower_ppfl.logs import logger
from flower_ppfl.strategies.cohort import Cohort, plain_numbers
from flower_ppfl.strategies.compatibility import Needs
from flower_ppfl.strategies.global_model import ModelExchange
from flower_ppfl.strategies.incentives import GuardedHook
from flower_ppfl.strategies.journal import JournalWriter
from flower_ppfl.strategies.options import Options, checked_timeout
from flower_ppfl.strategies.sampler import Sampler
from flower_ppfl.strategies.strategy_state import StrategyState
from flower_ppfl.strategies.training import open_training
from flower_ppfl.strategies.transport import GridTransport

_NO_MOD = (
    "Every node's ClientApp failed on the first message. Put BlindedPaillierMod() first in its "
    "mods, as in ClientApp(mods=[BlindedPaillierMod()]). If it is there, see a node's log."
)


@dataclass(frozen=True)
class Api:
    """How one of Flower's APIs has its replies."""

    weight_key: str
    metric_name: Callable[[str, str], str]
    """Gives the blinded name of a record's key."""


class Run:
    """One call of ``start``, between an API's adapter and the session.

    The session numbers rounds from 1 and never repeats a number. A strategy's loop may, so its
    numbers are called ``server_round`` here.
    """

    def __init__(
        self,
        options: Options,
        needs: Needs,
        api: Api,
        grid: Grid,
        initial: ArrayRecord,
        num_rounds: float,
        timeout: float | None,
    ) -> None:
        """``num_rounds`` is infinite for a loop that does not say."""
        self.options, self.needs, self._api, self.num_rounds = options, needs, api, num_rounds
        settings, self.state = options.settings(grid.run.run_id, timeout), StrategyState(needs)
        if options.keep_best and not needs.fewest_nodes(Phase.EVALUATE):
            raise ConfigError("keep_best needs a federated evaluation. Raise fraction_evaluate.")
        training, self._store = open_training(view_arrays(initial), grid.run.fab_id, options.resume)
        self.training, self._transport = (
            training,
            GridTransport(grid, training.newest.model.layout.size),
        )
        training.capture = self.state.capture
        self._transport.allow_for(settings.timeout)
        self._server = Server(settings, self._transport, training)
        self._session = Session(self._server)
        self.models = ModelExchange(self._session, num_rounds, initial)
        self.sampler = Sampler(self._session, needs, fixed_groups=options.fixed_groups)
        self._journal = JournalWriter(self._server, options.who_reads_what())
        self._hook = GuardedHook(options.incentives)
        self.resumed = training.key is not None
        self.first_round = training.newest.round + 1
        """The first that this run trains."""
        is_open = training.key is None or training.key.stage is Stage.OPEN
        self.first_evaluation = self.first_round - (is_open and not training.newest.finished)
        """It is the round before, if the last run stopped before that round was finished."""
        self.hands_over = not is_open and self.first_round > num_rounds
        """Whether the training is finished, so that none of the user's code is to run."""
        self.round = training.newest.round
        """The last round that was played."""
        self._can_go_on = True
        self._warned: set[str] = set()
        self._server_rounds: dict[int, int] = {}
        self._evaluating: tuple[int, frozenset[bytes]] | None = None
        """The server round and the configs of the evaluation that is out."""
        self._evaluated: tuple[frozenset[bytes], Cohort] | None = None
        self.late_evaluations: list[Cohort] = []
        """Deferred evaluations that are now done. The adapter takes them from here."""

    @contextmanager
    def opened(self, *, own_types: bool = False) -> Iterator[None]:
        """Enrol the nodes, and however the block ends, end the session.

        With ``own_types`` the app may handle only message types that its strategy has yet to send.
        """
        status, wait = "failed", True
        try:
            if self.first_round > 1 and not self.hands_over:
                self.state.restore(self.training.read_state())
            try:
                self._enrol()
            except NoHandler:
                # A run that has loosened `reveal` needs the nodes for its first model.
                loosened = not self._server.hidden and self.training.newest.model.aggregate
                if loosened or not own_types:
                    raise
                logger.info("No node answered a plain train message. Trying the strategy's type.")
            yield
            status = "finished"
        except NoHandler:
            raise TrainingError(_NO_MOD) from None
        except BaseException as error:
            wait, self._can_go_on = isinstance(error, Exception), not isinstance(error, KeyClosed)
            raise
        finally:
            self._close(status, wait)

    @property
    def final_round(self) -> int:
        """The round of the final model, as the strategy's loop counts."""
        number = self.training.final.round
        return self._server_rounds.get(number, number)

    @property
    def undone(self) -> set[int]:
        """The rounds that did not enter the model, as the strategy's loop counts."""
        return {self._server_rounds[n] for n in self.training.rejected if n in self._server_rounds}

    @property
    def failing(self) -> bool:
        """Whether the last round that was played has failed."""
        return self.training.last_failure is not None

    @property
    def evaluation_is_deferred(self) -> bool:
        return self._evaluating is not None

    def train(
        self, server_round: int, tasks: Mapping[int, Task], timeout: float | None = None
    ) -> Cohort:
        job = self._job(Phase.TRAIN, tasks, timeout)
        self.round = number = max(server_round, self.round + 1)
        self._server_rounds[number] = server_round
        self._journal.begin_round(number)
        offer = partial(self._hook.offer, self._server.terms.run_id, number)
        job = replace(
            job,
            round=number,
            attachment=offer([p for p in self._server.enrolment.trainers if p.node_id in tasks]),
            objection=self.needs.objection,
            sampling=job.sampling and Sampling(job.sampling.in_groups, on_added=offer),
        )
        tally = self._session.play_round(job)
        if tally.out_of_budget:
            raise TrainingError(f"Round {number} failed, because {tally.problem}. {self._advice}")
        self._journal.note_cohort(tally)
        cohort = self._cohort(tally, server_round)
        self._report()
        self._journal.write()
        return cohort

    def evaluate(
        self,
        server_round: int,
        tasks: Mapping[int, Task],
        timeout: float | None = None,
        *,
        defer: bool,
    ) -> Cohort | None:
        """Return None if there is no evaluation, or none yet."""
        try:
            job = self._job(Phase.EVALUATE, tasks, timeout)
        except TrainingError as error:
            self.skip_evaluation(error)
            return None
        configs = frozenset(task.config_apart_from_round for task in tasks.values())
        is_sent = self._session.evaluate(job)
        self._report()
        if not is_sent:
            return None if self.failing else self._repeated(server_round, configs)
        self._evaluating = server_round, configs
        if defer and server_round < self.num_rounds:  # No work follows the last round's.
            return None
        self.flush()
        return self.late_evaluations.pop()

    def skip_evaluation(self, cause: TrainingError) -> None:
        self._warn_once(f"There is no federated evaluation while this lasts: {cause}")

    def note_evaluation(self, cohort: Cohort, results: Mapping[str, Any]) -> None:
        """Hear what the strategy made of an evaluation."""
        metrics = {**cohort.summary, **plain_numbers(results)}
        self.training.note_evaluation(
            cohort.tally.snapshot, metrics, self._server.settings.keep_best
        )

    def note_central(self, metrics: Metrics) -> None:
        self._journal.note_metrics(self.round, "server", metrics)

    def finish_round(self) -> None:
        """Hear that the strategy is done with the last round that was played."""
        self._session.finish_round()

    def flush(self) -> None:
        """Complete a deferred evaluation."""
        self._session.flush()
        self._report()

    def finish(self) -> None:
        self.models.ended = True
        if not self._session.enrolled:
            self._enrol()
        self._session.finish()
        self._report()
        self.training.save()
        if self._server.terms.reveal is Reveal.NEVER and self.training.good.round:
            logger.info(
                "The nodes that took part have the final model: see flower_ppfl.load_model."
            )

    def log_report_command(self) -> None:
        if self.training.key:
            run_id = self._server.terms.run_id
            logger.info("For a report of this run: flower-ppfl report --run %d", run_id)

    def _enrol(self) -> None:
        will_train = self.first_round <= self.num_rounds
        fewest = max(self.needs.fewest_nodes(Phase.TRAIN), self.needs.fewest_nodes(Phase.EVALUATE))
        self._session.enrol(fewest, will_train=will_train)
        self._report()
        self._journal.write()

    def _job(self, phase: Phase, tasks: Mapping[int, Task], timeout: float | None) -> Job:
        if not self._session.enrolled:
            carrier = next(iter(tasks.values())).carrier
            assert isinstance(carrier, Message)
            self._transport.message_type = carrier.metadata.message_type
            self._server.directory.refresh(needed=True)
            self._enrol()
        min_cohort = self._server.terms.min_cohort
        exact = self.needs.exact_cohort if phase is Phase.TRAIN else None
        if not min_cohort <= len(tasks) <= MAX_NODES or (exact and exact != len(tasks)):
            raise (ConfigError if phase is Phase.TRAIN else TrainingError)(
                f"The wrapped strategy sampled {len(tasks)} nodes. Have it sample "
                f"{exact or f'from {min_cohort} to {MAX_NODES}'}."
            )
        seconds = self._server.settings.timeout if timeout is None else checked_timeout(timeout)
        self._transport.allow_for(seconds)
        sampling = self.sampler.sampling_of(phase, tasks.keys())
        return Job(self.round, tasks, self._api.weight_key, seconds, sampling=sampling)

    def _repeated(self, server_round: int, configs: frozenset[bytes]) -> Cohort | None:
        """Return the first evaluation of the newest model, if that had the same configs."""
        if self._evaluated and self._evaluated[0] == configs:
            return replace(self._evaluated[1], server_round=server_round)
        self._warn_once("A model is evaluated only once, as two cohorts could single a node out.")
        return None

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", text)

    def _cohort(self, tally: Tally, server_round: int) -> Cohort:
        """Return a phase's cohort, and put its metrics in the journal."""
        cohort = Cohort(tally, server_round, self._api.metric_name, self._warned)
        self._journal.note_metrics(tally.job.round, tally.phase, cohort.summary)
        return cohort

    def _report(self) -> None:
        """Pass on the evaluation and the verdicts that the session has come to."""
        if self._session.evaluations:
            assert self._evaluating is not None
            (server_round, configs), self._evaluating = self._evaluating, None
            cohort = self._cohort(self._session.evaluations.pop(), server_round)
            self._evaluated = configs, cohort
            self.late_evaluations.append(cohort)
            for line in quality.describe(cohort.means):
                logger.info("\t%s", line)
        for decided in self.training.decided:
            for identity, receipt in self._hook.receipts(decided).items():
                self._session.attach(identity, receipt)
            if decided.problem:
                self._journal.note_failure(decided.number, decided.problem)
        self.training.decided.clear()

    @property
    def _advice(self) -> str:
        """Say how to go on from a run that has stopped."""
        training = self.training
        number = (training.stored_candidate or training.good).round
        if not (training.key and number):
            return ""
        kept, resume = f"The model of round {number} is kept.", f'resume="{training.key.id}"'
        if self._session.out_of_budget or training.revealed is not None:
            return (
                f"{kept} No round can follow it. To finish, pass {resume} and num_rounds={number}."
            )
        return f"{kept} To go on from it, pass {resume}."

    def _close(self, status: str, wait: bool) -> None:
        try:
            self._report()
            try:
                self._session.end(wait=wait)
                self._journal.write(status)
            except Exception as error:
                # A failure here must not hide the run's own error, or its result.
                level = logger.error if isinstance(error, PpflError) else logger.exception
                level("The run could not be wound up: %s", error)
            self._hook.close()
            if status == "failed" and self._can_go_on and not self.hands_over and self._advice:
                logger.error("%s", self._advice)
        finally:
            self._store.release()
