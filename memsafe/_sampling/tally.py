"""Counts how often each sample has been delivered, and takes those samples out of another order.

A sample is known by its key: its index if that is an integer of any type, and otherwise a hash of the index.
"""

import hashlib
import itertools
import operator
import zlib
from array import array
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from memsafe._inspection import passive

Keys = NDArray[np.int64]
_DENSE_SPAN = 32  # One count for each possible key is the smaller form once one key in this many has occurred.
_CHUNK_SAMPLES = 16_384


class UnknownIndexError(TypeError):
    """An index is of a type that cannot be recognised in another process."""


def samples_of(index: Any, batched: bool) -> list[Any]:
    """Return the samples in one item of a sampler. With `batch_size=None`, a list or an array is still a batch."""
    kind = type(index)
    if kind is list:
        return index  # type: ignore[no-any-return]
    is_array = issubclass(kind, np.ndarray | torch.Tensor) and index.ndim
    if is_array or kind is range or (batched and issubclass(kind, tuple | list | set)):
        return list(index)
    if batched:  # Iterating over it might use it up.
        raise UnknownIndexError(f"a batch of indices is a {kind.__name__}")
    return [index]


def append_keys(log: "array[int]", index: Any, batched: bool) -> None:
    if type(index) is not list:
        is_array = issubclass(type(index), np.ndarray | torch.Tensor) and index.ndim
        index = index.tolist() if is_array else samples_of(index, batched)
    try:
        log.fromlist(index)
    except (TypeError, OverflowError):
        log.fromlist([_key(sample) for sample in index])


def keys_of(batches: Iterable[Any], batched: bool) -> Keys:
    log = array("q")
    for index in batches:
        append_keys(log, index, batched)
    return np.frombuffer(log, np.int64)


def distinct(keys: Keys) -> Keys:
    """Return `np.unique(keys)`, which recent NumPy takes many times as long for."""
    ranked = np.sort(keys)
    return ranked[np.append(True, ranked[1:] != ranked[:-1])] if len(keys) else ranked


def _key(sample: Any, depth: int = 4) -> int:
    try:
        return array("q", [operator.index(sample)])[0]
    except (TypeError, OverflowError):
        pass
    if issubclass(type(sample), tuple | list):
        text: str | None = repr([_key(part, depth) for part in sample])
    elif issubclass(type(sample), np.ndarray | np.generic | torch.Tensor):
        text = repr(sample.tolist())
    elif (text := passive.plain_repr(sample)) is None and depth:
        fields = sample if type(sample) is dict else passive.attributes(sample)
        text = repr([_key(field, depth - 1) for field in fields.items()]) if fields else None
    if text is None:
        raise UnknownIndexError(f"an index is a {type(sample).__name__}")
    return -1 - (int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), "little") >> 1)


class PackedTally(NamedTuple):
    """A `Tally` as it is stored."""

    length: int
    bit_planes: bytes
    key_steps: bytes | None = None

    @property
    def size_bytes(self) -> int:
        return len(self.bit_planes) + len(self.key_steps or b"")


class Tally:
    """A multiset of keys: a count for each key below some bound, or else sorted keys with their counts."""

    def __init__(self, counts: NDArray[Any] | None = None, keys: Keys | None = None) -> None:
        self._counts, self._keys = np.zeros(0, np.uint8) if counts is None else counts, keys

    @property
    def size_bytes(self) -> int:
        return self._counts.nbytes + (0 if self._keys is None else self._keys.nbytes)

    def plus(self, keys: Keys) -> "Tally":
        """Return a new tally that also counts these keys."""
        if not len(keys):
            return self.copy()
        if self._keys is None and keys.min() >= 0:
            length = max(len(self._counts), int(keys.max()) + 1)
            if length <= max(len(self._counts), _DENSE_SPAN * (len(keys) + int(np.count_nonzero(self._counts)))):
                counts = np.zeros(length, self._counts.dtype)
                counts[: len(self._counts)] = self._counts
                np.add.at(counts, keys, counts.dtype.type(1))
                if counts.sum(dtype=np.int64) == self._counts.sum(dtype=np.int64) + len(keys):  # No count overflowed.
                    return Tally(counts)
        old_keys = np.flatnonzero(self._counts) if self._keys is None else self._keys
        new_keys, slots = np.unique(np.concatenate([old_keys, keys]), return_inverse=True)
        sums = np.bincount(slots[len(old_keys) :], minlength=len(new_keys))
        sums[slots[: len(old_keys)]] += self._counts[self._slots(old_keys)[0]].astype(np.int64)
        sums = sums.astype(np.min_scalar_type(sums.max()))
        if new_keys[0] < 0 or new_keys[-1] >= _DENSE_SPAN * len(new_keys):
            return Tally(sums, new_keys)
        counts = np.zeros(new_keys[-1] + 1, sums.dtype)
        counts[new_keys] = sums
        return Tally(counts)

    def keys(self) -> Keys:
        """Return each key as often as it is counted."""
        slots = np.flatnonzero(self._counts)
        return np.repeat(slots if self._keys is None else self._keys[slots], self._counts[slots].astype(np.int64))

    def copy(self) -> "Tally":
        return Tally(self._counts.copy(), self._keys)

    def cross_off(self, keys: Keys) -> NDArray[np.bool_]:
        """Remove each key once, in order, while it is still counted. Return a mask of the keys that were not."""
        slots, is_known = self._slots(keys)
        hits = np.flatnonzero(is_known)
        hits = hits[self._counts[slots[hits]] > 0]
        slots, is_unseen = slots[hits], np.ones(len(keys), bool)
        total = self._counts[slots].astype(np.int64)
        self._counts[slots] = total - 1
        if len(distinct(slots)) < len(slots):
            order = np.argsort(slots, kind="stable")
            ranked = slots[order]
            occurrence = np.arange(len(ranked)) - np.searchsorted(ranked, ranked)
            self._counts[ranked] = np.maximum(total[order] - occurrence - 1, 0)  # The last write to a slot stays.
            hits = hits[order][occurrence < total[order]]
        is_unseen[hits] = False
        return is_unseen

    def unseen(self, batches: Iterator[Any], batched: bool) -> Iterator[Any]:
        """Cross off the samples of each batch, and yield what is left of it, if anything."""
        while True:
            chunk, ends, log = [], [], array("q")
            for index in batches:
                append_keys(log, index, batched)
                chunk.append(index[:] if type(index) is list else index)  # A sampler may reuse its list.
                ends.append(len(log))
                if len(log) >= _CHUNK_SAMPLES:
                    break
            if (is_unseen := self.cross_off(np.frombuffer(log, np.int64))).any():
                flags = is_unseen.tolist()
                for index, start, end in zip(chunk, [0, *ends], ends, strict=False):
                    if any(own := flags[start:end]):
                        yield index if all(own) else list(itertools.compress(samples_of(index, batched), own))
            if len(log) < _CHUNK_SAMPLES:
                return

    def pack(self) -> PackedTally:
        bits = int(self._counts.max(initial=0)).bit_length()
        planes = b"".join(np.packbits(self._counts >> bit & 1).tobytes() for bit in range(bits))
        steps = None if self._keys is None else zlib.compress(np.diff(self._keys, prepend=0).astype("<i8").tobytes(), 1)
        return PackedTally(len(self._counts), zlib.compress(planes, 1), steps)

    @classmethod
    def unpack(cls, packed: PackedTally) -> "Tally":
        planes = np.frombuffer(zlib.decompress(packed.bit_planes), np.uint8).reshape(-1, (packed.length + 7) // 8 or 1)
        counts = np.zeros(packed.length, np.min_scalar_type(2 ** len(planes) - 1))
        for bit, plane in enumerate(planes):
            counts |= np.unpackbits(plane, count=packed.length).astype(counts.dtype) << bit
        if packed.key_steps is None:
            return cls(counts)
        return cls(counts, np.cumsum(np.frombuffer(zlib.decompress(packed.key_steps), "<i8")))

    def _slots(self, keys: Keys) -> tuple[Keys, NDArray[np.bool_]]:
        """Return where each key's count is, and whether it has one."""
        if self._keys is None:
            return keys, (keys >= 0) & (keys < len(self._counts))
        slots = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return slots, self._keys[slots] == keys
