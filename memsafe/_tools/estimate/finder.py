"""The search behind `find_batch_size`: the estimate proposes a size, and real steps correct the estimate."""

import functools
from collections.abc import Callable

from memsafe._base.errors import MemoryLimitError
from memsafe._base.notices import logger, warn
from memsafe._base.text import format_bytes
from memsafe._core.planner import largest
from memsafe._system import snapshot
from memsafe._tools.estimate import real_steps
from memsafe._tools.estimate.estimate import Estimate, estimating, rejection
from memsafe._tools.estimate.fragmentation import Fragmentation
from memsafe._tools.estimate.probe import Probe, StepFailure
from memsafe._tools.estimate.step import HOW_TO_CALL, UNKNOWN_SIZE, Step
from memsafe._tools.estimate.target import Target

_CLOSE_ENOUGH = 0.04
"""A size that is confirmed is not tried again for a gain of less than this."""
_RUNS_THAT_MAY_GROW = 6
_SHARE_OF_PROBE_ROOM = 0.9
_AFTER_RUNNING_OUT = 0.8


class _GpuTaken(Exception):
    """The GPU is in exclusive-process mode, and gives the probe no context."""


def find(step: Step, target: Target, fraction: float, at_most: int | None) -> int:
    if step.batch_size is None:
        raise ValueError(f"{UNKNOWN_SIZE}. {HOW_TO_CALL * (not step.forward)}".rstrip())
    allowed_bytes = int(fraction * target.available_bytes)
    with estimating(step, target) as estimate:
        proposed = estimate.largest_size(allowed_bytes)
    estimate.tracer = None  # The model has its own tensors back.
    if proposed is None and (at_most is None or len(estimate.known) < 2):
        why = "its memory does not grow with the batch" if len(estimate.known) > 1 else estimate.notes[-1]
        raise ValueError(f"there is no largest batch for this model: {why}")
    proposed = min(each for each in (proposed, at_most) if each is not None)
    size = proposed and _confirmed(estimate, proposed, allowed_bytes, at_most)
    if not size:
        least_bytes = estimate.total_bytes(1) if len(estimate.known) > 1 else estimate.total_bytes(step.batch_size)
        raise MemoryLimitError(
            f"not even a batch of 1 fits in {format_bytes(allowed_bytes)}, which is {fraction:.0%} of what is "
            f"available ({target.source}). The step is estimated at {format_bytes(least_bytes)}. "
            f"See what tensor_budget() suggests, or {target.remedy}."
        )
    return size


def _confirmed(estimate: Estimate, proposed: int, allowed_bytes: int, at_most: int | None) -> int:
    step, target = estimate.step, estimate.target
    if target.is_cuda and not _is_here(target):
        warn(f"batch size {proposed} is an estimate: there is no {target.device} here to confirm it with real steps.")
        return proposed
    with Probe(step, target, str(target.device)) as probe:
        room_bytes = int(probe.room_bytes() * _SHARE_OF_PROBE_ROOM)
        if estimate.total_bytes(1) > room_bytes:
            warn(f"batch size {proposed} is an estimate: there is no room here for a second process to confirm it.")
            return proposed
        has_run = False

        def run(size: int, heap_seed: int = 0) -> int | None:
            nonlocal has_run
            answer = probe.run(functools.partial(real_steps.peak_bytes, size, heap_seed))
            logger.info("batch size %d, estimated at %d bytes: %s", size, estimate.total_bytes(size), answer)
            if isinstance(answer, StepFailure) and target.is_cuda and "busy or unavailable" in answer.summary:
                raise _GpuTaken
            # Native code that is refused memory often crashes, and CUDA's libraries have many words for a batch
            # that is too large. So for those the model is blamed only at the least size.
            if isinstance(answer, StepFailure) and not ((answer.crashed or target.is_cuda) and (size > 1 or has_run)):
                if size == 1 and step.batch_size != 1 and has_run:  # As batch normalisation does.
                    return None
                raise rejection(step, f"At batch size {size}: {answer.summary}") from RuntimeError(answer.details)
            has_run |= not isinstance(answer, StepFailure)
            return answer if isinstance(answer, int) else None

        # An allocator's own count is the same in every run. Only the C heap is a matter of luck.
        is_repeatable = target.is_cuda or target.stated
        measure = run if is_repeatable else Fragmentation(estimate.total_bytes, run).unlucky_peak_bytes
        try:
            return search(estimate.total_bytes, measure, allowed_bytes, room_bytes, at_most or 4 * proposed)
        except _GpuTaken:
            warn(f"batch size {proposed} is an estimate: {target.device} admits no second process to confirm it.")
            return proposed


def _is_here(target: Target) -> bool:
    machine = snapshot()
    return bool(machine.cuda_available) and any(gpu.index == target.device.index for gpu in machine.gpus)


def search(
    estimated_bytes: Callable[[int], int],
    measure: Callable[[int], int | None],
    allowed_bytes: int,
    room_bytes: int,
    at_most: int,
) -> int:
    """The largest size whose real steps stay within `allowed_bytes`, or 0. `measure` gives None if memory ran out.

    Steps can be run only within `room_bytes`. If that is the lower, the rest of the way is extrapolated.
    """
    limit_bytes = min(allowed_bytes, room_bytes)
    confirmed, ceiling, runs = 0, at_most, 0
    ratio: float | None = None
    worst_ratio = 1.0
    ran_out: list[int] = []

    def proposal(most_bytes: int, ratio: float, ceiling: int) -> int:
        return largest(ceiling, lambda size: ratio * estimated_bytes(size) <= most_bytes)

    def next_size() -> int:
        """Until one has run, each failure cuts deeper than the last. What was cut too deep is tried again later."""
        cut = 1 if ratio else _AFTER_RUNNING_OUT ** max(0, runs - 1)
        return max(1, int(proposal(limit_bytes, ratio or 1, ceiling) * cut))

    while (size := next_size()) <= ceiling and size > confirmed * (1 + _CLOSE_ENOUGH):
        if confirmed and runs >= _RUNS_THAT_MAY_GROW:
            break
        peak_bytes, runs = measure(size), runs + 1
        if peak_bytes is None:
            ceiling = max(confirmed, int(size * _AFTER_RUNNING_OUT), min(1, size - 1))
            ran_out.append(size)
            continue
        ratio = peak_bytes / estimated_bytes(size)
        worst_ratio = max(worst_ratio, ratio)
        if peak_bytes <= allowed_bytes:
            confirmed = size
        else:
            ceiling = size - 1
    if not confirmed or ratio is None or room_bytes >= allowed_bytes:
        return confirmed
    # A size that ran out although it seemed to have room shows that the estimate cannot be followed any further.
    if any(ratio * estimated_bytes(size) <= room_bytes for size in ran_out):
        return confirmed
    ceiling = min(at_most, ceiling * allowed_bytes // room_bytes)
    return max(confirmed, proposal(allowed_bytes, worst_ratio, ceiling))
