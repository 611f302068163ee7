"""Holds what a loader keeps between iterators, and decides which iterator's position a checkpoint saves."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.data import DataLoader

from memsafe._checkpoint import checkpoint, dataset_size
from memsafe._checkpoint.checkpoint import Checkpoint
from memsafe._core.estimate import UsageEstimate
from memsafe._core.tuner import Tuner
from memsafe._inspection import randomness
from memsafe._inspection.audits import LoaderAudit
from memsafe._lanes.collation import Buffers
from memsafe._lanes.in_loop import DatasetRecord
from memsafe._loader.auto_history import HistoryTest
from memsafe._loader.framework_prefetch import FrameworkPrefetch
from memsafe._loader.kept_batches import KeptBatches
from memsafe._loader.settings import Settings
from memsafe._runtime.reporter import Reporter
from memsafe._sampling.epoch import Epoch
from memsafe._sampling.layout import is_known_to_repeat, layout_of
from memsafe._sampling.ledger import Drawn
from memsafe._sampling.samplers import capture_members, capture_numbers, counters_among, restore_members

# If a sampler is known to repeat its order, the tally of delivered samples is stored only while it is small.
_MAX_SPARE_TALLY_BYTES = 1 << 17


@dataclass(eq=False)
class Pass:
    """The loader's record of one pass over the data. It does not keep the pass's iterator alive."""

    epoch: Epoch
    samplers: list[Any]
    numbers: dict[str, Any]
    """The samplers' numbers before this pass."""
    prefetch: FrameworkPrefetch | None = None
    checkpoint: Checkpoint | None = None
    """The loaded checkpoint that it began from, until it is asked for a batch."""
    is_live: bool = True
    """Whether an iterator can still continue this pass."""

    def counters(self) -> set[str]:
        return counters_among(self.samplers, self.numbers)


@dataclass
class LoaderState:
    """Everything that a loader keeps from one iterator to the next."""

    reporter: Reporter = field(default_factory=Reporter)
    estimate: UsageEstimate = field(default_factory=UsageEstimate)
    audit: LoaderAudit = field(default_factory=LoaderAudit)
    readable_indices: list[Any] = field(default_factory=list)
    """A few indices that have been delivered, by which `on_error="replace"` recognises an outage."""
    tuner: Tuner | None = None
    checkpoint: Checkpoint | None = None
    """A checkpoint that has been loaded, until the first batch after it is requested."""
    latest: Pass | None = None
    interrupted: Pass | None = None
    """The pass that was in progress when `latest` began."""
    members_before_start: dict[str, Any] | None = None
    """While `iter()` is drawing from the loader's generators: their states from before it began."""
    numbers_before_start: dict[str, Any] = field(default_factory=dict)
    counters: set[str] = field(default_factory=set)
    """The paths of the samplers' numbers that have changed during an epoch. All others are the user's settings."""
    dataset_length: int | None = None
    """The dataset's length, as a stock sampler last read it."""
    dataset_record: DatasetRecord | None = None
    """With no workers: what reading has changed in the dataset."""
    history_test: HistoryTest = field(default_factory=HistoryTest)
    buffers: Buffers = field(default_factory=Buffers)
    kept_batches: KeptBatches = field(default_factory=KeptBatches)
    settings: Settings | None = None
    is_in_history: bool = False
    make_prefetch: Callable[[], FrameworkPrefetch | None] | None = None
    """Creates each pass's `FrameworkPrefetch`, or None if no framework is prefetching. An integration sets it."""

    def record_dataset_length(self, length: int) -> None:
        self.dataset_length = length

    def learn_from(self, saved: Checkpoint) -> None:
        """Take over what the saving loader had found out, and a resumed epoch may not show again."""
        self.counters.update(saved.counters)
        if saved.rest and saved.layout and saved.layout.stock in ("sequential", "random"):
            self.dataset_length = saved.shape["dataset length"]

    def switch_to(self, new: Pass) -> None:
        if self.make_prefetch and not new.prefetch:
            new.prefetch = self.make_prefetch()
        current = self.current()
        self.interrupted, self.latest = None if current is new else current, new
        self.members_before_start = None  # Cleared here, since a signal handler may save as this returns.

    def current(self) -> Pass | None:
        """Return the pass whose position a checkpoint should save.

        That is the pass used last, unless it was a brief peek, such as `next(iter(loader))`, in the middle of another.
        """
        latest, other = self.latest, self.interrupted
        if not (latest and other) or latest.is_live or latest.epoch.finished:
            return latest
        is_resumable = other.is_live and not other.epoch.finished
        return other if is_resumable and other.epoch.batches >= latest.epoch.batches else latest

    def checkpoint_to_apply(self) -> Checkpoint | None:
        """Return the loaded checkpoint, unless an iterator that can still be used has begun from it.

        A framework's iterator does not count, since Lightning discards an unused one and asks for another.
        """
        if self.checkpoint is None:
            return None
        passes = (each for each in (self.latest, self.interrupted) if each and each.is_live and not each.prefetch)
        return None if any(each.checkpoint is self.checkpoint for each in passes) else self.checkpoint

    def first_iterator(self, loader: DataLoader[Any], make: Callable[[], Any]) -> Any:
        """Return a new iterator from `make`, ready to continue from any loaded checkpoint.

        If a framework cut the saved epoch short, persistent workers first make the batches that had been drawn for it,
        as they would have done without the interruption.
        """
        saved = self.checkpoint_to_apply()
        if saved and saved.finished and saved.random_at_save:
            randomness.restore(saved.random_at_save)  # Lightning may discard an unused iterator and ask for another.
        if not (saved and saved.finished and saved.continues_pool and saved.pending):
            return make()
        epochs = {path: value for path, value in capture_members(loader).items() if type(value) is int}
        self.checkpoint = replace(saved, finished=False, random_at_save=None)
        try:
            iterator = make()
        finally:
            self.checkpoint = saved
        restore_members(loader, epochs)
        iterator._checkpoint = saved
        iterator._reset(loader)
        return iterator

    def position(self, loader: DataLoader[Any]) -> Checkpoint:
        # Once an iterator has begun the next epoch, it has drawn seeds that a state from between epochs lacks.
        if self.checkpoint and (not self.checkpoint.finished or self.checkpoint_to_apply()):
            return self.checkpoint
        current = self.current()
        held_back = current and current.prefetch and current.prefetch.position()
        saved = held_back or checkpoint.take(loader, current.epoch if current else None)
        numbers, shape = capture_numbers(loader), checkpoint.known_shape(loader, self.dataset_length)
        if self.members_before_start is not None:
            saved, numbers = replace(saved, members=self.members_before_start), self.numbers_before_start
        counters = self.counters | (current.counters() if current and not saved.finished else set())
        is_length_known = shape["dataset length"] or shape["num_workers"] is not None
        return replace(
            saved,
            shape=shape | {"number of batches": None} if saved.rest else shape,
            bad_samples=tuple((*each,) for each in self.reporter.bad_samples.values()),
            layout=layout_of(loader),
            drawn=_drawn(loader, current.epoch, saved) if current and not saved.finished else None,
            counters={path: numbers.get(path) for path in sorted(counters)},
            dataset_sizes={} if is_length_known else dataset_size.sizes_in(loader.dataset),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {"reporter": self.reporter, "checkpoint": self.checkpoint}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        """Restore all but the memory measurements, since a pickle may be loaded on another machine."""
        vars(self).update(vars(LoaderState(fields["reporter"], checkpoint=fields["checkpoint"])))


def _drawn(loader: DataLoader[Any], epoch: Epoch, saved: Checkpoint) -> Drawn | None:
    if not epoch.ledger:
        return None
    drawn = epoch.ledger.summary(saved.pulled, [position for position, _, _ in saved.pending])
    is_large = drawn and drawn.seen and drawn.seen.size_bytes > _MAX_SPARE_TALLY_BYTES
    if drawn and is_large and not saved.rest and is_known_to_repeat(loader):
        return drawn._replace(seen=None)
    return drawn
