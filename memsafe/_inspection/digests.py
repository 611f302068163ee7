"""Checksums of a batch that are the same in every process and run. One reads a sample of it, and one reads it all.

Checkpoints store these numbers, so they must not change.
"""

import datetime
import io
import os
import sys
import zlib
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from memsafe._inspection import passive
from memsafe._torch import torch_private

# A budget is divided among a value's parts. One unit pays for about one number, short string or small tensor.
_BUDGET = 128
_BYTES_PER_UNIT, _ELEMENTS_PER_UNIT = 64, 8
_LEAST_ITEMS, _MOST_ITEMS, _MOST_FIELDS, _MAX_DEPTH = 4, 32, 256, 6
_WHOLE_BUDGET, _MOST_KEPT_FIELDS = 1 << 16, 8
_ATOM_IDS = frozenset(map(id, (type(None), bool, int, float, str, bytes)))
_THUMBNAIL_SIZE, _NEAREST = (16, 16), 0
_is_number = passive.exactly(type(None), bool, int, float, np.float64)
_requires_grad = passive.class_attribute(torch.Tensor, "requires_grad").__get__


def digest(value: Any, budget: int = _BUDGET, depth: int = _MAX_DEPTH, *, calls_methods: bool = False) -> int:
    """Return a checksum of a sample of the value's contents. It runs none of the value's code and changes nothing.

    `calls_methods=True` gives the numbers that checkpoints of format 2 hold. It reads mappings, images and data frames
    through their own methods, so it decodes a lazy image.
    """
    return (_THROUGH_METHODS if calls_methods else _PASSIVE).of(value, budget, depth)


def digest_and_fields(value: Any) -> tuple[int, tuple[int, ...]]:
    """Return `digest(value)`, and the digests of its first few items, such as a batch's images and its labels."""
    digester = _FieldDigester()
    return digester.of(value, _BUDGET, _MAX_DEPTH), tuple(digester.fields[:_MOST_KEPT_FIELDS])


def whole_digest(value: Any) -> int:
    """Return a checksum of every element of the value's tensors, arrays and texts. It runs none of the value's code."""
    return _WHOLE.of(value, _WHOLE_BUDGET, _MAX_DEPTH + 2)


def chained(checksum: int, following: int) -> int:
    """Return the checksum of a sequence, given that of its beginning and that of its next item."""
    return zlib.crc32(following.to_bytes(8, "little"), checksum)


class _Digester:
    """Reads each value through the built-in class that it inherits from, or through its stored attributes."""

    _most_items = _MOST_ITEMS

    def of(self, value: Any, budget: int, depth: int) -> int:
        try:
            # An array of objects is entered at any depth, and it may contain itself.
            return self._of_value(value, max(1, budget), depth) if depth > -_MAX_DEPTH else 0
        except Exception:  # A batch may hold anything, and stock never looks at it.
            return 0

    def _of_value(self, value: Any, budget: int, depth: int) -> int:
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            return self._of_tensor(value, budget, depth)
        if _is_number(value):
            return zlib.crc32(str(value).encode())
        for text_base in (str, bytes, bytearray):
            if issubclass(kind, text_base):
                return self._of_text(value, text_base, budget)
        if issubclass(kind, (int, float)):
            return zlib.crc32((int.__repr__ if issubclass(kind, int) else float.__repr__)(value).encode())
        if issubclass(kind, (np.ndarray, np.generic)):
            array = passive.array_view(value) if issubclass(kind, np.ndarray) else np.generic.__array__(value)
            if array.dtype.hasobject:
                return self._of_items(array.flat, np.flatiter, budget, depth)
            return self._of_array(array, budget)
        if not depth:
            return 0
        base = passive.container_base(value)
        if base in (list, tuple):
            return self._of_items(value, base, budget, depth)
        if base is dict:
            pairs = passive.first(dict.items(value), _MOST_FIELDS)
            return self._of_fields([key for key, _ in pairs], lambda number: pairs[number][1], budget, depth)
        if base in (set, frozenset):
            if (length := int(base.__len__(value))) > _MOST_FIELDS:
                return length
            return self._of_fields(list(base.__iter__(value)), lambda _: None, budget, depth)
        return self._of_object(value, budget, depth)

    def _of_tensor(self, tensor: torch.Tensor, budget: int, depth: int) -> int:
        with torch_private.without_torch_function():
            if (plain := passive.plain_tensor(tensor)) is None:
                inner = [each for each in passive.attributes(tensor).values() if passive.is_a(each, torch.Tensor)]
                return self.of(inner, budget, depth - 1)
            array = None if _requires_grad(tensor) and torch.is_grad_enabled() else passive.array_view(plain)
            return self._of_other_tensor(plain, budget) if array is None else self._of_array(array, budget)

    def _of_other_tensor(self, tensor: torch.Tensor, budget: int) -> int:
        return _of_converted_tensor(tensor, budget)

    def _of_array(self, array: Any, budget: int) -> int:
        return _of_array(array, budget)

    def _of_text(self, text: Any, base: Any, budget: int) -> int:
        return _of_text(text, base, budget)

    def _of_items(self, items: Any, base: Any, budget: int, depth: int) -> int:
        checksum = length = int(base.__len__(items))
        step = _stride(length, min(self._most_items, max(_LEAST_ITEMS, budget)))
        picked = base.__getitem__(items, slice(None, None, step))
        for item in picked:
            checksum = chained(checksum, self.of(item, budget // len(picked), depth - 1))
        return checksum

    def _of_fields(self, keys: list[Any], value_at: Callable[[int], Any], budget: int, depth: int) -> int:
        """The order of the keys does not count, since it may come from a set of strings and differ between runs."""
        picked = sorted((self.of(key, 1, 1), number) for number, key in enumerate(keys))[: max(_LEAST_ITEMS, budget)]
        parts = (chained(name, self.of(value_at(number), budget // len(picked), depth - 1)) for name, number in picked)
        return sum(parts) % 2**32

    def _of_object(self, value: Any, budget: int, depth: int) -> int:
        if passive.is_path(value):
            return self.of(os.fspath(value), budget, depth)
        if (text := passive.plain_repr(value)) is not None:
            return self.of(text, budget, depth)
        return self.of(_contents(value), budget, depth)


class _DigesterThroughMethods(_Digester):
    """Reads each value through its own methods, which may run the user's code."""

    def _of_value(self, value: Any, budget: int, depth: int) -> int:
        if isinstance(value, torch.Tensor) and passive.plain_tensor(value) is None:
            return _of_converted_tensor(value, budget)
        if isinstance(value, str | bytes | bytearray):
            return _of_text(value, type(value), budget)
        if isinstance(value, int | float):
            return zlib.crc32(str(value).encode())
        if depth and isinstance(value, list | tuple):
            return self._of_items(value, type(value), budget, depth)
        if depth and isinstance(value, Mapping):
            keys = passive.first(value, _MOST_FIELDS)
            return self._of_fields(keys, lambda number: value[keys[number]], budget, depth)
        return super()._of_value(value, budget, depth)

    def _of_object(self, value: Any, budget: int, depth: int) -> int:
        kind = type(value)
        if isinstance(value, os.PathLike):
            return self.of(os.fspath(value), budget, depth)
        if passive.package_name(kind) == "PIL":
            return self.of(value.resize(_THUMBNAIL_SIZE, _NEAREST).tobytes(), budget, depth)
        if passive.package_name(kind) in sys.stdlib_module_names:
            return 0 if " at 0x" in (text := repr(value)) else self.of(text, budget, depth)
        if hasattr(kind, "to_numpy"):
            return self.of(value.to_numpy(), budget, depth - 1)
        slots = {name: getattr(value, name, None) for base in kind.__mro__ for name in vars(base).get("__slots__", ())}
        return self.of(slots | getattr(value, "__dict__", {}), budget, depth)


class _FieldDigester(_Digester):
    def __init__(self) -> None:
        self.fields: list[int] = []

    def of(self, value: Any, budget: int, depth: int) -> int:
        found = _Digester.of(self, value, budget, depth)
        if depth == _MAX_DEPTH - 1:
            self.fields.append(found)
        return found


class _WholeDigester(_Digester):
    """Reads all of each tensor, array and text. The budget bounds only the number of objects that it visits."""

    _most_items = _WHOLE_BUDGET

    def _of_other_tensor(self, tensor: torch.Tensor, budget: int) -> int:
        if tensor.is_nested:
            return self.of(list(tensor.unbind()), budget, 1)
        if tensor.layout is not torch.strided:
            sparse = tensor.detach().to_sparse_coo().coalesce()
            return self.of([sparse.indices(), sparse.values()], budget, 1)
        if tensor.is_quantized or not tensor.is_cpu:
            return _of_converted_tensor(tensor, _BUDGET)
        flat = tensor.detach().resolve_conj().resolve_neg().reshape(-1).contiguous()
        return self._of_array(passive.array_view(flat.view(torch.uint8)), budget)

    def _of_array(self, array: Any, budget: int) -> int:
        memory = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return chained(zlib.crc32(repr(array.shape).encode()), xxhash.xxh3_64_intdigest(memory.data))

    def _of_text(self, text: Any, base: Any, budget: int) -> int:
        return xxhash.xxh3_64_intdigest(str.encode(text, errors="replace") if base is str else text) % 2**32

    def _of_items(self, items: Any, base: Any, budget: int, depth: int) -> int:
        if base is not np.flatiter and _ATOM_IDS.issuperset(map(id, map(type, plain := list(base.__iter__(items))))):
            return self._of_text(repr(plain), str, budget)
        return super()._of_items(items, base, budget, depth)


_PASSIVE, _THROUGH_METHODS, _WHOLE = _Digester(), _DigesterThroughMethods(), _WholeDigester()


def _contents(value: Any) -> Any:
    """Return built-in data that stands for an object, leaving out what differs from one process to another."""
    kind = type(value)
    if passive.is_image(value):
        return _image_contents(passive.attributes(value))
    if issubclass(kind, deque):
        return passive.first(deque.__iter__(value), _MOST_FIELDS)
    if issubclass(kind, type):
        return passive.qualified_name(value)
    for base in (datetime.datetime, datetime.date, datetime.time):
        if issubclass(kind, base):
            return base.__reduce__(value)[1][0]
    if kind is io.BytesIO:
        return value.getvalue()
    if (stores := passive.mapping_contents(value)) is not None:
        return stores[0] if len(stores) == 1 and passive.is_a(stores[0], dict) else stores
    if (blocks := passive.attribute(passive.attribute(value, "_mgr", None), "blocks", None)) is not None:
        return [passive.attribute(block, "values", None) for block in tuple.__iter__(blocks)]  # A pandas table.
    package = passive.package_name(kind)
    # Files, locks and threads hold numbers that the system gave them.
    is_opaque = package in sys.stdlib_module_names and passive.class_name(kind) not in ("SimpleNamespace", "Namespace")
    return {} if is_opaque else passive.attributes(value)


def _image_contents(attributes: dict[str, Any]) -> list[Any]:
    """Return a thumbnail of a Pillow image's pixels if it is decoded, and otherwise the bytes that it will decode."""
    pixels: Any = attributes.get("_im", attributes.get("im"))
    if passive.class_name(type(pixels)) == "ImagingCore":
        return [attributes.get("_size"), repr(list(pixels.resize(_THUMBNAIL_SIZE, _NEAREST)))]
    return [attributes.get("_size"), attributes.get("fp")]


def _stride(length: int, most: int) -> int:
    """Return a step that picks at most `most` items. It is odd, so that it does not stay in one column of a table."""
    return 1 if length <= most else -(-length // most) | 1


def _of_text(text: Any, base: Any, budget: int) -> int:
    length = base.__len__(text)
    sample = base.__getitem__(text, slice(None, None, _stride(length, budget * _BYTES_PER_UNIT)))
    return zlib.crc32(sample.encode(errors="replace") if isinstance(sample, str) else sample, length)


def _of_converted_tensor(tensor: torch.Tensor, budget: int) -> int:
    """This is for a tensor that has a gradient, or a device, layout or dtype that NumPy lacks."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.numel()
    sample = tensor.detach().reshape(-1)[:: _stride(tensor.numel(), budget * _ELEMENTS_PER_UNIT)].clone()
    return _of_array((sample if sample.is_complex() else sample.float()).numpy(force=True), budget)


def _of_array(array: Any, budget: int) -> int:
    size = array.size
    if array.nbytes > budget * _BYTES_PER_UNIT:
        elements = array.ravel() if array.flags.c_contiguous else array.flat
        array = elements[:: _stride(size, budget * _ELEMENTS_PER_UNIT)]
    return zlib.crc32(array.tobytes(), size)
