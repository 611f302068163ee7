"""What another process is doing, seen from outside and without waiting."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
from typing import NamedTuple

import psutil

from memsafe._system.files import read

_FUTEX_CALLS = {"x86_64": b"202", "aarch64": b"98", "ppc64le": b"221"}
_FUTEX_PRIVATE_FLAG = 128


class Reading(NamedTuple):
    cpu_seconds: float = 0.0
    read_bytes: int = 0
    is_runnable: bool = False
    """Only Linux says so. Elsewhere the CPU time must tell."""


def activity_of(pid: int) -> Reading:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            cpu_seconds = sum(process.cpu_times()[:4])
            if _is_wine():  # It gives the caller's own times for any process, but those of threads are right.
                cpu_seconds = sum(thread.user_time + thread.system_time for thread in process.threads())
            is_runnable = sys.platform == "linux" and process.status() == psutil.STATUS_RUNNING
    except (psutil.Error, OSError):
        return Reading()
    read_bytes = 0
    with contextlib.suppress(psutil.Error, OSError, AttributeError, ValueError, RuntimeError):
        counters = process.io_counters()  # type: ignore[attr-defined,unused-ignore]
        read_bytes = getattr(counters, "read_chars", counters.read_bytes)
    return Reading(cpu_seconds, read_bytes, is_runnable)


def waits_on_lock(pid: int) -> bool:
    """Whether the main thread waits for a lock that no other process could release."""
    return _private_wait(pid, pid) is not None


def is_deadlocked(pid: int) -> bool:
    """Whether the main thread, and every other but one watchdog, waits for such a lock with no time limit."""
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return False
    return _private_wait(pid, pid) == "for ever" and sum(_private_wait(pid, int(t)) != "for ever" for t in threads) <= 1


@functools.cache
def _is_wine() -> bool:
    return sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")


def _private_wait(pid: int, thread: int) -> str | None:
    call = (read(f"/proc/{pid}/task/{thread}/syscall") or b"").split()
    if not call:  # It takes the right to trace the process.
        return "for a while" if b"futex" in (read(f"/proc/{pid}/task/{thread}/wchan") or b"") else None
    if call[0] != _FUTEX_CALLS.get(platform.machine()) or not int(call[2], 16) & _FUTEX_PRIVATE_FLAG:
        return None
    return "for a while" if int(call[4], 16) else "for ever"
