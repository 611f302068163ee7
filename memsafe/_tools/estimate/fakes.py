"""Runs operators on fake tensors, except for small ones whose values are known.

Masks, positions, lengths and counters follow from the batch alone. Computing them for real lets the model take the
branches that it really takes. Everything claims to be on the CPU, and no tensor of the caller's is ever written to.
"""

import contextlib
import functools
import weakref
from typing import Any

import torch

from memsafe._base.text import MIB
from memsafe._tools.estimate import torch_private
from memsafe._tools.estimate.replay import Replay
from memsafe._tools.estimate.tensors import operands
from memsafe._tools.estimate.torch_private import FakeTensor

aten: Any = torch.ops.aten
CPU = torch.device("cpu")
_REAL_TENSOR_BYTES, _REAL_TOTAL_BYTES = 4 * MIB, 64 * MIB
# Their fake kernels take operands of different types, which the real ones refuse.
_OF_ONE_TYPE = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.convolution.default}


class Untraceable(Exception):
    """The step does something that fake tensors cannot follow."""


class Fakes(contextlib.ExitStack):
    """On exit, gives back the gradients of the caller's tensors that the step has reached."""

    def __init__(self) -> None:
        super().__init__()
        self._mode = torch_private.new_fake_mode()
        self._as_fake = functools.partial(FakeTensor, self._mode, device=CPU)
        self._replay = Replay(self._as_fake)
        self._own: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._stale: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        """Real storages that an operator has only pretended to write to."""
        self._real_bytes = 0
        self._borrowed: set[int] = set()

    def stand_in(self, tensor: torch.Tensor) -> torch.Tensor:
        if isinstance(tensor, torch.nn.Parameter) or tensor.is_meta or not self._are_small([tensor]):
            return self._fake(tensor)
        return self._adopt(tensor.detach().to(CPU, copy=True))  # type: ignore[no-any-return]

    def borrow(self, tensor: torch.Tensor) -> None:
        """For a real tensor that has no stand-in, such as a parameter that the loss closes over."""
        if tensor.is_leaf and tensor.requires_grad and id(tensor) not in self._borrowed:
            self._borrowed.add(id(tensor))
            self.enter_context(torch_private.version_preserved(tensor))
            self.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None

    def run(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": CPU}
        if kwargs.get("pin_memory"):
            kwargs = kwargs | {"pin_memory": False}
        tensors = list(operands((*args, *kwargs.values())))
        real = [each for each in tensors if not isinstance(each, FakeTensor)]
        self._check(operator, args, kwargs)
        if tensors and not real:
            return self._replay.run(operator, args, kwargs, tensors)
        for tensor in real:
            self.borrow(tensor)
        if operator is aten.lift_fresh.default:  # `torch.from_numpy` comes here too, with memory of the caller's.
            return self.stand_in(args[0])
        if operator.is_view and len(real) == len(tensors):
            return operator(*args, **kwargs)
        names = torch_private.written_names(operator)
        given = torch_private.named_arguments(operator, args, kwargs) if names else {}
        written = [each.untyped_storage() for each in operands(given.get(name) for name in names)]
        if self._can_compute(operator, tensors, kwargs) and all(each in self._own for each in written):
            if not written and operator is not torch_private.READ_SCALAR:
                with contextlib.suppress(*torch_private.NEEDS_VALUES):
                    result = self._pretend(operator, args, kwargs)
                    if not self._are_small(list(operands([result]))):
                        return result
            return self._adopt(operator(*args, **kwargs))
        self._stale.update(written)
        return self._pretend(operator, args, kwargs)

    def _check(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if operator in _OF_ONE_TYPE and len(types := {str(each.dtype) for each in operands(args)}) > 1:
            raise RuntimeError(
                f"the operands of {operator} must have one dtype, but have {' and '.join(sorted(types))}"
            )
        if operator is aten.embedding.default and self._is_known(ids := args[1]) and ids.numel():
            least, most = int(ids.min()), int(ids.max())
            if least < 0 or most >= len(args[0]):
                raise IndexError(f"ids from {least} to {most} are out of range for an embedding of {len(args[0])} rows")
        if kwargs.get("layout") not in (None, torch.strided):
            raise Untraceable("a sparse tensor")

    def _can_compute(self, operator: Any, tensors: list[torch.Tensor], kwargs: dict[str, Any]) -> bool:
        harmless = operator.namespace == "aten" and kwargs.get("generator") is None
        return harmless and all(map(self._is_known, tensors)) and self._are_small(tensors)

    def _is_known(self, tensor: torch.Tensor) -> bool:
        return not isinstance(tensor, FakeTensor) and tensor.is_cpu and tensor.untyped_storage() not in self._stale

    def _are_small(self, tensors: list[torch.Tensor]) -> bool:
        most_bytes = _REAL_TENSOR_BYTES if self._real_bytes < _REAL_TOTAL_BYTES else 8
        return all(_dense(each).numel() * each.element_size() <= most_bytes for each in tensors)

    def _adopt(self, result: Any) -> Any:
        for tensor in operands([result]):
            if (storage := _dense(tensor).untyped_storage()) not in self._own:
                self._own.add(storage)
                self._real_bytes += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        return result

    def _release(self, size_bytes: int) -> None:
        self._real_bytes -= size_bytes

    def _pretend(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        originals: dict[int, torch.Tensor] = {}

        def as_fake(tensor: torch.Tensor) -> torch.Tensor:
            fake = tensor if isinstance(tensor, FakeTensor) else self._fake(tensor)
            originals[id(fake)] = tensor
            return fake

        over_tensors = functools.partial(torch_private.tree_map_only, torch.Tensor)
        args, kwargs = over_tensors(as_fake, (args, kwargs))
        with self._mode:
            result = operator(*args, **kwargs)
        return over_tensors(lambda tensor: originals.get(id(tensor), tensor), result)

    def _fake(self, tensor: torch.Tensor) -> torch.Tensor:
        shape, strides = _dense(tensor).shape, tensor.stride()
        if sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) >= tensor.numel() > 0:
            strides = torch.empty(shape, device="meta").stride()  # A slice with gaps is not charged for them.
        return self._as_fake(torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta"))


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    if torch.nn.parameter.is_lazy(tensor):
        raise Untraceable("a lazy module")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise Untraceable("a sparse, nested or quantised tensor")
    if hasattr(type(tensor), "__tensor_flatten__"):
        raise Untraceable(f"a {type(tensor).__name__}")
    return tensor
