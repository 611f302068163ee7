"""The context manager: a session on a thread of its own, kept from ever disturbing the loop."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from memsafe._base.notices import MemsafeWarning, logger
from memsafe._base.text import Tabular
from memsafe._tools.monitor import log as logs
from memsafe._tools.monitor.report import Report
from memsafe._tools.monitor.samples import Sample
from memsafe._tools.monitor.sections import Sections
from memsafe._tools.monitor.session import Session, Settings, checked_interval, checked_percent
from memsafe._tools.monitor.subjects import ThisProcess


class Monitor(Tabular):
    """Watches this process, its workers and the GPUs, and says what holds the loop back or threatens it.

        with memsafe.Monitor() as monitor:
            train()
        print(monitor)

    Args:
        interval_seconds: The pause between samples. By default it is chosen to keep the cost under 1%.
        alarm_percent: How full the binding memory limit must be to set off the alarm.
        on_alarm: Called with the sample, on the monitor's thread, in place of the warning.
        log: A new file to write JSON Lines to. `Monitor.read` opens it again, even after a kill.
    """

    __module__ = "memsafe"

    def __init__(
        self,
        *,
        interval_seconds: float | None = None,
        alarm_percent: float = 80,
        on_alarm: Callable[[Sample], object] | None = None,
        log: str | os.PathLike[str] | None = None,
    ) -> None:
        if on_alarm is not None and not callable(on_alarm):
            raise TypeError(f"on_alarm must be a function that takes a sample, not {on_alarm!r}")
        if log is not None and not isinstance(log, str | os.PathLike):
            raise TypeError(f"log must be the path of a new file, not {log!r}")
        if interval_seconds is not None:
            interval_seconds = checked_interval(interval_seconds, "interval_seconds")
        alarm_percent = checked_percent(alarm_percent, "alarm_percent")
        self._settings = Settings(interval_seconds=interval_seconds, alarm_percent=alarm_percent, log_path=log)
        self._on_alarm = on_alarm
        self._run: _Run | None = None

    def __enter__(self) -> "Monitor":
        return self.start()

    def __exit__(self, *_exception: object) -> None:
        self.stop()

    def start(self) -> "Monitor":
        """Begin to watch the calling thread's loop. With `stop`, this can span the cells of a notebook."""
        if self._run and self._run.active:
            raise RuntimeError("this Monitor is already running. Stop it first, or make another")
        self._run = _Run(self._settings, self._on_alarm)
        self._run.start()
        return self

    def stop(self) -> None:
        if self._run:
            self._run.stop()

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Time a block, with CUDA events if CUDA is in use. It does nothing in a worker, or while stopped."""
        if self._run and self._run.active:
            with self._run.sections.timed(str(name)):
                yield
        else:
            yield

    @property
    def latest(self) -> Sample:
        return self._session().latest

    @property
    def report(self) -> Report:
        """The verdict and its figures, so far or at the end."""
        return self._session().report()

    @staticmethod
    def read(log: str | os.PathLike[str]) -> Report:
        """The report of a saved log."""
        return logs.read(log)

    def __reduce__(self) -> tuple[type["Monitor"], tuple[()]]:
        """A dataset or a model that holds a monitor can still be sent to a worker or copied. Its copy is idle."""
        return Monitor, ()

    def _session(self) -> Session:
        if self._run is None:
            raise RuntimeError("this Monitor has not started. Use it in a `with` statement, or call start()")
        return self._run.session

    def _rows(self) -> Sequence[tuple[str, str]]:
        return self.report._rows() if self._run else [("monitor", "not started")]


class _Run:
    """Belongs to the process that made it. In a forked child it is inactive, and touches no lock, log or GPU."""

    def __init__(self, settings: Settings, on_alarm: Callable[[Sample], object] | None) -> None:
        self._pid, self._on_alarm, self._place = os.getpid(), on_alarm, _users_line()
        self._stopping, self._failed = threading.Event(), False
        self._thread = threading.Thread(target=self._watch, name="memsafe-monitor", daemon=True)
        self.sections = Sections()
        self.session = Session(ThisProcess(self.sections), settings, self._warn)

    @property
    def active(self) -> bool:
        return self._pid == os.getpid() and not self._stopping.is_set()

    def start(self) -> None:
        try:
            self._thread.start()
        except RuntimeError:
            self._warn("the monitor has no room for a thread, so it will sample only the start and the end.")

    def stop(self) -> None:
        if self._pid != os.getpid():
            return
        if threading.current_thread() is self._thread:  # From `on_alarm`.
            self._stopping.set()
            return
        was_active = self.active
        try:
            self._guarded(lambda: self.sections.settle(wait=True))
        finally:
            self._stopping.set()
        if self._thread.ident is not None:
            self._thread.join()
        elif was_active:
            self._finish()

    def _watch(self) -> None:
        self._guarded(self._sound_alarm)
        while not self._stopping.is_set():
            self._guarded(self._take_turn)
        self._finish()

    def _take_turn(self) -> None:
        if self.session.rest(self._stopping.wait):
            self.session.sample()
            self._sound_alarm()

    def _finish(self) -> None:
        for step in (self.session.sample, self._sound_alarm, self.session.close):
            self._guarded(step)

    def _sound_alarm(self) -> None:
        if (message := self.session.alarm()) is None:
            return
        if self._on_alarm is None:
            self._warn(message)
            return
        try:
            self._on_alarm(self.session.latest)
        except BaseException as error:  # Even `sys.exit()`, which would end only this thread.
            self._warn(f"on_alarm raised {error!r}, and the loop goes on. The alarm was that {message}")

    def _guarded(self, step: Callable[[], object]) -> None:
        """Near a limit the monitor's own allocations can fail too, and it should be there when they work again."""
        try:
            step()
        except Exception as error:
            if not self._failed:
                self._failed = True
                with suppress(MemoryError):
                    self._warn(f"the monitor missed a reading, and goes on: {error!r}")
            self._stopping.wait(0.05)

    def _warn(self, message: str) -> None:
        try:
            warnings.warn_explicit(message, MemsafeWarning, *self._place)
        except Exception:  # Warnings have been made errors.
            logger.warning(message)


def _users_line() -> tuple[str, int]:
    """Where the monitor was started. Its own thread has no line of the user's to point at."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in (__name__, "contextlib"):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno
