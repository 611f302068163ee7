"""Times a call, leaving out what a busy machine adds to one that only computes."""

import functools
import sys
import time
from collections.abc import Callable

Stopwatch = Callable[[], Callable[[], float]]
"""Calling it starts it. Calling what that returns, on the same thread, gives the seconds since."""


def _wall() -> Callable[[], float]:
    began = time.perf_counter()
    return lambda: time.perf_counter() - began


@functools.cache
def stopwatch() -> Stopwatch:
    """It gives the CPU time if the thread never blocked. Otherwise, and where that is unknown, the wall time."""
    if sys.platform != "linux":
        return _wall
    import resource

    def start() -> Callable[[], float]:
        before, began = resource.getrusage(resource.RUSAGE_THREAD), time.perf_counter()

        def stop() -> float:
            seconds, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_THREAD)
            if after.ru_nvcsw > before.ru_nvcsw:
                return seconds
            return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime

        return stop

    blocks = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    time.sleep(0.001)  # A sandbox's kernel may count nothing.
    return start if resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw > blocks else _wall
