"""Whether a program could get more CPU time than it has."""

import os
from contextlib import suppress

import psutil

from memsafe._system.cgroups import Cgroups
from memsafe._system.cpus import usable_cpus


class CpuLoad:
    def __init__(self, pid: int) -> None:
        self._cores = list(range(os.cpu_count() or 1))
        with suppress(psutil.Error, OSError, AttributeError):  # macOS has no affinity.
            self._cores = psutil.Process(pid).cpu_affinity() or self._cores  # type: ignore[attr-defined,unused-ignore]
        quota = usable_cpus() if pid == os.getpid() else Cgroups(pid=pid).cpu_quota()
        self._allowed_cpus = min(len(self._cores), quota or len(self._cores))
        self._before: tuple[float, float] | None = None

    def busy_percent(self, own_percent: float) -> int | None:
        """Since the last call, how busy its cores were with anyone's work, or how much of its quota the program used.

        `own_percent` is the program's CPU time, as a share of one core.
        """
        before, now = self._before, self._idle_and_total_seconds()
        self._before = now
        if before is None:
            return None
        idle_seconds, total_seconds = now[0] - before[0], now[1] - before[1]
        cores_percent = 100 * (1 - idle_seconds / total_seconds) if total_seconds > 0 else 0
        return min(100, round(max(cores_percent, own_percent / self._allowed_cpus)))

    def _idle_and_total_seconds(self) -> tuple[float, float]:
        try:
            every_core = psutil.cpu_times(percpu=True)
        except (psutil.Error, OSError, RuntimeError):
            return 0.0, 0.0
        ours = [every_core[core]._asdict() for core in self._cores if core < len(every_core)]
        idle_seconds = sum(times["idle"] + times.get("iowait", 0) for times in ours)
        return idle_seconds, sum(sum(times.values()) for times in ours)
