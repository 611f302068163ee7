"""The state of one reading of a script: its cells, where the reading is, and the workers that it has started."""

import ast
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from memsafe._tools.guard.values import (
    UNKNOWN,
    Arguments,
    Cells,
    Class,
    Const,
    Container,
    External,
    Instance,
    Value,
    either,
    loaded,
    may_be_number,
    options,
)

T = TypeVar("T")
Located = ast.expr | ast.stmt
_Changes = dict[tuple[int, Hashable], tuple[Cells, Value | None]]

# Past these, calls are no longer followed and loops are read once, so every reading ends soon.
_FEWEST_STEPS_PER_STATEMENT, _MOST_STEPS_PER_STATEMENT, _STEPS_PER_SCRIPT = 500, 60_000, 300_000
_DEEPEST_CALL, _DEEPEST_RECURSION = 24, 3


@dataclass(eq=False)
class Scope:
    path: Path
    parent: "Scope | None" = None
    cells: Cells = field(default_factory=dict)
    owner: Class | None = None
    """The class whose body this is."""
    receiver: Value = UNKNOWN
    """A function's first argument, for `super()`."""
    outer_names: dict[str, "Scope"] = field(default_factory=dict)
    """The homes of names that are declared global or nonlocal."""
    returned: list[Value] = field(default_factory=list)
    yielded: list[Value] = field(default_factory=list)

    def chain(self) -> Iterator["Scope"]:
        scope: Scope | None = self
        while scope:
            yield scope
            scope = scope.parent

    def module(self) -> "Scope":
        return list(self.chain())[-1]

    def find(self, name: str) -> Value:
        for scope in self.outer_names.get(name, self).chain():
            if name in scope.cells and (scope is self or scope.owner is None):
                return loaded(scope.cells[name])
        return External(name)  # A builtin, or a name from `import *`.


@dataclass(frozen=True)
class Start:
    """Workers that start."""

    site: Located
    """The code at the script's top level that leads to it."""
    path: Path
    line: int
    what: str
    is_certain: bool
    is_forked: bool
    environment: Cells
    """The variables that the script has set by then, which the workers inherit."""


@dataclass(frozen=True)
class Platform:
    """A system that the script is read for, which need not be this one."""

    label: str
    identifier: str
    os_name: str
    system: str

    def answer(self, dotted_name: str) -> str | None:
        """What the standard library says there."""
        answers = {"sys.platform": self.identifier, "os.name": self.os_name, "platform.system()": self.system}
        return answers.get(dotted_name)


class World:
    def __init__(
        self,
        script: Scope,
        platform: Platform,
        call_library: Callable[["World", Value, Arguments], Value],
        *,
        in_worker: bool,
    ) -> None:
        self.script, self.platform, self.in_worker = script, platform, in_worker
        self.call_library = call_library
        self.starts: list[Start] = []
        self.modules: dict[Path, Instance] = {}
        self.environment = Container({}, is_mapping=True)
        self.settings: Cells = {"start_method": Const("spawn"), "os.environ": self.environment}
        self.asked_for_platform = False
        self.scope = script
        self._node: Located = ast.Pass(lineno=1, col_offset=0)
        self._site: Located = self._node
        self._frames: list[object] = []
        self._undo: _Changes = {}
        self._steps = self._last_step = 0

    def begin_statement(self) -> None:
        left = max(_STEPS_PER_SCRIPT - self._steps, _FEWEST_STEPS_PER_STATEMENT)
        self._last_step = self._steps + min(left, _MOST_STEPS_PER_STATEMENT)

    def step(self) -> bool:
        """Counts some work, and says whether there is time for more than the least."""
        self._steps += 1
        return self._steps < self._last_step

    def visit(self, node: Located, scope: Scope) -> None:
        """Blames this code for the workers that start next."""
        self._node, self.scope = node, scope
        if not self._frames:
            self._site = node

    def may_enter(self, code: object) -> bool:
        return self.step() and len(self._frames) < _DEEPEST_CALL and self._frames.count(code) < _DEEPEST_RECURSION

    def is_last_entry(self, code: object) -> bool:
        return self._frames.count(code) == _DEEPEST_RECURSION

    @contextmanager
    def frame(self, code: object) -> Iterator[None]:
        caller = self._node, self.scope
        self._frames.append(code)
        try:
            yield
        finally:
            self._frames.pop()
            self._node, self.scope = caller

    def start(self, what: str, method: Value, *, is_certain: bool = True) -> None:
        methods = [self.settings["start_method"] if each == Const(None) else each for each in options(method)]
        is_forked = either(methods) == Const("fork")
        place = self._site, self.scope.path, self._node.lineno
        self.starts.append(Start(*place, what, is_certain, is_forked, dict(self.environment.cells)))

    def fact(self, name: str) -> Value | None:
        if answer := self.platform.answer(name):
            self.asked_for_platform = True
            return Const(answer)
        return self.settings.get(name)

    def write(self, cells: Cells, key: Hashable, value: Value | None) -> None:
        """Sets a cell, or removes it for None."""
        self._undo.setdefault((id(cells), key), (cells, cells.get(key)))
        _put(cells, key, value)

    def branch(self, arms: Sequence[Callable[[], T]], lost: Callable[[T], Cells | None] = lambda _: None) -> list[T]:
        """Reads each arm from the same state, and leaves in each cell whatever any arm may have left there.

        `lost` names the cells whose changes end with an arm, as a function's variables do when it returns.
        """
        outcomes = [self._try(arm) for arm in arms]
        touched = {slot: cells for _, changes in outcomes for slot, (cells, _) in changes.items()}
        for slot, cells in touched.items():
            unchanged = cells, cells.get(slot[1])
            left = [changes.get(slot, unchanged)[1] for result, changes in outcomes if lost(result) is not cells]
            present = [value for value in left if value is not None]
            self.write(cells, slot[1], either(present) if present else None)
        return [result for result, _ in outcomes]

    @contextmanager
    def outside_branches(self) -> Iterator[None]:
        """What is written here stays when the present arm is undone."""
        outer, self._undo = self._undo, {}
        try:
            yield
        finally:
            self._undo = outer

    def maybe(self, arm: Callable[[], object]) -> None:
        self.branch([arm, lambda: None])

    def repeat(self, body: Callable[[], object]) -> None:
        """Reads the body of a loop that runs any number of times."""
        _, changes = self._try(body)
        is_carried = False
        for (_, key), (cells, after) in changes.items():
            before = cells.get(key)
            values = [value for value in (before, after) if value is not None]
            if before is not None and before != after:
                is_carried = True
                if may_be_number(before):
                    values.append(UNKNOWN)  # A counter, which may reach any number.
            self.write(cells, key, either(values) if values else None)
        if is_carried and self.step():
            self.maybe(body)

    def _try(self, arm: Callable[[], T]) -> tuple[T, _Changes]:
        """Reads an arm, undoes it, and gives its result and what it had left in cells."""
        outer, self._undo = self._undo, {}
        try:
            result = arm()
            return result, {slot: (cells, cells.get(slot[1])) for slot, (cells, _) in self._undo.items()}
        finally:
            undo, self._undo = self._undo, outer
            for (_, key), (cells, before) in undo.items():
                _put(cells, key, before)


def _put(cells: Cells, key: Hashable, value: Value | None) -> None:
    if value is None:
        cells.pop(key, None)
    else:
        cells[key] = value
