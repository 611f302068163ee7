"""Imports. Modules beside the script are read like the script; all others are known only by name."""

import ast
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

from memsafe._diagnose.guard import sources
from memsafe._diagnose.guard.values import UNKNOWN, Const, External, Instance, Value
from memsafe._diagnose.guard.world import Scope, World

_MOST_MODULES = 60
_NEVER_READ = {*sys.stdlib_module_names, "torch", "memsafe", "tqdm", "lightning", "pytorch_lightning", "transformers"}

Reader = Callable[[Scope, ast.Module], object]


def import_module(world: World, name: str, read: Reader) -> Value:
    """`name` is dotted, and starts with dots if it is relative to the module that is being read."""
    absolute = name.lstrip(".")
    level = len(name) - len(absolute)
    if not level and absolute.partition(".")[0] in _NEVER_READ:
        return External(absolute)
    place = (world.scope.path if level else world.script.path).parent.joinpath(*[".."] * (level - 1))
    module: Value = Instance(UNKNOWN)
    for part in filter(None, absolute.split(".")):
        place /= part
        child = _load(world, place, absolute, read)
        if child is None:
            return External(absolute)
        if isinstance(module, Instance):
            module.cells.setdefault(part, child)
        module = child
    return module


def _load(world: World, place: Path, name: str, read: Reader) -> Value | None:
    place = Path(os.path.normpath(place))
    if place in world.modules:
        return world.modules[place]
    path = next(filter(os.path.isfile, [place / "__init__.py", place.with_name(f"{place.name}.py")]), None)
    if path is None:
        return world.modules.setdefault(place, Instance(UNKNOWN)) if os.path.isdir(place) else None
    if len(world.modules) >= _MOST_MODULES or not world.may_enter(path):
        return None
    try:
        tree = _parse(path, path.read_bytes())
    except (OSError, sources.UnreadableError):
        return None
    scope = Scope(path, cells={"__name__": Const(name)})
    module = world.modules[place] = Instance(UNKNOWN, scope.cells)
    with world.frame(path):
        read(scope, tree)
    return module


@functools.lru_cache(maxsize=_MOST_MODULES)
def _parse(path: Path, content: bytes) -> ast.Module:
    """The scripts of a folder import the same modules."""
    return sources.parse(path, content).tree
