"""Applies the tuner's choice for `num_workers="auto"` to a pool."""

from memsafe._base.text import MIB
from memsafe._core.state import PoolState
from memsafe._core.tuner import Tuner

# Quick batches are queued deeper, so that a worker need not be woken for each.
_QUICK_PREFETCH_FACTOR = 8
_STEPS_FOR_READS_TO_WIDEN = 64
# With `fetch_concurrency` each worker reads this far ahead, if the plan has the memory.
_READ_AHEAD_BATCHES, _READ_AHEAD_BYTES = 32, 256 * MIB


def tune(state: PoolState, tuner: Tuner) -> None:
    memory, tasks, active = state.memory, state.tasks, state.workers.active
    last = tasks.queued[0] if tasks.queued else tasks.pending[-1] if tasks.pending else None
    position = last.job.position if last else 0
    left = state.batches_to_come and max(0, state.batches_to_come - position)
    wanted = min(tuner.propose(left, len(active)), state.process_cap)
    if state.config.reads_ahead and tuner.steps_seen < _STEPS_FOR_READS_TO_WIDEN:
        wanted = min(wanted, state.config.cpus)  # Threads wait more cheaply than processes, so they go first.
    if not wanted and not tuner.may_use_caller:
        wanted = min(1, state.process_cap)
    is_deep = state.config.reads_ahead or (
        tuner.is_quick and tuner.group_batches == 1 and state.estimate.batch_bytes < MIB
    )
    prefetch_factor = max(state.config.request.prefetch_factor or 1, _QUICK_PREFETCH_FACTOR * is_deep)
    if state.config.reads_ahead and state.estimate.batch_bytes:
        prefetch_factor = max(
            prefetch_factor, min(_READ_AHEAD_BATCHES, _READ_AHEAD_BYTES // state.estimate.batch_bytes)
        )
    if memory.retarget(wanted, prefetch_factor):
        state.plan_is_stale = True
    tuner.settle_on(memory.request.num_workers)
    if memory.request.may_share:
        for worker in active[memory.request.num_workers :]:
            if worker.id not in tasks.attempts:
                state.stop_worker(worker)
