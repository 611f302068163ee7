"""Finds a loader's samplers, and captures and restores what their order depends on."""

import itertools
import operator
import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, Sampler, SequentialSampler

from memsafe._inspection import passive, randomness
from memsafe._inspection.randomness import RandomState
from memsafe._lanes import state_hooks
from memsafe._lanes.state_hooks import PickledState

_MAX_SAMPLERS = 64
_WRAPPED_NAMES = ("sampler", "batch_sampler", "_sampler", "_batch_sampler")
_PROTOCOLS = ("__iter__", "__dict__", "__getitem__", "__next__")
_PLAIN_SAMPLERS = (BatchSampler, DistributedSampler, RandomSampler, SequentialSampler)


class SamplerSnapshot(NamedTuple):
    """The known sources of a sampler's order: the global generators, its own generators and epoch, and its state."""

    random: RandomState
    members: dict[str, Any]
    state_dicts: tuple[PickledState | None, ...] = ()
    """Each sampler's `state_dict`. `restore` does not load these, since loading one may have side effects."""
    numbers: dict[str, Any] | None = None
    """The samplers' numbers and flags. `restore` does not set these, since most are settings that a user may change."""

    @classmethod
    def capture(cls, loader: DataLoader[Any]) -> "SamplerSnapshot":
        return cls(randomness.capture(), capture_members(loader), capture_state_dicts(loader), capture_numbers(loader))

    def restore(self, loader: DataLoader[Any]) -> None:
        randomness.restore(self.random)
        restore_members(loader, self.members)


class SamplerWatch:
    """Captures a loader's samplers in each epoch. It looks at torch's plain ones again only if they have changed."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.found = samplers(loader)
        self._is_plain = all(type(each) in _PLAIN_SAMPLERS and not state_hooks.has_hooks(each) for each in self.found)
        self._look(loader)

    def has_same_samplers(self, loader: DataLoader[Any]) -> bool:
        """Call this before each epoch."""
        if self.is_unchanged():
            return True
        found = samplers(loader)
        self._look(loader)
        return len(found) == len(self.found) and all(map(operator.is_, found, self.found))

    def is_unchanged(self) -> bool:
        if not self._is_plain:
            return False
        values = [*itertools.chain(*map(dict.values, self._dicts))]
        return len(values) == len(self._values) and all(map(operator.is_, values, self._values))

    def is_unchanged_since(self, numbers: dict[str, Any]) -> bool:
        return self.is_unchanged() and numbers is self._numbers

    def numbers(self) -> dict[str, Any]:
        return self._numbers if self.is_unchanged() else numbers_of(self.found)

    def members(self, loader: DataLoader[Any]) -> dict[str, Any]:
        return self._members if self.is_unchanged() and self._members is not None else capture_members(loader)

    def snapshot(self, loader: DataLoader[Any]) -> SamplerSnapshot:
        if not self.is_unchanged():
            return SamplerSnapshot.capture(loader)
        members = capture_members(loader) if self._members is None else self._members
        return SamplerSnapshot(randomness.capture(), members, self._no_states, self._numbers)

    def _look(self, loader: DataLoader[Any]) -> None:
        if self._is_plain:
            self._dicts = list(map(attributes, self.found))
            self._values = [*itertools.chain(*map(dict.values, self._dicts))]
            self._numbers, self._no_states = numbers_of(self.found), (None,) * len(self.found)
            epochs = {path: value for path, _, _, value in _members(loader)}
            self._members = epochs if all(type(value) is int for value in epochs.values()) else None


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


def capture_numbers(loader: DataLoader[Any]) -> dict[str, Any]:
    return numbers_of(samplers(loader))


def numbers_of(found: list[Any]) -> dict[str, Any]:
    """Return the attributes of these samplers that are numbers or flags, by path."""
    return {
        f"sampler{place}.{name}": value
        for place, sampler in enumerate(found)
        for name, value in list(attributes(sampler).items())
        if type(value) in (int, float, bool)
    }


def restore_numbers(loader: DataLoader[Any], numbers: dict[str, Any]) -> None:
    """Set these attributes. None removes one, which leaves its class's default."""
    for place, sampler in enumerate(samplers(loader)):
        for path, value in numbers.items():
            owner, _, name = path.partition(".")
            if owner == f"sampler{place}" and value is None:
                attributes(sampler).pop(name, None)
            elif owner == f"sampler{place}":
                attributes(sampler)[name] = value


def counters_among(found: list[Any], before: dict[str, Any]) -> set[str]:
    """Return the paths of the numbers that have changed, other than epochs and what a `state_dict` is there for."""
    changed = {path for path, value in numbers_of(found).items() if before.get(path) != value}
    hooked = {f"sampler{place}" for place, each in enumerate(found) if changed and state_hooks.has_hooks(each)}
    return {
        path for path in changed for owner, name in [path.split(".", 1)] if not (owner in hooked or _is_epoch(name))
    }


def samplers(loader: DataLoader[Any]) -> list[Any]:
    """Return the loader's outermost sampler and all that it wraps. Checkpoints refer to each by its place here."""
    found: dict[int, Any] = {}
    waiting = [loader.sampler if loader.batch_sampler is None else loader.batch_sampler]
    while waiting and len(found) < _MAX_SAMPLERS:
        if (sampler := waiting.pop()) is not None and id(sampler) not in found:
            found[id(sampler)] = sampler
            waiting += reversed(_wrapped_by(sampler, loader.dataset))
    return list(found.values())


def attributes(sampler: object) -> dict[str, Any]:
    return getattr(sampler, "__dict__", {})


def _wrapped_by(sampler: object, dataset: object) -> list[Any]:
    own = attributes(sampler)
    wrapped = [own.get(name) for name in _WRAPPED_NAMES]
    if type(sampler) in _PLAIN_SAMPLERS:
        return wrapped
    for name, value in list(own.items()):
        if name == "dataset" and value is not dataset:  # Lightning shards a sampler by making a dataset of it.
            wrapped += map((passive.instance_dict(value) or {}).get, _WRAPPED_NAMES)
        is_short = type(value) in (list, tuple, dict) and len(value) <= _MAX_SAMPLERS
        held = (value.values() if type(value) is dict else value) if is_short else [value]
        wrapped += (each for each in held if _is_sampler(type(each)) and each is not dataset)
    return wrapped


@passive.cached_by_class
def _is_sampler(kind: type) -> bool:
    """Many samplers have no base class. Unlike a container or an iterator, such a one can only be iterated over."""
    has = {name for name in _PROTOCOLS if passive.class_attribute(kind, name) is not passive.MISSING}
    return Sampler in kind.__mro__ or has == {"__iter__", "__dict__"}


def _is_epoch(name: str) -> bool:
    return name.strip("_") == "epoch"


def _members(loader: DataLoader[Any]) -> Iterator[tuple[str, Any, str, Any]]:
    if loader.generator is not None:
        yield "generator", loader, "generator", loader.generator
    kinds = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
    for depth, sampler in enumerate(samplers(loader)):
        for name, value in list(attributes(sampler).items()):
            has_state = isinstance(value, kinds) and not isinstance(value, random.SystemRandom)
            if has_state or (_is_epoch(name) and type(value) is int):
                yield f"sampler{depth}.{name}", sampler, name, value
