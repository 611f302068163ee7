"""Makes a `TensorDataset`'s batch with one `index_select` for each tensor, and no Python object for each row."""

from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset, TensorDataset

from memsafe._base.text import KIB
from memsafe._lanes import collation
from memsafe._lanes.subsets import is_exactly, unwrap_subsets

_SMALL_BYTES = 32 * KIB  # No allocator has a better place for a result this small.
_INTEGERS = frozenset({int, np.int64, np.int32})


class Rows(np.ndarray[Any, Any]):
    """A batch's indices as an array, used in place of the list that the sampler would have yielded."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _unpickle_rows, (self.tobytes(), self.dtype.char)  # Five times as fast as NumPy's own pickling.


def _unpickle_rows(data: bytes, dtype: str) -> Rows:
    return np.frombuffer(bytearray(data), dtype).view(Rows)


def as_list(index: Any) -> Any:
    return index.tolist() if type(index) is Rows else index


def is_stacked(loader: DataLoader[Any]) -> bool:
    return loader.batch_sampler is not None and collation.is_stock_collation(loader.collate_fn)


def is_gathered(loader: DataLoader[Any]) -> bool:
    """Return whether the loader only stacks rows of a `TensorDataset`, so that its batches run no user code."""
    if type(loader.dataset) not in (Subset, TensorDataset):
        return False
    return is_stacked(loader) and can_gather(loader.dataset, in_worker=bool(loader.num_workers))


def can_gather(dataset: Any, *, in_worker: bool) -> bool:
    return _source(dataset, in_worker=in_worker) is not None


def gather(dataset: Any, index: Any, allocate: collation.Allocate, *, in_worker: bool) -> list[torch.Tensor] | None:
    """Return the batch, or None if the dataset or the index is unusual or invalid and needs ordinary item access."""
    if (source := _source(dataset, in_worker=in_worker)) is None:
        return None
    try:
        rows = index if type(index) is Rows else _rows(index)
        for subset in source[0]:
            chosen = subset.indices
            is_array = type(chosen) in (torch.Tensor, np.ndarray)
            rows = _rows(_array(chosen, rows) if is_array else [chosen[row] for row in rows.tolist()])
        is_negative = type(rows) is not Rows and rows.min() < 0  # A sampler's `Rows` has no negative index.
        picks, batch = torch.from_numpy(rows), []
        for tensor in source[1]:
            own_picks = picks + len(tensor) * (picks < 0) if is_negative else picks
            if len(rows) * tensor.nbytes <= _SMALL_BYTES * tensor.shape[0]:
                batch.append(tensor.index_select(0, own_picks))
            else:
                out = allocate((len(rows), *tensor.shape[1:]), tensor.dtype)
                batch.append(torch.index_select(tensor, 0, own_picks, out=out))
    except (LookupError, TypeError, ValueError, RuntimeError, OverflowError):
        return None
    return batch


def _source(dataset: Any, *, in_worker: bool) -> tuple[list[Any], Any] | None:
    """Return the `Subset`s and the tensors, or None if the dataset cannot be gathered.

    This runs for each batch, since the program may replace either during an epoch.
    """
    subsets, dataset = unwrap_subsets(dataset)
    if not is_exactly(dataset, TensorDataset) or type(dataset.tensors) not in (tuple, list) or not dataset.tensors:
        return None
    for subset in subsets:
        if type(subset.indices) not in (list, tuple, range, np.ndarray, torch.Tensor):
            return None
    for tensor in dataset.tensors:
        if type(tensor) is not torch.Tensor or not collation.is_plain(tensor) or tensor.requires_grad:
            return None
        # With no workers, stock's batch may inherit the layout of rows that have three or more dimensions.
        if not in_worker and tensor.ndim > 3 and len(tensor) and not collation.has_row_major_strides(tensor[0]):
            return None
    return subsets, dataset.tensors


def _array(chosen: Any, rows: Any) -> Any:
    """Return `chosen[rows]`. A tensor is not converted to NumPy first, since it could then no longer be resized."""
    return chosen[torch.from_numpy(rows)] if type(chosen) is torch.Tensor else chosen[np.asarray(rows)]


def _rows(index: Any) -> Any:
    """Return the index as an int64 array, or raise `TypeError` unless it holds plain integers.

    Converting anything else could turn a bool, or a tensor that stock treats as a mask, into a row number.
    """
    if type(index) in (list, tuple):
        if not _INTEGERS.issuperset(map(type, index)):
            raise TypeError
    elif type(index) not in (Rows, np.ndarray, torch.Tensor, range):
        raise TypeError
    rows = np.asarray(index.clone() if type(index) is torch.Tensor else index)
    if rows.ndim != 1 or rows.dtype.kind != "i":
        raise TypeError
    return rows.astype(np.int64)
