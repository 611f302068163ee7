"""Fake worker processes, which behave as `memsafe._worker` does, and the fake dataset that they read."""

import itertools
from collections import Counter, deque
from dataclasses import dataclass
from typing import NamedTuple

from memsafe._base.text import KIB
from memsafe._core import events
from memsafe._core.estimate import NOTHING, Report
from memsafe._core.events import Exit, Outcome
from memsafe._core.model import Check, Restored
from memsafe._executors.base import Result
from memsafe._system.limits import ProcessUsage
from tests.simulation.scenario import FORKED_BYTES, SAMPLES_PER_BATCH, SPAWNED_BYTES, STALL_SECONDS

_LARGEST_IN_MESSAGE_BYTES = 32 * KIB
_FORK_SECONDS, _SPAWN_SECONDS, _EXIT_SECONDS, _TRIM_SECONDS, _ROUTINE_SECONDS = 0.003, 0.05, 0.004, 0.001, 5.0
_BARRIER_POLL_SECONDS = 0.01
_FOR_EVER = float("inf")


class Dataset:
    """Hands out a loader's faults, each as many times as the scenario says."""

    def __init__(self, machine, loader):
        self.machine, self.loader, self.has_met_jump = machine, loader, False
        self._struck, self._starts = Counter(), itertools.count()

    def strike(self, position, sample):
        fault = self.loader.faults.get(position)
        if not fault or fault.sample != sample or self._struck[position] >= fault.times:
            return None
        self._struck[position] += 1
        self.machine.injected[fault.kind] += 1
        return fault.kind

    def next_start(self):
        if trouble := self.loader.failed_starts.get(next(self._starts)):
            self.machine.injected["failed start"] += 1
        return trouble


class LaneState(NamedTuple):
    """`made` stands for the random state, which every batch moves."""

    lane: int
    can_seek: bool
    made: int = 0
    made_in_epoch: int = 0
    can_be_checked: bool = True

    def changes_of_batch(self):
        return {"made": self.made + 1, "made_in_epoch": self.made_in_epoch + 1}

    def updated(self, changes):
        return self._replace(**changes)

    def for_next_epoch(self):
        return self._replace(made_in_epoch=0)


@dataclass(eq=False)
class SharedBuffer:
    size_bytes: int
    touched_bytes: int = 0


class Batch:
    """What the loop gets. Its buffer is used again once the loop has let go of it."""

    def __init__(self, executor, job, buffer):
        self._executor, self.job, self._buffer = executor, job, buffer
        if buffer:
            executor.buffers.remove(buffer)
            executor.leased_buffers.append(buffer)

    def __del__(self):
        if self._buffer:
            self._executor.leased_buffers.remove(self._buffer)
            self._executor.buffers.append(self._buffer)
            self._executor.idle_buffers.append(self._buffer)


class FakeResult(Result):
    """Also records how its batch was made."""

    def __init__(self, executor, job, made_from, replaced=()):
        super().__init__()
        self._executor, self.job, self.made_from, self.replaced = executor, job, made_from, frozenset(replaced)
        self.error, self.buffer = "", None

    def open(self):
        self._settle()
        if self.error:
            raise ValueError(self.error)
        return Batch(self._executor, self.job, self.buffer)

    def discard(self):
        self._settle()
        if self.buffer:
            self._executor.idle_buffers.append(self.buffer)

    def _settle(self):
        assert self in self._executor.results, "a result was opened or discarded twice"
        self._executor.results.remove(self)


class Process:
    """Its life is a generator, which yields how long each piece of work takes and whether it computes meanwhile."""

    def __init__(self, executor, start):
        self.executor, self.machine, self.loader = executor, executor.machine, executor.loader
        self.id, self._init_lane = start.worker, start.init_lane
        self.inbox, self.outbox, self.lent = deque(), [], {}
        self.is_launched = self.is_alive = self.is_leaving = self.is_stopped = self.is_from_template = False
        self.exit = self.told_to_go_at = None
        self.kept_bytes = self.heap_bytes = self.made_buffer_bytes = 0
        self.sample, self.samples, self.progress, self.progress_at = None, 0, 0, self.machine.time
        self.is_hung = self.is_deadlocked = False
        """A hang and a deadlock both last for ever, but only a deadlock can be proved from outside."""
        self._life, self._is_idle, self._is_blocked, self._wakes = None, False, False, None
        self._cpu_seconds, self._computes_since, self._busy_since = 0.0, None, None
        self._state, self._epoch, self._batches, self._failed_batches = None, None, 0, 0
        self._checked_lanes, self._restored = set(), None
        self._last, self._routine_at = Report(NOTHING, 0, 0), self.machine.time + _ROUTINE_SECONDS

    @property
    def private_bytes(self):
        """A process that is killed as it allocates still runs to the end of that step."""
        return self.kept_bytes + self.heap_bytes + self.made_buffer_bytes if self.is_alive else 0

    @property
    def pid(self):
        return self.id

    @property
    def exitcode(self):
        return self.exit and -9 * (self.exit is Exit.KILLED)

    @property
    def is_stalled(self):
        is_long = self._busy_since and self.machine.time - self._busy_since >= STALL_SECONDS
        return bool(self.is_stopped or (is_long and self._computes_since is None))

    def launch(self, trouble):
        self.is_launched = self.is_alive = True
        self._life = self._live(trouble)
        self._go_on()

    def send(self, message):
        self.inbox.append(message)
        if self._is_idle:
            self._is_idle = False
            self.machine.after(self.machine.delayed(20e-6), self._go_on)

    def hang_up(self, kill):
        self.is_leaving, self.told_to_go_at = True, self.told_to_go_at or self.machine.time
        self.send(None)
        if not self.is_launched:
            self.exit = Exit.CRASHED
        elif kill:
            self.stop(_FOR_EVER)
            self.machine.after(self.machine.delayed(_EXIT_SECONDS), lambda: self.die(Exit.KILLED))

    def die(self, how):
        if self.is_alive:
            self.is_alive, self.exit = False, how
            self.kept_bytes = self.heap_bytes = self.made_buffer_bytes = 0

    def stop(self, seconds):
        def resume():
            self.is_stopped = False
            if self._is_blocked:
                self._is_blocked = False
                self._go_on()

        self._rest()
        self.is_stopped = True
        if seconds < _FOR_EVER:
            self.machine.after(seconds, resume)

    def activity(self, command):
        now, computes = self.machine.time, self._computes_since is not None
        shows_stack = self._busy_since and now - self._busy_since > STALL_SECONDS / 2 and not self.is_stopped
        shows_locks = self._wakes is not None and self.id in command.locks_of and not self.is_stopped
        return events.Activity(
            pid=self.pid,
            progress=self.progress,
            sample=self.sample,
            samples=self.samples,
            cpu_seconds=self._cpu_seconds + (now - self._computes_since if computes else 0),
            is_runnable=computes,
            private_bytes=self.private_bytes if command.with_size and not computes else 0,
            stack="in __getitem__\n" if shows_stack else "",
            lock_waits=next(self._wakes) if shows_locks else None,
        )

    def _advance(self):
        self.progress, self.progress_at = self.progress + 1, self.machine.time

    def _rest(self):
        if self._computes_since is not None:
            self._cpu_seconds += self.machine.time - self._computes_since
        self._computes_since = None

    def _go_on(self):
        self._rest()
        if self.is_stopped:
            self._is_blocked = True
        elif self.is_alive:
            seconds, computes = next(self._life, (_FOR_EVER, False))
            self._computes_since = self.machine.time if computes else None
            if seconds < _FOR_EVER:
                self.machine.after(seconds, self._go_on)

    def _live(self, trouble):
        machine, is_paused = self.machine, False
        self.kept_bytes = FORKED_BYTES if self.loader.forks else SPAWNED_BYTES
        start_seconds = _FORK_SECONDS if self.loader.forks else _SPAWN_SECONDS
        self.executor.on_allocation()
        if trouble:
            self.die(Exit.KILLED) if trouble == "kill" else self.stop(_FOR_EVER)
        yield machine.delayed(start_seconds), True
        report = None if self.loader.forks else self._report()
        self.outbox.append(events.Ready(worker=self.id, report=report, start_seconds=start_seconds))
        if self._init_lane is not None:
            yield from self._init(self._init_lane)
        while not self.is_leaving:
            if not self.inbox:
                self._is_idle = True
                yield _FOR_EVER, False
            elif (message := self.inbox.popleft()) == "resume":
                is_paused = False
            elif message == "trim":
                yield machine.delayed(_TRIM_SECONDS), True
                self.outbox.append(events.Measured(worker=self.id, report=self._report()))
            elif not is_paused:
                self._busy_since = machine.time
                reply = yield from self._make(message)
                self._busy_since, is_paused = None, reply.paused
                self.outbox.append(reply)
        yield machine.delayed(_EXIT_SECONDS), True
        self.die(Exit.CRASHED)

    def _init(self, lane):
        """Run `worker_init_fn`. A barrier stays open once every lane has come to it."""
        lanes = self.executor.initialized_lanes
        lanes.add(lane)
        while self.loader.worker_init == "barrier" and len(lanes) < self.loader.lanes:
            yield _BARRIER_POLL_SECONDS, False

    def _make(self, request):
        loader, machine, job = self.loader, self.machine, request.job
        cost, seconds = loader.cost_at(job.position), machine.delayed(loader.batch_seconds)
        if self._needs_new_worker(request):
            return events.Finished(worker=self.id, task=request.task, outcome=Outcome.NEEDS_NEW_WORKER, paused=True)
        has_checked = yield from self._prepare(request)
        state = self._state
        self.executor.dataset.has_met_jump |= job.position in loader.jump_at
        reply = events.Finished(worker=self.id, task=request.task, outcome=Outcome.OK, restored=self._restored)
        if has_checked:
            reply.outcome = Outcome.CHECKED
        elif loader.shards and state.made_in_epoch >= loader.shards[job.lane]:
            reply.outcome = Outcome.EXHAUSTED
        else:
            reply.result = FakeResult(self.executor, job, state, request.bad_samples or ())
            leaks = job.position not in loader.faults or loader.faults[job.position].leaks
            kept_bytes = leaks * cost.leak_bytes + (0 if self._batches else loader.scratch_bytes)
            self.kept_bytes += kept_bytes  # All at once, which is the worst case.
            self.heap_bytes = max(self.heap_bytes, self._cost(request).working_bytes)
            self.executor.on_allocation()
            yield from self._read_samples(request, reply, seconds, kept_bytes)
            if state:
                reply.state_changes = state.changes_of_batch()
                self._state = state.updated(reply.state_changes)
            if reply.outcome is Outcome.OK:
                self._pack(request, reply, self._cost(request).batch_bytes)
                reply.suits_caller = loader.suits_caller if request.checks_caller else None
            else:
                reply.result.error = reply.outcome.name
        self._batches += 1
        self._failed_batches += reply.outcome not in (Outcome.OK, Outcome.CHECKED)
        reply.timing = None if has_checked else (seconds, 0.95 * seconds * loader.waits)
        is_outsized, before = reply.size_bytes > request.batch_bytes, self._last
        is_due = not request.ceiling_bytes or self.private_bytes - self.made_buffer_bytes > request.ceiling_bytes
        if is_outsized or is_due or machine.time > self._routine_at:
            yield machine.delayed(_TRIM_SECONDS), True
            report = reply.report = self._report()
            kept_bytes, batches = report.usage.private_bytes, max(1, report.whole_batches - before.whole_batches)
            gain_bytes = (kept_bytes - before.usage.private_bytes) // batches
            reply.paused = is_outsized or kept_bytes + report.working_bytes + gain_bytes > request.ceiling_bytes
        reply.paused = reply.paused or has_checked
        return reply

    def _cost(self, request):
        """A jump is the first sample's doing."""
        return self.loader.cost if 0 in (request.bad_samples or ()) else self.loader.cost_at(request.job.position)

    def _needs_new_worker(self, request):
        """A lane's first batch cannot be checked, and hidden state is reached only by a replay in a new worker."""
        if not request.state or self.loader.shards or (request.check is Check.PASSED and request.state.made):
            return False
        if not request.state.made or request.check is not Check.LAST_BATCH:
            return self._batches > 0
        return self.loader.has_hidden_state and request.state.made > 1

    def _prepare(self, request):
        loader, job, has_checked = self.loader, request.job, False
        yield from self._init(request.lane)
        if request.state:
            self._state = request.state
            if loader.shards and not loader.can_seek and self._epoch is None:
                for _ in range(request.state.made_in_epoch):  # Replay.
                    self._advance()
                    self.kept_bytes += loader.cost.leak_bytes
                    self.heap_bytes = loader.cost.working_bytes
                    self.executor.on_allocation()
                    yield loader.batch_seconds, not loader.waits
            elif not loader.shards and request.state.made and request.check is not Check.PASSED:
                if request.lane not in self._checked_lanes:  # The check makes one batch more.
                    has_checked = True
                    self._advance()
                    self.kept_bytes += loader.cost.leak_bytes + (0 if self._batches else loader.scratch_bytes)
                    self.heap_bytes = max(self.heap_bytes, loader.cost.working_bytes)
                    self.executor.on_allocation()
                    yield loader.batch_seconds, not loader.waits
                if request.state.made > 1:
                    self._checked_lanes.add(request.lane)
                    self._restored = None if loader.has_hidden_state else Restored.CARRIED
        elif self._state and job.epoch.number != self._epoch:
            self._state = self._state.for_next_epoch()
        self._epoch = job.epoch.number
        if loader.shards and not self._state.made_in_epoch:
            self.outbox.append(events.Advanced(worker=self.id, state_changes={"can_be_checked": True}))
        return has_checked

    def _read_samples(self, request, reply, seconds, kept_bytes):
        loader, cost = self.loader, self._cost(request)
        guesses = loader.estimates_early and not request.ceiling_bytes and not request.sample_limit_bytes
        is_eventful = guesses or request.job.position in loader.faults
        self.sample, self.samples = 0, 1
        self._advance()
        if loader.holds_lock_at_fork:
            self.machine.injected["fork deadlock"] += 1
            yield from self._suffer("deadlock", reply)
        if request.sample_limit_bytes and sum(cost) - sum(loader.cost) > request.sample_limit_bytes:
            reply.outcome, reply.sample = Outcome.OUT_OF_MEMORY, 0
        elif not is_eventful:
            yield seconds, not loader.waits
        for self.sample in range(SAMPLES_PER_BATCH if is_eventful else 0):
            if reply.outcome is not Outcome.OK:
                break
            self._advance()
            yield seconds / SAMPLES_PER_BATCH, not loader.waits
            if self.sample not in reply.result.replaced:
                yield from self._suffer(self.executor.dataset.strike(request.job.position, self.sample), reply)
            if guesses and self.sample == 1:
                early = events.EarlyEstimate(
                    working_bytes=kept_bytes + max(cost.working_bytes, cost.batch_bytes),
                    batch_bytes=cost.batch_bytes,
                    seconds=seconds / 2,
                    waited_seconds=0.95 * seconds / 2 * loader.waits,
                )
                self.outbox.append(early)
        self.sample, self.samples = None, 0
        self._advance()

    def _suffer(self, kind, reply):
        if kind in ("kill", "stop", "pause"):
            self._signal_any_worker(kind)
            yield 0, False
        elif kind == "crash":
            self.die(Exit.CRASHED)
            yield _FOR_EVER, False
        elif kind == "sleep":
            yield 1.5 * STALL_SECONDS, False
        elif kind in ("hang", "livelock", "deadlock"):
            self.is_hung, self.is_deadlocked = kind != "deadlock", kind == "deadlock"
            self._wakes = {"livelock": itertools.count(), "deadlock": itertools.repeat(0)}.get(kind)
            yield _FOR_EVER, False
        elif kind == "allocation":
            reply.outcome, reply.sample = Outcome.OUT_OF_MEMORY, self.sample
        elif kind == "raise" and self.loader.replaces_samples:
            reply.result.replaced |= {self.sample}
        elif kind == "raise":
            reply.outcome = Outcome.RAISED

    def _signal_any_worker(self, kind):
        """The worker may be idle, starting, trimming or leaving."""
        target = self.machine.rng.choice([worker for worker in self.executor.workers.values() if worker.is_alive])
        if kind == "kill":
            target.die(Exit.KILLED)
        else:
            target.stop(_FOR_EVER if kind == "stop" else self.machine.rng.uniform(0, 1.5 * STALL_SECONDS))

    def _pack(self, request, reply, size_bytes):
        reply.size_bytes = size_bytes
        if size_bytes > _LARGEST_IN_MESSAGE_BYTES:
            buffer = self.lent.get(request.task)
            if not buffer or buffer.size_bytes < size_bytes:
                buffer = SharedBuffer(size_bytes)
                self.made_buffer_bytes += size_bytes
            buffer.touched_bytes = max(buffer.touched_bytes, size_bytes)
            reply.result.buffer, reply.buffer_bytes = buffer, size_bytes
            self.executor.on_allocation()

    def _report(self):
        usage = ProcessUsage(self.kept_bytes, self.kept_bytes)
        self._last = Report(usage, self.heap_bytes, self._batches, failed_batches=self._failed_batches)
        self.heap_bytes, self._routine_at = 0, self.machine.time + _ROUTINE_SECONDS
        return self._last


class RemoteProcess(Process):
    """A worker on another machine. Whatever it allocates there, every size that it reports is zero."""

    private_bytes = 0

    def _pack(self, request, reply, size_bytes):
        pass

    def _report(self):
        self._last = super()._report()._replace(usage=NOTHING, working_bytes=0)
        return self._last
