"""The loader's settings that are needed to run its lanes."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from memsafe._core.tuner import MAX_WORKERS
from memsafe._lanes import collation
from memsafe._torch import torch_private


class AutoWorkers(int):
    """The `num_workers` attribute under `"auto"`. It is an integer because frameworks rebuild loaders from it."""


def is_auto(loader: DataLoader[Any]) -> bool:
    """Return whether the number of workers is tuned. It never is for a stream, since that number decides the shards."""
    return isinstance(loader.num_workers, AutoWorkers) and not isinstance(loader.dataset, IterableDataset)


class Modes(NamedTuple):
    """The autograd and autocast modes of the thread that starts an epoch.

    A stock worker inherits them when it is forked. A process that starts later has to set them itself.
    """

    gradients: bool = True
    inference: bool = False
    autocast: torch.dtype | None = None

    @classmethod
    def current(cls) -> "Modes":
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    def applied(self) -> contextlib.AbstractContextManager[Any]:
        if self == Modes.current():
            return contextlib.nullcontext()
        stack = contextlib.ExitStack()
        stack.enter_context(torch.inference_mode(self.inference))
        stack.enter_context(torch.set_grad_enabled(self.gradients))
        stack.enter_context(torch.autocast("cpu", self.autocast, enabled=self.autocast is not None))
        return stack


@dataclass
class WorkerSpec:
    """Everything that a lane needs from its loader: the user's objects, the seeds and the options."""

    dataset: Any
    collate_fn: Any
    worker_init_fn: Callable[[int], None] | None
    iterable: bool
    batched: bool
    drop_last: bool
    lanes: int
    base_seed: int
    modes: Modes
    world_size: int
    rank: int
    seeks: bool = True
    """Whether a stream's `state_dict` is used to restore its position."""
    by_position: bool = False
    """Whether each batch is seeded from its position, as under `"auto"`."""
    fetch_concurrency: int | str | None = None
    datapipe_seed: int | None = None
    """The datapipe's seed for the epoch in which the first workers start."""
    fills_cpus: bool = False
    """Whether there are so many workers that a second thread in each would find no CPU."""
    times_samples: bool = False
    """Whether `sample_timeout` is set."""
    exact: bool | None = None
    is_late_copy: bool = False
    """Whether this copy of the dataset was taken after `iter()`, so that the loop may have changed it."""

    @classmethod
    def of(
        cls, loader: DataLoader[Any], base_seed: int, forks: bool = False, exact: bool | None = None
    ) -> "WorkerSpec":
        world_size, rank = torch_private.world_size_and_rank()
        return cls(
            loader.dataset,
            loader.collate_fn,
            loader.worker_init_fn,
            isinstance(loader.dataset, IterableDataset),
            loader.batch_sampler is not None,
            loader.drop_last,
            max(MAX_WORKERS, loader.num_workers) if is_auto(loader) else int(loader.num_workers),
            base_seed,
            Modes.current() if forks and not is_auto(loader) else Modes(),
            world_size,
            rank,
            getattr(loader, "stream_resume", "auto") != "replay",
            is_auto(loader),
            exact=exact,
        )

    def collation(self, stacker: Callable[..., torch.Tensor]) -> Callable[[Any], Any]:
        return collation.collate_with(stacker) if collation.is_stock_collation(self.collate_fn) else self.collate_fn

    def stream_fetcher(self, stacker: Callable[..., torch.Tensor]) -> Any:
        return torch_private.make_fetcher(self.dataset, True, self.batched, self.collation(stacker), self.drop_last)
