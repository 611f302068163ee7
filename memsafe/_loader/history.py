"""Keeps the statistics of this process's loaders after they are gone, without keeping them or their data alive."""

import contextlib
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, SequentialSampler, get_worker_info

from memsafe._base import notices
from memsafe._checkpoint.checkpoint import length_of
from memsafe._loader.options import Options
from memsafe._loader.state import LoaderState
from memsafe._runtime.reporter import Reporter, Stats, add_up
from memsafe._sampling import indices
from memsafe._sampling.epoch import samplers

_MAX_GROUPS, _MAX_GROUPS_PER_CLASS = 20, 6


@dataclass(eq=False)
class Group:
    """The statistics of one loader and of any that were built to replace it, as for each epoch."""

    description: str
    dataset_class: str
    dataset: Callable[[], object] = lambda: None
    """A weak reference to the latest loader's dataset."""
    live: dict[int, Reporter] = field(default_factory=dict)
    ended: Stats = field(default_factory=lambda: add_up([]))
    loaders: int = 0
    to_profile: Any = None
    """Set only under `memsafe run --profile`, which needs a dataset to profile when the program ends."""

    def stats(self) -> Stats:
        return add_up([self.ended, *(reporter.stats() for reporter in list(self.live.values()))])

    @property
    def is_reusable(self) -> bool:
        return not self.live and (self.dataset() is None or self.to_profile is not None)


class History:
    """Sorts one process's loaders into a bounded number of groups."""

    def __init__(self) -> None:
        self.groups: dict[str, Group] = {}
        self.lock = threading.RLock()
        self._dropped: deque[tuple[Group, int]] = deque()  # The garbage collector may append to this at any point.

    def record(self, loader: DataLoader[Any], state: LoaderState) -> Group:
        key = id(state.reporter)
        with self.lock:
            while self._dropped:
                owner, dropped = self._dropped.popleft()
                owner.ended = add_up([owner.ended, owner.live.pop(dropped).stats()])
            group = next((each for each in self.groups.values() if key in each.live), None)
            if group is None:
                group = self._group_for(loader, state.dataset_length)
                group.live[key], group.loaders = state.reporter, group.loaders + 1
                with contextlib.suppress(TypeError):  # A list or a range.
                    group.dataset = weakref.ref(loader.dataset)
                weakref.finalize(state, self._dropped.append, (group, key)).atexit = False
            return group

    def _group_for(self, loader: DataLoader[Any], length: int | None) -> Group:
        kind, description = type(loader.dataset).__name__, _describe(loader, length)
        related = [group for group in self.groups.values() if group.dataset_class == kind]
        alike = [group for group in related if group.description == description]
        if found := [each for each in alike if each.dataset() is loader.dataset] or [g for g in alike if g.is_reusable]:
            return found[0]
        name = description + f" #{len(alike) + 1}" * bool(alike)
        if len(related) >= _MAX_GROUPS_PER_CLASS:
            name = description = f"other loaders of {kind}"
        if len(self.groups) >= _MAX_GROUPS and name not in self.groups:
            name = description = kind = "other loaders"
        return self.groups.setdefault(name, Group(description, kind))


observer: Callable[[Group, DataLoader[Any], Options, Reporter], None] | None = None
"""A callback that `memsafe run` sets. It is called once for each new iterator."""
_by_pid: dict[int, History] = {}


def current() -> History:
    """Return this process's history. A forked child starts a new one."""
    return _by_pid.get(os.getpid()) or _by_pid.setdefault(os.getpid(), History())


def record(loader: DataLoader[Any], state: LoaderState, options: Options) -> None:
    """Add a loader to the history, unless it runs inside a worker, where it is part of the outer loader's work."""
    if state.is_in_history and not observer:
        return
    if get_worker_info() is None and not notices.is_importing_main():
        group, state.is_in_history = current().record(loader, state), True
        if observer:
            observer(group, loader, options, state.reporter)


def loader_stats() -> dict[str, Stats]:
    """Return the `stats()` of every loader that memsafe has run in this process, even hidden or deleted ones.

    Each key describes a loader, as in `"Photos (50,000 samples, batches of 32)"`, and keys are in order of first use. A
    loader that is built again, as for each epoch, adds to the statistics of the one before it.
    """
    history = current()
    with history.lock:
        return {name: group.stats() for name, group in history.groups.items()}


def _describe(loader: DataLoader[Any], length: int | None) -> str:
    """Name a loader. Calling the dataset's `__len__` could be slow, or open a file before a fork."""
    if (
        observer
        and not length
        and any(isinstance(each, RandomSampler | SequentialSampler) for each in samplers(loader))
    ):
        length = length_of(loader.dataset)  # `memsafe run` was asked for a summary, and such a sampler asks too.
    shared_out = (vars(each).get("total_size") for each in samplers(loader) if isinstance(each, DistributedSampler))
    length = length or indices.built_in_length(loader.dataset) or next(shared_out, None)
    details = [f"{length:,} samples"] if length else []
    if isinstance(batch_size := getattr(loader.batch_sampler, "batch_size", None), int):
        details.append(f"batches of {batch_size}")
    return type(loader.dataset).__name__ + f" ({', '.join(details)})" * bool(details)
