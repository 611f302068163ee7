"""Makes saving and resuming exact under Lightning, which calls a loader's `state_dict` hooks by itself.

Lightning tells a loader nothing, so this module reads Lightning's objects from the call stack. If they are not there, a
state is saved and loaded as it is.
"""

import math
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import FrameType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from memsafe._base import notices
from memsafe._checkpoint import checkpoint, order, resume
from memsafe._checkpoint.checkpoint import Checkpoint
from memsafe._inspection import randomness
from memsafe._integrations import rank_exchange
from memsafe._loader.framework_prefetch import FrameworkPrefetch, frames_of
from memsafe._sampling.epoch import Epoch, samplers
from memsafe._torch import torch_private

_WAIT_SECONDS = 60.0
# These functions save on one rank, or on each rank at a different time, and the job may be about to be killed.
_EMERGENCY_SAVERS, _EMERGENCY_WAIT_SECONDS = {"on_exception", "_slurm_sigusr_handler_fn"}, 3.0
_random_states: "weakref.WeakKeyDictionary[Any, list[randomness.RandomState]]" = weakref.WeakKeyDictionary()
"""For each Lightning fetcher: the global random states to set as a resumed run requests its first batches.

They are set that late because `on_train_start` may draw numbers after the checkpoint is loaded.
"""
_OLDEST_EXACT_VERSION = (2, 5)
_warned_fit_loops: "weakref.WeakSet[Any]" = weakref.WeakSet()


class LightningPrefetch(FrameworkPrefetch):
    """Tracks the one batch that Lightning prefetches from a loader with no length, and restores the random state."""

    def __init__(self, loader: Any, fetcher: Any, saved: Checkpoint | None) -> None:
        super().__init__(loader)
        self._fetcher = weakref.ref(fetcher)
        if saved and saved.random_at_save:  # Only the first loader's checkpoint has this.
            states = () if saved.finished else (saved.random_before_read_ahead, saved.random_at_save)
            _random_states[fetcher] = [each for each in states if each]
        if saved and not saved.finished and isinstance(loader.dataset, IterableDataset):
            self.counted_batches = saved.batches
        self._is_first = bool(saved and saved.random_at_save)
        last = training_loaders(calling_fit_loop())[-1:]
        is_last = any(getattr(each, "sampler", None) is loader.sampler for each in last)
        # Every loader has drawn its seed by now.
        if saved and saved.finished and is_last and fetcher in _random_states:
            reads_at_once = loader.num_workers and checkpoint.length_of(loader) is None
            _random_states[fetcher] = [randomness.capture()] * (2 if reads_at_once else 1)

    @classmethod
    def of(cls, reference: Callable[[], Any]) -> "LightningPrefetch | None":
        """Return `for_caller` for a memsafe loader. The reference is weak because the loader holds this callback."""
        return None if (loader := reference()) is None else cls.for_caller(loader, loader._loader_state.checkpoint)

    @classmethod
    def for_caller(cls, loader: Any, saved: Checkpoint | None) -> "LightningPrefetch | None":
        fetcher = _caller_with("prefetch_batches")
        return None if fetcher is None else cls(loader, fetcher, saved)

    def note_position(self, epoch: Epoch) -> None:
        if self._is_first and self._fetcher() is not None and (states := _random_states.get(self._fetcher())):
            randomness.restore(states.pop(0))
        if getattr(self._fetcher(), "length", 0) is None:
            self.counted_batches = 0
            super().note_position(epoch)
        elif self.counted_batches:
            self._count_batch(epoch)

    def position(self) -> Checkpoint | None:
        return super().position() if getattr(self._fetcher(), "batches", None) else None

    def length(self) -> int | None:
        return getattr(self._fetcher(), "length", None)

    def is_last_batch(self) -> bool:
        return self.length() == getattr(self._fetcher(), "fetched", 0) + 1

    def wants_more(self) -> bool:
        return not getattr(self._fetcher(), "done", True)

    def agree_on_length(self, smallest: Callable[[int], int | None]) -> None:
        """Lightning stops at a loader's length without asking for more, so lower its limit to the shortest rank's."""
        combined: Any = getattr(self._fetcher(), "combined_loader", None)
        sampler = getattr(self._loader(), "sampler", None)
        for place, loader in enumerate(combined.flattened if getattr(combined, "limits", None) else ()):
            if getattr(loader, "sampler", object()) is sampler and (length := checkpoint.length_of(loader)) is not None:
                asked = vars(combined).setdefault("_memsafe_limits", list(combined.limits))[place]
                agreed = smallest(min(length, asked))
                combined.limits[place] = asked if agreed is None else agreed


def to_state(saved: Checkpoint, loader: Any) -> dict[str, Any]:
    fit_loop = calling_fit_loop()
    if any(each is loader for each in training_loaders(fit_loop)) and "_state_dicts" in _calling_functions():
        return for_checkpoint(saved, fit_loop, loader)
    return checkpoint.to_state(saved)


def for_checkpoint(saved: Checkpoint, fit_loop: Any, loader: Any) -> dict[str, Any]:
    """Return the state for a Lightning checkpoint, adding the global random state and the other ranks' states.

    Lightning itself writes only rank 0's loader state, and no random state.
    """
    number = [id(each) for each in training_loaders(fit_loop) if isinstance(each, DataLoader)].index(id(loader))
    if not (number or saved.random_at_save):
        saved = replace(saved, random_at_save=randomness.capture())
    state, callers = checkpoint.to_state(saved), _calling_functions()
    if "save_checkpoint" not in callers:  # Only that function is meant to run on all ranks.
        return state
    wait_seconds = _EMERGENCY_WAIT_SECONDS if callers & _EMERGENCY_SAVERS else _WAIT_SECONDS
    others = rank_exchange.gather(state, f"{fit_loop.trainer.global_step}/{number}", wait_seconds)
    if missing := [rank for rank, other in enumerate(others, 1) if other is None]:
        notices.warn(
            f"this checkpoint lacks the loader's state on ranks {missing}, which will resume from rank 0's position, "
            "perhaps with other augmentations. Call `save_checkpoint` on every rank, and keep to types that "
            "`weights_only=True` accepts in a dataset's own state."
        )
    return {**state, checkpoint.OTHER_RANKS: others} if others else state


def load_what_was_left_out() -> None:
    """Load the states that Lightning skips when its checkpoint is from the end of an epoch. Call this in `iter()`."""
    if not is_imported():
        return
    warn_if_too_old_to_resume()
    fit_loop = calling_fit_loop()
    loaders = [each for each in training_loaders(fit_loop) if hasattr(each, "load_state_dict")]
    states = getattr(fit_loop, "_combined_loader_states_to_load", ())
    if states and len(states) == len(loaders) and getattr(fit_loop, "is_resuming", True):
        for loader, state in zip(loaders, states, strict=True):
            if _is_ours(loader) and "version" in state:
                loader.load_state_dict(state)
        fit_loop._combined_loader_states_to_load = []


def load(state: Mapping[str, Any], loader: Any) -> Checkpoint | None:
    """Return the checkpoint to continue from, or None if the epoch starts afresh. This also serves plain loops."""
    saved = resume.load(state, loader)
    going_on = saved and _adapt(saved, loader, saved.shape["number of batches"])
    going_on = going_on and resume.adapt(going_on, loader)
    if (fit_loop := calling_fit_loop()) is not None and fit_loop.epoch_loop.batch_progress.is_last_batch:
        recount(fit_loop, loader, math.inf)
    elif fit_loop is not None and going_on and going_on.rest and not going_on.finished:
        length = checkpoint.length_of(torch_private.index_sampler(loader))
        if length is not None:
            recount(fit_loop, loader, max(0, length - order.batches_left(loader, going_on)))
    return going_on


def recount(fit_loop: Any, loader: Any, done: float) -> None:
    """Set Lightning's count of this epoch's batches, if this loader decides the epoch's length.

    Lightning ends the epoch when that count reaches the length, so it must follow a change in the size of a step.
    """
    combined, progress = fit_loop._combined_loader, fit_loop.epoch_loop.batch_progress
    limits = [*(combined.limits or [math.inf])]
    length = min(limits) if combined._mode == "min_size" else max(limits)
    if length < math.inf and getattr(combined.flattened[limits.index(length)], "sampler", None) is loader.sampler:
        # A count at the limit would make Lightning begin the epoch again, so a limited epoch gets one more batch.
        shift = int(min(done, length - (not progress.is_last_batch))) - progress.current.ready
        for name in ("ready", "started", "processed", "completed"):
            setattr(progress.current, name, getattr(progress.current, name) + shift)


def _adapt(saved: Checkpoint, loader: Any, all_batches: int | None) -> Checkpoint | None:
    """Adapt a checkpoint to the point where Lightning will continue, and set the samplers and generators to match."""
    if not any(_frames()):
        return replace(saved, random_at_save=None, random_before_read_ahead=None)
    fit_loop = calling_fit_loop()
    if saved.random_at_save:
        randomness.restore(saved.random_at_save)
    if not _is_epoch_over(fit_loop, saved, all_batches):
        return saved
    epochs = [number for number in (saved.start or saved).members.values() if type(number) is int]
    coming = max(epochs) + bool(saved.start) if epochs else None
    if fit_loop is not None and (saved.rest or not epochs):  # The sampler may be one that other ranks have brought.
        coming = fit_loop.epoch_progress.current.started
    for sampler in samplers(loader):
        if hasattr(sampler, "set_epoch") and coming is not None:  # Lightning starts iterating before it sets the epoch.
            sampler.set_epoch(coming)
    if getattr(getattr(fit_loop, "trainer", None), "reload_dataloaders_every_n_epochs", 0) == 1:
        return None  # The next epoch would have had a new loader.
    return replace(saved, finished=True)


def warn_if_too_old_to_resume() -> None:
    """Lightning has kept loader states since 2.2, and has counted a resumed epoch's batches rightly since 2.5."""
    fit_loop = _caller_with("epoch_progress")
    if fit_loop is None or fit_loop in _warned_fit_loops or not getattr(fit_loop.trainer, "ckpt_path", None):
        return
    version = getattr(sys.modules.get(type(fit_loop).__module__.partition(".")[0]), "__version__", "")
    if (match := re.match(r"(\d+)\.(\d+)", version)) and tuple(map(int, match.groups())) < _OLDEST_EXACT_VERSION:
        _warned_fit_loops.add(fit_loop)
        notices.warn(
            f"Lightning {version} may repeat or skip batches when it resumes, as it does with the stock loader. For an "
            "exact resume, use Lightning 2.5 or newer, both to save and to resume."
        )


def calling_fit_loop() -> Any:
    return _caller_with("_combined_loader_states_to_load")


def training_loaders(fit_loop: Any) -> list[Any]:
    return list(getattr(getattr(fit_loop, "_combined_loader", None), "flattened", ()))


def _is_epoch_over(fit_loop: Any, saved: Checkpoint, all_batches: int | None) -> bool:
    """Return whether Lightning will go on with the next epoch.

    It never asks for the batch after an epoch's last, so the state alone may not show that the epoch has finished.
    """
    if fit_loop is None:
        return saved.finished or saved.batches == all_batches
    return bool(fit_loop.epoch_loop.batch_progress.is_last_batch or (saved.batches and not fit_loop.restarting))


def _is_ours(loader: Any) -> bool:
    return hasattr(type(loader), "_loader_state")


def is_imported() -> bool:
    return "lightning" in sys.modules or "pytorch_lightning" in sys.modules


def _caller_with(attribute: str) -> Any:
    callers = (frame.f_locals.get("self") for frame in _frames())
    return next((caller for caller in callers if hasattr(caller, attribute)), None)


def _calling_functions() -> set[str]:
    return {frame.f_code.co_name for frame in _frames()}


def _frames() -> Iterator[FrameType]:
    return frames_of("lightning", "pytorch_lightning")
