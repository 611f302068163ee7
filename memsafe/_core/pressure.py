"""Handles a shortage of memory that lower settings cannot cure.

The pool first drains, and then asks other pools to free memory. Next it restarts or merges workers, and last it raises
`MemoryLimitError`.
"""

from dataclasses import replace
from math import inf

from memsafe._base.errors import MemoryLimitError
from memsafe._base.text import MIB, format_bytes
from memsafe._core import commands, shares, wording
from memsafe._core.estimate import counted
from memsafe._core.model import Allowance, Footprint
from memsafe._core.planner import NEGLIGIBLE_SHARE_OF_BUDGET
from memsafe._core.state import GRACE_SECONDS, Drain, PoolState
from memsafe._core.workers import READY, STOPPING, TRIMMING, Worker

_LEAST_LEAK_BYTES = 2 * MIB
_RESERVE_BYTES = 8 * MIB
"""Workers that leak are stopped this far short of a limit, since the kernel kills at the limit."""
_NEGLIGIBLE_TEMPLATE_BYTES = 16 * MIB
_LONGEST_RELEASE_SECONDS = 2 * GRACE_SECONDS
# A loop that has not asked for this long, and for several of its longest steps, is taken to have left its epoch.
_LEAST_PAUSE_SECONDS, _PAUSE_STEPS = 0.25, 4


def is_at_rest(state: PoolState) -> bool:
    workers = state.workers.all.values()
    return not state.tasks.attempts and all(worker.state not in (TRIMMING, STOPPING) for worker in workers)


def drain(state: PoolState) -> bool:
    """Trim the workers, and stop any that the plan still calls for once none is busy. Return whether to submit."""
    memory = state.memory
    if memory.decision.trims_each_batch or memory.must_drain:
        for worker in state.workers.active:
            needs_measuring = worker.untrimmed or (memory.must_drain and worker.has_worked_since_report)
            if needs_measuring and worker.state is READY and worker.id not in state.tasks.attempts:
                worker.untrimmed, worker.state = False, TRIMMING
                state.emit(commands.Trim(worker.id))
        if any(worker.state is TRIMMING for worker in state.workers.active):
            return False  # The plan counts on the heap that this worker is returning.
    if not (memory.must_drain or (memory.lacks_descriptors and not state.workers.all)):
        return True
    if not is_at_rest(state):
        return False
    if state.drain is Drain.WAITING_FOR_WORKERS:
        state.plan_is_stale = True
        return False
    needs_memory = not memory.decision.fits or not (memory.decision.lacks_descriptors or memory.lacks_descriptors)
    needs_memory = needs_memory and memory.would_gain_from_others
    needs_others = needs_memory or memory.lacks_descriptors
    if state.drain is Drain.AT_REST and needs_others and any(other.can_release for other in memory.reading.others):
        state.drain, state.others_deadline = Drain.ASKING_OTHERS, state.unsuspended_seconds + _LONGEST_RELEASE_SECONDS
        state.emit(commands.AskOthersToRelease(needs_memory))
    if state.drain is Drain.ASKING_OTHERS:
        return False
    if not memory.decision.restart and _end_large_template(state):
        return False
    accept_plan(state)
    to_stop = _choose_workers_to_stop(state)
    _stop_for_memory(state, to_stop)
    return not to_stop


def record_reading(state: PoolState) -> None:
    memory, reading = state.memory, state.memory.reading
    if state.is_idle and _may_pause(state):  # The machine may have filled up.
        reservations = memory.reservation, *reading.others
        if any(shares.is_overdrawn(reservations, limit, state.config.ranks) for limit in reading.limits):
            _pause_to_free_memory(state)
    have_answered = not reading.others_are_releasing or state.unsuspended_seconds > state.others_deadline
    if state.drain is Drain.WAITING_FOR_WORKERS and is_at_rest(state):
        state.drain = Drain.AT_REST
    elif state.drain is Drain.ASKING_OTHERS and have_answered:
        state.drain = Drain.OTHERS_ANSWERED


def accept_plan(state: PoolState) -> None:
    memory = state.memory
    memory.accept()
    decision, request = memory.decision, memory.request
    footprint = decision.tightest.footprint
    growing = footprint.grown_bytes > decision.processes * footprint.batch_bytes + footprint.worker_bytes
    # A lower plan on the way to a restart is not worth a warning of its own.
    warns = not state.tuner and decision.processes == request.num_workers and not (growing and request.may_restart)
    state.emit(commands.Adopt(decision.plan, decision.processes, decision.warning if warns else ""))


def ask_to_release(state: PoolState, needs_memory: bool) -> None:
    state.release_asked_for_memory = bool(state.release_asked_for_memory or needs_memory)
    state.plan_is_stale = True


def release(state: PoolState) -> None:
    """Free what this pool is not using, because another pool has asked."""
    memory, workers = state.memory, state.workers
    needs_memory = state.release_asked_for_memory
    if needs_memory and _may_pause(state) and state.waiting_since is None:
        pause_seconds = max(_LEAST_PAUSE_SECONDS, _PAUSE_STEPS * state.longest_step_seconds)
        if state.is_idle or state.now - state.used_at >= pause_seconds:
            _pause_to_free_memory(state)
        elif pause_seconds == _LEAST_PAUSE_SECONDS:
            return  # It will soon be clear whether the loop has left.
    if memory.must_drain and not state.is_paused_for_memory and len(workers.active) > memory.decision.processes:
        drain(state)
    elif len(workers.all) == len(workers.active) and not state.plan_is_stale:
        confirm_release(state)


def confirm_release(state: PoolState) -> None:
    state.release_asked_for_memory = None
    state.emit(commands.ConfirmRelease())


def resume(state: PoolState) -> None:
    """Let the pool work again, for a new epoch or because the loop is back after a pause to free memory."""
    state.is_paused_for_memory, state.drain, state.plan_is_stale = False, Drain.WAITING_FOR_WORKERS, True


def stop_an_idle_worker(state: PoolState) -> None:
    """Stop the idle worker that has grown most, for a need that no reading shows. Only one stops at a time."""
    workers = state.workers
    idle = [worker for worker in workers.active if worker.id not in state.tasks.attempts]
    if idle and state.memory.request.may_restart and all(each.state is not STOPPING for each in workers.all.values()):
        state.stop_worker(max(idle, key=state.memory.grown_bytes))


def end_epoch(state: PoolState) -> None:
    memory = state.memory
    # This goes by the accepted plan. The latest one may be a proposal that stopping another pool's idle workers avoids.
    if memory.request.persistent_workers and memory.processes < memory.request.num_workers:
        for worker in state.workers.active[:]:
            state.stop_worker(worker)
    state.plan_is_stale = memory.request.persistent_workers


def check_fit(state: PoolState, worker: Worker | None) -> bool:
    """Return whether the next batch may be submitted. If it cannot be made to fit, the pool fails with an error."""
    memory = state.memory
    if not state.estimate.measured or memory.decision.fits:
        return True
    for allowance in memory.worker_allowances:
        text = "" if allowance.limit else _budget_refusal(state.config.budget_bytes or 0, allowance.footprint)
        if not text and not memory.request.may_share:
            text = _kept_worker_refusal(state, worker, allowance)
        if text:
            state.fail(MemoryLimitError(text))
            state.estimate.forget_sizes()  # The batch that was too large may never come again.
            return False
    return True


def _end_large_template(state: PoolState) -> bool:
    """Drop a large template and the workers that it forked, if those can be replaced. Return whether it did."""
    memory = state.memory
    template_bytes = counted(memory.reading.template, memory.decision.tightest.counts_commit)
    negligible_bytes = min(_NEGLIGIBLE_TEMPLATE_BYTES, NEGLIGIBLE_SHARE_OF_BUDGET * (state.config.budget_bytes or inf))
    forked = [worker for worker in state.workers.active if worker.id in memory.reading.template_workers]
    if template_bytes <= negligible_bytes or (forked and not memory.request.may_restart):
        return False
    _stop_for_memory(state, forked)
    state.emit(commands.KeepTemplate(False))
    state.plan_is_stale = True
    return True


def _may_pause(state: PoolState) -> bool:
    """Return whether the pool can do without its workers for a while, and would free memory by stopping them."""
    memory = state.memory
    return memory.request.may_share and bool(state.workers.active) and state.estimate.worker.private_bytes > 0


def _pause_to_free_memory(state: PoolState) -> None:
    memory = state.memory
    state.is_paused_for_memory = state.plan_is_stale = True
    had_worked = any(worker.replies for worker in state.workers.active)
    for worker in [worker for worker in state.workers.all.values() if worker.state is not STOPPING]:
        state.stop_worker(worker)
    if had_worked:
        kind = "persistent workers until the next epoch" if memory.request.persistent_workers else "workers"
        what = f"stopping idle {kind}. {wording.memory_state(memory.reading.limits)}"
        state.emit(commands.Adopt(replace(memory.decision.plan, persistent_workers=False, reasons=(what,)), 0))
        state.emit(commands.Log("", is_restart=True))
        state.warn_of_new_process(f"{what}.")


def _choose_workers_to_stop(state: PoolState) -> list[Worker]:
    memory, workers = state.memory, state.workers.active
    if len(workers) > memory.processes:
        # A worker that has made nothing has no state to lose.
        return sorted(workers, key=lambda worker: (not worker.replies, memory.grown_bytes(worker)))[memory.processes :]
    if memory.decision.restart and (used := [worker for worker in workers if worker.replies]):
        return [max(used, key=lambda worker: memory.grown_bytes(worker) + memory.grown_bytes(worker, True))]
    return []


def _stop_for_memory(state: PoolState, to_stop: list[Worker]) -> None:
    for worker in to_stop:
        _announce(state, worker)
        if worker.lane is not None and state.memory.decision.restart:
            state.tasks.lanes[worker.lane].was_restarted_for_memory = True
        state.stop_worker(worker)
        state.plan_is_stale = True


def _announce(state: PoolState, worker: Worker) -> None:
    decision, grown_bytes = state.memory.decision, state.memory.grown_bytes(worker)
    if not worker.replies:
        return
    if decision.restart and not grown_bytes:  # The worker's one batch has left as much behind as the next would.
        grown_bytes = decision.tightest.footprint.growth_bytes
    if not grown_bytes or not (decision.restart or grown_bytes > state.estimate.worker.private_bytes):
        if decision.warning and not state.tuner:
            state.warn_of_new_process(decision.warning)
        return
    what = f"restarting a worker that has grown by {format_bytes(grown_bytes)}: {decision.tightest.description}"
    if state.config.forks and worker.report and worker.report.allocated_bytes < grown_bytes / 2:
        fix = "It is copying the dataset's Python objects as it reads them; keep them in a memsafe.SharedList."
    else:
        fix = (
            f"{wording.growth(worker.report)}Look for a cache or a leak in the dataset, or {decision.tightest.remedy}."
        )
    state.emit(commands.Log(what, is_restart=True))
    state.warn_of_new_process(f"{what}. {fix}")


def _budget_refusal(budget_bytes: int, footprint: Footprint) -> str:
    one_bytes = footprint.worker_bytes + footprint.working_bytes + footprint.batch_bytes
    if one_bytes <= budget_bytes:
        return ""
    return (
        f"memory_budget is {format_bytes(budget_bytes)}, but one worker and one batch need "
        f"{format_bytes(one_bytes)}: {format_bytes(footprint.worker_bytes)} for the worker, "
        f"{format_bytes(footprint.working_bytes)} while it makes a batch and "
        f"{format_bytes(footprint.batch_bytes)} for the batch. Raise memory_budget or lower batch_size."
    )


def _kept_worker_refusal(state: PoolState, worker: Worker | None, allowance: Allowance) -> str:
    memory, footprint, commit = state.memory, allowance.footprint, allowance.counts_commit
    kept_bytes = footprint.growth_bytes
    if worker is None or not worker.replies:
        kept_bytes = max(0, footprint.worker_bytes - (counted(memory.usage(worker), commit) if worker else 0))
    batches_bytes = (footprint.early_batches + 1) * footprint.batch_bytes
    # The batches that are done early are held already, and may be far smaller than the largest.
    new_batch_bytes = min(footprint.batch_bytes, max(0, batches_bytes - memory.reading.buffer_bytes))
    more_bytes = kept_bytes + footprint.working_bytes + new_batch_bytes
    held_bytes = counted(memory.reservation.held, commit)
    if allowance.limit:
        free_bytes = allowance.limit.headroom_bytes + state.config.swap_free_bytes * (allowance.limit.name == "ram")
        # Workers that have stopped growing are doing what has already been seen to work.
        fits = kept_bytes < MIB or more_bytes <= free_bytes
        if fits and memory.grown_while_short_bytes > _LEAST_LEAK_BYTES:
            # This uses the latest working memory, since the most ever seen may have been an outlier.
            more_bytes = kept_bytes + (worker.report.working_bytes if worker and worker.report else 0) + _RESERVE_BYTES
            fits = more_bytes <= free_bytes
    else:
        fits = held_bytes + more_bytes <= (state.config.budget_bytes or 0)
    if fits:
        return ""
    grew = wording.growth(worker.report if worker else None)
    kept = wording.why_kept(state.config, memory.request.may_restart)
    return (
        f"the workers hold {format_bytes(held_bytes)} and need {format_bytes(more_bytes)} more for the next batch, "
        f"but {allowance.description}. {grew}{kept} "
        f"Use fewer workers, stop the dataset from growing in them, or {allowance.remedy}."
    )
