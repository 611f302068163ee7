"""The guarded child that reads a dataset, and its failures as errors for the user."""

import functools
import time

import torch

from memsafe._base.errors import MemoryLimitError
from memsafe._core.wording import memory_advice
from memsafe._system import memory_limits
from memsafe._system.processes import describe_exit
from memsafe._tools.shared.child import Died, Failure, GuardedChild, OutOfTime
from memsafe._tools.shared.child_main import Raised
from memsafe._tools.shared.copying import Copy
from memsafe._tools.shared.loader_setup import LoaderSetup
from memsafe._transport.errors import unwrap_error

_RESERVED_SHARE, _CLEAN_UP_SHARE = 0.15, 0.05


def dataset_child(tool: str, setup: LoaderSetup, time_limit: float, allowance_bytes: int) -> GuardedChild:
    return GuardedChild(
        tool,
        # The file may be in memory as well as the child's copy.
        Copy(setup, {"dataset": setup.dataset, **setup.given}, most_bytes=allowance_bytes // 2),
        "fork" if setup.forks else "spawn",
        # OpenMP's threads do not survive a fork, and waiting for them would hang.
        prepare=functools.partial(torch.set_num_threads, 1),
        reserved_bytes=lambda headroom_bytes: headroom_bytes * _RESERVED_SHARE,
        deadline=time.monotonic() + time_limit * (1 - _CLEAN_UP_SHARE),
    )


def error_for(failure: Failure, tool: str, time_limit: float) -> Exception:
    limit = f"time_limit={time_limit:g} s"
    match failure:
        case Raised():
            return unwrap_error(failure.wrapped)
        case OutOfTime(started=False):
            return TimeoutError(f"the measuring process took all of {limit} to start. Raise time_limit.")
        case OutOfTime():
            return TimeoutError(
                f"{tool} was still waiting for {failure.stalled.activity if failure.stalled else 'a sample'} at the "
                f"end of {limit}. If samples are that slow, raise time_limit. If not, look for a lock or a network "
                "read that never returns."
            )
        case Died(started=False):
            return RuntimeError(
                f"the measuring process {describe_exit(failure.exit_code)} as it started. Where processes are spawned "
                f'it imports the main script, so call {tool} under `if __name__ == "__main__":`.'
            )
        case Died():
            return RuntimeError(
                f"the measuring process {describe_exit(failure.exit_code)} while it read the dataset. That is a crash "
                "in native code, which `python -X faulthandler` will show, or with SIGKILL a lack of memory."
            )
    return MemoryLimitError(
        f"reading the dataset in a single process ran short of memory. {memory_advice(memory_limits())}"
    )
