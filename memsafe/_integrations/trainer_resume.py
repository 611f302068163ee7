"""Keeps each rank's loader state in the Hugging Face Trainer's checkpoints, in a file beside its random state.

The Trainer resumes through a second loader that skips batches, whose workers would start afresh. That loader is given
the iterator of the first, brought to the saved position. This module is imported only while a Trainer is training.
"""

import contextlib
import itertools
import os
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SkipBatchSampler
from accelerate.utils import gather_object
from transformers import TrainerCallback

from memsafe._base import notices
from memsafe._checkpoint import checkpoint, resume
from memsafe._checkpoint.checkpoint import Checkpoint
from memsafe._inspection import randomness
from memsafe._loader.framework_prefetch import FrameworkPrefetch, frames_of
from memsafe._loader.state import LoaderState

_warned_trainers: "weakref.WeakSet[Any]" = weakref.WeakSet()


class AcceleratePrefetch(FrameworkPrefetch):
    """A prepared loader holds one step's batches back, until it has given its last."""

    def __init__(self, loader: Any, prepared: Any) -> None:
        super().__init__(loader, _batches_per_read(prepared))
        self.prepared = prepared

    def position(self) -> Checkpoint | None:
        return None if getattr(self.prepared, "end_of_dataloader", False) else super().position()


@dataclass
class Run:
    """One call of `train`."""

    prepared: Any
    shown: Any
    """The loader that it holds, as the engine sees that."""
    state: LoaderState
    epoch: int
    """Of the data. For a stream, the Trainer's own count starts again at 0 when it resumes."""
    has_set_random: bool = False
    saved_at_epoch_end: tuple[str, int] | None = None
    """The folder and the step."""


class LoaderCheckpoints(TrainerCallback):
    """No callback is told a checkpoint's folder before it is complete, so two methods of this Trainer are extended."""

    def __init__(self, trainer: Any) -> None:
        self.run: Run | None = None
        self._trainer = trainer
        self._save_rng_state, trainer._save_rng_state = trainer._save_rng_state, self.save_with_rng_state
        self._load_rng_state, trainer._load_rng_state = trainer._load_rng_state, self.load_rng_state
        trainer.add_callback(self)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.run = None

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if not (run := self.run):
            return
        folder, step = run.saved_at_epoch_end or ("", None)
        if step == self._trainer.state.global_step and os.path.isdir(folder):
            self._save(run, folder)  # An evaluation may have drawn since, and a resumed run does not repeat it.
        run.epoch += 1

    def save_with_rng_state(self, output_dir: str) -> None:
        self._save_rng_state(output_dir)
        if self.run:
            self._save(self.run, output_dir)

    def load_rng_state(self, checkpoint: str | None) -> None:
        """In mid-epoch the Trainer calls this after it has read a step's batches, which would undo their draws."""
        with randomness.preserved() if self.run and self.run.has_set_random else contextlib.nullcontext():
            self._load_rng_state(checkpoint)

    def resume(self, run: Run, folder: str, asking: Any) -> Iterator[Any] | None:
        prepared, loader, is_skipping = run.prepared, run.prepared.base_dataloader, asking is not run.prepared
        saved, epoch = self._load(folder, run.shown)
        # One rank reads for all, so either all skip batches or none does.
        if isinstance(prepared, DataLoaderDispatcher) and not all(gather_object([saved is not None])):
            return None
        if not (saved and saved.random_at_save and (is_skipping or saved.finished)):
            return None
        run.state.checkpoint, run.has_set_random = saved, True
        if is_skipping and epoch + saved.finished != run.epoch:
            run.epoch, set_epoch = epoch + saved.finished, prepared.set_epoch
            prepared.set_epoch = lambda _: set_epoch(run.epoch)
        randomness.restore(saved.random_at_save)
        if not is_skipping:
            return None
        prepared.set_epoch(run.epoch)
        asking.skip_batches = 0
        batches: Iterator[Any] = iter(loader)
        if not saved.random_before_read_ahead:
            return batches
        randomness.restore(saved.random_before_read_ahead)
        held_back = list(itertools.islice(batches, _batches_per_read(prepared)))
        randomness.restore(saved.random_at_save)
        return itertools.chain(held_back, batches)

    def _save(self, run: Run, folder: str) -> None:
        path, current = self._path(folder), run.state.current()
        ahead = current and current.prefetch
        if not (isinstance(ahead, AcceleratePrefetch) and ahead.prepared is not None):
            return  # The Trainer has skipped batches by itself, so this epoch's are another loader's.
        try:
            saved = run.state.position(run.shown)
            # A rank that is sent its batches never comes to the end of its own iterator.
            saved = replace(saved, finished=ahead.prepared.end_of_dataloader, random_at_save=randomness.capture())
            contents = {"loader": checkpoint.to_state(saved), "epoch": run.epoch, "settings": self._settings()}
            torch.save(contents, unfinished := path.with_suffix(".tmp"))
            os.replace(unfinished, path)
        except Exception as error:  # The model's checkpoint matters more.
            notices.warn(f"this checkpoint lacks the loader's state, so its augmentations will not resume: {error}")
        else:
            run.saved_at_epoch_end = (folder, self._trainer.state.global_step) if saved.finished else None

    def _load(self, folder: str, loader: Any) -> tuple[Checkpoint | None, int]:
        path = self._path(folder)
        try:
            contents = torch.load(path, weights_only=True)
            saved, now = checkpoint.from_state(contents["loader"]), self._settings() | checkpoint.shape_of(loader)
            if not (problem := resume.differences(contents["settings"] | saved.shape, now)):
                return resume.adapt(saved, loader), contents["epoch"]
        except FileNotFoundError:
            problem = "it is missing, as it is from a run without `memsafe.install()`"
        except Exception as error:
            problem = f"it cannot be read ({error})"
        notices.warn(
            f"resuming without {path}: {problem}. The Trainer skips batches by itself, so random augmentations will "
            "differ from those of an unbroken run."
        )
        return None, 0

    def _path(self, folder: str) -> Path:
        return Path(folder, f"loader_state_{self._trainer.args.process_index}.pth")

    def _settings(self) -> dict[str, int]:
        arguments = self._trainer.args
        return {
            "the step": self._trainer.state.global_step,
            "the number of ranks": arguments.world_size,
            "gradient_accumulation_steps": arguments.gradient_accumulation_steps,
        }


def start(
    trainer: Any, resume_from: str | None, loader: Any, serve: Callable[[Any], tuple[Any, Any, LoaderState]]
) -> Iterator[Any] | None:
    """Call this before making an iterator. The result, if any, is what to give in its place."""
    prepared, asking = trainer.callback_handler.train_dataloader, _prepared_caller()
    if not isinstance(prepared, DataLoaderShard | DataLoaderDispatcher) or asking is None:
        return None
    if not hasattr(prepared, "base_dataloader"):  # It came with Accelerate 0.34.
        if resume_from and not trainer.args.ignore_data_skip:
            _warn_of_old_accelerate(trainer)
        return None
    is_skipping = asking.skip_batches or any(
        type(each) is SkipBatchSampler for each in (loader.batch_sampler, loader.sampler)
    )
    is_training = asking is prepared or (is_skipping and loader.dataset is prepared.dataset)
    if not is_training or asking.base_dataloader is not loader:
        return None
    callbacks = (each for each in trainer.callback_handler.callbacks if isinstance(each, LoaderCheckpoints))
    callback = next(callbacks, None) or LoaderCheckpoints(trainer)
    if callback.run:
        return None
    shown, _, state = serve(prepared.base_dataloader)
    run = callback.run = Run(prepared, shown, state, asking.iteration)
    state.make_prefetch = lambda: AcceleratePrefetch(shown, _prepared_caller())
    return callback.resume(run, resume_from, asking) if resume_from and not trainer.args.ignore_data_skip else None


def _warn_of_old_accelerate(trainer: Any) -> None:
    if trainer not in _warned_trainers:
        _warned_trainers.add(trainer)
        notices.warn(
            "resuming without the loader's state, because this version of Accelerate cannot take it. The Trainer skips "
            "batches by itself, so random augmentations will differ from those of an unbroken run. For an exact "
            "resume, use Accelerate 0.34.2 or newer, both to save and to resume."
        )


def _prepared_caller() -> Any:
    callers = (frame.f_locals.get("self") for frame in frames_of("accelerate"))
    return next((each for each in callers if isinstance(each, DataLoaderShard | DataLoaderDispatcher)), None)


def _batches_per_read(prepared: Any) -> int:
    if isinstance(prepared, DataLoaderDispatcher) and not (
        prepared.split_batches or getattr(prepared, "submesh_tp", None)
    ):
        return int(prepared.state.num_processes)
    return 1
