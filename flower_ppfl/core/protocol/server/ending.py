"""Having nodes verify and save the last model, and reading a model where ``reveal`` allows."""

from dataclasses import dataclass

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.models import GlobalModel, unpack_arrays
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server.blinders import NoAnswer, insist
from flower_ppfl.core.protocol.server.enrolment import FEWEST_TRIES
from flower_ppfl.core.protocol.server.link import Errand, Failure, Lapse, Peer, Response
from flower_ppfl.core.protocol.server.rounds import Collector
from flower_ppfl.errors import MalformedError, PpflError, TrainingError
from flower_ppfl.logs import logger


class NotDisclosed(PpflError):
    """No node returned the mean."""


@dataclass
class Ending:
    collector: Collector

    def save_on_nodes(self) -> int:
        """Give every node the newest good model. Return how many have it."""
        c = self.collector
        waiting: set[Peer] | None = None
        saved = 0
        for _ in range(FEWEST_TRIES):
            c.enrolment.prepare(1)
            model = c.lineage.newest.model
            order = m.Save(c.lineage.newest.round, model.frame)
            peers = [p for p in c.enrolment.trainers if waiting is None or p in waiting]
            errands = {peer: Errand(order, peer.body_of(model)) for peer in peers}
            failures: dict[Peer, Failure] = {}
            for peer, answer in c.link.ask("save", errands, m.Saved, c.timeout):
                peer.model_id = model.id if isinstance(answer, Response) else b""
                if isinstance(answer, Failure):
                    logger.warning("The model was not saved by %s: %s.", peer, answer)
                    failures[peer] = answer
            causes = [failure.cause for failure in failures.values()]
            accepted = len(errands) - len(failures)
            if not c.lineage.judge(accepted, causes.count(m.Reason.CHECK_FAILED)):
                if c.lineage.good.round == 0:
                    return 0
                continue
            saved += accepted
            # Silence has had its full time, so it gets another only if no node has the model.
            retry = (Lapse.GARBLED, m.Reason.MALFORMED, m.Reason.NO_MODEL)
            waiting = {p for p, f in failures.items() if f.cause in retry} if saved else None
            if saved and not waiting:
                break
        return saved

    def close(self, model: GlobalModel) -> tuple[m.Signed, ...]:
        """Get the blinders' promises that this aggregate is the last under the key."""
        c = self.collector
        assert model.header.origin is not None
        for _ in range(FEWEST_TRIES):
            needed = len(model.header.origin.attempt.blinders)
            c.enrolment.prepare(1)
            # Where a blinder is gone, another node stands in for it.
            closers = list(dict.fromkeys([*c.enrolment.blinders, *c.directory.online]))
            closers = closers[: max(needed, len(c.enrolment.blinders))]
            errands = dict.fromkeys(closers, Errand(m.Close(model.id)))
            try:
                answers = insist(c.link, c.directory, c.patience, "close", errands, m.Closed)
                return tuple(answer.result.closure for answer in answers.values())
            except NoAnswer as error:
                problem = str(error)
        raise TrainingError(f"The final model cannot be revealed: {problem}.")

    def disclose(self, model: GlobalModel, closures: tuple[m.Signed, ...] = ()) -> Arrays:
        """Ask one node after another to verify an aggregate and return its mean."""
        c = self.collector
        order = m.Disclose(model.frame, closures)
        asked: dict[Peer, int] = {}
        rejections = 0
        for _ in range(2 * FEWEST_TRIES):
            c.enrolment.prepare(1)
            peer = min(
                c.enrolment.trainers, key=lambda p: (asked.get(p, 0), p.model_id != model.id)
            )
            asked[peer] = asked.get(peer, 0) + 1
            errands = {peer: Errand(order, peer.body_of(model))}
            [(_, answer)] = c.link.ask("reveal", errands, m.Disclosed, c.timeout)
            if isinstance(answer, Response):
                try:
                    return unpack_arrays(model.header.layout, answer.body)
                except MalformedError as error:
                    answer = Failure(Lapse.GARBLED, str(error))
            logger.warning("The mean was not revealed by %s: %s.", peer, answer)
            peer.model_id = b""
            rejections += answer.cause is m.Reason.CHECK_FAILED
            if rejections == 2:
                break
        raise NotDisclosed(f"no node revealed the mean, the last because {answer}")
