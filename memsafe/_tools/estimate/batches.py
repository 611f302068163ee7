"""Makes a batch of any size from a loader, or through a function of the user's."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from memsafe._base.text import MIB
from memsafe._inspection import randomness
from memsafe._inspection.leaves import data_bytes, leaves
from memsafe._system import snapshot
from memsafe._tools.estimate.tensors import with_tensors
from memsafe._tools.shared.child import Failure
from memsafe._tools.shared.child_main import BadInput, TaskContext
from memsafe._tools.shared.dataset_child import dataset_child, error_for
from memsafe._tools.shared.loader_memory import Allowance
from memsafe._tools.shared.loader_setup import LoaderSetup
from memsafe._tools.shared.sample_reader import SampleReader, empty_input

_TOOL, _TIME_LIMIT_SECONDS = "the estimate", 120.0
_MOST_SAMPLES, _MOST_READING_SECONDS, _MOST_SAMPLE_BYTES = 2048, 2.0, 128 * MIB
"""Reading goes on past the first batch until one of these is reached."""
_USE_A_FUNCTION = "Pass a function that takes a size and returns a batch of that many samples."


class BadStep(ValueError):
    """A mistake in the arguments that shows only once the step runs."""


@dataclass(frozen=True)
class Collated:
    """Batches from a loader's own `collate_fn`, of samples that are repeated where there are too few."""

    samples: list[Any]
    largest: int
    """Its place in `samples`. Each batch has it, since one long sample sets the padding of all the others."""
    collate_fn: Callable[[list[Any]], Any]

    def __call__(self, size: int) -> Any:
        places = [place % len(self.samples) for place in range(size)]
        places[-1] = places[-1] if self.largest < size else self.largest
        # A `collate_fn` may take its samples apart.
        return self.collate_fn([with_tensors(self.samples[place], lambda tensor: tensor) for place in places])


def from_loader(loader: DataLoader[Any]) -> tuple[Collated, int]:
    """Also returns the loader's batch size. A child reads, so the dataset and the sampler stay as they are."""
    if loader.batch_sampler is None:
        raise ValueError(f"a loader with batch_size=None does not say how many samples a batch has. {_USE_A_FUNCTION}")
    allowance_bytes = Allowance(snapshot(), None).most_bytes
    with dataset_child(_TOOL, LoaderSetup.of(loader), _TIME_LIMIT_SECONDS, allowance_bytes) as child:
        answer = child.run(_read_samples)
    if isinstance(answer, Failure):
        raise error_for(answer, _TOOL, _TIME_LIMIT_SECONDS)
    samples, batch_size = answer
    largest = max(range(len(samples)), key=lambda place: _elements(samples[place]))
    return Collated(samples, largest, loader.collate_fn), batch_size


def _read_samples(setup: LoaderSetup, context: TaskContext) -> tuple[list[Any], int]:
    reader, deadline = SampleReader(setup, context), time.perf_counter() + _MOST_READING_SECONDS
    samples: list[Any] = []
    held_bytes = 0
    while len(samples) < reader.first_batch_size or (
        len(samples) < _MOST_SAMPLES and held_bytes < _MOST_SAMPLE_BYTES and time.perf_counter() < deadline
    ):
        read, taken = reader.take(1, deadline)
        if not taken:
            break
        if not isinstance(read, list):
            raise BadInput(ValueError(f"the dataset's `__getitems__` returns no list of samples. {_USE_A_FUNCTION}"))
        # A row of a large tensor would take all of that with it.
        samples += with_tensors(read, lambda tensor: tensor.detach().clone())
        held_bytes += data_bytes(read, in_objects=True)
    if not samples:
        raise empty_input(setup)
    return samples, reader.first_batch_size


def from_function(make: Callable[[int], Any]) -> Callable[[int], Any]:
    return functools.partial(_checked_to_grow, make)


def _checked_to_grow(make: Callable[[int], Any], size: int) -> Any:
    """A slice such as `rows[:size]` stops growing at the end of the data, after which any size would seem to fit."""
    with randomness.preserved():
        one_fewer = _elements(make(size - 1)) if size > 2 else None
    batch = make(size)
    if _elements(batch) == one_fewer:
        raise BadStep(
            f"the function gives no larger a batch for size {size} than for {size - 1}. "
            "Have it repeat samples when it runs out of them, or pass the loader."
        )
    return batch


def _elements(value: object) -> int:
    def count(leaf: Any) -> int:
        if isinstance(leaf, torch.Tensor):
            return leaf.numel()
        return leaf.size if isinstance(leaf, np.ndarray) else data_bytes(leaf)

    return sum(map(count, leaves(value)))
