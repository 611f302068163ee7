"""Tells a thread's listener before and after each use of a random generator. Other threads are left alone.

Each library is hooked as low as it allows, so that it matters little by what name a draw is reached:
NumPy at the lock that every draw takes, Python at the methods that the others call, torch in a function mode.
"""

import contextlib
import functools
import random
import re
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from memsafe._inspection import reachable
from memsafe._inspection.held_generators import HeldGenerators
from memsafe._inspection.reachable import Found, Slot
from memsafe._lanes.concurrent_reads.watch import GeneratorWatch

_PYTHON_METHODS = ("random", "getrandbits", "gauss", "seed", "getstate", "setstate")
_NUMPY_FUNCTIONS = ("seed", "get_state", "set_state")
_TORCH_FUNCTIONS = ("manual_seed", "seed", "initial_seed", "get_rng_state", "set_rng_state")
# A mode does not see inside a function that it was shown, so this also names the functions that draw indirectly.
_TORCH_DRAWS = re.compile(
    "rand|dropout|normal(?!iz)|uniform|bernoulli|nomial(?!_)|poisson(?!_nll)|cauchy|exponential|geometric|standard_gamma"
    "|dirichlet|rrelu|gumbel|fractional|lowrank|lobpcg|attention|sdp|lstm|gru|rnn|orthogonal_|^sparse_$"
)
_NOT_SEARCHED = frozenset({*sys.stdlib_module_names, "torch", "numpy", "memsafe"}) - {"__main__"}


class Listener(Protocol):
    def begin_draw(self, generator: Any) -> None: ...
    def end_draw(self) -> None: ...


class _ThisThread(threading.local):
    listener: Listener | None = None


_this_thread = _ThisThread()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    previous, _this_thread.listener = _this_thread.listener, listener
    try:
        with _TorchDraws():
            yield
    finally:
        _this_thread.listener = previous


class DrawHooks:
    """Hooks the global generators and those that a dataset holds, and puts them under `watch`."""

    def __init__(self, dataset: object, watch: GeneratorWatch) -> None:
        self._dataset, self._watch = dataset, watch
        self._held: HeldGenerators | None = None
        self._replacements: dict[object, Callable[..., Any]] = {}
        self._undo = contextlib.ExitStack()

    def install(self) -> None:
        """Call it again to take in what has been imported or made since. No other thread may be drawing."""
        if self._held is None:
            self._hook_globals()
        self._held = HeldGenerators(self._dataset)
        for held in self._held.current():
            if held.access.generator not in self._watch:
                self._hook(f"`{held.path}`", held.access.generator)
        for found in (*_module_globals(), *reachable.walk({"dataset": self._dataset})):
            hook = self._replacements.get(_identity(found.value))
            if hook is not None and hook is not found.value:
                self._replace(found, hook)

    def unhooked(self) -> str:
        """The path of a generator that the dataset has made since, if any."""
        current = self._held.current() if self._held else ()
        return next((held.path for held in current if held.access.generator not in self._watch), "")

    def remove(self) -> None:
        self._undo.close()

    def _hook_globals(self) -> None:
        python, numpy = vars(random)["_inst"], np.random.mtrand._rand
        self._hook("Python's random generator", python)
        self._hook("NumPy's random generator", numpy)
        self._hook("torch's random generator", torch.default_generator)
        for module, names, generator in (
            (np.random, _NUMPY_FUNCTIONS, numpy),
            (torch.random, _TORCH_FUNCTIONS, torch.default_generator),
            (torch, _TORCH_FUNCTIONS, torch.default_generator),  # Importing Dynamo wraps some of these.
        ):
            for function in (getattr(module, name) for name in names):
                self._replacements[_identity(function)] = _Hook(function, generator)
        for kind in (torch.ScriptFunction, torch.ScriptMethod):  # No mode sees into TorchScript, so any call may draw.
            self._undo.callback(setattr, kind, "__call__", vars(kind)["__call__"])
            kind.__call__ = functools.partialmethod(_Hook(kind.__call__, torch.default_generator))  # type: ignore[method-assign,assignment]

    def _hook(self, name: str, generator: Any) -> None:
        self._watch.add(name, generator)
        if isinstance(generator, random.Random):
            for method_name in _PYTHON_METHODS:
                method = getattr(generator, method_name)
                hook: Callable[..., Any] = _Hook(method, generator)
                if generator is not vars(random)["_inst"]:  # It may be held through this method's `__self__` alone.
                    hook = types.MethodType(_Hook(getattr(type(generator), method_name), generator), generator)
                vars(generator)[method_name] = self._replacements[_identity(method)] = hook
                self._undo.callback(vars(generator).pop, method_name, None)
        elif isinstance(generator, np.random.RandomState | np.random.Generator):
            _set_numpy_lock(generator, _NumpyLock(generator))
            self._undo.callback(_set_numpy_lock, generator, None)

    def _replace(self, found: Found, value: Any) -> None:
        """What cannot be replaced is left to the watch."""
        if (slot := found.slot) is None:
            return
        owner, key, _ = slot
        if type(owner) is tuple and found.parent and found.parent.slot:  # Such as a function's defaults.
            if type(items := found.parent.slot.get()) is tuple:
                self._replace(found.parent, (*items[:key], value, *items[key + 1 :]))
        elif type(owner) is functools.partial and key == "func":
            rest = owner.args, owner.keywords, vars(owner)
            self._undo.callback(owner.__setstate__, (owner.func, *rest))  # type: ignore[attr-defined]
            owner.__setstate__((value, *rest))  # type: ignore[attr-defined]
        else:
            original = slot.get()
            if slot.put(value):
                self._undo.callback(lambda: slot.get() is value and slot.put(original))


def _module_globals() -> Iterator[Found]:
    """The functions' homes, and what `from random import random` leaves in a library, where the walk does not go."""
    homes = ("random", "numpy.random", "torch", "torch.random")
    for name in list(sys.modules):
        is_searched = name in homes or name.partition(".")[0] not in _NOT_SEARCHED
        if is_searched and issubclass(type(module := sys.modules.get(name)), types.ModuleType):
            members = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
            for key in members.keys() & {*_PYTHON_METHODS, *_NUMPY_FUNCTIONS, *_TORCH_FUNCTIONS}:
                yield Found(f"{name}.{key}", members[key], Slot(members, key, True), None)


def _identity(value: Any) -> object:
    """Each look-up of a method makes a new object."""
    if type(value) in (types.MethodType, types.BuiltinMethodType):
        return id(value.__self__), getattr(value, "__name__", "")
    return id(value)


class _Hook:
    def __init__(self, function: Callable[..., Any], generator: Any) -> None:
        self._function, self._generator = function, generator
        self.__name__ = getattr(function, "__name__", "")

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if (listener := _this_thread.listener) is None:
            return self._function(*arguments, **options)
        listener.begin_draw(self._generator)
        try:
            return self._function(*arguments, **options)
        finally:
            listener.end_draw()

    def __deepcopy__(self, _: object) -> "_Hook":
        return self  # As for a function.


class _NumpyLock:
    def __init__(self, generator: Any) -> None:
        self._generator, self._lock = generator, generator._bit_generator.lock

    def __enter__(self) -> None:
        if listener := _this_thread.listener:
            listener.begin_draw(self._generator)
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        if listener := _this_thread.listener:
            listener.end_draw()


def _set_numpy_lock(generator: Any, lock: _NumpyLock | None) -> None:
    """The constructor is the only way in. It takes anything with a capsule and a lock for a bit generator."""
    bits = generator._bit_generator
    stand_in: Any = types.SimpleNamespace(capsule=bits.capsule, lock=lock or bits.lock)
    if isinstance(generator, np.random.Generator):
        np.random.Generator.__init__(generator, stand_in)
        generator._bit_generator = bits  # type: ignore[attr-defined]
        return
    state = generator.get_state(legacy=False)  # The constructor drops the normal deviate in reserve.
    np.random.RandomState.__init__(generator, stand_in)
    generator._bit_generator = bits
    generator.set_state(state)


@functools.cache
def is_torch_draw(function_name: str) -> bool:
    return bool(_TORCH_DRAWS.search(function_name))


class _TorchDraws(TorchFunctionMode):
    """It stays on once the sample has the turn: the watch must be told of every draw to know an unseen one."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        listener = _this_thread.listener
        if listener is None or not (is_torch_draw(getattr(func, "__name__", "")) or "generator" in kwargs):
            return func(*args, **kwargs)
        given = (value for value in (*args, *kwargs.values()) if type(value) is torch.Generator)
        listener.begin_draw(next(given, torch.default_generator))
        try:
            return func(*args, **kwargs)
        finally:
            listener.end_draw()
