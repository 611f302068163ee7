"""Restores an epoch to the position in a checkpoint. The sampler is run again, and each lane is restored.

The caller's global random state is left unchanged, unless a stream's `load_state_dict` sets it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from memsafe._base import notices
from memsafe._checkpoint import checkpoint, lane_resume, order
from memsafe._checkpoint.adaptation import adapt as adapt
from memsafe._checkpoint.adaptation import differences as differences
from memsafe._checkpoint.checkpoint import Checkpoint
from memsafe._inspection import randomness
from memsafe._lanes.in_loop import LaneInLoop
from memsafe._lanes.index_history import IndexHistory
from memsafe._lanes.streams.rebuild import StartEpochAgain
from memsafe._runtime.reporter import Reporter
from memsafe._sampling.epoch import Epoch
from memsafe._sampling.feed import IndexFeed
from memsafe._sampling.layout import rank_of
from memsafe._sampling.schedule import Draw, Lane, Schedule


def load(state: Mapping[str, Any], loader: DataLoader[Any]) -> Checkpoint | None:
    """Decode a state for `adapt`. If it holds no position, warn and return None."""
    if isinstance(state, Mapping) and not state:  # `state_dict()` returns this on an unsupported torch.
        notices.warn("this loader state is empty, so it holds no position. The epoch starts afresh.")
        return None
    saved = checkpoint.from_state(state)
    lane_resume.warn_of_lost_dataset_state(saved, loader)
    # Ranks that were seeded alike may shuffle from the global generators, which must then stay in step.
    if saved.rank != rank_of(loader) and saved.initial_seed != str(torch.initial_seed()):
        saved = replace(saved, random_at_save=None, random_before_read_ahead=None)
    return saved


def between_epochs(loader: DataLoader[Any], saved: Checkpoint, lanes: list[Lane] | None = None) -> None:
    """Restore the samplers and any persistent lanes from a checkpoint that was taken between epochs."""
    order.between_epochs(loader, saved)
    states = [lane.state for lane in saved.lanes] if lanes else [saved.without_workers]
    lane_resume.warn_of_epoch_replay(states, loader)
    for lane, saved_lane in zip(lanes or (), saved.lanes, strict=False):
        lane.delivered = lane_resume.resumed(saved_lane.state)


def without_workers(
    loader: DataLoader[Any], saved: Checkpoint, reporter: Reporter, lane: LaneInLoop, feed: IndexFeed
) -> tuple[Epoch, Iterator[Any]]:
    """Resume an epoch with `num_workers=0`. Return the epoch and the iterator over its remaining indices."""
    iterable, state = isinstance(loader.dataset, IterableDataset), lane_resume.resumed(saved.without_workers)
    lane_resume.warn_of_replay([state], saved, loader, reporter)
    reporter.flush_warnings()
    # A stream has no indices to draw again, and its reader starts from the generators as `iter()` found them.
    to_rerun = replace(saved, first_pull=None, pulled=0) if iterable else saved
    history = IndexHistory(1)
    feed.history = None if iterable else history
    with order.rerun(loader, to_rerun, feed) as (epoch, position):
        if iterable:
            epoch.first_pull = saved.first_pull
            # Stock draws the base seed at this point.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        try:
            lane.restore(
                state if iterable else position.saved.without_workers,
                history.before(epoch.batches),
                saved.datapipe_seed,
            )
        except StartEpochAgain as error:
            lane_resume.warn_of_new_start(error, reporter)
            lane.restore(state.at_epoch_start(), None, saved.datapipe_seed)
            epoch.batches = 0
        after_stream = randomness.capture()
    # The dataset's `state_dict` includes these global generators.
    if lane.stream and (names := lane.stream.generators_set):
        randomness.restore(randomness.capture()._replace(**{name: getattr(after_stream, name) for name in names}))
    history.close()
    if lane.record and not iterable:
        lane.record.load_state_dict(position.saved.without_workers)
    return epoch, position.source


def with_workers(
    loader: DataLoader[Any], saved: Checkpoint, reporter: Reporter, schedule: Schedule, feed: IndexFeed
) -> Epoch:
    """Fill `schedule` with a checkpoint's lanes and pending batches, and return the resumed epoch."""
    with order.rerun(loader, saved, feed) as (epoch, (saved, schedule.indices, _, found)):
        for position, lane_id, index in saved.pending:
            # Prefer the saved indices: a sampler that draws with replacement may give others now.
            schedule.pending[position] = Draw(position, lane_id, found[position] if index is None else index)
        if saved.exhausted:
            schedule.exhausted = next(schedule.indices, None) is None
    for lane, saved_lane in zip(schedule.lanes, saved.lanes, strict=True):
        lane.delivered = lane_resume.resumed(saved_lane.state)
        lane.delivered_batches = saved_lane.batches
        lane.ended = saved_lane.ended
    lane_resume.warn_of_replay([lane.delivered for lane in schedule.lanes if not lane.ended], saved, loader, reporter)
    schedule.pulled, schedule.next_lane, epoch.schedule = saved.pulled, saved.next_lane, schedule
    return epoch
