"""`memsafe explain`: the cause and the fixes of the error in a log."""

import argparse
import dataclasses
import sys

from memsafe._cli.output import FINDINGS, FINE, UsageError, add_json_flag, print_json
from memsafe._tools.explainer import Explanation, explain_log


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file", nargs="?", default="-", metavar="FILE", help="a log in UTF-8 or UTF-16 (default: standard input)"
    )
    add_json_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    explanation = _from_standard_input() if arguments.file == "-" else _from_file(arguments.file)
    if arguments.json:
        fields = dataclasses.asdict(explanation)
        del fields["machine"]  # Only an exception has it.
        print_json(fields)
    else:
        print(explanation)
    return FINE if explanation.kind == "not_memory" else FINDINGS


def _from_standard_input() -> Explanation:
    if sys.stdin is None:
        raise UsageError("standard input is closed. Give the path of a log.")
    if sys.stdin.isatty():
        print("Paste the error, then press Ctrl-D (on Windows, Ctrl-Z and Enter).", file=sys.stderr)
    return explain_log(sys.stdin.buffer)


def _from_file(path: str) -> Explanation:
    try:
        with open(path, "rb") as file:
            return explain_log(file)
    except OSError as error:
        raise UsageError(
            f"cannot read {path!r}: {error.strerror}. Give the path of a log, or send the text to standard input."
        ) from error
