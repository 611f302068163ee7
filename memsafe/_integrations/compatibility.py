"""Decides whether memsafe can reproduce exactly the batches of another library's loader."""

import multiprocessing.process
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch.utils.data import DataLoader

from memsafe._base.classes import module_of
from memsafe._dataloader import SafeDataLoader
from memsafe._integrations import rebuild_detection
from memsafe._loader import service
from memsafe._torch import torch_private

_OUR_ATTRIBUTES = ("memory_budget", "exact", "plan", "_loader_state", "_options")


def why_engine_cannot_serve(loader: DataLoader[Any]) -> str:
    """Return why our iterator cannot replace stock's for this loader, or an empty string if it can."""
    process_class = getattr(loader.multiprocessing_context, "Process", multiprocessing.Process)
    if not (isinstance(process_class, type) and issubclass(process_class, multiprocessing.process.BaseProcess)):
        return "its multiprocessing_context does not start processes"
    if torch_private.collates(loader) != (loader.batch_sampler is not None):
        return "it changes when samples are collated"
    return ""


def why_it_cannot_be_wrapped(loader: DataLoader[Any]) -> str:
    """Return why a copy that also subclasses `SafeDataLoader` would not give the same batches, or an empty string."""
    if not issubclass(type(loader), DataLoader) or "batch_sampler" not in vars(loader):
        return "it only passes for a loader. Wrap the one that it holds, or call memsafe.install()"
    if not service.is_available():
        return ""
    reason = "" if isinstance(loader, SafeDataLoader) else _why_class_is_unfit(loader)
    if not reason and any(isinstance(value, torch_private.BaseIterator) for value in vars(loader).values()):
        return "it already holds a running iterator. Wrap it before its first use, or call memsafe.install() first"
    return reason or why_engine_cannot_serve(loader)


def option_names_taken(loader: DataLoader[Any]) -> tuple[str, ...]:
    """Return the option names that this loader uses for something else, which its wrapped copy must not overwrite."""
    if isinstance(loader, SafeDataLoader):
        return tuple(rebuild_detection.shadowed_options(loader))
    _, defined, used = _own_classes_and_names(loader)
    return tuple(name for name in rebuild_detection.NEWER_OPTIONS if name in defined | used or name in vars(loader))


def _own_classes_and_names(loader: DataLoader[Any]) -> tuple[list[type], set[str], set[str]]:
    """Return the classes that the loader adds to stock's, the names they define, and the names their methods use."""
    own_classes = [kind for kind in type(loader).__mro__ if kind not in DataLoader.__mro__]
    defined = {name for kind in own_classes for name in vars(kind)}
    used = {name for kind in own_classes for member in vars(kind).values() for name in _names_used_by(member)}
    return own_classes, defined, used


def _why_class_is_unfit(loader: DataLoader[Any]) -> str:
    own_classes, defined, used = _own_classes_and_names(loader)
    if any(module_of(kind).startswith("torchdata.") for kind in own_classes):
        return (
            "it has an iterator of its own. Use memsafe.DataLoader in its place, which has `state_dict()` and "
            "`load_state_dict()` too"
        )
    if "__iter__" in defined and any(isinstance(value, DataLoader) for value in vars(loader).values()):
        return "its batches may come from another loader that it holds. Wrap that one, or call memsafe.install()"
    iterators = {kind.__name__ for kind in torch_private.BaseIterator.__subclasses__()}
    asks_stock = used & {"__iter__", "_get_iterator"} and not used & iterators
    if "_get_iterator" in defined or ("__iter__" in defined and not asks_stock):
        return "it has an iterator of its own, which memsafe's would not match"
    if clash := next((name for name in _OUR_ATTRIBUTES if name in defined or name in vars(loader)), None):
        return f"it has its own `{clash}`, a name that memsafe's loader needs. Call memsafe.install() instead"
    if any(vars(kind).get("__slots__") for kind in own_classes) or "__del__" in defined:
        return "it cannot be copied safely. Call memsafe.install() instead"
    return ""


def _names_used_by(member: object) -> Iterator[str]:
    while hasattr(member, "__wrapped__"):
        member = member.__wrapped__
    code = member if isinstance(member, CodeType) else getattr(member, "__code__", None)
    if isinstance(code, CodeType):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _names_used_by(constant)
