"""The pure parts, against made-up machines."""

from dataclasses import replace

import pytest

from memsafe._base.text import GIB, MIB
from memsafe._system import Limit, ProcessUsage, Snapshot
from memsafe._tools.recommend.search import Search, make_ladder
from memsafe._tools.recommend.trial import Reading, steady_seconds
from memsafe._tools.shared.loader_memory import Allowance, MemoryModel, Observed
from memsafe._tools.shared.sample_costs import SampleCosts

COSTS = SampleCosts(10, 100_000, MIB, 10 * MIB, 0.0, 0.001, 0.0, 10 * MIB, 0.0, None, False, False)
WAITING = replace(COSTS, waiting_seconds=0.02)
MODEL = MemoryModel(COSTS, ProcessUsage(10 * MIB, GIB), pin_memory=False)


def search(costs, cpus, *, step_seconds=None, start_seconds=0.0, transfer_seconds=0.0, slowed_runs=()):
    found = Search(costs, cpus, step_seconds, make_ladder(costs, cpus, False), start_seconds)
    runs = 0
    while (workers := found.next_workers()) is not None:
        seconds = costs.seconds
        if workers:
            seconds = max(seconds / workers, costs.cpu_seconds / cpus) + transfer_seconds
        seconds *= 1.5 if runs in slowed_runs else 1
        reading = Reading(found.launch_seconds(workers), seconds)
        found.readings.setdefault(workers, []).append(reading)
        runs += 1
    return found


@pytest.mark.parametrize(
    ("costs", "cpus", "options", "best"),
    [
        (COSTS, 1, {}, 0),
        (COSTS, 6, {}, 6),
        (COSTS, 48, {}, 48),
        (COSTS, 8, {"transfer_seconds": 0.005}, 0),
        (COSTS, 16, {"step_seconds": 0.004}, 4),
        (COSTS, 16, {"step_seconds": 1.0}, 0),
        (WAITING, 2, {}, 64),
        (replace(COSTS, epoch_samples=500), 8, {"start_seconds": 3.0}, 0),
        (replace(COSTS, epoch_samples=30), 8, {}, 2),
    ],
)
def test_the_fewest_workers_that_are_fastest_win(costs, cpus, options, best):
    assert search(costs, cpus, **options).best() == best


@pytest.mark.parametrize("run", range(6))
def test_one_disturbed_run_does_not_change_the_answer(run):
    assert search(COSTS, 4, slowed_runs={run}).best() == 4


@pytest.mark.parametrize(("step_seconds", "first"), [(None, 16), (0.1, 2), (60.0, 0)])
def test_for_data_that_waits_workers_are_tried_first_unless_the_step_hides_the_wait(step_seconds, first):
    assert next(iter(search(WAITING, 2, step_seconds=step_seconds).readings)) == first


def test_workers_that_start_slower_than_the_epoch_are_not_tried():
    assert list(search(replace(COSTS, epoch_samples=500), 8, start_seconds=3.0).readings) == [0]


def test_the_pace_ignores_the_start_the_prefetched_batches_and_part_of_a_burst():
    arrivals = [5.0] * 8 + [6.0] * 4 + [7.0] * 4 + [8.0]
    assert steady_seconds(arrivals, 4, 2) == 0.25


def test_the_need_is_the_workers_and_a_full_queue():
    reading = Observed(5 * MIB, ProcessUsage(30 * MIB, GIB))
    assert MODEL.need(4, 2, [reading]).total_bytes == (5 + 4 * 30 + 9 * 10) * MIB
    assert replace(MODEL, pin_memory=True).need(4, 2, [reading]).total_bytes == (5 + 4 * 30 + 9 * 26) * MIB


def test_copy_on_write_ends_at_the_parents_size_and_costs_nothing_without_workers():
    model = replace(MODEL, costs=replace(COSTS, growth_bytes_per_sample=MIB, growth_cap_bytes=GIB))
    assert model.need(2, 2, []).total_bytes - MODEL.need(2, 2, []).total_bytes == 2 * GIB
    assert model.need(0, 2, []) == MODEL.need(0, 2, [])


@pytest.mark.parametrize(
    ("machine", "remedy"),
    [
        ({"limits": (Limit("cgroup", GIB, 200 * MIB),)}, "container"),
        ({"limits": (Limit("commit", 8 * GIB, 4 * GIB),)}, "page file|commit"),
        ({"shm_free_bytes": 64 * MIB}, "/dev/shm"),
        ({"local_ranks": 8}, "RAM"),
    ],
)
def test_each_limit_rules_out_what_would_not_fit(machine, remedy):
    roomy = Snapshot(limits=(Limit("ram", GIB, GIB),))
    assert Allowance(roomy, None).shortage(MODEL.need(4, 2, [])) is None
    room = Allowance(replace(roomy, **machine), None)
    assert any(word in room.shortage(MODEL.need(4, 2, [])).remedy for word in remedy.split("|"))
    assert room.shortage(MODEL.need(0, 2, [])) is None
