"""Compare loader settings on a built-in workload, or on your own dataset.

python benchmarks/compare.py jpeg --workers 0 2 4 auto --prefetch 2 8
python benchmarks/compare.py my_data:training_set --batch-size 32 128 --csv out.csv --plot out.png
"""

import argparse
import itertools
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from benchmarks import arguments, reports
from benchmarks.trial import Result, Trial, median, run
from memsafe._system import usable_cpus

_OPTIONS = ("num_workers", "prefetch_factor", "pin_memory", "persistent_workers")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, on_off = parser.add_argument, {"type": arguments.switch, "nargs": "+", "metavar": "on|off"}
    add("workload", type=arguments.workload, help=f"{', '.join(arguments.BUILT_IN)}, or module:factory")
    add("--loaders", nargs="+", choices=("stock", "memsafe"), default=["stock", "memsafe"])
    add("--workers", type=arguments.workers, nargs="+", metavar="N|auto", help="default: 0, one for each CPU, auto")
    add("--prefetch", type=arguments.positive_int, nargs="+", default=[None], metavar="N")
    add("--pin", default=[False], **on_off)
    add("--persistent", default=[False], **on_off)
    add("--batch-size", type=arguments.positive_int, nargs="+", default=[None], metavar="N")
    add("--epochs", type=arguments.positive_int, help="default: the workload's own")
    add("--start-method", choices=("fork", "forkserver", "spawn"))
    add("--device", choices=("cpu", "cuda"), default="cpu", help="with cuda, each batch is copied to the GPU")
    add("--step", type=arguments.non_negative, default=0.0, metavar="SECONDS", help="a training step for each batch")
    add("--no-memory", action="store_true", help="skip the extra run that measures peak memory")
    arguments.add_shared(parser, rounds=1)
    add("--csv", type=arguments.output_file, metavar="FILE")
    add("--plot", type=arguments.plot_file, metavar="FILE")
    return parser


def grid(args: argparse.Namespace) -> list[Trial]:
    """Every distinct combination that its loader accepts."""
    trials: list[Trial] = []
    counts = args.workers or [0, usable_cpus(), "auto"]
    for batch_size, workers, prefetch, pin, persistent, loader in itertools.product(
        args.batch_size, counts, args.prefetch, args.pin, args.persistent, args.loaders
    ):
        if workers == "auto" and loader == "stock":
            continue
        options: dict[str, Any] = {"num_workers": workers, "pin_memory": pin}
        if workers:
            options |= {"prefetch_factor": prefetch, "persistent_workers": persistent}
            options |= {"multiprocessing_context": args.start_method}
        trial = Trial(args.workload, loader, options, batch_size, args.epochs, args.scale, args.device, args.step)
        if trial not in trials:
            trials.append(trial)
    return trials


def label(trial: Trial) -> str:
    options = trial.options
    words = [trial.loader, f"workers={options['num_workers']}"]
    words += [f"prefetch={options['prefetch_factor']}"] if options.get("prefetch_factor") else []
    words += ["pinned"] if options.get("pin_memory") else []
    words += [f"device={options['device']}"] if options.get("device") else []
    words += ["persistent"] if options.get("persistent_workers") else []
    words += [f"batch={trial.batch_size}"] if trial.batch_size else []
    return " ".join(words)


def record(trial: Trial, result: Result) -> dict[str, Any]:
    setting = {"workload": trial.workload, "loader": trial.loader} | {key: trial.options.get(key) for key in _OPTIONS}
    figures = asdict(result) | {"batch_size": result.batch_size or trial.batch_size}
    del figures["checksum"]  # A user's samples may be random, and then it means nothing.
    return setting | figures


def measure(trials: list[Trial], rounds: int, memory: bool, timeout_seconds: float) -> list[Result]:
    """Rounds are interleaved, so that a change in the machine's load falls on every setting."""
    runs: list[list[Result]] = [[] for _ in trials]
    for round_index in range(rounds):
        for position, (trial, results) in enumerate(zip(trials, runs, strict=True), 1):
            if all(result.ok for result in results):
                result = run(trial, memory=memory and not round_index, timeout_seconds=timeout_seconds)
                if result.status == "bad_workload" and not any(runs):
                    raise LookupError(f"cannot load {trial.workload}: {result.error}")
                results.append(result)
                step = round_index * len(trials) + position
                reports.progress(f"[{step}/{rounds * len(trials)}] {label(trial)}: {reports.outcome(result)}")
    return [median(results) for results in runs]


def table(trials: list[Trial], results: list[Result]) -> str:
    rows = ([label(trial), *reports.figures(result)] for trial, result in zip(trials, results, strict=True))
    return reports.table([["setting", *reports.FIGURE_HEADINGS], *rows])


def has_cuda() -> bool:
    import torch

    return torch.cuda.is_available()


def main(argv: list[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    if not (trials := grid(args)):
        parser.error("the stock loader has no auto: add a number to --workers, or memsafe to --loaders")
    if args.scale != 1 and args.workload not in arguments.BUILT_IN:
        parser.error("--scale applies only to the built-in workloads")
    if args.device == "cuda" and not has_cuda():
        parser.error("--device cuda: torch finds no CUDA device")
    try:
        results = measure(trials, args.rounds, not args.no_memory, args.timeout)
    except LookupError as error:
        parser.error(str(error))
    print(table(trials, results))
    records = list(map(record, trials, results))
    if args.csv:
        reports.write_csv(args.csv, records)
    if args.json:
        shared = ("rounds", "scale", "epochs", "start_method", "device")
        settings = {name: getattr(args, name) for name in shared} | {"step_seconds": args.step}
        reports.write_json(args.json, machine=reports.machine(), **settings, results=records)
    if args.plot:
        from benchmarks import plots

        plots.comparison(args.plot, args.workload, list(map(label, trials)), results)
    return 0 if any(result.ok for result in results) else 1


if __name__ == "__main__":
    sys.exit(arguments.exit_status(main))
