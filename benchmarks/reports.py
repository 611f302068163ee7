"""Results as text, CSV and JSON."""

import csv
import json
import platform
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

import memsafe
from benchmarks.trial import Result
from memsafe._base.text import format_bytes
from memsafe._system import usable_cpus
from memsafe._system.nvml import gpus

JSON_VERSION = 1
FIGURE_HEADINGS = ("samples/s", "first batch", "CPU", "peak memory", "GPU", "")


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def outcome(result: Result) -> str:
    return f"{result.samples_per_second:,.0f} samples/s" if result.ok else f"{result.status}: {result.error}"


def figures(result: Result) -> list[str]:
    """The cells under `FIGURE_HEADINGS`."""
    if not result.ok:
        return ["-"] * 5 + [outcome(result)]
    return [
        f"{result.samples_per_second:,.0f}",
        f"{result.first_batch_seconds:.3f} s",
        f"{result.cpu_seconds:.2f} s",
        "-" if result.peak_bytes is None else format_bytes(result.peak_bytes),
        "-" if result.gpu_percent is None else f"{result.gpu_percent:.0f}%",
        "",
    ]


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column and the last are text, and those between are aligned as numbers."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


def markdown(rows: Sequence[Sequence[str]]) -> str:
    lines = [rows[0], ["---"] * len(rows[0]), *rows[1:]]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def _inert(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula. An apostrophe marks it as text."""
    if isinstance(value, str) and (value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))):
        return f"'{value}"
    return value


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    # Without the byte-order mark, Excel reads UTF-8 as the local code page.
    with path.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows({name: _inert(value) for name, value in row.items()} for row in rows)


def machine(*packages: str) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "memsafe": memsafe.__version__}
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpus": usable_cpus(),
        "ram_bytes": psutil.virtual_memory().total,
        "gpus": [gpu.name for gpu in gpus() or ()],
        "versions": versions | {name: metadata.version(name) for name in ("torch", *packages)},
    }


def write_json(path: Path, **content: Any) -> None:
    path.write_text(json.dumps({"version": JSON_VERSION, **content}, indent=1) + "\n", encoding="utf-8")
