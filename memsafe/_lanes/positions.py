"""Calls a dataset's `state_dict` only if it describes a position.

Some datasets return their data from `state_dict`, and loading that would overwrite the user's files or tensors.
"""

import contextlib
import pickle
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.data import get_worker_info

from memsafe._base.text import KIB, MIB
from memsafe._inspection import dataset_contents, leaves, randomness
from memsafe._inspection.digests import whole_digest
from memsafe._lanes.state_hooks import PickledState

_MAX_SMALL_BYTES, _MAX_SMALL_ELEMENTS = 64 * KIB, 8
_MAX_COPIED_BYTES = 16 * MIB
_GENERATOR_SHAPES = ((624,), tuple(torch.get_rng_state().shape))
_NOTHING = contextlib.nullcontext()
_LEFT_OUT = PickledState(None, "it holds arrays that may be the data itself")


class PositionReader:
    """Reads and loads one dataset's `state_dict`, and stops reading it once it turns out to hold data."""

    def __init__(self, dataset: Any, *, is_stream: bool) -> None:
        self.dataset, self._is_stream = dataset, is_stream
        self._is_shared: bool | None = None
        self._first: PickledState | None = None
        self._first_digest = 0
        self._has_moved = False
        self.holds_data = False

    def read(self, ask: Callable[[], Any]) -> PickledState | None:
        """Call `ask` and return its result as an `PickledState`, or None if the result is not a position.

        A map-style dataset's state that is large or holds arrays counts as a position only after it has changed.
        """
        if self.holds_data:
            return None if self._is_stream else _LEFT_OUT
        try:
            return self._position(ask)
        except _IsData:
            self.holds_data = True
            return self.read(ask)
        except Exception as error:  # Stock never calls `state_dict`, so an error in it must not fail a batch.
            return PickledState(None, repr(error))

    def read_dataset(self) -> PickledState | None:
        return self.read(lambda: self.dataset.state_dict())

    def load(self, state: PickledState | None) -> None:
        """Load a state into a map-style dataset. None means the first state that this reader saw."""
        now, wanted = self.read_dataset(), state or self._first
        if wanted and wanted != now and (state or now) and may_load(self.dataset, wanted):
            self.dataset.load_state_dict(wanted.value())

    def _position(self, ask: Callable[[], Any]) -> PickledState | None:
        if is_first := self._is_shared is None:
            self._is_shared = _holds_shared_data(self.dataset)
        may_copy_data = is_first and (self._is_shared or not self._is_stream)
        # The hook may draw numbers. Putting them back would also undo another thread's draws, if there is one.
        is_alone = get_worker_info() is not None or threading.active_count() == 1
        with _RefuseLargeTensors() if may_copy_data else _NOTHING, randomness.preserved() if is_alone else _NOTHING:
            value = ask()
        if self._is_stream and not self._is_shared:  # A stream's state is checked by comparing the rows after it.
            return PickledState(pickle.dumps(value))
        has_arrays = _has_arrays(value)
        if has_arrays and (self._is_shared or leaves.data_bytes(value) > _MAX_COPIED_BYTES):
            raise _IsData
        state = PickledState(pickled := pickle.dumps(value))
        could_be_rows = self._is_shared and len(leaves.leaves(value)) > _MAX_SMALL_ELEMENTS
        is_bulky = not self._is_stream and (has_arrays or could_be_rows or len(pickled) > _MAX_SMALL_BYTES)
        checksum = (whole_digest(value) if has_arrays else hash(pickled)) if is_bulky and not self._has_moved else 0
        if self._first is None:
            self._first, self._first_digest = state, checksum
        self._has_moved = self._has_moved or checksum != self._first_digest
        return None if is_bulky and not self._has_moved else state


def may_load(dataset: Any, state: PickledState) -> bool:
    """Return whether loading a state cannot overwrite files or shared memory. Older checkpoints may hold data."""
    if not state.pickled:
        return False
    return not (_has_arrays(state.value()) and _holds_shared_data(dataset))


def _holds_shared_data(dataset: Any) -> bool:
    """A few shared numbers, such as an epoch counter, are not data."""
    return dataset_contents.holds_writable_shared_memory(dataset, least_bytes=8 * _MAX_SMALL_ELEMENTS + 1)


def _has_arrays(value: Any) -> bool:
    """Return whether a state holds tensors or arrays, other than tiny ones and random generators' states."""
    return any(
        issubclass(type(leaf), torch.Tensor | np.ndarray)
        and np.prod(leaf.shape) > _MAX_SMALL_ELEMENTS
        and not (tuple(leaf.shape) in _GENERATOR_SHAPES and leaf.dtype in (torch.uint8, np.uint32))
        for leaf in leaves.leaves(value)
    )


class _IsData(BaseException):
    """Signals that a `state_dict` holds data. It is not an `Exception`, so that the dataset does not catch it."""


class _RefuseLargeTensors(TorchFunctionMode):
    """Stops a `state_dict` at its first operation on a large tensor, before it can copy the data."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(
            isinstance(each, torch.Tensor) and each.numel() * each.element_size() > _MAX_COPIED_BYTES for each in args
        ):
            raise _IsData
        return func(*args, **(kwargs or {}))
