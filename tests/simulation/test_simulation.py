"""The real core and the real driver, in the simulator."""

import inspect
import itertools
import random
import re
import sys
import textwrap

import pytest

from memsafe import MemoryLimitError
from memsafe._base.text import KIB, MIB
from memsafe._core import machine, recovery
from memsafe._core.memory import MemoryController
from memsafe._core.state import PoolState
from memsafe._core.tasks import TaskTable
from memsafe._runtime.driver import Pool
from tests.simulation.checks import BUDGET_TOLERANCE
from tests.simulation.loop import GaveUpError, simulate
from tests.simulation.scenario import ALWAYS, SAMPLES_PER_BATCH, Cost, Fault, Loader, Scenario

SEEDS = range(250)


def test_seeded_runs_break_no_rule():
    injected = set()
    for seed in SEEDS:
        injected.update(simulate(seed).machine.injected)
    assert injected >= {"kill", "crash", "hang", "stop", "allocation", "fork deadlock", "failed start", "neighbour"}
    assert injected >= {"deadlock", "livelock", "endless wait", "suspension", "interrupt"}


@pytest.mark.parametrize("workers", [1, 2, 4])
def test_a_batch_that_leaks_and_then_raises_does_not_end_the_run(workers):
    for position, budget_mib in itertools.product(range(2 * workers), [50, 80, 120]):
        loader = Loader(workers=workers, cost=Cost(MIB, 0, 32 * MIB), budget_bytes=budget_mib * MIB)
        loader.faults = {position: Fault("raise", ALWAYS)}
        train = simulate(0, Scenario(train=loader)).train
        assert [bool(batch.error) for batch in train.batches] == [at == position for at in range(12)]


def test_a_local_budget_does_not_keep_remote_workers_from_starting_together():
    loader = Loader(workers=6, batches=4, is_remote=True, forks=False, estimates_early=False, worker_init="plain")
    loader.budget_bytes = 20 * MIB
    assert len(simulate(0, Scenario(train=loader)).train.checks.executor.initialized_lanes) == 6


def test_workers_that_must_be_kept_are_not_refused_for_memory_that_the_template_does_not_use():
    def run(budget_bytes):
        return simulate(0, Scenario(train=Loader(exact=True, scratch_bytes=40 * MIB, budget_bytes=budget_bytes))).train

    train = run(run(1024 * MIB).peak_bytes + 2 * MIB)
    assert len(train.batches) == 12 and not train.errors


def test_a_seed_replays_step_for_step():
    def steps(seed):
        trace = simulate(seed).trace
        return [(now, name, type(event), [*map(type, commands)]) for now, name, event, commands in trace]

    assert all(steps(seed) == steps(seed) != steps(seed + 1) for seed in range(3))


BROKEN_RULES = {
    "batches come in order": (TaskTable, "next_done", "if in_order:", "if False:", "out of order"),
    "a new host is sent its lane's state": (
        PoolState,
        "submit",
        "None if worker.has_state or",
        "None if worker.replies or",
        "wrong state",
    ),
    "growth counts against the budget": (
        MemoryController,
        "_footprint",
        "grown_bytes=grown_bytes",
        "grown_bytes=0",
        "over budget",
    ),
    "a reply that is not used is discarded": (
        recovery,
        "retries",
        "    state.emit(commands.Discard(event.result))\n    state.stop_worker(worker)\n    _announce",
        "    state.stop_worker(worker)\n    _announce",
        "neither kept, delivered nor discarded",
    ),
    "a paused worker is resumed": (
        machine,
        "_on_finished",
        "state.emit(commands.Cancel(worker.id))",
        "pass",
        "no progress|buffer is lost|timed out",
    ),
    "the driver tells the core when a signal handler ends the wait": (
        Pool,
        "_wait",
        "self._run(events.Interrupted())",
        "pass",
        "had not asked for",
    ),
    "the driver does not let the background thread fork": (
        Pool,
        "_tick_in_background",
        "in_loop_thread=False",
        "in_loop_thread=True",
        "background thread forked",
    ),
    "the driver kills a worker only when it is told to": (Pool, "__init__", "kill=False", "kill=True", "was killed"),
}


@pytest.mark.parametrize(("owner", "name", "right", "wrong", "complaint"), BROKEN_RULES.values(), ids=BROKEN_RULES)
def test_a_rule_that_is_broken_on_purpose_is_caught(monkeypatch, owner, name, right, wrong, complaint):
    function, made = getattr(owner, name), {}
    source = textwrap.dedent(inspect.getsource(function))
    assert source.count(right) == 1
    exec(source.replace(right, wrong), vars(sys.modules[function.__module__]), made)
    monkeypatch.setattr(function, "__code__", made[name].__code__)
    with pytest.raises(AssertionError) as caught:
        for seed in SEEDS:
            simulate(seed)
    headline = str(caught.value).partition("\n")[0]
    assert re.search(complaint, headline) and f"--seed {seed}`" in headline


@pytest.mark.parametrize("workers", [2, 4, "auto"])
def test_a_leak_never_passes_the_budget_by_more_than_5_percent(workers):
    """With no allowance, from the first batch on, on a quick machine and on one that holds processes up."""
    settings = itertools.product([4, 32], [100, 130, 160, 180], [1, 8], [1, 30])
    for seed, (leak_mib, budget_mib, prefetch_factor, slowness) in enumerate(settings):
        cost = Cost(KIB, seed % 3 * 4 * MIB, leak_mib * MIB)
        loader = Loader(workers=workers, prefetch_factor=prefetch_factor, batches=16, cost=cost)
        loader.budget_bytes, loader.estimates_early = budget_mib * MIB, seed % 5 > 0
        train = simulate(seed, Scenario(train=loader, slowness=slowness)).train
        assert len(train.batches) == 16 and train.peak_bytes <= BUDGET_TOLERANCE * loader.budget_bytes, loader


@pytest.mark.parametrize("batch_bytes", [KIB, MIB])
def test_a_second_batch_that_raises_leaves_its_memory_to_another(batch_bytes):
    """These budgets range over the point where the four workers fit, with no memory for any batch ahead."""
    for budget_bytes in range(152 * MIB, 176 * MIB, MIB // 2):
        loader = Loader(workers=4, batches=16, cost=Cost(batch_bytes, 0, 32 * MIB), budget_bytes=budget_bytes)
        loader.faults = {4: Fault("raise", ALWAYS, sample=0, leaks=False)}
        assert simulate(0, Scenario(train=loader)).train.peak_bytes <= BUDGET_TOLERANCE * budget_bytes


@pytest.mark.parametrize("data", ["indexed", "seekable stream", "replayed stream"])
def test_500_faults_leave_the_batches_of_an_undisturbed_run(data):
    rng, batches = random.Random(0), 700
    options = {"workers": 4, "batches": batches, "batch_seconds": 0.001, "cost": Cost(MIB, MIB, 2 * MIB)}
    kinds = ["kill"] * 6 + ["crash", "crash", "allocation", "deadlock", "pause", "hang"]
    options["sample_timeout_seconds"] = 0.5
    faults = {
        at: Fault(rng.choice(kinds), 1, rng.randrange(SAMPLES_PER_BATCH)) for at in rng.sample(range(batches), 500)
    }
    bad = {}
    if data == "indexed":
        options |= {"replaces_samples": True, "budget_bytes": 100 * MIB}
        bad = {at: Fault(rng.choice(["raise", "crash", "allocation"]), ALWAYS) for at in [*faults][:50]}
    else:  # Replay repeats a leak, so only a stream that can seek is cured of one.
        can_seek = data == "seekable stream"
        options |= {
            "shards": (batches // 4,) * 4,
            "can_seek": can_seek,
            "budget_bytes": 100 * MIB if can_seek else None,
        }
    calm, chaos = (simulate(0, Scenario(train=Loader(**options, faults=each))) for each in ({}, faults | bad))
    made = [[(batch.job, batch.made_from, batch.error) for batch in run.train.batches] for run in (calm, chaos)]
    assert len(made[0]) == batches and made[1] == made[0]
    assert {batch.job.position: batch.replaced for batch in chaos.train.batches if batch.replaced} == {
        at: {fault.sample} for at, fault in bad.items()
    }
    assert chaos.machine.injected.total() >= 500


def test_a_hung_worker_is_replaced_within_a_budget_that_holds_only_one():
    loader = Loader(scratch_bytes=40 * MIB, budget_bytes=60 * MIB, faults={5: Fault("hang")})
    loader.sample_timeout_seconds = 0.5
    train = simulate(0, Scenario(train=loader)).train
    assert len(train.batches) == 12 and train.peak_bytes <= 60 * MIB


def test_a_hang_that_outlives_its_first_attempt_still_meets_sample_timeout():
    loader = Loader(faults={5: Fault("hang", ALWAYS)}, sample_timeout_seconds=0.5, replaces_samples=True)
    assert [batch.job.position for batch in simulate(0, Scenario(train=loader)).train.batches if batch.replaced] == [5]


def test_an_outlier_is_planned_for_while_it_comes_and_no_longer():
    loader = Loader(workers=3, budget_bytes=170 * MIB, jump=Cost(working_bytes=100 * MIB), jump_at=range(4, 5))
    train = simulate(0, Scenario(train=loader, epochs=3)).train
    assert train.estimate.working_bytes == 100 * MIB
    loader.jump_at = range(0)
    assert len(list(train.epoch())) == 12 and train.estimate.working_bytes < 30 * MIB


def test_an_outlier_is_refused_once_and_not_in_the_epochs_that_lack_it():
    loader = Loader(budget_bytes=50 * MIB, jump=Cost(working_bytes=100 * MIB), jump_at=range(4, 5))
    train = simulate(0, Scenario(train=loader)).train
    assert [*map(type, train.errors)] == [MemoryLimitError]
    loader.jump_at, train.batches = range(0), []
    assert len(list(train.epoch())) == 12


@pytest.mark.parametrize("kind", ["hang", "livelock"])
def test_a_lasting_hang_with_no_option_is_warned_of_once_and_waited_for(kind):
    train = simulate(0, Scenario(train=Loader(faults={5: Fault(kind, ALWAYS)}))).train
    assert len(train.batches) == 5 and [*map(type, train.errors)] == [GaveUpError] and not train.reporter.restarts
    assert len(train.warnings) == 1 and "index 21" in train.warnings[0]


@pytest.mark.parametrize(
    ("times", "options", "batches"),
    [
        (1, {}, 5),
        (1, {"sample_timeout_seconds": 100}, 12),
        (ALWAYS, {"sample_timeout_seconds": 100}, 5),
        (ALWAYS, {"sample_timeout_seconds": 100, "replaces_samples": True}, 12),
    ],
)
def test_a_deadlock_raises_unless_sample_timeout_gets_past_it(times, options, batches):
    train = simulate(0, Scenario(train=Loader(faults={5: Fault("deadlock", times)}, **options))).train
    assert len(train.batches) == batches
    assert ["deadlocked, at index 21" in str(error) for error in train.errors] == [True] * (batches < 12)


def test_suspensions_and_signal_handlers_cost_no_worker():
    loader = Loader(batch_seconds=0.1, sample_timeout_seconds=0.2, timeout_seconds=1)
    scenario = Scenario(train=loader, suspensions={0.05 * n: 3600 for n in range(1, 9)}, interrupts=0.5)
    machine, train, _, _ = simulate(0, scenario)
    assert machine.injected["suspension"] == 8 and machine.injected["interrupt"] > 5
    assert len(train.batches) == 12 and not train.reporter.restarts and not train.warnings


@pytest.mark.parametrize("forks", [True, False])
@pytest.mark.parametrize("batches", [1, 12])
def test_workers_meet_at_a_barrier_in_worker_init_fn_on_one_cpu(forks, batches):
    loader = Loader(workers=6, batches=batches, forks=forks, worker_init="barrier")
    train = simulate(0, Scenario(train=loader, cpus=1)).train
    assert len(train.batches) == batches and not train.warnings


@pytest.mark.parametrize(
    ("options", "places"),
    [
        ({"batch_seconds": 0.0001}, ["pool", "caller"]),
        ({"batch_seconds": 0.0001, "suits_caller": False}, ["pool"]),
        ({"batch_seconds": 0.004}, ["pool", "caller", "pool"]),
        ({"batch_seconds": 0.05}, ["pool"]),
        ({"suits_caller": False, "failed_starts": {0: "refused"}}, ["caller"]),
    ],
    ids=str,
)
def test_auto_hands_the_epoch_over_between_the_pool_and_the_caller(options, places):
    train = simulate(0, Scenario(train=Loader(workers="auto", batches=50, **options))).train
    assert [batch.job.position for batch in train.batches] == [*range(50)]
    assert [place for place, _ in itertools.groupby(train.places)] == places


def test_remote_workers_are_held_to_neither_the_memory_nor_the_cpus_of_this_machine():
    loader = Loader(workers=32, batches=320, batch_seconds=0.1, is_remote=True, forks=False, estimates_early=False)
    loader.cost, loader.faults = Cost(30 * MIB, 40 * MIB, 32 * MIB), {100: Fault("crash")}
    machine, train, _, _ = simulate(0, Scenario(train=loader, cpus=1, free_bytes=32 * MIB, step_seconds=0))
    assert len(train.batches) == 320 and train.reporter.restarts == 1 and train.reporter.plan.num_workers == 32
    assert machine.time - 1000 < 320 * loader.batch_seconds / 8


def test_a_loader_that_is_short_of_its_own_budget_leaves_another_loader_its_workers():
    train = Loader(cost=Cost(KIB, 0, 32 * MIB), budget_bytes=100 * MIB)
    run = simulate(0, Scenario(train=train, validation=Loader(persistent=True), epochs=2))
    assert run.train.reporter.restarts and not run.validation.reporter.restarts


def test_a_leak_is_looked_for_again_after_an_epoch_that_ended_before_a_second_batch():
    loader = Loader(cost=Cost(KIB, 4 * MIB, 32 * MIB), budget_bytes=85 * MIB, sample_timeout_seconds=0.5)
    loader.faults = {1: Fault("hang", 2), 2: Fault("hang", 2)}
    train = simulate(0, Scenario(train=loader, epochs=3)).train
    assert train.errors and len(train.batches) > 12 and train.peak_bytes <= BUDGET_TOLERANCE * loader.budget_bytes


def test_small_batches_that_are_done_early_are_not_refused_as_if_each_were_the_largest():
    loader = Loader(workers=2, shards=(12, 12), prefetch_factor=12, cost=Cost(MIB), budget_bytes=200 * MIB)
    loader.jump, loader.jump_at, loader.faults = Cost(50 * MIB), range(15, 16), {4: Fault("hang")}
    loader.sample_timeout_seconds = 0.5
    assert len(simulate(0, Scenario(train=loader)).train.batches) == 24
