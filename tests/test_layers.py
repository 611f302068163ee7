"""Imports point down the layers, and what is fragile stays in one place."""

import ast
import re

import pytest

from tests.scripts import ROOT

TOOLS_WITHOUT_TORCH = [f"_tools.{name}" for name in ("guard", "explainer", "ending", "doctor", "monitor")]
WITHOUT_TORCH = ["__version__", "_base", "_system", "_core", *TOOLS_WITHOUT_TORCH]
ENGINE = ["_shared_list", "_torch", "_inspection", "_integrations.hugging_face_streams", "_lanes", "_sampling"]
ENGINE += ["_transport", "_worker", "_executors"]
FRAMEWORK_HOOKS = [f"_integrations.{name}" for name in ("rank_exchange", "lightning", "rebuild_detection")]
ENGINE += ["_runtime", "_checkpoint", "_loader", *FRAMEWORK_HOOKS, "_dataloader"]
TOOLS_WITH_TORCH = [f"_tools.{name}" for name in ("shared", "recommend", "estimate", "profile")]
LAYERS = [
    "_tools.__init__",
    *WITHOUT_TORCH,
    *ENGINE,
    *TOOLS_WITH_TORCH,
    "_integrations",
    "_cli",
    "__main__",
    "__init__",
]
TOUCH_PRIVATE_NAMES = ("_torch/torch_private.py", "_tools/estimate/torch_private.py")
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


def layer_of(parts):
    nested = ".".join(parts[:2])
    return nested if parts[0] == "_tools" or nested in LAYERS else parts[0]


@pytest.mark.parametrize("name", sorted(SOURCES))
def test_a_module_keeps_to_its_layer(name):
    layer, source = layer_of(re.split(r"[/.]", name)), SOURCES[name].read_text(encoding="utf-8")
    for imported in imports(SOURCES[name]):
        package, *rest = imported.split(".")
        if package == "memsafe":
            assert LAYERS.index(layer_of(rest)) <= LAYERS.index(layer), imported
        if package == "torch":
            assert layer not in WITHOUT_TORCH
            assert name in TOUCH_PRIVATE_NAMES or not any(part.startswith("_") for part in rest), imported
    assert layer == "_system" or "sys.platform" not in {*attributes(SOURCES[name]), *imports(SOURCES[name])}
    assert name in TOUCH_PRIVATE_NAMES or not re.search(r"\btorch\._[a-zA-Z]", source)


PURE_MODULES = {"collections", "dataclasses", "enum", "itertools", "math", "statistics", "sys", "typing"}
PURE_PARTS = ("memsafe._core.", "memsafe._base.text.", "memsafe._system.limits.", "memsafe._base.errors.")


@pytest.mark.parametrize("name", [name for name in sorted(SOURCES) if name.startswith("_core/")])
def test_the_core_has_no_clock_thread_or_io(name):
    for imported in imports(SOURCES[name]):
        assert imported.partition(".")[0] in PURE_MODULES or imported.startswith(PURE_PARTS), imported
    assert {each for each in attributes(SOURCES[name]) if each.startswith("sys.")} <= {"sys.maxsize"}
