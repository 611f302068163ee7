"""A read-only list that worker processes, and the ranks of a node, share without copying."""

import array
import gc
import io
import operator
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from multiprocessing import context
from typing import Any, TypeVar, overload

from memsafe._base.plain_inputs import plain_inputs
from memsafe._base.text import count, format_bytes
from memsafe._system import node_segments, trim_heap
from memsafe._system.segments import Passed, Segment

_T = TypeVar("_T")
_OFFSET_BYTES = 8
_CHUNK_BYTES = 1 << 20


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

    __module__ = "memsafe"  # So that pickles name the public path.
    _offers: object = None  # Keeps a list from `on_node` findable.

    def __init__(self, items: Iterable[_T] = ()) -> None:
        self._use(Segment.collecting(_pack(items)))

    @classmethod
    def on_node(cls, name: str, build: Callable[[], Iterable[_T]]) -> "SharedList[_T]":
        """One copy for all the ranks of this job on this machine. It needs no process group.

        The first rank to ask calls `build`, and the others wait and then read the same pages. If that rank dies, the
        next one builds. If `build` raises, every rank raises its error.

        Each call gives a new list. A rank's first call with a name meets the other ranks' first, its second their
        second, and so on. Calls never meet if their `build` refers to different plain values, such as a fold.

        Args:
            name: Says what the list holds. Ranks that build different lists at the same point need different names.
            build: Takes no arguments and gives the items. With a generator, they are never all in memory as objects.
        """
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {type(name).__name__}")
        if not name:
            raise ValueError('name must not be empty; give one that says what the list holds, such as "train"')
        if not callable(build):
            raise TypeError(
                f"build must be a function that gives the items, not {type(build).__name__}, so that only one rank "
                "makes them. Pass `lambda: ...`"
            )
        held = node_segments.share(name, plain_inputs(build), lambda: _build_and_pack(build))
        shared = cls.__new__(cls)
        shared._use(held.segment)
        shared._offers = held.offers
        return shared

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
        contents = state[0]
        self._use(contents if isinstance(contents, Segment) else Segment.holding(contents))

    def _use(self, segment: Segment) -> None:
        self._segment, self._data = segment, memoryview(segment.memory)
        items_bytes = self._data[-_OFFSET_BYTES:].cast("Q")[0]
        self._offsets = self._data[items_bytes + -items_bytes % _OFFSET_BYTES :].cast("Q")
        self._length = len(self._offsets) - 1

    def _load(self, number: int) -> _T:
        item: _T = pickle.loads(self._data[self._offsets[number] : self._offsets[number + 1]])
        return item


def _pack(items: Iterable[object]) -> Iterator[bytes]:
    """The items' pickles, padding, and where each pickle starts and the last one ends."""
    chunk, chunk_start, offsets = io.BytesIO(), 0, array.array("Q", [0])
    for number, item in enumerate(items):
        try:
            _Pickler(chunk, pickle.HIGHEST_PROTOCOL).dump(item)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TypeError(f"a SharedList holds only picklable objects, and item {number} is not: {error}") from error
        offsets.append(chunk_start + chunk.tell())
        if chunk.tell() >= _CHUNK_BYTES:
            yield chunk.getvalue()
            chunk, chunk_start = io.BytesIO(), offsets[-1]
    yield chunk.getvalue() + bytes(-offsets[-1] % _OFFSET_BYTES)
    yield offsets.tobytes()


def _build_and_pack(build: Callable[[], Iterable[object]]) -> Iterator[bytes]:
    items = build()
    if not isinstance(items, Iterable) and not hasattr(items, "__getitem__"):
        raise TypeError(f"build must return the items, as a list or a generator, not {type(items).__name__}")
    yield from _pack(items)
    del items
    gc.collect()
    trim_heap()  # The heap that the items took would otherwise stay, as a second copy.
