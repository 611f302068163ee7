"""The driver: it gives the core events from an executor and a machine, and carries out the commands that come back.

One lock covers the pool. The loop's thread holds it while it asks for a batch, and the background thread takes it in
between. The simulator runs this same class, with a fake executor and a fake machine.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from memsafe._core import commands, events
from memsafe._core import machine as core
from memsafe._core.estimate import UsageEstimate
from memsafe._core.model import PoolConfig
from memsafe._core.stalls import PROBE_SECONDS
from memsafe._core.state import GRACE_SECONDS, PoolState
from memsafe._core.tuner import Tuner
from memsafe._executors.base import Executor, Result
from memsafe._lanes.jobs import Job
from memsafe._lanes.state import LaneState
from memsafe._runtime.machine import Background, Machine
from memsafe._runtime.reporter import Reporter
from memsafe._runtime.stages import Stages

_QUICK_LOOP_SECONDS = 0.001


class Delivery(NamedTuple):
    """A batch that is ready for the loop, or the error that takes its place."""

    job: Job
    state_after: LaneState
    result: Result | None
    """The finished task, or None if the lane had no more batches."""
    batch: Any = None
    error: Exception | None = None


class Pool:
    """Runs jobs in workers and gives the loop their batches, replacing the workers that die or grow too large."""

    def __init__(
        self,
        *,
        executor: Executor,
        machine: Machine,
        config: PoolConfig,
        estimate: UsageEstimate,
        tuner: Tuner | None,
        reporter: Reporter,
        stages: Stages,
    ) -> None:
        self._executor, self._machine, self._now = executor, machine, machine.now
        self._reporter, self._stages, self._pid = reporter, stages, os.getpid()
        self._account = machine.accounts.open()
        self._state = PoolState(config, estimate, tuner, machine.accounts.read(self._account))
        self._events: deque[Any] = deque()
        self._lock = threading.RLock()
        self._background: Background | None = None
        self._answer: Delivery | commands.LoadInCaller | None = None
        self._raised: commands.Raise | None = None
        self._is_closed = self._has_timed_out = self._has_just_started = self._has_offered_template = False
        self._is_loop_waiting = False
        self._asked_at = 0.0
        self.is_usable = True
        """False once an exception has left the pool in a state from which it cannot go on."""
        self._handlers: dict[type, Callable[[Any], None]] = {
            commands.Submit: executor.submit,
            commands.Deliver: self._deliver,
            commands.LoadInCaller: lambda command: setattr(self, "_answer", command),
            commands.Raise: lambda command: setattr(self, "_raised", command),
            commands.Start: self._start,
            commands.Cancel: lambda command: executor.cancel(command.worker),
            commands.Trim: lambda command: executor.trim(command.worker),
            commands.Stop: lambda command: executor.stop(command.worker, kill=False),
            commands.Kill: lambda command: executor.stop(command.worker, kill=True),
            commands.Probe: lambda command: self._reply(executor.probe(command)),
            commands.KeepTemplate: lambda command: executor.keep_dataset_copy(command.keep),
            commands.ReadLimits: self._read_limits,
            commands.Publish: self._publish,
            commands.AskOthersToRelease: self._ask_others,
            commands.ConfirmRelease: self._confirm_release,
            commands.Prepare: lambda command: stages.prepare(command.task, command.result, command.pins),
            commands.Discard: lambda command: command.result and command.result.discard(),
            commands.Adopt: lambda command: reporter.adopt(command.plan, command.processes, command.warning),
            commands.Log: lambda command: reporter.log(command.text, command.is_restart),
            commands.Warn: lambda command: reporter.warn_once(command.topic, command.text),
        }

    def start_epoch(self, states: Sequence[LaneState], exhausted: Sequence[int], batches_to_come: int | None) -> None:
        """Start the first workers, which take their copy of the dataset here."""
        with self._lock:
            now = self._now()
            started = events.EpochStarted(
                now=now, lane_states=states, exhausted_lanes=exhausted, batches_to_come=batches_to_come
            )
            self._run(started, events.Tick(now))
            self._run(*self._executor.poll(0, in_loop_thread=True))  # A worker may fail to start.
            if self._state.failure:
                self.is_usable = False
                raise self._state.failure

    def offer_template(self) -> None:
        """Let the core make the template. Only the first call counts, since the dataset may change after it."""
        with self._lock:
            if not self._has_offered_template:
                self._has_offered_template = True
                self._run(events.TemplateOffered())

    def add(self, jobs: Iterable[Job], *, offers_template: bool = True) -> None:
        """Add an epoch's first jobs."""
        with self._lock:
            self._has_just_started = False
            self._run(*map(events.Drawn, jobs), events.Tick(self._now()))
            if self._has_just_started:
                self._poll(0)
            if offers_template:  # This comes last, so that the first batches are being made meanwhile.
                self.offer_template()
            self._stages.start_epoch()

    def extend(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            self._run(*map(events.Drawn, jobs), events.Tick(self._now()))

    def take(self, while_waiting: Callable[[], None]) -> Delivery | commands.LoadInCaller:
        """Wait for the next batch. Until `confirm` is called, it is the same one.

        `while_waiting` is called every few milliseconds. If it raises, the pool stays usable.
        """
        with self._lock:
            if self._answer is None and self._raised is None:
                self._wait(while_waiting)
            if self._answer:
                self._has_timed_out = False
                return self._answer
            raised, self._raised = self._raised, None
            assert raised
            self.is_usable = self._has_timed_out = raised.is_timeout
            try:
                raise raised.error
            finally:
                del raised  # Otherwise the traceback would refer to itself through this frame.

    def confirm(self, next_job: Job | None, sampler_ended: bool) -> None:
        """Record that the loop has the batch, and add the job that was drawn in its place."""
        with self._lock:
            assert isinstance(self._answer, Delivery)
            taken, self._answer = events.Taken(self._answer.job.lane, next_job, sampler_ended, self._now()), None
            self._run(taken)
            if self._has_just_started or core.expects_replies(self._state):
                self._poll(0)

    def abandon_epoch(self) -> None:
        with self._lock:
            self._run(events.EpochAbandoned())

    @property
    def has_batches(self) -> bool:
        return bool(self._answer or self._state.tasks.pending)

    def processes(self) -> list[Any]:
        with self._lock:
            return self._executor.processes()

    def close(self, grace_seconds: float = GRACE_SECONDS) -> None:
        if os.getpid() != self._pid:  # A forked child is letting go of its copy.
            return
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            try:
                self._stages.close()
                self._executor.close(0 if self._has_timed_out else grace_seconds)
            finally:
                self._machine.accounts.close(self._account)
                self._handlers.clear()
                self._answer = None
                del self._state
        if self._background:
            self._background.join()

    def _wait(self, while_waiting: Callable[[], None]) -> None:
        self._is_loop_waiting, self._asked_at = True, self._now()
        try:
            self._run(events.Wanted(self._asked_at))
            timeout_seconds = PROBE_SECONDS if core.is_waiting_for_worker(self._state) else 0.0
            while self._answer is None and self._raised is None:
                try:
                    while_waiting()
                except BaseException:
                    self._run(events.Interrupted())
                    raise
                self._poll(timeout_seconds)
                timeout_seconds = 0.0 if self._has_just_started else PROBE_SECONDS
        finally:
            self._is_loop_waiting = False

    def _tick_in_background(self) -> float | None:
        """Go on dispatching, recovering and reading the limits while the loop is in its step."""
        is_loop_busy = self._is_loop_waiting or self._now() - self._asked_at < _QUICK_LOOP_SECONDS
        if is_loop_busy or not self._lock.acquire(blocking=False):
            return None if self._is_closed else PROBE_SECONDS
        try:
            if self._is_closed or not self.is_usable:
                return None
            self._poll(0, in_loop_thread=False)
            return 0 if self._has_just_started else core.pause_seconds(self._state)
        except Exception as error:
            self._raised = commands.Raise(error)
            return None
        finally:
            self._lock.release()

    def _run(self, *happened: object) -> None:
        queue, state, handlers = self._events, self._state, self._handlers
        queue.extend(happened)
        try:
            while queue:
                for command in core.step(state, queue.popleft()):
                    handlers[type(command)](command)
        except BaseException:
            self.is_usable = False
            raise

    def _poll(self, timeout_seconds: float, in_loop_thread: bool = True) -> None:
        self._has_just_started = False
        try:
            happened = self._executor.poll(timeout_seconds, in_loop_thread=in_loop_thread)
        except BaseException:
            self.is_usable = False
            raise
        if self._account.asked_for_memory is not None and self._state.release_asked_for_memory is None:
            happened.append(events.ReleaseAsked(self._account.asked_for_memory))
        if self._stages.refusal and self._state.memory.request.pin_memory:
            happened.append(events.PinningRefused(self._stages.refusal))
        self._run(*happened, events.Tick(self._now()))

    def _reply(self, event: object) -> None:
        self._events += event, events.Tick(self._now())

    def _deliver(self, command: commands.Deliver) -> None:
        batch = failure = None
        if command.result:
            try:
                batch = self._stages.finish(command.task, command.result, command.pins)
            except Exception as error:  # The loop gets this error in place of the batch.
                failure = error.with_traceback(None)
        self._answer = Delivery(command.job, command.state_after, command.result, batch, failure)  # type: ignore[arg-type]

    def _start(self, command: commands.Start) -> None:
        self._executor.start(command)
        self._has_just_started = True
        if self._background is None:
            self._background = self._machine.run_in_background(self._tick_in_background)
            self._account.wake = self._background.wake

    def _read_limits(self, command: commands.ReadLimits) -> None:
        self._executor.release_buffers(command.keep_buffers)
        reading = self._machine.accounts.read(self._account)
        usage = self._executor.usage(is_urgent=command.measures_template)
        reading.buffer_bytes, reading.buffers, reading.template, reading.template_workers = usage
        self._reply(reading)

    def _publish(self, command: commands.Publish) -> None:
        self._account.reservation = command.reservation
        self._reporter.peak_bytes = max(self._reporter.peak_bytes, command.peak_bytes)

    def _ask_others(self, command: commands.AskOthersToRelease) -> None:
        self._machine.accounts.ask_others_to_release(self._account, command.needs_memory)

    def _confirm_release(self, command: commands.ConfirmRelease) -> None:
        self._account.asked_for_memory = None
