"""What the driver needs of the machine: a clock, the memory accounts and a background thread."""

import contextlib
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Protocol

from memsafe._runtime.accounts import MemoryAccounts
from memsafe._system import memory_limits
from memsafe._system.current import host
from memsafe._system.limits import with_growth
from memsafe._system.processes import open_file_count

Tick = Callable[[], float | None]
"""Does one round of background work. Returns the seconds until the next round, or None to end."""

_FIRST_PAUSE_SECONDS = 0.005


class Background(Protocol):
    def wake(self) -> None:
        """Run the next round now."""

    def join(self) -> None:
        """Wake it, and wait until a round has returned None."""


class Machine(Protocol):
    accounts: MemoryAccounts

    def now(self) -> float: ...

    def run_in_background(self, tick: Tick) -> Background: ...


class _Thread:
    def __init__(self, tick: Tick) -> None:
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(tick,), name="memsafe", daemon=True)
        # If no thread can start, the pool still works, though only while the loop asks for a batch.
        with contextlib.suppress(RuntimeError):
            self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def join(self) -> None:
        self.wake()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, tick: Tick) -> None:
        pause_seconds: float | None = _FIRST_PAUSE_SECONDS
        while pause_seconds is not None:
            self._woken.wait(pause_seconds)
            self._woken.clear()
            pause_seconds = tick()


def _free_descriptors() -> int | None:
    limit = host.open_files_limit()
    return limit - (open_file_count() or 0) if limit else None


class _ThisMachine:
    accounts = MemoryAccounts(lambda: with_growth(memory_limits(), host.swap_growth_bytes()), _free_descriptors)
    # On Windows before Python 3.13, `monotonic` moves in steps that are longer than many a batch.
    now = staticmethod(perf_counter)
    run_in_background = _Thread


this_machine: Machine = _ThisMachine()
