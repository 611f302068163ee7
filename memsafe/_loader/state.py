"""What a loader keeps from one iterator to the next, and which iterator's position a checkpoint gets."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import DataLoader

from memsafe._core.estimate import UsageEstimate
from memsafe._core.tuner import Tuner
from memsafe._loader import checkpoint
from memsafe._loader.checkpoint import Checkpoint
from memsafe._loader.lightning import ReadAhead
from memsafe._parity.audits import LoaderAudit
from memsafe._parity.collation import Buffers
from memsafe._parity.epoch import Epoch
from memsafe._runtime.reporter import Reporter


@dataclass(eq=False)
class Pass:
    """One pass over the data, as seen from outside its iterator."""

    epoch: Epoch
    read_ahead: ReadAhead | None
    is_live: bool = True
    """Whether an iterator can still go on with it."""


@dataclass
class LoaderState:
    reporter: Reporter = field(default_factory=Reporter)
    estimate: UsageEstimate = field(default_factory=UsageEstimate)
    audit: LoaderAudit = field(default_factory=LoaderAudit)
    tuner: Tuner | None = None
    checkpoint: Checkpoint | None = None
    """Loaded, and not yet iterated from."""
    latest: Pass | None = None
    interrupted: Pass | None = None
    """The pass that was under way when the latest began."""
    members_before_start: dict[str, Any] | None = None
    """Set while `iter()` is drawing from the loader's generators."""
    spare_buffers: list[Buffers] = field(default_factory=list)

    def switch_to(self, new: Pass) -> None:
        current = self.current()
        self.interrupted, self.latest = None if current is new else current, new

    def current(self) -> Pass | None:
        """The pass that was used last, unless that was a short look that has been dropped in the middle of another."""
        latest, other = self.latest, self.interrupted
        if not (latest and other) or latest.is_live or latest.epoch.finished:
            return latest
        is_resumable = other.is_live and not other.epoch.finished
        return other if is_resumable and other.epoch.batches >= latest.epoch.batches else latest

    def position(self, loader: DataLoader[Any]) -> Checkpoint:
        if self.checkpoint:
            return self.checkpoint
        current = self.current()
        held_back = current and current.read_ahead and current.read_ahead.position()
        saved = held_back or checkpoint.take(loader, current.epoch if current else None)
        if self.members_before_start is not None:
            saved = replace(saved, members=self.members_before_start)
        return replace(saved, bad_samples=tuple((*each,) for each in self.reporter.bad_samples.values()))

    def __getstate__(self) -> dict[str, Any]:
        return {"reporter": self.reporter, "checkpoint": self.checkpoint}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Measurements stay behind, since a pickle may be opened on another machine."""
        reporter = fields.get("reporter") or fields["journal"]  # Its name in 0.2.
        vars(self).update(vars(LoaderState(reporter, checkpoint=fields["checkpoint"])))
