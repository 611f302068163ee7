"""Notices a loop that keeps all of its batches, as `itertools.cycle(loader)` does, and so fills the memory."""

import weakref
from typing import Any

import numpy as np
import torch

from memsafe._base.text import MIB, format_bytes
from memsafe._inspection import leaves, passive
from memsafe._system import memory_limits
from memsafe._system.limits import binding

_LEAST_BATCHES, _LEAST_WARNED_BYTES = 8, 256 * MIB
_ADVICE = (
    "`itertools.cycle(loader)` does that, and so does a list of outputs that refer to their batch. To go round for "
    "ever, write `while True: yield from loader`."
)


class KeptBatches:
    """Holds weak references to a loader's batches number 1, 2, 4, 8 and so on."""

    def __init__(self) -> None:
        self._references: list[weakref.ref[Any]] = []
        self._batch_bytes = 0

    def note(self, batch: Any, batches: int) -> str:
        """Call this when `batches` is a power of two. Return a warning if as many again would not fit."""
        warning = ""
        if self._are_kept(batches) and (kept_bytes := batches * self._batch_bytes) > _LEAST_WARNED_BYTES:
            free_bytes = binding(memory_limits()).headroom_bytes
            if kept_bytes > free_bytes:
                warning = f"{self.describe(batches)} Only {format_bytes(free_bytes)} is left."
        if arrays := [each for each in leaves.leaves(batch) if passive.is_a(each, (torch.Tensor, np.ndarray))]:
            self._references.append(weakref.ref(max(arrays, key=leaves.data_bytes)))
            self._batch_bytes = leaves.data_bytes(arrays)
        return warning

    def describe(self, batches: int) -> str:
        """Return a note for a memory error, or an empty string if the loop lets go of its batches."""
        if not self._are_kept(batches):
            return ""
        size = format_bytes(batches * self._batch_bytes)
        return f"the loop is keeping its batches: about {size} in the {batches:,} so far. {_ADVICE}"

    def _are_kept(self, batches: int) -> bool:
        # The very first is often kept on purpose, and the latest may still be in use.
        older = self._references[1:-1][-2:]
        return batches >= _LEAST_BATCHES and len(older) > 1 and all(each() is not None for each in older)
