"""Readers for the kernel's small text files. Each gives None where the file is missing or makes no sense.

They use bare descriptors and search bytes, since the loader calls them many times a second.
"""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path

_Chunk = ctypes.c_char * 8192


def read(path: str) -> bytes | None:
    if (libc := _libc()) is not None:
        return _read_keeping_gil(libc, path)
    try:
        return Path(path).read_bytes()
    except (OSError, ValueError):
        return None


def read_lines(path: str) -> list[str]:
    return (read(path) or b"").decode(errors="surrogateescape").split("\n")


def read_number(path: str, column: int = 0) -> int | None:
    """One of the numbers in a file. `max` and `-1`, the kernel's words for no limit, are None too."""
    words = (read(path) or b"").split()
    return int(words[column]) if column < len(words) and words[column].isdigit() else None


def field(text: bytes, label: bytes) -> int | None:
    """The number on the line that starts with `label`, which includes its separator."""
    start = (b"\n" + text).find(b"\n" + label)
    if start < 0:
        return None
    start += len(label)
    words = text[start : start + 48].partition(b"\n")[0].split()
    return int(words[0]) if words and words[0].isdigit() else None


def kib_field_bytes(text: bytes, label: bytes) -> int | None:
    """A line such as `MemTotal: 4 kB`, in bytes."""
    size_kib = field(text, label)
    return None if size_kib is None else size_kib * 1024


def _read_keeping_gil(libc: ctypes.PyDLL, path: str) -> bytes | None:
    """`os.read` gives up the GIL, and beside a busy thread getting it back takes 5 ms for each page of the file."""
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)  # type: ignore[attr-defined,unused-ignore]
    if descriptor < 0:
        return None
    try:
        chunk, chunks = _Chunk(), []
        while (size_bytes := libc.read(descriptor, chunk, len(chunk))) > 0:
            chunks.append(chunk.raw[:size_bytes])
        return None if size_bytes < 0 else b"".join(chunks)
    finally:
        libc.close(descriptor)


@cache
def _libc() -> ctypes.PyDLL | None:
    if sys.platform != "linux":
        return None
    try:
        libc = ctypes.PyDLL(None)
        libc.read.argtypes = (ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t)
        libc.read.restype = ctypes.c_ssize_t
    except (AttributeError, OSError):  # A statically linked interpreter.
        return None
    return libc
