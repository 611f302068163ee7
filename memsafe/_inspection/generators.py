"""Read, write and seed any random generator of torch, NumPy or Python through one interface.

A state is plain data that compares with `==`. The libraries' own getters for a Mersenne Twister take longer than a
small batch does, so its state is copied as raw memory, provided that a test at import finds the expected layout.
A generator may be of the user's subclass, so it is read through the methods of the library's class.
"""

import array
import ctypes
import hashlib
import operator
import random
import struct
import sys
from abc import ABC, abstractmethod
from functools import partial
from typing import Any

import numpy as np
import torch

from memsafe._inspection import passive
from memsafe._inspection.passive import is_a

KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
TWISTER_WORDS = 624
_TWISTER_BYTES = 4 * TWISTER_WORDS + 4  # The words, then the position among them.
_RESERVE = struct.Struct("@id")  # NumPy's `has_gauss` and `gauss`: the second of a pair of normal deviates.
_NO_RESERVE = _RESERVE.pack(0, 0.0)
_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_BIT_GENERATOR_GETTERS = [
    (kind, vars(kind)["_bit_generator"].__get__) for kind in (np.random.Generator, np.random.RandomState)
]
_seed_sequence_of = vars(np.random.BitGenerator)["_seed_seq"].__get__
_call = getattr(operator, "call", operator.methodcaller("__call__"))


class Access(ABC):
    """Reads and writes one generator's state. Another thread that draws meanwhile never sees a temporary state."""

    kind: str

    def __init__(self, generator: Any) -> None:
        self.generator = generator

    @abstractmethod
    def read(self) -> Any: ...

    @abstractmethod
    def write(self, state: Any) -> None: ...

    @abstractmethod
    def seed(self, seed: int) -> None: ...


def access(generator: Any) -> Access:
    if is_a(generator, torch.Generator):
        return _Torch(generator)
    if is_a(generator, random.Random):
        return _Python(generator)
    return _NumPyTwister(generator) if type(source_of(generator)) is np.random.MT19937 else _NumPy(generator)


def source_of(generator: Any) -> Any:
    """Return the object that holds a generator's state: a NumPy generator's bit generator, or else the generator."""
    for kind, read in _BIT_GENERATOR_GETTERS:
        if issubclass(type(generator), kind):
            return read(generator)
    return generator


def create(kind: str) -> Any:
    """Return a new generator of an `Access.kind`, or None if that names a third party's bit generator."""
    if kind in ("torch", "python"):
        return torch.Generator() if kind == "torch" else random.Random(0)
    wrapper, _, name = kind.rpartition(" ")
    if name not in _BIT_GENERATORS:
        return None
    bits = getattr(np.random, name)(0)
    return {"Generator": np.random.Generator, "RandomState": np.random.RandomState}[wrapper](bits) if wrapper else bits


class _Torch(Access):
    kind = "torch"

    def read(self) -> bytes:
        state = torch.Generator.get_state(self.generator)
        return ctypes.string_at(state.data_ptr(), state.numel())

    def write(self, state: bytes) -> None:
        torch.Generator.set_state(self.generator, torch.frombuffer(bytearray(state), dtype=torch.uint8))

    def seed(self, seed: int) -> None:
        torch.Generator.manual_seed(self.generator, seed)


class _Python(Access):
    """The state is a pair: the Mersenne Twister's bytes, and the normal deviate that `gauss` has cached, if any."""

    kind = "python"

    def __init__(self, generator: random.Random) -> None:
        super().__init__(generator)
        self._memory = _python_memory(generator) if _PYTHON_LAYOUT_IS_KNOWN else None
        self._attributes: Any = passive.instance_dict(generator)

    def read(self) -> tuple[bytes, float | None]:
        reserve = self._attributes.get("gauss_next")
        if self._memory is None:
            return array.array("I", random.Random.getstate(self.generator)[1]).tobytes(), reserve
        memory = self._memory.tobytes()
        return memory[4:] + memory[:4], reserve

    def write(self, state: tuple[bytes, float | None]) -> None:
        words, reserve = state
        _check_twister(words)
        if self._memory is None:
            random.Random.setstate(self.generator, (random.Random.VERSION, tuple(array.array("I", words)), reserve))
        else:
            self._memory[:], self._attributes["gauss_next"] = words[-4:] + words[:-4], reserve

    def seed(self, seed: int) -> None:
        random.Random.seed(self.generator, seed)


class _NumPy(Access):
    def __init__(self, generator: Any) -> None:
        super().__init__(generator)
        self.bits, self._is_legacy = source_of(generator), is_a(generator, np.random.RandomState)
        wrapper = "RandomState " if self._is_legacy else "" if generator is self.bits else "Generator "
        self.kind = wrapper + passive.class_name(type(self.bits))
        # For a subclass of one of NumPy's bit generators this is NumPy's property, and otherwise the class's own.
        owners = (kind for kind in passive.mro(type(self.bits)) if passive.class_name(kind) in _BIT_GENERATORS)
        self._state_property = passive.class_attribute(next(owners, type(self.bits)), "state")

    def read(self) -> Any:
        if self._is_legacy:
            return _without_arrays(np.random.RandomState.get_state(self.generator, legacy=False))
        state = _without_arrays(self._state_property.__get__(self.bits))
        if type(seeds := _seed_sequence_of(self.bits)) is np.random.SeedSequence:
            state["spawned"] = seeds.n_children_spawned  # `spawn` changes only this.
        return state

    def write(self, state: Any) -> None:
        if self._is_legacy:
            np.random.RandomState.set_state(self.generator, state)
            return
        self._state_property.__set__(self.bits, state)
        seeds = _seed_sequence_of(self.bits)
        if type(seeds) is np.random.SeedSequence and state.get("spawned") not in (None, seeds.n_children_spawned):
            np.random.SeedSequence.__init__(seeds, **{**seeds.state, "n_children_spawned": state["spawned"]})

    def seed(self, seed: int) -> None:
        name, spawned = type(self.bits).__name__, {"spawned": seed % 2**31}  # The children of `spawn` follow too.
        if name not in ("PCG64", "PCG64DXSM"):
            _NumPy.write(self, type(self.bits)(seed).state | spawned)
            return
        digest = hashlib.sha256(b"%d" % seed).digest()  # A tenth of the time of a SeedSequence.
        numbers = {"state": int.from_bytes(digest[:16], "little"), "inc": int.from_bytes(digest[16:], "little") | 1}
        self.write({"bit_generator": name, "state": numbers, "has_uint32": 0, "uinteger": 0} | spawned)


class _NumPyTwister(_NumPy):
    """The state is a pair, like that of `_Python`.

    NumPy draws without the GIL, so its lock is needed. The lock is taken and released within one `map`, where no
    bytecode runs, so that neither a signal handler that saves a checkpoint nor another thread's fork finds it held.
    """

    def __init__(self, generator: Any) -> None:
        super().__init__(generator)
        self._lock = self.bits.lock
        self._words = _memory_at(self.bits.ctypes.state_address, _TWISTER_BYTES)
        self._reserve = memoryview(bytearray(_NO_RESERVE))
        self._is_raw = not self._is_legacy or _RESERVE_OFFSET is not None
        if self._is_legacy and _RESERVE_OFFSET is not None:
            self._reserve = _memory_at(id(generator) + _RESERVE_OFFSET, _RESERVE.size)
        self._reading = self._lock.acquire, self._words.tobytes, self._reserve.tobytes, self._lock.release

    def read(self) -> tuple[bytes, float | None]:
        _, words, reserve, _ = map(_call, self._reading)
        is_held, deviate = _RESERVE.unpack(reserve) if self._is_raw else self.generator.get_state()[3:]
        return words, (deviate if is_held else None)

    def write(self, state: tuple[bytes, float | None]) -> None:
        words, deviate = state
        _check_twister(words)
        if not self._is_raw:
            *key, position = array.array("I", words)
            self.generator.set_state(("MT19937", key, position, int(deviate is not None), deviate or 0.0))
            return
        reserve = _NO_RESERVE if deviate is None else _RESERVE.pack(1, deviate)
        write_words = partial(operator.setitem, self._words, slice(None), words)
        write_reserve = partial(operator.setitem, self._reserve, slice(None), reserve)
        list(map(_call, (self._lock.acquire, write_words, write_reserve, self._lock.release)))

    def seed(self, seed: int) -> None:
        words = hashlib.shake_128(b"%d" % seed).digest(4 * TWISTER_WORDS)
        self.write((words + TWISTER_WORDS.to_bytes(4, sys.byteorder), None))


def _without_arrays(state: Any) -> Any:
    if type(state) is dict:
        return {key: _without_arrays(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray | np.generic) else state


def _check_twister(words: bytes) -> None:
    if type(words) is not bytes or len(words) != _TWISTER_BYTES:
        raise ValueError(f"the state of a Mersenne Twister is {_TWISTER_BYTES} bytes")
    if int.from_bytes(words[-4:], sys.byteorder) > TWISTER_WORDS:
        raise ValueError("a Mersenne Twister has no such position")


def _memory_at(address: int, size_bytes: int) -> memoryview:
    return memoryview((ctypes.c_char * size_bytes).from_address(address)).cast("B")


def _python_memory(generator: random.Random) -> memoryview:
    """Return the generator's own memory, which holds the position and then the words."""
    return _memory_at(id(generator) + object.__basicsize__, _TWISTER_BYTES)


def _knows_python_layout() -> bool:
    if random.Random.__mro__[1].__basicsize__ < object.__basicsize__ + _TWISTER_BYTES:
        return False
    trial = random.Random(1)
    *words, position = trial.getstate()[1]
    return _python_memory(trial) == array.array("I", [position, *words]).tobytes()


def _find_reserve_offset() -> int | None:
    """Return the offset at which a `RandomState` keeps the second of a pair of normal deviates."""
    trial = np.random.RandomState(1)
    trial.standard_normal()
    memory = ctypes.string_at(id(trial), np.random.RandomState.__basicsize__)
    offset = memory.find(_RESERVE.pack(*trial.get_state()[3:]))  # type: ignore[index]
    return offset if offset > 0 else None


_PYTHON_LAYOUT_IS_KNOWN = _knows_python_layout()
_RESERVE_OFFSET = _find_reserve_offset()
