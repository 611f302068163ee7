"""Packs a batch in a worker and unpacks it in the loop's process.

A packed batch is a pickle plus parts, which hold the memory of its tensors and large arrays. Each storage becomes one
part, and each tensor a view of a part. A small part travels in the message. A larger one is in a shared buffer, where
default collation stacks it directly. A storage that is already in shared memory is not copied.

The usual batch, made of nested dicts, lists and tuples, takes a fast path. It is pickled as an outline, which is the
same structure with a placeholder for each tensor.
"""

import copyreg
import ctypes
import functools
import io
import math
import pickle
import zlib
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from numpy.typing import NDArray

from memsafe._base.text import KIB, MIB
from memsafe._lanes import batch_memory, collation
from memsafe._lanes.batch_memory import ALIGNMENT_BYTES
from memsafe._system.segments import Segment
from memsafe._torch import torch_private
from memsafe._transport import lazy_views, shared_storages, spans

_INLINE_PART_BYTES = 32 * KIB
_INLINE_BATCH_BYTES = 48 * KIB
_DIGESTED_BYTES = 4 * MIB
_OUTLINE_MARK = b"O"  # No pickle starts with this byte.
_BLANK: frozenset[Any] = frozenset()  # The placeholder. It has its own opcode, so unpickling looks up no name.
_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})
_MAX_OUTLINED_OBJECTS = 256  # With more objects than this, the pickler's own traversal is faster.
_CPU = torch.device("cpu")

Place = tuple[str, int, int]
"""A location in a shared buffer: the buffer's name, an offset and a size in bytes."""
Part = bytes | Place | int
"""A storage's bytes, or their location, or the storage's number among the batch's already shared storages."""
View = tuple[int, str, int, tuple[int, ...], tuple[int, ...]]
"""A tensor: its part's number, its dtype, its offset in elements, its shape and its strides."""


class Packed(NamedTuple):
    """A batch in the form in which a worker sends it."""

    pickled: bytes | Place
    parts: list[Part]
    views: list[View]
    used_bytes: dict[str, int]
    """How many bytes of each shared buffer the batch uses."""
    size_bytes: int

    @property
    def buffer_bytes(self) -> int:
        """Return the size of a single shared buffer that could hold the whole batch."""
        return sum(size_bytes + -size_bytes % ALIGNMENT_BYTES for size_bytes in self.used_bytes.values())


def buffer_size_bytes(needed_bytes: int) -> int:
    """Round a size up a little, so that the buffer can also hold slightly larger batches."""
    step_bytes = max(64 * KIB, 1 << (needed_bytes // 8).bit_length() >> 1)
    return -(-needed_bytes // step_bytes) * step_bytes


class Packer:
    """Packs batches, one after each `begin`. It keeps every shared buffer mapped until it is told to `forget` it."""

    def __init__(self) -> None:
        self.buffers: dict[str, Segment] = {}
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

    def begin(self, buffer_name: str | None) -> None:
        self.created: list[Segment] = []
        self._buffer = self.buffers[buffer_name] if buffer_name else None
        self._used_bytes: dict[str, int] = {}
        self._stacked: dict[int, tuple[torch.Tensor, Place]] = {}
        self.shared: list[torch.UntypedStorage] = []
        """The storages that `unpack` must be given along with the batch."""
        self._tensors: dict[int, torch.Tensor] = {}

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
            data = self._pickle_outline(batch) or self._pickle(batch, _Pickler)
        except (pickle.PicklingError, AttributeError):  # For example, a class that this worker received by value.
            data = self._pickle(batch, _ByValuePickler)
        self._add_tensors()
        self._stacked.clear()
        pickled: bytes | Place = data
        if len(data) > _INLINE_BATCH_BYTES:
            pickled = self._allocate(len(data))
            self.view(pickled)[:] = data
        size_bytes = sum(self._used_bytes.values()) + self._inline_bytes + (len(data) if pickled is data else 0)
        views = [self._views[number] for number in range(len(self._views))]
        return Packed(pickled, self._parts, views, self._used_bytes, size_bytes)

    def digest(self, packed: Packed) -> int:
        checksum = zlib.crc32(self._contents(packed.pickled)[:_DIGESTED_BYTES])
        for number, dtype_name, offset, shape, strides in packed.views:
            width = getattr(torch, dtype_name).itemsize
            size_bytes = min(spans.elements_spanned(shape, strides) * width, _DIGESTED_BYTES)
            checksum = zlib.crc32(self._contents(packed.parts[number])[offset * width :][:size_bytes], checksum)
        return checksum

    def forget(self, names: list[str]) -> None:
        for name in names:
            if buffer := self.buffers.pop(name, None):
                buffer.close()

    def _pickle_outline(self, batch: Any) -> bytes | None:
        tensors: list[torch.Tensor] = []
        try:
            outline = _outline(batch, tensors, set())
        except _NotPlain:
            return None
        self._start_pickle()
        self._tensors.update(enumerate(tensors))
        return _OUTLINE_MARK + pickle.dumps(outline)

    def _pickle(self, batch: Any, pickler_class: Any) -> bytes:
        self._start_pickle()
        file = io.BytesIO()
        pickler_class(file, self._reducers).dump(batch)
        return file.getvalue()

    def _start_pickle(self) -> None:
        self._parts: list[Part] = []
        self._views: dict[int, View] = {}
        self._tensors.clear()
        self._inline_bytes = 0

    def _allocate(self, size_bytes: int) -> Place:
        buffer = self._buffer
        offset = self._used_bytes.get(buffer.name, 0) if buffer else 0
        offset += -offset % ALIGNMENT_BYTES
        if buffer is None or offset + size_bytes > buffer.size_bytes:
            # Each new buffer at least doubles the space, so that a batch of many parts needs few buffers.
            buffer = self._buffer = Segment.create(buffer_size_bytes(max(size_bytes, sum(self._used_bytes.values()))))
            self.buffers[buffer.name], offset = buffer, 0
            self.created.append(buffer)
        buffer.reserve(offset + size_bytes)
        self._used_bytes[buffer.name] = offset + size_bytes
        return buffer.name, offset, size_bytes

    def view(self, place: Place) -> memoryview:
        name, offset, size_bytes = place
        return memoryview(self.buffers[name].memory)[offset : offset + size_bytes]

    def _contents(self, part: Part) -> memoryview:
        if isinstance(part, int):
            storage = self.shared[part]
            return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))
        return memoryview(part) if isinstance(part, bytes) else self.view(part)

    def _copy(self, address: int, size_bytes: int) -> bytes | Place:
        if self._takes_inline(size_bytes):
            return ctypes.string_at(address, size_bytes) if size_bytes else b""
        place = self._allocate(size_bytes)
        ctypes.memmove(batch_memory.address_of(self.view(place)), address, size_bytes)
        return place

    def _takes_inline(self, size_bytes: int) -> bool:
        if fits := size_bytes <= min(_INLINE_PART_BYTES, _INLINE_BATCH_BYTES - self._inline_bytes):
            self._inline_bytes += size_bytes
        return fits

    def _add_tensors(self) -> None:
        """Give each storage a part. This runs after pickling, when all views of each storage are known."""
        by_storage: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {}
        for number, tensor in self._tensors.items():
            if stacked := self._stacked.get(id(tensor)):
                self._parts.append(stacked[1])
                self._add_view(number, tensor, 0)
            elif lazy_views.is_lazy(tensor) or not tensor.numel():
                self._add_alone(number, tensor.detach().clone() if tensor.numel() else tensor)
            else:
                by_storage.setdefault(tensor.untyped_storage(), {})[number] = tensor
        self._tensors.clear()
        for storage, tensors in by_storage.items():
            if shared_storages.can_be_passed(storage):
                self._parts.append(len(self.shared))
                self.shared.append(storage)
                for number, tensor in tensors.items():
                    self._add_view(number, tensor, spans.start_byte(tensor))
            elif len(tensors) == 1:
                self._add_alone(*tensors.popitem())
            else:
                self._add_together(storage.data_ptr(), tensors)

    def _add_alone(self, number: int, tensor: torch.Tensor) -> None:
        size_bytes = spans.span_bytes(tensor)
        if spans.has_wide_gaps(size_bytes, tensor.nbytes):
            tensor, size_bytes = tensor.detach().clone(), tensor.nbytes
        self._parts.append(self._copy(tensor.data_ptr(), size_bytes))
        self._add_view(number, tensor, 0)

    def _add_together(self, address: int, tensors: dict[int, torch.Tensor]) -> None:
        """Copy the spans of one storage side by side into one part."""
        placed, size_bytes = [], 0
        for span in spans.merged(tensors):
            if span.is_worth_sending:
                placed.append((offset := size_bytes + -size_bytes % ALIGNMENT_BYTES, span))
                size_bytes = offset + span.end - span.start
            else:
                for number, tensor in span.tensors.items():
                    self._add_alone(number, tensor)
        if not placed:
            return
        place = None if self._takes_inline(size_bytes) else self._allocate(size_bytes)
        memory = self.view(place) if place else memoryview(bytearray(size_bytes))
        target, filled_bytes = batch_memory.address_of(memory), 0
        for offset, span in placed:
            memory[filled_bytes:offset] = bytes(offset - filled_bytes)  # Zero the padding, which `torch.save` writes.
            ctypes.memmove(target + offset, address + span.start, span.end - span.start)
            filled_bytes = offset + span.end - span.start
        self._parts.append(place or bytes(memory))
        for offset, span in placed:
            for number, tensor in span.tensors.items():
                self._add_view(number, tensor, offset + spans.start_byte(tensor) - span.start)

    def _add_view(self, number: int, tensor: torch.Tensor, offset_bytes: int) -> None:
        """Record a tensor as a view of the latest part."""
        dtype, part = tensor.dtype, len(self._parts) - 1
        offset = offset_bytes // dtype.itemsize
        self._views[number] = part, _dtype_name(dtype), offset, tuple(tensor.shape), tensor.stride()

    def _number_for(self, tensor: torch.Tensor) -> int:
        number = len(self._tensors) + len(self._views)
        self._tensors[number] = tensor
        return number

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        if tensor.is_quantized:
            return tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        stock_reducer = self._stock_reducers[torch.Tensor]  # It passes the storages back to `_reduce_storage`.
        if tensor.requires_grad and not tensor.is_leaf:
            return stock_reducer(tensor)
        if not collation.is_plain(tensor):
            return stock_reducer(lazy_views.resolved(tensor) if lazy_views.has_lazy_values(tensor) else tensor)
        number = self._number_for(tensor)
        if type(tensor) is torch.nn.Parameter:
            return torch.nn.Parameter, (_TensorNumber(number), tensor.requires_grad)
        return (_requiring_grad, (_TensorNumber(number),)) if tensor.requires_grad else (_tensor, (number,))

    def _reduce_storage(self, storage: torch.UntypedStorage) -> Any:
        if storage.device.type != "cpu":
            return self._stock_reducers[torch.UntypedStorage](storage)
        return _storage_of, (_view_of(storage, torch.uint8, 0, (storage.nbytes(),), (1,)),)

    def _reduce_array(self, array: NDArray[Any]) -> Any:
        if array.nbytes <= _INLINE_PART_BYTES or array.dtype.kind not in "biufc" or not array.dtype.isnative:
            return array.__reduce__()
        order = "F" if np.isfortran(array) else "C"
        array = np.asarray(array, order=order)  # type: ignore[call-overload]
        number = len(self._tensors) + len(self._views)
        self._views[number] = len(self._parts), "uint8", 0, (array.nbytes,), (1,)
        self._parts.append(self._copy(array.ctypes.data, array.nbytes))
        return _array_of, (_TensorNumber(number), array.dtype, array.shape, order)


class _Pickler(pickle.Pickler):
    """Pickles a batch with the packer's reducers."""

    def __init__(self, file: io.BytesIO, reducers: dict[type, Any]) -> None:
        self.dispatch_table = reducers
        super().__init__(file, pickle.DEFAULT_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        """Let a tensor subclass reduce itself, as in stock, but send its data in the same way as a plain tensor's."""
        kind = type(value)
        if kind in self.dispatch_table or not issubclass(kind, torch.Tensor):
            return NotImplemented
        return torch_private.with_plain_tensor(value.__reduce_ex__(pickle.DEFAULT_PROTOCOL))


class _ByValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """The fallback for a batch whose classes or functions cannot be pickled by name."""

    def __init__(self, file: io.BytesIO, reducers: dict[type, Any]) -> None:
        self.dispatch_table = {**cloudpickle.Pickler.dispatch_table, **reducers}
        super().__init__(file, pickle.DEFAULT_PROTOCOL)

    def reducer_override(self, value: Any) -> Any:
        reduced = _Pickler.reducer_override(self, value)
        return super().reducer_override(value) if reduced is NotImplemented else reduced


def unpack(
    packed: Packed,
    borrow: Callable[[Place, int], memoryview | None],
    read: Callable[[Place], memoryview],
    shared: Sequence[torch.UntypedStorage] = (),
) -> Any:
    """Rebuild a batch.

    `borrow` returns a part's memory if the batch may keep it. If it returns None, the part is copied from `read`.
    """
    largest_bytes = max([0] + [part[2] for part in packed.parts if isinstance(part, tuple)])
    storages: dict[int, torch.UntypedStorage] = {}
    tensors = []
    for number, dtype_name, offset, shape, strides in packed.views:
        part, dtype = packed.parts[number], getattr(torch, dtype_name)
        if isinstance(part, int):
            tensor = _view_of(shared[part], dtype, offset, shape, strides)
        elif number in storages:
            tensor = _view_of(storages[number], dtype, offset, shape, strides)
        elif not part:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device=_CPU)
        else:
            memory = _copy_of(part) if isinstance(part, bytes) else borrow(part, largest_bytes) or _copy_of(read(part))
            if len(memory) % dtype.itemsize:  # Another view of it has a narrower dtype.
                tensor = _view_of(
                    batch_memory.tensor_on(memory, torch.uint8).untyped_storage(), dtype, offset, shape, strides
                )
            else:
                tensor = batch_memory.tensor_on(memory, dtype)
                if strides != (1,) or shape[0] * dtype.itemsize != len(memory):
                    tensor.as_strided_(shape, strides, offset)
            storages[number] = tensor.untyped_storage()
        tensors.append(tensor)
    pickled = packed.pickled if isinstance(packed.pickled, bytes) else read(packed.pickled)
    if pickled[:1] == _OUTLINE_MARK:
        return _filled_in(pickle.loads(pickled[1:]), iter(tensors))
    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.tensors = tensors
    return unpickler.load()


def _copy_of(data: bytes | memoryview) -> memoryview:
    memory = batch_memory.allocate(len(data))
    if isinstance(data, bytes):
        memory[:] = data
    else:  # Unlike slice assignment, this releases the GIL.
        ctypes.memmove(batch_memory.address_of(memory), batch_memory.address_of(data), len(data))
    return memory


def _view_of(
    storage: torch.UntypedStorage, dtype: torch.dtype, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device=_CPU).set_(storage, offset, shape, strides)


class _NotPlain(Exception):
    """Signals that a batch cannot be outlined and needs the full pickler."""


def _outline(value: Any, tensors: list[torch.Tensor], seen: set[int]) -> Any:
    kind = type(value)
    if kind in _ATOMS:
        return value
    if id(value) in seen or len(seen) > _MAX_OUTLINED_OBJECTS:  # Only the pickler preserves shared references.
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
    """Unpickles a batch, taking each tensor by its number from `tensors`."""

    tensors: list[torch.Tensor]

    def find_class(self, module: str, name: str) -> Any:
        return self.tensors.__getitem__ if (module, name) == (__name__, "_tensor") else super().find_class(module, name)


class _TensorNumber(int):
    """Unpickles as the tensor with that number."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _tensor, (int(self),)


def _tensor(number: int) -> torch.Tensor:
    """Stand in for a tensor in a pickle. `_Unpickler` replaces this function with a lookup."""
    raise pickle.UnpicklingError("a packed batch can be opened only by `unpack`")


def _requiring_grad(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.requires_grad_()


def _storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    return tensor.untyped_storage()


def _array_of(tensor: torch.Tensor, dtype: Any, shape: tuple[int, ...], order: Any) -> NDArray[Any]:
    return np.reshape(tensor.numpy().view(dtype), shape, order=order)


@functools.cache
def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
