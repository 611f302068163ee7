"""One run of the monitor: when to look, and where each sample goes. `Monitor` and the command both drive one.

Its cost is held down by design. Looks at the loop grow sparser as the run goes on, and samples and walks of the page
tables each have a share of one core that they wait for.
"""

import math
import numbers
import os
import random
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime

from memsafe._base.text import MIB
from memsafe._system import remedy
from memsafe._system.cpu_load import CpuLoad
from memsafe._system.current import host
from memsafe._system.nvml import Devices
from memsafe._system.trees import ProcessTree
from memsafe._tools.monitor import log
from memsafe._tools.monitor.history import History, extended
from memsafe._tools.monitor.report import Report, summarize
from memsafe._tools.monitor.samples import Sample, fullness, outlook, used_bytes
from memsafe._tools.monitor.subjects import Subject
from memsafe._tools.monitor.trends import Point, present_rate

_SAMPLING_SHARE, _WALKING_SHARE = 0.0025, 0.002
_RECENT_SAMPLES = 30
_REARM_SHARE = 0.95


@dataclass(frozen=True, kw_only=True)
class Settings:
    interval_seconds: float | None
    alarm_percent: float
    log_path: str | os.PathLike[str] | None


def checked_interval(seconds: object, name: str) -> float:
    return _checked(seconds, lambda number: 0.01 <= number <= 86400, f"{name} must be from 0.01 to 86400 seconds")


def checked_percent(percent: object, name: str) -> float:
    rule = f"{name} must be a percentage from 1 to 100, such as 80"
    return _checked(percent, lambda number: 1 <= number <= 100, rule)


def _checked(value: object, allowed: Callable[[float], bool], rule: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{rule}, not {value!r}")
    if not allowed(float(value)):
        raise ValueError(f"{rule}, not {value!r}")
    return float(value)


class Session:
    def __init__(self, subject: Subject, settings: Settings, complain: Callable[[str], None]) -> None:
        """Takes the first sample. Raises `ProcessLookupError` if the subject cannot be read, or the log's `OSError`."""
        self._subject, self._settings, self._complain = subject, settings, complain
        self._tree = None if subject.pid is None else ProcessTree(subject.pid)
        self._cpu_load = None if subject.pid is None else CpuLoad(subject.pid)
        self._random = random.Random()  # The global generator is the program's.
        self._recent: deque[Sample] = deque(maxlen=_RECENT_SAMPLES)
        self._waited_seconds: float | None = None
        self._looked_at_seconds = self._walked_seconds = self._sample_cost_seconds = 0.0
        self._armed, self._finished = True, False
        self._writer: log.Writer | None = None
        started_at = datetime.now().astimezone().isoformat(timespec="seconds")
        self.header = log.Header(started_at=started_at, pid=subject.pid, alarm_percent=settings.alarm_percent)
        self._devices = Devices(subject.visible_devices)
        self._started_at = time.monotonic()
        try:
            if (first := self._read()) is None:
                raise ProcessLookupError(f"there is no running process {subject.pid} that this user may read")
            self._writer = None if settings.log_path is None else log.Writer(settings.log_path)
        except BaseException:
            self._devices.close()
            raise
        self._history: History = extended(None, first)
        self._write(lambda: log.header_record(self.header))
        self._write(lambda: log.sample_record(first))

    @property
    def latest(self) -> Sample:
        return self._history.samples[-1]

    def report(self) -> Report:
        return summarize(self._history, self._settings.alarm_percent, finished=self._finished)

    def rest(self, pause: Callable[[float], object], until_seconds: float = math.inf) -> bool:
        """Look at the loop now and then until a sample is due. False if `pause` returned true, to say stop."""
        due_seconds = min(self._seconds() + self._gap_seconds(), until_seconds)
        while (left_seconds := due_seconds - self._seconds()) > 0:
            # At random, so as not to fall in step with the loop.
            gap_seconds = min(max(self._seconds() / 30, 0.05), 0.25) * self._random.uniform(0.5, 1.5)
            if pause(min(gap_seconds, left_seconds)):
                return False
            self._look()
        return True

    def sample(self) -> Sample | None:
        """None once the watched process has exited."""
        started_at, walked_seconds = time.thread_time(), self._walked_seconds
        if (sample := self._read()) is not None:
            self._history = extended(self._history, sample)
            self._write(lambda: log.sample_record(sample))
        cost_seconds = time.thread_time() - started_at - (self._walked_seconds - walked_seconds)
        self._sample_cost_seconds += (cost_seconds - self._sample_cost_seconds) / 3
        return sample

    def alarm(self) -> str | None:
        """The message, if the latest sample has just crossed the level. It must fall well below to cross again."""
        sample, level = self.latest, self._settings.alarm_percent
        if not self._armed or sample.used_percent < level:
            self._armed = self._armed or sample.used_percent < _REARM_SHARE * level
            return None
        self._armed = False
        growth = "" if sample.seconds_left is None else f" Growth: {outlook(sample)}."
        message = f"the binding memory limit is {fullness(sample)}.{growth} For more room, {remedy(sample.binding)}."
        self._write(lambda: log.alarm_record(sample, message))
        return message

    def close(self) -> None:
        self._finished = True
        try:
            self._write(lambda: log.report_record(self.report()))
        finally:
            self._devices.close()
            self._close_log()

    def _look(self) -> None:
        """What it sees stands for the time since the last look."""
        before_seconds, self._looked_at_seconds = self._looked_at_seconds, self._seconds()
        if (waiting := self._subject.peek()) is not None:
            self._waited_seconds = (self._waited_seconds or 0) + waiting * (self._looked_at_seconds - before_seconds)

    def _seconds(self) -> float:
        return time.monotonic() - self._started_at

    def _gap_seconds(self) -> float:
        if self._settings.interval_seconds is not None:
            return self._settings.interval_seconds
        young_seconds = max(self._seconds() / 12, 0.1)
        gap_seconds = max(min(young_seconds, 1.0), self._sample_cost_seconds / _SAMPLING_SHARE)
        if len(self._recent) > 1 and self._recent[-1].memory_bytes - self._recent[-2].memory_bytes > MIB:
            # A short run needs more samples than its share buys to tell a leak from start-up. They soon thin out.
            gap_seconds = min(gap_seconds, young_seconds)
        return gap_seconds * self._random.uniform(0.75, 1.25)

    def _read(self) -> Sample | None:
        tree = self._tree
        if tree:
            earned_seconds = self._subject.first_walk_seconds + _WALKING_SHARE * self._seconds()
            self._walked_seconds += tree.count_shared_pages(earned_seconds - self._walked_seconds)
        processes = tree.read() if tree else ()
        if tree and not processes and self._subject.pid != os.getpid():
            return None
        commit, own_cpu_percent = host.commit(), sum(process.cpu_percent or 0 for process in processes)
        sample = Sample(
            seconds=round(self._seconds(), 3),
            limits=tree.limits() if tree else host.memory_limits(),
            commit_limit_bytes=commit.total_bytes,
            commit_headroom_bytes=commit.free_bytes,
            cpu_busy_percent=self._cpu_load.busy_percent(own_cpu_percent) if self._cpu_load else None,
            waited_seconds=self._waited_seconds and round(self._waited_seconds, 3),
            processes=processes,
            gpus=self._devices.activity(),
        )
        self._recent.append(sample)
        rate, own_rate = _growth_rates(self._recent)
        sample = replace(sample, growth_bytes_per_second=rate, own_growth_bytes_per_second=own_rate if tree else None)
        return self._subject.complete(sample, self._devices)

    def _write(self, record: Callable[[], log.Record]) -> None:
        try:
            if self._writer:
                self._writer.write(record())
        except OSError as error:
            self._close_log()
            self._complain(f"the monitor goes on without its log, which cannot be written: {error}")

    def _close_log(self) -> None:
        writer, self._writer = self._writer, None
        if writer:
            with suppress(OSError):  # A network drive repeats here the error of a failed write.
                writer.close()


def _growth_rates(recent: deque[Sample]) -> tuple[int, int]:
    """Of all that counts against the limit that binds now, and of the program alone."""
    binding = recent[-1].binding
    points = [
        Point(sample.seconds, used_bytes(limit))
        for sample in recent
        for limit in sample.limits
        if (limit.name, limit.per_process) == (binding.name, binding.per_process)
    ]
    own_points = points if binding.per_process else [Point(sample.seconds, sample.memory_bytes) for sample in recent]
    own_rate = round(present_rate(own_points))
    # What other programs free meanwhile can hide this one's growth, and will not go on for ever.
    return max(round(present_rate(points)), own_rate), own_rate
