"""A segment that is made once for all the ranks of a job on this node.

The first rank to lock its key makes it, and each rank that holds it offers it to later ones. A failure is passed on
in the same way, as a segment that holds the error.

Ranks run the same program, so one rank's n-th call for a name meets the others' n-th. No call gets what an earlier one
made, which a loop over folds still holds when it asks for the next.
"""

import contextlib
import hashlib
import os
import pickle
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from memsafe._base import notices
from memsafe._system.jobs import current_job, process_key
from memsafe._system.rendezvous import HANDED_OVER_BYTES, Rendezvous
from memsafe._system.segments import Segment

if sys.platform == "linux":
    from memsafe._system.linux_rendezvous import LinuxRendezvous as _ThisRendezvous
elif sys.platform == "win32":
    from memsafe._system.windows_rendezvous import WindowsRendezvous as _ThisRendezvous
else:
    _ThisRendezvous = Rendezvous

_FAILURE_MARK = b"\xff" * 8


class Held(NamedTuple):
    """Other ranks can find the segment for as long as `offers` is kept."""

    segment: Segment
    offers: list[Rendezvous]


_calls: Counter[str] = Counter()
# A rank that failed where another did not may try again or go on, so their later calls cannot be matched.
_failed_calls: Counter[str] = Counter()
_offered_failures: dict[str, Held] = {}
_being_made: set[tuple[int, str]] = set()


def share(name: str, details: object, make_chunks: Callable[[], Iterable[bytes]]) -> Held:
    """Calls meet only if their `details` have the same `repr`. The chunks must not end in eight bytes of 0xff."""
    call = threading.get_ident(), name  # The same in a forked child.
    if call in _being_made:
        raise RuntimeError(f"the build of {name!r} asks for {name!r}, so it would wait for itself; use another name")
    series = _digest(name, details)
    _calls[series] += 1
    key = _digest(series, _calls[series], _failed_calls[series])
    _being_made.add(call)
    try:
        return _share(name, key, make_chunks)
    except BaseException:
        _failed_calls[series] += 1
        raise
    finally:
        _being_made.discard(call)


def _share(name: str, call_key: str, make_chunks: Callable[[], Iterable[bytes]]) -> Held:
    job, segment_name = current_job(), f"memsafe-{call_key}"
    if earlier := _offered_failures.pop(name, None):
        earlier.offers.clear()
        earlier.segment.close()

    def place(key: str) -> Rendezvous:
        return _ThisRendezvous(_digest(call_key, key), segment_name)

    with contextlib.ExitStack() as stack:
        try:
            of_job, of_process = place(job.key), place(process_key(os.getpid()))
            stack.callback(of_job.unlock)
            segment = of_job.find_or_lock() or next(filter(None, (place(key).find() for key in job.parents)), None)
        except PermissionError as error:
            stack.close()
            notices.warn(
                f"this process builds its own copy of {name!r}, since it may not share the node's: {error}. "
                "Run all ranks as one user, or choose another name."
            )
            of_job = of_process = Rendezvous("", "")
            segment = None

        def offer_failure(failure: Segment) -> None:
            of_job.offer(failure)
            _offered_failures[name] = Held(failure, [of_job])

        if segment is None:
            try:
                segment = Segment.collecting(make_chunks(), segment_name)
            except Exception as error:
                with contextlib.suppress(OSError, MemoryError):  # The others then try for themselves.
                    offer_failure(Segment.collecting([_pack(error), _FAILURE_MARK], segment_name))
                raise
        elif segment.memory[-len(_FAILURE_MARK) :] == _FAILURE_MARK:
            offer_failure(segment)
            raise _unpack(name, segment.memory[:])
        of_job.offer(segment)
        of_process.offer(segment)
        return Held(segment, [of_job, of_process])


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _pack(error: Exception) -> bytes:
    part_bytes = HANDED_OVER_BYTES // 3
    try:
        pickled = pickle.dumps(error)
    except Exception:
        pickled = b""
    texts = "".join(traceback.format_exception_only(error)), "".join(traceback.format_tb(error.__traceback__))
    summary, stack = (text.encode(errors="replace")[: part_bytes - 100] for text in texts)
    return pickle.dumps((os.getpid(), pickled if len(pickled) < part_bytes else b"", summary, stack))


def _unpack(name: str, data: bytes) -> Exception:
    pid, pickled, summary, stack = pickle.loads(data)
    error: Exception
    try:
        error = pickle.loads(pickled)
    except Exception:  # Many classes of error take other arguments than they keep.
        error = RuntimeError(summary.decode(errors="replace").strip())
    notices.attach(error, f"Raised while process {pid} was building {name!r}:\n{stack.decode(errors='replace')}")
    return error
