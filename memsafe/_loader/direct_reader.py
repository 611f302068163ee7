"""With no workers: makes the batches, and keeps the dataset's state as it was after each.

A checkpoint may be taken in a signal handler, in the middle of a fetch, so the dataset is never asked at that point.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from memsafe._core.model import BadSample
from memsafe._inspection import randomness
from memsafe._inspection.held_generators import HeldGenerators
from memsafe._lanes import state_hooks
from memsafe._lanes.fetch import Fetcher
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import LaneState
from memsafe._lanes.state_hooks import OwnState
from memsafe._lanes.streams import rebuild
from memsafe._lanes.streams.position import StreamPosition
from memsafe._lanes.streams.reader import Stream, StreamReader
from memsafe._lanes.substitutes import Substitution
from memsafe._torch import torch_private


class DirectReader:
    def __init__(
        self,
        loader: DataLoader[Any],
        stacker: Callable[..., torch.Tensor],
        state: LaneState,
        *,
        is_loaded: bool = False,
        datapipe_seed: int | None = None,
    ) -> None:
        """A stream is brought to a `state` that is loaded. Any other only tells what the dataset has been through."""
        spec = WorkerSpec.of(loader, 0)
        self._dataset, self._saves = spec.dataset, not spec.iterable and state_hooks.has_hooks(spec.dataset)
        torch_private.shard_datapipe(spec.dataset, spec.world_size, spec.rank)

        def make_fetcher() -> Any:
            torch_private.seed_datapipe(spec.dataset, datapipe_seed)
            return spec.stream_fetcher(stacker)

        self.stream: StreamReader | None = None
        if spec.iterable:
            stream = Stream(spec.dataset, make_fetcher, spec.seeks, shares_random=True)
            position = state.stream or StreamPosition()
            if is_loaded:
                self.stream = rebuild.open_at(stream, position, None if position.fetches else randomness.capture())
            else:
                self.stream = StreamReader(stream, position)
        self.has_state = bool(self.stream or self._saves)
        self._fetcher, self._collate = Fetcher(spec.dataset, spec.batched), spec.collation(stacker)
        self._collate_fn = spec.collate_fn

    def fetch(self, index: Any) -> Any:
        return self.stream.fetch(index) if self.stream else self._collate(self._fetcher.fetch_samples(index))

    def fetch_replacing(self, index: Any, substitution: Substitution) -> tuple[Any, list[BadSample]]:
        self._fetcher.held = self._fetcher.held or HeldGenerators(self._dataset, self._collate_fn)
        samples, bad_samples = self._fetcher.fetch_replacing(index, substitution)
        return self._collate(samples), bad_samples

    def state(self) -> LaneState:
        """Call this between batches."""
        if self.stream:
            return LaneState(stream=self.stream.position)
        return LaneState(own_state=OwnState.of(self._dataset.state_dict)) if self._saves else _NO_STATE


_NO_STATE = LaneState()
