"""Watches workers that owe an answer: blocked ones let more run, and hung ones get a backup attempt."""

from collections.abc import Mapping

from memsafe._core import commands, recovery
from memsafe._core.events import Activity
from memsafe._core.state import PoolState
from memsafe._core.workers import STARTING, STOPPING, TRIMMING, Silence, Worker
from memsafe._system.limits import ProcessUsage

LOOK_SECONDS = 0.02
_RAREST_LOOK_SECONDS = 0.5
# A worker's own watchdog, and the kernel's rounding, take this much even while it hangs.
_IDLE_CPU_SECONDS, _IDLE_CPU_SHARE = 0.02, 0.01
_STACK_REQUESTS = 3
_LAST_CHANCE_STALLS = 10


def check(state: PoolState) -> None:
    """Start and end the workers' silences, and probe those that have lasted."""
    config, attempts, now = state.config, state.tasks.attempts, state.now
    gap_seconds, state.checked_at = now - state.checked_at, now
    silent = []
    for worker in state.workers.all.values():
        if worker.kill_at is not None and now >= worker.kill_at:
            worker.kill_at = None
            state.emit(commands.Kill(worker.id))
        # After a long gap this process itself was stopped, and its workers probably with it.
        if worker.id not in attempts and worker.state is not TRIMMING:
            worker.silence = None
        elif worker.silence is None or (gap_seconds > max(5.0, config.stall_seconds) and not worker.is_backup):
            worker.silence = Silence(now)
        else:
            silent.append((worker, now - worker.silence.since))
    if not silent:
        return
    limit_seconds = min(config.stall_seconds, config.sample_timeout_seconds or config.stall_seconds)
    pause_seconds = min(_RAREST_LOOK_SECONDS, limit_seconds / 8)
    if len(silent) == len(attempts) and _is_holding_back(state):  # Looks grow rarer as a silence lasts.
        pause_seconds = min(pause_seconds, min(seconds for _, seconds in silent) / 8)
    elif max(seconds for _, seconds in silent) < pause_seconds:
        return
    if now - state.probed_at >= pause_seconds:
        state.probed_at = now
        probe = commands.Probe(
            workers=[worker.id for worker, _ in silent],
            with_size=not state.estimate.measured,
            stacks_of=[worker.id for worker, seconds in silent if seconds >= config.stall_seconds],
        )
        state.emit(probe)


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


def settle_race(state: PoolState, winner: Worker, rivals: list[int], lane: int) -> None:
    """The first attempt to finish wins, and the others are killed."""
    for rival in rivals:
        state.stop_worker(state.workers.all[rival], kill=True)
    if not winner.is_backup:
        return
    state.workers.promote(winner)
    if not state.config.by_position:
        state.workers.host(winner, lane, has_state=True)
    if winner.spawned and state.config.forks and not state.estimate.fork_deadlocks:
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
    if rivals:
        state.emit(commands.Log("a backup attempt finished first, and the stalled worker was killed", is_restart=True))
    state.plan_is_stale = True


def _is_holding_back(state: PoolState) -> bool:
    return bool(state.tasks.queued) and 0 < len(state.tasks.attempts) < state.memory.processes


def _update(silence: Silence, activity: Activity, now: float) -> None:
    before, silence.activity = silence.activity, activity
    if before is None or before.progress != activity.progress:
        silence.sample_since = now
    is_resting = before is not None and not (before.is_runnable or activity.is_runnable)
    silence.is_blocked = (
        is_resting and before is not None and activity.cpu_seconds - before.cpu_seconds < LOOK_SECONDS / 2
    )
    allowed_seconds = _IDLE_CPU_SECONDS + _IDLE_CPU_SHARE * (now - silence.idle_since)
    has_worked = activity.cpu_seconds - silence.idle_cpu_seconds > allowed_seconds
    if before is None or has_worked or silence.sample_since == now or before.read_bytes != activity.read_bytes:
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
    if now - silence.since < config.stall_seconds:
        return
    silence.stack_requests += 1
    if not (activity.stack or silence.stack_requests >= _STACK_REQUESTS):
        return
    backs_up = is_hung and config.may_back_up and not config.timeout_seconds
    # A worker that is about to count as hung is worth a moment's wait, so that the one warning says what is done.
    is_settled = (
        is_hung
        or now - silence.since >= 1.5 * config.stall_seconds
        or now - silence.idle_since < 0.25 * config.stall_seconds
    )
    if is_settled and not worker.is_backup and not config.timeout_seconds:
        doing = "A backup attempt is starting in a fresh worker, and the first to finish wins. " * backs_up
        fix = "Set `timeout` or `sample_timeout` to make this an error."
        state.emit(commands.Warn("stall", f"{_describe(state, worker, silence)}{doing}{fix}"))
    if backs_up:
        _back_up(state, worker, silence)


def _back_up(state: PoolState, hung: Worker, silence: Silence) -> None:
    """The first attempt is never killed, so a wrong guess costs only memory. A hung backup gets ever more patience."""
    tasks, workers = state.tasks, state.workers
    task, spawn = tasks.attempts[hung.id][0], False
    runners = [workers.all[number] for number in tasks.runners(task)]
    if hung is not runners[0]:
        return
    if silence.backup_failed:  # Another would fail alike. In the end, let a replacement tell the user why.
        if state.now - silence.idle_since > _LAST_CHANCE_STALLS * state.config.stall_seconds:
            state.stop_worker(hung, kill=True)
        return
    if len(runners) > 1:
        backup, theirs = runners[1], runners[1].silence
        if not (theirs and theirs.activity and silence.activity):
            return
        spawn = not backup.spawned and theirs.activity.waits_on_lock and silence.activity.waits_on_lock
        if state.now - theirs.idle_since < state.config.stall_seconds * (1 if spawn else 2**silence.backups):
            return
        state.stop_worker(backup, kill=True)
        silence.needs_spawn = silence.needs_spawn or spawn
        return
    # A backup that keeps dying is not started again at once.
    if state.now < silence.next_backup_at or not _make_room_for_backup(state):
        return
    silence.backups += 1
    silence.next_backup_at = state.now + state.config.stall_seconds * (2**silence.backups - 2) / 2
    state.submit(task, state.start_worker(is_backup=True, spawn=silence.needs_spawn))
    state.plan_is_stale = True


def _make_room_for_backup(state: PoolState) -> bool:
    estimate, workers, attempts = state.estimate, state.workers, state.tasks.attempts
    more_bytes = estimate.working_bytes + estimate.batch_bytes
    need = ProcessUsage(estimate.worker.private_bytes + more_bytes, estimate.worker.commit_bytes + more_bytes)
    if state.memory.has_room_for(need, len(attempts)):
        return True
    idle = [worker for worker in workers.active if worker.id not in attempts]
    if idle and state.memory.request.may_restart and all(each.state is not STOPPING for each in workers.all.values()):
        state.stop_worker(max(idle, key=state.memory.grown_bytes))
    return False


def _describe(state: PoolState, worker: Worker, silence: Silence) -> str:
    activity, job = silence.activity or Activity(), state.tasks.attempts[worker.id][0].job
    where = f", here:\n{activity.stack}" if activity.stack else ". "
    seconds = state.now - silence.since
    return (
        f"DataLoader worker (pid {activity.pid}) has spent {seconds:.1f} s on one batch, at "
        f"{job.describe(activity.sample)}{where}"
    )
