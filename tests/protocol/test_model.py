"""SPIN explores `unblinding.pml` exhaustively, with every rule and without each."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

UNBLINDING = [
    "NO_KEPT_BLINDER",
    "NO_SAME_SECRET",
    "NO_JOINT_LOSS",
    "NO_MIN_COHORT",
    "NO_ONE_ANSWER_A_ROUND",
]
PINS = ["NO_PINNED_SECRET", "NO_ONE_LOCK", "NO_END_OF_UPDATE"]
CLOSING = ["NO_ONE_CLOSURE", "NO_PINNED_CLOSURE", "NO_LASTING_CLOSURE"]


def explore(folder, *names, optimise=True):
    if not (shutil.which("spin") and shutil.which("cc")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("SPIN or a C compiler is missing")
    model = Path(__file__).with_name("unblinding.pml")
    for command in (
        ["spin", *(f"-D{name}" for name in names), "-a", model],
        ["cc", f"-O{optimise:d}", "-DSAFETY", "-w", "-o", "pan", "pan.c"],
        ["./pan", "-m100000"],
    ):
        output = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, check=True
        ).stdout
    return output


@pytest.mark.parametrize(
    "names", [(), ("PINS",), ("CLOSING",)], ids=["unblinding", "pins", "closing"]
)
def test_no_sequence_of_requests_leaks(tmp_path, names):
    output = explore(tmp_path, *names)
    assert "errors: 0" in output
    assert "too small" not in output and "not completed" not in output
    # The server does get a sum and a model, so the checks are reached.
    assert not re.search(r"unblinding\.pml:\d+, state \d+, \"assert", output)


@pytest.mark.parametrize("rule", UNBLINDING + PINS + CLOSING)
def test_each_rule_is_needed(tmp_path, rule):
    names = [rule, *["CLOSING"] * (rule in CLOSING), *["PINS"] * (rule in PINS)]
    assert "assertion violated" in explore(tmp_path, *names, optimise=False)
