"""Makes a batch of a `TensorDataset` by one gather for each tensor, with no Python object for each row."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from memsafe._lanes import collation
from memsafe._lanes.subsets import is_exactly, unwrap_subsets

_INTEGERS = frozenset({int, np.int64, np.int32})


class Rows(np.ndarray[Any, Any]):
    """An array that stands for the list that the sampler would have given."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickle_rows, (self.tobytes(), self.dtype.char)  # In a fifth of the time that NumPy takes.


def _unpickle_rows(data: bytes, dtype: str) -> Rows:
    return np.frombuffer(data, dtype).view(Rows)


def as_list(index: Any) -> Any:
    return index.tolist() if type(index) is Rows else index


def is_gathered(loader: DataLoader[Any]) -> bool:
    """Return whether a loader's batches are a `TensorDataset`'s rows, stacked, so that none of the user's code runs."""
    is_stacked = loader.batch_sampler is not None and collation.is_stock_collation(loader.collate_fn)
    return is_stacked and _source(loader.dataset, in_worker=bool(loader.num_workers)) is not None


def gather(dataset: Any, index: Any, allocate: collation.Allocate, *, in_worker: bool) -> list[torch.Tensor] | None:
    """Return the batch, or None for a dataset or an index that is unusual or wrong: item access deals with those."""
    if (source := _source(dataset, in_worker=in_worker)) is None:
        return None
    try:
        rows = _rows(index)
        for subset in source[0]:
            chosen = subset.indices
            is_array = type(chosen) in (torch.Tensor, np.ndarray)
            rows = _rows(_array(chosen, rows) if is_array else [chosen[row] for row in rows.tolist()])
        is_negative, picks, batch = rows.min() < 0, torch.from_numpy(rows), []
        for tensor in source[1]:
            out = allocate((len(rows), *tensor.shape[1:]), tensor.dtype)
            batch.append(
                torch.index_select(tensor, 0, picks + len(tensor) * (picks < 0) if is_negative else picks, out=out)
            )
    except (LookupError, TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return batch


def _source(dataset: Any, *, in_worker: bool) -> tuple[list[Any], Any] | None:
    """Return the `Subset`s and the tensors. It is asked for each batch, since the program may replace either."""
    subsets, dataset = unwrap_subsets(dataset)
    if not is_exactly(dataset, TensorDataset) or type(dataset.tensors) not in (tuple, list) or not dataset.tensors:
        return None
    for subset in subsets:
        if type(subset.indices) not in (list, tuple, range, np.ndarray, torch.Tensor):
            return None
    for tensor in dataset.tensors:
        if type(tensor) is not torch.Tensor or not collation.is_plain(tensor) or tensor.requires_grad:
            return None
        # With no workers, stock's batch may take after the layout of rows that have three dimensions or more.
        if not in_worker and tensor.ndim > 3 and len(tensor) and not collation.has_row_major_strides(tensor[0]):
            return None
    return subsets, dataset.tensors


def _array(chosen: Any, rows: Any) -> Any:
    """A tensor is indexed first, since one that NumPy has viewed can no longer be resized."""
    return chosen[torch.from_numpy(rows)] if type(chosen) is torch.Tensor else chosen[rows]


def _rows(index: Any) -> Any:
    """Plain integers only: an array would make a row number of a bool, or of a tensor that stock takes for a mask."""
    if type(index) in (list, tuple):
        if not _INTEGERS.issuperset(map(type, index)):
            raise TypeError
    elif type(index) not in (Rows, np.ndarray, torch.Tensor, range):
        raise TypeError
    rows = np.asarray(index.clone() if type(index) is torch.Tensor else index)
    if rows.ndim != 1 or rows.dtype.kind != "i":
        raise TypeError
    return rows.astype(np.int64)
