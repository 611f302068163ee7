"""Reading statements: control flow, definitions and imports."""

import ast
import contextlib
import enum
import re
from collections.abc import Callable, Sequence
from functools import partial

from memsafe._tools.guard import objects
from memsafe._tools.guard.expressions import Expressions
from memsafe._tools.guard.folding import operate, truth
from memsafe._tools.guard.functions import decorate, define
from memsafe._tools.guard.imports import Importer
from memsafe._tools.guard.values import (
    NONE,
    Arguments,
    Class,
    Const,
    Container,
    External,
    Lazy,
    Member,
    Value,
    either,
    options,
)
from memsafe._tools.guard.world import Scope, World

_EXITS = {External(name) for name in ("sys.exit", "os._exit", "exit", "quit")}
_NAMES_MAIN = re.compile(r"(?<![a-z])main(?![a-z])|MainProcess", re.IGNORECASE)


class Flow(enum.IntEnum):
    """How a statement ends. Of several ways, the lowest lets the most code run."""

    ONWARD = 0
    CONTINUE = 1
    BREAK = 2
    RETURN = 3
    ABORT = 4


def read_script(world: World, tree: ast.Module) -> None:
    reader = Statements(world, world.script)
    for statement in tree.body:
        world.begin_statement()
        with contextlib.suppress(RecursionError):  # A chain of a thousand operators is valid Python.
            if reader.execute(statement) is not Flow.ONWARD:
                return


def _after_test(test: ast.expr, flow: Flow) -> Flow:
    """A script that refuses its own defaults is run with other values. Only a guard stops every worker."""
    return Flow.ONWARD if flow is Flow.ABORT and not _NAMES_MAIN.search(ast.dump(test)) else flow


class Statements(Expressions):
    def block(self, statements: Sequence[ast.stmt]) -> Flow:
        for statement in statements:
            if (flow := self.execute(statement)) is not Flow.ONWARD:
                return flow
        return Flow.ONWARD

    def execute(self, node: ast.stmt) -> Flow:
        match node:
            case ast.Expr(value=ast.Call(func=ast.Name() | ast.Attribute(value=ast.Name()) as callee)):
                self.evaluate(node.value)
                return Flow.ABORT if self.evaluate(callee) in _EXITS else Flow.ONWARD
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self.assign(target, value)
            case ast.AnnAssign(value=ast.expr() as value_node):
                self.assign(node.target, self.evaluate(value_node))
            case ast.AugAssign():
                before = self.evaluate(node.target)
                is_extended = isinstance(before, Container) and isinstance(node.op, ast.Add)
                operand = self.contents(node.value) if is_extended else self.evaluate(node.value)
                self.assign(node.target, operate(node.op, before, operand))
            case ast.Delete(targets=[ast.Subscript() as entry]):
                if isinstance(whole := self.evaluate(entry.value), Container) and whole.is_mapping:
                    objects.call(self.world, Member(whole, "pop"), Arguments([self.evaluate(entry.slice)]))
            case ast.If():
                flow = self._choose(truth(self.evaluate(node.test)), node.body, partial(self.block, node.orelse))
                return _after_test(node.test, flow)
            case ast.Assert():
                return _after_test(node.test, Flow.ABORT if truth(self.evaluate(node.test)) is False else Flow.ONWARD)
            case ast.Match():
                return self._match(self.evaluate(node.subject), node.cases)
            case ast.For() | ast.AsyncFor():
                self.loop(self.contents(node.iter), partial(self._turn, node))
                self.world.maybe(partial(self.block, node.orelse))
            case ast.While():
                self.world.repeat(lambda: truth(self.evaluate(node.test)) is False or self.block(node.body))
                self.world.maybe(partial(self.block, node.orelse))
            case ast.With() | ast.AsyncWith():
                return self._with(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._name(node, define(self.world, node, self.scope, self.evaluate, partial(self._read_body, node)))
            case ast.ClassDef():
                self._name(node, self._class(node))
            case ast.Import() | ast.ImportFrom():
                self.world.visit(node, self.scope)
                for name, value in Importer(self.world, self.scope, self._read_module).names(node):
                    self.bind(name, value)
            case ast.Global():
                self.scope.outer_names.update(dict.fromkeys(node.names, self.scope.module()))
            case ast.Nonlocal():
                for scope in reversed(list(self.scope.chain())[1:]):
                    self.scope.outer_names.update({name: scope for name in node.names if name in scope.cells})
            case ast.Return():
                self.scope.returned.append(self.evaluate(node.value) if node.value else NONE)
                return Flow.RETURN
            case ast.Raise():
                self.evaluate_children(node)
                return Flow.ABORT
            case ast.Break():
                return Flow.BREAK
            case ast.Continue():
                return Flow.CONTINUE
            case _ if hasattr(node, "handlers"):  # `try`, with `except` or, from Python 3.11, `except*`.
                return self._try(ast.Try(**dict(ast.iter_fields(node))))
            case _:
                self.evaluate_children(node)
        return Flow.ONWARD

    def _any_of(self, arms: Sequence[Callable[[], Flow]]) -> Flow:
        return min(self.world.branch(arms, lost=lambda flow: self.scope.cells if flow >= Flow.RETURN else None))

    def _choose(self, condition: bool | None, body: Sequence[ast.stmt], otherwise: Callable[[], Flow]) -> Flow:
        if condition is None:
            return self._any_of([partial(self.block, body), otherwise])
        return self.block(body) if condition else otherwise()

    def _match(self, subject: Value, cases: Sequence[ast.match_case]) -> Flow:
        if not cases:
            return Flow.ONWARD
        case = cases[0]
        matches = self._matches(subject, case.pattern)
        if matches is not False and case.guard:
            allowed = truth(self.evaluate(case.guard))
            matches = matches if allowed else allowed
        return self._choose(matches, case.body, partial(self._match, subject, cases[1:]))

    def _matches(self, subject: Value, pattern: ast.pattern) -> bool | None:
        match pattern:
            case ast.MatchValue():
                return truth(operate(ast.Eq(), subject, self.evaluate(pattern.value)))
            case ast.MatchSingleton():
                return truth(operate(ast.Is(), subject, Const(pattern.value)))
            case ast.MatchOr():
                answers = {self._matches(subject, each) for each in pattern.patterns}
                return True if True in answers else None if None in answers else False
            case ast.MatchAs():
                if pattern.name:
                    self.bind(pattern.name, subject)
                return self._matches(subject, pattern.pattern) if pattern.pattern else True
        return None

    def _turn(self, node: ast.For | ast.AsyncFor, element: Value) -> bool:
        self.assign(node.target, element)
        return self.block(node.body) < Flow.BREAK

    def _try(self, node: ast.Try) -> Flow:
        flow = self.block(node.body)
        rest = partial(self.block, node.orelse) if flow is Flow.ONWARD else lambda: flow
        ending = self._any_of([rest, *(partial(self.block, handler.body) for handler in node.handlers)])
        return max(ending, self.block(node.finalbody))

    def _with(self, node: ast.With | ast.AsyncWith) -> Flow:
        for item in node.items:
            manager = self.evaluate(item.context_expr)
            self.world.visit(item.context_expr, self.scope)
            entered = objects.for_each(self.world, manager, self._enter)
            if item.optional_vars:
                self.assign(item.optional_vars, entered)
        flow = self.block(node.body)
        return Flow.ONWARD if flow is Flow.ABORT else flow  # The manager may swallow it.

    def _enter(self, manager: Value) -> Value:
        if isinstance(manager, Lazy) and manager.is_generator:  # Made by `contextmanager`.
            return either(manager.produce().elements())
        method = objects.own_attribute(self.world, manager, "__enter__")
        return objects.call(self.world, method) if method else manager

    def _read_body(self, node: ast.FunctionDef | ast.AsyncFunctionDef, local: Scope) -> None:
        if Statements(self.world, local).block(node.body) is Flow.ONWARD:
            local.returned.append(NONE)

    def _name(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, value: Value) -> None:
        for decorator_node in reversed(node.decorator_list):
            decorator = self.evaluate(decorator_node)
            self.world.visit(decorator_node, self.scope)
            value = decorate(self.world, decorator, value)
        self.bind(node.name, value)

    def _class(self, node: ast.ClassDef) -> Class:
        bases = [option for base in node.bases for option in options(self.evaluate(base))]
        lines = [each for base in bases for each in (base.lineage() if isinstance(base, Class) else [base])]
        ancestors = list(dict.fromkeys(reversed(lines)))[::-1]  # A shared base comes after all that derive from it.
        fields = [name for base in reversed(ancestors) if isinstance(base, Class) for name in base.fields]
        fields += [
            each.target.id
            for each in node.body
            if isinstance(each, ast.AnnAssign) and isinstance(each.target, ast.Name)
        ]
        made = Class({}, ancestors, list(dict.fromkeys(fields)))
        Statements(self.world, Scope(self.scope.path, self.scope, made.cells, owner=made)).block(node.body)
        return made

    def _read_module(self, scope: Scope, tree: ast.Module) -> None:
        Statements(self.world, scope).block(tree.body)
