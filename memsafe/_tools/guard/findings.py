"""From a path to its findings."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from memsafe._tools.guard import sources
from memsafe._tools.guard.library import call_library
from memsafe._tools.guard.statements import read_script
from memsafe._tools.guard.values import Cells, Const
from memsafe._tools.guard.world import Platform, Scope, Start, World

GUARD = 'if __name__ == "__main__":'
_IGNORE = re.compile(r"#.*\bmemsafe:\s*ignore\b")
_PLATFORMS = (
    Platform("Windows", "win32", "nt", "Windows"),
    Platform("macOS", "darwin", "posix", "Darwin"),
    Platform("Linux from Python 3.14", "linux", "posix", "Linux"),
)


@dataclass(frozen=True)
class Finding:
    """A place that starts workers during import, or a file that could not be checked. Positions count from 1."""

    path: str
    line: int
    column: int
    message: str
    kind: Literal["missing_guard", "unreadable"] = "missing_guard"

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}: {self.message}"


def check_main_guard(path: str | os.PathLike[str]) -> list[Finding]:
    """Finds code that would start workers while a script is being imported, without running it.

    `path` is a script or a folder of them. A file that does not parse gives a finding of the kind "unreadable".
    """
    return [finding for script in sources.scripts_in(Path(path)) for finding in check_file(script)]


def check_file(path: Path) -> list[Finding]:
    try:
        return check_source(sources.read(path))
    except sources.UnreadableError as error:
        return [Finding(str(path), error.line, error.column, str(error), "unreadable")]
    except MemoryError:
        pass  # Leaving the handler frees the syntax tree.
    message = "cannot be checked: memory ran out. Raise the memory limit, or move its data to a file of another kind."
    return [Finding(str(path), 1, 1, message, "unreadable")]


def check_source(source: sources.Source) -> list[Finding]:
    if source.path.name == "__main__.py":
        return []  # Workers do not import a package's entry point.
    lines = source.text.split("\n")
    findings = []
    for line, by_platform in sorted(_starts_by_line(source).items()):
        if not _IGNORE.search(lines[line - 1]):
            start = next(iter(by_platform.values()))
            column = len(lines[line - 1].encode()[: start.site.col_offset].decode(errors="ignore")) + 1
            findings.append(Finding(str(source.path), line, column, _message(source, start, list(by_platform))))
    return findings


def _starts_by_line(source: sources.Source) -> dict[int, dict[str, Start]]:
    found: dict[int, dict[str, Start]] = {}
    starts: list[Start] = []
    depends_on_platform = True
    for platform in _PLATFORMS:
        if depends_on_platform:
            starts, depends_on_platform = _fatal_starts(source, platform)
        for start in starts:
            found.setdefault(start.site.lineno, {}).setdefault(platform.label, start)
    return found


def _fatal_starts(source: sources.Source, platform: Platform) -> tuple[list[Start], bool]:
    """The starts that would fail in a worker, and whether the script asked which platform it is on."""
    worker = _read(source, platform, in_worker=True)
    starts = [start for start in worker.starts if not start.is_forked]
    if not starts:
        return [], worker.asked_for_platform
    parent = _read(source, platform, in_worker=False)
    if parent.starts and all(start.is_forked for start in parent.starts):
        starts = []  # Nothing imports it again.
    elif parent.starts and (inherited := parent.starts[0].environment):  # One of the variables may be a guard.
        worker = _read(source, platform, in_worker=True, inherited=inherited)
        starts = [start for start in worker.starts if not start.is_forked]
    return starts, worker.asked_for_platform or parent.asked_for_platform


def _read(source: sources.Source, platform: Platform, *, in_worker: bool, inherited: Cells | None = None) -> World:
    script = Scope(source.path.absolute(), cells={"__name__": Const("__mp_main__" if in_worker else "__main__")})
    world = World(script, platform, call_library, in_worker=in_worker)
    world.environment.cells.update(inherited or {})
    read_script(world, source.tree)
    return world


def _message(source: sources.Source, start: Start, platforms: list[str]) -> str:
    if start.path != source.path.absolute():
        through = f", through {start.path.name}:{start.line}"
    else:
        through = f", through line {start.line}" if start.line != start.site.lineno else ""
    unless = "" if start.is_certain else ", unless num_workers is 0"
    where = " and ".join(platforms[:2])
    return f"starts {start.what} during import{through}{unless}. That fails on {where}: put it under `{GUARD}`"
