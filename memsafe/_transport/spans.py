"""Works out which bytes of a storage must be sent for the tensors that view it.

A tensor's span runs from its first byte to its last. Spans that touch or overlap are sent as one, so their tensors
still share memory on arrival. Bytes between spans are left out, so a few rows of a table cost only those rows.
"""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from memsafe._base.text import KIB, MIB

# A view with gaps keeps its strides as long as sending the gaps costs little.
_MAX_SPAN_RATIO, _FREE_SPAN_BYTES = 4, 64 * KIB
_MAX_OVERLAPPED_BYTES = 64 * MIB  # Two overlapping crops of a huge image must not send all of it with every batch.
_MAX_OVERLAP_WORK = 1000  # NumPy says "they may overlap" once it has tried this many solutions.


@dataclass
class Span:
    """A range of a storage's bytes, and the tensors within it, keyed by their numbers in the batch."""

    start: int
    end: int
    tensors: dict[int, torch.Tensor]

    @property
    def is_worth_sending(self) -> bool:
        """Return whether to send the span whole. If not, each of its tensors is sent as a compact copy."""
        size_bytes, tensors = self.end - self.start, self.tensors.values()
        if not has_wide_gaps(size_bytes, sum(tensor.nbytes for tensor in tensors)):
            return True
        return size_bytes <= _MAX_OVERLAPPED_BYTES and any(
            np.may_share_memory(*pair, _MAX_OVERLAP_WORK)  # type: ignore[arg-type]
            for pair in itertools.combinations(map(_bytes_of, tensors), 2)
        )


def merged(tensors: Mapping[int, torch.Tensor]) -> list[Span]:
    """Return the spans of tensors that view one storage. Each starts at a multiple of every element size."""
    widest_bytes = max(tensor.element_size() for tensor in tensors.values())
    spans: list[Span] = []
    for start, number in sorted((start_byte(tensor), number) for number, tensor in tensors.items()):
        if not spans or start > spans[-1].end:
            spans.append(Span(start - start % widest_bytes, start, {}))
        span, tensor = spans[-1], tensors[number]
        span.end, span.tensors[number] = max(span.end, start + span_bytes(tensor)), tensor
    return spans


def has_wide_gaps(spanned_bytes: int, shown_bytes: int) -> bool:
    return spanned_bytes > _FREE_SPAN_BYTES and spanned_bytes > _MAX_SPAN_RATIO * shown_bytes


def start_byte(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()


def span_bytes(tensor: torch.Tensor) -> int:
    if tensor.is_contiguous():
        return tensor.nbytes
    return elements_spanned(tensor.shape, tensor.stride()) * tensor.element_size()


def elements_spanned(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def _bytes_of(tensor: torch.Tensor) -> NDArray[Any]:
    """Return an array of the same bytes. `Tensor.numpy` refuses some dtypes, and stops the storage from growing."""
    width = tensor.element_size()
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "typestr": f"|V{width}",
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * width for stride in tensor.stride()),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
