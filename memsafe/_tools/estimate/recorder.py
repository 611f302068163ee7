"""Follows each storage from the operator that makes it to the moment that it is freed."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from memsafe._tools.estimate.loop import Loop, Phase
from memsafe._tools.estimate.tensors import dense_parts, operands, shown_bytes, tensors_in
from memsafe._tools.estimate.timeline import Block, Timeline
from memsafe._tools.estimate.torch_private import FakeTensor, TorchDispatchMode

_DEVICE_QUERY = torch.ops.prim.device.default


class Hidden(NamedTuple):
    """What an operator takes that its results do not show."""

    workspace_bytes: int = 0
    """Freed before it returns."""
    kept_bytes: int = 0
    """Lives as long as its last result."""


Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
Execute = Callable[[Any, tuple[Any, ...], dict[str, Any]], tuple[Any, Hidden]]


class Through(TorchDispatchMode):
    """Hands every operator to a function."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _DEVICE_QUERY and isinstance(args[0], FakeTensor):  # Most calls are this one.
            return args[0].fake_device
        return self._run(func, args, kwargs or {})


def record(
    loop: Loop,
    batch: Any,
    size: int | None,
    autocast: torch.dtype | None,
    execute: Execute,
    rounded: Callable[[int], int],
) -> Timeline:
    recorder = _Recorder(loop, execute)
    recorder.label(tensors_in(batch), "inputs")
    with contextlib.ExitStack() as stack:
        # Hooks on the modules themselves would turn the fused transformer kernels off.
        stack.enter_context(register_module_forward_pre_hook(recorder.enter_module))
        stack.enter_context(register_module_forward_hook(recorder.leave_module, always_call=True))
        stack.callback(recorder.stop)
        with Through(recorder.run):
            loop.run(batch, size, autocast, entering=recorder.enter_phase)
        recorder.label_state()
    return Timeline.of(recorder.blocks, recorder.operators, rounded)


class _Recorder:
    def __init__(self, loop: Loop, execute: Execute) -> None:
        self._loop, self._execute = loop, execute
        self.blocks = [Block(loop.step.bucket_bytes * loop.step.trains, "gradients", None)]
        self.operators = ["start"]
        self._alive: dict[int, tuple[Block, weakref.ref[torch.UntypedStorage]]] = {}
        self._phase: Phase = "forward"
        model = loop.step.model
        self._names = {id(module): name or type(model).__name__ for name, module in model.named_modules()}
        self._running: list[str] = []
        self.label_state()

    @property
    def now(self) -> int:
        return len(self.operators) - 1

    def label_state(self) -> None:
        """Count what outlasts a step, under the first module that owns it."""
        optimizer = self._loop.optimizer
        self.label(self._loop.parameters(), "parameters")
        for module in reversed(self._loop.step.modules):
            name, parameters = self._names.get(id(module)), list(module.parameters(False))
            self.label(parameters, "parameters", name)
            self.label(module.buffers(False), "buffers", name)
            for parameter in parameters if optimizer else ():
                self.label(tensors_in(optimizer and optimizer.state.get(parameter)), "optimizer_state", name)
        self.label(self._loop.optimizer_state(), "optimizer_state")

    def label(self, tensors: Iterable[torch.Tensor], part: str, module: str | None = None) -> None:
        for tensor in tensors:
            for dense in dense_parts(tensor):
                block = self._block(dense, Block(dense.untyped_storage().nbytes(), part, module))
                block.part, block.module = part, module or block.module

    def enter_phase(self, phase: Phase) -> None:
        self._phase = phase
        if phase == "update":
            self.label((each.grad for each in self._loop.parameters() if each.grad is not None), "gradients")
            for module in reversed(self._loop.step.modules):
                gradients = (each.grad for each in module.parameters(False) if each.grad is not None)
                self.label(gradients, "gradients", self._names.get(id(module)))

    def enter_module(self, module: torch.nn.Module, *_: object) -> None:
        if name := self._names.get(id(module)):
            self._running.append(name)

    def leave_module(self, module: torch.nn.Module, *_: object) -> None:
        if id(module) in self._names and self._running:
            self._running.pop()

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result, hidden = self._execute(operator, args, kwargs)
        self.operators.append(operator.name())
        if operator is not torch.ops.aten.lift_fresh.default:
            for tensor in operands(args):  # One that has not been seen was there all along, like a loss's labels.
                for dense in dense_parts(tensor):
                    if id(dense.untyped_storage()) not in self._alive:
                        self._block(dense, Block(0 if operator.is_view else shown_bytes(dense), "inputs", None))
                    elif not operator.is_view and (block := self._alive[id(dense.untyped_storage())][0]).first == 0:
                        block.size_bytes = max(block.size_bytes, shown_bytes(dense))
        # With checkpointing, the backward pass turns gradients on to make activations again.
        forward = self._phase == "forward" or (self._phase == "backward" and torch.is_grad_enabled())
        part, module = "activations" if forward else "temporaries", self._running[-1] if self._running else None
        made = None
        for tensor in operands([result]):
            for dense in dense_parts(tensor):
                size_bytes = dense.untyped_storage().nbytes()
                made = self._block(dense, Block(size_bytes, part, module, self.now))
                if made.first:  # It may have been resized.
                    made.size_bytes = max(made.size_bytes, size_bytes)
        if made and hidden.kept_bytes:
            made.size_bytes += hidden.kept_bytes
        if hidden.workspace_bytes:
            self.blocks.append(Block(hidden.workspace_bytes, "temporaries", module, self.now, self.now))
        return result

    def stop(self) -> None:
        self._alive.clear()

    def _block(self, tensor: torch.Tensor, new: Block) -> Block:
        """The block of a tensor's storage, which is `new` if it has none yet."""
        storage = tensor.untyped_storage()
        if (key := id(storage)) not in self._alive:
            self._alive[key] = new, weakref.ref(storage, lambda _: self._free(key))
            self.blocks.append(new)
        return self._alive[key][0]

    def _free(self, key: int) -> None:
        block, _ = self._alive.pop(key)
        block.last = self.now
