"""Measures the CPU's convolution, recurrent and fused attention kernels on small operands.

What they take depends on the processor, the thread count and the version of oneDNN, so no formula would hold. Each is
run at two small batch sizes, on a shorter image or sequence if need be, and every allocation is scaled back up.
"""

import functools
import itertools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch

from memsafe._base.text import MIB
from memsafe._tools.estimate import torch_private

aten: Any = torch.ops.aten
CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)
RECURRENCES = (aten.mkldnn_rnn_layer.default, aten.mkldnn_rnn_layer_backward.default)
FUSED_ATTENTIONS = (torch_private.FUSED_ENCODER_LAYER, torch_private.FUSED_ATTENTION)
_MOST_BYTES = 96 * MIB
"""Of a probe's operands. Past this the kernel is not measured."""
_SAMPLE_ELEMENTS, _SAMPLE_PRODUCTS = 1 << 18, 1 << 25
_LEAST_SIDE, _MOST_TIME_STEPS, _BLOCK_SIDE = 12, 32, 512


class Operand(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    def along(self, dim: int, length: int) -> "Operand":
        shape = list(self.shape)
        shape[dim] = length
        return self._replace(shape=tuple(shape))

    def zeros(self) -> torch.Tensor:
        """With the same order of dimensions in memory, since a kernel may copy what is not in its own."""
        stored = [size if stride else 1 for size, stride in zip(self.shape, self.strides, strict=True)]
        order = sorted(range(len(stored)), key=lambda dim: -self.strides[dim])
        return torch.empty_permuted(stored, order, dtype=self.dtype, device="cpu").zero_().expand(self.shape)


Call = dict[str, Any]


class Use(NamedTuple):
    peak_bytes: int
    result_bytes: int


def measure(operator: Any, given: Call) -> Use | None:
    """None if even a small run would be too large, or fails."""
    call = tuple((name, _described(value)) for name, value in given.items())
    return _measure(operator, call, torch.is_grad_enabled(), _settings())


def product_scratch_bytes(left: torch.Tensor, right: torch.Tensor) -> int:
    """oneDNN multiplies bfloat16 in blocks, so what it takes for itself hardly grows once the matrices are larger."""
    if left.dtype is not torch.bfloat16 or not torch_private.onednn_has_bfloat16():
        return 0
    operands = (_described(each) for each in (left, right))
    blocks = (each._replace(shape=tuple(min(side, _BLOCK_SIDE) for side in each.shape)) for each in operands)
    use = _measure(aten.mm.default, _key(dict(zip(("self", "mat2"), blocks, strict=True))), False, _settings())
    return use.peak_bytes - use.result_bytes if use else 0


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return Operand(tuple(value.shape), value.stride(), value.dtype)
    return tuple(value) if isinstance(value, list) else value


def _settings() -> tuple[object, ...]:
    return torch.get_num_threads(), torch.backends.mkldnn.enabled


@functools.lru_cache(1024)
def _measure(operator: Any, call: tuple[tuple[str, Any], ...], trains: bool, settings: object) -> Use | None:
    # A new thread has none of the caller's modes, autocast or profiler, and takes oneDNN's caches with it as it ends.
    with ThreadPoolExecutor(1, "memsafe-kernel") as thread:
        try:
            return thread.submit(_scaled_up, operator, dict(call), trains).result()
        except (RuntimeError, MemoryError):
            return None


class _Probes(NamedTuple):
    size: int
    """The real batch size."""
    sizes: tuple[int, ...]
    at: Callable[[int], Call]
    shortened: float = 1.0
    """How many times larger a real sample is than a probe's."""


def _scaled_up(operator: Any, call: Call, trains: bool) -> Use:
    plan = _convolution if operator in CONVOLUTIONS else _recurrence if operator in RECURRENCES else _attention
    probes = _Probes(1, (1,), lambda _: call) if operator is aten.mm.default else plan(call)
    runs = [_changes(operator, _key(probes.at(size)), trains, _settings()) for size in probes.sizes]
    work = probes.size * probes.shortened
    if len(runs) == 1 or len(runs[0]) != len(runs[1]):
        changes = [change * work / probes.sizes[-1] for change in runs[-1]]
    else:
        changes = [_carried(first, second, probes.sizes, work) for first, second in zip(*runs, strict=True)]
    return Use(round(max(itertools.accumulate(changes), default=0)), round(sum(changes)))


def _carried(first_bytes: int, second_bytes: int, sizes: tuple[int, ...], work: float) -> float:
    share = (abs(second_bytes) - abs(first_bytes)) / (sizes[1] - sizes[0]) / abs(second_bytes)
    if not 0 <= share <= 1.05 / sizes[1]:  # The kernel has split its work another way. That is not growth.
        return max(first_bytes, second_bytes, key=abs)
    return second_bytes * max(0.0, 1 + share * (work - sizes[1]))


def _key(call: Call) -> tuple[tuple[str, Any], ...]:
    """Strides are reduced to their order, so that calls which differ only in batch size share their probes."""

    def ranked(operand: Operand) -> Operand:
        steps = sorted({0, *operand.strides})
        return operand._replace(strides=tuple(map(steps.index, operand.strides)))

    return tuple((name, ranked(value) if isinstance(value, Operand) else value) for name, value in call.items())


@functools.lru_cache(1024)
def _changes(operator: Any, call: tuple[tuple[str, Any], ...], trains: bool, settings: object) -> list[int]:
    if sum(math.prod(each.shape) * each.dtype.itemsize for _, each in call if isinstance(each, Operand)) > _MOST_BYTES:
        raise MemoryError
    real = {name: value.zeros() if isinstance(value, Operand) else value for name, value in call}
    if "workspace" in real:  # Only the forward kernel can make one of the right size.
        settings = "reverse batch_sizes mode hidden_size num_layers has_biases bidirectional batch_first train"
        forward = (*list(real.values())[:7], *(real[name] for name in settings.split()))
        real["workspace"] = RECURRENCES[0](*forward)[-1]
    with torch.set_grad_enabled(trains), torch_private.cpu_allocations() as changes:
        result = operator(*real.values())
    del result
    return changes


def _convolution(call: Call) -> _Probes:
    whole: Operand = call["input"]
    weight: Operand = call["weight"]

    def output_shape(image: Operand) -> tuple[int, ...]:
        metas = (torch.empty(each.shape, device="meta") for each in (image, weight))
        geometry = (call[name] for name in ("stride", "padding", "dilation", "transposed", "output_padding", "groups"))
        return tuple(aten.convolution(*metas, None, *geometry).shape)

    def elements(image: Operand) -> int:
        return math.prod(image.shape[1:]) + math.prod(output_shape(image)[1:])

    def backend(image: Operand) -> object:
        views = (torch.empty((), dtype=each.dtype, device="cpu").expand(each.shape) for each in (image, weight))
        return torch_private.convolution_backend(call | dict(zip(("input", "weight"), views, strict=True)))

    def at(image: Operand, size: int) -> Call:
        image = image.along(0, size)
        gradient = call.get("grad_output")
        return (
            call
            | {"input": image}
            | ({"grad_output": gradient._replace(shape=output_shape(image))} if gradient else {})
        )

    def is_dear(image: Operand) -> bool:
        positions = math.prod((image.shape if call["transposed"] else output_shape(image))[2:])
        return elements(image) > _SAMPLE_ELEMENTS or positions * math.prod(weight.shape) > _SAMPLE_PRODUCTS

    short = whole
    for dim in range(2, len(whole.shape)):
        stride, dilation = (call[name][min(dim - 2, len(call[name]) - 1)] for name in ("stride", "dilation"))
        least = max(_LEAST_SIDE, 4 * stride, 4 * dilation * (weight.shape[dim] - 1))
        while short.shape[dim] >= 2 * least and is_dear(short):
            short = short.along(dim, short.shape[dim] // (2 * stride) * stride)
    # With fewer samples than threads, each thread's copy of the weights would pass for a cost of each sample.
    fewest, wanted = max(2, torch.get_num_threads()), backend(whole)
    for image, first in itertools.product((short, whole), (fewest, max(fewest, 16))):
        if backend(image.along(0, first)) == backend(image.along(0, first + 1)) == wanted:
            return _Probes(
                whole.shape[0], (first, first + 1), functools.partial(at, image), elements(whole) / elements(image)
            )
    return _Probes(whole.shape[0], whole.shape[:1], functools.partial(at, whole))


def _recurrence(call: Call) -> _Probes:
    time_steps, size, _ = call["input"].shape
    short = min(time_steps, _MOST_TIME_STEPS)

    def shrunk(name: str, value: Any, size: int) -> Any:
        if not isinstance(value, Operand) or name.startswith(("weight", "workspace")):
            return value
        return (value.along(0, short) if name in ("input", "output", "grad_output") else value).along(-2, size)

    # oneDNN rounds each part of its workspace up to a page, which sizes close together would take for growth.
    first = 8 if call["hidden_size"] > 128 else 32
    return _Probes(
        size,
        (first, 2 * first),
        lambda size: {name: shrunk(name, value, size) for name, value in call.items()},
        time_steps / short,
    )


def heads_of(call: Call) -> int:
    """The two fused attention kernels spell it differently."""
    return int(call.get("num_heads") or call["num_head"])


def _attention(call: Call) -> _Probes:
    size, length, _ = next(iter(call.values())).shape
    if 2 * 4 * heads_of(call) * length**2 > _MOST_BYTES:
        raise MemoryError
    batched = {"src", "query", "key", "value", *(["mask"] if call.get("mask_type") else [])}
    return _Probes(
        size,
        (2, 3),
        lambda size: {
            name: value.along(0, size) if value and name in batched else value for name, value in call.items()
        },
    )
