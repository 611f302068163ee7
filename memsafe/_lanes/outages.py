"""Tells an outage from a bad sample by reading other samples, and waits for it to end.

An error's type cannot tell them apart, since a dead link and a dead network raise the same. What can is whether samples
that have been read before fail too. A wrong path has no such samples, so it never waits.
"""

import os
import time
from collections.abc import Callable

from memsafe._lanes.progress import Progress

DEFAULT_TIMEOUT_SECONDS = 120.0
WITNESSES = 2
"""How many samples that were read well are remembered, and how many neighbours are tried after them."""
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 8.0
_WARNING_SECONDS = 1.0


class Outage:
    """The wait of one sample that has failed."""

    def __init__(self, timeout_seconds: float, progress: Progress, notify: Callable[[str, str], None]) -> None:
        self._timeout_seconds, self._progress, self._notify = timeout_seconds, progress, notify
        self._began, self._pause_seconds = time.monotonic(), _FIRST_PAUSE_SECONDS
        self._has_warned = False

    def pause(self, cause: str) -> bool:
        """Sleep for longer than the last time. Return False instead if the time is up."""
        seconds = time.monotonic() - self._began
        if seconds >= self._timeout_seconds:
            return False
        # Workers must not all come back at once. The global generators belong to the batches.
        jitter = 0.5 + os.urandom(1)[0] / 510
        pause_seconds = min(jitter * self._pause_seconds, self._timeout_seconds - seconds)
        if seconds + pause_seconds >= _WARNING_SECONDS and not self._has_warned:
            self._has_warned = True
            self._notify(
                "outage",
                f"waiting up to {self._timeout_seconds:g} s (outage_timeout) for the data to come back before anything "
                f"is replaced, since samples that could be read earlier fail too. The error is: {cause}",
            )
        self._progress.begin(0)  # `sample_timeout` does not count the pause.
        time.sleep(pause_seconds)
        self._pause_seconds = min(2 * self._pause_seconds, _LONGEST_PAUSE_SECONDS)
        return True
