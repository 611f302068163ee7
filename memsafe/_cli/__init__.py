"""The `memsafe` command. Each subcommand is a module with `configure(parser)` and `execute(arguments) -> exit code`."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from memsafe import __version__
from memsafe._cli.output import BAD_USAGE, FINDINGS, UsageError

_SUBCOMMANDS = {
    "run": "run an unedited script with every DataLoader made safe",
    "doctor": "show this machine's memory limits, and what to change",
    "explain": "give the cause and the fix of an error in a log",
    "check": "find code that starts workers without a __main__ guard",
    "monitor": "watch the memory and the GPUs of a running program",
}


def parse(words: list[str]) -> argparse.Namespace:
    # With abbreviations, a later flag could break a command line, and a script's own flags would be matched to ours.
    parser = argparse.ArgumentParser("memsafe", description="PyTorch data loading within memory.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"memsafe {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in _SUBCOMMANDS.items():
        description = f"{summary[0].upper()}{summary[1:]}."
        subparser = subparsers.add_parser(name, help=summary, description=description, allow_abbrev=False)
        if words[:1] == [name]:  # Only the chosen one is imported, so that each starts quickly.
            module = import_module(f"memsafe._cli.{name}")
            module.configure(subparser)
            subparser.set_defaults(execute=module.execute)
    return parser.parse_args(words)


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = parse(words)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # Closed by the shell, or absent under pythonw.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Users' file names and logs may hold characters that a Windows code page lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        code: int = arguments.execute(arguments)
        sys.stdout.flush()
    except UsageError as error:
        print(f"memsafe {words[0]}: {error}", file=sys.stderr)
        return BAD_USAGE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader has gone, as `head` does.
        _drop_output()
        return FINDINGS
    except OSError as error:  # Such as a full disk under `>`.
        print(f"memsafe {words[0]}: {error}", file=sys.stderr)
        _drop_output()
        return BAD_USAGE
    return code


def _drop_output() -> None:
    """If it cannot be written, Python would fail again when it flushes at exit."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
