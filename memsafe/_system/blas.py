"""Keeps NumPy's BLAS to one thread, and notices when a worker's native threads waste CPU time."""

import functools
import threading
import time
from typing import Any

import threadpoolctl

_WASTED_SHARE, _LEAST_WASTED_SECONDS = 0.25, 0.03
_OWN_THREADS = 2  # A worker's main thread and its watchdog.


@functools.cache
def libraries() -> list[Any]:
    """Return the BLAS libraries that are loaded. Call this before a fork, so that each child need not search again."""
    return list(threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers)


def limit_threads() -> list[tuple[Any, int]]:
    """Give each library one thread, and return what `restore_threads` needs."""
    before = [(library, threads) for library in libraries() if (threads := library.get_num_threads()) != 1]
    for library, _ in before:
        library.set_num_threads(1)
    return before


def restore_threads(before: list[tuple[Any, int]]) -> None:
    for library, threads in before:
        library.set_num_threads(threads)


def limit_threads_for_good() -> None:
    for library, _ in limit_threads():
        # Any change makes OpenBLAS start its threads after a fork, and they would spin for a tenth of a second.
        if end_threads := getattr(library.dynlib, "blas_thread_shutdown_", None):
            end_threads()


class NativeThreadWatch:
    """Compares the process's CPU time with that of the thread which made this."""

    def __init__(self) -> None:
        self._process_seconds, self._thread_seconds = time.process_time(), time.thread_time()

    def wasted_share(self) -> float:
        """Return the share of CPU time that threads outside Python have taken, or zero if it is small."""
        whole_seconds = time.process_time() - self._process_seconds
        other_seconds = whole_seconds - (time.thread_time() - self._thread_seconds)
        is_large = other_seconds > max(_LEAST_WASTED_SECONDS, _WASTED_SHARE * whole_seconds)
        return other_seconds / whole_seconds if is_large and threading.active_count() <= _OWN_THREADS else 0.0
