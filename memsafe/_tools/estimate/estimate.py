"""A step's memory at any batch size: traced if it can be, and otherwise extrapolated from real steps."""

import contextlib
import functools
import math
from collections.abc import Iterator

import torch

from memsafe._base.errors import MemoryLimitError
from memsafe._base.text import GIB, MIB, format_bytes
from memsafe._system import snapshot
from memsafe._tools.estimate import torch_private
from memsafe._tools.estimate.batches import BadStep
from memsafe._tools.estimate.fakes import Untraceable
from memsafe._tools.estimate.probe import Probe, StepFailure, summarise
from memsafe._tools.estimate.real_steps import Recording, record_steps
from memsafe._tools.estimate.step import HOW_TO_CALL, Step
from memsafe._tools.estimate.target import Target
from memsafe._tools.estimate.tensors import held_bytes, tensors_in
from memsafe._tools.estimate.timeline import Line, Timeline
from memsafe._tools.estimate.tracer import Tracer, tracing

_MOST_TRACES = 12
_LEAST_SPAN = 0.2
_WORTH_A_SECOND_OPINION_BYTES = 512 * MIB
"""Up to this size of model, any error on fake tensors is checked with real ones before the batch is blamed."""
_MOST_REAL_STEP_BYTES = 4 * GIB
_SIGNS_OF_FAKES = ("fake", "meta", "data pointer", "subclass", "not allocated")
_GUESSED_LOSS = "no loss was given, so the mean of the output stands in for it. Pass loss= to count its own memory"


class Estimate:
    """A step's memory at the example's batch size, and at others on request."""

    def __init__(self, step: Step, target: Target, known: dict[int, Timeline], tracer: Tracer | None) -> None:
        self.step, self.target, self.tracer = step, target, tracer
        self.notes = list(step.notes)
        self.known = known
        """By batch size."""

    def at(self, size: int) -> Timeline:
        """Takes no new trace: between and beyond the known sizes, it follows the nearest two."""
        return self.known[size] if size in self.known else self._line_near(size).at(size)

    def total_bytes(self, size: int) -> int:
        return self.at(size).peak_bytes + self.target.context_bytes

    def largest_size(self, room_bytes: float) -> int | None:
        """None if the batch size cannot be changed, or makes no difference."""
        example = self.step.batch_size
        room_bytes = int(room_bytes) - self.target.context_bytes
        if example is None:
            return None
        fixed_bytes = sum(self.at(example).parts_at_peak()[part] for part in ("parameters", "optimizer_state"))
        if (self.at(1).peak_bytes if example == 1 else fixed_bytes) > room_bytes:
            return 0
        if len(self.known) < 2 and not self.learn(2 * example):
            return None
        size = example
        for _ in range(_MOST_TRACES):  # Memory may grow faster than the batch, as with a contrastive loss.
            fitting = self._largest_known(room_bytes)
            too_large = min((each for each in self.known if each > fitting), default=None)
            guess = self._line_near(size).largest_size(room_bytes)
            if too_large is not None and (guess is None or not fitting <= guess < too_large):
                # The line is no guide. Halve the gap, or with nothing that fits yet, come down from above.
                guess = (fitting + too_large) // 2 if fitting else too_large - 1
            if guess is None:
                return None
            size = max(fitting, guess)
            if size > (most := self.step.most_traced_size):
                if most in self.known or not self.learn(int(most)):
                    self.notes.append(f"sizes above {max(self.known):,} were not traced, but extrapolated along a line")
                    return size
                size = int(most)
            elif size == fitting or not self.learn(size):
                return size
        return self._largest_known(room_bytes)

    def _largest_known(self, room_bytes: float) -> int:
        return max((size for size, known in self.known.items() if known.peak_bytes <= room_bytes), default=0)

    def _line_near(self, size: int) -> Line:
        """An allocator's rounding makes memory grow in steps, so two sizes that are close together give no slope."""
        nearest, *others = sorted(self.known, key=lambda each: abs(math.log(each / size)))
        other = next((each for each in others if abs(each / nearest - 1) >= _LEAST_SPAN), others[-1])
        small, large = sorted((nearest, other))
        return Line(small, self.known[small], large, self.known[large])

    def learn(self, size: int) -> bool:
        if self.tracer is None:
            return False
        try:
            self.known[size] = self.tracer.trace(size, self.step.autocast)
        except Exception as error:
            if len(self.known) < 2:
                self.notes.append(f"the step fails at another batch size, so none is suggested: {summarise(error)}")
            return False
        return True


@contextlib.contextmanager
def estimating(step: Step, target: Target) -> Iterator[Estimate]:
    with contextlib.ExitStack() as stack:
        try:
            tracer = stack.enter_context(tracing(step, target))
            estimate = Estimate(step, target, {step.batch_size or 1: tracer.trace(None, step.autocast)}, tracer)
            if tracer.loop.guessed_loss:
                estimate.notes.append(_GUESSED_LOSS)
        except BadStep:
            raise
        except Exception as error:
            stack.close()
            estimate = _extrapolated(step, target, error)
        yield estimate


def _extrapolated(step: Step, target: Target, obstacle: Exception) -> Estimate:
    untraceable = isinstance(
        obstacle, (Untraceable, NotImplementedError, *torch_private.NEEDS_VALUES, *torch_private.NO_FAKE_KERNEL)
    ) or any(sign in str(obstacle).lower() for sign in _SIGNS_OF_FAKES)
    weight_bytes = held_bytes(step.weights())
    if not untraceable and weight_bytes > _WORTH_A_SECOND_OPINION_BYTES:
        raise rejection(step, summarise(obstacle)) from obstacle
    if weight_bytes * (1 + step.trains) < snapshot().headroom_bytes:
        with Probe(step, target, "cpu") as probe:
            for sizes in ((2, 4), (1, 2)) if step.batch_size else ((1,),):
                answer = probe.run(functools.partial(record_steps, sizes))
                if isinstance(answer, Recording):
                    return _from_recording(step, target, _with_own_size(answer, step, target, probe), obstacle)
                if isinstance(answer, StepFailure):
                    raise rejection(step, answer.summary) from RuntimeError(answer.details)
    raise MemoryLimitError(
        f"the step cannot be traced because of {_cause(obstacle)}, and there is not enough memory here to measure real "
        f"steps of a model of {format_bytes(weight_bytes)} instead. Ask about a smaller one, or on a larger machine."
    ) from obstacle


def _with_own_size(recording: Recording, step: Step, target: Target, probe: Probe) -> Recording:
    """A loader's samples differ, so a few are a poor guide. The batch itself is run too, if it is not too large."""
    size = step.batch_size
    if not step.make_batch or not size or size <= max(recording.timelines):
        return recording
    expected_bytes = Estimate(step, target, recording.timelines, None).at(size).peak_bytes
    if expected_bytes > min(_MOST_REAL_STEP_BYTES, probe.room_bytes() // 2):
        return recording
    answer = probe.run(functools.partial(record_steps, (size,)))
    if not isinstance(answer, Recording):
        return recording
    return Recording(recording.timelines | answer.timelines, recording.guessed_loss)


def _from_recording(step: Step, target: Target, recording: Recording, obstacle: Exception) -> Estimate:
    estimate = Estimate(step, target, recording.timelines, None)
    sizes = " and ".join(map(str, recording.timelines))
    how = f"extrapolated from real steps at batch sizes {sizes}" if " " in sizes else "measured on a real step"
    estimate.notes.append(f"tracing stopped at {_cause(obstacle)}, so this is {how} on the CPU")
    estimate.notes += [_GUESSED_LOSS] * recording.guessed_loss
    return estimate


def rejection(step: Step, summary: str) -> ValueError:
    shapes = ", ".join(f"{tuple(each.shape)} {each.dtype}" for each in tensors_in(step.batch)[:6] if not each.is_nested)
    hint = " A tuple is passed as positional arguments, a mapping as keywords, and anything else as one argument. "
    hint = "" if step.forward or isinstance(step.batch, torch.Tensor) else hint + HOW_TO_CALL
    return ValueError(
        f"the model rejects this batch ({shapes or 'no tensors'}), or the loss or the optimizer fails on it. "
        f"{summary.rstrip('.:')}.{hint}"
    )


def _cause(obstacle: Exception) -> str:
    if isinstance(obstacle, torch_private.NEEDS_VALUES):
        return f"a data-dependent branch or size ({obstacle.func})"
    if isinstance(obstacle, torch_private.NO_FAKE_KERNEL):
        return f"an operator that has no fake kernel ({getattr(obstacle, 'func', obstacle)})"
    return str(obstacle) if isinstance(obstacle, Untraceable) else f"an error on fake tensors ({summarise(obstacle)})"
