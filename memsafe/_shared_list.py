"""A read-only list that worker processes share without copying."""

import array
import io
import operator
import pickle
import sys
from collections.abc import Iterable, Iterator, Sequence
from multiprocessing import context
from typing import Any, TypeVar, overload

from memsafe._base.text import count, format_bytes
from memsafe._system.segments import Passed, Segment

_T = TypeVar("_T")
_OFFSET_BYTES = 8


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """A tensor's own pickle holds all of its storage, so each row of a table would hold the table."""
        torch = sys.modules.get("torch")
        is_strided = torch and isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
        if is_strided and value.untyped_storage().nbytes() > value.nbytes:
            return value.detach().clone().requires_grad_(value.requires_grad).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return NotImplemented


class SharedList(Sequence[_T]):
    """Picklable objects in one flat shared buffer, which costs one copy however many workers read it.

    Reading from a plain list changes reference counts, so each forked worker ends up with its own copy. Here each
    read unpickles a new object instead; changing that object does not change the list.
    """

    def __init__(self, items: Iterable[_T] = ()) -> None:
        data, offsets = bytearray(), array.array("Q", [0])
        for number, item in enumerate(items):
            try:
                file = io.BytesIO()
                _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(item)
                data += file.getbuffer()
            except (pickle.PicklingError, TypeError, AttributeError) as error:
                raise TypeError(
                    f"a SharedList holds only picklable objects, and item {number} is not: {error}"
                ) from error
            offsets.append(len(data))
        data += bytes(-len(data) % _OFFSET_BYTES)
        data += offsets
        self.__setstate__((Segment.holding(memoryview(data)), len(offsets) - 1))

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> _T: ...
    @overload
    def __getitem__(self, index: slice) -> list[_T]: ...
    def __getitem__(self, index: int | slice) -> _T | list[_T]:
        if isinstance(index, slice):
            return [self._load(number) for number in range(*index.indices(self._length))]
        number = operator.index(index)
        if not -self._length <= number < self._length:
            raise IndexError(f"index {number} is out of range for a SharedList of {count(self._length, 'item')}")
        return self._load(number % self._length)

    def __iter__(self) -> Iterator[_T]:
        return map(self._load, range(self._length))

    def __repr__(self) -> str:
        return f"<SharedList of {count(self._length, 'item')} in {format_bytes(self._segment.size_bytes)}>"

    def __copy__(self) -> "SharedList[_T]":
        return self

    def __deepcopy__(self, memo: object) -> "SharedList[_T]":
        return self

    def __getstate__(self) -> tuple[Any, int]:
        """A process that is being started gets the buffer itself. A file or a queue gets its contents."""
        spawning = context.get_spawning_popen() is not None
        return Passed(self._segment) if spawning else self._segment.memory[:], self._length

    def __setstate__(self, state: tuple[Segment | bytes, int]) -> None:
        contents, self._length = state
        self._segment = contents if isinstance(contents, Segment) else Segment.holding(contents)
        self._data = memoryview(self._segment.memory)
        self._offsets = self._data[-_OFFSET_BYTES * (self._length + 1) :].cast("Q")

    def _load(self, number: int) -> _T:
        item: _T = pickle.loads(self._data[self._offsets[number] : self._offsets[number + 1]])
        return item
