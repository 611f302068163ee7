"""The machine over time.

A `session` takes `samples` and hands each to the `history` and the `log`. The `verdict` is a pure function of the
history, so a log that is read back gives the same `report` as the run that wrote it.
"""

from memsafe._tools.monitor.monitor import Monitor

__all__ = ["Monitor"]
