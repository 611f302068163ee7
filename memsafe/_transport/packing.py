"""A batch on its way from a worker: a pickle, with its tensors and large arrays held apart as raw parts.

A small part travels in the message. A larger one lies in a slab, where default collation stacks it in the first place.
The usual batch, a nest of dicts, lists and tuples, is pickled as an outline with a blank for each tensor.
"""

import copyreg
import ctypes
import functools
import io
import math
import pickle
import zlib
from collections.abc import Callable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from memsafe._base.text import KIB, MIB
from memsafe._lanes import collation
from memsafe._system.segments import Segment
from memsafe._transport import lazy_views

_INLINE_PART_BYTES = 32 * KIB
_INLINE_BATCH_BYTES = 48 * KIB
# A view with gaps keeps its strides while the gaps cost little.
_MAX_SPAN_RATIO, _FREE_SPAN_BYTES = 4, 64 * KIB
_DIGESTED_BYTES = 4 * MIB
_OUTLINE_MARK = b"O"  # A pickle starts with another byte.
_BLANK: frozenset[Any] = frozenset()  # It has an opcode of its own, so no name is looked up for it.
_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_MAX_OUTLINED_OBJECTS = 256  # Past that, the pickler's own walk is the quicker.
_CPU = torch.device("cpu")

Place = tuple[str, int, int]
"""A slab's name, an offset and a size in bytes."""
Part = tuple[bytes | Place, str, tuple[int, ...], tuple[int, ...]]
"""Data, dtype, shape and strides."""


class Packed(NamedTuple):
    pickled: bytes | Place
    parts: list[Part]
    used_bytes: dict[str, int]
    """How far each slab is filled."""
    size_bytes: int

    @property
    def slab_bytes(self) -> int:
        """The size of one slab that would hold it all."""
        return sum(size_bytes + -size_bytes % collation.ALIGNMENT_BYTES for size_bytes in self.used_bytes.values())


def slab_size_bytes(needed_bytes: int) -> int:
    """A little more than is needed, so that a slab also serves batches that are slightly larger."""
    step_bytes = max(64 * KIB, 1 << (needed_bytes // 8).bit_length() >> 1)
    return -(-needed_bytes // step_bytes) * step_bytes


class Packer:
    """A worker's end. It keeps the slabs that it has seen mapped until it is told to forget them."""

    def __init__(self) -> None:
        self.slabs: dict[str, Segment] = {}
        self._stock_reducers: dict[type, Any] = {
            **copyreg.dispatch_table,
            **ForkingPickler(io.BytesIO()).dispatch_table,
        }
        self._reducers = {
            **self._stock_reducers,
            torch.Tensor: self._reduce_tensor,
            torch.nn.Parameter: self._reduce_tensor,
            torch.UntypedStorage: self._reduce_storage,
            np.ndarray: self._reduce_array,
        }
        self.begin(None)

    def begin(self, slab_name: str | None) -> None:
        self.created: list[Segment] = []
        self._slab = self.slabs[slab_name] if slab_name else None
        self._used_bytes: dict[str, int] = {}
        self._stacked: dict[int, tuple[torch.Tensor, Place]] = {}

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        size_bytes = math.prod(shape) * dtype.itemsize
        if size_bytes <= _INLINE_PART_BYTES:
            return collation.empty(shape, dtype)
        place = self._allocate(size_bytes)
        tensor = torch.frombuffer(self.view(place), dtype=dtype).resize_(shape)
        self._stacked[id(tensor)] = tensor, place
        return tensor

    def pack(self, batch: Any) -> Packed:
        try:
            data = self._pickle_outline(batch) or self._pickle(batch, pickle.Pickler)
        except (pickle.PicklingError, AttributeError):  # Such as a class that came here by value.
            data = self._pickle(batch, cloudpickle.Pickler)
        self._stacked.clear()
        pickled: bytes | Place = data
        if len(data) > _INLINE_BATCH_BYTES:
            pickled = self._allocate(len(data))
            self.view(pickled)[:] = data
        size_bytes = sum(self._used_bytes.values()) + self._inline_bytes + (len(data) if pickled is data else 0)
        return Packed(pickled, self._parts, self._used_bytes, size_bytes)

    def digest(self, packed: Packed) -> int:
        checksum = 0
        for data in (packed.pickled, *(part[0] for part in packed.parts)):
            checksum = zlib.crc32((data if isinstance(data, bytes) else self.view(data))[:_DIGESTED_BYTES], checksum)
        return checksum

    def forget(self, names: list[str]) -> None:
        for name in names:
            if slab := self.slabs.pop(name, None):
                slab.close()

    def _pickle_outline(self, batch: Any) -> bytes | None:
        tensors: list[torch.Tensor] = []
        try:
            outline = _outline(batch, tensors, set())
        except _NotPlain:
            return None
        self._parts: list[Part] = []
        self._inline_bytes = 0
        for tensor in tensors:
            self._add_tensor(tensor)
        return _OUTLINE_MARK + pickle.dumps(outline)

    def _pickle(self, batch: Any, pickler_class: Any) -> bytes:
        self._parts, self._inline_bytes = [], 0
        file = io.BytesIO()
        if pickler_class is pickle.Pickler:
            pickler = pickler_class(file, pickle.DEFAULT_PROTOCOL)
            pickler.dispatch_table = self._reducers
        else:
            table = {**pickler_class.dispatch_table, **self._reducers}
            pickler = type("Pickler", (pickler_class,), {"dispatch_table": table})(file, pickle.DEFAULT_PROTOCOL)
        pickler.dump(batch)
        return file.getvalue()

    def _allocate(self, size_bytes: int) -> Place:
        slab = self._slab
        offset = self._used_bytes.get(slab.name, 0) if slab else 0
        offset += -offset % collation.ALIGNMENT_BYTES
        if slab is None or offset + size_bytes > slab.size_bytes:
            # Each further slab at least doubles the room, so that a batch of many parts takes few of them.
            slab = self._slab = Segment.create(slab_size_bytes(max(size_bytes, sum(self._used_bytes.values()))))
            self.slabs[slab.name], offset = slab, 0
            self.created.append(slab)
        slab.reserve(offset + size_bytes)
        self._used_bytes[slab.name] = offset + size_bytes
        return slab.name, offset, size_bytes

    def view(self, place: Place) -> memoryview:
        name, offset, size_bytes = place
        return memoryview(self.slabs[name].memory)[offset : offset + size_bytes]

    def _copy(self, address: int, size_bytes: int) -> bytes | Place:
        if size_bytes <= min(_INLINE_PART_BYTES, _INLINE_BATCH_BYTES - self._inline_bytes):
            self._inline_bytes += size_bytes
            return ctypes.string_at(address, size_bytes) if size_bytes else b""
        place = self._allocate(size_bytes)
        ctypes.memmove(ctypes.addressof(ctypes.c_char.from_buffer(self.view(place))), address, size_bytes)
        return place

    def _add(self, data: bytes | Place, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> int:
        self._parts.append((data, _dtype_name(dtype), shape, strides))
        return len(self._parts) - 1

    def _add_bytes(self, address: int, size_bytes: int) -> "_PartNumber":
        return _PartNumber(self._add(self._copy(address, size_bytes), torch.uint8, (size_bytes,), (1,)))

    def _add_tensor(self, tensor: torch.Tensor) -> int:
        data: bytes | Place
        if stacked := self._stacked.get(id(tensor)):
            data = stacked[1]
        else:
            span_bytes = _span_bytes(tensor)
            has_wide_gaps = span_bytes > _FREE_SPAN_BYTES and span_bytes > _MAX_SPAN_RATIO * tensor.nbytes
            if has_wide_gaps or lazy_views.is_lazy(tensor):
                tensor, span_bytes = tensor.detach().clone(), tensor.nbytes
            data = self._copy(tensor.data_ptr(), span_bytes)
        return self._add(data, tensor.dtype, tuple(tensor.shape), tensor.stride())

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_quantized:
            return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        stock_reducer = self._stock_reducers[torch.Tensor]  # Its storages come back to `_reduce_storage`.
        if tensor.requires_grad and not tensor.is_leaf:
            return stock_reducer(tensor)
        if not collation.is_plain(tensor):
            return stock_reducer(lazy_views.resolved(tensor) if lazy_views.has_lazy_values(tensor) else tensor)
        number = self._add_tensor(tensor)
        if type(tensor) is torch.nn.Parameter:
            return torch.nn.Parameter, (_PartNumber(number), tensor.requires_grad)
        return (_requiring_grad, (_PartNumber(number),)) if tensor.requires_grad else (_part, (number,))

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "cpu":
            return self._stock_reducers[torch.UntypedStorage](storage)
        return _storage_of, (self._add_bytes(storage.data_ptr(), storage.nbytes()),)

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        if array.nbytes <= _INLINE_PART_BYTES or array.dtype.kind not in "biufc" or not array.dtype.isnative:
            return array.__reduce__()
        order = "F" if np.isfortran(array) else "C"
        array = np.asarray(array, order=order)  # type: ignore[call-overload]
        return _array_of, (self._add_bytes(array.ctypes.data, array.nbytes), array.dtype, array.shape, order)


def unpack(
    packed: Packed, borrow: Callable[[Place, int], memoryview | None], read: Callable[[Place], memoryview]
) -> Any:
    """Rebuild a batch. `borrow` may lend a part's memory for good; otherwise it is copied from what `read` shows."""
    largest_bytes = max([0] + [part[0][2] for part in packed.parts if not isinstance(part[0], bytes)])
    tensors = []
    for data, dtype_name, shape, strides in packed.parts:
        dtype = getattr(torch, dtype_name)
        if not isinstance(data, bytes) and (view := borrow(data, largest_bytes)):
            tensor = torch.frombuffer(view, dtype=dtype).as_strided_(shape, strides)
        else:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
            if isinstance(data, bytes):
                ctypes.memmove(tensor.data_ptr(), data, len(data))
            else:
                ctypes.memmove(tensor.data_ptr(), ctypes.addressof(ctypes.c_char.from_buffer(read(data))), data[2])
        tensors.append(tensor)
    pickled = packed.pickled if isinstance(packed.pickled, bytes) else read(packed.pickled)
    if pickled[:1] == _OUTLINE_MARK:
        return _filled_in(pickle.loads(pickled[1:]), iter(tensors))
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.tensors = tensors
    return unpickler.load()


class _NotPlain(Exception):
    pass


def _outline(value: Any, tensors: list[torch.Tensor], seen: set[int]) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if id(value) in seen or len(seen) > _MAX_OUTLINED_OBJECTS:  # Only a pickler keeps two references to one object.
        raise _NotPlain
    seen.add(id(value))
    if kind is torch.Tensor and collation.is_plain(value) and not value.requires_grad:
        tensors.append(value)
        return _BLANK
    if kind is dict and _ATOMS.issuperset(map(type, value)):
        return {key: _outline(item, tensors, seen) for key, item in value.items()}
    if kind is list or kind is tuple:
        return value if _ATOMS.issuperset(map(type, value)) else kind([_outline(each, tensors, seen) for each in value])
    raise _NotPlain


def _filled_in(outline: Any, tensors: Iterator[torch.Tensor]) -> Any:
    kind = type(outline)
    if kind is frozenset:
        return next(tensors)
    if kind is dict:
        return {key: _filled_in(item, tensors) for key, item in outline.items()}
    if kind in _ATOMS or _ATOMS.issuperset(map(type, outline)):
        return outline
    return kind([_filled_in(item, tensors) for item in outline])


class _Unpickler(pickle.Unpickler):
    tensors: list[torch.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        return self.tensors.__getitem__ if (module, name) == (__name__, "_part") else super().find_class(module, name)


class _PartNumber(int):
    """Unpickles as that part's tensor."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _part, (int(self),)


def _part(number: int) -> torch.Tensor:
    """A name for pickles to refer to. `_Unpickler` answers in its place."""
    raise pickle.UnpicklingError("a packed batch can be opened only by `unpack`")


def _requiring_grad(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.requires_grad_()


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _array_of(tensor: torch.Tensor, dtype: Any, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.reshape(tensor.numpy().view(dtype), shape, order=order)


def _span_bytes(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
