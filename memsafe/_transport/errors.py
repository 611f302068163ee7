"""Carries an exception from a worker to the loop, where it is raised again with its type and its fields.

As in stock, the worker's traceback becomes the message. Where the message is made from the fields, as an `OSError`'s
is, the traceback is a note instead. The constructor is not called, so it does not matter what that takes.
"""

import contextlib
import io
import pickle
import sys
from types import MemberDescriptorType
from typing import Any, NamedTuple

import cloudpickle

from memsafe._base import notices
from memsafe._base.classes import module_of
from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._base.text import MIB
from memsafe._inspection import connections
from memsafe._torch import torch_private

_MAX_FIELD_BYTES = 4 * MIB
_PLAIN_TEXTS = BaseException.__str__, KeyError.__str__, OSError.__str__, ImportError.__str__
_PRINTED_MEMBERS = ("strerror", "filename", "filename2", "msg")


class _Fields(NamedTuple):
    """Each value is pickled by itself, so that one which cannot travel costs no other. It arrives as None."""

    class_id: int
    arguments: list[bytes]
    attributes: dict[str, bytes]
    members: dict[str, bytes]
    """What is kept outside `__dict__`, such as `errno`."""


def wrap_error(where: str) -> bytes:
    """Return the exception that is being handled, pickled separately so that failing to load it breaks no message."""
    error, fields = sys.exc_info()[1], None
    assert error is not None
    if not is_out_of_memory(error):
        connections.explain(error)
        fields = _fields_of(error)
    wrapper = torch_private.ExceptionWrapper(where=where)
    if issubclass(wrapper.exc_type, MemoryError) and module_of(wrapper.exc_type).startswith("numpy"):
        wrapper.exc_type = MemoryError  # NumPy's subclass cannot be constructed from a message.
    try:
        return pickle.dumps((wrapper, fields))
    except (pickle.PicklingError, AttributeError):  # A class defined in a function or a notebook.
        return bytes(cloudpickle.dumps((wrapper, fields)))


def unwrap_error(wrapped: bytes, advice: str = "") -> Exception:
    try:
        wrapper, fields = pickle.loads(wrapped)
        wrapper.exc_msg += advice
        if fields:
            with contextlib.suppress(Exception):  # A native class may allow only its constructor, which stock tries.
                return _rebuilt(wrapper, _without_text(fields) if advice else fields)
        wrapper.reraise()
    except Exception as error:
        error.__context__ = None
        return error.with_traceback(None)
    raise AssertionError("reraise() did not raise")


def _fields_of(error: BaseException) -> _Fields:
    members = {}
    for name, member in _members(type(error)).items():
        with contextlib.suppress(AttributeError):
            if (value := member.__get__(error)) is not None:
                members[name] = _dump(value)
    attributes = {name: _dump(value) for name, value in vars(error).items() if name != "__notes__"}
    return _Fields(id(type(error)), list(map(_dump, error.args)), attributes, members)


def _without_text(fields: _Fields) -> _Fields:
    """Leave out what a built-in error would print in place of a message that has advice."""
    members = {name: value for name, value in fields.members.items() if name not in _PRINTED_MEMBERS}
    return fields._replace(arguments=[], members=members)


def _rebuilt(wrapper: Any, fields: _Fields) -> Exception:
    kind, arguments = _own_class(wrapper.exc_type, fields.class_id), tuple(map(_load, fields.arguments))
    native: Any = next(base for base in kind.__mro__ if module_of(base) == "builtins")
    error: Exception = native.__new__(kind, *arguments)
    vars(error).update({name: _load(value) for name, value in fields.attributes.items()})
    for name, value in fields.members.items():
        with contextlib.suppress(AttributeError, KeyError):  # Some are read-only, and `__new__` has set them.
            _members(kind)[name].__set__(error, _load(value))
    text = f"Caught {kind.__name__} {wrapper.where}.\nOriginal {wrapper.exc_msg}"
    is_message = [*map(type, arguments)] in ([], [str]) or (kind is KeyError and len(arguments) == 1)
    if is_message and kind.__str__ in _PLAIN_TEXTS:
        arguments = (_Unquoted(text) if issubclass(kind, KeyError) else text,)
    BaseException.__init__(error, *arguments)
    if text not in str(error):
        notices.add_note(error, text)
    return error


def _own_class(kind: Any, class_id: int) -> Any:
    """A class that was sent by value is a copy. After a fork this process has the original, at the same address."""
    siblings = type.__subclasses__(kind.__bases__[0])
    return next((each for each in siblings if (id(each), each.__name__) == (class_id, kind.__name__)), kind)


def _members(kind: type) -> dict[str, Any]:
    # An `AttributeError` holds the whole object that lacked the attribute, which may be the dataset.
    return {
        name: member
        for base in kind.__mro__
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
        and base is not BaseException
        and (base, name) != (AttributeError, "obj")
    }


class _Unquoted(str):
    """A `KeyError` prints the `repr` of its argument."""

    def __repr__(self) -> str:
        return self


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MAX_FIELD_BYTES:
            raise OverflowError
        return super().write(data)


def _dump(value: Any) -> bytes:
    with contextlib.suppress(Exception):
        cloudpickle.dump(value, file := _SmallFile())
        return file.getvalue()
    return b""


def _load(data: bytes) -> Any:
    with contextlib.suppress(Exception):
        return pickle.loads(data)
    return None
