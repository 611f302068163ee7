"""What must be true at every step of a simulated run."""

from types import SimpleNamespace

from memsafe._base.errors import MemoryLimitError, SampleTimeoutError
from memsafe._base.text import MIB
from memsafe._core import commands
from memsafe._core.stalls import PROBE_SECONDS
from memsafe._core.state import GRACE_SECONDS
from memsafe._core.tasks import QUEUED, RUNNING
from memsafe._core.workers import STOPPING
from memsafe._executors.base import Executor
from tests.simulation.executor import TEMPLATE_BYTES
from tests.simulation.scenario import ALWAYS, AMPLE_BYTES

BUDGET_TOLERANCE = 1.05
_ENDLESS_STEPS = 500
_PATIENCE_SECONDS, _LONGEST_DEADLOCK_SECONDS, _LONGEST_WAIT_SECONDS = 2, 15, 70
_PROTOCOL = [name for name in vars(Executor) if not name.startswith("_")]
_HANGS = {"hang", "livelock"}


class PoolChecks:
    """Watches one pool from both sides of its driver: the steps of its core, and the calls to its executor."""

    def __init__(self, loop, executor):
        self.loop, self.loader, self.machine, self.executor = loop, loop.loader, loop.machine, executor
        self.state = None
        self._most_processes = self._blind_leaks = self._steps_since_poll = 0
        executor.on_allocation = self._on_allocation

    def checked_executor(self):
        """Return what the driver is given. It has the methods of `Executor`, and nothing else."""
        methods = {name: getattr(self.executor, name) for name in _PROTOCOL}
        return SimpleNamespace(**methods | {"poll": self._poll, "stop": self._stop})

    def after_step(self, emitted):
        self._steps_since_poll += 1
        assert self._steps_since_poll < _ENDLESS_STEPS, "the core and the driver answer each other without end"
        for command in emitted:
            if type(command) in (commands.Deliver, commands.Raise, commands.LoadInCaller):
                assert self.loop.is_waiting, "the loop was given an answer that it had not asked for"
        self._tables()

    def persistence(self, had_workers):
        """The last batch of an epoch costs no workers that the plan, as the user is shown it, keeps."""
        if had_workers and self.loop.reporter.plan.persistent_workers and not self.state.tasks.pending:
            assert self.state.workers.active, "persistent workers were stopped against the plan"

    def worker_init(self):
        """Unless something is short, `worker_init_fn` runs for every lane, even one that gets no batch."""
        loader, lanes = self.loader, self.executor.initialized_lanes
        if loader.worker_init and _is_undisturbed(loader, self.machine.scenario) and not self.loop.tuner:
            assert len(lanes) == loader.lanes, "worker_init_fn did not run in every worker"

    def may_give_up(self, waited_seconds):
        """Return whether the loop has been warned of a hang that no option ends. Any other wait must end."""
        if waited_seconds < _PATIENCE_SECONDS:
            return False
        loader, workers = self.loader, [each for each in self.executor.workers.values() if not each.is_leaving]
        stuck = [each for each in workers if each.is_hung or each.is_stopped]
        is_endless = not loader.timeout_seconds and any(
            not (loader.sample_timeout_seconds and each.samples) for each in stuck
        )
        if not is_endless and any(each.is_deadlocked for each in workers):
            assert waited_seconds < _LONGEST_DEADLOCK_SECONDS, "a deadlock was not reported within seconds"
        assert waited_seconds < _LONGEST_WAIT_SECONDS, "no progress: the loop would wait for ever"
        return is_endless and bool(self.loop.stall_warnings)

    def _poll(self, timeout_seconds, *, in_loop_thread):
        self._steps_since_poll = 0
        self._results_and_buffers()
        return self.executor.poll(timeout_seconds, in_loop_thread=in_loop_thread)

    def _stop(self, worker, *, kill):
        found, now = self.executor.workers.get(worker), self.machine.time
        if kill and found and found.is_alive:
            # The core cannot tell how much of the gap between two ticks the job spent suspended.
            now += PROBE_SECONDS * self.machine.injected["suspension"]
            timeout_seconds = self.loader.sample_timeout_seconds
            is_overdue = timeout_seconds and (found.is_deadlocked or now - found.progress_at >= timeout_seconds)
            had_grace = found.is_leaving and now - found.told_to_go_at >= 0.98 * GRACE_SECONDS
            assert is_overdue or had_grace, "a worker was killed before sample_timeout or its grace had passed"
        self.executor.stop(worker, kill=kill)

    def _tables(self):
        """Each index agrees with the table that it is derived from."""
        tasks, workers = self.state.tasks, self.state.workers
        queued = [task for task in tasks.pending if task.state is QUEUED]
        running = [task for task in tasks.pending if task.state is RUNNING]
        assert queued == list(tasks.queued), "the queue is not the queued tasks, oldest first"
        assert set(running) == {task for each in tasks.attempts.values() for task in each}, "a task runs nowhere"
        counts = [0] * len(tasks.lanes)
        for task in running:
            counts[task.lane.id] += 1
        assert counts == [lane.running for lane in tasks.lanes]
        staying = [worker for worker in workers.all.values() if worker.state is not STOPPING]
        assert workers.active == staying
        assert all(attempts and workers.all[number] in staying for number, attempts in tasks.attempts.items())
        assert workers.hosts == {worker.lane: worker for worker in workers.all.values() if worker.lane is not None}

    def _results_and_buffers(self):
        """Once the core has heard all that there is to hear, every buffer is idle, lent, or holds a result."""
        executor, tasks = self.executor, self.state.tasks
        kept = {task.result for task in tasks.pending if task.result}
        assert kept == executor.results, "a result was neither kept, delivered nor discarded"
        used = len(executor.idle_buffers) + sum([result.buffer is not None for result in kept])
        for number, worker in executor.workers.items():
            used += len(worker.lent)
            assert number in self.state.workers.all, "the core has forgotten a process"
            if worker.lent and not worker.is_leaving:
                assert {task.id for task in tasks.attempts.get(number, ())} >= {*worker.lent}, "a lent buffer is lost"
        assert used == len(executor.buffers), "a buffer is lost"

    def _on_allocation(self):
        loader, loop = self.loader, self.loop
        if loader.budget_bytes:
            held_bytes = self.executor.held_bytes
            loop.peak_bytes = max(loop.peak_bytes, held_bytes)
            # One worker and one batch must be seen before they can be refused.
            limit_bytes = max(loader.budget_bytes, loader.least_bytes + TEMPLATE_BYTES)
            share = (held_bytes - self._unforeseeable_bytes()) / limit_bytes
            loop.peak_share = max(loop.peak_share, share)
            assert share <= BUDGET_TOLERANCE, f"over budget: {share:.0%} of {limit_bytes / MIB:.0f} MiB"
        self.machine.enforce_limit()

    def _unforeseeable_bytes(self):
        """Return what nothing could foretell. docs/memory.md states the same cases."""
        loader, state, workers = self.loader, self.state, self.executor.workers.values()
        self._most_processes = max(self._most_processes, len(workers))
        jump_bytes = sum(loader.jump) + (loader.cost.batch_bytes if loader.jump.batch_bytes else 0)
        size_bytes = self._most_processes * jump_bytes if self.loop.dataset.has_met_jump else 0
        # What a first batch leaves behind may be a buffer or a leak, and only a second in the same process tells.
        if not state.estimate.knows_growth:
            kept_bytes = 0 if loader.may_share else (loader.lanes - 1) * loader.worker_bytes
            test_bytes = kept_bytes + loader.least_bytes + loader.cost.leak_bytes + loader.cost.batch_bytes
            is_cramped = loader.budget_bytes < 1.1 * test_bytes
            has_few_batches = min(loader.shards or [loader.batches // loader.lanes]) < 2
            is_stalled = any(worker.is_stalled for worker in workers)
            self._blind_leaks = max(self._blind_leaks, is_cramped or has_few_batches, is_stalled * len(workers))
        elif self.executor.held_bytes <= loader.budget_bytes and len(state.tasks.attempts) <= 1:
            self._blind_leaks = 0
        if not state.estimate.measured:  # A worker whose shard is empty does not show what the others will need.
            size_bytes += (loader.shards or ()).count(0) * (loader.worker_bytes - loader.scratch_bytes)
        return size_bytes + self._blind_leaks * loader.cost.leak_bytes


def batch(loop, delivery, schedule):
    """It is the next of those drawn, made from the state in which the loop last saw its lane."""
    loader, job, result = loop.loader, delivery.job, delivery.result
    lane = schedule.lanes[job.lane]
    assert job.position in schedule.pending, "a batch came twice"
    earlier = [draw for draw in schedule.pending.values() if draw.position < job.position]
    if not lane.ended:
        assert not any(loader.in_order or draw.lane == job.lane for draw in earlier), "a batch came out of order"
    if result is None:
        assert loader.shards and lane.delivered.made_in_epoch == loader.shards[job.lane], "a shard ended early"
        return
    assert result.job == job and (delivery.error if result.error else delivery.batch.job == job)
    if loader.workers != "auto":
        assert result.made_from == lane.delivered, "a batch was made from the wrong state"
        assert delivery.state_after.made == lane.delivered.made + 1, "a lane's state is not the one after its batch"
    fault, machine = loader.faults.get(job.position), loop.machine
    lasts = fault and fault.times == ALWAYS
    if result.error:
        is_due = fault and (fault.kind == "raise" or (fault.kind == "allocation" and (lasts or loader.exact)))
        assert is_due, f"the loop got {result.error} for a batch that could be made"
    innocent = result.replaced - ({fault.sample} if lasts or (fault and fault.kind == "raise") else set())
    innocent -= {0} if job.position in loader.jump_at else set()
    assert not innocent or _is_harassed(machine), "a sound sample was replaced"


def load_in_caller(loop, answer):
    """The caller takes over only if no worker can start, or if "auto" has seen that the dataset allows it."""
    if answer.for_whole_epoch:
        assert loop.loader.may_share and _may_fail_to_start(loop), "the caller took over though workers could start"
    else:
        assert loop.tuner and loop.loader.suits_caller and not loop.needs_worker, "the caller may not read this dataset"


def nothing_to_report(loop):
    """If nothing is short and nothing fails, no worker is replaced, whatever signals and suspensions there are."""
    scenario = loop.machine.scenario
    # A batch that fails twice for want of memory makes other loaders stop their idle workers.
    is_asked = loop.machine.injected["kill"] + loop.machine.injected["allocation"] > 1 and not loop.loader.is_remote
    if _is_undisturbed(loop.loader, scenario) and scenario.slowness < 10 and not is_asked:
        assert not loop.reporter.restarts, "an undisturbed run lost a worker"
        assert not loop.warnings, f"an undisturbed run gave a warning: {loop.warnings[0]}"


def error(loop, raised):
    """Only the scenario can warrant an error."""
    loader, machine, text = loop.loader, loop.machine, str(raised)
    kinds = {fault.kind for fault in loader.faults.values()}
    lasting = {fault.kind for fault in loader.faults.values() if fault.times == ALWAYS or loader.exact}
    if isinstance(raised, MemoryLimitError):
        is_warranted = not loader.is_remote and _lacks_memory(loader, machine.scenario)
    elif isinstance(raised, SampleTimeoutError):
        is_warranted = lasting & {*_HANGS, "stop"} or _is_harassed(machine)
    elif "is deadlocked" in text:
        is_retried = loader.sample_timeout_seconds and "deadlock" not in lasting and not _is_harassed(machine)
        is_warranted = loader.holds_lock_at_fork or ("deadlock" in kinds and not is_retried)
    elif "timed out" in text:
        is_warranted = kinds & {*_HANGS, "stop"} or "stop" in loader.failed_starts.values()
    elif "cannot start" in text:
        is_warranted = not loader.may_share and _may_fail_to_start(loop)
    elif loader.exact:
        is_warranted = kinds & {"kill", "crash"} or machine.injected["OOM kill"]
    else:
        is_warranted = ("crash" in lasting and not loader.replaces_samples) or _runs_out(loader, machine)
    assert is_warranted, f"an error that nothing warrants: {raised!r}"


def _is_undisturbed(loader, scenario):
    has_trouble = loader.faults or loader.failed_starts or loader.holds_lock_at_fork
    return scenario.is_ample and not has_trouble and (loader.is_remote or not loader.budget_bytes)


def _may_fail_to_start(loop):
    is_short = loop.machine.scenario.descriptors < 100 or loop.machine.injected["OOM kill"]
    return is_short or "refused" in loop.loader.failed_starts.values()


def _is_harassed(machine):
    """Several blows from outside may all land on one sample."""
    blows = sum(machine.injected[kind] for kind in ("stop", "pause", *_HANGS, "deadlock", "sleep", "OOM kill"))
    return blows > 1 or machine.scenario.slowness > 10


def _runs_out(loader, machine):
    """Workers that cannot be merged or cured may leave no memory, for their own loader or for the other."""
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
    free_bytes = scenario.free_bytes - max(scenario.neighbour.values(), default=0)
    is_crowded = scenario.validation and free_bytes < AMPLE_BYTES
    return is_crowded or need_bytes > min(loader.budget_bytes or free_bytes, 0.8 * free_bytes)
