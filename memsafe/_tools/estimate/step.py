"""The step that is being asked about, checked."""

import inspect
import math
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from memsafe._base.text import MIB
from memsafe._inspection import randomness
from memsafe._tools.estimate import batches, torch_private
from memsafe._tools.estimate.batches import BadStep
from memsafe._tools.estimate.resizing import batch_size_of
from memsafe._tools.estimate.tensors import held_bytes, tensors_in

_AUTOCAST_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_ACCEPTED_OPTIMIZERS = "a class such as torch.optim.AdamW, a function that makes one from parameters, or an instance"
_SIZE_FOR_A_FUNCTION = 2
"""The least that batch normalisation takes."""
_MOST_MADE_SAMPLES, _MOST_MADE_BYTES = 4096, 256 * MIB
HOW_TO_CALL = "To say how the model is called, pass `step=lambda model, batch: ...`, which returns the loss."
UNKNOWN_SIZE = (
    "the batch size cannot be told from this example, since no tensor dimension clearly counts its samples. "
    "In its place pass the loader, or a function that takes a size and returns a batch"
)


@dataclass(frozen=True)
class Step:
    model: nn.Module
    """Without its wrappers."""
    batch: Any
    batch_dim: int
    batch_size: int | None
    """None if it cannot be told."""
    make_batch: Callable[[int], Any] | None
    """Gives a batch of any size. Without it, the example's rows are repeated."""
    forward: Callable[[nn.Module, Any], Any] | None
    """The user's `step`."""
    optimizer: Any
    loss: Callable[[Any], Any] | None
    autocast: torch.dtype | None
    accumulates: bool
    bucket_bytes: int
    """DistributedDataParallel's own copy of the gradients."""
    notes: tuple[str, ...]

    @classmethod
    def checked(
        cls,
        model: Any,
        batch: Any,
        forward: Any,
        optimizer: Any,
        loss: Any,
        autocast: Any,
        accumulation_steps: Any,
        batch_dim: Any,
        batch_size: Any = None,
    ) -> "Step":
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
        if forward is not None and not _takes_arguments(forward, 2):
            raise TypeError(f"step must be a function of the model and the batch that returns the loss: {forward!r}")
        if loss is not None and (not callable(loss) or isinstance(loss, type)):
            raise TypeError(f"loss must be a function of the model's output, such as `lambda out: out.sum()`: {loss!r}")
        _check_optimizer(optimizer, model)
        batch_dim = whole_number(batch_dim, "batch_dim", least=0)
        accumulates = whole_number(accumulation_steps, "accumulation_steps", least=1) > 1
        if accumulates and optimizer is None:
            raise ValueError("accumulation_steps needs an optimizer: without one, no gradients are made")
        torch_private.load_compiler()
        inner, bucket_bytes, notes = _unwrapped(model)
        dtype = _autocast_dtype(autocast)
        batch, size, make = _source(batch, batch_dim, batch_size)
        if isinstance(batch, list) and not make and not forward:  # The model gets the list itself.
            size = None
        if isinstance(make, batches.Collated):
            notes += (f"each batch includes the largest of the {len(make.samples):,} samples that were read",)
        return cls(
            inner, batch, batch_dim, size, make, forward, optimizer, loss, dtype, accumulates, bucket_bytes, notes
        )

    @property
    def most_traced_size(self) -> float:
        """Repeated rows are fake and cost nothing, but a batch that `make_batch` gives is real."""
        if not self.make_batch or not self.batch_size:
            return math.inf
        fitting = _MOST_MADE_BYTES * self.batch_size // max(1, held_bytes(tensors_in(self.batch)))
        return max(2 * self.batch_size, min(_MOST_MADE_SAMPLES, fitting))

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


def _source(batch: Any, batch_dim: int, batch_size: Any) -> tuple[Any, int | None, Callable[[int], Any] | None]:
    """An example, its size, and the function that makes other sizes if there is one."""
    if batch is None or isinstance(batch, torch.utils.data.Dataset | Iterator):
        raise TypeError(
            "a model needs an example batch such as torch.zeros(8, 3, 224, 224), a DataLoader, or a function from a "
            f"size to a batch as the second argument, but got {type(batch).__name__}"
        )
    asked = None if batch_size is None else whole_number(batch_size, "batch_size", least=1)
    make: Callable[[int], Any]
    if isinstance(batch, torch.utils.data.DataLoader):
        make, size = batches.from_loader(batch)
    elif callable(batch) and not hasattr(batch, "keys"):  # A graph from PyG is callable too, and is a batch.
        if not _takes_arguments(batch, 1):
            raise TypeError(f"a function that makes batches must take one argument, the size: {batch!r}")
        make, size = batches.from_function(batch), _SIZE_FOR_A_FUNCTION
    elif asked:
        raise TypeError("batch_size needs a loader, or a function from a size to a batch, in place of the example")
    elif (found := batch_size_of(batch, batch_dim)) == 0:
        raise ValueError("the example batch is empty. Give one with at least one sample.")
    else:
        return batch, found, None
    with randomness.preserved():
        return make(asked or size), asked or size, make


def _takes_arguments(function: Any, number: int) -> bool:
    try:
        inspect.signature(function).bind(*range(number))
    except TypeError:
        return False
    except ValueError:  # A builtin has no signature to check.
        pass
    return True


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
