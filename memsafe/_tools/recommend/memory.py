"""Predicts what a stock loader will hold, and whether that fits. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

from memsafe._base.text import format_bytes
from memsafe._system import ProcessUsage, Snapshot, remedy
from memsafe._tools.recommend.messages import Profile, Reading

_USABLE_SHARE = 0.8


@dataclass(frozen=True)
class Need:
    """What one setting adds to the calling process, with its queue full as it is behind a slower training step."""

    worker_bytes: int
    total_bytes: int
    commit_bytes: int
    shm_bytes: int


@dataclass(frozen=True)
class Shortage:
    problem: str
    remedy: str


@dataclass(frozen=True)
class Room:
    machine: Snapshot
    budget_bytes: int | None

    @property
    def allowance_bytes(self) -> int:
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
class Model:
    profile: Profile
    new_worker: ProcessUsage
    """The guess for a worker that has loaded nothing, used until one has been weighed."""
    trial_batch_size: int
    pin_memory: bool

    def need(self, num_workers: int, prefetch_factor: int, readings: Sequence[Reading]) -> Need:
        """`readings` are this setting's, or those of others with workers if it has not been run."""
        profile = self.profile
        unread = max(0, profile.batch_size - self.trial_batch_size)
        # The loop still holds one batch while the rest are made.
        waiting = num_workers * prefetch_factor + 1 if num_workers else 2
        if profile.epoch_samples:
            waiting = min(waiting, -(-profile.epoch_samples // profile.batch_size))
        batch_bytes = self.batch_bytes(readings)
        queue_bytes = waiting * batch_bytes
        # torch's pinned allocator rounds up to a power of two.
        pinned_bytes = waiting << max(0, batch_bytes - 1).bit_length() if self.pin_memory else 0
        main_bytes = max((each.main_bytes for each in readings), default=0)
        if not num_workers:
            if unread or not main_bytes:
                main_bytes = max(main_bytes, profile.held_bytes + queue_bytes)
            # Nothing is copied on write when nothing is forked.
            total_bytes = main_bytes + pinned_bytes + (self._growth_bytes(1) if profile.growth_cap_bytes is None else 0)
            return Need(0, total_bytes, total_bytes, 0)
        weighed = [each.worker for each in readings if each.worker]
        worker_bytes = self.new_worker.private_bytes + profile.held_bytes
        commit_bytes = self.new_worker.commit_bytes + profile.held_bytes
        if weighed:
            unread_bytes = unread * profile.sample_bytes
            worker_bytes = max(profile.held_bytes, *(each.private_bytes + unread_bytes for each in weighed))
            commit_bytes = max(each.commit_bytes for each in weighed) + unread_bytes
        growth_bytes = self._growth_bytes(num_workers)
        rest_bytes = main_bytes + queue_bytes + pinned_bytes + num_workers * growth_bytes
        return Need(
            worker_bytes + growth_bytes,
            rest_bytes + num_workers * worker_bytes,
            rest_bytes + num_workers * commit_bytes,
            queue_bytes,
        )

    def batch_bytes(self, readings: Sequence[Reading]) -> int:
        """The largest seen: a long batch that came once will come again."""
        return max([self.profile.batch_bytes, *(each.largest_batch_bytes for each in readings)])

    def _growth_bytes(self, processes: int) -> int:
        """What one process gains over an epoch."""
        profile = self.profile
        growth_bytes = int(profile.growth_bytes_per_sample * (profile.epoch_samples or 0) / processes)
        return growth_bytes if profile.growth_cap_bytes is None else min(growth_bytes, profile.growth_cap_bytes)
