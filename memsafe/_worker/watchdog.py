"""Runs a worker's second thread."""

import contextlib
import multiprocessing
import os
import threading
import time
from collections.abc import Callable

from memsafe._base.text import KIB
from memsafe._lanes.progress import Progress
from memsafe._system import processes, signals, stack_dumps
from memsafe._system.stack_dumps import StackDump

_WATCH_SECONDS, _STACK_SECONDS = 0.5, 1.0
_STACK_BYTES = 512 * KIB  # A default stack would commit 8 MiB.


class Watchdog:
    """Ends the worker when its parent dies, and sends the pool the stack of any batch that is taking a long time."""

    def __init__(
        self, stall_seconds: float, progress: Progress, send_stack: Callable[[str], None], *, is_forked: bool
    ) -> None:
        self._stall_seconds, self._progress, self._send_stack = stall_seconds, progress, send_stack
        self.busy_since: float | None = None
        self.stuck_thread: Callable[[], int | None] = lambda: None
        """Returns the thread whose stack should be sent, or None for the main thread."""
        self._main_thread = threading.get_ident()
        self._dump: StackDump | None = None
        if parent := multiprocessing.parent_process():
            processes.die_when_closed(parent.sentinel)
        usual_bytes = threading.stack_size(_STACK_BYTES)
        with contextlib.suppress(RuntimeError):  # If no thread can start, the closing socket still ends the worker.
            threading.Thread(target=self._watch, args=(is_forked and os.getppid(),), daemon=True).start()
            self._dump = StackDump()
            self._dump.postpone(0.75 * stall_seconds)  # The very first sample may hang.
        threading.stack_size(usual_bytes)

    @property
    def stack_path(self) -> str:
        return self._dump.path if self._dump else ""

    def _watch(self, first_parent_pid: int) -> None:
        """Watch until the parent dies, then exit the process.

        A forked worker also checks its parent's pid, since a sibling may hold the sentinel open. Other workers do not,
        since their parent may be a fork server, whose exit does not matter.
        """
        parent, shown = multiprocessing.parent_process(), None
        pause_seconds = min(_WATCH_SECONDS, self._stall_seconds / 8)
        while parent and parent.is_alive() and (not first_parent_pid or os.getppid() == first_parent_pid):
            with contextlib.suppress(OSError, MemoryError):
                self._progress.record_watchdog(threading.get_native_id(), signals.has_alarm())
                parent.join(pause_seconds)
                if self._dump:
                    self._dump.postpone(0.75 * self._stall_seconds)
                since = self.busy_since
                is_long = since and time.monotonic() - since > min(_STACK_SECONDS, self._stall_seconds / 2)
                if is_long and (since, stack := self._stack()) != shown:
                    shown = since, stack
                    self._send_stack(stack)
        os._exit(1)

    def _stack(self) -> str:
        return stack_dumps.of_thread(self.stuck_thread() or self._main_thread)
