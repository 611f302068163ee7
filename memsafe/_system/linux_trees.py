"""A process tree on Linux.

Resident sizes are counters, and cost nothing to read, but a forked worker's includes all that it shares with its
parent. Only a walk of the page tables tells the two apart, at about 10 ms for each GiB of each process. So a walk is
made when it can be afforded, and gives each process a correction that is applied to its counter until the next.
"""

import mmap
import os
import re
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from memsafe._base.text import GIB
from memsafe._system import cgroups
from memsafe._system.current import host
from memsafe._system.files import kib_field_bytes, read
from memsafe._system.limits import Limit, tightest
from memsafe._system.members import Member, Pages, beyond_owner_bytes, is_spawned_worker

_FORKED_WITHOUT_EXEC = 0x40
_TICKS_PER_SECOND = 100  # USER_HZ, on every architecture that torch runs on.
_RLIMIT = re.compile(rb"^Max (address space|data size) +(\d+)", re.MULTILINE)


class _Status(NamedTuple):
    parent_pid: int
    name: str
    forked: bool
    started_at_tick: int
    cpu_seconds: float
    anonymous_bytes: int
    virtual_bytes: int
    data_bytes: int


@dataclass
class _Tracked:
    status: _Status
    worker: bool
    correction_bytes: int


class LinuxTree:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._cgroups = None if pid == os.getpid() else cgroups.Cgroups(pid=pid)
        self._seen: set[str] = set()
        root = _status(pid)
        self._tracked = {} if root is None else {pid: _Tracked(root, worker=False, correction_bytes=0)}
        """Parents come before their children. An orphan stays, since it still holds its memory."""
        self._walk_seconds_per_byte = 0.01 / GIB

    def members(self) -> list[Member]:
        self._refresh()
        shared_bytes = kib_field_bytes(read(f"/proc/{self._pid}/status") or b"", b"RssShmem:") or 0
        members = []
        for pid, each in self._tracked.items():
            status = each.status
            size_bytes = max(0, status.anonymous_bytes + (shared_bytes if pid == self._pid else each.correction_bytes))
            members.append(Member(pid, status.parent_pid, status.name, each.worker, size_bytes, status.cpu_seconds))
        return members

    def limits(self) -> tuple[Limit, ...]:
        limits = {limit.name: limit for limit in host.memory_limits()}
        cgroup = self._cgroups.memory_limit() if self._cgroups else limits.get("cgroup")
        # Each process has its own rlimits, and the first to meet one ends the run.
        address_space = tightest(limit for pid, each in self._tracked.items() for limit in _rlimits(pid, each.status))
        return tuple(limit for limit in (limits["ram"], cgroup, limits.get("commit"), address_space) if limit)

    def count_shared_pages(self, allowance_seconds: float) -> None:
        if not self._seen:
            self._refresh()
        mapped_bytes = sum(each.status.anonymous_bytes for each in self._tracked.values())
        if len(self._tracked) < 2 or mapped_bytes * self._walk_seconds_per_byte > allowance_seconds:
            return
        self._refresh()  # A worker that is left out would take its share of the pages with it.
        started_at = time.thread_time()
        walked = {pid: pages for pid in self._tracked if (pages := _walk(pid))}
        if self._pid in walked:
            walked_bytes = sum(anonymous.resident_bytes for anonymous, _ in walked.values())
            self._walk_seconds_per_byte = (time.thread_time() - started_at) / max(walked_bytes, 1)
            self._correct(walked)

    def _correct(self, walked: dict[int, tuple[Pages, Pages]]) -> None:
        # Anonymous pages are shared only with forks. Shared memory may be shared with anyone.
        others = [pid for pid in walked if pid != self._pid]
        shared = beyond_owner_bytes(walked[self._pid][1], [walked[pid][1] for pid in others])
        owners, forks = {self._pid: self._pid}, defaultdict(list)
        for pid, shared_bytes in zip(others, shared, strict=True):
            status = self._tracked[pid].status
            self._tracked[pid].correction_bytes = shared_bytes
            owners[pid] = owners.get(status.parent_pid, self._pid) if status.forked else pid
            if status.forked:
                forks[owners[pid]].append(pid)
        for owner, pids in forks.items():
            added = beyond_owner_bytes(walked[owner][0], [walked[pid][0] for pid in pids])
            for pid, added_bytes in zip(pids, added, strict=True):
                self._tracked[pid].correction_bytes += added_bytes - walked[pid][0].resident_bytes

    def _refresh(self) -> None:
        for pid, each in list(self._tracked.items()):
            status = _status(pid)
            if status is None and os.path.exists(f"/proc/{pid}/exe"):
                continue  # It lives, and we are out of descriptors.
            if status is None or status.started_at_tick != each.status.started_at_tick:
                del self._tracked[pid]
            elif pid != self._pid and status.forked != each.status.forked:  # It was first seen between fork and exec.
                self._tracked[pid] = _Tracked(status, _is_worker(pid, status), correction_bytes=0)
            else:
                each.status = status
        if self._pid in self._tracked:
            self._adopt_newcomers()
        else:
            self._tracked.clear()

    def _adopt_newcomers(self) -> None:
        """Each process on the machine is looked at once, when it first appears."""
        present = set(os.listdir("/proc"))
        newcomers, self._seen = present - self._seen, present
        children = defaultdict(list)
        for pid in sorted(map(int, filter(str.isdecimal, newcomers))):
            # The monitor may be a child of the shell that it watches.
            if pid not in self._tracked and pid != os.getpid() and (status := _status(pid)):
                children[status.parent_pid].append((pid, status))
        parents = list(self._tracked)
        for parent in parents:
            for pid, status in children.pop(parent, ()):
                # Until a walk says better, a fork shares all that it can with its parent.
                inherited_bytes = min(status.anonymous_bytes, self._tracked[parent].status.anonymous_bytes)
                self._tracked[pid] = _Tracked(status, _is_worker(pid, status), -inherited_bytes * status.forked)
                parents.append(pid)


def _status(pid: int) -> _Status | None:
    """None for a process that has gone, a zombie and a kernel thread."""
    head, _, tail = (read(f"/proc/{pid}/stat") or b"").rpartition(b") ")  # The name may hold anything.
    stat, statm = tail.split(), (read(f"/proc/{pid}/statm") or b"").split()
    if len(stat) < 20 or len(statm) < 6 or not int(statm[0]):
        return None
    virtual_bytes, resident_bytes, backed_bytes, _, _, data_bytes = (int(pages) * mmap.PAGESIZE for pages in statm[:6])
    return _Status(
        parent_pid=int(stat[1]),
        name=head.partition(b"(")[2].decode(errors="replace"),
        forked=bool(int(stat[6]) & _FORKED_WITHOUT_EXEC),
        started_at_tick=int(stat[19]),
        cpu_seconds=(int(stat[11]) + int(stat[12])) / _TICKS_PER_SECOND,
        anonymous_bytes=resident_bytes - backed_bytes,
        virtual_bytes=virtual_bytes,
        data_bytes=data_bytes,
    )


def _is_worker(pid: int, status: _Status) -> bool:
    command = (read(f"/proc/{pid}/cmdline") or b"").decode(errors="replace")
    # A shell forks too.
    return "python" in command.partition("\0")[0].lower() if status.forked else is_spawned_worker(command)


def _rlimits(pid: int, status: _Status) -> list[Limit]:
    used_bytes = {b"address space": status.virtual_bytes, b"data size": status.data_bytes}
    return [
        Limit("address_space", int(soft), max(0, int(soft) - used_bytes[name]), per_process=True)
        for name, soft in _RLIMIT.findall(read(f"/proc/{pid}/limits") or b"")
    ]


def _walk(pid: int) -> tuple[Pages, Pages] | None:
    """Anonymous pages and shared memory, or None for a process that has gone or is another user's."""
    try:
        rollup = Path(f"/proc/{pid}/smaps_rollup").read_bytes()  # Unlike `read`, this lets the loop have the GIL.
    except OSError:
        return None
    text = rollup + (read(f"/proc/{pid}/status") or b"")

    def size_bytes(label: bytes) -> int:
        return kib_field_bytes(text, label) or 0

    resident_bytes, whole_bytes = size_bytes(b"Anonymous:"), size_bytes(b"Pss:")
    if not whole_bytes:
        return None
    # Before Linux 5.3 the proportional size is not split by kind, so a share of the mapped files is counted too.
    proportional_bytes = size_bytes(b"Pss_Anon:") or min(whole_bytes, resident_bytes)
    private_bytes = size_bytes(b"Private_Clean:") + size_bytes(b"Private_Dirty:") - (whole_bytes - proportional_bytes)
    anonymous = Pages(resident_bytes, proportional_bytes, min(private_bytes, proportional_bytes))
    return anonymous, Pages(size_bytes(b"RssShmem:"), size_bytes(b"Pss_Shmem:"))
