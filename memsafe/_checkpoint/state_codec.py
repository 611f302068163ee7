"""Encodes records as plain values and tensors, which `weights_only=True` can load, and decodes them by field type."""

import base64
import copy
import dataclasses
import functools
import json
import pickle
import types
import typing
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from memsafe._base.classes import module_of
from memsafe._inspection import randomness
from memsafe._inspection.randomness import RandomState
from memsafe._lanes.state_hooks import PickledState

_TAG = "__memsafe__"
_field_types: Any = functools.cache(typing.get_type_hints)
# A field is stored under its own name unless it is listed here. Stored keys must never change; a test checks that.
_RENAMED_FIELDS = {
    "dataset_generators": "held",
    "dataset_state": "own_state",
    "dataset_state_at_start": "own_state_at_start",
    "state_dicts": "own_states",
    "digest_history": "trail",
    "restore_points": "recent",
    "is_loaded": "tolerant",
}


def encode(value: Any, texts: dict[bytes, str]) -> Any:
    """Return a value in its stored form. Through `texts`, equal generator states share a string, pickled only once."""
    if isinstance(value, PickledState):
        # Store the value and never its pickle, since loading a nested pickle would bypass `weights_only`.
        return {"value": _plain(value.value(), texts)} if value.pickled else {"error": value.error}
    if type(value) is not RandomState and _is_record(type(value)):
        return {_stored_key(name): encode(getattr(value, name), texts) for name in _field_types(type(value))}
    if type(value) in (tuple, RandomState):
        return tuple(encode(item, texts) for item in value)
    if type(value) is dict:
        return {key: encode(item, texts) for key, item in value.items()}
    return _plain(value, texts)


def decode(kind: Any, value: Any, name: str = "state") -> Any:
    """Build a value of type `kind` from the output of `revive`. A missing field takes its default."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any:
        return value
    if origin in (types.UnionType, typing.Union):
        return decode(next((each for each in arguments if each is type(value)), arguments[0]), value, name)
    if kind is PickledState and type(value) is dict:
        return PickledState(None, value["error"]) if "error" in value else PickledState(pickle.dumps(value["value"]))
    if kind is RandomState and isinstance(value, list | tuple):
        randomness.check(state := RandomState(value[0], tuple(value[1]), tuple(value[2])))
        return state
    if _is_record(kind) and type(value) is dict:
        fields = {_stored_key(field): (field, each) for field, each in _field_types(kind).items()}
        if unknown := value.keys() - fields.keys():
            raise ValueError(f"`{name}` has the unknown key {unknown.pop()!r}")
        return kind(**{field: decode(each, value[key], key) for key, (field, each) in fields.items() if key in value})
    if origin is tuple and isinstance(value, list | tuple):
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return tuple(decode(each, item, name) for each, item in zip(kinds, value, strict=True))
    if origin is dict and type(value) is dict:
        return {key: decode(arguments[1], item, name) for key, item in value.items()}
    if origin is list and type(value) is list:
        return [decode(arguments[0], item, name) for item in value]
    if type(value) is not kind or (kind is int and value < 0):
        raise ValueError(f"`{name}` cannot be {value!r:.60}")
    return value


def revive(value: Any) -> Any:
    """Return a copy in which the tagged values that `_plain` wrote have their original types again."""
    if type(value) in (list, tuple):
        return type(value)(map(revive, value))
    if type(value) is not dict:
        return copy.deepcopy(value)
    if _TAG not in value:
        return {key: revive(item) for key, item in value.items()}
    kind, data = value[_TAG], revive(value["data"])
    if kind in ("array", "scalar"):
        array = np.frombuffer(data, value["dtype"]).reshape(value["shape"]).copy()
        return array if kind == "array" else array[()]
    return {
        "base64": lambda: base64.b64decode(data),
        "bytes": lambda: data.cpu().numpy().tobytes(),  # Version 1.
        "set": lambda: set(data),
        "int": lambda: int(data, 16),
    }[kind]()


def checksum(value: Any, *, covers_tensors: bool = True) -> int:
    """Return a checksum that does not change if keys are sorted, tensors are moved or tuples become lists."""

    def of(part: Any) -> int:
        if isinstance(part, str | int | float | None):
            return zlib.crc32(json.dumps(part).encode())
        if isinstance(part, list | tuple):
            return zlib.crc32(repr([of(item) for item in part]).encode())
        if isinstance(part, Mapping):
            return sum(of((str(key), item)) for key, item in part.items() if isinstance(key, str | int)) % 2**32
        return _tensor_checksum(part) if covers_tensors and isinstance(part, torch.Tensor) else 0

    return of(value)


def _tensor_checksum(tensor: torch.Tensor) -> int:
    digest = zlib.crc32(f"{tensor.dtype} {tuple(tensor.size()) if not tensor.is_nested else ''}".encode())
    if tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.layout is not torch.strided:
        return digest
    flat = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor.detach()).view(-1)
    return zlib.crc32(flat.view(torch.uint8).numpy().data, digest) if flat.numel() else digest


def _stored_key(field: str) -> str:
    return _RENAMED_FIELDS.get(field, field)


def _is_record(kind: Any) -> bool:
    is_ours = isinstance(kind, type) and module_of(kind).startswith("memsafe.")
    return is_ours and (dataclasses.is_dataclass(kind) or hasattr(kind, "_fields"))


def _plain(value: Any, texts: dict[bytes, str]) -> Any:
    """Return a copy in which tagged dicts replace the types that some torch versions refuse under `weights_only`."""
    if type(value) is bytes:
        return {_TAG: "base64", "data": texts.setdefault(value, base64.b64encode(value).decode())}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcSU":
        kind, data = "array" if isinstance(value, np.ndarray) else "scalar", _plain(value.tobytes(), texts)
        return {_TAG: kind, "dtype": value.dtype.str, "shape": list(value.shape), "data": data}
    if type(value) in (set, frozenset):
        return {_TAG: "set", "data": _plain(list(value), texts)}
    if type(value) is int and not -(2**63) <= value < 2**63:
        return {_TAG: "int", "data": hex(value)}
    if type(value) in (int, str, bool):
        return value
    if type(value) is dict:
        return {key: _plain(item, texts) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_plain(item, texts) for item in value)
    return copy.deepcopy(value)
