"""Unwraps torch's own `Subset`, but never a subclass or a look-alike."""

import sys
from typing import Any

from torch.utils.data import Subset, TensorDataset

_TORCH_GLOBALS = vars(sys.modules[Subset.__module__])


def is_exactly(dataset: object, stock: type[Subset[Any] | TensorDataset]) -> bool:
    """Return whether the dataset has exactly this class of torch's, and nobody has patched how it is read."""
    return (
        type(dataset) is stock
        and "__getitems__" not in vars(dataset)
        and getattr(stock.__getitem__, "__globals__", None) is _TORCH_GLOBALS
        and getattr(getattr(stock, "__getitems__", stock.__getitem__), "__globals__", None) is _TORCH_GLOBALS
    )


def unwrap_subsets(dataset: Any) -> tuple[list[Any], Any]:
    """Return the `Subset`s, outermost first, and the dataset inside them."""
    subsets = []
    while type(dataset) is Subset and is_exactly(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset


def reads_whole_batches(dataset: Any, index: Any) -> bool:
    """Return whether this batch must be read through `__getitems__`, and not by `dataset[i]` for each index.

    The `__getitems__` of torch's own `Subset` equals `dataset[i]` for each index, unless the inner dataset has one too.
    """
    if not (hasattr(dataset, "__getitems__") and dataset.__getitems__):
        return False
    subsets, inner = unwrap_subsets(dataset)
    if not subsets or type(index) is not list or list in map(type, index):  # `subset[i]` treats a list as a batch.
        return True
    return callable(getattr(inner, "__getitems__", None))
