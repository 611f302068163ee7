"""Unwraps torch's own `Subset`, but never a subclass or a look-alike."""

import sys
from typing import Any

from torch.utils.data import Subset

_TORCH_GLOBALS = vars(sys.modules[Subset.__module__])


def is_exactly(dataset: object, stock: type) -> bool:
    """Return whether the dataset has exactly this class of torch's, and nobody has patched how it is read."""
    if type(dataset) is not stock or "__getitems__" in vars(dataset):
        return False
    methods = (vars(stock)[name] for name in ("__getitem__", "__getitems__") if name in vars(stock))
    return all(getattr(each, "__globals__", None) is _TORCH_GLOBALS for each in methods)


def unwrap_subsets(dataset: Any) -> tuple[list[Any], Any]:
    """Return the `Subset`s, outermost first, and the dataset inside them."""
    subsets = []
    while is_exactly(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset
