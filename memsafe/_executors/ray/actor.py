"""The Ray actor that makes a lane's batches.

Ray calls it with one message at a time, in order. It has no threads of its own, so the dataset runs in the process's
main thread, as it does in a stock worker.
"""

import os
import pickle
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import ray
from numpy.typing import NDArray

from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._core.estimate import NOTHING, Report
from memsafe._executors.ray import shipping, status
from memsafe._lanes.jobs import LaneRequest
from memsafe._system.segments import Segment
from memsafe._system.stack_dumps import StackDump
from memsafe._torch import torch_private
from memsafe._transport import protocol
from memsafe._transport.errors import wrap_error
from memsafe._transport.packing import Packed, Packer, buffer_size_bytes
from memsafe._worker.batches import BatchMaker
from memsafe._worker.main import set_up_for_batches
from memsafe._worker.self_monitor import SelfMonitor


class Fetch(NamedTuple):
    """Asks an actor for one batch."""

    request: protocol.FetchRequest
    buffer_bytes: int
    upcoming: Sequence[tuple[Any, ...]] = ()
    """The lane requests that will follow, for `fetch_concurrency`. An actor cannot see the calls that wait for it."""


class Answer(NamedTuple):
    """What an actor returns for one message."""

    pickled_messages: bytes
    buffers: dict[str, NDArray[np.uint8]]
    """The part of each buffer that the batch uses. Ray puts arrays in its object store without pickling them."""
    shared: list[bytes]
    """The contents of the batch's storages that were in shared memory."""


class _RemoteMonitor(SelfMonitor):
    """Times batches, but reports no memory. The core plans only the loop's machine, and Ray watches the actor's."""

    def is_due(self, ceiling_bytes: int) -> bool:
        return not ceiling_bytes

    def report(self) -> Report:
        return Report(NOTHING, 0, self.batches, failed_batches=self.failed_batches)


class DataLoaderWorker:
    """Ray shows this name in its logs and its dashboard."""

    def load(self, shipment: shipping.Shipment) -> tuple[status.Address, protocol.CannotLoad | None]:
        context = ray.get_runtime_context()
        self._status = status.StatusFile(os.path.join(context.get_temp_dir(), context.get_session_name()))
        self._dump = StackDump()
        self._rays_main = sys.modules["__main__"]  # `unpack` replaces this module, whose code is still running.
        host = ray.util.get_node_ip_address()
        self._address = status.Address(context.get_node_id(), host, os.getpid(), self._status.path, self._dump.path)
        set_up_for_batches()
        try:
            spec, self._shared = shipping.unpack(shipment)
        except Exception as error:
            status.remove(self._address)
            wrapped = wrap_error("while a Ray actor loaded the dataset")
            return self._address, protocol.CannotLoad(error=wrapped, out_of_memory=is_out_of_memory(error))
        spec.fills_cpus = False  # Ray limits the native threads, and its own would be taken for the dataset's.
        self._messages: list[Any] = []
        self._packer, self._is_paused = Packer(), False
        self._buffer: Segment | None = None
        self._maker = BatchMaker(spec, self._packer, _RemoteMonitor(), self._status.progress, self._send)
        return self._address, None

    def answer(self, pickled_message: bytes) -> Answer:
        buffers: dict[str, NDArray[np.uint8]] = {}
        shared: list[bytes] = []
        match message := pickle.loads(pickled_message):
            case Fetch() if not self._is_paused:
                buffers, shared = self._fetch(message)
            case protocol.Init():
                self._maker.start_lane(message.lane)
            case protocol.Resume():
                self._is_paused = False
            case protocol.Trim():
                self._send(protocol.Measured(report=self._maker.report()))
            case shipping.Refresh():
                for number, contents in message.contents.items():
                    shipping.memory_of(self._shared[number])[:] = contents
        messages, self._messages = [*map(protocol.encode, self._messages)], []
        try:
            return Answer(pickle.dumps(messages), buffers, shared)
        except (pickle.PicklingError, AttributeError):  # A bad sample's index may be of a class that came by value.
            return Answer(cloudpickle.dumps(messages), buffers, shared)

    def close(self) -> None:
        """Release the dataset, so that its `__del__` and the `finally` blocks of an unfinished `__iter__` run."""
        self._maker.close()
        torch_private.swap_worker_info(None)
        status.remove(self._address)

    def _fetch(self, fetch: Fetch) -> tuple[dict[str, NDArray[np.uint8]], list[bytes]]:
        packer = self._packer
        self._status.record_task(LaneRequest._make(fetch.request.lane_request).task)
        request = fetch.request._replace(buffer_name=self._reused_buffer(fetch.buffer_bytes))
        reply = self._maker.make(request, lambda: map(LaneRequest._make, fetch.upcoming))
        self._is_paused = reply.paused
        self._send(reply)
        outcome = protocol.decode(reply.outcome)
        used_bytes = Packed._make(outcome.packed).used_bytes if type(outcome) is protocol.Ok else {}
        buffers = {name: np.frombuffer(packer.view((name, 0, size)), np.uint8) for name, size in used_bytes.items()}
        return buffers, [bytes(shipping.memory_of(storage)) for storage in packer.shared]

    def _reused_buffer(self, needed_bytes: int) -> str | None:
        """Return the name of the one buffer that is kept. Ray copied the last batch out before it made this call."""
        packer, buffer = self._packer, self._buffer
        if needed_bytes > (buffer.size_bytes if buffer else 0):
            buffer = self._buffer = Segment.create(buffer_size_bytes(needed_bytes))
            packer.buffers[buffer.name] = buffer
        packer.forget([name for name, each in packer.buffers.items() if each is not buffer])
        return buffer.name if buffer else None

    def _send(self, message: tuple[Any, ...]) -> None:
        """Keep a message until the call returns. Those that would be of no use by then are not kept."""
        if type(message) is protocol.Advanced and message.state_changes is None:
            self._status.record_replay()
        elif type(message) is not protocol.EarlyEstimate:
            self._messages.append(message)
