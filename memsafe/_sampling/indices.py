"""Iterates over a loader's sampler. The order of torch's own is kept as an array, not as a list of Python integers."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from memsafe._base.classes import module_of
from memsafe._inspection import passive
from memsafe._lanes.gather import Rows, as_list
from memsafe._torch import torch_private

_CHUNK_INDICES = 4096


OnLength = Callable[[int], None]


def iterate(sampler: Iterable[Any], on_length: OnLength, *, as_arrays: bool = False) -> Iterator[Any]:
    """Return the equivalent of `iter(sampler)`. It draws the same random numbers and calls `len` at the same moments.

    If a stock sampler asks for the dataset's length, `on_length` gets the result, so memsafe need not ask again.
    """
    if type(sampler) is SequentialSampler:
        on_length(length := len(sampler.data_source))
        return iter(range(length))
    if type(sampler) is not BatchSampler:
        if not (orders := _orders_of(sampler, on_length)):
            return iter(sampler)
        # Unlike the others, stock's `DistributedSampler` reads its epoch at once.
        return _singly(iter([*orders]) if isinstance(sampler, DistributedSampler) else orders)
    if type(sampler.sampler) is SequentialSampler:
        return _batched_in_order(sampler, on_length)
    if orders := _orders_of(sampler.sampler, on_length):
        return _batched(sampler, orders, as_arrays)
    return iter(sampler)


def batch_count(sampler: Any, dataset_length: int | None) -> int | None:
    """Return `len(sampler)` for torch's own samplers, without calling any of the user's code. Otherwise return None."""
    kind = type(sampler)
    if kind is BatchSampler:
        samples = batch_count(sampler.sampler, dataset_length)
        return samples and (samples // sampler.batch_size if sampler.drop_last else -(-samples // sampler.batch_size))
    if kind in (DistributedSampler, WeightedRandomSampler):
        return int(sampler.num_samples)
    if kind is RandomSampler:
        return torch_private.samples_asked_of(sampler) or dataset_length
    if kind is SubsetRandomSampler:
        return built_in_length(sampler.indices)
    return dataset_length if kind is SequentialSampler else built_in_length(sampler)


def built_in_length(thing: Any) -> int | None:
    """Return the length of a built-in sequence, array or tensor, or else None.

    Any other `__len__` is user code, which may be slow or draw random numbers.
    """
    is_sized = type(thing) in (list, tuple, range) or (type(thing) in (np.ndarray, torch.Tensor) and thing.ndim)
    return len(thing) if is_sized else None


def is_stock(sampler: object) -> bool:
    """Return whether the sampler is one of torch's own, which never change the dataset."""
    inner = sampler.sampler if type(sampler) is BatchSampler else sampler
    return module_of(type(inner)).startswith("torch.utils.data.")


def detached(index: Any) -> Any:
    """Return a copy of an index that is safe to send later.

    A sampler may reuse the list that it yielded, and pickling a tensor view would send its whole storage.
    """
    if type(index) is list:
        return list(map(detached, index)) if index and type(index[0]) is torch.Tensor else index[:]
    return index.clone() if type(index) is torch.Tensor else index


def as_plain(index: Any) -> int | list[int] | None:
    """Return the index as an integer or a list of integers, or None if it is anything else."""
    index = as_list(index)
    if type(index) is list:
        return index[:] if all(type(item) is int for item in index) else None
    return index if type(index) is int else None


def _orders_of(sampler: Any, on_length: OnLength) -> Iterator[NDArray[Any]] | None:
    """Return the sampler's indices in arrays, drawn when they are first asked for, or None if it is not known."""
    kind = type(sampler)
    if kind is RandomSampler and not sampler.replacement:
        return _permutations(sampler, on_length)
    # A subclass that only changes the constructor or `set_epoch` has the same order.
    method = passive.class_attribute(kind, "__iter__")
    if method is DistributedSampler.__iter__ and method.__module__ == DistributedSampler.__module__:
        return _share(sampler)
    if kind is WeightedRandomSampler:
        return _weighted(sampler)
    if kind is SubsetRandomSampler and type(rows := sampler.indices) is range and min(rows.start, rows.stop) >= 0:
        return _shuffled_range(sampler)
    return None


def _index_type(length: int) -> torch.dtype:
    return torch.int32 if length < 2**31 else torch.int64


def _share(sampler: Any) -> Iterator[NDArray[Any]]:
    length, total, ranks = len(sampler.dataset), sampler.total_size, sampler.num_replicas
    is_whole = length >= total if sampler.drop_last else 0 < length <= total
    if not (is_whole and total == sampler.num_samples * ranks and 0 <= sampler.rank < ranks):
        yield np.array([*sampler], np.int64)  # Its numbers do not fit its dataset, so leave the outcome to stock.
        return
    places = np.arange(sampler.rank, total, ranks, dtype=np.int32 if total < 2**31 else np.int64)
    places %= max(1, length)  # Stock pads the order with its own start.
    if sampler.shuffle:
        generator = torch.Generator().manual_seed(sampler.seed + sampler.epoch)
        places = torch.randperm(length, generator=generator, dtype=_index_type(length)).cpu().numpy()[places]
    yield places


def _weighted(sampler: Any) -> Iterator[NDArray[Any]]:
    drawn = torch.multinomial(sampler.weights, sampler.num_samples, sampler.replacement, generator=sampler.generator)
    yield drawn.cpu().numpy()


def _shuffled_range(sampler: Any) -> Iterator[NDArray[Any]]:
    rows = sampler.indices
    yield torch.randperm(len(rows), generator=sampler.generator).mul_(rows.step).add_(rows.start).cpu().numpy()


def _permutations(sampler: Any, on_length: OnLength) -> Iterator[NDArray[Any]]:
    length, generator = len(sampler.data_source), sampler.generator
    on_length(length)
    if generator is None:
        generator = torch.Generator().manual_seed(torch.empty((), dtype=torch.int64).random_().item())  # type: ignore[arg-type]
    dtype = _index_type(length)
    for _ in range(sampler.num_samples // length):
        yield torch.randperm(length, generator=generator, dtype=dtype).cpu().numpy()
    # Stock shuffles once more even if it needs no more indices. That shows only in a generator that outlives the epoch.
    if (rest := sampler.num_samples % length) or sampler.generator is not None:
        yield torch.randperm(length, generator=generator, dtype=dtype)[:rest].cpu().numpy()


def _batched_in_order(sampler: Any, on_length: OnLength) -> Iterator[list[int]]:
    on_length(length := len(sampler.sampler.data_source))
    start, size = 0, sampler.batch_size
    while start + (size if sampler.drop_last else 1) <= length:
        yield list(range(start, min(start := start + size, length)))
        size = size if sampler.drop_last else sampler.batch_size


def _singly(orders: Iterator[NDArray[Any]]) -> Iterator[int]:
    for order in orders:
        for start in range(0, len(order), _CHUNK_INDICES):
            yield from order[start : start + _CHUNK_INDICES].tolist()
        del order


def _batched(sampler: BatchSampler, orders: Iterator[NDArray[Any]], as_arrays: bool) -> Iterator[Any]:
    """Like stock, this reads `batch_size` again for each batch, except with `drop_last`."""
    size = sampler.batch_size
    partial: Any = None
    for order in orders:
        start, length = 0, len(order)
        while start < length:
            batch = order[start : (start := start + size - (0 if partial is None else len(partial)))]
            if partial is not None:
                batch, partial = np.concatenate([partial, batch]), None
            if start > length:
                partial = batch.copy()
            else:
                yield batch.copy().view(Rows) if as_arrays else batch.tolist()
                size = size if sampler.drop_last else sampler.batch_size
            del batch
        del order
    if partial is not None and not sampler.drop_last:
        yield partial.view(Rows) if as_arrays else partial.tolist()
