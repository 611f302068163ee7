"""Puts an epoch back where a checkpoint left it. The sampler is run again; map-style data is not read.

The caller's global random state is the same afterwards as before.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from memsafe._base import notices
from memsafe._loader import checkpoint, lightning
from memsafe._loader.checkpoint import Checkpoint, SavedLane
from memsafe._parity import indices, randomness, torch_private
from memsafe._parity.epoch import Epoch, SamplerSnapshot, capture_members, restore_members, samplers
from memsafe._parity.lane_state import LaneState
from memsafe._parity.schedule import Lane, Schedule, Task
from memsafe._runtime.reporter import Reporter

_REPLAY_WARNING = (
    "resuming reads the first {} batches of this iterable dataset again and throws them away. To seek instead, give "
    "the dataset or its iterator `state_dict` and `load_state_dict`, and load each rank's own state."
)


def adapt(saved: Checkpoint, loader: DataLoader[Any]) -> Checkpoint | None:
    """The checkpoint as it applies to this loader on this rank, or None, with a warning, if it does not."""
    shape = checkpoint.shape_of(loader)
    if differences := [
        f"{key} was {saved.shape.get(key)} and is {now}" for key, now in shape.items() if saved.shape.get(key) != now
    ]:
        notices.warn(f"ignoring a loader state that no longer fits: {'; '.join(differences)}. The epoch starts afresh.")
        return None
    if saved.batches == lightning.epoch_batches(loader, shape["number of batches"]):
        # Lightning never asks for the batch after its last, and goes on from such a state with the next epoch.
        saved = replace(saved, finished=True)
        # Lightning starts iterating before it sets the epoch.
        for sampler in samplers(loader):
            if hasattr(sampler, "set_epoch") and (epochs := [n for n in saved.members.values() if type(n) is int]):
                sampler.set_epoch(max(epochs) + 1)
    if saved.rank != checkpoint.rank_of(loader):
        saved = _for_another_rank(saved, loader)
    if saved.num_workers != checkpoint.workers_of(loader):
        return _for_other_workers(saved, loader)
    return replace(saved, continues_pool=saved.continues_pool and loader.persistent_workers)


def between_epochs(loader: DataLoader[Any], saved: Checkpoint, lanes: list[Lane] | None = None) -> None:
    # The caller has set the epoch number for the epoch to come, unless the sampler counts for itself.
    settable = any(hasattr(sampler, "set_epoch") for sampler in samplers(loader))
    restore_members(loader, _generators(saved.members) if settable else saved.members)
    for lane, saved_lane in zip(lanes or (), saved.lanes, strict=False):
        lane.delivered = saved_lane.state


def direct(
    loader: DataLoader[Any], saved: Checkpoint, reporter: Reporter, open_fetcher: Callable[[Any], Any]
) -> tuple[Epoch, Iterator[Any], Any]:
    iterable = isinstance(loader.dataset, IterableDataset)
    with _rerun(loader, saved) as (epoch, index_batches):
        torch_private.seed_datapipe(loader.dataset, saved.datapipe_seed)
        if iterable:
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)  # The base seed came next.
        fetcher = open_fetcher(saved.stream)
        if saved.first_pull:
            saved.first_pull.restore(loader)
        replays = iterable and saved.stream is None and saved.batches > 0
        if replays:
            reporter.warn_once("replay", _REPLAY_WARNING.format(saved.batches))
        for position, index in enumerate(islice(index_batches, saved.batches)):
            if position == 0:
                epoch.first_index = index
            if replays:
                with contextlib.suppress(Exception):  # The loop has had these batches, and their errors, before.
                    fetcher.fetch(index)
    _check_order(epoch, saved, reporter)
    return epoch, index_batches, fetcher


def pooled(loader: DataLoader[Any], saved: Checkpoint, reporter: Reporter, schedule: Schedule) -> Epoch:
    iterable = isinstance(loader.dataset, IterableDataset)
    for lane, saved_lane in zip(schedule.lanes, saved.lanes, strict=True):
        lane.at_epoch_start = LaneState(saved_lane.random_at_epoch_start)
        lane.made = saved_lane.state
        if iterable and saved_lane.stream is None and saved_lane.batches and not saved_lane.ended:
            lane.made = LaneState(saved_lane.random_at_epoch_start, skip=saved_lane.batches)
            reporter.warn_once("replay", _REPLAY_WARNING.format(saved.batches))
        lane.delivered, lane.delivered_batches = lane.made, saved_lane.batches
        lane.ran_dry = lane.ended = saved_lane.ended
    pending = {position: (lane, index) for position, lane, index in saved.pending}
    with _rerun(loader, saved) as (epoch, schedule.indices):
        if saved.first_pull:
            saved.first_pull.restore(loader)
        for position, index in enumerate(islice(schedule.indices, saved.pulled)):
            if position == 0:
                epoch.first_index = index
            if position in pending:
                # A sampler that draws from the global state as it goes cannot be run again to the same effect.
                lane_id, saved_index = pending[position]
                schedule.add(Task(position, schedule.lanes[lane_id], index if saved_index is None else saved_index))
        if saved.exhausted:
            schedule.exhausted = next(schedule.indices, None) is None
    schedule.pulled, schedule.next_lane, epoch.schedule = saved.pulled, saved.next_lane, schedule
    _check_order(epoch, saved, reporter)
    return epoch


@contextlib.contextmanager
def _rerun(loader: DataLoader[Any], saved: Checkpoint) -> Iterator[tuple[Epoch, Iterator[Any]]]:
    assert saved.start is not None
    members = capture_members(loader)
    with randomness.preserved():
        saved.start.restore(loader)
        epoch = Epoch(
            saved.base_seed, saved.start, saved.datapipe_seed, first_pull=saved.first_pull, batches=saved.batches
        )
        yield epoch, indices.iterate(torch_private.index_sampler(loader))
    restore_members(loader, {**members, **saved.members})


def _check_order(epoch: Epoch, saved: Checkpoint, reporter: Reporter) -> None:
    if (
        saved.first_index is not None
        and epoch.first_index is not None
        and indices.as_plain(epoch.first_index) != saved.first_index
    ):
        reporter.warn_once(
            "order",
            "the sampler gives another order than when the state was saved, so this epoch may repeat or miss samples. "
            "Have it draw from a generator that it holds, from the global ones, or from its `epoch` attribute.",
        )


def _for_another_rank(saved: Checkpoint, loader: DataLoader[Any]) -> Checkpoint:
    """Keep the position. Of the rest, keep only what this rank would have had too."""
    seeded_alike = saved.initial_seed == str(torch.initial_seed())
    lanes = [replace(lane, stream=None) for lane in saved.lanes]
    if not seeded_alike or loader.worker_init_fn:
        lanes = [replace(lane, random=None, random_at_epoch_start=None) for lane in lanes]
        saved = replace(saved, base_seed=_another_seed(saved, checkpoint.rank_of(loader)))
    if not seeded_alike:
        numbers = {path: value for path, value in saved.members.items() if path not in _generators(saved.members)}
        start = saved.start and SamplerSnapshot(
            randomness.capture(), {path: saved.start.members.get(path) for path in numbers}
        )
        saved = replace(saved, members=numbers, start=start, first_pull=None)
    pending = tuple((position, lane, None) for position, lane, _ in saved.pending)
    return replace(saved, lanes=tuple(lanes), pending=pending, first_index=None, stream=None)


def _for_other_workers(saved: Checkpoint, loader: DataLoader[Any]) -> Checkpoint | None:
    num_workers = checkpoint.workers_of(loader)
    workers = checkpoint.lanes_for(num_workers)
    if saved.finished:
        return replace(saved, num_workers=num_workers, continues_pool=False, lanes=(), stream=None)
    in_order = [position for position, _, _ in saved.pending] == list(range(saved.batches, saved.pulled))
    if not workers and not in_order:
        notices.warn("ignoring a loader state that was saved out of order, which takes workers to resume.")
        return None
    notices.warn(
        f"this loader state was saved with num_workers={saved.num_workers}, not {num_workers}. The remaining batches "
        "have the same indices, but other random augmentations."
    )
    return replace(
        saved,
        num_workers=num_workers,
        base_seed=_another_seed(saved, saved.batches),
        first_pull=saved.first_pull or saved.start,
        pending=tuple((position, position % workers, index) for position, _, index in saved.pending if workers),
        pulled=saved.pulled if workers else saved.batches,
        next_lane=saved.pulled % workers if workers else 0,
        lanes=(SavedLane(None, None, None, 0, False),) * workers,
    )


def _another_seed(saved: Checkpoint, salt: int) -> int:
    """Workers that start afresh must not repeat the draws with which the epoch began."""
    return (saved.base_seed + (salt + 1) * 1_000_003) % 2**62


def _generators(members: dict[str, Any]) -> dict[str, Any]:
    return {path: value for path, value in members.items() if type(value) is not int}
