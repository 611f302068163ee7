"""Keeps an epoch's indices, so that a lane whose state cannot be carried can be replayed from its start."""

import pickle
from typing import Any

import numpy as np
import torch

from memsafe._base.text import MIB

_MAX_BYTES = 32 * MIB
_ENTRY_BYTES = 48
_ATOMS = frozenset({int, str, bool, float, type(None), np.int64, np.int32, np.int16, np.uint32, np.uint64, np.str_})
_MAX_DEPTH = 4


def plain_copy(index: Any) -> tuple[Any, ...]:
    """Return a tuple of a copy of an index. It is empty if a checkpoint could not hold the index."""
    if type(index) is list and _ATOMS.issuperset(map(type, index)):
        return (index[:],)
    return (pickle.loads(pickle.dumps(index)),) if _is_plain(index, _MAX_DEPTH) else ()


class IndexHistory:
    """The indices of an epoch's batches by position, up to a fixed size. They are pickled, which is compact."""

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._pickles: list[bytes] = []
        self._size_bytes = 0

    def record(self, index: Any) -> None:
        """Add the next batch's index."""
        if self._size_bytes < _MAX_BYTES and _is_plain(index, _MAX_DEPTH):
            self._pickles.append(pickled := pickle.dumps(index))
            self._size_bytes += len(pickled) + _ENTRY_BYTES
        else:
            self.close()

    def record_at(self, position: int, index: Any) -> None:
        if position == len(self._pickles):
            self.record(index)

    def close(self) -> None:
        self._size_bytes = _MAX_BYTES

    def before(self, position: int) -> list[bytes] | None:
        """Return the pickled indices that a position's lane had before it, or None if they have not all been kept."""
        if position - self._lanes >= len(self._pickles):
            return None
        return self._pickles[position % self._lanes : position : self._lanes]


def _is_plain(index: Any, depth: int) -> bool:
    kind = type(index)
    if kind is list or kind is tuple:
        return _ATOMS.issuperset(map(type, index)) or (depth > 0 and all(_is_plain(each, depth - 1) for each in index))
    if kind is dict:
        return _is_plain(list(index.items()), depth)
    if kind is torch.Tensor:  # A view would bring all of its storage along.
        return bool(index.is_cpu and index.untyped_storage().nbytes() <= index.nbytes)
    return kind in _ATOMS or (kind is np.ndarray and index.dtype.kind in "iub")
