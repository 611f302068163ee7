"""The thread that looks after a pool while the loop is busy with its step."""

import threading
from collections.abc import Callable


class Keeper:
    def __init__(self, tend: Callable[[], float]) -> None:
        """`tend` returns the seconds until it should be called again."""
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = threading.Thread(
            target=self._run, args=(tend,), name="memsafe", daemon=True
        )
        try:
            self._thread.start()
        except RuntimeError:  # No room for a thread. The pool still works, though only while the loop asks for a batch.
            self._thread = None

    def stop(self) -> None:
        self._stopping.set()
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, tend: Callable[[], float]) -> None:
        pause_seconds = 0.005
        while not self._stopping.wait(pause_seconds):
            pause_seconds = tend()
