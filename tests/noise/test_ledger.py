import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from opacus.accountants.analysis.gdp import eps_from_mu

from flower_ppfl.cli import main
from flower_ppfl.core import storage
from flower_ppfl.errors import BudgetError, ConfigError, StorageError
from flower_ppfl.noise import Account, DeviceNoise, DpSgd, Ledger, NoisedRecords, UpdateNoise
from tests.noise.helpers import ledger, protected

FROZEN = Path(__file__).parents[1] / "samples" / "noise" / "node-v1"


def upload(node_config=None, run=1, train=lambda: {"w": np.ones(1)}, **settings):
    noise = UpdateNoise(**{"epsilon": 4, "delta": 1e-5, "clip_norm": 1, "rounds": 5, **settings})
    return protected(noise, train, node_config=node_config, run=run)


def test_a_node_killed_at_any_line_never_under_counts(tmp_path):
    script = Path(__file__).with_name("killed_node.py")
    attempts = json.loads(subprocess.check_output([sys.executable, script, tmp_path / "node"]))
    *killed, survived = attempts
    assert survived == [True, 1]
    charges = [charge for _, charge in killed]
    assert charges == sorted(charges)
    assert set(charges) == {0, 1}


def test_nothing_is_released_if_the_charge_cannot_be_stored(monkeypatch):
    def full_disk(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(storage, "write_document", full_disk)
    with pytest.raises(OSError, match="No space"):
        upload()


def test_spending_rises_until_the_cap_and_training_does_not_start_after_it():
    # Each call has a new Context and new settings, as after a restart.
    capped, spent = {"ppfl-cap-update": 3.6}, []
    ledger().start()
    for _ in range(4):
        upload(capped)
        spent.append(ledger().statements()[0].lifetime_epsilon)
    assert (np.diff(spent) > 0).all()
    for run in (1, 2):
        with pytest.raises(BudgetError, match=r"epsilon to 4 .* cap of 3\.6.*ppfl-cap-update"):
            upload(capped, run, train=pytest.fail)
    upload({"ppfl-cap-update": 4})


def test_a_run_ends_with_its_rounds_and_the_lifetime_goes_on():
    upload(rounds=1)
    with pytest.raises(BudgetError, match="all 1 rounds"):
        upload(rounds=1, train=pytest.fail)
    with pytest.raises(BudgetError, match="settings have changed"):
        upload(rounds=2, train=pytest.fail)
    upload(rounds=1, run=2)
    (statement,) = ledger().statements()
    assert (statement.run, statement.runs) == ("2", 2)
    assert statement.run_epsilon == pytest.approx(4)
    assert 5.5 < statement.lifetime_epsilon < 6.5


def test_an_earlier_run_has_its_own_statement():
    upload(rounds=1, epsilon=2)
    upload(rounds=1, run=2)
    (earlier,), (last,) = ledger().statements("1"), ledger().statements()
    assert (earlier.run, earlier.run_epsilon) == ("1", pytest.approx(2))
    assert earlier.lifetime_epsilon == last.lifetime_epsilon > 4
    assert not ledger().statements("3")


def test_a_dp_sgd_run_fits_a_cap_of_its_own_size():
    ledger().start()
    node = Ledger.of_node({"ppfl-cap-dp-sgd": 2})
    plan = DpSgd(epsilon=2, delta=1e-5, rounds=3).plan(count_records=True)
    for _ in range(3):
        node.charge_round(Account.DP_SGD, "1", plan)
    with pytest.raises(BudgetError, match="cap of 2"):
        node.charge_round(Account.DP_SGD, "2", plan)


def test_a_capped_node_that_loses_its_folder_does_not_spend_its_cap_again():
    capped = {"ppfl-cap-update": 4}
    assert main(["budget", "--start"]) == 0
    upload(capped, rounds=1)
    shutil.rmtree(ledger().folder)
    with pytest.raises(BudgetError, match=r"restore it.*flower-ppfl budget --start --node /"):
        upload(capped, run=2, rounds=1, train=pytest.fail)
    # Nor does a ledger count that some other command has made since.
    DeviceNoise(epsilon=1, delta=1e-5, bounds={"pump": [(0, 1)]}).apply([[0]], ledger=ledger())
    with pytest.raises(BudgetError, match="no started ledger"):
        upload(capped, run=2, rounds=1, train=pytest.fail)
    assert main(["budget", "--start"]) == 0
    upload(capped, run=2, rounds=1)
    assert [statement.runs for statement in ledger().statements()] == [1, 1]


def test_a_ledger_of_version_1_is_started_and_keeps_its_spending():
    shutil.copytree(FROZEN, ledger().folder)
    before = ledger().statements()
    Ledger.of_node({"ppfl-cap-update": 11})
    assert json.loads(ledger().path.read_text())["version"] == 2
    assert [s.lifetime_epsilon for s in ledger().statements()] == [
        s.lifetime_epsilon for s in before
    ]


@pytest.mark.parametrize(("block", "moved"), [(1, 5**0.5), (250, 5)])
def test_overlapping_windows_raise_the_device_figure_to_that_of_a_reading(block, moved):
    noise = DeviceNoise(epsilon=8, delta=1e-5, bounds={"pump": [(0, 1)]}, block=block)
    noise.open("pump", ledger=ledger(), dataset="store 12")
    ledger().record_overlap("store 1", windows=9)
    assert ledger().statements()[0].lifetime_epsilon == pytest.approx(8)
    for windows in (5, 2):
        ledger().record_overlap("store 12", windows=windows, block=block)
    noise.open("pump", ledger=ledger(), dataset="store 12")
    (statement,) = ledger().statements()
    shift = moved / block / noise.sigmas("pump").item()
    assert statement.lifetime_epsilon == pytest.approx(eps_from_mu(mu=shift, delta=1e-5))
    ledger().start()
    with pytest.raises(BudgetError, match="past its cap of 8"):
        protected(None, pytest.fail, node_config={"ppfl-cap-device": 8})


def test_overlap_raises_only_the_dp_sgd_that_did_not_thin_its_windows():
    shutil.copytree(FROZEN, ledger().folder)
    old = ledger().statements()[1].run
    plan = DpSgd(epsilon=1, delta=1e-5, rounds=1).plan(count_records=False)
    ledger().charge_round(Account.DP_SGD, "new", plan)
    ledger().record_overlap("store 1", windows=5, block=1)
    assert ledger().statements("new")[1].run_epsilon <= 1
    assert ledger().statements(old)[1].run_epsilon > 5 * 8


def test_a_run_cannot_avoid_the_cap():
    capped = {"ppfl-cap-update": 4}
    ledger().start()
    with pytest.raises(BudgetError, match="past its cap"):
        upload(capped, epsilon=3, delta=0.1, rounds=1)
    for noise in (None, NoisedRecords(), DpSgd(epsilon=1, delta=1e-5, rounds=1)):
        for training in (True, False):
            with pytest.raises(BudgetError, match="only runs with update noise"):
                protected(noise, pytest.fail, training=training, node_config=capped)


@pytest.mark.parametrize(
    "config",
    [
        *({"ppfl-cap-update": cap} for cap in (float("nan"), float("inf"), 0, -1, "4")),
        *({key: 4} for key in ("ppfl-cap", "ppfl-cap-dpsgd", "PPFL_CAP_UPDATE", "ppfl-cap-delta")),
        {"ppfl-data-size": 0},
    ],
)
def test_senseless_node_config_is_refused(config):
    with pytest.raises(ConfigError, match=next(iter(config))):
        upload(config, train=pytest.fail)


def test_messages_at_the_same_time_share_one_budget():
    def attempt(_):
        try:
            return bool(upload())
        except BudgetError:
            return False

    with ThreadPoolExecutor(8) as pool:
        assert sum(pool.map(attempt, range(12))) == 5
    assert ledger().statements()[0].rounds_used == 5
    assert ledger().path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"entries"', '"entr'),
        ('"entries"', '"other"'),
        ('"rounds_used": 1', '"rounds_used": -1'),
        ('"labels": {}', '"labels": {"pump": NaN}'),
        ('"version": 2', '"version": 3'),
        ('"overlap": 1', '"overlap": 0'),
    ],
)
def test_a_damaged_ledger_is_never_taken_for_an_empty_one(old, new):
    upload()
    text = ledger().path.read_text().replace(old, new)
    ledger().path.write_text(text)
    with pytest.raises(StorageError):
        upload(train=pytest.fail)
    assert ledger().path.read_text() == text


def test_the_budget_command_reads_the_frozen_ledger(capsys):
    assert main(["budget", "--node", str(FROZEN)]) == 0
    device, dp_sgd, update = capsys.readouterr().out.split("\n\n")[1:4]
    assert Account.DEVICE.protects in device
    assert "epsilon 8 at delta 1e-05, over 1 data set" in device
    assert "epsilon 8 of 8 at delta 1e-05, 30 of 30 rounds" in dp_sgd
    assert "over 2 trainings" in update
    assert "cap            epsilon 10 at delta 1e-05" in update
    assert "other nodes added their shares" in update

    assert main(["budget", "--node", str(FROZEN), "--json"]) == 0
    assert [row["cap"] for row in json.loads(capsys.readouterr().out)] == [None, None, 10]


def test_the_budget_command_reads_the_frozen_ledger_of_version_2(capsys):
    assert main(["budget", "--node", str(FROZEN.with_name("node-v2"))]) == 0
    device, dp_sgd = capsys.readouterr().out.split("\n\n")[1:3]
    assert "cover the 5 windows that hold a reading" in device
    assert "epsilon 69.5 of 8" in device
    assert "adding or removing one record" in dp_sgd
    assert "epsilon 8 of 8 at delta 1e-05, 60 of 60 rounds" in dp_sgd
    assert "if replaced    epsilon 16.2 in the last training" in dp_sgd


def test_the_budget_command_tells_an_unknown_node_from_an_idle_one(capsys):
    storage.private_folder(storage.node_folder({"partition-id": 3}))
    assert main(["budget"]) == 2
    assert "partition-3" in capsys.readouterr().err
    assert main(["budget", "--node", "3"]) == 0
    assert capsys.readouterr().out.count("nothing") == 3
