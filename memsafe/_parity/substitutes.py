"""Which sample stands in for a bad one. The choice depends on the sampler and the seed, and not on the workers."""

import hashlib
import itertools
import operator
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from memsafe._core.model import BadSample
from memsafe._parity import indices

NEIGHBOURS = 32


class NoSubstituteError(RuntimeError):
    """Every sample that could stand in for a bad one is bad too."""


class Substitution(NamedTuple):
    seed: int
    neighbours: tuple[Any, ...]
    """Indices that the sampler gave around the batch. Their offsets follow those of the batch's own."""
    known_bad: Mapping[int, BadSample]
    """By offset: samples that must not be read, since they would cost the worker its life."""

    def also_bad(self, more: Mapping[int, BadSample] | None) -> "Substitution":
        return self._replace(known_bad={**self.known_bad, **more}) if more else self

    def candidates(self, everything: Sequence[Any], offset: int) -> Iterator[int]:
        """Offsets to try in turn. The batch's own come first, since a sampler may have grouped them by shape."""
        own = len(everything) - len(self.neighbours)
        name = f"{self.seed} {index_key(everything[offset])!r}"
        draw = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
        for start, length in ((0, own), (own, len(self.neighbours))):
            yield from (start + (draw + step) % length for step in range(length))


def index_key(index: Any) -> Any:
    """A plain value that stands for an index in messages, in `stats()` and in a checkpoint."""
    if isinstance(index, str):
        return str(index)
    if isinstance(index, list | tuple):
        return tuple(map(index_key, index))
    try:
        return operator.index(index)
    except TypeError:
        return index_key(index.tolist()) if getattr(index, "ndim", 0) else repr(index)


class RememberingIterator:
    """The sampler's iterator, which remembers what it gave last and can look at what it will give next."""

    def __init__(self, index_batches: Iterator[Any], batched: bool, window: int) -> None:
        self._source, self._batched = index_batches, batched
        self._recent: deque[list[Any]] = deque(maxlen=window + 1 + 2 * NEIGHBOURS)
        self._ahead: deque[Any] = deque()
        self._given = 0

    def __iter__(self) -> "RememberingIterator":
        return self

    def __next__(self) -> Any:
        index = self._ahead.popleft() if self._ahead else next(self._source)
        self._recent.append(self._samples(index))
        self._given += 1
        return index

    def before(self, position: int) -> tuple[Any, ...]:
        earlier = itertools.islice(reversed(self._recent), self._given - position, None)
        return tuple(itertools.islice(itertools.chain.from_iterable(earlier), NEIGHBOURS))

    def after(self, position: int) -> tuple[Any, ...]:
        """This draws from the sampler sooner than stock would, so it is the last resort."""
        later = [*self._recent][len(self._recent) - (self._given - position - 1) :]
        later += map(self._samples, self._ahead)
        while sum(map(len, later)) < NEIGHBOURS and len(self._ahead) < NEIGHBOURS:
            if not (drawn := list(itertools.islice(self._source, 1))):
                break
            self._ahead.append(indices.detached(drawn[0]))
            later.append(self._samples(drawn[0]))
        return tuple(itertools.islice(itertools.chain.from_iterable(later), NEIGHBOURS))

    def _samples(self, index: Any) -> list[Any]:
        return indices.detached(list(itertools.islice(index, NEIGHBOURS)) if self._batched else [index])  # type: ignore[no-any-return]
