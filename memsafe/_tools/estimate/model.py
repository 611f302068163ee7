"""The budget for a model's step, with what would help if it does not fit."""

import contextlib

import torch

from memsafe._tools.estimate.estimate import Estimate, estimating
from memsafe._tools.estimate.result import Budget, judge
from memsafe._tools.estimate.step import UNKNOWN_SIZE, Step
from memsafe._tools.estimate.target import Target

_HEAVIEST = 5


def of_model(step: Step, target: Target) -> Budget:
    size = step.batch_size or 1
    in_float32 = all(each.dtype == torch.float32 for each in step.model.parameters())
    with estimating(step, target) as estimate:
        timeline = estimate.at(size)
        most = estimate.largest_size(target.available_bytes)
        alternatives = {}
        if estimate.total_bytes(size) > target.available_bytes:
            alternatives = _smaller_batch(estimate) | _other_steps(estimate, in_float32)
    breakdown = timeline.parts_at_peak() | {"context": target.context_bytes}
    if not target.is_cuda:
        del breakdown["rounding"], breakdown["context"]
    notes = estimate.notes + [UNKNOWN_SIZE] * (step.batch_size is None)
    return judge(
        breakdown,
        target,
        "traced" if estimate.tracer else "extrapolated",
        batch_size=step.batch_size,
        max_batch_size=most,
        modules=tuple(timeline.modules_at_peak()[:_HEAVIEST]),
        alternatives=alternatives,
        notes=(*dict.fromkeys(notes), *["the figures for CUDA have not been checked on a GPU"] * target.is_cuda),
    )


def _smaller_batch(estimate: Estimate) -> dict[str, int]:
    step, target = estimate.step, estimate.target
    size = step.batch_size or 1
    if size == 1 or (len(estimate.known) < 2 and not estimate.learn(size // 2)):
        return {}
    split = Estimate(step, target, {each: known.accumulating() for each, known in estimate.known.items()}, None)
    smaller = max(1, min(split.largest_size(target.available_bytes) or 1, size - 1))
    if not step.trains:
        return {f"batch size {smaller}": split.total_bytes(smaller)}
    passes = -(-size // smaller)
    smaller = -(-size // passes)
    return {f"batch size {smaller} with gradient accumulation over {passes} steps": split.total_bytes(smaller)}


def _other_steps(estimate: Estimate, in_float32: bool) -> dict[str, int]:
    step, tracer = estimate.step, estimate.tracer
    timelines = {}
    if in_float32:
        like_weights = "parameters", "gradients", "optimizer_state"
        timelines["weights in bfloat16"] = estimate.at(step.batch_size or 1).scaled(like_weights, 0.5)
    if tracer and in_float32 and step.autocast is None:
        with contextlib.suppress(Exception):  # A change that the model cannot take is not suggested.
            timelines["mixed precision (autocast to bfloat16)"] = tracer.trace(None, torch.bfloat16)
    if tracer and step.trains:
        with contextlib.suppress(Exception):
            timelines["activation checkpointing of each block"] = tracer.trace_checkpointed(None, step.autocast)
    return {change: timeline.peak_bytes + estimate.target.context_bytes for change, timeline in timelines.items()}
