"""The iterator for `num_workers=0`."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from memsafe._checkpoint import lane_resume, resume
from memsafe._core.model import PoolConfig
from memsafe._lanes.gather import as_list
from memsafe._lanes.in_loop import LaneInLoop
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.substitutes import NoSubstituteError
from memsafe._loader import history
from memsafe._loader.config import device_of
from memsafe._loader.iterator import BaseIterator, draw_base_seed
from memsafe._loader.options import Options
from memsafe._loader.settings import Settings
from memsafe._loader.state import LoaderState
from memsafe._runtime.caller_stages import CallerStages
from memsafe._sampling import indices
from memsafe._sampling.epoch import Epoch
from memsafe._torch import torch_private


class IteratorWithoutWorkers(BaseIterator):
    """Makes each batch in the caller when the loop asks for it, using the caller's own random state, as stock does."""

    _own_fetcher: Any = None
    _is_recorded = False

    def __init__(
        self, loader: DataLoader[Any], state: LoaderState, settings: Settings, config: PoolConfig | None
    ) -> None:
        """Start the first epoch. If `config` is None, batches are neither pinned nor copied to a device."""
        super().__init__(loader, state, settings, window=0)
        self._stages = config and CallerStages(config, state.estimate, state.reporter, device_of(loader))
        self._loader = loader
        self._reset(loader, first_iter=True)
        if loader.timeout:
            raise AssertionError("timeout needs workers: set timeout=0, or num_workers above 0")

    def _start_epoch(self, loader: DataLoader[Any], first_iter: bool) -> Epoch:
        saved, state = self._checkpoint if first_iter else None, self._state
        settings, lane = self._settings, self._settings.lane_in_loop
        if lane is None or lane.record is not state.dataset_record or (lane.record is None) != self._is_gathered:
            spec = WorkerSpec.of(loader, 0, exact=self._options.exact)
            lane = LaneInLoop(spec, state.buffers.stack, state.dataset_record, self._reporter.warn_once)
            # Only a stream's lane has a position of its own, and only a datapipe is sharded in each epoch.
            settings.lane_in_loop = None if settings.is_iterable or settings.is_datapipe else lane
        self._lane, state.dataset_record = lane, lane.record
        if saved and not saved.finished:
            epoch, self._indices = resume.without_workers(loader, saved, self._reporter, lane, self._iterate_indices)
        else:
            if saved:
                resume.between_epochs(loader, saved)
            if saved and lane.record and not self._iterable:
                lane.restore(saved.without_workers, None, None)
                lane.record.load_state_dict(saved.without_workers)
                lane.record.loaded = None
            datapipe_seed = self._draw_datapipe_seed(loader)
            start = settings.samplers.snapshot(loader)
            self._indices = self._iterate_indices()
            epoch = Epoch(draw_base_seed(loader) if first_iter else self._epoch.base_seed, start, datapipe_seed)
            if saved and self._iterable:
                lane.restore(lane_resume.resumed(saved.without_workers).for_next_epoch(), None, datapipe_seed)
            else:
                lane.open(state.latest.epoch.without_workers if state.latest else self._lane_state)
        epoch.without_workers = self._lane_state = lane.state
        epoch.dataset_record = None if self._iterable else lane.record
        if self._iterable:
            lane_resume.report(self._lane_state, self._reporter)
        self._drawn = epoch.batches
        return epoch

    def _next_index(self) -> Any:
        return as_list(next(self._indices))

    @property
    def _dataset_fetcher(self) -> Any:
        """Return stock's fetcher, which reads and collates. Libraries call it or replace it with their own."""
        if self._lane.stream:
            return self._lane.stream.fetcher
        stock = self._dataset, False, self._auto_collation, self._collate_fn, self._drop_last
        return self._own_fetcher or torch_private.make_fetcher(*stock)

    @_dataset_fetcher.setter
    def _dataset_fetcher(self, fetcher: Any) -> None:
        if self._lane.stream:
            self._lane.stream.use(fetcher)
        else:
            self._own_fetcher = fetcher

    def _next_batch(self) -> tuple[Any, Exception | None]:
        epoch, lane = self._epoch, self._lane
        if self._reporter.pending_warnings:
            self._reporter.flush_warnings()
        epoch.is_drawing = True
        if epoch.first_pull is None:
            epoch.first_pull = self._settings.samplers.snapshot(self._loader)
            epoch.first_index = indices.detached(index := next(self._indices))
        else:
            index = next(self._indices)
        if not self._is_recorded:  # Wait until now, when a stock sampler has read the dataset's length.
            self._is_recorded = True
            history.record(self._loader, self._state, self._options)
        epoch.batches = self._drawn  # They differ only if Ctrl-C cost the loop a batch and it carried on.
        self._drawn += 1
        try:
            if self._own_fetcher:
                batch = self._own_fetcher.fetch(as_list(index))
            else:
                batch = self._fetch_replacing(index) if self._replacer else lane.fetch(index)[0]
            return self._stages.apply(batch) if self._stages else batch, None
        except StopIteration:
            self._drawn -= self._iterable
            raise
        except Exception as error:
            return None, error
        finally:
            self._lane_state = lane.state

    def _fetch_replacing(self, index: Any) -> Any:
        replacer, position = self._replacer, self._drawn - 1
        assert replacer
        try:
            batch, bad_samples = self._lane.fetch(index, replacer.substitution(self._epoch, position, index))
        except NoSubstituteError:
            if not replacer.add_later_indices(position):
                raise
            return self._fetch_replacing(index)
        if error := replacer.record(index, bad_samples):
            raise error
        return batch

    def _end_pass(self) -> None:
        if self._stages:
            self._stages.close()
        super()._end_pass()


def restore_between_epochs(loader: DataLoader[Any], state: LoaderState, options: Options) -> None:
    """Restore the dataset now, since the loop may prepare it for the next epoch before it calls `iter()`."""
    saved = state.checkpoint
    if saved and saved.finished and saved.num_workers == 0 and not isinstance(loader.dataset, IterableDataset):
        spec = WorkerSpec.of(loader, 0, exact=options.exact)
        lane = LaneInLoop(spec, state.buffers.stack, state.dataset_record, state.reporter.warn_once)
        lane.restore(saved.without_workers, None, None)
        if lane.record:
            state.dataset_record, lane.record.loaded = lane.record, saved.without_workers
