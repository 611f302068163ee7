"""Shared mappings that keep no descriptor open, unlike those of `mmap.mmap`. Windows has no need of them."""

import ctypes
import functools
import mmap
import os
import sys
import weakref
from typing import Any

_MAP_FAILED = ctypes.c_void_p(-1).value
_mapped: "weakref.WeakValueDictionary[tuple[int, int, int], Any]" = weakref.WeakValueDictionary()


def descriptors_are_scarce(newest_descriptor: int) -> bool:
    """Say whether half of the limit is used. A new descriptor has the lowest free number, so all below it are open."""
    if sys.platform == "win32":
        return False
    return 0 < os.sysconf("SC_OPEN_MAX") <= 2 * newest_descriptor


def map_shared(descriptor: int, size_bytes: int) -> memoryview:
    """Map a file once, however often it is asked for. The mapping ends with its last view."""
    if sys.platform == "win32":
        raise NotImplementedError
    status = os.fstat(descriptor)
    key = status.st_dev, status.st_ino, size_bytes
    if (memory := _mapped.get(key)) is None:
        address = _libc().mmap(None, size_bytes, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, descriptor, 0)
        if address == _MAP_FAILED:
            raise MemoryError(f"cannot map {size_bytes} bytes of shared memory: {os.strerror(ctypes.get_errno())}")
        memory = _mapped[key] = (ctypes.c_char * size_bytes).from_address(address)
        weakref.finalize(memory, _libc().munmap, address, size_bytes).atexit = False
    return memoryview(memory)


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_void_p
    libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
    libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
    return libc
