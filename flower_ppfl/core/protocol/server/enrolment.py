"""Getting the key and the blinders' secrets to every training node."""

from collections.abc import Collection

from flower_ppfl.core.ciphers.paillier.keys import PublicKey
from flower_ppfl.core.protocol import messages as m
from flower_ppfl.core.protocol.server.blinders import BlinderChoice
from flower_ppfl.core.protocol.server.directory import Directory, left_out
from flower_ppfl.core.protocol.server.link import Dispatch, Received
from flower_ppfl.core.protocol.server.peer import Peer
from flower_ppfl.core.protocol.server.standing import Failure, Fault
from flower_ppfl.errors import MalformedError, TrainingError
from flower_ppfl.logs import logger

_PASSING = (Fault.SILENT, Fault.OFFLINE, Fault.GARBLED, Fault.OTHER_IDENTITY, m.Reason.NO_SECRETS)


class NoHandler(TrainingError):
    """Every node's app failed on the greeting, as it does if it lacks the message type."""


class Enrolment:
    """Which nodes blind, and which have the key and the secrets that a round takes."""

    def __init__(self, directory: Directory) -> None:
        self.directory, self.link = directory, directory.link
        self._choice = BlinderChoice()
        self._answered: set[Peer] = set()
        self._key_withheld = False
        self.issuers: set[Peer] = set()
        """All that have been blinders, and so hold a master secret."""

    @property
    def blinders(self) -> list[Peer]:
        return self._choice.current

    @property
    def blinder_ids(self) -> tuple[m.BlinderId, ...]:
        return tuple(peer.blinder_id for peer in self.blinders)

    @property
    def key_holders(self) -> list[Peer]:
        return [peer for peer in self._candidates if peer.has_key]

    @property
    def trainers(self) -> list[Peer]:
        """The nodes that can take part in a round now."""
        blinders, pinned = self.blinder_ids, {peer.identity for peer in self.blinders}
        return [
            peer
            for peer in self.key_holders
            if all(blinder in peer.holdings.secret_grants for blinder in blinders)
            and pinned.issuperset(peer.hello.pinned_blinders)
        ]

    @property
    def left_out(self) -> dict[Peer, Failure]:
        """Why each connected node that cannot take part cannot."""
        pinned = {peer.identity for peer in self.blinders}
        unmet = [p for p in self._candidates if pinned and not pinned >= {*p.hello.pinned_blinders}]
        return left_out(self.directory.connected) | dict.fromkeys(unmet, Failure(Fault.PINS))

    def withhold_key(self) -> None:
        """From now on, ask for the key to be granted to nobody."""
        self._key_withheld = True

    def requires(self, blinder: Peer) -> bool:
        """Tell whether a blinder is one that is never replaced."""
        return blinder in self._choice.required

    def prepare(self, needed: int, *, keep: Collection[Peer] = (), blinded: bool = True) -> None:
        """Wait until so many nodes can take part, or raise an error that says what is missing.

        Unless ``blinded``, they need only the key.
        """
        directory, problem = self.directory, ""
        directory.refresh()
        for tries in directory.tries(awaited=None):
            reported, problem = problem, self._try_to_prepare(needed, keep, blinded) or ""
            if not problem:
                if blinded:
                    self._choice.start()
                return
            if self._is_hopeless(needed, tries):
                break
            if problem != reported and directory.ready:
                logger.info("Waiting for nodes. %s", problem)
        raise self._error(problem)

    @property
    def _candidates(self) -> list[Peer]:
        return [peer for peer in self.directory.ready if not peer.hello.marked]

    def _try_to_prepare(self, needed: int, keep: Collection[Peer], blinded: bool) -> str | None:
        while True:
            if len(self._candidates) < needed:
                return self._too_few(len(self._candidates), needed, blinded)
            if (key_id := self.link.key_id) and not any(p.has_key for p in self.directory.ready):
                return (
                    "No connected node holds the model key. Start a node that has "
                    f"keys/{key_id.hex()}/key.sqlite in its folder, or restore that file."
                )
            if not blinded and len(self.key_holders) >= needed:
                return None
            if blinded and (problem := self._choice.choose(self.directory.ready, keep)):
                return problem
            self._forget_former_blinders()
            if not self._fetch_grants(self.blinders if blinded else []):
                break
        if (present := len(self.trainers if blinded else self.key_holders)) >= needed:
            return None
        if self._key_withheld:
            return (
                "The training is over, so its key is not passed on, and too few nodes hold it. "
                "Restore key.sqlite on another node, or call flower_ppfl.load_model() on one that "
                "has it."
            )
        return self._too_few(present, needed, blinded)

    def _forget_former_blinders(self) -> None:
        """Drop their grants, or in time the server would hold one for each pair of nodes."""
        if self._answered != set(self.blinders):
            current = self.blinder_ids
            for peer in self.directory.known:
                peer.holdings.keep_secrets_of(current)

    def _fetch_grants(self, blinders: list[Peer]) -> bool:
        """Make one trip for the grants that are missing. Return whether there was any to make."""
        candidates, creating = self._candidates, self.link.public_key is None
        holders = [peer for peer in [*blinders, *self.directory.ready] if peer.has_key]
        sharer = blinders[0] if creating else holders[0]
        keyless = [] if self._key_withheld else [peer for peer in candidates if not peer.has_key]
        wanted: dict[Peer, tuple[list[Peer], list[Peer]]] = {}
        for peer in dict.fromkeys([sharer, *blinders]):
            ours = peer.blinder_id
            lacking = [node for node in candidates if ours not in node.holdings.secret_grants]
            key_for = keyless[: m.MAX_ENROLLED_AT_ONCE] if peer is sharer else []
            secrets_for = lacking[: m.MAX_ENROLLED_AT_ONCE] if peer in blinders else []
            # A node that is new to the set is asked even for nothing, to see that it is alive.
            if key_for or secrets_for or (peer in blinders and peer not in self._answered):
                wanted[peer] = key_for, secrets_for
        if blinders:
            self._answered = set(blinders)
        self.issuers.update(blinders)
        dispatches = {
            peer: Dispatch(
                m.Enrol(
                    create_key=creating and peer is sharer,
                    blind=peer in blinders,
                    key_for=tuple(node.hello.card for node in key_for),
                    secrets_for=tuple(node.hello.card for node in secrets_for),
                )
            )
            for peer, (key_for, secrets_for) in wanted.items()
        }
        answers = self.link.ask("enrol", dispatches, self.directory.reply_seconds())
        for peer, answer in answers.items():
            failure = (
                self._take_grants(peer, answer.result, *wanted[peer])
                if isinstance(answer, Received)
                else answer
            )
            if failure is None:
                peer.standing.succeeded("enrol")
            elif failure.cause is m.Reason.CLOSED and not self._key_withheld:
                self._key_withheld = True
            else:
                self.link.note_failure(peer, "enrol", failure, vital=True)
        return bool(wanted)

    def _take_grants(
        self, issuer: Peer, grants: m.Enrolled, key_for: list[Peer], secrets_for: list[Peer]
    ) -> Failure | None:
        if (len(grants.key_grants), len(grants.secret_grants)) != (len(key_for), len(secrets_for)):
            return Failure(Fault.GARBLED)
        if secrets_for and grants.secret_id is None:
            return Failure(Fault.GARBLED)
        issued = [
            *zip(key_for, grants.key_grants, strict=True),
            *zip(secrets_for, grants.secret_grants, strict=True),
        ]
        strangers = {node for node, grant in issued if grant is None}
        # A lone roster that lacks most nodes is that node's fault, and must not shut them out.
        with_roster = sum(peer.hello.has_roster for peer in self._candidates)
        if (
            with_roster == 1
            and not issuer.hello.marked
            and 2 * len(strangers) > len(self._candidates)
        ):
            return Failure(m.Reason.ROSTER, "that roster lacks most of the nodes")
        if key_for and self.link.public_key is None:
            try:
                self.link.public_key = PublicKey.from_bytes(grants.public_key or b"")
            except MalformedError as error:
                return Failure(Fault.GARBLED, str(error))
            issuer.holdings.note_key()
        for node in strangers:
            self.link.note_failure(node, "enrol", Failure(Fault.STRANGER, f"that of {issuer}"))
        for node, grant in zip(key_for, grants.key_grants, strict=True):
            if grant:
                node.holdings.note_key(grant)
        issuer.holdings.note_secret_id(grants.secret_id)
        for node, grant in zip(secrets_for, grants.secret_grants, strict=True):
            if grant and grants.secret_id:
                node.holdings.note_secret(issuer.blinder_id, grant)
        return None

    def _is_hopeless(self, needed: int, tries: int) -> bool:
        """Tell whether waiting cannot help: all nodes are here, or none of them works."""
        connected, population = self.directory.connected, self.directory.population
        if population is not None and population < needed:
            return True
        causes = [failure.cause for failure in left_out(connected).values()]
        complete = len(connected) == population or 0 < len(causes) == len(connected)
        no_handler = set(causes) == {Fault.APP_ERROR} and not self.directory.ready
        return complete and (tries > 1 or no_handler) and not any(c in _PASSING for c in causes)

    def _error(self, problem: str) -> TrainingError:
        failures = self.left_out
        lines = [f"\n{peer} is left out: {why}." for peer, why in list(failures.items())[:3]]
        no_handler = {why.cause for why in failures.values()} == {Fault.APP_ERROR}
        return (NoHandler if no_handler and not self.directory.ready else TrainingError)(
            problem + "".join(lines)
        )

    def _too_few(self, present: int, needed: int, blinded: bool) -> str:
        if not blinded:
            return (
                f"This step needs {needed} of the training nodes that hold the model key, and has "
                f"{present}. Start those nodes again and resume, or call flower_ppfl.load_model() "
                "on one that has the model."
            )
        min_cohort, population = self.link.terms.min_cohort, self.directory.population
        shortfall = f"The run needs {needed} training nodes and has {present}"
        if any(why.cause is Fault.SILENT for why in self.left_out.values()):
            return f"{shortfall}. If another run keeps the silent nodes busy, raise timeout."
        if present + len(self.left_out) >= needed:
            return f"{shortfall}. Mend the nodes that are left out."
        if population is not None:
            return (
                f"The run needs {needed} nodes, and the simulation has {population}. "
                f"Run it with: flwr run . --federation-config num-supernodes={needed}"
            )
        if needed > min_cohort:
            remedy = "lower the wrapped strategy's minimum number of nodes"
        elif present == 2:
            remedy = "pass min_cohort=2, with which each of two nodes can infer the other's update"
        else:
            remedy = "lower min_cohort, down to 2"
        return f"{shortfall} (min_cohort is {min_cohort}). Add nodes, or {remedy}."
