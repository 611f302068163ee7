"""The user's training loop, and a thin copy of `IteratorWithWorkers` that feeds it from the real `Pool`."""

import functools
import itertools
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from memsafe._base.text import GIB, MIB
from memsafe._core import machine as core
from memsafe._core.commands import LoadInCaller
from memsafe._core.estimate import UsageEstimate, expected_worker
from memsafe._core.model import PoolConfig, Request
from memsafe._core.tuner import MAX_WORKERS, Tuner
from memsafe._lanes.jobs import EpochInfo, Job
from memsafe._loader.config import _on_ray
from memsafe._runtime.driver import Delivery, Pool
from memsafe._runtime.reporter import Reporter
from memsafe._sampling.schedule import Lane, Schedule
from memsafe._system.limits import ProcessUsage
from tests.simulation import checks
from tests.simulation.executor import FakeExecutor, RemoteExecutor
from tests.simulation.machine import MOMENT_SECONDS, FakeMachine, FakeStages
from tests.simulation.scenario import REMOTE_CPUS, SAMPLES_PER_BATCH, STALL_SECONDS, generate
from tests.simulation.workers import Dataset, FakeResult, LaneState

_AUTO_WINDOW_BATCHES = 16
_TRACE_STEPS = 40
_MOST_INTERRUPTS = 30  # As in stock, `timeout` starts again each time that the loop asks.


class HandlerError(Exception):
    """What the user's signal handler raises. The loop catches it, and asks again."""


class GaveUpError(Exception):
    """The user has read the warning about a hang, and ends the epoch."""


def read_config(loader, scenario, loader_id=0):
    is_auto, parent = loader.workers == "auto", ProcessUsage(170 * MIB, 300 * MIB)
    sharing = {"may_restart": loader.may_share, "may_share": loader.may_share}
    config = PoolConfig(
        request=Request(loader.lanes, loader.prefetch_factor, loader.pins, loader.persistent, **sharing),
        lanes=MAX_WORKERS if is_auto else loader.workers,
        loader_id=loader_id,
        budget_bytes=loader.budget_bytes,
        by_position=is_auto,
        in_order=loader.in_order,
        may_replace=not loader.exact,
        has_worker_init=bool(loader.worker_init),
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
    return replace(_on_ray(config, {}, starting=False), cpus=REMOTE_CPUS) if loader.is_remote else config


class Loop:
    """Iterates over one loader, and records what came of it."""

    def __init__(self, machine, loader, name):
        self.machine, self.loader, self.name, self.dataset = machine, loader, name, Dataset(machine, loader)
        self.config = config = read_config(loader, machine.scenario, id(self))
        self.estimate, self.reporter = UsageEstimate(), Reporter()
        options = loader.worker_init, loader.timeout_seconds, loader.sample_timeout_seconds, loader.replaces_samples
        self.needs_worker = any(options)
        self.tuner = None
        if config.by_position:
            self.tuner = Tuner(config.cpus, config.forks, False if self.needs_worker else None)
        self.batches, self.errors, self.warnings = [], [], self.reporter.pending_warnings
        self.places = []
        """Where each batch was made: "pool" or "caller"."""
        self.peak_bytes, self.peak_share, self.is_waiting = 0, 0.0, False
        self.checks = self._pool = self._schedule = self._batch = None
        self._facts = EpochInfo(0, 0, None, iterable=bool(loader.shards), batched=True)
        self._caller_must_finish = False

    @property
    def stall_warnings(self):
        return [text for text in self.warnings if "on one batch" in text]

    def epoch(self, limit=None):
        """Yield after each batch. An error of the pool's ends the epoch, and the next starts afresh."""
        try:
            yield from itertools.islice(self._batches(), limit)
        except (RuntimeError, MemoryError, GaveUpError) as error:
            if not isinstance(error, GaveUpError):
                checks.error(self, error)
            self.errors.append(error)
            self._close_pool()
        if not self.loader.persistent:
            self._close_pool()
        checks.nothing_to_report(self)

    def _batches(self):
        schedule, made = self._start_epoch(), 0
        while schedule.pending:
            delivery = self._take_from_pool() if self._pool else self._make_in_caller()
            if delivery is None:
                continue
            draws = schedule.hand_over(delivery.job.position, delivery.state_after, delivery.result is not None)
            draw = schedule.draw() if draws else None
            if self._pool:
                had_workers = bool(self.checks.state.workers.active)
                self._pool.confirm(draw and self._job(draw), schedule.exhausted)
                self.checks.persistence(had_workers)
            if delivery.result:
                self._batch, made = delivery.batch, made + 1  # The loop lets go of a batch only once it has the next.
                self.batches.append(delivery.result)
                self.places.append("pool" if self._pool else "caller")
                yield
        assert made == (sum(self.loader.shards) if self.loader.shards else self.loader.batches), "a batch is missing"

    def _start_epoch(self):
        loader, tuner = self.loader, self.tuner
        lanes = [Lane(lane, LaneState(lane, loader.can_seek or not loader.shards)) for lane in range(loader.lanes)]
        if self._pool:
            lanes = [lane.for_next_epoch() for lane in self._finish_epoch()]
        window = _AUTO_WINDOW_BATCHES if tuner else loader.prefetch_factor * loader.lanes
        schedule = self._schedule = Schedule(lanes, window, loader.in_order)
        positions = itertools.count() if loader.shards else range(loader.batches)
        schedule.indices = ([*range(at * SAMPLES_PER_BATCH, (at + 1) * SAMPLES_PER_BATCH)] for at in positions)
        schedule.fill()
        self._facts, self._caller_must_finish = self._facts._replace(number=self._facts.number + 1), False
        if tuner:
            tuner.start_epoch()
            if not self._pool:
                tuner.settle_on(tuner.propose(loader.batches, 0))
        if self._pool or not tuner or tuner.workers:
            self._start_pool()
        return schedule

    def _start_pool(self):
        schedule = self._schedule
        if not self._pool:
            executor = (RemoteExecutor if self.loader.is_remote else FakeExecutor)(self.machine, self.dataset)
            self.checks = checks.PoolChecks(self, executor)
            self._pool = Pool(
                executor=self.checks.checked_executor(),
                machine=self.machine,
                config=self.config,
                estimate=self.estimate,
                tuner=self.tuner,
                reporter=self.reporter,
                stages=FakeStages(),
            )
            self.checks.state = self._pool._state
            self.reporter.start(self.checks.state.memory.decision.plan, self.loader.lanes)
        batches_to_come = self.tuner and self.loader.batches - next(iter(schedule.pending), 0)
        self._pool.start_epoch([lane.delivered for lane in schedule.lanes], (), batches_to_come)
        self._pool.add([*map(self._job, schedule.pending.values())])

    def _take_from_pool(self):
        while_waiting, answer = functools.partial(self._while_waiting, self.machine.time), None
        while answer is None:
            self.is_waiting = True
            try:
                answer = self._pool.take(while_waiting)
            except HandlerError:
                assert self._pool.is_usable, "an exception from a signal handler cost the loop its pool"
            self.is_waiting = False
            if answer is None:
                self.machine.sleep(self.machine.scenario.step_seconds)
        if isinstance(answer, LoadInCaller):
            checks.load_in_caller(self, answer)
            self._caller_must_finish = answer.for_whole_epoch
            self._close_pool()
            return None
        checks.batch(self, answer, self._schedule)
        return answer

    def _while_waiting(self, since):
        machine = self.machine
        machine.sleep(MOMENT_SECONDS)
        if self.checks.may_give_up(machine.time - since):
            machine.injected["endless wait"] += 1
            raise GaveUpError
        chance = machine.scenario.interrupts
        if chance and machine.injected["interrupt"] < _MOST_INTERRUPTS and machine.rng.random() < chance:
            machine.injected["interrupt"] += 1
            raise HandlerError

    def _make_in_caller(self):
        """No fault strikes here: a crash would be the end of the program, as with `num_workers=0`."""
        loader, tuner = self.loader, None if self._caller_must_finish else self.tuner
        if tuner and tuner.workers:
            self._start_pool()
            return None
        job = self._job(next(iter(self._schedule.pending.values())))
        self.machine.sleep(seconds := self.machine.delayed(loader.batch_seconds))
        if tuner:
            tuner.record_batch(seconds, 0.95 * seconds * loader.waits, in_caller=True)
            if tuner.record_step(self.machine.scenario.step_seconds, self.machine.now()):
                tuner.settle_on(tuner.propose(loader.batches - job.position, 0))
        state = self._schedule.lanes[job.lane].delivered
        return Delivery(job, state.updated(state.changes_of_batch()), FakeResult(None, job, state))

    def _finish_epoch(self):
        self._pool.abandon_epoch()
        if self.tuner:  # What was still queued has been dropped, so later batches do not wait for it.
            kept = {task.job.position for task in self.checks.state.tasks.pending}
            self._schedule.pending = {at: draw for at, draw in self._schedule.pending.items() if at in kept}
        while self._pool and self._pool.has_batches:
            if delivery := self._take_from_pool():
                self._schedule.hand_over(delivery.job.position, delivery.state_after, delivery.result is not None)
                self._pool.confirm(None, sampler_ended=False)
        return self._schedule.lanes

    def _job(self, draw):
        return Job(*draw, self._facts)

    def _close_pool(self):
        pool, self._pool, self.is_waiting = self._pool, None, False
        if pool:
            assert not pool._raised, f"the background thread failed: {pool._raised}"
            pool.close()
            self.checks.worker_init()


class Run(NamedTuple):
    machine: FakeMachine
    train: Loop
    validation: Loop | None
    trace: list
    """Each step of the core: the time, the loader's name, the event and the commands."""


def simulate(seed, scenario=None, trace_steps=_TRACE_STEPS):
    """Raise `AssertionError`, with the seed and the last steps, if a check fails or the engine does."""
    replay = "" if scenario else f"; replay it with `python -m tests.simulation --seed {seed}`"
    machine = FakeMachine(scenario := scenario or generate(seed), seed)
    validation = scenario.validation and Loop(machine, scenario.validation, "validation")
    run = Run(machine, Loop(machine, scenario.train, "train"), validation, [])

    def traced_step(state, event, step=core.step):
        loop = run.train if state.config is run.train.config else validation
        run.trace.append((machine.time, loop.name, event, emitted := []))
        emitted += step(state, event)
        loop.checks.after_step(emitted)
        return emitted

    try:
        with mock.patch.object(core, "step", traced_step):
            _train(run, scenario)
    except Exception as error:
        steps = [step for step in run.trace if step[3] or type(step[2]).__name__ != "Tick"][-trace_steps:]
        trace = "\n".join(f"{now:.4f} {name} {event} -> {emitted}" for now, name, event, emitted in steps)
        raise AssertionError(f"seed {seed}: {error!r}{replay}\n{scenario}\n{trace}") from error
    return run


def _train(run, scenario):
    machine, train, validation, _ = run

    def validate():
        for _ in validation.epoch() if validation else ():
            machine.sleep(scenario.step_seconds)

    for at, seconds in scenario.suspensions.items():
        machine.after(at, functools.partial(machine.suspend, seconds))
    for _ in range(scenario.epochs):
        for number, _ in enumerate(train.epoch(scenario.break_after), 1):
            if len(train.batches) in scenario.neighbour:
                machine.neighbour_bytes = scenario.neighbour[len(train.batches)]
                machine.injected["neighbour"] += 1
                machine.enforce_limit()
            machine.sleep(machine.delayed(scenario.step_seconds))
            if number == scenario.validates_at:
                validate()
        if scenario.validates_at is None:
            validate()
