"""The demo on other data and with other noise, and when it is interrupted."""

import signal
from pathlib import Path

import pytest

from tests.demo.watching import results, run_demo

pytestmark = pytest.mark.long


@pytest.mark.parametrize("noise", ["dp-sgd", "device"])
def test_the_linear_classifier_trains_on_real_recordings(shared_data, tmp_path, noise):
    options = "--data", shared_data / "cwru", "--noise", noise, "--epsilon", 1, "--rounds", 2
    found = results(run_demo(tmp_path, *options))
    assert found["accuracy_by_round"][-1] == pytest.approx(found["accuracy"], abs=1e-3)
    assert 0.99 < found["epsilon_for_replacing"] <= 1
    assert sum(found["training_records"].values()) == 998


def test_update_noise_on_the_southeast_university_layout(seu_folder, tmp_path):
    options = "--data", seu_folder, "--noise", "update", "--epsilon", 3, "--rounds", 1
    found = results(run_demo(tmp_path, *options))
    assert "Southeast University" in found["data"]
    assert "in 1 of 1 rounds" in Path(found["report"]).read_text()


@pytest.mark.parametrize(
    ("event", "status"),
    [
        (lambda demo: demo.send_signal(signal.SIGINT), 130),
        (lambda demo: demo.terminate(), 143),
        (lambda demo: demo.children()[0].kill(), 2),
    ],
    ids=["ctrl-c", "terminated", "simulation killed"],
)
def test_an_interrupted_demo_fails_and_leaves_no_process(tmp_path, event, status):
    watched = run_demo(tmp_path, at_first_round=event)
    assert (watched.status, watched.out) == (status, "")
    assert "Traceback" not in watched.err
    assert not watched.survivors()
