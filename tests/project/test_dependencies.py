"""What we import is declared, and what Flower does not export is used in `flower_internals`."""

import ast
import importlib
import re
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.project.source import ROOT, imports, modules, syntax

CONFIG = tomllib.loads((ROOT / "pyproject.toml").read_text())
BASE = CONFIG["project"]["dependencies"]
EXTRAS = [line for lines in CONFIG["project"]["optional-dependencies"].values() for line in lines]
GROUPS = [line for lines in CONFIG["dependency-groups"].values() for line in lines]
# eth-keys and SQLAlchemy load these.
INDIRECT = {"coincurve", "pymysql", "psycopg"}

providers = cache(packages_distributions)


def declared(lines):
    names = {canonicalize_name(Requirement(line).name) for line in lines if isinstance(line, str)}
    return names - {"flower-ppfl"}


def imported(paths, local=()):
    tops = {used.parts[0] for path in paths for used in imports(path)}
    tops -= {*sys.stdlib_module_names, "flower_ppfl", *local}
    return {canonicalize_name(providers().get(top, [top])[0]) for top in tops}


def test_users_install_exactly_what_the_product_imports():
    assert imported(modules().values()) == declared(BASE + EXTRAS) - INDIRECT


def test_the_core_and_the_strategies_need_no_extra():
    paths = [p for m, p in modules().items() if re.match(r"flower_ppfl\.(core|strategies)\b", m)]
    assert imported(paths) - declared(BASE) == set()


def test_what_tests_experiments_and_examples_import_is_declared():
    folders = ["tests", "experiments", "examples"]
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    examples = [path.stem for path in (ROOT / "examples").glob("*/*")]
    used = imported(paths, local=[*folders, "benchmarks", *examples])
    assert used - declared(BASE + EXTRAS + GROUPS) == set()


def test_every_requirement_of_users_has_a_lower_bound():
    for requirement in map(Requirement, BASE + EXTRAS):
        operators = {bound.operator for bound in requirement.specifier}
        assert ">=" in operators or requirement.name == "flower-ppfl", requirement


def outside_flower_internals():
    return [path for module, path in modules().items() if not module.endswith(".flower_internals")]


def test_we_import_only_what_flower_exports():
    """Bare `import flwr` counts too, since it would hide which names are used."""
    public = re.compile(r"flwr\.(app|clientapp|serverapp|client|server|common|simulation)\b")
    names = {
        (path.relative_to(ROOT).as_posix(), used.module, used.name)
        for path in outside_flower_internals()
        for used in imports(path)
        if used.parts[0] == "flwr"
    }
    assert names
    assert [
        (file, module, name)
        for file, module, name in sorted(names, key=str)
        if not public.match(module)
        or name not in getattr(importlib.import_module(module), "__all__", ())
    ] == []


def test_flowers_private_fields_and_record_names_are_spelt_in_one_module():
    private = re.compile(r"object_id|_\w*message_id|(fit|evaluate)(ins|res)(\.\w+)?")
    words = {
        (
            path.relative_to(ROOT).as_posix(),
            node.attr if isinstance(node, ast.Attribute) else node.value,
        )
        for path in outside_flower_internals()
        for node in syntax(path)
        if isinstance(node, ast.Attribute | ast.Constant)
    }
    assert {(file, word) for file, word in words if private.fullmatch(str(word))} == set()
