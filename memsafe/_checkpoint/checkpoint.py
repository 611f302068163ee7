"""Takes a checkpoint of a loader's position, and converts it to and from the dict that `state_dict()` returns.

To store a new field, declare it here with a type and a default. `state_codec` does the rest.
"""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from memsafe._checkpoint import migration, state_codec
from memsafe._inspection.randomness import RandomState
from memsafe._lanes.spec import is_auto
from memsafe._lanes.state import LaneState
from memsafe._lanes.state_hooks import PickledState
from memsafe._sampling import indices
from memsafe._sampling.epoch import Epoch
from memsafe._sampling.layout import Layout, flat_sampler, stock_kind
from memsafe._sampling.layout import rank_of as rank_of
from memsafe._sampling.ledger import Drawn
from memsafe._sampling.rest import Rest
from memsafe._sampling.samplers import SamplerSnapshot, capture_members, capture_state_dicts
from memsafe._torch import torch_private

VERSION = 3
LENGTHS = ("dataset length", "number of batches")
CONTENTS = "contents"
"""The key of a tuple of the checksum and the fields.

`torch.distributed.checkpoint` stores a tuple whole. Of a dict it loads only the keys that a new loader's state has.
"""
OTHER_RANKS = "other_ranks"
"""The key under which rank 0's state holds the complete states of ranks 1 and up."""
_NEW_LANE = LaneState()


@dataclass(frozen=True)
class SavedLane:
    """One lane's state and progress in a checkpoint."""

    state: LaneState = _NEW_LANE
    batches: int = 0
    ended: bool = False


@dataclass(frozen=True)
class Checkpoint:
    """A loader's position: how the epoch began, how far it has got, and each lane's state."""

    shape: dict[str, Any]
    """The sizes and settings that must match for this position to apply to a loader."""
    num_workers: int | str
    rank: int
    initial_seed: str
    members: dict[str, Any]
    finished: bool = True
    """True between epochs."""
    continues_pool: bool = False
    base_seed: int = 0
    datapipe_seed: int | None = None
    start: SamplerSnapshot | None = None
    first_pull: SamplerSnapshot | None = None
    first_index: Any = None
    batches: int = 0
    pulled: int = 0
    exhausted: bool = False
    """Whether the sampler has raised `StopIteration`. A shuffle draws random numbers to get that far."""
    pending: tuple[tuple[int, int, Any], ...] = ()
    """Each batch that was drawn but not delivered: its position, its lane, and its indices if they are integers."""
    next_lane: int = 0
    lanes: tuple[SavedLane, ...] = ()
    without_workers: LaneState = _NEW_LANE
    sampler_states: tuple[PickledState | None, ...] = ()
    round: int = 0
    bad_samples: tuple[tuple[Any, str, str], ...] = ()
    """Each bad sample's index, kind and message."""
    random_at_save: RandomState | None = None
    """The loop's global generators. They are stored only in a framework's checkpoint."""
    random_before_read_ahead: RandomState | None = None
    """The global generators as they were before the framework prefetched the batches that it had not yet used."""
    layout: Layout | None = None
    """None in a state from before layouts were stored."""
    drawn: Drawn | None = None
    rest: Rest | None = None
    """What earlier runs delivered of this epoch. If it is set, the other fields count batches from there."""
    counters: dict[str, Any] = field(default_factory=dict)
    """The samplers' numbers that change while they run, by attribute path."""
    dataset_sizes: dict[str, int] = field(default_factory=dict)


def shape_of(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the shape to compare a loaded state with. It asks a map-style dataset for its length."""
    if isinstance(loader.dataset, IterableDataset):
        return known_shape(loader, None)
    is_over_source = stock_kind(loader) in ("sequential", "random")
    return known_shape(loader, length_of(flat_sampler(loader).data_source if is_over_source else loader.dataset))


def known_shape(loader: DataLoader[Any], dataset_length: int | None) -> dict[str, Any]:
    """Return the shape without calling any `__len__` of the user's, which may draw random numbers."""
    iterable = isinstance(loader.dataset, IterableDataset)
    length = dataset_length or indices.built_in_length(loader.dataset)
    return {
        "dataset length": length,
        "number of batches": None if iterable else indices.batch_count(torch_private.index_sampler(loader), length),
        "batch_size": size if type(size := getattr(loader.batch_sampler, "batch_size", None)) is int else None,
        "drop_last": bool(loader.drop_last),
        # An iterable's workers decide its shards.
        "num_workers": int(loader.num_workers) if iterable else None,
    }


def workers_of(loader: DataLoader[Any]) -> int | str:
    return "auto" if is_auto(loader) else int(loader.num_workers)


def lanes_for(num_workers: int | str) -> int:
    return 1 if num_workers == "auto" else operator.index(num_workers)  # type: ignore[arg-type]


def take(loader: DataLoader[Any], epoch: Epoch | None, *, is_routine: bool = False) -> Checkpoint:
    """Return the loader's current position. A signal handler may call this at any point during `next()`."""
    members, own = capture_members(loader), epoch.without_workers if epoch else _NEW_LANE
    schedule = epoch.schedule.committed() if epoch and epoch.schedule else None
    if epoch and (schedule or epoch).is_drawing:  # Omit the generators: running the sampler again restores them.
        members = {path: value for path, value in members.items() if type(value) is int}
    known = known_shape(loader, None), workers_of(loader), rank_of(loader), str(torch.initial_seed()), members
    if epoch is None:
        return Checkpoint(*known)
    # Between batches it is safe to read the dataset's state, though too dear to do before every one.
    if epoch.dataset_record and not (epoch.is_drawing or is_routine):
        own = epoch.dataset_record.now()
    batches, pending = epoch.batches, schedule.pending.values() if schedule else ()
    return Checkpoint(
        *known,
        finished=epoch.finished,
        continues_pool=bool(loader.persistent_workers),
        base_seed=epoch.base_seed,
        datapipe_seed=epoch.datapipe_seed,
        start=epoch.start,
        first_pull=epoch.first_pull,
        first_index=indices.as_plain(epoch.first_index),
        batches=batches,
        pulled=schedule.pulled if schedule else batches,
        pending=tuple((position, lane, indices.as_plain(index)) for position, lane, index in pending),
        exhausted=bool(schedule and schedule.exhausted),
        next_lane=schedule.next_lane if schedule else 0,
        lanes=tuple(SavedLane(it.delivered, it.delivered_batches, it.ended) for it in schedule.lanes)
        if schedule
        else (),
        without_workers=own,
        sampler_states=capture_state_dicts(loader),
        round=epoch.round,
        rest=None if epoch.finished else epoch.rest,
    )


def to_state(checkpoint: Checkpoint) -> dict[str, Any]:
    places = {f" in DataLoader worker {number}": lane.state for number, lane in enumerate(checkpoint.lanes)}
    for place, lane in {**places, "": checkpoint.without_workers}.items():
        if lane.stream and lane.stream.fetches and (own := lane.stream.last_dataset_state) and own.error:
            raise RuntimeError(
                f'the dataset\'s `state_dict` failed{place}: {own.error}. Fix it, or pass stream_resume="replay".'
            )
    lanes = tuple(replace(lane, state=lane.state.without_notice(is_loaded=False)) for lane in checkpoint.lanes)
    own_lane = checkpoint.without_workers.without_notice(is_loaded=False)
    fields = state_codec.encode(replace(checkpoint, lanes=lanes, without_workers=own_lane), {})
    return {"version": VERSION, CONTENTS: (state_codec.checksum(fields), fields)}


def own_key() -> str | None:
    """Return the key under which a state may repeat its contents for this rank alone, if there are several."""
    world_size, rank = torch_private.world_size_and_rank()
    return f"rank {rank} of {world_size}" if world_size > 1 else None


def from_state(state: object) -> Checkpoint:
    """Validate and decode a stored state. If it holds the states of all ranks, return this rank's."""
    if not isinstance(state, Mapping):
        raise TypeError(f"expected the dict that `state_dict()` returns, not {type(state).__name__}")
    fields = dict(state)
    others, (world_size, rank) = fields.pop(OTHER_RANKS, ()), torch_private.world_size_and_rank()
    if not isinstance(others, list | tuple):
        raise ValueError(
            f"this loader state is damaged: `{OTHER_RANKS}` is no list. Load an earlier one, or start afresh"
        )
    if rank and len(others) == world_size - 1 and others[rank - 1] is not None:
        return from_state(others[rank - 1])
    version = fields.pop("version", None)
    if type(version) is not int or version < 1:
        raise ValueError("this is not a memsafe loader's state, or it is damaged: it has no valid `version`")
    if version > VERSION:
        raise ValueError(f"this state has format version {version}, newer than {VERSION}; upgrade memsafe to load it")
    try:
        if CONTENTS in fields:
            checksum, fields = fields.get(own_key(), fields[CONTENTS])
            is_intact = checksum == state_codec.checksum(fields)
        else:  # Earlier states have their fields at the top.
            is_intact = version == 1 or fields.pop("checksum") == state_codec.checksum(fields, covers_tensors=False)
        if not is_intact:
            raise ValueError("it does not match its checksum")
        fields = state_codec.revive(fields)
        for migrate in (migration.from_version_1, migration.from_version_2)[version - 1 :]:
            fields = migrate(fields)
        checkpoint: Checkpoint = state_codec.decode(Checkpoint, fields)
        _check_parts_agree(checkpoint)
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        problem = f"{error} is missing" if type(error) is KeyError else error
        raise ValueError(f"this loader state is damaged: {problem}. Load an earlier one, or start afresh") from error
    return checkpoint


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def _check_parts_agree(saved: Checkpoint) -> None:
    lanes, iterable = lanes_for(saved.num_workers), saved.shape["num_workers"] is not None
    if saved.finished:
        if saved.continues_pool and len(saved.lanes) != lanes:
            raise ValueError("a worker's state is missing")
        return
    if saved.start is None or len(saved.lanes) != lanes:
        raise ValueError("part of the epoch is missing")
    by_lanes, ended = sum(lane.batches for lane in saved.lanes), sum(lane.ended for lane in saved.lanes)
    # With map-style data, the lanes' counts restart from zero when the number of workers changes.
    if by_lanes > saved.batches or (by_lanes != saved.batches and lanes if iterable else ended):
        raise ValueError("its workers' batches do not add up to its own")
    positions = [position for position, _, _ in saved.pending]
    # A batch that was drawn but is neither delivered nor pending must have gone to an exhausted lane.
    unanswered = saved.pulled - saved.batches - len(positions)
    if (
        unanswered < ended
        or (unanswered and not ended)
        or len(set(positions)) < len(positions)
        or saved.next_lane >= max(1, lanes)
        or any(position >= saved.pulled or lane >= lanes for position, lane, _ in saved.pending)
    ):
        raise ValueError("its pending batches do not match its position")
