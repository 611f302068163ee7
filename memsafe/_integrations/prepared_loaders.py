"""Saves and resumes a loader that Accelerate has prepared. The Trainer and `Accelerator.load_state` both use this.

Accelerate resumes through a second loader that skips batches, whose workers would start afresh. That loader is given
the iterator of the first, brought to the saved position. This module is imported only after Accelerate.
"""

import itertools
import os
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SkipBatchSampler
from torch.utils.data import DataLoader, IterableDataset

from memsafe._base import notices
from memsafe._checkpoint import checkpoint, order, resume
from memsafe._checkpoint.checkpoint import Checkpoint
from memsafe._inspection import randomness
from memsafe._integrations.served import STARTS_AGAIN, Serve, Served, cause_of
from memsafe._loader import rank_store
from memsafe._loader.even_ranks import Agreement
from memsafe._loader.framework_prefetch import FrameworkPrefetch, frames_of
from memsafe._sampling.epoch import Epoch
from memsafe._torch import torch_private

RANKS = "the number of ranks"
_AGREEMENT_SECONDS, _UNTRAINED_STEPS = 120.0, 4
_CANNOT_RESUME = -1


class AcceleratePrefetch(FrameworkPrefetch):
    """A prepared loader holds one step's batches back, until it has given its last."""

    def __init__(self, loader: Any, prepared: Any, asking: Any) -> None:
        super().__init__(loader, _batches_per_read(prepared))
        # The prepared loader owns this object, but nothing else keeps a loader that skips batches.
        self._asking = weakref.ref(asking) if asking is prepared else lambda: asking
        self.epoch = asking.iteration
        self._graphs_at_start, self.has_trained = torch_private.autograd_count(), False
        self.resumed_at = 0
        """If the loop may not know that this pass has been resumed: the number of batches that it leaves out."""

    def is_finished(self) -> bool:
        return bool(getattr(self._asking(), "end_of_dataloader", False))

    def note_position(self, epoch: Epoch) -> None:
        self.has_trained = torch_private.autograd_count() != self._graphs_at_start
        super().note_position(epoch)
        # A loop that accumulates gradients may take a few batches before it trains on them.
        steps = (self._batches - 1) // self._group_batches - 1
        if self.resumed_at and not self.has_trained and steps >= min(self.resumed_at, _UNTRAINED_STEPS):
            resumed_at, self.resumed_at = self.resumed_at, 0
            notices.warn(
                f"`load_state` has resumed this epoch after batch {resumed_at}, but the loop has not trained on the "
                "batches since. If it skips batches by itself, those samples are lost. Remove that, or use "
                "`skip_first_batches`, which never skips a batch twice."
            )

    def position(self) -> Checkpoint | None:
        return None if self.is_finished() else super().position()


class Resume(NamedTuple):
    """Where a prepared loader goes on."""

    saved: Checkpoint | None
    """None if the epoch starts again, or if another rank reads for this one."""
    epoch: int
    done: int = 0
    """How many of this loader's batches the finished part of the epoch stands for."""
    is_finished: bool = False
    """Whether the saved epoch was over, so that `epoch` is the one after it."""
    is_recounted: bool = False
    """Whether the layout has changed during this epoch, so that the loop's own count of batches is of no use."""


@dataclass
class Tracked:
    """What is known of one prepared loader."""

    served: Served
    is_bypassed: bool = False
    """True after a loader that skips batches has run in its place, without its state."""

    def current(self) -> AcceleratePrefetch | None:
        current = self.served.state.current()
        is_known = current and isinstance(current.prefetch, AcceleratePrefetch) and not self.is_bypassed
        return current.prefetch if is_known else None  # type: ignore[return-value, union-attr]

    def is_finished(self) -> bool:
        return bool((current := self.current()) and current.is_finished())


tracked: "weakref.WeakKeyDictionary[Any, Tracked]" = weakref.WeakKeyDictionary()


def is_prepared(loader: object) -> bool:
    """Return whether this is Accelerate's loader around a stock one. `base_dataloader` came with Accelerate 0.34."""
    is_accelerates = isinstance(loader, DataLoaderShard | DataLoaderDispatcher)
    return is_accelerates and type(getattr(loader, "base_dataloader", None)) is DataLoader


def caller() -> Any:
    """Return the innermost of Accelerate's loaders on the call stack."""
    callers = (frame.f_locals.get("self") for frame in frames_of("accelerate"))
    return next((each for each in callers if isinstance(each, DataLoaderShard | DataLoaderDispatcher)), None)


def batches_skipped_by(asking: Any) -> int:
    """Return the number that `skip_first_batches` was given, if that made this loader."""
    return int((asking if (skipper := _skipper(asking)) is None else skipper).skip_batches)


def stands_in_for(asking: Any, prepared: Any) -> bool:
    """Return whether `asking` is the prepared loader, or was made from it by `skip_first_batches`."""
    if asking is prepared:
        return True
    if (skipper := _skipper(asking)) is not None:
        return any(skipper.batch_sampler is each for each in (prepared.batch_sampler, prepared.sampler))
    is_copy = asking.dataset is prepared.dataset and not vars(asking).get("_is_accelerate_prepared")
    return is_copy and isinstance(asking.dataset, IterableDataset)


def track(prepared: Any, serve: Serve) -> Tracked:
    """Have each pass over this loader note the position that the loop has reached."""
    record = tracked.setdefault(prepared, Tracked(served := serve(prepared.base_dataloader)))
    record.served, reference = served, weakref.ref(prepared)

    def make_prefetch() -> AcceleratePrefetch | None:
        if (prepared := reference()) is None or (asking := caller()) is None:
            return None
        tracked[prepared].is_bypassed = False
        return AcceleratePrefetch(tracked[prepared].served.shown, prepared, asking)

    served.state.make_prefetch = make_prefetch
    return record


def snapshot(prepared: Any, settings: dict[str, int], *, ends_epoch: bool = False) -> dict[str, Any] | None:
    """Return what `load` needs, or None if the position is not known."""
    if (record := tracked.get(prepared)) is None or (current := record.current()) is None:
        return None
    saved = record.served.state.position(record.served.shown)
    # A rank that is sent its batches never comes to the end of its own iterator.
    saved = replace(saved, finished=ends_epoch or current.is_finished(), random_at_save=randomness.capture())
    return {"loader": checkpoint.to_state(saved), "epoch": current.epoch, "settings": settings}


def write(contents: object, path: Path) -> None:
    torch.save(contents, unfinished := path.with_suffix(".tmp"))
    os.replace(unfinished, path)


def read(folder: str, name: str, rank: int, ranks: int) -> Any:
    """Return this rank's file or, if the number of ranks has changed, the first rank's."""
    paths = sorted(Path(folder).glob(name.format("*")), key=lambda path: (len(path.name), path.name))
    own = Path(folder, name.format(rank))
    first = torch.load(paths[0] if paths else own, weights_only=True)
    return torch.load(own, weights_only=True) if first["settings"][RANKS] == ranks and own != paths[0] else first


def load(contents: dict[str, Any], prepared: Any, served: Served, ranks: int) -> Resume:
    """Adapt a snapshot to this loader. Raise if that fails and the framework's own skipping is likely to be right."""
    saved, epoch = resume.load(contents["loader"], served.shown), contents["epoch"]
    assert saved
    shape = {key: it for key, it in checkpoint.shape_of(served.shown).items() if key not in checkpoint.LENGTHS}
    changes = resume.differences(saved.shape | contents["settings"], shape | {RANKS: ranks})
    is_dispatcher = isinstance(prepared, DataLoaderDispatcher)
    if is_dispatcher and prepared.state.process_index and changes:
        return Resume(None, epoch + saved.finished, is_finished=saved.finished, is_recounted=True)
    if is_dispatcher and saved.layout:  # One rank reads for all, so their number does not change its batches.
        saved = replace(saved, layout=saved.layout._replace(world_size=ranks))
    try:
        if changes and not (saved.layout or saved.finished):
            raise ValueError(f"{changes}, and a state from this earlier memsafe does not say how to share out the rest")
        saved = resume.adapt(saved, served.for_resume().shown)
    except ValueError as error:
        if not changes or served.options.exact:
            raise
        notices.warn(f"{cause_of(error)}. {STARTS_AGAIN}")
        return Resume(None, epoch, is_recounted=True)
    if saved.finished:
        return Resume(saved, epoch + 1, is_finished=True)
    group, length = _batches_per_read(prepared), checkpoint.length_of(prepared) if saved.rest else None
    done = max(0, length + -order.batches_left(served.shown, saved) // group) if length else saved.batches // group
    return Resume(saved, epoch, done, is_recounted=bool(changes or saved.rest))


def agreed(found: Resume | None, prepared: Any, served: Served) -> Resume | None:
    """Return `found` if every rank can resume, since otherwise they would run different numbers of steps."""
    if not rank_store.has_other_ranks() or (found and found.is_finished):
        return found
    is_sent_batches = isinstance(prepared, DataLoaderDispatcher) and prepared.state.process_index
    agreement = Agreement(f"{rank_store.key_of(served.shown)}/resume", served.state.reporter)
    if found is None:
        agreement.smallest(_CANNOT_RESUME, 0.0)
        return None
    done = agreement.smallest(sys.maxsize if is_sent_batches else found.done, _AGREEMENT_SECONDS)
    if done is None or done == _CANNOT_RESUME:
        notices.warn(
            "resuming without the loader's state, because not every rank could load one. Samples are lost or repeated "
            "unless the framework's own skipping of batches finds the same order."
        )
        return None
    if is_sent_batches:
        return found._replace(done=done)
    return found if done or not found.done else Resume(None, found.epoch, is_recounted=True)


def hand_over(found: Resume, prepared: Any, asking: Any) -> Iterator[Any]:
    """Return the prepared loader's batches from its saved position, for `asking` to give in place of its own."""
    loader, saved = prepared.base_dataloader, found.saved
    stop_workers(prepared)
    tracked[prepared].served.state.checkpoint = saved
    prepared.set_epoch(found.epoch)
    asking.skip_batches, asking.iteration = 0, found.epoch
    batches: Iterator[Any] = iter(loader)
    if not (saved and saved.random_before_read_ahead and not saved.finished):
        return batches
    with randomness.preserved():  # The saved run read these batches before its last step.
        randomness.restore(saved.random_before_read_ahead)
        return _HeldBack(list(itertools.islice(batches, _batches_per_read(prepared))), batches)


def stop_workers(prepared: Any) -> None:
    """Stop any persistent workers, which would go on from their own state."""
    loader = prepared.base_dataloader
    if loader._iterator is not None:
        loader._iterator._shutdown_workers()
        loader._iterator = None


def note_bypass(asking: Any) -> None:
    """Record that a loader which skips batches is about to run without any state."""
    for prepared, record in tracked.items():
        record.is_bypassed |= asking is not prepared and asking not in tracked and stands_in_for(asking, prepared)


class _HeldBack:
    """Gives some batches ahead of an iterator's. Stock may keep it for later epochs, so it passes for that iterator."""

    def __init__(self, first: list[Any], rest: Any) -> None:
        self._first, self._rest = first, rest

    def __iter__(self) -> "_HeldBack":
        return self

    def __next__(self) -> Any:
        return self._first.pop(0) if self._first else next(self._rest)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._rest, name)


def _skipper(asking: Any) -> Any:
    return next((each for each in (asking.batch_sampler, asking.sampler) if type(each) is SkipBatchSampler), None)


def _batches_per_read(prepared: Any) -> int:
    if isinstance(prepared, DataLoaderDispatcher) and not (
        prepared.split_batches or getattr(prepared, "submesh_tp", None)
    ):
        return int(prepared.state.num_processes)
    return 1
