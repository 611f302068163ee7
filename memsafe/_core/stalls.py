"""Watches workers that owe an answer: blocked ones let more run, and hung ones get a backup attempt."""

from collections.abc import Collection, Mapping

from memsafe._core import commands, pressure, recovery, wording
from memsafe._core.events import Activity
from memsafe._core.state import PoolState
from memsafe._core.tasks import Faults, Task
from memsafe._core.workers import STARTING, STOPPING, TRIMMING, Silence, Worker

LOOK_SECONDS = 0.02
_RAREST_LOOK_SECONDS = 0.5
# A worker's own watchdog, and the kernel's rounding, take this much even while it hangs.
_IDLE_CPU_SECONDS, _IDLE_CPU_SHARE = 0.02, 0.01
_STACK_REQUESTS = _LOCKED_BACKUPS = 3
_LONG_GAP_SECONDS = 5.0
# How long a hung worker is waited for when no backup can run: for want of memory, or because one has failed.
_NO_ROOM_STALLS, _LAST_CHANCE_STALLS = 3, 10


def check(state: PoolState) -> None:
    """Start and end the workers' silences, and probe those that have lasted."""
    config, now = state.config, state.now
    # After a long gap this process itself was stopped, and its workers probably with it.
    was_stopped, state.checked_at = now - state.checked_at > max(_LONG_GAP_SECONDS, config.stall_seconds), now
    silent: dict[int, float] = {}
    for worker in state.workers.all.values():
        if worker.kill_at is not None and now >= worker.kill_at:
            worker.kill_at = None
            state.emit(commands.Kill(worker.id))
        if worker.id not in state.tasks.attempts and worker.state is not TRIMMING:
            worker.silence = None
        elif worker.silence is None or (was_stopped and not worker.is_backup):
            worker.silence = Silence(now)
        else:
            silent[worker.id] = now - worker.silence.since
    if silent and _is_probe_due(state, silent.values()):
        state.probed_at = now
        stalled = [number for number, seconds in silent.items() if seconds >= config.stall_seconds]
        state.emit(commands.Probe(workers=list(silent), with_size=not state.estimate.measured, stacks_of=stalled))


def record_probe(state: PoolState, activities: Mapping[int, Activity]) -> None:
    probed = []
    for number, activity in activities.items():
        worker = state.workers.all.get(number)
        if worker and worker.silence:
            _update(worker.silence, activity, state.now)
            probed.append((worker, worker.silence, activity))
    is_blocked = all(silence.is_blocked and worker.state is not STARTING for worker, silence, _ in probed)
    if probed and is_blocked and len(probed) >= len(state.tasks.attempts) and _is_holding_back(state):
        seconds = min(state.now - silence.since for _, silence, _ in probed)
        state.memory.record_blocked(len(probed), probed[0][2].private_bytes, seconds)
        state.plan_is_stale = True
    for worker, silence, activity in probed:
        if worker.state is not STOPPING:
            _judge(state, worker, silence, activity)


def stacks(state: PoolState) -> str:
    """Where each stalled worker is, for an error."""
    workers = [worker for worker in state.workers.all.values() if worker.id in state.tasks.attempts]
    silences = [(worker, worker.silence) for worker in workers if worker.silence and worker.silence.stack_requests]
    return "".join(f"\n{_describe(state, worker, silence)}" for worker, silence in silences)


def settle_race(state: PoolState, winner: Worker, task: Task) -> None:
    """The first attempt to finish wins, and the others are killed."""
    was_backup = winner.is_backup
    for rival in state.tasks.runners(task):
        state.stop_worker(state.workers.all[rival], kill=True)
    if not was_backup:
        return
    state.promote(winner, task)
    state.emit(commands.Log("a backup attempt finished first, and the stalled worker was killed", is_restart=True))
    state.plan_is_stale = True
    if winner.spawned and state.config.forks and not state.estimate.fork_deadlocks:
        _move_to_spawn(state)
        if winner.report:
            state.memory.record_start(winner.report.usage)


def _move_to_spawn(state: PoolState) -> None:
    state.estimate.fork_deadlocks = True
    state.emit(commands.KeepTemplate(False))
    text = (
        "forked workers deadlock on a lock that was held when they were forked, so this loader now spawns its "
        'workers. The batches are unchanged. To avoid the wait, pass multiprocessing_context="spawn".'
    )
    state.emit(commands.Warn("spawn", text))
    for worker in state.workers.active[:]:
        if not worker.spawned and not worker.batches:
            state.stop_worker(worker, kill=True)


def _is_probe_due(state: PoolState, silent_seconds: Collection[float]) -> bool:
    config = state.config
    limit_seconds = min(config.stall_seconds, config.sample_timeout_seconds or config.stall_seconds)
    pause_seconds = min(_RAREST_LOOK_SECONDS, limit_seconds / 8)
    if len(silent_seconds) == len(state.tasks.attempts) and _is_holding_back(state):
        pause_seconds = min(pause_seconds, min(silent_seconds) / 8)  # Looks grow rarer as a silence lasts.
    elif max(silent_seconds) < pause_seconds:
        return False
    return state.now - state.probed_at >= pause_seconds


def _is_holding_back(state: PoolState) -> bool:
    return bool(state.tasks.queued) and 0 < len(state.tasks.attempts) < state.memory.processes


def _update(silence: Silence, activity: Activity, now: float) -> None:
    before, silence.activity = silence.activity, activity
    if before is None:
        silence.sample_since = silence.idle_since = now
        silence.idle_cpu_seconds = activity.cpu_seconds
        return
    has_advanced = before.progress != activity.progress
    if has_advanced:
        silence.sample_since = now
    is_resting = not (before.is_runnable or activity.is_runnable)
    silence.is_blocked = is_resting and activity.cpu_seconds - before.cpu_seconds < LOOK_SECONDS / 2
    allowed_seconds = _IDLE_CPU_SECONDS + _IDLE_CPU_SHARE * (now - silence.idle_since)
    has_computed = activity.cpu_seconds - silence.idle_cpu_seconds > allowed_seconds
    # From Python 3.14, dumping the stack reads each thread's name from /proc.
    has_read = before.read_bytes != activity.read_bytes and before.stack == activity.stack
    if has_advanced or has_computed or has_read:
        silence.idle_since, silence.idle_cpu_seconds = now, activity.cpu_seconds


def _judge(state: PoolState, worker: Worker, silence: Silence, activity: Activity) -> None:
    config, now = state.config, state.now
    is_hung = now - silence.idle_since >= config.stall_seconds
    if worker.id not in state.tasks.attempts:  # It was only asked to trim.
        if is_hung and config.may_replace:
            state.stop_worker(worker, kill=True)
        return
    timeout_seconds = config.sample_timeout_seconds and config.sample_timeout_seconds * activity.samples
    if timeout_seconds and now - silence.sample_since >= timeout_seconds:
        recovery.handle_sample_timeout(state, worker, activity.sample, activity.stack)
        return
    if now - silence.since < config.stall_seconds or (worker.state is STARTING and not is_hung):
        return
    silence.stack_requests += 1
    awaits_stack = not activity.stack and silence.stack_requests < _STACK_REQUESTS
    if awaits_stack or worker.is_backup or config.timeout_seconds:
        return
    backs_up = is_hung and config.may_back_up
    _warn(state, worker, silence, backs_up)
    if backs_up:
        _back_up(state, worker, silence)


def _warn(state: PoolState, worker: Worker, silence: Silence, backs_up: bool) -> None:
    """A worker that is about to count as hung is worth a moment's wait, so that the one warning says what is done."""
    stall_seconds, idle_seconds = state.config.stall_seconds, state.now - silence.idle_since
    is_nearly_hung = stall_seconds / 4 <= idle_seconds < stall_seconds
    if silence.has_warned or (is_nearly_hung and state.now - silence.since < 1.5 * stall_seconds):
        return
    silence.has_warned = True
    unchecked = wording.unchecked_row(state.config, state.tasks.attempts[worker.id][0])
    doing = f"A backup attempt is starting in a fresh worker, and the first to finish wins.{unchecked} " * backs_up
    fix = "Set `timeout` or `sample_timeout` to make this an error."
    state.emit(commands.Warn("stall", f"{_describe(state, worker, silence)}{doing}{fix}"))


def _back_up(state: PoolState, hung: Worker, silence: Silence) -> None:
    """The first attempt goes on, so a wrong guess costs only memory. A backup that dies is not replaced at once."""
    task = state.tasks.attempts[hung.id][0]
    backups = [state.workers.all[number] for number in state.tasks.runners(task) if number != hung.id]
    if backups:
        _judge_backup(state, backups[0], silence)
    elif silence.backup_failed or state.now < silence.next_backup_at:
        # If backups keep failing, let a replacement tell the user why in the end.
        _abandon_in_time(state, hung, silence, _LAST_CHANCE_STALLS)
    elif state.memory.has_room_for_backup(hung, state.workers.all.values(), state.tasks.attempts):
        silence.backups, silence.lacks_room = silence.backups + 1, False
        silence.next_backup_at = state.now + state.config.stall_seconds * (2**silence.backups - 2) / 2
        state.submit(task, state.start_worker(is_backup=True, spawn=silence.needs_spawn or hung.spawned))
        state.plan_is_stale = True
    else:
        silence.lacks_room = True
        pressure.stop_an_idle_worker(state)
        _abandon_in_time(state, hung, silence, _NO_ROOM_STALLS)


def _judge_backup(state: PoolState, backup: Worker, first: Silence) -> None:
    """One that hangs too gets ever more patience, unless both wait on a lock that a spawned one would not inherit."""
    silence = backup.silence
    if not (silence and silence.activity and first.activity):
        return
    is_repeat = first.activity.waits_on_lock or first.backups >= _LOCKED_BACKUPS
    needs_spawn = not backup.spawned and silence.activity.waits_on_lock and is_repeat
    if state.now - silence.idle_since >= state.config.stall_seconds * (1 if needs_spawn else 2**first.backups):
        state.stop_worker(backup, kill=True)
        first.needs_spawn = first.needs_spawn or needs_spawn


def _abandon_in_time(state: PoolState, hung: Worker, silence: Silence, stalls: int) -> None:
    """Each attempt gets twice the time of the last, so a slow but sound sample still arrives."""
    task = state.tasks.attempts[hung.id][0]
    faults = task.faults = task.faults or Faults()
    if state.now - silence.idle_since <= stalls * 2**faults.abandoned_attempts * state.config.stall_seconds:
        return
    is_repeat = faults.abandoned_attempts or silence.needs_spawn
    is_deadlocked = not hung.spawned and silence.activity and silence.activity.is_deadlocked
    faults.abandoned_attempts += 1
    state.stop_worker(hung, kill=True)
    state.emit(commands.Log("a stalled worker was killed, since no backup could run beside it", is_restart=True))
    if is_repeat and is_deadlocked and not silence.backup_failed:
        _move_to_spawn(state)


def _describe(state: PoolState, worker: Worker, silence: Silence) -> str:
    activity, job = silence.activity or Activity(), state.tasks.attempts[worker.id][0].job
    where = f", here:\n{activity.stack}" if activity.stack else ". "
    seconds = state.now - silence.since
    return (
        f"DataLoader worker (pid {activity.pid}) has spent {seconds:.1f} s on one batch, at "
        f"{job.describe(activity.sample)}{where}"
    )
