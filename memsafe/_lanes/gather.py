"""Batches of a `TensorDataset` by one gather for each tensor, with no worker and no Python object for each row."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from memsafe._lanes import collation

_INTEGERS = frozenset({int, np.int64, np.int32})


class Rows(np.ndarray[Any, Any]):
    """An array that stands for the list that the sampler would have given."""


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


def _behaves_as(dataset: object, stock: type) -> bool:
    def unchanged(name: str) -> bool:
        return getattr(type(dataset), name, None) is getattr(stock, name, None) and name not in vars(dataset)

    return isinstance(dataset, stock) and unchanged("__getitem__") and unchanged("__getitems__")


def _rows(index: Any) -> Any:
    """Plain integers only: an array would make a row number of a bool, or of a tensor that stock takes for a mask."""
    if type(index) in (list, tuple):
        if not _INTEGERS.issuperset(map(type, index)):
            raise TypeError
    elif type(index) not in (Rows, np.ndarray, torch.Tensor, range):
        raise TypeError
    rows = np.asarray(index)
    if rows.ndim != 1 or rows.dtype.kind != "i":
        raise TypeError
    return rows.astype(np.int64)
