"""A position of its own, for a forked worker, in each file that it inherited open for reading.

After a fork all processes share one offset, so `seek` then `read` gives another worker's record.
"""

import contextlib
import ctypes
import functools
import os
import stat
import sys
from typing import NamedTuple

from memsafe._system import files

if sys.platform != "win32":
    import fcntl


class OpenFile(NamedTuple):
    descriptor: int
    identity: tuple[int, int]
    """Device and inode, since the descriptor may have been closed and used again."""
    offset_bytes: int


if sys.platform == "win32":

    def record() -> list[OpenFile]:
        return []

    def unshare(recorded: list[OpenFile]) -> None:
        """Nothing is forked here."""

else:
    _DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
    _NOT_READ_ONLY = os.O_WRONLY | os.O_RDWR | getattr(os, "O_PATH", 0)
    # The first would refuse the link in /proc, and the others act only as a file is opened.
    _OPENING_FLAGS = os.O_NOFOLLOW | os.O_CREAT | os.O_EXCL | os.O_TRUNC

    def record() -> list[OpenFile]:
        """Call it just before the fork that copies the dataset, so that the offsets suit its files' buffers.

        Workers that are forked later from that copy are given the same record.
        """
        try:
            descriptors = list(map(int, os.listdir(_DESCRIPTORS)))
        except OSError:
            return []
        libc, recorded = _libc(), []
        for descriptor in descriptors:
            if libc.fcntl(descriptor, fcntl.F_GETFL) & _NOT_READ_ONLY:
                continue
            if (offset_bytes := libc.lseek(descriptor, 0, os.SEEK_CUR)) >= 0:
                with contextlib.suppress(OSError):
                    if stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                        recorded.append(OpenFile(descriptor, (status.st_dev, status.st_ino), offset_bytes))
        return recorded

    def unshare(recorded: list[OpenFile]) -> None:
        """In the new process, before the dataset runs. A file that cannot be opened again is left as it is."""
        for file in recorded:
            with contextlib.suppress(OSError):
                _reopen(file)

    def _reopen(file: OpenFile) -> None:
        descriptor = file.descriptor
        flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
        if flags & _NOT_READ_ONLY or _identity(descriptor) != file.identity:
            return
        if sys.platform == "linux":
            path = f"{_DESCRIPTORS}/{descriptor}"  # It leads to the file even if that was renamed or deleted.
            locks = (files.read(f"/proc/self/fdinfo/{descriptor}") or b"").partition(b"\nlock:")[2]
            # Taking an exclusive lock again through a new description would wait for ever.
            if b"WRITE" in locks or os.readlink(path).startswith("/memfd:"):
                return
            may_be_locked = bool(locks)
        else:
            path = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
            may_be_locked = True
        own = os.open(path, flags & ~_OPENING_FLAGS)
        try:
            if _identity(own) == file.identity:
                os.lseek(own, file.offset_bytes, os.SEEK_SET)
                if may_be_locked:
                    os.dup(descriptor)  # A lock lasts while its description is open, so this is never closed.
                os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
        finally:
            os.close(own)

    def _identity(descriptor: int) -> tuple[int, int]:
        status = os.fstat(descriptor)
        return status.st_dev, status.st_ino

    @functools.cache
    def _libc() -> ctypes.PyDLL:
        """These calls keep the GIL. Beside a busy thread, getting it back would take 5 ms for each descriptor."""
        libc = ctypes.PyDLL(None)
        libc.lseek.argtypes, libc.lseek.restype = (ctypes.c_int, ctypes.c_long, ctypes.c_int), ctypes.c_long
        return libc
