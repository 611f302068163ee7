"""The script's own functions: their parameters, their decorators and their generators."""

import ast
import functools
from collections.abc import Callable

from memsafe._tools.guard.objects import call
from memsafe._tools.guard.values import (
    ANY_KEY,
    UNKNOWN,
    Arguments,
    Cells,
    Class,
    Const,
    Container,
    Function,
    Instance,
    Lazy,
    Member,
    Value,
    either,
    last_name,
    many,
    may_be_number,
    sequence,
)
from memsafe._tools.guard.world import Scope, World

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_BINDINGS = {
    "staticmethod": "staticmethod",
    "classmethod": "classmethod",
    "property": "property",
    "cached_property": "property",
}


def define(
    world: World, node: Definition, scope: Scope, evaluate: Callable[[ast.expr], Value], body: Callable[[Scope], object]
) -> Function:
    """`body` reads the function in a scope that holds its arguments, and leaves the results there."""
    parameters = node.args
    named = [*parameters.posonlyargs, *parameters.args]
    pairs = [
        *zip(named[len(named) - len(parameters.defaults) :], parameters.defaults, strict=True),
        *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
    ]
    defaults = {parameter.arg: evaluate(default) for parameter, default in pairs if default}

    def read(local: Scope) -> Scope:
        if world.may_enter(node):
            with world.frame(node):
                if world.is_last_entry(node):  # It stands for all deeper ones, so its counters may be anything.
                    counters = {name: value for name, value in local.cells.items() if may_be_number(value)}
                    local.cells.update({name: UNKNOWN for name, value in counters.items() if value != Const(0)})
                body(local)
        return local

    def run(arguments: Arguments) -> Value:
        local = Scope(scope.path, scope, _bind(parameters, defaults, arguments), receiver=arguments.get(0))
        if _is_generator(node):
            return Lazy(functools.cache(lambda: many(either(read(local).yielded))), is_generator=True)
        return either(read(local).returned)

    return Function(run)


def _bind(parameters: ast.arguments, defaults: dict[str, Value], arguments: Arguments) -> Cells:
    cells: Cells = {}
    keywords = dict(arguments.keywords)
    named = [*parameters.posonlyargs, *parameters.args]
    for parameter in [*named, *parameters.kwonlyargs]:
        default = defaults.get(parameter.arg, UNKNOWN)
        cells[parameter.arg] = keywords.pop(parameter.arg, either([default, UNKNOWN]) if arguments.is_open else default)
    cells.update(zip((parameter.arg for parameter in named), arguments.positional, strict=False))
    if parameters.vararg:
        cells[parameters.vararg.arg] = sequence(arguments.positional[len(named) :])
    if parameters.kwarg:
        rest: Cells = {ANY_KEY: UNKNOWN} if arguments.is_open else {}
        rest.update(keywords.items())
        cells[parameters.kwarg.arg] = Container(rest, is_mapping=True)
    return cells


@functools.lru_cache(maxsize=512)
def _is_generator(node: Definition) -> bool:
    waiting = list(ast.iter_child_nodes(node))
    while waiting:
        child = waiting.pop()
        if isinstance(child, ast.Yield | ast.YieldFrom):
            return True
        if not isinstance(child, Definition):
            waiting += ast.iter_child_nodes(child)
    return False


def decorate(world: World, decorator: Value, target: Value) -> Value:
    """Another library's decorator is taken to leave the function as it is."""
    if isinstance(decorator.maker if isinstance(decorator, Instance) else decorator, Class | Function):
        return call(world, decorator, Arguments([target]))
    name = last_name(decorator)
    if isinstance(decorator, Member) and name in ("setter", "deleter"):
        return decorator.owner
    if name in _BINDINGS and isinstance(target, Function):
        return Function(target.run, _BINDINGS[name])
    return target
