"""Restores an epoch to the position in a checkpoint. The sampler is run again, and a stream is reloaded or replayed.

Map-style samples are not read again, except for batches made since the dataset's `state_dict` was last read. The
caller's global random state is left unchanged, unless the dataset's `load_state_dict` sets it.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from memsafe._base import notices
from memsafe._checkpoint import checkpoint
from memsafe._checkpoint.checkpoint import Checkpoint, SavedLane
from memsafe._inspection import randomness
from memsafe._inspection.dataset_contents import DatasetSnapshot
from memsafe._lanes import positions, state_hooks
from memsafe._lanes.runner import LaneRunner
from memsafe._lanes.state import LaneState
from memsafe._lanes.state_hooks import PickledState
from memsafe._runtime.reporter import Reporter
from memsafe._sampling import indices
from memsafe._sampling.epoch import Epoch, SamplerSnapshot, capture_members, restore_members, samplers
from memsafe._sampling.schedule import Draw, Lane, Schedule
from memsafe._torch import torch_private

Iterate = Callable[[], Iterator[Any]]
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


class SamplerEndedEarly(Exception):
    """The state is for a longer epoch. No length could be compared when it was loaded, so this shows only later."""


def warn_of_mismatch(changes: object) -> None:
    notices.warn(f"ignoring a loader state that no longer fits: {changes}. The epoch starts afresh.")


def load(state: Mapping[str, Any], loader: DataLoader[Any]) -> Checkpoint | None:
    """Decode a state for `adapt`. If it does not fit this loader, warn and return None."""
    if isinstance(state, Mapping) and not state:  # `state_dict()` returns this on an unsupported torch.
        notices.warn("this loader state is empty, so it holds no position. The epoch starts afresh.")
        return None
    saved, shape = checkpoint.from_state(state), checkpoint.shape_of(loader)
    if changes := differences(saved.shape, shape):
        warn_of_mismatch(changes)
        return None
    _warn_of_lost_dataset_state(saved, loader)
    if saved.rank != checkpoint.rank_of(loader):
        saved = replace(saved, random_at_save=None, random_before_read_ahead=None)
    return saved


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """Describe how two shapes differ, or return an empty string. A length counts only if both sides know it."""
    unknown = [key for key in checkpoint.LENGTHS if before.get(key) is None or now.get(key) is None]
    changed = [key for key in now if key not in unknown and before.get(key) != now[key]]
    return "; ".join(f"{key} was {before.get(key)} and is {now[key]}" for key in changed)


def adapt(saved: Checkpoint, loader: DataLoader[Any]) -> Checkpoint | None:
    """Adapt a checkpoint to this loader's rank and number of workers. If that is impossible, warn and return None."""
    if saved.rank != checkpoint.rank_of(loader):
        saved = _for_another_rank(saved, loader)
    if saved.num_workers != checkpoint.workers_of(loader):
        return _for_other_workers(saved, loader)
    return replace(saved, continues_pool=saved.continues_pool and loader.persistent_workers)


def between_epochs(loader: DataLoader[Any], saved: Checkpoint, lanes: list[Lane] | None = None) -> None:
    """Restore the samplers and any persistent lanes from a checkpoint that was taken between epochs."""
    # If a sampler has `set_epoch`, the user has already set the coming epoch's number, so keep that.
    settable = any(hasattr(sampler, "set_epoch") for sampler in samplers(loader))
    members = {**capture_members(loader), **(_generators(saved.members) if settable else saved.members)}
    if any(saved.sampler_states):
        with randomness.preserved():
            _load_samplers(loader, saved.sampler_states)
    restore_members(loader, members)
    states = [lane.state for lane in saved.lanes] if lanes else [saved.without_workers]
    if not all(state.for_next_epoch().can_seek for state in states) and _seeks(loader):
        notices.warn(_EPOCH_REPLAY_WARNING)
    for lane, saved_lane in zip(lanes or (), saved.lanes, strict=False):
        lane.delivered = resumed(saved_lane.state, loader)


def without_workers(
    loader: DataLoader[Any], saved: Checkpoint, reporter: Reporter, runner: LaneRunner, iterate: Iterate
) -> tuple[Epoch, Iterator[Any]]:
    """Resume an epoch with `num_workers=0`. Return the epoch and the iterator over its remaining indices."""
    iterable, state = isinstance(loader.dataset, IterableDataset), resumed(saved.without_workers, loader)
    _warn_of_replay([state], saved, loader, reporter)
    reporter.flush_warnings()
    with _rerun(loader, saved, iterate) as (epoch, index_batches):
        if iterable:
            # Stock draws the base seed at this point.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
        else:
            if saved.first_pull:
                saved.first_pull.restore(loader)
            _run_sampler(epoch, index_batches, saved.batches, {})
        runner.open_without_workers(state, is_loaded=True, datapipe_seed=saved.datapipe_seed)
        after_stream = randomness.capture()
    # The dataset's `state_dict` includes these global generators.
    if runner.stream and (names := runner.stream.generators_set):
        randomness.restore(randomness.capture()._replace(**{name: getattr(after_stream, name) for name in names}))
    runner.load_without_workers(state)
    _check_order(epoch, saved, reporter)
    return epoch, index_batches


def with_workers(
    loader: DataLoader[Any], saved: Checkpoint, reporter: Reporter, schedule: Schedule, iterate: Iterate
) -> Epoch:
    """Fill `schedule` with a checkpoint's lanes and pending batches, and return the resumed epoch."""
    for lane, saved_lane in zip(schedule.lanes, saved.lanes, strict=True):
        lane.delivered = resumed(saved_lane.state, loader)
        lane.delivered_batches = saved_lane.batches
        lane.ended = saved_lane.ended
    _warn_of_replay([lane.delivered for lane in schedule.lanes if not lane.ended], saved, loader, reporter)
    pending = {position: (lane, index) for position, lane, index in saved.pending}
    with _rerun(loader, saved, iterate) as (epoch, schedule.indices):
        if saved.first_pull:
            saved.first_pull.restore(loader)
        for position, index in _run_sampler(epoch, schedule.indices, saved.pulled, pending).items():
            # Prefer the saved indices: a sampler that draws lazily from the global generators gives others now.
            lane_id, saved_index = pending[position]
            schedule.pending[position] = Draw(position, lane_id, index if saved_index is None else saved_index)
        if saved.exhausted:
            schedule.exhausted = next(schedule.indices, None) is None
    schedule.pulled, schedule.next_lane, epoch.schedule = saved.pulled, saved.next_lane, schedule
    _check_order(epoch, saved, reporter)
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


def _run_sampler(epoch: Epoch, index_batches: Iterator[Any], count: int, wanted: Mapping[int, Any]) -> dict[int, Any]:
    found, position = {}, -1
    for position, index in enumerate(islice(index_batches, count)):
        if position == 0:
            epoch.first_index = indices.detached(index)
        if position in wanted:
            found[position] = indices.detached(index)
    if position + 1 < count:
        raise SamplerEndedEarly(f"{count} batches had been drawn, and the sampler now gives only {position + 1}")
    return found


def _load_samplers(loader: DataLoader[Any], states: tuple[PickledState | None, ...]) -> None:
    for sampler, state in reversed([*zip(samplers(loader), states, strict=False)]):
        if state and state.pickled and state_hooks.has_hooks(sampler):
            state_hooks.load_sampler(sampler, state)


def _state_dicts_fit(loader: DataLoader[Any], saved: Checkpoint, start: SamplerSnapshot) -> bool:
    """Return whether loading the samplers' `state_dict`s reproduces the epoch's first indices.

    It does not if they describe an epoch that was abandoned early, which `__iter__` would have discarded.
    """
    snapshot = DatasetSnapshot(torch_private.index_sampler(loader))
    try:
        _load_samplers(loader, start.state_dicts)
        start.restore(loader)
        first_index = next(iter(torch_private.index_sampler(loader)), None)
        return saved.first_index in (None, indices.as_plain(first_index))
    except Exception:  # The sampler may create the objects that receive its state only in `__iter__`.
        return False
    finally:
        snapshot.restore()


@contextlib.contextmanager
def _rerun(loader: DataLoader[Any], saved: Checkpoint, iterate: Iterate) -> Iterator[tuple[Epoch, Iterator[Any]]]:
    """Rewind the samplers to the epoch's start and yield a new index iterator. On exit, set their saved generators."""
    assert saved.start is not None
    members = capture_members(loader)
    with randomness.preserved():
        if any(saved.start.state_dicts) and _state_dicts_fit(loader, saved, saved.start):
            _load_samplers(loader, saved.start.state_dicts)
        saved.start.restore(loader)
        epoch = Epoch(
            saved.base_seed, saved.start, saved.datapipe_seed, first_pull=saved.first_pull, batches=saved.batches
        )
        epoch.round = saved.round
        try:
            yield epoch, iterate()
        except SamplerEndedEarly:
            restore_members(loader, members)
            raise
    is_whole = saved.members.keys() >= saved.start.members.keys()  # False if it was saved during a draw.
    restore_members(loader, {**members, **saved.members} if is_whole else saved.members)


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
    """Adapt another rank's checkpoint: keep its position, and only the state that this rank would have shared."""
    seeded_alike = saved.initial_seed == str(torch.initial_seed())
    keeps_random = seeded_alike and not loader.worker_init_fn
    lanes = [replace(lane, state=_without_rows(lane.state, keeps_random)) for lane in saved.lanes]
    saved = replace(saved, start=saved.start and saved.start._replace(state_dicts=()), sampler_states=())
    if not keeps_random:
        saved = replace(saved, base_seed=_another_seed(saved, checkpoint.rank_of(loader)))
    if not seeded_alike:
        numbers = {path: value for path, value in saved.members.items() if path not in _generators(saved.members)}
        start = saved.start and SamplerSnapshot(
            randomness.capture(), {path: saved.start.members.get(path) for path in numbers}
        )
        saved = replace(saved, members=numbers, start=start, first_pull=None)
    pending = tuple((position, lane, None) for position, lane, _ in saved.pending)
    own = _without_rows(saved.without_workers, seeded_alike)
    return replace(saved, lanes=tuple(lanes), pending=pending, first_index=None, without_workers=own)


def _without_rows(state: LaneState, keeps_random: bool) -> LaneState:
    stream = state.stream and state.stream.counts_only(keeps_random)
    return state._replace(dataset_state=None, replay=None, stream=stream) if keeps_random else LaneState(stream=stream)


def _for_other_workers(saved: Checkpoint, loader: DataLoader[Any]) -> Checkpoint | None:
    num_workers = checkpoint.workers_of(loader)
    workers = checkpoint.lanes_for(num_workers)
    if saved.finished:
        return replace(saved, num_workers=num_workers, continues_pool=False, lanes=(), without_workers=LaneState())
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
        lanes=(SavedLane(),) * workers,
        without_workers=LaneState(),
    )


def _another_seed(saved: Checkpoint, salt: int) -> int:
    """Return a new base seed, so that lanes which start afresh do not repeat the epoch's first random numbers."""
    return (saved.base_seed + (salt + 1) * 1_000_003) % 2**62


def _generators(members: dict[str, Any]) -> dict[str, Any]:
    return {path: value for path, value in members.items() if type(value) is not int}
