"""The fake machine: a clock that jumps from one action to the next, and memory with an OOM killer."""

import heapq
import itertools
import random
from collections import Counter

from memsafe._core.events import Exit
from memsafe._runtime.accounts import MemoryAccounts
from memsafe._system.limits import Limit

MOMENT_SECONDS = 5e-6


class FakeMachine:
    """Implements `memsafe._runtime.machine.Machine`. Everything else runs while the loop's thread sleeps."""

    def __init__(self, scenario, seed):
        self.scenario, self.rng = scenario, random.Random(seed)
        self.accounts = MemoryAccounts(self._limits, lambda: self.free_descriptors)
        self.time = 1000.0
        """The time for which the job has run. Unlike `now`, it stands still while the job is suspended."""
        self.executors = []
        self.neighbour_bytes = 0
        self.is_in_background = False
        self.injected = Counter()
        self._suspended_seconds = 0.0
        self._agenda, self._order = [], itertools.count()

    def now(self):
        return self.time + self._suspended_seconds

    def run_in_background(self, tick):
        return _Background(self, tick)

    def after(self, seconds, action):
        heapq.heappush(self._agenda, (self.time + seconds, next(self._order), action))

    def sleep(self, seconds, until=lambda: False):
        deadline, agenda = self.time + seconds, self._agenda
        while not until():
            if not agenda or agenda[0][0] > deadline:
                self.time = deadline
                return
            self.time, _, action = heapq.heappop(agenda)
            action()

    def suspend(self, seconds):
        """Stop every process of the job for a while, as Ctrl-Z or a cluster's scheduler does."""
        self.injected["suspension"] += 1
        self._suspended_seconds += seconds

    def delayed(self, seconds):
        """Return how long something takes this time. This is what puts replies in any order."""
        rng = self.rng
        return seconds * rng.uniform(0.5, 1.5) * (rng.uniform(1, self.scenario.slowness) if rng.random() < 0.2 else 1)

    @property
    def headroom_bytes(self):
        return self.scenario.free_bytes - self.neighbour_bytes - sum(each.held_bytes for each in self.executors)

    @property
    def free_descriptors(self):
        return self.scenario.descriptors - sum(each.descriptors for each in self.executors)

    def enforce_limit(self):
        while self.headroom_bytes < 0:
            living = [worker for each in self.executors for worker in each.workers.values() if worker.private_bytes]
            if not living:
                return
            self.injected["OOM kill"] += 1
            max(living, key=lambda worker: worker.private_bytes).die(Exit.KILLED)

    def _limits(self):
        return (Limit("cgroup", self.scenario.free_bytes, max(0, self.headroom_bytes)),)


class FakeStages:
    """Stands in for `Stages`, which needs an accelerator. A batch that is prepared ahead stays in its buffer."""

    refusal = ""

    def __init__(self):
        self._prepared = {}

    def start_epoch(self):
        pass

    def prepare(self, task, result, pins):
        assert task not in self._prepared, "a batch was prepared twice"
        self._prepared[task] = result

    def finish(self, task, result, pins):
        return self._prepared.pop(task, result).open()

    def close(self):
        self._prepared.clear()


class _Background:
    def __init__(self, machine, tick):
        self._machine, self._tick, self._turn = machine, tick, 0
        self._run_after(0.005)

    def wake(self):
        self._run_after(0)

    def join(self):
        assert not self._tick or self._tick() is None, "the background thread outlives its pool"
        self._tick = None

    def _run_after(self, seconds):
        def run():
            if turn != self._turn or not self._tick:
                return
            self._machine.is_in_background = True
            pause_seconds = self._tick()
            self._machine.is_in_background = False
            if pause_seconds is None:
                self._tick = None
            else:
                self._run_after(pause_seconds)

        turn = self._turn = self._turn + 1
        self._machine.after(max(seconds, MOMENT_SECONDS), run)
