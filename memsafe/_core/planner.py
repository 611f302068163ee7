"""Lowers the loader's settings, one step at a time, until its predicted memory fits every limit."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from memsafe._base.text import GIB, MIB, count, format_bytes
from memsafe._core.model import Allowance, Decision, Footprint, Plan, PlannerInput, Request

PINNED_AHEAD = 2
NEGLIGIBLE_SHARE_OF_BUDGET = 0.02
# The loop holds its batch and the one before, which it lets go of only after the next has been handed over.
BATCHES_IN_HAND = 2
# A new process must have the memory to make this many batches, or starting it is not worth while.
_MIN_LIFETIME_BATCHES = 4
_SMALL_RAM_BYTES = 8 * GIB
_PINNED_SHARE_OF_SMALL_RAM = 0.05


@dataclass(frozen=True)
class PoolSize:
    """One way to run a loader, whose need for memory can be predicted."""

    processes: int
    running: int = 1
    max_in_flight: int = 0
    pinned: bool = False
    trims_each_batch: bool = True
    fresh_for_batches: int = 0
    """If this is set, the need is that of new processes after so many batches each, and not of the present ones."""

    def need_bytes(self, footprint: Footprint) -> int:
        grown_bytes = footprint.grown_bytes
        if self.fresh_for_batches:
            grown_bytes = self.processes * (self.fresh_for_batches - 1) * footprint.growth_bytes
        batches = self.max_in_flight + BATCHES_IN_HAND if self.max_in_flight else 1
        return (
            self.processes * footprint.worker_bytes
            + grown_bytes
            + footprint.other_bytes
            + self.max_in_flight * footprint.read_ahead_bytes
            + self.running * footprint.growth_bytes
            # A process that is not trimmed keeps its working memory while it rests.
            + (self.running if self.trims_each_batch else self.processes) * footprint.working_bytes
            + max(batches, footprint.early_batches + 1) * footprint.batch_bytes
            + (pinned_bytes(footprint.batch_bytes) if self.pinned else 0)
        )


def pinned_bytes(batch_bytes: int) -> int:
    """Return what pinning costs. torch's pinned allocator rounds each block up to a power of two, and keeps it."""
    return (PINNED_AHEAD + BATCHES_IN_HAND) << (batch_bytes - 1).bit_length() if batch_bytes else 0


def decide(request: Request, facts: PlannerInput) -> Decision:
    def slack_bytes(size: PoolSize, allowance: Allowance) -> int:
        return allowance.size_bytes - size.need_bytes(allowance.footprint)

    def fits(size: PoolSize) -> bool:
        return all(slack_bytes(size, allowance) >= 0 for allowance in facts.allowances)

    lanes = request.num_workers
    fitting = _processes(request, facts, fits) if lanes else 0
    processes = min(fitting, facts.max_processes) if request.may_restart and request.may_share else fitting
    asked = PoolSize(lanes, min(lanes, facts.useful_concurrency), trims_each_batch=False)
    asked = replace(asked, max_in_flight=asked.running * (request.prefetch_factor or 0))
    widest = replace(asked, processes=processes, running=min(processes, asked.running))
    no_pinning = _why_not_pin(request, facts)
    pinned = replace(widest, max_in_flight=widest.running * min(2, request.prefetch_factor or 0), pinned=True)
    widest = replace(widest, pinned=request.pin_memory and not no_pinning and fits(pinned))
    size = _narrow(widest, request.prefetch_factor or 1, facts.max_batches, fits) if lanes else widest

    asked = replace(asked, pinned=request.pin_memory and not no_pinning)
    tightest = min(facts.allowances, key=lambda allowance: slack_bytes(asked, allowance))
    prefetch_factor = max(1, size.max_in_flight // size.running) if lanes and request.prefetch_factor else None
    plan = Plan(size.running, prefetch_factor, size.pinned, request.persistent_workers and processes == lanes)
    reductions = _reductions(request, facts, plan, asked, size, tightest)
    reasons = [no_pinning] if no_pinning else []
    if asked.running < lanes:
        cpus = count(facts.cpus, "usable CPU")
        reasons.append(f"running {count(asked.running, 'worker')} at once, not {lanes}: this rank has {cpus}")
    return Decision(
        replace(plan, reasons=(*reasons, *(f"{what}: {why}" for what, why, _ in reductions))),
        tightest,
        processes,
        size.max_in_flight,
        size.trims_each_batch,
        restart=request.may_restart and any(_needs_restart(size, allowance) for allowance in facts.allowances),
        fits=fits(size),
        slack_bytes=max(0, min(slack_bytes(size, allowance) for allowance in facts.allowances)),
        warning=_warning(reductions),
        lacks_descriptors=processes < lanes and processes == facts.max_processes,
    )


def _processes(request: Request, facts: PlannerInput, fits: Callable[[PoolSize], bool]) -> int:
    """Return how many processes to run: one for each lane, unless they only fit by sharing processes."""
    lanes, current = request.num_workers, facts.processes
    if not (request.may_restart and request.may_share):
        return lanes

    def can_work(processes: int) -> bool:
        running = min(processes, facts.useful_concurrency)
        return fits(PoolSize(processes, running, running, fresh_for_batches=_MIN_LIFETIME_BATCHES))

    if not fits(PoolSize(current)):
        return max(1, largest(current, can_work))
    return current if current == lanes else max(current, largest(lanes, lambda n: can_work(n) and fits(PoolSize(n))))


def _needs_restart(size: PoolSize, allowance: Allowance) -> bool:
    footprint = allowance.footprint
    excess_bytes = size.need_bytes(footprint) - allowance.size_bytes
    if not allowance.limit:  # A budget is strict, and a new process also avoids the growth of one more batch.
        spared_bytes = footprint.grown_bytes + footprint.growth_bytes
        return excess_bytes > 0 and spared_bytes >= min(excess_bytes, NEGLIGIBLE_SHARE_OF_BUDGET * allowance.size_bytes)
    # Where even new processes would not fit, a restart after every batch would only add to the trouble.
    return excess_bytes > 0 and footprint.grown_bytes >= min(excess_bytes, max(4 * MIB, footprint.worker_bytes // 8))


def _narrow(widest: PoolSize, prefetch_factor: int, max_batches: int, fits: Callable[[PoolSize], bool]) -> PoolSize:
    """Return the first size that fits: with fewer batches in flight, then trimmed heaps, then fewer workers at once."""
    running = min(widest.running, max_batches)

    def prefetching(factor: int, trims_each_batch: bool) -> PoolSize:
        return replace(widest, running=running, max_in_flight=running * factor, trims_each_batch=trims_each_batch)

    deepest = min(prefetch_factor, max_batches // running)
    if factor := largest(deepest, lambda n: fits(prefetching(n, False))):
        return prefetching(factor, False)
    if factor := largest(deepest, lambda n: fits(prefetching(n, True))):
        return prefetching(factor, True)
    running = largest(running, lambda n: fits(PoolSize(widest.processes, n, n)))
    return PoolSize(widest.processes, max(1, running), running)


def largest(at_most: int, holds: Callable[[int], bool]) -> int:
    """Return the largest of 1..at_most for which `holds`, or 0. What holds for a number must hold for all below it."""
    if at_most and holds(at_most):
        return at_most
    low, high = 0, at_most
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _why_not_pin(request: Request, facts: PlannerInput) -> str:
    if not request.pin_memory:
        return ""
    if not facts.accelerator:
        return "not pinning: there is no accelerator that uses pinned memory"
    needed_bytes = pinned_bytes(facts.allowances[0].footprint.batch_bytes)
    allowed_bytes = facts.ram_bytes * _PINNED_SHARE_OF_SMALL_RAM
    if facts.ram_bytes < _SMALL_RAM_BYTES and not 0 < needed_bytes <= allowed_bytes:
        return (
            f"not pinning: with {format_bytes(facts.ram_bytes)} of RAM, pinned batches "
            f"must be seen to need at most {format_bytes(allowed_bytes)}"
        )
    return ""


def _reductions(
    request: Request, facts: PlannerInput, plan: Plan, asked: PoolSize, size: PoolSize, allowance: Allowance
) -> list[tuple[str, str, str]]:
    """Return each setting that was lowered, with the reason and the fix."""
    reductions = []
    footprint, lanes = allowance.footprint, request.num_workers

    def reduce(what: str, cost: str, size_bytes: int) -> None:
        reductions.append((what, f"{cost} {format_bytes(size_bytes)} and {allowance.description}", allowance.remedy))

    worker_bytes = footprint.worker_bytes + footprint.grown_bytes // max(1, size.processes)
    if size.max_in_flight < asked.max_in_flight and size.max_in_flight + size.running > facts.max_batches:
        why = "each takes file descriptors, and few are allowed"
        reductions.append(
            (
                f"prefetching {count(size.max_in_flight, 'batch', 'batches')}, not {asked.max_in_flight}",
                why,
                "raise `ulimit -n`",
            )
        )
    elif plan.prefetch_factor and plan.prefetch_factor < (request.prefetch_factor or 0) and footprint.batch_bytes:
        what = (
            f"prefetching {count(size.max_in_flight, 'batch', 'batches')}, not {lanes * (request.prefetch_factor or 0)}"
        )
        reduce(what, "one batch is", footprint.batch_bytes)
    if size.running < min(asked.running, facts.max_batches, facts.max_processes):
        what = f"running {count(size.running, 'worker')} at once, not {lanes}"
        reduce(what, "a running worker needs", worker_bytes + footprint.working_bytes + footprint.batch_bytes)
    if asked.pinned and not size.pinned:
        reduce("not pinning", "pinned batches would take", pinned_bytes(footprint.batch_bytes))
    if size.processes < lanes:
        what = f"{lanes} workers share {count(size.processes, 'process', 'processes')}"
        what += ", stopped between epochs" * request.persistent_workers
        if size.processes == facts.max_processes:
            reductions.append((what, "each takes file descriptors, and few are left", "raise `ulimit -n`"))
        else:
            reduce(what, "one process holds", worker_bytes)
    return reductions


def _warning(reductions: list[tuple[str, str, str]]) -> str:
    if not reductions:
        return ""
    _, why, fix = reductions[0]
    return f"{'; '.join(what for what, _, _ in reductions)}. {why[0].upper()}{why[1:]}. For more, {fix}."
