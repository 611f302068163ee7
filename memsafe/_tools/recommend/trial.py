"""Runs the stock loader for a moment in the measuring process, with a loop that does nothing but read its batches."""

import contextlib
import io
import multiprocessing
import pickle
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

from memsafe._base.text import KIB
from memsafe._inspection.leaves import data_bytes, leaves
from memsafe._lanes.collation import is_plain
from memsafe._system import ProcessUsage, process_usage, trim_heap
from memsafe._system.processes import bytes_below_peak, forget_peak
from memsafe._tools.shared.child_main import TaskContext, WorkerPids
from memsafe._tools.shared.loader_memory import Observed
from memsafe._tools.shared.loader_setup import LoaderSetup
from memsafe._tools.shared.sample_costs import own_usage
from memsafe._transport import pickling

FIRST_BATCH = "the first batch"
_WEIGHED_WORKERS = 3
_WORTH_READING_BYTES = 16 * KIB


@dataclass(frozen=True)
class TrialSettings:
    num_workers: int
    prefetch_factor: int
    batch_size: int
    cut_short: bool
    """Whether that is less than the real size, because a whole batch would take too long."""
    seconds: float
    """How long to go on after the first batch."""
    most_seconds: float
    """When to settle for however few batches have come."""
    unbatched: bool
    """Whether the dataset's items have proved to be batches."""
    memsafe_options: dict[str, Any] = field(default_factory=dict)
    """With any, the loader is memsafe's."""


@dataclass(frozen=True)
class Reading:
    """One run of the stock loader."""

    start_seconds: float
    """What an epoch takes beyond its samples at the steady pace."""
    sample_seconds: float
    cpu_seconds: float | None = None
    """For one sample, over all processes."""
    whole_epoch_samples: int | None = None
    """Known if the run reached the end."""
    memory: Observed = field(default_factory=Observed)


def run_trial(trial: TrialSettings, setup: LoaderSetup, context: TaskContext) -> Any:
    """Sends its reading before the workers stop, since stock may take seconds over that."""
    # Reading it here may open handles that cannot be sent to workers.
    context.subject_is_untouched = bool(trial.num_workers)
    trim_heap()
    forget_peak()
    before = own_usage()
    lanes = max(1, trial.num_workers)
    context.activity = FIRST_BATCH, None
    start = time.perf_counter()
    iterator = iter(_loader(setup, trial, context.by_value))
    pids = tuple(child.pid for child in multiprocessing.active_children() if child.pid)
    context.send(WorkerPids(pids))
    arrivals: list[float] = []
    batch, ended, cpu_start, largest_bytes = None, False, 0.0, 0
    for batch in iterator:
        largest_bytes = max(largest_bytes, _consume(batch))
        arrivals.append(time.perf_counter() - start)
        context.activity = "batch {}", len(arrivals)
        if len(arrivals) == lanes:
            cpu_start = _cpu_seconds(pids)
        if _seen_enough(arrivals, lanes, trial):
            break
    else:
        ended = True
    if not arrivals:
        raise ValueError("the dataset gave no batch. With drop_last=True, each worker needs a whole batch of samples")

    counted = len(arrivals) - lanes
    cpu_seconds = (_cpu_seconds(pids) - cpu_start) / (counted * trial.batch_size) if counted >= lanes else None
    batch_seconds = steady_seconds(arrivals, lanes, trial.prefetch_factor if pids else 1)
    main_bytes = own_usage().private_bytes - before.private_bytes
    if not pids:
        # Where the high-water mark cannot be reset, it may date from the imports.
        main_bytes += min(bytes_below_peak(), 3 * data_bytes(batch, in_objects=True))
    usages = [usage for pid in pids[:_WEIGHED_WORKERS] if (usage := process_usage(pid))]
    samples = len(arrivals) * trial.batch_size
    reading = Reading(
        start_seconds=max(0.0, arrivals[-1] - len(arrivals) * batch_seconds),
        sample_seconds=batch_seconds / trial.batch_size,
        cpu_seconds=cpu_seconds,
        whole_epoch_samples=samples if ended else None,
        memory=Observed(max(0, main_bytes), _mean(usages) if usages else None, largest_bytes, samples // lanes),
    )
    context.send(reading)


def _consume(batch: object) -> int:
    """Read and count the large tensors' bytes, as a copy to a device would: only then do they cost page faults."""
    read_bytes = 0
    for leaf in leaves(batch):
        if (
            type(leaf) is torch.Tensor
            and is_plain(leaf)
            and leaf.nbytes >= _WORTH_READING_BYTES
            and leaf.is_contiguous()
        ):
            leaf.detach().resolve_conj().view(-1).view(torch.uint8).numpy().max()
            read_bytes += leaf.nbytes
    return read_bytes


def _seen_enough(arrivals: Sequence[float], lanes: int, trial: TrialSettings) -> bool:
    rounds, rest = divmod(len(arrivals), lanes)
    if rest or not rounds:
        return arrivals[-1] >= trial.most_seconds
    running_seconds = arrivals[-1] - arrivals[0]
    if arrivals[-1] + running_seconds / rounds >= trial.most_seconds:
        return True
    # Slow batches are timed well by fewer rounds.
    settled = rounds >= trial.prefetch_factor + 2 or (rounds >= 2 and running_seconds >= 2 * trial.seconds)
    return settled and running_seconds >= trial.seconds


def steady_seconds(arrivals: Sequence[float], lanes: int, prefetch_factor: int) -> float:
    """The time from one batch to the next, once under way.

    Batches come in bursts of one from each worker, so only whole rounds count. The first rounds were prefetched while
    the last workers started, and would look too quick.
    """
    rounds = arrivals[lanes - 1 :: lanes]
    if len(rounds) < 2:
        return arrivals[-1] / len(arrivals)
    first = min(max(prefetch_factor - 1, len(rounds) // 5), len(rounds) - 2)
    return max(1e-9, (rounds[-1] - rounds[first]) / ((len(rounds) - 1 - first) * lanes))


def _loader(setup: LoaderSetup, trial: TrialSettings, by_value: bool) -> DataLoader[Any]:
    kwargs = setup.informed(trial.unbatched, False).kwargs(
        trial.batch_size, trial.num_workers, trial.prefetch_factor, False
    )
    kwargs["pin_memory"] = False  # A forked process cannot use its parent's CUDA context.
    if trial.cut_short and "batch_sampler" in kwargs:
        kwargs["batch_sampler"] = _CutShort(kwargs["batch_sampler"], trial.batch_size)
    elif trial.cut_short:
        kwargs["batch_size"] = trial.batch_size
    if trial.num_workers:
        kwargs["persistent_workers"] = True  # They must still be there to be weighed if the epoch ends.
    if trial.memsafe_options:
        from memsafe._dataloader import SafeDataLoader  # Only now: stock's forked workers would inherit its imports.

        return SafeDataLoader(setup.dataset, **kwargs, **trial.memsafe_options)
    loader = DataLoader(setup.dataset, **kwargs)
    if by_value and trial.num_workers:
        for name in ("dataset", "collate_fn", "worker_init_fn"):
            vars(loader)[name] = _ByValue(getattr(loader, name))
    return loader


class _ByValue:
    """Arrives in a stock worker as the object itself, even a lambda or a notebook's class."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        file = io.BytesIO()
        pickling.dump(self._value, file, {"dataset": self._value}, by_value=True)
        return pickle.loads, (file.getvalue(),)


class _CutShort:
    def __init__(self, batch_sampler: Iterable[Iterable[Any]], most: int) -> None:
        self._batch_sampler, self._most = batch_sampler, most

    def __iter__(self) -> Iterator[list[Any]]:
        return (list(indices)[: self._most] for indices in self._batch_sampler)


def _cpu_seconds(pids: Sequence[int]) -> float:
    seconds = time.process_time()
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            seconds += sum(psutil.Process(pid).cpu_times()[:2])
    return seconds


def _mean(usages: Sequence[ProcessUsage]) -> ProcessUsage:
    private_bytes, commit_bytes = sum(each.private_bytes for each in usages), sum(each.commit_bytes for each in usages)
    return ProcessUsage(private_bytes // len(usages), commit_bytes // len(usages))
