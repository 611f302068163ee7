"""`memsafe check`: finds code that starts workers during import, and adds the guard."""

import argparse
import dataclasses
import difflib
import io
import os
import sys
from pathlib import Path

from memsafe._base.text import count
from memsafe._cli.output import FINDINGS, FINE, UsageError, add_json_flag, print_json
from memsafe._tools.guard import Finding, fix, sources
from memsafe._tools.guard.findings import check_file
from memsafe._tools.guard.placement import UnsafeError


@dataclasses.dataclass(frozen=True)
class _Repair:
    path: str
    is_written: bool = False
    diff: bytes = b""
    """In the script's own encoding and line endings, or it would not apply."""
    declined_because: str | None = None

    def to_json(self) -> dict[str, object]:
        return dataclasses.asdict(self) | {"diff": self.diff.decode(errors="replace")}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", type=Path, metavar="PATH", help="a script, or a folder of scripts")
    parser.add_argument("--fix", action="store_true", help="add the guard, where that is safe")
    parser.add_argument("--diff", action="store_true", help="show what --fix would change, and change nothing")
    add_json_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    scripts = _scripts(arguments.paths)
    findings: list[Finding] = []
    repairs: list[_Repair] = []
    for script in scripts:
        found = check_file(script)
        if (arguments.fix or arguments.diff) and any(finding.kind == "missing_guard" for finding in found):
            repairs.append(_repair(script, write=not arguments.diff))
            found = [] if repairs[-1].is_written else found
        findings += found
    if arguments.json:
        print_json(
            {
                "files_checked": len(scripts),
                "findings": [dataclasses.asdict(finding) for finding in findings],
                "fixes": [repair.to_json() for repair in repairs],
            }
        )
    else:
        _print(findings, repairs, len(scripts), as_patch=arguments.diff)
    return FINDINGS if findings else FINE


def _scripts(paths: list[Path]) -> list[Path]:
    try:
        return list(dict.fromkeys(script for path in paths for script in sources.scripts_in(path)))
    except OSError as error:
        raise UsageError(f"{error.filename}: {error.strerror}. Name a Python script, or a folder of them.") from error


def _repair(script: Path, *, write: bool) -> _Repair:
    try:
        source = sources.read(script)
        fixed = fix.with_guard(source)
        if write:
            fix.save(fixed)
    except (UnsafeError, sources.UnreadableError, OSError) as error:
        return _Repair(str(script), declined_because=str(error))
    except MemoryError:
        return _Repair(str(script), declined_because="memory ran out")
    return _Repair(str(script), write, _diff(source, fixed))


def _diff(before: sources.Source, after: sources.Source) -> bytes:
    old, new = (io.BytesIO(source.content).readlines() for source in (before, after))
    name = os.fsencode(before.path.as_posix())
    lines = difflib.diff_bytes(difflib.unified_diff, old, new, name, name)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _print(findings: list[Finding], repairs: list[_Repair], files: int, *, as_patch: bool) -> None:
    report = sys.stderr if as_patch else sys.stdout  # A patch stands alone on standard output.
    for finding in findings:
        print(finding, file=report)
    for repair in repairs:
        if repair.declined_because:
            print(f"{repair.path}: not fixed: {repair.declined_because}.", file=report)
        elif repair.is_written:
            print(f"{repair.path}: added the guard.")
        else:
            sys.stdout.buffer.write(repair.diff)
    sys.stdout.flush()
    print(f"Checked {count(files, 'file')}: {count(len(findings), 'finding')}.", file=sys.stderr)
