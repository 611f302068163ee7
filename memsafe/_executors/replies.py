"""Turns the core's commands into a worker's messages, and a worker's messages into events, for any executor."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from memsafe._core import commands, events
from memsafe._core.events import Outcome
from memsafe._executors.base import Result
from memsafe._lanes.jobs import Job
from memsafe._system.channel import SegmentRef
from memsafe._transport import protocol
from memsafe._transport.packing import Packed
from memsafe._transport.shared_buffers import SharedBuffers

ToError = Callable[[protocol.Raised | protocol.OutOfMemory], Exception]
"""Returns the exception for the loop, with any advice that suits the place in which the worker ran."""


class PackedResult(Result):
    """A result whose batch is still packed, in the message or in shared buffers."""

    __slots__ = ("_buffers", "_shared")
    _shared: list[Any]
    _buffers: SharedBuffers

    @property
    def buffer_names(self) -> Collection[str]:
        names: Collection[str] = self._batch.used_bytes
        return names

    def open(self) -> Any:
        shared, self._shared = self._shared, []
        return self._buffers.open(self._batch, shared)

    def discard(self) -> None:
        self._buffers.release(self._batch)


def fetch_request(
    request: commands.Submit, by_position: bool, buffer_name: str | None = None, new_buffer: SegmentRef | None = None
) -> protocol.FetchRequest:
    job: Job = request.job  # type: ignore[assignment]
    return protocol.FetchRequest(
        lane_request=tuple(job.request(request, by_position=by_position)),
        buffer_name=buffer_name,
        new_buffer=new_buffer,
        ceiling_bytes=request.ceiling_bytes,
        batch_bytes=request.batch_bytes,
        sample_limit_bytes=request.sample_limit_bytes,
        audit=job.audit,
        checks_caller=request.checks_caller,
        batches_to_check=job.batches_to_check,
    )


def finished(
    worker: int, reply: protocol.Reply, buffers: SharedBuffers, shared: list[Any], to_error: ToError
) -> events.Finished:
    """Return the event for a reply. Its batch is in `buffers`, and uses the storages in `shared`."""
    event = events.Finished(
        worker=worker,
        task=reply.task,
        outcome=Outcome.EXHAUSTED,
        state_changes=reply.state_changes,
        timing=reply.timing,
        report=reply.report,
        paused=reply.paused,
        suits_caller=reply.suits_caller,
        restored=reply.restored,
    )
    match outcome := protocol.decode(reply.outcome):
        case protocol.Ok():
            packed = Packed._make(outcome.packed)
            result = event.result = PackedResult(packed, None, outcome.bad_samples, reply.audit_sample)
            result.history_check, result._buffers, result._shared = outcome.history_check, buffers, shared
            event.outcome, event.size_bytes = Outcome.OK, packed.size_bytes
            if packed.used_bytes:
                event.buffer_bytes = packed.buffer_bytes
                buffers.record_filled(packed.used_bytes)
        case protocol.Checked():
            event.outcome = Outcome.CHECKED
        case protocol.NeedsNewWorker():
            event.outcome = Outcome.NEEDS_NEW_WORKER
        case protocol.Raised():
            event.outcome, event.result = Outcome.RAISED, Result(error=functools.partial(to_error, outcome))
        case protocol.OutOfMemory():
            event.outcome, event.sample = Outcome.OUT_OF_MEMORY, outcome.sample
            event.result = Result(error=functools.partial(to_error, outcome))
    return event


def event_for(worker: int, message: Any) -> Any:
    """Return the event for a message that needs nothing else of the executor."""
    match message:
        case protocol.EarlyEstimate():
            return events.EarlyEstimate(**message._asdict())
        case protocol.Measured():
            return events.Measured(worker=worker, report=message.report)
        case protocol.Advanced():
            return events.Advanced(worker=worker, state_changes=message.state_changes)
        case protocol.OwnCpus():
            return events.OwnCpus()
        case protocol.Notice():
            return events.Notice(message.topic, message.text)
    raise AssertionError(f"no event stands for {type(message).__name__}")
