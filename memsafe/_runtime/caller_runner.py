"""Makes batches in the caller's process as a worker would, and restores the caller's state afterwards."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from memsafe._core.commands import Submit
from memsafe._core.model import Check, Restored
from memsafe._executors.base import Result
from memsafe._inspection import randomness
from memsafe._lanes import collation
from memsafe._lanes.jobs import Job
from memsafe._lanes.runner import LaneRunner
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import LaneState
from memsafe._runtime.driver import Delivery
from memsafe._sampling.schedule import Lane
from memsafe._system import blas
from memsafe._torch import torch_private
from memsafe._transport.errors import unwrap_error, wrap_error
from memsafe._transport.packing import Packer, unpack

_MADE, _NO_STATE = Result(), LaneState()


class CallerRunner:
    """`is_checked` says that a worker has shown that reading leaves the dataset unchanged.

    Such a runner serves `"auto"`, and is kept from one epoch to the next.
    """

    def __init__(
        self, spec: WorkerSpec, buffers: collation.Buffers, notify: Callable[[str, str], None], *, is_checked: bool
    ) -> None:
        self.spec, self._is_checked = spec, is_checked
        spec = replace(
            spec, fetch_concurrency=None, dataset=spec.dataset if is_checked else _shallow_copy(spec.dataset)
        )
        self._runner = LaneRunner(spec, collation.Stacker(buffers.empty), notify=notify)
        self._stacks_everything = spec.batched and collation.is_stock_collation(spec.collate_fn)
        self.run_batches, self.unmeasured_runs, self.measured_at = 1, 0, 0.0
        """How many batches are made at a time, and when they were last timed. `CallerLane` keeps these."""

    def is_current(self) -> bool:
        """Return False if the loop has given the dataset other objects, which may hold generators."""
        lane = self._runner.lanes.current
        return not (lane and lane.carried.values.has_new_objects())

    def gather(self, jobs: list[Job]) -> list[Delivery]:
        """Return as many of the jobs' batches as a gather can make. That needs no state to be set aside."""
        made = []
        for job in jobs:
            if (batch := self._runner.gather(job.index)) is None:
                break
            made.append(Delivery(job, _NO_STATE, _MADE, batch))
        return made

    def make(self, jobs: list[Job], lanes: list[Lane]) -> list[Delivery]:
        runner, threads, info = self._runner, torch.get_num_threads(), torch_private.swap_worker_info(None)
        random_state, held = randomness.snapshot(), None
        blas_threads = blas.limit_threads() if self.spec.by_position else []
        try:
            if threads > 1:  # A worker has one thread, and the thread count can change a floating-point sum.
                torch.set_num_threads(1)
            # The generators and the values that a lane changes are the user's own here, so they are put back too.
            if self._is_checked:
                generators = (runner.lanes.current or runner.enter(0, None)).carried.generators
                held = generators.snapshot()
            else:
                for lane in runner.lanes.started.values():
                    lane.carried.values.observe(by_reading=False)
            with self.spec.modes.applied():
                return [self._make_one(job, lanes[job.lane].delivered) for job in jobs]
        finally:
            if held:
                generators.rewind(held)
            elif not self._is_checked:
                runner.lanes.leave()
            randomness.rewind(random_state)
            torch_private.swap_worker_info(info)
            blas.restore_threads(blas_threads)
            if threads > 1:
                torch.set_num_threads(threads)

    def _make_one(self, job: Job, state: LaneState) -> Delivery:
        runner, batch, result, error = self._runner, None, _MADE, None
        try:
            if self._is_checked:
                runner.prepare_by_position(job.epoch.base_seed, job.position)
                batch, bad_samples = runner.fetch(job.index)
            else:
                submit = Submit(worker=0, task=0, job=job, lane=job.lane, state=state, check=self._check_for(job))
                runner.ready(request := job.request(submit, by_position=self.spec.by_position))
                batch, bad_samples = runner.make(request)
            batch = batch if self._stacks_everything else self._copy(batch)
            result = Result(bad_samples=bad_samples) if bad_samples else _MADE
        except Exception:
            error = unwrap_error(wrap_error(f"in DataLoader worker process {job.lane}"))
        return Delivery(job, state if self.spec.by_position else state.updated(runner.changes()), result, batch, error)

    def _check_for(self, job: Job) -> Check:
        started = self._runner.lanes.started
        if self.spec.by_position:
            return Check.LAST_BATCH
        if self._runner.restored is Restored.OTHER_BITS:
            return Check.NONE
        if started.keys() == {job.lane}:  # It has this process to itself, so it has lost no state.
            return Check.PASSED
        return Check.LAST_BATCH if started else Check.REPLAY

    @functools.cached_property
    def _packer(self) -> Packer:
        return Packer()

    def _copy(self, batch: Any) -> Any:
        """Return a copy that shares nothing with the dataset, as a batch from a worker would."""
        packer = self._packer
        *outgrown, last = [*packer.buffers] or [""]
        packer.forget(outgrown)
        packer.begin(last)
        return unpack(packer.pack(batch), lambda *_: None, packer.view, packer.shared)


def _shallow_copy(dataset: Any) -> Any:
    """Return a shallow copy, so that a handle opened on first use is not left for later forks to share."""
    kind = type(dataset)
    # A copy's `__del__` would close what the original still uses, and `copy.copy` would obey `__getstate__`.
    if hasattr(kind, "__del__") or any(vars(base).get("__slots__") for base in kind.__mro__):
        return dataset
    try:
        clone = object.__new__(kind)
        vars(clone).update(vars(dataset))
    except TypeError:  # A built-in type, or a subclass of one.
        return dataset
    if isinstance(clone, Subset):
        clone.dataset = _shallow_copy(clone.dataset)
    elif isinstance(clone, ConcatDataset):
        clone.datasets = [_shallow_copy(part) for part in clone.datasets]
    return clone
