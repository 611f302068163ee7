"""Shared memory that takes no room in /dev/shm and that ends with its last user, even a killed one.

Linux has `memfd`, macOS an unlinked POSIX object, and Windows a named mapping. Anything else gets an unlinked file.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import secrets
import sys
import tempfile
import weakref
from collections import deque
from collections.abc import Iterable
from multiprocessing import context, reduction
from typing import Any

DESCRIPTORS_PER_SEGMENT = 2  # Its own, and the copy that `mmap` keeps.
_MADV_POPULATE_WRITE = 23  # Linux 5.14 and later. Python has no name for it.
_MFD_CLOEXEC = 1


class Segment:
    """A mapping that another process can open from `name`, `size_bytes` and, except on Windows, `descriptor`."""

    def __init__(self, name: str, size_bytes: int, descriptor: int | None, *, create: bool = False) -> None:
        """Takes over `descriptor`."""
        self.name, self.size_bytes, self.descriptor = name, size_bytes, descriptor
        self._reserved_bytes = 0
        self._close_descriptor = weakref.finalize(self, _close, descriptor)
        try:
            self.memory = self._map(create)
        except BaseException:
            self._close_descriptor()
            raise

    @classmethod
    def create(cls, size_bytes: int) -> "Segment":
        name = _new_name()
        return cls(name, size_bytes, _new_descriptor(name), create=True)

    @classmethod
    def holding(cls, data: bytes | memoryview) -> "Segment":
        segment = cls.create(len(data))
        segment.reserve(len(data))
        segment.memory[:] = data
        return segment

    @classmethod
    def collecting(cls, chunks: Iterable[bytes], name: str | None = None) -> "Segment":
        """Like `holding`, for contents of unknown size, which never take their size twice in RAM."""
        name = name or _new_name()
        if sys.platform == "linux":
            descriptor = _new_descriptor(name)
            assert descriptor is not None
            try:
                size_bytes = sum(_append(descriptor, chunk) for chunk in chunks)
            except BaseException:
                os.close(descriptor)
                raise
            return cls(name, size_bytes, descriptor)
        held = deque(chunks)  # The size of a mapping is fixed here, but its pages are not there until written.
        segment = cls.create(sum(map(len, held)))
        while held:
            segment.memory.write(held.popleft())
        return segment

    def reserve(self, size_bytes: int) -> None:
        """Back the first `size_bytes` now: it is quicker than page by page, and a refusal is an error, not SIGBUS."""
        if size_bytes <= self._reserved_bytes or sys.platform != "linux":
            return
        start = self._reserved_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        try:
            self.memory.madvise(_MADV_POPULATE_WRITE, start, size_bytes - start)
        except OSError as error:
            if error.errno in (errno.ENOMEM, errno.EFAULT):
                raise MemoryError(f"cannot get {size_bytes} bytes of shared memory") from error
        self._reserved_bytes = size_bytes

    def discard(self) -> None:
        """Free the pages now, though other processes still map them. Nobody may need the contents."""
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                self.memory.madvise(mmap.MADV_REMOVE)

    def stop_sharing(self) -> None:
        """Keep the mapping, but give up the descriptor that would pass it on."""
        self._close_descriptor()
        self.descriptor = None

    def close(self) -> None:
        self.stop_sharing()
        with contextlib.suppress(BufferError):  # Views remain, and the mapping goes with the last of them.
            self.memory.close()
        del self.memory

    def _map(self, create: bool) -> mmap.mmap:
        if sys.platform == "win32":
            import _winapi

            if create:
                return mmap.mmap(-1, self.size_bytes, tagname=self.name)
            # mmap alone would make an empty mapping of this name if the real one had gone.
            handle = _winapi.OpenFileMapping(_winapi.FILE_MAP_READ, False, self.name)
            try:
                return mmap.mmap(-1, self.size_bytes, tagname=self.name)
            finally:
                _winapi.CloseHandle(handle)
        else:
            if self.descriptor is None:
                raise out_of_descriptors()
            if create:
                os.ftruncate(self.descriptor, self.size_bytes)
            return mmap.mmap(self.descriptor, self.size_bytes)


def out_of_descriptors() -> OSError:
    return OSError(errno.EMFILE, "Too many open files to receive shared memory; raise `ulimit -n`")


def _new_name() -> str:
    return f"memsafe-{secrets.token_hex(8)}"


def _append(descriptor: int, chunk: bytes) -> int:
    rest = memoryview(chunk)
    while rest:
        try:
            rest = rest[os.write(descriptor, rest) :]
        except OSError as error:
            if error.errno in (errno.ENOMEM, errno.ENOSPC):
                raise MemoryError(f"cannot get {len(rest)} more bytes of shared memory") from error
            raise
    return len(chunk)


def _close(descriptor: int | None) -> None:
    if descriptor is not None:
        os.close(descriptor)


def _new_descriptor(name: str) -> int | None:
    if sys.platform == "win32":
        return None
    if sys.platform == "darwin":
        return _posix_object(name)
    try:
        return _memory_file(name)
    except (AttributeError, OSError):  # An old C library, or a sandbox that forbids the call.
        with tempfile.TemporaryFile(prefix=name) as file:
            return os.dup(file.fileno())


def _memory_file(name: str) -> int:
    if sys.platform == "linux" and hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    # conda's Python is built for a C library too old to have the call, whatever library it runs on.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), "memfd_create failed")
    return descriptor


def _posix_object(name: str) -> int:
    import _posixshmem

    descriptor: int = _posixshmem.shm_open(f"/{name}", os.O_CREAT | os.O_EXCL | os.O_RDWR, mode=0o600)
    _posixshmem.shm_unlink(f"/{name}")
    return descriptor


class Passed:
    """Unpickles as a segment, in the process that is being started."""

    def __init__(self, segment: Segment) -> None:
        self._segment = segment

    def __reduce__(self) -> tuple[Any, ...]:
        context.assert_spawning(self)
        segment = self._segment
        if sys.platform == "win32":
            # A name lasts only while someone holds the mapping, and `Process.start` lets go of its arguments.
            weakref.finalize(context.get_spawning_popen(), id, segment)
            handle = None
        else:
            handle = None if segment.descriptor is None else reduction.DupFd(segment.descriptor)
        return _attach, (segment.name, segment.size_bytes, handle)


def _attach(name: str, size_bytes: int, handle: Any) -> Segment:
    return Segment(name, size_bytes, handle and handle.detach())
