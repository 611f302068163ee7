"""Storages that are in shared memory already. They cross as handles, so that the loop's writes reach their owner.

torch has the receiver fetch a descriptor from the sender, which must then be alive. Here the descriptor travels in the
worker's socket ahead of the batch, and is mapped on arrival, so a batch that has arrived needs nothing of its worker.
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
    size_bytes: int
    descriptor: int | None
    """The sender's number for it."""
    name: tuple[Any, ...]
    """Under torch's `file_system` strategy, in place of a descriptor."""


def can_be_passed(storage: torch.UntypedStorage) -> bool:
    """A file that `torch.from_file` mapped counts as shared, but has no handle. Stock cannot pass it on either."""
    return storage.is_shared() and torch_private.shared_descriptor(storage) != -1


def handles(storages: Sequence[torch.UntypedStorage]) -> Iterator[list[Handle]]:
    """Yield the handles for each message. They are valid while the storages live."""
    for start in range(0, len(storages), _HANDLES_PER_MESSAGE):
        yield [_handle(storage) for storage in storages[start : start + _HANDLES_PER_MESSAGE]]


def attach(handle: Handle, channel: Channel) -> torch.UntypedStorage:
    """Map a storage that the peer sent. Raises `FileNotFoundError` if its name has gone with the peer."""
    if handle.descriptor is None:
        try:
            return torch_private.storage_from_name(handle.name)
        except RuntimeError as error:
            raise FileNotFoundError(str(error)) from error
    descriptor = channel.take_descriptor()
    if not shared_mappings.descriptors_are_scarce(descriptor):
        return torch_private.storage_from_descriptor(descriptor, handle.size_bytes)
    try:  # torch's storage would keep a descriptor, with which it can be passed on again.
        memory = shared_mappings.map_shared(descriptor, handle.size_bytes)
    finally:
        os.close(descriptor)
    return batch_memory.tensor_on(memory, torch.uint8).untyped_storage()


def _handle(storage: torch.UntypedStorage) -> Handle:
    descriptor = torch_private.shared_descriptor(storage)
    return Handle(storage.nbytes(), descriptor, torch_private.shared_name(storage) if descriptor is None else ())
