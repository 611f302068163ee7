"""`install`: has stock's class ask the engine for its iterators.

The class itself is changed, not the name that it goes by, so this reaches subclasses and modules that were imported
earlier, and `type(loader) is DataLoader` still holds. Loaders gain no `state_dict`: a framework would put it in
checkpoints that then fail to load without memsafe.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from torch.utils.data import DataLoader

from memsafe import _notices
from memsafe._engine import handoff, service, torch_private
from memsafe._engine.iterators import Memory
from memsafe._engine.service import Options
from memsafe._integrations import fitness

_ABSENT = object()
_originals: list[tuple[type, str, object]] = []
_options = Options()
_unprotected: set[type] = set()


def install(*, memory_budget: int | str | None = None, exact: bool = False) -> contextlib.AbstractContextManager[Any]:
    """From now on, memsafe makes the batches of every `torch.utils.data.DataLoader` in this process.

    Calling it again changes only the options that are given. `uninstall()` undoes it, and so does leaving
    `with install():`.

    Args:
        memory_budget: As for `SafeDataLoader`. Each loader has this much.
        exact: As for `SafeDataLoader`.
    """
    global _options
    undo = _Undo(bool(_originals), _options)
    _options = Options(memory_budget, exact).checked().over(_options)
    if service.is_available() and not _originals:
        _replace(DataLoader, "_get_iterator", _get_iterator)
        _replace(DataLoader, "check_worker_number_rationality", lambda loader: None)  # The plan takes its place.
        _replace(DataLoader, "plan", _Computed(lambda loader: _memory_of(loader).journal.plan))
        _replace(DataLoader, "stats", lambda loader: _memory_of(loader).journal.stats())
        _replace(torch_private.BaseIterator, "__init__", _noticing(torch_private.BaseIterator.__init__))
    return undo


def uninstall() -> None:
    """Undo `install()`. Iterators that are running, and persistent workers, go on as they are."""
    global _options
    _options = Options()
    _unprotected.clear()
    while _originals:
        owner, name, original = _originals.pop()
        if original is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, original)


class _Undo(contextlib.AbstractContextManager[None]):
    """Leaving the block puts back what held before it."""

    def __init__(self, was_installed: bool, options: Options) -> None:
        self._was_installed, self._options = was_installed, options

    def __exit__(self, *_: object) -> None:
        global _options
        if not self._was_installed:
            uninstall()
        _options = self._options

    def __repr__(self) -> str:
        return "<memsafe is installed>"  # What a notebook shows under the call.


class _Computed:
    """A property that yields to a loader's own attribute of the same name."""

    def __init__(self, compute: Callable[[Any], object]) -> None:
        self._compute = compute

    def __get__(self, loader: object, owner: object = None) -> object:
        return self if loader is None else self._compute(loader)


class _Attachment:
    """Holds the engine's memory in a stock loader. Neither a copy nor a pickle of the loader inherits it."""

    def __init__(self, loader: object) -> None:
        self.owner_id, self.memory = id(loader), Memory()

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def _replace(owner: type, name: str, value: object) -> None:
    _originals.append((owner, name, vars(owner).get(name, _ABSENT)))
    setattr(owner, name, value)


def _options_of(loader: DataLoader[Any]) -> Options:
    return handoff.options_handed_to(loader).over(_options)


def _memory_of(loader: DataLoader[Any]) -> Memory:
    attachment = vars(loader).get("_memsafe")
    if not isinstance(attachment, _Attachment) or attachment.owner_id != id(loader):
        attachment = vars(loader)["_memsafe"] = _Attachment(loader)
        service.make_first_plan(loader, attachment.memory, _options_of(loader))
    return attachment.memory


def _get_iterator(loader: DataLoader[Any]) -> Any:
    if reason := fitness.why_engine_cannot_serve(loader):
        _warn_unprotected(loader, reason)
        return torch_private.stock_iterator(loader)
    return service.make_iterator(loader, _memory_of(loader), _options_of(loader))


def _noticing(stock_init: Callable[..., None]) -> Callable[..., None]:
    """The engine's iterators never run stock's constructor, so one that does has gone round the engine."""

    @functools.wraps(stock_init)
    def init(iterator: object, loader: DataLoader[Any], *arguments: Any, **keywords: Any) -> None:
        _warn_unprotected(loader, "it has an iterator of its own")
        stock_init(iterator, loader, *arguments, **keywords)

    return init


def _warn_unprotected(loader: DataLoader[Any], reason: str) -> None:
    if type(loader) not in _unprotected:
        _unprotected.add(type(loader))
        _notices.warn(
            f"memory is not protected for this {type(loader).__name__}: {reason}. Its batches are unchanged. "
            "To protect it, use memsafe.DataLoader in its place."
        )
