"""What the core does about a worker that does not reply."""

import itertools
from dataclasses import replace

import pytest

from memsafe._base.text import GIB
from memsafe._core import commands, events
from memsafe._core.estimate import NOTHING, UsageEstimate
from memsafe._core.events import Activity
from memsafe._core.machine import step
from memsafe._core.model import PoolConfig, Request
from memsafe._core.state import GRACE_SECONDS, PoolState
from memsafe._core.workers import TRIMMING
from memsafe._lanes.jobs import EpochInfo, Job
from memsafe._lanes.state import LaneState
from memsafe._system.limits import Limit

TICK_SECONDS = 0.02
READING = events.Limits(limits=(Limit("ram", 64 * GIB, 64 * GIB),), descriptors=1000)
CONFIG = PoolConfig(
    request=Request(1, 2, False, False),
    lanes=1,
    stall_seconds=10,
    cpus=1,
    ram_bytes=64 * GIB,
    parent=NOTHING,
    new_worker=NOTHING,
)
HUNG = Activity(pid=7, sample=1, samples=1, stack="  in __getitem__\n")


def hung(seconds):
    return HUNG


def hung_outside_a_sample(seconds):
    return replace(HUNG, sample=None, samples=0)


def hung_in_a_read_of_four_samples(seconds):
    return replace(HUNG, samples=4)


def slow(seconds):
    return replace(HUNG, progress=int(seconds))


def deadlocked(seconds):
    return replace(HUNG, lock_waits="the same")


def waking_on_locks(seconds):
    return replace(HUNG, lock_waits=seconds)


def locked_for_a_moment(seconds):
    return deadlocked(seconds) if 2 < seconds < 2.9 else HUNG


class Stalled:
    """A pool whose one worker has the first batch, and is seen to do what `behaviour` says at each time."""

    def __init__(self, behaviour, **options):
        self.state = PoolState(replace(CONFIG, **options), UsageEstimate(), None, READING)
        self.behaviour, self.seconds, self.suspended_seconds, self.actions = behaviour, 0.0, 0.0, []
        job = Job(0, 0, [40, 41, 42, 43], EpochInfo(1, 0, None, iterable=False, batched=True))
        self.tell(
            events.EpochStarted(now=self.now, lane_states=[LaneState()]), events.Drawn(job), events.Tick(self.now)
        )
        self.tell(events.Ready(worker=1, report=None, start_seconds=0))

    @property
    def now(self):
        return 1000 + self.seconds + self.suspended_seconds

    def tell(self, *happened):
        for command in itertools.chain.from_iterable(step(self.state, event) for event in happened):
            if type(command) is commands.ReadLimits:
                self.tell(READING, events.Tick(self.now))
            elif type(command) is commands.Probe:
                activity = self.behaviour(self.seconds)
                activity = activity if command.locks_of else replace(activity, lock_waits=None)
                self.tell(events.Probed({1: activity}), events.Tick(self.now))
            elif type(command) in (commands.Warn, commands.Kill, commands.Raise):
                self.actions.append((self.seconds, command))

    def ask(self):
        self.tell(events.Wanted(self.now))
        return self

    def run(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.seconds += TICK_SECONDS
            self.tell(events.Tick(self.now))
        return self.actions


TABLE = {
    # What the worker does, the options, the core's first action, and the seconds between which that comes.
    "a hang warns": (hung, {}, commands.Warn, 10, 11),
    "a slow batch warns": (slow, {}, commands.Warn, 10, 11),
    "threads that wake prove nothing": (waking_on_locks, {}, commands.Warn, 10, 11),
    "a short wait for a lock proves nothing": (locked_for_a_moment, {}, commands.Warn, 10, 11),
    "a deadlock raises": (deadlocked, {}, commands.Raise, 2, 3.5),
    "a deadlock raises, whatever the stall time": (deadlocked, {"stall_seconds": 3600}, commands.Raise, 2, 3.5),
    "timeout raises, with no warning": (hung, {"timeout_seconds": 12}, commands.Raise, 12, 12.1),
    "sample_timeout kills": (hung, {"sample_timeout_seconds": 2}, commands.Kill, 2, 3),
    "it is for each sample": (slow, {"sample_timeout_seconds": 2}, commands.Warn, 10, 11),
    "it adds up in __getitems__": (hung_in_a_read_of_four_samples, {"sample_timeout_seconds": 2}, commands.Kill, 8, 9),
    "it is only for samples": (hung_outside_a_sample, {"sample_timeout_seconds": 2}, commands.Warn, 10, 11),
    "it ends a deadlock early": (deadlocked, {"sample_timeout_seconds": 100}, commands.Kill, 2, 3.5),
    "it waits for the proof of a deadlock": (deadlocked, {"sample_timeout_seconds": 0.2}, commands.Kill, 1, 1.5),
    "but not for ever": (waking_on_locks, {"sample_timeout_seconds": 2}, commands.Kill, 2, 5),
}


@pytest.mark.parametrize("suspended_seconds", [0, 3600])
@pytest.mark.parametrize(("behaviour", "options", "kind", "earliest", "latest"), TABLE.values(), ids=TABLE)
def test_the_first_action_and_its_time(behaviour, options, kind, earliest, latest, suspended_seconds):
    pool = Stalled(behaviour, **options).ask()
    pool.run(0.1)
    pool.suspended_seconds = suspended_seconds
    seconds, command = pool.run(latest)[0]
    assert type(command) is kind and earliest - TICK_SECONDS <= seconds <= latest


def test_a_hang_gets_one_warning_with_the_index_the_stack_and_the_option():
    ((_, warning),) = Stalled(hung).ask().run(100)
    assert all(part in warning.text for part in ("pid 7", "index 41", "in __getitem__", "`sample_timeout`"))


@pytest.mark.parametrize(("forks", "fix"), [(True, 'multiprocessing_context="spawn"'), (False, "releases each lock")])
def test_a_deadlock_is_reported_with_the_index_the_stack_and_the_fix(forks, fix):
    ((_, raised),) = Stalled(deadlocked, forks=forks).ask().run(5)
    assert all(part in str(raised.error) for part in ("index 41", "in __getitem__", fix)) and not raised.is_timeout


def test_a_deadlock_is_no_error_until_the_loop_waits_for_its_batch():
    pool = Stalled(deadlocked)
    assert not pool.run(5) and not pool.state.failure
    assert [type(command) for _, command in pool.ask().run(1)] == [commands.Raise]


@pytest.mark.parametrize(("may_replace", "kind"), [(True, commands.Kill), (False, commands.Warn)])
def test_a_worker_that_hangs_while_it_trims_its_heap_is_not_waited_for_in_silence(may_replace, kind):
    pool = Stalled(hung_outside_a_sample, sample_timeout_seconds=2, may_replace=may_replace)
    pool.tell(events.Finished(worker=1, task=0, outcome=events.Outcome.OK, result=object()))
    pool.state.workers.all[1].state = TRIMMING
    assert type(pool.run(11)[0][1]) is kind


def test_an_interrupted_loop_is_not_timed_out():
    pool = Stalled(hung, timeout_seconds=2).ask()
    pool.tell(events.Interrupted())
    assert not pool.run(5)


@pytest.mark.parametrize("suspended_seconds", [0, 3600])
def test_a_worker_that_does_not_stop_is_killed_after_its_grace(suspended_seconds):
    pool = Stalled(hung)
    pool.state.stop_worker(pool.state.workers.all[1])
    pool.suspended_seconds = suspended_seconds
    ((seconds, command),) = pool.run(2 * GRACE_SECONDS)
    assert command == commands.Kill(1) and seconds == pytest.approx(GRACE_SECONDS, abs=2 * TICK_SECONDS)
