"""Imports point down the layers, and what is fragile stays in one place."""

import ast
import re

import pytest

from tests.scripts import ROOT

WITHOUT_TORCH = ["__version__", "_base", "_system", "_core"]
WITH_TORCH = [
    "_parity",
    "_transport",
    "_worker",
    "_executors",
    "_runtime",
    "_shared_list",
    "_loader",
    "_integrations",
    "_tools",
]
LAYERS = [*WITHOUT_TORCH, *WITH_TORCH, "_cli", "__main__", "__init__"]
TOUCH_PRIVATE_NAMES = ("_parity/torch_private.py", "_tools/estimate/torch_private.py")
SOURCES = {path.relative_to(ROOT / "memsafe").as_posix(): path for path in (ROOT / "memsafe").rglob("*.py")}


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def attributes(path):
    """As `sys.platform`, where code reads it. The guard checker has such names as text."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"


@pytest.mark.parametrize("name", sorted(SOURCES))
def test_a_module_keeps_to_its_layer(name):
    layer, source = re.split(r"[/.]", name)[0], SOURCES[name].read_text(encoding="utf-8")
    for imported in imports(SOURCES[name]):
        package, *rest = imported.split(".")
        if package == "memsafe":
            assert LAYERS.index(rest[0]) <= LAYERS.index(layer), imported
        if package == "torch":
            assert layer not in WITHOUT_TORCH
            assert name in TOUCH_PRIVATE_NAMES or not any(part.startswith("_") for part in rest), imported
    assert layer == "_system" or "sys.platform" not in {*attributes(SOURCES[name]), *imports(SOURCES[name])}
    assert name in TOUCH_PRIVATE_NAMES or not re.search(r"\btorch\._[a-zA-Z]", source)
