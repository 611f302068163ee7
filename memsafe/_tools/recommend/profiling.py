"""Loads samples by hand in the measuring process, to see what each part of the work costs."""

import itertools
import os
import time
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from memsafe._base.text import MIB
from memsafe._parity import torch_private
from memsafe._parity.leaves import data_bytes
from memsafe._system import ProcessUsage, process_usage, processes, trim_heap
from memsafe._tools.recommend.job import Job
from memsafe._tools.recommend.messages import Activity, Profile, ProfileOrder

_TRAINING_BATCH_SIZE, _EVALUATION_BATCH_SIZE = 64, 256
_CHOSEN_BATCH_BYTES = 64 * MIB
_CHOSEN_BATCHES_THAT_FIT = 16
_GROWTH_NOISE_BYTES = 2 * MIB
_GROWTH_INTERVALS = 4


class BadInput(Exception):
    """Carries an error in the arguments, which is raised for the caller as it is."""


class _Weighing(NamedTuple):
    samples: int
    private_bytes: int
    size_bytes: int
    """With the pages that are still shared with the parent."""


def own_usage() -> ProcessUsage:
    return process_usage(os.getpid()) or ProcessUsage(0, 0)


def profile(job: Job, order: ProfileOrder, activity: Activity, by_value: bool) -> Profile:
    before, inherited_bytes = own_usage(), processes.rough_own_usage().private_bytes
    activity.now = "`len(dataset)`", None
    loader = _checked_loader(job, 1)
    info = _WatchedWorkerInfo(job.dataset)
    reader = _Reader(job, loader, activity, info if job.iterable or loader.worker_init_fn else None)
    # The first sample may open files and fill caches, so its time counts only if there is no other.
    samples, taken = reader.take(1, 0.0)
    if not taken:
        raise BadInput(_empty(job))
    sample_bytes, batch_size = data_bytes(samples, in_objects=True), reader.first_batch_size
    if job.chooses_batch_size:
        batch_size = _choose_batch_size(job, sample_bytes, order.allowance_bytes)
    epoch_samples = _epoch_samples(job, _checked_loader(job, batch_size), batch_size)
    if epoch_samples == 0:
        raise BadInput(_empty(job))
    # Part of a batch is enough to tell that the whole of it will not fit.
    most = max(1, min(batch_size, epoch_samples or batch_size, order.allowance_bytes // (4 * max(1, sample_bytes))))
    first_costs, start = reader.restart_clock(), time.perf_counter()
    deadline = start + order.seconds
    if first_costs.waiting_seconds + first_costs.transform_seconds < order.patience_seconds:
        more, more_taken = reader.take(most, deadline)
        if more_taken:
            samples, taken = more, more_taken
        del more

    sample_bytes = data_bytes(samples, in_objects=True) // taken
    full = min(batch_size, epoch_samples or (taken if reader.exhausted else batch_size))
    held_bytes = own_usage().private_bytes - before.private_bytes + (full - taken) * sample_bytes
    batch_bytes = 0
    weighings: list[_Weighing] = []
    # Each interval counts from the last weighing, so a stall spoils one of them and the overtime makes up for it.
    due_at, deadline = start, deadline + order.seconds
    while taken:
        batch_bytes = max(batch_bytes, data_bytes(reader.collate(samples, taken), in_objects=True) * full // taken)
        samples, taken = None, 0
        if time.perf_counter() >= due_at:
            trim_heap()
            sizes_bytes = own_usage().private_bytes, processes.rough_own_usage().private_bytes
            weighings.append(_Weighing(reader.costs.samples, *sizes_bytes))
            due_at = time.perf_counter() + order.seconds / _GROWTH_INTERVALS
        if len(weighings) <= _GROWTH_INTERVALS and time.perf_counter() < deadline:
            samples, taken = reader.take(most, deadline)

    if reader.exhausted and epoch_samples is None:
        epoch_samples = reader.costs.samples + 1
    costs = reader.costs if reader.costs.samples else first_costs
    growth_bytes, allocates = _growth(weighings)
    return Profile(
        batch_size=batch_size,
        epoch_samples=epoch_samples,
        sample_bytes=sample_bytes,
        batch_bytes=batch_bytes,
        waiting_seconds=max(0.0, costs.waiting_seconds) / costs.samples,
        transform_seconds=costs.transform_seconds / costs.samples,
        collation_seconds=reader.costs.collation_seconds / reader.costs.collated,
        held_bytes=max(0, held_bytes),
        growth_bytes_per_sample=growth_bytes,
        growth_cap_bytes=None if allocates else inherited_bytes,
        shards=info.counted,
        by_value=by_value,
    )


def _growth(weighings: list[_Weighing]) -> tuple[float, bool]:
    """Bytes kept for each sample, and whether they are new ones rather than copies of the parent's pages."""
    if len(weighings) < 3:
        return 0.0, False
    first, *between, last = weighings
    middle = min(between, key=lambda each: abs(2 * each.samples - first.samples - last.samples))
    early_bytes, late_bytes = middle.private_bytes - first.private_bytes, last.private_bytes - middle.private_bytes
    bytes_per_sample = late_bytes / (last.samples - middle.samples)
    # A process that is only warming up gains much less from each sample of the second half.
    warms_up = 2 * bytes_per_sample * (middle.samples - first.samples) < early_bytes
    if warms_up or min(early_bytes, late_bytes) < _GROWTH_NOISE_BYTES:
        return 0.0, False
    # A copied page makes a process no larger. Its commit would not tell: a leak may fill heap that the parent freed.
    return bytes_per_sample, 2 * (last.size_bytes - middle.size_bytes) > late_bytes


def _checked_loader(job: Job, batch_size: int) -> DataLoader[Any]:
    if not job.iterable and not {"sampler", "batch_sampler"} & job.given.keys():
        if not hasattr(job.dataset, "__len__"):
            raise BadInput(TypeError("the dataset has no `__len__`. Add one, or pass a sampler."))
        if len(job.dataset) == 0:
            raise BadInput(_empty(job))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return DataLoader(job.dataset, **job.kwargs(batch_size, 1, 2, False))
    except (TypeError, ValueError) as error:
        raise BadInput(error) from None


def _empty(job: Job) -> ValueError:
    hint = " With drop_last=True it needs at least one whole batch." if job.given.get("drop_last") else ""
    return ValueError(
        f"the dataset ({type(job.dataset).__name__}) or its sampler is empty, so there is nothing to measure. "
        f"Check its path and filters.{hint}"
    )


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None


def _epoch_samples(job: Job, loader: DataLoader[Any], batch_size: int) -> int | None:
    length = _length(loader)
    if not length or "batch_sampler" in job.given:
        return length and length * batch_size
    return min(length * batch_size, _length(job.dataset if job.iterable else loader.sampler) or length * batch_size)


def _choose_batch_size(job: Job, sample_bytes: int, allowance_bytes: int) -> int:
    room_bytes = min(_CHOSEN_BATCH_BYTES, allowance_bytes // _CHOSEN_BATCHES_THAT_FIT)
    usual = _TRAINING_BATCH_SIZE if job.train else _EVALUATION_BATCH_SIZE
    most = min(usual, room_bytes // max(1, sample_bytes), _length(job.given.get("sampler", job.dataset)) or usual)
    return 1 << (max(1, most).bit_length() - 1)


class _WatchedWorkerInfo:
    """That of an only worker. A dataset cannot split itself among workers without asking how many there are."""

    def __init__(self, dataset: Any) -> None:
        self._info = torch_private.make_worker_info(0, 1, torch.initial_seed(), dataset)
        self.counted = False

    def __getattr__(self, name: str) -> Any:
        self.counted |= name == "num_workers"
        return getattr(self._info, name)


class _Costs:
    samples = collated = 0
    waiting_seconds = transform_seconds = collation_seconds = 0.0


class _Reader:
    def __init__(self, job: Job, loader: DataLoader[Any], activity: Activity, info: object) -> None:
        self._dataset, self._loader, self._activity, self._info = job.dataset, loader, activity, info
        self.costs, self.exhausted = _Costs(), False
        self.first_batch_size: int = job.given.get("batch_size") or 1
        self._iterable, self._reads_many = job.iterable, bool(getattr(job.dataset, "__getitems__", None))
        self._sample_seconds = 0.0
        self._source = self._items()

    def restart_clock(self) -> _Costs:
        costs, self.costs = self.costs, _Costs()
        return costs

    def take(self, most: int, deadline: float) -> tuple[Any, int]:
        """What `collate_fn` takes, and how many samples that is: at least one if any is left, whatever the time."""
        torch_private.swap_worker_info(self._info)
        _, sleeps = processes.activity()
        start, cpu_start, queued_start = time.perf_counter(), time.process_time(), processes.queued_seconds()
        try:
            samples, taken = self._read(most, deadline)
        finally:
            torch_private.swap_worker_info(None)
        cpu_seconds, seconds = time.process_time() - cpu_start, time.perf_counter() - start
        self._sample_seconds = seconds / max(1, taken)
        self.costs.samples += taken
        self.costs.transform_seconds += cpu_seconds
        # Time in the queue for a busy CPU is not the storage's fault, nor is what a hypervisor takes between sleeps.
        if not sleeps or processes.activity()[1] != sleeps:
            self.costs.waiting_seconds += seconds - cpu_seconds - (processes.queued_seconds() - queued_start)
        return samples, taken

    def collate(self, samples: Any, taken: int) -> Any:
        self._activity.now = "`collate_fn`", None
        cpu_start = time.process_time()
        batch = self._loader.collate_fn(samples if self._loader.batch_sampler is not None else samples[0])
        self.costs.collation_seconds += time.process_time() - cpu_start
        self.costs.collated += taken
        return batch

    def _read(self, most: int, deadline: float) -> tuple[Any, int]:
        if not self._iterable and self._loader.batch_sampler is not None and self._reads_many:
            # One call cannot be cut short, so it is sized by the pace so far.
            in_time = int((deadline - time.perf_counter()) / self._sample_seconds) if self._sample_seconds else 1
            indices = list(itertools.islice(self._source, max(1, min(most, in_time))))
            self.exhausted = not indices
            self._activity.now = "`dataset.__getitems__({!r})`", indices
            return self._dataset.__getitems__(indices) if indices else None, len(indices)
        samples: list[Any] = []
        for item in self._source:
            if self._iterable:
                self._activity.now = "the dataset's next sample", len(samples)
                samples.append(item)
            else:
                self._activity.now = "`dataset[{!r}]`", item
                samples.append(self._dataset[item])
            if len(samples) == most or time.perf_counter() > deadline:
                break
        else:
            self.exhausted = True
        return samples, len(samples)

    def _items(self) -> Iterator[Any]:
        """A stream's samples, or the sampler's indices."""
        if self._loader.worker_init_fn:
            self._activity.now = "`worker_init_fn`", None
            self._loader.worker_init_fn(0)
        self._activity.now = "the dataset's first sample" if self._iterable else "the sampler", None
        if self._iterable:
            yield from self._dataset
        elif self._loader.batch_sampler is None or self._loader.batch_size is not None:
            yield from self._loader.sampler
        else:
            for number, indices in enumerate(map(list, self._loader.batch_sampler)):
                if not number:
                    self.first_batch_size = len(indices)
                yield from indices
