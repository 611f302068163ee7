"""Remembers the indices around each batch, from which `on_error="replace"` picks a substitute."""

import itertools
from collections import deque
from collections.abc import Iterator
from typing import Any

from memsafe._sampling import indices

NEIGHBOURS = 32


class RememberingIterator:
    """Wraps the sampler's iterator, to remember its recent indices and to look ahead at the next ones."""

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
        """Return the indices that follow a batch. This may draw sooner than stock would, so it is the last resort."""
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
