"""`profile` itself: a loader in, a report out."""

import functools
import linecache
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from memsafe._dataloader import SafeDataLoader
from memsafe._lanes.gather import is_gathered
from memsafe._lanes.spec import AutoWorkers
from memsafe._system import cpus_per_rank
from memsafe._tools.profile import tasks
from memsafe._tools.profile.advice import AUTO_READS_AT_ONCE, Advice, HotSpot, Loop, advise, hot_spot
from memsafe._tools.profile.result import LoaderProfile
from memsafe._tools.shared.child import Failure, OutOfTime
from memsafe._tools.shared.child_main import OutOfMemory
from memsafe._tools.shared.dataset_child import dataset_child, error_for
from memsafe._tools.shared.loader_memory import Allowance, MemoryModel
from memsafe._tools.shared.loader_setup import LoaderSetup, positive_seconds

_TOOL = "profile()"
_TIMING_SHARE, _LINES_SHARE = 0.25, 0.15
"""Of the time limit. The rest is for starting the child, and for slow samples."""
_MOST_AFTER_DRAW_SHARE = 0.6
_MOST_LINES, _LEAST_LINE_SHARE = 5, 0.03


def profile(loader: DataLoader[Any], time_limit: float = 10.0) -> LoaderProfile:
    """Say where a loader's time goes, and which one change would help most.

    Samples are read in a child process, so the dataset, the loader's position and the random state stay as they are.

    Args:
        loader: Any `DataLoader`. Only memsafe's knows how long the loop has waited for it.
        time_limit: The most seconds to spend.

    Raises:
        TimeoutError: A sample outlasted the time limit.
    """
    if not isinstance(loader, DataLoader):
        raise TypeError(f"{_TOOL} takes a DataLoader, not {type(loader).__name__}. Build one around the dataset.")
    time_limit = positive_seconds(time_limit, "time_limit")
    setup, allowance = LoaderSetup.of(loader), Allowance.read(getattr(loader, "memory_budget", None))
    room_bytes = replace(allowance, budget_bytes=None).most_bytes  # The budget is for the loader, not for this.
    with dataset_child(_TOOL, setup, time_limit, room_bytes) as child:
        timings = child.run(functools.partial(tasks.time_samples, time_limit * _TIMING_SHARE, room_bytes))
        if isinstance(timings, Failure):
            raise error_for(timings, _TOOL, time_limit)
        seconds = min(time_limit * _LINES_SHARE, child.seconds_left / 2)
        watched = child.run(functools.partial(tasks.watch_lines, seconds, room_bytes, timings))
    costs, notes = timings.costs, []
    if isinstance(watched, OutOfTime | OutOfMemory):
        notes.append(f"{'Time' if isinstance(watched, OutOfTime) else 'Memory'} ran out before the lines were timed.")
        watched = tasks.Watched()
    elif isinstance(watched, Failure):
        raise error_for(watched, _TOOL, time_limit)
    hot_lines = tuple(
        replace(line, source=linecache.getline(line.file, line.line).strip())  # Only here are a notebook's cells known.
        for line in watched.lines[:_MOST_LINES]
        if line.share >= _LEAST_LINE_SHARE
    )
    transforms = tuple(replace(each, seconds=each.share * costs.seconds) for each in watched.transforms)

    step_seconds, wait_seconds = _seconds_per_batch(loader)
    loop = replace(_loop(loader, timings, child.start_seconds, step_seconds), after_draw_share=watched.after_draw_share)
    advice = _advice(loader, setup, allowance, loop, wait_seconds, hot_spot(hot_lines, transforms))
    if isinstance(loader, SafeDataLoader) and loop.num_workers < loader.num_workers:
        notes += loader.plan.reasons
    if watched.after_draw_share > _MOST_AFTER_DRAW_SHARE and not setup.iterable:
        notes.append(
            "Samples draw a random number before they wait, so fetch_concurrency cannot overlap their reads. "
            "Read first and draw afterwards."
        )
    if costs.growth_bytes_per_sample:
        notes.append(costs.growth_note)
    return LoaderProfile(
        wait_share=None if wait_seconds is None else wait_seconds / (wait_seconds + step_seconds),
        read_seconds=costs.waiting_seconds,
        compute_seconds=costs.transform_seconds,
        collate_seconds=costs.collation_seconds,
        hot_lines=hot_lines,
        transforms=transforms,
        samples=timings.samples,
        slowest=timings.slowest,
        change=advice.change,
        advice=advice.text,
        speedup=advice.speedup,
        notes=tuple(notes),
    )


def _seconds_per_batch(loader: DataLoader[Any]) -> tuple[float, float | None]:
    """What the loop has spent on its own work, and on waiting if that is known."""
    stats = loader.stats() if isinstance(loader, SafeDataLoader) else None
    if not stats or not stats.batches or not stats.loop_seconds:
        return 0.0, None
    return max(0.0, stats.loop_seconds - stats.wait_seconds) / stats.batches, stats.wait_seconds / stats.batches


def _loop(loader: DataLoader[Any], timings: tasks.Timings, process_start_seconds: float, step_seconds: float) -> Loop:
    running = loader.plan if isinstance(loader, SafeDataLoader) and loader.stats().batches else loader
    reads_at_once = getattr(loader, "fetch_concurrency", None) or 1
    return Loop(
        timings.costs,
        cpus_per_rank(),
        running.num_workers,
        AUTO_READS_AT_ONCE if isinstance(reads_at_once, str) else reads_at_once,
        loader.persistent_workers,
        process_start_seconds + max(0.0, timings.first_sample_seconds - timings.costs.seconds),
        step_seconds,
    )


def _advice(
    loader: DataLoader[Any],
    setup: LoaderSetup,
    allowance: Allowance,
    loop: Loop,
    wait_seconds: float | None,
    line: HotSpot | None,
) -> Advice:
    is_ours = isinstance(loader, SafeDataLoader)
    if is_ours and is_gathered(loader):
        text = "Nothing: memsafe gathers a TensorDataset's batch in one step, far faster than this."
        has_workers = loader.num_workers and not isinstance(loader.num_workers, AutoWorkers)
        return Advice("none", text + " It needs no workers, so num_workers=0 may be faster still." * bool(has_workers))
    if isinstance(loader, SafeDataLoader) and wait_seconds is not None:
        wait_seconds = loop.lasting_wait_seconds(wait_seconds, loader.stats().batches)
    model = MemoryModel.of(setup, loop.costs, loader.pin_memory and bool(allowance.machine.cuda_available), not is_ours)
    # Asking for more is no use where the loader chooses, or already runs fewer than it may.
    is_as_asked = not isinstance(loader.num_workers, AutoWorkers) and loop.num_workers == loader.num_workers

    def fits(num_workers: int) -> bool:
        return is_as_asked and allowance.shortage(model.need(num_workers, loader.prefetch_factor or 2)) is None

    return advise(loop, wait_seconds, line, iterable=setup.iterable, fits=fits)
