"""Brings a stream back to a position, for a resume or a new worker, and checks its rows against the saved digests.

These methods are tried in order, cheapest first. After one fails, its changes to the dataset are undone.
1. Load the dataset's `state_dict` from a few batches back, and make those batches again.
2. Load the `state_dict` from the start of the epoch, and replay the epoch.
3. Load the generators and plain values from the start of the epoch, and replay the epoch.
4. Read one row of each earlier epoch, then replay this one. That suits a dataset that counts calls of `__iter__`.
5. Replay every earlier epoch in full, and then this one.
If none gives the same batches, they are tried again for the same order: one field that varies, such as the labels,
must match throughout. If that fails too, a resume starts the epoch again, and a new worker raises.
With `exact=False` both go on from there.

An epoch with no batch yet has nothing to check. In that case the previous epoch is restored instead, up to the point
where it stopped changing the dataset.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator

from memsafe._inspection import dataset_contents, randomness
from memsafe._inspection.randomness import RandomState
from memsafe._integrations import hugging_face_streams
from memsafe._lanes import positions, state_hooks
from memsafe._lanes.state_hooks import PickledState
from memsafe._lanes.streams.position import StreamPosition
from memsafe._lanes.streams.reader import Stream, StreamReader

OnReplayed = Callable[[bool], None]
"""Called with False after each replayed row, and with True after each replayed batch has been discarded."""

_ADVICE = (
    "Make the stream repeatable: seed its shuffles and augmentations (WebDataset has `detshuffle`), and set its epoch "
    "as it was. With no workers it shares the global generators with the loop, so use num_workers=1. Or give it a "
    "`state_dict` and `load_state_dict` that hold all its state, buffers included."
)
_DIFFERS = "this iterable dataset does not give the same rows when it is read again: {}. "
_LOST = _DIFFERS + "The epoch goes on, but unless only augmentations differ, rows are lost and others are repeated. "
STARTED_AGAIN = _DIFFERS + (
    "So that no row is lost, its epoch starts again, and the rows from before the save are repeated. To go on from the "
    "saved position instead, pass exact=False. " + _ADVICE
)
_AUGMENTED = (
    "this iterable dataset gives its rows in the same order when it is read again, but some fields differ, as random "
    "augmentations do. It goes on from the same row."
)
_LOSSY = (
    "this iterable dataset's own `state_dict` does not bring back the same rows, as when it leaves out a shuffle "
    "buffer, so the epoch was read again from its start. The batches are unchanged. To go straight to that, pass "
    'stream_resume="replay".'
)


class StreamDivergedError(RuntimeError):
    """An iterable dataset gave different rows when it was read again, so continuing would repeat or lose some."""


class StartEpochAgain(StreamDivergedError):
    """A resumed stream gave different rows. Its argument says how."""


class _Mismatch(BaseException):
    """Signals that replayed rows differ. It is not an `Exception`, so that it is not mistaken for a dataset's error."""


def open_at(
    stream: Stream, target: StreamPosition, random: RandomState | None, on_replayed: OnReplayed | None = None
) -> StreamReader:
    """Return a reader at `target`, and set the global generators to `random` if that is given.

    At the start of an epoch they are set before `iter(dataset)`, which may then draw from them.

    Raises:
        StartEpochAgain: `target` is from a checkpoint, and its rows cannot be found again.
        StreamDivergedError: The same, for a new worker or with `exact=True`.
    """
    if not stream.uses_hooks:
        target = target.without_dataset_states()
    if not (target.fetches or target.earlier_epochs or target.random_at_start or target.dataset_state):
        return StreamReader(stream, StreamPosition())
    reader = _Rebuild(stream, target.is_loaded, on_replayed).reach(target, random)
    reader.position, reader.records_random = reader.position._replace(is_loaded=False), stream.shares_random
    return reader


class _Rebuild:
    """One attempt to restore a stream. It tries the methods that the module's docstring lists."""

    def __init__(self, stream: Stream, is_loaded: bool, on_replayed: OnReplayed | None) -> None:
        self._stream, self._is_loaded, self._on_replayed = stream, is_loaded, on_replayed
        self._snapshot, self._random = hugging_face_streams.snapshot_around(stream.dataset), randomness.capture()
        self._is_live = dataset_contents.holds_live_source(stream.dataset)
        self._notice, self._carried = "", stream.read_carried()
        self._generators_set: set[str] = set()
        self._compares_order = False

    def reach(self, target: StreamPosition, random: RandomState | None) -> StreamReader:
        if not target.fetches:
            reader = self._start(target, random)
        else:
            try:
                reader = self._checked(target)
            except _Mismatch as mismatch:
                self._give_up(mismatch, has_given_rows=True)
                reader = self._unchecked(target)
            if random:
                randomness.restore(random)
        reader.generators_set = self._generators_set
        lossy = reader.position.lossy and not target.lossy and target.fetches
        reader.position = reader.position._replace(notice=self._notice or _LOSSY * bool(lossy))
        return reader

    def _start(self, target: StreamPosition, random: RandomState | None) -> StreamReader:
        """Return a reader at the start of an epoch, where at most the first row can be checked."""
        previous, dataset_state, new_epoch = target.previous, target.dataset_state, True
        if previous and not target.stateless:
            try:
                if previous.fetches:
                    self._checked(previous.after_first_fetch() if previous.settled else previous)
                else:
                    self._start(previous, None)
                dataset_state = None
            except _Mismatch as mismatch:
                if not previous.dry:  # After a complete epoch, the next has every row even if its order differs.
                    self._give_up(mismatch)
                dataset_state = previous.dataset_state
                if previous.carried_at_end and not dataset_state:
                    self._stream.load_carried(previous.carried_at_end)
                elif not dataset_state:
                    self._start_earlier_epochs(target)
        elif previous:
            dataset_state = None
        elif dataset_state:
            new_epoch = target.digest_history is None  # Format 1 stored the state from the end of the last epoch.
        else:
            self._start_earlier_epochs(target)
        reader = self._open(target, dataset_state, random=random, new_epoch=new_epoch)
        if target.first_row is not None and reader.peek() != target.first_row:
            self._give_up(_Mismatch("its first row differs"))
        return reader

    def _checked(self, target: StreamPosition) -> StreamReader:
        if target.digest_history is None and not target.restore_points:
            return self._unchecked(target)
        try:
            return self._by_any_method(target)
        except _Mismatch as mismatch:
            if self._is_live or self._stream.spec.exact or target.batches < 2 or len(target.fields) < 2:
                raise
            failure = _Mismatch(*mismatch.args)
        try:
            self._compares_order = True
            reader = self._by_any_method(target)
        except _Mismatch:
            raise failure from None
        finally:
            self._compares_order = False
        self._notice = self._notice if target.dry else _AUGMENTED
        return reader

    def _by_any_method(self, target: StreamPosition) -> StreamReader:
        methods, failure = list(self._methods(target)), _Mismatch("its own state was the only way back")
        for method in methods:
            try:
                reader = method(target)
            except _Mismatch as mismatch:
                failure = _Mismatch(*mismatch.args)  # Drop the traceback, which would keep the iterator open.
            except MemoryError:
                raise
            except Exception as error:
                failure = _Mismatch(f"it raised {error!r}")
            else:
                reader.position = target._replace(lossy=target.lossy or (methods[0] == self._seek != method))
                return reader
            self._undo()
        raise failure

    def _methods(self, target: StreamPosition) -> Iterator[Callable[[StreamPosition], StreamReader]]:
        if (
            target.can_seek
            and 0 < len(target.restore_points) < target.fetches
            and self._is_usable(target.restore_points[0].dataset_state)
        ):
            yield self._seek
        if target.digest_history is not None:
            if self._is_usable(target.dataset_state_at_start):
                yield self._replay_from_dataset_state
            if target.carried_at_start and any(target.carried_at_start):
                yield self._replay_from_carried
            yield self._replay
            # A live source loses each row that is replayed.
            if target.first_epoch and not (self._is_live and target.stateless) and not self._compares_order:
                yield self._replay_every_epoch

    def _seek(self, target: StreamPosition) -> StreamReader:
        point = target.restore_points[0]
        assert point.dataset_state
        reader = StreamReader(
            self._stream, StreamPosition(stateless=target.stateless), self._opener(point.dataset_state)
        )
        reader.position = target._replace(
            fetches=target.fetches - len(target.restore_points), digest=point.digest, fields=point.fields, dry=False
        )
        return self._replay_to(reader, target)

    def _replay_from_dataset_state(self, target: StreamPosition) -> StreamReader:
        return self._replay_to(self._open(target, target.dataset_state_at_start), target)

    def _replay_from_carried(self, target: StreamPosition) -> StreamReader:
        assert target.carried_at_start
        self._stream.load_carried(target.carried_at_start)
        return self._replay_to(self._open(target), target)

    def _replay(self, target: StreamPosition) -> StreamReader:
        self._start_earlier_epochs(target)
        return self._replay_to(self._open(target), target)

    def _replay_every_epoch(self, target: StreamPosition) -> StreamReader:
        assert target.first_epoch
        self._replay_to(self._open(target.first_epoch), target.first_epoch)
        for fetches in [fetches for epochs, fetches in target.earlier_epochs for _ in range(epochs)][1:]:
            counts = StreamPosition(fetches, batch_size=target.batch_size, digest_history=None)
            self._replay_to(self._open(counts), counts)
        return self._replay_to(self._open(target), target)

    def _unchecked(self, target: StreamPosition) -> StreamReader:
        """Get as near to `target` as possible, when there are no digests to compare or the comparison has failed."""
        if target.dataset_state and self._is_usable(target.dataset_state):
            reader = StreamReader(self._stream, StreamPosition(stateless=False), self._opener(target.dataset_state))
            reader.position = target._replace(digest_history=None, restore_points=())
            return reader
        if self._is_live and self._notice:  # A live source has moved on, so skipping rows would only lose more.
            return self._open(target)
        self._start_earlier_epochs(target)
        return self._replay_to(self._open(target), target.counts_only(keeps_random=True))

    def _start_earlier_epochs(self, target: StreamPosition) -> None:
        """Start each earlier epoch and read one row of it, unless the dataset is stateless."""
        for epochs, fetches in () if target.stateless else target.earlier_epochs:
            for _ in range(epochs):
                with contextlib.suppress(Exception):  # The loop already got these errors in those epochs.
                    rows = self._stream.make_fetcher().dataset_iter
                    if fetches:
                        next(rows)
                self._note_progress()

    def _open(
        self,
        target: StreamPosition,
        dataset_state: PickledState | None = None,
        *,
        random: RandomState | None = None,
        new_epoch: bool = False,
    ) -> StreamReader:
        """Return a reader at the start of `target`'s epoch."""
        start = target.at_epoch_start()._replace(previous=target.previous)
        if random := target.random_at_start or random:
            randomness.restore(random)
        if not dataset_state or not self._is_usable(dataset_state):
            return StreamReader(self._stream, start)
        reader = StreamReader(self._stream, start, self._opener(dataset_state, new_epoch))
        if target.earlier_epochs or new_epoch:
            # Given a state from an epoch's end, some datasets start the next epoch and others yield nothing.
            reader.start_again_if_empty()
        return reader

    def _opener(self, dataset_state: PickledState, new_epoch: bool = False) -> Callable[[], object]:
        stream = self._stream
        return functools.partial(
            state_hooks.open_stream, stream.dataset, stream.make_fetcher, dataset_state, new_epoch, self._generators_set
        )

    def _replay_to(self, reader: StreamReader, target: StreamPosition) -> StreamReader:
        def check_first_row(row_digest: int) -> None:
            if target.first_row not in (None, row_digest) and not self._compares_order:
                raise _Mismatch("its first row differs")

        index = None if target.batch_size is None else [None] * target.batch_size
        reader.records_random, reader.position = True, reader.position._replace(old_digests=target.old_digests)
        whole_digests = reader.checked_fetches = dict(target.whole_digests)
        for fetches in range(reader.position.fetches, target.fetches):
            point, how = target.restore_point_after(fetches), "differs"
            if random := point.random if point else None if fetches else target.random_at_first_row:
                randomness.restore(random)
            try:
                reader.fetch(index, self._on_replayed and (lambda _: self._note_progress(False)), check_first_row)
            except StopIteration:
                how = "is missing"
            except MemoryError:
                raise
            except Exception as error:  # The first run may have raised this too. The digest will tell.
                how = f"raised {error!r}"
            self._note_progress()
            if self._compares_order:
                continue
            if whole_digests.get(fetches + 1) not in (None, reader.last_fetch and reader.last_fetch.whole_digest):
                raise _Mismatch(f"batch {fetches + 1} {how}")
            if target.digest_after(fetches + 1) not in (None, reader.position.digest):
                exactly = fetches == 0 or target.digest_after(fetches) is not None
                raise _Mismatch(f"batch {fetches + 1}{'' if exactly else ', or one shortly before,'} {how}")
        if self._compares_order and not target.has_order_of(reader.position):
            raise _Mismatch("its order differs")
        return reader

    def _note_progress(self, is_batch: bool = True) -> None:
        if self._on_replayed:
            self._on_replayed(is_batch)

    def _undo(self) -> None:
        hugging_face_streams.forget_loaded(self._stream.dataset)
        self._stream.load_carried(self._carried)
        self._snapshot.restore()
        randomness.restore(self._random)

    def _give_up(self, mismatch: _Mismatch, *, has_given_rows: bool = False) -> None:
        exact = self._stream.spec.exact
        if exact or (exact is None and not self._is_loaded):
            fix = " To go on all the same, pass exact=False." * (exact is None)
            raise StreamDivergedError(
                f"{_DIFFERS.format(mismatch)}Going on would repeat some rows and lose others. {_ADVICE}{fix}"
            ) from None
        if exact is None and has_given_rows:
            raise StartEpochAgain(str(mismatch)) from None
        self._notice = _LOST.format(mismatch) + _ADVICE

    def _is_usable(self, dataset_state: PickledState | None) -> bool:
        return bool(dataset_state and positions.may_load(self._stream.dataset, dataset_state))
