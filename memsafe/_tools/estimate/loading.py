"""The budget for a loader, from a sample of the dataset that is read in a child."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from memsafe._base.text import count
from memsafe._core.planner import largest
from memsafe._dataloader import SafeDataLoader
from memsafe._system import Snapshot, snapshot
from memsafe._tools.estimate.result import Budget, judge
from memsafe._tools.estimate.target import Target
from memsafe._tools.shared.dataset_child import dataset_child
from memsafe._tools.shared.loader_memory import Allowance, MemoryModel
from memsafe._tools.shared.loader_setup import LoaderSetup
from memsafe._tools.shared.sample_costs import SampleCosts, measure_costs

_TOOL = "tensor_budget()"
_TIME_LIMIT_SECONDS, _PATIENCE_SECONDS, _SAMPLING_SECONDS = 120.0, 5.0, 0.2


def is_dataset(value: object) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray | Mapping | list | tuple | str | bytes | type):
        return False
    has_items = hasattr(type(value), "__getitem__") and hasattr(type(value), "__len__")
    # A graph from PyG has items too, and is a batch.
    return isinstance(value, Dataset | DataLoader) or (has_items and not hasattr(value, "keys"))


def of_loader(source: Any, settings: dict[str, Any], device: object, capacity: object) -> Budget:
    target = Target.read(device, capacity)
    if target.is_cuda:
        raise ValueError("a loader's memory is the host's, so leave device out. For the GPU, pass a model and a batch.")
    if isinstance(source, DataLoader) and settings:
        raise TypeError(f"a loader has its own settings. To try another {next(iter(settings))}, pass `loader.dataset`.")
    setup, machine = _setup(source, settings), snapshot()
    costs = _costs(setup, machine)
    notes = ["these are the settings as written. SafeDataLoader lowers them if they do not fit"]
    workers, prefetch_factor = int(setup.given.get("num_workers", 0)), setup.given.get("prefetch_factor", 2)
    if workers and not setup.forks:
        notes.append("each spawned worker also holds a copy of the dataset object, which is not counted")
    stock = isinstance(source, DataLoader) and not isinstance(source, SafeDataLoader)
    model = MemoryModel.of(setup, costs, bool(setup.given.get("pin_memory")), stock)
    commit = not target.stated and machine.binding.counts_commit and not machine.binding.per_process

    def need_bytes(model: MemoryModel = model, workers: int = workers, prefetch_factor: int = prefetch_factor) -> int:
        need = model.need(workers, prefetch_factor)
        return need.commit_bytes if commit else need.total_bytes

    available_bytes, most = target.available_bytes, None
    alternatives = {"pin_memory=False": need_bytes(replace(model, pin_memory=False))}
    if costs.batch_bytes:
        most = largest(available_bytes, lambda size: need_bytes(model.with_batch_size(size)) <= available_bytes)
    if most:
        alternatives[f"batch_size={most}"] = need_bytes(model.with_batch_size(most))
    if workers:
        fewer = max(1, largest(workers, lambda number: need_bytes(workers=number) <= available_bytes))
        alternatives[count(fewer, "worker")] = need_bytes(workers=fewer)
        alternatives["prefetch_factor=1"] = need_bytes(prefetch_factor=1)
    need = model.need(workers, prefetch_factor)
    breakdown = {
        "workers": need.processes_bytes + need.untouched_bytes * commit,
        "prefetched_batches": need.queue_bytes,
        "pinned_copies": need.pinned_bytes,
    }
    sizes = {"batch_size": costs.batch_size, "max_batch_size": most}
    return judge(breakdown, target, "sampled", alternatives=alternatives, notes=tuple(notes), **sizes)  # type: ignore[arg-type]


def _setup(source: Any, settings: dict[str, Any]) -> LoaderSetup:
    if isinstance(source, DataLoader):
        return LoaderSetup.of(source)
    if settings.get("num_workers") == "auto" or {"exact", "memory_budget"} & settings.keys():
        return LoaderSetup.of(SafeDataLoader(source, **settings))
    settings = dict(settings)
    batch_size = settings.pop("batch_size", "auto" if settings.get("batch_sampler") is not None else 1)
    return LoaderSetup.checked(_TOOL, source, batch_size, False, settings)


def _costs(setup: LoaderSetup, machine: Snapshot) -> SampleCosts:
    allowance_bytes = Allowance(machine, None).most_bytes
    try:
        with dataset_child(_TOOL, setup, _TIME_LIMIT_SECONDS, allowance_bytes) as child:
            return measure_costs(child, _PATIENCE_SECONDS, _SAMPLING_SECONDS, allowance_bytes)
    except TimeoutError:
        raise TimeoutError(
            f"the dataset gave no batch in {_TIME_LIMIT_SECONDS:.0f} s. Look for a lock or a read that never returns."
        ) from None
