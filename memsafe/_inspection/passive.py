"""Read the user's objects without running their code and without changing them.

Almost any operation on an object can run its class's code. `isinstance` may read a `__class__` property, `vars` a
`__dict__` property, and `type(value) in (list, tuple)` calls a metaclass's `__eq__`. The functions here use only
identity and the built-in types' own methods. The rest of this package reads unknown objects through them.
"""

import ctypes
import datetime
import decimal
import fractions
import functools
import gc
import itertools
import pathlib
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import GetSetDescriptorType, MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch

from memsafe._torch import torch_private

MISSING: Any = object()

_MAX_CACHED_CLASSES = 1024
_MAX_ATTRIBUTES = 512
_MAX_REPR_ITEMS = 256
_HEAP_TYPE = 1 << 9  # The flag of a class that was made at run time, as all classes written in Python are.
_NUMPY_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 complex64 complex128"
_NUMPY_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NUMPY_NAMES.split()}
_Answer = TypeVar("_Answer")

mro: Callable[[type], tuple[type, ...]] = vars(type)["__mro__"].__get__
bases: Callable[[type], tuple[type, ...]] = vars(type)["__bases__"].__get__
class_name: Callable[[type], str] = vars(type)["__name__"].__get__
qualified_name: Callable[[type], str] = vars(type)["__qualname__"].__get__
class_attributes: Callable[[type], Mapping[str, Any]] = vars(type)["__dict__"].__get__
inherits: Callable[[type, type], bool] = vars(type)["__subclasscheck__"]
"""`inherits(base, kind)` is `issubclass(kind, base)` for an abstract base class, whose own check would run hooks."""
_module = vars(type)["__module__"].__get__
_flags = vars(type)["__flags__"].__get__
_dict_offset = vars(type)["__dictoffset__"].__get__
# A proxy can replace the `__dict__` descriptor, even in C. This function is what the standard descriptor calls.
_generic_get_dict = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_void_p)(
    ("PyObject_GenericGetDict", ctypes.pythonapi)
)


def exactly(*kinds: type) -> Callable[[object], bool]:
    """Return a test of whether a value's class is one of `kinds`, and not a subclass."""
    by_id = {id(kind): kind for kind in kinds}
    return lambda value: id(type(value)) in by_id


_ATOMS = (str, bytes, int, float, bool, complex, type(None))
is_atom = exactly(*_ATOMS)
is_path = exactly(pathlib.PurePosixPath, pathlib.PureWindowsPath, pathlib.PosixPath, pathlib.WindowsPath)
is_numpy_scalar = exactly(*(np.dtype(code).type for code in np.typecodes["All"] if code not in "OV"))
_has_plain_repr = exactly(
    *_ATOMS, range, decimal.Decimal, fractions.Fraction, uuid.UUID, datetime.date, datetime.timedelta, datetime.timezone
)
_is_time = exactly(datetime.datetime, datetime.time)
_is_sequence = exactly(tuple, list, deque)


def is_a(value: object, kinds: Any) -> bool:
    """Like `isinstance`, but it ignores `__class__`. None of `kinds` may be an abstract base class."""
    return issubclass(type(value), kinds)


def cached_by_class(function: Callable[[type], _Answer]) -> Callable[[type], _Answer]:
    """Like `functools.cache`, but it does not hash the class, which would call its metaclass."""
    answers: dict[int, tuple[type, _Answer]] = {}

    @functools.wraps(function)
    def cached(kind: type) -> _Answer:
        if (entry := answers.get(id(kind))) is None:
            if len(answers) >= _MAX_CACHED_CLASSES:
                answers.clear()
            entry = answers[id(kind)] = kind, function(kind)
        return entry[1]

    return cached


def module_name(kind: type) -> str:
    """Return the name of a class's module. It is empty for a class such as that of Cython's functions."""
    try:
        name = _module(kind)
    except AttributeError:
        return ""
    return name if type(name) is str else ""


@cached_by_class
def package_name(kind: type) -> str:
    return module_name(kind).partition(".")[0]


def class_attribute(kind: type, name: str) -> Any:
    """Return what a class defines or inherits under a name, without binding it, or `MISSING`."""
    return next((members[name] for members in map(class_attributes, mro(kind)) if name in members), MISSING)


def instance_dict(value: object) -> dict[str, Any] | None:
    """Return an object's real `__dict__`. That may be of a subclass of dict, so read it with `dict`'s methods."""
    kind = type(value)
    if not _dict_offset(kind) or issubclass(kind, type):
        return None
    attributes: dict[str, Any] = _generic_get_dict(id(value), None)
    return attributes


@cached_by_class
def slot_descriptors(kind: type) -> dict[str, Any]:
    """Return the descriptors of a class's `__slots__` by name, even where a subclass hides one behind a property."""
    members = (member for base in mro(kind) for member in class_attributes(base).items())
    return {name: item for name, item in members if type(item) is MemberDescriptorType and not name.startswith("__")}


def field_descriptor(kind: type, name: str) -> Any:
    """Return the descriptor of a slot, or of a field of a class that is written in C. None if there is neither."""
    if (descriptor := slot_descriptors(kind).get(name)) is not None:
        return descriptor
    for base in mro(kind):
        descriptor = class_attributes(base).get(name)
        if type(descriptor) is MemberDescriptorType or (type(descriptor) is GetSetDescriptorType and _is_native(base)):
            return descriptor
    return None


def attribute(value: object, name: str, default: Any = MISSING) -> Any:
    """Like `getattr`, but it finds only what the instance itself stores."""
    if (descriptor := field_descriptor(type(value), name)) is not None:
        try:
            return descriptor.__get__(value)
        except (AttributeError, ValueError):  # An empty slot, or an empty cell of a closure.
            return default
    attributes = instance_dict(value)
    return default if attributes is None else dict.get(attributes, name, default)


def attributes(value: object) -> dict[str, Any]:
    """Return a new dict of the attributes that an instance stores, in `__slots__` or in its `__dict__`."""
    slots = {name: item for name in slot_descriptors(type(value)) if (item := attribute(value, name)) is not MISSING}
    if (stored := instance_dict(value)) is None:
        return slots
    items = list(itertools.islice(dict.items(stored), _MAX_ATTRIBUTES))
    return slots | {name: item for name, item in items if type(name) is str}


def container_base(value: object) -> Any:
    """Return the built-in container class of a value, whose methods run no code of a subclass, or None."""
    return _container_base(type(value))


def items(container: Any) -> Iterator[tuple[Any, Any]]:
    """Iterate over a dict's keys and values, or over another built-in container's positions and items."""
    base = container_base(container)
    return iter(dict.items(container)) if base is dict else enumerate(base.__iter__(container))


def mapping_contents(value: object) -> list[Any] | None:
    """Return the attributes in which a `Mapping` that is not a dict keeps its items. None for any other object."""
    if type(value) is MappingProxyType:
        return gc.get_referents(value)
    if not inherits(Mapping, type(value)):
        return None
    members = list(attributes(value).values())
    return [each for each in members if is_a(each, dict) and dict.__len__(each)] or members


def plain_repr(value: Any, depth: int = 4) -> str | None:
    """Return `repr(value)` if that runs only the standard library's or NumPy's code and shows no address."""
    return repr(value) if _is_plain(value, depth) else None


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor | None:
    """Return a `torch.Tensor` on the same memory. None for a subclass that implements the operators itself."""
    if type(tensor) is torch.Tensor:
        return tensor
    if _has_own_dispatch(type(tensor)):
        return None
    with torch_private.without_torch_function():
        return torch.Tensor.detach(tensor)


def array_view(value: Any) -> Any:
    """Return an `np.ndarray` on the memory of an array or a tensor, or None if NumPy cannot represent it.

    `Tensor.numpy` would make the tensor unresizable for good. This does not, so the view must not be kept.
    """
    if is_a(value, np.ndarray):
        return value if type(value) is np.ndarray else np.ndarray.view(value, type=np.ndarray)
    with torch_private.without_torch_function():
        tensor = plain_tensor(value)
        if tensor is None or not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
            return None
        if (dtype := _NUMPY_DTYPES.get(tensor.dtype)) is None or tensor.is_conj() or tensor.is_neg():
            return None
        shape = tuple(tensor.shape)
        if 0 in shape:
            return np.empty(shape, dtype)
        if not tensor.untyped_storage().nbytes() or not (address := tensor.data_ptr()):
            return None
        strides = None if tensor.is_contiguous() else tuple(step * dtype.itemsize for step in tensor.stride())
    interface = {"version": 3, "data": (address, False), "shape": shape, "strides": strides, "typestr": dtype.str}
    return np.asarray(SimpleNamespace(__array_interface__=interface, tensor=tensor))


def is_image(value: object) -> bool:
    """Return whether a value is an image of Pillow's, which need not be installed."""
    return _is_image_class(type(value))


def first(values: Iterable[Any], count: int) -> list[Any]:
    """Copy the first values in one step, during which no other thread can change their container."""
    return list(itertools.islice(values, count))


def _is_plain(value: Any, depth: int) -> bool:
    if _is_sequence(value):
        return depth > 0 and len(value) <= _MAX_REPR_ITEMS and all(_is_plain(item, depth - 1) for item in value)
    if _is_time(value):
        return _has_plain_repr(value.tzinfo)
    return _has_plain_repr(value) or is_numpy_scalar(value)


def _is_native(kind: type) -> bool:
    return not _flags(kind) & _HEAP_TYPE or package_name(kind) in ("numpy", "pandas")


@cached_by_class
def _container_base(kind: type) -> Any:
    return next((base for base in (dict, list, tuple, deque, set, frozenset) if issubclass(kind, base)), None)


@cached_by_class
def _has_own_dispatch(kind: type) -> bool:
    return class_attribute(kind, "__torch_dispatch__") is not class_attribute(torch.Tensor, "__torch_dispatch__")


@cached_by_class
def _is_image_class(kind: type) -> bool:
    return any(module_name(base) == "PIL.Image" and class_name(base) == "Image" for base in mro(kind))
