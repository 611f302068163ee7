"""A rendezvous on a named mutex and a named mapping, the header. Each ends with its last handle.

The header says which segment is on offer. A small segment is copied into it, since a segment ends with its maker unless
someone has opened it, while those who wait have the header open already.
"""

import _winapi
import contextlib
import ctypes
import mmap
import struct
import sys
import weakref
from ctypes import byref, c_int32, c_uint32, c_void_p, c_wchar_p
from functools import cache

from memsafe._system.rendezvous import HANDED_OVER_BYTES, Rendezvous
from memsafe._system.segments import Segment

assert sys.platform == "win32"

_HEADER = struct.Struct("<Q64s")  # The segment's size, or 0, and its name.
_READ_CONTROL, _OWNER_SECURITY_INFORMATION = 0x20000, 1
_WAIT_MILLISECONDS = 100  # Ctrl-C is seen between waits.

# Our own instances: prototypes set on `ctypes.windll` would be shared with every other package.
_kernel32, _advapi32 = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))
_kernel32.CreateMutexW.restype, _kernel32.CreateMutexW.argtypes = c_void_p, (c_void_p, c_int32, c_wchar_p)
_kernel32.ReleaseMutex.argtypes = (c_void_p,)
_advapi32.GetKernelObjectSecurity.argtypes = (c_void_p, c_uint32, c_void_p, c_uint32, c_void_p)


class WindowsRendezvous(Rendezvous):
    def __init__(self, key: str, segment_name: str) -> None:
        super().__init__(key, segment_name)
        self._header = mmap.mmap(-1, _HEADER.size + HANDED_OVER_BYTES, tagname=f"memsafe-{key}")
        _check_owner(f"memsafe-{key}")
        self._mutex = _kernel32.CreateMutexW(None, False, f"memsafe-{key}-lock")
        if not self._mutex:
            raise ctypes.WinError(ctypes.get_last_error())
        weakref.finalize(self, _winapi.CloseHandle, self._mutex)
        self._has_lock = False
        if _owner(self._mutex) != _own_owner():
            raise PermissionError("another user has taken its lock's name")

    def find(self) -> Segment | None:
        size_bytes, padded_name = _HEADER.unpack_from(self._header)
        if size_bytes <= HANDED_OVER_BYTES:
            return Segment.holding(self._header[_HEADER.size :][:size_bytes]) if size_bytes else None
        with contextlib.suppress(FileNotFoundError):  # All who held it have gone.
            segment = Segment(padded_name.rstrip(b"\0").decode(), size_bytes, None)
            _check_owner(segment.name)
            return segment
        return None

    def find_or_lock(self) -> Segment | None:
        # A mutex whose owner has died is granted too.
        while _winapi.WaitForSingleObject(self._mutex, _WAIT_MILLISECONDS) == _winapi.WAIT_TIMEOUT:
            pass
        self._has_lock = True
        return self.find()

    def offer(self, segment: Segment) -> None:
        # The size goes in last, so that a kill leaves no half of an offer.
        self._header[: _HEADER.size] = _HEADER.pack(0, segment.name.encode())
        if segment.size_bytes <= HANDED_OVER_BYTES:
            self._header[_HEADER.size : _HEADER.size + segment.size_bytes] = segment.memory
        self._header[: _HEADER.size] = _HEADER.pack(segment.size_bytes, segment.name.encode())

    def unlock(self) -> None:
        if self._has_lock:
            self._has_lock = False
            _kernel32.ReleaseMutex(self._mutex)


def _check_owner(mapping_name: str) -> None:
    if _mapping_owner(mapping_name) != _own_owner():
        raise PermissionError("another user has taken its mapping's name")


@cache
def _own_owner() -> bytes:
    """Who owns what this process makes: its user, or the administrators if it is elevated."""
    segment = Segment.create(1)
    return _mapping_owner(segment.name)


def _mapping_owner(name: str) -> bytes:
    handle = _winapi.OpenFileMapping(_READ_CONTROL, False, name)
    try:
        return _owner(handle)
    finally:
        _winapi.CloseHandle(handle)


def _owner(handle: int) -> bytes:
    """The SID, out of a SECURITY_DESCRIPTOR_RELATIVE. Empty under Wine, whose objects have no owner by default."""
    buffer, needed_bytes = ctypes.create_string_buffer(256), c_uint32()
    if not _advapi32.GetKernelObjectSecurity(
        handle, _OWNER_SECURITY_INFORMATION, buffer, len(buffer), byref(needed_bytes)
    ):
        raise ctypes.WinError(ctypes.get_last_error())
    (start,) = struct.unpack_from("<I", buffer, 4)
    return buffer.raw[start : start + 8 + 4 * buffer.raw[start + 1]] if start else b""
