"""With no workers: each batch is made when it is asked for, from the caller's own random state."""

from typing import Any

from torch.utils.data import DataLoader

from memsafe._core.model import PoolConfig
from memsafe._lanes.state import LaneState
from memsafe._lanes.substitutes import NoSubstituteError
from memsafe._loader import resume
from memsafe._loader.config import device_of
from memsafe._loader.direct_reader import DirectReader
from memsafe._loader.iterators import BaseIterator, draw_base_seed
from memsafe._loader.options import Options
from memsafe._loader.state import LoaderState
from memsafe._runtime.direct import DirectStages
from memsafe._sampling import indices
from memsafe._sampling.epoch import Epoch, SamplerSnapshot


class DirectIterator(BaseIterator):
    def __init__(
        self, loader: DataLoader[Any], state: LoaderState, options: Options, config: PoolConfig | None
    ) -> None:
        """With no `config`, batches are neither pinned nor copied to a device."""
        super().__init__(loader, state, options, window=0)
        self._stages = config and DirectStages(config, state.estimate, state.reporter, device_of(loader))
        self._loader = loader
        self._reset(loader, first_iter=True)
        if loader.timeout:
            raise AssertionError("timeout needs workers: set timeout=0, or num_workers above 0")

    def _start_epoch(self, loader: DataLoader[Any], first_iter: bool) -> Epoch:
        saved, stack = self._checkpoint if first_iter else None, self._buffers.stack
        if saved and not saved.finished:
            epoch, self._indices, self._reader = resume.direct(
                loader, saved, self._reporter, stack, self._iterate_indices
            )
        else:
            if saved:
                resume.between_epochs(loader, saved)
            datapipe_seed = self._draw_datapipe_seed(loader)
            start = SamplerSnapshot.capture(loader)
            self._indices = self._iterate_indices()
            epoch = Epoch(draw_base_seed(loader) if first_iter else self._epoch.base_seed, start, datapipe_seed)
            if saved:
                self._reader = resume.direct_between_epochs(loader, saved, stack, datapipe_seed)
            else:
                before = self._state.latest.epoch.without_workers if self._state.latest else LaneState()
                self._reader = DirectReader(loader, stack, before.for_next_epoch())
        epoch.without_workers = self._own_state = self._reader.state()
        resume.report(self._own_state, self._reporter)
        self._drawn = epoch.batches
        return epoch

    def _next_data(self) -> tuple[Any, Exception | None]:  # type: ignore[override]
        epoch, reader = self._epoch, self._reader
        if self._reporter.pending_warnings:
            self._reporter.flush_warnings()
        epoch.is_drawing = True
        if epoch.first_pull is None:
            epoch.first_pull = SamplerSnapshot.capture(self._loader)
            epoch.first_index = index = next(self._indices)
        else:
            index = next(self._indices)
        epoch.batches = self._drawn  # It lags only if the loop went on after Ctrl-C, which then cost it a batch.
        self._drawn += 1
        try:
            if self._replacer:
                batch = self._fetch_replacing(index)
            elif self._gather is None:
                batch = reader.fetch(index)
            elif (batch := self._gather.fetch(index)) is None:
                batch = reader.fetch(indices.as_list(index))
            return self._stages.apply(batch) if self._stages else batch, None
        except StopIteration:
            self._drawn -= self._iterable
            raise
        except Exception as error:
            return None, error
        finally:
            if reader.has_state:
                self._own_state = reader.state()

    def _fetch_replacing(self, index: Any) -> Any:
        replacer, position = self._replacer, self._drawn - 1
        assert replacer
        try:
            batch, bad_samples = self._reader.fetch_replacing(
                index, replacer.substitution(self._epoch, position, index)
            )
        except NoSubstituteError:
            if not replacer.look_further(position):
                raise
            return self._fetch_replacing(index)
        if bad_samples and (error := replacer.record(bad_samples)):
            raise error
        return batch

    def _end_pass(self) -> None:
        if self._stages:
            self._stages.close()
        super()._end_pass()
