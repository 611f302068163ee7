"""Applies the tuner's choice for `num_workers="auto"` to a pool."""

from typing import Any

from memsafe._base.text import MIB
from memsafe._core.events import InlineMeasured
from memsafe._core.state import PoolState
from memsafe._core.tuner import Tuner

# Quick batches are queued deeper, so that a worker need not be woken for each.
_QUICK_PREFETCH_FACTOR = 8
_STEPS_FOR_READS_TO_WIDEN = 64
_MAX_INLINE_GROWTH_BYTES = 256 * MIB


def loads_inline(state: PoolState) -> bool:
    """Whether the caller may make its batches itself, and tell the core only what they cost."""
    return bool(state.tuner and state.tuner.may_inline) and not state.memory.request.num_workers


def last_jobs_if_queued(state: PoolState) -> list[Any]:
    """The jobs of the queued tasks, if no task that has been started comes after them."""
    pending, queued = state.tasks.pending, state.tasks.queued
    return [task.job for task in queued] if queued and pending[-len(queued)] is queued[0] else []


def tune(state: PoolState, tuner: Tuner, position: int | None = None) -> None:
    """`position` is that of the last batch that was started, if that was no task."""
    memory, tasks, active = state.memory, state.tasks, state.workers.active
    if position is None:
        last = tasks.queued[0] if tasks.queued else tasks.pending[-1] if tasks.pending else None
        position = getattr(last.job, "position", last.id - state.first_task_of_epoch) if last else 0
    left = state.batches_to_come and max(0, state.batches_to_come - position)
    wanted = min(tuner.propose(left, len(active)), state.process_cap)
    if state.config.reads_ahead and tuner.steps_seen < _STEPS_FOR_READS_TO_WIDEN:
        wanted = min(wanted, state.config.cpus)  # Threads wait more cheaply than processes, so they go first.
    if not wanted and not tuner.may_inline:
        wanted = min(1, state.process_cap)
    is_deep = state.config.reads_ahead or (tuner.is_quick and state.estimate.batch_bytes < MIB)
    prefetch_factor = max(state.config.request.prefetch_factor or 1, _QUICK_PREFETCH_FACTOR * is_deep)
    if memory.retarget(wanted, prefetch_factor):
        state.plan_is_stale = True
    tuner.settle_on(memory.request.num_workers)
    if memory.request.may_share:
        for worker in active[memory.request.num_workers :]:
            if worker.id not in tasks.attempts:
                state.stop_worker(worker)


def watch_inline_growth(state: PoolState, tuner: Tuner, event: InlineMeasured) -> None:
    """Only a worker can be cured of a leak."""
    allowed_bytes = min(_MAX_INLINE_GROWTH_BYTES, state.memory.decision.tightest.allowance_bytes // 2)
    if tuner.record_inline_growth(event.before_bytes, event.after_bytes) > allowed_bytes:
        tuner.forbid_inline(for_good=True)
        tune(state, tuner, event.run.position if event.run else None)
    elif run := event.run:
        tuner.record_batch(*run.timing, inline=True)
        if run.step_seconds and tuner.record_step(run.step_seconds, run.now):
            tune(state, tuner, run.position)
