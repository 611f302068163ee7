"""What `Monitor` costs a training loop.

python benchmarks/monitor_cost.py [--seconds 45] [CASE...]

Two figures for each case. The slowdown compares slices of one loop, in pairs, with the monitor running in one slice
and held still in the other. Slices are short, so that a noisy neighbour slows both alike, and the interval says how
much noise is left. The monitor's CPU time is the most that it can take from a loop on a machine with no core to spare.
"""

import argparse
import itertools
import math
import random
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch

from benchmarks import arguments, reports
from memsafe import Monitor
from memsafe._base.text import GIB, format_bytes
from memsafe._tools.monitor.session import Session

_SLICE_SECONDS = 0.1


class Case(NamedTuple):
    workers: int
    held_gib: int
    python_step: bool


CASES = {
    "torch": Case(workers=2, held_gib=0, python_step=False),
    "python": Case(workers=0, held_gib=0, python_step=True),  # It never gives up the GIL unasked.
    "large": Case(workers=16, held_gib=4, python_step=False),
}


def endless_steps(case: Case) -> Iterator[None]:
    held = torch.ones(case.held_gib * GIB, dtype=torch.uint8)
    data = torch.utils.data.TensorDataset(torch.randn(1024, 256), torch.randint(10, (1024,)))
    model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    sampler = itertools.cycle(range(len(data)))
    for inputs, labels in torch.utils.data.DataLoader(data, 64, sampler=sampler, num_workers=case.workers):
        if case.python_step:
            sum(number * number for number in range(50_000))
        else:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        yield
    del held


class Gate:
    """Holds the monitor's thread still, and its clock with it, so that it does a second's work in each second that
    the gate is open. A new monitor for each slice would measure only its start."""

    def __init__(self) -> None:
        self._open = threading.Event()
        self._open_seconds, self._opened_at = 0.0, None
        self.cpu_seconds = 0.0

    def seconds(self) -> float:
        opened_at = self._opened_at
        return self._open_seconds + (0 if opened_at is None else time.monotonic() - opened_at)

    def set(self, is_open: bool) -> None:
        self._open_seconds, self._opened_at = self.seconds(), time.monotonic() if is_open else None
        (self._open.set if is_open else self._open.clear)()

    def pause(self, pause: Callable[[float], Any], seconds: float) -> bool:
        """The extra wake-ups that this takes are counted against the monitor."""
        self.cpu_seconds, until_seconds = time.thread_time(), self.seconds() + seconds
        while self._open.wait() and (left_seconds := until_seconds - self.seconds()) > 0:
            if pause(left_seconds):
                return True
        return False


def seconds_per_step(steps: Iterator[None]) -> float:
    started_at, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - started_at) < _SLICE_SECONDS:
        next(steps)
        count += 1
    return seconds / count


def measure(case: Case, seconds: float) -> tuple[str, ...]:
    steps, gate, rest, chance = endless_steps(case), Gate(), Session.rest, random.Random(0)
    for _ in range(50 + 4 * case.workers):
        next(steps)
    slowdowns = []
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(Session, "_seconds", lambda session: gate.seconds()),
        patch.object(Session, "rest", lambda session, pause: rest(session, partial(gate.pause, pause))),
    ):
        started_at = time.thread_time()
        with Monitor(log=Path(folder, "log.jsonl")) as monitor:
            start_seconds = time.thread_time() - started_at
            try:
                for _ in range(max(2, round(seconds / _SLICE_SECONDS / 2))):
                    pair = {}
                    for watched in chance.sample([True, False], 2):
                        gate.set(watched)
                        pair[watched] = seconds_per_step(steps)
                    slowdowns.append(math.log(pair[True] / pair[False]))
            finally:
                gate.set(True)
    # A mean, since the monitor's work comes in lumps that a median would hide.
    slowdown, error = statistics.fmean(slowdowns), 1.96 * statistics.stdev(slowdowns) / math.sqrt(len(slowdowns))
    return (
        str(len(monitor.report.processes)),
        format_bytes(monitor.report.peak_bytes),
        f"{start_seconds * 1000:.0f} ms",
        f"{gate.cpu_seconds / gate.seconds():.2%}",
        f"{slowdown:+.2%} +- {error:.2%}",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)} (default: all)")
    parser.add_argument("--seconds", type=arguments.positive, default=45, help="for each case (default: 45)")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"expected any of {', '.join(CASES)}, got {', '.join(sorted(unknown))}")
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    rows = [("case", "processes", "memory", "to start", "monitor's CPU", "slowdown, 95% interval")]
    for name in options.cases or CASES:
        reports.progress(f"{name}...")
        rows.append((name, *measure(CASES[name], options.seconds)))
    print(reports.table(rows))
    return 0


if __name__ == "__main__":
    sys.exit(arguments.exit_status(main))
