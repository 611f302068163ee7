"""Adding the guard. Lines only gain indentation, so every other byte of the file stays as it was."""

import ast
import codecs
import io
import os
import re
import shutil
import tempfile
import tokenize
from pathlib import Path

from memsafe._tools.guard import sources
from memsafe._tools.guard.findings import GUARD, check_source
from memsafe._tools.guard.placement import UnsafeError, is_guard, runs_to_guard


def with_guard(source: sources.Source) -> sources.Source:
    """The script with its findings guarded. Raises `UnsafeError` if that could change what it does."""
    starting_lines = [finding.line for finding in check_source(source)]
    if not starting_lines:
        return source
    _refuse_if_imported(source.path)
    folder = source.path.parent
    neighbours = {path.stem for path in folder.glob("*.py")} | {path.parent.name for path in folder.glob("*/*.py")}
    try:
        fixed = sources.parse(source.path, _rewrite(source, runs_to_guard(source.tree, starting_lines, neighbours)))
        is_right = _meaning(fixed.tree) == _meaning(source.tree) and not check_source(fixed)
    except (sources.UnreadableError, RecursionError, SyntaxError, tokenize.TokenError):
        is_right = False
    if not is_right:
        raise UnsafeError("indenting the code would change its meaning, or would not guard all of it")
    return fixed


def save(source: sources.Source) -> None:
    """Replaces the file in one step, so that an interruption leaves the old one whole."""
    target = source.path.resolve()  # A link stays a link.
    if not os.access(target, os.W_OK):
        raise UnsafeError("the file is read-only")
    with tempfile.TemporaryDirectory(prefix=".memsafe-", dir=target.parent) as folder:
        draft = Path(folder, target.name)
        draft.write_bytes(source.content)
        shutil.copymode(target, draft)
        draft.replace(target)


def _refuse_if_imported(path: Path) -> None:
    """Whoever imports the script would lose the names that go under the guard."""
    if path.name == "__init__.py":
        raise UnsafeError("it is a package's __init__.py, so code under a guard would never run")
    name = re.escape(os.fsencode(path.stem))
    imports_it = re.compile(
        rb"^[ \t]*(from[ \t]+[\w.]*\b%b[ \t]+import|(from[ \t.]+)?import[ \t]+([\w. ]+,[ \t]*)*%b)\b" % (name, name),
        re.MULTILINE,
    )
    for sibling in sorted(path.parent.glob("*.py")):
        if sibling.name != path.name and sibling.is_file() and imports_it.search(sibling.read_bytes()):
            raise UnsafeError(f"{sibling.name} imports it, and would no longer get what goes under the guard")


def _rewrite(source: sources.Source, runs: list[range]) -> bytes:
    mark = codecs.BOM_UTF8 if source.content.startswith(codecs.BOM_UTF8) else b""
    lines = source.content.removeprefix(mark).splitlines(keepends=True)
    newline = lines[0][len(lines[0].rstrip(b"\r\n")) :] or b"\n"
    tokens = list(tokenize.generate_tokens(io.StringIO(source.text).readline))
    indent = next((token.string for token in tokens if token.type == tokenize.INDENT), "    ").encode()
    in_strings = _lines_inside_strings(tokens)
    comments = {token.start[0] for token in tokens if token.type == tokenize.COMMENT and token.start[1] == 0}
    for run in runs:
        first = run.start
        while first - 1 in comments and first > 3:  # The first two lines may name the interpreter and the encoding.
            first -= 1
        for number in range(first, run.stop):
            if number not in in_strings and lines[number - 1].strip():
                code = lines[number - 1].lstrip(b"\f")  # A form feed cancels the indentation before it.
                lines[number - 1] = lines[number - 1].removesuffix(code) + indent + code
        lines[first - 1] = GUARD.encode() + newline + lines[first - 1]
    return mark + b"".join(lines)


def _lines_inside_strings(tokens: list[tokenize.TokenInfo]) -> set[int]:
    inside: set[int] = set()
    opened: list[int] = []
    for token in tokens:
        kind = tokenize.tok_name[token.type]  # From Python 3.12 an f-string is several tokens.
        if kind == "STRING" or kind.endswith("STRING_START"):
            opened.append(token.start[0])
        if kind == "STRING" or kind.endswith("STRING_END"):
            inside.update(range(opened.pop() + 1, token.end[0] + 1))
    return inside


def _meaning(tree: ast.Module) -> list[str]:
    """What the main process runs."""
    bodies = (each.body if isinstance(each, ast.If) and is_guard(each) else [each] for each in tree.body)
    return [ast.dump(statement) for body in bodies for statement in body]
