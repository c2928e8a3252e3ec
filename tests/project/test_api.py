"""The public API is the `__all__` of the public modules, and the manual names all of it."""

import importlib
import re

import pytest

from tests.project.source import ROOT, imports, modules

PUBLIC = [
    "flower_ppfl",
    *(
        f"flower_ppfl.{name}"
        for name in ("strategies", "clients", "errors", "noise", "records", "audit")
    ),
]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def exported(module):
    return importlib.import_module(module).__all__


def code_in(pages):
    return "\n".join(
        code for page in pages for code in re.findall(r"```.*?```|`[^`]+`", page.read_text(), re.S)
    )


@pytest.mark.parametrize("module", PUBLIC)
def test_the_manual_names_all_that_a_public_module_exports(module):
    assert re.search(rf"{re.escape(module)}[` ]", code_in([ROOT / "docs/api.md"]) + "`")
    named = set(re.findall(r"\w+", code_in(MANUAL)))
    assert [name for name in exported(module) if name not in named] == []
    assert all(hasattr(importlib.import_module(module), name) for name in exported(module))


def test_no_other_package_claims_an_api():
    claiming = {
        module
        for module, path in modules().items()
        if path.name == "__init__.py" and re.search(r"^__all__\b", path.read_text(), re.M)
    }
    assert claiming - set(PUBLIC) == set()


def test_the_manual_and_the_examples_import_only_the_public_api():
    code = code_in([*MANUAL, *ROOT.glob("examples/*/README.md")])
    used = {
        (module, name)
        for module, names in re.findall(r"from (flower_ppfl[\w.]*) import (\([^)]*|[\w, ]+)", code)
        for name in re.findall(r"\w+", names)
    }
    # An example's apps are what users copy. The scripts beside them only set the scene.
    for path in ROOT.glob("examples/*/*/**/*.py"):
        used |= {(i.module, i.name) for i in imports(path) if i.parts[0] == "flower_ppfl"}
    assert ("flower_ppfl.clients", "BlindedPaillierMod") in used
    assert used - {(module, name) for module in PUBLIC for name in exported(module)} == set()
