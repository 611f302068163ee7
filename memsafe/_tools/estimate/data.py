"""Budgets for a shape, and for tensors and arrays that exist."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from memsafe._inspection.leaves import data_bytes, is_image, leaves
from memsafe._tools.estimate.resizing import batch_size_of
from memsafe._tools.estimate.result import Budget, judge
from memsafe._tools.estimate.target import Target
from memsafe._tools.estimate.tensors import dense_parts
from memsafe._tools.estimate.torch_private import FakeTensor


def is_shape(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(each is None or isinstance(each, numbers.Number) for each in value)
    return isinstance(value, numbers.Number)


def of_shape(shape: Any, dtype: object, device: object, capacity: object) -> Budget:
    sizes = list(shape) if isinstance(shape, Sequence) else [shape]
    if any(isinstance(each, bool) or not isinstance(each, numbers.Integral) for each in sizes):
        raise TypeError(f"a shape must be made of ints, but is {shape!r}")
    if any(each < 0 for each in sizes):
        raise ValueError(f"a shape cannot have a negative size, but is {shape!r}. Give each dimension's real length.")
    whole_bytes = math.prod(map(int, sizes)) * _item_bytes(dtype)
    rows = int(sizes[0]) if sizes else None
    return _judge([whole_bytes], rows, whole_bytes, Target.read(device, capacity))


def of_batch(batch: object, device: object, capacity: object) -> Budget:
    found = list({id(leaf): leaf for leaf in leaves(batch)}.values())
    arrays = [leaf for leaf in found if isinstance(leaf, torch.Tensor | np.ndarray)]
    if not arrays:
        raise TypeError(
            "expected a shape, a tensor, an array, a batch of those, a dataset, a loader or a model, "
            f"but this {type(batch).__name__} is none of them"
        )
    tensors = [each for each in arrays if isinstance(each, torch.Tensor)]
    target = Target.read(device, capacity, tensors)
    blocks = _blocks(arrays)
    if not target.is_cuda:
        blocks += [data_bytes(leaf) for leaf in found if isinstance(leaf, bytes) or is_image(leaf)]
    rows, batched = batch_size_of(batch, 0), [each for each in arrays if each.ndim]
    return _judge(blocks, rows, sum(_blocks(batched)), target)


def _judge(blocks: list[int], rows: int | None, batched_bytes: int, target: Target) -> Budget:
    breakdown = {"tensors": sum(blocks)}
    if target.is_cuda:
        breakdown |= {"rounding": sum(map(target.rounded, blocks)) - sum(blocks), "context": target.context_bytes}
    most, alternatives = None, {}
    if rows and batched_bytes:
        fixed_bytes = sum(breakdown.values()) - batched_bytes
        most = max(0, (target.available_bytes - fixed_bytes) * rows // batched_bytes)
        if most:
            alternatives[f"a first dimension of {most:,}"] = fixed_bytes + batched_bytes * most // rows
    return judge(breakdown, target, "counted", batch_size=rows, max_batch_size=most, alternatives=alternatives)


def _blocks(arrays: list[Any]) -> list[int]:
    """The sizes of the allocations that the arrays keep alive. Those that overlap are one."""
    spans: list[tuple[str, int, int]] = []
    unplaced: set[torch.UntypedStorage] = set()
    for array in arrays:
        if isinstance(array, np.ndarray):
            spans.append(("cpu", *_span(array)))
            continue
        for part in dense_parts(array):
            storage = part.untyped_storage()
            if part.is_meta or isinstance(part, FakeTensor):
                unplaced.add(storage)
            else:
                spans.append((str(part.device), storage.data_ptr(), storage.data_ptr() + storage.nbytes()))
    blocks = [storage.nbytes() for storage in unplaced]
    last_device, last_end = "", 0
    for device, start, end in sorted(spans):
        if device == last_device and start < last_end:
            blocks[-1] += max(0, end - last_end)
            last_end = max(last_end, end)
        else:
            blocks.append(end - start)
            last_device, last_end = device, end
    return blocks


def _span(array: Any) -> tuple[int, int]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    start = array.__array_interface__["data"][0]
    if not array.size:
        return start, start
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    return start + sum(min(0, each) for each in reaches), start + sum(max(0, each) for each in reaches) + array.itemsize


def _item_bytes(dtype: Any) -> int:
    if dtype is None or dtype is float:
        dtype = torch.get_default_dtype() if dtype is None else torch.float64
    named = getattr(torch, dtype.removeprefix("torch."), None) if isinstance(dtype, str) else dtype
    if isinstance(named, torch.dtype):
        return named.itemsize
    try:
        if (parsed := np.dtype(dtype)).kind in "biufc":
            return int(parsed.itemsize)
    except (TypeError, ValueError):
        pass
    raise ValueError(f'unknown dtype {dtype!r}. Give a torch or NumPy dtype, or a name such as "float16".')
