"""What the builtins, the containers and the rest of the standard library do to stand-ins."""

import builtins
import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from memsafe._tools.guard.folding import fold, truth
from memsafe._tools.guard.objects import (
    attribute,
    call,
    contents,
    item,
    iterator,
    own_attribute,
    set_attribute,
    set_item,
)
from memsafe._tools.guard.values import (
    ANY_KEY,
    NONE,
    UNKNOWN,
    Arguments,
    Class,
    Const,
    Container,
    Function,
    Instance,
    Lazy,
    Super,
    Value,
    concatenate,
    either,
    key_of,
    last_name,
    many,
    options,
    sequence,
    text_of,
    value_of,
)
from memsafe._tools.guard.world import World

_FOLDED: dict[str, Callable[..., Any]] = {
    "int": int,
    "float": float,
    "str": str,
    "abs": abs,
    "round": lambda number: round(number),
    "math.ceil": math.ceil,
    "math.floor": math.floor,
    "numpy.clip": lambda number, least, most: min(max(number, least), most),
}
_TEXT_METHODS = {
    *("startswith", "endswith", "find", "__eq__", "lower", "upper", "casefold"),
    *("strip", "lstrip", "rstrip", "removeprefix", "removesuffix", "replace"),
}


def call_function(world: World, name: str, arguments: Arguments) -> Value | None:
    """None if the function is not one of these."""
    first, second = arguments.get(0), arguments.get(1)
    match name.removeprefix("builtins."):
        case folded if folded in _FOLDED:
            return fold(_FOLDED[folded], arguments.positional)
        case "bool":
            return UNKNOWN if truth(first) is None else Const(truth(first))
        case "min" | "max" as which:
            values = contents(world, first).elements() if len(arguments.positional) == 1 else arguments.positional
            if key := arguments.keywords.get("key"):
                call(world, key, Arguments([either(values)]))
                return either(values)
            if which == "min" and Const(0) in values:
                return Const(0)  # No count of workers or CPUs is less.
            return fold(lambda *numbers: (min if which == "min" else max)(numbers), values)
        case "range":
            limit = key_of(first) if len(arguments.positional) == 1 else None
            return sequence(map(Const, range(limit))) if isinstance(limit, int) and limit < 2 else many()
        case "list" | "tuple" | "set" | "frozenset" | "collections.deque":
            return contents(world, first) if arguments.positional else sequence([])
        case "sorted" | "reversed":
            element = either(contents(world, first).elements())
            call(world, arguments.get(None, "key"), Arguments([element]))
            return many(element)
        case "re.match" | "re.fullmatch" | "re.search" as which if second == world.script.find("__name__"):
            return fold(partial(_is_match, which), [first, second])
        case "any" | "all" as which:
            items, decisive = contents(world, first), which == "any"
            return Const(decisive) if items.is_exact and decisive in map(truth, items.elements()) else UNKNOWN
        case "isinstance" if isinstance(first, Instance) and first.is_loader:
            kinds = second.elements() if isinstance(second, Container) else [second]
            return Const(False) if all(hasattr(builtins, last_name(kind)) for kind in kinds) else UNKNOWN
        case "sum" | "collections.Counter" | "numpy.fromiter" | "pandas.DataFrame":
            contents(world, first)
            return UNKNOWN
        case "functools.reduce":
            contents(world, second)
            return UNKNOWN
        case "dict" | "collections.OrderedDict":
            return _update(world, Container({}, is_mapping=True), arguments)
        case "collections.defaultdict":
            return Container({ANY_KEY: call(world, first)}, is_mapping=True)
        case "collections.namedtuple":
            fields = text_of(second).replace(",", " ").split() or map(text_of, contents(world, second).elements())
            return Class({}, [], list(fields))
        case "getattr":
            return either(_getattr(world, first, name, arguments.positional[2:]) for name in options(second))
        case "setattr":
            set_attribute(world, first, text_of(second), arguments.get(2))
            return NONE
        case "vars" | "dataclasses.asdict" if arguments.positional:
            return _attributes(first)
        case "globals" | "locals" | "vars" as which:
            return Container((world.scope.module() if which == "globals" else world.scope).cells, is_mapping=True)
        case "super":
            return _super(world)
        case "functools.partial":
            return _partial(world, first, arguments.without_first())
        case "dataclasses.field" | "pydantic.Field" | "attrs.field" | "attr.ib":
            factory = arguments.keywords.get("default_factory")
            return call(world, factory) if factory else arguments.get(0, "default")
        case "dataclasses.replace" if isinstance(first, Instance):
            return Instance(first.maker, {**first.cells, **dict(arguments.keywords.items())})
        case "copy.copy" | "copy.deepcopy":
            return _copy(first)
        case "typing.cast":
            return second
        case "os.getenv":
            return call_container_method(world, world.environment, "get", arguments)
        case "staticmethod" | "classmethod" | "property" as binding if isinstance(first, Function):
            return Function(first.run, binding)
    return _iterate(world, name, arguments) or world.fact(f"{name}()") or (UNKNOWN if hasattr(builtins, name) else None)


def _iterate(world: World, name: str, arguments: Arguments) -> Value | None:
    """The functions that make iterators. Most call `iter` at once, and that alone starts a loader's workers."""
    first = arguments.get(0, "iterable")
    match name.removeprefix("itertools."):
        case "iter":
            return iterator(world, first)
        case "next":
            return either(contents(world, first).elements())
        case "enumerate":
            source = iterator(world, first)
            return Lazy(lambda: _each(contents(world, source), lambda element: sequence([UNKNOWN, element])))
        case "zip" | "zip_longest":
            sources = [iterator(world, each) for each in arguments.positional]
            return Lazy(lambda: _zip([contents(world, each) for each in sources]))
        case "map":
            rows = _iterate(world, "zip", arguments.without_first()) or UNKNOWN
            return Lazy(lambda: _each(contents(world, rows), lambda row: _apply(world, first, row)))
        case "filter" | "filterfalse" | "takewhile" | "dropwhile" | "starmap":
            source = iterator(world, arguments.get(1))
            return Lazy(lambda: many(either(contents(world, source).elements())))
        case "cycle" | "islice":
            source = iterator(world, first)
            return Lazy(lambda: many(either(contents(world, source).elements())))
        case "tee" | "pairwise" | "batched" | "accumulate" | "groupby" if name.startswith("itertools."):
            source = iterator(world, first)
            return Lazy(lambda: _each(contents(world, source), lambda _: UNKNOWN))
        case "product" if name.startswith("itertools."):
            return many(sequence(either(contents(world, each).elements()) for each in arguments.positional))
        case "repeat" if name.startswith("itertools."):
            return many(first)
        case "chain":
            return Lazy(lambda: concatenate([contents(world, each) for each in arguments.positional]))
        case "chain.from_iterable":
            return Lazy(
                lambda: concatenate([many(), *(contents(world, each) for each in contents(world, first).elements())])
            )
    return None


def _is_match(function: str, pattern: str, text: str) -> bool:
    try:
        return bool(getattr(re, function.removeprefix("re."))(pattern, text))
    except re.error as error:
        raise ValueError(pattern) from error


def _apply(world: World, function: Value, row: Value) -> Value:
    return call(world, function, Arguments(contents(world, row).elements()))


def _each(items: Container, change: Callable[[Value], Value]) -> Container:
    return Container({key: change(element) for key, element in items.cells.items()})


def _zip(columns: list[Container]) -> Container:
    if all(column.is_exact for column in columns):
        return sequence(map(sequence, zip(*(column.elements() for column in columns), strict=False)))
    return many(sequence(either(column.elements()) for column in columns))


def _getattr(world: World, owner: Value, name: Value, default: Sequence[Value]) -> Value:
    if not text_of(name):
        return UNKNOWN
    found = own_attribute(world, owner, text_of(name))
    if found or not default:
        return found or attribute(world, owner, text_of(name))
    maker = owner.maker if isinstance(owner, Instance) else owner
    is_fully_known = isinstance(maker, Class) or last_name(maker).endswith("Namespace")
    return default[0] if is_fully_known else either([default[0], UNKNOWN])


def _attributes(owner: Value) -> Value:
    if not isinstance(owner, Instance):
        return UNKNOWN
    if isinstance(owner.maker, Class) and owner.maker.fields:
        defaults = {key: value for key, value in owner.maker.cells.items() if key in owner.maker.fields}
        return Container(defaults | owner.cells, is_mapping=True)
    return Container(owner.cells, is_mapping=True)


def _super(world: World) -> Value:
    for scope in world.scope.chain():
        if scope.parent and (owner := scope.parent.owner):
            maker = scope.receiver.maker if isinstance(scope.receiver, Instance) else scope.receiver
            lineage = maker.lineage() if isinstance(maker, Class) and owner in maker.lineage() else owner.lineage()
            return Super(scope.receiver, lineage[lineage.index(owner) + 1 :])
    return UNKNOWN


def _partial(world: World, function: Value, given: Arguments) -> Function:
    def run(more: Arguments) -> Value:
        positional, keywords = [*given.positional, *more.positional], given.keywords | more.keywords
        return call(world, function, Arguments(positional, keywords, given.is_open or more.is_open))

    return Function(run, "staticmethod")


def _copy(value: Value) -> Value:
    if isinstance(value, Instance):
        return Instance(value.maker, dict(value.cells), value.held, value.is_loader)
    return Container(dict(value.cells), value.is_mapping) if isinstance(value, Container) else value


def _update(world: World, mapping: Container, arguments: Arguments) -> Container:
    for source in options(arguments.positional[0]) if arguments.positional else ():
        if isinstance(source, Container) and source.is_mapping:
            pairs = [(value_of(key), value) for key, value in source.cells.items()]
        else:
            rows = contents(world, source).elements()
            pairs = [(item(world, row, Const(0)), item(world, row, Const(1))) for row in rows]
        for key, value in pairs:
            set_item(world, mapping, key, value)
    for name, value in arguments.keywords.items():
        set_item(world, mapping, Const(name), value)
    if arguments.is_open:
        set_item(world, mapping, UNKNOWN, UNKNOWN)
    return mapping


def call_text_method(owner: Const, name: str, arguments: Arguments) -> Value:
    if name not in _TEXT_METHODS:
        return UNKNOWN
    return fold(lambda text, *rest: getattr(text, name)(*rest), [owner, *arguments.positional])


def call_container_method(world: World, owner: Container, name: str, arguments: Arguments) -> Value:
    first = arguments.get(0)
    match name, owner.is_mapping:
        case "copy", _:
            return _copy(owner)
        case "get" | "pop" | "setdefault", True:
            key, default = key_of(first), arguments.get(1, "default", NONE)
            found = item(world, owner, first)
            if key is ANY_KEY or key not in owner.cells:
                found = default if owner.is_exact and key is not ANY_KEY else either([found, default])
            if name != "get" and key is not ANY_KEY:
                world.write(owner.cells, key, found if name == "setdefault" else None)
            return found
        case "keys", True:
            return contents(world, owner)
        case "values", True:
            return concatenate([owner])
        case "items", True:
            pairs = [sequence([value_of(key), value]) for key, value in owner.cells.items()]
            return sequence(pairs) if owner.is_exact else many(either(pairs))
        case "update", True:
            _update(world, owner, arguments)
        case "append" | "add", False:
            set_item(world, owner, Const(len(owner.cells)) if owner.is_exact else UNKNOWN, first)
        case "extend" | "update", False:
            set_item(world, owner, UNKNOWN, either(contents(world, first).elements()))
        case "insert" | "appendleft", False:
            set_item(world, owner, UNKNOWN, either(arguments.positional[-1:]))
        case "pop" | "popleft", False:
            return either(owner.elements())
    return UNKNOWN
