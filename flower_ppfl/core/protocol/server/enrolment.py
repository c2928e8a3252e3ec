"""Choosing the blinders, and getting the key and their secrets to every training node."""

from flower_ppfl.core.ciphers.keys import PublicKey
from flower_ppfl.core.protocol.messages import (
    MAX_BLINDERS,
    MAX_ENROLLED_AT_ONCE,
    Blinder,
    Enrol,
    Enrolled,
    Reason,
)
from flower_ppfl.core.protocol.server.directory import Directory
from flower_ppfl.core.protocol.server.link import Errand, Failure, Lapse, Link, Peer, Response
from flower_ppfl.errors import MalformedError, TrainingError
from flower_ppfl.logs import logger

_TRAINING_BLINDERS = 2
# However long one try took, a lost message or two should not end a run.
FEWEST_TRIES = 4


class Enrolment:
    def __init__(self, link: Link, directory: Directory, patience: float) -> None:
        self._link = link
        self._directory = directory
        self._patience = patience
        self._pinned: set[bytes] = set()
        self._marked_count = 0
        self._key_closed = False
        self.blinders: list[Peer] = []

    @property
    def blinder_ids(self) -> tuple[Blinder, ...]:
        return tuple(Blinder(peer.identity, peer.epoch or bytes(32)) for peer in self.blinders)

    @property
    def trainers(self) -> list[Peer]:
        """The nodes that can take part in a round now."""
        blinders = self.blinder_ids
        return [
            peer
            for peer in self._candidates
            if peer.has_key and all(blinder in peer.secret_grants for blinder in blinders)
        ]

    def prepare(self, needed: int) -> None:
        """Wait until so many nodes can take part, or raise an error that says what is missing."""
        courier = self._link.courier
        self._directory.refresh()
        deadline, tries, reported = courier.now() + self._patience, 0, None
        while problem := self._try_to_prepare(needed):
            tries += 1
            hopeless = self._directory.is_complete and problem == reported
            if hopeless or (courier.now() > deadline and tries >= FEWEST_TRIES):
                raise TrainingError(problem + self._who_is_left_out())
            if problem != reported and self._directory.online:
                logger.info("Waiting for nodes, for up to %d s. %s", self._patience, problem)
            reported = problem
            courier.sleep(1)
            self._directory.refresh(insist=True)
        self._directory.training_began = True

    @property
    def _candidates(self) -> list[Peer]:
        return [peer for peer in self._directory.online if not peer.introduction.marked]

    def _try_to_prepare(self, needed: int) -> str | None:
        while not (problem := self._missing_before_enrolment(needed)):
            if self._enrol():
                break
        if problem or len(self.trainers) >= needed:
            return problem
        if self._key_closed:
            return f"Too few nodes hold the key, and {Reason.CLOSED.value}. Start a new training."
        return self._too_few(len(self.trainers), needed)

    def _missing_before_enrolment(self, needed: int) -> str | None:
        if len(self._candidates) < needed:
            return self._too_few(len(self._candidates), needed)
        key_id = self._link.key_id
        if key_id and not any(peer.has_key for peer in self._directory.online):
            return (
                f"No connected node holds the model key. Start a node that has "
                f"keys/{key_id.hex()}/key.sqlite in its folder, or restore that file from a backup."
            )
        return self._choose_blinders()

    def _too_few(self, present: int, needed: int) -> str:
        min_cohort = self._link.terms.min_cohort
        shortfall = (
            f"The run needs {needed} training nodes and has {present} (min_cohort is {min_cohort})."
        )
        if present + len(self._directory.left_out) >= needed:
            return f"{shortfall} Mend the nodes that are left out."
        if needed > min_cohort:
            remedy = "lower the wrapped strategy's minimum number of nodes"
        elif present == 2:
            remedy = "pass min_cohort=2, with which each of two nodes can infer the other's update"
        else:
            remedy = "lower min_cohort, down to 2"
        return (
            f"{shortfall} Either add nodes (in a simulation, which starts with 2: "
            f"flwr run . --federation-config num-supernodes={needed}), or {remedy}."
        )

    def _who_is_left_out(self) -> str:
        failures = list(self._directory.left_out.items())[:3]
        return "".join(f"\nNode {node_id} is left out: {failure}." for node_id, failure in failures)

    def _choose_blinders(self) -> str | None:
        """Take the marked and the pinned nodes, or else two that train."""
        online = self._directory.online
        if not self._directory.training_began:
            self._pinned = {key for peer in online for key in peer.introduction.pinned_blinders}
        marked = [peer for peer in online if peer.introduction.marked]
        self._marked_count = max(self._marked_count, len(marked))
        if absent := self._pinned - {peer.identity for peer in online}:
            return (
                f"The blinder {min(absent).hex()}, which a node has pinned, is not connected. "
                "Start it, or correct ppfl-blinders."
            )
        if len(marked) < self._marked_count:
            return 'A node marked ppfl-role="blinder" is gone. Start it again.'
        chosen = [peer for peer in online if peer in marked or peer.identity in self._pinned]
        if len(chosen) > MAX_BLINDERS:
            return f"There are {len(chosen)} blinders. Mark or pin at most {MAX_BLINDERS}."
        # A node without a roster may be a stranger to the others, who would refuse its key.
        ranked = sorted(online, key=lambda peer: (peer.faults, not peer.introduction.has_roster))
        self.blinders = chosen or ranked[:_TRAINING_BLINDERS]
        return None

    def _enrol(self) -> bool:
        """Fetch the grants that are missing. Return False if a node failed us and was set aside."""
        candidates = self._candidates[:MAX_ENROLLED_AT_ONCE]
        creating = self._link.public_key is None
        holders = [peer for peer in [*self.blinders, *self._directory.online] if peer.has_key]
        sharer = self.blinders[0] if creating else holders[0]
        key_for = [] if self._key_closed else [peer for peer in candidates if not peer.has_key]
        wanted: dict[Peer, tuple[list[Peer], list[Peer]]] = {sharer: (key_for, [])}
        for peer, blinder in zip(self.blinders, self.blinder_ids, strict=True):
            lacking = [node for node in candidates if blinder not in node.secret_grants]
            wanted[peer] = (key_for if peer is sharer else [], lacking)
        errands = {
            peer: Errand(
                Enrol(
                    create_key=creating and peer is sharer,
                    key_for=tuple(node.introduction.card for node in keyless),
                    secrets_for=tuple(node.introduction.card for node in lacking),
                )
            )
            for peer, (keyless, lacking) in wanted.items()
            if keyless or lacking
        }
        succeeded = True
        for peer, answer in list(self._link.ask("enrol", errands, Enrolled, self._patience)):
            if isinstance(answer, Response):
                failure = self._file(peer, answer.result, *wanted[peer])
            else:
                failure = answer
            if failure is None:
                continue
            succeeded = False
            if failure.cause is Reason.CLOSED and not self._key_closed:
                self._key_closed = True
                continue
            self._directory.object_if_early(peer, failure)
            logger.warning("Enrolment goes on without %s: %s.", peer, failure)
            self._directory.set_aside(peer)
        return succeeded

    def _file(
        self, issuer: Peer, grants: Enrolled, key_for: list[Peer], secrets_for: list[Peer]
    ) -> Failure | None:
        if (len(grants.key_grants), len(grants.secret_grants)) != (len(key_for), len(secrets_for)):
            return Failure(Lapse.GARBLED)
        if key_for and self._link.public_key is None:
            try:
                self._link.public_key = PublicKey.from_bytes(grants.public_key or b"")
            except MalformedError as error:
                return Failure(Lapse.GARBLED, str(error))
            issuer.holds_key = True
        not_in_roster = f"it is not in the roster of {issuer} (ppfl-roster)"
        for node, grant in zip(key_for, grants.key_grants, strict=True):
            node.key_grant = grant
            if grant is None:
                node.bar(not_in_roster)
        if secrets_for:
            issuer.epoch = grants.epoch
        for node, grant in zip(secrets_for, grants.secret_grants, strict=True):
            if grant is None or grants.epoch is None:
                node.bar(not_in_roster)
            else:
                node.secret_grants[Blinder(issuer.identity, grants.epoch)] = grant
        return None
