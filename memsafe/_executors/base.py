"""The interface between the driver and any place in which workers run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from memsafe._core.commands import Probe, Start, Submit
from memsafe._core.events import Probed
from memsafe._core.model import BadSample
from memsafe._system.limits import ProcessUsage


class Result:
    """A finished task. Either `open` or `discard` is called, once."""

    __slots__ = ("_batch", "_error", "audit_sample", "bad_samples", "history_check")

    def __init__(
        self,
        batch: Any = None,
        error: Callable[[], Exception] | None = None,
        bad_samples: Sequence[BadSample] = (),
        audit_sample: Any = None,
    ) -> None:
        self._batch, self._error = batch, error
        self.bad_samples, self.audit_sample = bad_samples, audit_sample
        self.history_check: Any = None

    def open(self) -> Any:
        """Return the batch, or raise the task's error."""
        if self._error:
            raise self._error()
        batch, self._batch = self._batch, None
        return batch

    def discard(self) -> None:
        pass


class ExecutorUsage(NamedTuple):
    """What an executor holds on this machine, beside its workers."""

    buffer_bytes: int
    buffers: int
    dataset_copy: ProcessUsage
    workers_of_copy: Sequence[int] = ()
    """The workers that would end with that copy."""


class Executor(Protocol):
    """Runs lanes in workers. It reports what happens, and leaves every choice to the core.

    One thread calls it at a time, and only `poll` and `close` wait. A call about a worker that has gone does nothing.
    Sizes count only memory on this machine, so workers that run elsewhere report zero. Their batches count once
    they are here.
    """

    def start(self, command: Start) -> None:
        """Answered by `Ready`, `CannotStart` or `Died`. Requests may follow at once."""

    def submit(self, request: Submit) -> None:
        """Answered by `Finished`, in order for each worker, or else by `Died`. A ceiling of zero asks for a report."""

    def cancel(self, worker: int) -> None:
        """Drop the requests of a worker that has paused, and have it take new ones."""

    def trim(self, worker: int) -> None:
        """Have a worker free what it can. Answered by `Measured`."""

    def stop(self, worker: int, *, kill: bool) -> None:
        """Without `kill`, the worker may finish the batch that it is making. Answered by `Died`."""

    def probe(self, command: Probe) -> Probed:
        """Return what the workers are doing, leaving out what cannot be seen."""

    def poll(self, timeout_seconds: float, *, in_loop_thread: bool) -> list[Any]:
        """Return the events since the last call, at once if there are any. Only the loop's thread may fork."""

    def keep_dataset_copy(self, keep: bool) -> None:
        """Make or drop the copy from which late workers start, such as a template process or a pickle."""

    def release_buffers(self, keep: int) -> None:
        """Free idle buffers until at most `keep` are held, not counting those that the loop has."""

    def usage(self, *, is_urgent: bool) -> ExecutorUsage:
        """Unless it `is_urgent`, a figure that is slow to read may be a few seconds old."""

    def processes(self) -> list[Any]:
        """Return the workers that are processes on this machine, as `multiprocessing` shows them."""

    def close(self, grace_seconds: float) -> None:
        """Free all but the loop's batches. Workers are killed once none has ended by itself for `grace_seconds`."""
