"""A session from top to bottom."""

from dataclasses import replace

from flower_ppfl.core.ciphers.cipher import choose_cipher, describe_cipher
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.models import GlobalModel, distance
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server import groups, unblinding, verdicts
from flower_ppfl.core.protocol.server.collector import UploadCollector
from flower_ppfl.core.protocol.server.context import Server
from flower_ppfl.core.protocol.server.ending import Ending, disclosed
from flower_ppfl.core.protocol.server.key_holders import Disclosure
from flower_ppfl.core.protocol.server.lanes import FirstWidth
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.phases import Job, PhaseFailed, Spoiled, Tally
from flower_ppfl.core.protocol.server.rounds import Round
from flower_ppfl.core.protocol.server.standing import Fault
from flower_ppfl.core.protocol.server.training import Evaluated, Key, Stage
from flower_ppfl.core.protocol.server.unblinding import Unblinding
from flower_ppfl.errors import ConfigError, TrainingError
from flower_ppfl.logs import logger


class KeyClosed(TrainingError):
    """The training's final model was revealed, so no run can train on."""


class Session:
    """The steps of one run, in the order in which its loop calls them.

    After `enrol`, each round is `play_round` and perhaps `evaluate`. `finish` follows a run that
    went well, and `end` any run. The rounds' verdicts gather in ``training.decided``.
    """

    def __init__(self, server: Server) -> None:
        self.server, self.training = server, server.training
        self.enrolled = False
        self.out_of_budget = False
        """Whether a round has failed for spent privacy budgets, so that none can follow."""
        self.evaluations: list[Tally] = []
        """Those that are done. The caller takes them from here."""
        self._queued: UploadCollector | None = None
        """An evaluation that has been sent, and that the next round or `flush` completes."""
        self._evaluates_again = not server.training.newest.finished
        """A resumed run may repeat the evaluation that the last one did not finish."""
        self._first_width = FirstWidth()
        self._ending = Ending(server)

    # Before a round.

    def enrol(self, needed: int, *, will_train: bool = True) -> None:
        """Bring the nodes in, so that whatever cannot work is refused before any training."""
        server, training = self.server, self.training
        if will_train and training.key and training.key.stage is Stage.CLOSED:
            raise self._closed()
        if not will_train and training.key and training.key.stage is not Stage.OPEN:
            server.enrolment.withhold_key()  # The run only hands a finished model over.
            server.enrolment.prepare(1, blinded=False)
        else:
            server.enrolment.prepare(max(needed, server.terms.min_cohort) if will_train else 1)
        assert server.link.public_key is not None
        training.key = key = training.key or Key(server.link.public_key, server.terms.reveal)
        ready = server.directory.ready
        if will_train:
            if any(peer.hello.key_closed for peer in ready):
                raise self._closed()
            key.stage = Stage.OPEN
        if training.members is None:
            training.members = {
                p.identity for p in ready if p.hello.holds_key and not p.hello.marked
            }
        training.save()
        self.enrolled = True
        self._log_start(key)
        if not server.hidden and training.newest.model.aggregate:  # The run has loosened `reveal`.
            verdicts.verify(server)
            if training.good.model.aggregate:
                training.replace_good(
                    disclosed(Disclosure(server, training.good.model)), same_values=True
                )

    def trainers(self, needed: int = 0) -> list[Peer]:
        """Return the nodes that can work, once there are enough."""
        self.server.enrolment.prepare(max(needed, self.server.terms.min_cohort))
        return self.server.enrolment.trainers

    def draw_groups(self, count: int) -> list[Peer]:
        """Draw at least so many of the nodes that can work, as far as a cohort holds them."""
        peers = sorted(self.server.enrolment.trainers, key=lambda peer: peer.node_id)
        trainers, size = {peer.identity: peer for peer in peers}, self.server.terms.min_cohort
        drawn = groups.draw(self.training.groups, list(trainers), count, size)
        return [trainers[node] for node in drawn]

    # A round.

    def play_round(self, job: Job) -> Tally:
        """Play one round of training, and complete a queued evaluation on the way.

        The round ends unblinded or rejected. Nodes judge a hidden aggregate when they next get it
        as the global model, and the strategy judges a mean that it can read, through `accept`.
        """
        server, training, queued = self.server, self.training, self._queued
        if training.revealed is not None:
            raise TrainingError(f"No more rounds can follow, as {m.Reason.CLOSED.value}.")
        self.accept()
        self._evaluates_again = False
        server.link.round, current = job.round, Round(server.terms.run_id, job.round)

        # 1. Send the newest model, and add up the uploads as they come.
        if queued and not server.directory.messages_may_queue:
            queued.wait()
        collector = self._send(job, m.Phase.TRAIN)
        if queued:
            queued.wait()
        collector.wait()

        # 2. The replies held the nodes' verdict on that model. If it fell, use the one before.
        if training.was_rejected(collector.model):
            collector = self._send(collector.readdressed, m.Phase.TRAIN)
            collector.wait()

        # 3. Have updates sent again until the cohort can be unblinded. Training comes last, so
        # that its blinders are checked just before they are asked.
        evaluation = self._complete_evaluation()
        try:
            collector.complete()
            self._first_width.note(job.round, collector.lanes.width)

            # 4. Ask the blinders, for both phases in one trip, and take their factors off the sum.
            update = Unblinding(server, collector)
            unblinding.ask(server, [update, evaluation] if evaluation else [update])
            tally = collector.tally(update.totals())
            model, mean = self._open(update)
        except PhaseFailed as failure:
            self._conclude_evaluation(evaluation)
            tally = collector.tally(problem=failure)
            self.out_of_budget = tally.out_of_budget
            spoilers = tally.contributors if isinstance(failure, Spoiled) else ()
            verdicts.reject(server, current, tally.problem, spoilers)
            return tally

        # 5. The aggregate is the next global model, unless its verdict goes against it.
        current.unblind(tally.contributors, model, mean)
        training.propose(current)
        self._conclude_evaluation(evaluation)
        return tally

    def accept(self, arrays: Arrays | None = None) -> None:
        """Hear that the strategy has aggregated the round, and perhaps made ``arrays`` of it."""
        training = self.training
        if arrays is None or training.mean is not None:
            training.commit(arrays)
        elif not self.server.hidden:
            training.replace_good(arrays)
        elif not training.newest.model.holds(arrays):
            raise ConfigError(
                "The strategy sends a model of its own, but nodes take no plain model except the "
                "initial one. Send the model as it was given: to start from another, pass that to "
                'start(). To change it in any round, pass reveal="every-round".'
            )

    def decline(self, problem: str) -> Round | None:
        """Reject the round just played and return it, unless nodes have been sent its model."""
        pending = self.training.pending
        if not pending or self._queued or pending.number != self.server.link.round:
            return None
        verdicts.reject(self.server, pending, problem)
        return pending

    def evaluate(self, job: Job) -> bool:
        """Send the newest model for evaluation, unless the round failed or that has been done."""
        self.accept()
        self.flush()
        training = self.training
        again, self._evaluates_again = self._evaluates_again, False
        if training.last_failure:
            return False
        if (earlier := training.evaluated).model_id == training.newest.model.id:
            if not again or earlier.times >= m.MAX_EVALUATIONS:
                return False
            job = self._for_cohort(job, earlier.cohort)
        training.under_evaluation = training.newest
        self._queued = self._send(job, m.Phase.EVALUATE)
        return True

    def finish_round(self) -> None:
        """Hear that the strategy is done with the round, apart from any queued evaluation."""
        self.accept()
        if not self._queued and self.training.newest.round == self.server.link.round:
            self.training.finish_round()

    def flush(self) -> None:
        """Complete a queued evaluation without waiting for another round."""
        if self._queued:
            self._queued.wait()
            self._conclude_evaluation(self._complete_evaluation())

    def sum(self, job: Job) -> tuple[Arrays, Tally]:
        """Return the sum over every node of the job, or raise."""
        collector = self._send(job, m.Phase.SUM)
        collector.wait()
        try:
            collector.complete()
            summands = Unblinding(self.server, collector)
            unblinding.ask(self.server, [summands])
            tally = collector.tally(summands.totals())
            return self._open(summands)[1] or {}, tally
        except PhaseFailed as failure:
            problem = collector.tally(problem=failure).problem
            raise TrainingError(f"There is no sum, because {problem}.") from None

    def attach(self, identity: bytes, attachment: bytes) -> None:
        """Send these bytes to a node with its next request."""
        if peer := self.server.directory.find(identity):
            peer.holdings.attach(attachment)

    # The end.

    def reveal(self) -> Arrays:
        """Settle the final model, close the key over it, and read it. No training can follow."""
        self.accept()
        self.flush()
        return self._ending.reveal()

    def finish(self) -> None:
        """Have the nodes keep the final model, and reveal it if ``reveal`` says so."""
        self.flush()
        self.finish_round()
        self._ending.finish()

    def end(self, *, wait: bool = True) -> None:
        """Have every node that worked or blinded erase the session's secrets."""
        self._ending.erase_secrets(wait=wait)

    # The steps of the above.

    def _log_start(self, key: Key) -> None:
        enrolment, terms = self.server.enrolment, self.server.terms
        what = "A sum" if terms.summing else f"Training {key.id}"
        blinders = ", ".join(map(str, enrolment.blinders))
        if not blinders:
            logger.info("%s is finished. Its final model is handed over.", what)
            return
        logger.info("%s: %d nodes, blinded by %s.", what, len(enrolment.trainers), blinders)
        for peer, failure in enrolment.left_out.items():
            if failure.cause is Fault.PINS:
                logger.warning("Leaving out %s for now: %s.", peer, failure)
        if size := self.training.newest.model.layout.size:
            cipher = choose_cipher(terms.cipher, size)
            logger.info("Cipher: %s", describe_cipher(cipher, size, key.public))

    def _send(self, job: Job, phase: m.Phase) -> UploadCollector:
        collector = UploadCollector(self.server, job, phase, self._first_width.of(job.round))
        collector.begin(behind=self._queued is not None)
        return collector

    def _for_cohort(self, job: Job, cohort: frozenset[bytes]) -> Job:
        """Give a job that is the same for all nodes to these instead."""
        if len({task.config for task in job.tasks.values()}) > 1:
            return job
        node_ids = [peer.node_id for peer in self.server.directory.ready if peer.identity in cohort]
        return replace(
            job, tasks=dict.fromkeys(node_ids, next(iter(job.tasks.values()))), sampling=None
        )

    def _closed(self) -> TrainingError:
        return KeyClosed(
            f"This training cannot go on: {m.Reason.CLOSED.value}. To have that model handed over "
            f"again, resume with num_rounds={self.training.newest.round}. To train on, drop "
            "resume, and start a new training from that model."
        )

    def _open(self, answered: Unblinding) -> tuple[GlobalModel, Arrays | None]:
        """Return the aggregate, and its values where the server reads every round's."""
        server, (model, body) = self.server, answered.aggregate()
        if answered.decrypts:
            mean = answered.decode(body)
        else:
            self.training.store.put(model, body)
            if server.hidden:
                return model, None
            mean = Disclosure(server, model).mean()
        limit = server.terms.max_change
        if limit is not None and not distance(mean, self.training.read() or {}) <= limit:
            raise Spoiled(m.Reason.TOO_FAR)
        return model, mean

    def _complete_evaluation(self) -> Unblinding | None:
        """Return the queued evaluation's question for the blinders, if it has one."""
        collector, self._queued = self._queued, None
        if collector is None:
            return None
        if collector.all_abstained:
            self.evaluations.append(collector.tally())
            return None
        try:
            collector.complete()
        except PhaseFailed as failure:
            self._fail_evaluation(collector, failure)
            return None
        earlier, cohort = self.training.evaluated, frozenset(p.identity for p in collector.uploads)
        times = earlier.times if earlier.model_id == collector.model.id else 0
        if times and cohort != earlier.cohort:
            self._fail_evaluation(collector, PhaseFailed("other nodes have evaluated its model"))
            return None
        self.training.evaluated = Evaluated(collector.model.id, cohort, times + 1)
        return Unblinding(self.server, collector)

    def _conclude_evaluation(self, evaluation: Unblinding | None) -> None:
        if evaluation is None:
            return
        if not evaluation.asked:
            unblinding.ask(self.server, [evaluation])
        try:
            self.evaluations.append(evaluation.collector.tally(evaluation.totals()))
        except PhaseFailed as failure:
            self._fail_evaluation(evaluation.collector, failure)

    def _fail_evaluation(self, collector: UploadCollector, failure: PhaseFailed) -> None:
        self.evaluations.append(tally := collector.tally(problem=failure))
        logger.warning(
            "Round %d has no federated evaluation, as %s.", tally.job.round, tally.problem
        )
