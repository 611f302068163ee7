"""A pool's worker processes: starting them, hearing from them and stopping them."""

import contextlib
import multiprocessing
import os
import selectors
import socket
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from memsafe._core.estimate import Report
from memsafe._parity.schedule import Lane, Task
from memsafe._parity.spec import WorkerSpec
from memsafe._system import forks
from memsafe._system.channel import Channel, Selector, ref
from memsafe._system.segments import Segment
from memsafe._transport import messages
from memsafe._transport.shipping import Parcel, Shipper
from memsafe._worker import main_guard, worker

GRACE_SECONDS = 3.0
"""How long a worker may take to finish its batch before it is killed: it may be writing a file."""


def start_method(context: Any) -> str:
    """Asking the default context directly would fix its choice, and a later `set_start_method` would fail."""
    if context is not None:
        return str(context.get_start_method())
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


@dataclass(eq=False)
class Worker:
    process: Any
    channel: Channel
    pid: int = 0
    number: int = 0
    """Stands in for a lane's id where workers have no lane."""
    started_at: float = field(default_factory=time.monotonic)
    lane: Lane | None = None
    """The lane whose state it will have once it has filled its orders."""
    recipe_segment: Segment | None = None
    by_value: bool = False
    ready: bool = False
    has_state: bool = False
    orders: deque[tuple[Task, str | None]] = field(default_factory=deque)
    """Each task that it has been sent, and the slab lent for it."""
    slab_names: set[str] = field(default_factory=set)
    halts: int = 0
    batches: int = 0
    whole_batches: int = 0
    """Not counting errors, or the end of a shard."""
    report: Report | None = None
    untrimmed: bool = False
    measuring: bool = False
    note: str = ""
    """Why it died before it had its socket, if it could say."""

    def send(self, message: tuple[Any, ...], segments: Sequence[Segment] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # Its death is dealt with when its socket is read.
            self.channel.send(messages.encode(message), segments)


class Crew:
    def __init__(self, spec: WorkerSpec, context: Any, stall_seconds: float) -> None:
        self._spec, self._context, self.stall_seconds = spec, context or multiprocessing, stall_seconds
        self.forks = start_method(context) == "fork"
        self.shipper = Shipper(spec)
        self.workers: list[Worker] = []
        self._leaving: list[Any] = []
        self._selector = Selector()
        forks.abandon_in_children(self)

    def start(self) -> Worker:
        if not self.forks:
            main_guard.refuse_while_importing()
        ours, theirs = socket.socketpair()
        parcel = None if self.forks else Parcel(self.shipper)
        arguments = theirs, self._spec if self.forks else None, self.stall_seconds, parcel
        process = self._context.Process(target=worker.main, args=arguments, daemon=True)
        new = Worker(process, Channel(ours, blocking=False))
        self.workers.append(new)  # First, so that the child closes this end too.
        self._selector.register(ours, selectors.EVENT_READ, new)
        try:
            with theirs, contextlib.nullcontext() if self.forks else main_guard.offering_note(process):
                process.start()
            if parcel and parcel.error:
                raise parcel.error
        except BaseException:
            self.stop(new, 0)
            raise
        new.pid = process.pid
        if parcel and parcel.segment:
            new.recipe_segment, new.by_value = parcel.segment, self.shipper.by_value
            new.send(messages.Load(ref(parcel.segment)), [parcel.segment])
            parcel.segment = None
        return new

    def listen(self, timeout_seconds: float) -> Iterator[tuple[Worker, Any]]:
        """Messages as they come, and None from a worker that has gone."""
        for each in self.workers:
            if each.channel.unsent:
                timeout_seconds = min(timeout_seconds, 0.001)
                with contextlib.suppress(ConnectionError):
                    each.channel.flush()
        if not self.workers:
            return
        for key, _ in self._selector.select(timeout_seconds):
            sender: Worker = key.data
            try:
                received = sender.channel.receive() if sender in self.workers else []
            except EOFError:
                yield sender, None
                continue
            for message in received:
                if sender in self.workers:
                    yield sender, messages.decode(message)

    def find_dead(self) -> list[Worker]:
        """Those whose socket some other process is holding open. Their last words must have been read first."""
        dead = [each for each in self.workers if not each.process.is_alive()]
        if not dead:
            return dead
        unheard = {key.data for key, _ in self._selector.select(0)}
        return [each for each in dead if each not in unheard]

    def dismiss(self, leaver: Worker) -> None:
        """Tell a worker to go, and do not wait for it."""
        self._forget(leaver)
        if not leaver.ready and not self.forks:
            leaver.process.kill()  # It has done nothing yet, and would first finish importing torch.
            leaver.process.join()
            main_guard.collect_note(leaver.process)
        self._leaving = [process for process in self._leaving if process.is_alive()] + [leaver.process]

    def stop(self, leaver: Worker, grace_seconds: float) -> int | None:
        self._forget(leaver)
        exit_code = _reap(leaver.process, time.monotonic() + grace_seconds)
        leaver.note = main_guard.collect_note(leaver.process)
        return exit_code

    def stop_all(self, grace_seconds: float) -> None:
        for leaver in self.workers[:]:
            self.dismiss(leaver)
        deadline = time.monotonic() + grace_seconds
        try:
            while self._leaving:
                _reap(self._leaving[-1], deadline)
                self._leaving.pop()
        except KeyboardInterrupt:
            self.stop_all(0)
            raise

    def abandon(self) -> None:
        for each in self.workers:
            each.channel.close()
        self.workers, self._leaving = [], []

    def _forget(self, leaver: Worker) -> None:
        self.workers.remove(leaver)
        with contextlib.suppress(KeyError):
            self._selector.unregister(leaver.channel.socket)
        with contextlib.suppress(OSError):  # Closing would not be enough if another process had a copy.
            leaver.channel.socket.shutdown(socket.SHUT_RDWR)
        leaver.channel.close()


def _reap(process: Any, deadline: float) -> int | None:
    if process.pid is None:
        return None
    process.join(max(0.0, deadline - time.monotonic()))
    exit_code: int | None = process.exitcode
    if exit_code is None:
        process.kill()
        process.join()
    with contextlib.suppress(ValueError):  # If the program ignores SIGCHLD, the exit code is never learnt.
        process.close()
    return exit_code


def stall_seconds(timeout_seconds: float) -> float:
    """How long a batch may take before the worker's stack is worth showing."""
    text = os.environ.get("MEMSAFE_STALL_SECONDS") or "60"
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0.0
    if not seconds > 0:
        raise ValueError(f"MEMSAFE_STALL_SECONDS must be a positive number of seconds, not {text!r}")
    return timeout_seconds / 2 if timeout_seconds else seconds
