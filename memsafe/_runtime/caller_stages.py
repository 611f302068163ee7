"""Pins batches that are made in the caller, and copies them to the device."""

from dataclasses import replace
from typing import Any

import torch

from memsafe._core.estimate import UsageEstimate
from memsafe._core.memory import MemoryController
from memsafe._core.model import PoolConfig, Request
from memsafe._inspection.leaves import data_bytes
from memsafe._runtime.machine import this_machine
from memsafe._runtime.reporter import Reporter
from memsafe._runtime.stages import Stages


class CallerStages:
    """Pins and copies each batch on demand, with no prefetching. The plan decides only whether to pin."""

    def __init__(
        self, config: PoolConfig, estimate: UsageEstimate, reporter: Reporter, device: torch.device | None
    ) -> None:
        self._estimate, self._reporter = estimate, reporter
        config = replace(config, request=Request(0, None, config.request.pin_memory, False))
        self._stages = Stages(reporter, config.accelerator, device)
        self._stages.start_epoch()
        self._memory = MemoryController(config, estimate, this_machine.accounts.read(None))
        self._may_pin = config.accelerator
        reporter.adopt(self._memory.decision.plan, 0)

    def apply(self, batch: Any) -> Any:
        if self._may_pin and self._estimate.record_batch(data_bytes(batch), 0):
            self._replan()
        batch = self._stages.apply(batch, self._memory.decision.plan.pin_memory)
        if self._may_pin and self._stages.refusal:
            self._may_pin = False
            self._memory.stop_pinning(self._stages.refusal)
            self._replan()
        return batch

    def close(self) -> None:
        self._stages.close()

    def _replan(self) -> None:
        memory = self._memory
        memory.replan(this_machine.accounts.read(None), (), ())
        self._reporter.adopt(memory.decision.plan, 0, memory.decision.warning)
