"""Tells from a few weighings of a process whether it keeps something for each sample that it reads. Pure."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from memsafe._base.text import KIB, MIB

_NOISE_BYTES, _NOISE_BYTES_IF_STEADY = 2 * MIB, 64 * KIB
_STEADY_INTERVALS, _STEADY_WITHIN_FACTOR = 3, 1.5


class Weighing(NamedTuple):
    samples: int
    private_bytes: int
    size_bytes: int
    """With the pages that are still shared with the parent."""


def growth(weighings: Sequence[Weighing]) -> tuple[float, bool]:
    """Bytes kept for each sample, and whether they are new ones rather than copies of the parent's pages."""
    if len(weighings) < 3:
        return 0.0, False
    first, *between, last = weighings
    middle = min(between, key=lambda each: abs(2 * each.samples - first.samples - last.samples))
    early_bytes, late_bytes = middle.private_bytes - first.private_bytes, last.private_bytes - middle.private_bytes
    bytes_per_sample = late_bytes / (last.samples - middle.samples)
    # A process that is only warming up gains much less from each sample of the second half.
    warms_up = 2 * bytes_per_sample * (middle.samples - first.samples) < early_bytes
    if warms_up or min(early_bytes, late_bytes) < _NOISE_BYTES:
        steady_bytes = _steady_bytes_per_sample(weighings)
        return steady_bytes, bool(steady_bytes)
    # A copied page makes a process no larger. Its commit would not tell: a leak may fill heap that the parent freed.
    return bytes_per_sample, 2 * (last.size_bytes - middle.size_bytes) > late_bytes


def _steady_bytes_per_sample(weighings: Sequence[Weighing]) -> float:
    """A cache of slow or small samples gains too little to stand out, but unlike noise it gains the same from each."""
    rates = []
    for before, after in itertools.pairwise(weighings[-_STEADY_INTERVALS - 1 :]):
        gained_bytes = min(after.private_bytes - before.private_bytes, after.size_bytes - before.size_bytes)
        if gained_bytes >= _NOISE_BYTES_IF_STEADY:
            rates.append(gained_bytes / (after.samples - before.samples))
    is_steady = len(rates) == _STEADY_INTERVALS and max(rates) <= _STEADY_WITHIN_FACTOR * min(rates)
    return sum(rates) / len(rates) if is_steady else 0.0
