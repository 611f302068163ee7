"""One batch to be made, as an executor is given it."""

import reprlib
from typing import Any, NamedTuple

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


class Job(NamedTuple):
    position: int
    lane: int
    index: Any
    epoch: EpochFacts
    substitution: Substitution | None = None
    audit: bool = False

    def describe(self, sample: int | None = None) -> str:
        if self.epoch.iterable:
            return f"{'' if sample is None else f'row {sample} of '}batch {self.position} of the stream"
        if sample is None and self.epoch.batched:
            return f"the batch with indices {_printer.repr(self.index)}"
        own = list(self.index) if self.epoch.batched else [self.index]
        return describe_index([*own, *(self.substitution.neighbours if self.substitution else ())][sample or 0])


def describe_index(index: Any) -> str:
    return f"index {_printer.repr(index_key(index))}"
