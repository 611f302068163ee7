"""`memsafe doctor`: this machine's limits, and what to change."""

import argparse

from memsafe._cli.output import FINDINGS, FINE, add_json_flag, print_json
from memsafe._tools.doctor import PAGEFILE_SCRIPT, examine


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--pagefile-script",
        action="store_true",
        help="print a PowerShell script that enlarges the Windows page file; memsafe never runs it",
    )
    add_json_flag(parser)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.pagefile_script:
        if arguments.json:
            print_json({"script": PAGEFILE_SCRIPT})
        else:
            print(PAGEFILE_SCRIPT, end="")
        return FINE
    report = examine()
    if arguments.json:
        print_json(report.to_json())
    else:
        print(report)
    return FINDINGS if report.findings else FINE
