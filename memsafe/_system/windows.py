"""Windows, where an allocation fails at the commit limit however much RAM is free."""

import math
import mmap
import os
import sys
import time
from contextlib import suppress

import psutil

from memsafe._system import win32
from memsafe._system.host import Host
from memsafe._system.limits import Limit, ProcessUsage, Space
from memsafe._system.page_files import page_files

_GROWTH_READING_SECONDS = 1.0


class Windows(Host):
    _growth_bytes, _growth_read_at = 0, -math.inf

    def memory_limits(self) -> tuple[Limit, ...]:
        status, jobs = win32.memory_status(), _job_limits()
        if status is None:
            return (_ram_from_performance(), *jobs)
        ram = Limit("ram", status.ullTotalPhys, status.ullAvailPhys)
        # The status is the quicker call, but it gives the lesser of the system's commit limit and this process's.
        commit = self.commit() if jobs else Space(status.ullTotalPageFile, status.ullAvailPageFile)
        if not commit.total_bytes or commit.free_bytes is None:
            return (ram, *jobs)
        return (ram, Limit("commit", commit.total_bytes, commit.free_bytes), *jobs)

    def process_usage(self, pid: int) -> ProcessUsage | None:
        counters = win32.process_memory(pid)
        return None if counters is None else counters.usage()

    def trim_heap(self) -> None:
        with suppress(AttributeError, OSError):
            win32.minimize_heap()

    def cpus(self) -> int:
        allowed = installed = os.cpu_count() or 1
        # An affinity mask describes one group of at most 64 CPUs, and a process may span several.
        if installed <= 64:
            with suppress(psutil.Error, OSError):
                allowed = len(psutil.Process().cpu_affinity()) or installed  # type: ignore[attr-defined,unused-ignore]
        cap = _job_cpu_cap()
        return min(allowed, math.ceil(installed * cap / 10_000)) if cap else allowed

    def swap(self) -> Space:
        page_files = win32.page_files()
        if page_files is None:
            return Space()
        total_pages = sum(page_file.TotalSize for page_file in page_files)
        used_pages = sum(page_file.TotalInUse for page_file in page_files)
        return Space(total_pages * mmap.PAGESIZE, (total_pages - used_pages) * mmap.PAGESIZE)

    def swap_growth_bytes(self) -> int:
        # Each new plan asks, and the answer takes a look at the registry and at the drives.
        if time.monotonic() - self._growth_read_at > _GROWTH_READING_SECONDS:
            system = win32.performance()
            settings = page_files(system.PhysicalTotal * system.PageSize) if system else None
            self._growth_bytes = settings.growth_bytes(self.swap().total_bytes) if settings else 0
            self._growth_read_at = time.monotonic()
        return self._growth_bytes

    def commit(self) -> Space:
        system = win32.performance()
        if system is None:
            return Space()
        free_pages = max(0, system.CommitLimit - system.CommitTotal)
        return Space(system.CommitLimit * system.PageSize, free_pages * system.PageSize)

    def process_limit(self) -> int | None:
        job = win32.job(win32.JobLimits)
        return job.ActiveProcessLimit if job and job.LimitFlags & win32.JOB_OBJECT_LIMIT_ACTIVE_PROCESS else None

    def has_nvidia_driver(self) -> bool:
        places = (
            (os.environ.get("WINDIR", "C:/Windows"), "System32"),
            (os.environ.get("PROGRAMFILES", "C:/Program Files"), "NVIDIA Corporation/NVSMI"),
        )
        return any(os.path.exists(os.path.join(*place, "nvml.dll")) for place in places)


def _ram_from_performance() -> Limit:
    system = win32.performance()
    if system is None:  # Nothing is known, so this limit must never be the one that binds.
        return Limit("ram", sys.maxsize, sys.maxsize)
    return Limit("ram", system.PhysicalTotal * system.PageSize, system.PhysicalAvailable * system.PageSize)


def _job_cpu_cap() -> int:
    """The most CPU time that the job may use, in ten-thousandths of the machine, or 0 if there is no such cap."""
    rate = win32.job(win32.JobCpuRate)
    if rate is None or not rate.ControlFlags & win32.JOB_OBJECT_CPU_RATE_CONTROL_ENABLE:
        return 0
    if rate.ControlFlags & win32.JOB_OBJECT_CPU_RATE_CONTROL_MIN_MAX_RATE:
        return rate.MaxRate
    return rate.CpuRate if rate.ControlFlags & win32.JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP else 0


def _job_limits() -> list[Limit]:
    job = win32.job(win32.JobLimits)
    limits = []
    if job and job.LimitFlags & win32.JOB_OBJECT_LIMIT_JOB_MEMORY:
        limits.append(Limit("job", job.JobMemoryLimit, max(0, job.JobMemoryLimit - _job_commit_bytes())))
    if job and job.LimitFlags & win32.JOB_OBJECT_LIMIT_PROCESS_MEMORY:
        headroom_bytes = max(0, job.ProcessMemoryLimit - _commit_bytes(os.getpid()))
        limits.append(Limit("job", job.ProcessMemoryLimit, headroom_bytes, per_process=True))
    return limits


def _job_commit_bytes() -> int:
    if usage := win32.job(win32.JobMemory):
        return int(usage.JobMemory)
    members = win32.job(win32.JobProcesses)
    pids = members.ProcessIdList[: members.NumberOfProcessIdsInList] if members else []
    return sum(_commit_bytes(pid) for pid in pids or [os.getpid()])


def _commit_bytes(pid: int) -> int:
    counters = win32.process_memory(pid)
    return 0 if counters is None else int(counters.PagefileUsage)
