"""Opens the iterator from which a loader's iterator draws its indices."""

from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from memsafe._lanes.index_history import IndexHistory
from memsafe._sampling import indices
from memsafe._sampling.layout import stock_kind
from memsafe._sampling.ledger import Ledger, Recorded
from memsafe._torch import torch_private


class IndexFeed:
    """Call it for the equivalent of `iter(sampler)`. A resume uses the steps of that one by one."""

    def __init__(
        self,
        loader: DataLoader[Any],
        on_length: indices.OnLength,
        watch: Callable[[Iterator[Any]], Iterator[Any]] | None,
        is_gathered: bool,
        is_recorded: bool | None = None,
    ) -> None:
        self._sampler, self._on_length, self._watch = torch_private.index_sampler(loader), on_length, watch
        self._as_arrays, self._batched = is_gathered and not watch, loader.batch_sampler is not None
        if is_recorded is None:
            is_recorded = not (isinstance(loader.dataset, IterableDataset) or stock_kind(loader))
        self._is_recorded = is_recorded
        self.ledger: Ledger | None = None
        """The record of the iterator that was opened last."""
        self.history: IndexHistory | None = None
        """Set for a resume, whose lanes may have to make the epoch's earlier batches again."""

    def __call__(self) -> Iterator[Any]:
        self.history = None
        source = self.open()
        return self.watched(self.recorded(source)) if self._is_recorded or self._watch else source

    def open(self) -> Iterator[Any]:
        return indices.iterate(self._sampler, self._on_length, as_arrays=self._as_arrays and not self._is_recorded)

    def new_ledger(self) -> Ledger | None:
        self.ledger = Ledger(self._batched) if self._is_recorded else None
        return self.ledger

    def recorded(self, source: Iterator[Any]) -> Iterator[Any]:
        return Recorded(source, self.ledger) if self.new_ledger() else source

    def watched(self, source: Iterator[Any]) -> Iterator[Any]:
        if self.history:
            source = Recorded(source, self.history)
        return self._watch(source) if self._watch else source
