"""Picks the one change that would shorten the loop most, by a small model of the loop. Pure."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal

from memsafe._tools.profile.lines import HotLine
from memsafe._tools.profile.transforms import TransformTime
from memsafe._tools.shared.sample_costs import SampleCosts

Change = Literal["none", "num_workers", "fetch_concurrency", "persistent_workers", "hot_line"]
HotSpot = HotLine | TransformTime
_HARMLESS_WAIT_SHARE = 0.05
_LEAST_SPEEDUP = 1.05
_TIE = 1.04
"""The simpler change wins unless another is better by this factor."""
_MOST_WORKERS_PER_CPU = 4
_MOST_CROWDING_FACTOR, _CROWDING_STEP = 4.0, 1.02
_TRANSFER_SECONDS, _TRANSFER_BYTES_PER_SECOND = 0.0005, 2e9
"""A rough cost of moving a batch out of a worker, so that cheap samples are not sent to workers."""
AUTO_READS_AT_ONCE = 16
"""What `fetch_concurrency="auto"` is counted on for. It may go further."""


@dataclass(frozen=True)
class Loop:
    """A training loop and its loader. Times are for one batch."""

    costs: SampleCosts
    cpus: int
    num_workers: int
    reads_at_once: int
    persistent: bool
    worker_start_seconds: float
    step_seconds: float = 0.0
    after_draw_share: float = 0.0
    work_factor: float = 1.0
    """On the samples' measured time."""

    @property
    def start_seconds(self) -> float:
        return self.worker_start_seconds * max(1, self.num_workers / self.cpus) if self.num_workers else 0.0

    def lasting_wait_seconds(self, wait_seconds: float, batches: int) -> float:
        """What a wait that was seen over some batches comes to in a long run, where the first start counts for less."""
        starts_per_batch = 0 if self.persistent else 1 / (self.costs.epoch_batches or float("inf"))
        return max(0.0, wait_seconds - self.start_seconds * max(0, 1 / batches - starts_per_batch))

    @property
    def seconds(self) -> float:
        costs, workers, samples = self.costs, self.num_workers, self.costs.batch_size * self.work_factor
        if not workers:
            return self.step_seconds + samples * costs.seconds
        cpu_seconds = samples * costs.cpu_seconds + _TRANSFER_SECONDS + costs.batch_bytes / _TRANSFER_BYTES_PER_SECOND
        # A worker's threads wait side by side, but take turns to compute and to draw random numbers.
        serial_share = max(1 / self.reads_at_once, self.after_draw_share)
        latency_seconds = max(cpu_seconds, (cpu_seconds + samples * costs.waiting_seconds) * serial_share)
        pace_seconds = max(latency_seconds / workers, cpu_seconds / self.cpus)
        first_wait_seconds = self.start_seconds * (not self.persistent) + max(0.0, latency_seconds - pace_seconds)
        return max(self.step_seconds, pace_seconds) + first_wait_seconds / (costs.epoch_batches or float("inf"))


@dataclass(frozen=True)
class Advice:
    change: Change
    text: str
    speedup: float = 1.0


def hot_spot(lines: Sequence[HotLine], transforms: Sequence[TransformTime]) -> HotSpot | None:
    """The hottest line, or the slowest transform if that line mostly calls a library's pipeline."""
    line = next(iter(lines), None)
    outermost = [each for each in transforms if len(each.position) == 1]
    if line and line.inside and sum(each.share for each in outermost) >= line.share / 2:
        innermost = (each for each, after in pairwise([*transforms, None]) if each and not _holds(each, after))
        return max(innermost, key=lambda each: each.share)
    return line


def _holds(transform: TransformTime, following: TransformTime | None) -> bool:
    return following is not None and len(following.position) > len(transform.position)


def advise(
    loop: Loop, wait_seconds: float | None, line: HotSpot | None, *, iterable: bool, fits: Callable[[int], bool]
) -> Advice:
    """`wait_seconds` is what the loop was seen to wait for each batch, and `fits` judges a number of workers."""
    wait_seconds = loop.seconds - loop.step_seconds if wait_seconds is None else wait_seconds
    loop_seconds = loop.step_seconds + wait_seconds
    if wait_seconds <= _HARMLESS_WAIT_SHARE * loop_seconds:
        return Advice("none", "Nothing: the loader is not the bottleneck.")
    # Samples take longer beside other workers and the step than they did alone.
    while loop.seconds < loop_seconds and loop.work_factor < _MOST_CROWDING_FACTOR:
        loop = replace(loop, work_factor=loop.work_factor * _CROWDING_STEP)
    modelled_wait_seconds = loop.seconds - loop.step_seconds
    best = Advice(
        "none",
        "No one change to the dataset or the workers would help much. Time may go on moving batches out of the "
        "workers, or on sharing the CPUs with the step: `memsafe.recommend` tries real settings.",
    )
    for change, text, changed in _changes(loop, line, iterable, fits):
        # No more is saved than was waited, nor than the model can account for.
        saved_seconds = (loop.seconds - changed.seconds) * wait_seconds / max(wait_seconds, modelled_wait_seconds)
        speedup = loop_seconds / (loop_seconds - saved_seconds)
        if speedup >= max(_LEAST_SPEEDUP, best.speedup * _TIE):
            best = Advice(change, text, speedup)
    return best


def _changes(
    loop: Loop, line: HotSpot | None, iterable: bool, fits: Callable[[int], bool]
) -> Iterator[tuple[Change, str, Loop]]:
    """The simplest first."""
    costs, workers = loop.costs, loop.num_workers
    # Each persistent worker would keep every sample, and would not see a stream's new epoch.
    if workers and not (loop.persistent or costs.keeps_samples or iterable):
        text = "Pass persistent_workers=True: each epoch waits for its workers to start."
        yield "persistent_workers", text, replace(loop, persistent=True)
    most = 1 if iterable and not costs.shards else _MOST_WORKERS_PER_CPU * loop.cpus
    for more in range(workers + 1, min(most, costs.epoch_batches or most) + 1):
        if not fits(more):
            break
        text = f"Pass num_workers={more}, not {workers}." + " The rows' order will change." * (iterable and more > 1)
        yield "num_workers", text, replace(loop, num_workers=more)
    if costs.mostly_waits and loop.reads_at_once == 1 and not iterable and not costs.reads_many:
        needed = workers or loop.cpus
        text = (
            f'Pass fetch_concurrency="auto"{f" and num_workers={needed}" * (not workers)} to memsafe.DataLoader, so '
            "that reads overlap. The dataset must be thread-safe."
        )
        yield "fetch_concurrency", text, replace(loop, num_workers=needed, reads_at_once=AUTO_READS_AT_ONCE)
    if line:
        text = f"Speed up {line.place}, which takes {line.share:.0%} of the time. The gain is for halving it."
        yield "hot_line", text, replace(loop, work_factor=loop.work_factor * (1 - line.share / 2))
