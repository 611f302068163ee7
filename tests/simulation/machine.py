"""The fake machine: a clock that jumps from one happening to the next, memory with an OOM killer, and the ledger."""

import heapq
import itertools
import random
from collections import Counter

from memsafe._core import shares
from memsafe._core.events import Exit, Limits
from memsafe._system.limits import Limit


class Machine:
    def __init__(self, scenario, seed):
        self.scenario, self.rng, self.now = scenario, random.Random(seed), 1000.0
        self.pools = []
        self.neighbour_bytes = 0
        self.injected = Counter()
        self.trace = []
        """Each step of the core: the time, the loader, the event and the commands."""
        self._agenda, self._order = [], itertools.count()

    def after(self, seconds, action):
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action))

    def sleep(self, seconds, until=lambda: False):
        """The loop's thread waits, and everything else goes on."""
        deadline, agenda = self.now + seconds, self._agenda
        while not until():
            if not agenda or agenda[0][0] > deadline:
                self.now = deadline
                return
            self.now, _, action = heapq.heappop(agenda)
            action()

    def delayed(self, seconds):
        """How long something takes this time. This is what puts replies in any order."""
        rng = self.rng
        return seconds * rng.uniform(0.5, 1.5) * (rng.uniform(1, self.scenario.slowness) if rng.random() < 0.2 else 1)

    @property
    def headroom_bytes(self):
        return self.scenario.free_bytes - self.neighbour_bytes - sum(pool.executor.held_bytes for pool in self.pools)

    @property
    def open_descriptors(self):
        return sum(pool.executor.descriptors for pool in self.pools)

    def enforce_limit(self):
        while self.headroom_bytes < 0:
            living = [each for pool in self.pools for each in pool.executor.processes.values() if each.is_alive]
            if not living:
                return
            self.injected["OOM kill"] += 1
            max(living, key=lambda process: process.private_bytes).die(Exit.KILLED)

    def read_limits(self, own):
        others = [pool for pool in self.pools if pool is not own]
        return Limits(
            limits=(Limit("cgroup", self.scenario.free_bytes, max(0, self.headroom_bytes)),),
            others=tuple(pool.claim for pool in others),
            descriptors=int(shares.SHARE_OF_HEADROOM * self.scenario.descriptors),
            others_are_releasing=any(pool.asked_for_memory is not None for pool in others),
        )
