"""What a server has promised to put on the chain, kept until the chain has it for good."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from flower_ppfl.chain.claims import Claim
from flower_ppfl.chain.rewards import Skip
from flower_ppfl.core.database import Database

# `round` is the number on the chain, and `server_round` is Flower's, which a run can use twice.
# A selection is an item with an empty claim. Run ids and rates are text: they overflow SQLite's
# integers. An item moves from 'owed' to 'sent' to 'mined' to 'final', and back if the chain
# undoes it. A mined claim with a refusal was not paid and never will be. A claim keeps its
# fallback only if it is above its weight.
_SCHEMA = """
CREATE TABLE rounds (
    run TEXT, round INTEGER, server_round INTEGER, rate TEXT, over INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (run, round)
);
CREATE TABLE items (
    id INTEGER PRIMARY KEY, run TEXT, round INTEGER, account BLOB, claim BLOB,
    state TEXT NOT NULL DEFAULT 'owed', ticket TEXT, position INTEGER, block INTEGER, refusal TEXT,
    UNIQUE (run, round, account, claim)
);
CREATE INDEX items_by_state ON items (state);
CREATE INDEX items_by_ticket ON items (ticket, position)
"""
_ADD = "INSERT OR IGNORE INTO items (run, round, account, claim) VALUES (?, ?, ?, ?)"
_LATEST = (
    "SELECT round, rate, over FROM rounds WHERE run = ? AND server_round = ? ORDER BY round DESC"
)
_OWED = "state = 'owed', ticket = NULL, block = NULL, refusal = NULL"
_REFUSALS = {Skip.BAD_SIGNATURE: "bad signature", Skip.NO_PAYEE: "no payout address"}


@dataclass(frozen=True)
class Backlog:
    """The numbers of items that the chain lacks."""

    selections: int
    claims: int

    def __bool__(self) -> bool:
        return bool(self.selections or self.claims)


class Outbox:
    """One deployment's outbox. Every method is one short transaction."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._database = Database(path, _SCHEMA)
        with self._database.reading():
            pass  # A damaged or newer file is refused now, and not once nodes have trained.

    def add_selection(
        self, run_id: int, server_round: int, rate: int, accounts: Iterable[bytes]
    ) -> tuple[int, int]:
        """Store a selection, and return the round's number on the chain and its rate.

        A repeated attempt keeps both. A round that is over can come again only as part of another
        training in the same run, and needs a new number or the contract would not pay for it.
        """
        run = str(run_id)
        with self._database.writing() as database:
            latest = database.execute(_LATEST, [run, server_round]).fetchone()
            if latest and not latest[2]:
                number, rate = latest[0], int(latest[1])
            else:
                query = "SELECT coalesce(max(round) + 1, 0) FROM rounds WHERE run = ?"
                number = max(server_round, database.execute(query, [run]).fetchone()[0])
                row = run, number, server_round, str(rate)
                database.execute("INSERT INTO rounds VALUES (?, ?, ?, ?, 0)", row)
            database.executemany(_ADD, ([run, number, account, b""] for account in accounts))
        return number, rate

    def add_claims(self, run_id: int, server_round: int, claims: Iterable[Claim]) -> set[Claim]:
        """End a round. Store and return its selected accounts' claims, if for it and its rate."""
        query = "SELECT account FROM items WHERE run = ? AND round = ? AND claim = x''"
        with self._database.writing() as database:
            if not (latest := database.execute(_LATEST, [str(run_id), server_round]).fetchone()):
                return set()
            key, terms = (str(run_id), latest[0]), (run_id, latest[0], int(latest[1]))
            selected = {account for (account,) in database.execute(query, key)}
            accepted = [
                claim
                for claim in claims
                if claim.account in selected
                and (claim.run_id, claim.server_round, claim.offer.rate) == terms
            ]
            database.executemany(_ADD, ([*key, c.account, c.encode()] for c in accepted))
            database.execute("UPDATE rounds SET over = 1 WHERE run = ? AND round = ?", key)
        return set(accepted)

    def unsent_selections(self) -> list[tuple[int, int, int, bytes]]:
        """Return each one's id, run, round and account."""
        query = "SELECT id, run, round, account FROM items WHERE state = 'owed' AND claim = x''"
        with self._database.reading() as database:
            return [(i, int(run), n, who) for i, run, n, who in database.execute(query)]

    def unsent_claims(self) -> list[tuple[int, Claim]]:
        """Return those whose selection is mined, with their ids."""
        query = (
            "SELECT c.id, c.claim FROM items c CROSS JOIN items s USING (run, round, account) "
            "WHERE c.state = 'owed' AND c.claim != x'' AND s.claim = x'' AND s.block IS NOT NULL"
        )
        with self._database.reading() as database:
            return [(item, Claim.decode(claim)) for item, claim in database.execute(query)]

    def open_tickets(self) -> dict[str, int | None]:
        """Return each transaction that is not final, with the block in which it was last seen."""
        query = "SELECT DISTINCT ticket, block FROM items WHERE state IN ('sent', 'mined')"
        with self._database.reading() as database:
            return dict(database.execute(query))

    def mark_sent(self, items: Iterable[int], ticket: str) -> None:
        update = "UPDATE items SET state = 'sent', ticket = ?, position = ? WHERE id = ?"
        with self._database.writing() as database:
            database.executemany(update, ((ticket, *placed) for placed in enumerate(items)))

    def mark_mined(self, ticket: str, block: int, skipped: Mapping[int, Skip]) -> None:
        mined = "UPDATE items SET state = 'mined', block = ?, refusal = NULL WHERE ticket = ?"
        item = "ticket = ? AND position = ?"
        with self._database.writing() as database:
            database.execute(mined, [block, ticket])
            for position, reason in skipped.items():
                if reason is Skip.NOT_SELECTED:
                    # We selected it, so the chain has lost that. Owe the selection again too.
                    database.execute(
                        f"UPDATE items SET {_OWED} WHERE state IN ('mined', 'final') AND "
                        f"(run, round, account) IN (SELECT run, round, account FROM items "
                        f"WHERE {item})",
                        [ticket, position],
                    )
                else:
                    refuse = f"UPDATE items SET refusal = ? WHERE {item}"
                    database.execute(refuse, [_REFUSALS.get(reason), ticket, position])

    def mark_final(self, ticket: str) -> None:
        self._update("state = 'final'", ticket)

    def mark_undone(self, ticket: str) -> None:
        self._update("state = 'sent', block = NULL, refusal = NULL", ticket)

    def mark_failed(self, ticket: str) -> None:
        self._update(_OWED, ticket)

    def backlog(self) -> Backlog:
        query = (
            "SELECT total(claim = x''), total(claim != x'') FROM items "
            "WHERE state IN ('owed', 'sent')"
        )
        with self._database.reading() as database:
            return Backlog(*map(int, database.execute(query).fetchone()))

    def claims(self) -> list[tuple[Claim, str]]:
        """Return each claim, with "owed", "sent", "final" or why it was refused.

        A mined claim counts as sent, since a reorganisation may have undone it.
        """
        query = (
            "SELECT claim, coalesce(refusal, replace(state, 'mined', 'sent')) FROM items "
            "WHERE claim != x'' ORDER BY id"
        )
        with self._database.reading() as database:
            return [(Claim.decode(claim), status) for claim, status in database.execute(query)]

    def _update(self, change: str, ticket: str) -> None:
        with self._database.writing() as database:
            database.execute(f"UPDATE items SET {change} WHERE ticket = ?", [ticket])
