"""What a process that may run out of memory on purpose sets for itself, and how large it has been."""

import contextlib
import sys

from memsafe._system import win32
from memsafe._system.files import kib_field_bytes, read
from memsafe._system.processes import bytes_below_peak, rough_own_usage

FORK_IS_SAFE = sys.platform == "linux"
"""macOS has fork, but its system libraries, which torch computes with, do not survive one."""


def cap_growth(most_bytes: int) -> None:
    """Make an allocation fail where it would have taken the process further than this. Only Linux enforces it."""
    if sys.platform == "linux" and (data_bytes := kib_field_bytes(read("/proc/self/status") or b"", b"VmData:")):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_DATA)
        cap_bytes = data_bytes + most_bytes
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_DATA, (cap_bytes if soft < 0 else min(soft, cap_bytes), hard))


def own_size_bytes() -> int:
    usage = rough_own_usage()
    return usage.commit_bytes if sys.platform == "win32" else usage.private_bytes


def own_peak_bytes() -> int:
    """The most that `own_size_bytes` has been, since `forget_peak` where that works."""
    if sys.platform == "win32":
        return int(win32.own_memory().PeakPagefileUsage)
    return own_size_bytes() + bytes_below_peak()
