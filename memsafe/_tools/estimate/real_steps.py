"""Real steps, as the probing process runs them."""

import itertools
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch

from memsafe._system import trim_heap
from memsafe._system.confinement import own_peak_bytes, own_size_bytes
from memsafe._system.processes import forget_peak
from memsafe._tools.estimate import torch_private
from memsafe._tools.estimate.fragmentation import clutter
from memsafe._tools.estimate.loop import Loop, standing_in
from memsafe._tools.estimate.recorder import Hidden, record
from memsafe._tools.estimate.step import Step
from memsafe._tools.estimate.target import Target
from memsafe._tools.estimate.tensors import Convert, Copier, held_bytes
from memsafe._tools.estimate.timeline import Timeline

_STEPS_FOR_THE_ALLOCATOR = 2
"""Its peak is steady from the second step."""
_LEAST_STEPS_FOR_THE_HEAP, _MOST_STEPS_FOR_THE_HEAP, _SECONDS_FOR_THE_HEAP = 4, 24, 20.0
"""The C heap and CUDA's cache go on fragmenting for tens of steps."""


@dataclass(frozen=True)
class Recording:
    timelines: dict[int, Timeline]
    guessed_loss: bool


def record_steps(sizes: tuple[int, ...], step: Step, target: Target) -> Recording:
    """On the CPU as a trace would, but with real tensors."""
    timelines = {}
    with _real_loop(step, torch.device("cpu")) as loop:
        if loop.optimizer:
            loop.run(loop.batch(sizes[0]), sizes[0], step.autocast)
        for size in sizes:
            timelines[size] = record(loop, loop.batch(size), size, step.autocast, _measured, target.rounded)
    return Recording(timelines, loop.guessed_loss)


def peak_bytes(size: int, heap_seed: int, step: Step, target: Target) -> int:
    """What steps on the target count against it, comparable with an estimate's total."""
    with _real_loop(step, target.device) as loop:
        loop.drop_gradients()
        if target.is_cuda:
            _run(loop, size, target, _MOST_STEPS_FOR_THE_HEAP)
            return torch.cuda.max_memory_reserved(target.device) + target.context_bytes
        there_bytes = step.bucket_bytes * step.trains + held_bytes([*step.weights(), *loop.optimizer_state()])
        if target.stated:  # The figure is not this machine's, so neither is the overhead of this process.
            with torch_private.cpu_allocations() as changes:
                _run(loop, size, target, _STEPS_FOR_THE_ALLOCATOR)
            return there_bytes + max(itertools.accumulate(changes), default=0)
        _clutter = clutter(heap_seed)
        trim_heap()
        forget_peak()
        before_bytes = own_size_bytes()
        _run(loop, size, target, _MOST_STEPS_FOR_THE_HEAP)
        return there_bytes + own_peak_bytes() - before_bytes


def _run(loop: Loop, size: int, target: Target, most_steps: int) -> None:
    deadline = time.monotonic() + _SECONDS_FOR_THE_HEAP
    for done in range(most_steps):
        if done >= _LEAST_STEPS_FOR_THE_HEAP and time.monotonic() > deadline:
            return
        loop.run(loop.batch(size), size, loop.step.autocast, device_type=target.device.type)


def _real_loop(step: Step, device: torch.device) -> AbstractContextManager[Loop]:
    if any(map(torch.nn.parameter.is_lazy, step.weights())):
        # A lazy module changes its class and drops a hook as it first runs, which it cannot do among stand-ins.
        forward_only = replace(step, optimizer=None, loss=None, accumulates=False)
        first = Loop(forward_only, _real_on(step.weights()[0].device), Copier(lambda tensor: tensor))
        first.run(first.batch(2), 2, None)
    return standing_in(step, _real_on(device))


def _real_on(device: torch.device) -> Convert:
    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if torch.nn.parameter.is_lazy(tensor):  # Of a module that the step never calls.
            return tensor
        if tensor.is_meta:
            made = torch.zeros_like(tensor, device=device)
            return made.uniform_(0, 0.02) if made.is_floating_point() else made
        # After a fork, writing to shared memory or a mapped file would reach the caller.
        is_own = tensor.layout is not torch.strided or (tensor.untyped_storage().resizable() and not tensor.is_shared())
        return tensor if tensor.device == device and is_own else tensor.detach().to(device, copy=True)

    return convert


def _measured(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Hidden]:
    if operator is torch.ops.aten.clone.default and args[0].is_sparse and torch_private.is_storing_a_gradient():
        return args[0].detach(), Hidden()  # Autograd copies it only because a dispatch mode holds it too.
    with torch_private.cpu_allocations() as changes:
        result = operator(*args, **kwargs)
    return result, Hidden(max(itertools.accumulate(changes), default=0) - max(0, sum(changes)))
