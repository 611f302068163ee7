"""Whether a series of sizes grows, and how fast."""

from collections.abc import Sequence
from itertools import chain, pairwise
from statistics import median
from typing import NamedTuple

from memsafe._base.text import MIB

_NOISE_BYTES = 8 * MIB
_LEAST_LEAK_BYTES, _LEAST_LEAK_SHARE = 32 * MIB, 0.01
_WINDOWS, _LEAST_POINTS, _MANY_POINTS = 5, 8, 100
# As shares of the run. The start is spent loading, and by the very end the workers have gone.
START_UP_SHARE, _BEFORE_LATE_START, _LATE_START, _END = 0.25, 0.45, 0.6, 0.95


class Point(NamedTuple):
    seconds: float
    size_bytes: int


class Leak(NamedTuple):
    first: Point
    last: Point

    @property
    def growth_bytes(self) -> int:
        return self.last.size_bytes - self.first.size_bytes

    @property
    def bytes_per_second(self) -> float:
        return self.growth_bytes / (self.last.seconds - self.first.seconds)


def present_rate(points: Sequence[Point]) -> float:
    """Bytes a second, or 0 if there is no growth. Medians keep a single spike from counting."""
    third = len(points) // 3
    if not third:
        return 0.0
    early, late = points[:third], points[-third:]
    seconds = median(point.seconds for point in late) - median(point.seconds for point in early)
    growth_bytes = median(point.size_bytes for point in late) - median(point.size_bytes for point in early)
    return growth_bytes / seconds if growth_bytes >= _NOISE_BYTES and seconds > 0 else 0.0


def find_leak(points: Sequence[Point]) -> Leak | None:
    """A leak lifts the floor, and goes on lifting it. Start-up growth levels off, and a sawtooth keeps its floor."""
    if len(points) < _LEAST_POINTS:
        return None
    if leak := _rising_floor(points, START_UP_SHARE):
        return leak
    if (leak := _rising_floor(points, _LATE_START)) is None:
        return None
    # Over so short a stretch one tooth of a saw would pass, and so would the tail of the start-up.
    earlier_peak_bytes = max(point.size_bytes for point in _stretch(points, 0, _LATE_START))
    lead_in = [point.size_bytes for point in (*_stretch(points, _BEFORE_LATE_START, _LATE_START), leak.first)]
    breaks_new_ground = leak.last.size_bytes - earlier_peak_bytes >= leak.growth_bytes / 2
    return leak if breaks_new_ground and leak.first.size_bytes - min(lead_in) <= leak.growth_bytes else None


def _stretch(points: Sequence[Point], start_share: float, end_share: float) -> list[Point]:
    start, length = points[0].seconds, points[-1].seconds - points[0].seconds
    return [point for point in points if start_share * length <= point.seconds - start < end_share * length]


def _rising_floor(points: Sequence[Point], start_share: float) -> Leak | None:
    edges = (start_share + (_END - start_share) * edge / _WINDOWS for edge in range(_WINDOWS + 1))
    windows = [_stretch(points, *shares) for shares in pairwise(edges)]
    if not all(windows):
        return None
    floors = [min(window, key=lambda point: point.size_bytes) for window in windows]
    leak = Leak(floors[0], floors[-1])
    # Samples miss the true floor by up to the change between two of them, and by less if there are many.
    changes = [abs(after.size_bytes - before.size_bytes) for before, after in pairwise(chain(*windows))]
    doubt_bytes = 1.5 * median(changes) * min(1, _MANY_POINTS / len(changes))
    if leak.growth_bytes < max(_LEAST_LEAK_BYTES, _LEAST_LEAK_SHARE * leak.last.size_bytes, doubt_bytes):
        return None
    least_step_bytes = leak.growth_bytes / (_WINDOWS - 1) / 3
    steady = all(after.size_bytes - before.size_bytes >= least_step_bytes for before, after in pairwise(floors))
    return leak if steady else None
