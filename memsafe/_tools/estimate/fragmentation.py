"""What real steps lose to holes in the heap, which differs by a third between two runs of the same steps."""

import random
import statistics
from collections.abc import Callable

_NOISY_FROM_SHARE = 0.2
_RUNS_IF_NOISY = 3
_NEAR_FACTOR = 1.35
_UNLUCKY_FACTOR = 1.5
"""How many more holes than the mean a run may have."""


def clutter(seed: int) -> list[bytes]:
    """Small blocks with gaps between them. Forks of one process would otherwise all leave the same holes."""
    chance = random.Random(seed)
    return [bytes(int(2 ** chance.uniform(9, 14))) for _ in range(chance.randrange(300))][::2]


class Fragmentation:
    def __init__(self, estimated_bytes: Callable[[int], int], run: Callable[[int, int], int | None]) -> None:
        """`run` gives the peak of real steps for a batch size and a seed for `clutter`, or None if memory ran out."""
        self._estimated_bytes, self._run = estimated_bytes, run
        self._shares: list[tuple[int, float]] = []
        """For each run, its size and what its peak had over the estimate."""

    def unlucky_peak_bytes(self, size: int) -> int | None:
        """Runs the size, more than once if too few sizes near it have run to tell the holes from chance."""
        estimated_bytes, highest_bytes = self._estimated_bytes(size), 0
        while (peak_bytes := self._run(size, len(self._shares))) is not None:
            highest_bytes = max(highest_bytes, peak_bytes)
            self._shares.append((size, peak_bytes / estimated_bytes - 1))
            near = [share for other, share in self._shares if 1 / _NEAR_FACTOR <= other / size <= _NEAR_FACTOR]
            share = statistics.fmean(near)
            if share <= 0:
                return highest_bytes
            if share < _NOISY_FROM_SHARE or len(near) >= _RUNS_IF_NOISY:
                return max(highest_bytes, int(estimated_bytes * (1 + _UNLUCKY_FACTOR * share)))
        return None
