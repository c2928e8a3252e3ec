"""A session from top to bottom. It holds every rule on what the server may read.

A round is `train`, `unblind` and perhaps `evaluate` and `unblind` again. `finish` ends a run that
went well, and `end` any run. What became of each round is in ``training.verdicts``.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass

from flower_ppfl.core.ciphers.cipher import choose_cipher, describe_cipher
from flower_ppfl.core.ciphers.sizing import MAX_NODES
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol import metrics
from flower_ppfl.core.protocol.headers import Input
from flower_ppfl.core.protocol.models import GlobalModel, distance, unpack_arrays
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server import agreement, groups, unblinding
from flower_ppfl.core.protocol.server.collection import Collection, Job, PhaseFailed
from flower_ppfl.core.protocol.server.delivery import Models
from flower_ppfl.core.protocol.server.directory import Directory, short_name
from flower_ppfl.core.protocol.server.ending import end_session
from flower_ppfl.core.protocol.server.enrolment import Enrolment
from flower_ppfl.core.protocol.server.lanes import FirstWidth
from flower_ppfl.core.protocol.server.link import Link, Transport
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.revealing import KeyHolders
from flower_ppfl.core.protocol.server.standing import Fault
from flower_ppfl.core.protocol.server.training import (
    Key,
    Snapshot,
    Stage,
    Training,
    TrainingStore,
    Verdict,
)
from flower_ppfl.core.protocol.server.unblinding import WITNESSES, Spoiled, Unblinding
from flower_ppfl.core.protocol.server.verdicts import Verdicts
from flower_ppfl.errors import ConfigError, TrainingError
from flower_ppfl.logs import logger


@dataclass(frozen=True)
class Settings:
    run_id: int
    reveal: m.Reveal
    min_cohort: int
    cipher: str
    key_bits: int
    patience: float
    timeout: float
    max_change: float | None = None
    summing: bool = False
    wants_attachments: bool = False
    name_of: Callable[[bytes], str] = short_name


class Session:
    def __init__(
        self, settings: Settings, transport: Transport, training: Training, store: TrainingStore
    ) -> None:
        self.training, self._store, key = training, store, training.key
        self.terms = m.Terms(
            session=os.urandom(16),
            run_id=settings.run_id,
            summing=settings.summing,
            reveal=settings.reveal,
            min_cohort=settings.min_cohort,
            cipher=settings.cipher,
            key_bits=key.public.bits if key else settings.key_bits,
            start=training.start.id,
            max_change=settings.max_change,
        )
        self.hidden = settings.reveal is not m.Reveal.EVERY_ROUND
        self.link = Link(transport, self.terms, key.public if key else None)
        self.directory = Directory(
            self.link, settings.patience, settings.name_of, settings.wants_attachments
        )
        self.enrolment = Enrolment(self.directory)
        self._models = Models(training, store, self.hidden)
        self._holders = KeyHolders(self.enrolment, self._models, settings.timeout)
        self._verdicts = Verdicts(self._holders)
        self._first_width = FirstWidth()
        self._deferred: Collection | None = None
        self._unaccepted: tuple[Collection, tuple[Input, ...]] | None = None
        """A round whose mean the server has read, and that mean's inputs."""
        self._revealed: Arrays | None = None
        self._took_part: set[Peer] = set()
        self._ended: set[Peer] = set()

    # Before a round.

    def enrol(self, needed: int, *, will_train: bool = True) -> None:
        """Bring the nodes in, so that whatever cannot work is refused before any training."""
        training = self.training
        self.enrolment.prepare(max(needed, self.terms.min_cohort) if will_train else 1)
        assert self.link.public_key is not None
        training.key = key = training.key or Key(self.link.public_key, self.terms.reveal)
        if will_train:
            if key.stage is Stage.CLOSED or any(p.hello.key_closed for p in self.directory.ready):
                raise TrainingError(
                    f"This training cannot go on: {m.Reason.CLOSED.value}. Drop resume, and start "
                    "a new one from the revealed model."
                )
            key.stage = Stage.OPEN
        self._store.save(training)
        self._log_start(key)
        if not self.hidden and training.newest.model.aggregate:  # The run has loosened `reveal`.
            self._verdicts.verify()
            if (good := training.good).model.aggregate:
                self._verdicts.settle(
                    self._plain(self._disclosed(good.model), good.round, good.model.inputs)
                )

    def trainers(self, needed: int = 0) -> list[Peer]:
        """Return the nodes that can work, once there are enough."""
        self.enrolment.prepare(max(needed, self.terms.min_cohort))
        return self.enrolment.trainers

    def sample(self, count: int, *, in_groups: bool) -> list[Peer]:
        """Draw at least so many of the nodes that can work, as far as a cohort holds them."""
        trainers = {peer.identity: peer for peer in self.enrolment.trainers}
        if in_groups:
            drawn = groups.draw(self.training.groups, list(trainers), count, self.terms.min_cohort)
        else:
            drawn = groups.shuffled(list(trainers))[:count]
        return [trainers[node] for node in drawn[:MAX_NODES]]

    # A round.

    def train(self, job: Job) -> Collection:
        """Collect a cohort's updates. The caller may set a problem before it is unblinded."""
        self.accept()
        self.link.round, evaluation = job.round, self._deferred
        if evaluation and not self.directory.messages_may_queue:
            self._verdicts.judge(evaluation)
        collection = self._send(job, m.Phase.TRAIN)
        if evaluation and not self._verdicts.judge(evaluation):
            collection.wait(retry=False)
            collection = self._send(collection.readdressed, m.Phase.TRAIN)
        if not self._verdicts.judge(collection):
            collection = self._send(collection.readdressed, m.Phase.TRAIN)
            self._verdicts.judge(collection)
        # Training comes last, so that its blinders are checked just before they are asked.
        if evaluation:
            evaluation.complete()
        collection.complete()
        self._first_width.note(job.round, collection.lanes.width)
        return collection

    def evaluate(self, job: Job, *, defer: bool = False) -> Collection | None:
        """Collect the newest model's metrics, unless the round failed or it has been evaluated.

        A deferred evaluation is only sent. It is done once the next round is unblinded.
        """
        self.accept()
        self.flush()
        if self.failing or self.training.evaluated == self.training.newest.model.id:
            return None
        collection = self._send(job, m.Phase.EVALUATE)
        if defer:
            self._deferred = collection
        else:
            self._verdicts.judge(collection)
            collection.complete()
        return collection

    def sum(self, job: Job) -> Collection:
        """Return the sum over every node of the job, or raise."""
        collection = self._send(job, m.Phase.SUM)
        collection.wait()
        collection.complete()
        if not collection.problem:
            kinds = {
                frozenset((x.name, x.length) for x in u.metrics)
                for u in collection.uploads.values()
            }
            if len(kinds) > 1:
                collection.problem = "the nodes' metrics differ in their names or lengths"
        self.unblind(collection)
        if collection.problem:
            raise TrainingError(f"There is no sum, because {collection.explanation}.")
        return collection

    def unblind(self, collection: Collection) -> None:
        """Have a phase unblinded, and with it any deferred evaluation."""
        collections = list(dict.fromkeys([collection, self._deferred or collection]))
        self._deferred = None
        phases = [self._question(c) for c in collections if c.uploads and not c.problem]
        if phases:
            self._store.save(self.training)  # What has been asked must outlast a crash.
            unblinding.ask(phases, phases[0].decryptors()[:WITNESSES])
        for c in collections:
            c.done = True
        spoiled = None
        for phase in reversed(phases):
            try:
                self._conclude(phase)
            except PhaseFailed as failure:
                phase.collection.problem, phase.collection.totals = str(failure), {}
                spoiled = failure.reason if isinstance(failure, Spoiled) else spoiled
        for c in collections:
            if c.problem and c.phase is m.Phase.EVALUATE:
                logger.warning(
                    "Round %d has no federated evaluation, as %s.", c.job.round, c.explanation
                )
        if collection.phase is not m.Phase.TRAIN:
            return
        run_id, number = self.terms.run_id, collection.job.round
        if spoiled:
            self._verdicts.spoiled(run_id, number, collection.contributors, spoiled)
        elif collection.problem:
            self._verdicts.fail(Verdict(run_id, number, problem=collection.explanation))

    def flush(self) -> None:
        """Finish a deferred evaluation without waiting for another round."""
        if evaluation := self._deferred:
            self._verdicts.judge(evaluation)
            evaluation.complete()
            self.unblind(evaluation)

    def accept(self, arrays: Arrays | None = None) -> None:
        """Where the server reads the mean, make that the global model, or else ``arrays``."""
        unaccepted, self._unaccepted = self._unaccepted, None
        if unaccepted:
            collection, inputs = unaccepted
            arrays, collection.mean = collection.mean if arrays is None else arrays, None
            assert arrays is not None
            verdict = Verdict(self.terms.run_id, collection.job.round, collection.contributors)
            self._verdicts.settle(self._plain(arrays, verdict.round, inputs), verdict)
        elif arrays is not None:
            newest = self.training.newest
            if newest.model.aggregate:
                raise ConfigError(
                    "The strategy sends a model of its own, but nodes take none once they have an "
                    'encrypted one. Send the model as it was given, or pass reveal="every-round".'
                )
            self._verdicts.settle(self._plain(arrays, newest.round, newest.model.inputs))

    @property
    def awaits_acceptance(self) -> bool:
        return self._unaccepted is not None

    def decline(self, problem: str) -> bool:
        """Drop the newest round's result, unless nodes have accepted it. Return whether we did."""
        candidate, unaccepted, self._unaccepted = self.training.candidate, self._unaccepted, None
        if not unaccepted and (
            self._deferred or not candidate or candidate.round != self.link.round
        ):
            return False
        self.training.candidate = None
        self._verdicts.fail(Verdict(self.terms.run_id, self.link.round, problem=problem))
        return True

    @property
    def failing(self) -> bool:
        """Whether the last round that was played has failed."""
        return not self._unaccepted and self._verdicts.last_failure is not None

    def save(self) -> None:
        self._store.save(self.training)

    def attach(self, identity: bytes, attachment: bytes) -> None:
        """Send these bytes to a node with its next request."""
        if peer := self.directory.find(identity):
            peer.holdings.attachments.append(attachment)

    # What the server reads.

    def read_model(self) -> Arrays | None:
        """Return the newest model if it is in the clear."""
        model = self.training.newest.model
        return (
            self._revealed
            if model.aggregate
            else unpack_arrays(model.layout, self._store.body(model))
        )

    def reveal(self) -> Arrays:
        """Close the key over the newest model, and read it. No training can follow."""
        assert self.terms.reveal is m.Reveal.FINAL
        assert self.training.key is not None
        self.flush()
        self._verdicts.require_success()
        if (arrays := self.read_model()) is None:
            self._verdicts.verify()
            self._verdicts.require_success()
            closures = self._holders.close(self.training.good.model)
            arrays = self._revealed = self._disclosed(self.training.good.model, closures)
        return arrays

    # The end.

    def finish(self) -> None:
        """Have the nodes keep the last model, and reveal it if ``reveal`` says so."""
        self.accept()
        self.flush()
        self._verdicts.require_success()
        training = self.training
        if training.newest.round:
            if self.terms.reveal is m.Reveal.FINAL:
                self.reveal()
            self._hand_over()
            self._verdicts.require_success()
        if training.key:
            training.key.stage = Stage.FINISHED if self._revealed is None else Stage.CLOSED

    def end(self, *, wait: bool = True) -> None:
        """Have every node that worked or blinded erase the session's secrets."""
        involved = (self._took_part | self.enrolment.issuers) - self._ended
        end_session(self.enrolment, involved, wait=wait)

    # The steps of the above.

    def _log_start(self, key: Key) -> None:
        enrolment = self.enrolment
        what = "A sum" if self.terms.summing else f"Training {key.id}"
        blinders = ", ".join(map(str, enrolment.blinders))
        logger.info("%s: %d nodes, blinded by %s.", what, len(enrolment.trainers), blinders)
        for peer, failure in enrolment.left_out.items():
            if failure.cause is Fault.PINS:
                logger.warning("Leaving out %s for now: %s.", peer, failure)
        if size := self.training.newest.model.layout.size:
            cipher = choose_cipher(self.terms.cipher, size)
            logger.info("Cipher: %s", describe_cipher(cipher, size, key.public))

    def _send(self, job: Job, phase: m.Phase) -> Collection:
        if phase is m.Phase.TRAIN and self._revealed is not None:
            raise TrainingError(f"No more rounds can follow, as {m.Reason.CLOSED.value}.")
        model, width = self.training.newest.model, self._first_width.of(job.round)
        collection = Collection(job, phase, model, self.enrolment, self._models, width)
        peers = [peer for peer in collection.tasks if not peer.hello.marked]
        if len({task.config for task in job.tasks.values()}) > 1:
            agreement.require_mixed_config([*peers, *self.enrolment.blinders])
        self._took_part.update(peers)
        collection.send(peers, behind=self._deferred is not None)
        return collection

    def _hand_over(self) -> None:
        peers = [peer for peer in self.directory.ready if peer in self._took_part]
        try:
            self._ended = self._verdicts.hand_over(peers, end=True)
        except TrainingError as error:
            if self.hidden and self._revealed is None:
                raise
            logger.warning("Only the server has the final model. %s", error)

    def _question(self, collection: Collection) -> Unblinding:
        training, common = self.training, metrics.common(collection.uploads.values())
        if collection.phase is not m.Phase.SUM:
            agreement.require_same_counts(collection.uploads)
        openings = [m.Opening(x.name, x.length) for x in common]
        if collection.phase is m.Phase.EVALUATE:
            training.evaluated = collection.model.id
        assert training.key is not None
        decrypt = not self.hidden and training.key.made_for is m.Reveal.EVERY_ROUND
        return Unblinding(
            collection, tuple(openings), decrypt and collection.phase is not m.Phase.EVALUATE
        )

    def _conclude(self, phase: Unblinding) -> None:
        collection, training = phase.collection, self.training
        if (aggregate := phase.unblind()) is None:
            return
        model, body = aggregate
        if self.hidden:
            self._store.put(model, body)
            training.candidate = Snapshot(collection.job.round, model, collection.contributors)
            self._store.save(training)
            return
        if phase.decrypt:
            mean = phase.decode(
                body, unpack_arrays(training.start.layout, self._store.body(training.start))
            )
        else:
            self._store.put(model, body)
            mean = self._holders.disclose(model)
        limit = self.terms.max_change
        if limit is not None and not distance(mean, self.read_model() or {}) <= limit:
            raise Spoiled(m.Reason.TOO_FAR)
        collection.mean = mean
        if collection.phase is m.Phase.TRAIN:
            self._unaccepted = collection, model.inputs

    def _disclosed(self, model: GlobalModel, closures: tuple[m.Signed, ...] = ()) -> Arrays:
        try:
            return self._holders.disclose(model, closures)
        except PhaseFailed as failure:
            raise TrainingError(f"The model stays encrypted: {failure}.") from None

    def _plain(self, arrays: Arrays, server_round: int, inputs: tuple[Input, ...]) -> Snapshot:
        model, body = GlobalModel.plain(arrays, server_round, inputs)
        self._store.put(model, body)
        return Snapshot(server_round, model)
