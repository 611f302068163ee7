"""Records a map-style lane's restore points, as often as about 1% of its time allows.

A restore point is the state before a batch, with that batch's indices and a digest of all of it. Between restore
points, the dataset's state is read after each batch if that is quick. The batches' indices are listed too if it is
slow, or if plain values change, since those are safe to load only where a digest then checks them.
"""

from collections.abc import Sequence
from time import perf_counter
from typing import Any

from memsafe._core.model import BadSample
from memsafe._inspection.digests import whole_digest
from memsafe._lanes.carried import CarriedState
from memsafe._lanes.index_history import plain_copy
from memsafe._lanes.state import LaneState
from memsafe._lanes.time_budget import TimeBudget

_NEGLIGIBLE_READ_SECONDS = 50e-6
_MAX_LISTED_BATCHES = 1024
_UNREAD: tuple[Any, ...] = None, None, None


class Recorder:
    """For each batch call `before`, then `after` unless it failed, and then `changes`."""

    def __init__(self) -> None:
        self._digests, self._reads = TimeBudget(), TimeBudget(_NEGLIGIBLE_READ_SECONDS)
        self._index: tuple[Any, ...] = ()
        self._digest: int | None = None
        self.continue_from(LaneState())

    def continue_from(self, state: LaneState, *, is_eager: bool = False) -> None:
        """`is_eager` has the state read after every batch, for lanes that take turns in a process."""
        self._is_eager = is_eager
        self._is_unread = bool(state.replay and state.replay.is_only_way)
        self._listed = len(state.replay.indices) if state.replay and self._is_unread else 0
        # A lane's first batch cannot show whether earlier batches matter, so its second gets a digest too.
        self._digests_owed = 1 if state.replay else 2
        self.takes_digest, self._is_first = False, not (state.random or state.replay)

    def is_digest_due(self) -> bool:
        return self._digests_owed > 0 or self._digests.has_time()

    def before(self, index: Any) -> None:
        self.takes_digest = not self._is_unread and self.is_digest_due()
        self._index = plain_copy(index) if self.takes_digest or self._listed else ()

    def note_new_values(self, index: Any, carried: CarriedState) -> None:
        """A batch in which a value first changes gets a restore point, so that no restore has to jump over it."""
        if not (self.takes_digest or self._listed or self._is_unread) and self._reads.has_time():
            self.takes_digest = carried.values.observe()
            self._index = plain_copy(index) if self.takes_digest else ()

    def after(self, batch: Any, bad_samples: Sequence[BadSample]) -> None:
        if bad_samples:  # Its indices do not give this batch.
            self._index, self._digest = (), None
        elif self.takes_digest and self._index:
            started_at = perf_counter()
            self._digest = whole_digest(batch)
            self._digests.charge_since(started_at)

    def changes(self, carried: CarriedState) -> tuple[Any, ...]:
        """Return the fields of `Changes` from `dataset_generators` to `made`."""
        index, digest, was_listing, is_quick = self._index, self._digest, self._listed > 0, self._reads.has_time()
        self._index, self._digest = (), None
        must_read = is_quick or self._digests_owed or self._is_eager
        if digest is not None:
            self._digests_owed = max(0, self._digests_owed - 1)
        is_listed = bool(index) and (was_listing or digest is not None)
        self._is_unread = is_listed and not must_read
        changes = _UNREAD
        if not self._is_unread:
            started_at = perf_counter()
            changes = carried.changes()
            self._reads.charge_since(started_at)
        if digest is None:
            self._listed = is_listed and self._listed + 1
        else:
            self._listed = int(carried.has_values or not self._reads.has_time() or self._is_unread)
        needs_list = carried.has_values or not is_quick
        if carried.has_new_values or (needs_list and not self._listed) or self._listed >= _MAX_LISTED_BATCHES:
            self._digests_owed, carried.has_new_values = max(1, self._digests_owed), False
        start, self._is_first = carried.first_generators() if self._is_first else None, False
        return *changes, (index, digest, self._is_unread, start) if was_listing or digest is not None else None
