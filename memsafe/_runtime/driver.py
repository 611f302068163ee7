"""Runs the core against the real machine: reads the clock, polls the executors, and carries out the commands.

One lock covers the pool. The loop's thread holds it while it asks for a batch, and the background thread takes it in
between. Times are `perf_counter`'s: on Windows before Python 3.13, `monotonic` moves in steps longer than many a batch.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from time import perf_counter
from typing import Any, NamedTuple

from memsafe._core import commands, events, machine
from memsafe._core.estimate import UsageEstimate
from memsafe._core.model import PoolConfig
from memsafe._core.stalls import LOOK_SECONDS
from memsafe._core.state import GRACE_SECONDS, PoolState
from memsafe._core.tuner import Tuner
from memsafe._core.workers import INLINE
from memsafe._executors.base import Executor, Result
from memsafe._executors.inline import InlineExecutor
from memsafe._executors.local.executor import ProcessExecutor
from memsafe._lanes.collation import Buffers
from memsafe._lanes.jobs import Job
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import LaneState
from memsafe._runtime.ledger import ledger
from memsafe._runtime.reporter import Reporter
from memsafe._runtime.stages import Stages

_QUICK_LOOP_SECONDS = 0.001


class Delivery(NamedTuple):
    job: Job
    state_after: LaneState
    result: Result | None
    """None where the lane had no more."""
    batch: Any = None
    error: Exception | None = None


class Pool:
    """Gives the batches of the jobs that it is given, whatever happens to the workers."""

    def __init__(
        self,
        *,
        spec: WorkerSpec,
        context: Any,
        config: PoolConfig,
        estimate: UsageEstimate,
        tuner: Tuner | None,
        reporter: Reporter,
        stages: Stages,
        buffers: Buffers,
    ) -> None:
        self._reporter, self._stages, self._pid = reporter, stages, os.getpid()
        self._processes = processes = ProcessExecutor(spec, context, config, reporter.warn_once)
        self._inline = InlineExecutor(spec, config.by_position, buffers)
        self._account = ledger.open()
        self._state = PoolState(config, estimate, tuner, ledger.read(self._account))
        self._events: deque[Any] = deque()
        self._lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._delivery: Delivery | None = None
        self._raised: commands.Raise | None = None
        self._is_closed = self._has_timed_out = self._has_just_started = self._has_offered_template = False
        self._in_loop_thread = True
        self._asked_at = 0.0
        self._handlers: dict[type, Callable[[Any], None]] = {
            commands.Submit: self._submit,
            commands.Deliver: self._deliver,
            commands.Start: self._start,
            commands.Cancel: lambda command: processes.cancel(command.worker),
            commands.Trim: lambda command: processes.trim(command.worker),
            commands.Stop: lambda command: processes.stop(command.worker, kill=False),
            commands.Kill: lambda command: processes.stop(command.worker, kill=True),
            commands.Probe: lambda command: self._answer(processes.probe(command)),
            commands.KeepTemplate: lambda command: processes.keep_template(command.keep),
            commands.ReadLimits: self._read_limits,
            commands.Publish: self._publish,
            commands.AskOthersToRelease: self._ask_others,
            commands.ConfirmRelease: self._confirm_release,
            commands.Prepare: lambda command: stages.prepare(command.task, command.result, command.pins),
            commands.Discard: lambda command: command.result and command.result.discard(),
            commands.Raise: self._raise,
            commands.Adopt: lambda command: reporter.adopt(command.plan, command.processes, command.warning),
            commands.Log: lambda command: reporter.log(command.text, command.is_restart),
            commands.Warn: lambda command: reporter.warn_once(command.topic, command.text),
        }

    def start_epoch(self, states: Sequence[LaneState], exhausted: Sequence[int], batches_to_come: int | None) -> None:
        """The first workers take their copy of the dataset here."""
        with self._lock:
            started = events.EpochStarted(
                now=perf_counter(), lane_states=states, exhausted_lanes=exhausted, batches_to_come=batches_to_come
            )
            self._run(started, *self._inline.objections())
            self._poll(0)
            self._run(*self._processes.poll(0))  # A worker may have failed to start.
            if self._state.failure:
                raise self._state.failure

    def offer_template(self) -> None:
        """Only the first offer counts: it is the last moment at which the dataset is as the first workers saw it."""
        with self._lock:
            if not self._has_offered_template:
                self._has_offered_template = True
                self._run(events.TemplateOffered())

    def add(self, jobs: Iterable[Job]) -> None:
        with self._lock:
            self._run(*map(events.Drawn, jobs), events.Tick(perf_counter()))
            self.offer_template()  # Only now, so that the first batches are being made meanwhile.
            self._stages.start_epoch()

    def take(self) -> Delivery:
        """The next batch. Until `confirm` is called, it is the same one."""
        with self._lock:
            if self._delivery is None and self._raised is None:
                self._asked_at = perf_counter()
                self._run(events.Wanted(self._asked_at))
                timeout_seconds = LOOK_SECONDS if machine.is_waiting_for_worker(self._state) else 0.0
                while self._delivery is None and self._raised is None:
                    self._processes.launch_deferred()
                    self._poll(timeout_seconds)
                    timeout_seconds = 0.0 if self._has_just_started else LOOK_SECONDS
                    if self._reporter.pending_warnings:
                        self._reporter.flush_warnings()
            if self._delivery:
                self._has_timed_out = False
                return self._delivery
            raised, self._raised = self._raised, None
            assert raised
            self._has_timed_out = raised.is_timeout
            try:
                raise raised.error
            finally:
                del raised  # Or the traceback would hold itself.

    def confirm(self, next_job: Job | None, sampler_ended: bool) -> None:
        with self._lock:
            assert self._delivery
            taken, self._delivery = events.Taken(self._delivery.job.lane, next_job, sampler_ended, perf_counter()), None
            self._run(taken)
            if machine.expects_news(self._state):
                self._poll(0)

    def abandon_epoch(self) -> None:
        with self._lock:
            self._run(events.EpochAbandoned())

    @property
    def has_batches(self) -> bool:
        return bool(self._delivery or self._state.tasks.pending)

    def survives(self, error: BaseException) -> bool:
        """An error from `take`: a timeout, or a warning that the user has made an error."""
        return self._has_timed_out or isinstance(error, Warning)

    def close(self, grace_seconds: float = GRACE_SECONDS) -> None:
        if os.getpid() != self._pid:  # A forked child is letting go of its copy.
            return
        with self._lock:
            if self._is_closed:
                return
            self._is_closed = True
            self._account.wake.set()
            try:
                self._stages.close()
                self._processes.close(0 if self._has_timed_out else grace_seconds)
            finally:
                ledger.close(self._account)
                self._handlers.clear()
                self._delivery = None
                del self._state, self._inline
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join()

    def _run(self, *happened: object) -> None:
        queue, state, handlers = self._events, self._state, self._handlers
        queue.extend(happened)
        while queue:
            for command in machine.step(state, queue.popleft()):
                handlers[type(command)](command)

    def _answer(self, event: object) -> None:
        self._events += event, events.Tick(perf_counter())

    def _poll(self, timeout_seconds: float) -> None:
        self._has_just_started = False
        happened: list[Any] = []
        if self._inline.has_work:
            tuner = self._state.tuner
            happened, timeout_seconds = self._inline.poll(0, may_refuse=bool(tuner and tuner.may_inline)), 0
        if self._processes.has_workers or timeout_seconds:
            happened += self._processes.poll(timeout_seconds)
        if self._account.asked_for_memory is not None and self._state.release_asked_for_memory is None:
            happened.append(events.ReleaseAsked(self._account.asked_for_memory))
        if self._stages.refusal and self._state.memory.request.pin_memory:
            happened.append(events.PinningRefused(self._stages.refusal))
        self._run(*happened, events.Tick(perf_counter()))

    def _submit(self, command: commands.Submit) -> None:
        executor: Executor = self._inline if command.worker == INLINE else self._processes
        executor.submit(command)

    def _deliver(self, command: commands.Deliver) -> None:
        batch = failure = None
        if command.result:
            try:
                batch = self._stages.finish(command.task, command.result, command.pins)
            except Exception as error:  # The loop meets it at this batch.
                failure = error.with_traceback(None)
        self._delivery = Delivery(command.job, command.state_after, command.result, batch, failure)  # type: ignore[arg-type]

    def _start(self, command: commands.Start) -> None:
        self._processes.start(command, may_fork=self._in_loop_thread)
        self._has_just_started = True
        if self._thread is None:
            self._start_thread()

    def _raise(self, command: commands.Raise) -> None:
        self._raised = command

    def _read_limits(self, command: commands.ReadLimits) -> None:
        processes = self._processes
        processes.shed_slabs(command.keep_slabs)
        reading = ledger.read(self._account)
        reading.slab_bytes, reading.slabs = processes.slabs.held_bytes, len(processes.slabs)
        reading.template = processes.launcher.template_usage(command.measures_template)
        reading.template_workers = processes.template_workers
        self._answer(reading)

    def _publish(self, command: commands.Publish) -> None:
        self._account.claim = command.claim
        self._reporter.peak_bytes = max(self._reporter.peak_bytes, command.peak_bytes)

    def _ask_others(self, command: commands.AskOthersToRelease) -> None:
        ledger.ask_others_to_release(self._account, command.needs_memory)

    def _confirm_release(self, command: commands.ConfirmRelease) -> None:
        self._account.asked_for_memory = None

    def _start_thread(self) -> None:
        thread = threading.Thread(target=self._run_in_background, name="memsafe", daemon=True)
        try:
            thread.start()
        except RuntimeError:  # No room for a thread. The pool still works, though only while the loop asks for a batch.
            return
        self._thread = thread

    def _run_in_background(self) -> None:
        """Goes on dispatching, recovering and reading the limits while the loop is in its step."""
        pause_seconds, wake = 0.005, self._account.wake
        while not self._is_closed:
            wake.wait(pause_seconds)
            wake.clear()
            pause_seconds = LOOK_SECONDS
            if perf_counter() - self._asked_at < _QUICK_LOOP_SECONDS or not self._lock.acquire(blocking=False):
                continue
            try:
                if not self._is_closed:
                    self._in_loop_thread = False
                    self._poll(0)
                    pause_seconds = 0 if self._has_just_started else machine.pause_seconds(self._state)
            except Exception as error:
                self._raised = commands.Raise(error)
                return
            finally:
                self._in_loop_thread = True
                self._lock.release()
