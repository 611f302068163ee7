"""What is alive at each operator of a step, and what would be at another batch size. Pure."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

PARTS = ("parameters", "buffers", "gradients", "optimizer_state", "activations", "temporaries", "inputs", "rounding")
_STRETCHES = 64


@dataclass(slots=True)
class Block:
    """One allocation. Its times are numbers of operators, and it is alive at both."""

    size_bytes: int
    part: str
    module: str | None
    first: int = 0
    last: int | None = None


@dataclass(frozen=True)
class Timeline:
    rows: NDArray[np.int64]
    """Bytes alive, with a row for each operator and a column for each of `PARTS`."""
    operators: Sequence[str] = field(default=(), repr=False)
    """The name of each row's operator, in a recording."""
    sources: Sequence[tuple[float, int, Sequence[Block]]] = field(default=(), repr=False)
    """The recordings behind it: each one's weight, number of operators and blocks."""

    @classmethod
    def of(cls, blocks: Sequence[Block], operators: Sequence[str], rounded: Callable[[int], int]) -> "Timeline":
        changes = np.zeros((len(operators) + 1, len(PARTS)), np.int64)
        for block in blocks:
            end = len(operators) if block.last is None else block.last + 1
            spare_bytes = rounded(block.size_bytes) - block.size_bytes
            for column, size_bytes in ((PARTS.index(block.part), block.size_bytes), (-1, spare_bytes)):
                changes[block.first, column] += size_bytes
                changes[end, column] -= size_bytes
        return cls(changes.cumsum(0)[:-1], operators, [(1.0, len(operators), blocks)])

    @property
    def totals(self) -> NDArray[np.int64]:
        totals: NDArray[np.int64] = self.rows.sum(1)
        return totals

    @property
    def peak_bytes(self) -> int:
        return int(self.totals.max())

    def scaled(self, parts: Sequence[str], factor: float) -> "Timeline":
        return Timeline((self.rows * [factor if part in parts else 1 for part in PARTS]).astype(np.int64))

    def accumulating(self) -> "Timeline":
        """With all the gradients there throughout, as they are after the first of several passes."""
        rows, column = self.rows.copy(), PARTS.index("gradients")
        rows[:, column] = rows[:, column].max()
        return Timeline(rows, self.operators)

    def parts_at_peak(self) -> dict[str, int]:
        return dict(zip(PARTS, self.rows[self.totals.argmax()].tolist(), strict=True))

    def modules_at_peak(self) -> list[tuple[str, int]]:
        """Heaviest first."""
        progress = (int(self.totals.argmax()) + 0.5) / len(self.rows)
        sizes: Counter[str] = Counter()
        for weight, operators, blocks in self.sources:
            now = int(progress * operators)
            for block in blocks:
                if block.module is not None and block.first <= now <= (now if block.last is None else block.last):
                    sizes[block.module] += round(weight * block.size_bytes)
        return (+sizes).most_common()


@dataclass(frozen=True)
class Line:
    """Carries each operator's figures at two batch sizes on to others.

    The peak alone would not do: it moves from the optimizer's update into the backward pass as the batch grows.
    """

    small_size: int
    small: Timeline
    large_size: int
    large: Timeline

    def at(self, size: int) -> Timeline:
        small, large = self._aligned_rows()
        share = (size - self.small_size) / (self.large_size - self.small_size)
        rows = np.maximum(0, np.rint(small + share * (large - small))).astype(np.int64)
        weighted = ((1 - share, self.small), (share, self.large))
        sources = [(weight, *source[1:]) for weight, each in weighted for source in each.sources]
        return Timeline(rows, sources=sources)

    def largest_size(self, room_bytes: int) -> int | None:
        """None if memory does not grow with the batch."""
        small, large = (rows.sum(1) for rows in self._aligned_rows())
        grows = large > small
        if (small[~grows] > room_bytes).any() and (large[~grows] > room_bytes).any():
            return 0
        if not grows.any():
            return None
        more = (room_bytes - small[grows]) / (large - small)[grows] * (self.large_size - self.small_size)
        return max(0, self.small_size + int(np.floor(more.min() + 1e-9)))

    def _aligned_rows(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Steps may run different operators, if only to resize the labels. Their common start and end still match."""
        small, large = self.small.rows, self.large.rows
        if len(small) == len(large):
            return small, large
        # The last row of the start goes to the middle, so that neither middle is empty.
        start = _common_length(self.small.operators, self.large.operators) - 1
        end = _common_length(self.small.operators[:start:-1], self.large.operators[:start:-1])
        middles = [rows[start : len(rows) - end] for rows in (small, large)]
        stretches = max(1, min(_STRETCHES, *(len(middle) // 8 for middle in middles)))
        small_peaks, large_peaks = (
            np.array([part[part.sum(1).argmax()] for part in np.array_split(middle, stretches)]) for middle in middles
        )
        return (
            np.vstack([small[:start], small_peaks, small[len(small) - end :]]),
            np.vstack([large[:start], np.maximum(small_peaks, large_peaks), large[len(large) - end :]]),
        )


def _common_length(first: Sequence[str], second: Sequence[str]) -> int:
    differences = (place for place, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(first), len(second)))
