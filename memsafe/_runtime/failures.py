"""Tells a worker's failures apart, and puts them into words."""

import contextlib
import pickle
import reprlib
import signal
from typing import Any

import cloudpickle

from memsafe._base.notices import MemoryLimitError, attach, is_explained
from memsafe._parity import torch_private
from memsafe._system import describe, memory_limits, remedy
from memsafe._system.limits import binding
from memsafe._system.processes import describe_exit
from memsafe._tools.explainer import explain

_SIGKILL = getattr(signal, "SIGKILL", signal.SIGTERM)
# A kill often comes from outside and says little about the batch. A crash usually comes again.
_ATTEMPTS_IF_KILLED, _ATTEMPTS_OTHERWISE = 8, 3
# These are not about memory, and the engine's own messages for them already give the fix.
_KINDS_NOT_EXPLAINED = ("not_memory", "missing_main_guard", "unpicklable", "worker_timeout", "worker_exited")
KEPT_WORKERS = "With an iterable dataset or exact=True, workers are never replaced or merged: the rows could change."


def wrap_error(where: str) -> bytes:
    """The exception being handled, in the form that stock raises again, pickled so that opening it can fail safely."""
    wrapper = torch_private.ExceptionWrapper(where=where)
    if issubclass(wrapper.exc_type, MemoryError) and wrapper.exc_type.__module__.startswith("numpy"):
        wrapper.exc_type = MemoryError  # NumPy's subclass cannot be made from a message.
    try:
        return pickle.dumps(wrapper)
    except (pickle.PicklingError, AttributeError):  # A class defined in a function or a notebook.
        return bytes(cloudpickle.dumps(wrapper))


def unwrap_error(wrapped: bytes, advice: str = "") -> Exception:
    try:
        wrapper = pickle.loads(wrapped)
        wrapper.exc_msg += advice
        wrapper.reraise()
    except Exception as error:
        error.__context__ = None
        return error.with_traceback(None)
    raise AssertionError("reraise() did not raise")


def was_killed(exit_code: int | None) -> bool:
    return exit_code == -_SIGKILL


def max_attempts(exit_code: int | None) -> int:
    return _ATTEMPTS_IF_KILLED if was_killed(exit_code) else _ATTEMPTS_OTHERWISE


def memory_state() -> str:
    state = describe(binding(memory_limits()))
    return f"{state[0].upper()}{state[1:]}"


def memory_advice() -> str:
    return f"{memory_state()} now. Use a smaller batch_size or smaller samples, or {remedy(binding(memory_limits()))}."


def attach_explanation(error: Exception) -> None:
    """Add the cause and the fixes to a memory error on its way to the loop. Its type stays as it is."""
    if isinstance(error, MemoryLimitError | Warning) or is_explained(error):
        return
    with contextlib.suppress(MemoryError, OSError):  # What ran out for the loader may run out for this too.
        explanation = explain(error)
        if explanation.kind not in _KINDS_NOT_EXPLAINED:
            attach(error, str(explanation))


def death(pid: int | None, exit_code: int | None) -> str:
    return f"DataLoader worker (pid {pid}) {describe_exit(exit_code)}"


def likely_cause(exit_code: int | None) -> str:
    if was_killed(exit_code):
        return f"That signal usually means that memory ran out. {memory_advice()}"
    return (
        "That is usually a crash in native code that the dataset calls: num_workers=0 with `python -X faulthandler` "
        f"shows where. If memory is the cause: {memory_advice()}"
    )


def show_indices(indices: Any) -> str:
    printer = reprlib.Repr()
    printer.maxlist = printer.maxtuple = 1024
    return printer.repr(indices)
