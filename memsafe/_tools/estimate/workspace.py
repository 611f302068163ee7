"""What an operator allocates for itself, which no trace of its results can show."""

from typing import Any

import torch

from memsafe._tools.estimate import kernels, torch_private
from memsafe._tools.estimate.recorder import Hidden
from memsafe._tools.estimate.tensors import operands

aten: Any = torch.ops.aten
_MEASURED = {*kernels.CONVOLUTIONS, *kernels.RECURRENCES, *kernels.FUSED_ATTENTIONS}
_MATRIX_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm}
_NEED_CONTIGUOUS = {
    getattr(aten, name)
    for name in (
        *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data", "_safe_softmax"),
        *("native_layer_norm", "native_layer_norm_backward", "embedding_dense_backward", "nll_loss2d_forward"),
    )
    if hasattr(aten, name)
}
_UNREDUCED_FIRST = {aten.mse_loss, aten.smooth_l1_loss, aten.huber_loss, aten.binary_cross_entropy}
_GATES = 4
_SAVED_STATES_IN_ONEDNN, _SAVED_STATES_IN_CUDNN = 15, 5
"""How many times its output an LSTM layer keeps for the backward pass."""


def hidden_use(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, on_cuda: bool) -> Hidden:
    if operator in _MEASURED:
        given = torch_private.named_arguments(operator, args, kwargs)
        use = None if on_cuda else kernels.measure(operator, given)
        if use is None:
            return _unmeasured(operator, given, result, on_cuda)
        # The fake kernel returns the workspace that it saves for the backward pass as an empty tensor.
        saves = operator is kernels.RECURRENCES[0] and torch.is_grad_enabled()
        return Hidden(use.peak_bytes - use.result_bytes, use.result_bytes - _bytes(result) if saves else 0)
    return Hidden(_copied_bytes(operator, args) + (0 if on_cuda else _cpu_only_bytes(operator, args, kwargs, result)))


def _bytes(*values: Any) -> int:
    return sum(each.numel() * each.element_size() for each in operands(values))


def _unmeasured(operator: Any, given: dict[str, Any], result: Any, on_cuda: bool) -> Hidden:
    if operator in kernels.CONVOLUTIONS:  # oneDNN and cuDNN both copy the operands into a layout of their own.
        return Hidden(_bytes(given["input"], given["weight"], given.get("grad_output", result)))
    if operator in kernels.RECURRENCES:
        weight_bytes = _bytes([value for name, value in given.items() if name.startswith("weight")])
        state_bytes = _bytes(given.get("output", result[0]))
        saves = operator is kernels.RECURRENCES[0] and torch.is_grad_enabled()
        saved_states = _SAVED_STATES_IN_CUDNN if on_cuda else _SAVED_STATES_IN_ONEDNN
        return Hidden(weight_bytes + _GATES * state_bytes, saves * saved_states * state_bytes)
    tokens = next(iter(given.values()))
    score_bytes = _bytes(tokens[..., 0]) * tokens.size(1) * kernels.heads_of(given)
    wide_bytes = _bytes(tokens[..., 0]) * len(given.get("ffn_weight_1", ()))
    return Hidden(max(3 * _bytes(tokens) + 2 * score_bytes, 6 * _bytes(tokens), _bytes(tokens) + wide_bytes))


def _copied_bytes(operator: Any, args: tuple[Any, ...]) -> int:
    """Operands that a kernel cannot read with the strides that they have, and results that it only reduces."""
    family = operator.overloadpacket
    if family in _MATRIX_PRODUCTS:
        matrices = args[:2] if family in (aten.mm, aten.bmm) else args[1:3]
        return _bytes([each for each in matrices if 1 not in each.stride()[-2:]])
    if family in _NEED_CONTIGUOUS:
        mask_bytes = args[0].numel() if family.__name__ == "_safe_softmax" else 0
        return mask_bytes + _bytes([each for each in operands(args) if not each.is_contiguous()])
    if family in _UNREDUCED_FIRST and operator is family.default and (len(args) < 3 or args[-1] != 0):
        return _bytes(args[0])
    if family is aten.binary_cross_entropy_with_logits:
        return 3 * _bytes(args[0])
    return 0


def _cpu_only_bytes(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int:
    family = operator.overloadpacket
    if family in (aten.mm, aten.addmm):  # The measurement includes any copy of an operand.
        left, right = args[:2] if family is aten.mm else args[1:3]
        return max(0, kernels.product_scratch_bytes(left, right) - _copied_bytes(operator, args))
    if family is aten.native_batch_norm_backward:  # It allocates the input's gradient twice.
        return _bytes(args[1]) if args[-1][0] else 0
    if family in (aten.sum, aten.mean) and isinstance(result, torch.Tensor):
        dtype = torch.promote_types(result.dtype, torch.float32) if family is aten.mean else result.dtype
        return args[0].numel() * dtype.itemsize if dtype != args[0].dtype else 0
    if torch.Tag.pointwise in operator.tags and isinstance(result, torch.Tensor) and family is not aten.where:
        # Where a GPU converts each element as it reads it, the CPU converts the whole operand first.
        tensors = [each for each in operands(args) if each.dim()]
        if len({each.dtype for each in tensors}) > 1 and family not in (aten.masked_fill, aten.masked_fill_):
            dtype = torch.promote_types(tensors[0].dtype, tensors[1].dtype)
            return sum(each.numel() * dtype.itemsize for each in tensors if each.dtype != dtype)
    return 0
