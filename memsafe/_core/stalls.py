"""Watches workers that have not replied: warns of a hang, proves a deadlock, and enforces `sample_timeout`.

A slow worker may hold a lock or a half-written file, so none is killed unless the user has set `sample_timeout`.
"""

from collections.abc import Collection, Mapping
from math import inf

from memsafe._core import commands, recovery
from memsafe._core.events import Activity
from memsafe._core.state import PoolState
from memsafe._core.workers import STARTING, STOPPING, TRIMMING, ReplyWait, Worker

PROBE_SECONDS = 0.02
_RAREST_PROBE_SECONDS = 0.5
_DEADLOCK_SECONDS = 1.0
_STACK_REQUESTS = 3
_LEAST_START_SECONDS = 60.0  # A spawned worker first imports torch.


def check(state: PoolState) -> None:
    """Track how long each busy worker has gone without replying, and probe the overdue ones."""
    state.checked_at, clock = state.now, state.unsuspended_seconds
    waited: dict[int, float] = {}
    stacks_of = []
    for worker in state.workers.all.values():
        if worker.kill_at is not None and clock >= worker.kill_at:
            worker.kill_at = None
            state.emit(commands.Kill(worker.id))
        if worker.id not in state.tasks.attempts and worker.state is not TRIMMING:
            worker.wait = None
        elif worker.wait is None:
            worker.wait = ReplyWait(clock)
        else:
            waited[worker.id] = clock - worker.wait.since
            if waited[worker.id] >= state.config.stall_seconds or worker.wait.locked_since is not None:
                stacks_of.append(worker.id)
    if waited and _is_probe_due(state, waited.values()):
        state.probed_at = state.now
        least_seconds = min(_DEADLOCK_SECONDS, (state.config.sample_timeout_seconds or inf) / 2)
        locks_of = [number for number, seconds in waited.items() if seconds >= least_seconds]
        with_size = not state.estimate.measured
        state.emit(commands.Probe(workers=list(waited), with_size=with_size, stacks_of=stacks_of, locks_of=locks_of))


def record_probe(state: PoolState, activities: Mapping[int, Activity]) -> None:
    probed = []
    for number, activity in activities.items():
        worker = state.workers.all.get(number)
        if worker and worker.wait:
            _update(worker.wait, activity, state.unsuspended_seconds)
            probed.append((worker, worker.wait, activity))
    # The running workers may all be waiting for one that is being held back.
    is_blocked = all(wait.is_blocked and worker.state is not STARTING for worker, wait, _ in probed)
    if probed and is_blocked and len(probed) >= len(state.tasks.attempts) and _is_holding_back(state):
        seconds = min(state.unsuspended_seconds - wait.since for _, wait, _ in probed)
        state.memory.record_blocked(len(probed), probed[0][2].private_bytes, seconds)
        state.plan_is_stale = True
    for worker, wait, activity in probed:
        if worker.state is not STOPPING:
            _judge(state, worker, wait, activity)


def stacks(state: PoolState) -> str:
    """Return where each stalled worker is, as lines for an error."""
    workers = state.workers.all.values()
    return "".join(
        f"\n{_describe(state, each, each.wait)}" for each in workers if each.wait and each.wait.stack_requests
    )


def _is_probe_due(state: PoolState, waited_seconds: Collection[float]) -> bool:
    config = state.config
    limit_seconds = min(config.stall_seconds, config.sample_timeout_seconds or config.stall_seconds)
    pause_seconds = min(_RAREST_PROBE_SECONDS, limit_seconds / 8)
    if len(waited_seconds) == len(state.tasks.attempts) and _is_holding_back(state):
        pause_seconds = min(pause_seconds, min(waited_seconds) / 8)  # Probes grow rarer as a wait lasts.
    elif max(waited_seconds) < pause_seconds:
        return False
    return state.now - state.probed_at >= pause_seconds


def _is_holding_back(state: PoolState) -> bool:
    return bool(state.tasks.queued) and 0 < len(state.tasks.attempts) < state.memory.processes


def _update(wait: ReplyWait, activity: Activity, clock: float) -> None:
    before, wait.activity = wait.activity, activity
    if before is None or before.progress != activity.progress:
        wait.sample_since = clock
    if activity.lock_waits is None:
        wait.locked_since = None
    elif before is None or before.lock_waits != activity.lock_waits:
        wait.locked_since = clock
    if before:
        is_resting = not (before.is_runnable or activity.is_runnable)
        wait.is_blocked = is_resting and activity.cpu_seconds - before.cpu_seconds < PROBE_SECONDS / 2


def _judge(state: PoolState, worker: Worker, wait: ReplyWait, activity: Activity) -> None:
    config, clock = state.config, state.unsuspended_seconds
    is_deadlocked = wait.locked_since is not None and clock - wait.locked_since >= _DEADLOCK_SECONDS
    if is_deadlocked and _is_awaited(state, worker):
        recovery.handle_deadlock(state, worker, activity.sample, _deadlock_error(state, worker, activity))
        return
    # A worker with no task was asked to trim its heap. That counts as one sample if the worker may be replaced.
    samples = activity.samples if worker.id in state.tasks.attempts else int(config.may_replace)
    timeout_seconds = (config.sample_timeout_seconds or 0) * samples
    # A wait that looks like a deadlock is given the time to prove it, since that error names the cause.
    proof_seconds = 0 if wait.locked_since is None else 2 * _DEADLOCK_SECONDS
    if timeout_seconds and clock - wait.sample_since >= timeout_seconds + proof_seconds:
        recovery.handle_sample_timeout(state, worker, activity.sample, activity.stack)
        return
    stall_seconds = max(config.stall_seconds, _LEAST_START_SECONDS if worker.state is STARTING else 0)
    if clock - wait.since < stall_seconds:
        return
    wait.stack_requests += 1
    awaits_stack = not activity.stack and wait.stack_requests < _STACK_REQUESTS
    if not (awaits_stack or wait.has_warned or config.timeout_seconds):
        wait.has_warned = True
        fix = "The loader goes on waiting. To have a slow sample killed and read again, pass `sample_timeout`."
        if config.sample_timeout_seconds:
            fix = "The loader goes on waiting, since no sample has passed `sample_timeout`. `timeout` ends any wait."
        state.emit(commands.Warn("stall", f"{_describe(state, worker, wait)}{fix}"))


def _is_awaited(state: PoolState, worker: Worker) -> bool:
    """Return whether the loop waits for this worker. As with stock, a loop that stops earlier meets no deadlock."""
    tasks = state.tasks
    if state.waiting_since is None or tasks.next_done(state.config.in_order):
        return False
    others = (state.workers.all[number] for number in tasks.attempts if number != worker.id)
    is_next = worker.id in tasks.attempts and tasks.attempts[worker.id][0] is tasks.pending[0]
    return (is_next and state.config.in_order) or all(each.wait and each.wait.locked_since for each in others)


def _deadlock_error(state: PoolState, worker: Worker, activity: Activity) -> RuntimeError:
    where = f", here:\n{activity.stack}" if activity.stack else ". "
    cause = "Check that the dataset releases each lock that it takes, and fills each queue that it reads."
    if state.config.forks:
        cause = (
            "A fork copies a lock that another thread holds, but not that thread. Pass "
            'multiprocessing_context="spawn", or make the lock, client or thread pool in the worker, on first use.'
        )
    return RuntimeError(
        f"DataLoader worker (pid {activity.pid}) is deadlocked{_place(state, worker, activity)}: all its threads wait "
        f"for locks that nothing can release{where}{cause}"
    )


def _describe(state: PoolState, worker: Worker, wait: ReplyWait) -> str:
    activity = wait.activity or Activity()
    where = f", here:\n{activity.stack}" if activity.stack else ". "
    seconds = state.unsuspended_seconds - wait.since
    place = _place(state, worker, activity)
    return f"DataLoader worker (pid {activity.pid}) has spent {seconds:.1f} s on one batch{place}{where}"


def _place(state: PoolState, worker: Worker, activity: Activity) -> str:
    attempts = state.tasks.attempts.get(worker.id)
    return f", at {attempts[0].job.describe(activity.sample)}" if attempts else ""
