"""Decides what follows a fault: the batch is made again, its sample is replaced, or an error is raised."""

import enum

from memsafe._base.errors import MemoryLimitError, SampleTimeoutError
from memsafe._base.text import count, format_bytes
from memsafe._core import commands, pressure, wording
from memsafe._core.events import CannotStart, Died, Exit, Finished, Outcome
from memsafe._core.model import BadSample, PoolConfig
from memsafe._core.state import PoolState
from memsafe._core.tasks import Faults, Task
from memsafe._core.workers import STARTING, STOPPING, Worker
from memsafe._system.limits import binding


class Fault(enum.Enum):
    KILL = enum.auto()
    CRASH = enum.auto()
    ALLOCATION = enum.auto()
    TIMEOUT = enum.auto()


class Action(enum.Enum):
    RETRY = enum.auto()
    REPLACE_SAMPLE = enum.auto()
    RAISE = enum.auto()


# A kill often comes from outside and says little about the batch. The other faults usually come again.
_ATTEMPTS_PER_BATCH = {Fault.KILL: 8, Fault.CRASH: 3, Fault.ALLOCATION: 3, Fault.TIMEOUT: 2}
_ATTEMPTS_PER_SAMPLE = {Fault.KILL: 5, Fault.CRASH: 2, Fault.ALLOCATION: 2, Fault.TIMEOUT: 2}
# These cap the samples of one batch that may each end a worker. The lower caps apply until any sample has been read.
_MAX_FATAL_SAMPLES, _MAX_FIRST_FATAL_SAMPLES, _MAX_FIRST_TIMED_OUT_SAMPLES = 64, 8, 4
_BAD_SAMPLE_KINDS = {Fault.KILL: "crash", Fault.CRASH: "crash", Fault.ALLOCATION: "memory", Fault.TIMEOUT: "timeout"}
_LOST_ROW = "It may have taken a row from the queue, pipe or socket that the dataset holds, and that row is lost."
_FAULT_OF_EXIT = {Exit.KILLED: Fault.KILL, Exit.CRASHED: Fault.CRASH, Exit.OUT_OF_MEMORY: Fault.ALLOCATION}


def choose_action(fault: Fault, attempts: int, knows_sample: bool, config: PoolConfig) -> Action:
    if not config.may_replace:
        return Action.RAISE
    if config.replaces_samples and knows_sample:
        return Action.REPLACE_SAMPLE if attempts >= _ATTEMPTS_PER_SAMPLE[fault] else Action.RETRY
    return Action.RAISE if attempts >= _ATTEMPTS_PER_BATCH[fault] else Action.RETRY


def start_epoch(state: PoolState) -> None:
    """Try again to start the workers that could not start in the last epoch."""
    state.process_cap = state.config.lanes


def record_start(state: PoolState) -> None:
    state.failed_starts = 0


def record_batch_made(state: PoolState, faults: Faults) -> None:
    """Give the warning that was held back for a batch with faults, now that the batch has been made."""
    if faults.first_kill and not faults.bad_samples:
        state.warn_of_new_process(faults.first_kill)


def handle_death(state: PoolState, event: Died) -> None:
    worker = state.workers.all[event.worker]
    was, attempts, fault = worker.state, state.tasks.attempts.get(worker.id), _FAULT_OF_EXIT[event.how]
    task = attempts[0] if attempts else None
    _forget(state, worker)
    what = event.description
    if was is STOPPING:
        return
    if was is STARTING:
        _handle_death_at_start(state, what, fault)
    elif not state.config.may_replace:
        state.fail(_error(fault, f"{what}. {_likely_cause(state, fault)} {wording.EXACT}"))
    elif task and _may_have_lost_row(state, task):
        state.fail(_error(fault, f"{what}. {_likely_cause(state, fault)} {_LOST_ROW}"))
    elif task and _count(state, task, fault, event.sample, what) is Action.RAISE:
        where = "" if event.sample is None else f", at {task.job.describe(event.sample)}"
        deaths = f"{_ATTEMPTS_PER_BATCH[fault]} workers in a row have now died on {task.job.describe()}{where}"
        state.fail(_error(fault, f"{what}, and {deaths}. {_likely_cause(state, fault)}"))
    else:
        _announce_replacement(state, what, fault, task)


def handle_failure_to_start(state: PoolState, event: CannotStart) -> None:
    worker = state.workers.all[event.worker]
    is_needed = worker.state is not STOPPING
    _forget(state, worker)
    if event.is_cured or not is_needed:
        return
    # A read in the caller's process may be what made the dataset impossible to pickle.
    if event.error and event.is_fatal and not (state.tuner and state.tuner.has_run_in_caller):
        state.fail(event.error)
    else:
        _go_on_with_fewer(state, f"{event.why}. {wording.memory_state(state.memory.reading.limits)}", event.error)


def retries(state: PoolState, worker: Worker, task: Task, event: Finished) -> bool:
    """Discard a reply and stop its worker if a new worker should make the batch again. Return whether it did."""
    if event.outcome is Outcome.NEEDS_NEW_WORKER:
        if not worker.replies:  # Otherwise the same check may still pass in a new worker.
            task.faults = task.faults or Faults()
            task.faults.failed_check = True
        state.stop_worker(worker)
        return True
    if event.outcome is Outcome.OUT_OF_MEMORY:
        what = "a DataLoader worker could not allocate memory"
        if _count(state, task, Fault.ALLOCATION, event.sample, what) is Action.RAISE:
            return False
    elif event.result and _overruns_budget(state, event) and not (task.faults and task.faults.limits_sample_size):
        task.faults = task.faults or Faults()
        task.faults.limits_sample_size = task.faults.isolate = True
        what = f"a DataLoader worker needed more than memory_budget for {task.job.describe()}"
    else:
        return False
    state.emit(commands.Discard(event.result))
    state.stop_worker(worker)
    _announce_replacement(state, what, Fault.ALLOCATION, task)
    return True


def handle_sample_timeout(state: PoolState, worker: Worker, sample: int | None, stack: str) -> None:
    attempts = state.tasks.attempts.get(worker.id)
    if not attempts:  # The worker hangs between two batches.
        state.stop_worker(worker, kill=True)
        _announce_replacement(state, "a DataLoader worker was killed after sample_timeout", Fault.TIMEOUT, None)
        return
    task = attempts[0]
    state.stop_worker(worker, kill=True)
    what = f"{task.job.describe(sample)} took more than sample_timeout, {state.config.sample_timeout_seconds:g} s"
    if _may_have_lost_row(state, task):
        state.fail(SampleTimeoutError(f"{what}, and its worker was killed. {_LOST_ROW}"))
        return
    if _count(state, task, Fault.TIMEOUT, sample, what) is not Action.RAISE:
        _announce_replacement(state, f"a DataLoader worker was killed because {what}", Fault.TIMEOUT, task)
        return
    may_replace_sample = state.memory.request.may_share and not state.config.replaces_samples
    fix = "Raise sample_timeout" + ', or pass on_error="replace" to go on without it' * may_replace_sample
    state.fail(SampleTimeoutError(f"{what}. {fix}." + (f" It was here:\n{stack}" if stack else "")))


def handle_deadlock(state: PoolState, worker: Worker, sample: int | None, error: Exception) -> None:
    """Raise `error`, or with `sample_timeout` kill the worker now, since it would be killed in the end anyway."""
    attempts = state.tasks.attempts.get(worker.id)
    if state.config.sample_timeout_seconds and attempts and not _may_have_lost_row(state, attempts[0]):
        task, what = attempts[0], f"a DataLoader worker was deadlocked at {attempts[0].job.describe(sample)}"
        action = _count(state, task, Fault.TIMEOUT, sample, what)
        # Until a batch has arrived, a lock that every worker inherits is likelier than a bad sample.
        if action is Action.RETRY or (action is Action.REPLACE_SAMPLE and state.estimate.has_seen_batch):
            state.stop_worker(worker, kill=True)
            _announce_replacement(state, what, Fault.TIMEOUT, task)
            return
    state.fail(error)


def _may_have_lost_row(state: PoolState, task: Task) -> bool:
    return state.config.reads_rows_once and not task.lane.state.can_be_checked


def _overruns_budget(state: PoolState, event: Finished) -> bool:
    """Return whether one batch alone passes the budget. The worker's earlier growth is not counted."""
    config, report = state.config, event.report
    if not (config.replaces_samples and config.budget_bytes and report):
        return False
    resting_bytes = min(report.usage.private_bytes, state.estimate.worker.private_bytes)
    return resting_bytes + report.working_bytes + event.size_bytes > config.budget_bytes


def _count(state: PoolState, task: Task, fault: Fault, sample: int | None, what: str) -> Action:
    faults = task.faults = task.faults or Faults()
    key = (fault, sample) if state.config.replaces_samples else fault
    faults.counts[key] += 1
    # A fault that names no sample may have come from `__getitems__`.
    faults.isolate = faults.isolate or (sample is None and (fault is not Fault.KILL or faults.counts[key] > 1))
    # No reading shows what the batch needs, so free what can be freed.
    if fault in (Fault.KILL, Fault.ALLOCATION) and faults.counts[key] > 1:
        state.emit(commands.AskOthersToRelease(needs_memory=True))
        if binding(state.memory.reading.limits).headroom_bytes < 2 * state.memory.reservation.held.private_bytes:
            pressure.stop_an_idle_worker(state)
    action = choose_action(fault, faults.counts[key], sample is not None, state.config)
    if action is Action.REPLACE_SAMPLE and sample is not None:
        if fault is Fault.ALLOCATION and faults.limits_sample_size:
            what = f"it alone needs more than memory_budget, {format_bytes(state.config.budget_bytes)}"
        faults.bad_samples[sample] = BadSample(None, _BAD_SAMPLE_KINDS[fault], what)
        if len(faults.bad_samples) > _most_fatal_samples(state, fault):
            failed = f"{len(faults.bad_samples)} samples that were tried for {task.job.describe()} have cost a worker"
            state.fail(RuntimeError(f"{failed} its life, so the dataset seems to fail throughout. Last, {what}."))
    return action


def _most_fatal_samples(state: PoolState, fault: Fault) -> int:
    if state.has_read_samples or state.estimate.has_seen_batch:
        return _MAX_FATAL_SAMPLES
    return _MAX_FIRST_TIMED_OUT_SAMPLES if fault is Fault.TIMEOUT else _MAX_FIRST_FATAL_SAMPLES


def _forget(state: PoolState, worker: Worker) -> None:
    state.dismiss(worker)
    state.workers.remove(worker)
    state.plan_is_stale = True


def _handle_death_at_start(state: PoolState, what: str, fault: Fault) -> None:
    state.failed_starts += 1
    others_started = any(worker.state is not STARTING for worker in state.workers.active) or state.estimate.measured
    if (fault is Fault.KILL or others_started) and state.failed_starts < _ATTEMPTS_PER_BATCH[fault]:
        return  # The worker's lane gets a new process when it needs one.
    if fault is Fault.CRASH and not others_started and state.memory.decision.fits:
        state.fail(
            RuntimeError(
                f"{what} before it could load anything; its own error is above. A spawned worker imports the main "
                'module again, so code that iterates over a loader must be under `if __name__ == "__main__":`.'
            )
        )
    else:
        _go_on_with_fewer(state, f"{what} while starting. {wording.memory_state(state.memory.reading.limits)}")


def _go_on_with_fewer(state: PoolState, why: str, cause: Exception | None = None) -> None:
    if not state.memory.request.may_share:
        kept = wording.why_kept(state.config)
        error = RuntimeError(f"cannot start a DataLoader worker: {why}. {kept} Use fewer workers, or num_workers=0.")
        error.__cause__ = cause
        state.fail(error)
        return
    state.process_cap = min(state.process_cap, len(state.workers.active))
    if any(worker.state is STARTING and worker.id > state.workers.last_removed for worker in state.workers.active):
        return  # The workers that were started with this one may fail too.
    where = count(state.process_cap, "process", "processes") if state.process_cap else "this process"
    text = f"loading in {where} for this epoch, since a worker cannot start: {why}"
    state.emit(commands.Log(text))
    state.warn_of_new_process(f"{text}.")


def _announce_replacement(state: PoolState, what: str, fault: Fault, task: Task | None) -> None:
    if fault is not Fault.TIMEOUT:
        state.memory.record_worker_failure()
    state.plan_is_stale = True
    state.emit(commands.Log(f"{what}, and is being replaced", is_restart=True))
    text = f"{what}. A new one will redo its batches.{wording.unchecked_row(state.config, task)}"
    if not (state.config.replaces_samples and task and task.faults):  # Otherwise one warning sums up the bad samples.
        state.warn_of_new_process(text)
    elif fault is Fault.KILL:
        task.faults.first_kill = task.faults.first_kill or text


def _error(fault: Fault, text: str) -> Exception:
    return MemoryLimitError(text) if fault is Fault.ALLOCATION else RuntimeError(text)


def _likely_cause(state: PoolState, fault: Fault) -> str:
    advice = wording.memory_advice(state.memory.reading.limits)
    if fault is Fault.ALLOCATION:
        return advice
    if fault is Fault.KILL:
        return f"That signal usually means that memory ran out. {advice}"
    return (
        "That is usually a crash in native code that the dataset calls: num_workers=0 with `python -X faulthandler` "
        f"shows where. If memory is the cause: {advice}"
    )
