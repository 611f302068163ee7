"""What happens to a finished batch on its way to the loop: it is unpacked, pinned, and copied to the device.

Pinning is torch's own, so its allocator knows when a `non_blocking` transfer has finished with a block.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from memsafe._executors.base import Result
from memsafe._runtime.device import DeviceCopier, Transfer
from memsafe._runtime.reporter import Reporter
from memsafe._torch import torch_private

_REFUSALS = ("CUDA error", "HIP error", "out of memory", "cudaHostAlloc", "cudaErrorMemoryAllocation")


class Stages:
    """Batches that are prepared ahead go through a thread, and the others through the caller's."""

    def __init__(self, reporter: Reporter, may_pin: bool, device: torch.device | None) -> None:
        self._reporter, self._may_pin, self._device = reporter, may_pin, device
        self._thread: ThreadPoolExecutor | None = None
        self._ahead: dict[int, Future[Any]] = {}
        self._copier: DeviceCopier | None = None
        self._pinning_device: int | None = None
        self.refusal = ""

    def start_epoch(self) -> None:
        """Call it in the loop's thread, after forking. Each thread has a current device of its own."""
        if self._may_pin:
            self._pinning_device = current_device()
        if self._device and not self._copier:
            self._copier = DeviceCopier(self._device)

    def prepare(self, task: int, result: Result, pins: bool) -> None:
        try:
            batch = result.open()
        except Exception as error:
            self._ahead[task] = Future()
            self._ahead[task].set_exception(error)
            return
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "memsafe-pinning", _use_device, (self._pinning_device,))
        self._ahead[task] = self._thread.submit(self._begin, batch, pins)

    def finish(self, task: int, result: Result, pins: bool) -> Any:
        if self._ahead and task in self._ahead:
            return self._end(self._ahead.pop(task).result())
        return self.apply(result.open(), pins) if pins or self._copier else result.open()

    def apply(self, batch: Any, pins: bool) -> Any:
        return self._end(self._begin(batch, pins))

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(wait=bool(self._copier), cancel_futures=True)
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
            if not any(text in str(error) for text in _REFUSALS):
                raise
            # WSL2, for one, allows little pinned memory.
            self.refusal = f"not pinning: the driver refused ({str(error).splitlines()[0]})"
            self._reporter.warn_once("lower plan", f"{self.refusal}.")
            return batch


def current_device() -> int:
    return torch.accelerator.current_device_index() if hasattr(torch, "accelerator") else torch.cuda.current_device()


def _use_device(index: int | None) -> None:
    torch.set_num_threads(1)  # For this thread only: the copy must not take the loop's cores.
    if index is not None and hasattr(torch, "accelerator"):
        torch.accelerator.set_device_index(index)
    elif index is not None:
        torch.cuda.set_device(index)
