"""macOS. Each call that is its own has a fallback, so other Unixes are served here too."""

import ctypes
import mmap
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cache

import psutil

from memsafe._base.text import GIB
from memsafe._system.host import Host
from memsafe._system.limits import Limit, ProcessUsage, Space
from memsafe._system.rlimits import soft_limit

_SWAP_FOLDERS = ("/System/Volumes/VM", "/private/var/vm")  # Older releases have only the second.
_MOST_SWAP_BYTES = 100 * GIB  # The kernel makes at most 100 swap files, of at most 1 GiB each.
_RUSAGE_INFO_V0 = 0
# From <mach/vm_region.h>: two flavours of nine 32-bit words each, and the words that are read.
_REGION_WORDS = 9
_VM_REGION_BASIC_INFO_64, _PROTECTION, _INHERITANCE = 9, 0, 2
_VM_REGION_EXTENDED_INFO, _PAGES_SWAPPED_OUT, _PAGES_DIRTIED = 13, 4, 5
_VM_PROT_WRITE, _VM_INHERIT_SHARE = 2, 0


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

    def swap_growth_bytes(self) -> int:
        """macOS adds swap files on demand. Only half of the disk's free space counts, since other files need it too."""
        for folder in _SWAP_FOLDERS:
            with suppress(OSError):
                return max(
                    0, min(shutil.disk_usage(folder).free // 2, _MOST_SWAP_BYTES - (self.swap().total_bytes or 0))
                )
        return 0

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
    if not query or query(pid, _RUSAGE_INFO_V0, ctypes.byref(usage)) != 0:
        return None
    # It includes the shared memory that a process has touched, which only the process itself may look up cheaply.
    return max(0, int(usage.phys_footprint) - (_own_shared_bytes() if pid == os.getpid() else 0))


def _own_shared_bytes() -> int:
    """The part of the footprint that lies in shared mappings: buffers, shared lists and shared tensors."""
    sysctl, name = getattr(_libsystem(), "sysctlbyname", None), b"vm.self_region_footprint"
    before, size = ctypes.c_int(), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    # With this setting, our own queries count the pages that we are charged for, and not all that anyone has touched.
    if not sysctl or sysctl(name, ctypes.byref(before), ctypes.byref(size), ctypes.byref(ctypes.c_int(1)), size) != 0:
        return 0
    try:
        regions = (_region(address, _VM_REGION_EXTENDED_INFO) for address in _shared_addresses())
        return (
            sum(words[_PAGES_DIRTIED] + words[_PAGES_SWAPPED_OUT] for *_, words in filter(None, regions))
            * mmap.PAGESIZE
        )
    finally:
        sysctl(name, None, None, ctypes.byref(before), size)


def _shared_addresses() -> Iterator[int]:
    """Counting visits every page, so read-only mappings, which may be terabytes of files, are left out."""
    end = 0
    while region := _region(end, _VM_REGION_BASIC_INFO_64):
        start, end, words = region
        if words[_INHERITANCE] == _VM_INHERIT_SHARE and words[_PROTECTION] & _VM_PROT_WRITE:
            yield start


def _region(address: int, flavor: int) -> tuple[int, int, list[int]] | None:
    """The start, the end and the facts of this process's first mapping at or after an address."""
    if (library := _libsystem()) is None:
        return None
    start, size, words = ctypes.c_uint64(address), ctypes.c_uint64(), (ctypes.c_uint32 * _REGION_WORDS)()
    outputs = map(ctypes.byref, (words, ctypes.c_uint32(_REGION_WORDS), ctypes.c_uint32()))
    failed = library.mach_vm_region(
        _own_task(library, os.getpid()), ctypes.byref(start), ctypes.byref(size), flavor, *outputs
    )
    return None if failed else (start.value, start.value + size.value, list(words))


@cache
def _own_task(library: ctypes.CDLL, _pid: int) -> int:
    """Each call takes another reference to the port."""
    return int(library.mach_task_self())


@cache
def _libsystem() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("/usr/lib/libSystem.B.dylib")
    except OSError:
        return None
