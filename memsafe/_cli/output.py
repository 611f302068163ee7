"""What every subcommand shares: exit codes, the `--json` flag and the error for bad usage."""

import argparse
import json

FINE, FINDINGS, BAD_USAGE = 0, 1, 2


class UsageError(Exception):
    """The command cannot do what was asked. The message names the cause and the fix."""


def add_json_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON in place of text")


def print_json(document: object, *, one_line: bool = False) -> None:
    print(json.dumps(document, indent=None if one_line else 2), flush=True)
