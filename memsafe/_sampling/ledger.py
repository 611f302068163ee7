"""Records the indices that a sampler gives in one epoch, so that a resume can check its order or do without it."""

import zlib
from array import array
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from memsafe._lanes.index_history import IndexHistory
from memsafe._sampling.tally import Keys, PackedTally, Tally, UnknownIndexError, append_keys

_MIN_LOG_KEYS = 1 << 16
_KEPT_BATCHES = 1024  # A framework that prefetches saves a position from some batches ago.


class Mark(NamedTuple):
    """Stands for an epoch's first batches: how many there were, how many samples they held, and a hash of those."""

    batches: int = 0
    samples: int = 0
    digest: int = 0

    def after(self, batches: int, keys: Keys) -> "Mark":
        digest = zlib.crc32(np.ascontiguousarray(keys, "<i8").data, self.digest)
        return Mark(self.batches + batches, self.samples + len(keys), digest)


class Drawn(NamedTuple):
    """What a checkpoint keeps of a ledger."""

    delivered: Mark
    """Up to the first batch that the loop had not received."""
    pulled: Mark
    seen: PackedTally | None = None
    """The samples that the loop had received."""
    other_rank: int | None = None
    """Set once another rank has loaded this: the rank whose batches the marks stand for."""


class _Pages(NamedTuple):
    mark: Mark
    tally: Tally
    keys: "array[int]"
    """The keys of the batches after `mark`."""
    ends: "array[int]"


class Ledger:
    """Appends each batch's keys to a log, and now and then folds the log's older part into a hash and a tally.

    A signal handler may ask for a summary at any point, so a fold replaces all of the record in one assignment.
    """

    def __init__(self, batched: bool) -> None:
        self._batched, self._pages = batched, _Pages(Mark(), Tally(), array("q"), array("q"))
        self._fold_at = _MIN_LOG_KEYS
        self.is_full = self._is_blind = False

    def record(self, index: Any) -> None:
        if self._is_blind:
            return
        _, _, keys, ends = self._pages
        try:
            append_keys(keys, index, self._batched)
        except UnknownIndexError:
            self._is_blind = True
        ends.append(length := len(keys))
        self.is_full = length >= self._fold_at

    def fold(self, first_undelivered: int) -> None:
        """Shorten the log. It may grow as large as the tally first, so the cost for each sample stays constant."""
        mark, tally, keys, ends = self._pages
        if (count := min(first_undelivered - _KEPT_BATCHES - mark.batches, len(ends))) > 0:
            old = np.frombuffer(keys[: ends[count - 1]], np.int64)
            later_ends = array("q", (end - len(old) for end in ends[count:]))
            self._pages = _Pages(mark.after(count, old), tally.plus(old), keys[len(old) :], later_ends)
        self._fold_at = 2 * len(self._pages.keys) + max(_MIN_LOG_KEYS, self._pages.tally.size_bytes // 16)
        self.is_full = False

    def mark_at(self, batches: int) -> Mark | None:
        """Return the mark of the first `batches` batches, or None if it is not known."""
        mark, _, keys, ends = self._pages
        if self._is_blind or not 0 <= (count := batches - mark.batches) <= len(ends):
            return None
        return mark.after(count, np.frombuffer(keys[: ends[count - 1] if count else 0], np.int64))

    def summary(self, pulled: int, pending: Collection[int]) -> Drawn | None:
        """Describe the moment when `pulled` batches had been drawn, and those at `pending` not yet delivered."""
        mark, tally, keys, ends = self._pages
        delivered, drawn = self.mark_at(min(pending, default=pulled)), self.mark_at(pulled)
        if not (delivered and drawn):
            return None
        seen = keys[: delivered.samples - mark.samples]
        for position in set(range(delivered.batches, pulled)).difference(pending):  # With `in_order=False`.
            seen += keys[ends[position - mark.batches - 1] : ends[position - mark.batches]]
        return Drawn(delivered, drawn, tally.plus(np.frombuffer(seen, np.int64)).pack())


class Recorded:
    """Wraps an iterator over indices. Unlike `map` or a generator, it calls nothing on it but `__next__`."""

    def __init__(self, source: Iterator[Any], ledger: Ledger | IndexHistory | None = None) -> None:
        self.source, self._ledger = source, ledger

    def __iter__(self) -> "Recorded":
        return self

    def __next__(self) -> Any:
        index = next(self.source)
        if self._ledger:
            self._ledger.record(index)
        return index
