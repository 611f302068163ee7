"""The three global generators that stock seeds in each worker: torch's, NumPy's and Python's.

A worker records them after every batch, so that a batch can be redone or an epoch resumed. NumPy's and Python's own
getters take longer than a small batch does, so their state is read, or first compared, as raw memory.
"""

import array
import ctypes
import random
import sys
from typing import Any, NamedTuple

import numpy as np
import torch

from memsafe._parity import torch_private

_TWISTER_WORDS = 625  # 624 of state, and the position among them.
_PYTHON_GENERATOR: Any = random.random.__self__  # type: ignore[attr-defined]
_PYTHON_STATE_BYTES = random.Random.__base__.__basicsize__ - object.__basicsize__  # type: ignore[union-attr]


class RandomState(NamedTuple):
    """NumPy's and Python's parts pair the generator's state with the normal deviate that it has in reserve."""

    torch: Any
    numpy: Any
    python: Any

    def updated(self, changes: "tuple[Any, ...]") -> "RandomState":
        return RandomState(*(old if new is None else new for old, new in zip(self, changes, strict=True)))


def capture() -> RandomState:
    return RandomState(_torch_state(), _numpy_state(), _python_state())


def restore(state: RandomState) -> None:
    torch.default_generator.set_state(torch.frombuffer(bytearray(state.torch), dtype=torch.uint8))
    _restore_numpy(*state.numpy)
    words, reserve = state.python
    random.setstate((random.Random.VERSION, tuple(array.array("I", words)), reserve))


class preserved:
    """Puts the generators back afterwards. It is quick enough to use for every batch."""

    def __enter__(self) -> None:
        self._states = torch.default_generator.get_state(), _numpy_state(), random.getstate()

    def __exit__(self, *_: object) -> None:
        torch_state, numpy_state, python_state = self._states
        torch.default_generator.set_state(torch_state)
        _restore_numpy(*numpy_state)
        random.setstate(python_state)


def seed_batch(base_seed: int, position: int) -> int:
    seed = base_seed + position
    random.seed(seed)
    torch.default_generator.manual_seed(seed)
    # torch and NumPy would make the same stream from the same 32 bits.
    np.random.seed(((base_seed >> 31) + position) % 2**32)
    return seed


def seed_lane(base_seed: int, lane: int) -> None:
    random.seed(base_seed + lane)
    torch.default_generator.manual_seed(base_seed + lane)
    np.random.seed(torch_private.numpy_seed(base_seed, lane))


class Watcher:
    """Tells which generators have moved since it last looked."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._torch: Any = None
        self._numpy: Any = (None, None)
        self._python: Any = None

    def changes(self) -> tuple[Any, Any, Any] | None:
        """The parts of a `RandomState` that differ, with None for the others."""
        torch_part = numpy_part = python_part = None
        if (state := _torch_state()) != self._torch:
            torch_part = self._torch = state
        if self._numpy[1] is not None or (words := _twister_words()) is None or words != self._numpy[0]:
            numpy_part = self._numpy = _numpy_state()
        memory = ctypes.string_at(id(_PYTHON_GENERATOR) + object.__basicsize__, _PYTHON_STATE_BYTES)
        if (memory, _PYTHON_GENERATOR.gauss_next) != self._python:
            self._python, python_part = (memory, _PYTHON_GENERATOR.gauss_next), _python_state()
        return (torch_part, numpy_part, python_part) if torch_part or numpy_part or python_part else None


def _torch_state() -> bytes:
    state = torch.default_generator.get_state()
    return ctypes.string_at(state.data_ptr(), state.numel())


def _python_state() -> tuple[bytes, float | None]:
    _, words, reserve = random.getstate()
    return array.array("I", words).tobytes(), reserve


def _twister_address() -> int | None:
    bit_generator = np.random.mtrand._rand._bit_generator
    return bit_generator.ctypes.state_address if type(bit_generator) is np.random.MT19937 else None


def _twister_words() -> bytes | None:
    address = _twister_address()
    return ctypes.string_at(address, 4 * _TWISTER_WORDS) if address else None


def _numpy_state() -> tuple[Any, float | None]:
    words = _twister_words()
    if words is None:
        return np.random.get_state(legacy=False), None
    # A draw that leaves the generator where it was came from the reserve.
    drawn = np.random.standard_normal()
    state = words, (drawn if _twister_words() == words else None)
    _restore_numpy(*state)
    return state


def _restore_numpy(words: Any, reserve: float | None) -> None:
    if isinstance(words, dict):
        np.random.set_state(words)
    elif reserve is None and len(words) == 4 * _TWISTER_WORDS and (address := _twister_address()):
        if int.from_bytes(words[-4:], sys.byteorder) >= _TWISTER_WORDS:
            raise ValueError("NumPy's generator has no such position")
        np.random.seed(0)  # Drops any deviate in reserve.
        ctypes.memmove(address, words, len(words))
    else:
        *key, position = array.array("I", words)
        np.random.set_state(("MT19937", key, position, int(reserve is not None), reserve or 0.0))  # type: ignore[arg-type]
