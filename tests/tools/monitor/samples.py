"""Made-up runs, for what takes hours or a GPU to happen."""

from functools import reduce

from memsafe._base.text import GIB, MIB
from memsafe._system import Limit
from memsafe._system.nvml import GpuActivity
from memsafe._system.trees import TreeProcess
from memsafe._tools.monitor.history import extended
from memsafe._tools.monitor.report import summarize
from memsafe._tools.monitor.samples import Allocator, Sample


def sample(seconds, mib=500, worker_mib=0, waiting=0.0, cpu=100, gpu=None, in_use=True, **fields):
    """A program in a container of 8 GiB."""
    sizes = {1: int(mib * MIB), 2: int(worker_mib * MIB)}
    return Sample(
        seconds=seconds,
        limits=(Limit("ram", 64 * GIB, 50 * GIB), Limit("cgroup", 8 * GIB, 8 * GIB - sum(sizes.values()))),
        waited_seconds=None if waiting is None else waiting * seconds,
        processes=tuple(
            TreeProcess(pid=pid, parent_pid=pid - 1, name="py", worker=pid > 1, memory_bytes=size, cpu_percent=cpu // 2)
            for pid, size in sizes.items()
        ),
        gpus=() if gpu is None else (GpuActivity(index=0, sm_percent=gpu, in_use=in_use),),
        **fields,
    )


def allocator(allocated_gib, reserved_gib, split_gib=0, ooms=0, retries=0):
    """On a GPU of 16 GiB."""
    return Allocator(
        index=0,
        total_bytes=16 * GIB,
        allocated_bytes=int(allocated_gib * GIB),
        reserved_bytes=int(reserved_gib * GIB),
        peak_bytes=int(allocated_gib * GIB),
        inactive_split_bytes=int(split_gib * GIB),
        releasable_bytes=0,
        ooms=ooms,
        retries=retries,
    )


def report_of(make_sample, seconds=100):
    history = reduce(extended, map(make_sample, range(seconds + 1)), None)
    return summarize(history, 80, finished=True)
