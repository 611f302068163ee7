"""Looks inside samples and batches of any shape."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from memsafe._base.text import KIB

_MAX_DEPTH = 8
_WORTH_READING_BYTES = 16 * KIB


def size_bytes(value: object) -> int:
    return sum(map(_leaf_bytes, leaves(value)))


def consume(batch: object) -> int:
    """Read and count the large tensors' bytes, as a copy to a device would: only then do they cost page faults."""
    read_bytes = 0
    for leaf in leaves(batch):
        if _is_dense(leaf) and leaf.is_cpu and leaf.nbytes >= _WORTH_READING_BYTES and leaf.is_contiguous():
            leaf.detach().resolve_conj().view(-1).view(torch.uint8).numpy().max()
            read_bytes += leaf.nbytes
    return read_bytes


def _is_dense(leaf: object) -> bool:
    return type(leaf) is torch.Tensor and leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_quantized)


def leaves(value: Any, depth: int = 0) -> Iterator[Any]:
    if isinstance(value, torch.Tensor | np.ndarray | str | bytes | type) or depth == _MAX_DEPTH:
        yield value
        return
    if isinstance(value, Mapping):
        parts = value.values()
    elif isinstance(value, list | tuple):
        parts = value  # type: ignore[assignment]
    elif hasattr(value, "getbands") or not hasattr(value, "__dict__"):
        yield value
        return
    else:
        # An object may point back at the dataset, so only what it holds near the surface is taken as its own.
        parts, depth = vars(value).values(), max(depth, _MAX_DEPTH - 4)
    for part in parts:
        yield from leaves(part, depth + 1)


def _leaf_bytes(leaf: Any) -> int:
    if isinstance(leaf, torch.Tensor) and leaf.layout != torch.strided and not leaf.is_nested:
        coordinates = leaf.to_sparse_coo().coalesce()
        return int(coordinates.indices().nbytes + coordinates.values().nbytes)
    if isinstance(leaf, torch.Tensor):
        return leaf.numel() * leaf.element_size()
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.nbytes
    if isinstance(leaf, int | float):
        return 8
    if isinstance(leaf, str | bytes):
        return len(leaf)
    if hasattr(leaf, "getbands") and not isinstance(leaf, type):  # A Pillow image.
        return int(leaf.width * leaf.height * len(leaf.getbands()))
    return sys.getsizeof(leaf)
