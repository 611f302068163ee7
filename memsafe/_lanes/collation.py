"""Collates samples as `default_collate` does, but lets the caller choose the memory for the stacked tensors."""

import contextlib
import ctypes
import functools
import math
import operator
import struct
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import has_torch_function
from torch.utils.data import default_collate, get_worker_info

from memsafe._base.text import KIB, MIB
from memsafe._lanes import batch_memory
from memsafe._torch import torch_private

_RECYCLED_FROM_BYTES = 256 * KIB
_MAX_IDLE_BUFFERS = 8
_LARGEST_HEAP_BLOCK_BYTES = 31 * MIB
_CPU = torch.device("cpu")
_JOINED_UP_TO_BYTES = 8 * KIB  # Up to here, copying an array twice costs less than making a tensor of it.
# For each scalar type: its `struct` code, its dtype in a batch, and the name of stock's collate function for it.
_SCALARS: dict[type, tuple[str, torch.dtype, str]] = {
    int: ("q", torch.int64, "collate_int_fn"),
    bool: ("?", torch.bool, "collate_int_fn"),
    float: ("d", torch.float64, "collate_float_fn"),
    np.int64: ("q", torch.int64, "collate_numpy_scalar_fn"),
    np.int32: ("i", torch.int32, "collate_numpy_scalar_fn"),
    np.int16: ("h", torch.int16, "collate_numpy_scalar_fn"),
    np.int8: ("b", torch.int8, "collate_numpy_scalar_fn"),
    np.uint8: ("B", torch.uint8, "collate_numpy_scalar_fn"),
    np.bool_: ("?", torch.bool, "collate_numpy_scalar_fn"),
    np.float64: ("d", torch.float64, "collate_numpy_scalar_fn"),
    np.float32: ("f", torch.float32, "collate_numpy_scalar_fn"),
}
_ARRAY_DTYPES = {np.dtype(kind): dtype for kind, (_, dtype, _) in _SCALARS.items()} | {np.dtype("f2"): torch.float16}
_STOCK_FUNCTIONS: dict[type, str | None] = {
    **{kind: name for kind, (_, _, name) in _SCALARS.items()},
    **dict.fromkeys((dict, tuple, list)),
    **dict.fromkeys((str, bytes), "collate_str_fn"),
    np.ndarray: "collate_numpy_array_fn",
}
_traits_of = operator.attrgetter("dtype", "requires_grad")
_layout_of = operator.attrgetter("dtype", "shape", "strides")
_MAX_KEPT_BYTES = 16 * MIB  # The largest buffer size at which buffers are kept for the next epoch.

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]


def is_stock_collation(collate_fn: object) -> bool:
    stacker = torch_private.collate_fn_map.get(torch.Tensor)
    return collate_fn is default_collate and stacker in (torch_private.stock_collate_tensors, stack_privately)


def collate_with(stacker: Callable[..., torch.Tensor]) -> Callable[[Any], Any]:
    """Return `default_collate` with `stacker` as its function for tensors. torch's global table is not changed."""
    return _Collation(stacker).collate


class _Collation:
    """Collates a column by a fast path if its samples are all of one common type, and by stock's code otherwise.

    Each `of_...` method is one fast path. It returns None if it cannot handle the samples.
    """

    def __init__(self, stacker: Callable[..., torch.Tensor]) -> None:
        self._stacker, self._allocate = stacker, stacker.allocate if isinstance(stacker, Stacker) else empty
        self._table = {**torch_private.collate_fn_map, torch.Tensor: stacker}
        self._methods = _fast_paths(tuple(torch_private.collate_fn_map.items()))

    def collate(self, samples: Any) -> Any:
        kind = type(samples[0])
        if kind is torch.Tensor:
            return self._stacker(samples)
        # `__getitems__` may return any container, and the fast paths know only lists and tuples.
        method = self._methods.get(kind) if type(samples) in (list, tuple) else None
        if method and (batch := method(self, samples, kind)) is not None:
            return batch
        return torch_private.collate(samples, collate_fn_map=self._table)

    def of_dicts(self, samples: Any, kind: type) -> Any:
        return {key: self.collate([*map(operator.itemgetter(key), samples)]) for key in samples[0]}

    def of_sequences(self, samples: Any, kind: type) -> Any:
        if not _are_all(samples, kind):
            return None
        try:
            columns = list(zip(*samples, strict=True))
        except ValueError:
            return None
        return [*map(self.collate, columns)]

    def of_texts(self, samples: Any, kind: type) -> Any:
        return samples

    def of_scalars(self, samples: Any, kind: type) -> Any:
        if not _are_all(samples, kind) or has_torch_function(samples[:1]):
            return None
        code, dtype, _ = _SCALARS[kind]
        try:
            data = struct.pack(f"{len(samples)}{code}", *samples)
        except struct.error:
            return None
        return self._filled((len(samples),), dtype, data)

    def of_arrays(self, samples: Any, kind: type) -> Any:
        first = samples[0]
        if not 0 < first.nbytes <= _JOINED_UP_TO_BYTES or first.dtype not in _ARRAY_DTYPES:
            return None
        if not _are_all(samples, kind) or has_torch_function(samples[:1]):
            return None
        row_major = first.dtype, first.shape, np.empty(first.shape, first.dtype).strides
        if operator.countOf(map(_layout_of, samples), row_major) != len(samples):
            return None
        return self._filled((len(samples), *first.shape), _ARRAY_DTYPES[first.dtype], b"".join(samples))

    def _filled(self, shape: tuple[int, ...], dtype: torch.dtype, data: bytes) -> torch.Tensor | None:
        batch = self._allocate(shape, dtype)
        if type(batch) is not torch.Tensor:  # A dispatch mode, such as fake tensors, returned one with no memory.
            return None
        ctypes.memmove(batch.data_ptr(), data, len(data))
        return batch


@functools.lru_cache(4)
def _fast_paths(table: tuple[tuple[Any, Any], ...]) -> dict[type, Callable[..., Any]]:
    """Return the fast path for each type, except the types for which the user has registered a collate function."""
    methods: dict[type, Callable[..., Any]] = {
        **dict.fromkeys(_SCALARS, _Collation.of_scalars),
        **dict.fromkeys((tuple, list), _Collation.of_sequences),
        **dict.fromkeys((str, bytes), _Collation.of_texts),
        dict: _Collation.of_dicts,
        np.ndarray: _Collation.of_arrays,
    }

    def is_stocks(kind: type) -> bool:
        function = dict(table).get(kind) or next((each for base, each in table if issubclass(kind, base)), None)
        name = _STOCK_FUNCTIONS[kind]
        return function is (name and torch_private.collate.__globals__.get(name))

    return {kind: method for kind, method in methods.items() if is_stocks(kind)}


def _are_all(samples: Sequence[Any], kind: type) -> bool:
    return operator.countOf(map(type, samples), kind) == len(samples)


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def has_row_major_strides(tensor: torch.Tensor) -> bool:
    """Return whether the strides are exactly row-major.

    This is stricter than `is_contiguous`, which ignores dimensions of size 1. `torch.stack` does not ignore them.
    """
    expected = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if stride != expected:
            return False
        expected *= max(1, size)
    return True


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(size=shape, dtype=dtype, device=_CPU)


def stack_into(allocate: Allocate, samples: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    """Stack samples as a stock worker does, into a row-major tensor of the first sample's dtype."""
    first = samples[0]
    if not is_plain(first):
        stacked: torch.Tensor = torch_private.stock_collate_tensors(samples)
        return stacked
    shape = (len(samples), *first.shape)
    out = allocate(shape, first.dtype) if type(first) is torch.Tensor else first.new_empty(shape)
    try:
        return torch.stack(samples, out=out)  # type: ignore[arg-type]
    except TypeError as error:
        refusal = error
    for sample in samples:
        sample.numel()  # For a sample that is not a tensor, stock raises this call's error first.
    raise refusal


class Stacker:
    """A stacking function for `collate_with` that takes its memory from `allocate`.

    The fast paths for scalars and arrays use the same `allocate`.
    """

    def __init__(self, allocate: Allocate) -> None:
        self.allocate = allocate

    def __call__(self, samples: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
        return stack_into(self.allocate, samples)


stack_privately = Stacker(empty)


class _NoWorkersStacker(Stacker):
    """Stacks as stock does with no workers, where a batch can inherit its samples' layout, widest dtype or gradient."""

    def __call__(self, samples: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
        first = samples[0]
        if not is_plain(first):
            stacked: torch.Tensor = torch_private.stock_collate_tensors(samples)
            return stacked
        if get_worker_info() is not None:  # This loader is running inside another loader's worker.
            return stack_into(self.allocate, samples)
        # The only layout that a batch inherits is channels-last, which needs four dimensions.
        if (
            first.nbytes * len(samples) >= _RECYCLED_FROM_BYTES
            and (first.ndim < 4 or has_row_major_strides(first))
            and _are_all(samples, torch.Tensor)
            and operator.countOf(map(_traits_of, samples), (first.dtype, False)) == len(samples)
        ):
            return stack_into(self.allocate, samples)
        return torch.stack(samples)  # type: ignore[arg-type]


_IdleBuffers = deque[memoryview]


class Buffers:
    """Allocates private memory for large batches, and reuses it once the last view of a batch has been freed.

    Page faults are most of the cost of a large batch, and malloc returns blocks of this size straight to the OS.
    """

    def __init__(self) -> None:
        self._idle = _IdleBuffers(maxlen=_MAX_IDLE_BUFFERS)
        self._taken_bytes = 0

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes < _RECYCLED_FROM_BYTES or not batch_memory.MAY_REUSE:
            return empty(shape, dtype)
        buffer = self._take(size_bytes)
        view = buffer[:size_bytes]
        batch_memory.when_unused(view, _give_back, weakref.ref(self._idle), buffer)
        return batch_memory.tensor_on(view, dtype).resize_(shape)

    @property
    def stack(self) -> Stacker:
        return _NoWorkersStacker(self.empty)

    def end_epoch(self) -> None:
        """Free large buffers. Small ones are kept, which saves the next epoch their page faults."""
        if self._taken_bytes > _MAX_KEPT_BYTES:
            self._idle, self._taken_bytes = _IdleBuffers(maxlen=_MAX_IDLE_BUFFERS), 0

    def _take(self, size_bytes: int) -> memoryview:
        with contextlib.suppress(IndexError):  # Another thread may be iterating over the same loader.
            for _ in range(len(self._idle)):
                buffer = self._idle.pop()
                if size_bytes <= len(buffer) <= 2 * size_bytes:
                    return buffer
                self._idle.appendleft(buffer)
        self._idle.clear()  # Sizes have changed, and the old buffers must not add to the peak.
        self._taken_bytes = max(self._taken_bytes, size_bytes)
        # glibc keeps freed heap up to twice the largest block that it has seen freed, and our buffers are never freed.
        # So free one large block here. Otherwise glibc would return each batch's samples to the OS, and fault the same
        # pages in again for the next batch.
        np.empty(min(4 * size_bytes, _LARGEST_HEAP_BLOCK_BYTES), np.uint8)
        return batch_memory.allocate(size_bytes)


def _give_back(owner: "weakref.ref[_IdleBuffers]", buffer: memoryview) -> None:
    if (idle := owner()) is not None:
        idle.append(buffer)
