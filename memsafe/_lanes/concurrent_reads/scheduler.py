"""Runs samples on threads, and passes the turn at the generators from one to the next.

- Samples start in order, so the one whose turn it is never waits for a thread. If it has none, the main thread runs it.
- Only the main thread gives the turn, in `result`. A sample that has not had it has not drawn, so it can be dropped,
  or run again, at any time.
- The watch is on from before a sample starts on a thread until a comparison made with none running.
"""

import contextlib
import math
import os
import queue
import sys
import sysconfig
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from memsafe._lanes.concurrent_reads import hooks
from memsafe._lanes.concurrent_reads.threads import start_thread
from memsafe._lanes.concurrent_reads.watch import DrawOrderError, GeneratorWatch
from memsafe._lanes.concurrent_reads.width import WidthTuner
from memsafe._system.stopwatch import stopwatch

_EARLY_DRAWS_TO_REPORT = 8
_MIN_LATE_WAIT_SECONDS = 0.001
_STALL_SECONDS, _UNWIND_SECONDS = 0.5, 0.1
_FIRST_POLL_SECONDS, _LAST_POLL_SECONDS = 0.0005, 0.25  # Polling ends, so that a worker that hangs is idle.
_DEADLOCKS_TO_GIVE_UP = 3
_MAX_INTERRUPTIONS = 100


class _Interrupted(BaseException):
    """Unwinds a sample from its first draw. It passes `except Exception`, and the draw is not made."""


class Read:
    """One sample. Its fields belong to `ConcurrentReads`."""

    value: Any = None
    error: BaseException | None = None
    width = 0
    """The tuner's when it started."""
    seconds = 0.0
    thread_id: int | None = None
    is_done = has_turn = is_cancelled = False
    attempt: "_Attempt | None" = None

    def __init__(self, reads: "ConcurrentReads", call: Callable[[], Any]) -> None:
        self._reads, self.call = reads, call

    def result(self, poll: Callable[[], None] | None = None) -> Any:
        """On the main thread, once, in the order of submission. Raises the sample's error, or `DrawOrderError`.

        `poll` is called now and then while the sample runs on another thread, and may submit more.
        """
        return self._reads._collect(self, poll)


class _Attempt:
    """Listens to the draws of one run of a sample."""

    def __init__(self, watch: GeneratorWatch, wait_for_turn: Callable[["_Attempt"], None]) -> None:
        self._watch, self._wait_for_turn = watch, wait_for_turn
        self.wake = threading.Event()
        self.is_waiting, self.interruptions, self.line = False, 0, ""
        self.began = time.perf_counter()
        self.asked = self.resumed = self.resumed_cpu = 0.0

    def begin_draw(self, generator: Any) -> None:
        if not self.resumed:
            self.asked = time.perf_counter()
            self._wait_for_turn(self)
            self.resumed, self.resumed_cpu = time.perf_counter(), time.thread_time()
        self._watch.begin_draw(generator)

    def end_draw(self) -> None:
        self._watch.end_draw()

    def seconds(self) -> float:
        return time.perf_counter() - self.began - (self.resumed - self.asked)

    def read_after_drawing(self) -> bool:
        cpu_seconds = time.thread_time() - self.resumed_cpu
        waited_seconds = time.perf_counter() - self.resumed - cpu_seconds
        return waited_seconds > max(_MIN_LATE_WAIT_SECONDS, cpu_seconds, self.asked - self.began)


class ConcurrentReads:
    """For a worker's main thread, which alone may call it.

    While samples are outstanding, that thread must do its own drawing inside `drawing()`, and its seeding and
    rewinding inside `reseeding()`. Otherwise its moves cannot be told from a sample's unseen draw. Neither block may
    contain a `submit` or a `result`.
    """

    def __init__(self, dataset: object, width: int = 1, *, auto: bool = False) -> None:
        self.width = width
        """The most samples that may run at once. A change counts from the next `submit` or `result`."""
        self.early_draw: str | None = None
        """Where samples draw before they read, as `file:line`, which makes them wait for each other."""
        self._tuner = WidthTuner(time.perf_counter(), time.process_time()) if auto else None
        self._stopwatch = stopwatch() if auto else None
        self._watch = GeneratorWatch()
        self._hooks = hooks.DrawHooks(dataset, self._watch)
        self._is_rehearsed = False
        self._fault = ""
        self._early_draws = 0
        self._outstanding: deque[Read] = deque()
        self._changed = threading.Condition(threading.Lock())  # Guards the next three, and the flags of each `Read`.
        self._unstarted: deque[Read] = deque()
        self._running: set[Read] = set()
        self._turn_holder: int | None = None  # The thread for which the others wait, unless it is idle.
        self._threads, self._can_add_threads = 0, True
        self._started: list[threading.Thread] = []
        self._work: queue.SimpleQueue[Read | None] = queue.SimpleQueue()
        self._may_wait, self._closed = threading.Event(), threading.Event()
        self._may_wait.set()

    @property
    def useful_width(self) -> int:
        """How many samples run at once now, if as many are submitted."""
        width = min(self.width, self._tuner.width) if self._tuner else self.width
        return 1 if self._fault else max(1, width if self._can_add_threads else min(width, self._threads))

    @property
    def turn_holder(self) -> int | None:
        """The thread for which the others wait."""
        return self._turn_holder

    @property
    def can_bypass(self) -> bool:
        """With `auto`: samples are so quick that `submit` would slow them, and none needs to be timed for now."""
        return self._tuner is not None and time.perf_counter() < self._tuner.rests_until

    def submit(self, call: Callable[[], Any]) -> Read:
        read = Read(self, call)
        self._outstanding.append(read)
        self._unstarted.append(read)
        if self._is_rehearsed:
            self._start_reads()
        return read

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Around collation, or a sample that the main thread fetches itself. It ends with `check`."""
        if not self._watch.is_on:
            yield
            return
        self._turn_holder = threading.get_ident()
        try:
            with hooks.listening(self._watch):
                yield
        finally:
            self._turn_holder = None
            self.check()

    @contextlib.contextmanager
    def reseeding(self) -> Iterator[None]:
        """Around setting the generators' state, and nothing slow: a draw that is unseen meanwhile stays so."""
        self._watch.compare()
        try:
            yield
        finally:
            if self._watch.is_on:
                self._watch.start()

    def check(self) -> None:
        """Raises `DrawOrderError` unless all that has been read, drawn or captured so far is as it is in series."""
        is_quiet = not self._running
        self._watch.compare()
        if self._watch.is_on and not self._fault and (path := self._hooks.unwatched()):
            self._fault = f"a sample puts a new generator in `{path}`, which other samples share"
        if is_quiet:
            self._watch.stop()
        if self._watch.moved and not self._fault:
            self._fault = f"{self._watch.moved} is used in a way that cannot take turns"
        if self._fault:
            raise DrawOrderError(self._fault)

    def cancel(self) -> None:
        """Drop every outstanding sample. After a `DrawOrderError` this waits for them, since they may draw unseen."""
        with self._changed:
            self._unstarted.clear()
            while self._outstanding:
                read = self._outstanding.popleft()
                read.is_cancelled, read.value, read.error = True, None, None
                if attempt := read.attempt:
                    attempt.wake.set()
            if self._fault:
                self._changed.wait_for(lambda: not self._running)

    def close(self) -> None:
        self.cancel()
        self._closed.set()
        for _ in range(self._threads):
            self._work.put(None)
        self._threads, self._can_add_threads = 0, False
        deadline = time.monotonic() + _UNWIND_SECONDS
        for thread in self._started:
            thread.join(max(0, deadline - time.monotonic()))
        if not self._running:  # Otherwise the hooks stay, to stop the samples that are still reading.
            self._watch.stop()
            self._hooks.remove()

    def _collect(self, read: Read, poll: Callable[[], None] | None) -> Any:
        if not self._outstanding or self._outstanding[0] is not read:
            raise RuntimeError("results must be taken once each, in the order of submission, and not after cancel()")
        if self._fault:
            raise DrawOrderError(self._fault)
        if self._is_rehearsed:
            self._start_reads()
        if not read.is_done:
            self._finish(read, poll)
        self._outstanding.popleft()
        value, error, read.value, read.error = read.value, read.error, None, None
        if self._tuner and self._tuner.note(read.width, read.seconds, now := time.perf_counter()):
            self._tuner.decide(self.width, now, time.process_time())
        if self._watch.is_on:
            self.check()
        if error is None:
            return value
        try:
            raise error
        finally:
            del error  # Its traceback holds this frame.

    def _finish(self, read: Read, poll: Callable[[], None] | None) -> None:
        with self._changed:
            read.has_turn = True
            if attempt := read.attempt:
                attempt.wake.set()
            is_on_thread = read.is_done or read in self._running
            if not is_on_thread:
                self._unstarted.popleft()
        if is_on_thread:
            self._wait_for(read, poll)
            return
        read.width = self._tuner.width if self._tuner else 0
        if not self._is_rehearsed and self.useful_width > 1:
            self._rehearse(read)
        elif self._watch.is_on:
            self._turn_holder = threading.get_ident()
            self._attempt(read)
            self._turn_holder = None
        else:
            stop = self._stopwatch() if self._stopwatch else float
            try:
                read.value = read.call()
            except Exception as error:
                read.error = error
            read.seconds = stop()

    def _wait_for(self, read: Read, poll: Callable[[], None] | None) -> None:
        seconds = _FIRST_POLL_SECONDS if poll else math.inf
        while True:
            with self._changed:
                self._turn_holder = read.thread_id
                if self._changed.wait_for(lambda: read.is_done, seconds if seconds <= _LAST_POLL_SECONDS else None):
                    self._turn_holder = None
                    return
            if poll:
                poll()
            seconds *= 2

    def _rehearse(self, read: Read) -> None:
        """One sample runs alone. An unseen draw in it is sure to show, and what it makes lazily is made once."""
        self._hooks.install()
        self._watch.start()
        self._attempt(read)
        self._watch.compare()
        self._hooks.install()
        self._watch.start()
        self._is_rehearsed = True
        self._start_thread(self._break_deadlocks, "memsafe-read-watchdog")
        if self._tuner:  # All that took time which is no sample's.
            self._tuner.begin_trial(time.perf_counter(), time.process_time())

    def _start_reads(self) -> None:
        if (width := self.useful_width) == 1 or not self._unstarted or len(self._running) >= width:
            return
        wanted = min(width, len(self._running) + len(self._unstarted))
        while self._threads < wanted and self._can_add_threads:
            self._threads += self._start_thread(self._serve, f"memsafe-read-{self._threads}")
        if not self._watch.is_on:
            if self._hooks.unwatched():
                self._hooks.install()
            self._watch.start()
        with self._changed:
            self._hand_out()

    def _start_thread(self, target: Callable[[], None], name: str) -> bool:
        thread = start_thread(target, name)
        self._started += [thread] if thread else []
        self._can_add_threads = thread is not None
        return self._can_add_threads

    def _hand_out(self) -> None:
        width = self.useful_width
        while self._unstarted and width > 1 and len(self._running) < min(width, self._threads):
            read = self._unstarted.popleft()
            read.width = self._tuner.width if self._tuner else 0
            self._running.add(read)
            self._work.put(read)

    def _serve(self) -> None:
        while read := self._work.get():
            read.thread_id = threading.get_ident()
            if read.has_turn:
                self._turn_holder = read.thread_id
            while not read.is_cancelled and not self._attempt(read):
                self._may_wait.wait()
            self._retire(read)

    def _retire(self, read: Read) -> None:
        with self._changed:
            read.is_done, read.attempt = True, None
            self._running.discard(read)
            if not read.is_cancelled:
                self._hand_out()
            if read.has_turn or read.is_cancelled:
                self._changed.notify()

    def _attempt(self, read: Read) -> bool:
        """False if it was interrupted, in which case what it gave, perhaps from an `except:`, is no sample."""
        attempt = read.attempt = _Attempt(self._watch, lambda attempt: self._wait_for_turn(read, attempt))
        value = error = None
        try:
            with hooks.listening(attempt):
                value = read.call()
        except BaseException as raised:
            error = raised
        read.attempt = None
        if attempt.interruptions or read.is_cancelled:
            return False
        read.value, read.error, read.seconds = value, error, attempt.seconds()
        del error
        if attempt.resumed and self.early_draw is None:
            self._early_draws = self._early_draws + 1 if attempt.read_after_drawing() else 0
            if self._early_draws >= _EARLY_DRAWS_TO_REPORT:
                self.early_draw = attempt.line
        return True

    def _wait_for_turn(self, read: Read, attempt: _Attempt) -> None:
        while not attempt.interruptions and not read.is_cancelled:
            if read.has_turn:
                if self._early_draws == _EARLY_DRAWS_TO_REPORT - 1:
                    attempt.line = _users_line()
                return
            if not self._may_wait.is_set():
                attempt.line = _users_line()
                break
            attempt.is_waiting = True
            attempt.wake.wait()
            attempt.wake.clear()
            attempt.is_waiting = False
        attempt.interruptions += 1
        if attempt.interruptions > _MAX_INTERRUPTIONS:  # A bare `except:` in a loop. The thread is lost.
            self._abandon(read)
        raise _Interrupted

    def _abandon(self, read: Read) -> None:
        if not read.is_cancelled:
            self._fault = self._fault or f"the dataset catches every exception around its draw at {_users_line()}"
        with self._changed:
            self._threads -= 1
        self._retire(read)
        threading.Event().wait()

    def _break_deadlocks(self) -> None:
        """A sample may wait for its turn inside a lock that the sample with the turn needs.

        That looks like a slow read. To find out, unwind those that wait, and see if it moves at once.
        """
        stall_seconds, deadlocks, position = _STALL_SECONDS, 0, None
        while not self._closed.wait(stall_seconds):
            before, position = position, self._holder_position()
            with self._changed:
                waiting = [attempt for read in self._running if (attempt := read.attempt) and attempt.is_waiting]
            if position is None or position != before or not waiting:
                continue
            self._may_wait.clear()
            for attempt in waiting:
                attempt.wake.set()
            time.sleep(_UNWIND_SECONDS)
            if self._holder_position() == position:
                stall_seconds, deadlocks = 2 * stall_seconds, 0
            elif (deadlocks := deadlocks + 1) >= _DEADLOCKS_TO_GIVE_UP:
                line = next((attempt.line for attempt in waiting if attempt.line), "an unknown line")
                self._fault = self._fault or f"the draw at {line} is made inside a lock that other samples need"
            self._may_wait.set()

    def _holder_position(self) -> tuple[object, int] | None:
        frame = sys._current_frames().get(self._turn_holder or 0)
        return frame and (frame, frame.f_lasti)


def _users_line() -> str:
    """The innermost line of this stack that is not a library's. Failing that, the innermost that is not ours."""
    ours = os.path.dirname(__file__)
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    places = [f"{path}:{line}" for path, line in stack if not path.startswith(ours)]
    return next((place for place in places if not place.startswith(libraries)), places[0])
