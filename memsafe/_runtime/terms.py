"""The terms on which a loader runs: what was asked, and the facts about the machine that do not change in an epoch."""

import sys
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from memsafe._base.sizes import parse_size_bytes
from memsafe._base.text import count
from memsafe._core.estimate import UsageEstimate, expected_worker
from memsafe._core.ledger import Account, ledger
from memsafe._core.model import Decision, PlannerInput, Request, Room
from memsafe._core.planner import decide
from memsafe._executors import processes
from memsafe._parity import torch_private
from memsafe._parity.spec import is_auto
from memsafe._system import Limit, ProcessUsage, Snapshot, cpus_per_rank, snapshot, torch_has_gpu_support
from memsafe._system.processes import rough_own_usage

_DESCRIPTORS_PER_SLAB_ALLOWED = 8  # A slab takes two, which leaves three quarters of them to the program.


@dataclass(frozen=True)
class Terms:
    request: Request
    budget_bytes: int | None
    limits: tuple[Limit, ...]
    """As they were when the terms were read."""
    cpus: int
    ranks: int
    accelerator: bool
    ram_bytes: int
    swap_free_bytes: int
    max_batches: int
    forks: bool
    auto: bool
    """Whether the number of workers in the request is the tuner's, and batches are seeded by position."""
    reason: str = ""
    """Why the request is not the one that was written."""

    @classmethod
    def read(
        cls, loader: DataLoader[Any], budget: tuple[str, object] | None, exact: bool, *, starting: bool
    ) -> "Terms":
        """`budget` is a setting's name and value. Only a loader that is `starting` may initialise an accelerator."""
        machine = snapshot()
        ram_bytes = min(limit.total_bytes for limit in machine.limits if limit.name in ("ram", "cgroup", "job"))
        may_restart = not exact and not isinstance(loader.dataset, IterableDataset)
        return cls(
            Request(
                1 if is_auto(loader) else int(loader.num_workers),
                loader.prefetch_factor,
                bool(loader.pin_memory),
                bool(loader.persistent_workers),
                may_restart,
            ),
            budget and parse_size_bytes(budget[1], ram_bytes, budget[0]),
            machine.limits,
            cpus_per_rank(),
            machine.local_ranks,
            bool(loader.pin_memory) and (_can_pin() if starting else _can_likely_pin(machine)),
            ram_bytes,
            machine.swap_free_bytes or 0,
            max(1, (machine.open_files_limit or sys.maxsize) // _DESCRIPTORS_PER_SLAB_ALLOWED),
            processes.start_method(loader.multiprocessing_context) == "fork",
            is_auto(loader),
        )

    def without_pinning(self, reason: str) -> "Terms":
        return replace(self, request=replace(self.request, pin_memory=False), accelerator=False, reason=reason)

    def new_worker(self) -> ProcessUsage:
        return expected_worker(self.forks, torch_has_gpu_support(), rough_own_usage())

    def first_decision(self, estimate: UsageEstimate) -> Decision:
        """The plan for a loader that holds nothing yet."""
        if not estimate.measured and self.request.num_workers:
            estimate.worker = self.new_worker()
        account = Account(estimate)
        rooms = [
            Room(ledger.allowance_bytes(account, limit, self.ranks), estimate.footprint(limit), limit)
            for limit in self.limits
        ]
        if self.budget_bytes:
            rooms.append(Room(self.budget_bytes, estimate.footprint(None)))
        return self.decide(estimate, rooms, self.request.num_workers)

    def decide(self, estimate: UsageEstimate, rooms: list[Room], processes: int) -> Decision:
        max_batches = self.max_batches if estimate.slab_bytes else sys.maxsize
        width = sys.maxsize if self.auto else max(self.cpus, estimate.width)
        situation = PlannerInput(
            tuple(rooms), self.cpus, width, self.accelerator, self.ram_bytes, max_batches, processes
        )
        decision = decide(self.request, situation)
        reasons = [self.reason] if self.reason else []
        if self.auto:
            workers = self.request.num_workers
            reasons.append(f'"auto" has chosen {count(workers, "worker") if workers else "to load in this process"}')
        return (
            replace(decision, plan=replace(decision.plan, reasons=(*reasons, *decision.plan.reasons)))
            if reasons
            else decision
        )


def _can_likely_pin(machine: Snapshot) -> bool:
    """A guess at `_can_pin` that initialises nothing."""
    kind = torch_private.compiled_accelerator()
    return machine.cuda_available is not False if kind == "cuda" else kind not in ("", "mps")


def _can_pin() -> bool:
    if not hasattr(torch, "accelerator"):
        return torch.cuda.is_available()
    return torch.accelerator.is_available() and torch_private.compiled_accelerator() != "mps"
