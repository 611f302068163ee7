"""macOS. Only two calls are its own, and both have a fallback, so other Unixes are served here too."""

import ctypes
import mmap
import os
from functools import cache

import psutil

from memsafe._system.host import Host
from memsafe._system.limits import Limit, ProcessUsage, Space
from memsafe._system.rlimits import soft_limit

_RUSAGE_INFO_V0 = 0


class _ResourceUsage(ctypes.Structure):
    """`rusage_info_v0`, from <sys/resource.h>."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("user_time", ctypes.c_uint64),
        ("system_time", ctypes.c_uint64),
        ("pkg_idle_wkups", ctypes.c_uint64),
        ("interrupt_wkups", ctypes.c_uint64),
        ("pageins", ctypes.c_uint64),
        ("wired_size", ctypes.c_uint64),
        ("resident_size", ctypes.c_uint64),
        ("phys_footprint", ctypes.c_uint64),
        ("proc_start_abstime", ctypes.c_uint64),
        ("proc_exit_abstime", ctypes.c_uint64),
    )


class MacOS(Host):
    def memory_limits(self) -> tuple[Limit, ...]:
        address_space = _address_space()
        return (_ram(),) if address_space is None else (_ram(), address_space)

    def process_usage(self, pid: int) -> ProcessUsage | None:
        try:
            process = psutil.Process(pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                return None
            size_bytes = _footprint_bytes(pid) or process.memory_info().rss
        except (psutil.Error, OSError, ValueError):
            return None
        return ProcessUsage(size_bytes, size_bytes)  # There is no commit accounting.

    def trim_heap(self) -> None:
        if relieve := getattr(_libsystem(), "malloc_zone_pressure_relief", None):
            relieve(None, ctypes.c_size_t(0))  # Every zone, as much as possible.

    def cpus(self) -> int:
        return os.cpu_count() or 1

    def swap(self) -> Space:
        try:
            swap = psutil.swap_memory()
        except (psutil.Error, OSError, RuntimeError):
            return Space()
        return Space(swap.total, swap.free)

    def open_files_limit(self) -> int | None:
        return soft_limit("RLIMIT_NOFILE")

    def process_limit(self) -> int | None:
        return soft_limit("RLIMIT_NPROC")


def _ram() -> Limit:
    try:
        memory = psutil.virtual_memory()
    except (psutil.Error, OSError, RuntimeError):  # Usage is unknown, but the ceiling still holds.
        total_bytes = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE  # type: ignore[attr-defined,unused-ignore]
        return Limit("ram", total_bytes, total_bytes)
    return Limit("ram", memory.total, memory.available)


def _address_space() -> Limit | None:
    total_bytes = soft_limit("RLIMIT_AS")
    if total_bytes is None:
        return None
    try:
        used_bytes = psutil.Process().memory_info().vms
    except (psutil.Error, OSError):
        return None
    if used_bytes > total_bytes:  # Older releases accept this limit and do not enforce it.
        return None
    return Limit("address_space", total_bytes, total_bytes - used_bytes, per_process=True)


def _footprint_bytes(pid: int) -> int | None:
    """Activity Monitor's Memory column. Unlike USS, it needs no privilege to read for another process."""
    usage = _ResourceUsage()
    query = getattr(_libsystem(), "proc_pid_rusage", None)
    return int(usage.phys_footprint) if query and query(pid, _RUSAGE_INFO_V0, ctypes.byref(usage)) == 0 else None


@cache
def _libsystem() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("/usr/lib/libSystem.B.dylib")
    except OSError:
        return None
