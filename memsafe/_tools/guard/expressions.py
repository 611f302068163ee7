"""Reading expressions, and the targets that they are assigned to."""

import ast
from collections.abc import Callable, Sequence
from functools import cache, partial

from memsafe._tools.guard import objects
from memsafe._tools.guard.folding import fold, operate, truth
from memsafe._tools.guard.functions import define
from memsafe._tools.guard.values import (
    ANY_KEY,
    UNKNOWN,
    Arguments,
    Class,
    Const,
    Container,
    Instance,
    Lazy,
    Value,
    concatenate,
    either,
    key_of,
    many,
    options,
    sequence,
)
from memsafe._tools.guard.world import Scope, World

Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_MAIN = Const("__main__")


class Expressions:
    def __init__(self, world: World, scope: Scope) -> None:
        self.world, self.scope = world, scope

    def evaluate(self, node: ast.expr) -> Value:
        world = self.world
        world.step()
        match node:
            case ast.Constant():
                return Const(node.value)
            case ast.Name():
                return self.scope.find(node.id)
            case ast.Attribute():
                owner = self.evaluate(node.value)
                world.visit(node, self.scope)
                return objects.attribute(world, owner, node.attr)
            case ast.Call():
                callee, arguments = self.evaluate(node.func), self._arguments(node)
                world.visit(node, self.scope)
                return objects.call(world, callee, arguments)
            case ast.Subscript():
                return self._subscript(node)
            case ast.List() | ast.Tuple() | ast.Set():
                return concatenate([self._spread(element) for element in node.elts])
            case ast.Dict():
                return self._mapping(node.keys, node.values)
            case ast.BinOp():
                return operate(node.op, self.evaluate(node.left), self.evaluate(node.right))
            case ast.UnaryOp():
                return operate(node.op, self.evaluate(node.operand))
            case ast.Compare():
                return self._compare(node)
            case ast.BoolOp():
                return self._short_circuit(node)
            case ast.IfExp():
                known = truth(self.evaluate(node.test))
                if known is None:
                    return either(world.branch([partial(self.evaluate, arm) for arm in (node.body, node.orelse)]))
                return self.evaluate(node.body if known else node.orelse)
            case ast.NamedExpr():
                value = self.evaluate(node.value)
                self.assign(node.target, value)
                return value
            case ast.Lambda():
                return define(world, node, self.scope, self.evaluate, partial(self._read_lambda, node))
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                return self._comprehension(node)
            case ast.JoinedStr():
                return fold(lambda *parts: "".join(map(str, parts)), [self.evaluate(part) for part in node.values])
            case ast.Await() | ast.FormattedValue(format_spec=None, conversion=-1):
                return self.evaluate(node.value)
            case ast.Yield(value=ast.expr() as value_node):
                self.scope.yielded.append(self.evaluate(value_node))
            case ast.YieldFrom():
                self.scope.yielded += self.contents(node.value).elements()
            case _:
                self.evaluate_children(node)
        return UNKNOWN

    def evaluate_children(self, node: ast.AST) -> None:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr):
                self.evaluate(child)

    def contents(self, node: ast.expr) -> Container:
        value = self.evaluate(node)
        self.world.visit(node, self.scope)
        return objects.contents(self.world, value)

    def bind(self, name: str, value: Value) -> None:
        self.world.write(self.scope.outer_names.get(name, self.scope).cells, name, value)

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name():
                self.bind(target.id, value)
            case ast.Attribute():
                objects.set_attribute(self.world, self.evaluate(target.value), target.attr, value)
            case ast.Subscript():
                objects.set_item(self.world, self.evaluate(target.value), self.evaluate(target.slice), value)
            case ast.Tuple() | ast.List():
                self.world.visit(target, self.scope)
                self._unpack(target.elts, value)

    def _unpack(self, targets: Sequence[ast.expr], value: Value) -> None:
        if isinstance(value, Instance) and not value.is_loader and not isinstance(value.maker, Class):
            # Another library's function gave several things back, and any of them may wrap a loader that it was given.
            items = many(Lazy(lambda: objects.contents(self.world, value)))
        else:
            items = objects.contents(self.world, value)
        after_star = False
        for position, target in enumerate(targets):
            if isinstance(target, ast.Starred):
                after_star = True
                rest = items.elements()[position : len(items.cells) - (len(targets) - position - 1)]
                self.assign(target.value, sequence(rest) if items.is_exact else items)
            else:
                index = Const(position - len(targets) if after_star else position)
                self.assign(target, objects.item(self.world, items, index))

    def loop(self, items: Container, turn: Callable[[Value], bool]) -> None:
        """Reads a loop's body for its items. `turn` says whether to go on."""
        if not items.is_exact:
            self.world.repeat(lambda: turn(either(items.elements())))
            return
        elements = items.elements()
        for position, element in enumerate(elements):
            if not self.world.step():
                turn(either(elements[position:]))
                return
            if not turn(element):
                return

    def _spread(self, node: ast.expr) -> Container:
        return self.contents(node.value) if isinstance(node, ast.Starred) else sequence([self.evaluate(node)])

    def _mapping(self, keys: Sequence[ast.expr | None], values: Sequence[ast.expr]) -> Container:
        mapping = Container({}, is_mapping=True)
        for key, node in zip(keys, values, strict=True):
            if key:
                objects.set_item(self.world, mapping, self.evaluate(key), self.evaluate(node))
                continue
            sources = [
                each.cells if isinstance(each, Container) else many().cells for each in options(self.evaluate(node))
            ]
            for name in dict.fromkeys(name for source in sources for name in source):
                mapping.cells[name] = either(source[name] for source in sources if name in source)
        return mapping

    def _arguments(self, node: ast.Call) -> Arguments:
        positional = [element for argument in node.args for element in self._spread(argument).elements()]
        names = [ast.Constant(keyword.arg) if keyword.arg else None for keyword in node.keywords]
        mapping = self._mapping(names, [keyword.value for keyword in node.keywords])
        keywords = {name: value for name, value in mapping.cells.items() if isinstance(name, str)}
        return Arguments(positional, keywords, is_open=not mapping.is_exact)

    def _subscript(self, node: ast.Subscript) -> Value:
        whole = self.evaluate(node.value)
        if not isinstance(node.slice, ast.Slice):
            index = self.evaluate(node.slice)
            self.world.visit(node, self.scope)
            return objects.item(self.world, whole, index)
        parts = (node.slice.lower, node.slice.upper, node.slice.step)
        bounds = [self.evaluate(part) if part else Const(None) for part in parts]
        if not isinstance(whole, Container):
            return fold(lambda text, *limits: text[slice(*limits)], [whole, *bounds])
        lower, upper, step = map(key_of, bounds)
        if whole.is_exact and isinstance(lower, int | None) and isinstance(upper, int | None) and step is None:
            return sequence(whole.elements()[lower:upper])
        return many(either(whole.elements()))

    def _compare(self, node: ast.Compare) -> Value:
        left, answers = self.evaluate(node.left), set()
        for operation, comparator in zip(node.ops, node.comparators, strict=True):
            right = self.evaluate(comparator)
            if isinstance(operation, ast.In | ast.NotIn) and isinstance(right, Instance) and right.is_loader:
                self.world.visit(node, self.scope)
                objects.contents(self.world, right)
            answer = truth(operate(operation, left, right))
            if answer is None and isinstance(operation, ast.Eq | ast.NotEq) and _MAIN in (left, right):
                # Whatever is compared with that text is the script's name, however it was fetched.
                answer = truth(operate(operation, self.world.script.find("__name__"), _MAIN))
            answers.add(answer)
            left = right
        return Const(False) if False in answers else UNKNOWN if None in answers else Const(True)

    def _short_circuit(self, node: ast.BoolOp) -> Value:
        stops_at = isinstance(node.op, ast.Or)
        results: list[Value] = []
        for operand in node.values[:-1]:
            value = self.evaluate(operand)
            if truth(value) is stops_at:
                return either([*results, value])
            for option in options(value):
                if truth(option) is not (not stops_at):
                    # All that is known of what ends an `and` is that it is false.
                    results.append(option if stops_at else Const(False))
        return either([*results, self.evaluate(node.values[-1])])

    def _read_lambda(self, node: ast.Lambda, local: Scope) -> None:
        local.returned.append(Expressions(self.world, local).evaluate(node.body))

    def _comprehension(self, node: Comprehension) -> Value:
        # Python asks for the first iterator at once, even in a generator expression.
        first = node.generators[0].iter
        source = self.evaluate(first)
        self.world.visit(first, self.scope)
        source = objects.iterator(self.world, source)

        def produce() -> Container:
            result = Container({}, is_mapping=isinstance(node, ast.DictComp))
            local = Scope(self.scope.path, self.scope, dict(self.scope.cells) if self.scope.owner else {})
            Expressions(self.world, local)._generate(node, 0, objects.contents(self.world, source), result, True)
            return result

        def produce_later() -> Container:
            with self.world.frame(node):
                return produce()

        return Lazy(cache(produce_later)) if isinstance(node, ast.GeneratorExp) else produce()

    def _generate(self, node: Comprehension, level: int, items: Container, result: Container, is_exact: bool) -> None:
        clause = node.generators[level]

        def turn(element: Value) -> bool:
            self.assign(clause.target, element)
            answers = set()
            for condition in clause.ifs:
                answers.add(truth(self.evaluate(condition)))
                if False in answers:
                    return True
            is_still_exact = is_exact and items.is_exact and None not in answers
            if level + 1 < len(node.generators):
                self._generate(node, level + 1, self.contents(node.generators[level + 1].iter), result, is_still_exact)
            elif isinstance(node, ast.DictComp):
                objects.set_item(self.world, result, self.evaluate(node.key), self.evaluate(node.value))
            else:
                position = len(result.cells) if is_still_exact and result.is_exact else ANY_KEY
                objects.set_item(self.world, result, Const(position), self.evaluate(node.elt))
            return True

        self.loop(items, turn)
