"""Tensors whose values are not those in their memory. torch's reducer for `multiprocessing` sends only the memory."""

import torch

from memsafe._torch import torch_private


def is_lazy(tensor: torch.Tensor) -> bool:
    """For a plain tensor: a conjugated or negated view, or zeros with no memory at all."""
    return tensor.is_conj() or tensor.is_neg() or not tensor.data_ptr()


def has_lazy_values(tensor: torch.Tensor) -> bool:
    """For a tensor that is sparse, nested or on another device."""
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
