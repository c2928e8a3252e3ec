"""Token rewards for the nodes whose updates enter the model."""

import math
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

from flower_ppfl.chain.accounts import SIGNATURE_BYTES, address_bytes
from flower_ppfl.chain.claims import Claim, Offer
from flower_ppfl.errors import ConfigError, MalformedError
from flower_ppfl.logs import logger
from flower_ppfl.strategies.incentives import Contribution, Participant

try:
    from flower_ppfl.chain.background import BackgroundRelay
    from flower_ppfl.chain.connection import open_chain
    from flower_ppfl.chain.relay import Relay
    from flower_ppfl.chain.rewards import to_units
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"ContractRewards needs {error.name}. In a checkout of flower-ppfl, run: "
        'pip install ".[chain]"',
        name=error.name,
    ) from error

_ADDRESS_BYTES = 20


class ContractRewards:
    """Pay each node ``data size * rate`` tokens for every round in which it enters the model.

    The data size is at most the node's weight in the model, unless its address has its own cap.

    Pass it as ``incentives=``. Selections and claims go to an outbox on disk, and a thread relays
    them, so no round waits for the chain. ``flower-ppfl rewards settle`` sends what a run left.

    Parameters
    ----------
    rate : int, float, Decimal or str
        Tokens for each record, with at most 18 decimals.
    chain : path, optional
        A chain config. The default is ``$FLOWER_PPFL_CHAIN``, else what ``flower-ppfl chain
        deploy`` wrote, else an embedded chain that needs no set-up.
    patience : float
        The longest time, in seconds, that the end of a run waits for a JSON-RPC chain. On the
        embedded chain it waits until all is paid.

    Examples
    --------
    >>> strategy = BlindedPaillierStrategy(FedAvg(), incentives=ContractRewards(rate=1))
    """

    def __init__(
        self,
        rate: float | Decimal | str = 1,
        *,
        chain: str | os.PathLike[str] | None = None,
        patience: float = 15,
    ) -> None:
        self._rate = to_units(rate, "rate")
        if not isinstance(patience, int | float) or not 0 <= patience < math.inf:
            raise ConfigError(f"patience must be a number of seconds from 0, and not {patience!r}.")
        opened = open_chain(chain)
        self._where = opened.chain_id, address_bytes(opened.rewards.address)
        self._description = opened.description
        self._patience = threading.TIMEOUT_MAX if opened.embedded else patience
        self._relay = Relay(opened)
        self._background: BackgroundRelay | None = None

    def selected(
        self, run_id: int, server_round: int, participants: Sequence[Participant]
    ) -> bytes:
        """Queue a round's selection, and return the offer that the nodes sign a claim on."""
        accounts = [node.account for node in participants if len(node.account) == _ADDRESS_BYTES]
        if len(set(accounts)) < len(accounts):
            logger.warning(
                "Some nodes of round %s share an address, which is paid only once. Give each its "
                "own chain-account.json; ppfl-payout-address pools their tokens.",
                server_round,
            )
        number, rate = self._relay.outbox.add_selection(run_id, server_round, self._rate, accounts)
        self._wake()
        return Offer(*self._where, rate, number - server_round).encode()

    def finished(
        self, run_id: int, server_round: int, cohort: Sequence[Contribution]
    ) -> Mapping[bytes, bytes]:
        """Queue the cohort's claims, and return a receipt for each."""
        claims = {node.participant: self._claim(node) for node in cohort}
        accepted = self._relay.outbox.add_claims(
            run_id, server_round, filter(None, claims.values())
        )
        receipts = {}
        for participant, claim in claims.items():
            if claim and claim in accepted:
                # A receipt is good whatever the caps are, so it never exceeds the weight.
                assured = claim.for_one_record() if claim.fallback else claim
                receipt = assured.receipt_from(self._relay.sender.account)
                receipts[participant.identity] = receipt.encode()
            else:
                logger.warning(
                    "Node %s sent no valid claim for round %s, so it is not paid. See its log.",
                    participant.node_id,
                    server_round,
                )
        self._wake()
        return receipts

    def close(self) -> None:
        """Make a last effort to have everything paid, and say what is not."""
        self._wake().finish(self._patience)
        self._background = None
        if backlog := self._relay.outbox.backlog():
            logger.warning(
                "The chain has yet to confirm %s rewards and %s selections. They are stored. "
                "To finish, run: flower-ppfl rewards settle",
                backlog.claims,
                backlog.selections,
            )
        else:
            logger.info("`flower-ppfl rewards` lists what was paid on %s.", self._description)

    def _claim(self, contribution: Contribution) -> Claim | None:
        """Return a claim if it is the node's own, and for this contract.

        It has a fallback only if it is above its weight, which leaves the choice to the relay.
        """
        try:
            claim = Claim.decode(contribution.claim)
        except MalformedError:
            return None
        found = claim.offer.chain_id, claim.offer.contract, claim.account
        if found != (*self._where, contribution.participant.account):
            return None
        if claim.data_size <= max(contribution.weight, 1):
            return replace(claim, fallback=b"")
        return replace(claim, fallback=claim.fallback or bytes(SIGNATURE_BYTES))

    def _wake(self) -> BackgroundRelay:
        self._background = self._background or BackgroundRelay(self._relay)
        self._background.wake()
        return self._background
