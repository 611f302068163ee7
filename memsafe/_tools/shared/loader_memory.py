"""Predicts what a loader will hold, and whether that fits."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from memsafe._base.sizes import BUDGET_VARIABLE, parse_size_bytes
from memsafe._base.text import format_bytes
from memsafe._core.estimate import expected_worker
from memsafe._core.planner import PINNED_AHEAD
from memsafe._system import ProcessUsage, Snapshot, remedy, snapshot, torch_has_gpu_support
from memsafe._system.processes import rough_own_usage
from memsafe._tools.shared.loader_setup import LoaderSetup
from memsafe._tools.shared.sample_costs import SampleCosts

_USABLE_SHARE = 0.8


class Observed(NamedTuple):
    """What a real run of a loader held."""

    main_bytes: int = 0
    worker: ProcessUsage | None = None
    largest_batch_bytes: int = 0
    samples: int = 0
    """How many each loading process had read."""


@dataclass(frozen=True)
class Need:
    """What one setting adds to the calling process, with its queue full as it is behind a slower training step."""

    worker_bytes: int
    """Each one's, which is zero with no workers."""
    processes_bytes: int
    queue_bytes: int
    pinned_bytes: int
    untouched_bytes: int = 0
    """What a commit limit counts besides."""

    @property
    def total_bytes(self) -> int:
        return self.processes_bytes + self.queue_bytes + self.pinned_bytes

    @property
    def commit_bytes(self) -> int:
        return self.total_bytes + self.untouched_bytes

    @property
    def shm_bytes(self) -> int:
        return self.queue_bytes if self.worker_bytes else 0


@dataclass(frozen=True)
class Shortage:
    problem: str
    remedy: str


@dataclass(frozen=True)
class Allowance:
    machine: Snapshot
    budget_bytes: int | None

    @classmethod
    def read(cls, memory_budget: object) -> "Allowance":
        machine, name = snapshot(), "memory_budget"
        if memory_budget is None:
            memory_budget, name = os.environ.get(BUDGET_VARIABLE, "").strip() or None, BUDGET_VARIABLE
        whole_bytes = min(limit.total_bytes for limit in machine.limits if limit.name in ("ram", "cgroup", "job"))
        return cls(machine, None if memory_budget is None else parse_size_bytes(memory_budget, whole_bytes, name))

    @property
    def most_bytes(self) -> int:
        usable_bytes = self._usable_bytes(self.machine.headroom_bytes)
        return min(usable_bytes, self.budget_bytes or usable_bytes)

    def shortage(self, need: Need) -> Shortage | None:
        if self.budget_bytes and need.total_bytes > self.budget_bytes:
            problem = f"needs {format_bytes(need.total_bytes)}, and memory_budget is {format_bytes(self.budget_bytes)}"
            return Shortage(problem, "raise memory_budget")
        for limit in sorted(self.machine.limits, key=lambda limit: limit.headroom_bytes):
            need_bytes = need.commit_bytes if limit.counts_commit else need.total_bytes
            usable_bytes = self._usable_bytes(limit.headroom_bytes)
            # Each worker has a per-process limit to itself, but the main process maps the batches.
            if (need.shm_bytes or need.total_bytes if limit.per_process else need_bytes) > usable_bytes:
                problem = f"needs {format_bytes(need_bytes)}, and {format_bytes(usable_bytes)} can be spared"
                return Shortage(problem, remedy(limit))
        free_bytes = self.machine.shm_free_bytes
        if free_bytes is not None and need.shm_bytes > self._usable_bytes(free_bytes):
            problem = f"needs {format_bytes(need.shm_bytes)} in /dev/shm, which has {format_bytes(free_bytes)} free"
            return Shortage(
                problem, "enlarge /dev/shm (`--shm-size` in Docker) or use SafeDataLoader, which needs none"
            )
        return None

    def _usable_bytes(self, free_bytes: int) -> int:
        return int(free_bytes * _USABLE_SHARE / self.machine.local_ranks)


@dataclass(frozen=True)
class MemoryModel:
    costs: SampleCosts
    new_worker: ProcessUsage
    """The guess for a worker that has loaded nothing, used until one has been weighed."""
    pin_memory: bool
    stock: bool = True
    """Whether the loader is torch's, and not memsafe's."""
    unread_samples: int = 0
    """How many fewer than a whole batch the observed runs' batches had."""
    workers_meet_every_sample: bool = False

    @classmethod
    def of(cls, setup: LoaderSetup, costs: SampleCosts, pin_memory: bool, stock: bool = True) -> "MemoryModel":
        new_worker = expected_worker(setup.forks, torch_has_gpu_support(), rough_own_usage())
        return cls(costs, new_worker, pin_memory, stock, workers_meet_every_sample=setup.workers_meet_every_sample)

    def need(self, num_workers: int, prefetch_factor: int, runs: Sequence[Observed] = ()) -> Need:
        """`runs` are this setting's, or those of others with workers if it has not been run."""
        costs, batch_bytes = self.costs, self.batch_bytes(runs)
        queued, pinned = self._batches(num_workers * prefetch_factor)
        # torch's pinned allocator rounds up to a power of two.
        pinned_bytes = pinned << max(0, batch_bytes - 1).bit_length() if self.pin_memory else 0
        main_bytes = max((run.main_bytes for run in runs), default=0)
        if not num_workers:
            if self.unread_samples or not main_bytes:
                main_bytes = max(main_bytes, costs.held_bytes + queued * batch_bytes)
            # Nothing is copied on write when nothing is forked.
            main_bytes += self._growth_bytes(1, runs) if costs.keeps_samples else 0
            # There is no queue, only the batch that the loop holds.
            in_hand_bytes = min(batch_bytes, main_bytes)
            return Need(0, main_bytes - in_hand_bytes, in_hand_bytes, pinned_bytes)
        worker_bytes = self.new_worker.private_bytes + costs.held_bytes
        commit_bytes = self.new_worker.commit_bytes + costs.held_bytes
        if weighed := [run.worker for run in runs if run.worker]:
            unread_bytes = self.unread_samples * costs.sample_bytes
            worker_bytes = max(costs.held_bytes, *(each.private_bytes + unread_bytes for each in weighed))
            commit_bytes = max(each.commit_bytes for each in weighed) + unread_bytes
        untouched_bytes = num_workers * (commit_bytes - worker_bytes)
        worker_bytes += self._growth_bytes(1 if self.workers_meet_every_sample else num_workers, runs)
        processes_bytes = main_bytes + num_workers * worker_bytes
        return Need(worker_bytes, processes_bytes, queued * batch_bytes, pinned_bytes, untouched_bytes)

    def batch_bytes(self, runs: Sequence[Observed]) -> int:
        """The largest seen: a long batch that came once will come again."""
        return max([self.costs.batch_bytes, *(run.largest_batch_bytes for run in runs)])

    def with_batch_size(self, size: int) -> "MemoryModel":
        costs = self.costs
        held_bytes = max(0, costs.held_bytes + (size - costs.batch_size) * costs.sample_bytes)
        batch_bytes = costs.batch_bytes * size // costs.batch_size
        return replace(self, costs=replace(costs, batch_size=size, batch_bytes=batch_bytes, held_bytes=held_bytes))

    def _batches(self, prefetched: int) -> tuple[int, int]:
        """How many exist at once, and how many have a pinned copy.

        The loop still holds one while the rest are made. Stock pins all that are ready. memsafe pins only the next
        few, but starts another batch a moment before the loop lets go of its last.
        """
        if self.stock or not prefetched:
            queued = pinned = max(1, prefetched) + 1
        else:
            queued, pinned = prefetched + 2, PINNED_AHEAD + 2
        most = self.costs.epoch_batches or max(queued, pinned)
        return min(queued, most), min(pinned, most)

    def _growth_bytes(self, processes: int, runs: Sequence[Observed]) -> int:
        """What one process gains from its share of the samples, beyond what it had in the runs."""
        costs = self.costs
        samples = (costs.epoch_samples or 0) / processes - min((run.samples for run in runs), default=0)
        growth_bytes = int(costs.growth_bytes_per_sample * max(0, samples))
        return growth_bytes if costs.growth_cap_bytes is None else min(growth_bytes, costs.growth_cap_bytes)
