"""Traces a step on fake tensors, at any batch size."""

import contextlib
import functools
import gc
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from memsafe._inspection import randomness
from memsafe._tools.estimate import torch_private
from memsafe._tools.estimate.as_on_cuda import as_on_cuda
from memsafe._tools.estimate.fakes import Fakes, Untraceable
from memsafe._tools.estimate.loop import Loop, attributes_restored, standing_in
from memsafe._tools.estimate.recorder import Hidden, Through, record
from memsafe._tools.estimate.step import Step
from memsafe._tools.estimate.target import Target
from memsafe._tools.estimate.tensors import Copier
from memsafe._tools.estimate.timeline import Timeline
from memsafe._tools.estimate.workspace import hidden_use


@contextlib.contextmanager
def tracing(step: Step, target: Target) -> Iterator["Tracer"]:
    """Until the block ends, the model holds fake tensors."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in step.modules):
        raise Untraceable("a TorchScript module")
    if any(map(nn.parameter.is_lazy, step.weights())):
        raise Untraceable("a lazy module")
    with contextlib.ExitStack() as stack:
        stack.enter_context(randomness.preserved())
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch_private.quiet_fakes())
        fakes = stack.enter_context(Fakes())
        for weight in step.weights():  # The user's step may call `zero_grad` on the real optimizer.
            fakes.borrow(weight)
        loop = stack.enter_context(standing_in(step, fakes.stand_in))
        for parameter in loop.parameters():
            fakes.borrow(parameter)
        for group in loop.optimizer.param_groups if loop.optimizer else ():
            if group.get("capturable"):  # It insists on a GPU, and changes nothing of any size.
                group["capturable"] = False
        if target.is_cuda:
            stack.enter_context(as_on_cuda(loop.optimizer))
        yield Tracer(loop, fakes, target)


class Tracer:
    def __init__(self, loop: Loop, fakes: Fakes, target: Target) -> None:
        self.loop, self._fakes, self._target = loop, fakes, target
        self._random_state = randomness.capture()
        if loop.optimizer:  # The first step makes the optimizer's state, and so is not like the others.
            with Through(fakes.run):
                loop.run(loop.batch(None), None, loop.step.autocast)

    def trace(self, size: int | None, autocast: torch.dtype | None) -> Timeline:
        randomness.restore(self._random_state)  # A model that skips layers at random skips the same ones each time.
        self.loop.drop_gradients()
        batch = self.loop.batch(size, Through(self._fakes.run))
        with _collection_paused():
            return record(self.loop, batch, size, autocast, self._execute, self._target.rounded)

    def trace_checkpointed(self, size: int | None, autocast: torch.dtype | None) -> Timeline:
        """With each of the model's repeated blocks run again in the backward pass."""
        model = self.loop.step.model
        with attributes_restored(self.loop.step.modules, Copier(lambda tensor: tensor)):
            if getattr(model, "supports_gradient_checkpointing", False):  # Hugging Face must turn its cache off too.
                model.gradient_checkpointing_enable({"use_reentrant": False})  # type: ignore[operator]
            else:
                for block in _blocks(model):
                    vars(block)["forward"] = functools.partial(checkpoint, block.forward, use_reentrant=False)
            return self.trace(size, autocast)

    def _execute(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Hidden]:
        result = self._fakes.run(operator, args, kwargs)
        return result, hidden_use(operator, args, kwargs, result, self._target.is_cuda)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of a `Sequential` or `ModuleList` that are more than one layer, or another such list."""
    lists = nn.Sequential | nn.ModuleList
    for child in module.children():
        parts = list(child.children())
        is_stage = isinstance(child, nn.ModuleList) or (
            isinstance(child, lists) and all(list(p.children()) for p in parts)
        )
        if isinstance(module, lists) and parts and not is_stage:
            yield child
        else:
            yield from _blocks(child)


@contextlib.contextmanager
def _collection_paused() -> Iterator[None]:
    """So that the same step gives the same figure, whenever the collector would have run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
