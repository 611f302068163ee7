"""Detects and resolves lazy tensors, whose values differ from the bytes in their memory.

torch's reducer for `multiprocessing` sends only the memory, so it would change their values.
"""

import torch

from memsafe._torch import torch_private


def is_lazy(tensor: torch.Tensor) -> bool:
    """Return whether a dense CPU tensor is a conjugate view, a negated view, or zeros with no memory behind them."""
    return tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr()


def has_lazy_values(tensor: torch.Tensor) -> bool:
    """Return whether a sparse, nested or non-CPU tensor has conjugated or negated values."""
    if tensor.layout is torch.sparse_coo:
        tensor = torch_private.sparse_values(tensor)
    elif tensor.layout in (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc):
        tensor = tensor.values()
    return tensor.is_conj() or tensor.is_neg()


def resolved(tensor: torch.Tensor) -> torch.Tensor:
    copy = tensor.detach().clone()
    if type(tensor) is torch.nn.Parameter:
        return torch.nn.Parameter(copy, tensor.requires_grad)
    return copy.requires_grad_(tensor.requires_grad)
