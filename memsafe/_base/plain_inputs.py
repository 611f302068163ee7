"""The plain values that a function refers to: numbers, strings and paths, and flat lists and arrays of them.

Different inputs suggest different results. Equal inputs prove nothing, since the function may read anything else.
"""

import contextlib
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, range, type(Path())})
_MAX_ITEMS = 1 << 24  # Anything longer is the data, and not a choice of it.
_ITEMS_AT_ONCE = 4096
_MAX_STEPS = 3  # As in `self.config["fold"]`, with one to spare.


def plain_inputs(function: object) -> list[object]:
    """Search its arguments, closure and globals, and the attributes and keys that its code names. It is not run."""
    roots: list[object] = []
    while isinstance(function, functools.partial | MethodType):
        if isinstance(function, MethodType):
            roots.append(function.__self__)
            function = function.__func__
        else:
            roots += [*function.args, *(value for _, value in sorted(function.keywords.items()))]
            function = function.func
    words: list[str] = []
    if isinstance(function, FunctionType):
        words = sorted(set(_words(function.__code__)))
        roots += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values(), function.__globals__]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                roots.append(cell.cell_contents)
    return [found for root in roots for found in _plain_values(root, words, _MAX_STEPS)]


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant


def _plain_values(value: Any, words: list[str], steps: int) -> Iterator[object]:
    kind = type(value)
    numpy, torch = sys.modules.get("numpy"), sys.modules.get("torch")
    if kind in _PLAIN or (numpy and issubclass(kind, numpy.generic)):
        yield value
    elif kind in (list, tuple):
        if len(value) <= _MAX_ITEMS and _PLAIN.issuperset(map(type, value)):
            starts = range(0, len(value), _ITEMS_AT_ONCE)
            yield _digest(ascii(value[start : start + _ITEMS_AT_ONCE]).encode() for start in starts)
    elif numpy and kind is numpy.ndarray:
        if value.size <= _MAX_ITEMS and not value.dtype.hasobject:
            yield _digest([value.tobytes()])
    elif torch and kind is torch.Tensor:
        is_choice = value.dtype in (torch.int64, torch.int32, torch.bool) and value.layout is torch.strided
        if is_choice and value.is_cpu and not value.is_nested and value.numel() <= _MAX_ITEMS:
            yield _digest([value.clone().numpy().tobytes()])  # `numpy` would stop the user's tensor from growing.
    elif steps and not issubclass(kind, ModuleType | FunctionType):
        for word in words:
            member = dict.get(value, word) if issubclass(kind, dict) else inspect.getattr_static(value, word, None)
            if member is not None:
                yield from ((word, found) for found in _plain_values(member, words, steps - 1))


def _digest(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
