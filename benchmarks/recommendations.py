"""Check recommend() against a sweep of stock settings, and its predicted memory against the measured peak.

python benchmarks/recommendations.py
python benchmarks/recommendations.py jpeg slow --rounds 5

Exits with 1 if the recommended setting takes over 10% longer than the sweep's best, or the peak is over 20% out.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from benchmarks import arguments, reports
from benchmarks.trial import ROOT, Result, Trial, median, run
from memsafe._base.text import format_bytes
from memsafe._system import usable_cpus

_SPEED_TOLERANCE, _MEMORY_TOLERANCE = 0.10, 0.20
_SETTINGS = ("num_workers", "prefetch_factor", "persistent_workers")
_HEADER = ("workload", "chosen", "sweep's best", "time / best", "predicted", "measured", "error", "took", "verdict")
_MOST_WORKERS = 128


class Failure(Exception):
    """A workload could not be checked."""


def print_recommendation(name: str, scale: float) -> None:
    """Runs in a fresh process, so that the caller's share of the peak is that of a fresh run."""
    import memsafe
    from benchmarks import workloads

    workload = workloads.load(name, scale)
    start = time.perf_counter()
    found = memsafe.recommend(
        workload.dataset, workload.batch_size, collate_fn=workload.collate_fn, pin_memory=False, progress=False
    )
    options = {key: value for key, value in found.kwargs.items() if key in _SETTINGS}
    print(json.dumps({"options": options, "peak_bytes": found.peak_bytes, "seconds": time.perf_counter() - start}))


def recommendation(name: str, scale: float) -> dict[str, Any]:
    search_path = os.pathsep.join(filter(None, [str(ROOT), os.getcwd(), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, __file__, name, "--scale", str(scale), "--inside"]
    done = subprocess.run(command, env={**os.environ, "PYTHONPATH": search_path}, capture_output=True, text=True)
    if done.returncode:
        raise Failure("".join(done.stderr.strip().splitlines()[-1:]))
    found: dict[str, Any] = json.loads(done.stdout.splitlines()[-1])
    return found


def stock_options(workers: int) -> dict[str, Any]:
    return {"num_workers": workers, **({"prefetch_factor": 2, "persistent_workers": True} if workers else {})}


def checked(result: Result) -> Result:
    if not result.ok:
        raise Failure(result.error)
    return result


def sweep(name: str, args: argparse.Namespace) -> int:
    """The fastest number of workers. Doubling goes on past the CPUs for as long as it pays."""
    cpus = usable_cpus()
    counts = sorted({0, 1, max(1, cpus // 2), cpus, 2 * cpus})
    seconds: dict[int, float] = {}
    while counts:
        workers = counts.pop(0)
        reports.progress(f"{name}: sweeping, num_workers={workers}")
        trial = Trial(name, options=stock_options(workers), scale=args.scale)
        cut_off_seconds = 1.5 * min(seconds.values()) if seconds else None
        result = run(trial, memory=False, timeout_seconds=args.timeout, cut_off_seconds=cut_off_seconds)
        if result.seconds:
            seconds[workers] = result.seconds
        if not counts and result.seconds == min(seconds.values(), default=0) and workers < _MOST_WORKERS:
            counts.append(2 * workers)
    if not seconds:
        raise Failure(result.error)
    return min(seconds, key=seconds.__getitem__)


def check(name: str, args: argparse.Namespace) -> dict[str, Any]:
    reports.progress(f"{name}: recommending")
    found = recommendation(name, args.scale)
    chosen = Trial(name, options=found["options"], scale=args.scale)
    best = chosen if args.memory_only else Trial(name, options=stock_options(sweep(name, args)), scale=args.scale)
    time_ratio = None if args.memory_only else 1.0
    if best != chosen:
        # The sweep's winning time is partly luck, so both are run afresh, in turn.
        reports.progress(f"{name}: racing the two")
        rounds = [
            [run(trial, memory=False, timeout_seconds=args.timeout) for trial in (chosen, best)]
            for _ in range(args.rounds)
        ]
        ours, theirs = (checked(median(list(results))).seconds for results in zip(*rounds, strict=True))
        assert ours and theirs
        time_ratio = ours / theirs
    reports.progress(f"{name}: weighing")
    measured_bytes = checked(run(chosen, timeout_seconds=args.timeout)).peak_bytes
    assert measured_bytes
    memory_error = found["peak_bytes"] / measured_bytes - 1
    return {
        "workload": name,
        "chosen_workers": chosen.options["num_workers"],
        "best_workers": None if args.memory_only else best.options["num_workers"],
        "time_ratio": time_ratio,
        "predicted_bytes": found["peak_bytes"],
        "measured_bytes": measured_bytes,
        "memory_error": memory_error,
        "recommend_seconds": found["seconds"],
        "met": (time_ratio or 0) <= 1 + _SPEED_TOLERANCE and abs(memory_error) <= _MEMORY_TOLERANCE,
    }


def cells(row: dict[str, Any]) -> list[str]:
    if "error" in row:
        return [row["workload"], *["-"] * (len(_HEADER) - 2), f"failed: {row['error']}"]
    raced = row["time_ratio"] is not None
    return [
        row["workload"],
        str(row["chosen_workers"]),
        str(row["best_workers"]) if raced else "-",
        f"{row['time_ratio']:.2f}" if raced else "-",
        format_bytes(row["predicted_bytes"]),
        format_bytes(row["measured_bytes"]),
        f"{row['memory_error']:+.0%}",
        f"{row['recommend_seconds']:.1f} s",
        "met" if row["met"] else "missed",
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", type=arguments.workload, help="default: all that are built in")
    parser.add_argument("--memory-only", action="store_true", help="skip the sweep, which needs a quiet machine")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    arguments.add_shared(parser, rounds=3)
    args = parser.parse_args()
    if args.inside:
        print_recommendation(args.workloads[0], args.scale)
        return 0
    rows = []
    for name in args.workloads or arguments.BUILT_IN:
        try:
            rows.append(check(name, args))
        except Failure as failure:
            rows.append({"workload": name, "error": str(failure), "met": False})
    print(reports.table([_HEADER, *map(cells, rows)]))
    if args.json:
        reports.write_json(args.json, results=rows)
    return 0 if all(row["met"] for row in rows) else 1


if __name__ == "__main__":
    sys.exit(arguments.exit_status(main))
