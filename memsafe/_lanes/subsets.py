"""Unwraps torch's own `Subset`, but never a subclass or a look-alike."""

from typing import Any

from torch.utils.data import Subset


def is_exactly(dataset: object, stock: type) -> bool:
    """Return whether the dataset has exactly this class, and has no `__getitems__` set on the instance."""
    return type(dataset) is stock and "__getitems__" not in vars(dataset)


def unwrap_subsets(dataset: Any) -> tuple[list[Any], Any]:
    """Return the `Subset`s, outermost first, and the dataset inside them."""
    subsets = []
    while is_exactly(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset
