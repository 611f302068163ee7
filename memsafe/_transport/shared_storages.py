"""Passes storages that are already in shared memory as handles, so that the loop's writes reach their owner.

In torch, the receiver fetches a descriptor from the sender, which must still be alive. Here the descriptor is sent on
the worker's socket before the batch and mapped on arrival, so a received batch no longer depends on its worker.
"""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from memsafe._lanes import batch_memory
from memsafe._system import shared_mappings
from memsafe._system.channel import Channel
from memsafe._torch import torch_private

_HANDLES_PER_MESSAGE = 16  # Both ends need this many spare descriptors, however many storages a batch has.


class Handle(NamedTuple):
    """Identifies one shared storage to another process."""

    size_bytes: int
    descriptor: int | None
    """The descriptor's number in the sending process."""
    name: tuple[Any, ...]
    """The storage's name, which replaces the descriptor under torch's `file_system` sharing strategy."""


def can_be_passed(storage: torch.UntypedStorage) -> bool:
    """Return whether a storage is shared and has a handle. One from `torch.from_file` has none, in stock too."""
    return storage.is_shared() and torch_private.shared_descriptor(storage) != -1


def handles(storages: Sequence[torch.UntypedStorage]) -> Iterator[list[Handle]]:
    """Yield the handles for each message. They are valid while the storages live."""
    for start in range(0, len(storages), _HANDLES_PER_MESSAGE):
        yield [_handle(storage) for storage in storages[start : start + _HANDLES_PER_MESSAGE]]


def attach(handle: Handle, channel: Channel) -> torch.UntypedStorage:
    """Map a storage that a worker sent. Raise `FileNotFoundError` if its name disappeared when the worker ended."""
    if handle.descriptor is None:
        try:
            return torch_private.storage_from_name(handle.name)
        except RuntimeError as error:
            raise FileNotFoundError(str(error)) from error
    descriptor = channel.take_descriptor()
    if not shared_mappings.descriptors_are_scarce(descriptor):
        return torch_private.storage_from_descriptor(descriptor, handle.size_bytes)
    try:  # Map it ourselves, since torch's storage would keep a descriptor open in order to be passed on again.
        memory = shared_mappings.map_shared(descriptor, handle.size_bytes)
    finally:
        os.close(descriptor)
    return batch_memory.tensor_on(memory, torch.uint8).untyped_storage()


def _handle(storage: torch.UntypedStorage) -> Handle:
    descriptor = torch_private.shared_descriptor(storage)
    return Handle(storage.nbytes(), descriptor, torch_private.shared_name(storage) if descriptor is None else ())
