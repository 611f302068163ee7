"""The three global generators that stock seeds in each worker: torch's, NumPy's and Python's.

A worker records their states after every batch, so that a batch can be made again or an epoch resumed. Other threads
may be drawing meanwhile, so the functions that read a state never write one, not even for a moment.
"""

import random
from typing import Any, NamedTuple

import numpy as np
import torch

from memsafe._inspection import generators
from memsafe._torch import torch_private

_TORCH = generators.access(torch.default_generator)
_PYTHON = generators.access(random.random.__self__)  # type: ignore[attr-defined]
_numpy_access: Any = generators.access(np.random.mtrand._rand)

Snapshot = tuple[Any, Any, Any]


class RandomState(NamedTuple):
    """The three states. NumPy's and Python's are each a pair of the state and the cached normal deviate, if any."""

    torch: Any
    numpy: Any
    python: Any

    def updated(self, changes: "tuple[Any, ...]") -> "RandomState":
        return RandomState(*(old if new is None else new for old, new in zip(self, changes, strict=True)))


def is_global(generator: object) -> bool:
    return id(generator) in map(id, (_TORCH.generator, _PYTHON.generator, *_numpy_parts()))


def capture() -> RandomState:
    return RandomState(_TORCH.read(), _numpy_state(), _PYTHON.read())


def restore(state: RandomState) -> None:
    _TORCH.write(state.torch)
    _write_numpy(_numpy(), state.numpy)
    _PYTHON.write(state.python)


def check(state: RandomState) -> None:
    """Raise as `restore` would for a damaged state, and leave the global generators alone."""
    generators.access(torch.Generator()).write(state.torch)
    _write_numpy(generators.access(np.random.RandomState(type(_numpy().bits)(0))), state.numpy)
    generators.access(random.Random(0)).write(state.python)


def snapshot() -> Snapshot:
    """Like `capture`, but quick enough to call before every sample. Only `rewind` in this process can use it."""
    return torch.default_generator.get_state(), _numpy_state(), _PYTHON.read()


def rewind(snapshot: Snapshot) -> None:
    torch_state, numpy_state, python_state = snapshot
    torch.default_generator.set_state(torch_state)
    _write_numpy(_numpy(), numpy_state)
    _PYTHON.write(python_state)


class preserved:
    """A context that restores the generators when it ends. That also undoes other threads' draws during it."""

    def __enter__(self) -> None:
        self._snapshot = snapshot()

    def __exit__(self, *_: object) -> None:
        rewind(self._snapshot)


def seed_batch(base_seed: int, position: int) -> int:
    """Seed the generators for the batch at a position in the epoch, and return the seed."""
    seed = base_seed + position
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    # torch and NumPy would make the same stream from the same 32 bits.
    np.random.seed(((base_seed >> 31) + position) % 2**32)
    return seed


def seed_lane(base_seed: int, lane: int) -> None:
    """Seed the generators as stock does in the worker whose id is `lane`."""
    random.seed(base_seed + lane)
    torch.default_generator.manual_seed(base_seed + lane)
    np.random.seed(torch_private.numpy_seed(base_seed, lane))


class ChangeTracker:
    """Reports which of the global generators have changed since the previous call."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._last: tuple[Any, Any, Any] = (None, None, None)

    def changes(self) -> tuple[Any, Any, Any] | None:
        """Return the parts of a `RandomState` that have changed, with None for the others. None if none has."""
        last, now = self._last, (_TORCH.read(), _numpy_state(), _PYTHON.read())
        if now == last:
            return None
        self._last = now
        return (
            None if now[0] == last[0] else now[0],
            None if now[1] == last[1] else now[1],
            None if now[2] == last[2] else now[2],
        )


def _numpy() -> Any:
    global _numpy_access
    if _numpy_access.bits is not np.random.mtrand._rand._bit_generator:  # After `np.random.set_bit_generator`.
        _numpy_access = generators.access(np.random.mtrand._rand)
    return _numpy_access


def _numpy_parts() -> tuple[Any, Any]:
    return _numpy().generator, _numpy().bits


def _numpy_state() -> tuple[Any, float | None]:
    state = _numpy().read()
    return (state, None) if type(state) is dict else state


def _write_numpy(access: generators.Access, state: tuple[Any, float | None]) -> None:
    if isinstance(state[0], dict):
        access.generator.set_state(state[0])
    else:
        access.write(state)
