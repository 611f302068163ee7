"""Decides which task goes to which worker, and when, within the limits of the plan."""

from memsafe._core import commands, pressure
from memsafe._core.state import PoolState
from memsafe._core.tasks import Lane, Task
from memsafe._core.workers import STARTING, Worker

_MAX_QUEUED_REQUESTS, _MAX_READ_AHEAD_REQUESTS = 8, 32
_LEAST_LEAK_CHECK_SECONDS, _LEAK_CHECK_BATCHES = 1.0, 3


def may_submit_more(state: PoolState) -> bool:
    """Return whether a task is queued and the plan allows another batch in flight."""
    tasks = state.tasks
    return bool(tasks.queued) and len(tasks.pending) - len(tasks.queued) < state.memory.max_in_flight


def admit(state: PoolState) -> None:
    tasks, memory = state.tasks, state.memory
    is_new_epoch = tasks.added == state.first_task_of_epoch
    if state.is_paused_for_memory or not (tasks.queued or is_new_epoch):
        return
    if (memory.must_drain or memory.decision.trims_each_batch or is_new_epoch) and not pressure.drain(state):
        return
    if is_new_epoch or not state.estimate.measured or state.tuner:
        _start_ahead(state)
    if memory.needs_leak_check and _waits_for_leak_check(state):
        return
    in_order, skipped = state.config.in_order, 0
    blocked: set[Lane] = set()
    while skipped < len(tasks.queued) and not state.failure:
        task = tasks.queued[skipped]
        awaited = state.waiting_since is not None and (task is tasks.pending[0] if in_order else not tasks.in_flight)
        if task.lane.exhausted:
            tasks.skip(task)
        elif not (awaited or may_submit_more(state)):
            break
        elif task.lane in blocked or not _place(state, task, awaited):
            if in_order:
                break
            blocked.add(task.lane)
            skipped += 1
        elif memory.needs_leak_check and _has_new_workers_only(state) and _waits_for_leak_check(state):
            break  # An earlier epoch has measured a first batch, but has ended before a second.


def stop_finished_workers(state: PoolState, lane: int) -> None:
    tasks, workers = state.tasks, state.workers
    if state.config.by_position:
        leaving = [] if tasks.queued else workers.active[:]
    else:
        has_more = not tasks.lanes[lane].exhausted and any(task.lane.id == lane for task in tasks.pending)
        leaving = [workers.hosts[lane]] if lane in workers.hosts and not has_more else []
    for worker in leaving:
        if worker.id not in tasks.attempts:
            state.stop_worker(worker)


def _may_start(state: PoolState) -> bool:
    """Return whether another worker may start. One that is stopping still counts, unless there is memory for both."""
    workers, memory = state.workers, state.memory
    if len(workers.active) >= min(memory.processes, state.process_cap) or _waits_for_page_file(state):
        return False
    if not memory.estimate.measured:
        return not (state.config.budget_bytes and len(workers.all) > len(workers.active))
    return len(workers.all) < memory.processes or memory.has_slack_for_worker


def _waits_for_page_file(state: PoolState) -> bool:
    """Workers that need a larger page file start one at a time, because allocations fail if they outrun its growth."""
    workers, memory = state.workers, state.memory
    more_bytes = (len(workers.all) + 1) * memory.estimate.worker.commit_bytes - memory.reservation.held.commit_bytes
    return any(worker.state is STARTING for worker in workers.active) and any(
        limit.present_headroom_bytes < min(more_bytes, limit.headroom_bytes) for limit in memory.reading.limits
    )


def _start_ahead(state: PoolState) -> None:
    workers = state.workers
    if not _may_start(state):
        return
    wanted = state.memory.startable()
    if state.config.by_position:  # They start one at a time, so that each is at work while the next starts.
        if len(workers.active) < wanted:
            state.start_worker()
        return
    for lane in state.tasks.lanes:
        if len(workers.active) >= wanted or not _may_start(state):
            break
        if lane.id not in workers.hosts and not lane.exhausted and not lane.running:
            runs_init = state.config.has_worker_init and not state.tasks.added
            workers.host(state.start_worker(lane.id if runs_init else None), lane.id)


def _waits_for_leak_check(state: PoolState) -> bool:
    """Return whether other tasks must wait while one worker makes a second batch.

    Only a second batch in the same process shows a leak. It is sent ahead of its turn, while the workers that have made
    nothing yet still leave memory free for it.
    """
    tasks, used = state.tasks, [worker for worker in state.workers.active if worker.replies]
    if not used and state.sampler_ended and len(tasks.pending) <= state.memory.processes:
        return False  # No worker has to make two batches.
    checking = [worker for worker in used or state.workers.active if worker.id in tasks.attempts]
    if not checking:
        state.leak_check_until = None
        if not _send_leak_check(state, used):
            # Once the loop has taken the first batch, the second fits and its indices have been drawn.
            can_go_on = state.waiting_since is None or tasks.next_done(state.config.in_order) is not None
            return bool(used) and can_go_on and not state.sampler_ended
    if state.leak_check_until is None:
        seconds = max(_LEAST_LEAK_CHECK_SECONDS, _LEAK_CHECK_BATCHES * state.estimate.batch_seconds)
        state.leak_check_until = state.unsuspended_seconds + min(seconds, state.config.stall_seconds)
    # A worker that has long been blocked may be waiting for the others.
    is_blocked = all(each.wait and each.wait.is_blocked for each in checking)
    return state.unsuspended_seconds < state.leak_check_until or not is_blocked


def _has_new_workers_only(state: PoolState) -> bool:
    return not any(worker.replies for worker in state.workers.active)


def _send_leak_check(state: PoolState, used: list[Worker]) -> bool:
    tasks, memory, estimate = state.tasks, state.memory, state.estimate
    # If the plan allows no batch in flight, this one uses the slack, or the memory of a worker that could be stopped.
    unused_bytes = (memory.processes - len(used)) * estimate.worker.private_bytes if memory.request.may_share else 0
    is_next = tasks.in_flight == sum(task.has_failed for task in tasks.pending) and state.waiting_since is not None
    may_borrow_memory = is_next and estimate.batch_bytes <= max(unused_bytes, memory.decision.slack_bytes)
    is_sharing = memory.processes < state.config.lanes
    for task in tasks.queued if may_submit_more(state) or may_borrow_memory else ():
        has_no_process = is_sharing and task.lane.id not in state.workers.hosts and not task.lane.running
        worker = next((w for w in used if state.config.by_position or has_no_process or w.lane == task.lane.id), None)
        if worker and not task.lane.exhausted and _has_slot(state, worker):
            return _submit(state, task, worker)
    return False


def _place(state: PoolState, task: Task, awaited: bool) -> bool:
    workers = state.workers
    if state.config.by_position:
        worker = _least_busy_by_position(state)
    elif (worker := workers.hosts.get(task.lane.id)) is None:
        if task.lane.running:
            return False  # The lane's state is still on its way back from another worker.
        if len(workers.active) < min(state.memory.processes, state.process_cap):
            if not (_may_start(state) and _has_slot(state, None) and pressure.check_fit(state, None)):
                return False
            workers.host(worker := state.start_worker(), task.lane.id)
        elif workers.active:
            attempts = state.tasks.attempts
            worker = min(workers.active, key=lambda each: (len(attempts.get(each.id, ())), each.lane is not None))
    if worker:
        return _has_slot(state, worker) and _submit(state, task, worker)
    is_chosen = bool(state.tuner) and not state.memory.request.num_workers
    if awaited and (is_chosen or not (workers.active or state.process_cap)):
        state.waiting_since = None
        state.emit(commands.LoadInCaller(for_whole_epoch=not state.process_cap))
    return False


def _least_busy_by_position(state: PoolState) -> Worker | None:
    best, fewest = None, min(_most_queued(state), state.memory.decision.plan.prefetch_factor or 1)
    for worker in state.workers.active[: state.memory.request.num_workers]:
        if (queued := len(state.tasks.attempts.get(worker.id, ()))) < fewest:
            best, fewest = worker, queued
    return best


def _most_queued(state: PoolState) -> int:
    return _MAX_READ_AHEAD_REQUESTS if state.config.reads_ahead else _MAX_QUEUED_REQUESTS


def _has_slot(state: PoolState, worker: Worker | None) -> bool:
    attempts = state.tasks.attempts
    return len(attempts) < state.memory.running or (worker is not None and worker.id in attempts)


def _submit(state: PoolState, task: Task, worker: Worker) -> bool:
    memory, decision = state.memory, state.memory.decision
    if queued := state.tasks.attempts.get(worker.id):
        pipelines = state.estimate.measured and not (decision.trims_each_batch or memory.needs_leak_check)
        if not pipelines or len(queued) >= _most_queued(state):
            return False
    if not (decision.fits or pressure.check_fit(state, worker)):
        return False
    if worker.lane != task.lane.id and not state.config.by_position:
        if worker.lane is not None and memory.processes < state.config.lanes:
            state.warn_of_new_process(decision.warning)
        state.workers.host(worker, task.lane.id)
    state.submit(task, worker)
    return True
