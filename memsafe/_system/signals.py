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
from typing import Any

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
        self._replaced: dict[int, tuple[Any, Any]] = {}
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
            for number in self._handled:
                if number not in self._replaced:
                    self._replaced[number] = _signal.getsignal(number), _native_action(number)
                    _set_handler(number, self._on_signal, self._replaced[number][1])
            self._is_deferring = True

    def end(self) -> None:
        """Put the handlers back, and run those whose signals have come."""
        if self._replaced:
            self._put_back()
        while self._pending:
            number = next(iter(self._pending))
            frame, handler = self._pending.pop(number), _signal.getsignal(number)
            if callable(handler):
                try:
                    handler(number, frame)
                except BaseException as error:
                    self.raised_id = id(error)
                    self.end()
                    raise

    def run_pending(self) -> None:
        if self._pending:
            self.end()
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
        self._put_back()

    def _put_back(self) -> None:
        for number, (handler, action) in list(self._replaced.items()):
            if _signal.getsignal(number) == self._on_signal:  # Otherwise the program has just set another.
                _set_handler(number, handler, action)
            del self._replaced[number]
        self._is_deferring = False

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self._pending:
            self._pending_since = time.monotonic()
        if self._is_deferring and time.monotonic() - self._pending_since < _MAX_DELAY_SECONDS:
            self._pending[number] = frame
        else:
            self._replaced[number][0](number, frame)


def _native_action(number: int) -> Any:
    action = ctypes.create_string_buffer(_SIGACTION_BYTES)
    return action if _libc and not _libc.sigaction(number, None, action) else None


def _set_handler(number: int, handler: Any, action: Any) -> None:
    """Python would also reset the flags, and drop a native handler that a library has put in front of its own."""
    _signal.signal(number, handler)
    if _libc and action is not None:
        _libc.sigaction(number, action, None)
