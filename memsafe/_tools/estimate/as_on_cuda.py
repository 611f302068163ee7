"""Makes a trace on the CPU choose what CUDA would, where that changes the memory. It needs no GPU and no CUDA build."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn import functional

from memsafe._tools.estimate.torch_private import FakeTensor

_IN_FLOAT32_UNDER_AUTOCAST = ("softmax", "log_softmax", "layer_norm", "group_norm")


@contextlib.contextmanager
def as_on_cuda(optimizer: torch.optim.Optimizer | None) -> Iterator[None]:
    """`optimizer` is the trace's own. The functions are replaced for fake tensors only, and only meanwhile.

    A `TorchFunctionMode` would miss the calls inside `MultiheadAttention`, and those that checkpointing repeats.
    """
    for group in optimizer.param_groups if optimizer else ():
        if "foreach" in group and group["foreach"] is None and not group.get("fused"):
            group["foreach"] = True
    variants: dict[str, Callable[..., Any]] = {"dropout": _dropout, "scaled_dot_product_attention": _attention}
    variants |= dict.fromkeys(_IN_FLOAT32_UNDER_AUTOCAST, _in_float32)
    replacements = {name: _for_fakes(getattr(functional, name), variant) for name, variant in variants.items()}
    with mock.patch.multiple(functional, **replacements):  # type: ignore[call-overload]
        yield


def _for_fakes(original: Callable[..., Any], variant: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def either(*args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0] if args else kwargs.get("query", kwargs.get("input")), FakeTensor):
            return variant(original, *args, **kwargs)
        return original(*args, **kwargs)

    return either


def _dropout(original: Any, input: torch.Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """CUDA keeps a mask of one byte for each element."""
    if training and 0 < p < 1 and not inplace:
        return torch.native_dropout(input, p, True)[0]
    return original(input, p, training, inplace)


def _attention(
    original: Any, query: Any, key: Any, value: Any, attn_mask: Any = None, *rest: Any, **settings: Any
) -> Any:
    """CUDA's fused kernels never make the matrix of scores, even with dropout, which the CPU's does not support."""
    return original(
        query, key, value, attn_mask, 0.0, *rest[1:], **{k: v for k, v in settings.items() if k != "dropout_p"}
    )


def _in_float32(original: Any, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    widens = torch.is_autocast_enabled("cpu") and input.element_size() < 4
    return original(input.float() if widens else input, *args, **kwargs)
