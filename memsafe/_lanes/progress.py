"""Records which sample a process is reading, in integer cells that another process can read."""

from typing import Any

CELLS = 8  # They fill one cache line, so that workers do not slow each other down.
SAMPLE, _SERIAL, _SAMPLES, _OUT_OF_MEMORY, _CONCURRENT, _SIGTERM, _WATCHDOG_THREAD, _ALARM = range(CELLS)
_NO_SAMPLE = -1


class Progress:
    """One process's progress and status flags. In a worker, the cells are in memory that the pool also maps.

    A loop over samples writes each offset straight to `cells[SAMPLE]`, since a method call would cost more.
    """

    def __init__(self, cells: Any = None) -> None:
        self.cells = cells or [_NO_SAMPLE] + [0] * (CELLS - 1)

    def reset(self) -> None:
        for cell in range(_OUT_OF_MEMORY, CELLS):
            self.cells[cell] = 0
        self.begin(0)

    def begin(self, samples: int) -> None:
        """Record the start of a new step of work that covers `samples` samples.

        Pass 1 before reading samples one by one, the batch's size before a step over all of them, and 0 otherwise.
        """
        cells = self.cells
        cells[SAMPLE], cells[_SAMPLES] = _NO_SAMPLE, samples
        cells[_SERIAL] += 1

    def set_concurrent(self, is_concurrent: bool) -> None:
        self.cells[_CONCURRENT] = int(is_concurrent)

    def record_out_of_memory(self) -> None:
        self.cells[_OUT_OF_MEMORY] = 1

    def record_sigterm(self) -> None:
        self.cells[_SIGTERM] = 1

    def record_watchdog(self, native_id: int, has_alarm: bool) -> None:
        self.cells[_WATCHDOG_THREAD], self.cells[_ALARM] = native_id, int(has_alarm)

    @property
    def watchdog_thread(self) -> int:
        return int(self.cells[_WATCHDOG_THREAD])

    @property
    def has_alarm(self) -> bool:
        """Return whether the worker has an alarm timer running, whose signal would end any wait."""
        return bool(self.cells[_ALARM])

    @property
    def got_sigterm(self) -> bool:
        return bool(self.cells[_SIGTERM])

    @property
    def sample(self) -> int | None:
        return None if (offset := self.cells[SAMPLE]) == _NO_SAMPLE else int(offset)

    @property
    def sample_to_blame(self) -> int | None:
        """Return the offset of the sample that caused a crash. It is None during concurrent reads, as any may have."""
        return None if self.cells[_CONCURRENT] else self.sample

    @property
    def samples(self) -> int:
        return int(self.cells[_SAMPLES])

    @property
    def counter(self) -> int:
        """Return a number that changes with every sample, which shows that the worker is advancing."""
        return int(self.cells[_SERIAL] << 32) + int(self.cells[SAMPLE])

    @property
    def ran_out_of_memory(self) -> bool:
        return bool(self.cells[_OUT_OF_MEMORY])
