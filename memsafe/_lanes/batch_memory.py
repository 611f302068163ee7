"""Tensors on memory that torch did not allocate, which stays the user's while any view of it lives.

A NumPy array or a DLPack capsule holds a tensor's storage and a raw address. `share_memory_()`, which a queue also
calls, gives the storage other memory and lets go of the old. A stock worker's batch is shared already and never moves,
so its views stay valid. Ours stay valid because the storage itself holds the memory, wherever it points later.
"""

import ctypes
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

ALIGNMENT_BYTES = 64  # As torch's allocator has it. Some kernels round differently on memory that is less aligned.
MAY_REUSE = not torch.backends.mps.is_built()
"""A `non_blocking` copy to MPS may read its source's pages after the tensor has gone, so they cannot be used again."""


def tensor_on(memory: memoryview, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor whose storage is all of `memory`. The caller gives it a shape."""
    tensor = torch.frombuffer(memory, dtype=dtype)
    tensor.untyped_storage().memsafe_memory = memory  # type: ignore[attr-defined]
    return tensor


def when_unused(memory: memoryview, function: Callable[..., object], *arguments: Any) -> None:
    """Call a function, in any thread, once nothing can read the memory that `tensor_on` is given."""
    weakref.finalize(memory, function, *arguments).atexit = False  # An exit handler may still read a batch.


def allocate(size_bytes: int) -> memoryview:
    """Return private, aligned memory."""
    if not MAY_REUSE:  # malloc would use it again.
        return memoryview(mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY))
    memory = np.empty(size_bytes + ALIGNMENT_BYTES, np.uint8).data
    start = -address_of(memory) % ALIGNMENT_BYTES
    return memory[start : start + size_bytes]


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
