"""Keeps a process that has imported torch cheap to fork and to collect.

A fork copies an entry for each page that the process has written, and the child's exit frees each again. That is most
of what a short-lived worker costs, and the suite starts thousands. With huge pages it takes a third of the time.
"""

import ctypes
import gc
import mmap
import os
import re
import sys
from pathlib import Path

PR_SET_THP_DISABLE = 41
MADV_COLLAPSE = 25
HUGE_PAGE_BYTES = 2 << 20
_ANONYMOUS = re.compile(r"^(\w+)-(\w+) rw-p 00000000 00:00 0 +(?:\[heap\])?$", re.MULTILINE)
_MANY_MODULES, _MANY_FORKS = 200, 8


class _Since:
    """What has happened since the heap was last tidied."""

    modules = forks = 0


def _count_fork():
    _Since.forks += 1


if sys.platform == "linux":
    os.register_at_fork(after_in_parent=_count_fork)


def tidy():
    """For between tests. Does nothing unless much has been imported, or forks have broken up the huge pages."""
    has_grown = len(sys.modules) > _Since.modules + _MANY_MODULES
    if has_grown:
        _Since.modules = len(sys.modules)
        gc.freeze()  # With no collection first: workers would fill its holes, and so copy more pages.
    if has_grown or _Since.forks >= _MANY_FORKS:
        _Since.forks = 0
        move_into_huge_pages()


def allow_huge_pages(allowed):
    """For this process, and those that it starts meanwhile."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (not allowed, 0, 0, 0)))


def move_into_huge_pages():
    """Only the stretches that are nearly full, so that the process hardly grows. Linux refuses before 6.1."""
    if sys.platform != "linux":
        return
    libc, size = ctypes.CDLL(None), ctypes.c_size_t(HUGE_PAGE_BYTES)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))
    resident = ctypes.create_string_buffer(HUGE_PAGE_BYTES // mmap.PAGESIZE)
    for mapping in _ANONYMOUS.findall(Path("/proc/self/maps").read_text(errors="replace")):
        start, end = (int(address, 16) for address in mapping)
        for address in range(start + -start % HUGE_PAGE_BYTES, end - HUGE_PAGE_BYTES + 1, HUGE_PAGE_BYTES):
            if not libc.mincore(ctypes.c_void_p(address), size, resident) and resident.raw.count(0) < len(resident) / 8:
                libc.madvise(ctypes.c_void_p(address), size, MADV_COLLAPSE)
