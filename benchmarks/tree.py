"""Readings of a process together with its descendants."""

import contextlib
import os
import re
from pathlib import Path

import psutil

from memsafe._system import process_usage

_SHARED_FILES = ("/dev/shm/", "/memfd:", "/dev/zero", "/SYSV")
_HEADER = re.compile(r"^[0-9a-f]+-[0-9a-f]+ \S+ \S+ (\w+):(\w+) (\d+) +(/.*)\n(?:.*\n)*?Pss: +(\d+)", re.MULTILINE)
_ANONYMOUS = re.compile(r"^Pss_Anon: +(\d+)", re.MULTILINE)


def members(pid: int) -> list[psutil.Process]:
    try:
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    except psutil.Error:
        return []


def survivors(leader_pid: int) -> list[psutil.Process]:
    """What still runs of a session leader's tree. Orphans have left the tree, but not the session."""
    found = set(members(leader_pid))
    if hasattr(os, "getsid"):
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.Error):
                if os.getsid(pid) == leader_pid:
                    found.add(psutil.Process(pid))
    running = []
    for process in found:
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE:
                running.append(process)
    return running


def own_cpu_seconds() -> float:
    """This process, its descendants, and those that have ended where the OS keeps count of them."""
    total_seconds = sum(os.times()[:4])
    for process in members(os.getpid())[1:]:
        with contextlib.suppress(psutil.Error):
            total_seconds += sum(process.cpu_times()[:4])
    return total_seconds


def memory_bytes(pid: int) -> int:
    """Anonymous and shared memory, each page once. Mapped files are left out, since the system can drop them."""
    processes = members(pid)
    if not (psutil.LINUX and Path("/proc/self/smaps_rollup").exists()):  # Wine shows /proc too, with other ids.
        return _portable_bytes(processes)
    anonymous_bytes = 0
    # Both by device and inode. A batch in a queue is mapped by nobody, and shows only as an open descriptor.
    opened_bytes: dict[tuple[int, int], int] = {}
    mapped_bytes: dict[tuple[int, int], int] = {}
    for process in processes:
        folder = Path("/proc", str(process.pid))
        with contextlib.suppress(OSError):
            if anonymous := _ANONYMOUS.search((folder / "smaps_rollup").read_text()):
                anonymous_bytes += int(anonymous[1]) * 1024
            else:  # Kernels before 5.3 do not split the figure.
                anonymous_bytes += _portable_bytes([process])
            for major, minor, inode, path, kib in _HEADER.findall((folder / "smaps").read_text(errors="replace")):
                if path.startswith(_SHARED_FILES):
                    key = os.makedev(int(major, 16), int(minor, 16)), int(inode)
                    mapped_bytes[key] = mapped_bytes.get(key, 0) + int(kib) * 1024
            for link in (folder / "fd").iterdir():
                with contextlib.suppress(OSError):
                    if os.readlink(link).startswith(_SHARED_FILES):
                        status = link.stat()
                        opened_bytes[status.st_dev, status.st_ino] = status.st_blocks * 512
    return anonymous_bytes + sum((mapped_bytes | opened_bytes).values())


def _portable_bytes(processes: list[psutil.Process]) -> int:
    """Pages that are each process's alone. This misses what they share."""
    return sum(usage.private_bytes for process in processes if (usage := process_usage(process.pid)))
