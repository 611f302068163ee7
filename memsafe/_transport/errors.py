"""Carries an exception from a worker to the loop, where it is raised again in the same form as in stock."""

import pickle

import cloudpickle

from memsafe._base.classes import module_of
from memsafe._torch import torch_private


def wrap_error(where: str) -> bytes:
    """Return the exception that is being handled, pickled separately so that failing to load it breaks no message."""
    wrapper = torch_private.ExceptionWrapper(where=where)
    if issubclass(wrapper.exc_type, MemoryError) and module_of(wrapper.exc_type).startswith("numpy"):
        wrapper.exc_type = MemoryError  # NumPy's subclass cannot be constructed from a message.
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
