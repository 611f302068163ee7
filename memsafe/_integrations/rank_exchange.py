"""Sends each rank's loader state to rank 0 through the process group's key-value store.

This is not a collective operation. If a rank does not take part, as when only one saves after an error, rank 0 only
waits until a timeout.
"""

import contextlib
import io
import pickle
import time
from typing import Any

import torch

from memsafe._torch import torch_private

_CHUNK_BYTES = 4 * 2**20  # The store refuses a message of over 8 MiB.
_POLL_SECONDS = 0.005


def gather(state: dict[str, Any], name: str, timeout_seconds: float) -> list[dict[str, Any] | None]:
    """On rank 0, return the states of ranks 1 and up, with None for any that did not arrive. Elsewhere, return `[]`."""
    world_size, rank = torch_private.world_size_and_rank()
    if world_size == 1:
        return []
    if rank:
        with contextlib.suppress(RuntimeError):  # The rank that hosted the store may have exited.
            _send(state, f"memsafe/{name}/{rank}")
        return []
    deadline = time.monotonic() + timeout_seconds
    return [_receive(f"memsafe/{name}/{other}", deadline) for other in range(1, world_size)]


def _send(state: dict[str, Any], key: str) -> None:
    store, file = torch_private.default_store(), io.BytesIO()
    torch.save(state, file)
    data = file.getvalue()
    for start in range(0, len(data), _CHUNK_BYTES):
        (store.append if start else store.set)(key, data[start : start + _CHUNK_BYTES])
    store.set(f"{key}/sent", "")


def _receive(key: str, deadline: float) -> dict[str, Any] | None:
    store = torch_private.default_store()
    try:
        while not store.check([f"{key}/sent"]):
            if time.monotonic() > deadline:
                return None
            time.sleep(_POLL_SECONDS)
        data = store.get(key)
        store.delete_key(f"{key}/sent")
        store.delete_key(key)
        state: dict[str, Any] = torch.load(io.BytesIO(data), weights_only=True)
    except (RuntimeError, pickle.UnpicklingError):
        return None
    return state
