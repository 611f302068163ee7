"""Chooses the sample that replaces a bad one. The choice depends on the sampler and the seed, not on the workers."""

import hashlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from memsafe._core.model import BadSample


class NoSubstituteError(RuntimeError):
    """Every sample that could replace a bad one is also bad."""


class Substitution(NamedTuple):
    """What one batch needs in order to replace its bad samples."""

    seed: int
    neighbours: tuple[Any, ...]
    """Indices that the sampler gave near this batch. Their offsets continue after those of the batch's own."""
    known_bad: Mapping[int, BadSample]
    """Samples that must not be read, by offset, because they crashed, hung or ran a worker out of memory."""
    outage_seconds: float = 0.0
    witnesses: tuple[Any, ...] = ()
    """Indices that this loader has read well. If they fail too, the storage is out."""

    def also_bad(self, more: Mapping[int, BadSample] | None) -> "Substitution":
        return self._replace(known_bad={**self.known_bad, **more}) if more else self

    def candidates(self, everything: Sequence[Any], offset: int) -> Iterator[int]:
        """Yield the offsets to try. The batch's own come first, since a sampler may have grouped them by shape."""
        own = len(everything) - len(self.neighbours)
        name = f"{self.seed} {index_key(everything[offset])!r}"
        draw = int.from_bytes(hashlib.sha256(name.encode()).digest()[:8], "little")
        for start, length in ((0, own), (own, len(self.neighbours))):
            yield from (start + (draw + step) % length for step in range(length))


def index_key(index: Any) -> Any:
    """Return a plain value that identifies an index in messages, in `stats()` and in checkpoints."""
    if isinstance(index, str):
        return str(index)
    if isinstance(index, list | tuple):
        return tuple(map(index_key, index))
    try:
        return operator.index(index)
    except TypeError:
        return index_key(index.tolist()) if getattr(index, "ndim", 0) else repr(index)
