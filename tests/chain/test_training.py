"""Rewards through real runs, on both of Flower's APIs."""

import json
import logging
import re

import numpy as np
import pytest
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg as OlderFedAvg
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.chain.accounts import Signer, node_account
from flower_ppfl.chain.claims import Claimant, load_receipts
from flower_ppfl.chain.connection import open_chain
from flower_ppfl.clients import BlindedPaillierMod, UpdateNoise
from flower_ppfl.core import storage
from flower_ppfl.errors import TrainingError
from flower_ppfl.strategies import BlindedPaillierStrategy, BlindedPaillierWorkflow, ContractRewards
from tests.chain.tools import ROOT
from tests.grid import MemoryGrid

pytestmark = pytest.mark.usefixtures("quick_runs")

SIZES = [10, 200, 3000, 40_000]


def folder(number):
    return storage.node_folder({"partition-id": number})


def address(number):
    return node_account(folder(number), create=False).address


def client_app(failing=(), **mod_options):
    """The nodes in `failing` break down in round 2."""
    app = ClientApp(mods=[BlindedPaillierMod(max_share=1, **mod_options)])

    @app.train()
    def train(message, context):
        number = context.node_config["partition-id"]
        if number in failing and message.content["config"]["server-round"] == 2:
            raise RuntimeError("out of memory")
        arrays = ArrayRecord([message.content["arrays"].to_numpy_ndarrays()[0] + 1])
        metrics = MetricRecord({"num-examples": SIZES[number]})
        return Message(RecordDict({"arrays": arrays, "metrics": metrics}), reply_to=message)

    return app


def train(app, nodes, rewards, rounds=2, run_id=None, **options):
    inner = FedAvg(fraction_evaluate=0, min_available_nodes=len(nodes))
    options = {"reveal": "final", "key_bits": 2048, "incentives": rewards} | options
    with MemoryGrid(app, nodes, run_id=run_id) as grid:
        result = BlindedPaillierStrategy(inner, **options).start(
            grid, ArrayRecord([np.zeros(3)]), num_rounds=rounds
        )
    return result.arrays.to_numpy_ndarrays()[0]


@pytest.mark.parametrize("reveal", ["final", "every-round"])
def test_only_nodes_that_entered_the_model_are_paid(cli, reveal):
    treasury = Signer.generate().address
    nodes = [{"ppfl-payout-address": treasury}, {}, {}, {}]
    train(client_app(failing=[3]), nodes, ContractRewards(rate=2), reveal=reveal)
    shown = json.loads(cli("rewards", "--json"))
    assert shown["balances"] == {
        treasury: 40,
        address(1): 800,
        address(2): 12_000,
        address(3): 80_000,
    }
    unpaid = [
        (e["server_round"], e["account"]) for e in shown["contributions"] if not e["finished"]
    ]
    assert unpaid == [(2, address(3))]
    assert [len(load_receipts(folder(number))) for number in range(4)] == [2, 2, 2, 1]


def test_a_failed_round_pays_nobody_and_a_second_run_pays_the_same_addresses(caplog):
    rewards = ContractRewards()
    with pytest.raises(TrainingError, match="only 2 nodes"):
        train(client_app(failing=[0]), [{}] * 3, rewards)
    caplog.clear()
    train(client_app(), [{}] * 3, rewards, rounds=1)
    assert open_chain().rewards.balances() == {address(n): 2 * SIZES[n] for n in range(3)}
    assert ("flwr.ppfl", logging.WARNING) not in [record[:2] for record in caplog.record_tuples]


def test_a_second_training_in_the_same_run_is_paid_too_at_its_own_rate():
    for rate in (1, 10):
        train(client_app(), [{}] * 3, ContractRewards(rate), run_id=7)
    entries = [e for e in open_chain().rewards.entries(7) if e.account == address(0)]
    assert [(e.server_round, e.tokens) for e in entries] == [(1, 10), (2, 10), (3, 100), (4, 100)]
    assert len(load_receipts(folder(0))) == 4


def test_the_scheme_in_the_manual_works():
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "rewards.md").read_text(), re.S)
    exec(next(block for block in blocks if "class Points" in block), names := {})
    train(client_app(failing=[3]), [{}] * 4, points := names["Points"]())
    assert sorted(points.totals.values()) == [20, 400, 6000, 40_000]


def test_the_older_api_pays_too():
    class Client(NumPyClient):
        def __init__(self, context):
            self.size = SIZES[context.node_config["partition-id"]]

        def fit(self, parameters, config):
            return [parameters[0] + 1], self.size, {}

    def client_fn(context: Context):
        return Client(context).to_client()

    initial = ndarrays_to_parameters([np.zeros(3)])
    strategy = OlderFedAvg(fraction_evaluate=0, min_available_clients=3, initial_parameters=initial)
    workflow = BlindedPaillierWorkflow(key_bits=2048, incentives=ContractRewards())
    with MemoryGrid(
        ClientApp(client_fn=client_fn, mods=[BlindedPaillierMod(max_share=1)]), 3
    ) as grid:
        context = Context(grid.run_id, 1, {}, RecordDict(), {})
        legacy = LegacyContext(context, ServerConfig(num_rounds=2), strategy)
        DefaultWorkflow(fit_workflow=workflow)(grid, legacy)
    assert open_chain().rewards.balances() == {address(n): 2 * SIZES[n] for n in range(3)}


def test_under_update_noise_the_public_size_is_paid_only_within_a_cap(cli, caplog):
    noise = UpdateNoise(epsilon=8, delta=1e-5, clip_norm=1, rounds=1)
    cli("chain", "cap", 100, node_account(folder(0)).address)
    train(client_app(noise=noise), [{"ppfl-data-size": 50}] * 3, ContractRewards(), rounds=1)
    assert open_chain().rewards.balances() == {address(0): 50, address(1): 1, address(2): 1}
    assert caplog.text.count("a public size needs a cap") == 2


def test_a_modified_node_is_paid_for_one_record(monkeypatch):
    honest = Claimant.claim

    def greedy(self, offer, run_id, server_round, size):
        return honest(self, offer, run_id, server_round, 2**64 - 1 if size == 200 else size)

    monkeypatch.setattr(Claimant, "claim", greedy)
    train(client_app(), [{}] * 3, ContractRewards(), rounds=1)
    assert open_chain().rewards.balances() == {address(0): 10, address(1): 1, address(2): 3000}


def test_a_dead_chain_costs_neither_the_model_nor_a_reward(deployed, proxy, cli):
    proxy.faults["*"] = lambda request: None
    np.testing.assert_allclose(train(client_app(), [{}] * 3, ContractRewards()), 2, atol=1e-6)
    proxy.faults.clear()
    assert "2 collected" in cli("rewards", "collect", "--node", 0)
    cli("rewards", "settle")
    assert deployed.rewards.balances() == {address(n): 2 * SIZES[n] for n in range(3)}


@pytest.mark.parametrize("stored", [False, True])
def test_a_run_that_resumes_pays_the_round_in_which_the_server_died(stored):
    class Dying(ContractRewards):
        def finished(self, *arguments):
            if stored:
                super().finished(*arguments)
            raise SystemExit

    with pytest.raises(SystemExit):
        train(client_app(), [{}] * 3, Dying())
    model = train(client_app(), [{}] * 3, ContractRewards(), resume=True)
    np.testing.assert_allclose(model, 2, atol=1e-6)
    assert open_chain().rewards.balances() == {address(n): 2 * SIZES[n] for n in range(3)}
