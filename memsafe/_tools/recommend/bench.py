"""The caller's hold on the measuring process: orders in, answers out, and nothing left running.

A forked process serves one order, so each starts from the dataset as the caller has it. A spawned one takes seconds
to start, so it is kept, and reloads its copy instead.
"""

import contextlib
import multiprocessing
import shutil
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from memsafe._system import memory_limits
from memsafe._system.processes import describe_exit
from memsafe._tools.recommend import child, messages
from memsafe._tools.recommend.job import Job
from memsafe._tools.recommend.parcel import Parcel

_POLL_SECONDS = 0.01
_GRACE_SECONDS = 0.5
_GRACE_SECONDS_IF_SPAWNED = 2.0
_RESERVED_SHARE = 0.15
"""Of the headroom at the start. A measurement that eats into it is stopped."""


@dataclass(frozen=True)
class OutOfTime:
    started: bool
    stalled: messages.Stalled | None


@dataclass(frozen=True)
class OutOfRoom:
    pass


@dataclass(frozen=True)
class Died:
    how: str
    started: bool


class Bench:
    def __init__(self, job: Job, deadline: float, allowance_bytes: int) -> None:
        self._job, self._deadline, self._allowance_bytes = job, deadline, allowance_bytes
        self._reserved_bytes = {limit.name: limit.headroom_bytes * _RESERVED_SHARE for limit in memory_limits()}
        self._process: Any = None
        self._connection: Any = None
        self._workers: list[psutil.Process] = []
        self._ready = False
        self.start_seconds = 0.0
        """What starting the process took, and so roughly what a worker's start will."""

    def __enter__(self) -> "Bench":
        self._folder = tempfile.mkdtemp(prefix="memsafe")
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
        return self._deadline - time.monotonic()

    def ask(self, order: object) -> object:
        """The child's answer, or why there is none."""
        if self._process is None:
            began = time.monotonic()
            self._start()
            if not isinstance(answer := self._listen(self._deadline), messages.Ready):
                self._stop()
                return answer
            self.start_seconds = time.monotonic() - began
        with contextlib.suppress(ConnectionError):  # Listening finds that it has died.
            self._connection.send(order)
        answer = self._listen(self._deadline)
        if isinstance(answer, OutOfTime | OutOfRoom | Died) or not self._settles() or self._job.forks:
            self._stop()
        return answer

    def _settles(self) -> bool:
        """Let the workers finish their batches and go: one may be writing a file."""
        grace_seconds = _GRACE_SECONDS if self._job.forks else _GRACE_SECONDS_IF_SPAWNED
        return isinstance(self._listen(min(self._deadline, time.monotonic() + grace_seconds)), messages.Ready)

    def _start(self) -> None:
        forks = self._job.forks
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        source = self._job if forks else Parcel(self._job, Path(self._folder, "job"), self._allowance_bytes)
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=child.main, args=(theirs, source, self._folder))
        self._ready = False
        unset = multiprocessing.get_start_method(allow_none=True) is None
        try:
            with theirs:
                self._process.start()
        finally:
            if unset:  # Spawning fixes the default, after which the caller's `set_start_method` would fail.
                multiprocessing.set_start_method(None, force=True)

    def _listen(self, deadline: float) -> object:
        stalled, heard = None, 0.0
        while (now := time.monotonic()) < deadline:
            if any(limit.headroom_bytes < self._reserved_bytes.get(limit.name, 0) for limit in memory_limits()):
                return OutOfRoom()
            try:
                alive = self._process.is_alive()
                if not self._connection.poll(min(_POLL_SECONDS, deadline - now)):
                    if alive:
                        continue
                    raise EOFError  # Its workers hold the pipe open.
                message = self._connection.recv()
            except (EOFError, ConnectionError):
                self._process.join(_GRACE_SECONDS)
                return Died(describe_exit(self._process.exitcode), self._ready)
            if isinstance(message, messages.Stalled):
                stalled, heard = message, now
            elif isinstance(message, messages.Workers):
                self._workers = [worker for pid in message.pids if (worker := _find(pid))]
            else:
                self._ready = True
                return message
        return OutOfTime(self._ready, stalled if now - heard < _GRACE_SECONDS else None)

    def _stop(self) -> None:
        process = self._process
        if process is None:
            return
        if process.pid is not None:
            if process.is_alive() and (handle := _find(process.pid)):
                with contextlib.suppress(psutil.Error):
                    handle.suspend()  # So that it starts no worker between the listing and the killing.
                    self._workers += handle.children(recursive=True)
            for worker in self._workers:
                with contextlib.suppress(psutil.Error):
                    worker.kill()
            process.kill()
            process.join()
            _await_exit(self._workers)
        self._process, self._workers = None, []
        self._connection.close()
        with contextlib.suppress(ValueError):  # If the program ignores SIGCHLD, the exit code is never learnt.
            process.close()


def _find(pid: int) -> psutil.Process | None:
    try:
        return psutil.Process(pid)
    except psutil.Error:
        return None


def _await_exit(workers: list[psutil.Process]) -> None:
    """`psutil.wait_procs` would also wait for zombies, which some containers never reap."""
    deadline = time.monotonic() + _GRACE_SECONDS
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            while worker.is_running() and worker.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.001)
