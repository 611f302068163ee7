"""Copies batches into pinned memory, a bounded number ahead of the loop.

The copy is torch's own, so its allocator knows when a `non_blocking` transfer has finished with a block.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import torch

from memsafe._core.estimate import UsageEstimate
from memsafe._parity import torch_private
from memsafe._parity.leaves import data_bytes
from memsafe._runtime.reporter import Reporter
from memsafe._runtime.terms import Terms
from memsafe._system import memory_limits

_REFUSALS = ("CUDA error", "HIP error", "out of memory", "cudaHostAlloc", "cudaErrorMemoryAllocation")


class Pinner:
    def __init__(self, reporter: Reporter) -> None:
        self._reporter = reporter
        self._thread: ThreadPoolExecutor | None = None
        self._device = 0
        self.refusal = ""

    def follow_device(self) -> None:
        """Each thread has its own current device. Pinning on the wrong one would make a context there."""
        self._device = current_device()

    def pin(self, batch: Any) -> Any:
        try:
            return batch if self.refusal else torch_private.pin_memory(batch)
        except RuntimeError as error:
            if not any(text in str(error) for text in _REFUSALS):
                raise
            # WSL2, for one, allows little pinned memory.
            self.refusal = f"not pinning: the driver refused ({str(error).splitlines()[0]})"
            self._reporter.warn_of_lower_plan(f"{self.refusal}.")
            return batch

    def submit(self, batch: Any) -> Future[Any]:
        if self._thread is None:
            self._thread = ThreadPoolExecutor(1, "memsafe-pinning", _use_device, (self._device,))
        return self._thread.submit(self.pin, batch)

    def close(self) -> None:
        if self._thread:
            self._thread.shutdown(wait=False, cancel_futures=True)
            self._thread = None


class DirectPinner(Pinner):
    """With no workers there is nothing to pin ahead, and nothing but pinning to plan."""

    def __init__(self, terms: Terms, estimate: UsageEstimate, reporter: Reporter) -> None:
        super().__init__(reporter)
        self._terms, self._estimate = terms, estimate
        reporter.adopt(terms.first_decision(estimate).plan, 0)

    def pin_if_planned(self, batch: Any) -> Any:
        if not self._terms.accelerator:
            return batch
        reporter = self._reporter
        if self._estimate.note_batch(data_bytes(batch), 0):
            decision = replace(self._terms, limits=memory_limits()).first_decision(self._estimate)
            if reporter.adopt(decision.plan, 0) and decision.warning:
                reporter.warn_of_lower_plan(decision.warning)
        batch = self.pin(batch) if reporter.plan.pin_memory else batch
        if self.refusal:
            self._terms = self._terms.without_pinning(self.refusal)
            reporter.adopt(self._terms.first_decision(self._estimate).plan, 0)
        reporter.flush_warnings()
        return batch


def current_device() -> int:
    return torch.accelerator.current_device_index() if hasattr(torch, "accelerator") else torch.cuda.current_device()


def _use_device(index: int) -> None:
    torch.set_num_threads(1)  # For this thread only: the copy must not take the loop's cores.
    if hasattr(torch, "accelerator"):
        torch.accelerator.set_device_index(index)
    else:
        torch.cuda.set_device(index)
