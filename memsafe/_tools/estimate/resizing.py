"""Makes a batch of any size from an example whose rows are samples, and has a loss's own targets follow it."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from memsafe._inspection.leaves import leaves
from memsafe._tools.estimate.tensors import operands, tensors_in

_MOST_CHANNELS = 4


def batch_size_of(batch: object, batch_dim: int) -> int | None:
    """The length of every tensor along `batch_dim`. None unless they agree, and that can only be a count of samples."""
    arrays = _arrays_in(batch)
    if isinstance(batch, torch.nn.utils.rnn.PackedSequence) or any(getattr(a, "is_nested", False) for a in arrays):
        return None
    lengths = {each.shape[batch_dim] for each in arrays if each.ndim > batch_dim}
    return lengths.pop() if len(lengths) == 1 and not _may_list_samples(batch, outermost=True) else None


def _arrays_in(value: object) -> list[Any]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor | np.ndarray)]


def _may_list_samples(value: object, outermost: bool = False) -> bool:
    """Whether a list may hold an item for each sample. The tensors of a list of images agree too: on their channels."""
    if isinstance(value, Mapping):
        return any(map(_may_list_samples, value.values()))
    if not isinstance(value, list | tuple):
        return any(map(_may_list_samples, getattr(value, "__dict__", {}).values())) if outermost else False
    if hasattr(value, "_fields") or (outermost and not _are_alike(value)):
        return any(map(_may_list_samples, value))
    return bool(_arrays_in(value))


def _are_alike(items: list[Any] | tuple[Any, ...]) -> bool:
    """Whether these could be samples, and not the fields of a batch such as `[x, y]`."""
    forms = {(type(item), *((each.ndim, each.dtype) for each in _arrays_in(item))) for item in items}
    if len(forms) > 1:
        return False
    if not items or not isinstance(items[0], torch.Tensor | np.ndarray):
        return True
    could_be_images = items[0].ndim == 3 and len(items[0]) <= _MOST_CHANNELS
    return could_be_images or (isinstance(items, list) and len(items) > 2)


def resized(tensor: torch.Tensor, batch_dim: int, old_size: int | None, new_size: int | None) -> torch.Tensor:
    """A copy with the rows repeated or cut, so that ids, masks and labels stay valid."""
    if new_size is None or new_size == old_size or not _has_dim(tensor, batch_dim):
        return tensor.clone()
    rows = tensor.index_select(batch_dim, torch.arange(new_size, device=tensor.device) % tensor.size(batch_dim))
    channels_last = tensor.dim() == 4 and tensor.stride(1) == 1 and not tensor.is_contiguous()
    return rows.contiguous(memory_format=torch.channels_last) if channels_last else rows


def _has_dim(tensor: torch.Tensor, dim: int) -> bool:
    return tensor.dim() > dim and not tensor.is_nested


def loss_at_other_size(
    loss: Callable[[Any], Any], output: Any, batch_dim: int, old_size: int, new_size: int
) -> tuple[Any, list[torch.Tensor]]:
    """`lambda output: cross_entropy(output, labels)` holds labels of the example's size, which have to be resized.

    Gives the loss and those labels, which a real loop would hold until the end of the step.
    """
    with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
        if old_size > 1 < new_size:  # With a size of 1, broadcasting would hide the mismatch.
            return loss(output), []
    for flattened in (False, True):
        resizer = _ResizeCaptured(output, batch_dim, old_size, new_size, flattened)
        with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError), resizer:
            return loss(output), list(resizer.made.values())
    return loss(output), []


class _ResizeCaptured(TorchFunctionMode):
    """Resizes the arguments that have the example's size and did not come from the model's output."""

    def __init__(self, output: Any, batch_dim: int, old_size: int, new_size: int, flattened: bool) -> None:
        super().__init__()
        self._batch_dim, self._old_size, self._new_size, self._flattened = batch_dim, old_size, new_size, flattened
        self._derived: Any = WeakIdKeyDictionary(dict.fromkeys(tensors_in(output), True))
        self.made: Any = WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {name: item if "weight" in name else self._fit(item) for name, item in (kwargs or {}).items()}
        result = func(*map(self._fit, args), **kwargs)
        self._derived.update(dict.fromkeys(operands([result]), True))
        return result

    def _fit(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value in self._derived or value.requires_grad or not value.dim():
            return value
        if value not in self.made and (fitted := self._resized(value)) is not value:
            self.made[value] = fitted
        return self.made.get(value, value)

    def _resized(self, value: torch.Tensor) -> torch.Tensor:
        for dim in (self._batch_dim, 0):
            if _has_dim(value, dim) and value.size(dim) == self._old_size:
                return resized(value, dim, self._old_size, self._new_size)
        if self._flattened and len(value) % self._old_size == 0:  # A label for each token, in one dimension.
            return resized(value, 0, len(value), len(value) // self._old_size * self._new_size)
        return value
