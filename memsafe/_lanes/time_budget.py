"""Keeps work that nobody asked for, such as recording a restore point, to about 1% of the time."""

from time import perf_counter

_SHARE_OF_TIME = 0.01
_FREE_SECONDS = 0.002
_SURELY_SLOW_SECONDS = 0.05


class TimeBudget:
    """Earns a hundredth of the time that passes. Work that takes less than `negligible_seconds` is not charged."""

    def __init__(self, negligible_seconds: float = 0.0) -> None:
        self._negligible_seconds, self._last_seconds = negligible_seconds, 0.0
        self._paid_at = 0.0

    def has_time(self) -> bool:
        return perf_counter() >= self._paid_at

    def charge_since(self, started_at: float) -> None:
        seconds = (now := perf_counter()) - started_at
        # Charge the shorter of the last two, since either may have included a wait for a CPU.
        charged = seconds if seconds > _SURELY_SLOW_SECONDS else min(seconds, self._last_seconds)
        self._last_seconds = seconds
        if charged > self._negligible_seconds:
            self._paid_at = max(self._paid_at, now - _FREE_SECONDS / _SHARE_OF_TIME) + charged / _SHARE_OF_TIME
