"""What every executor must do. Another joins by adding a rig to `RIGS`.

The rig for Ray takes part when `tests/integrations/programs/on_ray.py` runs this file on its cluster.
"""

import functools
import multiprocessing
import os
import sys
import time
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

from memsafe._base.text import GIB, MIB
from memsafe._core.commands import Probe, Start, Submit
from memsafe._core.estimate import NOTHING
from memsafe._core.events import CannotStart, Died, Exit, Finished, Measured, Outcome, Ready
from memsafe._executors.local.executor import LocalExecutor
from memsafe._lanes.jobs import EpochInfo, Job
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import LaneState
from tests.datasets import first_time
from tests.oracle import HAS_FORK
from tests.simulation import workers
from tests.simulation.executor import FakeExecutor, RemoteExecutor
from tests.simulation.loop import read_config
from tests.simulation.machine import FakeMachine
from tests.simulation.real_dataset import RealDataset
from tests.simulation.scenario import ALWAYS, SAMPLES_PER_BATCH, Cost, Fault, Loader, Scenario

EPOCH = EpochInfo(1, 0, None, iterable=False, batched=True)
LONG_SECONDS = 100
"""No wait should come near this, even on a busy machine."""
HANG, SLEEP, RAISE, CRASH = (Fault(kind, ALWAYS, sample=2) for kind in ("hang", "sleep", "raise", "crash"))


class Rig:
    """An executor whose dataset does what a `Loader` describes.

    A subclass sets `executor`, `lane_state` and `now`, and defines `position_of` and `has_run_init`.
    """

    is_local = has_buffers = True

    def __init__(self):
        self.events, self.have_state = [], set()

    def submit(self, position, worker=1, **limits):
        indices = [*range(position * SAMPLES_PER_BATCH, (position + 1) * SAMPLES_PER_BATCH)]
        limits = {"ceiling_bytes": 100 * GIB, "batch_bytes": GIB} | limits
        job = Job(position, 0, indices, EPOCH)
        state = None if worker in self.have_state else self.lane_state
        self.have_state.add(worker)
        self.executor.submit(Submit(worker=worker, task=position, job=job, lane=0, state=state, **limits))

    def wait_until(self, condition):
        deadline = self.now() + LONG_SECONDS
        while not (found := condition()):
            assert self.now() < deadline, self.events
            self.events += self.executor.poll(0.01, in_loop_thread=True)
        return found

    def take(self, kind):
        """Wait for the next event of a kind."""
        event = self.wait_until(lambda: next((each for each in self.events if type(each) is kind), None))
        self.events.remove(event)
        return event

    def activity(self, **details):
        return self.executor.probe(Probe(workers=[1], **details)).activities.get(1)

    def wait_for_fault(self):
        """Return the worker's activity once it has come to the sample at which the faults above strike."""
        return self.wait_until(lambda: (found := self.activity()) and found.sample == 2 and found)

    def let_time_pass(self):
        """Have a second worker start, make a batch and go. What was due from the first has come by then."""
        self.executor.start(Start(worker=99))
        self.submit(9, worker=99)
        self.wait_until(lambda: any(type(each) is Finished and each.worker == 99 for each in self.events))
        self.executor.stop(99, kill=False)
        self.wait_until(lambda: any(type(each) is Died and each.worker == 99 for each in self.events))
        self.events = [each for each in self.events if getattr(each, "worker", 99) != 99]

    def close(self, grace_seconds=0):
        executor, self.executor = self.executor, None
        if executor:
            executor.close(grace_seconds)


class LocalRig(Rig):
    lane_state, now = LaneState(), staticmethod(time.monotonic)

    def __init__(self, loader, folder, start_method="fork" if HAS_FORK else "spawn"):
        super().__init__()
        self._folder, self._context = folder, multiprocessing.get_context(start_method)
        self._trouble, loader.forks = loader.failed_starts.get(0), start_method == "fork"
        init = functools.partial(first_time, folder) if loader.worker_init else None
        stock = DataLoader(RealDataset(loader, folder), SAMPLES_PER_BATCH, num_workers=2, worker_init_fn=init)
        context = SimpleNamespace(Process=self._troubled_process) if self._trouble else self._context
        spec = WorkerSpec.of(stock, 0)
        self.executor = LocalExecutor(lambda: spec, context, read_config(loader, Scenario(train=loader)))

    def position_of(self, batch):
        return int(batch[0, 0]) // SAMPLES_PER_BATCH

    def has_run_init(self, lane):
        return (self._folder / str(lane)).exists()

    def _troubled_process(self, **arguments):
        if self._trouble == "refused":
            raise OSError("refused")
        return self._context.Process(target=os._exit, args=(3,))


class ExitsWhenLoaded:
    def __reduce__(self):
        return os._exit, (3,)


class RayRig(LocalRig):
    is_local = False

    def __init__(self, loader, folder):
        from memsafe._executors.ray.executor import RayExecutor

        Rig.__init__(self)
        self._folder, trouble, loader.forks = folder, loader.failed_starts.get(0), False
        init = functools.partial(first_time, folder) if loader.worker_init else None
        stock = DataLoader(RealDataset(loader, folder), SAMPLES_PER_BATCH, num_workers=2, worker_init_fn=init)
        stock.dataset.trouble = ExitsWhenLoaded() if trouble == "kill" else None
        options = {"label_selector": {"no-node-has": "this"}} if trouble == "refused" else {}
        config = read_config(loader, Scenario(train=loader))
        self.executor = RayExecutor(WorkerSpec.of(stock, 0), config, options, is_first=False)
        self.executor.placement_seconds = 0.1 if options else LONG_SECONDS


class FakeRig(Rig):
    executor_class, lane_state = FakeExecutor, workers.LaneState(0, can_seek=True)

    def __init__(self, loader, folder):
        super().__init__()
        loader.forks, machine = self.is_local, FakeMachine(Scenario(train=loader), seed=0)
        self.executor, self.now = self.executor_class(machine, workers.Dataset(machine, loader)), machine.now

    def position_of(self, batch):
        return batch.job.position

    def has_run_init(self, lane):
        return lane in self.executor.initialized_lanes


class RemoteRig(FakeRig):
    executor_class, is_local, has_buffers = RemoteExecutor, False, False


RIGS = {"local": LocalRig, "fake": FakeRig, "fake remote": RemoteRig}
if "ray" in sys.modules and sys.modules["ray"].is_initialized():
    RIGS["ray"] = RayRig
with_buffers = pytest.mark.parametrize("start", [name for name in RIGS if RIGS[name].has_buffers], indirect=True)
local_only = pytest.mark.parametrize("start", {name: rig for name, rig in RIGS.items() if rig.is_local}, indirect=True)


@pytest.fixture(params=RIGS)
def start(request, tmp_path):
    """Return a function that builds a rig and starts worker 1."""
    rigs, make_rig = [], RIGS.get(request.param, request.param)

    def start(init_lane=None, **options):
        rigs.append(rig := make_rig(Loader(cost=Cost(MIB), **options), tmp_path))
        rig.executor.start(Start(worker=1, init_lane=init_lane))
        return rig

    yield start
    for rig in rigs:
        rig.close()


@pytest.mark.parametrize(
    "start", [*RIGS, pytest.param(functools.partial(LocalRig, start_method="spawn"), id="spawn")], indirect=True
)
def test_a_worker_takes_requests_at_once_answers_in_order_trims_and_stops(start):
    rig = start()
    for position in (3, 1, 2):
        rig.submit(position)
    assert rig.take(Ready).worker == 1
    replies = [rig.take(Finished) for _ in range(3)]
    assert [(reply.worker, reply.task, reply.outcome) for reply in replies] == [(1, n, Outcome.OK) for n in (3, 1, 2)]
    assert [rig.position_of(reply.result.open()) for reply in replies] == [3, 1, 2]
    rig.executor.trim(1)
    assert rig.take(Measured).report.batches == 3
    rig.executor.stop(1, kill=False)
    assert rig.take(Died).worker == 1


@pytest.mark.parametrize(("trouble", "answer"), [("refused", CannotStart), ("kill", Died)])
def test_a_start_that_fails_is_answered(start, trouble, answer):
    rig = start(failed_starts={0: trouble})
    rig.submit(0)
    assert rig.take(answer).worker == 1 and not rig.events


def test_worker_init_fn_runs_with_no_request(start):
    rig = start(init_lane=1, worker_init="plain")
    rig.wait_until(lambda: rig.has_run_init(1))
    assert not rig.has_run_init(0)


def test_an_error_is_raised_when_its_result_is_opened_and_the_worker_goes_on(start):
    rig = start(faults={0: RAISE})
    rig.submit(0)
    rig.submit(1)
    failed, made = rig.take(Finished), rig.take(Finished)
    assert (failed.outcome, made.outcome) == (Outcome.RAISED, Outcome.OK)
    with pytest.raises(ValueError, match="RAISED"):
        failed.result.open()


def test_a_death_follows_the_last_reply_names_the_sample_and_is_left_to_the_core(start):
    rig = start(faults={1: CRASH})
    for position in range(3):
        rig.submit(position)
    died = rig.take(Died)
    assert (died.worker, died.how, died.sample) == (1, Exit.CRASHED, 2)
    assert [each.task for each in rig.events if type(each) is Finished] == [0]
    rig.events.clear()
    rig.let_time_pass()
    assert not rig.events and not rig.executor.processes()


def test_a_call_about_a_worker_that_has_gone_does_nothing(start):
    rig = start()
    rig.executor.stop(1, kill=True)
    rig.take(Died)
    rig.events.clear()
    rig.submit(0, buffer_bytes=MIB)
    rig.executor.cancel(1)
    rig.executor.trim(1)
    rig.executor.stop(1, kill=False)
    rig.executor.stop(1, kill=True)
    assert rig.activity() is None and rig.executor.usage(is_urgent=True).buffers == 0
    assert rig.executor.poll(0.01, in_loop_thread=True) == []


def test_no_call_waits_for_a_hung_worker_and_only_a_kill_ends_it(start):
    rig = start(faults={0: HANG})
    rig.submit(0)
    rig.wait_for_fault()
    for _ in range(3000):  # More than a socket holds.
        rig.submit(1)
    rig.executor.trim(1)
    rig.executor.cancel(1)
    rig.executor.stop(1, kill=False)
    rig.let_time_pass()
    assert not any(type(each) in (Died, Finished, Measured) for each in rig.events)
    rig.executor.stop(1, kill=True)
    assert rig.take(Died).how is Exit.KILLED


def test_a_worker_that_is_stopped_in_a_batch_ends_by_itself(start):
    rig = start(faults={0: SLEEP})
    rig.submit(0)
    rig.wait_until(lambda: any(type(each) is Finished for each in rig.events) or getattr(rig.activity(), "samples", 0))
    rig.executor.stop(1, kill=False)
    assert rig.take(Died).how is not Exit.KILLED


def test_a_ceiling_of_zero_is_answered_with_the_sizes_on_this_machine(start):
    rig = start(scratch_bytes=20 * MIB)
    rig.submit(0, ceiling_bytes=0)
    reply = rig.take(Finished)
    sizes = reply.report.usage.private_bytes, reply.size_bytes, rig.executor.usage(is_urgent=True).buffer_bytes
    assert sizes[0] >= 20 * MIB if rig.is_local else sizes[0] == 0
    assert min(sizes[1:]) >= MIB if rig.has_buffers else sizes[1:] == (0, 0)


@with_buffers
def test_a_worker_that_has_paused_drops_its_requests_until_it_is_cancelled(start):
    rig = start()
    rig.submit(0, batch_bytes=1)
    rig.submit(1)
    assert rig.take(Finished).paused
    rig.submit(2)
    rig.executor.cancel(1)
    rig.submit(3)
    assert rig.take(Finished).task == 3


def test_a_probe_shows_the_sample_and_the_stack_and_leaves_out_unknown_workers(start):
    rig = start(faults={1: HANG})
    rig.submit(0)
    rig.take(Finished)
    idle = rig.wait_until(rig.activity)
    rig.submit(1)
    busy = rig.wait_for_fault()
    assert (idle.sample, idle.samples, busy.samples) == (None, 0, 1) and busy.progress != idle.progress
    assert "__getitem__" in rig.wait_until(lambda: getattr(rig.activity(stacks_of=[1]), "stack", ""))
    found = rig.wait_until(lambda: rig.executor.probe(Probe(workers=[1, 2], locks_of=[1, 2])).activities)
    assert [*found] == [1] and found[1].lock_waits is None


def test_poll_returns_as_soon_as_there_is_an_event_and_gives_it_once(start):
    rig = start()
    started_at, events = rig.now(), []
    while not events:
        events = rig.executor.poll(2 * LONG_SECONDS, in_loop_thread=True)
    assert [*map(type, events)] == [Ready] and rig.now() - started_at < LONG_SECONDS
    assert rig.executor.poll(0, in_loop_thread=True) == []


@local_only
def test_only_the_loops_thread_forks(start):
    rig = start()
    assert rig.executor.poll(0.01, in_loop_thread=False) == [] and not rig.executor.processes()
    rig.executor.poll(0, in_loop_thread=True)
    assert len(rig.executor.processes()) == 1


@local_only
def test_a_copy_of_the_dataset_is_counted_until_it_is_dropped_and_its_workers_have_gone(start):
    rig = start()
    rig.take(Ready)
    rig.executor.keep_dataset_copy(True)
    rig.executor.start(Start(worker=2))
    rig.take(Ready)
    usage = rig.executor.usage(is_urgent=True)
    assert usage.dataset_copy.private_bytes > 0 and 1 not in usage.workers_of_copy
    rig.executor.keep_dataset_copy(False)
    rig.submit(0, worker=2)
    assert rig.take(Finished).outcome is Outcome.OK
    for worker in usage.workers_of_copy:
        rig.executor.stop(worker, kill=False)
        rig.take(Died)
    assert rig.executor.usage(is_urgent=True).dataset_copy == NOTHING


@with_buffers
def test_only_idle_buffers_are_released_and_the_loops_are_not_counted(start):
    rig = start()
    for position in range(4):
        rig.submit(position)
    opened, waiting, *unwanted = (rig.take(Finished).result for _ in range(4))
    batch, counts = opened.open(), []
    for result in unwanted:
        result.discard()
    for keep in (3, 2, 0):
        rig.executor.release_buffers(keep)
        counts.append(rig.executor.usage(is_urgent=False).buffers)
    assert counts == [4, 3, 2]
    assert (rig.position_of(batch), rig.position_of(waiting.open())) == (0, 1)


def test_the_processes_are_the_workers_on_this_machine(start):
    rig = start()
    rig.take(Ready)
    pid = rig.wait_until(rig.activity).pid
    assert [(each.pid, each.exitcode) for each in rig.executor.processes()] == [(pid, None)] * rig.is_local


@local_only
@pytest.mark.parametrize(("fault", "grace_seconds", "is_killed"), [(SLEEP, LONG_SECONDS, False), (HANG, 0.01, True)])
def test_close_kills_a_worker_only_after_its_grace(start, fault, grace_seconds, is_killed):
    rig = start(faults={0: fault})
    rig.submit(0)
    rig.wait_until(lambda: any(type(each) is Finished for each in rig.events) or getattr(rig.activity(), "samples", 0))
    if is_killed:
        rig.wait_for_fault()
    (process,) = rig.executor.processes()
    rig.close(grace_seconds)
    assert process.exitcode is not None and (process.exitcode != 0) == is_killed


def test_the_loops_batches_outlive_the_executor(start):
    """The fixture of every test checks that nothing else does."""
    rig = start()
    rig.submit(5)
    batch = rig.take(Finished).result.open()
    rig.close()
    assert rig.position_of(batch) == 5
