"""Which global names a script's statements read and change, and which of them its workers need."""

import ast
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

Function = ast.FunctionDef | ast.AsyncFunctionDef
Definition = Function | ast.ClassDef
Import = ast.Import | ast.ImportFrom

IMPORT_PATH = "sys.path"
"""Stands among the names for the folders that imports search."""
_CHANGING_METHODS = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "clear", "sort"}
_CLASS_MAKERS = {"namedtuple", "NamedTuple", "make_dataclass", "Enum", "IntEnum", "type"}
# Workers get their objects by unpickling, and a model's step runs in the loop.
_NOT_RUN_BY_WORKERS = {"__init__", "__post_init__", "training_step", "validation_step", "test_step"}


@dataclass
class Usage:
    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    """Bound, deleted or changed in place."""
    receivers: set[str] = field(default_factory=set)
    """Had a method called for its effect, as in `scaler.fit(x)`. That is a change, unless the name is a module's."""
    handed: set[tuple[str, int | str, str]] = field(default_factory=set)
    """Passed to a function: its name, the position or keyword, and the name that was passed."""

    def without(self, names: set[str]) -> "Usage":
        handed = {each for each in self.handed if each[2] not in names}
        return Usage(self.reads - names, self.writes - names, self.receivers - names, handed)

    def add(self, other: "Usage") -> None:
        self.reads |= other.reads
        self.writes |= other.writes
        self.receivers |= other.receivers
        self.handed |= other.handed


class Names:
    def __init__(self, tree: ast.Module, neighbours: Collection[str]) -> None:
        """`neighbours` are the modules beside the script."""
        self._tree = tree
        self.imported = {name for node in ast.walk(tree) if isinstance(node, ast.alias) for name in _bound_by(node)}
        self.from_neighbours = set(_imported_from(tree, neighbours))
        self._aliases = list(_aliases(tree))
        self._bodies: dict[str, Usage] = {}
        self._methods: dict[str, Usage] = {}
        self._changed_parameters = {("setattr", 0), *_changed_parameters(tree)}
        self._definitions = [node for node in _executed(tree) if isinstance(node, Definition)]
        for node in self._definitions:
            self._bodies.setdefault(node.name, Usage()).add(_when_called(node))
            for method in node.body if isinstance(node, ast.ClassDef) else []:
                if isinstance(method, Function):
                    self._methods.setdefault(method.name, Usage()).add(_when_called(method))

    def used_by(self, statement: ast.stmt) -> Usage:
        """What running it uses, with the functions, classes and methods that it names."""
        usage = _when_run(statement)
        for node in _executed(statement):
            if isinstance(node, ast.Attribute) and node.attr in self._methods:
                usage.add(self._methods[node.attr])
        self._with_callees(usage)
        passed = {name for function, place, name in usage.handed if (function, place) in self._changed_parameters}
        writes = usage.writes | ((usage.receivers | passed) - self.imported)
        changed = writes - {name for node in _executed(statement) for name in _bound_by(node)}
        for alias, original in reversed(self._aliases):
            if alias in changed and original not in self.imported:
                changed.add(original)
        return Usage(usage.reads, writes | changed)

    def needed_by_workers(self) -> set[str]:
        """Any class may be sent to a worker, and so may any function that is handed over instead of called.

        The modules beside the script may hold datasets too, which read what the script sets there.
        """
        usage = Usage({IMPORT_PATH, *self.from_neighbours, *_classes_made_by_calls(self._tree)})
        classes = [node for node in self._definitions if isinstance(node, ast.ClassDef)]
        for method in (each for node in classes for each in node.body if isinstance(each, Function)):
            if method.name not in _NOT_RUN_BY_WORKERS:
                usage.add(_when_called(method))
        called = {node.func for node in ast.walk(self._tree) if isinstance(node, ast.Call)}
        mentioned = {node.id for node in ast.walk(self._tree) if isinstance(node, ast.Name) and node not in called}
        usage.reads |= mentioned & {node.name for node in self._definitions if isinstance(node, Function)}
        return self._with_callees(usage).reads | {node.name for node in classes}

    def _with_callees(self, usage: Usage) -> Usage:
        followed: set[str] = set()
        while waiting := (usage.reads & self._bodies.keys()) - followed:
            followed |= waiting
            for name in waiting:
                usage.add(self._bodies[name])
        return usage


def _executed(root: ast.AST, *, into_classes: bool = False) -> Iterator[ast.AST]:
    """The nodes that run with this one, so not the bodies of the functions that it defines."""
    waiting = [root]
    while waiting:
        yield (node := waiting.pop())
        is_closed = isinstance(node, Function) or (isinstance(node, ast.ClassDef) and not into_classes)
        body = set(node.body if is_closed and isinstance(node, Definition) else [])
        waiting += (child for child in ast.iter_child_nodes(node) if child not in body)


def _imported_from(tree: ast.Module, modules: Collection[str]) -> Iterator[str]:
    for node in _executed(tree):
        if isinstance(node, Import):
            for alias in node.names:
                origin = alias.name if isinstance(node, ast.Import) else node.module or alias.name
                yield from _bound_by(alias) if origin.partition(".")[0] in modules else ()


def _aliases(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """The two names of each `part = whole.part` or `same = whole`, in the script's order."""
    for statement in tree.body:
        for node in _executed(statement):
            match node:
                case ast.Assign(targets=[ast.Name(id=alias)]):
                    yield from ((alias, original) for original in _root(node.value))


def _classes_made_by_calls(tree: ast.Module) -> Iterator[str]:
    for node in _executed(tree):
        match node:
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Call(args=[_, _, *_]) as made):
                if called_name(made) in _CLASS_MAKERS:
                    yield name


def called_name(call: ast.Call) -> str:
    match call.func:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
    return ""


def _when_run(statement: ast.stmt) -> Usage:
    usage, loop_variables = Usage(), set()
    for node in _executed(statement, into_classes=True):
        usage.add(_use(node))
        if isinstance(node, ast.comprehension):
            loop_variables |= {name for each in ast.walk(node.target) for name in _bound_by(each)}
    usage.writes |= {name for node in _executed(statement) for name in _bound_by(node)}
    return usage.without(loop_variables)


def _changed_parameters(tree: ast.Module) -> Iterator[tuple[str, int | str]]:
    """Each function's name, with the position and the keyword of each argument that it changes in place."""
    for function in (node for node in _executed(tree) if isinstance(node, Function)):
        uses = [_use(node) for node in ast.walk(function)]
        changed = {name for use in uses for name in use.writes | use.receivers}
        for position, parameter in enumerate(
            [*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs]
        ):
            if parameter.arg in changed:
                yield from ((function.name, position), (function.name, parameter.arg))


def _when_called(definition: Definition) -> Usage:
    if isinstance(definition, ast.ClassDef):
        usage = Usage({node.id for base in definition.bases for node in ast.walk(base) if isinstance(node, ast.Name)})
        for member in definition.body:
            usage.add(_when_called(member) if isinstance(member, Definition) else Usage())
        return usage
    usage = Usage()
    local = {node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)}
    declared: set[str] = set()
    for node in (each for statement in definition.body for each in _executed(statement)):
        usage.add(_use(node))
        local |= _bound_by(node)
        if isinstance(node, ast.Global):
            declared.update(node.names)
        elif isinstance(node, Definition):
            usage.add(_when_called(node))
    usage.writes |= declared & local
    return usage.without(local - declared)


def _use(node: ast.AST) -> Usage:
    """What one node reads, and what it changes in place."""
    match node:
        case ast.Name(ctx=ast.Load() | ast.Del()):
            return Usage(reads={node.id})
        case ast.AugAssign(target=ast.Name(id=name)):
            return Usage(reads={name})
        case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
            return Usage(writes=_root(node))
        case ast.Call(func=ast.Attribute(attr=method, value=owner)) if method in _CHANGING_METHODS:
            return Usage(writes=_root(owner))
        case ast.Call(func=ast.Attribute(attr="shuffle"), args=[ast.Name(id=name)]):
            return Usage(writes={name})
        case ast.Call(func=ast.Name(id=function)):
            passed: list[tuple[int | str, ast.expr]] = [(each.arg or "", each.value) for each in node.keywords]
            passed += enumerate(node.args)
            return Usage(handed={(function, place, name) for place, value in passed for name in _root(value)})
        case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner))):
            return Usage(receivers=_root(owner))
    return Usage()


def _root(node: ast.expr) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            if f"{node.value.id}.{node.attr}" == IMPORT_PATH:
                return {IMPORT_PATH}
            if node.attr in ("environ", "backends"):
                return set()  # Workers inherit the one, and `torch.backends` is for the model.
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _bound_by(node: ast.AST) -> set[str]:
    match node:
        case ast.Name(ctx=ast.Store() | ast.Del()):
            return {node.id}
        case ast.alias():
            return {node.asname or node.name.partition(".")[0]}
    name = getattr(node, "name", None)  # Of a definition, an `except ... as` or a pattern.
    return {name} if isinstance(name, str) else set()
