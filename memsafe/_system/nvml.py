"""NVIDIA devices, through the management library. It creates no CUDA context, so forking afterwards is safe."""

import importlib
import os
import threading
import warnings
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from memsafe._system.current import host

_Reading = TypeVar("_Reading")
_HUNG_DRIVER_SECONDS = 2
# The member of the union `nvmlValue_t` for each `nvmlValueType_t`.
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


@dataclass(frozen=True)
class Gpu:
    """One device that CUDA may use. A field is None where the device or its driver does not report it."""

    index: int
    """The `n` of `cuda:n`."""
    name: str | None
    uuid: str | None
    total_bytes: int | None
    free_bytes: int | None
    utilization_percent: int | None
    """The share of the last moment in which a kernel was running."""


@dataclass(frozen=True, slots=True, kw_only=True)
class GpuActivity:
    """The columns of `nvidia-smi dmon`, and memory. A field is None where the device does not report it."""

    index: int
    name: str | None = None
    uuid: str | None = None
    power_watts: float | None = None
    gpu_celsius: int | None = None
    memory_celsius: int | None = None
    sm_percent: int | None = None
    """The share of the last moment in which a kernel was running."""
    memory_percent: int | None = None
    """The share of the last moment in which memory was read or written. It is not how full the memory is."""
    encoder_percent: int | None = None
    decoder_percent: int | None = None
    memory_clock_mhz: int | None = None
    processor_clock_mhz: int | None = None
    used_bytes: int | None = None
    total_bytes: int | None = None
    in_use: bool = False
    """Whether the watched program computes on it."""


def gpus() -> tuple[Gpu, ...] | None:
    """The devices that `CUDA_VISIBLE_DEVICES` leaves, or None if there is a driver but NVML does not answer."""
    with closing(Devices(os.environ.get("CUDA_VISIBLE_DEVICES"))) as devices:
        return devices.summaries()


class Devices:
    """NVML, kept open, since starting it can take far longer than a reading."""

    def __init__(self, wanted: str | None) -> None:
        """`wanted` is a value of `CUDA_VISIBLE_DEVICES`."""
        self._nvml: Any = None
        self._handles: list[Any] = []
        self._answers = True
        if host.has_nvidia_driver() and (wanted is None or wanted.strip() not in ("", "-1")):
            self._answers = self._open(wanted)

    def summaries(self) -> tuple[Gpu, ...] | None:
        return self._each(_summary) if self._answers else None

    def activity(self) -> tuple[GpuActivity, ...]:
        return self._each(_activity)

    def users(self) -> tuple[frozenset[int], ...]:
        """For each device, the processes that have a CUDA context on it."""
        return self._each(_users)

    def close(self) -> None:
        nvml, self._nvml, self._handles = self._nvml, None, []
        if nvml is not None:
            with _fork_gate():
                _ask(nvml.nvmlShutdown)  # Counted against nvmlInit, so other users of NVML are not disturbed.

    def _open(self, wanted: str | None) -> bool:
        nvml = _import_nvml()
        try:
            nvml.nvmlInit()
        except Exception:
            return False
        self._nvml = nvml
        device_count = _ask(nvml.nvmlDeviceGetCount)
        # A device that we may not open, as when SLURM gave it to another job, has no CUDA index either.
        handles = [_ask(nvml.nvmlDeviceGetHandleByIndex, index) for index in range(device_count or 0)]
        handles = [handle for handle in handles if handle is not None]
        visible = handles if wanted is None else _visible(nvml, handles, wanted)
        self._handles = [_first_mig_instance(nvml, handle) or handle for handle in visible]
        return device_count is not None

    def _each(self, read: Callable[[Any, int, Any], _Reading]) -> tuple[_Reading, ...]:
        if not self._handles:
            return ()
        with _fork_gate():
            return tuple(read(self._nvml, index, handle) for index, handle in enumerate(self._handles))


@cache
def _fork_gate() -> "threading.RLock":
    """Held while NVML is called. A fork waits for it, or the child would inherit NVML's own locks, held for ever."""
    gate = threading.RLock()

    def reopen() -> None:
        with suppress(RuntimeError):  # The wait timed out.
            gate.release()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lambda: gate.acquire(timeout=_HUNG_DRIVER_SECONDS),
            after_in_parent=reopen,
            after_in_child=reopen,
        )
        os.register_at_fork(after_in_child=_fork_gate.cache_clear)  # In case the wait timed out.
    return gate


def _visible(nvml: Any, handles: list[Any], wanted: str) -> list[Any]:
    """Apply `CUDA_VISIBLE_DEVICES`, which NVML ignores. As in CUDA, the list ends at its first bad entry."""
    uuids = [_text(_ask(nvml.nvmlDeviceGetUUID, handle)) or "" for handle in handles]
    chosen: dict[int | str, Any] = {}
    for entry in map(str.strip, wanted.split(",")):
        key: int | str
        if entry.isdecimal() and int(entry) < len(handles):
            key, handle = int(entry), handles[int(entry)]
        elif entry.startswith("GPU-") and sum(uuid.startswith(entry) for uuid in uuids) == 1:
            position = next(position for position, uuid in enumerate(uuids) if uuid.startswith(entry))
            key, handle = position, handles[position]
        elif entry.startswith("MIG-") and (handle := _ask(nvml.nvmlDeviceGetHandleByUUID, os.fsencode(entry))):
            key = entry
        else:
            break
        if key in chosen:  # CUDA rejects the whole list.
            return []
        chosen[key] = handle
    return list(chosen.values())


def _first_mig_instance(nvml: Any, handle: Any) -> Any:
    """What CUDA runs on if the card is partitioned. The card's own memory is then unreadable, or not all ours."""
    if not _ask(lambda: nvml.nvmlDeviceGetMigMode(handle)[0]):
        return None
    slots = range(_ask(nvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
    return next(filter(None, (_ask(nvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)), None)


def _summary(nvml: Any, index: int, handle: Any) -> Gpu:
    memory = _ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    utilization = _ask(nvml.nvmlDeviceGetUtilizationRates, handle)
    return Gpu(
        index=index,
        name=_text(_ask(nvml.nvmlDeviceGetName, handle)),
        uuid=_text(_ask(nvml.nvmlDeviceGetUUID, handle)),
        total_bytes=None if memory is None else memory.total,
        free_bytes=None if memory is None else memory.free,
        utilization_percent=None if utilization is None else utilization.gpu,
    )


def _activity(nvml: Any, index: int, handle: Any) -> GpuActivity:
    milliwatts = _ask(nvml.nvmlDeviceGetPowerUsage, handle)
    utilization = _ask(nvml.nvmlDeviceGetUtilizationRates, handle)
    # The first version of this call counts what the driver reserves as used, and nvidia-smi does not.
    memory = _ask(lambda: nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2))
    memory = memory or _ask(nvml.nvmlDeviceGetMemoryInfo, handle)
    return GpuActivity(
        index=index,
        name=_text(_ask(nvml.nvmlDeviceGetName, handle)),
        uuid=_text(_ask(nvml.nvmlDeviceGetUUID, handle)),
        power_watts=None if milliwatts is None else milliwatts / 1000,
        gpu_celsius=_gpu_celsius(nvml, handle),
        memory_celsius=_ask(_memory_celsius, nvml, handle),
        sm_percent=None if utilization is None else utilization.gpu,
        memory_percent=None if utilization is None else utilization.memory,
        # These two give the length of their sampling period as well.
        encoder_percent=_ask(lambda: nvml.nvmlDeviceGetEncoderUtilization(handle)[0]),
        decoder_percent=_ask(lambda: nvml.nvmlDeviceGetDecoderUtilization(handle)[0]),
        memory_clock_mhz=_ask(nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_MEM),
        processor_clock_mhz=_ask(nvml.nvmlDeviceGetClockInfo, handle, nvml.NVML_CLOCK_SM),
        used_bytes=None if memory is None else memory.used,
        total_bytes=None if memory is None else memory.total,
    )


def _gpu_celsius(nvml: Any, handle: Any) -> int | None:
    """Old drivers and bindings lack the first call, and CUDA 13 deprecates the second."""
    celsius: int | None = _ask(lambda: nvml.nvmlDeviceGetTemperatureV(handle, nvml.NVML_TEMPERATURE_GPU))
    if celsius is None:
        celsius = _ask(lambda: nvml.nvmlDeviceGetTemperature(handle, nvml.NVML_TEMPERATURE_GPU))
    return celsius


def _memory_celsius(nvml: Any, handle: Any) -> int | None:
    field = nvml.nvmlDeviceGetFieldValues(handle, [nvml.NVML_FI_DEV_MEMORY_TEMP])[0]
    if field.nvmlReturn != nvml.NVML_SUCCESS:  # The call can succeed while the field fails and holds rubbish.
        return None
    return int(getattr(field.value, _VALUE_MEMBERS[field.valueType])) or None  # No working memory is at 0 degrees.


def _users(nvml: Any, _index: int, handle: Any) -> frozenset[int]:
    return frozenset(process.pid for process in _ask(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ())


def _ask(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except Exception:  # Not only NVMLError: some drivers return names that the bindings fail to decode.
        return None


def _text(value: str | bytes | None) -> str | None:
    """Older bindings return bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value


@cache
def _import_nvml() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The old `pynvml` distribution warns that it is deprecated.
        return _ask(importlib.import_module, "pynvml")
