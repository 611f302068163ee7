"""A rendezvous on abstract Unix sockets, whose names end with their process and whose owner the kernel tells.

The lock is a name that one process can bind. An offer is one of a row of names: a visitor learns the owner's process id
from it, and opens the segment under /proc, so the owner need not answer.
"""

import contextlib
import errno
import os
import socket
import stat
import struct
import sys
import time

from memsafe._system import forks
from memsafe._system.rendezvous import Rendezvous
from memsafe._system.segments import Segment

assert sys.platform == "linux"

_MAX_OFFERS = 256  # Further holders offer nothing.
_COMPLETE_MODE = 0o600  # A new memfd has 0o777.
_CREDENTIALS = struct.Struct("iII")
_GONE = FileNotFoundError, ProcessLookupError, PermissionError  # What /proc says of a process as it exits.
_RETRY_SECONDS, _MAX_REFUSALS = 0.01, 1000


class LinuxRendezvous(Rendezvous):
    def __init__(self, key: str, segment_name: str) -> None:
        super().__init__(key, segment_name)
        self._sockets: dict[str, socket.socket] = {}
        self._offered: Segment | None = None
        forks.abandon_in_children(self)

    def find(self) -> Segment | None:
        for number in range(_MAX_OFFERS):
            with _new_socket() as visitor, contextlib.suppress(ConnectionRefusedError, BlockingIOError):
                visitor.setblocking(False)
                visitor.connect(self._address(number))
                if segment := self._open_in(_peer_pid(visitor)):
                    return segment
        return None

    def find_or_lock(self) -> Segment | None:
        refusals = 0
        while not self._listen("lock", "lock"):
            try:
                if segment := self._wait_for_unlock():
                    return segment
                refusals = 0
            except ConnectionRefusedError:  # The lock has just been given up, or is only half taken.
                if (refusals := refusals + 1) > _MAX_REFUSALS:
                    raise PermissionError("another program has taken its socket's name") from None
                time.sleep(_RETRY_SECONDS)
        return self.find()

    def offer(self, segment: Segment) -> None:
        assert segment.descriptor is not None
        os.fchmod(segment.descriptor, _COMPLETE_MODE)
        self._offered = segment
        any(self._listen("offer", number) for number in range(_MAX_OFFERS))

    def unlock(self) -> None:
        if (lock := self._sockets.get("lock")) is None:
            return
        with lock, contextlib.suppress(OSError):  # It ends when nobody else is waiting.
            lock.setblocking(False)
            while self._offered and self._offered.descriptor is not None:
                with lock.accept()[0] as waiter, contextlib.suppress(OSError):
                    _peer_pid(waiter)
                    socket.send_fds(waiter, [b"."], [self._offered.descriptor], socket.MSG_NOSIGNAL)
        del self._sockets["lock"]

    def abandon(self) -> None:
        """A forked child that kept the lock would hide its parent's death from those who wait."""
        while self._sockets:
            self._sockets.popitem()[1].close()

    __del__ = abandon

    def _address(self, place: int | str) -> str:
        return f"\0memsafe-{os.geteuid()}-{self._key}-{place}"

    def _listen(self, role: str, place: int | str) -> bool:
        listener = self._sockets[role] = _new_socket()
        try:
            listener.bind(self._address(place))
            listener.listen(socket.SOMAXCONN)
        except OSError as error:
            self._sockets.pop(role).close()
            if error.errno != errno.EADDRINUSE:
                raise
        return role in self._sockets

    def _wait_for_unlock(self) -> Segment | None:
        with _new_socket() as waiter, contextlib.suppress(ConnectionResetError):
            waiter.connect(self._address("lock"))
            _peer_pid(waiter)
            for descriptor in socket.recv_fds(waiter, 1, 1)[1]:
                os.set_inheritable(descriptor, False)
                return Segment(self._segment_name, os.fstat(descriptor).st_size, descriptor)
        return None

    def _open_in(self, pid: int) -> Segment | None:
        """The process may exit, or use a descriptor's number again, at any point."""
        try:
            paths = [entry.path for entry in os.scandir(f"/proc/{pid}/fd")]
        except _GONE:
            return None
        for path in filter(self._is_the_segment, paths):
            with contextlib.suppress(*_GONE), open(path, "r+b", buffering=0) as file:
                status = os.fstat(file.fileno())
                is_complete = stat.S_IMODE(status.st_mode) == _COMPLETE_MODE and status.st_uid == os.geteuid()
                if is_complete and self._is_the_segment(f"/proc/self/fd/{file.fileno()}"):
                    return Segment(self._segment_name, status.st_size, os.dup(file.fileno()))
        return None

    def _is_the_segment(self, path: str) -> bool:
        try:
            return os.readlink(path).startswith(f"/memfd:{self._segment_name}")
        except _GONE:
            return False


def _new_socket() -> socket.socket:
    made = socket.socket(socket.AF_UNIX)
    made.settimeout(None)  # Whatever `socket.setdefaulttimeout` was given.
    return made


def _peer_pid(connection: socket.socket) -> int:
    """Raises `PermissionError` unless the peer is this user's."""
    pid, user, _ = _CREDENTIALS.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if user != os.geteuid():
        raise PermissionError(f"process {pid} of user {user} has taken its socket's name")
    return int(pid)
