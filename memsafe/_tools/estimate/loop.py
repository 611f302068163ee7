"""Runs the step on stand-ins for the model's tensors, fake or real, and leaves the originals alone."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from memsafe._tools.estimate import resizing, torch_private
from memsafe._tools.estimate.batches import BadStep
from memsafe._tools.estimate.step import Step, make_optimizer
from memsafe._tools.estimate.tensors import Convert, Copier, tensors_in, with_tensors

Phase = Literal["forward", "backward", "update"]


@contextlib.contextmanager
def attributes_restored(modules: Sequence[nn.Module], copier: Copier) -> Iterator[None]:
    """Each module works on a copy of its attributes, and gets the untouched originals back.

    A copy of the model would not do: losses, hooks and optimizer factories often close over the original.
    """
    originals = [(module, vars(module)) for module in modules]
    try:
        for module, attributes in originals:
            object.__setattr__(module, "__dict__", copier(attributes))
        yield
    finally:
        for module, attributes in originals:
            object.__setattr__(module, "__dict__", attributes)


@contextlib.contextmanager
def standing_in(step: Step, convert: Convert) -> Iterator["Loop"]:
    """A loop whose parameters, buffers and optimizer state are what `convert` makes of the caller's."""
    replaced = {id(each) for each in step.weights()}
    if isinstance(step.optimizer, Optimizer):
        replaced.update(map(id, tensors_in(list(step.optimizer.state.values()))))

    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in replaced or (twin := convert(tensor)) is tensor:
            return tensor
        if isinstance(tensor, nn.Parameter):
            twin = nn.Parameter(twin, tensor.requires_grad)
        vars(twin).update(vars(tensor) | vars(twin))  # Libraries mark parameters with attributes.
        return twin

    copier = Copier(stand_in)
    with attributes_restored(step.modules, copier), torch.inference_mode(False):
        for module in step.modules:
            torch_private.stop_compiling(module)
        if step.trains:
            step.model.train()
        yield Loop(step, convert, copier)


class Loop:
    def __init__(self, step: Step, convert: Convert, copier: Copier) -> None:
        self.step, self._convert = step, convert
        self._example = self._converted(step.batch, convert)
        self.optimizer = self._own_optimizer(copier) if step.trains else None
        self.guessed_loss = False
        self._labels: list[torch.Tensor] = []  # Resized ones, held so that the recorder counts them.

    def batch(self, size: int | None, resizing_mode: AbstractContextManager[Any] | None = None) -> Any:
        """`resizing_mode` is entered to repeat the example's rows, so that a trace need not allocate them."""
        step = self.step
        if step.make_batch and size and size != step.batch_size:
            return self._converted(step.make_batch(size), lambda tensor: self._convert(tensor.clone()))
        with resizing_mode or contextlib.nullcontext():
            return self._converted(
                self._example, lambda tensor: resizing.resized(tensor, step.batch_dim, step.batch_size, size)
            )

    def _converted(self, batch: Any, convert: Convert) -> Any:
        batch = dict(batch) if isinstance(batch, Mapping) and not self.step.forward else batch
        return with_tensors(batch, lambda tensor: convert(tensor.detach()).requires_grad_(tensor.requires_grad))

    def run(
        self,
        batch: Any,
        size: int | None,
        autocast: torch.dtype | None,
        *,
        device_type: str = "cpu",
        entering: Callable[[Phase], None] = lambda phase: None,
    ) -> None:
        """One step. As in most loops, the output is held until its end."""
        # Every pass after the first finds gradients there already, so two stand for any number.
        for _ in range(1 + self.step.accumulates):
            output = loss = None
            entering("forward")
            casting = torch.autocast(device_type, autocast, enabled=autocast is not None)
            with torch.set_grad_enabled(self.step.trains), casting:
                output = self._forward(with_tensors(batch, lambda tensor: tensor))  # A model may take its batch apart.
                loss = self._loss(output, size)
            torch.clear_autocast_cache()  # Inside a block of the caller's, leaving ours does not.
            if self.optimizer:
                entering("backward")
                with torch.autocast(device_type, enabled=False):
                    loss.backward()
        if self.optimizer:
            entering("update")
            self.optimizer.step()
            self.drop_gradients()
        self._labels = []

    def parameters(self) -> list[torch.Tensor]:
        """The optimizer may also hold some that are not the model's."""
        groups = self.optimizer.param_groups if self.optimizer else []
        own = (each for module in self.step.modules for each in module.parameters(False))
        return [*own, *(each for group in groups for each in group["params"])]

    def optimizer_state(self) -> list[torch.Tensor]:
        return tensors_in(list(self.optimizer.state.values())) if self.optimizer else []

    def drop_gradients(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def _forward(self, batch: Any) -> Any:
        if self.step.forward:
            with contextlib.ExitStack() as hooks:
                for parameter in self.parameters():
                    if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                        hooks.enter_context(parameter.register_post_accumulate_grad_hook(_refuse_backward))
                return self.step.forward(self.step.model, batch)
        if isinstance(batch, tuple) and not isinstance(batch, nn.utils.rnn.PackedSequence):
            return self.step.model(*batch)
        return self.step.model(**batch) if isinstance(batch, Mapping) else self.step.model(batch)

    def _loss(self, output: Any, size: int | None) -> Any:
        step = self.step
        if step.loss is None:
            return self._default_loss(output) if step.trains else None
        if size and step.batch_size and size != step.batch_size:
            loss, self._labels = resizing.loss_at_other_size(step.loss, output, step.batch_dim, step.batch_size, size)
        else:
            loss = step.loss(output)
        if step.trains and not (isinstance(loss, torch.Tensor) and loss.numel() == 1 and loss.requires_grad):
            found = f"one of shape {tuple(loss.shape)}" if isinstance(loss, torch.Tensor) else type(loss).__name__
            raise BadStep(f"loss must return a tensor of one element that has a gradient, but returned {found}")
        return loss

    def _default_loss(self, output: Any) -> Any:
        own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        tensors = [each for each in tensors_in(output if own is None else own) if each.requires_grad]
        if not tensors:
            raise BadStep(
                "nothing in the output has a gradient. Pass loss= or a step= that returns the loss as a tensor, "
                "or for inference no optimizer."
            )
        if not tensors[0].dim():  # A detector returns several losses.
            return functools.reduce(torch.add, (each for each in tensors if not each.dim()))
        self.guessed_loss = own is None
        return sum(each.mean() for each in tensors)

    def _own_optimizer(self, copier: Copier) -> Optimizer:
        trainable = (each for module in self.step.modules for each in module.parameters(False) if each.requires_grad)
        given = make_optimizer(self.step.optimizer, list(dict.fromkeys(trainable)))
        closure = inspect.signature(type(given).step).parameters.get("closure")
        if closure and closure.default is closure.empty:
            raise BadStep(f"{type(given).__name__} runs the model by itself, through a closure, which is not supported")
        twin = object.__new__(type(given))
        # A scheduler puts a `step` of its own on the instance, which is bound to the original.
        vars(twin).update({name: copier(value) for name, value in vars(given).items() if name != "step"})
        return twin


def _refuse_backward(_: torch.Tensor) -> None:
    """Stops the step before it reaches the user's own optimizer, which would change the real weights."""
    raise BadStep("step must only return the loss. Leave `backward()` and the update out of it, and pass optimizer=.")
