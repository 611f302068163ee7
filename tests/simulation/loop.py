"""The user's training loop, and the iterator under it, after `memsafe._loader.with_workers`."""

import itertools
from collections import Counter
from typing import NamedTuple

from memsafe._core.estimate import UsageEstimate
from memsafe._core.tuner import Tuner
from memsafe._sampling.schedule import Lane, Schedule
from tests.simulation import checks
from tests.simulation.driver import Pool, read_config
from tests.simulation.machine import Machine
from tests.simulation.scenario import generate
from tests.simulation.workers import Job, LaneState

_AUTO_WINDOW_BATCHES = 16
_TRACE_STEPS = 40


class Dataset:
    """What lasts as long as a loader."""

    def __init__(self, machine, loader, name):
        self.machine, self.loader, self.name = machine, loader, name
        self.config, self.estimate, self.tuner = read_config(loader, machine.scenario, id(self)), UsageEstimate(), None
        if loader.workers == "auto":
            needs_worker = loader.timeout_seconds or loader.sample_timeout_seconds or loader.replaces_samples
            may_inline = not needs_worker and (loader.forks or not loader.budget_bytes)
            self.tuner = Tuner(self.config.cpus, loader.forks, may_inline)
        self.batches, self.errors = [], []
        self.restarts = self.peak_bytes = 0
        self.peak_share, self.has_met_jump = 0.0, False
        self._struck, self._starts, self._epochs = Counter(), itertools.count(), itertools.count()
        self._pool = self._schedule = None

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

    def epoch(self, limit=None):
        """Yields after each batch. An error of the pool's ends the epoch, and the next starts afresh."""
        try:
            yield from itertools.islice(self._batches(), limit)
        except (RuntimeError, MemoryError) as error:
            checks.error(self, error)
            self.errors.append(error)
            self._close()
        if not self.loader.persistent:
            self._close()

    def _batches(self):
        loader, number = self.loader, next(self._epochs)
        if self._pool:
            lanes = [lane.for_next_epoch() for lane in self._finish_epoch()]
        else:
            lanes = [Lane(lane, LaneState(lane, loader.can_seek or not loader.shards)) for lane in range(loader.lanes)]
            self._pool = Pool(self.machine, self)
        window = _AUTO_WINDOW_BATCHES if self.tuner else loader.prefetch_factor * loader.lanes
        pool, schedule = self._pool, Schedule(lanes, window, loader.in_order)
        self._schedule, schedule.indices = schedule, itertools.count() if loader.shards else iter(range(loader.batches))
        schedule.fill()
        jobs = [Job(draw.position, draw.lane, number) for draw in schedule.pending.values()]
        pool.start_epoch([lane.delivered for lane in lanes], jobs, loader.batches if self.tuner else None)
        made = 0
        while schedule.pending:
            delivery = self._take()
            draws = schedule.hand_over(delivery.job.position, delivery.state_after, delivery.result is not None)
            draw = schedule.draw() if draws else None
            pool.confirm(draw and Job(draw.position, draw.lane, number), schedule.exhausted)
            if delivery.result:
                self.batches.append(delivery.result)
                made += 1
                yield
        assert made == (sum(loader.shards) if loader.shards else loader.batches), "a batch is missing"

    def _take(self):
        delivery = self._pool.take()
        checks.batch(self._pool, delivery, self._schedule)
        return delivery

    def _finish_epoch(self):
        pool, schedule = self._pool, self._schedule
        pool.abandon_epoch()
        while pool.state.tasks.pending:
            if self.tuner:  # What was still queued has been dropped.
                schedule.pending = {
                    task.job.position: schedule.pending[task.job.position] for task in pool.state.tasks.pending
                }
            delivery = self._take()
            schedule.hand_over(delivery.job.position, delivery.state_after, delivery.result is not None)
            pool.confirm(None, sampler_ended=False)
        return schedule.lanes

    def _close(self):
        if self._pool:
            self._pool.close()
        self._pool = None


class Run(NamedTuple):
    machine: Machine
    train: Dataset
    validation: Dataset | None


def simulate(seed, scenario=None, trace_steps=_TRACE_STEPS):
    """Raises `AssertionError`, with the seed and the last steps, if a check fails or the core does."""
    replay = "" if scenario else f"; replay it with `python -m tests.simulation --seed {seed}`"
    machine = Machine(scenario := scenario or generate(seed), seed)
    validation = scenario.validation and Dataset(machine, scenario.validation, "validation")
    run = Run(machine, Dataset(machine, scenario.train, "train"), validation)
    try:
        _train(run, scenario)
    except Exception as error:
        steps = [step for step in machine.trace if step[3] or type(step[2]).__name__ != "Tick"][-trace_steps:]
        trace = "\n".join(f"{now:.4f} {name} {event} -> {emitted}" for now, name, event, emitted in steps)
        raise AssertionError(f"seed {seed}: {error!r}{replay}\n{scenario}\n{trace}") from error
    return run


def _train(run, scenario):
    machine, train, validation = run

    def validate():
        for _ in validation.epoch() if validation else ():
            machine.sleep(scenario.step_seconds)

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
