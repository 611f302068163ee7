"""Linux, read from /proc and /sys."""

import ctypes
import math
import mmap
import os
import re
import shutil
from collections.abc import Callable
from functools import cache

from memsafe._base.text import KIB
from memsafe._system.cgroups import Cgroups
from memsafe._system.files import kib_field_bytes, read, read_number
from memsafe._system.host import Host
from memsafe._system.limits import Limit, ProcessUsage, Space, tightest
from memsafe._system.rlimits import soft_limit

_STRICT_OVERCOMMIT = 2
_UNLIMITED_BYTES = 1 << 60
_STATM_SIZE, _STATM_RESIDENT, _STATM_SHARED, _STATM_DATA = 0, 1, 2, 5
# The usual driver, the same seen from a container, WSL2's, and Jetson's old and new.
_NVIDIA_PATHS = ("/proc/driver/nvidia", "/dev/nvidiactl", "/dev/dxg", "/dev/nvhost-gpu", "/dev/nvgpu")
# Only mappings that have anonymous pages match.
_MAPPING = re.compile(rb"\nPrivate_Clean: +(\d+) kB\nPrivate_Dirty: +(\d+) kB\n.*\nAnonymous: +([1-9]\d*) kB")


class Linux(Host):
    def __init__(self, root: str = "") -> None:
        self._root = root
        self._cgroups = Cgroups(root)

    def memory_limits(self) -> tuple[Limit, ...]:
        meminfo = self._meminfo()
        limits = (_ram(meminfo), self._cgroups.memory_limit(), self._strict_commit(meminfo), self._address_space())
        return tuple(limit for limit in limits if limit is not None)

    def process_usage(self, pid: int) -> ProcessUsage | None:
        private_bytes = self._private_anonymous_bytes(pid)
        # Read last: a process that exits meanwhile leaves a short smaps, and only this shows it.
        statm = (read(f"{self._root}/proc/{pid}/statm") or b"").split()
        if len(statm) <= _STATM_DATA or not b"".join(statm).isdigit() or not int(statm[_STATM_SIZE]):
            return None
        if private_bytes is None:  # This counts pages that are still shared with the parent.
            private_bytes = max(0, int(statm[_STATM_RESIDENT]) - int(statm[_STATM_SHARED])) * mmap.PAGESIZE
        return ProcessUsage(private_bytes, commit_bytes=int(statm[_STATM_DATA]) * mmap.PAGESIZE)

    def trim_heap(self) -> None:
        if malloc_trim := _malloc_trim():
            malloc_trim(ctypes.c_size_t(0))

    def cpus(self) -> int:
        try:
            allowed = len(os.sched_getaffinity(0))  # type: ignore[attr-defined,unused-ignore]
        except (AttributeError, OSError):
            allowed = os.cpu_count() or 1
        quota = self._cgroups.cpu_quota()
        return allowed if quota is None else min(allowed, math.ceil(quota))

    def swap(self) -> Space:
        meminfo = self._meminfo()
        return Space(kib_field_bytes(meminfo, b"SwapTotal:"), kib_field_bytes(meminfo, b"SwapFree:"))

    def commit(self) -> Space:
        return self._commit(self._meminfo())

    def shm(self) -> Space:
        try:
            usage = shutil.disk_usage(f"{self._root}/dev/shm")
        except (FileNotFoundError, NotADirectoryError):  # As on AWS Lambda, and with `docker run --ipc=none`.
            return Space(0, 0)
        except OSError:
            return Space()
        # A tmpfs with no limit reports no blocks, or under gVisor as many as can be counted.
        return Space(usage.total, usage.free) if 0 < usage.total < _UNLIMITED_BYTES else Space()

    def open_files_limit(self) -> int | None:
        return soft_limit("RLIMIT_NOFILE")

    def process_limit(self) -> int | None:
        limits = (soft_limit("RLIMIT_NPROC"), self._cgroups.process_limit())
        return min((limit for limit in limits if limit is not None), default=None)

    def has_nvidia_driver(self) -> bool:
        return any(os.path.exists(self._root + path) for path in _NVIDIA_PATHS)

    def has_amd_driver(self) -> bool:
        return os.path.exists(f"{self._root}/dev/kfd")

    def _meminfo(self) -> bytes:
        return read(f"{self._root}/proc/meminfo") or b""

    def _own_bytes(self, statm_column: int) -> int:
        return (read_number(f"{self._root}/proc/self/statm", statm_column) or 0) * mmap.PAGESIZE

    def _setting(self, name: str) -> int | None:
        return read_number(f"{self._root}/proc/sys/vm/{name}")

    def _commit(self, meminfo: bytes) -> Space:
        total_bytes = kib_field_bytes(meminfo, b"CommitLimit:")
        used_bytes = kib_field_bytes(meminfo, b"Committed_AS:")
        if total_bytes is None or used_bytes is None:
            return Space(total_bytes)
        # The kernel refuses a little early, so that root and the user can still start a shell and kill something.
        reserved_bytes = (self._setting("admin_reserve_kbytes") or 0) * KIB
        reserved_bytes += min(self._own_bytes(_STATM_SIZE) // 32, (self._setting("user_reserve_kbytes") or 0) * KIB)
        return Space(total_bytes, max(0, total_bytes - used_bytes - reserved_bytes))

    def _strict_commit(self, meminfo: bytes) -> Limit | None:
        if self._setting("overcommit_memory") != _STRICT_OVERCOMMIT:
            return None
        commit = self._commit(meminfo)
        if commit.total_bytes is None or commit.free_bytes is None:
            return None
        return Limit("commit", commit.total_bytes, commit.free_bytes)

    def _address_space(self) -> Limit | None:
        return tightest(
            Limit("address_space", total_bytes, max(0, total_bytes - self._own_bytes(column)), per_process=True)
            for name, column in (("RLIMIT_AS", _STATM_SIZE), ("RLIMIT_DATA", _STATM_DATA))
            if (total_bytes := soft_limit(name)) is not None
        )

    def _private_anonymous_bytes(self, pid: int) -> int | None:
        """Anonymous pages that no other process maps, a figure that the kernel does not publish.

        `Anonymous` and `Pss_Anon` include what a forked child still shares with its parent. `Private_Dirty` includes
        shared memory and unwritten file pages that one process alone has touched. Mapping by mapping, the lesser of
        the private and the anonymous pages leaves out both.
        """
        mappings = _MAPPING.findall(read(f"{self._root}/proc/{pid}/smaps") or b"")
        if not mappings:
            return None
        return sum(min(int(clean) + int(dirty), int(anonymous)) for clean, dirty, anonymous in mappings) * KIB


def _ram(meminfo: bytes) -> Limit:
    total_bytes = kib_field_bytes(meminfo, b"MemTotal:")
    if not total_bytes:  # No /proc, as in a bare chroot.
        names = "SC_PHYS_PAGES", "SC_AVPHYS_PAGES"
        total_pages, free_pages = map(os.sysconf, names)  # type: ignore[attr-defined,unused-ignore]
        return Limit("ram", total_pages * mmap.PAGESIZE, free_pages * mmap.PAGESIZE)
    available_bytes = kib_field_bytes(meminfo, b"MemAvailable:")
    if available_bytes is None:  # Before Linux 3.14, and in some emulations of it.
        labels = (b"MemFree:", b"Active(file):", b"Inactive(file):")
        available_bytes = sum(kib_field_bytes(meminfo, label) or 0 for label in labels)
    return Limit("ram", total_bytes, min(available_bytes, total_bytes))


@cache
def _malloc_trim() -> Callable[[ctypes.c_size_t], int] | None:
    try:
        return ctypes.CDLL(None).malloc_trim
    except (AttributeError, OSError):  # Only glibc has it.
        return None
