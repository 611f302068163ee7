"""`memsafe run`: a script in a Python of its own, as `python` would run it, with memsafe installed."""

import argparse
import contextlib
import json
import os
import re
import shutil
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from memsafe._base.option_checks import check_option
from memsafe._cli.output import UsageError
from memsafe._system import supervision
from memsafe._tools.ending import explain_exit
from memsafe._tools.guard import check_main_guard

# Not imported: its package would bring torch into this process.
_STARTUP_FOLDER = Path(__file__).resolve().parent.parent / "_integrations" / "startup"
_LAUNCHERS = {"torchrun": "torch.distributed.run", "accelerate": "accelerate.commands.accelerate_cli"}
# Each option of `install`, with its flag's placeholder and help. A flag with no placeholder takes no value.
_OPTIONS = {
    "memory_budget": ("SIZE", "the most that each loader may hold, such as 2GiB"),
    "exact": (None, "raise an error rather than replace or merge workers"),
    "on_error": ("{raise,replace}", "what to do about a bad sample"),
    "sample_timeout": ("SECONDS", "stop a read that takes longer"),
    "max_bad_samples": ("N", "how many each loader may replace"),
    "outage_timeout": ("SECONDS", "how long to wait for storage before samples are replaced"),
    "fetch_concurrency": ("{N,auto}", "reads at once in each worker"),
    "stream_resume": ("{auto,replay}", "how a stream returns to its position"),
    "even_ranks": (None, "end each epoch on all ranks together"),
    "executor": ("{local,ray}", "where the workers run. For Ray, set RAY_ADDRESS"),
    "ray_actor_options": ("JSON", 'what each Ray actor needs, such as {"num_cpus": 2}'),
    "num_workers": ("auto", "tune the workers while the loop runs"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "memsafe run [FLAGS] (SCRIPT | -m MODULE | torchrun | accelerate launch) [ARGS ...]"
    for name, (placeholder, text) in _OPTIONS.items():
        if placeholder is None:
            parser.add_argument(_flag(name), action=argparse.BooleanOptionalAction, help=text)
        else:
            kind = str if name in ("memory_budget", "num_workers") else _parsed
            parser.add_argument(_flag(name), type=kind, metavar=placeholder, help=text)
    parser.add_argument("--profile", action="store_true", help="at the end, say where each loader's time goes")
    parser.add_argument("-u", dest="unbuffered", action="store_true", help="do not buffer output, as `python -u` does")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as `python -m` does")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT [ARGS ...]", help="what to run")


def execute(arguments: argparse.Namespace) -> int:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        raise UsageError("nothing to run. Give a script, as in `memsafe run train.py`, or `-m MODULE`.")
    environment = _environment(arguments)
    if arguments.is_module:
        lead, source = ["-m"], _source_of_module(program[0])
    elif launcher := _launcher_module(program[0]):
        lead, program = ["-m"], [launcher, *program[1:]]
        source = next((Path(word) for word in program if word.endswith(".py") and os.path.isfile(word)), None)
    else:
        lead, source = ["--"] * program[0].startswith("-"), _source_of_script(program[0])
    command = [sys.executable, *_interpreter_flags(), *["-u"] * arguments.unbuffered, *lead, *program]
    if source and source.is_file() and os.environ.get("LOCAL_RANK", "0") == "0":
        _warn_of_missing_guards(source)
    kills_before = supervision.oom_kills()
    exit_code = supervision.supervise(command, environment)
    explain_exit(exit_code, kernel_killed_for_memory=supervision.oom_kills() != kills_before)
    supervision.end_as(exit_code)


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _parsed(word: str) -> object:
    """Any other word is left for `check_option`, which knows what is expected."""
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(word)
    with contextlib.suppress(ValueError):
        return json.loads(word) if word.startswith("{") else word
    return word


def _environment(arguments: argparse.Namespace) -> dict[str, str]:
    options = {name: value for name in _OPTIONS if (value := getattr(arguments, name)) is not None}
    for name, value in options.items():
        try:
            check_option(name, value, _flag(name))
        except (TypeError, ValueError) as error:
            raise UsageError(f"{error}.") from error
    if arguments.exact and arguments.on_error == "replace":
        raise UsageError("--on-error replace changes batches, which --exact forbids. Pass only one of them.")
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, [str(_STARTUP_FOLDER), os.environ.get("PYTHONPATH")])),
        "_MEMSAFE_RUN_OPTIONS": json.dumps({**options, "profile": arguments.profile}),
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


def _launcher_module(name: str) -> str | None:
    """It runs in this Python, which need not be that of the command on `PATH`. A script of its name comes first."""
    if name not in _LAUNCHERS or os.path.isfile(name) or os.path.isfile(os.path.join(name, "__main__.py")):
        return None
    if not find_spec(package := _LAUNCHERS[name].partition(".")[0]):
        raise UsageError(f"{package} is not installed for {sys.executable}. Install it there, beside memsafe.")
    return _LAUNCHERS[name]


def _source_of_script(name: str) -> Path:
    if os.path.exists(name):
        return Path(name)
    if Path(name).name.startswith("python"):
        hint = " Leave out `python`."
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
