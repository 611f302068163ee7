"""Keeps between epochs what follows from a loader's attributes alone, so that an epoch costs little to start."""

import operator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from memsafe._core.model import PoolConfig
from memsafe._lanes.in_loop import LaneInLoop
from memsafe._loader.options import Options
from memsafe._loader.view import LoaderView, with_options
from memsafe._runtime.caller_runner import CallerRunner
from memsafe._sampling import indices
from memsafe._sampling.layout import stock_kind
from memsafe._sampling.samplers import SamplerWatch
from memsafe._torch import torch_private

_attributes_of = operator.attrgetter(
    *("dataset", "sampler", "batch_sampler", "collate_fn", "drop_last", "generator", "prefetch_factor"),
    *("persistent_workers", "timeout", "worker_init_fn", "multiprocessing_context"),
)


class Settings:
    """What has been worked out for a loader. It holds no reference to the loader, which holds it."""

    def __init__(self, loader: DataLoader[Any], given: Options) -> None:
        self._given, self._attributes = given, _attributes_of(loader)
        self._workers = type(loader.num_workers), loader.num_workers
        self._reading = loader.dataset, loader.collate_fn, loader.worker_init_fn, loader.timeout
        self._collation = dict(torch_private.collate_fn_map)
        self.options, self.unsupported = given.checked().supported_by(loader)
        view = with_options(loader, self.options)
        self._overrides = view.overrides if view is not loader else None
        self.samplers = SamplerWatch(loader)
        self.index_sampler, self.collates = torch_private.index_sampler(loader), torch_private.collates(loader)
        self.is_iterable = isinstance(loader.dataset, IterableDataset)
        self.is_datapipe = torch_private.is_datapipe(loader.dataset)
        self.has_stock_sampler, self.has_stock_order = indices.is_stock(self.index_sampler), bool(stock_kind(loader))
        self.sets_epochs = any(hasattr(type(each), "set_epoch") for each in self.samplers.found)
        self.config: PoolConfig | None = None
        """The last that was read from the machine. Only an epoch that needs no pool may use it again."""
        self.lane_in_loop: LaneInLoop | None = None
        self.caller_runner: CallerRunner | None = None

    def are_current(self, loader: DataLoader[Any], given: Options) -> bool:
        return (
            all(map(operator.is_, _attributes_of(loader) + given, self._attributes + self._given))
            and self._workers == (type(loader.num_workers), loader.num_workers)
            and torch_private.collate_fn_map == self._collation
            and self.samplers.has_same_samplers(loader)
        )

    def reads_as(self, other: "Settings") -> bool:
        """Return whether what `"auto"` has learnt under the other settings still holds."""
        return self.options == other.options and all(map(operator.is_, self._reading, other._reading))

    def view(self, loader: DataLoader[Any]) -> Any:
        """Return the loader, or a view of it, in which each option's attribute has the value that is in effect."""
        return LoaderView(loader, self._overrides) if self._overrides else loader
