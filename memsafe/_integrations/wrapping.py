"""`wrap`: a safe twin of a loader that another library built."""

import functools
from typing import Any, TypeVar

from torch.utils.data import DataLoader

from memsafe._engine import handoff, service
from memsafe._engine.service import Options
from memsafe._integrations import fitness
from memsafe._loader import SafeDataLoader

_T = TypeVar("_T")


def wrap(loader: DataLoader[_T], *, memory_budget: int | str | None = None, exact: bool = False) -> SafeDataLoader[_T]:
    """Give a loader with the same batches, class and attributes, whose batches memsafe makes.

    The loader that is passed is left as it is, unless Accelerate prepared it: Accelerate keeps hold of that one, so it
    is made safe in place. A loader that is safe already is returned, unless options are given.

    Raises:
        TypeError: It is no `DataLoader`, or memsafe could not give its very batches. The message says why.
    """
    options = Options(memory_budget, exact).checked()
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"wrap() takes a torch DataLoader, not {type(loader).__name__}. For a dataset use memsafe.DataLoader; for "
            "an object that builds or holds a loader, call memsafe.install()."
        )
    if _is_accelerates_adapter(loader):
        loader.base_dataloader = _twin(loader.base_dataloader, options, saves_state=False)  # type: ignore[attr-defined]
        return loader  # type: ignore[return-value]
    return _twin(loader, options, saves_state=True)


def _is_accelerates_adapter(loader: object) -> bool:
    """It is no `DataLoader`, but passes for the one that it holds."""
    return not issubclass(type(loader), DataLoader) and "base_dataloader" in vars(loader)


def _twin(loader: DataLoader[_T], options: Options, *, saves_state: bool) -> SafeDataLoader[_T]:
    if isinstance(loader, SafeDataLoader) and options == Options():
        return loader
    if not issubclass(type(loader), DataLoader):
        raise TypeError(f"cannot wrap this {type(loader).__name__}: it only passes for a loader. Use install().")
    if service.is_available() and (
        reason := fitness.why_class_cannot_be_wrapped(loader) or fitness.why_engine_cannot_serve(loader)
    ):
        raise TypeError(f"cannot wrap this {type(loader).__name__}: {reason}.")
    options = options.over(loader._options if isinstance(loader, SafeDataLoader) else handoff.options_handed_to(loader))
    twin = _blank(vars(type(loader)).get("_wrapped_class", type(loader)), options, saves_state)
    vars(twin).update(vars(loader), _iterator=None, **options._asdict())
    vars(twin).pop("_memory", None)
    twin.pin_memory = twin.pin_memory  # A baton has done its job.
    service.make_first_plan(twin, twin._memory, options)
    return twin


def _blank(theirs: type, options: Options, saves_state: bool) -> SafeDataLoader[Any]:
    blank: SafeDataLoader[Any] = object.__new__(_safe_class(theirs, options, saves_state))
    return blank


@functools.cache
def _safe_class(theirs: type, options: Options, saves_state: bool) -> type:
    """The options are in the class, since a framework that rebuilds the loader passes only the arguments it knows."""
    if theirs is DataLoader and options == Options() and saves_state:
        return SafeDataLoader

    def reduce(self: object, protocol: int) -> tuple[Any, ...]:
        # The class has no name to be found by.
        state = self.__getstate__() if hasattr(self, "__getstate__") else vars(self)
        return _blank, (theirs, options, saves_state), state

    members: dict[str, Any] = {**options._asdict(), "__reduce_ex__": reduce, "_wrapped_class": theirs}
    if not saves_state:
        # Accelerate reads one batch ahead, and would treat any state as torchdata's.
        members["state_dict"] = members["load_state_dict"] = property()
    if theirs is DataLoader:
        return type(SafeDataLoader.__name__, (SafeDataLoader,), members)
    bases = (theirs,) if issubclass(theirs, SafeDataLoader) else (theirs, SafeDataLoader)
    return type(theirs.__name__, bases, members)
