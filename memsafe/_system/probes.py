"""What another process is doing, seen from outside and without waiting."""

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
    is_runnable: bool = False
    """Only Linux says so. Elsewhere the CPU time must tell."""
    is_stopped: bool = False


def activity_of(pid: int) -> Reading:
    try:
        process = psutil.Process(pid)
        with process.oneshot():
            cpu_seconds = sum(process.cpu_times()[:4])
            if _is_wine():  # It gives the caller's own times for any process, but those of threads are right.
                cpu_seconds = sum(thread.user_time + thread.system_time for thread in process.threads())
            status = process.status()
    except (psutil.Error, OSError):
        return Reading()
    return Reading(
        cpu_seconds, sys.platform == "linux" and status == psutil.STATUS_RUNNING, status == psutil.STATUS_STOPPED
    )


def lock_waits(pid: int, watchdog_thread: int) -> tuple[tuple[str, bytes], ...] | None:
    """Return None unless each thread but the watchdog sleeps, with no time limit, on a lock private to the process.

    The result holds how often each thread has been switched to, so two equal results show that none ran in between.
    """
    try:
        threads = sorted(set(os.listdir(f"/proc/{pid}/task")) - {str(watchdog_thread)})
    except OSError:
        return None
    waits = []
    for thread in threads:
        folder = f"/proc/{pid}/task/{thread}"
        status = read(f"{folder}/status") or b""
        if b"State:\tS" not in status or not _is_endless_private_wait((read(f"{folder}/syscall") or b"").split()):
            return None
        waits.append((thread, status.partition(b"voluntary_ctxt_switches")[2]))
    return tuple(waits) or None


@functools.cache
def _is_wine() -> bool:
    return sys.platform == "win32" and hasattr(ctypes.CDLL("ntdll"), "wine_get_version")


def _is_endless_private_wait(call: list[bytes]) -> bool:
    """`call` is a system call's number and arguments. It is empty without the right to trace the process."""
    if not call or call[0] != _FUTEX_CALLS.get(platform.machine()):
        return False
    return bool(int(call[2], 16) & _FUTEX_PRIVATE_FLAG) and not int(call[4], 16)
