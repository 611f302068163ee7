"""A process that is forked in `iter()` and then only waits, to fork the workers that start later.

So a late worker sees the dataset as the first ones did, holds none of the loop's batches, inherits no lock of a thread
that has started since, and can be asked for from any thread. To `multiprocessing` it is a child like any other.
"""

import contextlib
import gc
import multiprocessing
import os
import select
import signal
import socket
import struct
import sys
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from memsafe._system import forks, processes

Target = Callable[[socket.socket, int], None]
_NUMBER = struct.Struct("<q")
_RECEIPT = b"+"
_PARENT_CHECK_MILLISECONDS = 500
_PID_PATIENCE_SECONDS = 5.0


class Template:
    def __init__(self, target: Target) -> None:
        self._control, theirs = socket.socketpair()
        self._is_reaped = False
        self._unanswered = 0
        forks.abandon_in_children(self)
        parent_pid = os.getpid()
        _flush_output()
        try:
            with theirs:
                self.pid = os.fork()
                if not self.pid:
                    _serve(theirs, target, parent_pid)
        except OSError:
            self._control.close()
            raise

    def abandon(self) -> None:
        self._control.close()

    def is_alive(self) -> bool:
        return not self._reap(os.WNOHANG)

    def process(self, connection: socket.socket, slot: int) -> BaseProcess:
        """A worker's process, for the caller to start."""

        def launch() -> _Popen:
            ours, theirs = socket.socketpair()
            with theirs:
                self._wake()
                socket.send_fds(self._control, [_NUMBER.pack(slot)], [connection.fileno(), theirs.fileno()])
                self._unanswered += 1
                self._wait_for_receipt()
            return _Popen(ours, self._wake)

        return _Process(launch)

    def kill(self) -> None:
        """The workers that it forked end with it."""
        if self.is_alive():
            os.kill(self.pid, signal.SIGKILL)

    def close(self) -> None:
        self.kill()
        self._control.close()
        self._reap(0)

    def _wait_for_receipt(self) -> None:
        """Waits until the template holds the sockets that were sent, or has ended.

        macOS takes a socket that only a message holds for garbage, so ours must stay open until then.
        """
        poller, deadline = select.poll(), time.monotonic() + _PID_PATIENCE_SECONDS
        poller.register(self._control, select.POLLIN)
        with contextlib.suppress(ConnectionError):
            while self._unanswered and poller.poll(max(0.0, deadline - time.monotonic()) * 1000):
                if not self._control.recv(1):
                    return
                self._unanswered -= 1

    def _wake(self) -> None:
        """If it has been stopped, it neither forks nor reports."""
        if self.is_alive():
            os.kill(self.pid, signal.SIGCONT)

    def _reap(self, flags: int) -> bool:
        if not self._is_reaped:
            try:
                self._is_reaped = os.waitpid(self.pid, flags)[0] != 0
            except ChildProcessError:  # The program ignores SIGCHLD.
                self._is_reaped = True
        return self._is_reaped


class _Process(BaseProcess):
    def __init__(self, launch: Callable[[], "_Popen"]) -> None:
        super().__init__(daemon=True)
        self._launch: Any = launch

    def _Popen(self, _: object) -> "_Popen":
        launch, self._launch = self._launch, None
        return launch()  # type: ignore[no-any-return]


class _Popen:
    """The template writes the worker's pid to a socket, and later its exit code. Both stay there, for any thread."""

    def __init__(self, status: socket.socket, wake_template: Callable[[], None]) -> None:
        self._status, self._wake_template = status, wake_template
        self._pid = 0
        self.returncode: int | None = None

    def __del__(self) -> None:
        self._status.close()

    @property
    def sentinel(self) -> int:
        return self._status.fileno()

    @property
    def pid(self) -> int:
        """Zero if the worker was never forked."""
        deadline = time.monotonic() + _PID_PATIENCE_SECONDS
        while not self._pid and self.poll() is None and not self._pid and time.monotonic() < deadline:
            time.sleep(0.0005)
        return self._pid

    def poll(self, *_: object) -> int | None:
        if self.returncode is None:
            with contextlib.suppress(BlockingIOError):
                data = self._status.recv(2 * _NUMBER.size, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                numbers = [number for (number,) in _NUMBER.iter_unpack(data)]
                self._pid = numbers[0] if numbers else 0
                if len(numbers) == 2:
                    self.returncode = numbers[1]
                elif not numbers or self._has_lost_template():
                    self.returncode = -signal.SIGKILL
        return self.returncode

    def wait(self, timeout: float | None = None) -> int | None:
        deadline = float("inf") if timeout is None else time.monotonic() + timeout
        self._wake_template()
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.001)
        return self.returncode

    def kill(self) -> None:
        if self.pid and self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)

    terminate = kill

    def close(self) -> None:
        self._status.close()

    def _has_lost_template(self) -> bool:
        """Then nobody will say how the worker ended, so it is ended here."""
        try:
            self._status.send(b"", socket.MSG_DONTWAIT)
        except OSError:
            if len(self._status.recv(2 * _NUMBER.size, socket.MSG_PEEK | socket.MSG_DONTWAIT)) > _NUMBER.size:
                return False
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            return not processes.is_running(self._pid)
        return False


def _serve(control: socket.socket, target: Target, parent_pid: int) -> NoReturn:
    children: dict[int, tuple[socket.socket, int]] = {}
    try:
        gc.freeze()
        # The user's handlers are for the workers to inherit. Here they must not run.
        usual_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGCHLD})
        usual_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        woken, waker = socket.socketpair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        poller = select.poll()
        for each in (control, woken):
            poller.register(each, select.POLLIN)

        def become_worker(connection: socket.socket, slot: int, parent_sentinel: int) -> int:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, usual_handler or signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, usual_mask)
            for each in (control, woken, waker, *(status for status, _ in children.values())):
                each.close()
            for _, lifeline in children.values():
                os.close(lifeline)
            process: Any = multiprocessing.get_context("fork").Process(
                target=target, args=(connection, slot), daemon=True
            )
            return int(process._bootstrap(parent_sentinel=parent_sentinel))

        while os.getppid() == parent_pid:
            for descriptor, _ in poller.poll(_PARENT_CHECK_MILLISECONDS):
                if descriptor == woken.fileno():
                    woken.recv(4096)
                    _report_exits(children)
                else:
                    _fork_worker(control, children, become_worker)
    finally:
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        os._exit(0)


def _fork_worker(control: socket.socket, children: dict[int, Any], become_worker: Callable[..., int]) -> None:
    data, descriptors, _, _ = socket.recv_fds(control, _NUMBER.size, 2)
    if not data:
        raise EOFError
    control.send(_RECEIPT)
    connection, status = (socket.socket(fileno=descriptor) for descriptor in descriptors)
    for each in (connection, status):
        each.set_inheritable(False)
    sentinel, lifeline = os.pipe()
    try:
        pid = os.fork()
    except OSError:
        os.close(lifeline)
        status.close()
    else:
        children[pid] = status, lifeline
        if not pid:
            code = 1
            try:
                code = become_worker(connection, _NUMBER.unpack(data)[0], sentinel)
            finally:
                os._exit(code)
        with contextlib.suppress(OSError):
            status.send(_NUMBER.pack(pid))
    connection.close()
    os.close(sentinel)


def _report_exits(children: dict[int, Any]) -> None:
    for pid in list(children):
        ended, wait_status = os.waitpid(pid, os.WNOHANG)
        if ended:
            status, lifeline = children.pop(pid)
            os.close(lifeline)
            with status, contextlib.suppress(OSError):
                status.send(_NUMBER.pack(os.waitstatus_to_exitcode(wait_status)))


def _flush_output() -> None:
    """Or each worker would write again what the parent had buffered."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, ValueError, OSError):
            stream.flush()
