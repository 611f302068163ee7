"""A lane's state between two batches. Only `LaneRunner` and the checkpoint look inside it."""

from typing import Any, NamedTuple

from memsafe._parity.randomness import RandomState

_NO_RANDOM_STATE = RandomState(None, None, None)


class LaneState(NamedTuple):
    """All that it takes to go on with a lane in a new process."""

    random: RandomState | None = None
    """None until the lane has made a batch."""
    hooks: bytes | None = None
    """What an iterable dataset's own `state_dict` methods gave, pickled."""
    skip: int = 0
    """Batches to make and throw away first, for an iterable that cannot seek."""
    between_epochs: bool = False
    """The hooks' state is from before this epoch began."""

    def updated(self, changes: Any) -> "LaneState":
        """The state after a batch, from what `LaneRunner.changes` gave for it."""
        random_changes, hooks = changes
        return LaneState((self.random or _NO_RANDOM_STATE).updated(random_changes or _NO_RANDOM_STATE), hooks)

    def for_next_epoch(self) -> "LaneState":
        """What a persistent worker starts its next epoch from."""
        return self._replace(between_epochs=True)
