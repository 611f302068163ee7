"""What stand-ins do when a script reads their attributes, indexes them, calls them or iterates over them."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from memsafe._tools.guard.values import (
    ANY_KEY,
    IF_GIVEN,
    NONE,
    UNKNOWN,
    Arguments,
    Class,
    Const,
    Container,
    External,
    Function,
    Instance,
    Lazy,
    Member,
    Super,
    Value,
    either,
    key_of,
    loaded,
    many,
    options,
    sequence,
    value_of,
)
from memsafe._tools.guard.world import World

NO_ARGUMENTS = Arguments()
_LONGEST_NAME = 200


def for_each(world: World, value: Value, action: Callable[[Value], Value]) -> Value:
    """Acts on each thing that the value may be."""
    choices = options(value)
    if len(choices) == 1:
        return action(value)
    return either(world.branch([partial(action, choice) for choice in choices]))


def attribute(world: World, owner: Value, name: str) -> Value:
    return either(own_attribute(world, each, name) or _foreign_attribute(world, each, name) for each in options(owner))


def own_attribute(world: World, owner: Value, name: str) -> Value | None:
    """An attribute that the script defines."""
    match owner:
        case Instance() if name in owner.cells:
            return loaded(owner.cells[name])
        case Instance() if name == "__dict__":
            return Container(owner.cells, is_mapping=True)
        case Instance(maker=Class() as maker):
            return maker if name == "__class__" else _inherited(world, owner, maker.lineage(), name)
        case Container(is_mapping=True) if name in owner.cells and not hasattr(dict, name):
            return owner.cells[name]  # A section of an EasyDict or an OmegaConf.
        case Class():
            return _inherited(world, owner, owner.lineage(), name)
        case Super():
            return _inherited(world, owner.receiver, owner.ancestors, name)
    return None


def _foreign_attribute(world: World, owner: Value, name: str) -> Value:
    if isinstance(owner, External) and len(owner.name) < _LONGEST_NAME:
        dotted = f"{owner.name}.{name}"
        return Const(False) if name == "TYPE_CHECKING" else world.fact(dotted) or External(dotted)
    if isinstance(owner, Const) and name == "value":  # A member of an enumeration is read as its value.
        return owner
    return Member(owner.receiver if isinstance(owner, Super) else owner, name)


def _inherited(world: World, receiver: Value, classes: Sequence[Value], name: str) -> Value | None:
    for each in classes:
        if isinstance(each, Class) and name in each.cells:
            return either(_bind(world, receiver, found) for found in options(each.cells[name]))
    return None


def _bind(world: World, receiver: Value, found: Value) -> Value:
    if not isinstance(found, Function) or found.binding == "staticmethod":
        return found
    if found.binding == "classmethod":
        receiver = receiver.maker if isinstance(receiver, Instance) else receiver
    elif isinstance(receiver, Class):
        return found
    elif found.binding == "property":
        return call(world, found, Arguments([receiver]))
    return Function(lambda arguments: found.run(arguments.after(receiver)), "staticmethod")


def set_attribute(world: World, owner: Value, name: str, value: Value) -> None:
    for each in options(owner):
        if isinstance(each, Instance | Class):
            world.write(each.cells, name, value)


def item(world: World, whole: Value, index: Value) -> Value:
    return either(_item(world, each, key) for each in options(whole) for key in options(index))


def _item(world: World, whole: Value, index: Value) -> Value:
    key = key_of(index)
    if isinstance(whole, Container):
        if isinstance(key, int) and key < 0 and not whole.is_mapping:
            key += len(whole.cells)
        if key is not ANY_KEY and key in whole.cells:
            return whole.cells[key]
        if whole is world.environment:
            return IF_GIVEN
        return either(whole.elements()) if key is ANY_KEY or not whole.is_mapping else whole.cells.get(ANY_KEY, UNKNOWN)
    if isinstance(whole, Instance):
        if method := own_attribute(world, whole, "__getitem__"):
            return call(world, method, Arguments([index]))
        return whole.cells.get(key) or Instance(UNKNOWN, held=[whole])
    if whole == External("sys.argv") and key != 0:
        return IF_GIVEN
    if whole == External("sys.modules"):
        return Instance(UNKNOWN, world.script.cells) if index == world.script.find("__name__") else UNKNOWN
    return whole if isinstance(whole, Class | External) else UNKNOWN  # As in `DataLoader[int]`.


def set_item(world: World, whole: Value, index: Value, value: Value) -> None:
    for each in options(whole):
        if isinstance(each, Container | Instance):
            key = key_of(index)
            world.write(each.cells, key, either([each.cells.get(key, value), value]) if key is ANY_KEY else value)


def call(world: World, callee: Value, arguments: Arguments = NO_ARGUMENTS) -> Value:
    return for_each(world, callee, lambda each: _call(world, each, arguments))


def _call(world: World, callee: Value, arguments: Arguments) -> Value:
    match callee:
        case Function():
            return callee.run(arguments) if world.step() else UNKNOWN
        case Class():
            return _instantiate(world, callee, arguments)
        case Instance(maker=Class()):
            method = own_attribute(world, callee, "__call__") or own_attribute(world, callee, "forward")
            return call(world, method, arguments) if method and world.step() else UNKNOWN
        case Instance(held=[Function() as wrapped]):  # As `torch.compile(train)` gives.
            return call(world, wrapped, arguments)
    return world.call_library(world, callee, arguments)


def _instantiate(world: World, maker: Class, arguments: Arguments) -> Value:
    instance = Instance(maker)
    if initialiser := own_attribute(world, instance, "__init__"):
        call(world, initialiser, arguments)
        return instance
    instance.cells.update(zip(maker.fields, arguments.positional, strict=False))
    call(world, Member(instance, "__init__"), arguments)
    if finisher := own_attribute(world, instance, "__post_init__"):
        call(world, finisher)
    return instance


def iterator(world: World, value: Value) -> Value:
    """What `iter` gives. This is where a loader starts its workers."""
    return for_each(world, value, partial(_iterator, world))


def _iterator(world: World, value: Value) -> Value:
    if not isinstance(value, Instance):
        return value
    if method := own_attribute(world, value, "__iter__"):
        return call(world, method)
    if value.is_loader:
        start_loader(world, value)
        return Lazy(partial(_read_dataset, world, value))
    return value


def contents(world: World, value: Value) -> Container:
    """Iterates to the end, and gives the items."""
    parts = [_drain(world, each) for each in options(iterator(world, value))]
    if len(parts) == 1:
        return parts[0]
    if all(part.cells.keys() == parts[0].cells.keys() for part in parts):
        return Container({key: either(part.cells[key] for part in parts) for key in parts[0].cells})
    return many(either(element for part in parts for element in part.elements()))


def _drain(world: World, value: Value) -> Container:
    match value:
        case Container(is_mapping=True):
            return sequence(map(value_of, value.cells)) if value.is_exact else many()
        case Container():
            return Container(dict(value.cells))
        case Lazy() if world.step():
            return value.produce()
        case Instance():
            if method := own_attribute(world, value, "__next__"):
                return many(call(world, method))
            if isinstance(value.maker, Class) and value.maker.fields:  # A named tuple.
                return sequence(attribute(world, value, name) for name in value.maker.fields)
            start_loaders(world, [value])  # Another library's wrapper, such as a prefetcher.
    return many()


def start_loader(world: World, loader: Instance) -> None:
    counts = [each for each in options(loader.cells.get("num_workers", NONE)) if each not in (Const(0), NONE)]
    if counts:
        known = [each.value for each in counts if isinstance(each, Const)]
        what = f"loader workers (num_workers={known[0]!r})" if known else "loader workers"
        world.start(what, start_method(loader.cells.get("multiprocessing_context", NONE)), is_certain=bool(known))


def _read_dataset(world: World, loader: Instance) -> Container:
    """Without workers, the dataset's code runs in this process, and it may iterate over a loader of its own."""
    dataset = loader.cells.get("dataset", UNKNOWN)
    if Const(0) in options(loader.cells.get("num_workers", NONE)):
        if own_attribute(world, dataset, "__iter__"):
            contents(world, dataset)
        elif method := own_attribute(world, dataset, "__getitem__"):
            call(world, method, Arguments([UNKNOWN]))
    return many()


def start_method(context: Value) -> Value:
    """The name of a multiprocessing context's start method."""
    return either(
        each.cells.get("start_method", each) if isinstance(each, Instance) else each for each in options(context)
    )


def start_loaders(world: World, values: Iterable[Value]) -> None:
    """What code that is not read does when it consumes these values."""
    for each in reachable(values):
        if isinstance(each, Lazy):
            contents(world, each)
        elif isinstance(each, Instance) and each.is_loader:
            start_loader(world, each)
            _read_dataset(world, each)


def reachable(values: Iterable[Value]) -> list[Value]:
    """The values, with all that their containers and other libraries' objects hold."""
    found: dict[Value, None] = {}
    waiting = list(values)
    while waiting:
        for each in options(waiting.pop()):
            if each not in found:
                found[each] = None
                waiting += each.elements() if isinstance(each, Container) else []
                waiting += each.held if isinstance(each, Instance) else []
    return list(found)
