"""Messages and shared segments between two processes, over a socket that only they hold.

No lock is shared and nothing waits for the rest of a message, so a peer may be killed at any point.
"""

import errno
import os
import pickle
import selectors
import socket
import struct
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Protocol

from memsafe._system.segments import Segment, out_of_descriptors

_LENGTH = struct.Struct("<Q")
_READ_BYTES = 96 << 10
_MAX_DESCRIPTORS = 64
_RETRY_SECONDS = 0.001
_PEER_IS_CLOSING = (errno.ENOTCONN, errno.EPROTOTYPE)  # What macOS may say in place of EPIPE.
_NO_ROOM_FOR_DESCRIPTORS = (errno.EMSGSIZE, errno.ETOOMANYREFS)  # On macOS and Linux, which do not wait for room.
SegmentRef = tuple[str, int]

# epoll's descriptor would be shared with forked children.
Selector: type[selectors.BaseSelector] = getattr(selectors, "PollSelector", selectors.SelectSelector)


class HasDescriptor(Protocol):
    @property
    def descriptor(self) -> int | None: ...


class Channel:
    def __init__(self, connection: socket.socket, *, blocking: bool) -> None:
        connection.setblocking(blocking)
        if sys.platform == "win32":  # A socket pair is a TCP connection there.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        elif sys.platform == "darwin":  # The default holds less than one message.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * _READ_BYTES)
        self.socket = connection
        self.unsent: deque[tuple[bytes | memoryview, list[int]]] = deque()
        self._received = bytearray()
        self._descriptors: deque[int] = deque()

    def send(self, message: object, segments: Sequence[HasDescriptor] = ()) -> None:
        """Send what the socket will take, and keep the rest for `flush`.

        The peer must call `attach` or `take_descriptor` for each segment.
        """
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        # Copies, since a segment may be closed before its turn, and the peer matches descriptors to messages by order.
        descriptors = [os.dup(segment.descriptor) for segment in segments if segment.descriptor is not None]
        self.unsent.append((_LENGTH.pack(len(data)) + data, descriptors))
        self.flush()

    def flush(self) -> None:
        while self.unsent:
            data, descriptors = self.unsent[0]
            try:
                sent_bytes = self._write(data, descriptors)
            except BlockingIOError:
                return
            except OSError as error:
                if error.errno in _NO_ROOM_FOR_DESCRIPTORS and descriptors:
                    if not self.socket.getblocking():
                        return
                    time.sleep(_RETRY_SECONDS)
                    continue
                self._drop_unsent()  # The peer has gone, which `receive` reports.
                if error.errno in _PEER_IS_CLOSING:
                    raise BrokenPipeError(*error.args) from error
                raise
            _close_all(descriptors)
            if sent_bytes == len(data):
                self.unsent.popleft()
            else:
                self.unsent[0] = (memoryview(data)[sent_bytes:], [])

    def receive(self) -> list[Any]:
        """The messages that one read completes. Raises `EOFError` once the peer has gone."""
        try:
            data = self._read()
        except BlockingIOError:
            return []
        except ConnectionError:
            data = b""
        if not data:
            raise EOFError
        buffer = self._received
        buffer += data
        messages, start = [], 0
        while len(buffer) - start >= _LENGTH.size:
            end = start + _LENGTH.size + _LENGTH.unpack_from(buffer, start)[0]
            if end > len(buffer):
                break
            messages.append(pickle.loads(buffer[start + _LENGTH.size : end]))
            start = end
        del buffer[:start]
        return messages

    def has_data(self) -> bool:
        with Selector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return bool(selector.select(0))

    def attach(self, ref: SegmentRef) -> Segment:
        """Map the next segment that the peer sent."""
        return Segment(*ref, self._descriptors.popleft() if self._descriptors else None)

    def take_descriptor(self) -> int:
        """Return the next descriptor that the peer sent. The caller must close it."""
        if not self._descriptors:
            raise out_of_descriptors()
        return self._descriptors.popleft()

    def close(self) -> None:
        self.socket.close()
        self._drop_unsent()
        _close_all(self._descriptors)

    def _drop_unsent(self) -> None:
        while self.unsent:
            _close_all(self.unsent.pop()[1])

    def _write(self, data: bytes | memoryview, descriptors: list[int]) -> int:
        if sys.platform != "win32" and descriptors:
            return socket.send_fds(self.socket, [data], descriptors)
        return self.socket.send(data)

    def _read(self) -> bytes:
        if sys.platform == "win32":
            return self.socket.recv(_READ_BYTES)
        space_bytes = socket.CMSG_SPACE(4 * _MAX_DESCRIPTORS)
        try:
            data, extras, _, _ = self.socket.recvmsg(_READ_BYTES, space_bytes, getattr(socket, "MSG_CMSG_CLOEXEC", 0))
        except OSError as error:
            if error.errno in (errno.EMSGSIZE, errno.EMFILE):  # macOS fails the read. Linux drops the descriptors.
                raise out_of_descriptors() from error
            raise
        for _, _, descriptors in extras:
            self._descriptors.extend(memoryview(descriptors).cast("i"))
        return data


def _close_all(descriptors: list[int] | deque[int]) -> None:
    while descriptors:
        os.close(descriptors.pop())


def ref(segment: Segment) -> SegmentRef:
    return segment.name, segment.size_bytes
