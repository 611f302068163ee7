"""The lane of a loader with `num_workers=0`, which shares the dataset and the global generators with the loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from memsafe._core.model import BadSample, Check
from memsafe._inspection import randomness
from memsafe._inspection.dataset_generators import DatasetGenerators
from memsafe._lanes import collation, state_hooks
from memsafe._lanes.carried import CarriedState
from memsafe._lanes.positions import PositionReader
from memsafe._lanes.recorder import Recorder
from memsafe._lanes.restore import Restore
from memsafe._lanes.runner import LaneRunner
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import LaneState
from memsafe._lanes.streams import rebuild
from memsafe._lanes.streams.position import StreamPosition
from memsafe._lanes.streams.reader import Stream, StreamReader
from memsafe._lanes.substitutes import Substitution
from memsafe._torch import torch_private

_NO_STATE = LaneState()


class DatasetRecord:
    """Follows the state of a dataset through all of a loader's epochs."""

    def __init__(self, spec: WorkerSpec) -> None:
        self.dataset, self.collate_fn = spec.dataset, spec.collate_fn
        has_hooks = not spec.iterable and state_hooks.has_hooks(spec.dataset)
        self._positions = PositionReader(spec.dataset, is_stream=False) if has_hooks else None
        self.recorder = Recorder()
        self.state = LaneState()
        """The state after the last batch. A signal handler may save it during the next, when nothing can be read."""
        self._is_used = False
        self.loaded: LaneState | None = None
        """A state that has been restored already, when it was loaded."""
        self.state = LaneState(dataset_state=self.carried.state_at_start)
        self.carried.report_against(self.state)
        self._read()

    @functools.cached_property
    def carried(self) -> CarriedState:
        carried = CarriedState(self.dataset, self.collate_fn, self._positions)
        carried.report_against(self.state)
        return carried

    def release(self) -> None:
        """Let go of the dataset's parts, which the loop may replace, unless they have values to carry."""
        if "carried" in vars(self) and not (self._positions or self.carried.values.state()):
            del self.carried

    def is_wanted(self) -> bool:
        return not self.carried.is_empty or self.recorder.is_digest_due()

    def before(self, index: Any) -> None:
        self.carried.values.observe(by_reading=False)
        self.recorder.before(index)
        self._before = self.state
        if self.recorder.takes_digest:  # The loop may have drawn from the generators, or changed the dataset.
            self._read()
            self._before = self.state._replace(random=randomness.capture())

    def record(self) -> None:
        state = self._before.updated((None, *self.recorder.changes(self.carried), None, None))
        self.state = state._replace(random=None, first=state.first if self._is_used else state.replay)
        self._is_used = True

    def now(self) -> LaneState:
        """Return the state as it is between two batches, with whatever the loop has done since the last."""
        self.carried.values.observe(by_reading=False)
        state = self.state
        return state._replace(
            dataset_generators=DatasetGenerators(self.dataset, self.collate_fn).state() or None,
            dataset_values=self.carried.values.state() or None,
            dataset_state=(self._positions and self._positions.read_dataset()) or state.dataset_state,
            replay=state.replay and state.replay._replace(is_only_way=False),
        )

    def load_state_dict(self, state: LaneState) -> None:
        """A `state_dict` may hold a global generator, which only this last load leaves set."""
        if self._positions and state.dataset_state and not (state.replay and state.replay.is_only_way):
            self._positions.load(state.dataset_state)

    def continue_from(self, state: LaneState) -> None:
        self.state, self._is_used = state, state.replay is not None
        self.carried.report_against(state)
        self.recorder.continue_from(state)

    def _read(self) -> None:
        self.state = self.state.updated((None, *self.carried.changes(after_batch=False), None, None, None))


class LaneInLoop:
    """Makes the batches of one epoch. `record` is that of the loader's earlier epochs, if it has had any."""

    def __init__(
        self,
        spec: WorkerSpec,
        stacker: collation.Stacker,
        record: DatasetRecord | None,
        notify: Callable[[str, str], None],
    ) -> None:
        self._spec, self._stacker, self._runner = spec, stacker, LaneRunner(spec, stacker, notify=notify)
        torch_private.shard_datapipe(spec.dataset, spec.world_size, spec.rank)
        self.stream: StreamReader | None = None
        if not (record and record.dataset is spec.dataset and record.collate_fn is spec.collate_fn):
            record = None
        self.record = record or DatasetRecord(spec) if self._runner.choose_collation() else None

    @property
    def state(self) -> LaneState:
        return (
            LaneState(stream=self.stream.position) if self.stream else self.record.state if self.record else _NO_STATE
        )

    def open(self, last: LaneState) -> None:
        """Start the epoch that follows the one which ended in the state `last`."""
        if self.record and self.record.carried.values.has_new_objects():
            self.record.release()
        if self._spec.iterable:
            self.stream = StreamReader(self._opener(None), last.for_next_epoch().stream or StreamPosition())
        elif self.record and not self.record.state.has_earlier_epochs:
            self.record.state = self.record.state.for_next_epoch()

    def restore(self, state: LaneState, history: Sequence[bytes] | None, datapipe_seed: int | None) -> None:
        """Go to a loaded state. Only a stream may set the global generators.

        Raises:
            StartEpochAgain: A stream's rows cannot be found again.
        """
        if self._spec.iterable:
            position = state.stream or StreamPosition()
            random = None if position.fetches else randomness.capture()
            self.stream = rebuild.open_at(self._opener(datapipe_seed), position, random)
        elif self.record and state is not self.record.loaded and state != _NO_STATE:
            with randomness.preserved():
                restore = Restore(self._runner.context(), self.record.carried, state, randomness.capture())
                restore.run(Check.LAST_BATCH, history, is_new=self.record.state.replay is None, in_caller=True)
            self.record.continue_from(state)

    def fetch(self, index: Any, substitution: Substitution | None = None) -> tuple[Any, Sequence[BadSample]]:
        if self.stream:
            return self.stream.fetch(index), ()
        if not ((record := self.record) and record.is_wanted()):
            return self._runner.fetch(index, None, substitution)
        record.before(index)
        try:
            batch, bad_samples = self._runner.fetch(index, None, substitution)
            record.recorder.after(batch, bad_samples)
        finally:
            record.record()
        return batch, bad_samples

    def _opener(self, datapipe_seed: int | None) -> Stream:
        spec, stacker = self._spec, self._stacker

        def make_fetcher() -> Any:
            torch_private.seed_datapipe(spec.dataset, datapipe_seed)
            return spec.stream_fetcher(stacker)

        assert self.record
        return Stream(spec, make_fetcher, self.record.carried)
