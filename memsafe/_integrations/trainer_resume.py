"""Keeps each rank's loader state in the Hugging Face Trainer's checkpoints, in a file beside its random state.

The Trainer works out its place from `global_step`, which misleads it once the size of a step has changed. So it is told
the epoch, the batches to skip and the last step. This module is imported only while a Trainer is training.
"""

import contextlib
import json
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.utils.data import IterableDataset
from transformers import TrainerCallback

from memsafe._base import notices
from memsafe._checkpoint import checkpoint, resume
from memsafe._inspection import randomness
from memsafe._integrations import prepared_loaders
from memsafe._integrations.prepared_loaders import RANKS, Resume
from memsafe._integrations.served import Serve, cause_of
from memsafe._loader.framework_prefetch import frames_of

_FILE_NAME, _STEP = "loader_state_{}.pth", "the step"
_COUNTING_METHODS = "set_initial_training_values", "_init_training_state"
_warned_trainers: "weakref.WeakSet[Any]" = weakref.WeakSet()


@dataclass
class Run:
    """One call of `train`."""

    prepared: Any
    found: Resume | None = None
    step: int = 0
    """The `global_step` at which it resumed."""
    start: tuple[int, int] | None = None
    """The epoch at which the Trainer must start, and the batches that it must count as done."""
    epoch: int | None = None
    """The data's epoch, once it has begun. For a stream, the Trainer's own count starts again at 0 when it resumes."""
    has_set_random: bool = False
    saved_at_epoch_end: tuple[str, int] | None = None
    """The folder and the step."""


class LoaderCheckpoints(TrainerCallback):
    """No callback can move the loop or is told a checkpoint's folder in time, so this extends Trainer methods."""

    def __init__(self, trainer: Any, serve: Serve) -> None:
        self.run: Run | None = None
        self.is_expected = False
        """Whether the coming run's loader was built under `install()`. This callback outlives `uninstall()`."""
        self._trainer, self._serve = trainer, serve
        self._can_recount = all(hasattr(trainer, name) for name in _COUNTING_METHODS)
        names = "_save_rng_state", "_load_rng_state", *_COUNTING_METHODS * self._can_recount
        self._stock = {name: getattr(trainer, name) for name in names}
        for name in names:
            setattr(trainer, name, getattr(self, name))
        trainer.add_callback(self)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        if not self._can_recount:
            self.run = None

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.is_expected = False  # An evaluation may have built a loader.

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        if not (run := self.run) or run.epoch is None:
            return
        folder, step = run.saved_at_epoch_end or ("", None)
        if step == self._trainer.state.global_step and os.path.isdir(folder):
            self._save(run, folder)  # An evaluation may have drawn since, and a resumed run does not repeat it.
        run.epoch += 1

    def set_initial_training_values(self, args: Any, dataloader: Any, *others: Any, **keywords: Any) -> Any:
        values = self._stock["set_initial_training_values"](args, dataloader, *others, **keywords)
        is_served, self.is_expected = self.is_expected and prepared_loaders.is_prepared(dataloader), False
        self.run = run = self._begin(dataloader, can_recount=True) if is_served else None
        if not (run and run.found and len(values) == 7):
            return values
        epochs, steps_per_epoch, *sizes, batches, max_steps = values
        if checkpoint.length_of(dataloader) != batches:  # With no length, `global_step` alone decides.
            return values
        accumulated, (_, epoch, done, *_) = args.gradient_accumulation_steps, run.found
        if done >= batches:
            epoch, done, run.found = epoch + 1, 0, None
        run.start = epoch, done - done % accumulated
        # The step that an unbroken run with these settings would have reached.
        step = (epoch + 1) * steps_per_epoch + (done - batches) // accumulated
        if args.max_steps > 0:
            return -((run.step - step - max_steps) // steps_per_epoch), steps_per_epoch, *sizes, batches, max_steps
        return epochs, steps_per_epoch, *sizes, batches, max_steps + run.step - step

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> Any:
        start = self._stock["_init_training_state"](*arguments, **keywords)
        return (self.run and self.run.start) or start

    def _save_rng_state(self, output_dir: str) -> None:
        self._stock["_save_rng_state"](output_dir)
        if self.run:
            self._save(self.run, output_dir)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """In mid-epoch the Trainer calls this after it has read a step's batches, which would undo their draws."""
        with randomness.preserved() if self.run and self.run.has_set_random else contextlib.nullcontext():
            self._stock["_load_rng_state"](checkpoint)

    def first_batches(self, prepared: Any, asking: Any) -> Iterator[Any] | None:
        """Return what the run's first epoch must use in place of a new iterator, if anything."""
        run = self.run = self.run or self._begin(prepared, can_recount=False)
        if run.epoch is not None or run.prepared is not prepared:
            return None
        run.epoch, found = asking.iteration, run.found
        if not found:
            return None
        if found.epoch != run.epoch:
            run.epoch, set_epoch = found.epoch, prepared.set_epoch
            prepared.set_epoch = lambda _: set_epoch(run.epoch)
        if found.saved and found.saved.random_at_save:
            run.has_set_random = True
            randomness.restore(found.saved.random_at_save)
        batches = prepared_loaders.hand_over(found, prepared, asking)
        is_counted_stream = run.start and found.done and isinstance(prepared.dataset, IterableDataset)
        if is_counted_stream and found.saved and (current := prepared_loaders.tracked[prepared].current()):
            current.counted_batches = found.saved.batches
        return batches

    def _begin(self, prepared: Any, *, can_recount: bool) -> Run:
        served, run, arguments = prepared_loaders.track(prepared, self._serve).served, Run(prepared), self._trainer.args
        if not (folder := _folder_to_resume_from(self._trainer)):
            return run
        try:
            contents = prepared_loaders.read(folder, _FILE_NAME, arguments.process_index, arguments.world_size)
            run.step = contents["settings"][_STEP]
            required = {_STEP: _step_of(folder)} if can_recount else self._settings()
            if problem := resume.differences(contents["settings"], required):
                raise ValueError(problem)
            run.found = prepared_loaders.load(contents, prepared, served, arguments.world_size)
            if run.found.is_recounted and not can_recount:
                run.found = None
                raise ValueError("the batches have changed, and this version of Transformers cannot be told so")
        except Exception as error:
            if served.options.exact:
                raise
            is_missing = type(error) is FileNotFoundError
            cause = "it is missing, as it is from a run without `memsafe.install()`" if is_missing else cause_of(error)
            notices.warn(
                f"resuming without {self._path(folder)}: {cause}. The Trainer skips batches by itself, so random "
                "augmentations will differ from those of an unbroken run. If the data, the batch size, the "
                "accumulation or the number of ranks has changed, samples are also lost or repeated."
            )
        run.found = prepared_loaders.agreed(run.found, prepared, served)
        return run

    def _save(self, run: Run, folder: str) -> None:
        try:
            if not (contents := prepared_loaders.snapshot(run.prepared, self._settings())):
                return  # The Trainer has skipped batches by itself, so this epoch's are another loader's.
            prepared_loaders.write(contents, self._path(folder))
        except Exception as error:  # The model's checkpoint matters more.
            notices.warn(f"this checkpoint lacks the loader's state, so it will resume as on stock: {error}")
        else:
            is_over = prepared_loaders.tracked[run.prepared].is_finished()
            run.saved_at_epoch_end = (folder, self._trainer.state.global_step) if is_over else None

    def _path(self, folder: str) -> Path:
        return Path(folder, _FILE_NAME.format(self._trainer.args.process_index))

    def _settings(self) -> dict[str, int]:
        arguments = self._trainer.args
        return {
            _STEP: self._trainer.state.global_step,
            RANKS: arguments.world_size,
            "gradient_accumulation_steps": arguments.gradient_accumulation_steps,
        }


def join(trainer: Any, serve: Serve) -> LoaderCheckpoints:
    callbacks = (each for each in trainer.callback_handler.callbacks if isinstance(each, LoaderCheckpoints))
    return next(callbacks, None) or LoaderCheckpoints(trainer, serve)


def start(trainer: Any, asking: Any, serve: Serve) -> Iterator[Any] | None:
    """Call this before making an iterator for `asking`. The result, if any, is what to give in its place."""
    prepared = trainer.callback_handler.train_dataloader
    if prepared_loaders.is_prepared(prepared) and prepared_loaders.stands_in_for(asking, prepared):
        return join(trainer, serve).first_batches(prepared, asking)
    if not hasattr(asking, "base_dataloader") and _folder_to_resume_from(trainer) and trainer not in _warned_trainers:
        _warned_trainers.add(trainer)
        notices.warn(
            "resuming without the loader's state, because this version of Accelerate cannot take it. The Trainer skips "
            "batches by itself, so random augmentations will differ from those of an unbroken run. For an exact "
            "resume, use Accelerate 0.34.2 or newer, both to save and to resume."
        )
    return None


def _step_of(folder: str) -> int:
    return int(json.loads(Path(folder, "trainer_state.json").read_text(encoding="utf-8"))["global_step"])


def _folder_to_resume_from(trainer: Any) -> str | None:
    frames = (each for each in frames_of("transformers") if each.f_code.co_name == "_inner_training_loop")
    folder: str | None = next((each.f_locals.get("resume_from_checkpoint") for each in frames), None)
    return None if trainer.args.ignore_data_skip else folder
