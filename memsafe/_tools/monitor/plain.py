"""Dataclasses as JSON values, and back."""

import dataclasses
import json
import typing
from functools import cache
from typing import Any

_LARGEST_NUMBER = 1 << 64


def to_plain(value: Any) -> Any:
    """`dataclasses.asdict`, without the deep copies that make it several times slower."""
    if isinstance(value, tuple):
        return [to_plain(each) for each in value]
    names = getattr(value, "__dataclass_fields__", None)
    return value if names is None else {name: to_plain(getattr(value, name)) for name in names}


def from_plain(kind: Any, value: Any, key: str) -> Any:
    """Raises a `TypeError` that names the key if the value is not of the annotated type. Skips unknown keys."""
    if kind is int or kind is float:
        if type(value) in (int, float) and abs(value) < _LARGEST_NUMBER:
            return value
    elif type(value) is kind:
        return value
    elif dataclasses.is_dataclass(kind):
        if isinstance(value, dict):
            return _from_object(kind, value)
    elif typing.get_origin(kind) is tuple:
        if isinstance(value, list):
            return tuple(from_plain(kind.__args__[0], each, key) for each in value)
    elif typing.get_origin(kind) is typing.Literal:
        if value in kind.__args__:
            return value
    elif type(None) in typing.get_args(kind):
        return None if value is None else from_plain(kind.__args__[0], value, key)
    raise TypeError(f"{key} cannot be {json.dumps(value)[:60]}")


def _from_object(kind: Any, values: dict[str, Any]) -> Any:
    arguments = {}
    for field in _fields(kind):
        if field.name in values:
            arguments[field.name] = from_plain(field.type, values[field.name], field.name)
        elif field.default is dataclasses.MISSING:
            raise TypeError(f"{field.name} is missing")
    return kind(**arguments)


_fields = cache(dataclasses.fields)
