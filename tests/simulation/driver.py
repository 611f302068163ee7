"""The fake driver, after `memsafe._runtime.driver`: the loop's thread and the background one take turns."""

from collections import deque

from memsafe._base.text import GIB, MIB
from memsafe._core import commands, events
from memsafe._core import machine as core
from memsafe._core.estimate import NOTHING, expected_worker
from memsafe._core.model import PoolConfig, Request
from memsafe._core.shares import Claim
from memsafe._core.stalls import LOOK_SECONDS
from memsafe._core.state import PoolState
from memsafe._core.tuner import MAX_WORKERS
from memsafe._system.limits import ProcessUsage
from tests.simulation import checks
from tests.simulation.scenario import STALL_SECONDS
from tests.simulation.workers import TEMPLATE_BYTES, Executor

_STEP_SECONDS, _QUICK_LOOP_SECONDS = 5e-6, 0.001


def read_config(loader, scenario, loader_id):
    is_auto, parent = loader.workers == "auto", ProcessUsage(170 * MIB, 300 * MIB)
    sharing = {"may_restart": loader.may_share, "may_share": loader.may_share}
    return PoolConfig(
        request=Request(loader.lanes, loader.prefetch_factor, loader.pins, loader.persistent, **sharing),
        lanes=MAX_WORKERS if is_auto else loader.workers,
        loader_id=loader_id,
        budget_bytes=loader.budget_bytes,
        by_position=is_auto,
        in_order=loader.in_order,
        may_replace=not loader.exact,
        may_back_up=not loader.exact,
        replaces_samples=loader.replaces_samples,
        timeout_seconds=loader.timeout_seconds,
        sample_timeout_seconds=loader.sample_timeout_seconds,
        stall_seconds=loader.timeout_seconds / 2 or STALL_SECONDS,
        forks=loader.forks,
        cpus=scenario.cpus,
        accelerator=loader.pins,
        ram_bytes=64 * GIB,
        max_batches=scenario.descriptors // 8,
        parent=parent,
        new_worker=expected_worker(loader.forks, False, parent),
    )


class Pool:
    def __init__(self, machine, dataset):
        self.machine, self.dataset, self.loader = machine, dataset, dataset.loader
        self.executor = Executor(machine, dataset, self._check_memory)
        self.claim, self.asked_for_memory = Claim(), None
        self.state = PoolState(dataset.config, dataset.estimate, dataset.tuner, machine.read_limits(self))
        self.results = set()
        """Those that the core has been given, and has neither delivered nor discarded."""
        self.most_processes, self.blind_leaks, self.blind_processes = 0, 0, set()
        """Kept by the check of the budget."""
        self.plan = self.delivery = self._raised = None
        self._events = deque()
        self._is_locked = self._has_just_started = self._has_thread = self._has_offered_template = False
        self._in_loop_thread, self._asked_at, self._wakes = True, 0.0, 0
        machine.pools.append(self)

    def start_epoch(self, states, jobs, batches_to_come):
        self._run(events.EpochStarted(now=self.machine.now, lane_states=states, batches_to_come=batches_to_come))
        self._poll(0)
        self._run(*self.executor.poll())
        if self.state.failure:
            raise self.state.failure
        self._run(*map(events.Drawn, jobs), events.Tick(self.machine.now))
        if not self._has_offered_template:
            self._has_offered_template = True
            self._run(events.TemplateOffered())

    def take(self):
        self._is_locked, self._asked_at = True, self.machine.now
        self._run(events.Wanted(self._asked_at))
        timeout_seconds = LOOK_SECONDS if core.is_waiting_for_worker(self.state) else 0.0
        while not (self.delivery or self._raised):
            checks.progress(self, self.machine.now - self._asked_at)
            self.executor.launch_deferred()
            self._poll(timeout_seconds)
            timeout_seconds = 0.0 if self._has_just_started else LOOK_SECONDS
        self._is_locked = False
        if not self.delivery:
            raise self._raised.error
        return self.delivery

    def confirm(self, next_job, sampler_ended):
        taken, self.delivery = events.Taken(self.delivery.job.lane, next_job, sampler_ended, self.machine.now), None
        had_workers = bool(self.state.workers.active)
        self._run(taken)
        checks.persistence(self, had_workers)
        if core.expects_news(self.state):
            self._poll(0)

    def abandon_epoch(self):
        self._run(events.EpochAbandoned())

    def close(self):
        self.executor.close()
        self.machine.pools.remove(self)

    def wake(self, seconds):
        def tick():
            if wakes != self._wakes or self not in self.machine.pools:
                return
            if self._is_locked or self.machine.now - self._asked_at < _QUICK_LOOP_SECONDS:
                self.wake(LOOK_SECONDS)
                return
            self._in_loop_thread = False
            self._poll(0)
            self._in_loop_thread = True
            self.wake(_STEP_SECONDS if self._has_just_started else core.pause_seconds(self.state))

        wakes = self._wakes = self._wakes + 1
        self.machine.after(seconds, tick)

    def _check_memory(self):
        checks.budget(self)
        self.machine.enforce_limit()

    def _poll(self, timeout_seconds):
        executor, self._has_just_started, happened = self.executor, False, []
        if executor.inline_requests:
            assert self._is_locked, "a batch was made in the caller's process while the loop was not waiting for one"
            happened = executor.poll_inline()
        elif self._is_locked:
            self.machine.sleep(timeout_seconds or _STEP_SECONDS, until=executor.has_news)
        happened += executor.poll()
        if self.asked_for_memory is not None and self.state.release_asked_for_memory is None:
            happened.append(events.ReleaseAsked(self.asked_for_memory))
        self._run(*happened, events.Tick(self.machine.now))

    def _run(self, *happened):
        queue, steps = self._events, 0
        queue.extend(happened)
        while queue:
            event, steps = queue.popleft(), steps + 1
            assert steps < len(happened) + 200, "the core and the driver answer each other without end"
            if type(event) is events.Finished and event.result:
                self.results.add(event.result)
            self.machine.trace.append((self.machine.now, self.dataset.name, event, emitted := []))
            emitted += core.step(self.state, event)
            for command in emitted:
                self._carry_out(command)
            checks.tables(self)
        checks.slabs(self)

    def _answer(self, event):
        self._events += event, events.Tick(self.machine.now)

    def _carry_out(self, command):
        executor = self.executor
        match command:
            case commands.Submit():
                executor.submit(command)
            case commands.Deliver():
                assert self._is_locked and not self.delivery, "a batch was delivered that the loop had not asked for"
                self.delivery = command
                slab = self._settle(command.result)
                if command.result and not command.result.error:
                    executor.lease(slab)
            case commands.ReadLimits():
                executor.shed_slabs(command.keep_slabs)
                reading = self.machine.read_limits(self)
                reading.slab_bytes, reading.slabs = (
                    executor.slab_bytes,
                    len(executor.slabs) + len(executor.leased_slabs),
                )
                reading.template = ProcessUsage(TEMPLATE_BYTES, 300 * MIB) if executor.has_template else NOTHING
                reading.template_workers = executor.template_workers
                self._answer(reading)
            case commands.Publish():
                self.claim = command.claim
            case commands.Discard():
                if slab := self._settle(command.result):
                    executor.idle_slabs.append(slab)
            case commands.Prepare():
                assert command.result in self.results
            case commands.Start():
                executor.start(command, may_fork=self._in_loop_thread)
                self._has_just_started = True
                if not self._has_thread:
                    self._has_thread = True
                    self.wake(0.005)
            case commands.Cancel():
                executor.cancel(command.worker)
            case commands.Trim():
                executor.trim(command.worker)
            case commands.Stop() | commands.Kill():
                executor.stop(command.worker, kill=type(command) is commands.Kill)
            case commands.Probe():
                self._answer(executor.probe(command))
            case commands.KeepTemplate():
                executor.keep_template(command.keep)
            case commands.AskOthersToRelease():
                for pool in self.machine.pools:
                    if pool is not self and pool.claim.can_release:
                        pool.asked_for_memory = bool(pool.asked_for_memory or command.needs_memory)
                        pool.wake(0)
            case commands.ConfirmRelease():
                self.asked_for_memory = None
            case commands.Raise():
                self._raised = command
            case commands.Log():
                self.dataset.restarts += command.is_restart
            case commands.Adopt():
                self.plan = command.plan
            case _:
                assert isinstance(command, commands.Warn), command

    def _settle(self, result):
        if result:
            assert result in self.results, "a result was delivered or discarded twice"
            self.results.remove(result)
        return result and result.slab
