"""Time a GPU training loop fed by the stock loader and by memsafe, with and without pinned memory, and with `device=`.

Each batch is copied to the device with non_blocking=True, and a step of matrix products follows.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from benchmarks import arguments, compare, reports
from benchmarks.trial import Trial
from memsafe._system import usable_cpus

SETTINGS: list[tuple[str, dict[str, Any]]] = [
    *((loader, {"pin_memory": pin}) for pin in (False, True) for loader in ("stock", "memsafe")),
    ("memsafe", {"pin_memory": True, "device": "cuda"}),
]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("workload", type=arguments.workload, nargs="?", default="large", help="default: large")
    add("--workers", type=arguments.positive_int, default=min(4, usable_cpus()), help="default: %(default)s")
    add("--epochs", type=arguments.positive_int, default=5, help="default: %(default)s")
    add("--step", type=arguments.non_negative, default=0.01, metavar="SECONDS", help="default: %(default)s")
    arguments.add_shared(parser, rounds=3)
    args = parser.parse_args(argv)
    if not compare.has_cuda():
        print("Skipped: this benchmark needs a GPU, and torch finds no CUDA device.")
        return 0
    options = {"num_workers": args.workers, "persistent_workers": True}
    shared = {"epochs": args.epochs, "scale": args.scale, "device": "cuda", "step_seconds": args.step}
    trials = [Trial(args.workload, loader, options | own, **shared) for loader, own in SETTINGS]
    try:
        results = compare.measure(trials, args.rounds, True, args.timeout)
    except LookupError as error:
        parser.error(str(error))
    print(compare.table(trials, results))
    if args.json:
        records = [compare.record(trial, result) | trial.options for trial, result in zip(trials, results, strict=True)]
        reports.write_json(args.json, machine=reports.machine(), rounds=args.rounds, **shared, results=records)
    return 0 if all(result.ok for result in results) else 1


if __name__ == "__main__":
    sys.exit(arguments.exit_status(main))
