"""How long a loop has waited for data, from looks at it now and then.

A look needs the GIL. One that gets it at once sees a fair moment, and so does one that takes it by force after the
switch interval. One in between sees where the loop next let go, which after a step in pure Python is always the loader.
It fell in a stretch of Python, so the forced looks, which fell in longer ones, are asked where those lie.
"""

import sys

_PROMPT_SECONDS = 0.0005
# Forced looks that are rarer than this tell of a pause, such as a garbage collection, and not of the loop.
_FORCED_PER_LATE_LOOK = 0.25


class WaitClock:
    def __init__(self) -> None:
        self.waited_seconds: float | None = None
        self._looked_at_seconds = self._forced_waiting = 0.0
        self._forced_looks = self._late_looks = 0

    def note(self, waiting: float | None, due_seconds: float, now_seconds: float) -> None:
        seconds, self._looked_at_seconds = now_seconds - self._looked_at_seconds, now_seconds
        if waiting is not None:
            self.waited_seconds = (self.waited_seconds or 0) + self._fair(waiting, now_seconds - due_seconds) * seconds

    def _fair(self, waiting: float, delay_seconds: float) -> float:
        if delay_seconds >= sys.getswitchinterval():
            self._forced_looks += 1
            self._forced_waiting += waiting
        elif delay_seconds > _PROMPT_SECONDS:
            self._late_looks += 1
            if self._forced_looks >= _FORCED_PER_LATE_LOOK * self._late_looks:
                return self._forced_waiting / self._forced_looks
        return waiting
