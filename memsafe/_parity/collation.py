"""Stock's collation, with a say in where the stacked tensors are put."""

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import default_collate, get_worker_info

from memsafe._base.text import KIB
from memsafe._parity import torch_private

ALIGNMENT_BYTES = 64  # As torch's allocator has it. Some kernels round differently on memory that is less aligned.
_RECYCLED_FROM_BYTES = 256 * KIB
_MAX_IDLE_BUFFERS = 8

Allocate = Callable[[tuple[int, ...], torch.dtype], torch.Tensor]


def is_stock_collation(collate_fn: object) -> bool:
    stacker = torch_private.collate_fn_map.get(torch.Tensor)
    return collate_fn is default_collate and stacker in (torch_private.stock_collate_tensors, stack_privately)


def collate_with(stacker: Callable[..., torch.Tensor]) -> Callable[[Any], Any]:
    """`default_collate` with another function for tensors. The global table is read, and left as it is."""
    table = {**torch_private.collate_fn_map, torch.Tensor: stacker}
    as_stock = functools.partial(torch_private.collate, collate_fn_map=table)
    if any(issubclass(container, kind) for kind in table for container in (dict, tuple)):
        return as_stock

    def collate(samples: Any) -> Any:
        """The commonest kinds, without stock's search through abstract classes."""
        first = samples[0]
        kind = type(first)
        if kind is torch.Tensor:
            return stacker(samples)
        if kind is dict:
            return {key: collate([sample[key] for sample in samples]) for key in first}
        if kind is tuple and len(set(map(len, samples))) == 1:
            return [collate(column) for column in zip(*samples, strict=True)]
        return as_stock(samples)

    return collate


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def has_row_major_strides(tensor: torch.Tensor) -> bool:
    """Stricter than `is_contiguous`, which ignores dimensions of size 1. `torch.stack` does not ignore them."""
    expected = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.stride()), strict=True):
        if stride != expected:
            return False
        expected *= max(1, size)
    return True


def empty(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")


def stack_into(allocate: Allocate, samples: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
    """As stock stacks in a worker: into a row-major tensor of the first sample's dtype."""
    first = samples[0]
    if not is_plain(first):
        stacked: torch.Tensor = torch_private.stock_collate_tensors(samples)
        return stacked
    shape = (len(samples), *first.shape)
    out = allocate(shape, first.dtype) if type(first) is torch.Tensor else first.new_empty(shape)
    return torch.stack(samples, out=out)  # type: ignore[arg-type]


stack_privately = functools.partial(stack_into, empty)


class Buffers:
    """Private memory for large batches, used again once the last view of a batch has gone.

    Fresh pages are most of what a large batch costs, and malloc hands blocks of this size straight back to the OS.
    """

    def __init__(self) -> None:
        self._idle: deque[NDArray[np.uint8]] = deque(maxlen=_MAX_IDLE_BUFFERS)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes < _RECYCLED_FROM_BYTES:
            return empty(shape, dtype)
        buffer = self._take(size_bytes)
        view = buffer.data[:size_bytes]
        # On the tensor, a finalizer would fire while views of it still live.
        weakref.finalize(view, _give_back, weakref.ref(self), buffer)
        return torch.frombuffer(view, dtype=dtype).resize_(shape)

    def stack(self, samples: Sequence[torch.Tensor], *, collate_fn_map: Any = None) -> torch.Tensor:
        """As stock stacks with no workers, where samples can pass on their layout, a wider dtype or a gradient."""
        first = samples[0]
        if not is_plain(first):
            stacked: torch.Tensor = torch_private.stock_collate_tensors(samples)
            return stacked
        if (
            first.nbytes * len(samples) >= _RECYCLED_FROM_BYTES
            and has_row_major_strides(first)
            and all(type(s) is torch.Tensor and s.dtype == first.dtype and not s.requires_grad for s in samples)
        ):
            return stack_into(self.empty, samples)
        if get_worker_info() is not None:  # A loader inside a worker.
            return stack_privately(samples)
        return torch.stack(samples)  # type: ignore[arg-type]

    def _take(self, size_bytes: int) -> NDArray[np.uint8]:
        for _ in range(len(self._idle)):
            buffer = self._idle.pop()
            if size_bytes <= len(buffer) <= 2 * size_bytes:
                return buffer
            self._idle.appendleft(buffer)
        self._idle.clear()  # Sizes have changed, and the old buffers must not add to the peak.
        memory = np.empty(size_bytes + ALIGNMENT_BYTES, np.uint8)
        start = -memory.ctypes.data % ALIGNMENT_BYTES
        return memory[start : start + size_bytes]


def _give_back(owner: "weakref.ref[Buffers]", buffer: NDArray[np.uint8]) -> None:
    if buffers := owner():
        buffers._idle.append(buffer)
