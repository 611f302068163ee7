"""What must be true at every step of a simulated run."""

from memsafe._base.errors import MemoryLimitError, SampleTimeoutError
from memsafe._base.text import MIB
from memsafe._core.tasks import QUEUED, RUNNING
from memsafe._core.workers import INLINE, STOPPING
from tests.simulation.scenario import ALWAYS
from tests.simulation.workers import TEMPLATE_BYTES

BUDGET_TOLERANCE = 1.05
_LONGEST_WAIT_SECONDS = 60


def tables(pool):
    """Each index agrees with the table that it is derived from."""
    tasks, workers = pool.state.tasks, pool.state.workers
    queued = [task for task in tasks.pending if task.state is QUEUED]
    running = [task for task in tasks.pending if task.state is RUNNING]
    results = {task.result for task in tasks.pending if task.result}
    assert queued == list(tasks.queued), "the queue is not the queued tasks, oldest first"
    assert set(running) == {task for each in tasks.attempts.values() for task in each}, "a task runs nowhere"
    assert results == pool.results, "a result was neither kept, delivered nor discarded"
    counts = [0] * len(tasks.lanes)
    for task in running:
        counts[task.lane.id] += 1
    assert counts == [lane.running for lane in tasks.lanes]
    staying = {number: worker for number, worker in workers.all.items() if worker.state is not STOPPING}
    assert all(attempts and (number == INLINE or number in staying) for number, attempts in tasks.attempts.items())
    assert set(workers.active) == {worker for worker in staying.values() if not worker.is_backup}
    assert workers.hosts == {worker.lane: worker for worker in workers.all.values() if worker.lane is not None}
    assert all(number in tasks.attempts for number, each in staying.items() if each.is_backup), "a backup has no task"


def slabs(pool):
    """Once the core has heard all that there is to hear, every slab is idle, lent for an attempt, or holds a result."""
    executor, attempts = pool.executor, pool.state.tasks.attempts
    used = len(executor.idle_slabs) + sum(result.slab is not None for result in pool.results)
    for number, process in executor.processes.items():
        used += len(process.lent)
        assert number in pool.state.workers.all, "the core has forgotten a process"
        if process.lent and not process.is_leaving:
            assert {task.id for task in attempts.get(number, ())} >= {*process.lent}, "a lent slab is lost"
    assert used == len(executor.slabs), "a slab is lost"


def budget(pool):
    if pool.loader.budget_bytes:
        pool.dataset.peak_bytes = max(pool.dataset.peak_bytes, pool.executor.held_bytes)
        # One worker and one batch must be seen before they can be refused.
        limit_bytes = max(pool.loader.budget_bytes, pool.loader.least_bytes + TEMPLATE_BYTES)
        share = (pool.executor.held_bytes - _allowance_bytes(pool)) / limit_bytes
        pool.dataset.peak_share = max(pool.dataset.peak_share, share)
        assert share <= BUDGET_TOLERANCE, f"over budget: {share:.0%} of {limit_bytes / MIB:.0f} MiB"


def _allowance_bytes(pool):
    """What nothing could foretell. docs/memory.md states the same three cases."""
    loader, state, processes = pool.loader, pool.state, pool.executor.processes.values()
    pool.most_processes = max(pool.most_processes, len(processes))
    jump_bytes = sum(loader.jump) + (loader.cost.batch_bytes if loader.jump.batch_bytes else 0)
    allowance_bytes = pool.most_processes * jump_bytes if pool.dataset.has_met_jump else 0
    # What a first batch leaves behind may be a buffer or a leak, and only a second in the same process tells.
    if not state.estimate.knows_growth:
        kept_bytes = 0 if loader.may_share else (loader.lanes - 1) * loader.worker_bytes
        probe_bytes = kept_bytes + loader.least_bytes + loader.cost.leak_bytes + loader.cost.batch_bytes
        is_cramped = loader.budget_bytes < 1.1 * probe_bytes
        has_few_batches = min(loader.shards or [loader.batches // loader.lanes]) < 2
        is_stalled = any(process.is_stalled for process in processes)
        pool.blind_leaks = max(pool.blind_leaks, is_cramped or has_few_batches, is_stalled * len(processes))
    elif pool.executor.held_bytes <= loader.budget_bytes and len(state.tasks.attempts) <= 1:
        pool.blind_leaks = 0
    # A worker that hangs before any batch has been measured keeps what it has, beside its backup.
    if not state.estimate.has_seen_batch:
        pool.blind_processes |= {process for process in processes if process.is_stalled}
    hung_bytes = sum(process.private_bytes for process in pool.blind_processes)
    if not state.estimate.measured:  # Nor does a worker whose shard is empty show what the others will need.
        hung_bytes += (pool.loader.shards or ()).count(0) * (loader.worker_bytes - loader.scratch_bytes)
    return allowance_bytes + pool.blind_leaks * loader.cost.leak_bytes + hung_bytes


def persistence(pool, had_workers):
    """The last batch of an epoch costs no workers that the plan, as the user is shown it, keeps."""
    if had_workers and pool.plan and pool.plan.persistent_workers and not pool.state.tasks.pending:
        assert pool.state.workers.active, "persistent workers were stopped against the plan"


def progress(pool, waited_seconds):
    assert waited_seconds < _LONGEST_WAIT_SECONDS, "no progress: the loop would wait for ever"


def batch(pool, delivery, schedule):
    """It is the next of those drawn, made from the state in which the loop last saw its lane."""
    loader, job, result = pool.loader, delivery.job, delivery.result
    lane = schedule.lanes[job.lane]
    assert job.position in schedule.pending, "a batch came twice"
    earlier = [draw for draw in schedule.pending.values() if draw.position < job.position]
    if not lane.ended:
        assert not any(loader.in_order or draw.lane == job.lane for draw in earlier), "a batch came out of order"
    if result is None:
        assert loader.shards and lane.delivered.made_in_epoch == loader.shards[job.lane], "a shard ended early"
        return
    assert result.job == job
    if loader.workers != "auto":
        assert result.made_from == lane.delivered, "a batch was made from the wrong state"
        assert delivery.state_after.made == lane.delivered.made + 1, "a lane's state is not the one after its batch"
    fault, machine = loader.faults.get(job.position), pool.machine
    lasts = fault and fault.times == ALWAYS
    if result.error:
        is_due = fault and (fault.kind == "raise" or (fault.kind == "allocation" and (lasts or loader.exact)))
        assert is_due, f"the loop got {result.error} for a batch that could be made"
    innocent = result.replaced - ({fault.sample} if lasts or (fault and fault.kind == "raise") else set())
    innocent -= {0} if job.position in loader.jump_at else set()
    assert not innocent or _is_harassed(machine), "a sound sample was replaced"


def error(dataset, raised):
    """Only the scenario can warrant an error."""
    loader, machine, text = dataset.loader, dataset.machine, str(raised)
    kinds = {fault.kind for fault in loader.faults.values()}
    lasting = {fault.kind for fault in loader.faults.values() if fault.times == ALWAYS}
    if isinstance(raised, MemoryLimitError):
        is_warranted = _lacks_memory(loader, machine.scenario)
    elif isinstance(raised, SampleTimeoutError):
        is_warranted = "hang" in lasting or _is_harassed(machine)
    elif "timed out" in text:
        is_warranted = kinds & {"hang", "stop"} or loader.holds_lock_at_fork or "stop" in loader.failed_starts.values()
    elif "cannot start" in text:
        is_short = machine.scenario.descriptors < 100 or machine.injected["OOM kill"]
        is_warranted = not loader.may_share and (is_short or "refused" in loader.failed_starts.values())
    elif loader.exact:
        is_warranted = kinds & {"kill", "crash"} or machine.injected["OOM kill"]
    else:
        is_warranted = ("crash" in lasting and not loader.replaces_samples) or _runs_out(loader, machine)
    assert is_warranted, f"an error that nothing warrants: {raised!r}"


def _is_harassed(machine):
    """Several blows from outside may all land on one sample."""
    blows = sum(machine.injected[kind] for kind in ("stop", "pause", "hang", "sleep", "OOM kill"))
    return blows > 1 or machine.scenario.slowness > 10


def _runs_out(loader, machine):
    """Workers that cannot be merged or cured may leave no room, for their own loader or for the other."""
    scenario = machine.scenario
    is_rigid = not all(each.may_share for each in (scenario.train, scenario.validation) if each)
    return machine.injected["OOM kill"] and is_rigid and (scenario.validation or _lacks_memory(loader, scenario))


def _lacks_memory(loader, scenario):
    need_bytes = loader.least_bytes + sum(loader.jump)
    if loader.may_share:
        return loader.budget_bytes and need_bytes > loader.budget_bytes
    leak_bytes = loader.cost.leak_bytes + loader.jump.leak_bytes
    is_cured = loader.can_seek and not loader.exact
    batches = loader.lanes if is_cured else scenario.epochs * (sum(loader.shards or ()) or loader.batches)
    need_bytes += (loader.lanes - 1) * loader.worker_bytes + batches * leak_bytes + TEMPLATE_BYTES
    room_bytes = scenario.free_bytes - max(scenario.neighbour.values(), default=0)
    is_crowded = scenario.validation and room_bytes < 60 * 1024 * MIB
    return is_crowded or need_bytes > min(loader.budget_bytes or room_bytes, 0.8 * room_bytes)
