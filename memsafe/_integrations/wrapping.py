"""Implements `wrap`, which makes a memsafe copy of a loader that another library built."""

import functools
from types import MethodType
from typing import Any, Literal, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from memsafe._base import notices
from memsafe._base.option_checks import check_option
from memsafe._dataloader import SafeDataLoader
from memsafe._integrations import compatibility, rebuild_detection
from memsafe._loader import service
from memsafe._loader.options import Options, left_out
from memsafe._loader.view import STREAM_KEEPS_WORKERS, auto_settings, with_auto_workers

_T = TypeVar("_T")


class PreparedLoader(SafeDataLoader[Any]):
    """The loader inside Accelerate's adapter after `wrap`. Accelerate pickles this class by name."""

    # Hide these, since Accelerate prefetches one batch and would treat any state as torchdata's.
    state_dict = load_state_dict = property()


def wrap(loader: DataLoader[_T], *, num_workers: Literal["auto"] | None = None, **options: Any) -> SafeDataLoader[_T]:
    """Return a loader with the same batches, class and attributes, whose batches memsafe makes.

    The loader that you pass is left unchanged, unless Accelerate prepared it. Accelerate keeps a reference to such a
    loader, so it is changed in place. A memsafe loader is returned as it is, unless options are given.

    The options are those of `install`. One that this loader does not support is left out, with a warning.

    Raises:
        TypeError: The argument is not a `DataLoader`, or memsafe could not reproduce its batches. The message says why.
    """
    check_option("num_workers", num_workers)
    auto = num_workers == "auto"
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"wrap() takes a torch DataLoader, not {type(loader).__name__}. For a dataset use memsafe.DataLoader; for "
            "an object that builds or holds a loader, call memsafe.install()."
        )
    if _is_accelerates_adapter(loader):
        loader.base_dataloader = _wrapped_copy(loader.base_dataloader, options, auto, prepared=True)  # type: ignore[attr-defined]
        return loader  # type: ignore[return-value]
    return _wrapped_copy(loader, options, auto, prepared=False)


def own_options(loader: DataLoader[Any]) -> Options:
    """Return a memsafe loader's options, or those of the memsafe loader from which a stock one was rebuilt."""
    if isinstance(loader, SafeDataLoader):
        return rebuild_detection.options_of(loader)
    return rebuild_detection.options_handed_to(loader)


def _is_accelerates_adapter(loader: object) -> bool:
    """Return whether this is Accelerate's adapter, which passes `isinstance` for the loader that it holds."""
    return not issubclass(type(loader), DataLoader) and "base_dataloader" in vars(loader)


def _wrapped_copy(loader: DataLoader[_T], given: dict[str, Any], auto: bool, *, prepared: bool) -> SafeDataLoader[_T]:
    options = own_options(loader).updated(**given)
    if isinstance(loader, SafeDataLoader) and not auto and all(value is None for value in given.values()):
        return loader
    if reason := compatibility.why_it_cannot_be_wrapped(loader):
        raise _refusal(type(loader), reason)
    theirs = vars(type(loader)).get("_wrapped_class", type(loader))
    if prepared and theirs not in (DataLoader, PreparedLoader):
        raise _refusal(theirs, "Accelerate holds it, but did not build it. Call memsafe.install() instead")
    if auto and isinstance(loader.dataset, IterableDataset):
        notices.warn(left_out('num_workers="auto"', loader, STREAM_KEEPS_WORKERS))
        auto = False
    options, unsupported = options.supported_by(with_auto_workers(loader) if auto else loader)
    for notice in unsupported:
        notices.warn(notice)
    shadowed = compatibility.option_names_taken(loader)
    twin = object.__new__(PreparedLoader) if prepared else _blank(theirs, options._asdict(), shadowed)
    for name, value in vars(loader).items():
        # Rebind methods such as `collate_fn=self.collate`, so that they use the copy's attributes.
        is_own_method = isinstance(value, MethodType) and value.__self__ is loader
        vars(twin)[name] = MethodType(value.__func__, twin) if is_own_method else value
    vars(twin)["_iterator"] = None
    settings = auto_settings(loader) if auto else {}
    rebuild_detection.set_attributes(twin, rebuild_detection.as_attributes(options, shadowed) | settings)
    if memory := vars(twin).pop("_loader_state", None):
        twin._loader_state.checkpoint = memory.checkpoint
    twin.pin_memory = twin.pin_memory  # Turn an `OptionsCarrier` back into a plain bool.
    service.make_first_plan(twin, twin._loader_state, twin._options)
    return twin


def _refusal(theirs: type, reason: str) -> TypeError:
    return TypeError(f"cannot wrap this {theirs.__name__}: {reason}.")


def _blank(theirs: type, options: dict[str, Any], shadowed: tuple[str, ...]) -> SafeDataLoader[Any]:
    blank: SafeDataLoader[Any] = object.__new__(_safe_class(theirs, Options(**options), shadowed))
    return blank


@functools.cache
def _safe_class(theirs: type, options: Options, shadowed: tuple[str, ...]) -> type:
    """Return a subclass of both `theirs` and `SafeDataLoader`, with the options as class attributes.

    They are on the class because a framework that rebuilds the loader passes only the arguments that it knows.
    """
    if theirs is DataLoader and options == Options() and not shadowed:
        return SafeDataLoader

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle cannot find this class by name, so it is created again.
        return _blank, (theirs, options._asdict(), shadowed), self.__getstate__()

    members = rebuild_detection.as_attributes(options, shadowed) | {"__reduce_ex__": reduce, "_wrapped_class": theirs}
    if theirs is DataLoader:
        return type(SafeDataLoader.__name__, (SafeDataLoader,), members)
    bases = (theirs,) if issubclass(theirs, SafeDataLoader) else (theirs, SafeDataLoader)
    try:
        return type(theirs.__name__, bases, members)
    except TypeError as error:
        raise _refusal(theirs, "its class cannot be subclassed. Call memsafe.install() instead") from error


# Pickles refer only to public paths, so that private modules can move.
for _member, _name in ((_blank, "blank"), (PreparedLoader, "PreparedLoader")):
    _member.__module__, _member.__qualname__ = "memsafe", f"wrap.{_name}"
    setattr(wrap, _name, _member)
