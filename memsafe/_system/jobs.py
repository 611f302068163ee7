"""Which training job this process is part of, found with no process group and no help from other processes.

When in doubt a process is a job of its own: that costs memory, while joining two jobs would give one the other's data.
"""

import multiprocessing
import os
import sys
from typing import NamedTuple

import psutil

from memsafe._base import notices
from memsafe._system.environment import number, slurm_tasks
from memsafe._system.files import read

_MPI_RANK_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "MV2_COMM_WORLD_LOCAL_RANK")
_MEETING_VARIABLES = ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")
_START_TIME_COLUMN = 19  # Of /proc/PID/stat, after the command's name.


class Job(NamedTuple):
    key: str
    """The same for the ranks of one job on this node, and different for any other job or a restart of this one."""
    parents: tuple[str, ...] = ()
    """The `process_key` of each process above this one in the job. It may have run before the job had ranks."""


def current_job() -> Job:
    meeting = [os.environ.get(name) for name in _MEETING_VARIABLES]

    def started_by(parents: list[int], details: object = meeting) -> Job:
        keys = tuple(map(process_key, parents))
        return Job(f"{keys[-1] if keys else process_key(os.getpid())} {details}", keys)

    if "TORCHELASTIC_RUN_ID" in os.environ and (parents := _up_to_launcher("TORCHELASTIC_RUN_ID")):
        return started_by(parents)
    if {"RAY_JOB_ID", "LOCAL_WORLD_SIZE", "MASTER_PORT"} <= os.environ.keys():
        return Job(f"ray {os.environ.get('RAY_RAYLET_PID')} {os.environ['RAY_JOB_ID']} {meeting}")
    # Under SLURM and MPI it is the script that sets the meeting variables, at a moment of its own.
    if slurm_tasks() > 1 and "SLURM_PTY_PORT" not in os.environ:  # An interactive step may run many jobs.
        return Job(f"slurm {[os.environ.get(f'SLURM_{name}') for name in ('JOB_ID', 'STEP_ID', 'RESTART_COUNT')]}")
    for variable in _MPI_RANK_VARIABLES:
        if variable in os.environ and (parents := _up_to_launcher(variable)):
            return started_by(parents, "mpi")
    # Lightning's rank 0 sets these for itself, and is the launcher of the rest.
    variable = "LOCAL_RANK" if "LOCAL_RANK" in os.environ else "RANK"
    has_ranks = max(number("WORLD_SIZE"), number("LOCAL_WORLD_SIZE")) > 1
    if has_ranks and _started_with(psutil.Process(), variable) and (parents := _up_to_launcher(variable)):
        return started_by(parents)
    return started_by(_multiprocessing_parents())


def process_key(pid: int) -> str:
    """Not that of any later process with the same id."""
    if sys.platform == "linux":  # psutil's figure moves when the clock is set.
        columns = (read(f"/proc/{pid}/stat") or b"").rpartition(b")")[2].split()
        # Containers may share a network, and so socket names, while each counts its processes from 1.
        namespace = os.path.realpath("/proc/self/ns/pid").rpartition(":")[2]
        return f"{namespace} {pid} {columns[_START_TIME_COLUMN : _START_TIME_COLUMN + 1]}"
    try:
        return f"{pid} {psutil.Process(pid).create_time()}"
    except psutil.Error:
        return str(pid)


def _up_to_launcher(variable: str) -> list[int]:
    """The ancestors as far as the one that set a variable, past any shell script. Empty if none did."""
    parents: list[int] = []
    try:
        process = psutil.Process().parent()
        while process and process.pid not in parents:
            parents.append(process.pid)
            if not _started_with(process, variable):
                return parents
            process = process.parent()
    except psutil.Error:
        pass
    return []


def _started_with(process: psutil.Process, variable: str) -> bool:
    try:
        return variable in process.environ()
    except (psutil.Error, OSError):
        return False


def _multiprocessing_parents() -> list[int]:
    """The process that started this one with `multiprocessing`, as `mp.spawn` does, if one did."""
    if (parent := multiprocessing.parent_process()) and parent.pid:
        return [parent.pid]
    if not notices.is_importing_main():
        return []
    try:  # `parent_process` is not set yet.
        starter = psutil.Process(os.getppid())
        is_fork_server = any("multiprocessing.forkserver" in word for word in starter.cmdline())
        return [starter.ppid() if is_fork_server else starter.pid]
    except psutil.Error:
        return []
