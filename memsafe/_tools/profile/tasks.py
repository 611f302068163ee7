"""What the child does: it times some samples undisturbed, and then reads others while their lines are watched."""

import heapq
import operator
import reprlib
import time
from dataclasses import dataclass
from typing import Any

from memsafe._inspection import randomness
from memsafe._system.processes import queued_seconds
from memsafe._tools.profile.lines import HotLine, LineSampler
from memsafe._tools.profile.transforms import TransformTime
from memsafe._tools.shared.child_main import TaskContext
from memsafe._tools.shared.loader_setup import LoaderSetup
from memsafe._tools.shared.sample_costs import SampleCosts, costs_of, samples_that_fit
from memsafe._tools.shared.sample_reader import SampleReader

_SLOWEST = 5
_MAY_HAVE_QUEUED_SECONDS = 0.0005
_ENOUGH_LOOKS = 200


@dataclass(frozen=True)
class SlowSample:
    index: int | str
    """A stream's is its position, and one that is not an integer is given as text."""
    seconds: float


@dataclass(frozen=True)
class Timings:
    costs: SampleCosts
    samples: int
    first_sample_seconds: float
    """With `worker_init_fn`, and whatever the dataset opens on first use."""
    slowest: tuple[SlowSample, ...]


@dataclass(frozen=True)
class Watched:
    lines: tuple[HotLine, ...] = ()
    after_draw_share: float = 0.0
    """Of a sample's time, what follows its first random number. Concurrent reads cannot overlap that part."""
    transforms: tuple[TransformTime, ...] = ()


class _DrawWatchingReader(SampleReader):
    state_before_sample: object = None

    def take(self, most: int, deadline: float) -> tuple[Any, int]:
        self.note_sample(None, 0.0)
        return super().take(most, deadline)

    def note_sample(self, index: Any, seconds: float) -> None:
        self.state_before_sample = randomness.capture()


class _TimingReader(SampleReader):
    def __init__(self, setup: LoaderSetup, context: TaskContext) -> None:
        super().__init__(setup, context)
        self.first_sample_seconds: float | None = None
        self._slowest: list[tuple[float, int, Any]] = []

    def take(self, most: int, deadline: float) -> tuple[Any, int]:
        self._queued_seconds = queued_seconds()
        return super().take(most, deadline)

    def note_sample(self, index: Any, seconds: float) -> None:
        if seconds > _MAY_HAVE_QUEUED_SECONDS:  # Waiting for a busy CPU is not the sample's fault.
            before, self._queued_seconds = self._queued_seconds, queued_seconds()
            seconds -= self._queued_seconds - before
        if self.first_sample_seconds is None:
            self.first_sample_seconds = seconds
        else:
            push: Any = heapq.heappush if len(self._slowest) < _SLOWEST else heapq.heappushpop
            push(self._slowest, (seconds, self.position, index))

    def slowest(self) -> tuple[SlowSample, ...]:
        return tuple(SlowSample(_plain(index), seconds) for seconds, _, index in sorted(self._slowest, reverse=True))


def time_samples(seconds: float, allowance_bytes: int, setup: LoaderSetup, context: TaskContext) -> Timings:
    reader, deadline = _TimingReader(setup, context), time.perf_counter() + seconds
    costs = costs_of(reader, seconds, seconds, allowance_bytes)
    most = samples_that_fit(costs.batch_size, costs.sample_bytes, allowance_bytes)
    while not reader.exhausted and time.perf_counter() < deadline:  # The costs take only part of a short epoch.
        reader.take(most, deadline)
    return Timings(costs, reader.position, reader.first_sample_seconds or 0.0, reader.slowest())


def watch_lines(
    seconds: float, allowance_bytes: int, earlier: Timings, setup: LoaderSetup, context: TaskContext
) -> Watched:
    costs, deadline = earlier.costs, time.perf_counter() + seconds
    # Reading the generators would weigh on quick samples, and matters only for those that wait.
    make_reader: Any = _DrawWatchingReader if costs.mostly_waits else SampleReader
    reader = make_reader(setup, context)

    def has_drawn() -> bool:
        return costs.mostly_waits and randomness.capture() != reader.state_before_sample

    reader.take(1, 0.0)
    if not setup.iterable and 2 * earlier.samples < (costs.epoch_samples or 0):
        reader.skip(earlier.samples)  # Their files are in the page cache by now.
    most = samples_that_fit(costs.batch_size, costs.sample_bytes, allowance_bytes)
    with LineSampler(SampleReader.CALLERS_OF_USER_CODE, has_drawn) as sampler:
        while time.perf_counter() < deadline and not (reader.exhausted and sampler.looks >= _ENOUGH_LOOKS):
            if reader.exhausted:
                reader = make_reader(setup, context)
            samples, taken = reader.take(most, deadline)
            if taken:
                reader.collate(samples, taken)
    return Watched(tuple(sampler.hottest()), sampler.marked_share, tuple(sampler.transforms()))


def _plain(index: Any) -> int | str:
    try:
        return operator.index(index)
    except TypeError:
        return reprlib.repr(index)
