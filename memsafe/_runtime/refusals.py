"""The last step of giving way: an error, if the next batch in a worker cannot be made to fit."""

from memsafe._base.notices import MemoryLimitError
from memsafe._base.text import MIB, format_bytes
from memsafe._core.estimate import counted
from memsafe._core.model import Footprint, Room
from memsafe._executors.processes import Worker
from memsafe._runtime import failures
from memsafe._runtime.governor import Governor

_LEAST_LEAK_BYTES = 2 * MIB
_RESERVE_BYTES = 8 * MIB
"""Workers that leak are stopped this far short of a limit, since the kernel kills at the limit."""


def check(worker: Worker | None, governor: Governor, slab_bytes: int) -> None:
    if not governor.estimate.measured or governor.decision.fits:
        return
    for room in governor.tree_rooms:
        if not room.limit:
            _check_budget(governor.terms.budget_bytes or 0, room.footprint)
        if not governor.terms.request.may_restart:
            _check_kept_worker(worker, governor, room, slab_bytes)


def _check_budget(budget_bytes: int, footprint: Footprint) -> None:
    one_bytes = footprint.worker_bytes + footprint.working_bytes + footprint.batch_bytes
    if one_bytes > budget_bytes:
        raise MemoryLimitError(
            f"memory_budget is {format_bytes(budget_bytes)}, but one worker and one batch need "
            f"{format_bytes(one_bytes)}: {format_bytes(footprint.worker_bytes)} for the worker, "
            f"{format_bytes(footprint.working_bytes)} while it makes a batch and "
            f"{format_bytes(footprint.batch_bytes)} for the batch. Raise memory_budget or lower batch_size."
        )


def _check_kept_worker(worker: Worker | None, governor: Governor, room: Room, slab_bytes: int) -> None:
    footprint, commit, terms = room.footprint, room.counts_commit, governor.terms
    kept_bytes = footprint.growth_bytes
    if worker is None or not worker.batches:
        kept_bytes = max(0, footprint.worker_bytes - (counted(governor.usage(worker), commit) if worker else 0))
    more_bytes = kept_bytes + footprint.working_bytes + max(0, footprint.batch_bytes - slab_bytes)
    held_bytes = counted(governor.account.held, commit)
    if room.limit:
        free_bytes = room.limit.headroom_bytes + terms.swap_free_bytes * (room.limit.name == "ram")
        # Workers that have stopped growing are doing what has already been seen to work.
        fits = kept_bytes < MIB or more_bytes <= free_bytes
        if fits and governor.grown_while_short_bytes > _LEAST_LEAK_BYTES:
            # Its latest working memory, since the most ever seen may have been a one-off.
            more_bytes = kept_bytes + (worker.report.working_bytes if worker and worker.report else 0) + _RESERVE_BYTES
            fits = more_bytes <= free_bytes
    else:
        fits = held_bytes + more_bytes <= (terms.budget_bytes or 0)
    if not fits:
        raise MemoryLimitError(
            f"the workers hold {format_bytes(held_bytes)} and need {format_bytes(more_bytes)} more for "
            f"the next batch, but {room.description}. {failures.KEPT_WORKERS} Use fewer workers, stop the "
            f"dataset from growing in them, or {room.remedy}."
        )
