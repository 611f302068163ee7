"""Tells whether a dataset's items are batches already. Nothing declares that, so it goes by signs."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

from torch.utils.data import IterableDataset

Prebatched = Literal["no", "maybe", "yes"]
_WRAPPER_DEPTH, _MOST_STAGES = 6, 64
_IMAGE_BATCH_DIMENSIONS = 4


def prebatched(dataset: Any, item: Any) -> Prebatched:
    """A sequence with a label for each step looks just like a batch of rows with their labels, hence "maybe"."""
    parts = item.values() if isinstance(item, Mapping) else item if isinstance(item, tuple | list) else [item]
    shapes = [_shape(part) for part in parts]
    lengths = {shape[0] if shape else 0 for shape in shapes}
    stated = set(_stated_batch_sizes(dataset, _WRAPPER_DEPTH)) - {1}
    is_stream = isinstance(dataset, IterableDataset)
    if is_stream and isinstance(item, list) and len(item) in stated:
        return "yes"
    if len(lengths) != 1 or max(lengths) < 2:
        return "no"
    dimensions = set(map(len, shapes))
    has_labels = 1 in dimensions and len(dimensions) > 1
    if lengths <= stated and (is_stream or max(dimensions) > 1):
        return "yes"
    if has_labels and max(dimensions) >= _IMAGE_BATCH_DIMENSIONS:
        return "yes"
    return "maybe" if has_labels else "no"


def _shape(value: Any) -> tuple[int, ...]:
    if isinstance(value, list | tuple):
        return len(value), *(_shape(value[0]) if value else ())
    shape = getattr(value, "shape", ())
    return tuple(shape) if isinstance(shape, tuple) else ()


def _stated_batch_sizes(source: Any, depth: int) -> Iterator[int]:
    """Those of a dataset, of the datasets that it wraps, and of its stages, as WebDataset has them."""
    members = getattr(source, "__dict__", {})
    sizes = [members.get("batch_size"), members.get("batchsize")]
    if getattr(members.get("f"), "__name__", "") == "_batched":
        sizes += [*members.get("args", ())[:1], members.get("kw", {}).get("batchsize")]
    yield from (size for size in sizes if type(size) is int)
    for member in members.values() if depth else ():
        is_stages = isinstance(member, list) and len(member) <= _MOST_STAGES
        for inner in member if is_stages else [member] * _is_source(member):
            yield from _stated_batch_sizes(inner, depth - 1)


def _is_source(value: object) -> bool:
    """A configuration's `batch_size` is the loader's, and says nothing of the items."""
    return not hasattr(type(value), "keys") and any(hasattr(type(value), name) for name in ("__iter__", "__getitem__"))
