"""A checksum of a batch that is the same in any process and run, and reads a bounded part of it."""

import itertools
import os
import sys
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from memsafe._base.classes import module_of

# A budget is shared out among a value's parts. Each unit pays for about one leaf.
_BUDGET = 128
_BYTES_PER_UNIT, _ELEMENTS_PER_UNIT = 64, 8
_LEAST_ITEMS, _MOST_ITEMS, _MOST_FIELDS, _MAX_DEPTH = 4, 32, 256, 6


def digest(value: Any, budget: int = _BUDGET, depth: int = _MAX_DEPTH) -> int:
    try:
        return _digest(value, max(1, budget), depth)
    except Exception:  # A batch may hold anything, and stock never looks at it.
        return 0


def _digest(value: Any, budget: int, depth: int) -> int:
    if isinstance(value, torch.Tensor):
        return _of_tensor(value, budget)
    if isinstance(value, str | bytes | bytearray):
        sample = value[:: _stride(len(value), budget * _BYTES_PER_UNIT)]
        return zlib.crc32(sample.encode(errors="replace") if isinstance(sample, str) else sample, len(value))
    if value is None or isinstance(value, int | float):
        return zlib.crc32(str(value).encode())
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        return _of_items(array.flat, budget, depth) if array.dtype.hasobject else _of_array(array, budget)
    if not depth:
        return 0
    if isinstance(value, list | tuple):
        return _of_items(value, budget, depth)
    if isinstance(value, Mapping):
        return _of_fields(value, budget, depth)
    if isinstance(value, set | frozenset):
        return _of_fields(dict.fromkeys(value), budget, depth) if len(value) <= _MOST_FIELDS else len(value)
    if isinstance(value, os.PathLike):
        return digest(os.fspath(value), budget)
    return _of_object(value, budget, depth)


def _stride(length: int, most: int) -> int:
    """Odd, so that it does not fall on one column of rows whose width is a power of two."""
    return 1 if length <= most else -(-length // most) | 1


def _of_tensor(tensor: torch.Tensor, budget: int) -> int:
    try:
        return _of_array(tensor.numpy(), budget)
    except (TypeError, RuntimeError):  # It has a gradient, or a device, layout or dtype that NumPy lacks.
        if tensor.layout is not torch.strided or tensor.is_nested:
            return tensor.numel()
        sample = tensor.detach().reshape(-1)[:: _stride(tensor.numel(), budget * _ELEMENTS_PER_UNIT)]
        return _of_array((sample if sample.is_complex() else sample.float()).numpy(force=True), budget)


def _of_array(array: Any, budget: int) -> int:
    size = array.size
    if array.nbytes > budget * _BYTES_PER_UNIT:
        array = (array.ravel() if array.flags.c_contiguous else array.flat)[
            :: _stride(size, budget * _ELEMENTS_PER_UNIT)
        ]
    return zlib.crc32(array.tobytes(), size)


def _of_items(items: Any, budget: int, depth: int) -> int:
    picked = items[:: _stride(len(items), min(_MOST_ITEMS, max(_LEAST_ITEMS, budget)))]
    checksum = len(items)
    for item in picked:
        checksum = chained(checksum, digest(item, budget // len(picked), depth - 1))
    return checksum


def _of_fields(fields: Mapping[Any, Any], budget: int, depth: int) -> int:
    """In any order, since that may come from a set of strings, and so differ from run to run."""
    keys = sorted((digest(key, 1, 1), number, key) for number, key in enumerate(itertools.islice(fields, _MOST_FIELDS)))
    del keys[max(_LEAST_ITEMS, budget) :]
    return sum(chained(name, digest(fields[key], budget // len(keys), depth - 1)) for name, _, key in keys) % 2**32


def _of_object(value: Any, budget: int, depth: int) -> int:
    kind = type(value)
    package = module_of(kind).partition(".")[0]
    if package == "PIL":
        return digest(value.resize((16, 16), 0).tobytes(), budget)
    if package in sys.stdlib_module_names:
        return 0 if " at 0x" in (text := repr(value)) else digest(text, budget)
    if hasattr(kind, "to_numpy"):
        return digest(value.to_numpy(), budget, depth - 1)
    slots = {name: getattr(value, name, None) for base in kind.__mro__ for name in vars(base).get("__slots__", ())}
    return _of_fields(slots | getattr(value, "__dict__", {}), budget, depth)


def chained(checksum: int, following: int) -> int:
    return zlib.crc32(following.to_bytes(8, "little"), checksum)
