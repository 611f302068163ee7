"""Saves and resumes a stock loader's position in the frameworks' checkpoints, under `install()`.

A stock loader has no `state_dict`, so the framework is found on the call stack. The state is stored where a run without
memsafe will ignore it.
"""

import functools
import io
import sys
import weakref
from collections.abc import Callable, Iterator
from pickle import UnpicklingError
from typing import Any

import torch
from torch.utils.data import DataLoader

from memsafe._base import notices
from memsafe._integrations import lightning
from memsafe._integrations.served import STARTS_AGAIN, Serve, Served, cause_of
from memsafe._loader import service
from memsafe._loader.framework_prefetch import frames_of

_LIGHTNING_KEY = "memsafe_loaders"


def make_iterator(loader: DataLoader[Any], serve: Serve) -> Any:
    if (resumed := _join_accelerate(loader, serve)) is not None:
        return resumed
    _join_lightning(loader, serve)
    served = serve(loader)
    shown, options, state = served.for_resume() if served.state.checkpoint else served
    try:
        return state.first_iterator(shown, lambda: service.make_iterator(shown, state, options))
    except ValueError as error:  # Some samplers show only when they run that the state does not fit.
        if options.exact or not state.checkpoint or not str(error).startswith("this loader state"):
            raise
        notices.warn(
            f"{cause_of(error)}. The epoch starts again, so samples are repeated. Others are lost if the framework "
            "counts the earlier batches towards its end."
        )
    state.checkpoint = None
    return service.make_iterator(shown, state, options)


def join_trainer(serve: Serve) -> None:
    """Call this as a loader is built. The Trainer builds its own just before it counts its steps."""
    if (trainer := _training_trainer()) is not None and "accelerate.data_loader" in sys.modules:
        from memsafe._integrations import trainer_resume

        trainer_resume.join(trainer, serve).is_expected = True


def accelerates_functions(serve: Serve) -> Iterator[tuple[Any, str, Any]]:
    """Yield the owner, the name and the replacement of each function that `save_state` and `load_state` end in."""
    module = sys.modules.get("accelerate.accelerator")
    for verb in ("save", "load"):
        stock = getattr(module, name := f"{verb}_accelerator_state", None)
        if stock and not hasattr(stock, "resumes_loaders"):
            from memsafe._integrations import accelerate_resume

            yield module, name, accelerate_resume.extended(stock, getattr(accelerate_resume, verb), serve)


def _training_trainer() -> Any:
    if "transformers.trainer" not in sys.modules:
        return None
    frames = {frame.f_code.co_name: frame for frame in frames_of("transformers")}
    if "_inner_training_loop" not in frames or "call_event" in frames:  # `call_event` means a callback is reading.
        return None
    return frames["_inner_training_loop"].f_locals["self"]


def _join_accelerate(loader: DataLoader[Any], serve: Serve) -> Any:
    if "accelerate.data_loader" not in sys.modules or not any(frames_of("accelerate")):
        return None
    from memsafe._integrations import prepared_loaders

    asking, batches = prepared_loaders.caller(), None
    if asking is None or getattr(asking, "base_dataloader", asking) is not loader:
        return None
    if (trainer := _training_trainer()) is not None:
        from memsafe._integrations import trainer_resume

        batches = trainer_resume.start(trainer, asking, serve)
    elif prepared_loaders.is_prepared(asking):
        from memsafe._integrations import accelerate_resume

        batches = accelerate_resume.start(asking, serve)
    if batches is None:
        prepared_loaders.note_bypass(asking)
    return batches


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
            _load_for_lightning(saved, serve(each), fit_loop)
    serve(loader).state.make_prefetch = functools.partial(_lightning_prefetch, weakref.ref(loader), serve)


def _load_for_lightning(saved: dict[str, Any], served: Served, fit_loop: Any) -> None:
    """Lightning alone would go on in any case, so a state that does not fit is an error only with `exact=True`."""
    try:
        served.state.checkpoint = lightning.load(saved, served.for_resume().shown)
    except ValueError as error:
        if served.options.exact:
            raise
        if fit_loop.restarting and not fit_loop.epoch_loop.batch_progress.is_last_batch:
            lightning.recount(fit_loop, served.shown, 0)
            notices.warn(f"{cause_of(error)}. {STARTS_AGAIN}")
        else:
            notices.warn(f"{cause_of(error)}. The next epoch is whole, but may be shuffled and augmented otherwise.")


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
