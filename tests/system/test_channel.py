import errno
import socket

import pytest

from memsafe._system.channel import Channel, ref
from memsafe._system.segments import Segment


def test_each_message_gets_its_own_segment_however_long_it_waited():
    sender, receiver = (Channel(end, blocking=False) for end in socket.socketpair())
    sender.send(bytes(8 << 20))
    segments = [Segment.holding(text) for text in (b"first", b"second")]
    for segment in segments:
        sender.send(ref(segment), [segment])
        segment.stop_sharing()
    messages = []
    while len(messages) < 3:
        sender.flush()
        messages += receiver.receive()
    assert [receiver.attach(message).memory[:] for message in messages[1:]] == [b"first", b"second"]
    sender.close()
    receiver.close()


def refusing(monkeypatch, *numbers):
    """Has the next writes fail as they may on macOS."""
    errors, real_write = [OSError(number, "refused") for number in numbers], Channel._write

    def write(*arguments):
        if errors:
            raise errors.pop()
        return real_write(*arguments)

    monkeypatch.setattr(Channel, "_write", write)


@pytest.mark.skipif(not hasattr(socket, "send_fds"), reason="Windows passes no descriptors")
@pytest.mark.parametrize("blocking", [False, True])
def test_a_segment_that_finds_no_room_in_the_socket_is_sent_later(blocking, monkeypatch):
    sender, receiver = (Channel(end, blocking=blocking) for end in socket.socketpair())
    refusing(monkeypatch, errno.EMSGSIZE)
    segment = Segment.holding(b"late")
    sender.send(ref(segment), [segment])
    assert bool(sender.unsent) != blocking
    sender.flush()
    assert receiver.attach(*receiver.receive()).memory[:] == b"late"
    sender.close()
    receiver.close()


@pytest.mark.parametrize("number", [errno.ENOTCONN, errno.EPROTOTYPE, errno.EPIPE])
def test_a_peer_that_is_closing_is_a_connection_error_by_any_name(number, monkeypatch):
    ours, theirs = socket.socketpair()
    refusing(monkeypatch, number)
    with ours, theirs, pytest.raises(ConnectionError):
        Channel(ours, blocking=False).send("hello")


@pytest.mark.skipif(not hasattr(socket, "send_fds"), reason="Windows passes no descriptors")
def test_a_read_that_fails_for_want_of_a_descriptor_names_the_limit(monkeypatch):
    def as_on_macos(*_):
        raise OSError(errno.EMSGSIZE, "Message too long")

    monkeypatch.setattr(socket.socket, "recvmsg", as_on_macos)
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(OSError, match="ulimit -n") as caught:
        Channel(ours, blocking=False).receive()
    assert caught.value.errno == errno.EMFILE
