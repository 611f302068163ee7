"""Runs a loader's samplers on trial, as any rank and with other settings, and then undoes all that they changed.

Only a resume does this. An unbroken run calls a sampler exactly as stock does.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from memsafe._inspection import randomness
from memsafe._inspection.dataset_contents import DatasetSnapshot
from memsafe._sampling import indices
from memsafe._sampling.layout import shares_of
from memsafe._sampling.ledger import Recorded
from memsafe._sampling.samplers import (
    SamplerSnapshot,
    attributes,
    capture_members,
    restore_members,
    restore_numbers,
    samplers,
)
from memsafe._sampling.tally import Keys, distinct, keys_of
from memsafe._torch import torch_private

_MAX_PASSES = 8  # A sampler that goes on for longer than this many times the dataset's length is taken to be endless.


@contextlib.contextmanager
def undone(loader: DataLoader[Any]) -> Iterator[None]:
    """On exit, put back the samplers and the global generators."""
    snapshot, members = DatasetSnapshot(torch_private.index_sampler(loader)), capture_members(loader)
    own = [(attributes(each), dict(attributes(each))) for each in samplers(loader)]
    try:
        with randomness.preserved():
            yield
    finally:
        snapshot.restore()  # Its walk is bounded, and a large dataset can use that up.
        for now, before in own:
            now.clear()
            now.update(before)
        restore_members(loader, members)


def started(loader: DataLoader[Any], sampler: Any, first_pull: SamplerSnapshot | None) -> Iterator[Any]:
    """Return `iter(sampler)`, with the generators as they were when the loop asked for its first batch."""
    source = Recorded(indices.iterate(sampler, lambda _: None))
    if first_pull:
        first_pull.restore(loader)
    return source


@contextlib.contextmanager
def as_rank(loader: DataLoader[Any], rank: int, numbers: dict[str, Any] | None = None) -> Iterator[None]:
    with undone(loader):
        restore_numbers(loader, numbers or {})
        for share in shares_of(loader):
            share.attributes[share.rank_name] = rank
        yield


def rewind_counters(loader: DataLoader[Any], start: SamplerSnapshot, counters: dict[str, Any]) -> None:
    restore_numbers(loader, {path: (start.numbers or {}).get(path) for path in counters})


def can_be_tried(loader: DataLoader[Any]) -> bool:
    """Return False if a sampler is or holds an iterator, which a trial would use up."""
    held = (each for sampler in samplers(loader) for each in (sampler, *attributes(sampler).values()))
    return not any(hasattr(type(each), "__next__") for each in held)


def bounded(batches: Iterator[Any], dataset_length: int | None, batch_size: int | None) -> Iterator[Any]:
    """Cut an endless sampler short."""
    return itertools.islice(batches, most_samples(dataset_length) // (batch_size or 1) + 1)


def most_samples(dataset_length: int | None) -> int:
    return _MAX_PASSES * max(dataset_length or 0, 1024)


def is_fixed(loader: DataLoader[Any], dataset_length: int | None) -> bool:
    """Return whether the sampler's order is the same whatever the state of the global generators."""
    return np.array_equal(_epoch(loader, dataset_length, 1), _epoch(loader, dataset_length, 2))


def draws_with_replacement(loader: DataLoader[Any], dataset_length: int | None) -> bool:
    """Return whether an epoch repeats samples, and another has other ones. No sample is then owed to an epoch."""
    rows = distinct(keys := _epoch(loader, dataset_length, 1))
    return len(rows) < len(keys) and not np.array_equal(rows, distinct(_epoch(loader, dataset_length, 2)))


def _epoch(loader: DataLoader[Any], dataset_length: int | None, seed: int) -> Keys:
    with undone(loader):
        randomness.seed_lane(seed, 0)
        batches = started(loader, torch_private.index_sampler(loader), None)
        size = getattr(loader.batch_sampler, "batch_size", None)
        return keys_of(bounded(batches, dataset_length, size), loader.batch_sampler is not None)
