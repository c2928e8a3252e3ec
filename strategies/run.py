"""What both of Flower's APIs put around a `Session`: sampling, rewards, the journal and the log."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from flwr.app import ArrayRecord, Message
from flwr.serverapp import Grid

from flower_ppfl import quality
from flower_ppfl.core.ciphers.sizing import MAX_NODES
from flower_ppfl.core.protocol.messages import Phase, Reveal
from flower_ppfl.core.protocol.outcome import Metrics
from flower_ppfl.core.protocol.server.collection import Collection, Job, Task
from flower_ppfl.core.protocol.server.enrolment import NoHandler
from flower_ppfl.core.protocol.server.session import Session
from flower_ppfl.errors import ConfigError, PpflError, TrainingError
from flower_ppfl.flower_records import view_arrays
from flower_ppfl.logs import logger
from flower_ppfl.strategies.cohort import Cohort
from flower_ppfl.strategies.compatibility import Needs
from flower_ppfl.strategies.global_model import ModelExchange
from flower_ppfl.strategies.incentives import GuardedHook
from flower_ppfl.strategies.journal import JournalWriter
from flower_ppfl.strategies.options import Options, checked_timeout
from flower_ppfl.strategies.training import open_training
from flower_ppfl.strategies.transport import GridTransport

# More calls than this in a row mean that the strategy is waiting for nodes.
_POLLS = 10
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
        self._settings = options.settings(grid.run.run_id, timeout)
        training, self._store = open_training(view_arrays(initial), grid.run.fab_id, options.resume)
        self._transport = GridTransport(grid, training.newest.model.layout.size)
        self.session = Session(self._settings, self._transport, training, self._store)
        self.models = ModelExchange(self.session, num_rounds, initial)
        self._journal = JournalWriter(self.session, options.who_reads_what())
        self._hook = GuardedHook(options.incentives)
        self.resumed = training.key is not None
        self.first_round = training.newest.round + 1
        self.round = training.newest.round
        """The last round that was played."""
        self._enrolled = False
        self._polls: list[float] = []
        self._drawn: set[int] = set()
        self._explained: set[str] = set()
        self._warned: set[str] = set()
        self._server_rounds: dict[int, int] = {}
        self._deferred: Cohort | None = None
        self._evaluated: tuple[frozenset[bytes], Cohort] | None = None
        self.late_evaluations: list[Cohort] = []
        """Deferred evaluations that are now done. The API's side takes them from here."""

    @contextmanager
    def opened(self, *, own_types: bool = False) -> Iterator[None]:
        """Enrol the nodes, and however the block ends, end the session.

        With ``own_types`` the app may handle only message types that its strategy has yet to send.
        """
        status, wait = "failed", True
        try:
            try:
                self._enrol()
            except NoHandler:
                # A run that has loosened `reveal` needs the nodes for its first model.
                loosened = not self.session.hidden and self.session.training.newest.model.aggregate
                if loosened or not own_types:
                    raise
                logger.info("No node answered a plain train message. Trying the strategy's type.")
            yield
            status = "finished"
        except NoHandler:
            raise TrainingError(_NO_MOD) from None
        except BaseException as error:
            wait = isinstance(error, Exception)
            raise
        finally:
            self._close(status, wait)

    @property
    def server_round(self) -> int:
        """The last round that was played, as the strategy's loop counts."""
        return self._server_rounds.get(self.round, self.round)

    @property
    def undone(self) -> set[int]:
        """The rounds that did not enter the model, as the strategy's loop counts."""
        return {self._server_rounds[n] for n in self.models.failed if n in self._server_rounds}

    @property
    def evaluation_is_deferred(self) -> bool:
        return self._deferred is not None

    def nodes(self, phase: Phase, at_least: int = 0) -> list[int]:
        """Return the nodes that can work, once there are as many as the strategy waits for."""
        if not self._enrolled:
            node_ids = sorted(self._transport.node_ids())
        else:
            needed = max(at_least, self.needs.fewest_nodes(phase))
            node_ids = [peer.node_id for peer in self.session.trainers(needed)]
        self._polls.append(self._transport.now())
        waiting = self._polls[_POLLS:]
        if waiting and waiting[-1] - waiting[0] > self.options.patience:
            raise TrainingError(
                f"The wrapped strategy keeps waiting for more than the {len(node_ids)} training "
                "nodes that there are. Add nodes, or have it sample fewer."
            )
        return node_ids

    def redraw(self, phase: Phase, sampled: list[int]) -> list[int]:
        """Return the nodes to use in place of those that Flower sampled."""
        if not self._enrolled or not sampled:
            return sampled
        exact = phase is Phase.TRAIN and self.needs.exact_cohort
        in_groups = self.options.fixed_groups and not exact
        peers = self.session.sample(len(sampled), in_groups=in_groups)
        self._drawn = {peer.node_id for peer in peers}
        return [peer.node_id for peer in peers]

    def train(
        self, server_round: int, tasks: Mapping[int, Task], timeout: float | None = None
    ) -> Cohort:
        self._begin(Phase.TRAIN, tasks)
        # A loop may count from 0, or train twice under one number.
        self.round = number = max(server_round, self.round + 1)
        self._server_rounds[number] = server_round
        self._journal.begin_round(number)
        selected = [peer for peer in self.session.enrolment.trainers if peer.node_id in tasks]
        offer = self._hook.offer(self._settings.run_id, number, selected)
        collection = self.session.train(self._job(tasks, timeout, offer))
        collection.problem = collection.problem or self.needs.objection(collection.weights.values())
        self._journal.note_cohort(collection)
        self._report_verdicts()
        cohort = self._unblind(self._cohort(collection, server_round))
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
            self._begin(Phase.EVALUATE, tasks)
        except TrainingError as error:
            self.skip_evaluation(error)
            return None
        # No work follows the last round's.
        defer = defer and server_round < self.num_rounds
        collection = self.session.evaluate(self._job(tasks, timeout), defer=defer)
        self._report_verdicts()
        configs = frozenset(task.config_apart_from_round for task in tasks.values())
        if collection is None:
            if self.session.failing:
                return None
            if self._evaluated and self._evaluated[0] == configs:
                return replace(self._evaluated[1], server_round=server_round)
            self._warn_once(
                "A model is evaluated only once, as two cohorts could single a node out."
            )
            return None
        cohort = self._cohort(collection, server_round)
        self._evaluated = configs, cohort
        if defer:
            self._deferred = cohort
            return None
        return self._unblind(cohort)

    def skip_evaluation(self, cause: TrainingError) -> None:
        self._warn_once(f"There is no federated evaluation while this lasts: {cause}")

    def note_central(self, metrics: Metrics) -> None:
        self._journal.note_metrics(self.round, "server", metrics)

    def finish(self) -> None:
        self.models.ended = True
        if not self._enrolled:
            self._enrol()
        self.session.finish()
        self._report_verdicts()
        self.session.save()
        if self.session.terms.reveal is Reveal.NEVER and self.session.training.good.round:
            logger.info(
                "The nodes that took part have the final model: see flower_ppfl.load_model."
            )

    def log_report_command(self) -> None:
        if self.session.training.key:
            run_id = self._settings.run_id
            logger.info("For a report of this run: flower-ppfl report --run %d", run_id)

    def _enrol(self) -> None:
        will_train = self.first_round <= self.num_rounds
        fewest = max(self.needs.fewest_nodes(Phase.TRAIN), self.needs.fewest_nodes(Phase.EVALUATE))
        self.session.enrol(fewest, will_train=will_train)
        self._enrolled = True
        self._report_verdicts()
        self._journal.write()
        if self.first_round > 1 and self.needs.optimises:
            logger.warning("The server optimiser's momentum starts again from zero.")

    def _begin(self, phase: Phase, tasks: Mapping[int, Task]) -> None:
        self._polls.clear()
        if not self._enrolled:
            carrier = next(iter(tasks.values())).carrier
            assert isinstance(carrier, Message)
            self._transport.message_type = carrier.metadata.message_type
            self.session.directory.refresh(needed=True)
            self._enrol()
            self._drawn = set(tasks)
        min_cohort = self._settings.min_cohort
        exact = self.needs.exact_cohort if phase is Phase.TRAIN else None
        if not min_cohort <= len(tasks) <= MAX_NODES or (exact and exact != len(tasks)):
            raise (ConfigError if phase is Phase.TRAIN else TrainingError)(
                f"The wrapped strategy sampled {len(tasks)} nodes. Have it sample "
                f"{exact or f'from {min_cohort} to {MAX_NODES}'}."
            )
        if set(tasks) != self._drawn and len(tasks) < len(self.session.trainers()):
            self._warn_once(
                "The strategy picks its own nodes. From the totals of enough different cohorts the "
                "server can work out each node's metrics, and its update if it reads the models."
            )

    def _warn_once(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            logger.warning("%s", text)

    def _job(self, tasks: Mapping[int, Task], timeout: float | None, offer: bytes = b"") -> Job:
        seconds = self._settings.timeout if timeout is None else checked_timeout(timeout)
        return Job(self.round, tasks, self._api.weight_key, seconds, offer)

    def _cohort(self, collection: Collection, server_round: int) -> Cohort:
        return Cohort(collection, server_round, self._api.metric_name, self._explained)

    def _unblind(self, cohort: Cohort) -> Cohort:
        self.session.unblind(cohort.collection)
        self._note_metrics(cohort)
        self._report_verdicts()
        return cohort

    def _note_metrics(self, cohort: Cohort) -> None:
        collection = cohort.collection
        self._journal.note_metrics(collection.job.round, collection.phase, cohort.summary)
        if collection.phase is Phase.EVALUATE:
            for line in quality.describe(cohort.means):
                logger.info("\t%s", line)

    def _report_verdicts(self) -> None:
        if self._deferred and self._deferred.collection.done:
            self._note_metrics(self._deferred)
            self.late_evaluations.append(self._deferred)
            self._deferred = None
        verdicts = self.session.training.verdicts
        for verdict in verdicts:
            for identity, receipt in self._hook.receipts(verdict).items():
                self.session.attach(identity, receipt)
            if verdict.problem:
                self.models.failed.add(verdict.round)
                self._journal.note_failure(verdict.round, verdict.problem)
            else:
                self.models.failed.discard(verdict.round)
        verdicts.clear()

    def _close(self, status: str, wait: bool) -> None:
        training = self.session.training
        try:
            self._report_verdicts()
            try:
                self.session.end(wait=wait)
                self._journal.write(status)
            except Exception as error:
                # It must not hide the run's own error, or its result.
                level = logger.error if isinstance(error, PpflError) else logger.exception
                level("The run could not be wound up: %s", error)
            self._hook.close()
            if training.key and status == "failed" and training.newest.round:
                logger.error(
                    'The model of round %d is kept. To go on from it, pass resume="%s".',
                    *(training.newest.round, training.key.id),
                )
        finally:
            self._store.release()
