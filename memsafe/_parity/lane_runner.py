"""Makes a lane's batches as that stock worker would, in whichever process it is asked to."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch

from memsafe._parity import randomness, stream_hooks, torch_private
from memsafe._parity.lane_state import LaneState
from memsafe._parity.spec import WorkerSpec


class LaneRunner:
    """It sets the process's global random state and worker info, and leaves it to its owner to put them back."""

    def __init__(self, spec: WorkerSpec, stacker: Callable[..., torch.Tensor]) -> None:
        self.spec, self._stacker = spec, stacker
        self._infos: dict[int, Any] = {}
        self._fetcher: Any = None
        self._epoch = -1
        self._randomness = randomness.Watcher()

    def prepare(self, lane: int, state: LaneState | None, epoch: int, datapipe_seed: int | None) -> None:
        """Get ready for a batch. With no `state`, the last batch was this lane's too."""
        spec = self.spec
        if state is not None:
            self._randomness.forget()
            self._enter(lane, datapipe_seed)
            if state.random:
                randomness.restore(state.random)
        if self._fetcher is None or (spec.iterable and epoch != self._epoch):
            self._fetcher = None
            if self._epoch >= 0:
                torch_private.seed_datapipe(spec.dataset, datapipe_seed)
            self._epoch = epoch
            self._fetcher = self._open(state or LaneState())

    def prepare_by_position(self, process_number: int, base_seed: int, position: int) -> None:
        """Get ready for a batch that must be the same in any process. Only `worker_init_fn` sees which this is."""
        if self._fetcher is None:
            self.prepare(process_number, LaneState(), 0, None)
        seed = randomness.seed_batch(base_seed, position)
        torch_private.swap_worker_info(torch_private.make_worker_info(0, 1, seed, self.spec.dataset))

    def fetch(self, index: Any, on_sample: Callable[[Any], None] | None = None) -> Any:
        fetcher = self._fetcher
        if on_sample is None or not self.spec.batched or hasattr(fetcher.dataset, "__getitems__"):
            return fetcher.fetch(index)
        attribute = "dataset_iter" if self.spec.iterable else "dataset"
        source = getattr(fetcher, attribute)
        setattr(fetcher, attribute, _Observed(source, on_sample))
        try:
            return fetcher.fetch(index)
        finally:
            setattr(fetcher, attribute, source)

    def changes(self) -> Any:
        """For `LaneState.updated`: what has changed since the last call, or since `prepare` was given a state."""
        random_changes, hooks = self._randomness.changes(), self._hooks()
        return (random_changes, hooks) if random_changes or hooks else None

    def _hooks(self) -> bytes | None:
        if not self.spec.iterable or self._fetcher is None or not stream_hooks.can_save(self._fetcher):
            return None
        try:
            return pickle.dumps(stream_hooks.save(self._fetcher))
        except Exception as error:  # Stock never calls these, so they may fail only a checkpoint.
            return pickle.dumps({"error": repr(error)})

    def _enter(self, lane: int, datapipe_seed: int | None) -> None:
        if info := self._infos.get(lane):
            torch_private.swap_worker_info(info)
            return
        spec = self.spec
        randomness.seed_lane(spec.base_seed, lane)
        torch_private.seed_datapipe(spec.dataset, datapipe_seed)
        info = torch_private.make_worker_info(lane, spec.lanes, spec.base_seed + lane, spec.dataset)
        torch_private.swap_worker_info(info)
        shards = spec.lanes * spec.world_size
        torch_private.shard_datapipe(spec.dataset, shards, lane * spec.world_size + spec.rank)
        if spec.worker_init_fn is not None:
            spec.worker_init_fn(lane)
        self._infos[lane] = info

    def _open(self, state: LaneState) -> Any:
        saved = pickle.loads(state.hooks) if state.hooks else None
        if saved and state.between_epochs:
            saved["between_epochs"] = True
        fetcher = stream_hooks.open_at(self.spec.dataset, lambda: self.spec.fetcher(self._stacker), saved)
        if saved and state.random and not saved.get("between_epochs"):
            randomness.restore(state.random)
        return fetcher


class _Observed:
    """Stands in for a dataset, or for its iterator, and shows each sample on its way."""

    def __init__(self, source: Any, on_sample: Callable[[Any], None]) -> None:
        self._source, self._on_sample = source, on_sample

    def __getitem__(self, index: Any) -> Any:
        self._on_sample(sample := self._source[index])
        return sample

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self._on_sample(sample := next(self._source))
        return sample
