"""Carries memsafe's options over when another library rebuilds a loader.

Accelerate and similar libraries copy a loader's attributes into a new stock loader. Importing memsafe must patch
nothing, so such a library is given a `pin_memory` value that acts as the usual `bool` but also carries the options.
That value warns if stock's iterator tests it, since the loader has then lost its protection.

Lightning builds the same class again. It uses its record of the arguments and assignments that it saw during its hooks,
or else the loader's attributes.
"""

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Collection
from types import FunctionType
from typing import Any

from memsafe._base import notices
from memsafe._base.classes import module_of
from memsafe._loader.options import Options

LIGHTNINGS_ASSIGNMENTS, _LIGHTNINGS_ARGUMENTS = "__pl_attrs_record", "__pl_saved_args"
SHADOWED_OPTIONS = "_shadowed_options"
"""The attribute that holds any of our options whose names the loader already uses for its own attributes."""
_REBUILDERS = {"accelerate": "Accelerate", "opacus": "Opacus", "ray": "Ray"}
_option_attributes = operator.attrgetter(*Options._fields)
NEWER_OPTIONS = tuple(name for name in Options._fields if name not in ("memory_budget", "exact"))
"""The options whose names an older subclass may already use for its own attributes."""


class OptionsCarrier(int):
    """A `pin_memory` value that also carries memsafe's options, so that `install` and `wrap` can recover them."""

    library: str = ""
    options: Options = Options()

    def __bool__(self) -> bool:
        iterator = sys._getframe(1).f_locals.get("self") if self.library else None
        if any(kind.__name__ == "_BaseDataLoaderIter" for kind in type(iterator).__mro__):
            library, self.library = self.library, ""
            notices.warn(
                f"{library} has replaced this loader with a stock one, so memory is no longer protected. "
                "Call `memsafe.install()` once, before training, to keep the protection."
            )
        return self != 0

    def __repr__(self) -> str:
        return repr(self != 0)

    def __reduce__(self) -> tuple[Any, ...]:
        return bool, (self != 0,)

    def __deepcopy__(self, memo: object) -> "OptionsCarrier":
        return self


class PinMemory:
    """The descriptor for `pin_memory`, which gives an `OptionsCarrier` to libraries that rebuild loaders.

    The value itself stays in the loader's `__dict__`, where Lightning looks for it.
    """

    def __get__(self, loader: Any, owner: object = None) -> Any:
        if loader is None:
            return self
        value = vars(loader).get("pin_memory", False)
        library = _REBUILDERS.get(sys._getframe(1).f_globals.get("__name__", "").partition(".")[0])
        if not library:
            return value
        carrier = OptionsCarrier(bool(value))
        carrier.library, carrier.options = library, options_of(loader)
        return carrier

    def __set__(self, loader: Any, value: Any) -> None:
        vars(loader)["pin_memory"] = bool(value) if isinstance(value, OptionsCarrier) else value


def options_handed_to(loader: Any) -> Options:
    carrier = vars(loader).get("pin_memory")
    return carrier.options if isinstance(carrier, OptionsCarrier) else Options()


def options_of(loader: Any) -> Options:
    if type(loader).__module__ == "memsafe" and SHADOWED_OPTIONS not in vars(loader):  # The usual case is quick.
        return Options._make(_option_attributes(loader))
    shadowed = shadowed_options(loader)
    return Options(*(shadowed[name] if name in shadowed else getattr(loader, name) for name in Options._fields))


def shadowed_options(loader: Any) -> dict[str, Any]:
    shadowed: dict[str, Any] | None = inspect.getattr_static(loader, SHADOWED_OPTIONS, None)
    if shadowed is None:
        names = _names_taken_by(loader if isinstance(loader, type) else type(loader))
        return {name: Options._field_defaults[name] for name in names}
    return shadowed


@functools.lru_cache(64)
def _names_taken_by(kind: type) -> frozenset[str]:
    """Return the option names that a subclass defines or assigns for its own use, as one older than them may."""
    names: set[str] = set()
    for base in kind.__mro__:
        if module_of(base).partition(".")[0] not in ("memsafe", "torch", "typing", "builtins"):
            codes = [each.__code__ for each in vars(base).values() if isinstance(each, FunctionType)]
            steps = [
                step for code in codes if {*NEWER_OPTIONS} & {*code.co_names} for step in dis.get_instructions(code)
            ]
            names |= {*vars(base), *(step.argval for step in steps if step.opname == "STORE_ATTR")}
    return frozenset(NEWER_OPTIONS) & names


def as_attributes(options: Options, shadowed: Collection[str]) -> dict[str, Any]:
    attributes = options._asdict()
    aside = {name: attributes.pop(name) for name in shadowed}
    return attributes | {SHADOWED_OPTIONS: aside} if aside else attributes


class OptionAssignments:
    """Supplies the first entries in Lightning's record of assignments, which Lightning repeats on a rebuilt loader.

    This is needed because Lightning passes no options to a subclass that takes them as `**kwargs`.
    """

    def __get__(self, loader: Any, owner: object = None) -> Any:
        return self if loader is None else _assignments(as_attributes(options_of(loader), shadowed_options(loader)))


def _assignments(attributes: dict[str, Any]) -> list[Any]:
    return [(attribute, setattr) for attribute in attributes.items()]


def set_attributes(loader: Any, attributes: dict[str, Any]) -> None:
    """Set attributes on a copy of a loader, and add them to Lightning's record so that a rebuild keeps them."""
    vars(loader).update(attributes)
    if LIGHTNINGS_ASSIGNMENTS in vars(loader) or _LIGHTNINGS_ARGUMENTS in vars(loader):
        vars(loader)[LIGHTNINGS_ASSIGNMENTS] = vars(loader).get(LIGHTNINGS_ASSIGNMENTS, []) + _assignments(attributes)


def correct_lightnings_record(loader: Any) -> None:
    """Remove Lightning's record of the constructor's arguments if it is wrong. Call this after stock's constructor.

    Lightning watches only the classes that exist when a hook starts, and memsafe may be imported inside a hook.
    Lightning then mistakes the arguments that we passed to stock for the user's. Without the record, it uses the
    attributes.
    """
    if vars(loader).get("__pl_inside_init") is False:
        vars(loader).pop(_LIGHTNINGS_ARGUMENTS, None)
