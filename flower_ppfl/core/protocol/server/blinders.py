"""Getting an answer from every blinder, through lost messages and restarts."""

from collections.abc import Mapping

from flower_ppfl.core.protocol.messages import Reason
from flower_ppfl.core.protocol.server.directory import Directory
from flower_ppfl.core.protocol.server.enrolment import FEWEST_TRIES
from flower_ppfl.core.protocol.server.link import Errand, Failure, Lapse, Link, Peer, R, Response
from flower_ppfl.errors import PpflError


class NoAnswer(PpflError):
    """A blinder refused, or stayed away until our patience ran out."""

    def __init__(self, blinder: Peer, failure: Failure) -> None:
        super().__init__(f"the blinder, {blinder}, gave no answer: {failure}")
        self.blinder = blinder
        self.failure = failure


def insist(
    link: Link,
    directory: Directory,
    patience: float,
    step: str,
    errands: Mapping[Peer, Errand],
    expected: type[R],
) -> dict[Peer, Response[R]]:
    """Repeat each errand unchanged until it is answered. Blinders give the same answer again."""
    courier = link.courier
    answers: dict[Peer, Response[R]] = {}
    failures = {peer: Failure(Lapse.OFFLINE) for peer in errands}
    # Short waits first, so that a message which a restart swallowed costs little.
    deadline, timeout, tries = courier.now() + patience, patience / 4, 0
    while True:
        reachable = {peer: errands[peer] for peer in failures if peer.online}
        for peer, answer in list(link.ask(step, reachable, expected, timeout)):
            if isinstance(answer, Response):
                answers[peer] = answer
                del failures[peer]
            elif isinstance(answer.cause, Reason) and answer.cause is not Reason.INTERNAL:
                raise NoAnswer(peer, answer)
            else:
                failures[peer] = answer
        if not failures:
            return answers
        tries += 1
        if courier.now() > deadline and tries >= FEWEST_TRIES:
            for peer in failures:
                directory.set_aside(peer)
            raise NoAnswer(*failures.popitem())
        timeout = min(patience, timeout * 1.5)
        courier.sleep(1)
        directory.refresh(insist=not all(peer.online for peer in failures))
