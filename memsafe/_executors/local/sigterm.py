"""Lets workers outlive a SIGTERM that is sent to the whole job, so that a program that handles it can go on and save.

A worker only notes the signal. If the program has no handler and is still alive, the signal was meant for that worker.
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
    """For a worker that `multiprocessing` has just started."""
    process._popen.__class__ = _outliving(process._popen.__class__)
    return process


@functools.cache
def _outliving(base: Any) -> type:
    class Popen(base):  # type: ignore[misc]
        def terminate(self) -> None:
            """At exit, `multiprocessing` terminates its children and waits for them."""
            base.kill(self)

    class ForkServerPopen(Popen):
        """The signal ends the server, which `multiprocessing` takes for the end of all its children."""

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
