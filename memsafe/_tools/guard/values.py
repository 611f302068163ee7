"""Stand-ins for the values that a script would compute."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Final

_MOST_OPTIONS = 12
_MOST_ITEMS = 100


class Value:
    """The base of all stand-ins."""


Cells = dict[Hashable, Value]
"""Variables, attributes or items. They change only through `World.write`, so that a branch can be undone."""

UNKNOWN: Final = Value()
UNSET: Final = Value()
"""An option without a default. It is None to a test, but a script that uses it as it is must be given it."""
IF_GIVEN: Final = Value()
"""`sys.argv[1]` or `os.environ[name]`, which raise unless they are given. Any fallback takes its place."""
ANY_KEY: Final = object()
"""The cell of a container that stands for any number of further items."""


@dataclass(frozen=True)
class Const(Value):
    value: Hashable


NONE: Final = Const(None)


@dataclass(frozen=True)
class Either(Value):
    options: tuple[Value, ...]


@dataclass(frozen=True)
class External(Value):
    """Something in code that is not read, known by its dotted name."""

    name: str


@dataclass(eq=False)
class Member(Value):
    """An attribute that the script does not define."""

    owner: Value
    name: str


@dataclass(eq=False)
class Container(Value):
    """A dict, or a list, tuple or set with its positions as keys."""

    cells: Cells
    is_mapping: bool = False

    @property
    def is_exact(self) -> bool:
        return ANY_KEY not in self.cells

    def elements(self) -> list[Value]:
        return list(self.cells.values())


@dataclass(eq=False)
class Lazy(Value):
    """An iterator that does nothing until an item is asked for."""

    produce: Callable[[], Container]
    is_generator: bool = False


@dataclass(eq=False)
class Deferred(Value):
    """An imported name whose module is read only if the name is used."""

    load: Callable[[], Value]


@dataclass(frozen=True)
class Arguments:
    positional: Sequence[Value] = ()
    keywords: dict[str, Value] = field(default_factory=dict)
    is_open: bool = False
    """Whether a `**mapping` that is not known may hold further keywords."""

    def get(self, position: int | None, name: str = "", default: Value = UNKNOWN) -> Value:
        if position is not None and position < len(self.positional):
            return self.positional[position]
        return self.keywords.get(name, default)

    def all(self) -> list[Value]:
        return [*self.positional, *self.keywords.values()]

    def after(self, first: Value) -> "Arguments":
        return Arguments([first, *self.positional], self.keywords, self.is_open)

    def without_first(self) -> "Arguments":
        return Arguments(self.positional[1:], self.keywords, self.is_open)


@dataclass(eq=False)
class Function(Value):
    run: Callable[[Arguments], Value]
    binding: str = "method"
    """What it is as an attribute of a class: "method", "staticmethod", "classmethod" or "property"."""


@dataclass(eq=False)
class Class(Value):
    cells: Cells
    ancestors: list[Value]
    fields: list[str]
    """The annotated names, which a dataclass or a named tuple takes as its arguments."""

    def lineage(self) -> list[Value]:
        return [self, *self.ancestors]


@dataclass(eq=False)
class Instance(Value):
    """An object, a module that was read, or whatever an unknown function returned."""

    maker: Value
    cells: Cells = field(default_factory=dict)
    held: list[Value] = field(default_factory=list)
    """What was handed to code that is not read, which may keep it and use it later."""
    is_loader: bool = False


@dataclass(eq=False)
class Super(Value):
    receiver: Value
    ancestors: Sequence[Value]


def options(value: Value) -> tuple[Value, ...]:
    return value.options if isinstance(value, Either) else (value,)


def either(values: Iterable[Value]) -> Value:
    distinct = list(dict.fromkeys(option for value in values for option in options(value)))
    if len(distinct) > 1 and IF_GIVEN in distinct:
        distinct.remove(IF_GIVEN)
    if len(distinct) > _MOST_OPTIONS:
        distinct.sort(key=lambda option: not (isinstance(option, Instance) and option.is_loader))
        distinct = list(dict.fromkeys([*distinct[: _MOST_OPTIONS - 1], UNKNOWN]))
    if len(distinct) > 1:
        return Either(tuple(distinct))
    return distinct[0] if distinct else UNKNOWN


def loaded(value: Value) -> Value:
    return either(each.load() if isinstance(each, Deferred) else each for each in options(value))


def many(item: Value = UNKNOWN) -> Container:
    """Any number of such items."""
    return Container({ANY_KEY: item})


def sequence(items: Iterable[Value]) -> Container:
    cells: Cells = dict(enumerate(items))
    return Container(cells) if len(cells) <= _MOST_ITEMS else many(either(cells.values()))


def concatenate(parts: Sequence[Container]) -> Container:
    items = [item for part in parts for item in part.elements()]
    return sequence(items) if all(part.is_exact for part in parts) else many(either(items))


def key_of(value: Value) -> Hashable:
    return value.value if isinstance(value, Const) else ANY_KEY


def value_of(key: Hashable) -> Value:
    return UNKNOWN if key is ANY_KEY else Const(key)


def text_of(value: Value) -> str:
    """The string that it is, or an empty one."""
    return value.value if isinstance(value, Const) and isinstance(value.value, str) else ""


def may_be_number(value: Value) -> bool:
    return any(isinstance(each, Const) and type(each.value) in (int, float) for each in options(value))


def makers_of(value: Value) -> list[Value]:
    """The class of an instance with its ancestors, or the function that returned it."""
    if not isinstance(value, Instance):
        return []
    return value.maker.lineage() if isinstance(value.maker, Class) else [value.maker]


def last_name(value: Value) -> str:
    """`DataLoader` for `torch.utils.data.DataLoader`, and `fit` for `trainer.fit`."""
    return value.name.rpartition(".")[2] if isinstance(value, External | Member) else ""
