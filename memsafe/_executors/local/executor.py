"""Runs lanes in local worker processes. It sends them the core's commands and turns their messages into events."""

import contextlib
import selectors
import signal
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from memsafe._base.notices import PACKAGE_FOLDER
from memsafe._core import commands, events, wording
from memsafe._core.events import Exit
from memsafe._core.model import PoolConfig
from memsafe._core.state import GRACE_SECONDS
from memsafe._executors import replies
from memsafe._executors.base import ExecutorUsage
from memsafe._executors.local import sigterm
from memsafe._executors.local.launcher import Launched, Launcher, SpecReference
from memsafe._system import forks, memory_limits, probes, process_usage, stack_dumps
from memsafe._system.channel import Channel, Selector, ref
from memsafe._system.processes import describe_exit, was_killed
from memsafe._system.segments import Segment
from memsafe._transport import protocol, shared_storages
from memsafe._transport.errors import unwrap_error
from memsafe._transport.progress_page import ProgressPage
from memsafe._transport.shared_buffers import SharedBuffers
from memsafe._worker import main_guard

_EXIT_POLL_SECONDS = 0.001
_LIVENESS_SECONDS = 0.5


@dataclass(eq=False)
class _Connection:
    """The executor's record of one worker: its socket, its process and the shared buffers that it holds."""

    id: int
    slot: int
    init_lane: int | None
    channel: Channel
    their_end: socket.socket | None
    """The worker's end of the socket, until the process has been started."""
    started_at: float = field(default_factory=time.monotonic)
    launched: Launched | None = None
    unsent: list[commands.Submit] = field(default_factory=list)
    lent: dict[int, str] = field(default_factory=dict)
    """The name of the shared buffer lent for each unanswered task."""
    mapped: set[str] = field(default_factory=set)
    shared: list[Any] = field(default_factory=list)
    """The shared storages that have arrived ahead of the worker's next reply."""
    is_exiting: bool = False
    was_terminated: bool = False
    stack: str = ""
    stack_path: str = ""
    was_asked_for_dump: bool = False

    @property
    def process(self) -> Any:
        return self.launched and self.launched.process

    def send(self, message: tuple[Any, ...], segments: Sequence[Segment] = ()) -> None:
        try:  # noqa: SIM105 (this runs for every batch)
            self.channel.send(protocol.encode(message), segments)
        except ConnectionError:  # The worker's death is handled when its socket is next read.
            pass


def _to_error(outcome: protocol.Raised | protocol.OutOfMemory) -> Exception:
    is_memory = type(outcome) is protocol.OutOfMemory
    return unwrap_error(outcome.error, wording.memory_advice(memory_limits()) if is_memory else "")


class LocalExecutor:
    """The `Executor` for local processes.

    Each worker has its own socket and no lock is shared, so a worker can be killed at any point.
    """

    def __init__(self, spec: SpecReference, context: Any, config: PoolConfig) -> None:
        self._config = config
        self._page = ProgressPage(3 * config.lanes + 8)  # The extra slots are for workers that are exiting.
        self._launcher, self._buffers = Launcher(spec, context, config, self._page), SharedBuffers()
        self._connections: dict[int, _Connection] = {}
        self._selector = Selector()
        self._events: list[Any] = []
        self._liveness_checked_at = time.monotonic()
        self._next_probe_at = 0.0
        self._keeps_template = True
        self._handles_sigterm = sigterm.is_handled()
        forks.abandon_in_children(self)

    @property
    def _template_workers(self) -> list[int]:
        return [each.id for each in self._connections.values() if each.launched and each.launched.from_template]

    def processes(self) -> list[Any]:
        return [each.process for each in self._connections.values() if each.process and not each.is_exiting]

    def usage(self, *, is_urgent: bool) -> ExecutorUsage:
        template = self._launcher.template_usage(is_urgent)
        return ExecutorUsage(self._buffers.held_bytes, len(self._buffers), template, self._template_workers)

    def keep_dataset_copy(self, keep: bool) -> None:
        self._keeps_template = keep
        if keep or not self._template_workers:  # Workers forked from the template would die with it.
            self._launcher.keep_template(keep)

    def start(self, command: commands.Start) -> None:
        try:
            if self._page.is_full:
                raise OSError("too many workers have yet to exit")
            ours, theirs = socket.socketpair()
        except OSError as error:
            self._events.append(events.CannotStart(worker=command.worker, why=str(error), error=error))
            return
        slot, channel = self._page.take_slot(), Channel(ours, blocking=False)
        connection = self._connections[command.worker] = _Connection(
            command.worker, slot, command.init_lane, channel, theirs
        )
        self._selector.register(ours, selectors.EVENT_READ, connection)
        if self._launcher.can_launch_from_any_thread():
            self._launch(connection)

    def submit(self, request: commands.Submit) -> None:
        connection = self._connections.get(request.worker)
        if connection is None:  # The worker could not start, and the core will hear so next.
            return
        if connection.their_end:
            connection.unsent.append(request)
            return
        buffer = self._buffers.lend(request.buffer_bytes, connection.mapped) if request.buffer_bytes else None
        self._forget_closed_buffers()  # Where buffers cannot be reused, one is closed for each batch.
        is_new = buffer is not None and buffer.name not in connection.mapped
        if buffer:
            connection.lent[request.task] = buffer.name
            connection.mapped.add(buffer.name)
        new_buffer = ref(buffer) if buffer and is_new else None
        message = replies.fetch_request(request, self._config.by_position, buffer.name if buffer else None, new_buffer)
        connection.send(message, (buffer,) if buffer and is_new else ())

    def cancel(self, worker: int) -> None:
        if connection := self._connections.get(worker):
            self._take_back_buffers(connection)
            connection.send(protocol.Resume())

    def trim(self, worker: int) -> None:
        if connection := self._connections.get(worker):
            connection.send(protocol.Trim())

    def stop(self, worker: int, *, kill: bool) -> None:
        if connection := self._connections.get(worker):
            self._disconnect(connection)
            if kill and connection.process:
                connection.process.kill()

    def release_buffers(self, keep: int) -> None:
        self._buffers.shed(keep)
        self._forget_closed_buffers()

    def _forget_closed_buffers(self) -> None:
        if names := self._buffers.take_closed_names():
            for connection in self._connections.values():
                if not connection.is_exiting and (known := connection.mapped.intersection(names)):
                    connection.mapped -= known
                    connection.send(protocol.Forget(buffer_names=list(known)))

    def probe(self, command: commands.Probe) -> events.Probed:
        """Report on the workers' activity, using at most half of the time.

        Probing many large workers can take longer than the core's interval, which would leave no time to poll.
        """
        if (started_at := time.perf_counter()) < self._next_probe_at:
            return events.Probed({})
        connections = (self._connections.get(worker) for worker in command.workers)
        started = (each for each in connections if each and each.process and not each.is_exiting)
        activities = {each.id: self._activity(each, command) for each in started}
        self._next_probe_at = 2 * time.perf_counter() - started_at
        return events.Probed(activities)

    def poll(self, timeout_seconds: float, *, in_loop_thread: bool) -> list[Any]:
        if in_loop_thread:
            for connection in [each for each in self._connections.values() if each.their_end]:
                self._launch(connection)
        is_exiting = False
        for connection in self._connections.values():
            if connection.is_exiting:
                is_exiting = True
            elif connection.channel.unsent:
                timeout_seconds = min(timeout_seconds, _EXIT_POLL_SECONDS)
                with contextlib.suppress(ConnectionError):
                    connection.channel.flush()
        timeout_seconds = (
            0 if self._events else min(timeout_seconds, _EXIT_POLL_SECONDS) if is_exiting else timeout_seconds
        )
        checks_liveness = time.monotonic() - self._liveness_checked_at > _LIVENESS_SECONDS
        # A dead worker's socket may stay open if another process has a copy. Its last messages are read first.
        dead = (
            [c for c in self._connections.values() if c.process and not c.process.is_alive()] if checks_liveness else ()
        )
        if self._selector.get_map():
            for key, _ in self._selector.select(0 if dead else timeout_seconds):
                self._receive(key.data)
                dead = dead and [each for each in dead if each is not key.data]
        elif timeout_seconds:
            time.sleep(timeout_seconds)
        if checks_liveness:
            self._liveness_checked_at = time.monotonic()
            self._obey_sigterm()
        if is_exiting or dead:
            for connection in list(self._connections.values()):
                if connection in dead or (
                    connection.is_exiting and not (connection.process and connection.process.is_alive())
                ):
                    self._report_death(connection)
        found, self._events = self._events, []
        return found

    def close(self, grace_seconds: float) -> None:
        connections = list(self._connections.values())
        for connection in connections:
            self._disconnect(connection)
            # A worker that has not loaded the dataset yet would finish importing torch before it exited.
            if connection.launched and connection.launched.pickled and connection.init_lane is None:
                connection.process.kill()
        if not self._template_workers:
            self._launcher.begin_to_close()
        deadline = time.monotonic() + grace_seconds
        try:
            for connection in connections:
                # The next worker may have been waiting for its lock.
                if self._reap(connection, deadline)[0] is not None:
                    deadline = time.monotonic() + grace_seconds
        except KeyboardInterrupt:
            self.close(0)
            raise
        self._launcher.close()
        self._buffers.close()
        self._page.close()

    def abandon(self) -> None:
        for connection in self._connections.values():
            connection.channel.close()
        self._connections = {}

    def _obey_sigterm(self) -> None:
        """Kill the workers that received SIGTERM, unless the program handles that signal.

        A handler counts from the first time it is seen, since many handlers restore the default when they run.
        """
        self._handles_sigterm = self._handles_sigterm or sigterm.is_handled()
        for connection in () if self._handles_sigterm else self._connections.values():
            if connection.process and self._page.progress(connection.slot).got_sigterm:
                connection.was_terminated = True
                connection.process.kill()

    def _launch(self, connection: _Connection) -> None:
        their_end, connection.their_end, connection.started_at = connection.their_end, None, time.monotonic()
        assert their_end
        try:
            with their_end:
                launched = connection.launched = self._launcher.launch(their_end, connection.slot)
        except Exception as error:
            self._reap(connection, 0)
            is_fatal = not isinstance(error, OSError | MemoryError)
            why = str(error).rstrip(".")
            self._events.append(events.CannotStart(worker=connection.id, why=why, error=error, is_fatal=is_fatal))
            return
        if launched.pickled:
            connection.send(protocol.Load(segment=ref(launched.pickled.segment)), [launched.pickled.segment])
        if connection.init_lane is not None:
            connection.send(protocol.Init(lane=connection.init_lane))
        while connection.unsent:
            self.submit(connection.unsent.pop(0))

    def _receive(self, connection: _Connection) -> None:
        try:
            for encoded in connection.channel.receive():
                message = protocol.decode(encoded)
                if type(message) is protocol.Reply:
                    self._events.append(self._finished(connection, message))
                else:
                    self._handle(connection, message)
        except (EOFError, FileNotFoundError):  # On Windows, a shared buffer disappears with the worker that made it.
            if connection.id in self._connections:
                self._report_death(connection)

    def _finished(self, connection: _Connection, reply: protocol.Reply) -> events.Finished:
        buffers = self._buffers
        for buffer_ref in reply.new_buffers:
            connection.mapped.add(buffers.adopt(connection.channel.attach(buffer_ref)).name)
        connection.stack, connection.was_asked_for_dump = "", False
        shared, connection.shared = connection.shared, []
        event = replies.finished(connection.id, reply, buffers, shared, _to_error)
        lent = connection.lent.pop(reply.task, None)
        if lent and not (event.buffer_bytes and lent in event.result.buffer_names):
            buffers.take_back(lent)
        return event

    def _handle(self, connection: _Connection, message: Any) -> None:
        worker, tell, launched = connection.id, self._events.append, connection.launched
        assert launched
        match message:
            case protocol.Ready():
                # Double a fork's time, since its page faults and its exit cost about as much again.
                seconds = (
                    time.monotonic() - connection.started_at if launched.pickled else 2 * self._launcher.fork_seconds
                )
                connection.launched, connection.stack_path = launched._replace(pickled=None), message.stack_path
                tell(events.Ready(worker=worker, report=message.report, start_seconds=seconds))
            case protocol.SharedStorages():
                connection.shared += [shared_storages.attach(each, connection.channel) for each in message.handles]
            case protocol.Stack():
                connection.stack = stack_dumps.as_traceback(message.text, PACKAGE_FOLDER)
            case protocol.CannotLoad():
                self._reap(connection, 0)
                failure = events.CannotStart(worker=worker, why="it ran out of memory while loading the dataset")
                if not message.out_of_memory and launched.pickled and launched.pickled.by_value:
                    failure.error, failure.is_fatal = unwrap_error(message.error), True
                    failure.why = str(failure.error).strip().splitlines()[-1]
                elif not message.out_of_memory:
                    self._launcher.send_by_value()
                    failure.is_cured = True
                tell(failure)
            case _:
                tell(replies.event_for(worker, message))

    def _activity(self, connection: _Connection, command: commands.Probe) -> events.Activity:
        pid, progress = connection.process.pid, self._page.progress(connection.slot)
        activity = events.Activity(pid=pid, progress=progress.counter, sample=progress.sample, samples=progress.samples)
        if not pid:
            return activity
        # If a stalled worker has sent no stack, its watchdog cannot get the GIL, so ask for a dump.
        if connection.id in command.stacks_of and connection.stack_path and not connection.stack:
            if connection.was_asked_for_dump:  # Before we ask, the file may hold the dump of an earlier stall.
                connection.stack = stack_dumps.as_traceback(stack_dumps.read(connection.stack_path), PACKAGE_FOLDER)
            if not connection.stack:
                connection.was_asked_for_dump = True
                stack_dumps.request(pid)
        activity.stack = connection.stack
        activity.cpu_seconds, activity.is_runnable, is_stopped = probes.activity_of(pid)
        if is_stopped:  # `sample_timeout` then applies between samples too.
            activity.samples = max(1, activity.samples)
        if command.with_size and not activity.is_runnable and (usage := process_usage(pid)):
            activity.private_bytes = usage.private_bytes
        if connection.id in command.locks_of and not progress.has_alarm:
            activity.lock_waits = probes.lock_waits(pid, progress.watchdog_thread)
        return activity

    def _report_death(self, connection: _Connection) -> None:
        progress, pid = self._page.progress(connection.slot), connection.process and connection.process.pid
        exit_code, note = self._reap(connection, time.monotonic() + GRACE_SECONDS)
        if note:
            error = main_guard.MissingGuardError(note)
            self._events.append(events.CannotStart(worker=connection.id, why=note, error=error, is_fatal=True))
            return
        exit_code = -signal.SIGTERM if connection.was_terminated else exit_code
        how, text = Exit.KILLED if was_killed(exit_code) else Exit.CRASHED, describe_exit(exit_code)
        if progress.ran_out_of_memory:
            how, text = Exit.OUT_OF_MEMORY, "ran out of memory"
        text = f"DataLoader worker (pid {pid}) {text}"
        self._events.append(
            events.Died(worker=connection.id, how=how, description=text, sample=progress.sample_to_blame)
        )

    def _disconnect(self, connection: _Connection) -> None:
        if not connection.is_exiting:
            connection.is_exiting = True
            self._selector.unregister(connection.channel.socket)
            with contextlib.suppress(OSError):  # Closing is not enough if another process has a copy of the socket.
                connection.channel.socket.shutdown(socket.SHUT_RDWR)
            connection.channel.close()
            if their_end := connection.their_end:
                connection.their_end = None
                their_end.close()

    def _reap(self, connection: _Connection, deadline: float) -> tuple[int | None, str]:
        """Wait for a worker until `deadline`, kill it if need be, and free its resources.

        Return its exit code, and the note that it left if it died of a missing `__main__` guard.
        """
        self._disconnect(connection)
        exit_code, note = None, ""
        if process := connection.process:
            process.join(max(0.0, deadline - time.monotonic()))
            if (exit_code := process.exitcode) is None:
                process.kill()
                process.join(GRACE_SECONDS)  # Bounded, since a process stuck in the kernel may never exit.
            note = main_guard.read_error_file(process)
        stack_dumps.remove(connection.stack_path)
        self._take_back_buffers(connection)  # Not sooner, since the worker could write to them until it exited.
        self._page.free_slot(connection.slot)
        del self._connections[connection.id]
        connection.launched = None
        if not self._keeps_template:
            self.keep_dataset_copy(False)
        return exit_code, note

    def _take_back_buffers(self, connection: _Connection) -> None:
        while connection.lent:
            self._buffers.take_back(connection.lent.popitem()[1])
