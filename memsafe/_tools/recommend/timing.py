"""Runs the stock loader for a moment in the measuring process, with a loop that does nothing but read its batches."""

import contextlib
import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader

from memsafe._base.text import KIB
from memsafe._parity.collation import is_plain
from memsafe._parity.leaves import data_bytes, leaves
from memsafe._system import ProcessUsage, process_usage, trim_heap
from memsafe._system.processes import bytes_below_peak, forget_peak
from memsafe._tools.recommend.job import Job
from memsafe._tools.recommend.messages import Activity, Reading, TrialOrder, Workers
from memsafe._tools.recommend.parcel import ByValue
from memsafe._tools.recommend.profiling import own_usage

_WEIGHED_WORKERS = 3
_WORTH_READING_BYTES = 16 * KIB


def run_trial(job: Job, order: TrialOrder, activity: Activity, by_value: bool, send: Callable[[object], None]) -> None:
    """Sends its reading before the workers stop, since stock may take seconds over that."""
    trim_heap()
    forget_peak()
    before = own_usage()
    lanes = max(1, order.num_workers)
    activity.now = "the first batch", None
    start = time.perf_counter()
    iterator = iter(_loader(job, order, by_value))
    pids = tuple(child.pid for child in multiprocessing.active_children() if child.pid)
    send(Workers(pids))
    arrivals: list[float] = []
    batch, ended, cpu_start, largest_bytes = None, False, 0.0, 0
    for batch in iterator:
        largest_bytes = max(largest_bytes, _consume(batch))
        arrivals.append(time.perf_counter() - start)
        activity.now = "batch {}", len(arrivals)
        if len(arrivals) == lanes:
            cpu_start = _cpu_seconds(pids)
        if _seen_enough(arrivals, lanes, order):
            break
    else:
        ended = True
    if not arrivals:
        raise ValueError("the dataset gave no batch. With drop_last=True, each worker needs a whole batch of samples")

    counted = len(arrivals) - lanes
    cpu_seconds = (_cpu_seconds(pids) - cpu_start) / (counted * order.batch_size) if counted >= lanes else None
    batch_seconds = steady_seconds(arrivals, lanes, order.prefetch_factor if pids else 1)
    main_bytes = own_usage().private_bytes - before.private_bytes
    if not pids:
        # Where the high-water mark cannot be reset, it may date from the imports.
        main_bytes += min(bytes_below_peak(), 3 * data_bytes(batch, in_objects=True))
    usages = [usage for pid in pids[:_WEIGHED_WORKERS] if (usage := process_usage(pid))]
    reading = Reading(
        start_seconds=max(0.0, arrivals[-1] - len(arrivals) * batch_seconds),
        sample_seconds=batch_seconds / order.batch_size,
        cpu_seconds=cpu_seconds,
        main_bytes=max(0, main_bytes),
        worker=_mean(usages) if usages else None,
        whole_epoch_samples=len(arrivals) * order.batch_size if ended else None,
        largest_batch_bytes=largest_bytes,
    )
    send(reading)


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


def _seen_enough(arrivals: Sequence[float], lanes: int, order: TrialOrder) -> bool:
    rounds, rest = divmod(len(arrivals), lanes)
    if rest or not rounds:
        return arrivals[-1] >= order.most_seconds
    running_seconds = arrivals[-1] - arrivals[0]
    if arrivals[-1] + running_seconds / rounds >= order.most_seconds:
        return True
    # Slow batches are timed well by fewer rounds.
    settled = rounds >= order.prefetch_factor + 2 or (rounds >= 2 and running_seconds >= 2 * order.seconds)
    return settled and running_seconds >= order.seconds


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


def _loader(job: Job, order: TrialOrder, by_value: bool) -> DataLoader[Any]:
    kwargs = job.kwargs(order.batch_size, order.num_workers, order.prefetch_factor, False)
    kwargs["pin_memory"] = False  # A forked process cannot use its parent's CUDA context.
    if order.cut_short and "batch_sampler" in kwargs:
        kwargs["batch_sampler"] = _CutShort(kwargs["batch_sampler"], order.batch_size)
    elif order.cut_short:
        kwargs["batch_size"] = order.batch_size
    if order.num_workers:
        kwargs["persistent_workers"] = True  # They must still be there to be weighed if the epoch ends.
    loader = DataLoader(job.dataset, **kwargs)
    if by_value and order.num_workers:
        for name in ("dataset", "collate_fn", "worker_init_fn"):
            vars(loader)[name] = ByValue(getattr(loader, name))
    return loader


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
