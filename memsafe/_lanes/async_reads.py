"""Awaits the samples of an `async def __getitem__`, all on one event loop for each process.

A draw of a random number must wait for the samples before it, and a coroutine cannot be suspended inside a plain call.
So each sample has a thread, as for any concurrent read, and its task lends that thread the loop for one step at a time.
The loop stands still meanwhile, so the dataset sees ordinary asyncio: one task runs at a time. A sample that has to
wait for its turn gives the loop back, in `releasing_loop`.
"""

import asyncio
import contextlib
import functools
import inspect
import os
import queue
import threading
import types
from collections.abc import Coroutine, Generator, Iterator
from typing import Any

_PAUSED, _DONE = object(), object()
_AWAITING_NAMES = frozenset({"asyncio", "run_until_complete", "run_coroutine_threadsafe"})


class _ThisThread(threading.local):
    read: "_Read | None" = None


_this_thread = _ThisThread()


def awaited(value: Any) -> Any:
    """Return the result of a coroutine, and any other value as it is."""
    return _Read(event_loop(os.getpid())).run(value) if type(value) is types.CoroutineType else value


def awaited_samples(samples: Any) -> Any:
    """The same for what `__getitems__` returns. That of a `Subset` gives a list of the inner dataset's coroutines."""
    samples = awaited(samples)
    if type(samples) is not list or types.CoroutineType not in map(type, samples):
        return samples
    try:
        return [awaited(each) for each in samples]
    finally:
        for each in samples:
            if type(each) is types.CoroutineType:
                each.close()


def awaits_by_itself(collate_fn: Any) -> bool:
    """Return whether `collate_fn` takes coroutines and awaits them, which is how stock is made to read such data."""
    while type(collate_fn) is functools.partial:
        collate_fn = collate_fn.func
    function = collate_fn if inspect.isroutine(collate_fn) else inspect.getattr_static(collate_fn, "__call__", None)
    names = getattr(getattr(function, "__code__", None), "co_names", ())
    return inspect.iscoroutinefunction(function) or not _AWAITING_NAMES.isdisjoint(names)


def releasing_loop() -> contextlib.AbstractContextManager[None]:
    """Let the other samples' coroutines run while this thread blocks. For a plain sample it does nothing."""
    return _this_thread.read.paused() if _this_thread.read else contextlib.nullcontext()


@functools.cache
def event_loop(pid: int) -> asyncio.AbstractEventLoop:
    """It lasts as long as the process, since a client that the dataset opens belongs to the loop that was running."""
    loop = asyncio.new_event_loop()
    loop.set_debug(False)  # Debug mode refuses calls from the samples' threads.
    threading.Thread(target=loop.run_forever, name="memsafe-event-loop", daemon=True).start()
    return loop


class _Read:
    """One sample's coroutine. Its thread and the loop's thread run in turn, never together."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._to_sample: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()
        self._to_loop: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._may_resume = asyncio.Event()
        self._task: Any = None

    def run(self, coroutine: Coroutine[Any, Any, Any]) -> Any:
        outer, _this_thread.read = _this_thread.read, self
        try:
            self._loop.call_soon_threadsafe(self._start)
            while True:
                thrown = self._wait_for_loop()
                with self._as_task():
                    future = coroutine.send(None) if thrown is None else coroutine.throw(thrown)
                self._to_loop.put(future)
        except StopIteration as stop:
            return stop.value
        except BaseException:
            with contextlib.suppress(RuntimeError):
                coroutine.close()  # Ctrl-C may have left it suspended.
            self._loop.call_soon_threadsafe(lambda: self._task.cancel())
            raise
        finally:
            _this_thread.read = outer
            self._to_loop.put(_DONE)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        self._to_loop.put(_PAUSED)
        try:
            yield
        finally:
            self._loop.call_soon_threadsafe(self._may_resume.set)
            self._wait_for_loop()

    def _wait_for_loop(self) -> BaseException | None:
        """Each wait has a frame of its own, by which the scheduler sees that the sample is advancing."""
        return self._to_sample.get()

    @contextlib.contextmanager
    def _as_task(self) -> Iterator[None]:
        """Make this thread see the loop and the task. It may have a running loop of its own, as in a notebook."""
        own_loop = asyncio._get_running_loop()
        asyncio._set_running_loop(self._loop)
        try:
            if asyncio.current_task() is self._task:
                yield
                return
            # From Python 3.14 the current task is kept for each thread, and not for each loop.
            own_task = asyncio.current_task()
            if own_task:
                asyncio._leave_task(self._loop, own_task)
            asyncio._enter_task(self._loop, self._task)
            try:
                yield
            finally:
                asyncio._leave_task(self._loop, self._task)
                if own_task:
                    asyncio._enter_task(self._loop, own_task)
        finally:
            asyncio._set_running_loop(own_loop)

    def _start(self) -> None:
        async def drive() -> None:
            await self._steps()

        self._task = self._loop.create_task(drive())

    @types.coroutine
    def _steps(self) -> Generator[Any, None, None]:
        """On the loop's thread: have the sample take a step, and wait for whatever it then awaits."""
        thrown: BaseException | None = None
        while True:
            self._to_sample.put(thrown)
            thrown, reply = None, self._to_loop.get()
            if reply is _DONE:
                return
            if reply is _PAUSED:
                while not self._may_resume.is_set():
                    # The wait for the turn is not the sample's doing, so a timeout of its own must not end it.
                    with contextlib.suppress(asyncio.CancelledError):
                        yield from self._may_resume.wait().__await__()
                self._may_resume.clear()
                continue
            try:
                yield reply
            except (Exception, asyncio.CancelledError) as error:
                thrown = error
