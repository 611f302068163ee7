"""Makes a lane's batches as that stock worker would, in whichever process it is asked to."""

import contextlib
from collections.abc import Callable, Container, Sequence
from typing import Any

import torch

from memsafe._core.model import BadSample
from memsafe._inspection import randomness
from memsafe._inspection.held_generators import HeldGenerators
from memsafe._lanes import state_hooks
from memsafe._lanes.concurrent_reads import ConcurrentReads
from memsafe._lanes.fetch import Fetcher, OnSample, Read
from memsafe._lanes.progress import SAMPLE, Progress
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import LaneState
from memsafe._lanes.state_hooks import OwnState
from memsafe._lanes.streams import rebuild
from memsafe._lanes.streams.position import Fetch, StreamPosition
from memsafe._lanes.streams.reader import Stream, StreamReader
from memsafe._lanes.substitutes import Substitution
from memsafe._torch import torch_private


class LaneRunner:
    """It sets the process's global random state and worker info, and leaves it to its owner to put them back.

    Args:
        on_replayed: Called after each batch of a stream that `prepare` makes again, once the batch is thrown away.
        on_first_row: Called in the middle of an epoch's first `fetch` of a stream, with changes for
            `LaneState.updated`. With them, a process that takes over before any batch has arrived is checked too.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        stacker: Callable[..., torch.Tensor],
        progress: Progress | None = None,
        on_replayed: Callable[[], None] | None = None,
        on_first_row: Callable[[Any], None] | None = None,
    ) -> None:
        self.spec, self._stacker = spec, stacker
        self._on_replayed, self._on_first_row = on_replayed, on_first_row
        self._infos: dict[int, Any] = {}
        self._randomness = randomness.Watcher()
        self._progress, self._fetcher = progress or Progress(), Fetcher(spec.dataset, spec.batched, progress)
        self._collate: Callable[[Any], Any] = spec.collate_fn
        self._first_held: tuple[HeldGenerators, Any] | None = None
        self._batch_seed: tuple[int, int] | None = None
        self._saves = not spec.iterable and state_hooks.has_hooks(spec.dataset)
        self._own_state: OwnState | None = None
        self._first_own_state: OwnState | None = None
        self._reader: StreamReader | None = None
        self._epoch = -1
        self._opened_at: StreamPosition | None = None
        self._last_fetch: Fetch | None = None

    def prepare(self, lane: int, state: LaneState | None, epoch: int, datapipe_seed: int | None) -> None:
        """Get ready for a batch. With no `state`, the last batch was this lane's too.

        Raises:
            StreamDivergedError: A stream could not be brought to `state` with the rows that it gave before.
        """
        if state is not None:
            self._randomness.forget()
            if self._saves and lane not in self._infos:
                # Lanes that share this process share one dataset, and each starts from the state found here.
                self._first_own_state = self._first_own_state or OwnState.of(self.spec.dataset.state_dict)
                self._load_own_state(self._first_own_state)
            self._enter(lane, datapipe_seed)
            if self._saves and state.own_state:
                self._load_own_state(state.own_state)
            if self.held:
                self.held.restore(state.held)
            if state.random:
                randomness.restore(state.random)
        if self.spec.iterable and (state is not None or epoch != self._epoch):
            self._open_stream(state, epoch, datapipe_seed)

    def prepare_by_position(self, process_number: int, base_seed: int, position: int) -> None:
        """Get ready for a batch that must be the same in any process. Only `worker_init_fn` sees which this is."""
        if not self._infos:
            self.prepare(process_number, LaneState(), 0, None)
        self._batch_seed = base_seed, position
        self._seed_by_position(base_seed, position)
        torch_private.swap_worker_info(self.info_by_position(base_seed, position))

    def info_by_position(self, base_seed: int, position: int) -> Any:
        return torch_private.make_worker_info(0, 1, base_seed + position, self.spec.dataset)

    @property
    def held(self) -> HeldGenerators | None:
        """A stream's are put back by reading it again."""
        return self._fetcher.held

    def held_preserved(self) -> contextlib.AbstractContextManager[Any]:
        """For loading in the caller's own process, whose dataset holds the very same generators."""
        return self._held_at_start()[0].preserved()

    def fetch(
        self,
        index: Any,
        on_sample: OnSample | None = None,
        substitution: Substitution | None = None,
        first_read: Read | None = None,
        turns: ConcurrentReads | None = None,
    ) -> tuple[Any, Sequence[BadSample]]:
        """The batch, and the samples that were replaced in it."""
        if self._reader:
            return self._fetch_rows(self._reader, index, on_sample), ()
        fetcher = self._fetcher
        fetcher.turns = turns
        bad_samples: Sequence[BadSample] = ()
        if substitution:
            samples, bad_samples = fetcher.fetch_replacing(index, substitution, on_sample, first_read)
        else:
            samples = fetcher.fetch_samples(index, on_sample, first_read)
        with fetcher.drawing():
            batch = self._collate(samples)
        if self._batch_seed and fetcher.held and fetcher.held.missed_seeding() and not turns:
            del batch, samples  # It drew from a generator that it had only just made.
            self._seed_by_position(*self._batch_seed)
            self._batch_seed = None
            return self.fetch(index, None, substitution)
        return batch, bad_samples

    def calls(self, index: Any, skipped: Container[int]) -> dict[int, Callable[[], Any]]:
        return self._fetcher.calls(index, skipped)

    def isolate(self, index: Any, on_sample: OnSample | None, substitution: Substitution | None) -> None:
        if not self.spec.iterable:
            self._fetcher.turns = None
            self._fetcher.isolate(index, on_sample, substitution.known_bad if substitution else ())

    def snapshot(self) -> Any:
        self._fetcher.turns = None
        return self._fetcher.snapshot()

    def rewind(self, snapshot: Any) -> None:
        self._fetcher.turns = None
        self._fetcher.rewind(snapshot)

    def changes(self, *, everything: bool = False) -> Any:
        """For `LaneState.updated`, after each fetch: what has changed since the last call, or since a given state."""
        if self.spec.iterable and not self._reader:
            return None  # It could not be opened, so the lane is where it was.
        if everything and self.held:
            self._randomness.forget()
            self.held.forget()
            self._own_state = None
        own_state = None
        if self._saves and (now := OwnState.of(self.spec.dataset.state_dict)) != self._own_state:
            own_state = self._own_state = now
        changes = (
            self._randomness.changes(),
            own_state,
            self._opened_at,
            self._last_fetch,
            self.held and self.held.changes(),
        )
        self._opened_at = self._last_fetch = None
        return changes if any(changes) else None

    def _enter(self, lane: int, datapipe_seed: int | None) -> None:
        if info := self._infos.get(lane):
            torch_private.swap_worker_info(info)
            return
        spec = self.spec
        if not spec.iterable and self._infos:  # Lanes that share a process each start from the generators as found.
            first, snapshot = self._held_at_start()
            first.rewind(snapshot)
        elif spec.worker_init_fn and not spec.iterable:
            self._held_at_start()
        randomness.seed_lane(spec.base_seed, lane)
        torch_private.seed_datapipe(spec.dataset, datapipe_seed)
        info = torch_private.make_worker_info(lane, spec.lanes, spec.base_seed + lane, spec.dataset)
        torch_private.swap_worker_info(info)
        shards = spec.lanes * spec.world_size
        torch_private.shard_datapipe(spec.dataset, shards, lane * spec.world_size + spec.rank)
        if spec.worker_init_fn is not None:
            spec.worker_init_fn(lane)
        self._infos[lane] = info
        self._collate = spec.collation(self._stacker)
        if not spec.iterable:
            is_new = spec.worker_init_fn is not None
            self._fetcher.held = HeldGenerators(spec.dataset, spec.collate_fn) if is_new else self._held_at_start()[0]

    def _held_at_start(self) -> tuple[HeldGenerators, Any]:
        if self._first_held is None:
            held = HeldGenerators(self.spec.dataset, self.spec.collate_fn)
            self._first_held = held, held.snapshot()
        return self._first_held

    def _seed_by_position(self, base_seed: int, position: int) -> None:
        randomness.seed_batch(base_seed, position)
        if self.held:
            self.held.seed_by_position(base_seed, position)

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

    def _load_own_state(self, own_state: OwnState) -> None:
        dataset = self.spec.dataset
        if own_state.pickled and own_state != OwnState.of(dataset.state_dict):
            with randomness.preserved():
                dataset.load_state_dict(own_state.value())
        self._own_state = None

    def _open_stream(self, state: LaneState | None, epoch: int, datapipe_seed: int | None) -> None:
        # The closure must not hold `self`: a cycle would keep an unfinished `__iter__` from its `finally` blocks.
        spec, stacker, is_seeded = self.spec, self._stacker, self._epoch < 0
        here = self._reader.position if self._reader else None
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

        self._reader = self._last_fetch = None
        stream, state = Stream(spec.dataset, make_fetcher, spec.seeks, shares_random=False), state or LaneState()
        if here and goes_on:
            self._reader = StreamReader(stream, here._replace(previous=None))
        else:
            target = state.stream or StreamPosition()
            self._reader = rebuild.open_at(stream, target, state.random, self._on_replayed)
        self._opened_at, self._epoch = self._reader.position, epoch

    def _report_first_row(self, row_digest: int) -> None:
        if self._on_first_row and self._opened_at:
            self._on_first_row((None, None, self._opened_at._replace(first_row=row_digest), None, None))


def _is_same_place(here: StreamPosition, there: StreamPosition | None) -> bool:
    return there is not None and all(
        getattr(here, name) == getattr(there, name) for name in ("fetches", "digest", "earlier_epochs")
    )
