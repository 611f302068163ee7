"""What tensors, a loader or a model's step will need, found out without allocating it."""

from memsafe._tools.estimate.entry import find_batch_size, tensor_budget

__all__ = ["find_batch_size", "tensor_budget"]
