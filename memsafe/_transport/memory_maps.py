"""Sends an array on a memory-mapped file to a process that is not forked as a map of that file, and not as a copy."""

import mmap
from typing import Any

import numpy as np

_COMPARED_BYTES = 4096


def reduce_mapped(value: Any) -> tuple[Any, ...] | None:
    """Return a reduction that maps the file again, or None if `value` is no such array or the file would not do.

    A map that is private may hold changes which the file lacks, and a file may have been deleted or replaced.
    """
    if type(value) not in (np.ndarray, np.memmap) or value.dtype.hasobject or not value.size:
        return None
    whole = value
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and whole.filename) or whole.mode == "c":
        return None
    place = str(whole.filename), whole.offset, whole.nbytes
    if not _is_same_file(np.ndarray.view(whole, type=np.ndarray), *place):
        return None
    start_bytes = value.ctypes.data - whole.ctypes.data
    return _map_again, (type(value), *place, value.shape, value.dtype, start_bytes, value.strides)


def _is_same_file(whole: Any, path: str, offset_bytes: int, size_bytes: int) -> bool:
    try:
        ours, theirs = whole.ravel("A").view(np.uint8), np.memmap(path, np.uint8, "r", offset_bytes, size_bytes)
    except (OSError, ValueError):
        return False
    starts = 0, size_bytes // 2, max(0, size_bytes - _COMPARED_BYTES)
    return all(np.array_equal(ours[start:][:_COMPARED_BYTES], theirs[start:][:_COMPARED_BYTES]) for start in starts)


def _map_again(kind: type, path: str, offset_bytes: int, size_bytes: int, *layout: Any) -> Any:
    """A worker may write to its array, as to stock's copy, but never to the user's file."""
    try:
        memory = np.memmap(path, np.uint8, "c", offset_bytes, size_bytes)
    except OSError:  # The system will not promise memory for a private copy of so large a file.
        memory = np.memmap(path, np.uint8, "r", offset_bytes, size_bytes)
    shape, dtype, start_bytes, strides = layout
    return np.ndarray(shape, dtype, memory, start_bytes, strides).view(kind)
