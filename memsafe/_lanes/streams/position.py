"""Records how far a lane has read an iterable dataset, with the data needed to return there and check the rows."""

import itertools
from typing import Any, NamedTuple

from memsafe._inspection import digests
from memsafe._inspection.randomness import RandomState
from memsafe._lanes.state_hooks import PickledState

# How much is read again and compared after a seek. A small shuffle buffer could pass a shorter check by chance.
_CHECKED_ROWS, _CHECKED_FETCHES = 8, 2
_MAX_EPOCH_RUNS = 64
_DIGEST_BYTES = 4
_HISTORY_BITS = 7
_FIELD_MODULUS = 2**61 - 1


class Carried(NamedTuple):
    """The generators and the plain values that a stream holds between two epochs."""

    dataset_generators: dict[str, Any] | None = None
    dataset_values: dict[str, Any] | None = None


class Fetch(NamedTuple):
    """The record of one request for a batch, which may also have raised an error or found the stream exhausted."""

    digest: int
    dry: bool
    batch_size: int | None
    first_row: int | None
    dataset_state: PickledState | None
    stateless: bool
    settled: bool
    has_hooks: bool
    """Whether the dataset's `state_dict` is in use. Even so, `dataset_state` is None where it was not due."""
    whole_digest: int | None = None
    carried: Carried | None = None
    fields: tuple[int, ...] = ()


class RestorePoint(NamedTuple):
    """A restore point: the stream's digest, its `state_dict` and the random state just before one fetch."""

    digest: int
    dataset_state: PickledState | None
    random: RandomState | None
    fields: tuple[int, ...] = ()


class StreamPosition(NamedTuple):
    """A lane's position in a stream: `fetches` requests into the epoch, and `dry` if the last one found no rows."""

    fetches: int = 0
    dry: bool = False
    batch_size: int | None = None
    digest: int = 0
    """The chained digest of all fetches in this epoch."""
    digest_history: bytes | None = b""
    """The digest history: `digest` after each of the first 128 fetches, then 64 times per doubling. None if unknown."""
    first_row: int | None = None
    """The digest of the epoch's first row."""
    dataset_state: PickledState | None = None
    restore_points: tuple[RestorePoint, ...] = ()
    """Restore points before the last few fetches, going back to one that has the dataset's `state_dict`."""
    dataset_state_at_start: PickledState | None = None
    random_at_start: RandomState | None = None
    """The global generators just before `iter(dataset)`. None until that has been called."""
    random_at_first_row: RandomState | None = None
    """Recorded only with no workers, where the loop may draw numbers between `iter(dataset)` and the first row."""
    earlier_epochs: tuple[tuple[int, int], ...] = ()
    """The epochs that this copy of the dataset has served, run-length encoded as (epochs, fetches in each)."""
    first_epoch: "StreamPosition | None" = None
    previous: "StreamPosition | None" = None
    """The position at the end of the last epoch. It is kept until this epoch has a fetch that can be checked."""
    stateless: bool = True
    """True while reading has not been seen to change the dataset, so that an epoch does not depend on earlier ones."""
    settled: bool = False
    """True if only this epoch's first fetch can have changed the dataset, so the next epoch depends on no more."""
    lossy: bool = False
    """True once loading the dataset's `state_dict` has failed to reproduce its rows."""
    is_loaded: bool = False
    """Set for a position from a checkpoint. If its rows cannot be found again, the epoch starts again."""
    notice: str = ""
    old_digests: int = 0
    """How many fetches were digested as in checkpoint formats 1 and 2, which called the rows' own methods."""
    whole_digests: tuple[tuple[int, int], ...] = ()
    """The numbers of the first fetch and of two recent ones, each with a digest of all of its batch."""
    carried_at_start: Carried | None = None
    carried_at_end: Carried | None = None
    fields: tuple[int, ...] = ()
    """For each of the batches' fields, the sum of its digests in this epoch, weighted by the fetch's number."""
    first_fields: tuple[int, ...] = ()

    @property
    def batches(self) -> int:
        return self.fetches - self.dry

    @property
    def can_seek(self) -> bool:
        """Return whether this position can be restored without replaying the epoch, or all of the last one."""
        if not self.fetches:
            return self.stateless or not self.previous or self.previous.settled or self.previous.can_seek
        return bool((dataset_state := self.last_dataset_state) and dataset_state.pickled) and not self.lossy

    @property
    def last_dataset_state(self) -> PickledState | None:
        return self.dataset_state or next(
            (point.dataset_state for point in reversed(self.restore_points) if point.dataset_state), None
        )

    def after(self, fetch: Fetch, random_before: RandomState | None) -> "StreamPosition":
        fetches, digest, digest_history = (
            self.fetches + 1,
            digests.chained(self.digest, fetch.digest),
            self.digest_history,
        )
        if digest_history is not None and _history_slot(fetches) is not None:
            digest_history += digest.to_bytes(_DIGEST_BYTES, "little")
        restore_points: tuple[RestorePoint, ...] = ()
        if fetch.has_hooks:
            kept = max(_CHECKED_FETCHES, -(-_CHECKED_ROWS // (fetch.batch_size or 1)))
            restore_points = (
                *self.restore_points,
                RestorePoint(self.digest, self.dataset_state, random_before, self.fields),
            )
            if len(restore_points) > kept and (
                restore_points[-kept].dataset_state or not restore_points[0].dataset_state
            ):
                restore_points = restore_points[-kept:]
        whole_digests = self.whole_digests
        if fetch.whole_digest is not None:
            whole_digests = (*whole_digests[:1], *whole_digests[1:][-1:], (fetches, fetch.whole_digest))
        return self._replace(
            fetches=fetches,
            dry=fetch.dry,
            batch_size=fetch.batch_size,
            digest=digest,
            digest_history=digest_history,
            first_row=fetch.first_row,
            dataset_state=fetch.dataset_state,
            restore_points=restore_points,
            previous=None,
            stateless=fetch.stateless,
            settled=fetch.settled,
            whole_digests=whole_digests,
            carried_at_end=fetch.carried,
            fields=_added(self.fields, fetch.fields, fetches),
            first_fields=self.first_fields if self.fetches else fetch.fields,
        )

    def restore_point_after(self, fetches: int) -> RestorePoint | None:
        return (
            self.restore_points[fetches - self.fetches]
            if 0 < self.fetches - fetches <= len(self.restore_points)
            else None
        )

    def digest_after(self, fetches: int) -> int | None:
        """Return the digest as it was after that many fetches, or None if it was not kept."""
        if point := self.restore_point_after(fetches):
            return point.digest
        if fetches == self.fetches:
            return self.digest if self.digest_history is not None or self.restore_points else None
        if self.digest_history is None or (slot := _history_slot(fetches)) is None:
            return None
        return int.from_bytes(self.digest_history[slot * _DIGEST_BYTES : (slot + 1) * _DIGEST_BYTES], "little")

    def for_next_epoch(self) -> "StreamPosition":
        if not self.fetches and self.random_at_start is None:
            return self
        runs = [*self.earlier_epochs]
        runs.append((runs.pop()[0] + 1 if runs and runs[-1][1] == self.fetches else 1, self.fetches))
        if len(runs) > _MAX_EPOCH_RUNS:  # This keeps the number of epochs exact, but not their lengths.
            runs[1:3] = [(runs[1][0] + runs[2][0], runs[2][1])]
        return StreamPosition(
            batch_size=self.batch_size,
            earlier_epochs=tuple(runs),
            first_epoch=self.first_epoch or self.without_dataset_states(),
            previous=self._replace(previous=self.previous and self.previous._replace(previous=None)),
            stateless=self.stateless,
            lossy=self.lossy,
            is_loaded=self.is_loaded,
        )

    def has_order_of(self, other: "StreamPosition") -> bool:
        """Return whether some field that varies from batch to batch, such as the labels, has been the same in both."""
        batches = self.batches * (self.batches + 1) // 2
        fields = zip(self.fields, other.fields, self.first_fields, strict=False)
        return any(ours == theirs != first * batches % _FIELD_MODULUS for ours, theirs, first in fields)

    def at_epoch_start(self) -> "StreamPosition":
        """Return the position from which this epoch is read again, with nothing of it to compare."""
        return StreamPosition(
            batch_size=self.batch_size,
            earlier_epochs=self.earlier_epochs,
            first_epoch=self.first_epoch,
            stateless=self.stateless,
            lossy=self.lossy,
        )

    def after_first_fetch(self) -> "StreamPosition":
        return self._replace(
            fetches=1, dry=False, digest=self.digest_after(1) or 0, dataset_state=None, restore_points=()
        )

    def without_dataset_states(self) -> "StreamPosition":
        previous = self.previous and self.previous.without_dataset_states()
        return self._replace(dataset_state=None, dataset_state_at_start=None, restore_points=(), previous=previous)

    def counts_only(self, keeps_random: bool) -> "StreamPosition":
        """Return this position without digests or `state_dict`s, for a stream with other rows, as on another rank."""
        return StreamPosition(
            self.fetches,
            self.dry,
            self.batch_size,
            digest_history=None,
            random_at_start=self.random_at_start if keeps_random else None,
            random_at_first_row=self.random_at_first_row if keeps_random else None,
            earlier_epochs=self.earlier_epochs,
            stateless=self.stateless,
            settled=self.settled,
        )


def _added(sums: tuple[int, ...], fields: tuple[int, ...], number: int) -> tuple[int, ...]:
    pairs = itertools.zip_longest(sums, fields, fillvalue=0)
    return tuple([(total + field * number) % _FIELD_MODULUS for total, field in pairs])


def _history_slot(fetches: int) -> int | None:
    """Return where the digest after that many fetches is in the digest history, or None if it is not kept."""
    shift = max(0, fetches.bit_length() - _HISTORY_BITS)
    return None if fetches % (1 << shift) else (shift << _HISTORY_BITS - 1) + (fetches >> shift) - 1
