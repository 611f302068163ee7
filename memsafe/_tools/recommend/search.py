"""Decides which number of workers to try next, and which has won. Pure.

The search starts from a guess and climbs a ladder of doublings, up or down, while that pays. Close rivals are then run
again in turn and judged by their lower medians, since another program can slow any one run but never speed it up.
"""

import math
import statistics
from dataclasses import dataclass, field

from memsafe._tools.recommend.trial import Reading
from memsafe._tools.shared.sample_costs import SampleCosts

_TIE = 1.04
"""Fewer workers win unless more are faster by this factor."""
_STEP_MARGIN = 1.15
"""Batches vary, so a loader that only matches the step on average still stalls it."""
_RUNS_IF_WITHIN = ((1.2, 4), (1.6, 2))
_MOST_WAITING_WORKERS = 64
_FIRST_WORKERS_PER_CPU = 8
_ENDLESS_EPOCH_SECONDS = 600.0


@dataclass
class Search:
    costs: SampleCosts
    cpus: int
    step_seconds: float | None
    ladder: list[int]
    """The numbers of workers that may be chosen, in rising order."""
    worker_start_seconds: float = 0.0
    readings: dict[int, list[Reading]] = field(default_factory=dict)
    problems: dict[int, str] = field(default_factory=dict)
    """Settings that are out, and why."""

    @property
    def needs_workers(self) -> bool:
        """Whether the samples wait so much that workers are the likely answer. They are then measured first."""
        costs, step_seconds = self.costs, self.step_seconds
        return costs.mostly_waits and not (
            step_seconds and costs.seconds * costs.batch_size <= step_seconds * (_TIE - 1)
        )

    def next_workers(self) -> int | None:
        """None once more runs would not change the answer."""
        untried = [each for each in self.ladder if each not in self.readings and each not in self.problems]
        if 0 in untried and (self.readings or not self.needs_workers):
            return 0
        if 0 in self.readings and self.keeps_up(0):
            return None
        if self.readings:
            fastest_seconds = min(map(self.loop_seconds, self.readings))
            untried = [each for each in untried if self._least_seconds(each) < fastest_seconds * _TIE]
        # More workers would not cure what stopped fewer.
        untried = [each for each in untried if each < min(filter(None, self.problems), default=math.inf)]
        if not (with_workers := [each for each in self.readings if each]):
            if untried:
                return min(untried, key=lambda each: abs(math.log(each / self._guess())) if each else math.inf)
        else:
            leader = self._winner(with_workers)
            place = self.ladder.index(leader)
            above = [] if self.keeps_up(leader) else self.ladder[place + 1 : place + 2]
            for neighbour in (*above, *self.ladder[max(0, place - 1) : place]):
                if neighbour in untried:
                    return neighbour
        return self._rerun()

    def best(self) -> int:
        return self._winner(list(self.readings))

    def keeps_up(self, num_workers: int) -> bool:
        if self.step_seconds is None:
            return False
        share = 1 / _STEP_MARGIN if num_workers else _TIE - 1
        return self.sample_seconds(num_workers) * self.costs.batch_size <= self.step_seconds * share

    def sample_seconds(self, num_workers: int) -> float:
        return statistics.median_low(each.sample_seconds for each in self.readings[num_workers])

    def start_seconds(self, num_workers: int) -> float:
        return statistics.median_low(each.start_seconds for each in self.readings[num_workers])

    def samples_per_second(self, num_workers: int) -> float:
        """Over an epoch with no training step, start-up included."""
        return self.epoch_rate(self.readings[num_workers])

    def epoch_rate(self, runs: list[Reading]) -> float:
        samples = self._epoch_samples()
        return samples / statistics.median_low(each.start_seconds + samples * each.sample_seconds for each in runs)

    def loop_seconds(self, num_workers: int) -> float:
        """An epoch of the user's loop."""
        samples = self._epoch_samples()
        if self.step_seconds is None:
            return samples / self.samples_per_second(num_workers)
        loading, stepping = self.sample_seconds(num_workers), self.step_seconds / self.costs.batch_size
        # Only workers load while the step runs.
        pace_seconds = max(loading * _STEP_MARGIN, stepping) if num_workers else loading + stepping
        return self.start_seconds(num_workers) + samples * pace_seconds

    def launch_seconds(self, num_workers: int) -> float:
        """A guess at how long these workers take to start."""
        return self.worker_start_seconds * max(1, num_workers / self.cpus) if num_workers else 0.0

    def _least_seconds(self, num_workers: int) -> float:
        """Workers start no sooner than this, with room for the guess to be wrong."""
        return self.launch_seconds(num_workers) / 2

    def _epoch_samples(self) -> float:
        seen = [run.whole_epoch_samples for runs in self.readings.values() for run in runs if run.whole_epoch_samples]
        return self.costs.epoch_samples or min(seen, default=_ENDLESS_EPOCH_SECONDS / self.costs.seconds)

    def _guess(self) -> float:
        costs = self.costs
        guess = min(_saturating_workers(costs, self.cpus), _FIRST_WORKERS_PER_CPU * self.cpus)
        if self.step_seconds:
            guess = min(guess, _STEP_MARGIN * costs.seconds * costs.batch_size / self.step_seconds)
        if self.worker_start_seconds:  # Past this, a worker takes longer to start than it saves.
            saved = self._epoch_samples() * costs.seconds * self.cpus / self.worker_start_seconds
            guess = min(guess, max(self.cpus, math.sqrt(saved)))
        return max(1.0, guess)

    def _winner(self, rivals: list[int]) -> int:
        fastest_seconds = min(map(self.loop_seconds, rivals))
        return min(each for each in rivals if self.loop_seconds(each) <= fastest_seconds * _TIE)

    def _rerun(self) -> int | None:
        if not self.readings or self.keeps_up(self.best()):
            return None
        fastest_seconds = min(map(self.loop_seconds, self.readings))
        for factor, runs in reversed(_RUNS_IF_WITHIN):
            close = [each for each in self.readings if self.loop_seconds(each) <= fastest_seconds * factor]
            next_up = min(close, key=lambda each: len(self.readings[each]))
            if len(close) > 1 and len(self.readings[next_up]) < runs:
                return next_up
        return None


def make_ladder(costs: SampleCosts, cpus: int, iterable: bool) -> list[int]:
    if iterable and not costs.shards:
        return [0, 1]
    most = min(2 * _saturating_workers(costs, cpus), max(2 * cpus, _MOST_WAITING_WORKERS))
    most = min(most, costs.epoch_batches or most)
    doublings = (1 << power for power in range(int(most).bit_length()))
    # A rung right beside another would look like a plateau, and end the climb.
    spaced = (each for each in doublings if each == 1 or not cpus * 0.7 < each < 2 * cpus * 1.4)
    return sorted(each for each in {0, cpus, 2 * cpus, *spaced} if each <= most)


def _saturating_workers(costs: SampleCosts, cpus: int) -> float:
    """How many it takes to keep every CPU busy, given that each spends some of its time waiting."""
    return cpus * max(1.0, costs.seconds / max(costs.cpu_seconds, 1e-9))
