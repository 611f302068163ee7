"""The probing process. It may run out of memory, and sees to it that it is the only one that does."""

import contextlib
import gc
import os
import pickle
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._system import snapshot
from memsafe._system.confinement import cap_growth
from memsafe._system.processes import share_one_heap, volunteer_for_oom_kill
from memsafe._tools.estimate.step import BadStep, Step
from memsafe._tools.estimate.target import Target

JOB, ORDER, ANSWER = "job", "order", "answer"
"""Files in the probe's folder."""
_WATCH_SECONDS = 0.2
# What cuBLAS, cuDNN, oneDNN and the thread pools say when the allocation that failed was their own.
_SIGNS_OF_SHORTAGE = (
    "out of memory",
    "_STATUS_ALLOC_FAILED",
    "could not create a primitive",
    "could not execute a primitive",
    "start new thread",
)


@dataclass(frozen=True)
class OutOfMemory:
    pass


@dataclass(frozen=True)
class Failure:
    summary: str
    details: str
    is_bad_step: bool = False
    crashed: bool = False


def summarise(error: BaseException) -> str:
    lines = str(error).strip().splitlines() or [""]
    return f"{type(error).__name__}: {lines[0]}"[:300]


def run_forked(folder: Path, caller_pid: int, step: Step, target: Target) -> None:
    gc.freeze()  # The caller's garbage is not this process's to finalise.
    _prepare(caller_pid)
    # OpenMP's pool belongs to the thread that made it, and did not survive the fork. A new thread makes a new one.
    worker = threading.Thread(target=_answer, args=(folder, lambda: (step, target)))
    worker.start()
    worker.join()


def run_fresh() -> None:
    """In a new interpreter that has not imported the caller's script, which therefore needs no `__main__` guard."""
    folder, caller_pid, threads, device = sys.argv[1:]
    _prepare(int(caller_pid))
    torch.set_num_threads(int(threads))

    def placed(storage: Any, location: str) -> Any:
        """What was on a GPU goes to the device in use, and the rest stays where it was."""
        return storage if location == "cpu" else torch.serialization.default_restore_location(storage, device)

    _answer(Path(folder), lambda: torch.load(Path(folder, JOB), map_location=placed, weights_only=False))


def _prepare(caller_pid: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and the caller ends this process.
    volunteer_for_oom_kill()
    share_one_heap()
    warnings.simplefilter("ignore")
    threading.Thread(target=_die_with, args=(psutil.Process(caller_pid),), daemon=True).start()


def _die_with(caller: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        while caller.is_running() and caller.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_WATCH_SECONDS)
    os._exit(1)


def _answer(folder: Path, job: Callable[[], tuple[Step, Target]]) -> None:
    try:
        order = pickle.loads((folder / ORDER).read_bytes())
        step, target = job()
        if not target.is_cuda:  # CUDA reserves far more than it uses.
            torch.ones(1 << 20).sum()  # Starts the threads, whose stacks are reserved and hardly touched.
            # In a Kubernetes pod, the OOM killer takes every process, so it is better that it never comes.
            cap_growth(snapshot().headroom_bytes)
        answer = order.fill(step, target)
    except Exception as error:
        if is_out_of_memory(error) or (_is_short(error) and "descriptor" not in str(error)):
            answer = OutOfMemory()
        else:
            is_bad_step = isinstance(error, BadStep)
            answer = Failure(str(error) if is_bad_step else summarise(error), traceback.format_exc(), is_bad_step)
    (folder / ANSWER).write_bytes(pickle.dumps(answer))
    os._exit(0)  # The caller's exit handlers are not this process's to run.


def _is_short(error: Exception) -> bool:
    return any(sign in str(error) for sign in _SIGNS_OF_SHORTAGE)
