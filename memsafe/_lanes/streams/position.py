"""How far a lane has read an iterable dataset, with what it takes to get there again and to check that."""

from typing import NamedTuple

from memsafe._inspection import digests
from memsafe._inspection.randomness import RandomState
from memsafe._lanes.state_hooks import OwnState

# After a seek, this much is made again and compared. A small shuffle buffer could pass a shorter check by chance.
_CHECKED_ROWS, _CHECKED_FETCHES = 8, 2
_MAX_EPOCH_RUNS = 64
_DIGEST_BYTES = 4
_TRAIL_BITS = 7


class Fetch(NamedTuple):
    """What one request for a batch adds to a position. It may have raised an error, or found the stream dry."""

    digest: int
    dry: bool
    batch_size: int | None
    first_row: int | None
    own_state: OwnState | None
    stateless: bool
    settled: bool
    has_hooks: bool
    """Whether the dataset's own state is in use. Even so, `own_state` is None where it was not due."""


class Mark(NamedTuple):
    """The place just before a fetch."""

    digest: int
    own_state: OwnState | None
    random: RandomState | None


class StreamPosition(NamedTuple):
    fetches: int = 0
    dry: bool = False
    batch_size: int | None = None
    digest: int = 0
    """Of all this epoch's fetches."""
    trail: bytes | None = b""
    """What `digest` was after each of the first 128 fetches, and 64 times for each doubling. None if not known."""
    first_row: int | None = None
    """That row's digest."""
    own_state: OwnState | None = None
    recent: tuple[Mark, ...] = ()
    """Before each of the last few fetches, back to one that has the dataset's own state."""
    own_state_at_start: OwnState | None = None
    random_at_start: RandomState | None = None
    """Just before `iter(dataset)`. None until that has been called."""
    random_at_first_row: RandomState | None = None
    """Only with no workers, where the loop may draw in between."""
    earlier_epochs: tuple[tuple[int, int], ...] = ()
    """Those that this copy of the dataset has served, in runs: how many epochs, of how many fetches each."""
    first_epoch: "StreamPosition | None" = None
    previous: "StreamPosition | None" = None
    """The end of the last epoch, until this one has a fetch of its own to check."""
    stateless: bool = True
    """Reading has not been seen to change the dataset, so an epoch does not depend on those before it."""
    settled: bool = False
    """Nor has anything after this epoch's first fetch, so the next epoch depends on no more than that."""
    lossy: bool = False
    """The dataset's own state has failed a check."""
    tolerant: bool = False
    """From a checkpoint: if the rows differ, go on and say so."""
    notice: str = ""
    old_digests: int = 0
    """How many of the fetches were digested as formats 1 and 2 did it, by calling the rows' methods."""

    @property
    def batches(self) -> int:
        return self.fetches - self.dry

    @property
    def can_seek(self) -> bool:
        if not self.fetches:
            return self.stateless or not self.previous or self.previous.settled or self.previous.can_seek
        return bool((own_state := self.last_own_state) and own_state.pickled) and not self.lossy

    @property
    def last_own_state(self) -> OwnState | None:
        return self.own_state or next((mark.own_state for mark in reversed(self.recent) if mark.own_state), None)

    def after(self, fetch: Fetch, random_before: RandomState | None) -> "StreamPosition":
        fetches, digest, trail = self.fetches + 1, digests.chained(self.digest, fetch.digest), self.trail
        if trail is not None and _trail_slot(fetches) is not None:
            trail += digest.to_bytes(_DIGEST_BYTES, "little")
        recent: tuple[Mark, ...] = ()
        if fetch.has_hooks:
            kept = max(_CHECKED_FETCHES, -(-_CHECKED_ROWS // (fetch.batch_size or 1)))
            recent = (*self.recent, Mark(self.digest, self.own_state, random_before))
            if len(recent) > kept and (recent[-kept].own_state or not recent[0].own_state):
                recent = recent[-kept:]
        return self._replace(
            fetches=fetches,
            dry=fetch.dry,
            batch_size=fetch.batch_size,
            digest=digest,
            trail=trail,
            first_row=fetch.first_row,
            own_state=fetch.own_state,
            recent=recent,
            previous=None,
            stateless=fetch.stateless,
            settled=fetch.settled,
        )

    def mark_after(self, fetches: int) -> Mark | None:
        return self.recent[fetches - self.fetches] if 0 < self.fetches - fetches <= len(self.recent) else None

    def digest_after(self, fetches: int) -> int | None:
        """None where it was not kept."""
        if mark := self.mark_after(fetches):
            return mark.digest
        if fetches == self.fetches:
            return self.digest if self.trail is not None or self.recent else None
        if self.trail is None or (slot := _trail_slot(fetches)) is None:
            return None
        return int.from_bytes(self.trail[slot * _DIGEST_BYTES : (slot + 1) * _DIGEST_BYTES], "little")

    def for_next_epoch(self) -> "StreamPosition":
        if not self.fetches and self.random_at_start is None:
            return self
        runs = [*self.earlier_epochs]
        runs.append((runs.pop()[0] + 1 if runs and runs[-1][1] == self.fetches else 1, self.fetches))
        if len(runs) > _MAX_EPOCH_RUNS:  # The number of epochs stays right, if not their lengths.
            runs[1:3] = [(runs[1][0] + runs[2][0], runs[2][1])]
        return StreamPosition(
            batch_size=self.batch_size,
            earlier_epochs=tuple(runs),
            first_epoch=self.first_epoch or self.without_own_states(),
            previous=self._replace(previous=self.previous and self.previous._replace(previous=None)),
            stateless=self.stateless,
            lossy=self.lossy,
            tolerant=self.tolerant,
        )

    def after_first_fetch(self) -> "StreamPosition":
        return self._replace(fetches=1, dry=False, digest=self.digest_after(1) or 0, own_state=None, recent=())

    def without_own_states(self) -> "StreamPosition":
        previous = self.previous and self.previous.without_own_states()
        return self._replace(own_state=None, own_state_at_start=None, recent=(), previous=previous)

    def counts_only(self, keeps_random: bool) -> "StreamPosition":
        """For a stream of other rows that has been read as far."""
        return StreamPosition(
            self.fetches,
            self.dry,
            self.batch_size,
            trail=None,
            random_at_start=self.random_at_start if keeps_random else None,
            random_at_first_row=self.random_at_first_row if keeps_random else None,
            earlier_epochs=self.earlier_epochs,
            stateless=self.stateless,
            settled=self.settled,
        )


def _trail_slot(fetches: int) -> int | None:
    shift = max(0, fetches.bit_length() - _TRAIL_BITS)
    return None if fetches % (1 << shift) else (shift << _TRAIL_BITS - 1) + (fetches >> shift) - 1
