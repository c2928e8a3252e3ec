"""What users are told that a round costs, and what it does cost in the real mod."""

import collections
import gc
import json
import logging
import re
import tracemalloc

import numpy as np
import pytest
from flwr.app import Context, RecordDict

from flower_ppfl.cli import main
from flower_ppfl.cli.bench import Rehearsal, count, random_model
from flower_ppfl.core.ciphers import paillier
from flower_ppfl.core.ciphers.cipher import make_cipher
from flower_ppfl.core.ciphers.layout import ArraySpec, Layout
from flower_ppfl.core.ciphers.units import estimate_text, size_text
from tests.apps import Toy, body_in, no_evaluation, step_of, train
from tests.ciphers.rounds import CIPHERS, shared_key
from tests.grid import MemoryGrid


def test_sizes_and_estimates_take_the_unit_that_suits_them():
    sizes = [0, 768, 999, 1000, 525_312, 999_999, 140_417_664, 26 * 10**12]
    assert " / ".join(map(size_text, sizes)) == (
        "0 B / 768 B / 999 B / 1 kB / 525 kB / 1 MB / 140 MB / 26 TB"
    )
    assert " / ".join(map(estimate_text, [0.002, 1.27, 89.9, 584, 40_000])) == (
        "under 0.1 s / about 1.3 s / about 90 s / about 9.7 min / about 11.1 h"
    )


def test_only_a_slow_paillier_round_gets_the_advice(monkeypatch):
    monkeypatch.setattr(paillier, "seconds_per_ciphertext", lambda _: 0.002)

    def summary(name, parameters):
        layout = Layout((ArraySpec("w", "float32", (parameters,)),))
        return make_cipher(name, layout, shared_key(3072).public).summary()

    assert summary("paillier", 11_700_000).endswith(
        '250 MB each way and about 11 min of CPU. cipher="hybrid" is far faster.'
    )
    assert summary("paillier", 6).endswith("768 B each way and under 0.1 s of CPU.")
    assert summary("hybrid", 2**31).endswith("of CPU.")


def test_forced_paillier_logs_the_expected_time_and_then_progress(first_key, caplog, monkeypatch):
    monkeypatch.setattr("flower_ppfl.logs._PROGRESS_SECONDS", 0)
    initial = {"w": np.zeros(3000)}
    with MemoryGrid(Toy().app) as grid, caplog.at_level(logging.INFO, "flwr"):
        train(grid, no_evaluation(), rounds=1, initial=initial, cipher="paillier")
    assert re.search(
        r"Cipher: paillier.*3,000 parameters.* s of CPU.*Encrypting the update: 50%"
        r".*Decrypting the global model: 50%",
        caplog.text,
        re.DOTALL,
    )


def test_the_mod_holds_two_packets_and_one_copy_of_the_model(first_key):
    model, peaks = {"w": np.ones(1_000_000, np.float32)}, []

    class Weighing(MemoryGrid):
        def handle(self, node, message):
            if step_of(message) != ("train", 2):
                return super().handle(node, message)
            gc.disable()  # A copy that waits in a reference cycle must count.
            tracemalloc.start()
            try:
                reply = node.app(message, Context(self.run_id, 1, node.config, RecordDict(), {}))
                peaks.append(len(body_in(message)) + tracemalloc.get_traced_memory()[1])
            finally:
                tracemalloc.stop()
                gc.enable()
            return reply

    toy = Toy(update=lambda *_: model)
    toy.calls = collections.deque(maxlen=0)  # The toy's notes would hold on to each model.
    with Weighing(toy.app) as grid:
        train(grid, no_evaluation(), initial=model, reveal="never")
    assert len(peaks) == 3
    # A packet is three times the model, and the cipher's buffers are one and a half.
    assert 6 < min(peaks) / model["w"].nbytes <= max(peaks) / model["w"].nbytes < 9


@pytest.mark.parametrize("name", CIPHERS)
def test_the_rehearsal_is_a_true_round(name):
    model = random_model(100)
    rehearsal = Rehearsal(model, 7, name, shared_key())
    aggregate = rehearsal.aggregate(rehearsal.upload(), [rehearsal.answer(0), rehearsal.answer(1)])
    np.testing.assert_allclose(rehearsal.node_round(aggregate)["0"], model["0"], atol=1e-7)


def test_bench_reports_each_partys_costs(capsys):
    options = ["bench", "--parameters", "70k", "--nodes", "4", "--key-bits", "2048"]
    assert main([*options, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    node, server, blinder = (report[party] for party in ("node", "server", "blinder"))
    assert (report["parameters"], report["nodes"], report["cipher"]) == (70_000, 4, "hybrid")
    assert node["sent_bytes"] == node["received_bytes"] == 12 * 70_000 + 35 * 512
    assert blinder["sent_bytes"] == 35 * 256
    assert server["received_bytes"] == 4 * node["sent_bytes"] + 2 * blinder["sent_bytes"]
    assert node["peak_bytes"] > 2 * node["sent_bytes"]
    assert min(node["cpu_seconds"], server["cpu_seconds"]) > 0

    assert main(options) == 0
    assert re.search(r"\nnode +[\d.]+ s +[\d.]+ s +858 kB +858 kB", capsys.readouterr().out)


@pytest.mark.parametrize("text", ["11700000", "11,700,000", "11.7M", "11700k", "1.17e7"])
def test_counts_may_be_written_in_several_ways(text):
    assert count(text) == 11_700_000


@pytest.mark.parametrize("text", ["", "many", "1.5", "11,7M", "nan", "inf"])
def test_bench_refuses_what_is_no_count(text, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--parameters", text])
    assert "such as 24604 or 11.7M" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "value", "limits"),
    [
        ("--parameters", "0", "1 to 2,147,483,648"),
        ("--parameters", "3000M", "1 to 2,147,483,648"),
        ("--nodes", "1", "2 to 1,024"),
        ("--nodes", "1025", "2 to 1,024"),
        ("--key-bits", "1024", "2048 to 8192"),
    ],
)
def test_bench_names_its_limits(option, value, limits, capsys):
    assert main(["bench", option, value]) == 2
    assert limits in capsys.readouterr().err
