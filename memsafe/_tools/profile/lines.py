"""Finds the lines that a thread spends its time on, by looking at its stack from another thread.

Tracing each line would slow Python loops many times more than library calls, and so blame them unduly.
"""

import functools
import inspect
import os
import sys
import sysconfig
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

from memsafe._tools.profile.transforms import TransformClock, TransformTime

_INTERVAL_SECONDS = 0.001
_SWITCH_SECONDS = 1e-5
"""How soon the interpreter lock is handed over. Otherwise the looks would fall mostly where a call lets go of it."""
_STANDARD_LIBRARY = (sysconfig.get_path("stdlib") + os.sep, "<frozen")
_TOOLS_FOLDER, _OWN_FOLDER = (str(Path(__file__).parents[up]) + os.sep for up in (1, 2))


@dataclass(frozen=True)
class HotLine:
    file: str
    line: int
    share: float
    """Of the time spent making batches, with what the line calls."""
    inside: str | None
    """The library's function in which most of that went, if any."""
    source: str = ""

    @property
    def place(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


class LineSampler:
    """Watches the thread that enters it, while that is in a call made by one of `roots`."""

    def __init__(self, roots: Iterable[Callable[..., Any]], is_marked: Callable[[], bool]) -> None:
        self._is_marked = is_marked
        self._roots = {root.__code__ for root in roots}
        self._seconds: defaultdict[tuple[str, int], defaultdict[str | None, float]] = defaultdict(
            lambda: defaultdict(float)
        )
        self._total_seconds = self._marked_seconds = 0.0
        self._transforms = TransformClock()
        self.looks = 0
        self._stopped = threading.Event()

    def __enter__(self) -> "LineSampler":
        self._usual_switch_seconds = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._thread = threading.Thread(target=self._watch, args=(threading.get_ident(),), daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        sys.setswitchinterval(self._usual_switch_seconds)

    @property
    def marked_share(self) -> float:
        """Of the time, that for which `is_marked` held."""
        return self._marked_seconds / (self._total_seconds or 1)

    def hottest(self) -> list[HotLine]:
        lines = (
            HotLine(file, line, sum(callees.values()) / self._total_seconds, max(callees, key=callees.__getitem__))
            for (file, line), callees in self._seconds.items()
        )
        return sorted(lines, key=lambda each: -each.share)

    def transforms(self) -> list[TransformTime]:
        return self._transforms.times(self._total_seconds)

    def _watch(self, thread_id: int) -> None:
        before = time.perf_counter()
        while not self._stopped.wait(_INTERVAL_SECONDS):
            # A call that keeps the interpreter lock is seen only once, as it ends, so each look counts for its wait.
            now = time.perf_counter()
            self._look(sys._current_frames()[thread_id], now - before)
            before = now

    def _look(self, frame: FrameType | None, seconds: float) -> None:
        stack, frames = [], []  # Innermost first.
        while frame and not frame.f_code.co_filename.startswith(_TOOLS_FOLDER):
            stack.append((frame.f_code, frame.f_lineno))
            frames.append(frame)
            frame = frame.f_back
        if not frame or frame.f_code not in self._roots:
            return
        self.looks += 1
        self._total_seconds += seconds
        self._marked_seconds += seconds * self._is_marked()
        self._transforms.add(frames[::-1], seconds)
        stack = [(code, line) for code, line in stack if line and _owner(code.co_filename) != "python"]
        if stack:
            innermost = stack[0][0]
            code, line = next((each for each in stack if _owner(each[0].co_filename) == "user"), stack[0])
            callee = (
                None if code is innermost else f"{inspect.getmodulename(innermost.co_filename)}.{innermost.co_name}"
            )
            self._seconds[code.co_filename, line][callee] += seconds


@functools.cache
def _owner(file: str) -> str:
    if "site-packages" in file or "dist-packages" in file or file.startswith(_OWN_FOLDER):
        return "library"
    return "python" if file.startswith(_STANDARD_LIBRARY) else "user"
