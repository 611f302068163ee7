"""The core's only entry point. `step(state, event)` changes the state in place and returns the commands to run."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from memsafe._core import admission, commands, events, pressure, recovery, stalls, tuning
from memsafe._core.estimate import Report
from memsafe._core.events import Outcome
from memsafe._core.model import Restored
from memsafe._core.planner import PINNED_AHEAD
from memsafe._core.state import Drain, PoolState
from memsafe._core.tasks import DONE, PREPARED, RUNNING
from memsafe._core.workers import READY, STARTING, STOPPING, TRIMMING, Worker

REPLAN_SECONDS = 0.05
_TIGHT_REPLAN_SECONDS, _RAREST_REPLAN_SECONDS = 0.01, 0.5
_FASTEST_BYTES_PER_SECOND = 20e9
_QUICKEST_POLL_SECONDS = 0.001


def step(state: PoolState, event: object) -> list[Any]:
    _HANDLERS[type(event)](state, event)
    emitted, state.commands = state.commands, []
    return emitted


def expects_replies(state: PoolState) -> bool:
    """Return whether polling for replies now could let the pool do more before the loop asks again."""
    tasks, memory = state.tasks, state.memory
    return bool(tasks.attempts) and (
        admission.may_submit_more(state) or memory.decision.plan.pin_memory or state.config.prepares
    )


def is_waiting_for_worker(state: PoolState) -> bool:
    """Return whether the next batch is already being made, so that the driver can block until a reply comes."""
    pending = state.tasks.pending
    return bool(pending) and pending[0].state is RUNNING and not state.plan_is_stale


def pause_seconds(state: PoolState) -> float:
    """Return how long the background thread may sleep while the loop is in its step."""
    if not state.failure and (state.release_asked_for_memory is not None or state.drain is Drain.ASKING_OTHERS):
        return _TIGHT_REPLAN_SECONDS
    if any(worker.state in (STOPPING, TRIMMING) for worker in state.workers.all.values()):
        return _TIGHT_REPLAN_SECONDS
    if state.failure or not expects_replies(state):
        return REPLAN_SECONDS
    waited_seconds = 0.0 if state.replied_at is None else state.unsuspended_seconds - state.replied_at
    return min(stalls.PROBE_SECONDS, max(_QUICKEST_POLL_SECONDS, max(state.estimate.batch_seconds, waited_seconds) / 8))


def _on_tick(state: PoolState, event: events.Tick | events.Taken) -> None:
    state.set_time(now := event.now)
    if state.replied_at is None:
        state.replied_at = state.unsuspended_seconds
    if state.replan_at is None:  # The pause starts after the reading, since a reading may take longer than the pause.
        state.replan_at = now + _replan_seconds(state)
    if not state.failure:
        if now - state.checked_at >= stalls.PROBE_SECONDS / 2:
            stalls.check(state)
        if not (state.plan_is_stale or now >= state.replan_at):
            if state.release_asked_for_memory is not None:
                pressure.release(state)
            admission.admit(state)
        if state.plan_is_stale or now >= state.replan_at:
            state.emit(commands.ReadLimits(_buffers_to_keep(state), state.memory.is_near_refusal))
            return
    elif state.release_asked_for_memory is not None:
        pressure.confirm_release(state)
    if state.waiting_since is not None and not _deliver(state):
        _give_up_waiting(state, state.waiting_since)
    if state.memory.decision.plan.pin_memory or state.config.prepares:
        _prepare_ahead(state)


def _buffers_to_keep(state: PoolState) -> int:
    is_asked = state.release_asked_for_memory or state.is_paused_for_memory
    is_of_no_use = state.memory.outsized_buffer_bytes or not state.estimate.buffer_bytes
    return 0 if is_asked or is_of_no_use else state.memory.max_in_flight + 1


def _on_wanted(state: PoolState, event: events.Wanted) -> None:
    state.set_time(event.now)
    state.waiting_since = state.unsuspended_seconds
    if state.is_paused_for_memory:
        pressure.resume(state)
    if state.memory.holds_one_batch:  # The loop may have let go of a buffer, and the plan has no memory to keep it.
        state.plan_is_stale = True
    if state.delivered_at is not None:
        step_seconds = event.now - state.delivered_at
        if step_seconds > state.longest_step_seconds:
            state.longest_step_seconds = step_seconds
        if state.tuner and state.tuner.record_step(step_seconds / state.delivered_batches, event.now):
            tuning.tune(state, state.tuner)
    _deliver(state)


def _deliver(state: PoolState) -> bool:
    task = state.tasks.next_done(state.config.in_order)
    if task is None:
        return False
    state.tasks.remove(task)
    state.waiting_since = None
    state.delivered_at = state.used_at = state.now
    state.delivered_batches = task.job.batches
    pins = state.memory.decision.plan.pin_memory
    state.commands.append(commands.Deliver(task.id, task.job, task.result, task.state_after, pins))
    return True


def _give_up_waiting(state: PoolState, waiting_since: float) -> None:
    timeout_seconds = state.config.timeout_seconds
    waited_seconds = state.unsuspended_seconds - max(waiting_since, state.replied_at or 0.0)
    if state.failure:
        state.waiting_since = None
        state.emit(commands.Raise(state.failure))
    elif timeout_seconds and waited_seconds > timeout_seconds:
        state.waiting_since = state.delivered_at = None
        error = RuntimeError(f"DataLoader timed out after {timeout_seconds} seconds{stalls.stacks(state)}")
        state.emit(commands.Raise(error, is_timeout=True))


def _prepare_ahead(state: PoolState) -> None:
    pending = state.tasks.pending
    upcoming = pending if state.config.in_order else (task for task in pending if task.state in (DONE, PREPARED))
    places = PINNED_AHEAD - (0 if state.config.in_order else sum(task.state is PREPARED for task in pending))
    for task in islice(upcoming, PINNED_AHEAD):
        if task.state is DONE and task.result is not None and places > 0:
            state.tasks.mark_prepared(task)
            state.emit(commands.Prepare(task.id, task.result, state.memory.decision.plan.pin_memory))
            places -= 1


def _on_taken(state: PoolState, event: events.Taken) -> None:
    state.set_time(event.now)
    state.sampler_ended = event.sampler_ended
    if event.next_job:
        state.tasks.add(event.next_job)
    # A worker that was not forked may own CUDA memory that the loop is still using.
    is_ending = state.tasks.lanes[event.lane].exhausted or (event.sampler_ended and state.config.forks)
    if is_ending and not state.config.request.persistent_workers:
        admission.stop_finished_workers(state, event.lane)
    if not state.tasks.pending:
        state.estimate.end_epoch()
        pressure.end_epoch(state)
    _on_tick(state, event)


def _on_epoch_started(state: PoolState, event: events.EpochStarted) -> None:
    state.set_time(event.now)
    state.used_at = event.now
    state.tasks.start_epoch(event.lane_states, event.exhausted_lanes)
    state.first_task_of_epoch, state.batches_to_come = state.tasks.added, event.batches_to_come
    state.delivered_at, state.longest_step_seconds, state.sampler_ended = None, 0.0, False
    recovery.start_epoch(state)
    pressure.resume(state)
    if state.tuner:
        tuning.tune(state, state.tuner)


def _on_template_offered(state: PoolState, event: events.TemplateOffered) -> None:
    config, memory = state.config, state.memory
    may_start_later = config.may_replace or len(state.workers.active) < config.lanes
    # A fork commits all of its parent's memory again.
    fits = not config.forks or memory.has_commit_for(config.parent.commit_bytes)
    state.emit(commands.KeepTemplate(may_start_later and state.process_cap > 0 and fits))


def _on_drawn(state: PoolState, event: events.Drawn) -> None:
    state.tasks.add(event.job)


def _on_epoch_abandoned(state: PoolState, event: events.EpochAbandoned) -> None:
    """Drop the queued tasks of "auto". Other workers must make what was drawn, which moves their state as in stock."""
    state.delivered_at = None
    if state.config.by_position:
        state.tasks.drop_queued()


def _on_limits(state: PoolState, event: events.Limits) -> None:
    memory, estimate, running = state.memory, state.estimate, len(state.tasks.attempts)
    if state.config.may_replace and not memory.request.may_share:
        memory.allow_restarts(all(lane.exhausted or lane.state.can_seek for lane in state.tasks.lanes))
    buffers_kept = _buffers_to_keep(state)
    memory.replan(event, state.workers.all.values(), state.tasks.attempts, state.tasks.count_early())
    state.plan_is_stale, state.replan_at = _buffers_to_keep(state) < min(buffers_kept, event.buffers), None
    pressure.record_reading(state)
    if state.is_idle:
        memory.drop_reservation()
    elif (estimate.measured or state.tuner) and not memory.must_drain:
        pressure.accept_plan(state)
    state.emit(
        commands.Publish(memory.reservation, memory.reservation.held.private_bytes + running * estimate.working_bytes)
    )


def _replan_seconds(state: PoolState) -> float:
    decision = state.memory.decision
    is_tight = (decision.trims_each_batch and decision.processes) or decision.warning
    if state.drain is Drain.ASKING_OTHERS or (is_tight and not state.is_idle):
        return _TIGHT_REPLAN_SECONDS
    # Until the next reading, nothing that fills memory at a plausible speed can use up the slack.
    return min(_RAREST_REPLAN_SECONDS, max(REPLAN_SECONDS, decision.slack_bytes / _FASTEST_BYTES_PER_SECOND))


def _on_ready(state: PoolState, event: events.Ready) -> None:
    worker = state.workers.all[event.worker]
    if worker.state is not STARTING:
        return
    worker.state, worker.report, worker.wait = READY, event.report, None
    recovery.record_start(state)
    if state.tuner:
        state.tuner.record_start(event.start_seconds)
    if event.report:
        state.memory.record_start(event.report.usage)
    state.plan_is_stale = state.plan_is_stale or event.report is not None


def _on_finished(state: PoolState, event: events.Finished) -> None:
    tasks = state.tasks
    attempts = tasks.attempts.get(event.worker)
    if not attempts or attempts[0].id != event.task:  # The reply was sent before its worker was told to stop.
        state.emit(commands.Discard(event.result))
        return
    state.replied_at = None
    worker, task = state.workers.all[event.worker], attempts[0]
    if event.restored and state.restored is not Restored.OTHER_BITS:
        state.restored = event.restored
    if (event.report or event.outcome is not Outcome.OK) and recovery.retries(state, worker, task, event):
        worker.report = event.report or worker.report  # The worker holds this memory until it has exited.
        return
    if event.outcome is Outcome.CHECKED:
        task.lane.is_checked = True
        worker.batches += 1
    else:
        tasks.finish(worker.id, event.result, event.state_changes, has_failed=event.outcome is not Outcome.OK)
        if task.faults:
            recovery.record_batch_made(state, task.faults)
    worker.replies += 1
    worker.wait = None
    if state.tuner and event.suits_caller is not None:
        state.tuner.record_caller_check(event.suits_caller)
    if event.outcome is Outcome.OK:
        _record_batch(state, worker, event, task.job.batches)
    if event.paused:
        tasks.recall(worker.id)
        if not state.config.by_position:
            state.workers.host(worker, task.lane.id, has_state=True)
        state.emit(commands.Cancel(worker.id))
    if event.report:
        _record_report(state, worker, event.report, is_typical=event.outcome is not Outcome.EXHAUSTED)
    state.memory.record_reply()


def _record_batch(state: PoolState, worker: Worker, event: events.Finished, batches: int) -> None:
    estimate, tuner, memory = state.estimate, state.tuner, state.memory
    worker.batches += 1
    # The second batch may have come ahead of its turn, and it takes memory.
    if estimate.awaits_second_batch and worker.batches > 1:
        estimate.awaits_second_batch, state.plan_is_stale = False, True
    if estimate.record_batch(event.size_bytes, event.buffer_bytes):
        state.plan_is_stale = True
    if event.timing:
        seconds, waited_seconds = event.timing
        # The time of a worker's first batch includes its start.
        if tuner and tuner.workers and (worker.replies > 1 or not tuner.batch_seconds):
            tuner.record_batch(seconds / batches, waited_seconds / batches)
            tuner.batch_bytes = event.size_bytes // batches
        may_widen = not waited_seconds or memory.running < memory.request.num_workers
        if may_widen and estimate.record_timing(seconds, waited_seconds, state.config.cpus):
            state.plan_is_stale = True


def _record_report(state: PoolState, worker: Worker, report: Report, *, is_typical: bool) -> None:
    """Record a worker's measurement of itself. One whose shard was empty says nothing about what a batch costs."""
    if is_typical or worker.batches:
        state.estimate.record_report(report, worker.report)
    worker.report, worker.untrimmed = report, worker.id in state.tasks.attempts
    if not worker.untrimmed:
        worker.unreported_bytes = 0
    state.plan_is_stale = True


def _on_measured(state: PoolState, event: events.Measured) -> None:
    worker = state.workers.all[event.worker]
    if worker.state is TRIMMING:
        worker.state, worker.wait = READY, None
        _record_report(state, worker, event.report, is_typical=False)


def _on_advanced(state: PoolState, event: events.Advanced) -> None:
    if event.worker in state.tasks.attempts:
        state.tasks.advance(event.worker, event.state_changes)
        state.replied_at = state.workers.all[event.worker].wait = None  # A replay is no stall.


def _on_early_estimate(state: PoolState, event: events.EarlyEstimate) -> None:
    state.memory.record_early_estimate(event)
    state.has_read_samples = state.plan_is_stale = True


def _on_pinning_refused(state: PoolState, event: events.PinningRefused) -> None:
    state.memory.stop_pinning(event.reason)
    state.plan_is_stale = True


def _on_interrupted(state: PoolState, event: events.Interrupted) -> None:
    state.waiting_since = state.delivered_at = None


def _on_own_cpus(state: PoolState, event: events.OwnCpus) -> None:
    state.estimate.widen(state.config.lanes)
    state.plan_is_stale = True


_HANDLERS: dict[type, Callable[[PoolState, Any], None]] = {
    events.Tick: _on_tick,
    events.Wanted: _on_wanted,
    events.Taken: _on_taken,
    events.Drawn: _on_drawn,
    events.Finished: _on_finished,
    events.EpochStarted: _on_epoch_started,
    events.EpochAbandoned: _on_epoch_abandoned,
    events.TemplateOffered: _on_template_offered,
    events.Limits: _on_limits,
    events.Ready: _on_ready,
    events.Measured: _on_measured,
    events.Advanced: _on_advanced,
    events.EarlyEstimate: _on_early_estimate,
    events.ReleaseAsked: lambda state, event: pressure.ask_to_release(state, event.needs_memory),
    events.PinningRefused: _on_pinning_refused,
    events.Interrupted: _on_interrupted,
    events.Notice: lambda state, event: state.emit(commands.Warn(event.topic, event.text)),
    events.OwnCpus: _on_own_cpus,
    events.Died: recovery.handle_death,
    events.CannotStart: recovery.handle_failure_to_start,
    events.Probed: lambda state, event: stalls.record_probe(state, event.activities),
}
