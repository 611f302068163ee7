"""Runs one lane of an iterable dataset in a worker: opens each epoch at the right place, and reads its batches."""

from collections.abc import Callable
from typing import Any

from memsafe._lanes import collation
from memsafe._lanes.carried import CarriedState
from memsafe._lanes.fetch import OnSample
from memsafe._lanes.progress import SAMPLE, Progress
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import Changes, LaneState
from memsafe._lanes.streams import rebuild
from memsafe._lanes.streams.position import Fetch, StreamPosition
from memsafe._lanes.streams.reader import Stream, StreamReader
from memsafe._torch import torch_private


class StreamLane:
    """See `LaneRunner` for the two callbacks."""

    def __init__(
        self,
        spec: WorkerSpec,
        stacker: collation.Stacker,
        progress: Progress,
        on_replayed: Callable[[], None],
        on_first_row: Callable[[Any], None],
    ) -> None:
        self._spec, self._stacker, self._progress = spec, stacker, progress
        self._on_replayed, self._on_first_row = on_replayed, on_first_row
        self.reader: StreamReader | None = None
        self._epoch = -1
        self._opened_at: StreamPosition | None = None
        self._last_fetch: Fetch | None = None

    def open(self, carried: CarriedState, state: LaneState | None, epoch: int, datapipe_seed: int | None) -> None:
        """Go to `state`, or if that is None, on from the present position."""
        if state is None and epoch == self._epoch:
            return
        # The closure below must not hold `self`: a cycle would delay the `finally` blocks of an unfinished `__iter__`.
        spec, stacker, is_seeded = self._spec, self._stacker, self._epoch < 0
        here = self.reader.position if self.reader else None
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

        self.reader = self._last_fetch = None
        self._progress.begin(1)  # `sample_timeout` covers `iter(dataset)` too.
        stream, state = Stream(spec, make_fetcher, carried), state or LaneState()
        if here and goes_on:
            self.reader = StreamReader(stream, here._replace(previous=None))
        else:
            self.reader = rebuild.open_at(stream, state.stream or StreamPosition(), state.random, self._note_replayed)
        self._opened_at, self._epoch = self.reader.position, epoch

    def fetch(self, index: Any, on_sample: OnSample | None) -> Any:
        reader, cells = self.reader, self._progress.cells
        assert reader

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

    def changes(self) -> tuple[StreamPosition | None, Fetch | None]:
        changes = self._opened_at, self._last_fetch
        self._opened_at = self._last_fetch = None
        return changes

    def _note_replayed(self, is_batch: bool) -> None:
        if is_batch:
            self._on_replayed()
        self._progress.begin(1)

    def _report_first_row(self, row_digest: int) -> None:
        if self._opened_at:
            self._on_first_row(Changes(opened_at=self._opened_at._replace(first_row=row_digest)))


def _is_same_place(here: StreamPosition, there: StreamPosition | None) -> bool:
    return there is not None and all(
        getattr(here, name) == getattr(there, name) for name in ("fetches", "digest", "earlier_epochs")
    )
