"""Tell a thread's listener before and after each use of a random generator. Other threads are not affected.

A use is anything that depends on a generator's state or changes it: a draw, but also seeding, copying, pickling,
spawning or reading the state. One rule covers these: every method and property of the generator classes is wrapped.
Because the classes are wrapped, it does not matter where a generator is kept.

Two kinds of draw do not go through a class. torch's operators are seen by a `TorchFunctionMode`. Methods that were
bound earlier, such as `random.random`, are bound again, and NumPy's are also seen at the lock that each draw takes.
"""

import contextlib
import ctypes
import functools
import gc
import random
import re
import sys
import tempfile
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from memsafe._inspection import generators, passive, reachable
from memsafe._inspection.dataset_generators import DatasetGenerators
from memsafe._inspection.reachable import Found, Slot
from memsafe._lanes.concurrent_reads.watch import GeneratorWatch

_PYTHON_METHODS = ("random", "getrandbits", "gauss", "seed", "getstate", "setstate")  # All the others call these.
_PRIVATE_METHODS = ("__reduce__", "__getstate__", "__setstate__", "_legacy_seeding")
_BOUND_IN_MODULES = frozenset({*_PYTHON_METHODS, "get_state", "set_state"})
# A mode sees only the outermost torch function, so this also names the functions that draw indirectly.
_TORCH_DRAWS = re.compile(
    "rand|dropout|normal(?!iz)|uniform|bernoulli|nomial(?!_)|poisson(?!_nll)|cauchy|exponential|geometric|standard_gamma"
    "|dirichlet|rrelu|gumbel|fractional|lowrank|lobpcg|attention|sdp|lstm|gru|rnn|orthogonal_|^sparse_$"
)
_NOT_SEARCHED = frozenset({*sys.stdlib_module_names, "torch", "numpy", "memsafe"}) - {"__main__"}
_is_bound_method = passive.exactly(types.MethodType, types.BuiltinMethodType)
_type_modified = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyType_Modified", ctypes.pythonapi))


class Listener(Protocol):
    def begin_draw(self, generator: Any) -> None: ...
    def end_draw(self) -> None: ...


class _ThisThread(threading.local):
    listener: Listener | None = None
    created: dict[int, object]
    """The generators and seed sequences that the running sample has made, by id. No other sample shares them."""


_this_thread = _ThisThread()


@contextlib.contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Report this thread's uses of generators to `listener`, except those of generators that it makes in the block."""
    previous, _this_thread.listener, _this_thread.created = _this_thread.listener, listener, {}
    try:
        with _TorchDraws():
            yield
    finally:
        _this_thread.listener, _this_thread.created = previous, {}


class DrawHooks:
    """Installs the hooks, and adds the global generators and the dataset's generators to `watch`."""

    def __init__(self, dataset: object, watch: GeneratorWatch) -> None:
        self._dataset, self._watch = dataset, watch
        self._held: DatasetGenerators | None = None
        self._undo = contextlib.ExitStack()

    def install(self) -> None:
        """Call this again to cover what has been imported or created since. No other thread may be drawing."""
        if self._held is None:
            self._wrap_classes()
            self._add("Python's random generator", vars(random)["_inst"])
            self._add("NumPy's random generator", np.random.mtrand._rand)
            self._add("torch's random generator", torch.default_generator)
        self._held = DatasetGenerators(self._dataset)
        for held in self._held.current():
            if held.access.generator not in self._watch:
                self._add(f"`{held.path}`", held.access.generator)
        for found in (*_module_globals(), *reachable.walk({"dataset": self._dataset})):
            if (method := _bound_again(found.value)) is not None:
                self._replace(found, method)

    def unwatched(self) -> str:
        """Return the path of a generator that the dataset has stored since `install`, or an empty string."""
        current = self._held.current() if self._held else ()
        return next((held.path for held in current if held.access.generator not in self._watch), "")

    def remove(self) -> None:
        self._undo.close()

    def _wrap_classes(self) -> None:
        numpy_classes = np.random.Generator, np.random.RandomState, np.random.BitGenerator
        for kind in (torch.Generator, *numpy_classes, *np.random.BitGenerator.__subclasses__()):
            for name, member in list(vars(kind).items()):
                if name.startswith("_") and name not in _PRIVATE_METHODS:
                    continue
                if hasattr(member, "__set__"):
                    self._set(kind, name, property(_reporting(member.__get__), _reporting(member.__set__)))
                elif callable(member) and not isinstance(member, type | staticmethod):
                    self._set(kind, name, _reporting(member))
        self._wrap_python_class(random.Random)
        self._set(np.random.SeedSequence, "spawn", _reporting(np.random.SeedSequence.spawn))
        # NumPy's constructors cannot be wrapped, but each of them calls `generate_state`.
        self._set(np.random.SeedSequence, "generate_state", _creating(np.random.SeedSequence.generate_state))
        self._set(random.Random, "__init__", _creating(random.Random.__init__))
        for script in (torch.ScriptFunction, torch.ScriptMethod):  # No mode sees into these, so any call may draw.
            self._undo.callback(setattr, script, "__call__", vars(script)["__call__"])
            script.__call__ = _reporting(script.__call__, torch.default_generator)  # type: ignore[method-assign]

    def _wrap_python_class(self, kind: type) -> None:
        for name in _PYTHON_METHODS:
            if not _is_wrapper(method := passive.class_attribute(kind, name)):
                self._set(kind, name, _reporting(method))

    def _set(self, kind: type, name: str, member: Any) -> None:
        self._undo.callback(_set_class_attribute, kind, name, vars(kind).get(name))
        _set_class_attribute(kind, name, member)

    def _add(self, name: str, generator: Any) -> None:
        self._watch.add(name, generator)
        if isinstance(generator, random.Random):
            self._wrap_python_class(type(generator))  # A subclass may have an algorithm of its own.
        elif isinstance(generator, np.random.RandomState | np.random.Generator):
            _set_numpy_lock(generator, _NumpyLock(generator))
            self._undo.callback(_set_numpy_lock, generator, None)

    def _replace(self, found: Found, value: Any) -> None:
        """Store `value` in place of what the walk found. Where that is impossible, the watch notices the draws."""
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


def _set_class_attribute(kind: type, name: str, member: Any) -> None:
    """Set a class's attribute, or delete it if `member` is None. `setattr` refuses a class that is written in C."""
    [members] = gc.get_referents(vars(kind))
    previous = members.pop(name) if member is None else members.get(name)
    if member is not None:
        members[name] = member
    _type_modified(kind)
    del previous  # The interpreter's caches may point to it until they have been cleared.


def _module_globals() -> Iterator[Found]:
    """Yield what `from random import random` and the like leave in libraries, which the walk does not enter."""
    for name in list(sys.modules):
        if name in ("random", "numpy.random") or name.partition(".")[0] not in _NOT_SEARCHED:
            members = passive.instance_dict(sys.modules.get(name)) or {}
            for key in dict.keys(members) & _BOUND_IN_MODULES:
                slot = Slot(members, key, True)
                yield Found(f"{name}.{key}", slot.get(), slot, None)


def _bound_again(value: Any) -> Any:
    """Return the wrapped form of a generator's bound method. None for any other value, or if it is wrapped already."""
    if not _is_bound_method(value) or not passive.is_a(value.__self__, generators.KINDS):
        return None
    wrapper = passive.class_attribute(type(value.__self__), getattr(value, "__name__", ""))
    if not _is_wrapper(wrapper):
        return None
    function = getattr(value, "__func__", None)
    # A Python function that the wrapper does not wrap is either the wrapper itself or a method of another class.
    is_other = type(function) is types.FunctionType and function is not vars(wrapper)["__wrapped__"]
    return None if is_other else types.MethodType(wrapper, value.__self__)


def _is_wrapper(method: Any) -> bool:
    return type(method) is types.FunctionType and method.__globals__ is globals()


def _reporting(method: Callable[..., Any], generator: Any = None) -> Callable[..., Any]:
    """Wrap a method so that each call is reported as a use of `generator`, or by default of the method's own object."""

    @functools.wraps(method)
    def wrapper(self: Any, /, *arguments: Any, **options: Any) -> Any:
        if _this_thread.listener is None or _needs_no_order(self):
            return method(self, *arguments, **options)
        _begin_draw(self if generator is None else generator)
        try:
            return method(self, *arguments, **options)
        finally:
            _end_draw()

    return wrapper


def _creating(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method whose call shows that the running sample is making a generator."""

    @functools.wraps(method)
    def wrapper(self: Any, /, *arguments: Any, **options: Any) -> Any:
        if _this_thread.listener is not None:
            _this_thread.created[id(self)] = self
        return method(self, *arguments, **options)

    return wrapper


def _needs_no_order(generator: Any) -> bool:
    """Return whether a generator is the running sample's own, or only names temporary files, as downloads often do."""
    created = _this_thread.created
    if passive.is_a(generator, random.Random):
        return id(generator) in created or generator is getattr(vars(tempfile).get("_name_sequence"), "_rng", None)
    if not created or not passive.is_a(bits := generators.source_of(generator), np.random.BitGenerator):
        return False
    if id(passive.attribute(bits, "_seed_seq")) in created:
        created[id(bits)] = bits  # A `RandomState` goes on to drop its seed sequence.
    return id(bits) in created


def _begin_draw(generator: Any) -> None:
    if listener := _this_thread.listener:
        _unreported(listener.begin_draw, generator)


def _end_draw() -> None:
    if listener := _this_thread.listener:
        _unreported(listener.end_draw)


def _unreported(call: Callable[..., None], *arguments: Any) -> None:
    """The listener reads generators' states itself, and must not be told of that."""
    listener, _this_thread.listener = _this_thread.listener, None
    try:
        call(*arguments)
    finally:
        _this_thread.listener = listener


class _NumpyLock:
    """Stands in for the lock that a NumPy generator takes around each draw."""

    def __init__(self, generator: Any) -> None:
        self._generator, self._lock = generator, generator._bit_generator.lock

    def __enter__(self) -> None:
        _begin_draw(self._generator)
        self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        _end_draw()


def _set_numpy_lock(generator: Any, lock: _NumpyLock | None) -> None:
    """Only the constructor sets the lock. It accepts any object with a capsule and a lock as a bit generator."""
    bits = generator._bit_generator
    substitute: Any = types.SimpleNamespace(capsule=bits.capsule, lock=lock or bits.lock)
    if isinstance(generator, np.random.Generator):
        np.random.Generator.__init__(generator, substitute)
        generator._bit_generator = bits  # type: ignore[attr-defined]
        return
    state = generator.get_state(legacy=False)  # The constructor drops the cached normal deviate.
    np.random.RandomState.__init__(generator, substitute)
    generator._bit_generator = bits
    generator.set_state(state)


@functools.cache
def is_torch_draw(function_name: str) -> bool:
    return bool(_TORCH_DRAWS.search(function_name))


class _TorchDraws(TorchFunctionMode):
    """Reports torch's random operators. It stays on after a sample's first draw, since the watch must hear of each."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (is_torch_draw(getattr(func, "__name__", "")) or "generator" in kwargs):
            return func(*args, **kwargs)
        given = (value for value in (*args, *kwargs.values()) if type(value) is torch.Generator)
        _begin_draw(next(given, torch.default_generator))
        try:
            return func(*args, **kwargs)
        finally:
            _end_draw()
