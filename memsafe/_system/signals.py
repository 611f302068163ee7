"""Holds back the program's signal handlers while the loop's thread is in code that an exception must not cut short.

Python runs a handler between any two bytecodes of the main thread. One that raised in the middle of the pool's
bookkeeping would cost the workers and their state. So the handlers wait, and run where the pool is consistent.
"""

import _signal  # type: ignore[import-not-found]  # `signal` makes an enum of each value, at twenty times the cost.
import ctypes
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from memsafe._system import forks

_NUMBERS = sorted(map(int, signal.valid_signals()))
_MAX_DELAY_SECONDS = 10.0  # Past this the pool itself is stuck, and the next signal goes through.
_SIGACTION_BYTES = 256
_libc = None if sys.platform == "win32" else ctypes.PyDLL(None)


def has_alarm() -> bool:
    return sys.platform != "win32" and bool(signal.getitimer(signal.ITIMER_REAL)[0])


class DeferredHandlers:
    """Python's own handler of Ctrl-C is left in place, so nothing is changed in a program that has set none."""

    def __init__(self) -> None:
        self._last_seen: list[Any] = []
        self._handled: list[int] = []
        self._replaced: dict[int, _Deferring] = {}
        self._pending: dict[int, FrameType | None] = {}
        self._pending_since = 0.0
        self._is_deferring = False
        self.raised_id = 0
        """Identifies the last exception that a deferred handler raised, without keeping its frames alive."""
        forks.abandon_in_children(self)

    def begin(self) -> None:
        if (handlers := list(map(_signal.getsignal, _NUMBERS))) != self._last_seen:
            self._last_seen = handlers
            pairs = zip(_NUMBERS, handlers, strict=True)
            self._handled = [
                number for number, each in pairs if callable(each) and each is not signal.default_int_handler
            ]
        if self._handled and threading.current_thread() is threading.main_thread():
            try:
                self._is_deferring = True
                for number in self._handled:
                    if (handler := _signal.getsignal(number)) is not self._replaced.get(number):
                        wrapper = self._replaced[number] = _Deferring(self, handler, _native_action(number))
                        _set_handler(number, wrapper, wrapper.action)
            except BaseException:  # From a handler that has not been replaced yet.
                self.end()
                raise

    def end(self) -> None:
        """Put the handlers back, and run those whose signals have come."""
        try:
            if self._replaced:
                self._put_back()
            self._is_deferring = False
            while self._pending:
                number = next(iter(self._pending))
                frame, handler = self._pending.pop(number), _signal.getsignal(number)
                if callable(handler):
                    handler(number, frame)
        except BaseException as error:  # A handler may raise as soon as it is back.
            self.raised_id = id(error)
            self.end()
            raise

    def run_pending(self) -> None:
        if self._pending:
            try:
                self.end()
            finally:
                self.begin()

    def undeferred(self, call: Callable[[], Any]) -> Any:
        """Run the user's code, which a signal must be able to interrupt."""
        was_deferring, self._is_deferring = self._is_deferring, False
        try:
            return call()
        finally:
            self._is_deferring = was_deferring

    def abandon(self) -> None:
        self._pending.clear()
        self.end()

    def _put_back(self) -> None:
        for number, wrapper in list(self._replaced.items()):
            if _signal.getsignal(number) is wrapper:  # Otherwise the program has just set another.
                _set_handler(number, wrapper.handler, wrapper.action)
        self._replaced.clear()

    def defers(self, number: int, frame: FrameType | None) -> bool:
        """Return whether a signal that has just come is kept for later."""
        if not self._pending:
            self._pending_since = time.monotonic()
        if is_kept := self._is_deferring and time.monotonic() - self._pending_since < _MAX_DELAY_SECONDS:
            self._pending[number] = frame
        return is_kept


class _Deferring(NamedTuple):
    """Stands in for one handler. It still works later, if a sampler has chained a handler of its own onto it."""

    owner: DeferredHandlers
    handler: Any
    action: Any

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not self.owner.defers(number, frame):
            self.handler(number, frame)


def _native_action(number: int) -> Any:
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    return action if _libc and not _libc.sigaction(number, None, action) else None


def _set_handler(number: int, handler: Any, action: Any) -> None:
    """Python would also reset the flags, and drop a native handler that a library has put in front of its own."""
    try:
        _signal.signal(number, handler)
    finally:
        if _libc and action is not None:
            _libc.sigaction(number, action, None)
