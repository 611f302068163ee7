"""Batches of a `TensorDataset` by one gather for each tensor, with no worker and no Python object for each row."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from memsafe._core.estimate import UsageEstimate
from memsafe._core.model import Request
from memsafe._executors.inline import InProcess
from memsafe._parity import collation, indices
from memsafe._parity.schedule import Schedule, Task
from memsafe._parity.spec import WorkerSpec
from memsafe._runtime.pinning import DirectPinner
from memsafe._runtime.reporter import Reporter
from memsafe._runtime.terms import Terms

_INTEGERS = frozenset({int, np.int64, np.int32})


class Gather:
    def __init__(self, tensors: tuple[torch.Tensor, ...], subsets: list[Any]) -> None:
        self._tensors, self._subsets = tensors, subsets
        self._buffers = collation.Buffers()

    @classmethod
    def serving(cls, loader: DataLoader[Any]) -> "Gather | None":
        """A gather that gives this loader's very batches, if there is one."""
        if loader.batch_sampler is None or loader.worker_init_fn or not collation.is_stock_collation(loader.collate_fn):
            return None
        dataset: Any = loader.dataset
        subsets = []
        while _behaves_as(dataset, Subset):
            subsets.append(dataset)
            dataset = dataset.dataset
        if not _behaves_as(dataset, TensorDataset) or not dataset.tensors:
            return None
        for tensor in dataset.tensors:
            if type(tensor) is not torch.Tensor or not collation.is_plain(tensor) or tensor.requires_grad:
                return None
            # With no workers, stock's batch may take after the rows' layout.
            if not loader.num_workers and len(tensor) and not collation.has_row_major_strides(tensor[0]):
                return None
        return cls(tuple(dataset.tensors), subsets)

    def fetch(self, index: Any) -> list[torch.Tensor] | None:
        """None for an index that is unusual or wrong: item access knows what to make of it."""
        try:
            rows = _rows(index)
            for subset in self._subsets:
                chosen = subset.indices
                if type(chosen) in (torch.Tensor, np.ndarray):
                    rows = _rows(np.asarray(chosen)[rows])
                else:
                    rows = _rows([chosen[row] for row in rows.tolist()])
            negative = rows.min() < 0
            picks = torch.from_numpy(rows)
            return [self._select(t, picks + len(t) * (picks < 0) if negative else picks) for t in self._tensors]
        except (LookupError, TypeError, ValueError, RuntimeError, OverflowError):
            return None

    def _select(self, tensor: torch.Tensor, picks: torch.Tensor) -> torch.Tensor:
        out = self._buffers.empty((picks.numel(), *tensor.shape[1:]), tensor.dtype)
        return torch.index_select(tensor, 0, picks, out=out)


def without_workers(terms: Terms) -> Terms:
    request = Request(0, None, terms.request.pin_memory, False)
    return replace(
        terms, request=request, auto=False, reason="no workers: a TensorDataset's batch is gathered in one step"
    )


class GatheringPool:
    """Stands in for the workers that were asked for, so that the sampler is still drawn from on their schedule."""

    def __init__(
        self, gather: Gather, spec: WorkerSpec, terms: Terms, estimate: UsageEstimate, reporter: Reporter
    ) -> None:
        self._gather, self._spec = gather, spec
        self._pinner = DirectPinner(without_workers(terms), estimate, reporter)

    def finish_epoch(self) -> None:
        """A gather draws no random numbers, so batches that were never made leave no trace."""

    def start_epoch(self, schedule: Schedule, datapipe_seed: int | None) -> None:
        self._schedule = schedule

    def fill(self) -> None:
        self._schedule.fill()

    def next_task(self) -> Task | None:
        schedule = self._schedule
        if not schedule.pending:
            return None
        task = schedule.unsent.popleft()
        task.batch = self._gather.fetch(task.index)
        if task.batch is None:
            task.index = indices.as_list(task.index)
            InProcess(self._spec).run([task])
        schedule.hand_over(task)
        task.batch = task.batch and self._pinner.pin_if_planned(task.batch)
        return task

    def close(self) -> None:
        """It has no process to stop."""


def _behaves_as(dataset: object, stock: type) -> bool:
    def unchanged(name: str) -> bool:
        return getattr(type(dataset), name, None) is getattr(stock, name, None) and name not in vars(dataset)

    return isinstance(dataset, stock) and unchanged("__getitem__") and unchanged("__getitems__")


def _rows(index: Any) -> Any:
    """Plain integers only: an array would make a row number of a bool, or of a tensor that stock takes for a mask."""
    if type(index) in (list, tuple):
        if not _INTEGERS.issuperset(map(type, index)):
            raise TypeError
    elif type(index) not in (np.ndarray, torch.Tensor, range):
        raise TypeError
    rows = np.asarray(index)
    if rows.ndim != 1 or rows.dtype.kind != "i":
        raise TypeError
    return rows.astype(np.int64)
