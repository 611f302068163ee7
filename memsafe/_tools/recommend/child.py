"""The measuring process. It stands in for the training process, so it has workers of its own."""

import contextlib
import gc
import multiprocessing
import os
import re
import signal
import threading
import time
import warnings
from pathlib import Path
from typing import Any

import psutil
import torch

from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._runtime.failures import wrap_error
from memsafe._system.processes import volunteer_for_oom_kill
from memsafe._tools.recommend import messages, parcel
from memsafe._tools.recommend.job import Job
from memsafe._tools.recommend.profiling import BadInput, profile
from memsafe._tools.recommend.timing import run_trial

_WATCH_SECONDS = 0.05
_WORKERS_GAVE_OUT = re.compile(
    r"DataLoader worker \(pid|shared memory|No space left|Too many open files|ancdata|DataLoader timed out"
    r"|forked subprocess"
)


def main(connection: Any, source: Job | Path, folder: str) -> None:
    # Ctrl-C reaches the whole process group, and it is the caller that ends this tree.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    volunteer_for_oom_kill()
    warnings.simplefilter("ignore")
    # OpenMP's threads do not survive a fork, and waiting for them would hang.
    torch.set_num_threads(1)
    # Workers that are killed would leave their sockets' folders behind.
    multiprocessing.current_process()._config["tempdir"] = folder  # type: ignore[attr-defined]
    if isinstance(source, Job):
        gc.freeze()  # The caller's garbage is not this process's to finalise.
        _reopen_files()
    with contextlib.suppress(EOFError, ConnectionError):
        _Server(connection, source).serve()


class _Server:
    def __init__(self, connection: Any, source: Job | Path) -> None:
        self._connection, self._source = connection, source
        self._sending = threading.Lock()
        self._activity = messages.Activity()
        self._unread: tuple[Job, bool] | None = (source, False) if isinstance(source, Job) else None

    def serve(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()
        while True:
            self._activity.now = "", None
            self._send(messages.Ready())
            order = self._connection.recv()
            try:
                self._fill(order)
            except BadInput as bad:
                self._send(messages.Rejected(bad.args[0]))
            except Exception as error:
                self._send(self._failure(error, getattr(order, "num_workers", 0)))

    def _fill(self, order: messages.ProfileOrder | messages.TrialOrder) -> None:
        if self._unread is None:
            assert isinstance(self._source, Path)
            self._activity.now = "a copy of the dataset", None
            self._unread = parcel.unpack(self._source)
        job, by_value = self._unread
        if not getattr(order, "num_workers", 0):
            self._unread = None  # Reading it here may open handles that cannot be sent to workers.
        if isinstance(order, messages.ProfileOrder):
            self._send(profile(job, order, self._activity, by_value))
        else:
            run_trial(job, order, self._activity, by_value, self._send)

    def _failure(self, error: Exception, num_workers: int) -> messages.Failed:
        text, out_of_memory = str(error).strip(), is_out_of_memory(error)
        in_dataset = not num_workers or ("in DataLoader worker process" in text and not _WORKERS_GAVE_OUT.search(text))
        return messages.Failed(
            wrap_error(f"while recommend() waited for {self._activity.describe()}"),
            f"{type(error).__name__}: {text.splitlines()[-1] if text else ''}"[:160],
            in_dataset and not out_of_memory,
            out_of_memory,
        )

    def _send(self, message: object) -> None:
        with self._sending:
            self._connection.send(message)

    def _watch(self) -> None:
        """Tell the caller what is taking so long, and do not outlive it."""
        caller = multiprocessing.parent_process()
        seen, since = self._activity.now, time.monotonic()
        with contextlib.suppress(OSError):
            while caller and caller.is_alive():
                time.sleep(_WATCH_SECONDS)
                if self._activity.now is not seen:
                    seen, since = self._activity.now, time.monotonic()
                elif seen[0]:
                    self._send(messages.Stalled(self._activity.describe(), time.monotonic() - since))
        for worker in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                worker.kill()
        os._exit(1)


def _reopen_files() -> None:
    """A forked process shares its open files' positions, so reading here would move the caller's."""
    with contextlib.suppress(psutil.Error, OSError):
        for file in psutil.Process().open_files():
            if getattr(file, "mode", "") == "r":
                with contextlib.suppress(OSError), open(file.path, "rb", buffering=0) as own:
                    if os.path.sameopenfile(own.fileno(), file.fd):
                        own.seek(os.lseek(file.fd, 0, os.SEEK_CUR))
                        os.dup2(own.fileno(), file.fd)
