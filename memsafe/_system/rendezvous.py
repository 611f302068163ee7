"""Where the processes of one user find a segment by a key. Nothing outlasts them, and no thread serves them.

This is the interface, and what an OS with no implementation does: nothing is ever found.
"""

from memsafe._system.segments import Segment

HANDED_OVER_BYTES = 60 << 10
"""A segment up to this size reaches those who are waiting even if its maker exits at once."""


class Rendezvous:
    """One process's handles for one key. `PermissionError` means that another user's process is in the way."""

    def __init__(self, key: str, segment_name: str) -> None:
        """Both are short and plain. A process offers one segment of a name at a time."""
        self._key, self._segment_name = key, segment_name

    def find(self) -> Segment | None:
        """What a living process offers now."""
        return None

    def find_or_lock(self) -> Segment | None:
        """Waits for whoever has the lock. With None, the lock is the caller's until `unlock` or its death."""
        return None

    def offer(self, segment: Segment) -> None:
        """Let others find it, for as long as this object lives."""

    def unlock(self) -> None:
        """Does nothing without the lock."""
