"""What rewards and anchors cost in gas and in time. It needs `npm ci --prefix contracts`.

OMP_NUM_THREADS=1 PYTHONPATH=. python benchmarks/chain.py {gas,cohort,anchors,rounds,opening}
"""

import argparse
import logging
import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from flower_ppfl.chain.accounts import Signer, address_bytes
from flower_ppfl.chain.claims import Claim, Claimant, Offer
from flower_ppfl.chain.connection import Chain, default_config, deploy, open_chain
from flower_ppfl.chain.roots import Anchor
from flower_ppfl.core import storage
from flower_ppfl.offline import offline_environment

if TYPE_CHECKING:
    from flower_ppfl.strategies import Incentives

PARAMETERS, NODES, ROUNDS = 24_604, 5, 4

# Prints the CPU seconds of the imports, of opening and reading, and of one more transaction.
OPENING = """
import time
from flower_ppfl.chain import connection, embedded
imported = time.process_time()
chain = connection.open_chain(create=False)
chain.rewards.call("totalSupply")
opened = time.process_time()
chain.rewards.transact(chain.operator(), "select", 0, time.time_ns() % 2**32, [bytes(20)])
print(imported, opened - imported, time.process_time() - opened)
"""


@contextmanager
def on_anvil(block_seconds: int = 0) -> Iterator[Chain]:
    from tests.chain.tools import run_anvil

    with run_anvil() as anvil:
        os.environ["FLOWER_PPFL_PRIVATE_KEY"] = anvil.funded_account().secret().hex()
        chain = deploy([anvil.url], None, default_config().with_name("anvil.json"))
        if block_seconds:
            anvil("evm_setIntervalMining", block_seconds)
        yield chain


def claims_of(accounts: list[Signer], offer: Offer, server_round: int) -> list[Claim]:
    owners = [(account, address_bytes(account.address)) for account in accounts]
    return [Claim(offer, 1, server_round, own, own, 1000).signed_by(key) for key, own in owners]


def gas() -> None:
    with on_anvil() as chain:
        sender, rewards = chain.operator(), chain.rewards
        offer = Offer(chain.chain_id, address_bytes(rewards.address), 10**18)

        def used(ticket: str, items: int) -> str:
            return f"{sender.wait(ticket)['gasUsed'] // items:,}"

        for size in (1, 5, 100):
            accounts = [Signer.generate() for _ in range(size)]
            for account in accounts:
                chain.roots.append(account, [Anchor(secrets.token_bytes(32), 0, 3600, 1000)])
            batch = [(secrets.token_bytes(32), 3600, 7200, 1000, 1000) for _ in range(size)]
            signed = account.address, batch, account.sign(chain.roots.digest(batch))
            costs = {"anchor": used(chain.roots.send(sender, "append", *signed), size)}
            for number, name in enumerate(["first claim", "later claim"]):
                claims = claims_of(accounts, offer, number)
                chosen = [claim.account for claim in claims]
                costs["selection"] = used(rewards.send(sender, "select", 1, number, chosen), size)
                arguments = [c.members() for c in claims], [c.signature for c in claims]
                costs[name] = used(rewards.send(sender, "pay", *arguments), size)
            print(f"Gas for each item in a batch of {size}: {costs}")


def cohort() -> None:
    """The largest round, on the embedded chain."""
    from flower_ppfl.strategies import ContractRewards, Contribution, Participant

    accounts, rewards = [Signer.generate() for _ in range(1024)], ContractRewards()
    nodes = [Participant(n, bytes(n), address_bytes(a.address)) for n, a in enumerate(accounts)]
    claims = claims_of(accounts, Offer.decode(rewards.selected(1, 0, [])), 1)
    members = [Contribution(n, 1000, c.encode()) for n, c in zip(nodes, claims, strict=True)]
    thread, process = time.thread_time(), time.process_time()
    rewards.selected(1, 1, nodes)
    rewards.finished(1, 1, members)
    thread = time.thread_time() - thread
    rewards.close()
    process = time.process_time() - process
    paid = len(open_chain().rewards.balances())
    print(f"{paid} paid: {thread:.2f} CPU s on the training thread, {process:.1f} CPU s in all")
    for reading in ("first", "second"):
        began = time.process_time()
        entries = len(open_chain().rewards.entries())
        print(
            f"The {reading} listing of {entries} entries: {time.process_time() - began:.2f} CPU s"
        )


def anchors() -> None:
    """Many roots on the embedded chain."""
    chain = open_chain()
    for count in (500, 5000):
        account, began = Signer.generate(), time.process_time()
        chain.roots.append(
            account, [Anchor(secrets.token_bytes(32), 0, 1, 1) for _ in range(count)]
        )
        added = time.process_time()
        found = len(chain.roots.anchors(account.address))
        print(
            f"{found} roots: {added - began:.1f} CPU s, read in {time.process_time() - added:.2f}"
        )


class Stopwatch:
    """Adds up the wall time spent in the methods that it watches."""

    seconds = 0.0

    def watch(self, owner: type, *names: str) -> None:
        for name in names:
            setattr(owner, name, self._timed(getattr(owner, name)))

    def _timed(self, method: Callable[..., object]) -> Callable[..., object]:
        def timed(*arguments: object) -> object:
            began = time.perf_counter()
            try:
                return method(*arguments)
            finally:
                self.seconds += time.perf_counter() - began

        return timed


def round_times(incentives: "Incentives | None", stopwatch: Stopwatch) -> list[list[float]]:
    """Return each round's wall time, its time in rewards and off the CPU, and the relay's CPU."""
    from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
    from flwr.clientapp import ClientApp
    from flwr.serverapp.strategy import FedAvg

    from flower_ppfl.clients import BlindedPaillierMod
    from flower_ppfl.strategies import BlindedPaillierStrategy
    from tests.grid import MemoryGrid

    logging.getLogger("flwr").setLevel(logging.ERROR)
    app, marks = ClientApp(mods=[BlindedPaillierMod()]), {}

    @app.train()
    def train(message: Message, context: Context) -> Message:
        # Nodes come in any order, so each round is timed from its first.
        now, own_cpu = time.perf_counter(), time.thread_time()
        mark = now, stopwatch.seconds, now - own_cpu, time.process_time() - own_cpu
        marks.setdefault(message.content["config"]["server-round"], mark)
        content = RecordDict({"arrays": message.content["arrays"]})
        content["metrics"] = MetricRecord({"num-examples": 1000})
        return Message(content, reply_to=message)

    inner = FedAvg(fraction_evaluate=0, min_available_nodes=NODES)
    with MemoryGrid(app, NODES) as grid:
        strategy = BlindedPaillierStrategy(inner, incentives=incentives)
        strategy.start(grid, ArrayRecord([np.ones(PARAMETERS, np.float32)]), ROUNDS + 2)
    return list(np.diff([*marks.values()][1:], axis=0))


def rounds() -> None:
    """With no network and no training to hide behind, this is the worst case for rewards."""
    from flower_ppfl.strategies import ContractRewards

    stopwatch = Stopwatch()
    stopwatch.watch(ContractRewards, "selected", "finished")
    stopwatch.watch(Claimant, "__init__", "claim", "keep_receipt")
    with on_anvil(block_seconds=12) as slow:
        hooks = {
            "no rewards": None,
            "12-second blocks": ContractRewards(chain=slow.path, patience=60),
            "embedded chain": ContractRewards(),
        }
        times: dict[str, list[list[float]]] = {name: [] for name in hooks}
        for name in [*hooks, *reversed(hooks)] * 2:
            times[name] += round_times(hooks[name], stopwatch)
        print(
            f"Claims paid with 12-second blocks: {sum(e.finished for e in slow.rewards.entries())}"
        )
    base, _, base_waiting, _ = np.mean(times["no rewards"], axis=0)
    for name, measured in times.items():
        (wall, inside, waiting, relay), walls = np.mean(measured, axis=0), np.array(measured)[:, 0]
        # Unlike the difference of two wall times, this does not drift with the machine's speed.
        added = inside + waiting - base_waiting
        print(
            f"{name}: {wall:.2f} s a round ({walls.min():.2f} to {walls.max():.2f}); "
            f"{inside * 1000:.0f} ms in rewards on the server and all nodes, and "
            f"{(waiting - base_waiting) * 1000:.0f} ms more of waiting: {added / base:.1%} added. "
            f"The relay took {relay * 1000:.0f} CPU ms."
        )


def opening() -> None:
    homes = [storage.home() / "short", storage.home() / "long"]
    for home, transactions in zip(homes, (10, 1000), strict=True):
        os.environ["FLOWER_PPFL_HOME"] = str(home)
        chain = open_chain()
        sender = chain.operator()
        while (number := chain.node.eth.get_block("latest")["number"]) < transactions:
            chain.rewards.transact(sender, "select", 1, number, [secrets.token_bytes(20)])
    samples: dict[Path, list[list[float]]] = {home: [] for home in homes}
    for home in homes * 7:  # In turns, so that other load on the machine affects both alike.
        os.environ["FLOWER_PPFL_HOME"] = str(home)
        line = subprocess.check_output([sys.executable, "-c", OPENING])
        samples[home].append([float(figure) for figure in line.split()])
    for home, measured in samples.items():
        imports, first_read, transaction = np.median(measured, axis=0)
        size = (home / "chain" / "evm.sqlite").stat().st_size
        print(
            f"The {home.name} chain ({size / 1e6:.1f} MB): imports {imports:.2f} s, "
            f"open and read {first_read * 1000:.0f} ms, a transaction {transaction * 1000:.0f} ms"
        )


def main() -> None:
    parts = {part.__name__: part for part in (gas, cohort, anchors, rounds, opening)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--home", help="keep the state here, so that `opening` can go on later")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        # Flower reads these when it is imported, which is why the parts import it themselves.
        os.environ.update(offline_environment(Path(scratch)), FLOWER_PPFL_HOME=args.home or scratch)
        os.environ.pop("FLOWER_PPFL_CHAIN", None)
        parts[args.part]()


if __name__ == "__main__":
    main()
