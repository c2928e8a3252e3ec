"""The README's code runs, and the manual's links and commands lead somewhere."""

import argparse
import ast
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from flwr.app import Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from flower_ppfl import cli
from flower_ppfl.core.state import node_config
from flower_ppfl.flower_records import to_arrays, to_record
from tests.apps import INITIAL, assert_same
from tests.grid import MemoryGrid
from tests.project.source import modules

ROOT = Path(__file__).parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]
# Words that stand for a value whose form the parser checks.
STAND_INS = {"KEY": "ab" * 32, "$centre": "ab" * 32, "SIZE": "100", "ADDRESS": "0x" + "12" * 20}


def blocks(page, language):
    return re.findall(rf"^```(?:{language})\n(.*?)^```", page.read_text(), re.S | re.M)


def readme_blocks(language):
    return blocks(ROOT / "README.md", language)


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


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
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


def test_the_code_points_only_to_pages_that_exist():
    sources = [
        *modules().values(),
        *ROOT.glob("benchmarks/**/*.py"),
        *ROOT.glob("experiments/*.py"),
    ]
    named = {
        name for path in sources for name in re.findall(r"docs/[\w/-]+\.\w+", path.read_text())
    }
    assert named
    assert [name for name in named if not (ROOT / name).exists()] == []


@each_page
def test_python_blocks_compile(page):
    for block in blocks(page, "python"):
        compile(block, str(page), "exec")


def calls(program):
    """Each (page, arguments, whether in a shell block) with which the manual calls a program."""
    found = []
    for page in PAGES:
        if page.name == "CHANGELOG.md":  # It also speaks of earlier releases' commands.
            continue
        shell = "\n".join(blocks(page, "sh|console")).replace("\\\n", " ")
        prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)
        inline = "\n".join(span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", prose))
        for text in shell, inline:
            # Calls inside $(...) first, and then the lines with a word in their place.
            inner = r"\$\((.*?)\)"
            for line in [*re.findall(inner, text), *re.sub(inner, "KEY", text).splitlines()]:
                if call := re.search(rf"(?:^|\$ |\| |=\S+ )\s*{program} ([^@].*)", line):
                    words = shlex.split(call[1].removesuffix(" &"), comments=True)
                    found.append((page, [STAND_INS.get(w, w) for w in words], text is shell))
    assert found
    return found


def test_our_commands_parse(monkeypatch, capsys):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, arguments):
        parse(parser, arguments)
        raise SystemExit(0)

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    demos = [(page, ["demo", *make_arguments(words)], True) for page, words in make_calls("demo")]
    for page, words, whole in calls("flower-ppfl") + demos:
        with pytest.raises(SystemExit) as stop:
            cli.main(words)
        problem = capsys.readouterr().err
        # Prose may name a command without the arguments that it needs.
        only_named = not whole and "arguments are required" in problem
        assert stop.value.code == 0 or only_named, (page, words, problem)


def make_calls(target):
    return [(page, words) for page, words, _ in calls("make") if words[0] == target]


def make_arguments(words):
    return shlex.split(" ".join(w.removeprefix("ARGS=") for w in words if w.startswith("ARGS=")))


def test_make_targets_exist():
    targets = {word for _, words, _ in calls("make") for word in words if "=" not in word}
    subprocess.run(["make", "--dry-run", *targets], cwd=ROOT, check=True, capture_output=True)


def test_scripts_exist_and_know_their_options():
    """Their source is read, as some import optional libraries or start work at once."""
    scripts = [(page, words) for page, words, _ in calls("python") if words[0] != "-c"]
    scripts += [
        (p, ["-m", "experiments", *make_arguments(w)]) for p, w in make_calls("experiments")
    ]
    for page, words in scripts:
        if words[0] == "-m":
            module = ROOT / words[1].replace(".", "/")
            paths, arguments = [module / "__main__.py", module.with_suffix(".py")], words[2:]
        else:
            paths, arguments = [ROOT / words[0], page.parent / words[0]], words[1:]
        path = next((path for path in paths if path.exists()), None)
        assert path, (page, words)
        nodes = list(ast.walk(ast.parse(path.read_text())))
        known = {node.value for node in nodes if isinstance(node, ast.Constant)}
        known |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        # A first word in lower case chooses what to run.
        chosen = [word for word in arguments[:1] if word.islower()]
        options = [word for word in arguments if word.startswith("--")]
        assert {*chosen, *options} - known == set(), (page, words)
