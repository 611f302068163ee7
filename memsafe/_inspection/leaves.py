"""Looks inside samples and batches of any shape."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

_MAX_DEPTH, _OBJECT_DEPTH = 8, 3
_NUMBERS = frozenset({int, float, bool, type(None)})
_LEAVES = (torch.Tensor, np.ndarray, np.generic, str, bytes, type)


def leaves(value: object, *, in_objects: bool = True) -> list[Any]:
    """What mappings, lists and tuples hold, in order, and with `in_objects` what other objects' attributes do."""
    return _collect((value,), _MAX_DEPTH, in_objects, [])


def _collect(values: Iterable[Any], depth: int, in_objects: bool, found: list[Any]) -> list[Any]:
    for value in values:
        if type(value) in _NUMBERS or isinstance(value, _LEAVES) or not depth:
            found.append(value)
        elif isinstance(value, list | tuple):
            _collect(value, depth - 1, in_objects, found)
        elif isinstance(value, Mapping):
            _collect(value.values(), depth - 1, in_objects, found)
        elif in_objects and hasattr(value, "__dict__") and not is_image(value):
            # An object may point back at the dataset, so only what it holds near the surface is taken as its own.
            _collect(vars(value).values(), min(depth - 1, _OBJECT_DEPTH), in_objects, found)
        else:
            found.append(value)
    return found


def data_bytes(value: object, *, in_objects: bool = False) -> int:
    """About how many bytes of the host's memory a sample or a batch shows."""
    return sum(map(_leaf_bytes, leaves(value, in_objects=in_objects)))


def is_image(value: object) -> bool:
    """Of Pillow's, which need not be installed."""
    return hasattr(type(value), "getbands")


def _leaf_bytes(leaf: Any) -> int:
    if type(leaf) in _NUMBERS:
        return 8
    if isinstance(leaf, torch.Tensor):
        if not leaf.is_cpu:
            return 0
        if leaf.layout is torch.strided or leaf.is_nested or leaf.is_mkldnn:
            return leaf.numel() * leaf.element_size()
        values = (leaf.detach().coalesce() if leaf.is_sparse else leaf).values()
        return values.nbytes + len(values) * leaf.sparse_dim() * torch.int64.itemsize
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.nbytes
    if isinstance(leaf, str | bytes):
        return len(leaf)
    return int(leaf.width * leaf.height * len(leaf.getbands())) if is_image(leaf) else sys.getsizeof(leaf)
