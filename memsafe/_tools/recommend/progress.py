"""One line on stderr that says what is being measured."""

import sys
import time


class Progress:
    def __init__(self, time_limit: float, enabled: bool) -> None:
        self._time_limit, self._start = time_limit, time.monotonic()
        self._stream = sys.stderr if enabled else None
        # A log file would keep every carriage return.
        self._redraws = bool(self._stream and (self._stream.isatty() or "ipykernel" in sys.modules))
        self._width = 0

    def show(self, text: str) -> None:
        line = f"memsafe.recommend: {time.monotonic() - self._start:.1f} of {self._time_limit:g} s, {text}"
        self._width = max(self._width, len(line))
        self._write(f"\r{line:{self._width}}" if self._redraws else f"{line}\n")

    def clear(self) -> None:
        if self._redraws:
            self._write(f"\r{'':{self._width}}\r")

    def _write(self, text: str) -> None:
        if self._stream:
            self._stream.write(text)
            self._stream.flush()
