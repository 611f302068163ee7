"""Lets workers survive a SIGTERM sent to the whole job, so that a program that handles it can continue and save.

A worker only records the signal. If the program has no handler and is still alive, the signal was meant for that worker
alone, and the executor kills it.
"""

import functools
import signal
import time
from typing import Any

from memsafe._system import processes

_FORK_SERVER_HAS_GONE = 255


def is_handled() -> bool:
    return signal.getsignal(signal.SIGTERM) != signal.SIG_DFL


def adopt(process: Any) -> Any:
    """Adapt a newly started `multiprocessing` process to a worker that survives SIGTERM, and return it."""
    process._popen.__class__ = _sigterm_proof_class(process._popen.__class__)
    return process


@functools.cache
def _sigterm_proof_class(base: Any) -> type:
    class Popen(base):  # type: ignore[misc]
        """A process handle whose `terminate` sends SIGKILL."""

        def terminate(self) -> None:
            """Kill the worker. At exit `multiprocessing` terminates its children and waits, which would hang."""
            base.kill(self)

    class ForkServerPopen(Popen):
        """Keeps a worker alive in `multiprocessing`'s view after SIGTERM has ended the fork server."""

        returncode: int | None

        def poll(self, *flags: int) -> int | None:
            is_new = self.returncode is None
            if super().poll(*flags) == _FORK_SERVER_HAS_GONE and is_new and processes.is_running(self.pid):
                self.returncode = None
            return self.returncode

        def wait(self, timeout: float | None = None) -> int | None:
            deadline = float("inf") if timeout is None else time.monotonic() + timeout
            while self.poll() is None and time.monotonic() < deadline:
                time.sleep(0.001)
            return self.returncode

    return ForkServerPopen if base.method == "forkserver" else Popen
