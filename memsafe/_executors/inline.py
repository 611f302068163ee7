"""Makes a worker's batches in the caller's own process, and leaves the caller's state as it was."""

import functools
import threading
import time
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from memsafe._core import events
from memsafe._core.commands import Submit
from memsafe._core.events import Outcome
from memsafe._core.workers import INLINE
from memsafe._executors.base import Result
from memsafe._parity import collation, randomness, torch_private
from memsafe._parity.jobs import Job
from memsafe._parity.lane_runner import LaneRunner
from memsafe._parity.leaves import data_bytes
from memsafe._parity.spec import WorkerSpec
from memsafe._system import processes
from memsafe._transport.errors import unwrap_error, wrap_error
from memsafe._transport.packing import Packer, unpack

# Their threads only log, draw progress bars or move bytes, and take nothing from the global generators.
_QUIET_PACKAGES = frozenset(
    {"memsafe", "tqdm", "multiprocessing", "ipykernel", "IPython", "zmq", "tensorboard", "rich", "pytest_timeout"}
)


class InlineExecutor:
    """It works only inside `poll`, and so only in the loop's thread."""

    def __init__(self, spec: WorkerSpec, by_position: bool, buffers: collation.Buffers) -> None:
        self._spec, self._by_position, self._buffers = spec, by_position, buffers
        self._stacks_everything = spec.batched and collation.is_stock_collation(spec.collate_fn)
        self._requests: list[Submit] = []

    @property
    def has_work(self) -> bool:
        return bool(self._requests)

    def objections(self) -> list[Any]:
        """The generators and the worker info are the whole process's, so no other thread may be using them."""
        if self._by_position and threading.active_count() > 1 and any(map(_may_draw, threading.enumerate())):
            return [events.InlineForbidden(for_good=False)]
        return []

    def submit(self, request: Submit) -> None:
        self._requests.append(request)

    def poll(self, timeout_seconds: float, may_refuse: bool = False) -> list[Any]:
        requests, self._requests = self._requests, []
        if may_refuse and (objections := self.objections()):
            return objections
        before_bytes = processes.rough_own_usage().private_bytes
        started_at, cpu_seconds, queued_seconds = time.perf_counter(), time.thread_time(), processes.queued_seconds()
        threads, info = torch.get_num_threads(), torch_private.swap_worker_info(None)
        torch.set_num_threads(1)  # As in a worker: the thread count can change a float sum.
        try:
            with randomness.preserved(), self._runner.held_preserved(), self._spec.modes.applied():
                finished: list[Any] = [self._make(request) for request in requests]
        finally:
            torch_private.swap_worker_info(info)
            torch.set_num_threads(threads)
        seconds = max(1e-9, time.perf_counter() - started_at - (processes.queued_seconds() - queued_seconds))
        waited_seconds = max(0.0, seconds - (time.thread_time() - cpu_seconds) - processes.CPU_TICK_SECONDS)
        finished[0].timing = seconds / len(requests), waited_seconds / len(requests)
        finished[0].size_bytes = data_bytes(finished[0].result.peek())
        after_bytes = processes.rough_own_usage().private_bytes
        return [*finished, events.InlineMeasured(before_bytes=before_bytes, after_bytes=after_bytes)]

    def close(self, grace_seconds: float) -> None:
        self._requests = []

    @functools.cached_property
    def _runner(self) -> LaneRunner:
        spec = replace(self._spec, dataset=_stand_in(self._spec.dataset))
        return LaneRunner(spec, collation.Stacker(self._buffers.empty))

    @functools.cached_property
    def _packer(self) -> Packer:
        return Packer()

    def _make(self, request: Submit) -> events.Finished:
        runner, outcome = self._runner, Outcome.OK
        job: Job = request.job  # type: ignore[assignment]
        try:
            if self._by_position:
                runner.prepare_by_position(0, job.epoch.base_seed, job.position)
            else:
                runner.prepare(job.lane, request.state, 0, None)  # type: ignore[arg-type]
            substitution = job.substitution and job.substitution.also_bad(request.bad_samples)
            batch, bad_samples = runner.fetch(job.index, None, substitution)
            result = Result(batch if self._stacks_everything else self._copy(batch), None, bad_samples)
        except Exception:
            wrapped = wrap_error(f"in DataLoader worker process {job.lane}")
            outcome, result = Outcome.RAISED, Result(error=functools.partial(unwrap_error, wrapped))
        changes = None if self._by_position else runner.changes()
        return events.Finished(worker=INLINE, task=request.task, outcome=outcome, result=result, state_changes=changes)

    def _copy(self, batch: Any) -> Any:
        """As from a worker, the batch shares nothing with the dataset."""
        packer = self._packer
        *outgrown, last = [*packer.slabs] or [""]
        packer.forget(outgrown)
        packer.begin(last)
        return unpack(packer.pack(batch), lambda *_: None, packer.view)


def _may_draw(thread: threading.Thread) -> bool:
    if thread is threading.current_thread() or thread.name.startswith("memsafe"):
        return False
    owner = getattr(thread, "_target", None) or getattr(thread, "function", None) or type(thread)
    return str(getattr(owner, "__module__", "")).partition(".")[0] not in _QUIET_PACKAGES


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
