"""The project's files, and what each imports."""

import ast
from dataclasses import dataclass
from functools import cache
from pathlib import Path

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


@cache
def modules():
    """Map each installed module's name to its file here."""
    return {
        name.removesuffix(".py").removesuffix("/__init__").replace("/", "."): path
        for name, path in installed_files().items()
        if name.endswith(".py")
    }


@cache
def syntax(path):
    return list(ast.walk(ast.parse(path.read_bytes())))


@dataclass(frozen=True)
class Import:
    module: str
    name: str | None = None

    @property
    def parts(self):
        return [*self.module.split("."), *([self.name] if self.name else [])]


def imports(path):
    """All of a file's absolute imports, also those in functions and those for types alone."""
    for node in syntax(path):
        if isinstance(node, ast.Import):
            yield from (Import(alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from (Import(node.module, alias.name) for alias in node.names)


def imports_of(package):
    for module, path in modules().items():
        if f"{module}.".startswith(f"flower_ppfl.{package}."):
            yield from imports(path)
