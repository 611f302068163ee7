"""`memsafe run`: a script in a Python of its own, as `python` would run it, with memsafe installed."""

import argparse
import json
import os
import re
import shutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path

from memsafe._base.sizes import parse_size_bytes
from memsafe._base.text import GIB
from memsafe._cli.output import UsageError
from memsafe._system import supervision
from memsafe._tools.ending import explain_exit
from memsafe._tools.guard import check_main_guard

# Not imported: its package would bring torch into this process.
_STARTUP_FOLDER = Path(__file__).resolve().parent.parent / "_integrations" / "startup"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "memsafe run [--memory-budget SIZE] [--exact] [-u] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.add_argument("--memory-budget", metavar="SIZE", help="the most that each loader may hold, such as 2GiB")
    parser.add_argument("--exact", action="store_true", help="raise an error rather than replace or merge workers")
    parser.add_argument("-u", dest="unbuffered", action="store_true", help="do not buffer output, as `python -u` does")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="what to run")


def execute(arguments: argparse.Namespace) -> int:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        raise UsageError("nothing to run. Give a script, as in `memsafe run train.py`, or `-m MODULE`.")
    environment = _environment(arguments.memory_budget, arguments.exact)
    lead = ["-m"] if arguments.is_module else ["--"] if program[0].startswith("-") else []
    command = [sys.executable, *_interpreter_flags(), *["-u"] * arguments.unbuffered, *lead, *program]
    source = _source_of_module(program[0]) if arguments.is_module else _source_of_script(program[0])
    if source and source.is_file() and os.environ.get("LOCAL_RANK", "0") == "0":
        _warn_of_missing_guards(source)
    kills_before = supervision.oom_kills()
    exit_code = supervision.supervise(command, environment)
    explain_exit(exit_code, kernel_killed_for_memory=supervision.oom_kills() != kills_before)
    supervision.end_as(exit_code)


def _environment(memory_budget: str | None, exact: bool) -> dict[str, str]:
    if memory_budget is not None:
        try:
            parse_size_bytes(memory_budget, GIB, "--memory-budget")
        except ValueError as error:
            raise UsageError(f"{error}.") from error
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")])),
        "_MEMSAFE_RUN_OPTIONS": json.dumps({"memory_budget": memory_budget, "exact": exact}),
    }


def _interpreter_flags() -> list[str]:
    """Those of `python FLAGS -m memsafe`, such as the `-u` that torchrun adds."""
    if Path(sys.argv[0]).name != "__main__.py":
        return []
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise UsageError("it cannot reach a Python that runs with -E, -I or -S. Call memsafe.install() in the script.")
    flags = sys.orig_argv[1 : -len(sys.argv)]
    if flags and re.fullmatch("-[a-zA-Z]*m", flags[-1]):
        flags[-1] = flags[-1].removesuffix("m")
    return [flag for flag in flags if flag != "-"]


def _source_of_script(name: str) -> Path:
    if os.path.exists(name):
        return Path(name)
    if Path(name).name.startswith("python"):
        hint = " Leave out `python`."
    elif name == "torchrun":
        hint = " For torchrun, use `memsafe run -m torch.distributed.run ARGS`."
    else:
        path = shutil.which(name)
        hint = f" If that command is written in Python, give its path: {path}" if path else ""
    raise UsageError(f"there is no script {name!r}. Give the path of a Python file, or `-m MODULE`.{hint}")


def _source_of_module(name: str) -> Path | None:
    """Found without running its packages. If it is not there, Python will say so."""
    folders, spec = ["", *sys.path], None
    for part in name.split("."):
        spec = PathFinder.find_spec(part, folders) if part else None
        folders = list(spec.submodule_search_locations or ()) if spec else []
    # A package's __main__.py needs no guard: workers do not import it.
    return Path(spec.origin) if spec and spec.origin and not folders and not name.endswith(".__main__") else None


def _warn_of_missing_guards(source: Path) -> None:
    """The script runs in any case: where workers are forked it works as it is."""
    for finding in check_main_guard(source):
        if finding.kind == "missing_guard":
            print(f"memsafe: warning: {finding}", file=sys.stderr, flush=True)
