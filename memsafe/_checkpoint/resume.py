"""Restores an epoch to the position in a checkpoint. The sampler is run again, and a stream is reloaded or replayed.

Map-style samples are not read again, except for batches made since the dataset's `state_dict` was last read. The
caller's global random state is left unchanged, unless the dataset's `load_state_dict` sets it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from memsafe._base import notices
from memsafe._checkpoint import checkpoint, order
from memsafe._checkpoint.adaptation import adapt as adapt
from memsafe._checkpoint.adaptation import differences as differences
from memsafe._checkpoint.checkpoint import Checkpoint
from memsafe._inspection import randomness
from memsafe._lanes import positions
from memsafe._lanes.runner import LaneRunner
from memsafe._lanes.state import LaneState
from memsafe._runtime.reporter import Reporter
from memsafe._sampling.epoch import Epoch
from memsafe._sampling.feed import IndexFeed
from memsafe._sampling.layout import rank_of
from memsafe._sampling.schedule import Draw, Lane, Schedule

_TOPIC_LENGTH = 40  # Notices of one kind start with the same words, so a prefix identifies the kind.
_REPLAY_WARNING = (
    "resuming reads the first {} batches of this iterable dataset again and throws them away. To seek instead, give "
    "the dataset or its iterator `state_dict` and `load_state_dict`, and load each rank's own state."
)
_EPOCH_REPLAY_WARNING = (
    "resuming reads the last epoch of this iterable dataset again and throws it away, since reading changes the "
    "dataset. To seek instead, give it `state_dict` and `load_state_dict`, and load each rank's own state."
)
_UNCHECKED_WARNING = (
    "the rows of this iterable dataset cannot be checked against the loaded state, which is from another rank or from "
    "memsafe 0.2. If its order is not repeatable, rows are lost and others are repeated: seed its shuffles. If its own "
    '`state_dict` leaves out a shuffle buffer, pass stream_resume="replay".'
)


def load(state: Mapping[str, Any], loader: DataLoader[Any]) -> Checkpoint | None:
    """Decode a state for `adapt`. If it holds no position, warn and return None."""
    if isinstance(state, Mapping) and not state:  # `state_dict()` returns this on an unsupported torch.
        notices.warn("this loader state is empty, so it holds no position. The epoch starts afresh.")
        return None
    saved = checkpoint.from_state(state)
    _warn_of_lost_dataset_state(saved, loader)
    # Ranks that were seeded alike may shuffle from the global generators, which must then stay in step.
    if saved.rank != rank_of(loader) and saved.initial_seed != str(torch.initial_seed()):
        saved = replace(saved, random_at_save=None, random_before_read_ahead=None)
    return saved


def between_epochs(loader: DataLoader[Any], saved: Checkpoint, lanes: list[Lane] | None = None) -> None:
    """Restore the samplers and any persistent lanes from a checkpoint that was taken between epochs."""
    order.between_epochs(loader, saved)
    states = [lane.state for lane in saved.lanes] if lanes else [saved.without_workers]
    if not all(state.for_next_epoch().can_seek for state in states) and _seeks(loader):
        notices.warn(_EPOCH_REPLAY_WARNING)
    for lane, saved_lane in zip(lanes or (), saved.lanes, strict=False):
        lane.delivered = resumed(saved_lane.state, loader)


def without_workers(
    loader: DataLoader[Any], saved: Checkpoint, reporter: Reporter, runner: LaneRunner, feed: IndexFeed
) -> tuple[Epoch, Iterator[Any]]:
    """Resume an epoch with `num_workers=0`. Return the epoch and the iterator over its remaining indices."""
    iterable, state = isinstance(loader.dataset, IterableDataset), resumed(saved.without_workers, loader)
    _warn_of_replay([state], saved, loader, reporter)
    reporter.flush_warnings()
    # A stream has no indices to draw again, and its reader starts from the generators as `iter()` found them.
    to_rerun = replace(saved, first_pull=None, pulled=0) if iterable else saved
    with order.rerun(loader, to_rerun, feed) as (epoch, position):
        if iterable:
            epoch.first_pull = saved.first_pull
            # Stock draws the base seed at this point.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        runner.open_without_workers(state, is_loaded=True, datapipe_seed=saved.datapipe_seed)
        after_stream = randomness.capture()
    # The dataset's `state_dict` includes these global generators.
    if runner.stream and (names := runner.stream.generators_set):
        randomness.restore(randomness.capture()._replace(**{name: getattr(after_stream, name) for name in names}))
    runner.load_without_workers(state)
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
        lane.delivered = resumed(saved_lane.state, loader)
        lane.delivered_batches = saved_lane.batches
        lane.ended = saved_lane.ended
    _warn_of_replay([lane.delivered for lane in schedule.lanes if not lane.ended], saved, loader, reporter)
    schedule.pulled, schedule.next_lane, epoch.schedule = saved.pulled, saved.next_lane, schedule
    return epoch


def report(state: LaneState, reporter: Reporter) -> None:
    """Warn the user of anything that went wrong while the lane's stream was restored."""
    if state.notice:
        reporter.warn_once(state.notice[:_TOPIC_LENGTH], state.notice)


def resumed(state: LaneState, loader: DataLoader[Any]) -> LaneState:
    return state.without_notice(tolerant=not getattr(loader, "exact", False))


def _warn_of_lost_dataset_state(saved: Checkpoint, loader: DataLoader[Any]) -> None:
    states = [state.dataset_state for state in (saved.without_workers, *(lane.state for lane in saved.lanes))]
    if lost := next((each for each in states if each and not positions.may_load(loader.dataset, each)), None):
        why = lost.error or "loading it could write over the dataset's files or shared memory"
        notices.warn(
            f"the dataset's own `state_dict` is not restored: {why}. The indices are right, but whatever the dataset "
            "counts or draws by itself starts afresh. Have `state_dict` return only that, as plain values."
        )


def _seeks(loader: DataLoader[Any]) -> bool:
    return getattr(loader, "stream_resume", "auto") != "replay"


def _warn_of_replay(states: list[LaneState], saved: Checkpoint, loader: DataLoader[Any], reporter: Reporter) -> None:
    streams = [state.stream for state in states if state.stream and state.stream.fetches]
    was_chosen, messages = not _seeks(loader), []
    if not was_chosen and not all(stream.can_seek or stream.lossy for stream in streams):
        messages.append(_REPLAY_WARNING.format(saved.batches))
    if any(stream.digest_history is None and (was_chosen or not stream.restore_points) for stream in streams):
        messages.append("Also, " * bool(messages) + _UNCHECKED_WARNING)
    if messages:
        reporter.warn_once("replay", " ".join(messages))
