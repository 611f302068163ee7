"""Run samples on threads, and let them use the random generators in the order in which they were submitted.

One sample at a time has the *turn*, which is the right to use a generator. A sample runs freely until its first use,
which `hooks` reports, and then waits for the turn. `GeneratorWatch` notices a draw that no hook reported.

- Samples start in order, so the sample that has the turn never waits for a thread. If it has not started, the main
  thread runs it.
- Only the main thread gives out the turn, in `Read.result`. A sample that has not had the turn has not drawn, so it can
  be dropped or run again at any time.
- The watch is on from before any sample starts on a thread until after a comparison that was made with none running.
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

from memsafe._lanes import async_reads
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
    """Raised in a sample in place of its first draw, to abandon it. `except Exception` does not catch it."""


class Read:
    """A submitted sample, like a future. Only `ConcurrentReads` uses its fields."""

    value: Any = None
    error: BaseException | None = None
    width = 0
    """The tuner's width when the sample started."""
    seconds = 0.0
    thread_id: int | None = None
    is_done = has_turn = is_cancelled = False
    attempt: "_Attempt | None" = None

    def __init__(self, reads: "ConcurrentReads", call: Callable[[], Any], samples: int) -> None:
        self._reads, self.call, self.samples = reads, call, samples

    def result(self, poll: Callable[[], None] | None = None) -> Any:
        """Give the sample the turn, wait for it, and return its value. Raise its error, or `DrawOrderError`.

        Call this on the main thread, once for each sample, in the order of submission. `poll` is called now and then
        while the sample runs on another thread, and it may submit more samples.
        """
        return self._reads._collect(self, poll)


class _Attempt:
    """One run of a sample. It listens to the sample's draws, and makes the first one wait for the turn."""

    def __init__(self, watch: GeneratorWatch, wait_for_turn: Callable[["_Attempt"], None]) -> None:
        self._watch, self._wait_for_turn = watch, wait_for_turn
        self.wake = threading.Event()
        self.is_waiting, self.interruptions, self.line = False, 0, ""
        self.began = time.perf_counter()
        self.asked = self.resumed = self.resumed_cpu = 0.0

    def begin_draw(self, generator: Any) -> None:
        if not self.resumed:
            self.asked = time.perf_counter()
            with async_reads.releasing_loop():
                self._wait_for_turn(self)
            self.resumed, self.resumed_cpu = time.perf_counter(), time.thread_time()
        self._watch.begin_draw(generator)

    def end_draw(self) -> None:
        self._watch.end_draw()

    def seconds(self) -> float:
        """Return how long the sample has run, not counting its wait for the turn."""
        return time.perf_counter() - self.began - (self.resumed - self.asked)

    def read_after_drawing(self) -> bool:
        """Return whether the sample did most of its waiting after its first draw, where reads cannot overlap."""
        cpu_seconds = time.thread_time() - self.resumed_cpu
        waited_seconds = time.perf_counter() - self.resumed - cpu_seconds
        return waited_seconds > max(_MIN_LATE_WAIT_SECONDS, cpu_seconds, self.asked - self.began)


class ConcurrentReads:
    """Runs up to `width` samples at once. Only a worker's main thread may call it.

    While samples are outstanding, that thread must do its own drawing inside `drawing()`, and its seeding and
    rewinding inside `reseeding()`. Otherwise its changes would look like a sample's unreported draw. Neither block may
    contain a `submit` or a `result`.
    """

    def __init__(self, dataset: object, width: int = 1, *, auto: bool = False) -> None:
        self.width = width
        """The most samples that may run at once. A change takes effect at the next `submit` or `result`."""
        self.early_draw: str | None = None
        """The `file:line` at which samples draw before they read, if they do. That makes them wait for each other."""
        self._tuner = WidthTuner(time.perf_counter(), time.process_time()) if auto else None
        self._stopwatch = stopwatch() if auto else None
        self._watch = GeneratorWatch()
        self._hooks = hooks.DrawHooks(dataset, self._watch)
        self._has_run_first = False
        self.has_drawn = False
        """Whether any sample has been seen to use a generator."""
        self._failure = ""
        self._early_draws = 0
        self._outstanding: deque[Read] = deque()
        self._changed = threading.Condition(threading.Lock())  # Guards the next three, and the flags of each `Read`.
        self._unstarted: deque[Read] = deque()
        self._running: set[Read] = set()
        self._turn_holder: int | None = None
        self._threads, self._can_add_threads = 0, True
        self._started: list[threading.Thread] = []
        self._work: queue.SimpleQueue[Read | None] = queue.SimpleQueue()
        self._may_wait, self._closed = threading.Event(), threading.Event()
        self._may_wait.set()

    @property
    def useful_width(self) -> int:
        """The number of samples that would now run at once, if enough were submitted."""
        width = min(self.width, self._tuner.width) if self._tuner else self.width
        return 1 if self._failure else max(1, width if self._can_add_threads else min(width, self._threads))

    @property
    def blocking_thread(self) -> int | None:
        """The id of the thread that has the turn, and for which the others therefore wait."""
        return self._turn_holder

    @property
    def is_too_quick(self) -> bool:
        """Whether `auto` has found the samples so quick that, for now, the caller should read them directly."""
        return self._tuner is not None and time.perf_counter() < self._tuner.paused_until

    def start_wide(self, read_seconds: float, cpu_seconds: float) -> None:
        if self._tuner:
            self._tuner.start_wide(read_seconds, cpu_seconds, self.width, time.perf_counter(), time.process_time())

    def submit(self, call: Callable[[], Any], samples: int = 1) -> Read:
        """A call may read several `samples`, one after another, which then count as one in all but their timing."""
        read = Read(self, call, samples)
        self._outstanding.append(read)
        self._unstarted.append(read)
        if self._has_run_first:
            self._start_reads()
        return read

    @contextlib.contextmanager
    def drawing(self) -> Iterator[None]:
        """Let the main thread draw, as when it collates or reads a sample itself. The block ends with `check`."""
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
        """Let the main thread set the generators' states. Be quick: an unreported draw meanwhile goes unnoticed."""
        self._watch.compare()
        try:
            yield
        finally:
            if self._watch.is_on:
                self._watch.start()

    def check(self) -> None:
        """Raise `DrawOrderError` if the samples or the generators' states may differ from those of serial reading."""
        is_idle = not self._running
        self._watch.compare()
        if self._watch.is_on and not self._failure and (path := self._hooks.unwatched()):
            self._failure = f"a sample puts a new generator in `{path}`, which other samples share"
        if is_idle:
            self._watch.stop()
        if self._watch.moved and not self._failure:
            self._failure = f"{self._watch.moved} is used in a way that cannot take turns"
        if self._failure:
            raise DrawOrderError(self._failure)

    def cancel(self) -> None:
        """Drop every outstanding sample. After a `DrawOrderError` wait for them, since they may still draw."""
        with self._changed:
            self._unstarted.clear()
            while self._outstanding:
                read = self._outstanding.popleft()
                read.is_cancelled, read.value, read.error = True, None, None
                if attempt := read.attempt:
                    attempt.wake.set()
            if self._failure:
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
        if self._failure:
            raise DrawOrderError(self._failure)
        if self._has_run_first:
            self._start_reads()
        if not read.is_done:
            self._finish(read, poll)
        self._outstanding.popleft()
        value, error, read.value, read.error = read.value, read.error, None, None
        if self._tuner and self._tuner.note(read.width, read.seconds, now := time.perf_counter(), read.samples):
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
        if not self._has_run_first and self.useful_width > 1:
            self._run_first_alone(read)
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

    def _run_first_alone(self, read: Read) -> None:
        """Run the first sample alone, so that whatever it creates on first use is created once and gets its hooks."""
        self._hooks.install()
        self._watch.start()
        self._attempt(read)
        self._watch.compare()
        self._hooks.install()
        self._watch.start()
        self._has_run_first = True
        self._start_thread(self._break_deadlocks, "memsafe-read-watchdog")
        if self._tuner:  # Installing the hooks took time, which must not count against the samples.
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
            self._assign_to_threads()

    def _start_thread(self, target: Callable[[], None], name: str) -> bool:
        thread = start_thread(target, name)
        self._started += [thread] if thread else []
        self._can_add_threads = thread is not None
        return self._can_add_threads

    def _assign_to_threads(self) -> None:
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
            self._mark_done(read)

    def _mark_done(self, read: Read) -> None:
        with self._changed:
            read.is_done, read.attempt = True, None
            self._running.discard(read)
            if not read.is_cancelled:
                self._assign_to_threads()
            if read.has_turn or read.is_cancelled:
                self._changed.notify()

    def _attempt(self, read: Read) -> bool:
        """Run a sample once. If it was interrupted, return False and drop what it gave, perhaps from an `except:`."""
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
        self.has_drawn = True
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
        if attempt.interruptions > _MAX_INTERRUPTIONS:  # It retries in a loop with a bare `except:`.
            self._abandon(read)
        raise _Interrupted

    def _abandon(self, read: Read) -> None:
        """Block this thread for ever, because its sample can be neither interrupted nor allowed to draw."""
        if not read.is_cancelled:
            self._failure = self._failure or f"the dataset catches every exception around its draw at {_users_line()}"
        with self._changed:
            self._threads -= 1
        self._mark_done(read)
        threading.Event().wait()

    def _break_deadlocks(self) -> None:
        """Free a lock that a waiting sample holds and that the sample with the turn needs.

        Such a deadlock looks like a slow read. To tell them apart, interrupt the waiting samples and see whether the
        one with the turn then moves on at once. The interrupted samples are run again.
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
                self._failure = self._failure or f"the draw at {line} is made inside a lock that other samples need"
            self._may_wait.set()

    def _holder_position(self) -> tuple[object, int] | None:
        frame = sys._current_frames().get(self._turn_holder or 0)
        return frame and (frame, frame.f_lasti)


def _users_line() -> str:
    """Return the innermost line of this stack that is not a library's, or else the innermost that is not ours."""
    ours = os.path.dirname(__file__)
    libraries = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
    stack = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    places = [f"{path}:{line}" for path, line in stack if not path.startswith(ours)]
    return next((place for place in places if not place.startswith(libraries)), places[0])
