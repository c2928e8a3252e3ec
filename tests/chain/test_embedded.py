import json
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import eth_account
import pytest

from flower_ppfl.chain.accounts import Signer, node_account
from flower_ppfl.chain.claims import load_receipts
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.errors import ChainError, RefusalError
from flower_ppfl.chain.relay import outbox_path
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.errors import StorageError
from flower_ppfl.strategies import ContractRewards
from tests.chain.tools import SAMPLES

ANCHORING = """
import os, signal, sys
from flower_ppfl.chain import embedded
from flower_ppfl.chain.accounts import node_account
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.core.storage import home

chain, first, mine = open_chain(), int(sys.argv[1]), embedded.EmbeddedNode._mine
for number in range(first, first + 4):
    if number == 22:  # Die with a block written and not committed.
        embedded.EmbeddedNode._mine = lambda *a: (mine(*a), os.kill(os.getpid(), signal.SIGKILL))
    chain.roots.append(node_account(home()), [Anchor(number.to_bytes(32), 0, 1, number)])
"""


def anchor(number):
    return Anchor(number.to_bytes(32), 0, 1, number)


def test_processes_share_one_new_chain_and_a_killed_one_harms_nothing(ppfl_home):
    *sharing, doomed = [[sys.executable, "-c", ANCHORING, first] for first in ("1", "10", "20")]
    assert [child.wait() for child in list(map(subprocess.Popen, sharing))] == [0, 0]
    assert subprocess.call(doomed) == -9  # Alone, or another process might mine its transaction.
    chain, account = open_chain(create=False), node_account(ppfl_home)
    chain.roots.append(account, [anchor(22)])
    counts = sorted(found.count for found in chain.roots.anchors(account.address))
    assert counts == [1, 2, 3, 4, 10, 11, 12, 13, 20, 21, 22]


def test_threads_share_a_chain_whose_blocks_bear_the_true_time(ppfl_home):
    chain, account, began = open_chain(), Signer.generate(), int(time.time())
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: chain.roots.append(account, [anchor(n)]), range(1, 13)))
    found = chain.roots.anchors(account.address)
    assert sorted(a.count for a in found) == list(range(1, 13))
    assert all(began <= a.time <= time.time() for a in found)
    assert {stat.S_IMODE(path.stat().st_mode) for path in ppfl_home.rglob("*")} == {0o600, 0o700}


def test_a_transaction_for_another_embedded_chain_is_refused(tmp_path, monkeypatch):
    first = open_chain()
    monkeypatch.setenv("FLOWER_PPFL_HOME", str(tmp_path / "another"))
    fields = {"to": first.roots.address, "gas": 21000, "gasPrice": 0, "nonce": 0}
    signed = eth_account.Account.create().sign_transaction(fields | {"chainId": first.chain_id})
    with pytest.raises(RefusalError, match="another chain"):
        open_chain().node.request("eth_sendRawTransaction", signed.raw_transaction.to_0x_hex())
    assert open_chain(first.path.parent).chain_id == first.chain_id


def test_a_reader_makes_no_chain(ppfl_home):
    with pytest.raises(ChainError, match="no chain"):
        open_chain(create=False)
    assert not ppfl_home.exists()


@pytest.fixture
def sample(ppfl_home):
    return shutil.copytree(SAMPLES / "home", ppfl_home)


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (lambda path: path.write_bytes(b"not a database" * 100), "restore"),
        (lambda path: path.write_bytes(path.read_bytes()[:9000]), "restore"),
        (lambda path: sqlite3.connect(path).execute("PRAGMA user_version = 2"), "Upgrade"),
    ],
)
def test_a_lost_chain_is_an_error_and_not_a_fresh_start(sample, harm, cause):
    harm(sample / "chain" / "evm.sqlite")
    with pytest.raises(StorageError, match=cause):
        open_chain()


def test_a_damaged_outbox_is_refused_before_any_training(sample):
    outbox_path(open_chain()).write_bytes(b"")
    with pytest.raises(StorageError, match="damaged"):
        ContractRewards()


def test_the_frozen_home_opens(sample, cli):
    """Round 1 was paid. Round 2 is in the outbox, and its selection is signed but not mined."""
    node = sample / "nodes" / "default"
    address, chain = node_account(node, create=False).address, open_chain(create=False)
    assert [found.count for found in chain.roots.anchors(address)] == [5]
    assert [receipt.claim.server_round for receipt in load_receipts(node)] == [1, 2]
    assert chain.rewards.balances() == {address: 10}
    cli("rewards", "settle")
    assert chain.rewards.balances() == {address: 20}
    chain.roots.append(node_account(node), [anchor(6)])
    assert [found.count for found in chain.roots.anchors(address)] == [5, 6]


def test_the_frozen_events_open_and_are_not_read_again(sample):
    shutil.copytree(SAMPLES / "events", sample / "events")
    with closing(sqlite3.connect(sample / "chain" / "evm.sqlite")) as database, database:
        database.execute("DELETE FROM logs")
    (entry,) = open_chain().rewards.entries()
    assert (entry.server_round, entry.data_size, entry.finished) == (1, 10, True)


def test_deeply_nested_input_is_still_an_error_and_not_a_crash():
    with pytest.raises(RecursionError):
        json.loads("[" * 10**6)
