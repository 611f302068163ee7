"""The device that an answer is for: how much it has, and what it adds."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from memsafe._base.sizes import parse_size_bytes
from memsafe._base.text import MIB, format_bytes, free_of
from memsafe._system import describe, remedy, snapshot
from memsafe._tools.estimate.tensors import held_bytes

CONTEXT_BYTES = 600 * MIB
"""The driver's context, the kernels that get loaded and cuBLAS's workspaces. It varies with the GPU and the driver."""
_BLOCK_BYTES, _OWN_SEGMENT_FROM_BYTES, _SEGMENT_BYTES = 512, 10 * MIB, 2 * MIB


@dataclass(frozen=True)
class Target:
    device: torch.device
    available_bytes: int
    """What is free, and what the subject already holds there."""
    source: str
    remedy: str
    stated: bool
    """Whether the figure is the caller's `capacity`, and not a reading."""

    @classmethod
    def read(cls, device: object, capacity: object, existing: Sequence[torch.Tensor] = ()) -> "Target":
        """Without a `device`, it is the GPU that `existing` is on, or else the host."""
        chosen = _device(device, existing)
        if capacity is not None:
            whole_bytes = _free(chosen)[1] if "%" in str(capacity) else 0
            return cls(chosen, parse_size_bytes(capacity, whole_bytes, "capacity"), "as stated", "raise capacity", True)
        free_bytes, _, source, fix = _free(chosen)
        own_bytes = held_bytes(each for each in existing if each.device == chosen)
        if chosen.type == "cuda" and torch.cuda.is_initialized() and (kept := torch.cuda.memory_reserved(chosen)):
            own_bytes += CONTEXT_BYTES + kept - torch.cuda.memory_allocated(chosen)
        if own_bytes >= MIB:
            source += f", and {format_bytes(own_bytes)} of the total is in place"
        return cls(chosen, free_bytes + own_bytes, source, fix, False)

    @property
    def is_cuda(self) -> bool:
        return self.device.type == "cuda"

    @property
    def context_bytes(self) -> int:
        return CONTEXT_BYTES if self.is_cuda else 0

    def rounded(self, size_bytes: int) -> int:
        """What the allocator sets aside for a request."""
        if not self.is_cuda:
            return size_bytes
        unit_bytes = _SEGMENT_BYTES if size_bytes >= _OWN_SEGMENT_FROM_BYTES else _BLOCK_BYTES
        return -(-size_bytes // unit_bytes) * unit_bytes


def _device(device: Any, existing: Sequence[torch.Tensor]) -> torch.device:
    if device is None:
        return next((each.device for each in existing if each.is_cuda), torch.device("cpu"))
    try:
        chosen = torch.device("cuda", device) if type(device) is int else torch.device(device)
    except (RuntimeError, TypeError):
        chosen = None
    if chosen is None or chosen.type not in ("cpu", "cuda"):
        raise ValueError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}. For any other, give capacity=.')
    if chosen.type == "cpu":
        return torch.device("cpu")
    current = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return torch.device("cuda", current if chosen.index is None else chosen.index)


def _free(device: torch.device) -> tuple[int, int, str, str]:
    """Free and total bytes, the same in words, and how to get more."""
    machine = snapshot()
    if device.type == "cpu":
        limit = machine.binding
        return limit.headroom_bytes, limit.total_bytes, describe(limit), remedy(limit)
    gpu = next((gpu for gpu in machine.gpus if gpu.index == device.index), None)
    free_bytes, total_bytes = (gpu.free_bytes, gpu.total_bytes) if gpu else (None, None)
    if gpu and free_bytes is None:  # As with unified memory. Asking torch starts CUDA, so it is the last resort.
        with suppress(RuntimeError, AssertionError):
            free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    if gpu is None or free_bytes is None or total_bytes is None:
        raise ValueError(
            f"NVML reports no free memory for {device}, so there is nothing to compare with. "
            'To ask about a GPU that is not here, state its size, as in capacity="24GiB".'
        )
    source = f"{gpu.name or 'the GPU'} has {free_of(free_bytes, total_bytes)}"
    return free_bytes, total_bytes, source, "free some of the GPU's memory or use a larger one"
