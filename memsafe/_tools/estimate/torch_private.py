"""The private names of torch that tracing needs. They have been tried on torch 2.4, 2.13 and 2.16."""

import contextlib
import importlib
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["FakeTensor", "FakeTensorMode", "TorchDispatchMode", "tree_map_only"]

NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NO_FAKE_KERNEL = (fake_tensor.UnsupportedOperatorException, fake_tensor.UnsupportedFakeTensorException)
_aten: Any = torch.ops.aten
READ_SCALAR = _aten._local_scalar_dense.default
FUSED_ENCODER_LAYER = _aten._transformer_encoder_layer_fwd.default
FUSED_ATTENTION = _aten._native_multi_head_attention.default


def load_compiler() -> None:
    """Tracing and every optimizer import it. It is large, so that must happen before the headroom is read."""
    importlib.import_module("torch._dynamo")


def new_fake_mode() -> FakeTensorMode:
    mode = FakeTensorMode(allow_fallback_kernels=False)  # A fallback runs the real kernel, at full size.
    mode._allow_unsafe_data_ptr_access = False  # An extension then raises, where it would read a null pointer.
    return mode


@contextlib.contextmanager
def quiet_fakes() -> Iterator[None]:
    """Fake tensors log each error, with its traceback, before they raise it."""
    logger = logging.getLogger(fake_tensor.__name__)
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs


def written_names(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write]


def sparse_parts(tensor: torch.Tensor) -> tuple[torch.Tensor, ...]:
    if tensor.layout is torch.sparse_coo:
        return tensor._indices(), tensor._values()
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return tensor.crow_indices(), tensor.col_indices(), tensor.values()
    return tensor.ccol_indices(), tensor.row_indices(), tensor.values()


def is_storing_a_gradient() -> bool:
    return type(torch._C._current_autograd_node()).__name__ == "AccumulateGrad"


def inner_tensors(tensor: Any) -> list[torch.Tensor]:
    """What a subclass that only wraps other tensors, such as a quantised or a jagged one, is made of."""
    return [getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]]


def version_preserved(tensor: torch.Tensor) -> Any:
    return torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor)


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return dict(module.named_children()).get("_orig_mod", module)


def stop_compiling(module: torch.nn.Module) -> None:
    vars(module).pop("_compiled_call_impl", None)
    if (inner := uncompiled(module)) is not module:
        vars(module)["forward"] = inner


def onednn_has_bfloat16() -> bool:
    return bool(torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def convolution_backend(given: dict[str, Any]) -> object:
    geometry = (given[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups"))
    return torch._C._select_conv_backend(given["input"], given["weight"], None, *geometry)


@contextlib.contextmanager
def cpu_allocations() -> Iterator[list[int]]:
    """Gives, at the end, the sizes that this thread took from the CPU allocator and, negated, gave back.

    The older profiler is used because it belongs to one thread, starts in microseconds and prints nothing.
    """
    autograd: Any = torch.autograd
    profiler: Any = torch._C._profiler
    changes: list[int] = []
    settings = autograd.ProfilerState.CPU, False, True, False, False, False, profiler._ExperimentalConfig()
    autograd._enable_profiler_legacy(autograd.ProfilerConfig(*settings))
    try:
        yield changes
    finally:
        events = (event for thread in autograd._disable_profiler_legacy() for event in thread)
        changes.extend(
            size for event in events if event.kind() == "memory_alloc" and (size := event.cpu_memory_usage())
        )
