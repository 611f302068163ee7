"""The iterators that a loader hands out. They draw stock's random numbers, in stock's order."""

import time
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from memsafe._base import notices
from memsafe._core.estimate import UsageEstimate
from memsafe._core.tuner import Tuner
from memsafe._loader import resume
from memsafe._loader.checkpoint import Checkpoint, length_of
from memsafe._loader.direct_reader import DirectReader
from memsafe._loader.lightning import ReadAhead
from memsafe._parity import collation, indices, torch_private
from memsafe._parity.epoch import Epoch, SamplerSnapshot
from memsafe._parity.gather import Gather, GatheringPool
from memsafe._parity.lane_state import LaneState
from memsafe._parity.schedule import Lane, Schedule
from memsafe._parity.spec import WorkerSpec
from memsafe._runtime import auto, failures
from memsafe._runtime.pinning import DirectPinner
from memsafe._runtime.pool import Pool
from memsafe._runtime.reporter import Reporter
from memsafe._runtime.terms import Terms
from memsafe._worker.main_guard import MissingGuardError

# Persistent workers are taken to serve this many epochs, when their start is weighed against what they save.
_PERSISTENT_EPOCHS = 3


@dataclass
class LoaderState:
    """What a loader keeps from one iterator to the next."""

    reporter: Reporter = field(default_factory=Reporter)
    estimate: UsageEstimate = field(default_factory=UsageEstimate)
    tuner: Tuner | None = None
    epoch: Epoch | None = None
    checkpoint: Checkpoint | None = None
    """Loaded, and not yet iterated from."""
    read_ahead: ReadAhead | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "epoch": None, "read_ahead": None}


class _Iterator(torch_private.BaseIterator):
    """A subclass only so that `isinstance` checks hold: none of the base class's state is set up or used."""

    _epoch: Epoch

    def __init__(self, loader: DataLoader[Any], memory: LoaderState) -> None:
        self._memory, self._reporter = memory, memory.reporter
        self._dataset, self._num_workers = loader.dataset, loader.num_workers
        self._index_sampler = torch_private.index_sampler(loader)
        self._iterable = isinstance(loader.dataset, IterableDataset)
        self._datapipe_group = torch_private.datapipe_group(loader.dataset)
        self._promised_length: int | None = None
        self._checkpoint = memory.checkpoint
        self._profile_name = f"enumerate(DataLoader)#{type(self).__name__}.__next__"

    def __next__(self) -> Any:
        reporter, epoch = self._reporter, self._epoch
        if self._checkpoint:
            self._checkpoint = self._memory.checkpoint = None
        started_at = time.perf_counter()
        if self._memory.read_ahead:
            self._memory.read_ahead.note_position(epoch)
        batch: Any
        try:
            if torch_private.is_profiling():
                with torch.autograd.profiler.record_function(self._profile_name):
                    batch = self._next_data()
            else:
                batch = self._next_data()
        except StopIteration:
            epoch.finished = True
            reporter.flush_warnings()
            raise
        except MissingGuardError as error:
            raise error.with_traceback(None) from None  # The engine's frames say nothing about it.
        except Exception as error:
            failures.attach_explanation(error)
            raise
        finally:
            reporter.wait_seconds += time.perf_counter() - started_at
        reporter.batches += 1
        if self._promised_length is not None and epoch.batches > self._promised_length:
            self._warn_of_length()
        return batch

    @property
    def _num_yielded(self) -> int:  # type: ignore[override]
        return self._epoch.batches

    def _shutdown_workers(self) -> None:
        """Frameworks call this on whatever iterator a loader has."""

    def _start_audit(self, loader: DataLoader[Any]) -> None:
        last, audit = self._memory.epoch, self._reporter.audit
        for finding in audit.start_epoch(loader, last.batches if last else 0, bool(last and last.finished)):
            self._reporter.warn_once(*finding)

    def _begin(self, loader: DataLoader[Any], epoch: Epoch) -> None:
        memory = self._memory
        self._epoch = memory.epoch = epoch
        memory.read_ahead = ReadAhead.of(loader)
        self._promised_length = torch_private.length_promised(loader) if self._iterable else None

    def _draw_datapipe_seed(self, loader: DataLoader[Any]) -> int | None:
        seed = torch_private.draw_datapipe_seed(loader, self._datapipe_group)
        torch_private.seed_datapipe(self._dataset, seed)
        return seed

    def _warn_of_length(self) -> None:
        # Programs filter stock's warning by its opening words.
        message = (
            f"Length of IterableDataset {self._dataset} was reported to be {self._promised_length}, "
            f"yet it has given {self._epoch.batches} batches."
        )
        notices.warn(message + " Does each worker take only its own shard?" * bool(self._num_workers))


def _draw_base_seed(loader: DataLoader[Any]) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator))


class DirectIterator(_Iterator):
    """With no workers: each batch is made when it is asked for, from the caller's own random state."""

    def __init__(self, loader: DataLoader[Any], memory: LoaderState, terms: Terms) -> None:
        super().__init__(loader, memory)
        self._pinner, self._buffers = DirectPinner(terms, memory.estimate, memory.reporter), collation.Buffers()
        self._gather = Gather.serving(loader)
        self._loader = loader
        self._reset(loader, first_iter=True)
        if loader.timeout:
            raise AssertionError("timeout needs workers: set timeout=0, or num_workers above 0")

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._start_audit(loader)
        checkpoint = self._checkpoint if first_iter else None
        if checkpoint and not checkpoint.finished:
            epoch, self._indices, self._fetcher = resume.direct(loader, checkpoint, self._reporter, self._buffers.stack)
        else:
            if checkpoint:
                resume.between_epochs(loader, checkpoint)
            datapipe_seed = self._draw_datapipe_seed(loader)
            start = SamplerSnapshot.capture(loader)
            self._indices = indices.iterate(self._index_sampler, as_arrays=bool(self._gather))
            epoch = Epoch(_draw_base_seed(loader) if first_iter else self._epoch.base_seed, start, datapipe_seed)
            if checkpoint:
                self._fetcher = resume.direct_between_epochs(loader, checkpoint, self._buffers.stack, datapipe_seed)
            else:
                before = self._memory.epoch.without_workers if self._memory.epoch else LaneState()
                self._fetcher = DirectReader(loader, self._buffers.stack, before.for_next_epoch())
        epoch.without_workers = self._fetcher.state()
        resume.report(epoch.without_workers, self._reporter)
        self._drawn = epoch.batches
        self._begin(loader, epoch)
        self._reporter.flush_warnings()

    def _next_data(self) -> Any:
        epoch = self._epoch
        if epoch.first_pull is None:
            epoch.first_pull = SamplerSnapshot.capture(self._loader)
            epoch.first_index = index = next(self._indices)
        else:
            index = next(self._indices)
        self._drawn += 1
        try:
            batch = self._gather and self._gather.fetch(index)
            if batch is None:
                batch = self._fetcher.fetch(indices.as_list(index) if self._gather else index)
        except StopIteration:
            epoch.without_workers = self._fetcher.state()
            raise
        except Exception:
            epoch.batches, epoch.without_workers = self._drawn, self._fetcher.state()
            raise
        # Only now: a state saved on a signal must not skip the batch being made.
        epoch.batches, epoch.without_workers = self._drawn, self._fetcher.state()
        return self._pinner.pin_if_planned(batch)


class PooledIterator(_Iterator):
    """With workers, or with a gather that stands in for them."""

    def __init__(self, loader: DataLoader[Any], memory: LoaderState, terms: Terms) -> None:
        super().__init__(loader, memory)
        if not loader.prefetch_factor or loader.prefetch_factor < 0:
            raise AssertionError(f"prefetch_factor must be at least 1 with workers, not {loader.prefetch_factor}")
        self._terms = terms
        self._window = loader.prefetch_factor * loader.num_workers
        if terms.auto:
            self._window = auto.window_batches(getattr(loader.batch_sampler, "batch_size", None))
        self._in_order = getattr(loader, "in_order", True)
        self._lanes = [Lane(number) for number in range(1 if terms.auto else loader.num_workers)]
        self._pool: Pool | GatheringPool | None = None
        self._reset(loader, first_iter=True)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        self._start_audit(loader)
        try:
            checkpoint = self._checkpoint if first_iter else None
            if checkpoint and not checkpoint.finished:
                self._resume(loader, checkpoint)
            elif checkpoint and checkpoint.continues_pool:
                resume.between_epochs(loader, checkpoint, self._lanes)
                self._start(loader, checkpoint.base_seed)
            else:
                if checkpoint:
                    resume.between_epochs(loader, checkpoint)
                self._start(loader, None if first_iter else self._epoch.base_seed)
            self._reporter.flush_warnings()
        except BaseException:
            self._shutdown_workers()
            raise

    def _start(self, loader: DataLoader[Any], base_seed: int | None) -> None:
        schedule = self._new_schedule()
        first = base_seed is None or self._terms.auto  # Seeds by position need a new base for each epoch.
        if base_seed is None or first:
            datapipe_seed = self._draw_datapipe_seed(loader)
            indices.iterate(self._index_sampler)  # Stock does this twice, and a sampler may notice.
            base_seed = _draw_base_seed(loader)
        schedule.base_seed = base_seed
        pool = self._open_pool(loader, base_seed)
        pool.finish_epoch()
        for lane in self._lanes:
            lane.start_epoch()
        if first:
            pool.start_epoch(schedule, datapipe_seed)  # Stock's workers take their copy of the dataset at this point.
        start = SamplerSnapshot.capture(loader)
        schedule.indices = indices.iterate(self._index_sampler, as_arrays=isinstance(pool, GatheringPool))
        later_datapipe_seed = self._draw_datapipe_seed(loader)
        if not first:
            pool.start_epoch(schedule, datapipe_seed := later_datapipe_seed)
        epoch = Epoch(base_seed, start, datapipe_seed, schedule)
        pool.fill()
        epoch.first_index = schedule.first_index
        self._begin(loader, epoch)

    def _resume(self, loader: DataLoader[Any], checkpoint: Checkpoint) -> None:
        schedule = self._new_schedule()
        epoch = resume.pooled(loader, checkpoint, self._reporter, schedule)
        schedule.base_seed = epoch.base_seed
        pool = self._open_pool(loader, epoch.base_seed)
        pool.start_epoch(schedule, epoch.datapipe_seed)
        pool.fill()
        self._begin(loader, epoch)

    def _new_schedule(self) -> Schedule:
        schedule = Schedule(iter(()), self._lanes, self._window, self._in_order)
        if self._terms.auto and (length := length_of(self._index_sampler)):
            schedule.batches_to_come = length * (_PERSISTENT_EPOCHS if self._terms.request.persistent_workers else 1)
        return schedule

    def _tuner(self, loader: DataLoader[Any]) -> Tuner | None:
        terms, memory = self._terms, self._memory
        if terms.auto and memory.tuner is None:
            # These ask for something that only a worker can honour.
            needs_worker = loader.worker_init_fn or loader.timeout or not terms.request.may_restart
            memory.tuner = Tuner(terms.cpus, terms.forks, not needs_worker and (terms.forks or not terms.budget_bytes))
        return memory.tuner if terms.auto else None

    def _open_pool(self, loader: DataLoader[Any], base_seed: int) -> Pool | GatheringPool:
        if self._pool is None:
            spec, memory = WorkerSpec.of(loader, base_seed, self._terms.forks), self._memory
            if gather := Gather.serving(loader):
                self._pool = GatheringPool(gather, spec, self._terms, memory.estimate, memory.reporter)
            else:
                context, tuner = loader.multiprocessing_context, self._tuner(loader)
                self._pool = Pool(spec, context, loader.timeout, self._terms, memory.estimate, memory.reporter, tuner)
            self._close_pool = weakref.finalize(self, self._pool.close)
        return self._pool

    def _next_data(self) -> Any:
        task = self._pool.next_task() if self._pool else None
        if self._iterable:
            for lane in [task.lane] if task else self._lanes:
                resume.report(lane.delivered, self._reporter)
        if task is None:
            if not self._terms.request.persistent_workers:
                self._shutdown_workers()
            raise StopIteration
        self._epoch.batches += 1
        if task.error is None:
            return task.batch
        try:
            raise task.error
        finally:
            task.error = None  # Or the traceback would hold itself, and so this iterator, until a collection.

    def _shutdown_workers(self) -> None:
        if self._pool:
            self._pool = None
            self._close_pool()
