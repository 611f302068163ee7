"""What the driver asks of any place in which batches are made, and what it gets back."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from memsafe._core.commands import Submit
from memsafe._core.model import BadSample


class Result:
    """A finished task. Either `open` or `discard` is called, once."""

    __slots__ = ("_batch", "_error", "audit_sample", "bad_samples")

    def __init__(
        self,
        batch: Any = None,
        error: Callable[[], Exception] | None = None,
        bad_samples: Sequence[BadSample] = (),
        audit_sample: Any = None,
    ) -> None:
        self._batch, self._error = batch, error
        self.bad_samples, self.audit_sample = bad_samples, audit_sample

    def open(self) -> Any:
        """The batch, or else it raises the task's error."""
        if self._error:
            raise self._error()
        batch, self._batch = self._batch, None
        return batch

    def peek(self) -> Any:
        return self._batch

    def discard(self) -> None:
        pass


class Executor(Protocol):
    def submit(self, request: Submit) -> None: ...

    def poll(self, timeout_seconds: float) -> list[Any]:
        """The events since the last call. It returns at once if there are any."""

    def close(self, grace_seconds: float) -> None: ...
