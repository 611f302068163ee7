"""A loader's record of itself: its plan, its figures, and what it has to tell the user."""

from collections import deque
from dataclasses import dataclass

from memsafe._base import notices
from memsafe._base.text import Tabular, format_bytes
from memsafe._core.model import Plan
from memsafe._parity.audits import LoaderAudit

_MAX_CHANGES = 1000


@dataclass(frozen=True)
class PlanChange:
    batch: int
    """How many batches had been handed over by then."""
    plan: Plan
    reason: str


@dataclass(frozen=True)
class Stats(Tabular):
    """A loader's figures since it was built."""

    batches: int
    wait_seconds: float
    """Time that the loop spent waiting for data."""
    peak_bytes: int
    """The most that workers and waiting batches held together, by the loader's own measurements."""
    restarts: int
    """Workers that were replaced because they had grown, died or failed to allocate."""
    plan_changes: tuple[PlanChange, ...]
    """The latest 1,000."""

    def _rows(self) -> list[tuple[str, str]]:
        return [
            ("batches", str(self.batches)),
            ("waited for data", f"{self.wait_seconds:.2f} s"),
            ("peak", format_bytes(self.peak_bytes)),
            ("restarts", str(self.restarts)),
            ("plan changes", str(len(self.plan_changes))),
            *((f"  at batch {change.batch}", change.reason) for change in self.plan_changes[-5:]),
        ]


class Reporter:
    def __init__(self) -> None:
        self.plan = Plan(0, None, False, False)
        self._processes = self.batches = self.peak_bytes = self.restarts = 0
        self.wait_seconds = 0.0
        self.pending_warnings: deque[str] = deque()
        """Warnings wait here for the loop's own thread, where they can point at the user's line."""
        self.audit = LoaderAudit()
        self._topics: set[str] = set()
        self._changes: deque[PlanChange] = deque(maxlen=_MAX_CHANGES)

    def stats(self) -> Stats:
        return Stats(self.batches, self.wait_seconds, self.peak_bytes, self.restarts, tuple(self._changes))

    def start(self, plan: Plan, processes: int) -> None:
        self.plan, self._processes = plan, processes

    def adopt(self, plan: Plan, processes: int) -> bool:
        """True if this is a change, and not just the same plan with new figures in its reasons."""
        if plan is self.plan or (processes == self._processes and plan._settings() == self.plan._settings()):
            return False
        self.start(plan, processes)
        self.note("; ".join(plan.reasons) or "running as asked: there is room for it")
        return True

    def note(self, reason: str) -> None:
        self._changes.append(PlanChange(self.batches, self.plan, reason))
        notices.logger.info("after %d batches: %s", self.batches, reason)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self.pending_warnings.append(message)

    def warn_of_lower_plan(self, message: str) -> None:
        self.warn_once("lower plan", f"{message} The batches are unchanged.")

    def warn_of_new_process(self, message: str) -> None:
        """For the steps that take a lane from its own process. No lower plan is worth a warning after this."""
        self._topics.add("lower plan")
        self.warn_once(
            "new process",
            f"{message} The indices, their order and the workers' seeds are unchanged, and so are the batches unless "
            "the dataset keeps state of its own in the worker. exact=True raises an error instead.",
        )

    def flush_warnings(self) -> None:
        while self.pending_warnings:
            notices.warn(self.pending_warnings.popleft())
