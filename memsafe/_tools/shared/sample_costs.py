"""Loads samples by hand in the measuring process, to see what each part of the work totals."""

import functools
import math
import os
import time
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from memsafe._base.text import MIB, format_bytes
from memsafe._inspection.leaves import data_bytes
from memsafe._system import ProcessUsage, process_usage, processes, trim_heap
from memsafe._tools.shared.child import Failure, GuardedChild
from memsafe._tools.shared.child_main import TaskContext
from memsafe._tools.shared.dataset_child import error_for
from memsafe._tools.shared.growth import Weighing, growth
from memsafe._tools.shared.loader_setup import LoaderSetup
from memsafe._tools.shared.prebatched import Prebatched, prebatched
from memsafe._tools.shared.sample_reader import SampleReader, checked_loader, empty_input

_TRAINING_BATCH_SIZE, _EVALUATION_BATCH_SIZE = 64, 256
_CHOSEN_BATCH_BYTES = 64 * MIB
_CHOSEN_BATCHES_THAT_FIT = 16
_GROWTH_INTERVALS = 4
_PATIENCE_SHARE = 0.25


@dataclass(frozen=True)
class SampleCosts:
    """Where the time and the memory go when one process loads the dataset. Times are for one sample."""

    batch_size: int
    """Samples in a batch, which is 1 without batching."""
    epoch_samples: int | None
    sample_bytes: int
    batch_bytes: int
    waiting_seconds: float
    transform_seconds: float
    collation_seconds: float
    held_bytes: int
    """What the process had gained with a batch's samples in hand."""
    growth_bytes_per_sample: float
    growth_cap_bytes: int | None
    """Where the growth must end, if it does."""
    shards: bool
    """Whether the dataset asked how many workers there are."""
    by_value: bool
    """Whether torch would be unable to send the dataset or its functions to a spawned worker."""
    reads_many: bool = False
    """Whether a batch's samples come from one call of `__getitems__`."""
    prebatched: Prebatched = "no"
    """Whether the items that would be batched are batches already."""
    setup_seconds: float = 0.0
    """How much longer a process's first sample takes, as when it opens a client."""
    is_async: bool = False

    @property
    def mostly_waits(self) -> bool:
        return self.waiting_seconds > self.cpu_seconds

    @property
    def keeps_samples(self) -> bool:
        """As a cache or a leak does."""
        return bool(self.growth_bytes_per_sample) and self.growth_cap_bytes is None

    @property
    def growth_note(self) -> str:
        cure = "Reading Python objects copies their pages into each worker: keep long lists in a SharedList."
        cure = "Look for a cache or a leak." if self.keeps_samples else cure
        return f"Each loading process grows by {format_bytes(self.growth_bytes_per_sample)} a sample. {cure}"

    @property
    def epoch_batches(self) -> int | None:
        return self.epoch_samples and -(-self.epoch_samples // self.batch_size)

    @property
    def cpu_seconds(self) -> float:
        return self.transform_seconds + self.collation_seconds

    @property
    def seconds(self) -> float:
        return max(1e-9, self.waiting_seconds + self.cpu_seconds)


def own_usage() -> ProcessUsage:
    return process_usage(os.getpid()) or ProcessUsage(0, 0)


def measure_costs(child: GuardedChild, time_limit: float, seconds: float, allowance_bytes: int) -> SampleCosts:
    """Read samples for `seconds`, or up to twice that after a stall."""
    patience_seconds = time_limit * _PATIENCE_SHARE
    answer = child.run(
        functools.partial(_measure, seconds=seconds, patience_seconds=patience_seconds, allowance_bytes=allowance_bytes)
    )
    if isinstance(answer, Failure):
        raise error_for(answer, child.tool, time_limit)
    return answer


def _measure(
    setup: LoaderSetup, context: TaskContext, seconds: float, patience_seconds: float, allowance_bytes: int
) -> SampleCosts:
    return costs_of(SampleReader(setup, context), seconds, patience_seconds, allowance_bytes)


def costs_of(reader: SampleReader, seconds: float, patience_seconds: float, allowance_bytes: int) -> SampleCosts:
    """In the child. If the first sample takes longer than `patience_seconds`, it is the only one."""
    setup, before, inherited_bytes = reader.setup, own_usage(), processes.rough_own_usage().private_bytes
    # The first sample may open files and fill caches, so its time counts only if there is no other.
    samples, taken = reader.take(1, 0.0)
    if not taken:
        raise empty_input(setup)
    sample_bytes, batch_size = data_bytes(samples, in_objects=True), reader.first_batch_size
    is_batched = reader.loader.batch_sampler is not None and isinstance(samples, list)
    items_are_batches = prebatched(setup.dataset, samples[0]) if is_batched else "no"
    setup = setup.informed(items_are_batches == "yes", keeps_samples=False)
    reader.loader = checked_loader(setup, 1)
    if setup.chooses_batch_size:
        batch_size = _choose_batch_size(setup, sample_bytes, allowance_bytes)
    epoch_samples = _epoch_samples(setup, checked_loader(setup, batch_size), batch_size)
    if epoch_samples == 0:
        raise empty_input(setup)
    most = samples_that_fit(min(batch_size, epoch_samples or batch_size), sample_bytes, allowance_bytes)
    first_totals, start = reader.restart_clock(), time.perf_counter()
    deadline = start + seconds
    if first_totals.read_seconds < patience_seconds:
        more, more_taken = reader.take(most, deadline)
        if more_taken:
            samples, taken = more, more_taken
        del more

    sample_bytes = data_bytes(samples, in_objects=True) // taken
    full = min(batch_size, epoch_samples or (taken if reader.exhausted else batch_size))
    held_bytes = own_usage().private_bytes - before.private_bytes + (full - taken) * sample_bytes
    batch_bytes = 0
    weighings: list[Weighing] = []
    # Each interval counts from the last weighing, so a stall spoils one of them and the overtime makes up for it.
    due_at, deadline = start, deadline + seconds
    due_samples, is_whole = 0.0, True
    while taken:
        if is_whole:
            batch_bytes = max(batch_bytes, data_bytes(reader.collate(samples, taken), in_objects=True) * full // taken)
        samples, taken = None, 0
        if time.perf_counter() >= due_at or reader.totals.samples >= due_samples:
            trim_heap()
            sizes_bytes = own_usage().private_bytes, processes.rough_own_usage().private_bytes
            weighings.append(Weighing(reader.totals.samples, *sizes_bytes))
            due_at = time.perf_counter() + seconds / _GROWTH_INTERVALS
            # A short epoch would end before enough time had passed.
            due_samples = reader.totals.samples + (epoch_samples or math.inf) / (2 * _GROWTH_INTERVALS)
        if len(weighings) <= _GROWTH_INTERVALS and time.perf_counter() < deadline:
            samples, taken = reader.take(most, min(due_at, deadline))
            is_whole = taken == most

    if reader.exhausted and epoch_samples is None:
        epoch_samples = reader.totals.samples + 1
    totals = reader.totals if reader.totals.samples else first_totals
    growth_bytes, allocates = growth(weighings)
    return SampleCosts(
        batch_size=batch_size,
        epoch_samples=epoch_samples,
        sample_bytes=sample_bytes,
        batch_bytes=batch_bytes,
        waiting_seconds=max(0.0, totals.waiting_seconds) / totals.samples,
        transform_seconds=totals.transform_seconds / totals.samples,
        collation_seconds=reader.totals.collation_seconds / reader.totals.collated,
        held_bytes=max(0, held_bytes),
        growth_bytes_per_sample=growth_bytes,
        growth_cap_bytes=None if allocates else inherited_bytes,
        shards=reader.worker_info.counted,
        by_value=reader.context.by_value,
        reads_many=reader.reads_many,
        prebatched=items_are_batches,
        setup_seconds=max(0.0, first_totals.read_seconds - totals.read_seconds / totals.samples),
        is_async=reader.is_async,
    )


def samples_that_fit(batch_size: int, sample_bytes: int, allowance_bytes: int) -> int:
    """Part of a batch is enough to tell that the whole of it will not fit."""
    return max(1, min(batch_size, allowance_bytes // (4 * max(1, sample_bytes))))


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def _epoch_samples(setup: LoaderSetup, loader: DataLoader[Any], batch_size: int) -> int | None:
    length = _length(loader)
    if not length or "batch_sampler" in setup.given:
        return length and length * batch_size
    return min(length * batch_size, _length(setup.dataset if setup.iterable else loader.sampler) or length * batch_size)


def _choose_batch_size(setup: LoaderSetup, sample_bytes: int, allowance_bytes: int) -> int:
    room_bytes = min(_CHOSEN_BATCH_BYTES, allowance_bytes // _CHOSEN_BATCHES_THAT_FIT)
    usual = _TRAINING_BATCH_SIZE if setup.train else _EVALUATION_BATCH_SIZE
    most = min(usual, room_bytes // max(1, sample_bytes), _length(setup.given.get("sampler", setup.dataset)) or usual)
    return 1 << (max(1, most).bit_length() - 1)
