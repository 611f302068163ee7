"""Makes a lane's batches. The same code runs in the caller's process and in the workers."""

import contextlib
from collections.abc import Callable, Container, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from memsafe._core.model import BadSample
from memsafe._inspection import randomness
from memsafe._inspection.dataset_generators import DatasetGenerators
from memsafe._lanes import collation, gather, state_hooks
from memsafe._lanes.concurrent_reader import ConcurrentReader, Upcoming
from memsafe._lanes.concurrent_reads import ConcurrentReads
from memsafe._lanes.fetch import Fetcher, OnSample, Read
from memsafe._lanes.jobs import LaneRequest
from memsafe._lanes.positions import PositionReader
from memsafe._lanes.progress import SAMPLE, Progress
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import Changes, LaneState, Replay
from memsafe._lanes.state_hooks import PickledState
from memsafe._lanes.streams import rebuild
from memsafe._lanes.streams.position import Fetch, StreamPosition
from memsafe._lanes.streams.reader import Stream, StreamReader
from memsafe._lanes.substitutes import Substitution
from memsafe._torch import torch_private

_STORABLE_INDICES = frozenset({int, str, np.int64, np.int32})


class LaneRunner:
    """Makes the batches of one lane, or of several lanes in turn.

    For a loader with workers, call `ready`, `make` and `changes` for each batch. They overwrite the global random state
    and `get_worker_info()`, so code that uses them in the caller must restore both. With `num_workers=0` the lane
    shares both with the training loop, and only `fetch` and the `..._without_workers` methods are used.

    Args:
        progress: Where a worker records which sample it is reading.
        on_replayed: Called after each batch that was made only to restore a state, once it has been discarded.
        on_first_row: Called with changes for `LaneState.updated` as soon as a stream gives an epoch's first row. They
            allow a replacement process to be checked even if no batch has arrived yet.
        notify: Called with any message for the user about `fetch_concurrency`.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        stacker: collation.Stacker,
        progress: Progress | None = None,
        on_replayed: Callable[[], None] | None = None,
        on_first_row: Callable[[Any], None] | None = None,
        notify: Callable[[str], None] = lambda _: None,
    ) -> None:
        self.spec, self._stacker = spec, stacker
        self._on_replayed, self._on_first_row = on_replayed, on_first_row
        self._progress, self._fetcher = progress or Progress(), Fetcher(spec.dataset, spec.batched, progress)
        self.concurrent = ConcurrentReader(self, self._progress, notify) if spec.fetch_concurrency else None
        self._infos: dict[int, Any] = {}
        self._at_start: dict[int, LaneState] = {}
        """Each lane's state just after its `worker_init_fn`."""
        self._untouched_lane: int | None = None
        self._setup_error: Exception | None = None
        self._randomness = randomness.ChangeTracker()
        self._collate: Callable[[Any], Any] = spec.collate_fn
        self._may_gather = False
        self._first_generators: tuple[DatasetGenerators, Any] | None = None
        self._batch_seed: tuple[int, int] | None = None
        has_hooks = not (spec.iterable or spec.by_position) and state_hooks.has_hooks(spec.dataset)
        self.positions = PositionReader(spec.dataset, is_stream=False) if has_hooks else None
        self._dataset_state: PickledState | None = None
        self._last_index: tuple[Any, ...] = ()
        self._has_fetched = False
        self.stream: StreamReader | None = None
        self._epoch = -1
        self._opened_at: StreamPosition | None = None
        self._last_fetch: Fetch | None = None

    def start_lane(self, lane: int) -> None:
        """Seed a lane and run `worker_init_fn`. As in stock, an error is raised only when a batch is requested."""
        try:
            self._enter(lane, self.spec.datapipe_seed)
        except Exception as error:
            self._setup_error = error

    def make(
        self, request: LaneRequest, on_sample: OnSample | None = None, upcoming: Upcoming = tuple
    ) -> tuple[Any, Sequence[BadSample]]:
        """Return the batch and the samples that were replaced in it. Call `ready` with the request first."""
        if request.isolate and not self.spec.iterable:
            self._fetcher.concurrent_reads = None
            known_bad = request.substitution.known_bad if request.substitution else ()
            self._fetcher.isolate(gather.as_list(request.index), on_sample, known_bad)
        if self.concurrent:
            return self.concurrent.fetch(request, upcoming, on_sample)  # type: ignore[no-any-return]
        return self.fetch(request.index, on_sample, request.substitution)

    def ready(self, request: LaneRequest) -> None:
        """Restore the state that a request needs. As in stock, if this fails, every later request raises that error."""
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

    def prepare(self, lane: int, state: LaneState | None, epoch: int, datapipe_seed: int | None) -> None:
        """Switch to a lane and restore `state`. None means that this runner already has the lane's state.

        Raises:
            StreamDivergedError: A stream gave different rows while it was being brought back to `state`.
        """
        if state is not None:
            self._randomness.forget()
            self._enter(lane, datapipe_seed)
            self._restore(state, lane)
        if self.spec.iterable and (state is not None or epoch != self._epoch):
            self._open_stream(state, epoch, datapipe_seed)

    def open_without_workers(self, state: LaneState, *, is_loaded: bool, datapipe_seed: int | None = None) -> None:
        """Start an epoch with `num_workers=0`.

        If `is_loaded`, `state` comes from a checkpoint and a stream is brought back to it. Otherwise `state` only
        supplies the record of the stream's earlier epochs.
        """
        spec, stacker = self.spec, self._stacker
        torch_private.shard_datapipe(spec.dataset, spec.world_size, spec.rank)
        self._choose_collation()
        if not spec.iterable:
            return

        def make_fetcher() -> Any:
            torch_private.seed_datapipe(spec.dataset, datapipe_seed)
            return spec.stream_fetcher(stacker)

        stream = Stream(spec.dataset, make_fetcher, spec.seeks, shares_random=True)
        position = state.stream or StreamPosition()
        if is_loaded:
            self.stream = rebuild.open_at(stream, position, None if position.fetches else randomness.capture())
        else:
            self.stream = StreamReader(stream, position)

    def load_without_workers(self, state: LaneState) -> None:
        """Restore a map-style dataset's state. The global generators change only if its `load_state_dict` sets them."""
        if self.positions and (state.dataset_state or state.replay):
            self.positions.load(state.dataset_state)
            with randomness.preserved():
                self._replay(state.replay)
        if state.dataset_generators:
            DatasetGenerators(self.spec.dataset, self.spec.collate_fn).restore(state.dataset_generators)

    def state_without_workers(self, before: LaneState) -> LaneState:
        """Return the lane's state after a batch.

        It is recorded now because a signal handler may save during the next batch, when the dataset cannot be asked.
        """
        if self.stream:
            return LaneState(stream=self.stream.position)
        if self.positions and not self._has_fetched and not self.positions.is_due():
            return before
        return before.updated(Changes(None, None, *self._dataset_state_changes()))

    def prepare_by_position(self, process_number: int, base_seed: int, position: int) -> None:
        """Seed a batch from its position, so that any process makes the same one.

        Only `worker_init_fn` sees `process_number`.
        """
        if not self._infos:
            self.prepare(process_number, LaneState(), 0, None)
        self._batch_seed = base_seed, position
        self._seed_by_position(base_seed, position)
        torch_private.swap_worker_info(self.info_by_position(base_seed, position))

    def info_by_position(self, base_seed: int, position: int) -> Any:
        return torch_private.make_worker_info(0, 1, base_seed + position, self.spec.dataset)

    @property
    def dataset_generators(self) -> DatasetGenerators | None:
        """Return the dataset's generators. This is None for a stream, because replay restores them."""
        return self._fetcher.dataset_generators

    def generators_preserved(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context that restores the dataset's generators on exit. In the caller, they are the user's own."""
        return self._generators_at_start()[0].preserved()

    def fetch(
        self,
        index: Any,
        on_sample: OnSample | None = None,
        substitution: Substitution | None = None,
        first_read: Read | None = None,
        concurrent_reads: ConcurrentReads | None = None,
    ) -> tuple[Any, Sequence[BadSample]]:
        """Read and collate one batch from the current state. Return it and the samples that were replaced in it."""
        if self.stream:
            return self._fetch_rows(self.stream, index, on_sample) if self.spec.lanes else self.stream.fetch(index), ()
        if self._may_gather and not concurrent_reads and (batch := self.gather(index)) is not None:
            return batch, ()
        fetcher, index = self._fetcher, gather.as_list(index)
        fetcher.concurrent_reads = concurrent_reads
        if self.positions:  # A batch with substitutes or concurrent reads cannot be replayed from its index alone.
            self._has_fetched = True
            self._last_index = () if substitution or concurrent_reads else (index[:] if type(index) is list else index,)
        bad_samples: Sequence[BadSample] = ()
        if substitution:
            fetcher.dataset_generators = fetcher.dataset_generators or DatasetGenerators(
                self.spec.dataset, self.spec.collate_fn
            )
            samples, bad_samples = fetcher.fetch_replacing(index, substitution, on_sample, first_read)
        else:
            samples = fetcher.fetch_samples(index, on_sample, first_read)
        if concurrent_reads:
            with concurrent_reads.drawing():
                return self._collate(samples), bad_samples
        batch = self._collate(samples)
        if self._batch_seed and fetcher.dataset_generators and fetcher.dataset_generators.made_unseeded_generator():
            # The dataset drew from a generator that it created during this batch, so seed that too and start again.
            del batch, samples
            self._seed_by_position(*self._batch_seed)
            self._batch_seed = None
            return self.fetch(index, None, substitution)
        return batch, bad_samples

    def gather(self, index: Any) -> list[torch.Tensor] | None:
        """Return the batch by a gather, or None if that cannot be done. It draws no numbers and runs no user code."""
        return gather.gather(self.spec.dataset, index, self._stacker.allocate, in_worker=bool(self.spec.lanes))

    def fetch_again(self, request: LaneRequest) -> Any:
        """Make a position-seeded batch a second time, in private memory."""
        self._prepare_for(request)
        return self.spec.collate_fn(self._fetcher.fetch_samples(gather.as_list(request.index)))

    def calls(self, index: Any, skipped: Container[int]) -> dict[int, Callable[[], Any]]:
        return self._fetcher.calls(index, skipped)

    def snapshot(self) -> Any:
        self._fetcher.concurrent_reads = None
        return self._fetcher.snapshot()

    def rewind(self, snapshot: Any) -> None:
        self._fetcher.concurrent_reads = None
        self._fetcher.rewind(snapshot)

    def changes(self) -> Any:
        """Return the lane's changes since the last call or the last restored state, for `LaneState.updated`."""
        return self.concurrent.state_changes() if self.concurrent else self.read_changes()

    def read_changes(self, *, everything: bool = False) -> Any:
        if self.spec.iterable and not self.stream:
            return None  # The stream could not be opened, so the lane's state has not changed.
        if everything and self.dataset_generators:
            self._randomness.forget()
            self.dataset_generators.forget()
            self._dataset_state = None
        dataset_state, replay = self._dataset_state_changes()
        random, dataset_generators = (
            self._randomness.changes(),
            self.dataset_generators and self.dataset_generators.changes(),
        )
        changes = (
            random,
            dataset_generators,
            dataset_state,
            replay,
            self._opened_at,
            self._last_fetch,
        )  # The fields of `Changes`, in a plain tuple because that pickles faster.
        self._opened_at = self._last_fetch = None
        return changes if any(changes) or replay is not None else None

    def _dataset_state_changes(self) -> tuple[PickledState | None, tuple[Any, ...] | None]:
        """Return the `dataset_state` and `replay` fields of `Changes` for the last batch."""
        positions, last_index, self._last_index = self.positions, self._last_index, ()
        if positions is None:
            return None, None
        if not (positions.is_due() or positions.holds_data) and last_index and _is_storable(last_index[0]):
            return None, last_index
        before, self._dataset_state = self._dataset_state, positions.read_dataset()
        return None if self._dataset_state == before else self._dataset_state, ()

    def _prepare_for(self, request: LaneRequest) -> None:
        if request.batch_seed:
            self.prepare_by_position(request.lane, *request.batch_seed)
        else:
            self.prepare(request.lane, request.state, request.epoch, request.datapipe_seed)

    def _enter(self, lane: int, datapipe_seed: int | None) -> None:
        """Make a lane the current one. The first time, seed it and run `worker_init_fn` as a stock worker does."""
        if info := self._infos.get(lane):
            torch_private.swap_worker_info(info)
            return
        spec = self.spec
        if self.positions:  # Lanes in one process share the dataset, and each must start from its first state.
            with randomness.preserved():
                self.positions.load(None)
        if not spec.iterable and self._infos:
            first, snapshot = self._generators_at_start()
            first.rewind(snapshot)
        elif spec.worker_init_fn and not spec.iterable:
            self._generators_at_start()
        randomness.seed_lane(spec.base_seed, lane)
        torch_private.seed_datapipe(spec.dataset, datapipe_seed)
        info = torch_private.make_worker_info(lane, spec.lanes, spec.base_seed + lane, spec.dataset)
        torch_private.swap_worker_info(info)
        shards = spec.lanes * spec.world_size
        torch_private.shard_datapipe(spec.dataset, shards, lane * spec.world_size + spec.rank)
        if spec.worker_init_fn is not None:
            spec.worker_init_fn(lane)
        self._infos[lane] = info
        self._choose_collation()
        if not spec.iterable:
            is_new = spec.worker_init_fn is not None
            self._fetcher.dataset_generators = (
                DatasetGenerators(spec.dataset, spec.collate_fn) if is_new else self._generators_at_start()[0]
            )
        dataset_state = self.positions.read_dataset() if self.positions and spec.worker_init_fn else None
        self._at_start[lane] = LaneState(
            randomness.capture(),
            dataset_state,
            dataset_generators=self.dataset_generators.state() if self.dataset_generators else None,
        )
        self._untouched_lane = lane

    def _choose_collation(self) -> None:
        spec = self.spec
        self._collate = spec.collation(self._stacker)
        is_stacked = spec.batched and self._collate is not spec.collate_fn
        self._may_gather = is_stacked and type(spec.dataset) in (Subset, TensorDataset)

    def _restore(self, state: LaneState, lane: int) -> None:
        """Restore a lane's state. A lane with no batches yet goes back to how its `worker_init_fn` left it."""
        start, is_untouched = self._at_start[lane], self._untouched_lane == lane
        self._untouched_lane = self._dataset_state = None
        if self.positions and (state.dataset_state or not is_untouched):
            with randomness.preserved():
                self.positions.load(state.dataset_state or start.dataset_state)
        if state.replay:
            self._set_generators(state.replay if state.replay.random else start)
            self._replay(state.replay)
        if state.random or not is_untouched:
            self._set_generators(state if state.random else start)
        if self.dataset_generators and not state.random:  # The pool knows none of this lane's generators yet.
            self.dataset_generators.forget()

    def _set_generators(self, source: LaneState | Replay) -> None:
        if self.dataset_generators:
            self.dataset_generators.restore(source.dataset_generators)
        if source.random:
            randomness.restore(source.random)

    def _replay(self, replay: Replay | None) -> None:
        for index in replay.indices if replay else ():
            with contextlib.suppress(Exception):  # The loop already got this error when the batch was first made.
                self._collate(self._fetcher.fetch_samples(index))
            if self._on_replayed:
                self._on_replayed()

    def _generators_at_start(self) -> tuple[DatasetGenerators, Any]:
        if self._first_generators is None:
            dataset_generators = DatasetGenerators(self.spec.dataset, self.spec.collate_fn)
            self._first_generators = dataset_generators, dataset_generators.snapshot()
        return self._first_generators

    def _seed_by_position(self, base_seed: int, position: int) -> None:
        randomness.seed_batch(base_seed, position)
        if self.dataset_generators:
            self.dataset_generators.seed_by_position(base_seed, position)

    def _fetch_rows(self, reader: StreamReader, index: Any, on_sample: OnSample | None) -> Any:
        cells = self._progress.cells

        def count_row(row: Any) -> None:
            cells[SAMPLE] += 1
            if on_sample:
                on_sample(row)

        self._progress.begin(1)
        cells[SAMPLE] = 0
        try:
            return reader.fetch(index, count_row, self._report_first_row)
        finally:
            self._last_fetch = reader.last_fetch

    def _open_stream(self, state: LaneState | None, epoch: int, datapipe_seed: int | None) -> None:
        # The closure below must not hold `self`: a cycle would delay the `finally` blocks of an unfinished `__iter__`.
        spec, stacker, is_seeded = self.spec, self._stacker, self._epoch < 0
        here = self.stream.position if self.stream else None
        if here and epoch != self._epoch:
            here = here.for_next_epoch()
        goes_on = here is not None and (state is None or _is_same_place(here, state.stream))
        if goes_on and epoch == self._epoch:
            return

        def make_fetcher() -> Any:
            nonlocal is_seeded
            if not is_seeded:
                torch_private.seed_datapipe(spec.dataset, datapipe_seed)
            is_seeded = False
            return spec.stream_fetcher(stacker)

        self.stream = self._last_fetch = None
        self._progress.begin(1)  # `sample_timeout` covers `iter(dataset)` too.
        stream, state = Stream(spec.dataset, make_fetcher, spec.seeks, shares_random=False), state or LaneState()
        if here and goes_on:
            self.stream = StreamReader(stream, here._replace(previous=None))
        else:
            target = state.stream or StreamPosition()
            self.stream = rebuild.open_at(stream, target, state.random, self._note_replayed)
        self._opened_at, self._epoch = self.stream.position, epoch

    def _note_replayed(self, is_batch: bool) -> None:
        if is_batch and self._on_replayed:
            self._on_replayed()
        self._progress.begin(1)

    def _report_first_row(self, row_digest: int) -> None:
        if self._on_first_row and self._opened_at:
            self._on_first_row(Changes(opened_at=self._opened_at._replace(first_row=row_digest)))


def _is_same_place(here: StreamPosition, there: StreamPosition | None) -> bool:
    return there is not None and all(
        getattr(here, name) == getattr(there, name) for name in ("fetches", "digest", "earlier_epochs")
    )


def _is_storable(index: Any) -> bool:
    return _STORABLE_INDICES.issuperset(map(type, index if type(index) is list else (index,)))
