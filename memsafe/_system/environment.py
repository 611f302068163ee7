"""Counts that launchers and schedulers leave in the environment. Each is 0 if it is unset or bad."""

import os
import re
from collections.abc import Mapping

_SLURM_RUN = re.compile(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?")


def number(name: str, environment: Mapping[str, str] = os.environ) -> int:
    try:
        return max(0, int(environment.get(name, "0")))
    except ValueError:
        return 0


def slurm_tasks() -> int:
    # A batch script sees the task count of its allocation, but runs once unless it calls srun.
    if "SLURM_JOB_ID" in os.environ and not {"SLURM_STEP_ID", "SLURM_STEP_TASKS_PER_NODE"} & os.environ.keys():
        return 0
    names = ("SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
    return next(filter(None, map(for_this_node, names)), 0)


def for_this_node(name: str) -> int:
    """This node's entry in a SLURM list such as `24(x2),16`."""
    runs = []
    for text in os.environ.get(name, "").split(","):
        match = _SLURM_RUN.fullmatch(text.strip())
        if match is None:
            return 0
        runs.append((int(match[1]), int(match[2] or 1)))
    node = number("SLURM_NODEID")
    for value, nodes in runs:
        if node < nodes:
            return value
        node -= nodes
    return runs[-1][0]
