"""Makes a lane's batches. The same code runs in the caller's process and in the workers."""

import contextlib
import functools
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._core.model import BadSample, Check, Restored
from memsafe._inspection import randomness
from memsafe._inspection.dataset_generators import DatasetGenerators
from memsafe._lanes import collation, gather, late_failures, odd_samples
from memsafe._lanes.carried import CarriedState
from memsafe._lanes.concurrent_reader import ConcurrentReader, Upcoming
from memsafe._lanes.concurrent_reads import ConcurrentReads, DrawOrderError
from memsafe._lanes.fetch import Fetcher, OnSample, Read
from memsafe._lanes.jobs import LaneRequest, samples_in
from memsafe._lanes.progress import Progress
from memsafe._lanes.recorder import Recorder
from memsafe._lanes.restore import Context, NeedsNewWorker, Restore
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import LaneState
from memsafe._lanes.streams.lane import StreamLane
from memsafe._lanes.substitutes import Substitution
from memsafe._lanes.switching import LaneSwitcher, StartedLane
from memsafe._torch import torch_private

_NO_CHANGES: tuple[Any, ...] = (None,) * 4
_NO_STREAM = None, None


def _ignore(*_: Any) -> None:
    pass


class LaneRunner:
    """Makes the batches of one lane, or of several lanes in turn.

    For a loader with workers, call `ready`, `make` and `changes` for each batch. They overwrite the global random state
    and `get_worker_info()`, so code that uses them in the caller must restore both. With `num_workers=0` the lane
    shares both with the training loop, and `LaneInLoop` uses only `choose_collation`, `fetch` and `context`.

    Args:
        progress: Where a worker records which sample it is reading. It is None in the caller.
        on_replayed: Called after each batch that was made only to restore a state, once it has been discarded.
        on_first_row: Called with changes for `LaneState.updated` as soon as a stream gives an epoch's first row. They
            allow a replacement process to be checked even if no batch has arrived yet.
        notify: Called with the topic and the text of any warning for the user.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        stacker: collation.Stacker,
        progress: Progress | None = None,
        on_replayed: Callable[[], None] = _ignore,
        on_first_row: Callable[[Any], None] = _ignore,
        notify: Callable[[str, str], None] = _ignore,
    ) -> None:
        self.spec, self._stacker, self._in_worker = spec, stacker, progress is not None
        self._on_replayed, self._notify = on_replayed, notify
        self._progress = progress or Progress()
        self._fetcher = Fetcher(spec.dataset, spec.batched, progress, spec.collate_fn, notify)
        self.concurrent = ConcurrentReader(self, self._progress, notify) if spec.fetch_concurrency else None
        self._collate: Callable[[Any], Any] = spec.collate_fn
        self._may_gather = False
        self.restored: Restored | None = None
        """What the restores in this process have found out."""
        self.has_just_checked = False
        """Set when `ready` has made batches for a check. Whoever reads it clears it."""
        if spec.lanes:
            self.lanes, self._recorder, self._randomness = LaneSwitcher(spec), Recorder(), randomness.ChangeTracker()
        is_stream = spec.iterable and spec.lanes
        self._stream = StreamLane(spec, stacker, self._progress, on_replayed, on_first_row) if is_stream else None
        self._carried: CarriedState | None = None
        self._checked_lanes: set[int] = set()
        self._is_used = self._records = False
        self._setup_error: Exception | None = None
        self._batch_seed: tuple[int, int] | None = None

    def start_lane(self, lane: int) -> None:
        """Seed a lane and run `worker_init_fn`. As in stock, an error is raised only when a batch is requested."""
        try:
            self.enter(0 if self.spec.by_position else lane, self.spec.datapipe_seed)
        except Exception as error:
            self._setup_error = error

    def ready(self, request: LaneRequest) -> None:
        """Restore the state that a request needs. As in stock, if this fails, every later request raises that error.

        Raises:
            NeedsNewWorker: The lane cannot be restored in this process.
        """
        if self._setup_error:
            raise self._setup_error
        try:
            if self.concurrent:
                self.concurrent.prepare(request, self._prepare_for)
            else:
                self._prepare_for(request)
        except Exception as error:
            self._setup_error = error
            raise

    def make(
        self, request: LaneRequest, on_sample: OnSample | None = None, upcoming: Upcoming = tuple
    ) -> tuple[Any, Sequence[BadSample]]:
        """Return the batch and the samples that were replaced in it. Call `ready` with the request first."""
        self._is_used = True
        if self._stream:
            return self._stream.fetch(request.index, on_sample), ()
        if self._records:
            self._recorder.before(request.index)
        if request.isolate:
            self._fetcher.concurrent_reads = None
            known_bad = request.substitution.known_bad if request.substitution else ()
            self._fetcher.isolate(gather.as_list(request.index), on_sample, known_bad)
        if self.concurrent:
            batch, bad_samples = self.concurrent.fetch(request, upcoming, on_sample)
        else:
            batch, bad_samples = self.fetch(request.index, on_sample, request.substitution)
        if self._records and self._carried:
            self._recorder.note_new_values(request.index, self._carried)
            self._recorder.after(batch, bad_samples)
        return batch, bad_samples

    def make_sendable(self, request: LaneRequest, batch: Any, error: Exception) -> tuple[Any, Sequence[BadSample]]:
        """Make a batch again without the samples that kept it from being packed, or raise `error` with their names."""
        if self._stream or is_out_of_memory(error):
            raise error
        index, batched = gather.as_list(request.index), self.spec.batched
        found, length = {}, samples_in(index) if batched else None
        with contextlib.suppress(RecursionError):
            found = odd_samples.unsendable(batch, length)
        late_failures.name(error, index, found, batched, "could not be sent from the worker")
        if not (found and request.substitution) or len(found) == (length or 0) > 1:
            raise error
        if self.concurrent:
            self.concurrent.close()
        self.rewind(self._fetcher.batch_start)
        batch, bad_samples = self.fetch(index, None, request.substitution.also_bad(late_failures.as_bad(found, error)))
        if self._records:
            self._recorder.after(batch, bad_samples)
        return batch, bad_samples

    def changes(self) -> Any:
        """Return the lane's changes since the last call or the last restored state, for `LaneState.updated`."""
        if self._setup_error:
            return None
        return self.concurrent.state_changes() if self.concurrent else self.read_changes()

    def read_changes(self, *, again: Any = None) -> Any:
        """If the generators have been rewound since the last call, pass its result as `again`."""
        carried, own = self._carried, _NO_CHANGES
        if carried and again:
            self._randomness.forget()
            carried.forget_reports()
            own = (*carried.changes(), again[4])
        elif carried and self._records:
            own = self._recorder.changes(carried)
        # These are the fields of `Changes`, in a plain tuple because that pickles faster.
        changes = self._randomness.changes(), *own, *(self._stream.changes() if self._stream else _NO_STREAM)
        return None if changes == (None,) * 7 else changes

    def fetch(
        self,
        index: Any,
        on_sample: OnSample | None = None,
        substitution: Substitution | None = None,
        first_read: Read | None = None,
        concurrent_reads: ConcurrentReads | None = None,
    ) -> tuple[Any, Sequence[BadSample]]:
        """Read and collate one map-style batch from the current state. Return it and the samples that were replaced."""
        if self._may_gather and not concurrent_reads and (batch := self.gather(index)) is not None:
            return batch, ()
        fetcher, index = self._fetcher, gather.as_list(index)
        fetcher.concurrent_reads = concurrent_reads
        bad_samples: Sequence[BadSample] = ()
        if substitution:
            fetcher.dataset_generators = fetcher.dataset_generators or DatasetGenerators(
                self.spec.dataset, self.spec.collate_fn
            )
            samples, bad_samples = fetcher.fetch_replacing(index, substitution, on_sample, first_read)
        else:
            samples = fetcher.fetch_samples(index, on_sample, first_read)
        collate = functools.partial(self._collate_beside, concurrent_reads) if concurrent_reads else self._collate
        try:
            batch = collate(samples)
        except Exception as error:
            if isinstance(error, DrawOrderError) or is_out_of_memory(error):
                raise
            late_failures.name_in_collation(error, index, samples, self.spec.batched)
            samples = None
            mended = substitution and late_failures.collate_without_odd(fetcher, collate, index, substitution, error)
            if not mended:
                raise
            batch, bad_samples = mended
            del mended
        if self._batch_seed and self._carried and self._carried.has_set_itself_up():
            # What the dataset did on first use is no part of this position's batch, so start that again.
            del batch, samples
            if self.concurrent:
                self.concurrent.close()
            self.prepare_by_position(*self._batch_seed)
            self._batch_seed = None
            return self.fetch(index, None, substitution)
        return batch, bad_samples

    def _collate_beside(self, concurrent_reads: ConcurrentReads, samples: Any) -> Any:
        with concurrent_reads.drawing():
            return self._collate(samples)

    def gather(self, index: Any) -> list[torch.Tensor] | None:
        """Return the batch by a gather, or None if that cannot be done. It draws no numbers and runs no user code."""
        return gather.gather(self.spec.dataset, index, self._stacker.allocate, in_worker=bool(self.spec.lanes))

    def choose_collation(self) -> bool:
        """Return whether batches may need the user's code, and so have a state."""
        spec = self.spec
        self._collate = spec.collation(self._stacker)
        is_stacked = spec.batched and self._collate is not spec.collate_fn
        self._may_gather = is_stacked and type(spec.dataset) in (Subset, TensorDataset)
        return not (self._may_gather and gather.can_gather(spec.dataset, in_worker=bool(spec.lanes)))

    def prepare_by_position(self, base_seed: int, position: int) -> None:
        """Seed a batch from its position. Every process starts as lane 0, so that any makes the same batch."""
        if self.lanes.current is None:
            self.enter(0, None)
        self._batch_seed = base_seed, position
        randomness.seed_batch(base_seed, position)
        if self.dataset_generators:
            self.dataset_generators.seed_by_position(base_seed, position)
        torch_private.swap_worker_info(self.info_by_position(base_seed, position))

    def info_by_position(self, base_seed: int, position: int) -> Any:
        return torch_private.make_worker_info(0, 1, base_seed + position, self.spec.dataset)

    @property
    def dataset_generators(self) -> DatasetGenerators | None:
        return self._fetcher.dataset_generators

    def context(self) -> Context:
        return Context(self.spec, self._make_for_check, self._notify, self._on_replayed)

    def _make_for_check(self, index: Any) -> Any:
        """Make a batch for a check. A crash in it is not blamed on a sample of the request in hand."""
        self._progress.begin(samples_in(index))
        fetcher = Fetcher(self.spec.dataset, self.spec.batched, collate_fn=self.spec.collate_fn)
        return self._collate(fetcher.fetch_samples(gather.as_list(index)))

    def calls(self, index: Any, skipped: Container[int]) -> dict[int, Callable[[], Any]]:
        return self._fetcher.calls(index, skipped)

    def snapshot(self) -> Any:
        self._fetcher.concurrent_reads = None
        return self._fetcher.snapshot()

    def rewind(self, snapshot: Any) -> None:
        self._fetcher.concurrent_reads = None
        self._fetcher.rewind(snapshot)

    def _prepare_for(self, request: LaneRequest) -> None:
        if request.batch_seed:
            self.prepare_by_position(*request.batch_seed)
        elif request.state is not None:
            self._restore(request, request.state)
        if self._stream and self._carried:
            self._stream.open(self._carried, request.state, request.epoch, request.datapipe_seed)

    def enter(self, lane: int, datapipe_seed: int | None) -> StartedLane:
        if self.spec.worker_init_fn and lane not in self.lanes.started:
            self._checked_lanes.clear()
        started = self.lanes.enter(lane, datapipe_seed)
        self._records = self.choose_collation() and not (self.spec.iterable or self.spec.by_position)
        self._carried = started.carried
        self._fetcher.dataset_generators = started.carried.generators
        return started

    def _restore(self, request: LaneRequest, state: LaneState) -> None:
        check, history = request.check or (Check.LAST_BATCH, None)
        is_new = not (self._is_used or self.lanes.started.keys() - {request.lane})
        if self._in_worker and self._records and check is not Check.NONE and not (is_new or state.random):
            raise NeedsNewWorker  # A lane's first batch has no digest that could show what other lanes left behind.
        started = self.enter(request.lane, request.datapipe_seed)
        self._randomness.forget()
        if self._records:
            if state.random:
                if request.lane in self._checked_lanes and check is Check.LAST_BATCH:
                    check = Check.PASSED
                restore, self._is_used = Restore(self.context(), started.carried, state, started.random), True
                self.restored = (
                    restore.run(check, history, is_new=is_new, in_caller=not self._in_worker) or self.restored
                )
                self.has_just_checked = restore.made > 0 and check not in (Check.NONE, Check.PASSED)
                self._checked_lanes |= {request.lane} if state.replay and state.replay.random else set()
            elif not is_new:
                started.carried.reset()
            started.carried.report_against(state)
            self._recorder.continue_from(state, is_eager=len(self.lanes.started) > 1)
        if state.random or not is_new:
            randomness.restore(state.random or started.random)
