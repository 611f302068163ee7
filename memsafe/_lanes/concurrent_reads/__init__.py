"""Run many `dataset[index]` calls at once in a worker, with the random numbers that they would get one by one."""

from memsafe._lanes.concurrent_reads.scheduler import ConcurrentReads, Read
from memsafe._lanes.concurrent_reads.watch import DrawOrderError

__all__ = ["ConcurrentReads", "DrawOrderError", "Read"]
