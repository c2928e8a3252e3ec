import re
import tomllib
from pathlib import Path

import pytest

from flower_ppfl.errors import ConfigError
from flower_ppfl.records import Collector, load_factory, parse_factory

ROOT = Path(__file__).parents[2]
DEVICE = '[devices.pump]\nsignals = ["x"]\nbounds = { x = [0, 1] }\n'


def test_the_frozen_config_still_loads():
    factory = load_factory(ROOT / "tests/samples/records/factory-v1.toml")
    assert factory.input_names == ("shake.log_rms", "shake.crest_factor", "heat")
    assert factory.devices[0].bounds == ((-2, 0), (1, 11))
    assert (factory.device_noise.block, factory.dp_sgd.rounds, factory.training.epochs) == (2, 9, 3)
    assert factory.scale([[-1, 21, 25]]).tolist() == [[0, 1, -0.5]]


def test_the_config_in_the_manual_loads():
    text = re.search(r"```toml\n(.*?)```", (ROOT / "docs/factory.md").read_text(), re.DOTALL)[1]
    assert len(parse_factory(tomllib.loads(text)).input_names) == 8


@pytest.mark.parametrize("value", ["nan", "inf", "0", "-1", "true", '"8"'])
@pytest.mark.parametrize("table", ["[device_noise]", "[dp_sgd]\nrounds = 1"])
def test_an_impossible_epsilon_is_refused(table, value):
    with pytest.raises(ConfigError, match=r"\.epsilon"):
        parse_factory(tomllib.loads(f"{DEVICE}{table}\nepsilon = {value}"))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[device-noise]\nepsilon = 8", "device-noise: there is no such setting"),
        ("[device_noise]\ndelta = 1e-5", "device_noise.epsilon: this setting is needed"),
        ("[device_noise]\nepsilon = 8", "each with its bounds"),
        (
            f'{DEVICE}[labels]\nclasses = ["a", "b"]\n[device_noise]\nepsilon = 1\nblock = 2',
            "public",
        ),
        ('[labels]\npublic = "no"', "labels.public"),
        ('[labels]\nclasses = ["ok", "OK"]', "OK is named twice"),
        (DEVICE.replace("[0, 1]", "[1, 1]"), "devices.pump: .*low below high"),
        (DEVICE.replace("{ x", "{ y"), "no \\[low, high\\] for x"),
        (f'{DEVICE}steps = [{{ step = "features" }}]', "after window"),
        (f'{DEVICE}steps = [{{ step = "smooth" }}]', "'window'"),
        ('[[devices]]\nname = "pump"', r"\[devices.pump\]"),
        (f'{DEVICE}steps = [{{ step = "hold" }}]\n[device_noise]\nepsilon = 1', "hold copies"),
        ('[reading]\ntimezone = "Berlin"', "reading.timezone: name a zone"),
        ("version = 2", "version"),
        ("epsilon = ", "not a TOML file"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, complaint):
    (tmp_path / "factory.toml").write_text(text)
    with pytest.raises(ConfigError, match=rf"factory\.toml.*{complaint}"):
        load_factory(tmp_path)


def test_a_broken_link_to_the_config_does_not_switch_noise_off(tmp_path):
    (tmp_path / "factory.toml").symlink_to(tmp_path / "moved.toml")
    with pytest.raises(ConfigError, match="no factory config"):
        Collector(tmp_path)


def described(text):
    return parse_factory(tomllib.loads(text)).inputs()


PUMP = """
labels.classes = ["normal", "fault"]
[devices.pump]
signals = ["x", "y"]
steps = [{ step = "window", size = 4 }, { step = "features", names = ["mean"] }]
bounds = { mean = [0, 120] }
"""


@pytest.mark.parametrize(
    ("old", "new", "differ"),
    [
        ('"normal", "fault"', '"fault", "normal"', {"classes"}),
        ("120", "120.001", {"bounds"}),
        ("size = 4", "size = 5", {"steps"}),
        ("signals", "sample_rate = 2\nsignals", {"steps"}),
        ('"x", "y"', '"y", "x"', {"signals", "bounds", "steps"}),
        ("pump", "press", set()),
        ("[0, 120]", "[-0.0, 120.0]", set()),
        ('"normal"', '"Normal"', set()),
        ("size = 4 }", 'size = 4, hop = 2 }, { step = "drop-missing" }', set()),
        ("labels", "training.epochs = 9\nreading.duplicates = 'last'\nlabels", set()),
        ("labels", "device_noise.epsilon = 1\nlabels", set()),
    ],
)
def test_the_inputs_differ_only_where_their_meaning_does(old, new, differ):
    one, other = described(PUMP), described(PUMP.replace(old, new))
    assert {key for key in one if one[key] != other[key]} == differ


def test_the_inputs_do_not_depend_on_which_device_measures_them():
    device = PUMP[PUMP.index("[devices") :]
    split = PUMP.replace(', "y"', "") + device.replace("pump", "valve").replace('"x", ', "")
    assert described(split) == described(PUMP)
