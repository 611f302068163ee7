"""The public function and its result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

from memsafe._base.text import Tabular, format_bytes
from memsafe._system import Snapshot, snapshot
from memsafe._tools.explainer import figures, logs, scan, verdict
from memsafe._tools.explainer.advice import Kind
from memsafe._tools.explainer.causes import Cause


@dataclass(frozen=True, kw_only=True)
class Explanation(Tabular):
    """What went wrong, and what to do about it."""

    kind: Kind
    bytes_requested: int | None
    """The size of the allocation that failed, if the error gives it."""
    cause: str
    fixes: tuple[str, ...]
    """The most promising comes first."""
    evidence: str | None = None
    """The words of the error that the answer rests on."""
    line: int | None = None
    """Where a text has them, counted from 1."""
    causes: tuple[Cause, ...] = ()
    """Where the words leave the cause open: what it can be, the most likely first, and how to tell."""
    machine: Snapshot | None = None
    """This machine's figures, for an exception. A text may come from another machine."""

    def _rows(self) -> Sequence[tuple[str, str]]:
        rows = [("kind", str(self.kind))]
        if self.evidence:
            rows.append((f"line {self.line}" if self.line else "error", self.evidence))
        if self.bytes_requested is not None:
            rows.append(("requested", format_bytes(self.bytes_requested)))
        rows.append(("cause", self.cause))
        for number, each in enumerate(self.causes, 1):
            rows.append((f"likely {number}", f"{each.what} If so: {each.check}"))
        if self.machine:
            rows.append(("now", figures.machine_state(self.machine, self.kind)))
        return rows + [(f"fix {number}", fix) for number, fix in enumerate(self.fixes, 1)]


def explain(error: BaseException | str) -> Explanation:
    """The cause and the fixes of an exception, with its chain, or of the error in a text such as a pasted log."""
    if isinstance(error, str):
        return _explain(logs.slices(error))
    if isinstance(error, BaseException):
        return replace(_explain(logs.render(error), _machine()), line=None)
    raise TypeError(
        f"explain() takes an exception or a text, not {type(error).__name__}. For a file, run `memsafe explain FILE`."
    )


def explain_log(file: BinaryIO) -> Explanation:
    """As `explain`, for a file of any size."""
    return _explain(logs.decode(file))


def _explain(pieces: Iterable[str], machine: Snapshot | None = None) -> Explanation:
    advice, sighting = verdict.decide(scan.scan(logs.tidy(pieces)))
    size_bytes = sighting.size_bytes if sighting else None
    if machine:
        advice = figures.on_this_machine(advice, size_bytes, machine)
    return Explanation(
        kind=advice.kind,
        bytes_requested=size_bytes,
        cause=advice.cause,
        fixes=advice.fixes,
        evidence=sighting.evidence if sighting else None,
        line=sighting.line if sighting else None,
        causes=advice.causes,
        machine=machine,
    )


def _machine() -> Snapshot | None:
    try:
        return snapshot()
    except MemoryError:  # The shortage that is being explained may still be there.
        return None
