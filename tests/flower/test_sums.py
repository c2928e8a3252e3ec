"""`secure_sum` gives the sum of every node's reply, or nothing."""

import struct

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp

from flower_ppfl.clients import BlindedPaillierMod, UpdateNoise
from flower_ppfl.errors import ConfigError, DataError, TrainingError
from flower_ppfl.flower_records import to_arrays, to_record
from flower_ppfl.noise import Ledger
from flower_ppfl.strategies import secure_sum
from tests.apps import BLINDER, CIPHERS, folder_of, identity_of, step_of
from tests.grid import MemoryGrid


def counts(node):
    return {"stats": MetricRecord({"rows": 1_000_003 + node})}


def querying(reply=counts, action="default", **mod):
    app = ClientApp(mods=[BlindedPaillierMod(**{"sums": [f"query.{action}"]} | mod)])

    @app.query(action)
    def query(message, context):
        return Message(RecordDict(reply(context.node_config["partition-id"])), reply_to=message)

    return app


def ask(grid, nodes=None, kind="query", **options):
    content = RecordDict({"config": ConfigRecord({"column": "age"})})
    messages = (Message(content, node.id, kind) for node in nodes or grid.nodes)
    return secure_sum(grid, messages, **{"key_bits": 2048, "patience": 20, "timeout": 60} | options)


def unblinded(grid):
    return any(step_of(message)[0].startswith("unblind") for message in grid.sent)


@pytest.mark.parametrize("cipher", CIPHERS)
def test_arrays_and_metrics_are_summed_under_their_names_and_none_is_seen(cipher):
    def arrays(node):
        return {
            "large": np.array([2**61 + node, -(2**61) - 7 * node]),
            "bytes": np.array([200, 255 - node], np.uint8),
            "flags": np.array([True, node == 0]),
            "floats": np.random.default_rng(node).normal(0, 1e6, (3, 2)),
            "single": np.array([0.1 * node, 1e-9], np.float32),
        }

    def values(node):
        return {
            "rows": 0x1234_5678_9ABC_DEF0 + node,
            "bins": [node, -5, 0],
            "total": 1234.567 * (node + 1),
        }

    def reply(node):
        return {
            "a/b": to_record(arrays(node)),
            "stats": MetricRecord(values(node)),
            "more": MetricRecord({"rows": node}),
            "notes": ConfigRecord({"site": "patient 4711"}),
        }

    with MemoryGrid(querying(reply)) as grid:
        total = ask(grid, cipher=cipher)
    assert set(total) == {"a/b", "stats", "more"}
    assert dict(total["more"]) == {"rows": 3}
    assert repr(total["stats"]["rows"]) == repr(3 * 0x1234_5678_9ABC_DEF0 + 3)
    assert total["stats"]["bins"] == [3, -15, 0]
    assert total["stats"]["total"] == pytest.approx(6 * 1234.567, rel=1e-11)
    for name, array in to_arrays(total["a/b"]).items():
        expected = sum(arrays(node)[name].astype(object) for node in range(3))
        if name in ("floats", "single"):
            np.testing.assert_allclose(array, expected.astype(float), rtol=1e-6)
        else:
            assert array.dtype.kind in "iu" and array.tolist() == expected.tolist()

    traffic = grid.traffic
    assert b"patient 4711" not in traffic
    for node in range(3):
        assert arrays(node)["floats"][0].tobytes() not in traffic
        assert struct.pack("<d", values(node)["total"]) not in traffic
        assert not any(
            (0x1234_5678_9ABC_DEF0 + node).to_bytes(8, order) in traffic
            for order in ("big", "little")
        )


def test_a_named_query_is_summed_twice_with_a_marked_blinder_that_adds_nothing():
    with MemoryGrid(querying(action="count"), [{}, {}, {}, BLINDER]) as grid:
        totals = [ask(grid, kind="query.count")["stats"]["rows"] for _ in range(2)]
    assert totals == [3_000_012] * 2


def test_only_the_nodes_addressed_are_summed():
    with MemoryGrid(querying(), 5) as grid:
        assert ask(grid, grid.nodes[2:])["stats"]["rows"] == 3_000_018


@pytest.mark.parametrize(
    "odd",
    [
        lambda: 1 / 0,
        lambda: {"stats": MetricRecord({"other": 1})},
        lambda: counts(3) | {"more": to_record({"w": np.ones(2)})},
    ],
    ids=["fails", "other metrics", "other arrays"],
)
def test_one_odd_node_means_that_nothing_is_unblinded(odd):
    app = querying(lambda node: odd() if node == 3 else counts(node))
    with MemoryGrid(app, 4) as grid, pytest.raises(TrainingError, match="There is no sum"):
        ask(grid)
    assert not unblinded(grid)


def test_an_absent_node_means_that_nothing_is_unblinded():
    with MemoryGrid(querying(), 4) as grid, pytest.raises(TrainingError, match="only 3 of 4"):
        grid.nodes[3].stop()
        ask(grid)
    assert not unblinded(grid)


@pytest.mark.parametrize(
    "record", [MetricRecord({"n": 2**63 - 1}), to_record({"n": np.array([2**63 - 1])})]
)
def test_a_sum_beyond_64_bits_is_an_error(record):
    with (
        MemoryGrid(querying(lambda _: {"r": record})) as grid,
        pytest.raises(DataError, match=r"64 bits|int64"),
    ):
        ask(grid)


def test_min_cohort_holds_on_the_server_and_on_the_nodes():
    with MemoryGrid(querying(), 2) as grid:
        with pytest.raises(ConfigError, match="min_cohort"):
            ask(grid)
        assert grid.sent == []
        assert ask(grid, min_cohort=2)["stats"]["rows"] == 2_000_007
    with MemoryGrid(querying(), [{"ppfl-min-cohort": 4}, {}, {}]) as grid:
        with pytest.raises(TrainingError, match="ppfl-min-cohort"):
            ask(grid)
        assert not unblinded(grid)


def test_a_pinned_blinder_is_needed():
    with MemoryGrid(querying(), [{}, {}, {}, BLINDER]) as grid:
        grid.nodes[0].config["ppfl-blinders"] = identity_of(grid.nodes[3]).public.hex()
        assert ask(grid)["stats"]["rows"] == 3_000_012
        grid.nodes[3].stop()
        grid.sent.clear()
        with pytest.raises(TrainingError, match="blinder"):
            ask(grid, grid.nodes[:3])
        assert not unblinded(grid)


@pytest.mark.parametrize(
    ("mod", "config", "cause"),
    [
        ({"sums": []}, {}, "sums"),
        (
            {"noise": UpdateNoise(epsilon=8, delta=1e-5, clip_norm=1, rounds=3)},
            {},
            "privacy budget",
        ),
        ({}, {"ppfl-cap-update": 8.0}, "privacy budget"),
    ],
)
def test_a_node_refuses_without_its_word_or_under_noise_or_a_cap(mod, config, cause):
    calls = []
    with MemoryGrid(querying(calls.append, **mod), [config] * 3) as grid:
        for node in grid.nodes:
            Ledger(folder_of(node)).start()
        with pytest.raises(TrainingError, match=cause):
            ask(grid)
        assert (calls, unblinded(grid)) == ([], False)


def test_a_plain_query_gets_nothing():
    with MemoryGrid(querying()) as grid:
        [reply] = grid.send_and_receive([Message(RecordDict(), grid.nodes[0].id, "query")])
    assert "Use secure_sum" in reply.error.reason


def test_nodes_must_be_asked_the_same():
    with MemoryGrid(querying()) as grid, pytest.raises(ConfigError, match="one type and content"):
        contents = [RecordDict({"config": ConfigRecord({"scale": n})}) for n in (1, 0, 0)]
        secure_sum(
            grid, [Message(c, n.id, "query") for c, n in zip(contents, grid.nodes, strict=True)]
        )
