"""Describes a batch that is to be made, for an executor and for `LaneRunner`."""

import reprlib
from typing import Any, NamedTuple

import numpy as np
import torch

from memsafe._core.commands import Submit
from memsafe._core.model import Check
from memsafe._lanes.gather import Rows, as_list
from memsafe._lanes.index_history import IndexHistory
from memsafe._lanes.substitutes import Substitution, index_key

_printer = reprlib.Repr()
_printer.maxlist = _printer.maxtuple = 1024
_printer.maxstring = _printer.maxother = 200


class EpochInfo(NamedTuple):
    """The values that all jobs of one epoch have in common."""

    number: int
    """The epoch's number, counted for each iterator."""
    base_seed: int
    datapipe_seed: int | None
    iterable: bool
    batched: bool
    history: IndexHistory | None = None


class LaneRequest(NamedTuple):
    """A request for one batch, as `LaneRunner.make` takes it in the caller or in a worker."""

    lane: int
    index: Any
    state: Any
    """The lane's `LaneState`, or None if the runner already has it because its last batch was for this lane."""
    batch_seed: tuple[int, int] | None
    """The base seed and the batch's position, if the batch is seeded from those and not from its lane's state."""
    epoch: int
    datapipe_seed: int | None
    substitution: Substitution | None
    task: int = 0
    isolate: bool = False
    """Whether to read the samples one by one first, to find the one that crashes or hangs."""
    spare_bytes: int = 0
    """The memory that concurrent reads may use."""
    check: tuple[Check, list[bytes] | None] | None = None
    """How `state` is checked, and for a replay the lane's earlier indices. None means by the last batch."""
    batches: int = 1


class Job(NamedTuple):
    """A batch to be made: its position in the epoch, its lane and its indices. It does not say who makes it."""

    position: int
    lane: int
    index: Any
    epoch: EpochInfo
    substitution: Substitution | None = None
    audit: bool = False
    batches_to_check: int = 0
    """Under `"auto"`: if set, find out whether this batch would differ after its process had made so many others."""
    batches: int = 1
    """If this is more than one, `index` lists the indices of that many consecutive batches, and so does the result."""

    def request(self, submit: Submit, *, by_position: bool) -> LaneRequest:
        epoch, substitution = self.epoch, self.substitution and self.substitution.also_bad(submit.bad_samples)
        batch_seed = (epoch.base_seed, self.position) if by_position else None
        place = submit.lane, self.index, submit.state, batch_seed, epoch.number, epoch.datapipe_seed
        check = None
        if submit.check is not Check.LAST_BATCH:
            is_replay = submit.check is not Check.NONE
            check = submit.check, epoch.history.before(self.position) if is_replay and epoch.history else None
        return LaneRequest(*place, substitution, submit.task, submit.isolate, submit.spare_bytes, check, self.batches)

    def describe(self, sample: int | None = None) -> str:
        """Name the batch, or its sample at offset `sample`, for a message."""
        if self.epoch.iterable:
            return f"{'' if sample is None else f'row {sample} of '}batch {self.position} of the stream"
        if self.batches > 1:
            return f"one of {self.batches} batches, with indices {_printer.repr([*map(as_list, self.index)])}"
        if sample is None and self.epoch.batched:
            return describe_batch(self.index)
        own = list(self.index) if self.epoch.batched else [self.index]
        return describe_index([*own, *(self.substitution.neighbours if self.substitution else ())][sample or 0])


def describe_index(index: Any) -> str:
    return f"index {_printer.repr(index_key(index))}"


def describe_batch(index: Any) -> str:
    return f"the batch with indices {_printer.repr(as_list(index))}"


def samples_in(index: Any) -> int:
    """Return how many samples a batch's index holds, or 1 if finding out would call the user's `__len__`."""
    is_sized = type(index) in (list, tuple, range, Rows) or (type(index) in (np.ndarray, torch.Tensor) and index.ndim)
    return len(index) if is_sized else 1
