"""Readings of a process that are cheap enough to take for every batch, and what a worker sets for itself."""

import contextlib
import ctypes
import mmap
import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from memsafe._system.current import IS_GVISOR
from memsafe._system.files import kib_field_bytes, read, read_number
from memsafe._system.limits import ProcessUsage

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8

CPU_TICK_SECONDS = 1 / 64 if sys.platform == "win32" else 0.01 if IS_GVISOR else 0.0
"""The step of `time.process_time` and `time.thread_time`. A shorter burst of work may not show in them at all."""

if sys.platform == "win32":
    from memsafe._system import win32

    def activity() -> tuple[int, int | None]:
        """A counter that rises by at least as much as this process's private bytes, and how often it has slept."""
        memory = win32.own_memory()
        return memory.PageFaultCount * mmap.PAGESIZE + memory.PeakPagefileUsage, None

    def bytes_below_peak() -> int:
        """How much this process has freed since it was at its largest."""
        return win32.own_memory().bytes_below_peak()

else:
    import resource

    _MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
    _MAXRSS_AT_IMPORT = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def activity() -> tuple[int, int | None]:
        """A counter that rises by at least as much as this process's private bytes, and how often it has slept."""
        if IS_GVISOR:  # It counts neither faults nor sleeps.
            return _resident_growth.bytes(0), None
        usage = resource.getrusage(resource.RUSAGE_SELF)
        if not _has_statm:
            return usage.ru_minflt * mmap.PAGESIZE + usage.ru_maxrss * _MAXRSS_UNIT_BYTES, usage.ru_nvcsw
        return usage.ru_minflt * mmap.PAGESIZE + _resident_growth.bytes(usage.ru_minflt), usage.ru_nvcsw

    def bytes_below_peak() -> int:
        """How much this process has freed since it was at its largest."""
        status = read("/proc/self/status") or b""
        peak_bytes, resident_bytes = kib_field_bytes(status, b"VmHWM:"), kib_field_bytes(status, b"VmRSS:")
        if peak_bytes and resident_bytes:
            return max(0, peak_bytes - resident_bytes)
        maxrss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        if IS_GVISOR and maxrss == _MAXRSS_AT_IMPORT:  # It outlasts `exec`, so it may be the parent's size.
            return 0
        return max(0, maxrss * _MAXRSS_UNIT_BYTES - int(psutil.Process().memory_info().rss))


class _ResidentGrowth:
    """What the resident size shows and faults do not: huge pages, or everything where faults are not counted."""

    def __init__(self) -> None:
        self._faults = self._resident_pages = self._risen_pages = 0

    def bytes(self, faults: int) -> int:
        if faults != self._faults or not faults:
            columns = (read("/proc/self/statm") or b"0 0 0").split()
            resident_pages = int(columns[1]) - int(columns[2])
            self._risen_pages += max(0, resident_pages - self._resident_pages - max(0, faults - self._faults))
            self._faults, self._resident_pages = faults, resident_pages
        return self._risen_pages * mmap.PAGESIZE


_has_statm = sys.platform == "linux"
_resident_growth = _ResidentGrowth()


def forget_peak() -> None:
    """Start a new high-water mark. Only Linux can; elsewhere the old one stands, which errs on the safe side."""
    _set_own("clear_refs", "5")


def keep_freed_heap() -> None:
    """Have glibc keep freed blocks until it is asked to trim. It would give back each batch's samples, and fault the
    same pages in again for the next."""
    if not any(name.startswith("MALLOC_") for name in os.environ):
        _set_malloc_option(_M_MMAP_THRESHOLD, 32 << 20)
        _set_malloc_option(_M_TRIM_THRESHOLD, 1 << 30)


def share_one_heap() -> None:
    """glibc would reserve 64 MiB for each new thread's heap, which counts against a limit on address space."""
    _set_malloc_option(_M_ARENA_MAX, 1)


def _set_malloc_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            ctypes.CDLL(None).mallopt(option, value)


def volunteer_for_oom_kill() -> None:
    """A worker can be replaced and the training process cannot, so the kernel should pick the worker."""
    _set_own("oom_score_adj", "1000")


def _set_own(setting: str, value: str) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            Path("/proc/self", setting).write_text(value)


def queued_seconds() -> float:
    """How long this process has been ready to run but without a CPU. Zero where the OS does not say."""
    return (read_number("/proc/self/schedstat", 1) or 0) / 1e9


def rough_own_usage() -> ProcessUsage:
    """This process's size, without the walk of its page tables that an exact figure takes."""
    if sys.platform == "win32":
        return win32.own_memory().usage()
    if len(columns := (read("/proc/self/statm") or b"").split()) > 5:
        return ProcessUsage((int(columns[1]) - int(columns[2])) * mmap.PAGESIZE, int(columns[5]) * mmap.PAGESIZE)
    try:
        info = psutil.Process().memory_info()
    except (psutil.Error, OSError):
        return ProcessUsage(0, 0)
    return ProcessUsage(info.rss, info.rss)


def affinity() -> set[int] | None:
    """Return the CPUs that this thread may run on, or None where the OS has no such setting."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


def set_affinity(cpus: set[int] | None) -> None:
    if cpus and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cpus)


def open_file_count() -> int | None:
    try:
        return len(os.listdir("/dev/fd"))
    except OSError:
        return None


def is_waiting(pid: int) -> bool:
    """Whether a process is blocked rather than computing."""
    try:
        process = psutil.Process(pid)
        if sys.platform == "linux":
            return process.status() in (psutil.STATUS_SLEEPING, psutil.STATUS_DISK_SLEEP)
        # Elsewhere the status reads "running" for any live process. The pause outlasts a Windows clock tick.
        before_seconds = sum(process.cpu_times()[:2])
        time.sleep(0.02)
        return sum(process.cpu_times()[:2]) == before_seconds
    except (psutil.Error, OSError):
        return False


def is_running(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def die_when_closed(pipe: int) -> None:
    """Have Linux kill this process when a pipe's other end closes, which works even while the GIL is held."""
    if sys.platform == "linux":
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETOWN, os.getpid())
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETFL, fcntl.fcntl(pipe, fcntl.F_GETFL) | os.O_ASYNC)


def was_killed(exit_code: int | None) -> bool:
    """From outside, and not by a fault of its own. Windows cannot tell."""
    return sys.platform != "win32" and exit_code in (-signal.SIGKILL, -signal.SIGTERM)


def on_fork(*, in_parent: Callable[[], None], in_child: Callable[[], None]) -> None:
    """Call `in_parent` on both sides of each fork in time, and `in_child` in each new process."""
    if sys.platform != "win32":
        os.register_at_fork(before=in_parent, after_in_parent=in_parent, after_in_child=in_child)


def describe_exit(exit_code: int | None) -> str:
    """A verb phrase for `multiprocessing`'s exit code, with the words that people search for after a stock failure."""
    if exit_code is None:
        return "stopped answering"
    if exit_code >= 0:
        return f"exited with code {exit_code:#x}" if exit_code > 255 else f"exited with code {exit_code}"
    try:
        return f"is killed by signal: {signal.strsignal(-exit_code)} ({signal.Signals(-exit_code).name})"
    except ValueError:
        return f"is killed by signal: {-exit_code}"
