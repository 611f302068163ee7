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
