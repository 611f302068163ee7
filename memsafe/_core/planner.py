"""The planner: a pure function that gives way one step at a time until the loader fits in every room."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from memsafe._base.text import GIB, MIB, count, format_bytes
from memsafe._core.model import Decision, Footprint, Plan, PlannerInput, Request, Room

PINNED_AHEAD = 2
# The batch that the loop holds, and the one before it, which is let go only after the next has been handed over.
_BATCHES_IN_HAND = 2
# A new process must have room to make this many batches, or starting it is not worth while.
_MIN_LIFETIME_BATCHES = 4
_SMALL_RAM_BYTES = 8 * GIB
_PINNED_SHARE_OF_SMALL_RAM = 0.05


@dataclass(frozen=True)
class Shape:
    """One way to run a loader."""

    processes: int
    running: int = 1
    depth: int = 0
    pinned: bool = False
    frugal: bool = True
    fresh_for_batches: int = 0
    """If set, count new processes after this many batches each, in place of those that there are."""

    def need_bytes(self, footprint: Footprint) -> int:
        grown_bytes = footprint.grown_bytes
        if self.fresh_for_batches:
            grown_bytes = self.processes * (self.fresh_for_batches - 1) * footprint.growth_bytes
        return (
            self.processes * footprint.worker_bytes
            + grown_bytes
            + self.running * footprint.growth_bytes
            # A process that is not trimmed keeps its working memory while it rests.
            + (self.running if self.frugal else self.processes) * footprint.working_bytes
            + (self.depth + _BATCHES_IN_HAND if self.depth else 1) * footprint.batch_bytes
            + (pinned_bytes(footprint.batch_bytes) if self.pinned else 0)
        )


def pinned_bytes(batch_bytes: int) -> int:
    """torch's pinned allocator rounds each block up to a power of two, and keeps what it took."""
    return (PINNED_AHEAD + _BATCHES_IN_HAND) << (batch_bytes - 1).bit_length() if batch_bytes else 0


def decide(request: Request, situation: PlannerInput) -> Decision:
    def slack_bytes(shape: Shape, room: Room) -> int:
        return room.allowance_bytes - shape.need_bytes(room.footprint)

    def fits(shape: Shape) -> bool:
        return all(slack_bytes(shape, room) >= 0 for room in situation.rooms)

    lanes = request.num_workers
    processes = _processes(request, situation, fits) if lanes else 0
    asked = Shape(lanes, min(lanes, situation.width), frugal=False)
    asked = replace(asked, depth=asked.running * (request.prefetch_factor or 0))
    widest = replace(asked, processes=processes, running=min(processes, asked.running))
    no_pinning = _why_not_pin(request, situation)
    pinned = replace(widest, depth=widest.running * min(2, request.prefetch_factor or 0), pinned=True)
    widest = replace(widest, pinned=request.pin_memory and not no_pinning and fits(pinned))
    shape = _narrow(widest, request.prefetch_factor or 1, situation.max_batches, fits) if lanes else widest

    asked = replace(asked, pinned=request.pin_memory and not no_pinning)
    tightest = min(situation.rooms, key=lambda room: slack_bytes(asked, room))
    prefetch_factor = max(1, shape.depth // shape.running) if lanes and request.prefetch_factor else None
    plan = Plan(shape.running, prefetch_factor, shape.pinned, request.persistent_workers and processes == lanes)
    cuts = _cuts(request, situation, plan, asked, shape, tightest)
    reasons = [no_pinning] if no_pinning else []
    if asked.running < lanes:
        cpus = count(situation.cpus, "usable CPU")
        reasons.append(f"running {count(asked.running, 'worker')} at once, not {lanes}: this rank has {cpus}")
    return Decision(
        replace(plan, reasons=(*reasons, *(f"{what}: {why}" for what, why, _ in cuts))),
        tightest,
        processes,
        shape.depth,
        shape.frugal,
        restart=request.may_restart and any(_needs_restart(shape, room) for room in situation.rooms),
        fits=fits(shape),
        slack_bytes=max(0, min(slack_bytes(shape, room) for room in situation.rooms)),
        warning=_warning(cuts),
    )


def _processes(request: Request, situation: PlannerInput, fits: Callable[[Shape], bool]) -> int:
    """One process for each worker asked for, unless nothing short of sharing or replacing them is enough."""
    lanes, current = request.num_workers, situation.processes
    if not request.may_restart:
        return lanes

    def can_work(processes: int) -> bool:
        running = min(processes, situation.width)
        return fits(Shape(processes, running, running, fresh_for_batches=_MIN_LIFETIME_BATCHES))

    if not fits(Shape(current)):
        return max(1, largest(current, can_work))
    return current if current == lanes else max(current, largest(lanes, lambda n: can_work(n) and fits(Shape(n))))


def _needs_restart(shape: Shape, room: Room) -> bool:
    footprint = room.footprint
    excess_bytes = shape.need_bytes(footprint) - room.allowance_bytes
    # Where even new processes would not fit, a restart after every batch would only add to the trouble.
    return excess_bytes > 0 and footprint.grown_bytes >= min(excess_bytes, max(4 * MIB, footprint.worker_bytes // 8))


def _narrow(widest: Shape, prefetch_factor: int, max_batches: int, fits: Callable[[Shape], bool]) -> Shape:
    """Fewer batches in flight, then trimmed heaps, then fewer workers at once."""
    running = min(widest.running, max_batches)

    def prefetching(factor: int, frugal: bool) -> Shape:
        return replace(widest, running=running, depth=running * factor, frugal=frugal)

    deepest = min(prefetch_factor, max_batches // running)
    if factor := largest(deepest, lambda n: fits(prefetching(n, False))):
        return prefetching(factor, False)
    if factor := largest(deepest, lambda n: fits(prefetching(n, True))):
        return prefetching(factor, True)
    running = largest(running, lambda n: fits(Shape(widest.processes, n, n)))
    return Shape(widest.processes, max(1, running), running)


def largest(at_most: int, holds: Callable[[int], bool]) -> int:
    """The largest of 1..at_most for which `holds`, or 0. What holds for a number must hold for those below it."""
    if at_most and holds(at_most):
        return at_most
    low, high = 0, at_most
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def _why_not_pin(request: Request, situation: PlannerInput) -> str:
    if not request.pin_memory:
        return ""
    if not situation.accelerator:
        return "not pinning: there is no accelerator that uses pinned memory"
    needed_bytes = pinned_bytes(situation.rooms[0].footprint.batch_bytes)
    allowed_bytes = situation.ram_bytes * _PINNED_SHARE_OF_SMALL_RAM
    if situation.ram_bytes < _SMALL_RAM_BYTES and not 0 < needed_bytes <= allowed_bytes:
        return (
            f"not pinning: with {format_bytes(situation.ram_bytes)} of RAM, pinned batches "
            f"must be seen to need at most {format_bytes(allowed_bytes)}"
        )
    return ""


def _cuts(
    request: Request, situation: PlannerInput, plan: Plan, asked: Shape, shape: Shape, room: Room
) -> list[tuple[str, str, str]]:
    """What was lowered for want of room, why, and the fix."""
    cuts = []
    footprint, lanes = room.footprint, request.num_workers

    def cut(what: str, cost: str, size_bytes: int) -> None:
        cuts.append((what, f"{cost} {format_bytes(size_bytes)} and {room.description}", room.remedy))

    worker_bytes = footprint.worker_bytes + footprint.grown_bytes // max(1, shape.processes)
    if shape.depth < asked.depth and shape.depth + shape.running > situation.max_batches:
        why = "each takes file descriptors, and few are allowed"
        cuts.append((f"prefetching {shape.depth} batches, not {asked.depth}", why, "raise `ulimit -n`"))
    elif plan.prefetch_factor and plan.prefetch_factor < (request.prefetch_factor or 0) and footprint.batch_bytes:
        what = f"prefetching {count(shape.depth, 'batch', 'batches')}, not {lanes * (request.prefetch_factor or 0)}"
        cut(what, "one batch is", footprint.batch_bytes)
    if shape.running < min(asked.running, situation.max_batches):
        what = f"running {count(shape.running, 'worker')} at once, not {lanes}"
        cut(what, "a running worker needs", worker_bytes + footprint.working_bytes + footprint.batch_bytes)
    if asked.pinned and not shape.pinned:
        cut("not pinning", "pinned batches would take", pinned_bytes(footprint.batch_bytes))
    if shape.processes < lanes:
        what = f"{lanes} workers share {count(shape.processes, 'process', 'processes')}"
        cut(what + ", stopped between epochs" * request.persistent_workers, "one process holds", worker_bytes)
    return cuts


def _warning(cuts: list[tuple[str, str, str]]) -> str:
    if not cuts:
        return ""
    _, why, fix = cuts[0]
    return f"{'; '.join(what for what, _, _ in cuts)}. {why[0].upper()}{why[1:]}. For more, {fix}."
