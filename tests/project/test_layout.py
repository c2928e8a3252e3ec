"""The code has the shape that docs/architecture.md gives it, and all of it is shipped."""

import ast
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = {"flower_ppfl": "", "strategies": "flower_ppfl/", "clients": "flower_ppfl/"}


def installed_files():
    """Map each source file's place in an installation to its place here."""
    return {
        prefix + path.relative_to(ROOT).as_posix(): path
        for folder, prefix in SOURCES.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }


def imports_of(package):
    for name, path in installed_files().items():
        if re.fullmatch(rf"flower_ppfl/{package}(/.*)?\.py", name):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_to_lower_layers():
    table = re.findall(r"^\| (\d) \| (.*?) \|", (ROOT / "docs/architecture.md").read_text(), re.M)
    layers = {name: int(layer) for layer, cell in table for name in re.findall(r"\w+", cell)}
    packages = {name.split("/")[1].split(".")[0] for name in installed_files()}
    assert layers.keys() == packages - {"__init__", "__main__", "py"}
    layers["load_model"] = layers["flower_records"]
    for package, layer in layers.items():
        used = {name.split(".")[1] for name in imports_of(package) if "flower_ppfl." in name}
        assert {name for name in used - {package} if layers[name] >= layer} == set(), package


@pytest.mark.parametrize("package", ["core/ciphers", "core/protocol"])
def test_the_core_has_no_flower_and_no_input_or_output(package):
    used = {part for name in imports_of(package) for part in name.split(".")[:3]}
    assert "numpy" in used
    assert used.isdisjoint({"flwr", "storage", "pathlib", "socket", "sqlite3", "pickle", "random"})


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
