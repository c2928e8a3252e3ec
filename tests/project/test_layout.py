"""The code has the shape that docs/architecture.md gives it, and all of it is shipped."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from graphlib import TopologicalSorter

import pytest

from tests.project.source import (
    ROOT,
    SOURCES,
    imports,
    imports_of,
    installed_files,
    modules,
    syntax,
)

INPUT_AND_OUTPUT = {
    *("storage", "state", "database", "filelock", "pathlib", "shutil", "tempfile", "sqlite3"),
    *("socket", "http", "urllib", "requests", "subprocess"),
}


def test_imports_point_to_lower_layers():
    table = re.findall(r"^\| (\d) \| (`.*?) \|", section("Folders"), re.M)
    layers = {name: int(layer) for layer, cell in table for name in re.findall(r"\w+", cell)}
    packages = {name.split("/")[1].split(".")[0] for name in installed_files()}
    assert layers.keys() == packages - {"__init__", "__main__", "py"}
    layers["load_model"] = layers["flower_records"]
    for package, layer in layers.items():
        ours = [used.parts for used in imports_of(package) if used.parts[0] == "flower_ppfl"]
        used = {name for parts in ours for name in parts[1:2]}
        assert {name for name in used - {package} if layers[name] >= layer} == set(), package


def section(heading):
    return (ROOT / "docs/architecture.md").read_text().split(f"## {heading}\n")[1].split("\n#")[0]


def test_no_import_cycle():
    def ours(path):
        for used in imports(path):
            whole = ".".join(used.parts)
            if used.parts[0] == "flower_ppfl":
                yield whole if whole in modules() else used.module

    graph = {module: set(ours(path)) for module, path in modules().items()}
    assert set(TopologicalSorter(graph).static_order()) == modules().keys()


def test_the_core_has_no_flower_and_nothing_unsafe():
    used = {part for used in imports_of("core") for part in used.parts[:2]}
    assert "numpy" in used
    assert used & {"flwr", "flower_internals", "torch", "web3", "pickle"} == set()
    # The server's choice of nodes is no secret. Nothing else may come from `random`.
    sampling = {
        module
        for module, path in modules().items()
        if module.startswith("flower_ppfl.core")
        and any(used.parts[0] == "random" for used in imports(path))
    }
    assert sampling == {"flower_ppfl.core.protocol.server.groups"}


@pytest.mark.parametrize("package", ["core.ciphers", "core.protocol"])
def test_the_ciphers_and_the_protocol_do_no_input_or_output(package):
    assert {
        part for used in imports_of(package) for part in used.parts[:3]
    } & INPUT_AND_OUTPUT == set()
    called = {
        ast.unparse(node.func)
        for module, path in modules().items()
        if module.startswith(f"flower_ppfl.{package}")
        for node in syntax(path)
        if isinstance(node, ast.Call)
    }
    assert "len" in called
    assert called & {"open", "os.open", "print", "input", "time.sleep", "time.time"} == set()


def test_the_wheel_has_every_file_under_one_name(tmp_path):
    for folder in SOURCES:
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=lambda *_: ["__pycache__"])
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    [wheel] = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if ".dist-info/" not in name}
    assert "flower_ppfl/py.typed" in shipped
    assert shipped == installed_files().keys()


def test_a_class_name_has_one_meaning():
    names = Counter(
        node.name
        for path in modules().values()
        for node in syntax(path)
        if isinstance(node, ast.ClassDef) and node.col_offset == 0 and node.name[0] != "_"
    )
    assert [name for name, count in names.items() if count > 1] == []
