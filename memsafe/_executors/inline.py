"""Makes a worker's batches in the caller's own process, and leaves the caller's state as it was."""

import contextlib
import functools
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import ConcatDataset, Subset

from memsafe._core import events
from memsafe._core.commands import Submit
from memsafe._core.events import Outcome
from memsafe._core.tuner import QUICK_BATCH_SECONDS
from memsafe._core.workers import INLINE
from memsafe._executors.base import Result
from memsafe._inspection import randomness
from memsafe._inspection.leaves import data_bytes
from memsafe._lanes import collation
from memsafe._lanes.jobs import Job
from memsafe._lanes.runner import LaneRunner
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.substitutes import Substitution
from memsafe._system import processes
from memsafe._torch import torch_private
from memsafe._transport.errors import unwrap_error, wrap_error
from memsafe._transport.packing import Packer, unpack

# Their threads only log, draw progress bars or move bytes, and take nothing from the global generators.
_QUIET_PACKAGES = frozenset(
    {"memsafe", "tqdm", "multiprocessing", "ipykernel", "IPython", "zmq", "tensorboard", "rich", "pytest_timeout"}
)


@dataclass
class Cost:
    before_bytes: int
    after_bytes: int = 0
    timing: tuple[float, float] = (0.0, 0.0)
    """For each batch: seconds in all, less any wait for a CPU, and seconds spent waiting for something else."""

    @property
    def is_quick(self) -> bool:
        return self.timing[0] < QUICK_BATCH_SECONDS


@contextlib.contextmanager
def measured(batches: int) -> Iterator[Cost]:
    cost, queued_seconds = Cost(processes.rough_own_usage().private_bytes), processes.queued_seconds()
    started_at, cpu_seconds = time.perf_counter(), time.thread_time()
    yield cost
    seconds, cpu_seconds = time.perf_counter() - started_at, time.thread_time() - cpu_seconds
    seconds = max(1e-9, cpu_seconds, seconds - (processes.queued_seconds() - queued_seconds))
    cost.timing = seconds / batches, max(0.0, seconds - cpu_seconds - processes.CPU_TICK_SECONDS) / batches
    cost.after_bytes = processes.rough_own_usage().private_bytes


class InlineExecutor:
    """It works only when asked, and so only in the loop's thread."""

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
        with measured(len(requests)) as cost, self._as_worker():
            finished: list[Any] = [self._answer(request) for request in requests]
        finished[0].timing, finished[0].size_bytes = cost.timing, data_bytes(finished[0].result.peek())
        return [*finished, events.InlineMeasured(before_bytes=cost.before_bytes, after_bytes=cost.after_bytes)]

    def make_by_position(self, jobs: Sequence[Job]) -> list[Result]:
        with self._as_worker():
            return [self._make(job, None, job.substitution) for job in jobs]

    def close(self, grace_seconds: float) -> None:
        self._requests = []

    @functools.cached_property
    def _runner(self) -> LaneRunner:
        spec = replace(self._spec, dataset=_stand_in(self._spec.dataset))
        return LaneRunner(spec, collation.Stacker(self._buffers.empty))

    @functools.cached_property
    def _packer(self) -> Packer:
        return Packer()

    @contextlib.contextmanager
    def _as_worker(self) -> Iterator[None]:
        threads, info = torch.get_num_threads(), torch_private.swap_worker_info(None)
        if threads > 1:  # The thread count can change a float sum.
            torch.set_num_threads(1)
        try:
            with randomness.preserved(), self._runner.held_preserved(), self._spec.modes.applied():
                yield
        finally:
            torch_private.swap_worker_info(info)
            if threads > 1:
                torch.set_num_threads(threads)

    def _answer(self, request: Submit) -> events.Finished:
        job: Job = request.job  # type: ignore[assignment]
        result = self._make(job, request.state, job.substitution and job.substitution.also_bad(request.bad_samples))
        changes = None if self._by_position else self._runner.changes()
        return events.Finished(
            worker=INLINE, task=request.task, outcome=Outcome.OK, result=result, state_changes=changes
        )

    def _make(self, job: Job, state: Any, substitution: Substitution | None) -> Result:
        runner = self._runner
        try:
            if self._by_position:
                runner.prepare_by_position(0, job.epoch.base_seed, job.position)
            else:
                runner.prepare(job.lane, state, 0, None)
            batch, bad_samples = runner.fetch(job.index, None, substitution)
            return Result(batch if self._stacks_everything else self._copy(batch), None, bad_samples)
        except Exception:
            return Result(error=functools.partial(unwrap_error, wrap_error(f"in DataLoader worker process {job.lane}")))

    def _copy(self, batch: Any) -> Any:
        """As from a worker, the batch shares nothing with the dataset."""
        packer = self._packer
        *outgrown, last = [*packer.slabs] or [""]
        packer.forget(outgrown)
        packer.begin(last)
        return unpack(packer.pack(batch), lambda *_: None, packer.view, packer.shared)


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
