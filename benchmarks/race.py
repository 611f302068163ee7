"""Race memsafe against the tuned stock loader, torchdata, SPDL and Grain.

A short sweep finds each rival's best concurrency. Then all run in interleaved rounds, and the medians are compared.
"""

import argparse
import sys
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

from benchmarks import arguments, reports
from benchmarks.trial import Result, Trial, median, run
from memsafe._base.text import count, format_bytes
from memsafe._system import usable_cpus

PEERS = {"torchdata": "torchdata", "spdl": "SPDL", "grain": "Grain"}
STOCK, SAME, AUTO = "stock, tuned", "memsafe, same", "memsafe, auto"
_TIMES = "\N{MULTIPLICATION SIGN}"


@dataclass(frozen=True)
class Standing:
    options: dict[str, Any]
    result: Result
    ratio: float | None
    """Speed as a multiple of tuned stock's."""
    round_seconds: list[float | None]


def candidates(loader: str, workload: str, cpus: int) -> list[dict[str, Any]]:
    """The settings to try. The likeliest comes first, so that it cuts the others short."""
    if loader == "stock":
        counts = (32, 16, 64) if workload == "slow" else dict.fromkeys((cpus, 0, 1, 2 * cpus))
        return [{"num_workers": number, "persistent_workers": number > 0} for number in counts]
    if workload == "slow":
        # Grain runs threads inside its processes.
        processes = {"processes": cpus, "threads": 32} if loader == "grain" else {"processes": 32}
        return [{"threads": 64}, {"threads": 128}, {"threads": 32}, processes]
    serial = {"threads": 1 if loader == "spdl" else 0}  # SPDL cannot run in the caller's thread.
    return [serial, {"threads": max(2, cpus)}, {"processes": cpus}, {"processes": 2 * cpus}]


def describe(options: dict[str, Any]) -> str:
    return " ".join(f"{name}={value}" for name, value in options.items() if name != "persistent_workers")


def sweep(base: Trial, timeout_seconds: float) -> list[tuple[Trial, Result]]:
    """Every candidate's result, the fastest first. A run stops as soon as it has lost."""
    tried: list[tuple[Trial, Result]] = []
    for options in candidates(base.loader, base.workload, usable_cpus()):
        trial = replace(base, options=options)
        best_seconds = tried[0][1].seconds if tried else None
        result = run(trial, memory=False, timeout_seconds=timeout_seconds, cut_off_seconds=best_seconds)
        reports.progress(f"{base.workload}, sweep: {base.loader} {describe(options)}: {reports.outcome(result)}")
        tried.append((trial, result))
        tried.sort(key=lambda each: -(each[1].samples_per_second or 0))
    return tried


def run_rounds(entrants: dict[str, Trial], rounds: int, timeout_seconds: float) -> dict[str, list[Result]]:
    runs: dict[str, list[Result]] = {name: [] for name in entrants}
    names = list(entrants)
    for index in range(rounds):
        # Every other round runs backwards, so that a drift in the machine favours nobody.
        for name in reversed(names) if index % 2 else names:
            if all(result.ok for result in runs[name]):
                runs[name].append(result := run(entrants[name], memory=False, timeout_seconds=timeout_seconds))
                reports.progress(f"{entrants[name].workload}, round {index + 1}: {name}: {reports.outcome(result)}")
    return runs


def judge(entrants: dict[str, Trial], runs: dict[str, list[Result]]) -> dict[str, Standing]:
    """Medians and ratios. A loader that delivered other tensors than stock did gets neither."""
    stock, standings = median(runs[STOCK]), {}
    for name, results in runs.items():
        result = median(results)
        delivered = {(each.samples, each.checksum) for each in results}
        if stock.ok and result.ok and delivered != {(stock.samples, stock.checksum)}:
            result = Result("failed", "delivered other tensors than the stock loader")
        ratio = stock.seconds / result.seconds if stock.seconds and result.seconds else None
        standings[name] = Standing(entrants[name].options, result, ratio, [each.seconds for each in results])
    return standings


def race(workload: str, peers: list[str], args: argparse.Namespace) -> tuple[dict[str, Standing], list[dict[str, Any]]]:
    """The standings on one workload, and a record of the sweeps that led to them."""
    sweeps = {loader: sweep(Trial(workload, loader, scale=args.scale), args.timeout) for loader in ("stock", *peers)}
    tuned = sweeps["stock"][0][0]
    # The peers use threads on slow storage, and so does memsafe once it is told that it may.
    auto = {"num_workers": "auto", **({"fetch_concurrency": "auto"} if workload == "slow" else {})}
    entrants = {
        STOCK: tuned,
        SAME: replace(tuned, loader="memsafe"),
        AUTO: replace(tuned, loader="memsafe", options=auto),
        **{PEERS[peer]: sweeps[peer][0][0] for peer in peers},
    }
    records = [
        {"loader": loader, "options": trial.options, "status": each.status, "seconds": each.seconds, "note": each.error}
        for loader, tried in sweeps.items()
        for trial, each in tried
    ]
    return judge(entrants, run_rounds(entrants, args.rounds, args.timeout)), records


def to_markdown(standings: dict[str, dict[str, Standing]], notes: list[str]) -> str:
    summary = [["Workload", *next(iter(standings.values()))]]
    details = [["Workload", "Loader", "Setting", "Samples/s", "Run, fastest to slowest", "First batch", "CPU"]]
    failures = []
    for workload, by_name in standings.items():
        best = max(standing.ratio or 0 for standing in by_name.values())
        summary.append([workload])
        for name, standing in by_name.items():
            cell = "no result" if standing.ratio is None else f"{standing.ratio:.2f}{_TIMES}"
            summary[-1].append(f"**{cell}**" if standing.ratio == best else cell)
            if standing.result.ok:
                rate, first_batch, cpu, *_ = reports.figures(standing.result)
                seconds = sorted(filter(None, standing.round_seconds))
                spread = f"{seconds[0]:.2f} to {seconds[-1]:.2f} s"
                details.append([workload, name, f"`{describe(standing.options)}`", rate, spread, first_batch, cpu])
            else:
                failures.append(f"{name} on {workload}: {reports.outcome(standing.result)}")
    parts = [
        "# Race results",
        "Speed as a multiple of the tuned stock loader's. The fastest in each row is bold.",
        reports.markdown(summary),
        "\n".join(f"- {note}" for note in notes + failures),
        reports.markdown(details),
    ]
    return "\n\n".join(parts) + "\n"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    default = ["jpeg", "fashion", "tokens", "slow"]
    add("--workloads", nargs="+", choices=arguments.BUILT_IN, default=default, help=f"default: {' '.join(default)}")
    add("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="default: all that are installed")
    arguments.add_shared(parser, rounds=3)
    add("--markdown", type=arguments.output_file, metavar="FILE")
    add("--plot", type=arguments.plot_file, metavar="FILE")
    return parser


def main(argv: list[str] | None = None) -> int:
    parser = make_parser()
    args = parser.parse_args(argv)
    from benchmarks.workloads import why_unavailable

    peers = [peer for peer in dict.fromkeys(args.peers) if find_spec(peer)]
    lacks = {name: why_unavailable(name) for name in args.workloads}
    skipped = [f"Skipped: {reason}" for reason in lacks.values() if reason]
    if all(lacks.values()):
        parser.error("; ".join(filter(None, lacks.values())))
    skipped += [
        f"Skipped: {PEERS[peer]} is not installed: pip install {peer}" for peer in args.peers if peer not in peers
    ]
    for note in skipped:
        reports.progress(note)
    machine = reports.machine(*peers)
    standings, sweeps = {}, {}
    for workload in (name for name, reason in lacks.items() if not reason):
        standings[workload], sweeps[workload] = race(workload, peers, args)

    cpus = count(machine["cpus"], "CPU")
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    setup = [
        f"Measured by `python benchmarks/race.py --rounds {args.rounds} --scale {args.scale:g}`.",
        f"{machine['system']}, {cpus}, {format_bytes(machine['ram_bytes'])} of RAM; {versions}.",
    ]
    text = to_markdown(standings, setup + skipped)
    if args.markdown:
        args.markdown.write_text(text, encoding="utf-8")
    if args.json:
        results = {name: {who: asdict(each) for who, each in by_name.items()} for name, by_name in standings.items()}
        settings = {"rounds": args.rounds, "scale": args.scale, "skipped": skipped}
        reports.write_json(args.json, machine=machine, **settings, results=results, sweeps=sweeps)
    print(text, end="")
    if args.plot:
        from benchmarks import plots

        ratios = {name: {who: each.ratio for who, each in by_name.items()} for name, by_name in standings.items()}
        plots.race(args.plot, f"Speed relative to the tuned stock DataLoader, on {cpus} (longer is faster)", ratios)
    return 0 if all(each.result.ok for by_name in standings.values() for each in by_name.values()) else 1


if __name__ == "__main__":
    sys.exit(arguments.exit_status(main))
