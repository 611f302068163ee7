"""Handles the ways in which a Hugging Face `IterableDataset` differs from other streams that have a `state_dict`.

Its rows depend only on its `epoch` and on a loaded state, which every later iteration applies again. Until its first
row, it still reports the state of its previous iteration.
"""

import sys
import weakref
from typing import Any

from memsafe._inspection import passive
from memsafe._inspection.dataset_contents import DatasetSnapshot, objects_in

_loaded_into: "weakref.WeakSet[Any]" = weakref.WeakSet()


def is_stream(thing: object) -> bool:
    stream_class = passive.attribute(sys.modules.get("datasets.iterable_dataset"), "IterableDataset", None)
    return stream_class is not None and passive.inherits(stream_class, type(thing))


def find(dataset: object) -> list[Any]:
    return [each for each in objects_in(dataset, is_opaque=is_stream) if is_stream(each)]


def snapshot_around(dataset: object) -> DatasetSnapshot:
    """Return a snapshot that leaves out the insides of such streams, since each iteration resets them."""
    return DatasetSnapshot(dataset, is_opaque=is_stream)


def record_load(holder: object) -> None:
    _loaded_into.update(find(holder))


def forget_loaded(dataset: object) -> None:
    """Clear a state that was loaded, or the stream would start every later epoch from it."""
    for stream in find(dataset) if _loaded_into else ():
        if stream in _loaded_into:
            _loaded_into.discard(stream)
            stream.load_state_dict(None)
