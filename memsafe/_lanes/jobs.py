"""One batch to be made, as an executor is given it."""

import reprlib
from typing import Any, NamedTuple

import numpy as np
import torch

from memsafe._core.commands import Submit
from memsafe._lanes.gather import Rows, as_list
from memsafe._lanes.substitutes import Substitution, index_key

_printer = reprlib.Repr()
_printer.maxlist = _printer.maxtuple = 1024
_printer.maxstring = _printer.maxother = 200


class EpochFacts(NamedTuple):
    number: int
    """Counts the epochs of one iterator."""
    base_seed: int
    datapipe_seed: int | None
    iterable: bool
    batched: bool


class LaneRequest(NamedTuple):
    """What `LaneRunner.make` is given, in the caller's process or in a worker."""

    lane: int
    index: Any
    state: Any
    """The lane's `LaneState`, or None if the runner's last batch was this lane's too."""
    batch_seed: tuple[int, int] | None
    """The base seed and the position, for a batch that is seeded from them and not from its lane."""
    epoch: int
    datapipe_seed: int | None
    substitution: Substitution | None
    task: int = 0
    isolate: bool = False
    """Whether to read the samples one by one first, to find which is at fault."""
    spare_bytes: int = 0
    """What may be spent on reading samples at once."""


class Job(NamedTuple):
    position: int
    lane: int
    index: Any
    epoch: EpochFacts
    substitution: Substitution | None = None
    audit: bool = False

    def request(self, submit: Submit, *, by_position: bool) -> LaneRequest:
        epoch, substitution = self.epoch, self.substitution and self.substitution.also_bad(submit.bad_samples)
        batch_seed = (epoch.base_seed, self.position) if by_position else None
        place = submit.lane, self.index, submit.state, batch_seed, epoch.number, epoch.datapipe_seed
        return LaneRequest(*place, substitution, submit.task, submit.isolate, submit.spare_bytes)

    def describe(self, sample: int | None = None) -> str:
        if self.epoch.iterable:
            return f"{'' if sample is None else f'row {sample} of '}batch {self.position} of the stream"
        if sample is None and self.epoch.batched:
            return describe_batch(self.index)
        own = list(self.index) if self.epoch.batched else [self.index]
        return describe_index([*own, *(self.substitution.neighbours if self.substitution else ())][sample or 0])


def describe_index(index: Any) -> str:
    return f"index {_printer.repr(index_key(index))}"


def describe_batch(index: Any) -> str:
    return f"the batch with indices {_printer.repr(as_list(index))}"


def samples_in(index: Any) -> int:
    """Return how many samples a batch's index stands for, or 1 if only the user's own `__len__` could tell."""
    is_sized = type(index) in (list, tuple, range, Rows) or (type(index) in (np.ndarray, torch.Tensor) and index.ndim)
    return len(index) if is_sized else 1
