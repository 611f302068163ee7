"""Reads one epoch of an iterable dataset as stock does, in a worker or in the caller, and tracks its position."""

from collections.abc import Callable, Container, Iterator
from time import perf_counter
from typing import Any, NamedTuple

from memsafe._inspection import randomness
from memsafe._inspection.dataset_contents import DatasetSnapshot
from memsafe._inspection.digests import digest, digest_and_fields, whole_digest
from memsafe._inspection.randomness import RandomState
from memsafe._integrations import hugging_face_streams
from memsafe._lanes import state_hooks
from memsafe._lanes.carried import CarriedState
from memsafe._lanes.positions import PositionReader
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state_hooks import PickledState
from memsafe._lanes.streams.position import Carried, Fetch, StreamPosition
from memsafe._lanes.time_budget import TimeBudget

OnRow = Callable[[Any], None]
_MAX_UNSAVED_FETCHES = 4096  # Each of them is recorded, so that it can be made again.


class Stream(NamedTuple):
    """An iterable dataset, and how to open it."""

    spec: WorkerSpec
    make_fetcher: Callable[[], Any]
    """Calls `iter(dataset)`."""
    carried: CarriedState
    """Follows the dataset's generators and plain values through all epochs."""

    @property
    def dataset(self) -> Any:
        return self.spec.dataset

    @property
    def uses_hooks(self) -> bool:
        return self.spec.seeks

    @property
    def shares_random(self) -> bool:
        """Return True with no workers, where the loop draws from the same global generators between batches."""
        return not self.spec.lanes

    def read_carried(self) -> Carried:
        self.carried.values.observe()
        return Carried(self.carried.generators.state() or None, self.carried.values.state() or None)

    def load_carried(self, carried: Carried) -> None:
        self.carried.load(carried)


class StreamReader:
    """Wraps stock's fetcher for one epoch, and updates `position` after each fetch."""

    position: StreamPosition
    """Replaced in one assignment after each fetch, so that a signal handler never sees a partial update."""

    def __init__(self, stream: Stream, start: StreamPosition, open_fetcher: Callable[[], Any] | None = None) -> None:
        dataset, self._stream = stream.dataset, stream
        hugging_face_streams.forget_loaded(dataset)
        self._snapshot: DatasetSnapshot | None = hugging_face_streams.snapshot_around(dataset)
        stream.carried.values.observe(by_reading=not stream.shares_random)
        carried = stream.read_carried() if start.earlier_epochs and not start.stateless else None
        self._state_budget, self._digest_budget, self._unsaved_fetches = TimeBudget(), TimeBudget(), 0
        self.checked_fetches: Container[int] = ()
        """The fetches, counted from 1, that must get a whole digest because a replay compares it."""
        self._watcher, self._random = randomness.ChangeTracker(), randomness.capture()
        self.fetcher = fetcher = (open_fetcher or stream.make_fetcher)()
        self._saves = stream.uses_hooks and any(map(state_hooks.has_hooks, (dataset, fetcher.dataset_iter)))
        self._positions = PositionReader(dataset, is_stream=True)
        if self._saves and state_hooks.has_hooks(dataset) and not hugging_face_streams.is_stream(dataset):
            self._snapshot = None  # The dataset declares that it has state, which a snapshot might not see.
        # Until its first row, a Hugging Face stream still reports the state of its previous iteration.
        dataset_state = None if self._saves and hugging_face_streams.find(dataset) else self._dataset_state()
        self._rows, self._may_start_again = fetcher.dataset_iter, False
        self._rows_ahead: list[Any] = []
        self.records_random = stream.shares_random
        self.last_fetch: Fetch | None = None
        self.generators_set: set[str] = set()  # The global generators that the dataset's `load_state_dict` set.
        self.position = start._replace(
            dataset_state=dataset_state,
            dataset_state_at_start=dataset_state,
            random_at_start=self._random,
            carried_at_start=carried,
        )

    def fetch(self, index: Any, on_row: OnRow | None = None, on_first_row: Callable[[int], None] | None = None) -> Any:
        """Return the next batch. `on_first_row` gets the digest of the epoch's first row as soon as that is read."""
        position, self.last_fetch = self.position, None
        self._first_row = position.first_row
        random = self._random_now() if self.records_random and (self._saves or not position.fetches) else None
        try:
            if position.fetches and not on_row:
                batch = self.fetcher.fetch(index)
            else:
                batch = self._fetch_observed(index, self._observed(on_row, on_first_row))
        except StopIteration:
            hugging_face_streams.forget_loaded(self._stream.dataset)
            if not position.dry:
                self._record(index, 0, random, dry=True)
            raise
        except Exception as error:
            self._record(index, digest(type(error).__name__), random)
            raise
        found, fields = (
            (self._digest(batch), ()) if position.fetches < position.old_digests else digest_and_fields(batch)
        )
        self._record(index, found, random, whole=self._whole_digest(batch), fields=fields)
        return batch

    def use(self, fetcher: Any) -> None:
        """Continue with a fetcher that a library has substituted for stock's."""
        self.fetcher, self._rows = fetcher, fetcher.dataset_iter

    def peek(self) -> int | None:
        """Return the next row's digest, or None at the end. The next fetch still gets that row."""
        try:
            self._rows_ahead.append(self._next_row())
        except StopIteration:
            return None
        return self._digest(self._rows_ahead[0])

    def start_again_if_empty(self) -> None:
        self._may_start_again = True

    def _next_row(self) -> Any:
        may_start_again, self._may_start_again = self._may_start_again, False
        try:
            return self._rows_ahead.pop() if self._rows_ahead else next(self._rows)
        except StopIteration:
            if not may_start_again:
                raise
        hugging_face_streams.forget_loaded(self._stream.dataset)
        self._rows = self._stream.make_fetcher().dataset_iter
        return next(self._rows)

    def _fetch_observed(self, index: Any, rows: Iterator[Any]) -> Any:
        self.fetcher.dataset_iter = rows
        try:
            return self.fetcher.fetch(index)
        finally:
            self.fetcher.dataset_iter = self._rows

    def _observed(self, on_row: OnRow | None, on_first_row: Callable[[int], None] | None) -> Iterator[Any]:
        while True:
            try:
                row = self._next_row()
            except StopIteration:
                return
            if self._first_row is None and not self.position.fetches:
                self._first_row = self._digest(row)
                if on_first_row:
                    on_first_row(self._first_row)
            if on_row:
                on_row(row)
            yield row

    def _record(
        self,
        index: Any,
        batch_digest: int,
        random: RandomState | None,
        *,
        dry: bool = False,
        whole: int | None = None,
        fields: tuple[int, ...] = (),
    ) -> None:
        position = self.position
        is_due = dry or self.fetcher.ended or position.fetches.bit_count() < 2
        has_changed = not self._snapshot or (is_due and not self._snapshot.is_current())
        # The snapshot does not look into classes, closures or globals.
        has_changed = (is_due and self._stream.carried.values.observe()) or has_changed
        if has_changed:
            self._snapshot = (
                hugging_face_streams.snapshot_around(self._stream.dataset)
                if self._snapshot and not position.fetches
                else None
            )
        if self._stream.shares_random and not position.fetches:
            position = position._replace(random_at_first_row=random)
        is_last = dry or self.fetcher.ended
        dataset_state = self._dataset_state() if self._saves and (self._is_state_due() or is_last) else None
        self.last_fetch = Fetch(
            batch_digest,
            dry,
            None if index is None else len(index),
            self._first_row,
            dataset_state,
            stateless=position.stateless and not has_changed,
            settled=bool(self._snapshot) and (position.settled or not position.fetches),
            has_hooks=self._saves,
            whole_digest=whole,
            fields=fields,
            carried=self._stream.read_carried() if dry and (has_changed or not position.stateless) else None,
        )
        self.position = position.after(self.last_fetch, random)

    def _is_state_due(self) -> bool:
        """Batches after which the state was not read are made again when the last state is loaded."""
        self._unsaved_fetches += 1
        return self._state_budget.has_time() or self._unsaved_fetches > _MAX_UNSAVED_FETCHES

    def _dataset_state(self) -> PickledState | None:
        if not self._saves:
            return None
        started_at, self._unsaved_fetches = perf_counter(), 0
        state = self._positions.read(lambda: state_hooks.stream_state(self.fetcher))
        self._state_budget.charge_since(started_at)
        self._saves = not self._positions.holds_data
        return state

    def _whole_digest(self, batch: Any) -> int | None:
        """Every batch gets a quick digest of a sample, which can miss sparse rows. So some get a whole one too."""
        if not (self._digest_budget.has_time() or self.position.fetches + 1 in self.checked_fetches):
            return None
        started_at, found = perf_counter(), whole_digest(batch)
        self._digest_budget.charge_since(started_at)
        return found

    def _digest(self, value: Any) -> int:
        return digest(value, calls_methods=self.position.fetches < self.position.old_digests)

    def _random_now(self) -> RandomState:
        if changes := self._watcher.changes():
            self._random = self._random.updated(changes)
        return self._random
