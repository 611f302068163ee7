"""Implements `install`, which patches torch's `DataLoader` to get its iterators from memsafe.

It changes the class itself and does not rebind its name. So it also affects subclasses and modules that were imported
earlier, and `type(loader) is DataLoader` still holds. Loaders gain no `state_dict`, because a framework would put that
in checkpoints, which would then fail to load without memsafe.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Literal

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from memsafe._base import notices
from memsafe._base.classes import module_of
from memsafe._base.option_checks import check_option
from memsafe._dataloader import SafeDataLoader
from memsafe._integrations import compatibility, resuming
from memsafe._integrations.served import Served
from memsafe._integrations.wrapping import own_options
from memsafe._lanes.spec import AutoWorkers
from memsafe._loader import service
from memsafe._loader.options import Options, left_out
from memsafe._loader.state import LoaderState
from memsafe._loader.view import STREAM_KEEPS_WORKERS, with_auto_workers
from memsafe._torch import torch_private

_ABSENT = object()
_USE_OURS = "use memsafe.DataLoader in its place"
_SAFE_LOADER_KEEPS_WORKERS = """a memsafe loader's checkpoints go by its own num_workers. Pass it "auto" itself"""
_originals: list[tuple[object, str, object]] = []
_options = Options()
_auto = False
_unprotected: set[type] = set()
_noticed: set[str] = set()
"""The warnings already shown. This is global because a framework may build a new loader for each epoch."""


def install(*, num_workers: Literal["auto"] | None = None, **options: Any) -> contextlib.AbstractContextManager[Any]:
    """Have memsafe make the batches of every `torch.utils.data.DataLoader` in this process from now on.

    Calling it again changes only the options that are given. `uninstall()` undoes it, and so does leaving a `with
    install():` block.

    The options are those that `SafeDataLoader` adds, except `device`, and apply to each loader that has not set its
    own. An option that a loader does not support is left out for that loader, with one warning. `num_workers="auto"`
    applies only to torch's own loaders of map-style datasets.
    """
    global _options, _auto
    check_option("num_workers", num_workers)
    undo = _Undo(bool(_originals), _options, _auto)
    _options = _options.updated(**options)
    _auto = _auto or num_workers == "auto"
    _patch()
    return undo


def uninstall() -> None:
    """Undo `install()`. Running iterators and persistent workers are not affected."""
    global _options, _auto
    _options, _auto = Options(), False
    _noticed.clear()
    _unprotected.clear()
    while _originals:
        owner, name, original = _originals.pop()
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


class _Undo(contextlib.AbstractContextManager[None]):
    """The context manager that `install` returns. Leaving it restores what was installed before."""

    def __init__(self, was_installed: bool, options: Options, auto: bool) -> None:
        self._was_installed, self._options, self._auto = was_installed, options, auto

    def __exit__(self, *_: object) -> None:
        global _options, _auto
        if self._was_installed:
            _patch()
        else:
            uninstall()
        _options, _auto = self._options, self._auto

    def __repr__(self) -> str:
        return "<memsafe is installed>"  # A notebook displays this under the call.


class _Computed:
    """A read-only property that an instance attribute of the same name overrides."""

    def __init__(self, compute: Callable[[Any], object]) -> None:
        self._compute = compute

    def __get__(self, loader: object, owner: object = None) -> object:
        return self if loader is None else self._compute(loader)


class _Attachment:
    """Holds a stock loader's `LoaderState`. A copy or a pickle of the loader does not inherit it."""

    def __init__(self, loader: object) -> None:
        self.owner_id, self.memory = id(loader), LoaderState()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def _patch() -> None:
    if _originals or not service.is_available():
        return
    _replace(DataLoader, "_get_iterator", _get_iterator)
    _replace(DataLoader, "check_worker_number_rationality", _on_construction)  # The plan replaces this warning.
    _replace(DataLoader, "plan", _Computed(lambda loader: _state_of(loader).reporter.plan))
    _replace(DataLoader, "stats", lambda loader: _state_of(loader).reporter.stats())
    _replace(SafeDataLoader, "_options", property(lambda loader: _as_installed(loader)[1]))
    # Our iterators never run stock's methods, so an iterator that does has bypassed memsafe.
    _warn_on_call("__init__", "it has an iterator of its own", _USE_OURS)
    _warn_on_call("_reset", "its persistent workers started before install()", "call install() before its first epoch")
    _patch_accelerate()


def _on_construction(loader: DataLoader[Any]) -> None:
    """A framework may have been imported since `install()`, and it builds a loader before it saves or resumes."""
    _patch_accelerate()
    resuming.join_trainer(_served)


def _patch_accelerate() -> None:
    for replacement in resuming.accelerates_functions(_served):
        _replace(*replacement)


def _replace(owner: object, name: str, value: object) -> None:
    _originals.append((owner, name, vars(owner).get(name, _ABSENT)))
    setattr(owner, name, value)


def _as_installed(loader: DataLoader[Any]) -> tuple[DataLoader[Any], Options]:
    """Return the loader or a view of it, and the options that it supports. Warn once about any others."""
    shown: Any = loader
    found = []
    if _auto and not isinstance(loader.num_workers, AutoWorkers) and get_worker_info() is None:
        if isinstance(loader.dataset, IterableDataset):
            found.append(left_out('num_workers="auto"', loader, STREAM_KEEPS_WORKERS))
        elif isinstance(loader, SafeDataLoader):
            found.append(left_out('num_workers="auto"', loader, _SAFE_LOADER_KEEPS_WORKERS))
        else:
            shown = with_auto_workers(loader)
    options, unsupported = own_options(loader).over(_options).supported_by(shown)
    for notice in found + unsupported:
        if notice not in _noticed and get_worker_info() is None:
            _noticed.add(notice)
            notices.warn(notice)
    return shown, options


def _state_of(loader: DataLoader[Any]) -> LoaderState:
    if module_of(type(loader)).startswith("ray.") and "_dataloader" in vars(loader):
        loader = vars(loader)["_dataloader"]  # Ray Train's loader only moves this one's batches to the device.
    if isinstance(loader, SafeDataLoader):
        return loader._loader_state
    attachment = vars(loader).get("_memsafe")
    if not isinstance(attachment, _Attachment) or attachment.owner_id != id(loader):
        attachment = vars(loader)["_memsafe"] = _Attachment(loader)
        shown, options = _as_installed(loader)
        service.make_first_plan(shown, attachment.memory, options)
    return attachment.memory


def _get_iterator(loader: DataLoader[Any]) -> Any:
    return torch_private.call_uncompiled(_make_iterator, loader)


def _make_iterator(loader: DataLoader[Any]) -> Any:
    if reason := compatibility.why_engine_cannot_serve(loader):
        _warn_unprotected(loader, reason, _USE_OURS)
        return torch_private.stock_iterator(loader)
    return resuming.make_iterator(loader, _served)


def _served(loader: DataLoader[Any]) -> Served:
    return Served(*_as_installed(loader), _state_of(loader))


def _warn_on_call(name: str, reason: str, fix: str) -> None:
    if (stock_method := vars(torch_private.BaseIterator).get(name)) is None:
        return

    @functools.wraps(stock_method)
    def method(iterator: object, loader: DataLoader[Any], *arguments: Any, **keywords: Any) -> Any:
        _warn_unprotected(loader, reason, fix)
        return stock_method(iterator, loader, *arguments, **keywords)

    _replace(torch_private.BaseIterator, name, method)


def _warn_unprotected(loader: DataLoader[Any], reason: str, fix: str) -> None:
    if type(loader) not in _unprotected:
        _unprotected.add(type(loader))
        notices.warn(
            f"memory is not protected for this {type(loader).__name__}: {reason}. Its batches are unchanged. "
            f"To protect it, {fix}."
        )
