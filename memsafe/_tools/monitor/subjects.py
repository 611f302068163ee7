"""What can be seen of a program from inside it, and from outside."""

import os
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from types import FrameType
from typing import Protocol

from memsafe._system.nvml import Devices
from memsafe._system.processes import is_waiting
from memsafe._system.trees import TreeProcess, visible_devices_of
from memsafe._tools.monitor import torch_cuda
from memsafe._tools.monitor.samples import Sample
from memsafe._tools.monitor.sections import Sections

_LOADER_MODULES = ("torch.utils.data.", "torchdata.", "memsafe._runtime.", "memsafe._loader.", "memsafe._dataloader")


class Subject(Protocol):
    pid: int | None
    visible_devices: str | None
    first_walk_seconds: float
    """The CPU time that counting shared pages may take before any has been earned."""

    def peek(self) -> float | None:
        """How far the loop is waiting for data at this instant, from 0 to 1, or None if there is no telling."""

    def complete(self, sample: Sample, devices: Devices) -> Sample:
        """Add what only this point of view knows."""


class ThisProcess:
    """The loop is the thread that made this."""

    first_walk_seconds = 0.01

    def __init__(self, sections: Sections) -> None:
        self.pid: int | None = os.getpid()
        self.visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
        self._sections, self._thread_id = sections, threading.get_ident()

    def peek(self) -> float | None:
        frame: FrameType | None = sys._current_frames().get(self._thread_id)
        while frame is not None:
            iterating = frame.f_code.co_name in ("__next__", "__iter__")
            if iterating and str(frame.f_globals.get("__name__")).startswith(_LOADER_MODULES):
                return 1.0
            frame = frame.f_back
        return 0.0

    def complete(self, sample: Sample, devices: Devices) -> Sample:
        allocators = torch_cuda.allocators()
        self._sections.used_devices = [allocator.index for allocator in allocators]
        used = {torch_cuda.position(allocator.index, sample.gpus) for allocator in allocators}
        gpus = tuple(replace(gpu, in_use=gpu.index in used) for gpu in sample.gpus)
        return replace(sample, gpus=gpus, allocators=allocators, sections=self._sections.totals())


class OtherProcess:
    """With no pid, the machine as a whole. A loop's stack cannot be seen, but one that sleeps beside its workers is
    waiting for them."""

    first_walk_seconds = 1.0

    def __init__(self, pid: int | None) -> None:
        self.pid = pid
        self.visible_devices = visible_devices_of(pid or os.getpid())
        self._loop: TreeProcess | None = None

    def peek(self) -> float | None:
        if self._loop is None:
            return None
        # On a GPU the main thread also sleeps while another runs the backward pass, but then the process is busy.
        return is_waiting(self._loop.pid) * max(0.0, 1 - (self._loop.cpu_percent or 0) / 100)

    def complete(self, sample: Sample, devices: Devices) -> Sample:
        self._loop = _owner_of_workers(sample.processes)
        pids = {process.pid for process in sample.processes}
        gpus = (
            replace(gpu, in_use=bool(users if self.pid is None else users & pids))
            for gpu, users in zip(sample.gpus, devices.users(), strict=True)
        )
        return replace(sample, gpus=tuple(gpus))


def _owner_of_workers(processes: Sequence[TreeProcess]) -> TreeProcess | None:
    """The last, since a launcher or a shell comes before the program that it runs."""
    parents = {process.parent_pid for process in processes if process.worker}
    return next((each for each in reversed(processes) if each.pid in parents and not each.worker), None)
