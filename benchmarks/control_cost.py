"""What the pool's control costs when memory is plentiful: its CPU time, as a share of the run's.

python benchmarks/control_cost.py [WORKLOAD...]

The difference between two runs would be lost in noise, so the core's steps, the readings of the limits and the workers'
measurements are timed. The timing itself is counted against them. It needs fork.
"""

import argparse
import functools
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch

import memsafe
from benchmarks import arguments, reports, workloads
from memsafe._core import machine
from memsafe._runtime.driver import Pool
from memsafe._worker.self_monitor import SelfMonitor

_TIMED = {machine: ("step",), Pool: ("_read_limits",), SelfMonitor: ("start", "lap", "report")}
_WORKERS, _WAITING_WORKERS = 2, 32


def timed(function: Callable[..., Any], seconds: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*args: Any) -> Any:
        info, start = torch.utils.data.get_worker_info(), time.thread_time()
        try:
            return function(*args)
        finally:
            seconds[info.id + 1 if info else 0] += time.thread_time() - start

    return wrapper


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", type=arguments.workload, help="default: all but tensors")
    names = parser.parse_args().workloads or [name for name in arguments.BUILT_IN if name != "tensors"]
    seconds = multiprocessing.RawArray("d", _WAITING_WORKERS + 1)
    for owner, methods in _TIMED.items():
        for method in methods:
            setattr(owner, method, timed(getattr(owner, method), seconds))
    torch.set_num_threads(1)
    rows = [("workload", "workers", "control", "whole run", "share")]
    for name in names:
        workload, workers = workloads.load(name, 1), _WAITING_WORKERS if name == "slow" else _WORKERS
        options = {"num_workers": workers, "collate_fn": workload.collate_fn, "multiprocessing_context": "fork"}
        seconds[:], before = [0.0] * len(seconds), sum(os.times()[:4])
        for _ in memsafe.DataLoader(workload.dataset, workload.batch_size, shuffle=True, **options):
            pass
        ours, whole = sum(seconds), sum(os.times()[:4]) - before
        rows.append((name, str(workers), f"{ours:.3f} s", f"{whole:.2f} s", f"{ours / whole:.1%}"))
    print(reports.table(rows))
    return 0


if __name__ == "__main__":
    sys.exit(arguments.exit_status(main))
