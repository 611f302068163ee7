"""Sees through torch's own `Subset`, and through nothing that only resembles one."""

from typing import Any

from torch.utils.data import Subset


def is_exactly(dataset: object, stock: type) -> bool:
    """Return whether it is of that very class, with no method of its own. Any other is left to speak for itself."""
    return type(dataset) is stock and "__getitems__" not in vars(dataset)


def unwrap_subsets(dataset: Any) -> tuple[list[Any], Any]:
    """Return the `Subset`s, outermost first, and the dataset inside them."""
    subsets = []
    while is_exactly(dataset, Subset):
        subsets.append(dataset)
        dataset = dataset.dataset
    return subsets, dataset
