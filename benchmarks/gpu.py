"""Run every GPU test and benchmark in under 10 minutes, and print one table of the results.

`python run.py gpu` starts this. Each part is a process of its own, which is stopped when its time is up.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import psutil

from benchmarks import arguments, compare, reports
from benchmarks.trial import ROOT
from memsafe._base.text import format_bytes

Row = tuple[str, str]
_MARKED = re.compile(r"^@(needs_gpu|pytest\.mark\.gpu)$", re.MULTILINE)
# The quick ones come first, in case time runs out.
_MODELS = ("mlp", "padded_text", "lstm", "gcn", "resnet18", "vit", "distilbert", "faster_rcnn", "gpt2", "resnet50")


@dataclass(frozen=True)
class Part:
    name: str
    seconds: float
    """Its share of the time. It also gets what the parts before it have not used."""
    command: Sequence[str]
    """Python's arguments, which the path of a file for the results will follow."""
    read: Callable[[Path], Iterator[Row]]


def parts() -> list[Part]:
    # Only the files that have such tests are named, since others import packages that may not be installed.
    files = [str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if _MARKED.search(path.read_text("utf-8"))]
    loops = ["benchmarks/pinning.py", "--rounds=2", "--epochs=3", "--timeout=60", "--json"]
    return [
        Part("GPU tests", 150, ["-m", "pytest", "-q", "-m", "gpu", *files, "--junit-xml"], read_tests),
        Part("Training loops", 220, loops, read_loops),
        Part(
            "`tensor_budget`", 180, ["benchmarks/budget_accuracy.py", *_MODELS, "--no-rivals", "--json"], read_budgets
        ),
    ]


class Incomplete(Exception):
    """A part's results have gaps that its exit status does not show."""


def read_tests(path: Path) -> Iterator[Row]:
    words, skipped = {"failure": "FAILED", "error": "FAILED", "skipped": "SKIPPED"}, 0
    for case in ElementTree.parse(path).iter("testcase"):
        outcome = next((words[child.tag] for child in case if child.tag in words), "passed")
        skipped += outcome == "SKIPPED"
        yield f"`{case.get('name')}`", outcome
    if skipped:
        raise Incomplete(f"{skipped} skipped")


def read_loops(path: Path) -> Iterator[Row]:
    results = json.loads(path.read_text("utf-8"))["results"]
    stock = next(each for each in results if each["loader"] == "stock" and each["pin_memory"])["samples_per_second"]
    for each in results:
        options = ["`pin_memory=True`"] * each["pin_memory"]
        options.append('`device="cuda"`' if each.get("device") else "`non_blocking=True` in the loop")
        name, speed = ", ".join([each["loader"], *options]), each["samples_per_second"]
        if each["status"] != "ok":
            yield name, f"FAILED: {each['error']}"
            continue
        figures = [f"{speed:,.0f} samples/s", *([f"{speed / stock:.2f} times pinned stock"] if stock else [])]
        figures += [] if each["gpu_percent"] is None else [f"GPU {each['gpu_percent']:.0f}% busy by NVML"]
        yield name, ", ".join(figures)


def read_budgets(path: Path) -> Iterator[Row]:
    for row in json.loads(path.read_text("utf-8"))["rows"]:
        error = row["estimated_bytes"]["memsafe"] / row["measured_bytes"] - 1
        name = f"`tensor_budget`: {row['model']}, {row['mode']}, batch size {row['batch_size']}"
        yield name, f"{error:+.1%} from the allocator's peak of {format_bytes(row['measured_bytes'])}"


def run(part: Part, path: Path, seconds: float) -> str | None:
    """Returns what went wrong, if anything did. The part's output goes to standard error, away from the table."""
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command, environment = [sys.executable, *part.command, str(path)], {**os.environ, "PYTHONPATH": search_path}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL, stdout=2) as process:
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            return f"stopped after {seconds:.0f} s"
        finally:
            if process.returncode is None:
                _kill_tree(process.pid)
    return f"exit status {status}" if status else None


def _kill_tree(pid: int) -> None:
    root = psutil.Process(pid)
    for member in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            member.kill()


def measure(all_parts: Sequence[Part]) -> tuple[list[Row], bool]:
    """The table's rows, and whether all is well. A part that fails keeps the rows that it has written."""
    rows, is_well, deadline = [], True, time.monotonic()
    with tempfile.TemporaryDirectory(prefix="memsafe-gpu-") as folder:
        for number, part in enumerate(all_parts):
            reports.progress(f"[{number + 1}/{len(all_parts)}] {part.name}")
            path, start = Path(folder, str(number)), time.monotonic()
            deadline += part.seconds
            problem = run(part, path, deadline - start)
            try:
                rows.extend(part.read(path))
            except Incomplete as gaps:
                problem = problem or str(gaps)
            except (OSError, ValueError, ElementTree.ParseError):
                problem = problem or "no results"
            outcome = f"FAILED: {problem}" if problem else f"passed in {time.monotonic() - start:.0f} s"
            rows.append((f"**{part.name}**", outcome))
            is_well = is_well and not problem
    return rows, is_well


def main(argv: list[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    machine = reports.machine()
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    if not compare.has_cuda():
        print(f"There is no GPU that torch can use ({versions}), so nothing was run.")
        return 0
    rows, is_well = measure(parts())
    gpu = next(iter(machine["gpus"]), "A GPU that NVML does not see")
    print(f"{gpu}, {machine['cpus']} CPUs, {machine['system']}, {versions}.\n")
    print(reports.markdown([("Check", "Result"), *rows]))
    return int(not is_well)


if __name__ == "__main__":
    sys.exit(arguments.exit_status(main))
