"""A lane's state between two batches, and the changes that each batch makes to it. The core treats it as opaque."""

from typing import Any, NamedTuple

from memsafe._inspection.dataset_generators import merged
from memsafe._inspection.randomness import RandomState
from memsafe._lanes.state_hooks import PickledState
from memsafe._lanes.streams.position import Fetch, StreamPosition

_NO_RANDOM_STATE = RandomState(None, None, None)


class Replay(NamedTuple):
    """A restore point of map-style data: the lane's state before one batch, and what is needed to make that again.

    If `random` is None, the state is that of a lane that has made nothing.
    """

    random: RandomState | None = None
    dataset_generators: dict[str, Any] | None = None
    indices: tuple[Any, ...] = ()
    """The indices of that batch, and of any later ones that must be made again to reach the lane's present state."""
    dataset_values: dict[str, Any] | None = None
    dataset_state: PickledState | None = None
    digest: int | None = None
    """The digest of all of that batch. Some stored states have none."""
    is_only_way: bool = True
    """True if the dataset's state was not read after the last batch, so that only these batches lead to it."""


class Changes(NamedTuple):
    """The changes that one batch made to its lane's state. A field is None if that part did not change."""

    random: Any = None
    dataset_generators: Any = None
    dataset_values: Any = None
    dataset_state: PickledState | None = None
    made: tuple[tuple[Any, ...], int | None, bool, Any] | None = None
    """A tuple of the batch's index if it is recorded, its digest if it has one, and whether the state was not read.

    Last come the generators as they were at the start, if this is the lane's first batch.
    """
    opened_at: StreamPosition | None = None
    fetch: Fetch | None = None


class LaneState(NamedTuple):
    """Everything that a new process needs to continue a lane."""

    random: RandomState | None = None
    """The global generators' states. None until the lane has made a batch."""
    dataset_state: PickledState | None = None
    """The `state_dict` of a map-style dataset that has one."""
    stream: StreamPosition | None = None
    dataset_generators: dict[str, Any] | None = None
    """The states of a map-style dataset's generators."""
    replay: Replay | None = None
    """The last restore point."""
    dataset_values: dict[str, Any] | None = None
    """The plain values that reading has changed in a map-style dataset."""
    first: Replay | None = None
    """The restore point of the lane's very first batch, which shows whether the data is repeatable."""
    has_earlier_epochs: bool = False
    init_seed: int | None = None
    """Under `"auto"`, the seed with which every process of the lane runs `worker_init_fn`."""

    @property
    def can_seek(self) -> bool:
        """Return False if a new process would have to replay the epoch from its start, which would repeat any leak."""
        return self.stream is None or self.stream.can_seek

    @property
    def can_be_checked(self) -> bool:
        return self.stream is not None and bool(self.stream.fetches or self.stream.first_row is not None)

    @property
    def notice(self) -> str:
        """Return a warning, to be shown once, about how the lane's stream was restored. It is usually empty."""
        return self.stream.notice if self.stream else ""

    def updated(self, changes: Any) -> "LaneState":
        """Return the state after a batch, given what `LaneRunner.changes` returned for that batch."""
        if changes is None:
            return self
        random_changes, generator_changes, values, dataset_state, made, opened_at, fetch = changes
        stream, replay, first = opened_at or self.stream, self.replay, self.first
        if opened_at and self.stream and not opened_at.fetches:
            # Keep our record of the last epoch's end, since the worker's lacks the generators' states.
            stream = opened_at._replace(previous=self.stream.previous)
        if stream and fetch:
            # No random state is recorded for an epoch's first fetch, since `iter(dataset)` may have drawn before it.
            stream = stream.after(fetch, self.random if stream.fetches and stream.dataset_state else None)
        if made:
            indices, digest, is_unread, first_generators = made
            if digest is not None:
                before = (
                    self.random,
                    self.dataset_generators or first_generators,
                    indices,
                    self.dataset_values,
                    self.dataset_state,
                )
                replay = Replay(*before, digest, is_unread)
                first = first if self.random else replay
            elif replay:
                replay = replay._replace(indices=replay.indices + indices, is_only_way=is_unread)
        return LaneState(
            (self.random or _NO_RANDOM_STATE).updated(random_changes) if random_changes else self.random,
            dataset_state or self.dataset_state,
            stream,
            merged(self.dataset_generators, generator_changes),
            replay,
            self.dataset_values if values is None else values,
            first,
            self.has_earlier_epochs,
            self.init_seed,
        )

    def without_notice(self, *, is_loaded: bool) -> "LaneState":
        """Return a copy with no notice from an earlier resume, marked as coming from a checkpoint or not."""
        return self._replace(stream=self.stream._replace(is_loaded=is_loaded, notice="")) if self.stream else self

    def at_epoch_start(self) -> "LaneState":
        """Return the state from which a stream's epoch starts again."""
        if not (self.stream and self.stream.earlier_epochs):
            return LaneState()
        position = self.stream.at_epoch_start()._replace(dataset_state=self.stream.dataset_state_at_start)
        return LaneState(self.stream.random_at_start, stream=position._replace(is_loaded=True))

    def for_next_epoch(self) -> "LaneState":
        """Return the state from which a persistent worker starts its next epoch."""
        if self.stream:
            return self._replace(stream=self.stream.for_next_epoch())
        return self._replace(has_earlier_epochs=True) if self.replay and not self.has_earlier_epochs else self
