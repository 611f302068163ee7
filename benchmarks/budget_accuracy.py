"""Sets `tensor_budget` beside the allocator's measured peak for real steps, and beside other ways to estimate it.

It runs on CUDA where there is one. It fails if the median error is over 3%, the worst is over 10%, or any estimate is
over 5% too low.
"""

import argparse
import contextlib
import gc
import itertools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parent.parent)

import torch

import memsafe
from benchmarks import arguments, budget_models, reports
from benchmarks.budget_models import Case
from memsafe._base.text import GIB, format_bytes
from memsafe._system.confinement import own_peak_bytes
from memsafe._tools.estimate.tensors import tensors_in, with_tensors

MODELS = budget_models.MAIN | budget_models.OTHERS | budget_models.FROM_LOADERS
OPTIMIZERS = {
    "inference": None,
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=1e-4, momentum=0.9),
    "adamw": torch.optim.AdamW,
}
# With each one's batch size: few processors compute in bfloat16 at any speed.
VARIANTS = [
    ("mlp", "adamw+autocast", 64),
    ("resnet18", "inference+autocast", 2),
    ("resnet18", "sgd+autocast", 2),
    ("vit", "sgd+autocast", 1),
    ("distilbert", "inference+autocast", 2),
    ("vit", "sgd+checkpointing", 8),
    ("distilbert", "adamw+checkpointing", 4),
    ("gpt2", "sgd+checkpointing", 2),
    ("llama", "adamw+autocast+checkpointing", 1),
]
# For the models that are given a loader.
LOADER_RUNS = {"faster_rcnn": (2, 6), "gcn": (16, 64), "padded_text": (8, 32)}
RIVALS = ("MemTracker", "torchinfo", "4x weights")
MOST_MEDIAN, MOST_WORST, MOST_TOO_LOW = 0.03, 0.10, 0.05
MOST_7B_SECONDS, MOST_7B_BYTES = 30, GIB


@dataclass
class Setup:
    case: Case
    make_optimizer: Callable[..., torch.optim.Optimizer] | None
    autocast: bool
    device: str

    @classmethod
    def build(cls, model: str, mode: str, size: int | None, device: str) -> "Setup":
        torch.manual_seed(0)
        case, (optimizer, *options) = MODELS[model](*[size] if size else []), mode.split("+")
        case.model.to(device).train(optimizer != "inference")
        case.batch = with_tensors(case.batch, lambda tensor: tensor.to(device))
        if "checkpointing" in options:
            case.model.gradient_checkpointing_enable()
        return cls(case, OPTIMIZERS[optimizer], "autocast" in options, device)

    def new_optimizer(self) -> torch.optim.Optimizer | None:
        return self.make_optimizer and self.make_optimizer(self.case.model.parameters())

    def step(self, optimizer: torch.optim.Optimizer | None) -> None:
        model, batch = self.case.model, self.case.batch
        with torch.set_grad_enabled(bool(optimizer)), torch.autocast(self.device, torch.bfloat16, self.autocast):
            if self.case.step:
                loss = self.case.step(model, batch)
            else:
                output = model(**batch) if isinstance(batch, Mapping) else model(batch)
                loss = self.case.loss(output)
        if optimizer:
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def measured_bytes(setup: Setup) -> int:
    """The allocator's peak over two steps, of which the second is steady, with the weights and the batch."""
    optimizer, model = setup.new_optimizer(), setup.case.model
    there = {each.untyped_storage() for each in (*model.parameters(), *model.buffers(), *tensors_in(setup.case.batch))}
    there_bytes = sum(each.nbytes() for each in there)
    if setup.device == "cuda":
        # cuBLAS keeps a workspace for each thread, which the estimate counts with the context.
        torch.nn.Linear(8, 8, device="cuda")(torch.ones(8, 8, device="cuda", requires_grad=True)).sum().backward()
        before_bytes = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        setup.step(optimizer)
        setup.step(optimizer)
        return there_bytes + torch.cuda.max_memory_allocated() - before_bytes
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
        for _ in range(2 if optimizer else 1):
            setup.step(optimizer)
    events = [each for each in profiler.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = (each.nbytes() for each in sorted(events, key=lambda each: each.start_ns()))
    return there_bytes + max(itertools.accumulate(changes))


def memsafe_bytes(setup: Setup) -> int:
    case = setup.case
    options = {"step": case.step, "loss": case.loss, "optimizer": setup.make_optimizer, "autocast": setup.autocast}
    budget = memsafe.tensor_budget(case.model, case.loader or case.batch, **options)
    return budget.total_bytes - budget.breakdown.get("context", 0)  # No allocator sees the context.


def mem_tracker_bytes(setup: Setup) -> int:
    """On real tensors, where it sees all that it would on fake ones."""
    from torch.distributed._tools.mem_tracker import MemTracker

    optimizer, tracker = setup.new_optimizer(), MemTracker()
    tracker.track_external(setup.case.model, *[optimizer] if optimizer else [], *tensors_in(setup.case.batch))
    with tracker:
        for _ in range(2 if optimizer else 1):
            tracker.reset_mod_stats()
            setup.step(optimizer)
    peaks = tracker.get_tracker_snapshot("peak")
    return max(peak["Total"] for device, peak in peaks.items() if device.type == setup.device)


def torchinfo_bytes(setup: Setup) -> int:
    """Its "Estimated Total Size"."""
    import torchinfo

    batch = setup.case.batch
    found = torchinfo.summary(setup.case.model, input_data=batch if isinstance(batch, Mapping) else [batch], verbose=0)
    return found.total_input + found.total_output_bytes + found.total_param_bytes


def weights_rule_bytes(setup: Setup) -> int:
    return 4 * sum(each.nbytes for each in setup.case.model.parameters())


def compare(model: str, mode: str, size: int | None, device: str, rivals: bool) -> dict[str, Any]:
    gc.collect()
    setup = Setup.build(model, mode, size, device)
    estimates = {"memsafe": memsafe_bytes(setup)}
    batch_size = setup.case.loader.batch_size if setup.case.loader else len(tensors_in(setup.case.batch)[0])
    row = {"model": model, "mode": mode, "batch_size": batch_size}
    row |= {"measured_bytes": measured_bytes(setup), "estimated_bytes": estimates}
    for name, estimate in zip(RIVALS, (mem_tracker_bytes, torchinfo_bytes, weights_rule_bytes), strict=True):
        with contextlib.suppress(Exception):  # One that is not installed or cannot take the model leaves a gap.
            estimates |= {name: estimate(setup)} if rivals else {}
    return row


def error(row: Mapping[str, Any], name: str) -> float | None:
    estimate = row["estimated_bytes"].get(name)
    return estimate and estimate / row["measured_bytes"] - 1


def summary(rows: list[dict[str, Any]], name: str) -> tuple[float, float, float] | None:
    """The median and the worst error, and the furthest too low."""
    errors = [each for row in rows if (each := error(row, name)) is not None]
    return (statistics.median(map(abs, errors)), max(map(abs, errors)), max(0, -min(errors))) if errors else None


def is_accurate(rows: list[dict[str, Any]]) -> bool:
    limits = MOST_MEDIAN, MOST_WORST, MOST_TOO_LOW
    return all(figure <= limit for figure, limit in zip(summary(rows, "memsafe"), limits, strict=True))


def cells(rows: list[dict[str, Any]], names: tuple[str, ...]) -> Iterator[list[str]]:
    yield ["model", "step", "batch", "measured", *names]
    for row in rows:
        errors = ("-" if (each := error(row, name)) is None else f"{each:+.1%}" for name in names)
        yield [row["model"], row["mode"], str(row["batch_size"]), format_bytes(row["measured_bytes"]), *errors]
    summaries = [summary(rows, name) for name in names]
    for index, label in enumerate(("median error", "worst error", "furthest too low")):
        yield [label, "", "", "", *(f"{each[index]:.1%}" if each else "-" for each in summaries)]


def seven_billion() -> bool:
    """Asks for a capacity that it exceeds, so that the time includes working out what would help."""
    case, start = budget_models.llama_7b(), time.perf_counter()
    print(memsafe.tensor_budget(case.model, case.batch, optimizer=torch.optim.AdamW, device="cuda", capacity="80GiB"))
    seconds, peak_bytes = time.perf_counter() - start, own_peak_bytes()
    print(f"\nestimated in {seconds:.1f} s, by a process that peaked at {format_bytes(peak_bytes)}")
    return seconds < MOST_7B_SECONDS and peak_bytes < MOST_7B_BYTES


def runs(model: str, size: int | None, variants: bool) -> list[tuple[str, int | None]]:
    """Each one's step and batch size."""
    if model in LOADER_RUNS:
        return [("adamw", each) for each in ((size,) if size else LOADER_RUNS[model])]
    others = [(mode, size or own) for name, mode, own in VARIANTS if name == model and variants]
    return [*((mode, size) for mode in OPTIMIZERS), *others]


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=f"of {', '.join(MODELS)} (default: the first seven)")
    add("--batch-size", type=arguments.positive_int, help="in place of each model's own")
    add("--no-variants", action="store_true", help="leave out autocast and checkpointing")
    add("--no-rivals", action="store_true", help=f"leave out {', '.join(RIVALS)}")
    add("--7b", dest="seven_billion", action="store_true", help="instead, time an estimate for a 7B model on meta")
    add("--json", type=arguments.output_file, metavar="FILE")
    options = parser.parse_args(argv)
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"unknown model {min(unknown)!r}: choose from {', '.join(MODELS)}")
    if options.seven_billion:
        return int(not seven_billion())
    device, rows = "cuda" if torch.cuda.is_available() else "cpu", []
    for model in options.models or budget_models.MAIN:
        for mode, size in runs(model, options.batch_size, not options.no_variants):
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    rows.append(compare(model, mode, size, device, not options.no_rivals))
            except ModuleNotFoundError as missing:
                reports.progress(f"{model} is left out: {missing.name} is not installed")
                break
            reports.progress(f"{model}, {mode}: {error(rows[-1], 'memsafe'):+.1%}")
            if options.json:  # After each row, so that a run that is cut short keeps what it has.
                reports.write_json(options.json, machine=reports.machine(), device=device, rows=rows)
    if not rows:
        return 1
    print(reports.markdown(list(cells(rows, ("memsafe", *(() if options.no_rivals else RIVALS))))))
    return int(not is_accurate(rows))


if __name__ == "__main__":
    sys.exit(arguments.exit_status(main))
