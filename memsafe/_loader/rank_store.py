"""What the warning about uneven ranks and the `even_ranks` option share. Both talk only through the key-value store."""

import os
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader, get_worker_info

from memsafe._loader.framework_prefetch import frames_of
from memsafe._sampling.epoch import samplers


def has_other_ranks() -> bool:
    """A forked worker inherits its parent's process group, but must never use that."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1 and get_worker_info() is None


def is_dispatched() -> bool:
    """Return whether Accelerate is reading this loader on one rank for all. It ends their epochs together by itself."""
    return any(type(frame.f_locals.get("self")).__name__ == "DataLoaderDispatcher" for frame in frames_of("accelerate"))


def key_of(loader: DataLoader[Any]) -> str:
    """Return a key that a loader has in common with its counterparts on the other ranks, and with its rebuilt self."""
    classes = ",".join(type(each).__name__ for each in (loader.dataset, *samplers(loader)))
    return f"memsafe/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{classes}"  # torchrun's store outlives a run.
