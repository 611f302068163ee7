"""Reads and collates samples by hand, as an only worker would, and times each part of that."""

import itertools
import time
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from memsafe._lanes import async_reads
from memsafe._lanes.subsets import reads_whole_batches
from memsafe._system import processes
from memsafe._tools.shared.child_main import BadInput, TaskContext
from memsafe._tools.shared.loader_setup import LoaderSetup
from memsafe._torch import torch_private


class _WatchedWorkerInfo:
    """That of an only worker. A dataset cannot split itself among workers without asking how many there are."""

    def __init__(self, dataset: Any) -> None:
        self._info = torch_private.make_worker_info(0, 1, torch.initial_seed(), dataset)
        self.counted = False

    def __getattr__(self, name: str) -> Any:
        self.counted |= name == "num_workers"
        return getattr(self._info, name)


class Totals:
    samples = collated = 0
    waiting_seconds = transform_seconds = collation_seconds = 0.0

    @property
    def read_seconds(self) -> float:
        return self.waiting_seconds + self.transform_seconds


class SampleReader:
    def __init__(self, setup: LoaderSetup, context: TaskContext) -> None:
        context.activity = "`len(dataset)`", None
        self.setup, self.context, self._dataset = setup, context, setup.dataset
        self.loader = checked_loader(setup, 1)
        self.position = 0
        """How many samples have been read."""
        self.worker_info = _WatchedWorkerInfo(setup.dataset)
        self.totals, self.exhausted = Totals(), False
        self.first_batch_size: int = setup.given.get("batch_size") or 1
        self._iterable = setup.iterable
        self._sample_seconds = 0.0
        self.is_async = False
        """Whether a sample had to be awaited, which torch's own loader does not do."""
        self._source = self._items()

    @property
    def reads_many(self) -> bool:
        is_batched = not self._iterable and self.loader.batch_sampler is not None
        return is_batched and reads_whole_batches(self._dataset, [])

    def skip(self, indices: int) -> None:
        next(itertools.islice(self._source, indices, indices), None)

    def note_sample(self, index: Any, seconds: float) -> None:
        """For a subclass. A stream's index is its position."""

    def restart_clock(self) -> Totals:
        totals, self.totals = self.totals, Totals()
        return totals

    def take(self, most: int, deadline: float) -> tuple[Any, int]:
        """What `collate_fn` takes, and how many samples that is: at least one if any is left, whatever the time."""
        torch_private.swap_worker_info(self.worker_info if self._iterable or self.loader.worker_init_fn else None)
        _, sleeps = processes.activity()
        start, cpu_start, queued_start = time.perf_counter(), time.process_time(), processes.queued_seconds()
        try:
            samples, taken = self._read(most, deadline)
        finally:
            torch_private.swap_worker_info(None)
        cpu_seconds, seconds = time.process_time() - cpu_start, time.perf_counter() - start
        self._sample_seconds = seconds / max(1, taken)
        self.totals.samples += taken
        self.totals.transform_seconds += cpu_seconds
        # Time in the queue for a busy CPU is not the storage's fault, nor is what a hypervisor takes between sleeps.
        if not sleeps or processes.activity()[1] != sleeps:
            self.totals.waiting_seconds += seconds - cpu_seconds - (processes.queued_seconds() - queued_start)
        return samples, taken

    def collate(self, samples: Any, taken: int) -> Any:
        self.context.activity = "`collate_fn`", None
        cpu_start = time.process_time()
        batch = self.loader.collate_fn(samples if self.loader.batch_sampler is not None else samples[0])
        self.totals.collation_seconds += time.process_time() - cpu_start
        self.totals.collated += taken
        return batch

    def _read(self, most: int, deadline: float) -> tuple[Any, int]:
        if self.reads_many:
            # One call cannot be cut short, so it is sized by the pace so far.
            in_time = int((deadline - time.perf_counter()) / self._sample_seconds) if self._sample_seconds else 1
            indices = list(itertools.islice(self._source, max(1, min(most, in_time))))
            self.exhausted, self.position = not indices, self.position + len(indices)
            self.context.activity = "`dataset.__getitems__({!r})`", indices
            return self._awaited(self._dataset.__getitems__(indices)) if indices else None, len(indices)
        samples: list[Any] = []
        began = time.perf_counter()
        for item in self._source:
            if self._iterable:
                self.context.activity = "the dataset's next sample", len(samples)
                samples.append(item)
            else:
                self.context.activity = "`dataset[{!r}]`", item
                samples.append(self._awaited(self._dataset[item]))
            self.note_sample(self.position if self._iterable else item, time.perf_counter() - began)
            self.position, began = self.position + 1, time.perf_counter()
            if len(samples) == most or began > deadline:
                break
        else:
            self.exhausted = True
        return samples, len(samples)

    def _awaited(self, value: Any) -> Any:
        if type(value) is not types.CoroutineType or async_reads.awaits_by_itself(self.loader.collate_fn):
            return value
        self.is_async = True
        return async_reads.awaited(value)

    def _items(self) -> Iterator[Any]:
        """A stream's samples, or the sampler's indices."""
        if self.loader.worker_init_fn:
            self.context.activity = "`worker_init_fn`", None
            self.loader.worker_init_fn(0)
        self.context.activity = "the dataset's first sample" if self._iterable else "the sampler", None
        if self._iterable:
            yield from self._dataset
        elif self.loader.batch_sampler is None or self.loader.batch_size is not None:
            yield from self.loader.sampler
        else:
            for number, indices in enumerate(map(list, self.loader.batch_sampler)):
                if not number:
                    self.first_batch_size = len(indices)
                yield from indices

    CALLERS_OF_USER_CODE = (_read, _items, collate)


def checked_loader(setup: LoaderSetup, batch_size: int) -> DataLoader[Any]:
    if not setup.iterable and not {"sampler", "batch_sampler"} & setup.given.keys():
        if not hasattr(setup.dataset, "__len__"):
            raise BadInput(TypeError("the dataset has no `__len__`. Add one, or pass a sampler."))
        if len(setup.dataset) == 0:
            raise empty_input(setup)
    try:
        return DataLoader(setup.dataset, **setup.kwargs(batch_size, 1, 2, False))
    except (TypeError, ValueError) as error:
        raise BadInput(error) from None


def empty_input(setup: LoaderSetup) -> BadInput:
    hint = " With drop_last=True it needs at least one whole batch." if setup.given.get("drop_last") else ""
    error = ValueError(
        f"the dataset ({type(setup.dataset).__name__}) or its sampler is empty, so there is nothing to measure. "
        f"Check its path and filters.{hint}"
    )
    return BadInput(error)
