"""The errors that the core decides to raise."""


class MemoryLimitError(RuntimeError, MemoryError):
    """Nothing that memsafe may do makes the loader fit. The message names the limit, the need and the fix."""

    __module__ = "memsafe"


class SampleTimeoutError(TimeoutError, RuntimeError):
    """A sample passed `sample_timeout`. Stock's own timeout is a `RuntimeError`."""
