"""Named parts of a loop, timed without ever making it wait for its GPU."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from memsafe._tools.monitor.samples import Section
from memsafe._tools.monitor.torch_cuda import initialized_cuda

# Every sample holds every name, so names such as f"step {n}" must not pile up.
_MOST_NAMES, _OTHER_NAMES = 100, "(others)"


@dataclass
class _Total:
    calls: int = 0
    seconds: float = 0.0
    cuda_seconds: float | None = None


class Sections:
    def __init__(self) -> None:
        self.used_devices: list[int] = []
        """Those that torch had allocated on at the last sample."""
        self._totals: dict[str, _Total] = {}
        self._pending: deque[tuple[_Total, Any, Any]] = deque()
        self._lock = threading.RLock()

    @contextmanager
    def timed(self, name: str) -> Iterator[None]:
        stream = self._stream()
        start, started_at = _record(stream), time.perf_counter()
        try:
            yield
        finally:
            seconds = time.perf_counter() - started_at
            end = _record(stream) if start is not None and self._stream() is not None else None
            with self._lock:
                if name not in self._totals and len(self._totals) >= _MOST_NAMES:
                    name = _OTHER_NAMES
                total = self._totals.get(name) or self._totals.setdefault(name, _Total())
                total.calls += 1
                total.seconds += seconds
                if end is not None:
                    self._pending.append((total, start, end))
                    self.settle(wait=False)

    def settle(self, *, wait: bool) -> None:
        """Add up the events that the GPU has passed. For the loop's thread: a query from another would break a
        CUDA graph that is being captured."""
        with self._lock:
            while self._pending:
                total, start, end = self._pending[0]
                with suppress(RuntimeError):  # CUDA has failed, which the loop's own next call will tell it.
                    if wait:
                        end.synchronize()
                    elif not end.query():
                        return
                    total.cuda_seconds = (total.cuda_seconds or 0.0) + start.elapsed_time(end) / 1000
                self._pending.popleft()

    def totals(self) -> tuple[Section, ...]:
        return tuple(Section(name=name, **vars(total)) for name, total in self._totals.copy().items())

    def _stream(self) -> Any:
        """The stream to time, or None. Events that are captured into a graph cannot be timed."""
        if (cuda := initialized_cuda()) is None:
            return None
        with suppress(RuntimeError):
            # A program that only says `.to("cuda:1")` has device 0 as its current one. An event there would time
            # nothing, and would create a context.
            device = cuda.current_device()
            if self.used_devices and device not in self.used_devices:
                device = self.used_devices[0]
            elif not self.used_devices and not cuda.memory_reserved(device):
                return None
            return None if cuda.is_current_stream_capturing() else cuda.current_stream(device)
        return None


def _record(stream: Any) -> Any:
    if stream is not None:
        with suppress(RuntimeError):
            return stream.record_event(initialized_cuda().Event(enable_timing=True))
    return None
