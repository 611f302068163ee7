"""Keeps a loader's current plan, its statistics and the warnings that it has yet to show."""

import time
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from memsafe._base import notices
from memsafe._base.text import Tabular, count, format_bytes
from memsafe._core.model import BadSample, Plan
from memsafe._lanes.jobs import describe_index

_MAX_CHANGES, _MAX_BAD_SAMPLES_ADDED_UP = 1000, 10_000
_SUMMARY_PATIENCE_SECONDS = 60
_ENDINGS = {
    "lower plan": " The batches are unchanged.",
    "new process": " Each worker's state is carried over and checked. exact=True raises an error instead.",
}


@dataclass(frozen=True)
class PlanChange:
    """One entry in a loader's log of plan changes and worker restarts."""

    batch: int
    """How many batches had been delivered when the change happened."""
    plan: Plan
    reason: str
    is_restart: bool = False
    """Whether a worker was replaced."""


@dataclass(frozen=True)
class Stats(Tabular):
    """A loader's statistics since it was built."""

    batches: int
    wait_seconds: float
    """Time that the loop spent waiting for data."""
    peak_bytes: int
    """The most memory that the workers and waiting batches held together, as the loader measured it."""
    restarts: int
    """How many workers were replaced because they had grown, died or failed to allocate."""
    plan_changes: tuple[PlanChange, ...]
    """The latest 1,000 changes."""
    bad_samples: tuple[BadSample, ...] = ()
    """The samples that `on_error="replace"` has replaced, each with its `index`, `kind` and `message`."""
    loop_seconds: float = 0.0
    """The total time from each epoch's start to its latest batch. It includes `wait_seconds`."""

    def _rows(self) -> list[tuple[str, str]]:
        return [
            ("batches", str(self.batches)),
            ("waited for data", f"{self.wait_seconds:.2f} s"),
            ("peak", format_bytes(self.peak_bytes)),
            ("restarts", str(self.restarts)),
            *([("bad samples", str(len(self.bad_samples)))] if self.bad_samples else []),
            *((f"  {describe_index(each.index)}", each.message) for each in self.bad_samples[:5]),
            ("plan changes", str(len(self.plan_changes))),
            *((f"  at batch {change.batch}", change.reason) for change in self.plan_changes[-5:]),
        ]


def add_up(parts: Sequence[Stats]) -> Stats:
    """Combine the statistics of loaders that ran one after another."""
    bad_samples = {sample.index: sample for part in parts for sample in part.bad_samples}
    return Stats(
        batches=sum(part.batches for part in parts),
        wait_seconds=sum((part.wait_seconds for part in parts), 0.0),
        peak_bytes=max((part.peak_bytes for part in parts), default=0),
        restarts=sum(part.restarts for part in parts),
        plan_changes=tuple(change for part in parts for change in part.plan_changes)[-_MAX_CHANGES:],
        bad_samples=tuple(bad_samples.values())[:_MAX_BAD_SAMPLES_ADDED_UP],
        loop_seconds=sum((part.loop_seconds for part in parts), 0.0),
    )


class Reporter:
    """Collects one loader's plan, statistics and warnings. It lasts from one iterator to the next."""

    def __init__(self) -> None:
        self.plan = Plan(0, None, False, False)
        self._same_plan: Plan | None = None
        self._processes = self.batches = self.peak_bytes = self.restarts = 0
        self.wait_seconds = self.loop_seconds = 0.0
        self.bad_samples: dict[Any, BadSample] = {}
        self.fatal_samples: dict[Any, BadSample] = {}
        """The bad samples that crashed, hung or ran a worker out of memory, and so must not be read again."""
        self._first_bad_at: float | None = None
        self.pending_warnings: deque[str] = deque()
        """Warnings wait here until the loop's thread shows them, so that they can point at the user's line."""
        self._topics: set[str] = set()
        self._changes: deque[PlanChange] = deque(maxlen=_MAX_CHANGES)

    def stats(self) -> Stats:
        figures = self.batches, self.wait_seconds, self.peak_bytes, self.restarts
        return Stats(*figures, tuple(self._changes), tuple(self.bad_samples.values()), self.loop_seconds)

    def start(self, plan: Plan, processes: int) -> None:
        self.plan, self._processes, self._same_plan = plan, processes, None

    def adopt(self, plan: Plan, processes: int, warning: str = "") -> None:
        """Make `plan` the current plan and log the change. A plan that differs only in its reasons is ignored."""
        if plan is self.plan or (plan is self._same_plan and processes == self._processes):
            return
        if processes == self._processes and plan._settings() == self.plan._settings():
            self._same_plan = plan
            return
        self.start(plan, processes)
        self.log("; ".join(plan.reasons) or "running as asked: there is room for it")
        if warning:
            self.warn_once("lower plan", warning)

    def log(self, reason: str, is_restart: bool = False) -> None:
        self.restarts += is_restart
        if reason:
            self._changes.append(PlanChange(self.batches, self.plan, reason, is_restart))
            notices.logger.info("after %d batches: %s", self.batches, reason)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            # After the warning that a lane has moved to a new process, one about a lower plan would add nothing.
            self._topics |= {topic, "lower plan"} if topic == "new process" else {topic}
            self.pending_warnings.append(message + _ENDINGS.get(topic, ""))

    def withdraw(self, topic: str) -> None:
        """Drop a warning that has not been shown yet."""
        self.pending_warnings = deque(text for text in self.pending_warnings if not text.endswith(_ENDINGS[topic]))

    def record_bad_samples(self, samples: Iterable[BadSample], *, is_news: bool = True) -> list[BadSample]:
        """Record bad samples, and return those that were not already known."""
        new = [sample for sample in samples if sample.index not in self.bad_samples]
        for sample in new:
            self.bad_samples[sample.index] = sample
            if sample.kind != "error":
                self.fatal_samples[sample.index] = sample
            notices.logger.info("replacing %s: %s", describe_index(sample.index), sample.message)
        if new and is_news and "bad samples" not in self._topics:
            self._first_bad_at = self._first_bad_at or time.monotonic()
        return new

    def sum_up_bad_samples(self, *, only_if_overdue: bool = False) -> None:
        """Queue the one warning about bad samples: at the end of an epoch, or a minute after the first bad sample."""
        since = self._first_bad_at
        if since is None or (only_if_overdue and time.monotonic() - since < _SUMMARY_PATIENCE_SECONDS):
            return
        self._first_bad_at, samples = None, list(self.bad_samples.values())
        kinds = ", ".join(f"{kind}: {number}" for kind, number in Counter(each.kind for each in samples).items())
        self.warn_once(
            "bad samples",
            f"replaced {count(len(samples), 'bad sample')} so far ({kinds}), each by another from the same stretch of "
            f"the epoch. The first was {describe_index(samples[0].index)}: {samples[0].message.rstrip('.')}. "
            "`loader.stats().bad_samples` lists them all.",
        )

    def flush_warnings(self) -> None:
        while self.pending_warnings:
            notices.warn(self.pending_warnings.popleft())
