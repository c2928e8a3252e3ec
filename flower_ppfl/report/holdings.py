"""What the report says about privacy, rewards and anchors, from the nodes and the chain."""

from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from flower_ppfl.audit.history import AnchorHistory
from flower_ppfl.chain.accounts import node_account
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.journal import Journal
from flower_ppfl.errors import PpflError, StorageError
from flower_ppfl.logs import logger
from flower_ppfl.noise import Ledger
from flower_ppfl.noise.ledger import Statement
from flower_ppfl.records.release import state_overlap

if TYPE_CHECKING:
    from flower_ppfl.chain.roots import Anchor


@dataclass(frozen=True)
class LocalNode:
    """A node whose folder is on this machine."""

    identity: str
    address: str | None
    statements: list[Statement]


@dataclass
class Earnings:
    """One address's part in a run."""

    selected: int = 0
    paid: int = 0
    data_size: int = 0
    tokens: Decimal = Decimal(0)


@dataclass(frozen=True)
class OnChain:
    """Earnings and anchors by address. ``note`` names the chain."""

    note: str = ""
    earnings: dict[str, Earnings] = field(default_factory=dict)
    anchors: dict[str, list["Anchor"]] = field(default_factory=dict)


def local_nodes(home: Path, identities: set[str], journal: Journal) -> list[LocalNode]:
    """Return those of a run's nodes that keep their state under ``home``."""
    nodes = []
    for folder in sorted((home / "nodes").glob("*/")):
        try:
            identity = load_identity(folder, create=False).public.hex()
        except StorageError:
            continue
        if identity in identities:
            if Ledger(folder).statements():
                state_overlap(folder)
            # Ledgers of version 1 name a run by its id, and later ones by its training.
            by_account = {
                statement.account: statement
                for name in (str(journal.run_id), journal.training_id)
                for statement in Ledger(folder).statements(name)
            }
            statements = list(by_account.values())
            nodes.append(LocalNode(identity, _address(folder), statements))
    return nodes


def read_chain(config: Path | None, run_id: int, addresses: list[str]) -> OnChain:
    """Read a run's rewards, and the anchors of those who earned them and of ``addresses``."""
    try:
        chain = open_chain(config, create=False)
        earnings: dict[str, Earnings] = {}
        for entry in chain.rewards.entries(run_id):
            earned = earnings.setdefault(entry.account, Earnings())
            earned.selected += 1
            earned.paid += entry.finished
            earned.data_size += entry.data_size
            earned.tokens += entry.tokens
        anchors = {
            who: AnchorHistory(chain.roots.anchors(who)).anchors
            for who in dict.fromkeys([*addresses, *earnings])
        }
    except PpflError as error:
        if config is not None:
            raise
        # The error itself stays out of the page, as it may quote a URL that holds a token.
        logger.info("The report has no rewards or anchors. %s", error)
        return OnChain()
    return OnChain(
        f"Read from {'the embedded chain' if chain.embedded else 'chain'} {chain.chain_id}.",
        earnings,
        {who: found for who, found in anchors.items() if found},
    )


def _address(folder: Path) -> str | None:
    try:
        return node_account(folder, create=False).address
    except StorageError:
        return None
