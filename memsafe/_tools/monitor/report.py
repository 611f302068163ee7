"""The verdict on a run, with the figures behind it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from memsafe._base.text import Tabular
from memsafe._system.trees import TreeProcess
from memsafe._tools.monitor import verdict, wording
from memsafe._tools.monitor.history import History
from memsafe._tools.monitor.plot import draw
from memsafe._tools.monitor.samples import Sample, Section, host_rows, work_rows
from memsafe._tools.monitor.verdict import TITLES, Finding, Kind


@dataclass(frozen=True, kw_only=True)
class Report(Tabular):
    verdict: Kind
    """The kind of the first finding."""
    findings: tuple[Finding, ...]
    """The most pressing first."""
    seconds: float
    finished: bool
    """False while the monitor runs, and for a log that was cut short."""
    alarm_percent: float
    peak_used_percent: float
    """Of the binding limit."""
    peak_bytes: int | None
    """Of the process tree."""
    processes: tuple[TreeProcess, ...]
    """The tree at its peak."""
    waiting_percent: float | None
    gpu_busy_percent: float | None
    sections: tuple[Section, ...]
    samples: tuple[Sample, ...] = field(repr=False)
    """At most 1,000 of them, from the first to the last."""

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Return a Matplotlib figure of the run, and save it if there is a path."""
        figure = draw(self.samples, self.alarm_percent, f"Verdict: {TITLES[self.verdict]}")
        if path is not None:
            figure.savefig(path)
        return figure

    def _rows(self) -> Sequence[tuple[str, str]]:
        rows, last = [], self.samples[-1]
        for position, finding in enumerate(self.findings):
            if not position or finding.kind != "unknown":
                rows.append(("also" if position else "verdict", f"{TITLES[finding.kind]}. {finding.evidence}"))
                rows.append(("what to do", finding.fix))
        return [
            *rows,
            ("watched for", wording.duration(self.seconds) + ("" if self.finished else ", with no end on record")),
            *host_rows(last),
            *wording.process_rows(self.processes, "peak memory"),
            *work_rows(last),
        ]


def summarize(history: History, alarm_percent: float, *, finished: bool) -> Report:
    findings, last = verdict.judge(history, alarm_percent), history.samples[-1]
    return Report(
        verdict=findings[0].kind,
        findings=findings,
        seconds=last.seconds,
        finished=finished,
        alarm_percent=alarm_percent,
        peak_used_percent=history.fullest.used_percent,
        peak_bytes=history.largest.memory_bytes if history.largest.processes else None,
        processes=history.largest.processes,
        waiting_percent=verdict.waiting_percent(history),
        gpu_busy_percent=history.gpu_percent.value,
        sections=last.sections,
        samples=history.samples,
    )
