"""The third step of giving way: which worker must leave, and what the user is told."""

from collections.abc import Sequence

from memsafe._base.text import format_bytes
from memsafe._executors.processes import Worker
from memsafe._runtime.governor import Governor
from memsafe._runtime.reporter import Reporter


def choose_leaver(workers: Sequence[Worker], governor: Governor) -> Worker | None:
    if len(workers) > governor.processes:
        # A worker that has made nothing has no state to lose.
        return max(workers, key=lambda worker: (not worker.batches, governor.grown_bytes(worker)))
    if governor.decision.restart and workers:
        return max(workers, key=lambda worker: governor.grown_bytes(worker) + governor.grown_bytes(worker, True))
    return None


def announce(leaver: Worker, governor: Governor, reporter: Reporter) -> None:
    decision, grown_bytes = governor.decision, governor.grown_bytes(leaver)
    if not leaver.batches:
        return
    if not grown_bytes or not (decision.restart or grown_bytes > governor.estimate.worker.private_bytes):
        if decision.warning and not governor.terms.auto:
            reporter.warn_of_new_process(decision.warning)
        return
    what = f"restarting a worker that has grown by {format_bytes(grown_bytes)}: {decision.tightest.description}"
    reporter.restarts += 1
    reporter.note(what)
    if governor.terms.forks and leaver.report and leaver.report.allocated_bytes < grown_bytes / 2:
        fix = "It is copying the dataset's Python objects as it reads them; keep them in a memsafe.SharedList."
    else:
        fix = f"Look for a cache or a leak in the dataset, or {decision.tightest.remedy}."
    reporter.warn_of_new_process(f"{what}. {fix}")
