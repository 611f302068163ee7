"""Choose the width, which is the number of samples that are read at once, for `fetch_concurrency="auto"`."""

import math
import statistics
from collections import deque
from typing import NamedTuple

_MIN_READS, _MIN_SECONDS = 4, 0.03  # Windows counts CPU time in steps of 16 ms.
_MAX_GROWTH = 8
_FIRST_WIDTH, _SURELY_WAITING_SECONDS = 64, 0.002
_MIN_GAIN = 1.2
_HEADROOM = 1.5
_SETTLED_TRIALS, _RECENT_TRIALS = 256, 7
_QUICK_SECONDS, _PAUSE_SECONDS = 0.0005, 1.0


class Trial(NamedTuple):
    """What was measured while the width stayed the same."""

    width: int
    read_seconds: float
    """The mean time of one sample, not counting its wait for earlier samples to draw."""
    cpu_seconds: float
    """The whole process's CPU time, divided by the number of samples."""

    @property
    def reads_per_second(self) -> float:
        """The throughput by Little's law, which does not depend on how fast the loop takes the batches."""
        return self.width / self.read_seconds


def next_width(trial: Trial, narrower: Trial | None, limit: int) -> int:
    """Return a greater width if that is worth another trial, and otherwise the width to keep."""
    if narrower and trial.reads_per_second < _MIN_GAIN * narrower.reads_per_second:
        return narrower.width
    # At this width the samples keep one core busy, which is all that the GIL gives them.
    saturating = (narrower or trial).read_seconds / max(trial.cpu_seconds, 1e-9)
    wider = min(math.ceil(_HEADROOM * saturating), _MAX_GROWTH * trial.width, limit)
    return wider if saturating > _HEADROOM and wider >= _HEADROOM * trial.width else trial.width


class WidthTuner:
    """Raises the width from 1 while that helps. It starts over now and then, since the speed of storage changes."""

    def __init__(self, now: float, cpu_now: float) -> None:
        self.width = self._limit = 1
        self.paused_until = 0.0
        """Until this time, samples are taken to be too quick to be worth timing or overlapping."""
        self._narrower: Trial | None = None
        self._trials_to_skip = 0
        self._unloaded_seconds: float | None = None
        """How long a read took at a lower width, if a lack of CPU time stopped the width from rising."""
        self._recent_cpu_seconds: deque[float] = deque(maxlen=_RECENT_TRIALS)
        self.begin_trial(now, cpu_now)

    def note(self, width: int, read_seconds: float, now: float, samples: int = 1) -> bool:
        """Record a read and the width at which it began. Return whether it is time to call `decide`."""
        if self.paused_until:
            return now >= self.paused_until
        self._finished += samples
        if width == self.width:
            self._reads += samples
            self._read_seconds += read_seconds
        return self._reads >= max(_MIN_READS, self.width) and now - self._began >= _MIN_SECONDS

    def start_wide(self, read_seconds: float, cpu_seconds: float, limit: int, now: float, cpu_now: float) -> None:
        """Skip the narrow trials if the very first sample has spent nearly all of its time waiting."""
        trial = Trial(1, read_seconds, cpu_seconds)
        if read_seconds - cpu_seconds > max(_SURELY_WAITING_SECONDS, cpu_seconds):
            self.width, self._narrower, self._limit = min(limit, _FIRST_WIDTH), trial, limit
            self.begin_trial(now, cpu_now)

    def decide(self, limit: int, now: float, cpu_now: float) -> None:
        """End the present trial, set the width and begin the next trial."""
        if limit > self._limit and self.width >= self._limit:
            self._trials_to_skip = 0
        self._limit = limit
        read_seconds = max(self._read_seconds / max(1, self._reads), 1e-9)
        trial = Trial(min(self.width, limit), read_seconds, (cpu_now - self._cpu_began) / max(1, self._finished))
        # Samples are collected in bursts, so one trial may count many whose CPU time was spent in the one before.
        self._recent_cpu_seconds.append(trial.cpu_seconds)
        if self._trials_to_skip:
            trial = trial._replace(cpu_seconds=statistics.median_high(self._recent_cpu_seconds))
        if self.paused_until:
            self.paused_until = 0.0
        elif self._trials_to_skip and not self._has_cpu_again(trial, limit):
            self._trials_to_skip -= 1
            self.width = self.width if self._trials_to_skip else 1
        else:
            narrower, self.width = self._narrower, next_width(trial, self._narrower, limit)
            self._narrower = trial if self.width > trial.width else None
            self._unloaded_seconds = (narrower or trial).read_seconds if self.width == trial.width else None
            if trial.width == self.width == 1 and read_seconds < _QUICK_SECONDS:
                self.paused_until = now + _PAUSE_SECONDS
            is_settled = self._narrower is None and trial.width > 1
            self._trials_to_skip = _SETTLED_TRIALS if is_settled else 0
        self.begin_trial(now, cpu_now)

    def _has_cpu_again(self, trial: Trial, limit: int) -> bool:
        """Return whether the CPU has stopped being the limit. A worker's first batches cost far more CPU time."""
        unloaded = self._unloaded_seconds and trial._replace(read_seconds=self._unloaded_seconds)
        return bool(unloaded) and next_width(unloaded or trial, None, limit) > trial.width

    def begin_trial(self, now: float, cpu_now: float) -> None:
        self._began, self._cpu_began = now, cpu_now
        self._finished, self._reads, self._read_seconds = 0, 0, 0.0
