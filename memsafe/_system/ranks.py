"""How many processes of a training job share this node. Nothing here talks to another rank or starts CUDA."""

import multiprocessing
import os
import sys
from contextlib import suppress
from functools import lru_cache

import psutil

from memsafe._system import nvml
from memsafe._system.environment import number, slurm_tasks

# They come before SLURM, which often starts a launcher as one task.
_LAUNCHER_VARIABLES = (
    "LOCAL_WORLD_SIZE",  # torchrun, Accelerate and Ray Train
    "LOCAL_SIZE",  # DeepSpeed
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",  # MPICH and Intel MPI
    "MV2_COMM_WORLD_LOCAL_SIZE",
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")


def local_ranks() -> int:
    """It can rise while a program runs: Lightning's first rank is a lone process until it starts the others."""
    if stated := next(filter(None, map(number, _LAUNCHER_VARIABLES)), 0):
        return stated
    if (tasks := slurm_tasks()) > 1:
        return tasks
    group_size = _process_group_size()
    world_size = group_size or (number("WORLD_SIZE") if "LOCAL_RANK" in os.environ or "RANK" in os.environ else 0)
    if world_size <= 1:
        return 1
    # No other node could reach that address. Kubeflow gives it to the first pod alone.
    if os.environ.get("MASTER_ADDR") in _LOOPBACK and "KUBERNETES_SERVICE_HOST" not in os.environ:
        return world_size
    found = _related_ranks(os.getpid(), world_size, bool(group_size))
    if found == 1 and not tasks:
        found = _likely_ranks(world_size)
    return min(world_size, max(found, number("LOCAL_RANK") + 1))


def _process_group_size() -> int:
    with suppress(AttributeError, RuntimeError, ValueError):  # Not imported, half imported, or just destroyed.
        distributed = sys.modules.get("torch.distributed")
        if distributed is not None and distributed.is_initialized():
            return int(distributed.get_world_size())
    return 0


@lru_cache(maxsize=1)
def _related_ranks(pid: int, _world_size: int, _all_started: bool) -> int:
    """Ranks among our siblings and children. That reads the process table, so it is done once for each job."""
    try:
        own = psutil.Process(pid)
        parent = own.parent()
        siblings = parent.children() if parent else []
        relatives = [*siblings, *own.children()]
    except (psutil.Error, OSError):
        return 1
    spawned, environments = 0, []
    for process in relatives:
        with suppress(psutil.Error, OSError):
            # `mp.spawn` tells its processes their ranks in an argument.
            if multiprocessing.parent_process() and process in siblings and process.exe() == own.exe():
                spawned += "resource_tracker" not in " ".join(process.cmdline())
            environments.append(process.environ())
    ours = [each for each in environments if each.get("WORLD_SIZE") == os.environ.get("WORLD_SIZE")]
    highest = max((number("LOCAL_RANK", each) for each in ours), default=0)
    return max(spawned, highest + 1, len({each["RANK"] for each in ours if "RANK" in each}))


def _likely_ranks(world_size: int) -> int:
    """One for each GPU. Without GPUs, a job that names its first node is taken to have a node for each rank."""
    most = world_size // (number("NODE_RANK") + 1)
    if gpus := _gpu_count(os.environ.get("CUDA_VISIBLE_DEVICES")):
        return min(most, gpus)
    return 1 if "MASTER_ADDR" in os.environ else most


@lru_cache(maxsize=1)
def _gpu_count(visible: str | None) -> int:
    if visible is None:
        return len(nvml.gpus() or ())
    return sum(entry.strip() not in ("", "-1") for entry in visible.split(","))
