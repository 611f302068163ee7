"""Imports. Modules beside the script are read like the script; all others are known only by name."""

import ast
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from memsafe._tools.guard import sources
from memsafe._tools.guard.objects import attribute
from memsafe._tools.guard.values import UNKNOWN, Const, Deferred, External, Instance, Value
from memsafe._tools.guard.world import Scope, World

_MOST_MODULES = 60
_NEVER_READ = {*sys.stdlib_module_names, "torch", "memsafe", "tqdm", "lightning", "pytorch_lightning", "transformers"}


@dataclass(frozen=True)
class Importer:
    world: World
    scope: Scope
    read: Callable[[Scope, ast.Module], None]

    def names(self, node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Value]]:
        """The names that the statement binds, and their values."""
        origin = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else ""
        # Reading all that is imported in turn would read a whole package for each of its files.
        is_eager = self.scope.path == self.world.script.path and not origin.startswith(".")
        for alias in node.names:
            if alias.name == "*":
                module = self._module(origin)
                cells = list(module.cells.items()) if isinstance(module, Instance) else []
                yield from ((key, value) for key, value in cells if isinstance(key, str) and key[:1] != "_")
                continue
            load = functools.partial(self._imported, origin, alias)
            yield alias.asname or alias.name.partition(".")[0], load() if is_eager else Deferred(functools.cache(load))

    def _imported(self, origin: str, alias: ast.alias) -> Value:
        if not origin:
            module = self._module(alias.name)
            return module if alias.asname else self._module(alias.name.partition(".")[0])
        module = self._module(origin)
        if isinstance(module, Instance) and alias.name not in module.cells:
            return self._module(origin + alias.name if origin.endswith(".") else f"{origin}.{alias.name}")
        if not self.world.may_enter(alias):  # Two modules may import a name from each other.
            return UNKNOWN
        with self.world.frame(alias):
            return attribute(self.world, module, alias.name)

    def _module(self, name: str) -> Value:
        """`name` is dotted, and starts with dots if it is relative."""
        absolute = name.lstrip(".")
        level = len(name) - len(absolute)
        if not level and absolute.partition(".")[0] in _NEVER_READ:
            return External(absolute)
        place = (self.scope if level else self.world.script).path.parent.joinpath(*[".."] * (level - 1))
        module = Instance(UNKNOWN)
        for part in filter(None, absolute.split(".")):
            place /= part
            child = self._load(Path(os.path.normpath(place)), absolute)
            if child is None:
                return External(absolute)
            module.cells.setdefault(part, child)
            module = child
        return module

    def _load(self, place: Path, name: str) -> Instance | None:
        world = self.world
        if place in world.modules:
            return world.modules[place]
        path = next(filter(os.path.isfile, [place / "__init__.py", place.with_name(f"{place.name}.py")]), None)
        if path is None:
            return world.modules.setdefault(place, Instance(UNKNOWN)) if os.path.isdir(place) else None
        if len(world.modules) >= _MOST_MODULES or not world.may_enter(path):
            return None
        try:
            tree = _parse(path, sources.read_bytes(path))
        except (OSError, sources.UnreadableError):
            return None
        scope = Scope(path, cells={"__name__": Const(name)})
        module = world.modules[place] = Instance(UNKNOWN, scope.cells)
        with world.frame(path), world.outside_branches():
            self.read(scope, tree)
        return module


@functools.lru_cache(maxsize=2 * _MOST_MODULES)
def _parse(path: Path, content: bytes) -> ast.Module:
    """The scripts of a folder import the same modules."""
    return sources.parse(path, content).tree
