"""Finds, measures and replaces the tensors inside other things."""

import copy
import enum
import types
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from memsafe._inspection.leaves import leaves
from memsafe._tools.estimate import torch_private

Convert = Callable[[torch.Tensor], torch.Tensor]
_OBJECT_DEPTH = 3
"""An object may lead to a whole trainer or dataset, so only what is near the surface is copied."""


def tensors_in(value: object) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]


def with_tensors(batch: Any, convert: Convert) -> Any:
    """A copy of a batch of any class, made by its own rules for copying, with each tensor converted."""
    tensors = {id(each): each for each in tensors_in(batch)}
    return copy.deepcopy(batch, {key: convert(tensor) for key, tensor in tensors.items()})


def operands(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """The tensors among an operator's arguments or results. This runs for every operator, so it knows only lists."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from operands(value)


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors whose storages hold this one's data."""
    if hasattr(type(tensor), "__tensor_flatten__"):
        return [part for inner in torch_private.inner_tensors(tensor) for part in dense_parts(inner)]
    if tensor.layout is torch.strided:
        return [tensor]
    return [] if tensor.is_mkldnn else list(torch_private.sparse_parts(tensor))


def shown_bytes(tensor: torch.Tensor) -> int:
    """What a dense tensor shows of its storage: a slice of a dataset is not charged the dataset."""
    return min(tensor.numel() * tensor.element_size(), tensor.untyped_storage().nbytes())


def held_bytes(tensors: Iterable[torch.Tensor]) -> int:
    """What the tensors show, with no storage counted for more than its size."""
    shown: dict[torch.UntypedStorage, int] = {}
    for tensor in {id(each): each for each in tensors}.values():
        for part in () if torch.nn.parameter.is_lazy(tensor) else dense_parts(tensor):
            storage = part.untyped_storage()
            shown[storage] = min(shown.get(storage, 0) + shown_bytes(part), storage.nbytes())
    return sum(shown.values())


class Copier:
    """Copies containers and plain objects, converting the tensors in them. What was shared stays shared."""

    def __init__(self, convert: Convert) -> None:
        self._convert = convert
        self._copies: dict[int, tuple[object, Any]] = {}

    def __call__(self, value: Any, depth: int = _OBJECT_DEPTH) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if isinstance(value, torch.Tensor):
            return self._remember(value, self._convert(value))
        if isinstance(value, tuple):
            items = [self(item, depth) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return getattr(value, "_make", type(value))(items)
        if isinstance(value, list | deque | set):
            twin = self._remember(value, copy.copy(value))
            twin.clear()
            (twin.update if isinstance(value, set) else twin.extend)([self(item, depth) for item in value])
            return twin
        if isinstance(value, dict):
            return self._copy_dict(value, depth)
        if isinstance(value, UserDict) or (depth and _is_plain_object(value)):
            kind: Any = type(value)
            twin = self._remember(value, kind.__new__(kind))
            vars(twin).update({name: self(item, max(0, depth - 1)) for name, item in vars(value).items()})
            return twin
        return value

    def _copy_dict(self, value: dict[Any, Any], depth: int) -> dict[Any, Any]:
        twin: dict[Any, Any] = self._remember(value, copy.copy(value))
        for key, item in value.items():
            if isinstance(key, torch.Tensor):  # As in an optimizer's state.
                del twin[key]
                twin[self(key)] = self(item, depth)
            elif (new := self(item, depth)) is not item:
                twin[key] = new
        return twin

    def _remember(self, value: object, twin: Any) -> Any:
        self._copies[id(value)] = value, twin  # Holding the original keeps its id its own.
        return twin


def _is_plain_object(value: object) -> bool:
    """Whether all of an object is in its `__dict__`, so that a copy of that behaves as it does."""
    kind = type(value)
    if callable(value) or isinstance(value, enum.Enum) or not getattr(value, "__dict__", None):
        return False
    if hasattr(kind, "__del__") or any(getattr(base, "__slots__", None) for base in kind.__mro__):
        return False
    return kind.__new__ is object.__new__ or kind is types.SimpleNamespace
