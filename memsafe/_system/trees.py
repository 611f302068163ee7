"""A process and its descendants, read again and again at little cost."""

import os
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Protocol

import psutil

from memsafe._system.current import host
from memsafe._system.limits import Limit
from memsafe._system.linux_trees import LinuxTree
from memsafe._system.members import Member, is_spawned_worker


@dataclass(frozen=True, slots=True, kw_only=True)
class TreeProcess:
    pid: int
    parent_pid: int
    name: str
    worker: bool = False
    """A forked Python process, or one that `multiprocessing` started."""
    memory_bytes: int
    """Its part of the tree's memory. The parts add up to the whole, with shared pages once and without mapped files."""
    cpu_percent: int | None = None
    """Of one core, since the reading before."""


class _Source(Protocol):
    def members(self) -> list[Member]:
        """The root first, or nothing once it has exited."""

    def limits(self) -> tuple[Limit, ...]: ...

    def count_shared_pages(self, allowance_seconds: float) -> None: ...


class ProcessTree:
    def __init__(self, pid: int) -> None:
        self._source: _Source = LinuxTree(pid) if sys.platform == "linux" else PortableTree(pid)
        self._read_at = time.monotonic()
        self._cpu_seconds: dict[int, float] = {}

    def read(self) -> tuple[TreeProcess, ...]:
        """The root first, or nothing once it has exited."""
        members, before, now = self._source.members(), self._cpu_seconds, time.monotonic()
        seconds, self._read_at = max(now - self._read_at, 0.001), now
        self._cpu_seconds = {member.pid: member.cpu_seconds for member in members}
        return tuple(
            TreeProcess(
                pid=member.pid,
                parent_pid=member.parent_pid,
                name=member.name,
                worker=member.worker,
                memory_bytes=member.memory_bytes,
                cpu_percent=max(0, round(100 * (member.cpu_seconds - before[member.pid]) / seconds))
                if member.pid in before
                else None,
            )
            for member in members
        )

    def limits(self) -> tuple[Limit, ...]:
        """The limits on the tree as it was last read, which need not be this process's. RAM is first."""
        return self._source.limits()

    def count_shared_pages(self, allowance_seconds: float) -> float:
        """Make later readings exact, if that should take no more CPU time than is allowed. Returns what it took."""
        started_at = time.thread_time()
        self._source.count_shared_pages(allowance_seconds)
        return time.thread_time() - started_at


class PortableTree:
    """Windows and macOS give each process's private size cheaply, so there is nothing to share out."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._root: psutil.Process | None = None
        self._identities: dict[psutil.Process, tuple[int, str, bool]] = {}

    def members(self) -> list[Member]:
        try:
            self._root = self._root or psutil.Process(self._pid)
            processes = [self._root, *self._root.children(recursive=True)]
        except (psutil.Error, OSError):
            return []
        known, self._identities, members = self._identities, {}, []
        for process in processes:
            with suppress(psutil.Error, OSError):
                identity = self._identities[process] = known.get(process) or self._identify(process)
                if usage := host.process_usage(process.pid):
                    # Windows pages a leak out of the working set, and only commit goes on showing it.
                    members.append(Member(process.pid, *identity, usage.commit_bytes, sum(process.cpu_times()[:2])))
        return members if members and members[0].pid == self._pid else []

    def limits(self) -> tuple[Limit, ...]:
        # A job object or an rlimit can be read only from inside.
        own = self._pid == os.getpid()
        return tuple(limit for limit in host.memory_limits() if own or limit.name in ("ram", "commit"))

    def count_shared_pages(self, allowance_seconds: float) -> None:
        """No page is counted twice to begin with."""

    def _identify(self, process: psutil.Process) -> tuple[int, str, bool]:
        name, worker = "unknown", False
        with suppress(psutil.Error, OSError):
            name = process.name()
        with suppress(psutil.Error, OSError):
            worker = process.pid != self._pid and is_spawned_worker(" ".join(process.cmdline()))
        return process.ppid(), name, worker


def visible_devices_of(pid: int) -> str | None:
    """The `CUDA_VISIBLE_DEVICES` that another process started with. None if it had none, or if we may not look."""
    try:
        return psutil.Process(pid).environ().get("CUDA_VISIBLE_DEVICES")
    except (psutil.Error, OSError):
        return None
