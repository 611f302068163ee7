"""What `memsafe run` says when its program has ended badly."""

import sys
from contextlib import suppress
from dataclasses import replace

from memsafe._base.classes import module_of
from memsafe._base.notices import is_explained
from memsafe._system import snapshot
from memsafe._tools.explainer import Explanation, explain

_KILLED_EXIT_CODES = (-9, 137)


def explain_error(error: Exception) -> None:
    """In the program's own process, after its traceback."""
    if not module_of(type(error)).startswith("memsafe") and not is_explained(error):
        explanation = explain(error)
        if explanation.kind not in ("not_memory", "worker_exited"):
            _say("the error above, explained", explanation)


def explain_exit(exit_code: int, *, kernel_killed_for_memory: bool) -> None:
    """In the parent, for a program that could say nothing itself."""
    if exit_code in _KILLED_EXIT_CODES:
        # Each is what a log would have held.
        explanation = explain("Out of memory: Killed process 1" if kernel_killed_for_memory else "exit code 137")
        how = "by the kernel's OOM killer" if kernel_killed_for_memory else "(SIGKILL)"
        _say(f"the program was killed {how}", replace(explanation, evidence=None, line=None, machine=snapshot()))


def _say(heading: str, explanation: Explanation) -> None:
    with suppress(OSError):  # A full disk, or a `tee` that was killed too, must not change how the run ends.
        print(f"\nmemsafe: {heading}\n{explanation}", file=sys.stderr, flush=True)
