"""Records how far an epoch has got. The record outlives the iterator, so a checkpoint can be taken after `break`."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader

from memsafe._inspection import randomness
from memsafe._inspection.randomness import RandomState
from memsafe._lanes import state_hooks
from memsafe._lanes.positions import PositionReader
from memsafe._lanes.state import LaneState
from memsafe._lanes.state_hooks import PickledState
from memsafe._sampling.schedule import Schedule


class SamplerSnapshot(NamedTuple):
    """The known sources of a sampler's order: the global generators, its own generators and epoch, and its state."""

    random: RandomState
    members: dict[str, Any]
    state_dicts: tuple[PickledState | None, ...] = ()
    """Each sampler's `state_dict`. `restore` does not load these, since loading one may have side effects."""

    @classmethod
    def capture(cls, loader: DataLoader[Any]) -> "SamplerSnapshot":
        return cls(randomness.capture(), capture_members(loader), capture_state_dicts(loader))

    def restore(self, loader: DataLoader[Any]) -> None:
        randomness.restore(self.random)
        restore_members(loader, self.members)


@dataclass
class Epoch:
    """One epoch's seeds and progress, from which a checkpoint is built."""

    base_seed: int
    start: SamplerSnapshot
    """Taken just before `iter(sampler)`."""
    datapipe_seed: int | None = None
    schedule: Schedule | None = None
    """Set only with workers."""
    first_pull: SamplerSnapshot | None = None
    """With no workers: taken just before the first indices are drawn, which is when the loop first asks for a batch."""
    without_workers: LaneState = field(default_factory=LaneState)
    """With no workers: the dataset's state after the last batch that the loop received."""
    positions: PositionReader | None = None
    """With no workers: the reader of a map-style dataset's `state_dict`."""
    first_index: Any = None
    batches: int = 0
    finished: bool = False
    round: int = 0
    """How many earlier epochs had the same base seed, as happens with persistent workers."""
    is_drawing: bool = False
    """With no workers: True while the sampler may have advanced for a batch that the loop has not received."""


def capture_members(loader: DataLoader[Any]) -> dict[str, Any]:
    """Return the generator states and epoch numbers of the loader and its samplers, by attribute path."""
    members: dict[str, Any] = {}
    for path, _, _, value in _members(loader):
        if isinstance(value, torch.Generator):
            members[path] = value.get_state()
        elif isinstance(value, np.random.Generator):
            members[path] = value.bit_generator.state
        elif isinstance(value, np.random.RandomState):
            members[path] = value.get_state(legacy=False)
        else:
            members[path] = value.getstate() if isinstance(value, random.Random) else value
    return members


def capture_state_dicts(loader: DataLoader[Any]) -> tuple[PickledState | None, ...]:
    return tuple(PickledState.of(each.state_dict) if state_hooks.has_hooks(each) else None for each in samplers(loader))


def restore_members(loader: DataLoader[Any], members: dict[str, Any]) -> None:
    for path, owner, name, value in _members(loader):
        if (state := members.get(path)) is None:
            continue
        if isinstance(value, torch.Generator):
            value.set_state(state.cpu())
        elif isinstance(value, np.random.Generator):
            value.bit_generator.state = state
        elif isinstance(value, np.random.RandomState):
            value.set_state(state)
        elif isinstance(value, random.Random):
            value.setstate(state)
        else:
            setattr(owner, name, state)


def samplers(loader: DataLoader[Any]) -> Iterator[Any]:
    """Yield the loader's outermost sampler, and then each sampler that it wraps."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    for _ in range(8):
        if sampler is None:
            return
        yield sampler
        attributes = getattr(sampler, "__dict__", {})
        sampler = attributes.get("sampler", attributes.get("batch_sampler"))


def _members(loader: DataLoader[Any]) -> Iterator[tuple[str, Any, str, Any]]:
    if loader.generator is not None:
        yield "generator", loader, "generator", loader.generator
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    for depth, sampler in enumerate(samplers(loader)):
        for name, value in list(getattr(sampler, "__dict__", {}).items()):
            has_state = isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
            if has_state or (name.strip("_") == "epoch" and type(value) is int):
                yield f"sampler{depth}.{name}", sampler, name, value
