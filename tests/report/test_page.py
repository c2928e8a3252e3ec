"""The page of a real run, with a dropout, noise and rewards, as headless Chromium shows it."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import sync_playwright

from flower_ppfl.audit import anchor
from flower_ppfl.cli import main
from flower_ppfl.clients import BlindedPaillierMod, UpdateNoise
from flower_ppfl.core import storage
from flower_ppfl.core.state.identity import load_identity
from flower_ppfl.core.state.journal import JournalFile, RoundEntry, load_journals
from flower_ppfl.core.state.roster import write_roster
from flower_ppfl.quality import confusion_metrics
from flower_ppfl.records import Collector
from flower_ppfl.report.chart import line_chart
from flower_ppfl.strategies import BlindedPaillierStrategy, ContractRewards
from tests.grid import MemoryGrid

MARKUP = "\"'></title></svg><script>document.title='ran'</script><img src=x>{{ 7 * 7 }}"
SAMPLE = Path(__file__).parents[1] / "samples" / "demo" / "demo-summary-v1.json"


def train(run_id, rounds, epsilon):
    noise = UpdateNoise(epsilon=epsilon, delta=1e-5, clip_norm=1, rounds=3, public_evaluation=True)
    app = ClientApp(mods=[BlindedPaillierMod(noise=noise)])

    @app.train()
    def fit(message, context):
        if (context.node_config["partition-id"], message.content["config"]["server-round"]) == (
            3,
            2,
        ):
            raise RuntimeError("patient 4711")
        content = {
            "arrays": message.content["arrays"],
            "metrics": MetricRecord({"num-examples": 9}),
        }
        return Message(RecordDict(content), reply_to=message)

    @app.evaluate()
    def evaluate(message, context):
        accuracy = 0.6 + message.content["config"]["server-round"] / 10
        metrics = MetricRecord({MARKUP: 2.5, "accuracy": accuracy, "num-examples": 1})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    inner = FedAvg(min_available_nodes=4)
    strategy = BlindedPaillierStrategy(inner, key_bits=2048, incentives=ContractRewards(rate=2))
    with MemoryGrid(app, 4, run_id=run_id) as grid:
        strategy.start(grid, ArrayRecord([np.zeros(3)]), rounds)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    home = tmp_path_factory.mktemp("report")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FLOWER_PPFL_HOME", str(home))
        (home / "pump.csv").write_text("time,bar\n2025-01-31T08:00,3.14159\n2025-01-31T08:01,2.5\n")
        with Collector(storage.node_folder({"partition-id": 0})) as collector:
            collector.ingest(home / "pump.csv", "pump")
        anchor(storage.node_folder({"partition-id": 0}))
        train(run_id=11, rounds=3, epsilon=4)
        train(run_id=12, rounds=1, epsilon=1)
    return home


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        stop = pytest.fail if "CI" in os.environ else pytest.skip
        stop("Chromium is missing. .ci/install-chromium installs it.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def home(trained, ppfl_home):
    return shutil.copytree(trained, ppfl_home)


@pytest.fixture
def show(home, browser, tmp_path):
    """Open a report. Afterwards, check that it loaded nothing and logged nothing."""
    page, events, path = browser.new_page(), [], tmp_path / "report.html"
    page.on("request", lambda request: events.append(request.url))
    page.on("console", lambda message: events.append(message.text))

    def open_report(*options):
        assert main(["report", "--out", str(path), *map(str, options)]) == 0
        page.goto(path.as_uri())
        return page

    yield open_report
    page.close()
    assert set(events) == {path.as_uri()}


def rows(page, section):
    table = page.locator(f"#{section} table").first
    return [row.split("\t") for row in table.locator("tbody tr").all_inner_texts()]


def test_it_shows_what_happened_in_the_run(show, home):
    page = show("--run", 11)
    assert page.locator("dd").all_inner_texts()[:4] == ["90%", "3 of 3", "4", "3"]
    points = page.locator("#accuracy svg").first.locator("circle")
    assert points.all_text_contents() == ["Round 1: 70%", "Round 2: 80%", "Round 3: 90%"]
    heights = [point.bounding_box()["y"] for point in points.all()]
    assert heights[0] - heights[1] == pytest.approx(heights[1] - heights[2], abs=1)
    assert heights[0] > heights[2]

    assert [row[:2] for row in rows(page, "nodes")] == [
        [f"partition-{node}", rounds] for node, rounds in enumerate("3332")
    ]
    assert page.get_by_title("Round 2: dropped out").count() == 1
    assert "Round 2: partition-3 dropped out" in page.inner_text("#nodes")
    assert "never the global model" in page.inner_text("#readers")
    assert ["train", "3"] in [row[:2] for row in rows(page, "steps")]
    assert rows(page, "privacy")[0][2] == "ε 4, δ 1e-05, in 3 of 3 rounds"
    assert [row[2:] for row in rows(page, "rewards")] == [
        *[["3 of 3", "3", "6"]] * 3,
        ["2 of 3", "2", "4"],
    ]
    [anchored] = rows(page, "anchors")
    assert anchored[:4] == ["partition-0", "1", "2", "2025-01-31 08:00 UTC"]


def test_the_newest_run_is_the_default(show):
    page = show()
    assert page.title() == "flower-ppfl run 12"
    assert rows(page, "privacy")[0][2].endswith("in 1 of 3 rounds")
    assert rows(page, "rewards")[0][2:] == ["1 of 1", "1", "2"]


def test_users_text_stays_text(show, home):
    write_roster(home / "names", {load_identity(home / "nodes" / "partition-0").public: MARKUP})
    journal = load_journals(home / "server")[0]
    journal.rounds[2].failure = MARKUP
    JournalFile(home / "server", journal)
    page = show("--run", 11, "--roster", home / "names")
    assert page.title() == "flower-ppfl run 11"
    assert page.locator("script, img").count() == 0
    assert f"Round 2 failed: {MARKUP}" in page.inner_text("#nodes")
    assert page.locator("figcaption").last.text_content().startswith(MARKUP)
    for section in ("nodes", "privacy", "rewards", "anchors"):
        assert MARKUP in [row[0] for row in rows(page, section)]


def test_it_holds_no_key_reading_exception_or_path(show, home):
    text = show("--run", 11).content().lower()
    files = [*home.rglob("identity.json"), *home.rglob("chain-account.json")]
    secrets = [key for path in files for key in re.findall("[0-9a-f]{64}", path.read_text())]
    assert len(secrets) >= 9
    for secret in [*(key[:16] for key in secrets), "3.14159", "patient 4711", str(home).lower()]:
        assert secret not in text
    # Nothing of a key's length is there but the nodes' public identities and the one root.
    assert len(set(re.findall("[0-9a-f]{41,}", text))) == 5


def evaluated(home, classes, counts, number=3):
    journal = load_journals(home / "server")[0]
    journal.rounds[number].metrics["evaluate"] |= confusion_metrics(classes, counts)
    JournalFile(home / "server", journal)


def test_it_leads_with_each_class_beside_guessing(show, home):
    evaluated(home, ["normal", MARKUP, "burnt"], [[57, 3, 0], [10, 30, 0], [0, 0, 0]])
    page = show("--run", 11)
    assert page.locator("section").first.get_attribute("id") == "quality"
    assert page.locator("dd").all_inner_texts()[:2] == ["87.0%", "60.0%"]
    assert rows(page, "quality") == [
        ["normal", "60.0%", "95.0%", "100%", "25.0%", "100%"],
        [MARKUP, "40.0%", "75.0%", "0%", "5.0%", "0%"],
        ["burnt", "0.0%", "n/a", "n/a", "0.0%", "0%"],
    ]
    assert page.locator("script, img, #quality .bad").count() == 0
    assert not [
        title for title in page.locator("figcaption").all_text_contents() if "share" in title
    ]
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_it_says_when_the_model_is_no_better_or_not_the_last(show, home):
    evaluated(home, ["normal", "worn"], [[60, 0], [40, 0]], number=2)
    assert show("--run", 11).locator("#quality .bad").all_inner_texts() == [
        'The model is no better than always guessing "normal".',
        "The final model, of round 3, was not evaluated.",
    ]


def test_nodes_go_by_the_servers_roster_then_the_centres(show, home):
    keys = [load_identity(home / "nodes" / f"partition-{node}").public for node in range(4)]
    write_roster(home / "roster.json", {keys[0]: "north"})
    write_roster(home / "centre" / "roster.json", {keys[0]: "customer 17", keys[1]: "south"})
    shutil.rmtree(home / "nodes" / "partition-3")
    names = {row[0] for row in rows(show("--run", 11), "nodes")}
    assert names == {"north", "south", "partition-2", keys[3].hex()[:8]}


def test_a_server_without_nodes_or_chain_has_no_empty_sections(show, home):
    shutil.rmtree(home / "nodes")
    shutil.rmtree(home / "chain")
    page = show("--run", 11)
    assert len(rows(page, "nodes")) == 4
    assert page.locator("#quality, #privacy, #rewards, #anchors").count() == 0
    assert not (home / "chain").exists()


def test_a_run_that_failed_in_its_set_up_has_a_page(show, home):
    journal = load_journals(home / "server")[0]
    failed = [RoundEntry(0, failure="Too few nodes.")]
    JournalFile(home / "server", replace(journal, run_id=13, status="failed", rounds=failed))
    page = show("--run", 13)
    assert "Set-up failed: Too few nodes." in page.inner_text("#nodes")
    assert "No model was evaluated" in page.inner_text("header")
    assert page.locator("#accuracy, #steps").count() == 0


def test_a_frozen_demo_summary_is_shown_and_fits_a_phone(show, home):
    document = json.loads(SAMPLE.read_text())
    document["demo"]["run_id"] = 11
    (home / "demo.json").write_text(json.dumps(document))
    page = show("--run", 11)
    assert rows(page, "accuracy")[-1][:2] == [
        "All five together",
        f"{document['demo']['accuracy']:.1%}",
    ]
    assert "records were changed" in page.inner_text("#anchors")
    assert "inner" not in page.inner_text("body"), "findings are for the centre alone"
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert show("--run", 12).inner_text("h1") == "Blinded training run"


def test_an_unknown_run_is_refused_with_the_known_ones(home, capsys):
    assert main(["report", "--run", "5"]) == 2
    assert "The newest runs are: 12, 11." in capsys.readouterr().err


def test_a_home_without_runs_is_refused(capsys):
    assert main(["report"]) == 2
    assert "FLOWER_PPFL_HOME" in capsys.readouterr().err


@given(st.dictionaries(st.integers(0, 1000), st.floats(-1e299, 1e299), min_size=1))
def test_any_finite_series_stays_inside_its_chart(series):
    chart = line_chart("loss", series, percent=False)
    top, bottom = chart.y_ticks[-1].y, chart.y_ticks[0].y
    assert len(chart.y_ticks) <= 8
    assert all(chart.left <= p.x <= chart.right and top <= p.y <= bottom for p in chart.points)
