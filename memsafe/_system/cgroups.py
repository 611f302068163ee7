"""Memory, CPU and process limits from Linux control groups, v1 and v2.

A limit on any ancestor applies too, and is measured against that ancestor's usage, which includes our siblings.
"""

import math
import re
import time
from dataclasses import dataclass
from pathlib import PurePosixPath

from memsafe._system.files import field, kib_field_bytes, read, read_lines, read_number
from memsafe._system.limits import Limit, tightest

# Limits can be changed and processes moved while they run, but seldom: only usage is read on every call.
_REFRESH_SECONDS = 1.0
# v1 writes "no limit" as the largest multiple of the page size.
_UNLIMITED_BYTES = 1 << 60


@dataclass(frozen=True)
class _Mount:
    controllers: frozenset[str]
    """Empty for v2, which has one hierarchy for all."""
    group: PurePosixPath
    """The group that is seen at `directory`. In a container it is seldom the real root."""
    directory: str


@dataclass(frozen=True)
class _Group:
    directory: str
    v2: bool

    def number(self, name: str, column: int = 0) -> int | None:
        return read_number(f"{self.directory}/{name}", column)

    def memory_stat(self) -> bytes:
        return read(f"{self.directory}/memory.stat") or b""


class Cgroups:
    """The groups of a process, by default this one. It holds no lock and no descriptor, so it is safe across a fork."""

    def __init__(self, root: str = "", pid: int | None = None) -> None:
        self._root, self._process = root, pid or "self"
        self._mounts: list[_Mount] = []
        self._lineages: dict[tuple[str, str], list[_Group]] = {}
        self._ceilings: list[tuple[_Group, int]] = []
        self._refreshed_seconds = -math.inf

    def memory_limit(self) -> Limit | None:
        """The limit with the least headroom."""
        now_seconds = time.monotonic()
        if now_seconds - self._refreshed_seconds >= _REFRESH_SECONDS:
            # With no descriptor to spare nothing can be read, and that does not mean that the limits are gone.
            if lineage := self._lineage("memory"):
                self._ceilings = _memory_ceilings(lineage)
            self._refreshed_seconds = now_seconds
        return tightest(
            Limit("cgroup", total_bytes, max(0, total_bytes - _held_bytes(group, self._root)))
            for group, total_bytes in self._ceilings
        )

    def cpu_quota(self) -> float | None:
        """How many CPUs' worth of time the tightest quota allows."""
        quotas = []
        for group in self._lineage("cpu"):
            if quota_us := group.number("cpu.max" if group.v2 else "cpu.cfs_quota_us"):
                period_us = group.number("cpu.max", 1) if group.v2 else group.number("cpu.cfs_period_us")
                if period_us:
                    quotas.append(quota_us / period_us)
        return min(quotas, default=None)

    def process_limit(self) -> int | None:
        limits = (group.number("pids.max") for group in self._lineage("pids"))
        return min((limit for limit in limits if limit is not None), default=None)

    def _lineage(self, controller: str) -> list[_Group]:
        """The group for a controller, then each ancestor that is visible."""
        paths = {}
        for line in read_lines(f"{self._root}/proc/{self._process}/cgroup"):
            if line.count(":") >= 2:
                _, controllers, path = line.split(":", 2)
                paths.update(dict.fromkeys(controllers.split(","), path))
        # On a hybrid system a controller belongs to v1 if it is named there. v2's line names none.
        hierarchy = controller if controller in paths else ""
        if hierarchy not in paths:
            return []
        key = (hierarchy, paths[hierarchy])
        if not self._lineages.get(key):
            self._mounts = self._mounts or _read_mounts(self._root)
            mounts = (m for m in self._mounts if (hierarchy in m.controllers if hierarchy else not m.controllers))
            self._lineages[key] = max((_groups_under(m, paths[hierarchy]) for m in mounts), key=len, default=[])
        return self._lineages[key]


def _read_mounts(root: str) -> list[_Mount]:
    mounts = {}  # By directory, since a later mount hides an earlier one.
    for line in read_lines(f"{root}/proc/self/mountinfo"):
        place, separator, filesystem = line.partition(" - cgroup")
        columns = place.split(" ")
        if separator and len(columns) >= 5:
            controllers = () if filesystem.startswith("2") else filesystem.split(" ")[-1].split(",")
            directory = root + _unescape(columns[4])
            mounts[directory] = _Mount(frozenset(controllers), PurePosixPath(_unescape(columns[3])), directory)
    return list(mounts.values())


def _unescape(path: str) -> str:
    """mountinfo writes spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _groups_under(mount: _Mount, path: str) -> list[_Group]:
    group = PurePosixPath(path)
    if not group.is_relative_to(mount.group):
        return []
    below = group.relative_to(mount.group)
    if ".." in below.parts:  # We were moved out of our cgroup namespace: the mount shows someone else's group.
        return []
    return [
        _Group(mount.directory + "".join(f"/{name}" for name in level.parts), v2=not mount.controllers)
        for level in (below, *below.parents)
    ]


def _memory_ceilings(lineage: list[_Group]) -> list[tuple[_Group, int]]:
    """Each group that has a limit, with that limit in bytes."""
    ceilings = []
    for group in lineage:
        if group.v2:
            # Past memory.high nothing is killed, but without swap the group all but stops.
            sizes = [group.number("memory.max"), group.number("memory.high")]
        elif group is not lineage[0] and group.number("memory.use_hierarchy") == 0:
            break  # Before Linux 5.11 a v1 parent could leave its children out of its accounts.
        else:
            sizes = [group.number("memory.limit_in_bytes")]
            if group is lineage[-1]:  # Only this figure reveals ancestors above a container's mount.
                sizes.append(field(group.memory_stat(), b"hierarchical_memory_limit "))
        if limits := [size for size in sizes if size is not None and size < _UNLIMITED_BYTES]:
            ceilings.append((group, min(limits)))
    return ceilings


def _held_bytes(group: _Group, root: str) -> int:
    """What a group uses that the kernel cannot simply drop. Unknown usage counts as none: the ceiling still holds."""
    usage_bytes = group.number("memory.current" if group.v2 else "memory.usage_in_bytes") or 0
    stat = group.memory_stat()

    def total_bytes(*labels: bytes) -> int:
        return sum(field(stat, label) or 0 for label in labels)

    # `file` and `cache` include shared memory and locked pages. The two file lists do not.
    if group.v2:
        clean_bytes = total_bytes(b"active_file ", b"inactive_file ") - total_bytes(b"file_dirty ", b"file_writeback ")
    else:
        clean_bytes = total_bytes(b"total_active_file ", b"total_inactive_file ")
        clean_bytes -= total_bytes(b"total_dirty ", b"total_writeback ")
    # Reading a million small files leaves about a gigabyte of inode and directory caches.
    slab_bytes = total_bytes(b"slab_reclaimable ") if group.v2 else _v1_reclaimable_slab_bytes(group, root)
    return max(0, usage_bytes - max(0, clean_bytes) - slab_bytes)


def _v1_reclaimable_slab_bytes(group: _Group, root: str) -> int:
    """v1 has one figure for all kernel memory, page tables included, so the whole machine's caches bound it."""
    if not (kernel_bytes := group.number("memory.kmem.usage_in_bytes")):
        return 0
    machine_bytes = kib_field_bytes(read(f"{root}/proc/meminfo") or b"", b"SReclaimable:")
    return kernel_bytes if machine_bytes is None else min(kernel_bytes, machine_bytes)
