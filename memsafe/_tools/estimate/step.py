"""The step that is being asked about, checked."""

import inspect
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memsafe._tools.estimate import torch_private
from memsafe._tools.estimate.resizing import batch_size_of
from memsafe._tools.estimate.tensors import held_bytes, tensors_in

_AUTOCAST_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_ACCEPTED_OPTIMIZERS = "a class such as torch.optim.AdamW, a function that makes one from parameters, or an instance"


class BadStep(ValueError):
    """A mistake in the arguments that shows only once the step runs."""


@dataclass(frozen=True)
class Step:
    model: nn.Module
    """Without its wrappers."""
    batch: Any
    batch_dim: int
    batch_size: int | None
    """None if the batch has no dimension that could be resized."""
    optimizer: Any
    loss: Callable[[Any], Any] | None
    autocast: torch.dtype | None
    accumulates: bool
    bucket_bytes: int
    """DistributedDataParallel's own copy of the gradients."""
    notes: tuple[str, ...]

    @classmethod
    def checked(
        cls, model: Any, batch: Any, optimizer: Any, loss: Any, autocast: Any, accumulation_steps: Any, batch_dim: Any
    ) -> "Step":
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        if batch is None:
            raise TypeError(
                "a model needs an example batch as the second argument, such as torch.zeros(8, 3, 224, 224)"
            )
        if isinstance(batch, torch.utils.data.DataLoader | torch.utils.data.Dataset):
            raise TypeError(f"expected an example batch, not a {type(batch).__name__}. Take one batch from it.")
        if loss is not None and (not callable(loss) or isinstance(loss, type)):
            raise TypeError(f"loss must be a function of the model's output, such as `lambda out: out.sum()`: {loss!r}")
        _check_optimizer(optimizer, model)
        batch_dim = whole_number(batch_dim, "batch_dim", least=0)
        batch_size = batch_size_of(batch, batch_dim)
        if batch_size == 0:
            raise ValueError("the example batch is empty. Give one with at least one sample.")
        accumulates = whole_number(accumulation_steps, "accumulation_steps", least=1) > 1
        if accumulates and optimizer is None:
            raise ValueError("accumulation_steps needs an optimizer: without one, no gradients are made")
        torch_private.load_compiler()
        inner, bucket_bytes, notes = _unwrapped(model)
        dtype = _autocast_dtype(autocast)
        return cls(inner, batch, batch_dim, batch_size, optimizer, loss, dtype, accumulates, bucket_bytes, notes)

    @property
    def trains(self) -> bool:
        return self.optimizer is not None

    @property
    def modules(self) -> list[nn.Module]:
        roots = [self.model, self.loss] if isinstance(self.loss, nn.Module) else [self.model]
        return list({id(module): module for root in roots for module in root.modules()}.values())

    def weights(self) -> list[torch.Tensor]:
        return [each for module in self.modules for each in (*module.parameters(False), *module.buffers(False))]

    def existing_tensors(self) -> list[torch.Tensor]:
        """What the step needs and the caller already holds."""
        weights = self.weights()
        gradients = [each.grad for each in weights if self.trains and each.is_leaf and each.grad is not None]
        state = tensors_in(list(self.optimizer.state.values())) if isinstance(self.optimizer, Optimizer) else []
        return [*weights, *gradients, *state, *tensors_in(self.batch)]


def whole_number(value: object, name: str, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
    return int(value)


def make_optimizer(source: Any, parameters: list[nn.Parameter]) -> Optimizer:
    if isinstance(source, Optimizer):
        return source
    made = source(parameters) if inspect.signature(source).parameters else source()
    if not isinstance(made, Optimizer):
        raise BadStep(f"optimizer must be {_ACCEPTED_OPTIMIZERS}, but it returned {type(made).__name__}")
    return made


def _check_optimizer(optimizer: Any, model: nn.Module) -> None:
    if optimizer is None:
        return
    is_instance = isinstance(optimizer, Optimizer)
    if not is_instance and not callable(optimizer):
        raise TypeError(f"optimizer must be {_ACCEPTED_OPTIMIZERS}, not {optimizer!r}")
    trainable = {id(each) for each in model.parameters() if each.requires_grad}
    if not trainable:
        raise ValueError("the model has no parameter that requires a gradient. For inference, leave optimizer out.")
    if is_instance and not any(id(each) in trainable for group in optimizer.param_groups for each in group["params"]):
        raise ValueError(
            "the optimizer holds none of this model's trainable parameters. Was it made for another model?"
        )


def _autocast_dtype(autocast: object) -> torch.dtype | None:
    if autocast is None:  # The caller's own `with torch.autocast(...)` block counts.
        enabled = (kind for kind in ("cuda", "cpu") if torch.is_autocast_enabled(kind))
        return next(map(torch.get_autocast_dtype, enabled), None)
    if isinstance(autocast, bool):
        return torch.bfloat16 if autocast else None
    if (dtype := _AUTOCAST_DTYPES.get(str(autocast).removeprefix("torch."))) is None:
        raise ValueError(f"autocast must be torch.bfloat16, torch.float16, True or False, not {autocast!r}")
    return dtype


def _unwrapped(model: nn.Module) -> tuple[nn.Module, int, tuple[str, ...]]:
    bucket_bytes, notes = 0, []
    while True:
        if (inner := torch_private.uncompiled(model)) is not model:
            notes.append("torch.compile is left out: this is the eager step, which usually needs more")
        elif isinstance(model, nn.parallel.DistributedDataParallel):
            inner, bucket_bytes = model.module, held_bytes(each for each in model.parameters() if each.requires_grad)
            notes.append("this is one rank of DistributedDataParallel, with its buckets counted as gradients")
        elif isinstance(model, nn.DataParallel):
            inner = model.module
            notes.append("DataParallel is left out: this is the whole batch on one device")
        else:
            return model, bucket_bytes, tuple(notes)
        model = inner
