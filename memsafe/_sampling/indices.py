"""Iterates over a loader's sampler. A stock shuffle is kept as an array, not as a list of Python integers."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, RandomSampler

from memsafe._base.classes import module_of
from memsafe._lanes.gather import Rows

_CHUNK_INDICES = 4096


def iterate(sampler: Iterable[Any], *, as_arrays: bool = False) -> Iterator[Any]:
    """What `iter(sampler)` gives, drawing the same random numbers at the same moments."""
    if _is_stock_shuffle(sampler):
        return _singly(sampler)
    if type(sampler) is BatchSampler:
        if as_arrays and _is_stock_shuffle(sampler.sampler):
            return (batch.view(Rows) for batch in _batched(sampler))
        if _is_stock_shuffle(sampler.sampler):
            return (batch.tolist() for batch in _batched(sampler))
    return iter(sampler)


def is_stock(sampler: object) -> bool:
    """Whether it is one of torch's own, which leave the dataset alone."""
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    return module_of(type(inner)).startswith("torch.utils.data.")


def detached(index: Any) -> Any:
    """A copy to send later: a sampler may refill its list, and a tensor's pickle holds all of its storage."""
    if type(index) is list:
        return list(map(detached, index)) if index and type(index[0]) is torch.Tensor else index[:]
    return index.clone() if type(index) is torch.Tensor else index


def as_list(index: Any) -> Any:
    return index.tolist() if type(index) is Rows else index


def as_plain(index: Any) -> int | list[int] | None:
    """The index, if it is an integer or a list of them."""
    index = as_list(index)
    if type(index) is list:
        return index[:] if all(type(item) is int for item in index) else None
    return index if type(index) is int else None


def _is_stock_shuffle(sampler: object) -> bool:
    return type(sampler) is RandomSampler and not sampler.replacement


def _permutations(sampler: Any) -> Iterator[NDArray[Any]]:
    length, generator = len(sampler.data_source), sampler.generator
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    dtype = torch.int32 if length < 2**31 else torch.int64
    whole, rest = divmod(sampler.num_samples, length)
    for taken in [length] * whole + [rest]:
        # Stock shuffles once more even if it takes nothing. That matters only to a generator that outlives it.
        if taken or sampler.generator is not None:
            yield torch.randperm(length, generator=generator, dtype=dtype)[:taken].cpu().numpy()


def _singly(sampler: Any) -> Iterator[int]:
    for order in _permutations(sampler):
        for start in range(0, len(order), _CHUNK_INDICES):
            yield from order[start : start + _CHUNK_INDICES].tolist()
        del order


def _batched(sampler: BatchSampler) -> Iterator[NDArray[Any]]:
    size = sampler.batch_size
    partial: NDArray[Any] = np.empty(0, np.int32)
    for order in _permutations(sampler.sampler):
        start = -len(partial) % size
        partial = np.concatenate([partial, order[:start]])
        if len(partial) == size:
            yield partial
        elif len(partial):
            continue
        end = start + (len(order) - start) // size * size
        for offset in range(start, end, size):
            yield order[offset : offset + size].copy()
        partial = order[end:].copy()
        del order
    if len(partial) and not sampler.drop_last:
        yield partial
