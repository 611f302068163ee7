"""Creates tensors on memory that torch did not allocate, and keeps that memory valid while any view of it lives.

A NumPy array or a DLPack capsule holds a tensor's storage and a raw address. `share_memory_()`, which a queue also
calls, moves the storage to other memory and releases the old. A stock worker's batch is already shared and never moves,
so its views stay valid. Here the storage object keeps a reference to its first memory, even after it has moved.
"""

import ctypes
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

ALIGNMENT_BYTES = 64  # The same as torch's allocator. Some kernels round differently on less aligned memory.
MAY_REUSE = not torch.backends.mps.is_built()
"""False with MPS, where a `non_blocking` copy may still read its source's memory after the tensor has been freed."""


def tensor_on(memory: memoryview, dtype: torch.dtype) -> torch.Tensor:
    """Return a tensor whose storage is all of `memory`. The caller gives it a shape."""
    tensor = torch.frombuffer(memory, dtype=dtype)
    tensor.untyped_storage().memsafe_memory = memory  # type: ignore[attr-defined]
    return tensor


def when_unused(memory: memoryview, function: Callable[..., object], *arguments: Any) -> None:
    """Call `function` once nothing can read `memory`, a view given to `tensor_on`. The call may come in any thread."""
    weakref.finalize(memory, function, *arguments).atexit = False  # An exit handler may still read a batch.


def allocate(size_bytes: int) -> memoryview:
    """Return private, aligned memory."""
    if not MAY_REUSE:  # Memory from malloc would be reused after it is freed.
        return memoryview(mmap.mmap(-1, size_bytes, access=mmap.ACCESS_COPY))
    memory = np.empty(size_bytes + ALIGNMENT_BYTES, np.uint8).data
    start = -address_of(memory) % ALIGNMENT_BYTES
    return memory[start : start + size_bytes]


def address_of(memory: memoryview) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(memory))
