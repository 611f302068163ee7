"""Makes a worker's batches in the caller's own process, and leaves the caller's state as it was."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from memsafe._parity import collation, randomness, torch_private
from memsafe._parity.lane_runner import LaneRunner
from memsafe._parity.schedule import Task
from memsafe._parity.spec import WorkerSpec
from memsafe._runtime.failures import unwrap_error, wrap_error
from memsafe._transport.packing import Packer, unpack


class InProcess:
    def __init__(self, spec: WorkerSpec) -> None:
        self._buffers, self._packer = collation.Buffers(), Packer()
        self._stacks_everything = spec.batched and collation.is_stock_collation(spec.collate_fn)
        self._runner = LaneRunner(
            replace(spec, dataset=_stand_in(spec.dataset)),
            collation.Stacker(self._buffers.empty),
        )

    def run(self, tasks: Sequence[Task], base_seed: int | None = None) -> None:
        """With a `base_seed`, each batch is seeded from its position and not from its lane."""
        threads, info = torch.get_num_threads(), torch_private.swap_worker_info(None)
        torch.set_num_threads(1)  # As in a worker: the thread count can change a float sum.
        try:
            with randomness.preserved(), self._runner.spec.modes.applied():
                for task in tasks:
                    self._make(task, base_seed)
        finally:
            torch_private.swap_worker_info(info)
            torch.set_num_threads(threads)

    def _make(self, task: Task, base_seed: int | None) -> None:
        runner, lane = self._runner, task.lane
        try:
            if base_seed is None:
                runner.prepare(lane.id, lane.made, 0, None)
            else:
                runner.prepare_by_position(0, base_seed, task.position)
            batch = runner.fetch(task.index)
            task.batch = batch if self._stacks_everything else self._copy(batch)
        except Exception:
            task.error = unwrap_error(wrap_error(f"in DataLoader worker process {lane.id}"))
        if base_seed is None:
            lane.made = task.state_after = lane.made.updated(runner.changes())
        task.done = True

    def _copy(self, batch: Any) -> Any:
        """As from a worker, the batch shares nothing with the dataset."""
        packer = self._packer
        *outgrown, last = [*packer.slabs] or [""]
        packer.forget(outgrown)
        packer.begin(last)
        return unpack(packer.pack(batch), lambda *_: None, packer.view)


def _stand_in(dataset: Any) -> Any:
    """A shallow copy, so that a handle opened on first use is not left in the original for later forks to share."""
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
        clone.dataset = _stand_in(clone.dataset)
    elif isinstance(clone, ConcatDataset):
        clone.datasets = [_stand_in(part) for part in clone.datasets]
    return clone
