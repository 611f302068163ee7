"""Saves and resumes a stock loader's position in Lightning and Trainer checkpoints, under `install()`.

A stock loader has no `state_dict`, so the framework is found on the call stack. The state is stored where a run without
memsafe will ignore it.
"""

import functools
import io
import sys
import weakref
from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from memsafe._base import notices
from memsafe._integrations import lightning
from memsafe._loader import service
from memsafe._loader.framework_prefetch import frames_of
from memsafe._loader.options import Options
from memsafe._loader.state import LoaderState

_LIGHTNING_KEY = "memsafe_loaders"


class Served(NamedTuple):
    """What the engine needs to run a stock loader: the loader or a view of it, its options and its state."""

    shown: Any
    options: Options
    state: LoaderState


Serve = Callable[[Any], Served]


def make_iterator(loader: DataLoader[Any], serve: Serve) -> Any:
    if (resumed := _join_trainer(loader, serve)) is not None:
        return resumed
    _join_lightning(loader, serve)
    shown, options, state = serve(loader)
    return state.first_iterator(shown, lambda: service.make_iterator(shown, state, options))


def _join_trainer(loader: DataLoader[Any], serve: Serve) -> Any:
    if "transformers.trainer" not in sys.modules:
        return None
    frames = {frame.f_code.co_name: frame for frame in frames_of("transformers")}
    if "_inner_training_loop" not in frames or "call_event" in frames:  # `call_event` means a callback is reading.
        return None
    from memsafe._integrations import trainer_resume

    arguments = frames["_inner_training_loop"].f_locals
    return trainer_resume.start(arguments["self"], arguments.get("resume_from_checkpoint"), loader, serve)


def _join_lightning(loader: DataLoader[Any], serve: Serve) -> None:
    """Make Lightning's checkpoints include the stock loaders' states, and load any that were restored.

    The states are stored in its progress counters. Lightning has discarded the checkpoint by the time a loader starts,
    but it keeps every key of those counters.
    """
    lightning.warn_if_too_old_to_resume()
    fit_loop = lightning.calling_fit_loop()
    loaders = _stock_loaders(fit_loop)
    if not any(each is loader for each in loaders):
        return
    progress = fit_loop.epoch_progress
    progress.state_dict = functools.partial(_progress_and_loaders, fit_loop, serve)
    states = vars(progress.total).pop(_LIGHTNING_KEY, ())
    for each, saved in zip(loaders, states if len(states) == len(loaders) else (), strict=False):
        if saved:
            served = serve(each)
            served.state.checkpoint = lightning.load(saved, served.shown)
    serve(loader).state.make_prefetch = functools.partial(_lightning_prefetch, weakref.ref(loader), serve)


def _lightning_prefetch(loader: Callable[[], Any], serve: Serve) -> lightning.LightningPrefetch | None:
    shown, _, state = serve(loader())
    return lightning.LightningPrefetch.for_caller(shown, state.checkpoint)


def _progress_and_loaders(fit_loop: Any, serve: Serve) -> dict[str, Any]:
    progress: dict[str, Any] = type(fit_loop.epoch_progress).state_dict(fit_loop.epoch_progress)
    try:
        states = [
            lightning.for_checkpoint(state.position(shown), fit_loop, loader) if state.latest else None
            for loader in _stock_loaders(fit_loop)
            for shown, _, state in [serve(loader)]
        ]
        torch.save(states, file := io.BytesIO())  # Check that it loads, since a dataset's state may hold anything.
        progress["total"][_LIGHTNING_KEY] = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except Exception as error:  # Saving the model matters more than the loader's state.
        problem = "`weights_only=True` refuses a dataset's own state" if type(error) is UnpicklingError else error
        notices.warn(f"this checkpoint lacks the loader's state, so it will resume as on stock: {problem}")
    return progress


def _stock_loaders(fit_loop: Any) -> list[Any]:
    loaders = lightning.training_loaders(fit_loop)
    return [each for each in loaders if issubclass(type(each), DataLoader) and not hasattr(each, "state_dict")]
