"""Records how far an epoch has got. The record outlives the iterator, so a checkpoint can be taken after `break`."""

from dataclasses import dataclass, field
from typing import Any

from memsafe._lanes.in_loop import DatasetRecord
from memsafe._lanes.state import LaneState
from memsafe._sampling.ledger import Ledger
from memsafe._sampling.rest import Rest
from memsafe._sampling.samplers import SamplerSnapshot as SamplerSnapshot
from memsafe._sampling.samplers import samplers as samplers
from memsafe._sampling.schedule import Schedule


@dataclass
class Epoch:
    """One epoch's seeds and progress, from which a checkpoint is built."""

    base_seed: int
    start: SamplerSnapshot
    """Taken just before `iter(sampler)`."""
    datapipe_seed: int | None = None
    schedule: Schedule | None = None
    """Set only with workers."""
    first_pull: SamplerSnapshot | None = None
    """With no workers: taken just before the first indices are drawn, which is when the loop first asks for a batch."""
    without_workers: LaneState = field(default_factory=LaneState)
    """With no workers: the dataset's state after the last batch that the loop received."""
    dataset_record: DatasetRecord | None = None
    """With no workers: what can read a map-style dataset's state between two batches."""
    first_index: Any = None
    batches: int = 0
    finished: bool = False
    round: int = 0
    """How many earlier epochs had the same base seed, as happens with persistent workers."""
    is_drawing: bool = False
    """With no workers: True while the sampler may have advanced for a batch that the loop has not received."""
    ledger: Ledger | None = None
    """None for a stream, and for a stock order that a few numbers describe."""
    rest: Rest | None = None
    """Set if this is only what was left of an epoch. Its batches are then counted from there."""
