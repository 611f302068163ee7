import random
from dataclasses import replace

import pytest

from memsafe._base.text import GIB, MIB
from memsafe._core.estimate import expected_worker
from memsafe._core.model import Allowance, Footprint, PlannerInput, Request
from memsafe._core.planner import decide
from memsafe._system import Limit, ProcessUsage

ASKED = Request(num_workers=4, prefetch_factor=8, pin_memory=True, persistent_workers=True)
COSTS = Footprint(worker_bytes=50 * MIB, working_bytes=10 * MIB, batch_bytes=10 * MIB)


def situation(allowance_bytes, footprint=COSTS, **changes):
    allowance = Allowance(allowance_bytes, footprint, Limit("cgroup", 2 * GIB, 410 * MIB))
    return replace(PlannerInput((allowance,), 4, 4, True, 64 * GIB, 1000, 4), **changes)


@pytest.mark.parametrize(
    ("allowance_mib", "running", "prefetch_factor", "pins", "processes"),
    [
        (644, 4, 8, True, 4),
        (643, 4, 7, True, 4),
        (404, 4, 2, True, 4),
        (403, 4, 3, False, 4),
        (300, 4, 1, False, 4),
        (260, 2, 1, False, 4),
        (220, 1, 1, False, 4),
        (219, 2, 3, False, 2),
        (10, 1, 1, False, 1),
    ],
)
def test_it_gives_way_in_order(allowance_mib, running, prefetch_factor, pins, processes):
    decision = decide(ASKED, situation(allowance_mib * MIB))
    plan = decision.plan
    assert (plan.num_workers, plan.prefetch_factor, plan.pin_memory) == (running, prefetch_factor, pins)
    assert (decision.processes, plan.persistent_workers) == (processes, processes == 4)


def test_a_warning_gives_what_why_and_the_fix():
    assert decide(replace(ASKED, pin_memory=False), situation(380 * MIB)).warning == (
        "prefetching 12 batches, not 32. One batch is 10 MiB and this container has 410 MiB free of 2 GiB. "
        "For more, raise the container's memory limit."
    )


def test_few_cpus_lower_the_workers_that_run_but_merge_none_and_need_no_warning():
    decision = decide(ASKED, situation(GIB, cpus=1, useful_concurrency=1))
    assert (decision.plan.num_workers, decision.processes, decision.warning) == (1, 4, "")


def test_workers_that_may_not_restart_keep_their_processes():
    decision = decide(replace(ASKED, may_restart=False), situation(100 * MIB, replace(COSTS, grown_bytes=GIB)))
    assert (decision.processes, decision.restart, decision.fits) == (4, False, False)
    assert decision.plan.persistent_workers


def test_grown_workers_are_restarted_only_when_nothing_milder_is_enough():
    assert not decide(ASKED, situation(GIB, replace(COSTS, grown_bytes=804 * MIB))).restart
    decision = decide(ASKED, situation(GIB, replace(COSTS, grown_bytes=805 * MIB)))
    assert decision.restart and decision.processes == 4


@pytest.mark.parametrize(("batch_mib", "pins"), [(0, False), (32, True), (33, False)])
def test_with_little_ram_only_batches_known_to_be_small_are_pinned(batch_mib, pins):
    footprint = Footprint(batch_bytes=batch_mib * MIB)
    assert decide(ASKED, situation(3 * GIB, footprint, ram_bytes=4 * GIB)).plan.pin_memory == pins


def test_few_descriptors_lower_the_prefetch():
    decision = decide(ASKED, situation(GIB, max_batches=9))
    assert decision.max_in_flight == 8 and "ulimit -n" in decision.warning


def test_a_cuda_build_leaves_commit_for_fewer_spawned_workers():
    def processes(gpu_build):
        footprint = Footprint(expected_worker(False, gpu_build, ProcessUsage(0, 0)).commit_bytes)
        allowance = Allowance(5 * GIB, footprint, Limit("commit", 16 * GIB, 6 * GIB))
        return decide(ASKED, replace(situation(GIB), allowances=(allowance,))).processes

    assert (processes(False), processes(True)) == (4, 2)


@pytest.mark.parametrize("seed", range(10))
def test_a_plan_only_lowers_stays_in_its_allowance_and_gives_reasons(seed):
    rng = random.Random(seed)
    for _ in range(300):
        lanes, cpus = rng.randint(1, 40), rng.randint(1, 64)
        request = Request(lanes, rng.randint(1, 20), *(rng.random() < 0.6 for _ in range(3)))
        costs = Footprint(*(int(2 ** rng.uniform(10, 29)) for _ in range(5)))
        allowance_bytes = int(2 ** rng.uniform(20, 37))
        decision = decide(
            request, situation(allowance_bytes, costs, cpus=cpus, useful_concurrency=cpus, processes=lanes)
        )
        plan = decision.plan
        assert 1 <= plan.num_workers <= min(cpus, decision.processes) and decision.processes <= lanes
        assert 1 <= plan.prefetch_factor <= request.prefetch_factor
        assert plan.pin_memory <= request.pin_memory and plan.persistent_workers <= request.persistent_workers
        assert bool(plan.reasons) == any(getattr(request, name) != value for name, value in plan._settings().items())
        held_bytes = decision.processes * costs.worker_bytes + costs.grown_bytes
        held_bytes += plan.num_workers * (costs.working_bytes + plan.prefetch_factor * costs.batch_bytes)
        assert held_bytes <= allowance_bytes or (
            not decision.fits and (plan.num_workers, decision.max_in_flight) == (1, 0)
        )
