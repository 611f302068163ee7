"""What happens to a finished batch on its way to the loop: it is unpacked, pinned, and copied to the device.

Pinning is torch's own, so its allocator knows when a `non_blocking` transfer has finished with a block.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import torch

from memsafe._executors.base import Result
from memsafe._runtime.device import DeviceCopier, Transfer
from memsafe._runtime.reporter import Reporter
from memsafe._torch import torch_private

_REFUSALS = ("CUDA error", "HIP error", "out of memory", "cudaHostAlloc", "cudaErrorMemoryAllocation")
_CAPTURE_ERRORS = ("is capturing", "during capture", "StreamCapture")

_Jobs = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]


class Stages:
    """Batches that are prepared ahead go through a thread, and the others through the caller's."""

    def __init__(self, reporter: Reporter, may_pin: bool, device: torch.device | None) -> None:
        self._reporter, self._may_pin, self._device = reporter, may_pin, device
        self._thread: _StageThread | None = None
        self._ahead: dict[int, Future[Any]] = {}
        self._copier: DeviceCopier | None = None
        self._pinning_device: int | None = None
        self.refusal = ""

    def start_epoch(self) -> None:
        """Call it in the loop's thread, after forking. Each thread has a current device of its own."""
        torch.get_num_threads()  # The loop takes its count now, and not in the moment when `_StageThread` lowers it.
        if self._may_pin:
            self._pinning_device = current_device()
        if self._device and not self._copier:
            self._copier = DeviceCopier(self._device)

    def prepare(self, task: int, result: Result, pins: bool) -> None:
        if self._thread is None:
            self._thread = _StageThread(self._pinning_device)
        if not self._thread.takes_work:
            return  # `finish` does it all.
        try:
            batch = result.open()
        except Exception as error:
            self._ahead[task] = Future()
            self._ahead[task].set_exception(error)
            return
        self._ahead[task] = self._thread.submit(functools.partial(self._begin, batch, pins))

    def finish(self, task: int, result: Result, pins: bool) -> Any:
        if self._ahead and task in self._ahead:
            return self._end(self._ahead.pop(task).result())
        return self.apply(result.open(), pins) if pins or self._copier else result.open()

    def apply(self, batch: Any, pins: bool) -> Any:
        return self._end(self._begin(batch, pins))

    def close(self) -> None:
        for future in self._ahead.values():
            future.cancel()
        if self._thread:
            self._thread.stop()
            self._thread = None
        self._ahead.clear()
        if self._copier:
            self._copier.close()

    def _begin(self, batch: Any, pins: bool) -> Any:
        batch = self._pin(batch) if pins and not self.refusal else batch
        return self._copier.start(batch) if self._copier else batch

    def _end(self, begun: Any) -> Any:
        return begun.finish() if isinstance(begun, Transfer) else begun

    def _pin(self, batch: Any) -> Any:
        try:
            return torch_private.pin_memory(batch)
        except RuntimeError as error:
            if any(text in str(error) for text in _CAPTURE_ERRORS):
                return batch  # The loop is capturing a CUDA graph. Later batches can be pinned again.
            if not any(text in str(error) for text in _REFUSALS):
                raise
            # WSL2, for one, allows little pinned memory.
            self.refusal = f"not pinning: the driver refused ({str(error).splitlines()[0]})"
            self._reporter.warn_once("lower plan", f"{self.refusal}.")
            return batch


class _StageThread:
    """A daemon thread that runs jobs in order.

    A `ThreadPoolExecutor` would refuse work once the main thread has ended, though training may go on in another
    thread or in an `atexit` hook.
    """

    def __init__(self, device_index: int | None) -> None:
        self._jobs: _Jobs = SimpleQueue()
        self._thread = threading.Thread(target=_run_jobs, args=(self._jobs,), name="memsafe-pinning", daemon=True)
        # This also runs at exit, when a daemon thread that is still inside torch could abort the process.
        self._finalizer = weakref.finalize(self, _stop_thread, self._thread, self._jobs)
        loop_threads = torch.get_num_threads()
        try:
            self._thread.start()
            self.submit(functools.partial(_set_up_thread, device_index)).result()
        except RuntimeError:  # There is no room for a thread, or Python is shutting down.
            self.stop()
        finally:
            # torch also keeps the last count that was set, and gives it to each thread that has none yet.
            torch.set_num_threads(loop_threads)

    @property
    def takes_work(self) -> bool:
        return self._finalizer.alive

    def submit(self, job: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        self._jobs.put((future, job))
        return future

    def stop(self) -> None:
        """Waits for the jobs that have not been cancelled."""
        self._finalizer.detach()
        _stop_thread(self._thread, self._jobs)


def _run_jobs(jobs: _Jobs) -> None:
    while item := jobs.get():
        future, job = item
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except BaseException as error:
                future.set_exception(error)
        del item, future, job  # An idle thread must not keep a batch's memory in use.


def _stop_thread(thread: threading.Thread, jobs: _Jobs) -> None:
    jobs.put(None)
    if thread.is_alive() and thread is not threading.current_thread() and not sys.is_finalizing():
        thread.join()


def _set_up_thread(device_index: int | None) -> None:
    torch.get_num_threads()  # Otherwise this thread's first copy would replace its count with the process's.
    torch.set_num_threads(1)  # The copy must not take the loop's cores.
    _use_device(device_index)


def current_device() -> int:
    return torch.accelerator.current_device_index() if hasattr(torch, "accelerator") else torch.cuda.current_device()


def _use_device(index: int | None) -> None:
    if index is not None and hasattr(torch, "accelerator"):
        torch.accelerator.set_device_index(index)
    elif index is not None:
        torch.cuda.set_device(index)
