"""Runs tasks on the user's objects in a child process, within a time and a memory limit, and leaves nothing running.

A process serves one task, so each starts from the objects as the caller has them. A spawned one takes seconds to start
and is used against a time limit, so it is kept, and reloads its copy instead.
"""

import contextlib
import math
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

import psutil

from memsafe._system import memory_limits
from memsafe._tools.shared import child_main
from memsafe._tools.shared.child_main import BadInput, OutOfMemory, Raised, Signal, Stalled, TaskContext, WorkerPids
from memsafe._tools.shared.copying import Copy, WrittenAtStart
from memsafe._tools.shared.mailbox import Mailbox

_T = TypeVar("_T")
_POLL_SECONDS = 0.01
_GRACE_SECONDS, _GRACE_SECONDS_IF_SPAWNED = 0.5, 2.0
_COMMAND = f"import sys, {child_main.__name__} as child; child.main(sys.argv[1])"


@dataclass(frozen=True)
class OutOfTime:
    started: bool
    stalled: Stalled | None


@dataclass(frozen=True)
class Died:
    exit_code: int | None
    started: bool
    output: str
    """The end of it, where it was captured."""


Failure = OutOfTime | OutOfMemory | Died | Raised


@dataclass
class GuardedChild:
    tool: str
    """The caller's public name, for messages."""
    copy: Copy
    """What the tasks work on. A forked child uses the original."""
    start_method: Literal["fork", "spawn", "exec"]
    """`exec` is a new interpreter that does not import the caller's script, which so needs no `__main__` guard."""
    prepare: Callable[[], None]
    """Called in the child before it has any thread."""
    reserved_bytes: Callable[[int], float]
    """For the headroom at the start. A task that eats into this is stopped."""
    deadline: float = math.inf
    start_seconds: float = 0.0
    """What starting the process took, and so roughly what a worker's start will."""

    def __enter__(self) -> "GuardedChild":
        if self.start_method != "exec" and multiprocessing.current_process().daemon:
            raise RuntimeError(f"{self.tool} starts processes, which a daemonic one may not. Call it in the main one.")
        self._process: Any = None
        self._mailbox: Any = None
        self._has_copy = False
        self._folder = Path(tempfile.mkdtemp(prefix="memsafe"))
        self._output = self._folder / "output"
        self._output.touch()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._stop()
        except KeyboardInterrupt:
            self._stop()
            raise
        finally:
            shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.monotonic()

    def run(self, task: Callable[[Any, TaskContext], _T]) -> _T | Failure:
        """What the task returns or sends, or why there is nothing. The error in a `BadInput` is raised."""
        if self._process is None:
            self._start()
        self._mailbox.send(task)
        answer: _T | Failure | BadInput = self._listen(self.deadline)
        if isinstance(answer, OutOfTime | OutOfMemory | Died) or not self._settles() or self.start_method != "spawn":
            self._stop()
        if isinstance(answer, BadInput):
            raise answer.args[0]
        return answer

    def _settles(self) -> bool:
        """Let the workers finish their batches and go: one may be writing a file."""
        grace_seconds = _GRACE_SECONDS if self.start_method == "fork" else _GRACE_SECONDS_IF_SPAWNED
        return self._listen(min(self.deadline, time.monotonic() + grace_seconds)) is Signal.IDLE

    def _start(self) -> None:
        self._began, self._started, self._workers = time.monotonic(), False, list[psutil.Process]()
        self._reserves = {limit.name: self.reserved_bytes(limit.headroom_bytes) for limit in memory_limits()}
        self._mailbox = Mailbox(self._folder, is_caller=True)
        self._mailbox.send((self.tool, os.getpid(), self.prepare))
        if self.start_method == "exec":
            self._start_interpreter()
        else:
            self._start_process()
        self._handle = _find(self._process.pid)

    def _start_process(self) -> None:
        unset = multiprocessing.get_start_method(allow_none=True) is None
        context: Any = multiprocessing.get_context(self.start_method)
        subject = self.copy.original if self.start_method == "fork" else WrittenAtStart(self.copy, self._folder)
        self._process = context.Process(target=child_main.main, args=(str(self._folder), subject))
        try:
            self._process.start()
        finally:
            if unset:  # Spawning fixes the default, after which the caller's `set_start_method` would fail.
                multiprocessing.set_start_method(None, force=True)

    def _start_interpreter(self) -> None:
        if not self._has_copy:
            self.copy.write(self._folder, by_value=True)
            self._has_copy = True
        command = [sys.executable, "-c", _COMMAND, str(self._folder)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        with self._output.open("wb") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)

    def _listen(self, deadline: float) -> Any:
        stalled, heard = None, 0.0
        while (now := time.monotonic()) < deadline:
            alive = self._handle and child_main.is_running(self._handle)  # First, so that its last words are read.
            message = self._mailbox.receive()
            if message is Signal.STARTED:
                self._started, self.start_seconds = True, now - self._began
            elif isinstance(message, Stalled):
                stalled, heard = message, now
            elif isinstance(message, WorkerPids):
                self._workers = [worker for pid in message.pids if (worker := _find(pid))]
            elif message is not None:
                return message
            elif not alive:
                return Died(self._stop(), self._started, self._output.read_text(errors="replace")[-2000:])
            elif any(limit.headroom_bytes < self._reserves.get(limit.name, 0) for limit in memory_limits()):
                return OutOfMemory()
            else:
                time.sleep(min(_POLL_SECONDS, deadline - now))
        return OutOfTime(self._started, stalled if now - heard < _GRACE_SECONDS else None)

    def _stop(self) -> int | None:
        """The exit code, which is never learnt if the program ignores SIGCHLD."""
        process, exit_code = self._process, None
        if process is not None and process.pid is not None:
            with contextlib.suppress(psutil.Error):
                if (handle := _find(process.pid)) and handle.ppid() == os.getpid():  # The id may be another's by now.
                    handle.suspend()  # So that it starts no worker between the listing and the killing.
                    self._workers += handle.children(recursive=True)
            child_main.kill(self._workers)
            process.kill()
            exit_code = process.wait() if self.start_method == "exec" else process.join() or process.exitcode
            deadline = time.monotonic() + _GRACE_SECONDS
            while any(map(child_main.is_running, self._workers)) and time.monotonic() < deadline:
                time.sleep(0.001)
        if self._mailbox:
            self._mailbox.close()
        self._process = None
        return exit_code


def _find(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.Error:
        return None
