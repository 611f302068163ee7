"""Starts lanes in a process as stock starts its workers, and gives each its own view of the dataset that they share."""

import functools
from typing import Any, NamedTuple

from memsafe._inspection import randomness
from memsafe._inspection.dataset_generators import DatasetGenerators
from memsafe._inspection.dataset_values import Rebinding
from memsafe._inspection.randomness import RandomState
from memsafe._lanes import state_hooks
from memsafe._lanes.carried import CarriedState
from memsafe._lanes.positions import PositionReader
from memsafe._lanes.spec import WorkerSpec
from memsafe._torch import torch_private


class StartedLane(NamedTuple):
    """A lane as its `worker_init_fn` left it."""

    info: Any
    random: RandomState
    carried: CarriedState
    rebinding: Rebinding | None


class LaneSwitcher:
    """Holds the lanes that have started in this process, of which one is current."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self.started: dict[int, StartedLane] = {}
        self.current: StartedLane | None = None
        has_hooks = not (spec.iterable or spec.by_position) and state_hooks.has_hooks(spec.dataset)
        self._positions = PositionReader(spec.dataset, is_stream=False) if has_hooks else None
        self._before_init: tuple[DatasetGenerators, Any] | None = None

    def enter(self, lane: int, datapipe_seed: int | None) -> StartedLane:
        """Make a lane the current one. The first time, seed it and run `worker_init_fn`."""
        started = self.started.get(lane)
        if started is None or started is not self.current:
            if started is None or self._spec.worker_init_fn:
                self.leave()
            started = self.current = self.started[lane] = started or self._start(lane, datapipe_seed)
            if started.rebinding:
                started.rebinding.redo()
        torch_private.swap_worker_info(started.info)
        return started

    def leave(self) -> None:
        """Put the dataset back as it was before any lane, as far as a walk can see."""
        lane, self.current = self.current, None
        if lane:
            lane.carried.reset()
        if lane and lane.rebinding and self._before_init:
            lane.rebinding.undo()
            self._before_init[0].rewind(self._before_init[1])
            if self._positions:
                self._positions.load(None)

    def _start(self, lane: int, datapipe_seed: int | None) -> StartedLane:
        spec, rebinding = self._spec, None
        if spec.worker_init_fn and not (spec.iterable or self._before_init):
            self._before_init = (generators := DatasetGenerators(spec.dataset, spec.collate_fn)), generators.snapshot()
            if self._positions:
                self._positions.read_dataset()
        randomness.seed_lane(spec.base_seed, lane)
        torch_private.seed_datapipe(spec.dataset, datapipe_seed)
        lanes = 1 if spec.by_position else spec.lanes
        info = torch_private.make_worker_info(lane, lanes, spec.base_seed + lane, spec.dataset)
        torch_private.swap_worker_info(info)
        torch_private.shard_datapipe(spec.dataset, lanes * spec.world_size, lane * spec.world_size + spec.rank)
        carried = None
        if spec.worker_init_fn is None:
            carried = next((each.carried for each in self.started.values()), None)
        elif spec.iterable:
            spec.worker_init_fn(lane)
        else:
            rebinding = Rebinding(spec.dataset, spec.collate_fn, functools.partial(spec.worker_init_fn, lane))
        carried = carried or CarriedState(spec.dataset, spec.collate_fn, self._positions)
        return StartedLane(info, randomness.capture(), carried, rebinding)
