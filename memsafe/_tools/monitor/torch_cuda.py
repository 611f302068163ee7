"""torch's view of its GPUs, if the program has imported torch and initialised CUDA. Nothing here does either."""

import sys
from collections.abc import Sequence
from typing import Any

from memsafe._system.nvml import GpuActivity
from memsafe._tools.monitor.samples import Allocator


def initialized_cuda() -> Any:
    """`torch.cuda`, or None."""
    cuda = sys.modules.get("torch.cuda")
    try:
        return cuda if cuda is not None and cuda.is_initialized() else None
    except (AttributeError, NameError):  # Another thread is halfway through importing it.
        return None


def allocators() -> tuple[Allocator, ...]:
    """One for each device that torch has allocated on. Statistics are kept on the host, so no device is touched."""
    if (cuda := initialized_cuda()) is None:
        return ()
    try:
        statistics = {index: cuda.memory_stats(index) for index in range(cuda.device_count())}
        return tuple(
            _allocator(index, cuda.get_device_properties(index).total_memory, figures)
            for index, figures in statistics.items()
            if figures.get("reserved_bytes.all.peak") or figures.get("num_ooms")
        )
    except RuntimeError:  # A pluggable allocator keeps no statistics.
        return ()


def position(index: int, gpus: Sequence[GpuActivity]) -> int:
    """Where `cuda:index` is among NVML's devices. CUDA puts the fastest first, and NVML goes by the bus."""
    uuid = getattr(initialized_cuda().get_device_properties(index), "uuid", None)  # Older torch has none.
    return next((gpu.index for gpu in gpus if uuid and gpu.uuid and gpu.uuid.endswith(str(uuid))), index)


def _allocator(index: int, total_bytes: int, figures: dict[str, int]) -> Allocator:
    def current_bytes(name: str) -> int:
        return figures.get(f"{name}_bytes.all.current", 0)

    return Allocator(
        index=index,
        total_bytes=total_bytes,
        allocated_bytes=current_bytes("allocated"),
        reserved_bytes=current_bytes("reserved"),
        peak_bytes=figures.get("allocated_bytes.all.peak", 0),
        inactive_split_bytes=current_bytes("inactive_split"),
        releasable_bytes=max(0, current_bytes("reserved") - current_bytes("active") - current_bytes("inactive_split")),
        ooms=figures.get("num_ooms", 0),
        retries=figures.get("num_alloc_retries", 0),
    )
