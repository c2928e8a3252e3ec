"""The README's code runs, and the manual's links lead somewhere."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl.core.state import node_config
from flower_ppfl.flower_records import to_arrays, to_record
from tests.apps import INITIAL, assert_same
from tests.grid import MemoryGrid

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def readme_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "README.md").read_text(), re.S | re.M)


def test_the_readmes_lines_make_an_app_private():
    names = {"FedAvg": FedAvg, "ClientApp": ClientApp}
    for block in readme_blocks("python"):
        exec(block, names)

    @names["app"].train()
    @names["app"].evaluate()
    def add_own_number(message, context):
        number = context.node_config["partition-id"]
        arrays = {name: a + number for name, a in to_arrays(message.content["arrays"]).items()}
        content = {"arrays": to_record(arrays), "metrics": MetricRecord({"num-examples": 1})}
        return Message(RecordDict(content), reply_to=message)

    with MemoryGrid(names["app"]) as grid:
        result = names["strategy"].start(grid, to_record(INITIAL), 2)
    assert_same(result.arrays, {name: array + 2 for name, array in INITIAL.items()})
    assert (INITIAL["weight"] + 1).tobytes() not in grid.traffic


def test_the_readmes_commands_start_the_demo_and_the_tests():
    """They are not let run here: one is this suite, and tests/demo runs the other."""
    commands = [shlex.split(line, comments=True) for line in readme_blocks("sh")[0].splitlines()]
    plans = [subprocess.check_output([*c, "--dry-run"], cwd=ROOT, text=True) for c in commands]
    assert "bin/flower-ppfl demo" in plans[0]
    assert "bin/pytest" in plans[1]


def anchors(page):
    text = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
    headings = re.findall(r"^#+ (.*)", text, re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), f"{target}#{anchor}"


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [p.name for p in ROOT.glob("docs/*.md") if f"(docs/{p.name})" not in readme] == []


def test_every_node_config_key_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    assert [key for key in node_config._KEYS if f"`{key}" not in manual] == []
