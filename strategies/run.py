"""A run, round by round. The strategy and the workflow both drive this."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from flwr.app import DEFAULT_TTL, ArrayRecord
from flwr.serverapp import Grid

from flower_ppfl.core.ciphers.cipher import choose_cipher, make_cipher
from flower_ppfl.core.ciphers.encoding import MAX_NODES
from flower_ppfl.core.protocol.messages import Phase, Reason, Reveal, Terms
from flower_ppfl.core.protocol.models import GlobalModel, layout_digest
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server.directory import Directory
from flower_ppfl.core.protocol.server.ending import Ending, NotDisclosed
from flower_ppfl.core.protocol.server.enrolment import Enrolment
from flower_ppfl.core.protocol.server.lineage import Lineage, Snapshot
from flower_ppfl.core.protocol.server.link import Link
from flower_ppfl.core.protocol.server.rewarder import Rewarder, contributions
from flower_ppfl.core.protocol.server.rounds import Collector, Plan, RoundFailed, Tally
from flower_ppfl.errors import ConfigError, DataError, TrainingError
from flower_ppfl.flower_records import to_record
from flower_ppfl.logs import logger
from flower_ppfl.strategies.courier import GridCourier
from flower_ppfl.strategies.encrypted import EncryptedModel
from flower_ppfl.strategies.inner import Inner, conformed, widened
from flower_ppfl.strategies.journal_keeper import JournalKeeper
from flower_ppfl.strategies.options import Options
from flower_ppfl.strategies.training import Training, open_training, training_id


@contextmanager
def open_run(
    options: Options, inner: Inner, grid: Grid, initial: Arrays, timeout: float | None
) -> Iterator["Run"]:
    if timeout is not None and not timeout > 0:
        raise ConfigError(f"timeout is {timeout!r}. Give a positive number of seconds.")
    training = open_training(initial, grid.run.fab_id, options.resume)
    run = Run(options, inner, grid, training, min(timeout or DEFAULT_TTL, DEFAULT_TTL))
    try:
        yield run
    except BaseException:
        run.close("failed")
        raise
    run.close("finished")


class Run:
    def __init__(
        self, options: Options, inner: Inner, grid: Grid, training: Training, timeout: float
    ) -> None:
        self._options, self._inner, self._training = options, inner, training
        self._layout = layout = training.good.model.header.layout
        self._terms = terms = Terms(
            session=os.urandom(16),
            run_id=grid.run.run_id,
            reveal=Reveal(options.reveal),
            min_cohort=int(options.min_cohort),
            cipher=choose_cipher(options.cipher, layout.size),
            key_bits=training.public_key.bits if training.public_key else int(options.key_bits),
            parameters=layout.size,
            layout=layout_digest(layout),
        )
        self._journal = JournalKeeper(terms, options.who_reads_what())
        courier = GridCourier(grid, layout.size)
        self._link = Link(courier, terms, training.public_key, self._journal.note_step)
        self._directory = Directory(self._link, options.patience, options.incentives is not None)
        self._enrolment = Enrolment(self._link, self._directory, options.patience)
        self._lineage = Lineage(training.good, training.candidate, self._judged, self._checkpoint)
        self._collector = Collector(
            self._link, self._directory, self._enrolment, self._lineage, timeout, options.patience
        )
        self._ending = Ending(self._collector)
        self._rewarder = Rewarder(options.incentives, self._directory)
        self.first_round = self._lineage.newest.round + 1
        self._last_failure: str | None = None
        self._final: GlobalModel | None = None

    @property
    def model(self) -> ArrayRecord:
        """The global model, or a stand-in where the server cannot read it."""
        model = self._final or self._lineage.newest.model
        return EncryptedModel(self._layout) if model.encrypted else to_record(model.plain_arrays())

    def enrol(self, num_rounds: int) -> None:
        """Bring the nodes in, so that whatever cannot work is refused before any training."""
        needs, terms = self._inner.needs, self._terms
        fewest = max(terms.min_cohort, *map(needs.fewest_nodes, Phase))
        will_train = self.first_round <= num_rounds
        self._enrolment.prepare(fewest if will_train else 1)
        if will_train and any(peer.introduction.key_closed for peer in self._directory.online):
            raise TrainingError(
                f"This training cannot go on: {Reason.CLOSED.value}. Drop resume, and start a "
                "new one from the revealed model."
            )
        assert self._link.public_key is not None
        cipher = make_cipher(terms.cipher, self._layout, self._link.public_key)
        logger.info(
            "Training %s: %d nodes, blinded by %s.",
            training_id(self._link.public_key),
            len(self._enrolment.trainers),
            " and ".join(map(str, self._enrolment.blinders)),
        )
        logger.info("Cipher: %s", cipher.summary())
        if self.first_round > 1 and needs.optimises:
            logger.warning("The server optimiser's momentum starts again from zero.")
        if terms.reveal is Reveal.EVERY_ROUND and self._lineage.newest.model.encrypted:
            self._verify_everywhere()
            self._lineage.settle(Snapshot(self._lineage.newest.round, self._reveal_newest()))

    def play(self, number: int) -> None:
        self._directory.round = number
        self._journal.begin_round(number)
        try:
            self._train(number)
        except RoundFailed as failure:
            self._journal.note_tally(Phase.TRAIN, failure.tally)
            self._fail(number, _explained(failure))
            self._rewarder.finished(self._terms.run_id, number, ())
        try:
            if tally := self._collect(Phase.EVALUATE, number):
                self._journal.note_tally(Phase.EVALUATE, tally)
                self._inner.aggregate_evaluate(number, tally)
        except (RoundFailed, TrainingError) as failure:
            logger.warning("Round %d has no federated evaluation: %s", number, _explained(failure))
        if self._terms.reveal is Reveal.EVERY_ROUND:
            self.evaluate_centrally(number)
        self._save_journal("running")

    def evaluate_centrally(self, number: int) -> None:
        self._journal.note_metrics("server", self._inner.evaluate_centrally(number, self.model))

    def finish(self, num_rounds: int) -> None:
        """Have the nodes verify and save the last model, and reveal it if ``reveal`` says so."""
        if self._lineage.newest.round:
            self._verify_everywhere()
        if self._last_failure and self._lineage.good.round < self.first_round:
            raise TrainingError(
                f"No round succeeded. The last failed because {self._last_failure}."
            )
        self._rewarder.deliver_receipts(self._options.patience)
        if not self._lineage.good.round:
            return
        if self._terms.reveal is Reveal.FINAL:
            self._final = self._reveal_newest()
            self.evaluate_centrally(num_rounds)
        elif self._terms.reveal is Reveal.NEVER:
            logger.info("Each node has the final model: flower_ppfl.load_model() loads it there.")
        self._checkpoint(finished=True)

    def close(self, status: str) -> None:
        try:
            self._rewarder.close()
            self._save_journal(status)
            if status == "failed" and self._link.public_key and self._lineage.newest.round:
                logger.error(
                    'The model of round %d is kept. To go on from it, pass resume="%s".',
                    *(self._lineage.newest.round, training_id(self._link.public_key)),
                )
        finally:
            self._training.release()

    def _train(self, number: int) -> None:
        if (tally := self._collect(Phase.TRAIN, number)) is None:
            return
        assert tally.aggregate is not None
        snapshot = Snapshot(number, tally.aggregate, contributions(tally))
        try:
            revealing = self._terms.reveal is Reveal.EVERY_ROUND
            mean = self._ending.disclose(snapshot.model) if revealing else {}
            needs = self._inner.needs
            result = self._inner.aggregate_train(number, tally, widened(mean) if needs.mean else {})
            if result is None:
                raise RoundFailed("the wrapped strategy declined the cohort", tally)
            model = conformed(result, mean, needs) if needs.mean else mean
        except (NotDisclosed, DataError) as error:
            raise RoundFailed(str(error).rstrip("."), tally) from None
        self._journal.note_tally(Phase.TRAIN, tally)
        if revealing:
            self._rewarder.finished(self._terms.run_id, number, snapshot.cohort)
            self._lineage.settle(Snapshot(number, GlobalModel.plain(model)))
        else:
            self._lineage.propose(snapshot)

    def _collect(self, phase: Phase, number: int) -> Tally | None:
        needs, min_cohort = self._inner.needs, self._terms.min_cohort

        def nodes(at_least: int) -> list[int]:
            self._enrolment.prepare(max(at_least, min_cohort, needs.fewest_nodes(phase)))
            return [peer.node_id for peer in self._enrolment.trainers]

        if not (tasks := self._inner.configure(phase, number, self.model, nodes)):
            return None
        training = phase is Phase.TRAIN
        if not min_cohort <= len(tasks) <= MAX_NODES or (
            training and needs.exact_cohort not in (None, len(tasks))
        ):
            raise (ConfigError if training else TrainingError)(
                f"The wrapped strategy sampled {len(tasks)} nodes. Have it sample "
                f"{(training and needs.exact_cohort) or f'from {min_cohort} to {MAX_NODES}'}."
            )
        peers = {peer.node_id: peer for peer in self._directory.online}
        run_id = self._terms.run_id
        plan = Plan(
            round=number,
            phase=phase,
            tasks={peers[node_id]: task for node_id, task in tasks.items() if node_id in peers},
            weight_key=self._inner.weight_key,
            offer=lambda chosen: self._rewarder.offer(run_id, number, chosen) if training else b"",
            objection=needs.objection if training else lambda _: None,
        )
        return self._collector.collect(plan)

    def _verify_everywhere(self) -> None:
        if not self._ending.save_on_nodes() and self._lineage.newest.round:
            raise TrainingError("No node could verify and save the last model. See their logs.")

    def _reveal_newest(self) -> GlobalModel:
        model = self._lineage.newest.model
        if not model.encrypted:
            return model
        closures = self._ending.close(model) if self._terms.reveal is Reveal.FINAL else ()
        try:
            return GlobalModel.plain(self._ending.disclose(model, closures))
        except NotDisclosed as error:
            raise TrainingError(f"The model stays encrypted: {error}.") from None

    def _judged(self, candidate: Snapshot, passed: bool) -> None:
        origin = candidate.model.header.origin
        assert origin is not None
        cohort = candidate.cohort if passed else ()
        self._rewarder.finished(origin.attempt.terms.run_id, candidate.round, cohort)
        if not passed:
            self._fail(
                candidate.round,
                "the nodes found that its sum is not that of their uploads: the server, a blinder "
                "or a node altered it",
            )

    def _fail(self, number: int, problem: str) -> None:
        self._last_failure = problem
        self._journal.note_failure(number, problem)
        logger.error("Round %d failed, because %s. The last good model stays.", number, problem)

    def _checkpoint(self, *, finished: bool = False) -> None:
        assert self._link.public_key is not None
        self._training.save(self._link.public_key, self._lineage, finished=finished)

    def _save_journal(self, status: str) -> None:
        if self._link.public_key:
            self._journal.save(training_id(self._link.public_key), status)


def _explained(failure: Exception) -> str:
    if not isinstance(failure, RoundFailed) or not failure.tally.dropped:
        return str(failure)
    [(cause, count)] = Counter(f.cause for f in failure.tally.dropped.values()).most_common(1)
    return f"{failure} ({count} left out, with the reason: {cause.value})"
