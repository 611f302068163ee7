"""A lane's state between two batches, and the changes that each batch makes to it. The core treats it as opaque."""

from typing import Any, NamedTuple

from memsafe._inspection.dataset_generators import merged
from memsafe._inspection.randomness import RandomState
from memsafe._lanes.state_hooks import PickledState
from memsafe._lanes.streams.position import Fetch, StreamPosition

_NO_RANDOM_STATE = RandomState(None, None, None)


class Replay(NamedTuple):
    """The batches made since a map-style dataset's `state_dict` was last read, and the generators before them."""

    random: RandomState | None = None
    dataset_generators: dict[str, Any] | None = None
    indices: tuple[Any, ...] = ()


class Changes(NamedTuple):
    """The changes that one batch made to its lane's state. A field is None if that part did not change."""

    random: Any = None
    dataset_generators: Any = None
    dataset_state: PickledState | None = None
    replay: tuple[Any, ...] | None = None
    """A tuple of the batch's index if the dataset's `state_dict` was skipped after it, or empty if it was read."""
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
        random_changes, generator_changes, dataset_state, unsaved, opened_at, fetch = changes
        stream = opened_at or self.stream
        if opened_at and self.stream and not opened_at.fetches:
            # Keep our record of the last epoch's end, since the worker's lacks the generators' states.
            stream = opened_at._replace(previous=self.stream.previous)
        if stream and fetch:
            # No random state is recorded for an epoch's first fetch, since `iter(dataset)` may have drawn before it.
            stream = stream.after(fetch, self.random if stream.fetches and stream.dataset_state else None)
        random = (self.random or _NO_RANDOM_STATE).updated(random_changes) if random_changes else self.random
        replay = self.replay if unsaved is None else None
        if unsaved:
            replay = self.replay or Replay(self.random, self.dataset_generators)
            replay = replay._replace(indices=replay.indices + unsaved)
        return LaneState(
            random,
            dataset_state or self.dataset_state,
            stream,
            merged(self.dataset_generators, generator_changes),
            replay,
        )

    def without_notice(self, *, tolerant: bool) -> "LaneState":
        """Return a copy with no notice from an earlier resume. If `tolerant`, differing rows warn and do not raise."""
        return self._replace(stream=self.stream._replace(tolerant=tolerant, notice="")) if self.stream else self

    def for_next_epoch(self) -> "LaneState":
        """Return the state from which a persistent worker starts its next epoch."""
        return self._replace(stream=self.stream.for_next_epoch()) if self.stream else self
