"""Makes `Accelerator.save_state` and `load_state` save and resume the prepared loaders, in one file for each rank."""

import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from accelerate.data_loader import DataLoaderDispatcher
from accelerate.state import PartialState

from memsafe._base import notices
from memsafe._checkpoint import checkpoint
from memsafe._inspection import randomness
from memsafe._integrations import prepared_loaders
from memsafe._integrations.prepared_loaders import RANKS, Resume
from memsafe._integrations.served import Serve, cause_of

_FILE_NAME = "loader_states_{}.pth"
_AS_ON_STOCK = "Samples are lost or repeated unless `skip_first_batches` finds the same order and batches."


class _Loaded(NamedTuple):
    """What `load_state` found for a loader, kept until that loader's next epoch begins."""

    found: Resume | None
    contents: dict[str, Any] | None
    has_optimizer: bool


_loaded: "weakref.WeakKeyDictionary[Any, _Loaded]" = weakref.WeakKeyDictionary()


def extended(stock: Callable[..., Any], extra: Callable[..., None], serve: Serve) -> Callable[..., Any]:
    """Return a function that calls `stock`, and then `extra` with the folder, the loaders and the optimizers."""

    @functools.wraps(stock)
    def both(*arguments: Any, **keywords: Any) -> Any:
        result, given = stock(*arguments, **keywords), inspect.signature(stock).bind(*arguments, **keywords).arguments
        if any(map(prepared_loaders.is_prepared, loaders := given.get("dataloaders", ()))):
            extra(next(iter(given.values())), loaders, bool(given.get("optimizers")), serve)
        return result

    vars(both)["resumes_loaders"] = True
    return both


def save(folder: str, loaders: list[Any], has_optimizer: bool, serve: Serve) -> None:
    settings, snapshots = {RANKS: PartialState().num_processes}, []
    try:
        for place, prepared in enumerate(loaders):
            record = prepared_loaders.tracked.get(prepared)
            current = record and record.current()
            # An evaluation that was cut short starts from its beginning the next time.
            is_evaluation = bool(place and has_optimizer and current and not current.has_trained)
            loaded = _loaded.get(prepared)
            snapshots.append(
                loaded.contents if loaded else prepared_loaders.snapshot(prepared, settings, ends_epoch=is_evaluation)
            )
        path = Path(folder, _FILE_NAME.format(PartialState().process_index))
        prepared_loaders.write({"settings": settings, "loaders": snapshots}, path)
    except Exception as error:  # The model's checkpoint matters more.
        notices.warn(f"this checkpoint lacks the loaders' states, so it will resume as on stock: {error}")


def load(folder: str, loaders: list[Any], has_optimizer: bool, serve: Serve) -> None:
    rank, ranks = PartialState().process_index, PartialState().num_processes
    try:
        snapshots = prepared_loaders.read(folder, _FILE_NAME, rank, ranks)["loaders"]
        if len(snapshots) != len(loaders):
            raise ValueError(f"{len(snapshots)} loaders had been prepared, and {len(loaders)} are now")
    except Exception as error:
        notices.warn(f"resuming without the loaders' states: {cause_of(error)}. {_AS_ON_STOCK}")
        snapshots = [None] * len(loaders)
    for prepared, contents in zip(loaders, snapshots, strict=True):
        if not prepared_loaders.is_prepared(prepared):
            continue
        served, found = prepared_loaders.track(prepared, serve).served, None
        try:
            found = contents and prepared_loaders.load(contents, prepared, served, ranks)
        except Exception as error:
            if served.options.exact:
                raise
            notices.warn(f"resuming without the loader's state: {cause_of(error)}. {_AS_ON_STOCK}")
        if found:
            prepared.iteration = found.epoch
            prepared_loaders.stop_workers(prepared)
        if found and found.saved and found.saved.random_at_save:  # Accelerate has none for a rank that is new.
            randomness.restore(found.saved.random_at_save)
        _loaded[prepared] = _Loaded(found, contents, has_optimizer)


def start(asking: Any, serve: Serve) -> Iterator[Any] | None:
    """Call this before making an iterator for `asking`. The result, if any, is what to give in its place."""
    known = [asking] if asking in prepared_loaders.tracked else list(prepared_loaders.tracked)
    prepared = next((each for each in known if prepared_loaders.stands_in_for(asking, each)), asking)
    record, skipped = prepared_loaders.track(prepared, serve), prepared_loaders.batches_skipped_by(asking)
    if (loaded := _loaded.get(prepared)) is None:
        return None
    if loaded.found and loaded.found.is_finished and skipped:
        length = checkpoint.length_of(prepared)
        if length is None or skipped >= length:  # The loop skips all of the saved epoch. The state is for the next.
            return None if length is None or isinstance(prepared, DataLoaderDispatcher) else iter(())
    del _loaded[prepared]
    found = loaded.found and prepared_loaders.agreed(loaded.found, prepared, record.served)
    if not found or (asking.iteration != found.epoch and not found.is_finished):
        return None  # If the loop has set another epoch, it does not want the rest of this one.
    if found.is_finished:  # `load_state` has set the generators, and the loop may have drawn since.
        found = found._replace(saved=found.saved and replace(found.saved, random_at_save=None), epoch=asking.iteration)
    batches = prepared_loaders.hand_over(found, prepared, asking)
    if asking is not prepared:
        prepared.iteration += 1  # Accelerate counts this epoch only on the loader that skips.
        if not (found.is_recounted or found.is_finished):  # The loop may mean to leave out some more.
            asking.skip_batches = max(0, skipped - found.done)
    elif loaded.has_optimizer and (current := record.current()):
        current.resumed_at = found.done
    return batches
