"""A lane's state between two batches. Only `LaneRunner` and the checkpoint look inside it."""

from typing import Any, NamedTuple

from memsafe._inspection.held_generators import merged
from memsafe._inspection.randomness import RandomState
from memsafe._lanes.state_hooks import OwnState
from memsafe._lanes.streams.position import Fetch, StreamPosition

_NO_RANDOM_STATE = RandomState(None, None, None)


class Replay(NamedTuple):
    """The batches that were made since a map-style dataset's own state was read, and the generators at that point."""

    random: RandomState | None = None
    held: dict[str, Any] | None = None
    indices: tuple[Any, ...] = ()


class Changes(NamedTuple):
    """What one batch did to its lane. A field is None where nothing changed."""

    random: Any = None
    held: Any = None
    own_state: OwnState | None = None
    replay: tuple[Any, ...] | None = None
    """The batch's index if the dataset's own state was not read after it, and empty if that was."""
    opened_at: StreamPosition | None = None
    fetch: Fetch | None = None


class LaneState(NamedTuple):
    """All that it takes to go on with a lane in a new process."""

    random: RandomState | None = None
    """None until the lane has made a batch."""
    own_state: OwnState | None = None
    """Of a map-style dataset that has `state_dict`."""
    stream: StreamPosition | None = None
    held: dict[str, Any] | None = None
    """The generators that a map-style dataset holds."""
    replay: Replay | None = None

    @property
    def can_seek(self) -> bool:
        """False if a new process would have to read the epoch again from its start, and so leak as much again."""
        return self.stream is None or self.stream.can_seek

    @property
    def can_be_checked(self) -> bool:
        return self.stream is not None and bool(self.stream.fetches or self.stream.first_row is not None)

    @property
    def notice(self) -> str:
        """What the user must be told, once, about how the lane got here."""
        return self.stream.notice if self.stream else ""

    def updated(self, changes: Any) -> "LaneState":
        """The state after a batch, from what `LaneRunner.changes` gave for it."""
        if changes is None:
            return self
        random_changes, held_changes, own_state, unsaved, opened_at, fetch = changes
        stream = opened_at or self.stream
        if opened_at and self.stream and not opened_at.fetches:
            # Only this copy of the last epoch's end has the generators' states.
            stream = opened_at._replace(previous=self.stream.previous)
        if stream and fetch:
            # The first fetch after a stream is opened follows whatever `iter(dataset)` drew.
            stream = stream.after(fetch, self.random if stream.fetches and stream.own_state else None)
        random = (self.random or _NO_RANDOM_STATE).updated(random_changes) if random_changes else self.random
        replay = self.replay if unsaved is None else None
        if unsaved:
            replay = self.replay or Replay(self.random, self.held)
            replay = replay._replace(indices=replay.indices + unsaved)
        return LaneState(random, own_state or self.own_state, stream, merged(self.held, held_changes), replay)

    def afresh(self, *, tolerant: bool) -> "LaneState":
        """Without the record of an earlier resume. If `tolerant`, rows that differ give a notice and not an error."""
        return self._replace(stream=self.stream._replace(tolerant=tolerant, notice="")) if self.stream else self

    def for_next_epoch(self) -> "LaneState":
        """What a persistent worker starts its next epoch from."""
        return self._replace(stream=self.stream.for_next_epoch()) if self.stream else self
