"""Having key holders check, keep and disclose an aggregate."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.models import GlobalModel, body_digest, unpack_arrays
from flower_ppfl.core.protocol.outcome import Arrays
from flower_ppfl.core.protocol.server.collection import PhaseFailed
from flower_ppfl.core.protocol.server.delivery import REJECTIONS, Models, note_undelivered
from flower_ppfl.core.protocol.server.enrolment import FEWEST_TRIES, Enrolment
from flower_ppfl.core.protocol.server.link import Dispatch, Received
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.standing import Failure, Fault
from flower_ppfl.core.protocol.server.unblinding import WITNESSES, Spoiled, insist
from flower_ppfl.errors import MalformedError, TrainingError

_WORTH_REPEATING = (Fault.GARBLED, m.Reason.MALFORMED, m.Reason.NO_MODEL)


@dataclass
class KeyHolders:
    enrolment: Enrolment
    models: Models
    timeout: float

    def save(
        self, model: GlobalModel, peers: Sequence[Peer], *, end: bool
    ) -> tuple[set[Peer], dict[Peer, Failure]]:
        """Have these nodes check and keep a model. Return those that did, and the rejections.

        Others are asked too if that is what a clear verdict takes.
        """
        link, saved, rejections = self.enrolment.link, set[Peer](), dict[Peer, Failure]()
        quorum = WITNESSES if self.models.training.candidate else 1
        waiting, asked = list(peers), Counter[Peer]()
        for _ in range(FEWEST_TRIES):
            decided = len(saved) != len(rejections) and max(len(saved), len(rejections)) >= quorum
            if decided and (not waiting or len(rejections) > len(saved) + len(waiting)):
                break
            self.enrolment.prepare(1, blinded=False)
            holders = dict.fromkeys(self.enrolment.key_holders)
            waiting = [peer for peer in waiting if peer in holders]
            if not decided and len(waiting) < quorum:
                # Silence has had its full time, so it gets another only if there is nobody else.
                spare = [p for p in holders if p not in saved and p not in rejections]
                spare.sort(key=lambda peer: (asked[peer], peer not in peers))
                waiting = list(dict.fromkeys([*waiting, *spare[: link.terms.min_cohort]]))
            asked.update(waiting)
            dispatches = {
                peer: Dispatch(m.End(delivery) if end else m.Save(delivery), bodies)
                for peer, delivery, bodies in self.models.deliveries(model, waiting, for_work=False)
            }
            waiting = []
            for peer, answer in link.ask("save", dispatches, self.timeout).items():
                if isinstance(answer, Received):
                    saved.add(peer)
                    peer.standing.succeeded("save")
                    continue
                note_undelivered(peer, answer)
                if answer.cause in REJECTIONS:
                    rejections[peer] = answer
                elif answer.cause is not m.Reason.NO_MODEL:
                    link.note_failure(peer, "save", answer)
                if answer.cause in _WORTH_REPEATING:
                    waiting.append(peer)
        return saved, rejections

    def close(self, model: GlobalModel) -> tuple[m.Signed, ...]:
        """Get the blinders' promises that this aggregate is the last under the key."""
        enrolment, directory = self.enrolment, self.enrolment.directory
        assert model.aggregate is not None
        for _ in range(FEWEST_TRIES):
            enrolment.prepare(1)
            # Where a blinder is gone, another node stands in for it.
            closers = list(dict.fromkeys([*enrolment.blinders, *directory.ready]))
            closers = closers[: max(model.aggregate.origin.blinders, len(enrolment.blinders))]
            answers = insist(
                directory, "close", dict.fromkeys(closers, Dispatch(m.Close(model.id)))
            )
            failures = [
                f"{peer}: {why}" for peer, why in answers.items() if isinstance(why, Failure)
            ]
            if not failures:
                return tuple(a.result.closure for a in answers.values() if isinstance(a, Received))
        raise TrainingError(f"The final model cannot be revealed, because of {failures[0]}.")

    def disclose(self, model: GlobalModel, closures: tuple[m.Signed, ...] = ()) -> Arrays:
        """Return the mean on which two nodes agree. Only one of them has to send it."""
        link, means, hashes, asked = self.enrolment.link, {}, {}, dict[Peer, int]()
        problem, rejections = "their means differ", set()
        for turn in range(2 * FEWEST_TRIES):
            self.enrolment.prepare(WITNESSES, blinded=False)
            peers = sorted(
                self.enrolment.key_holders,
                key=lambda p: (p in hashes, asked.get(p, 0), p.holdings.model_id != model.id),
            )[:WITNESSES]
            asked |= {peer: asked.get(peer, 0) + 1 for peer in peers}
            dispatches = {
                peer: Dispatch(
                    m.Disclose(delivery, closures, not turn and peer is not peers[0]), bodies
                )
                for peer, delivery, bodies in self.models.deliveries(model, peers, for_work=False)
            }
            for peer, answer in link.ask("reveal", dispatches, self.timeout).items():
                if isinstance(answer, Received):
                    hashes[peer], body = answer.result.mean, answer.bodies.get(m.Body.MODEL, b"")
                    means[body_digest(body)] = body
                    peer.standing.succeeded("reveal")
                    continue
                note_undelivered(peer, answer)
                problem = f"of {peer}: {answer}"
                if answer.cause is m.Reason.CHECK_FAILED:
                    rejections.add(peer)
                elif answer.cause is not m.Reason.NO_MODEL:
                    link.note_failure(peer, "reveal", answer)
            if len(rejections) >= WITNESSES:
                raise Spoiled
            for hashed, body in means.items():
                if list(hashes.values()).count(hashed) >= WITNESSES:
                    try:
                        return unpack_arrays(model.layout, body)
                    except MalformedError as error:
                        problem = str(error)
        raise PhaseFailed(f"no two nodes revealed the same mean, because {problem}")
