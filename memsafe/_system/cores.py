"""The CPUs as a library that sizes its thread pool sees them."""

import os

import psutil


def visible_cores() -> int:
    """Physical cores within the affinity mask. Neither a container's quota nor other ranks lower this."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
