"""Decides which of a script's statements go under the guard.

Nothing is moved, so the main process runs exactly what it ran before. The only question is what a worker may skip:
everything from the first start of workers on, but for imports, definitions and the globals that workers read.
"""

import ast
import builtins
import re
from collections.abc import Collection
from dataclasses import dataclass

from memsafe._tools.guard.names import IMPORT_PATH, Definition, Import, Names, Usage, called_name

# A worker already has its start method, and setting it again raises.
_SETTER = re.compile(r"(?!set_start_method)(set[_A-Z]|register)")


class UnsafeError(Exception):
    """The guard cannot be added without changing what the script does. The message says why."""


@dataclass(eq=False)
class Block:
    """A top-level statement, with any that share a line with it."""

    statements: list[ast.stmt]
    usage: Usage
    first_line: int
    last_line: int

    @property
    def is_guarded(self) -> bool:
        first = self.statements[0]
        return isinstance(first, ast.If) and is_guard(first) and not first.orelse


def is_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and ast.unparse(statement.test) == "__name__ == '__main__'"


def runs_to_guard(tree: ast.Module, starting_lines: Collection[int], neighbours: Collection[str]) -> list[range]:
    """The lines to put under each new guard. `neighbours` are the modules beside the script."""
    names = Names(tree, neighbours)
    blocks = _blocks(tree, names)
    starters = [block for block in blocks if any(block.first_line <= n <= block.last_line for n in starting_lines)]
    for starter in starters:
        _check_starter(starter)
    later = blocks[blocks.index(starters[0]) :]
    kept = _kept(later, starters, names)
    for block in kept:
        _check_kept(block, blocks, starters, names)

    runs: list[range] = []
    skipped_names: set[str] = set()
    is_in_run = False
    for block in later:
        is_free = isinstance(block.statements[0], Definition) and not block.usage.reads & skipped_names
        is_skipped = block not in kept and not is_free
        skipped_names |= block.usage.writes if is_skipped else set()
        was_in_run, is_in_run = is_in_run, is_skipped and not block.is_guarded
        if is_in_run:
            runs.append(range(runs.pop().start if was_in_run else block.first_line, block.last_line + 1))
    return runs


def _blocks(tree: ast.Module, names: Names) -> list[Block]:
    blocks: list[Block] = []
    for statement in tree.body:
        first = min(node.lineno for node in [statement, *getattr(statement, "decorator_list", [])])
        if not blocks or blocks[-1].last_line < first:
            blocks.append(Block([], Usage(), first, first))
        blocks[-1].statements.append(statement)
        blocks[-1].usage.add(names.used_by(statement))
        blocks[-1].last_line = statement.end_lineno or first
    return blocks


def _check_starter(block: Block) -> None:
    if any(isinstance(statement, Import | Definition) for statement in block.statements):
        raise UnsafeError(f"line {block.first_line} starts workers in an import or a definition, which workers need")
    if is_guard(block.statements[0]):
        raise UnsafeError(f"the `else` of the guard on line {block.first_line} starts workers")


def _kept(later: list[Block], starters: list[Block], names: Names) -> list[Block]:
    """The blocks that workers must still run, with those that these depend on."""
    needed = names.needed_by_workers()
    kept = [block for block in later if block not in starters and _sets_up_modules(block, names)]
    while more := [each for each in later if each not in kept and not each.is_guarded and each.usage.writes & needed]:
        for block in more:
            if block in starters:
                name = min(block.usage.writes & needed)
                raise UnsafeError(
                    f"workers may need `{name}`, but line {block.first_line} sets it and also starts workers. "
                    "Pass it as an argument instead"
                )
        kept += more
        needed |= {name for block in more for name in block.usage.reads}
    return kept


def _sets_up_modules(block: Block, names: Names) -> bool:
    """An import, or a setting such as `ImageFile.LOAD_TRUNCATED_IMAGES = True` or `cv2.setNumThreads(0)`."""
    if all(isinstance(statement, Import) for statement in block.statements):
        return True
    is_setting = bool(block.usage.writes & names.imported) or all(map(_calls_a_setter, block.statements))
    return is_setting and block.usage.reads - set(dir(builtins)) <= names.imported


def _calls_a_setter(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Name() | ast.Attribute(value=ast.Name() | ast.Attribute())) as call):
            return bool(_SETTER.match(called_name(call)))
    return False


def _check_kept(block: Block, blocks: list[Block], starters: list[Block], names: Names) -> None:
    last_start = max(starter.first_line for starter in starters if starter.first_line < block.first_line)
    earlier = {name for each in blocks if each.first_line < last_start for name in each.usage.writes}
    is_import = isinstance(block.statements[0], Import)
    harmless = names.imported if is_import else names.imported - names.from_neighbours
    if changed := (block.usage.writes & earlier) - harmless - {IMPORT_PATH}:
        # A worker runs the whole script first, so it would see only the last value.
        raise UnsafeError(
            f"workers may need `{min(changed)}`, but line {block.first_line} changes it after some have started. "
            "Pass it as an argument instead"
        )
    inside = {name for each in blocks if each.is_guarded for name in each.usage.writes}
    outside = {name for each in blocks if not each.is_guarded for name in each.usage.writes}
    if missing := (block.usage.reads & inside) - outside:
        raise UnsafeError(f"workers may need line {block.first_line}, but `{min(missing)}` is set only under a guard")
