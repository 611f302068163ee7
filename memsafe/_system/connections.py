"""Finds the connections that a forked process has inherited, and lets it give one up without closing it for others."""

import ctypes
import os
import socket
import sys

_DESCRIPTORS = "/proc/self/fd" if sys.platform == "linux" else "/dev/fd"
_ADDRESS_BYTES, _FAMILY_BYTES = 128, 2
# Made on import, so that no worker pays for them. A `socket.socket` on a borrowed descriptor could change its blocking
# mode, for the parent too.
_get_peer_name = None if sys.platform == "win32" else ctypes.PyDLL(None).getpeername
_Address = ctypes.c_char * _ADDRESS_BYTES


def to_servers() -> dict[int, int]:
    """Return the inode of each socket whose peer has an address, by descriptor. The ends of a socket pair have none."""
    try:
        descriptors = list(map(int, os.listdir(_DESCRIPTORS)))
    except OSError:
        return {}
    assert _get_peer_name
    address, length, found = _Address(), ctypes.c_uint(), {}
    for descriptor in descriptors:
        length.value = _ADDRESS_BYTES
        is_connected = _get_peer_name(descriptor, address, ctypes.byref(length)) == 0
        if is_connected and any(address.raw[_FAMILY_BYTES : length.value]):
            found[descriptor] = os.fstat(descriptor).st_ino
    return found


def is_among(descriptor: int, connections: dict[int, int]) -> bool:
    """The inode tells an inherited connection from a new one that has been given the same descriptor."""
    return descriptor in connections and os.fstat(descriptor).st_ino == connections[descriptor]


def disconnect(descriptor: int) -> None:
    """Put an unconnected socket in its place. Using that fails at once, and a pool takes it for a dropped one."""
    with socket.socket() as unconnected:
        os.dup2(unconnected.fileno(), descriptor, inheritable=False)
