"""Copies batches to a device ahead of the loop, on a stream of their own.

- The host's memory is used again once its last tensor has gone, so those are held until the copy has ended.
- The device's memory belongs to the side stream, so its allocator is told that the loop's stream uses it too.
- Where there are no streams, as on MPS, which also reads the host's pages late, the loop's thread makes a plain copy.
"""

import copy
import dataclasses
import inspect
import threading
from collections import UserDict, deque
from collections.abc import Callable, Mapping, MutableMapping, MutableSequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from memsafe._inspection.leaves import leaves

_EXAMPLES = 'such as "cuda", "cuda:1", "mps" or "cpu"'
_LEFT_ALONE = (str, bytes, bytearray, int, float, type, np.ndarray, np.generic)
_side_streams: dict[torch.device, Any] = {}


def checked_device(value: object) -> torch.device | None:
    """For the loader's constructor. It does not ask whether the device is there, which would initialise CUDA."""
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, str | int | torch.device):
        raise TypeError(f"device must be a torch.device or its name, {_EXAMPLES}, not {value!r}")
    try:
        device = torch.device(value)
    except (RuntimeError, ValueError):
        device = None
    if device is None or value not in (device, str(device), device.index):  # A large index wraps around.
        raise ValueError(f"device={value!r} names no device that this torch knows. Give one {_EXAMPLES}.")
    return device


class Transfer:
    def __init__(self, finish: Callable[[], Any]) -> None:
        self._finish = [finish]

    def finish(self) -> Any:
        """Once, in the loop's thread: the batch, ready for work on the current stream. Nothing of it is kept."""
        return self._finish.pop()()


class DeviceCopier:
    """Make it in the loop's thread, whose current device "cuda" means, and after forking: it initialises the device."""

    def __init__(self, device: torch.device) -> None:
        self._backend = _backend_with_streams(device)
        _require(device)
        if self._backend and device.index is None:
            device = torch.device(device.type, self._backend.current_device())
        self.device = device
        self._stream: Any = _side_stream(self._backend, device) if self._backend else None
        self._lock = threading.Lock()
        self._copying: deque[tuple[Any, list[torch.Tensor]]] = deque()

    def start(self, batch: Any) -> Transfer:
        """From any thread. A batch that is not pinned has been read when this returns, if the device has streams."""
        if not self._backend or not all(_is_dense(leaf) for leaf in leaves(batch) if isinstance(leaf, torch.Tensor)):
            return Transfer(lambda: _moved(batch, self.device, False))
        # Without the first, leaving the second would make a context on this thread's own device.
        with self._backend.device(self.device), self._backend.stream(self._stream), _TensorLog() as log:
            try:
                moved = _moved(batch, self.device, True)
            except BaseException:
                self._stream.synchronize()
                raise
            event = self._stream.record_event()
        sources = [tensor for tensor in log.tensors.values() if tensor.is_cpu]
        copies = [tensor for tensor in log.tensors.values() if tensor.device.type == self.device.type]
        if all(source.is_pinned() for source in sources):
            with self._lock:
                self._copying.append((event, sources))
        else:  # The driver has made us wait for most of it already, and a worker may be waiting for the buffer.
            event.synchronize()
        self._release_sources()
        return Transfer(lambda: self._hand_over(moved, copies, event))

    def close(self) -> None:
        """Waits for the copies that are under way. The copier can be used again."""
        with self._lock:
            while self._copying:
                self._copying[0][0].synchronize()
                self._copying.popleft()

    def _hand_over(self, moved: Any, copies: list[torch.Tensor], event: Any) -> Any:
        stream = self._backend.current_stream(self.device)
        stream.wait_event(event)
        for tensor in copies:
            tensor.record_stream(stream)
        self._release_sources()
        return moved

    def _release_sources(self) -> None:
        with self._lock:
            while self._copying and self._copying[0][0].query():
                self._copying.popleft()


def _backend_with_streams(device: torch.device) -> Any:
    return getattr(torch, device.type) if device.type in ("cuda", "xpu") else None


def _side_stream(backend: Any, device: torch.device) -> Any:
    """All loaders and epochs share one stream, because torch reuses a cached block only on the stream that made it."""
    if device not in _side_streams:
        _side_streams[device] = backend.Stream(device)
    return _side_streams[device]


def _require(device: torch.device) -> None:
    backend: Any = getattr(torch, device.type, None)
    try:
        if device.type in ("cuda", "xpu", "mps") and (count := backend.device_count()) <= (device.index or 0):
            raise RuntimeError(f"torch {torch.__version__} finds {count} {device.type} device(s)")
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RuntimeError(
            f'device="{device}" is not available: {str(error).strip().splitlines()[0]:.200}. '
            "Choose a device that this process can see, or leave `device` out."
        ) from error


def _is_dense(tensor: torch.Tensor) -> bool:
    """Others have no `record_stream`."""
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


class _TensorLog(TorchFunctionMode):
    """Notes every tensor that is read or made. An object's own `to` may keep them anywhere, and drop the old ones."""

    def __init__(self) -> None:
        self.tensors: dict[int, torch.Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        involved = leaves((args, kwargs, result), in_objects=False)
        self.tensors.update((id(leaf), leaf) for leaf in involved if isinstance(leaf, torch.Tensor))
        return result


def _moved(value: Any, device: torch.device, non_blocking: bool) -> Any:
    """A container is copied only if something in it moves. The original may be the dataset's own."""
    if isinstance(value, torch.Tensor):
        return value.to(device, non_blocking=non_blocking)
    if isinstance(value, _LEFT_ALONE):
        return value
    # An object knows best: a PackedSequence keeps a part on the host. But BatchEncoding's `to` misses nested tensors.
    if callable(getattr(type(value), "to", None)) and not isinstance(value, UserDict):
        options = {"non_blocking": True} if non_blocking and _takes_non_blocking(value.to) else {}
        clone: Any = copy.copy(value) if not isinstance(value, tuple) else value
        result = clone.to(device, **options)
        return clone if result is None else result
    parts = _parts(value)
    moved = {key: _moved(part, device, non_blocking) for key, part in parts.items()}
    return value if all(moved[key] is part for key, part in parts.items()) else _rebuilt(value, moved)


def _takes_non_blocking(method: Any) -> bool:
    try:
        return "non_blocking" in inspect.signature(method).parameters
    except (TypeError, ValueError):
        return False


def _parts(value: Any) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value.items())
    if isinstance(value, tuple | MutableSequence):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return vars(value) if isinstance(value, SimpleNamespace) else {}


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    kind = type(value)
    if isinstance(value, tuple):
        return kind(*parts.values()) if hasattr(kind, "_fields") else kind(list(parts.values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        try:
            return kind(parts)
        except TypeError:  # As torch's collation and pinning do.
            return parts
    clone = copy.copy(value)
    for key, part in parts.items():
        if isinstance(clone, MutableMapping | MutableSequence):
            clone[key] = part
        else:
            object.__setattr__(clone, key, part)  # A dataclass may be frozen.
    return clone
