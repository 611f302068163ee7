"""Tells from a stack which transform of a pipeline is running.

A pipeline is any object that holds a sequence of callables, so no library is known by name. One of those is running
if a frame further in has it as its first argument, or runs its code. Nothing is wrapped, and none of the user's code is
called.
"""

import functools
import types
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from memsafe._inspection import passive

_WRITTEN_IN_C = (types.BuiltinFunctionType, np.ufunc)
_Place = tuple[tuple[str, ...], int]
"""The names in a pipeline, and a position among them."""


@dataclass(frozen=True)
class TransformTime:
    name: str
    position: tuple[int, ...]
    """In its pipeline. `(2, 0)` is the first transform inside the third, such as a `OneOf`."""
    share: float
    """Of the time spent making batches, with the transforms inside it."""
    seconds: float = 0.0
    """On average for one sample, including the samples that it skips."""

    @property
    def place(self) -> str:
        return f"the transform {self.name}"


class TransformClock:
    def __init__(self) -> None:
        self._seconds: defaultdict[tuple[_Place, ...], float] = defaultdict(float)

    def add(self, frames: list[types.FrameType], seconds: float) -> None:
        """`frames` is a stack, outermost first."""
        path: tuple[_Place, ...] = ()
        for members, position in _running(frames):
            path += ((tuple(map(_name, members)), position),)
            self._seconds[path] += seconds

    def times(self, total_seconds: float) -> list[TransformTime]:
        """Each pipeline in its own order. Those of its transforms that were too quick to be seen have a share of 0."""
        paths = {(*path[:-1], (path[-1][0], each)) for path in self._seconds for each in range(len(path[-1][0]))}
        return [
            TransformTime(
                path[-1][0][path[-1][1]], tuple(each for _, each in path), self._seconds.get(path, 0) / total_seconds
            )
            for path in sorted(paths)
        ]


def _running(frames: list[types.FrameType]) -> Iterator[tuple[list[Any], int]]:
    """The pipelines that are at work, outermost first, each with the position that it has reached."""
    pipelines: list[list[Any]] = []
    for frame in frames:
        owner = frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None
        if found := _find(pipelines, [frame.f_code, owner]):
            yield found
            pipelines = []
        if owner is not None:
            pipelines += _pipelines_of(owner)
    # A function that is written in C has no frame. The variable of the loop that called it shows which one it is.
    if pipelines and (found := _find(pipelines, list(frames[-1].f_locals.values()), builtin=True)):
        yield found


def _find(pipelines: list[list[Any]], seen: Iterable[object], builtin: bool = False) -> tuple[list[Any], int] | None:
    ids = set(map(id, seen))
    for members in reversed(pipelines):
        for position, member in enumerate(members):
            target = _unwrapped(member)
            if builtin:
                is_running = id(member) in ids and type(target) in _WRITTEN_IN_C
            else:
                is_running = id(target.__code__ if type(target) is types.FunctionType else target) in ids
            if is_running:
                return members, position
    return None


def _pipelines_of(owner: object) -> list[list[Any]]:
    if issubclass(type(owner), torch.nn.Sequential):
        return [list(torch.nn.Module.children(owner))]  # type: ignore[arg-type]
    attributes = list((passive.instance_dict(owner) or {}).values())
    return [list(each) for each in attributes if type(each) in (list, tuple) and each and all(map(callable, each))]


def _unwrapped(member: Any) -> Any:
    while type(member) in (functools.partial, types.MethodType):
        member = member.func if type(member) is functools.partial else member.__func__
    return member


def _name(member: Any) -> str:
    target = _unwrapped(member)
    is_function = type(target) in (types.FunctionType, *_WRITTEN_IN_C)
    return str(target.__name__ if is_function else type(target).__name__)
