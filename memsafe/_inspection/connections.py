"""Keeps a forked process off the connections that it has inherited.

Processes that send requests over one connection get each other's replies, and nothing in a reply shows that.

- A client that is built on `http.client`, as requests, urllib3 and boto3 are, connects again on its next request. That
  holds wherever the client is kept.
- Any other socket that the walk finds is disconnected in this process. A pool, such as httpx's, then opens a new one.
  Code that uses the socket itself gets an error, and `explain` names the attribute.

Sockets that the dataset does not hold, such as those of a logger or a process group, are left alone.
"""

import errno
import functools
import os
import socket
import sys
import traceback
from typing import TYPE_CHECKING, Any

from memsafe._base import notices
from memsafe._inspection import passive
from memsafe._inspection.passive import is_a
from memsafe._system import connections

if TYPE_CHECKING:
    from memsafe._inspection.reachable import Found

_MAX_OBJECTS = 2000
_POOL_PACKAGES = ("urllib3", "httpcore")
_DISCONNECTED_TEXTS = os.strerror(errno.EPIPE), os.strerror(errno.ENOTCONN)
_FSSPEC_TEXT = "is not fork-safe"
_FIX = 'Make it in each worker, on first use or in `worker_init_fn`, or pass multiprocessing_context="spawn".'
_disconnected_paths: list[str] = []


def unshare(roots: dict[str, object], *, keeps_bare_sockets: bool) -> None:
    """Call this in the new process, before the dataset runs. One process alone may keep the sockets outside pools."""
    if not (inherited := connections.to_servers()):
        return
    # Only now: it imports `numpy.random`, which would make the stock workers that `recommend` weighs look smaller.
    from memsafe._inspection import reachable

    if "http.client" in sys.modules:
        _reconnect_http_clients(inherited)
    for found in reachable.walk(roots, _MAX_OBJECTS):
        if is_a(found.value, socket.socket) and connections.is_among(socket.socket.fileno(found.value), inherited):
            is_pooled = is_in_idle_pool(found)
            if is_pooled or not (keeps_bare_sockets or _is_beside_process_lock(found)):
                connections.disconnect(socket.socket.fileno(found.value))
                _disconnected_paths.extend([] if is_pooled else [found.path])


def is_in_idle_pool(found: "Found") -> bool:
    """Return whether an object is part of an HTTP client's pool, where connections wait for the next request.

    urllib3 takes a connection out of its pool while a response is being read. httpcore lists such requests instead.
    """
    holder = found.parent
    while holder and not _is_pool(type(holder.value)):
        holder = holder.parent
    return holder is not None and not passive.attribute(holder.value, "_requests", None)


def explain(error: BaseException) -> None:
    """If an error comes from something that did not survive the fork, add a note with the cause and the fix."""
    text = "".join(traceback.format_exception(error))
    if _FSSPEC_TEXT in text:
        notices.add_note(error, f"an fsspec filesystem was made before the fork, and has lost its event loop. {_FIX}")
    elif _disconnected_paths and any(each in text for each in _DISCONNECTED_TEXTS):
        names = ", ".join(f"`{path}`" for path in _disconnected_paths[:3])
        notices.add_note(
            error,
            f"{names} was connected before the fork. Workers that share a connection get each other's replies, so it "
            f"is disconnected in them. {_FIX}",
        )


@passive.cached_by_class
def _is_pool(kind: type) -> bool:
    return any(
        passive.package_name(base).startswith(_POOL_PACKAGES) and passive.class_name(base).endswith("ConnectionPool")
        for base in passive.mro(kind)
    )


def _is_beside_process_lock(found: "Found") -> bool:
    """An object that keeps a lock for processes beside its socket shares that socket on purpose."""
    siblings = passive.attributes(found.parent.value).values() if found.parent else ()
    locks = sys.modules.get("multiprocessing.synchronize")  # It cannot be imported on a system without semaphores.
    return locks is not None and any(is_a(each, locks.SemLock) for each in siblings)


def _reconnect_http_clients(inherited: dict[int, int]) -> None:
    kind = sys.modules["http.client"].HTTPConnection
    put_request = kind.putrequest

    @functools.wraps(put_request)
    def on_own_connection(self: Any, *arguments: Any, **options: Any) -> Any:
        if is_a(self.sock, socket.socket) and connections.is_among(self.sock.fileno(), inherited):
            self.sock.close()  # This sends nothing, with TLS too. The connection's `close` would forget a proxy tunnel.
            self.sock = None
        return put_request(self, *arguments, **options)

    kind.putrequest = on_own_connection
