"""List and measure the tensors, arrays and other values inside a sample or a batch of any shape."""

import contextlib
import sys
from collections.abc import Iterable
from types import MethodDescriptorType
from typing import Any

import numpy as np
import torch

from memsafe._inspection import passive
from memsafe._inspection.passive import is_image
from memsafe._torch import torch_private

__all__ = ["data_bytes", "image_bytes", "is_image", "leaves", "own_bytes"]

_MAX_DEPTH, _OBJECT_DEPTH = 8, 3
_LEAVES = (torch.Tensor, np.ndarray, np.generic, str, bytes, type)
_KNOW_THEIR_SIZE = frozenset({*sys.stdlib_module_names, "pandas", "pyarrow", "polars"})
_is_number = passive.exactly(int, float, bool, type(None))
_scalar_bytes = vars(np.generic)["nbytes"].__get__


def leaves(value: object, *, in_objects: bool = True) -> list[Any]:
    """Return the values inside mappings, lists and tuples, in order. `in_objects` adds those in attributes."""
    return _collect((value,), _MAX_DEPTH, in_objects, [])


def data_bytes(value: object, *, in_objects: bool = False) -> int:
    """Estimate how many bytes of the host's memory a sample or a batch takes."""
    return sum(map(_leaf_bytes, leaves(value, in_objects=in_objects)))


def own_bytes(value: object) -> int:
    """Like `sys.getsizeof`, but it passes over a `__sizeof__` that the user wrote."""
    kind = type(value)
    if passive.package_name(kind) in _KNOW_THEIR_SIZE:
        return sys.getsizeof(value)
    return int(_native_sizeof(kind)(value))


def image_bytes(image: object, *, padded: bool = False) -> int:
    """Return the size of a Pillow image's pixels. With `padded`, count the four bytes that a colour pixel takes."""
    attributes = passive.attributes(image)
    mode, size = attributes.get("_mode", attributes.get("mode")), attributes.get("_size")
    if type(mode) is not str or type(size) is not tuple:
        return 0
    with contextlib.suppress(KeyError):  # It has no mode yet.
        bands = sys.modules["PIL.Image"].getmodebands(mode)
        return int(size[0] * size[1] * (4 if padded and bands > 1 else bands))
    return 0


def _collect(values: Iterable[Any], depth: int, in_objects: bool, found: list[Any]) -> list[Any]:
    for value in values:
        kind = type(value)
        if _is_number(value) or issubclass(kind, _LEAVES) or not depth:
            found.append(value)
        elif issubclass(kind, (list, tuple)):
            _collect(passive.container_base(value).__iter__(value), depth - 1, in_objects, found)
        elif issubclass(kind, dict):
            _collect(dict.values(value), depth - 1, in_objects, found)
        elif (stores := passive.mapping_contents(value)) is not None:
            # A dict that holds the items is not a level of its own.
            are_dicts = all(passive.is_a(store, dict) for store in stores)
            _collect(stores, depth if are_dicts else min(depth - 1, _OBJECT_DEPTH), in_objects, found)
        elif in_objects and not is_image(value) and (attributes := passive.instance_dict(value)) is not None:
            # An object may point back at the dataset, so only its nearest attributes count as its own.
            _collect(dict.values(attributes), min(depth - 1, _OBJECT_DEPTH), in_objects, found)
        else:
            found.append(value)
    return found


def _leaf_bytes(leaf: Any) -> int:
    kind = type(leaf)
    if _is_number(leaf):
        return 8
    if issubclass(kind, torch.Tensor):
        with torch_private.without_torch_function():
            return _tensor_bytes(leaf)
    if issubclass(kind, np.ndarray):
        return int(passive.array_view(leaf).nbytes)
    if issubclass(kind, np.generic):
        return int(_scalar_bytes(leaf))
    if issubclass(kind, (str, bytes)):
        return str.__len__(leaf) if issubclass(kind, str) else bytes.__len__(leaf)
    return image_bytes(leaf) if is_image(leaf) else own_bytes(leaf)


def _tensor_bytes(leaf: torch.Tensor) -> int:
    if (tensor := passive.plain_tensor(leaf)) is None:
        inner = (each for each in passive.attributes(leaf).values() if passive.is_a(each, torch.Tensor))
        return sum(_tensor_bytes(each) for each in inner if passive.plain_tensor(each) is not None)
    if not tensor.is_cpu:
        return 0
    if tensor.layout is torch.strided or tensor.is_nested or tensor.is_mkldnn:
        return tensor.numel() * tensor.element_size()
    values = (tensor.detach().coalesce() if tensor.is_sparse else tensor).values()
    return values.nbytes + len(values) * tensor.sparse_dim() * torch.int64.itemsize


@passive.cached_by_class
def _native_sizeof(kind: type) -> Any:
    methods = (passive.class_attributes(base).get("__sizeof__") for base in passive.mro(kind))
    return next(method for method in methods if type(method) is MethodDescriptorType)
