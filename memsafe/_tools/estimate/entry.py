"""`tensor_budget` and `find_batch_size` themselves: arguments in, result out."""

import numbers
from collections.abc import Callable
from typing import Any

import torch

from memsafe._tools.estimate import data, finder, loading
from memsafe._tools.estimate.model import of_model
from memsafe._tools.estimate.result import Budget
from memsafe._tools.estimate.step import Step, whole_number
from memsafe._tools.estimate.target import Target

OptimizerSource = torch.optim.Optimizer | Callable[..., torch.optim.Optimizer]
Device = str | int | torch.device


def tensor_budget(
    x: Any,
    batch: Any = None,
    *,
    dtype: Any = None,
    step: Callable[[Any, Any], Any] | None = None,
    optimizer: OptimizerSource | None = None,
    loss: Callable[[Any], Any] | None = None,
    autocast: torch.dtype | bool | None = None,
    accumulation_steps: int = 1,
    batch_dim: int = 0,
    device: Device | None = None,
    capacity: int | str | None = None,
    **loader_arguments: Any,
) -> Budget:
    """The memory that something will need and whether it fits, found out without allocating it.

    The model, its gradients, the optimizer, the dataset and the random state are left as they are.

    Args:
        x: A shape; a tensor, an array or a nested batch; a dataset or a loader; or a model, which may be on `meta`.
        batch: For a model: a loader, a function from a size to a batch, or an example batch. With the first two,
            `batch_size=` says which size to report on.
        dtype: A shape's element type, by default torch's.
        step: A function of the model and the batch that returns the loss. Without it, a tuple is passed to the model
            as positional arguments, a mapping as keywords, and anything else as one argument.
        optimizer: A class, a function of the parameters or an instance. With one, the model is in training mode.
            With none, the step is inference.
        loss: A function of the model's output. By default the model's own loss, or else the mean of its output.
        autocast: The dtype of mixed precision, or True for bfloat16. By default that of an enclosing `torch.autocast`.
        accumulation_steps: How many batches' gradients are summed before each update.
        batch_dim: The dimension of the example's tensors that counts samples.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. By default the GPU that `x` is on, or else the host.
        capacity: The memory to judge against, such as `"24GiB"`, in place of what the device has free.
        **loader_arguments: A dataset's loader settings, such as `batch_size` and `num_workers`.

    Raises:
        ValueError: A size is negative, the dtype is unknown, or the model rejects the batch.
        MemoryLimitError: The step cannot be traced, and the model is too large to run here.
    """
    is_model = isinstance(x, torch.nn.Module)
    is_loader = not is_model and (loading.is_dataset(x) or (bool(loader_arguments) and isinstance(x, list)))
    is_shape = not is_model and not is_loader and data.is_shape(x)
    if not is_model:
        _refuse("a torch.nn.Module", x, batch=batch, step=step, optimizer=optimizer, loss=loss, autocast=autocast)
        _refuse("a torch.nn.Module", x, accumulation_steps=accumulation_steps != 1 or None, batch_dim=batch_dim or None)
    if not is_shape:
        _refuse("a shape", x, dtype=dtype)
    if is_loader:
        return loading.of_loader(x, loader_arguments, device, capacity)
    batch_size = loader_arguments.pop("batch_size", None) if is_model else None
    if loader_arguments:
        name = next(iter(loader_arguments))
        raise TypeError(f"tensor_budget() got {name!r}, but only a dataset takes more arguments: its loader's settings")
    if not is_model:
        return data.of_shape(x, dtype, device, capacity) if is_shape else data.of_batch(x, device, capacity)
    asked = Step.checked(x, batch, step, optimizer, loss, autocast, accumulation_steps, batch_dim, batch_size)
    return of_model(asked, Target.read(device, capacity, asked.existing_tensors()))


def find_batch_size(
    model: torch.nn.Module,
    batch: Any,
    *,
    step: Callable[[Any, Any], Any] | None = None,
    optimizer: OptimizerSource | None = None,
    loss: Callable[[Any], Any] | None = None,
    autocast: torch.dtype | bool | None = None,
    accumulation_steps: int = 1,
    batch_dim: int = 0,
    device: Device | None = None,
    capacity: int | str | None = None,
    fraction: float = 0.9,
    max_batch_size: int | None = None,
) -> int:
    """The largest batch size that fills at most `fraction` of the available memory, confirmed with real steps.

    The steps run in another process, so running out of memory cannot end this one, and nothing here is changed.

    Args:
        fraction: The share of what `tensor_budget` reports as `available_bytes` that the step may fill.
        max_batch_size: The largest size that is of any use, such as the length of the dataset.

    The other arguments are those of `tensor_budget`.

    Raises:
        ValueError: The example's size cannot be told, or the model rejects the batch or works at only one size.
        MemoryLimitError: Not even a batch of 1 fits.
    """
    if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real):
        raise TypeError(f"fraction must be a number such as 0.9, not {fraction!r}")
    if not 0 < float(fraction) <= 1:
        raise ValueError(f"fraction must be above 0 and at most 1, such as 0.9 for 90%, not {fraction!r}")
    at_most = None if max_batch_size is None else whole_number(max_batch_size, "max_batch_size", least=1)
    asked = Step.checked(model, batch, step, optimizer, loss, autocast, accumulation_steps, batch_dim)
    return finder.find(asked, Target.read(device, capacity, asked.existing_tensors()), float(fraction), at_most)


def _refuse(kind: str, x: object, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise TypeError(f"{name} applies only to {kind}, but the first argument is a {type(x).__name__}")
