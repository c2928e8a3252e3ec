"""Fix a store's new records on the chain."""

import os
import time
from dataclasses import replace
from pathlib import Path

from flower_ppfl.audit.batches import new_periods, seal
from flower_ppfl.audit.history import FIRST_STORE, AnchorHistory, store_tag
from flower_ppfl.audit.stored import stored_batches, training_readings
from flower_ppfl.chain.accounts import Signer, node_account
from flower_ppfl.chain.connection import Chain, open_chain
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.core import storage
from flower_ppfl.errors import ConfigError, StorageError
from flower_ppfl.records import Store, open_store
from flower_ppfl.records.times import LATEST, SECOND

HOUR = 3600
MAX_PERIOD = 366 * 24 * HOUR
MANY_ROOTS = 1000
_LONGER_PERIODS = {"1h": HOUR, "1d": 24 * HOUR, "7d": 7 * 24 * HOUR, "366d": MAX_PERIOD}


def anchor(
    folder: str | os.PathLike[str],
    db: str | None = None,
    *,
    period: int = HOUR,
    chain: Chain | None = None,
    ended_only: bool = False,
    new_store: bool = False,
    many_roots: bool = False,
) -> list[Anchor]:
    """Anchor the records, later labels and voids that are not anchored yet, a root for each period.

    Records that come late for a period get a root of their own beside the earlier ones. After a
    crash, a chain outage or a reorganisation, calling this again sends what the chain lacks.

    Parameters
    ----------
    folder
        The node's folder. Its chain account is the organisation.
    db
        A database URL, if not the node's own store.
    period
        The length of a period in seconds. Periods are counted from midnight, UTC.
    chain
        The chain, by default the one that ``open_chain()`` gives.
    ended_only
        Leave the records of periods that have not ended.
    new_store
        Begin a further store of this organisation, which is audited apart from the others.
    many_roots
        Go on although this sends over a thousand roots to a shared chain.

    Returns
    -------
    list of Anchor
        The anchors that were added.
    """
    if type(period) is not int or not 1 <= period <= MAX_PERIOD:
        raise ConfigError("The period must be a whole number of seconds, from 1 second to 1 year.")
    with open_store(folder, db) as store:
        before = int(time.time()) // period * period * SECOND if ended_only else LATEST
        if not many_roots:
            _require_few_roots(store, chain, period, before)
        seal(store, period, before)
        with store.reading() as connection:
            wanted = stored_batches(connection)
        if not wanted:
            return []
        chain, account = chain or open_chain(), node_account(Path(folder))
        # Another store of this node must not send its marker between ours and our anchors.
        with storage.locked(Path(folder) / "anchors"):
            return _send(store, chain, account, wanted, new_store)


def _send(
    store: Store, chain: Chain, account: Signer, wanted: dict[int, Anchor], new_store: bool
) -> list[Anchor]:
    history = AnchorHistory(chain.roots.anchors(account.address))
    anchored, tag = {anchor.root for anchor in history.anchors}, history.tag_of(store.id)
    missing = {n: anchor for n, anchor in wanted.items() if anchor.root not in anchored}
    if not missing:
        return []
    if anchored and len(missing) == len(wanted) and tag == FIRST_STORE:
        if not new_store:
            raise ConfigError(
                f"{account.address} has anchored other records than those in {store.name}. "
                "Check --db. If this is a further store of that node, pass --new-store."
            )
        tag = store_tag(store.id)
    with store.reading() as connection:
        readings = training_readings(connection, missing)
    added = [replace(anchor, readings=readings[n]) for n, anchor in missing.items()]
    if tag != history.current:
        chain.roots.append(account, [history.marker(tag)])
    chain.roots.append(account, added)
    return added


def _require_few_roots(store: Store, chain: Chain | None, period: int, before: int) -> None:
    """Ask before any batch is made, since a batch keeps its period for good."""
    with store.reading() as connection:
        roots = new_periods(connection, period, before)
        if roots <= MANY_ROOTS or (chain := chain or open_chain()).embedded:
            return
        for name, seconds in _LONGER_PERIODS.items():
            if (
                seconds > period
                and (fewer := new_periods(connection, seconds, before)) <= MANY_ROOTS
            ):
                advice = (
                    f"With --period {name} it is {fewer:,}, for {chain.roots.gas(fewer):,} gas. "
                )
                break
        else:
            advice = ""
    raise ConfigError(
        f"This would send {roots:,} roots to {chain.description}, for about "
        f"{chain.roots.gas(roots):,} gas. {advice}To send them all, pass --many-roots."
    )


def own_account(folder: str | os.PathLike[str]) -> Signer:
    """Return the account that a node anchors under, without making it one."""
    try:
        return node_account(Path(folder), create=False)
    except StorageError as error:
        raise StorageError(f"{error} Has this node run flower-ppfl anchor?") from None
