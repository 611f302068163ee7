"""Readings of the machine, on any OS. Nothing here imports torch, and a probe that fails gives None."""

from memsafe._system.cpus import cpus_per_rank, usable_cpus
from memsafe._system.cuda import torch_has_gpu_support
from memsafe._system.current import memory_limits, process_usage, trim_heap
from memsafe._system.limits import Limit, ProcessUsage, describe, remedy
from memsafe._system.machine import Snapshot, snapshot
from memsafe._system.nvml import Gpu
from memsafe._system.ranks import local_ranks

__all__ = [
    "Gpu",
    "Limit",
    "ProcessUsage",
    "Snapshot",
    "cpus_per_rank",
    "describe",
    "local_ranks",
    "memory_limits",
    "process_usage",
    "remedy",
    "snapshot",
    "torch_has_gpu_support",
    "trim_heap",
    "usable_cpus",
]
