"""The stored form of a loader's position: plain values and tensors, so that `weights_only=True` can load it."""

import copy
import operator
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from memsafe._parity import indices, randomness, stream_hooks, torch_private
from memsafe._parity.epoch import Epoch, SamplerSnapshot, capture_members, samplers
from memsafe._parity.lane_state import LaneState
from memsafe._parity.randomness import RandomState
from memsafe._parity.schedule import Lane
from memsafe._parity.spec import is_auto

VERSION = 1
_TAG = "__memsafe__"


@dataclass(frozen=True)
class SavedLane:
    random: RandomState | None
    random_at_epoch_start: RandomState | None
    stream: dict[str, Any] | None
    batches: int
    ended: bool

    @property
    def state(self) -> LaneState:
        return LaneState(self.random, pickle.dumps(self.stream) if self.stream else None)


@dataclass(frozen=True)
class Checkpoint:
    shape: dict[str, Any]
    """What must be the same for the position to mean the same."""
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
    """Whether the sampler has said that it has no more, which for a shuffle takes a draw of its own."""
    pending: tuple[tuple[int, int, Any], ...] = ()
    """Position, lane and, if they are plain, indices of each batch that was drawn and not handed over."""
    next_lane: int = 0
    lanes: tuple[SavedLane, ...] = ()
    stream: dict[str, Any] | None = None


def shape_of(loader: DataLoader[Any]) -> dict[str, Any]:
    iterable = isinstance(loader.dataset, IterableDataset)
    return {
        "dataset length": length_of(loader.dataset),
        "number of batches": None if iterable else length_of(torch_private.index_sampler(loader)),
        "batch_size": getattr(loader.batch_sampler, "batch_size", None),
        "drop_last": bool(loader.drop_last),
        # An iterable's workers decide its shards.
        "num_workers": int(loader.num_workers) if iterable else None,
    }


def workers_of(loader: DataLoader[Any]) -> int | str:
    return "auto" if is_auto(loader) else int(loader.num_workers)


def lanes_for(num_workers: int | str) -> int:
    return 1 if num_workers == "auto" else operator.index(num_workers)  # type: ignore[arg-type]


def rank_of(loader: DataLoader[Any]) -> int:
    for sampler in samplers(loader):
        if type(rank := getattr(sampler, "rank", None)) is int:
            return rank
    world_size, rank = torch_private.world_size_and_rank()
    named = os.environ.get("RANK", "")
    return int(named) if world_size == 1 and named.isdecimal() else rank


def take(loader: DataLoader[Any], epoch: Epoch | None) -> Checkpoint:
    known = (
        shape_of(loader),
        workers_of(loader),
        rank_of(loader),
        str(torch.initial_seed()),
        capture_members(loader),
    )
    if epoch is None:
        return Checkpoint(*known)
    schedule = epoch.schedule
    return Checkpoint(
        *known,
        finished=epoch.finished,
        continues_pool=bool(loader.persistent_workers),
        base_seed=epoch.base_seed,
        datapipe_seed=epoch.datapipe_seed,
        start=epoch.start,
        first_pull=epoch.first_pull,
        first_index=indices.as_plain(epoch.first_index),
        batches=epoch.batches,
        pulled=schedule.pulled if schedule else epoch.batches,
        pending=tuple((t.position, t.lane.id, indices.as_plain(t.index)) for t in schedule.pending) if schedule else (),
        exhausted=bool(schedule and schedule.exhausted),
        next_lane=schedule.next_lane if schedule else 0,
        lanes=tuple(map(_save_lane, schedule.lanes)) if schedule else (),
        stream=epoch.fetcher
        and {**stream_hooks.save(epoch.fetcher), "between_epochs": epoch.finished or not epoch.batches},
    )


def to_state(checkpoint: Checkpoint) -> dict[str, Any]:
    return {"version": VERSION, **{name: _plain(value) for name, value in vars(checkpoint).items()}}


def from_state(state: object) -> Checkpoint:
    if not isinstance(state, Mapping):
        raise TypeError(f"expected the dict that `state_dict()` returns, not {type(state).__name__}")
    version = state.get("version")
    if type(version) is not int or version < 1:
        raise ValueError("this is not a memsafe loader's state, or it is damaged: it has no valid `version`")
    if version > VERSION:
        raise ValueError(f"this state has format version {version}, newer than {VERSION}; upgrade memsafe to load it")
    try:
        values = {each.name: _revive(state[each.name]) for each in fields(Checkpoint)}
        values["start"], values["first_pull"] = _moment(values["start"]), _moment(values["first_pull"])
        values["lanes"] = tuple(_load_lane(**lane) for lane in values["lanes"])
        checkpoint = Checkpoint(**values)
        _validate(checkpoint)
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        problem = f"{error} is missing" if type(error) is KeyError else error
        raise ValueError(f"this loader state is damaged: {problem}. Load an earlier one, or start afresh") from error
    return checkpoint


def length_of(thing: Any) -> int | None:
    try:
        return len(thing)
    except (TypeError, NotImplementedError):
        return None


def _save_lane(lane: Lane) -> SavedLane:
    stream = pickle.loads(lane.delivered.hooks) if lane.delivered.hooks else None
    if stream and "error" in stream:
        raise RuntimeError(f"the dataset's `state_dict` failed in DataLoader worker {lane.id}: {stream['error']}")
    if stream and lane.delivered.between_epochs:
        stream["between_epochs"] = True
    return SavedLane(lane.delivered.random, lane.at_epoch_start.random, stream, lane.delivered_batches, lane.ended)


def _load_lane(random: Any, random_at_epoch_start: Any, **others: Any) -> SavedLane:
    return SavedLane(_random_state(random), _random_state(random_at_epoch_start), **others)


def _moment(value: Any) -> SamplerSnapshot | None:
    return value and SamplerSnapshot(RandomState(*_random_state(value[0]) or ()), dict(value[1]))


def _random_state(value: Any) -> RandomState | None:
    if value is None:
        return None
    state = RandomState(*value)
    with randomness.preserved():
        randomness.restore(state)  # Each generator checks its own part.
    return state


def _validate(saved: Checkpoint) -> None:
    kinds: dict[str, type] = {
        "shape": dict,
        "members": dict,
        "initial_seed": str,
        "finished": bool,
        "continues_pool": bool,
    }
    kinds["exhausted"] = bool
    kinds |= dict.fromkeys(("rank", "base_seed", "batches", "pulled", "next_lane"), int)
    for name, kind in kinds.items():
        value = getattr(saved, name)
        if type(value) is not kind or (isinstance(value, int) and value < 0):
            raise ValueError(f"`{name}` cannot be {value!r}")
    optional: dict[str, Any] = {"datapipe_seed": int, "first_index": int | list, "stream": dict}
    for name, kind in optional.items():
        if not isinstance(value := getattr(saved, name), kind | None):
            raise ValueError(f"`{name}` cannot be {value!r}")
    lanes = lanes_for(saved.num_workers)
    if saved.batches > saved.pulled:
        raise ValueError("it has handed over more batches than it drew")
    if any(type(lane.batches) is not int or lane.batches < 0 for lane in saved.lanes):
        raise ValueError("a worker's count of batches is not valid")
    if not saved.finished and (saved.start is None or len(saved.lanes) != lanes):
        raise ValueError("part of the epoch is missing")
    if saved.next_lane >= max(1, lanes) or not all(
        0 <= position < saved.pulled and 0 <= lane < lanes for position, lane, _ in saved.pending
    ):
        raise ValueError("its pending batches do not match its position")


def _plain(value: Any) -> Any:
    """A copy in which the types that not every torch loads with `weights_only=True` are spelt out."""
    if isinstance(value, SavedLane):
        return _plain(vars(value))
    if type(value) is bytes:
        return {_TAG: "bytes", "data": torch.tensor(np.frombuffer(value, np.uint8), device="cpu")}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: kind, "dtype": value.dtype.str, "shape": list(value.shape), "data": _plain(value.tobytes())}
    if type(value) in (set, frozenset):
        return {_TAG: "set", "data": _plain(list(value))}
    if type(value) is int and not -(2**63) <= value < 2**63:
        return {_TAG: "int", "data": hex(value)}
    if type(value) in (int, str, bool):
        return value
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple, SamplerSnapshot, RandomState):
        return (list if type(value) is list else tuple)(map(_plain, value))
    return copy.deepcopy(value)


def _revive(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_revive, value))
    if type(value) is not dict:
        return copy.deepcopy(value)
    if _TAG not in value:
        return {key: _revive(item) for key, item in value.items()}
    kind, data = value[_TAG], _revive(value["data"])
    if kind in ("array", "scalar"):
        array = np.frombuffer(data, value["dtype"]).reshape(value["shape"]).copy()
        return array if kind == "array" else array[()]
    return {"bytes": lambda: data.cpu().numpy().tobytes(), "set": lambda: set(data), "int": lambda: int(data, 16)}[
        kind
    ]()
