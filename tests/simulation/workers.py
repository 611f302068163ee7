"""Fake worker processes, after `memsafe._worker`, and their executor, after `memsafe._executors.local.executor`."""

from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from memsafe._base.text import KIB, MIB
from memsafe._core import events
from memsafe._core.estimate import NOTHING, Report
from memsafe._core.events import Exit, Outcome
from memsafe._core.workers import INLINE
from memsafe._system.limits import ProcessUsage
from tests.simulation.scenario import FORKED_BYTES, SAMPLES_PER_BATCH, SPAWNED_BYTES, STALL_SECONDS

TEMPLATE_BYTES = MIB
_LARGEST_IN_MESSAGE_BYTES = 32 * KIB
_FORK_SECONDS, _SPAWN_SECONDS, _EXIT_SECONDS, _TRIM_SECONDS, _ROUTINE_SECONDS = 0.003, 0.05, 0.004, 0.001, 5.0
_FOR_EVER = float("inf")


class Job(NamedTuple):
    position: int
    lane: int
    epoch: int

    def describe(self, sample=None):
        return f"batch {self.position}" + ("" if sample is None else f", sample {sample}")


class LaneState(NamedTuple):
    """`made` stands for the random state, which every batch moves."""

    lane: int
    can_seek: bool
    made: int = 0
    made_in_epoch: int = 0
    can_be_checked: bool = True

    def updated(self, changes):
        return self._replace(**changes)

    def for_next_epoch(self):
        return self._replace(made_in_epoch=0)


@dataclass(eq=False)
class Slab:
    size_bytes: int
    touched_bytes: int = 0


@dataclass(eq=False)
class Result:
    job: Job
    made_from: LaneState | None
    error: str = ""
    replaced: frozenset = frozenset()
    slab: Slab | None = None


class Process:
    """Its life is a generator, which yields how long each piece of work takes."""

    def __init__(self, executor, worker, is_spawned):
        self.executor, self.machine, self.loader = executor, executor.machine, executor.loader
        self.worker, self.is_spawned = worker, is_spawned
        self.inbox, self.outbox, self.lent = deque(), [], {}
        self.is_launched = self.is_alive = self.is_leaving = self.is_stopped = self.is_from_template = False
        self.exit = None
        self.kept_bytes = self.heap_bytes = self.made_slab_bytes = 0
        self.sample, self.samples, self.progress = None, 0, 0
        self._life, self._is_idle, self._is_blocked = None, False, False
        self._cpu_seconds, self._computes_since, self._busy_since = 0.0, None, None
        self._waits_on_lock = False
        self._state, self._epoch, self._batches, self._failed_batches = None, None, 0, 0
        self._last, self._routine_at = Report(NOTHING, 0, 0), self.machine.now + _ROUTINE_SECONDS

    @property
    def private_bytes(self):
        return self.kept_bytes + self.heap_bytes + self.made_slab_bytes

    @property
    def is_stalled(self):
        is_long = self._busy_since and self.machine.now - self._busy_since >= STALL_SECONDS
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

    def hang_up(self):
        self.is_leaving = True
        self.send(None)

    def die(self, how):
        if self.is_alive:
            self.is_alive, self.exit = False, how
            self.kept_bytes = self.heap_bytes = self.made_slab_bytes = 0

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
        now, computes = self.machine.now, self._computes_since is not None
        shows_stack = self._busy_since and now - self._busy_since > STALL_SECONDS / 2 and not self.is_stopped
        is_locked = self._waits_on_lock and self.worker in command.stacks_of
        return events.Activity(
            pid=self.worker,
            progress=self.progress,
            sample=self.sample,
            samples=self.samples,
            cpu_seconds=self._cpu_seconds + (now - self._computes_since if computes else 0),
            is_runnable=computes,
            private_bytes=self.private_bytes if command.with_size and not computes else 0,
            stack="in __getitem__\n" if shows_stack else "",
            waits_on_lock=is_locked,
            is_deadlocked=is_locked,
        )

    def _rest(self):
        if self._computes_since is not None:
            self._cpu_seconds += self.machine.now - self._computes_since
        self._computes_since = None

    def _go_on(self):
        self._rest()
        if self.is_stopped:
            self._is_blocked = True
        elif self.is_alive:
            seconds, computes = next(self._life, (_FOR_EVER, False))
            self._computes_since = self.machine.now if computes else None
            if seconds < _FOR_EVER:
                self.machine.after(seconds, self._go_on)

    def _live(self, trouble):
        machine, is_paused = self.machine, False
        self.kept_bytes = SPAWNED_BYTES if self.is_spawned else FORKED_BYTES
        start_seconds = _SPAWN_SECONDS if self.is_spawned else _FORK_SECONDS
        self.executor.check_memory()
        if trouble:
            self.die(Exit.KILLED) if trouble == "kill" else self.stop(_FOR_EVER)
        yield machine.delayed(start_seconds), True
        report = self._report() if self.is_spawned else None
        self.outbox.append(events.Ready(worker=self.worker, report=report, start_seconds=start_seconds))
        while not self.is_leaving:
            if not self.inbox:
                self._is_idle = True
                yield _FOR_EVER, False
            elif (message := self.inbox.popleft()) == "resume":
                is_paused = False
            elif message == "trim":
                yield machine.delayed(_TRIM_SECONDS), True
                self.outbox.append(events.Measured(worker=self.worker, report=self._report()))
            elif not is_paused:
                self._busy_since = machine.now
                reply = yield from self._make(message)
                self._busy_since, is_paused = None, reply.paused
                self.outbox.append(reply)
        yield machine.delayed(_EXIT_SECONDS), True
        self.die(Exit.CRASHED)

    def _make(self, request):
        loader, machine, job = self.loader, self.machine, request.job
        cost, seconds = loader.cost_at(job.position), machine.delayed(loader.batch_seconds)
        yield from self._prepare(request)
        state = self._state
        self.executor.dataset.has_met_jump |= job.position in loader.jump_at
        reply = events.Finished(worker=self.worker, task=request.task, outcome=Outcome.OK)
        if loader.shards and state.made_in_epoch >= loader.shards[job.lane]:
            reply.outcome = Outcome.EXHAUSTED
        else:
            reply.result = Result(job, state, replaced=frozenset(request.bad_samples or ()))
            leaks = job.position not in loader.faults or loader.faults[job.position].leaks
            kept_bytes = leaks * cost.leak_bytes + (0 if self._batches else loader.scratch_bytes)
            self.kept_bytes += kept_bytes  # All at once, which is the worst case.
            self.heap_bytes = max(self.heap_bytes, self._cost(request).working_bytes)
            self.executor.check_memory()
            yield from self._read_samples(request, reply, seconds, kept_bytes)
            if state:
                reply.state_changes = {"made": state.made + 1, "made_in_epoch": state.made_in_epoch + 1}
                self._state = state.updated(reply.state_changes)
            if reply.outcome is Outcome.OK:
                self._pack(request, reply, self._cost(request).batch_bytes)
            else:
                reply.result.error = reply.outcome.name
        self._batches += 1
        self._failed_batches += reply.outcome is not Outcome.OK
        reply.timing = seconds, 0.95 * seconds * loader.waits
        is_outsized = reply.size_bytes > request.batch_bytes
        if is_outsized or self.kept_bytes + self.heap_bytes > request.ceiling_bytes or machine.now > self._routine_at:
            before = self._last
            yield machine.delayed(_TRIM_SECONDS), True
            report = reply.report = self._report()
            batches = max(1, report.whole_batches - before.whole_batches)
            gain_bytes = (self.kept_bytes - before.usage.private_bytes) // batches
            reply.paused = is_outsized or self.kept_bytes + report.working_bytes + gain_bytes > request.ceiling_bytes
        return reply

    def _cost(self, request):
        """A jump is the first sample's doing."""
        return self.loader.cost if 0 in (request.bad_samples or ()) else self.loader.cost_at(request.job.position)

    def _prepare(self, request):
        loader, job = self.loader, request.job
        if request.state:
            self._state = request.state
            if loader.shards and not loader.can_seek and self._epoch is None:
                for _ in range(request.state.made_in_epoch):  # Replay.
                    self.progress += 1
                    self.kept_bytes += loader.cost.leak_bytes
                    self.heap_bytes = loader.cost.working_bytes
                    self.executor.check_memory()
                    yield loader.batch_seconds, not loader.waits
        elif self._state and job.epoch != self._epoch:
            self._state = self._state.for_next_epoch()
        self._epoch = job.epoch
        if loader.shards and not self._state.made_in_epoch:
            self.outbox.append(events.Advanced(worker=self.worker, state_changes={"can_be_checked": True}))

    def _read_samples(self, request, reply, seconds, kept_bytes):
        loader, cost = self.loader, self._cost(request)
        guesses = loader.estimates_early and not request.ceiling_bytes and not request.sample_limit_bytes
        is_eventful = guesses or request.job.position in loader.faults
        self.sample, self.samples = 0, 1
        self.progress += 1
        if loader.holds_lock_at_fork and not self.is_spawned:
            self._waits_on_lock = True
            self.machine.injected["fork deadlock"] += 1
            yield _FOR_EVER, False
        if request.sample_limit_bytes and sum(cost) - sum(loader.cost) > request.sample_limit_bytes:
            reply.outcome, reply.sample = Outcome.OUT_OF_MEMORY, 0
        elif not is_eventful:
            yield seconds, not loader.waits
        for self.sample in range(SAMPLES_PER_BATCH if is_eventful else 0):
            if reply.outcome is not Outcome.OK:
                break
            self.progress += 1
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
        self.progress += 1

    def _suffer(self, kind, reply):
        if kind in ("kill", "stop", "pause"):
            self.executor.signal_any(kind)
            yield 0, False
        elif kind == "crash":
            self.die(Exit.CRASHED)
            yield _FOR_EVER, False
        elif kind in ("hang", "sleep"):
            yield _FOR_EVER if kind == "hang" else 1.5 * STALL_SECONDS, False
        elif kind == "allocation":
            reply.outcome, reply.sample = Outcome.OUT_OF_MEMORY, self.sample
        elif kind == "raise" and self.loader.replaces_samples:
            reply.result.replaced |= {self.sample}
        elif kind == "raise":
            reply.outcome = Outcome.RAISED

    def _pack(self, request, reply, size_bytes):
        reply.size_bytes = size_bytes
        if size_bytes > _LARGEST_IN_MESSAGE_BYTES:
            slab = self.lent.get(request.task)
            if not slab or slab.size_bytes < size_bytes:
                slab = Slab(size_bytes)
                self.made_slab_bytes += size_bytes
            slab.touched_bytes = max(slab.touched_bytes, size_bytes)
            reply.result.slab, reply.slab_bytes = slab, size_bytes
            self.executor.check_memory()

    def _report(self):
        usage = ProcessUsage(self.kept_bytes, self.kept_bytes)
        self._last = Report(usage, self.heap_bytes, self._batches, failed_batches=self._failed_batches)
        self.heap_bytes, self._routine_at = 0, self.machine.now + _ROUTINE_SECONDS
        return self._last


class Executor:
    def __init__(self, machine, dataset, check_memory):
        self.machine, self.dataset, self.loader, self.check_memory = machine, dataset, dataset.loader, check_memory
        self.processes, self.has_template, self._keeps_template = {}, False, False
        self.slabs, self.idle_slabs = [], []
        """Those that the loop has no view of, and the idle ones among them."""
        self.leased_slabs = deque()
        self.inline_requests, self._inline_bytes = [], 100 * MIB
        self._events = []

    @property
    def slab_bytes(self):
        return sum(slab.touched_bytes for slab in self.slabs)

    @property
    def held_bytes(self):
        workers_bytes = sum(process.private_bytes for process in self.processes.values())
        return workers_bytes + self.slab_bytes + self.has_template * TEMPLATE_BYTES

    @property
    def descriptors(self):
        return 3 + 3 * len(self.processes) + 2 * (len(self.slabs) + len(self.leased_slabs))

    @property
    def template_workers(self):
        return [worker for worker, process in self.processes.items() if process.is_from_template]

    def keep_template(self, keep):
        self._keeps_template = keep
        self.has_template = (keep and self.loader.forks) or bool(self.template_workers)

    def has_news(self):
        return self._events or any(p.exit or (p.outbox and not p.is_leaving) for p in self.processes.values())

    def start(self, command, may_fork):
        self.processes[command.worker] = Process(self, command.worker, command.spawn or not self.loader.forks)
        if may_fork or (self.has_template and not command.spawn):
            self._launch(self.processes[command.worker])

    def launch_deferred(self):
        for process in [each for each in self.processes.values() if not (each.is_launched or each.is_leaving)]:
            self._launch(process)

    def submit(self, request):
        if request.worker == INLINE:
            self.inline_requests.append(request)
        elif process := self.processes.get(request.worker):
            assert not process.is_leaving, "a request went to a worker that was told to go"
            if request.slab_bytes:
                process.lent[request.task] = self._lend(request.slab_bytes)
            process.send(request)

    def cancel(self, worker):
        if process := self.processes.get(worker):
            self._take_back_slabs(process)
            process.send("resume")

    def trim(self, worker):
        if process := self.processes.get(worker):
            process.send("trim")

    def stop(self, worker, kill):
        if process := self.processes.get(worker):
            process.hang_up()
            if not process.is_launched:
                process.exit = Exit.CRASHED
            elif kill:
                process.stop(_FOR_EVER)
                self.machine.after(self.machine.delayed(_EXIT_SECONDS), lambda: process.die(Exit.KILLED))

    def probe(self, command):
        found = filter(None, map(self.processes.get, command.workers))
        return events.Probed({p.worker: p.activity(command) for p in found if p.is_launched and not p.is_leaving})

    def signal_any(self, kind):
        """The victim may be idle, starting, trimming or leaving."""
        victim = self.machine.rng.choice([process for process in self.processes.values() if process.is_alive])
        if kind == "kill":
            victim.die(Exit.KILLED)
        else:
            victim.stop(_FOR_EVER if kind == "stop" else self.machine.rng.uniform(0, 1.5 * STALL_SECONDS))

    def poll(self):
        ready = [p for p in self.processes.values() if p.exit or (p.outbox and not p.is_leaving)]
        self.machine.rng.shuffle(ready)
        for process in ready:
            said, process.outbox = [] if process.is_leaving else process.outbox, []
            for event in said:
                if type(event) is events.Finished:
                    self._receive(process, event)
            self._events += said
            if process.exit:
                self._take_back_slabs(self.processes.pop(process.worker))
                died = events.Died(
                    worker=process.worker, how=process.exit, description="it died", sample=process.sample
                )
                self._events.append(died)
                self.keep_template(self._keeps_template)
        found, self._events = self._events, []
        return found

    def poll_inline(self):
        """Faults are left to workers: a crash here would be the end of the program, as with `num_workers=0`."""
        requests, self.inline_requests, loader = self.inline_requests, [], self.loader
        self.machine.sleep(len(requests) * loader.batch_seconds)
        finished = []
        for request in requests:
            state = None if loader.workers == "auto" else request.state
            result = Result(request.job, state, replaced=frozenset(request.bad_samples or ()))
            changes = state and {"made": state.made + 1, "made_in_epoch": state.made_in_epoch + 1}
            event = events.Finished(worker=INLINE, task=request.task, outcome=Outcome.OK, result=result)
            event.state_changes = changes
            finished.append(event)
        finished[0].timing = loader.batch_seconds, 0.95 * loader.batch_seconds * loader.waits
        finished[0].size_bytes = loader.cost.batch_bytes
        before_bytes = self._inline_bytes
        self._inline_bytes += len(requests) * loader.cost.leak_bytes
        return [*finished, events.InlineMeasured(before_bytes=before_bytes, after_bytes=self._inline_bytes)]

    def lease(self, slab):
        """The loop lets go of a batch only once it has the next."""
        while self.leased_slabs:
            self.slabs.append(self.leased_slabs[0])
            self.idle_slabs.append(self.leased_slabs.popleft())
        if slab:
            self.slabs.remove(slab)
            self.leased_slabs.append(slab)

    def shed_slabs(self, keep):
        while self.idle_slabs and len(self.slabs) > keep:
            self.slabs.remove(self.idle_slabs.pop(0))

    def close(self):
        for process in self.processes.values():
            process.die(Exit.KILLED)

    def _launch(self, process):
        trouble = self.dataset.next_start()
        if trouble == "refused" or self.machine.open_descriptors > self.machine.scenario.descriptors:
            self._take_back_slabs(self.processes.pop(process.worker))
            self._events.append(events.CannotStart(worker=process.worker, why="no room", error=OSError("no room")))
        else:
            process.is_from_template = self.has_template and not process.is_spawned
            process.launch(trouble)

    def _lend(self, needed_bytes):
        for slab in [slab for slab in self.idle_slabs if slab.size_bytes < needed_bytes]:
            self.idle_slabs.remove(slab)
            self.slabs.remove(slab)
        if self.idle_slabs:
            return self.idle_slabs.pop()
        self.slabs.append(Slab(needed_bytes))
        return self.slabs[-1]

    def _receive(self, process, event):
        lent, used = process.lent.pop(event.task, None), event.result and event.result.slab
        if used and used is not lent:
            process.made_slab_bytes = max(0, process.made_slab_bytes - used.size_bytes)
            self.slabs.append(used)
        if lent and lent is not used:
            self.idle_slabs.append(lent)

    def _take_back_slabs(self, process):
        self.idle_slabs += process.lent.values()
        process.lent.clear()
