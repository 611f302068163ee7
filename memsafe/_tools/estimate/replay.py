"""Remembers the shapes that each fake operator gave. A model repeats its layers, and a fake kernel is slow."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch

from memsafe._tools.estimate.tensors import operands


class _Result(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    base: int | None
    """The operand whose storage it shares."""
    is_base: bool


class Replay:
    def __init__(self, as_fake: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self._as_fake = as_fake
        self._seen: dict[Hashable, tuple[type | None, list[_Result | None]]] = {}

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Any:
        """`tensors` are the operands, which are all fake."""
        key = operator, _described(args), _described(list(kwargs.items()))
        try:
            seen = self._seen.get(key)
        except TypeError:  # A custom operator may take something that has no hash.
            return operator(*args, **kwargs)
        if seen:
            container, results = seen
            made = [each and self._rebuilt(each, tensors) for each in results]
            return container(made) if container else made[0]
        result = operator(*args, **kwargs)
        container = type(result) if isinstance(result, list | tuple) else None
        items = list(result) if container else [result]
        unchanged = key == (operator, _described(args), _described(list(kwargs.items())))
        if unchanged and all(map(_is_simple, items)) and torch.Tag.inplace_view not in operator.tags:
            results = [None if each is None else _noted(each, tensors) for each in items]
            new = [item for item, each in zip(items, results, strict=True) if each and each.base is None]
            storages = {id(each.untyped_storage()) for each in tensors}
            # A result's base is known by its place, which is unclear if two operands share a storage.
            is_clear = len(new) == len(list(operands(items))) or len(storages) == len(tensors)
            if is_clear and all(each.untyped_storage().nbytes() == each.numel() * each.element_size() for each in new):
                self._seen[key] = container, results
        return result

    def _rebuilt(self, result: _Result, tensors: list[torch.Tensor]) -> torch.Tensor:
        if result.base is None:
            return self._as_fake(torch.empty_strided(result.shape, result.strides, dtype=result.dtype, device="meta"))
        if result.is_base:
            return tensors[result.base]
        view = torch.empty(0, dtype=result.dtype, device="meta")
        return self._as_fake(
            view.set_(tensors[result.base].untyped_storage(), result.offset, result.shape, result.strides)
        )


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)


def _is_simple(item: object) -> bool:
    if not isinstance(item, torch.Tensor):
        return item is None
    return item.layout is torch.strided and not (item.is_nested or item.is_conj() or item.is_neg())


def _noted(item: torch.Tensor, tensors: list[torch.Tensor]) -> _Result:
    base = next((place for place, each in enumerate(tensors) if each.untyped_storage() is item.untyped_storage()), None)
    is_base = base is not None and tensors[base] is item
    return _Result(item.shape, item.stride(), int(item.storage_offset()), item.dtype, base, is_base)
