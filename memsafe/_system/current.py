"""The OS that this process runs on."""

import sys

from memsafe._system.host import Host
from memsafe._system.limits import Limit, ProcessUsage

host: Host
IS_GVISOR = False
if sys.platform == "linux":
    import resource

    from memsafe._system.gvisor import GVisor
    from memsafe._system.linux import Linux

    # No interpreter gets this far on Linux itself without a page fault.
    IS_GVISOR = resource.getrusage(resource.RUSAGE_SELF).ru_minflt == 0
    host = GVisor() if IS_GVISOR else Linux()
elif sys.platform == "win32":
    from memsafe._system.windows import Windows

    host = Windows()
else:
    from memsafe._system.macos import MacOS

    host = MacOS()


def memory_limits() -> tuple[Limit, ...]:
    """Every memory limit that applies now. RAM is always there, and comes first."""
    return host.memory_limits()


def process_usage(pid: int) -> ProcessUsage | None:
    """What a process holds, or None if it has exited or cannot be read. On Linux this takes milliseconds."""
    return host.process_usage(pid)


def trim_heap() -> None:
    """Hand the C heap's freed blocks back to the OS, where the allocator can."""
    host.trim_heap()
