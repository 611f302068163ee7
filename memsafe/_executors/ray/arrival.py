"""Copies a batch out of Ray's object store, whose memory is read-only, into a buffer that the loop may write to."""

from typing import Any

import numpy as np

from memsafe._executors.ray.actor import Answer
from memsafe._lanes.batch_memory import ALIGNMENT_BYTES
from memsafe._transport import protocol
from memsafe._transport.packing import Packed
from memsafe._transport.shared_buffers import SharedBuffers


def copy_out(reply: protocol.Reply, answer: Answer, buffers: SharedBuffers) -> protocol.Reply:
    """Return the reply as a local worker would have sent it, with its batch in one of `buffers`."""
    if not answer.buffers:
        return reply
    outcome = protocol.decode(reply.outcome)
    packed = Packed._make(outcome.packed)
    segment = buffers.lend(packed.buffer_bytes, ())
    starts, end = {}, 0
    if segment:
        segment.reserve(packed.buffer_bytes)
        memory = np.frombuffer(segment.memory, np.uint8)
        for name, contents in answer.buffers.items():
            start = starts[name] = end + -end % ALIGNMENT_BYTES
            end = start + len(contents)
            memory[start:end] = contents  # NumPy releases the GIL for this.

    def moved(part: Any) -> Any:
        if not isinstance(part, tuple):
            return part
        name, offset, size_bytes = part
        if not segment:  # No file descriptor is left for a buffer.
            return answer.buffers[name][offset : offset + size_bytes].tobytes()
        return segment.name, starts[name] + offset, size_bytes

    packed = packed._replace(
        pickled=moved(packed.pickled),
        parts=[*map(moved, packed.parts)],
        used_bytes={segment.name: end} if segment else {},
    )
    return reply._replace(outcome=protocol.encode(outcome._replace(packed=tuple(packed))))
