"""The base class of the iterators with and without workers. Both draw stock's random numbers in stock's order."""

import contextlib
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils.data import DataLoader

from memsafe._base import notices
from memsafe._base.errors import MemoryLimitError, SampleTimeoutError
from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._core.model import BadSample
from memsafe._lanes.gather import is_gathered
from memsafe._lanes.state import LaneState
from memsafe._loader import rank_store, uneven_ranks
from memsafe._loader.bad_samples import Replacer
from memsafe._loader.even_ranks import Agreement
from memsafe._loader.settings import Settings
from memsafe._loader.state import LoaderState, Pass
from memsafe._sampling import indices
from memsafe._sampling.epoch import Epoch
from memsafe._sampling.feed import IndexFeed
from memsafe._sampling.samplers import SamplerWatch
from memsafe._torch import torch_private
from memsafe._worker.main_guard import MissingGuardError

# These errors are not about memory, and the engine's own messages for them already give the fix.
_KINDS_NOT_EXPLAINED = ("not_memory", "missing_main_guard", "unpicklable", "worker_timeout", "worker_exited")
# After an epoch this long it costs little to walk the dataset again, so nothing is kept that refers to its parts.
_LONG_EPOCH_SECONDS = 0.2


class BaseIterator(torch_private.BaseIterator):
    """Starts epochs, counts batches and explains errors. A subclass supplies `_start_epoch` and `_next_data`.

    It subclasses stock's iterator so that `isinstance` holds, and it offers the private names that libraries use.
    Stock's own set-up and iteration code never run.
    """

    _pass: Pass | None = None
    _epoch: Epoch
    _returned_at: float
    _began_at: float
    _lane_state = LaneState()
    _agreement: Agreement | None = None
    _watched: uneven_ranks.Loop | None = None
    _undelivered: tuple[Any, Exception | None] | None = None
    """With workers: the batch or error being returned, kept until the loop is certain to have received it."""

    def __init__(self, loader: DataLoader[Any], state: LoaderState, settings: Settings, window: int) -> None:
        self._state, self._reporter, self._settings, options = state, state.reporter, settings, settings.options
        self._dataset, self._num_workers, self._options = loader.dataset, loader.num_workers, options
        self._index_sampler, self._iterable = settings.index_sampler, settings.is_iterable
        self._datapipe_group = torch_private.datapipe_group(loader.dataset) if settings.is_datapipe else None
        self._replacer = Replacer(loader, options, state, window) if options.on_error == "replace" else None
        self._even_ranks = options.even_ranks
        self._is_gathered = is_gathered(loader)
        watch = self._replacer.watch if self._replacer else None
        is_recorded = not (settings.is_iterable or settings.has_stock_order)
        self._iterate_indices = IndexFeed(loader, state.record_dataset_length, watch, self._is_gathered, is_recorded)
        self._collate_fn, self._drop_last, self._timeout = loader.collate_fn, loader.drop_last, loader.timeout
        self._persistent_workers, self._auto_collation = loader.persistent_workers, settings.collates
        self._promised_length: int | None = None
        self._checkpoint = state.checkpoint_to_apply()
        self._loaded_earlier = state.checkpoint
        # A loader holds its persistent iterator, so that one is given its loader only when a state is loaded.
        self._loader_to_restart = None if loader.persistent_workers else loader

    def __next__(self, is_uncompiled: bool = False) -> Any:
        if not is_uncompiled and (is_dynamo_compiling() or torch_private.may_be_compiled()):
            return _next_uncompiled(self, True)  # Dynamo must trace neither the engine nor the user's dataset.
        if self._state.checkpoint or self._checkpoint:
            self._use_up_checkpoint()
        reporter, epoch, this = self._reporter, self._epoch, self._pass
        assert this
        if self._state.latest is not this:
            self._state.switch_to(this)
        started_at = perf_counter()
        if epoch.ledger and epoch.ledger.is_full:
            epoch.ledger.fold(min(epoch.schedule.pending, default=epoch.batches) if epoch.schedule else epoch.batches)
        if this.prefetch:
            this.prefetch.note_position(epoch)
            if self._watched and this.prefetch.is_last_batch():
                self._watched.end()
        next_batch = self._next_batch_of_all_ranks if self._agreement else self._next_batch
        try:
            if torch_private.is_profiling():
                with torch.autograd.profiler.record_function(f"enumerate(DataLoader)#{type(self).__name__}.__next__"):
                    batch, error = next_batch()
            else:
                batch, error = next_batch()
            if self._replacer:
                reporter.sum_up_bad_samples(only_if_overdue=True)
            if not error and not reporter.batches & (reporter.batches + 1):
                self._note_batch(batch)
            if error:
                self._explain(error)
            elif self._promised_length is not None and epoch.batches >= self._promised_length:
                self._warn_of_length()
        except StopIteration:
            if self._settings.sets_epochs and not epoch.finished:
                first_index = indices.as_plain(epoch.first_index)
                self._warn_of_repeated_order(self._state.audit.repeated_order(this.samplers, this.numbers, first_index))
            if not (epoch.finished or self._settings.samplers.is_unchanged_since(this.numbers)):
                self._state.counters |= this.counters()
            epoch.finished, epoch.without_workers, epoch.is_drawing = True, self._lane_state, False
            if self._watched:
                self._watched.end()
            self._end_pass()
            raise
        except MissingGuardError as missing:
            raise missing.with_traceback(None) from None  # The engine's frames would only hide the user's line.
        except Exception as failure:
            self._explain(failure)
            raise
        finally:
            now = perf_counter()
            reporter.wait_seconds += now - started_at
            reporter.loop_seconds += now - self._returned_at
            self._returned_at = now
        # Make no call from here on. A signal handler could run at one, and save a position that counts a batch which
        # the loop has not received.
        epoch.batches += 1
        epoch.without_workers, epoch.is_drawing = self._lane_state, False
        if epoch.schedule:
            epoch.schedule.uncommitted = self._undelivered = None
        if error is None:
            reporter.batches += 1
            return batch
        try:
            raise error
        finally:
            del error  # Break the cycle through the traceback, which would keep this iterator alive.

    def __del__(self) -> None:
        if self._pass and self._pass.is_live:
            self._pass.is_live = False
            try:  # While Python shuts down, `contextlib` may have gone.
                self._state.buffers.end_epoch()
                self._end_pass()
            except Exception:  # The user's filters may turn a warning into an error.
                pass

    def _use_up_checkpoint(self) -> None:
        """Give a loaded checkpoint to the first iterator that is asked for a batch, and to no other."""
        loaded, own, loader = self._state.checkpoint, self._checkpoint, self._loader_to_restart
        if loaded is not own:
            if self._epoch.finished or (loaded and not loader):
                return
            # Between epochs a checkpoint only sets the samplers, so iterators made after the first follow on from it.
            follows_on = loaded.finished and loaded is self._loaded_earlier if loaded else own and own.finished
            if loader and not follows_on:
                self._shutdown_workers()
                self._checkpoint = loaded
                self._reset(loader, first_iter=True)
        assert self._pass
        if self._state.latest is not self._pass:
            self._state.switch_to(self._pass)
        self._checkpoint = self._state.checkpoint = self._pass.checkpoint = self._loaded_earlier = None
        if self._persistent_workers:
            self._loader_to_restart = None

    def _next_data(self) -> Any:
        return next(self)

    def _next_batch(self) -> tuple[Any, Exception | None]:
        """Return the next batch and None, or None and the error that replaces that batch.

        An error that is raised instead of returned does not count as a batch.
        """
        raise NotImplementedError

    def _next_batch_of_all_ranks(self) -> tuple[Any, Exception | None]:
        """Return `_next_batch()`, unless another rank has none."""
        agreement, batch = self._agreement, None
        assert agreement
        if not agreement.has_ended:
            with contextlib.suppress(StopIteration):
                batch = self._next_batch()
        goes_on = agreement.goes_on(batch is not None)
        self._reporter.flush_warnings()
        if batch and goes_on:
            return batch
        if not self._persistent_workers:
            self._shutdown_workers()
        raise StopIteration

    @property
    def _num_yielded(self) -> int:  # type: ignore[override]
        return self._epoch.batches

    @property
    def _base_seed(self) -> int:  # type: ignore[override]
        return self._epoch.base_seed

    @property
    def _pin_memory(self) -> bool:  # type: ignore[override]
        return self._reporter.plan.pin_memory

    @property
    def _sampler_iter(self) -> Iterator[Any]:
        return iter(self._next_index, object())

    def _shutdown_workers(self) -> None:
        """Stop the workers, if there are any. Frameworks call this on any loader's iterator."""

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        torch_private.call_uncompiled(self._begin_pass, loader, first_iter)

    def _begin_pass(self, loader: DataLoader[Any], first_iter: bool) -> None:
        state, last = self._state, self._state.current()
        self._returned_at = self._began_at = started_at = perf_counter()
        watch = self._settings.samplers
        if not first_iter and not watch.has_same_samplers(loader):
            watch = self._settings.samplers = SamplerWatch(loader)
        state.numbers_before_start = numbers = watch.numbers()
        state.members_before_start = watch.members(loader)
        try:
            batches, finished = (last.epoch.batches, last.epoch.finished) if last else (0, False)
            state.audit.start_epoch(self._num_workers, self._iterable, batches, finished)
            if self._settings.sets_epochs:
                self._warn_of_repeated_order(state.audit.forgotten_set_epoch(loader, batches, finished))
            self._reporter.sum_up_bad_samples()
            if self._checkpoint:
                self._reporter.record_bad_samples(map(BadSample._make, self._checkpoint.bad_samples), is_news=False)
                state.learn_from(self._checkpoint)
            self._epoch = epoch = self._start_epoch(loader, first_iter)
            epoch.ledger = self._iterate_indices.ledger
            if self._pass:
                self._pass.is_live = False
            self._pass = Pass(epoch, watch.found, numbers, checkpoint=self._checkpoint)
            state.switch_to(self._pass)
            if rank_store.has_other_ranks() and not rank_store.is_dispatched():
                self._join_ranks(rank_store.key_of(loader), self._pass)
            state.members_before_start = None
            self._promised_length = torch_private.length_promised(loader) if self._iterable else None
            self._reporter.flush_warnings()
        except BaseException:
            if first_iter:
                self._shutdown_workers()
            raise
        finally:
            state.members_before_start = None
            self._reporter.wait_seconds += perf_counter() - started_at

    def _join_ranks(self, key: str, this: Pass) -> None:
        self._watched = uneven_ranks.watch(self, this, key)
        self._agreement = Agreement(key, self._reporter) if self._even_ranks and self._watched else None
        if self._agreement and this.prefetch:
            this.prefetch.agree_on_length(self._agreement.smallest)

    def _start_epoch(self, loader: DataLoader[Any], first_iter: bool) -> Epoch:
        raise NotImplementedError

    def _warn_of_repeated_order(self, warning: str) -> None:
        if warning:
            self._reporter.warn_once("set_epoch", warning)

    def _end_pass(self) -> None:
        if perf_counter() - self._began_at > _LONG_EPOCH_SECONDS:
            self._settings.caller_runner = None
            if self._state.dataset_record:
                self._state.dataset_record.release()
        self._reporter.sum_up_bad_samples()
        self._reporter.flush_warnings()

    def _draw_datapipe_seed(self, loader: DataLoader[Any]) -> int | None:
        if not self._settings.is_datapipe:
            return None
        seed = torch_private.draw_datapipe_seed(loader, self._datapipe_group)
        torch_private.seed_datapipe(self._dataset, seed)
        return seed

    def _note_batch(self, batch: Any) -> None:
        if not (self._auto_collation or self._num_workers):  # It may be the dataset's own object.
            return
        if warning := self._state.kept_batches.note(batch, self._reporter.batches + 1):
            self._reporter.warn_once("kept batches", warning)

    def _explain(self, error: Exception) -> None:
        is_new = not notices.is_explained(error)
        explain(error)
        if is_new and (isinstance(error, MemoryLimitError) or is_out_of_memory(error)):
            with contextlib.suppress(MemoryError):
                if note := self._state.kept_batches.describe(self._reporter.batches):
                    notices.attach(error, note)

    def _warn_of_length(self) -> None:
        # Keep stock's opening words, since programs filter the warning by them.
        message = (
            f"Length of IterableDataset {self._dataset} was reported to be {self._promised_length}, "
            f"yet it has given {self._epoch.batches + 1} batches."
        )
        notices.warn(message + " Does each worker take only its own shard?" * bool(self._num_workers))


_next_uncompiled = torch_private.uncompiled(BaseIterator.__next__)


def draw_base_seed(loader: DataLoader[Any]) -> int:
    return int(torch.empty((), dtype=torch.int64).random_(generator=loader.generator).item())


def explain(error: Exception) -> None:
    """Add a note with the cause and the fixes to a memory error. The error's type does not change."""
    if isinstance(error, MemoryLimitError | SampleTimeoutError | Warning) or notices.is_explained(error):
        return
    with contextlib.suppress(MemoryError, OSError):  # Whatever the loader ran out of may run out here too.
        from memsafe._tools import explainer  # Imported late, since most runs never need it.

        explanation = explainer.explain(error)
        if explanation.kind not in _KINDS_NOT_EXPLAINED:
            notices.attach(error, str(explanation))
