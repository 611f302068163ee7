import math
import random
from dataclasses import replace

import pytest

from memsafe._base.text import GIB, MIB
from memsafe._system import Limit
from memsafe._tools.monitor import wording
from memsafe._tools.monitor.trends import Point, find_leak, present_rate
from tests.tools.monitor.samples import allocator, report_of, sample

LEAKS = {
    "steady": lambda t: 500 + 2 * t,
    "after start-up": lambda t: min(t, 15) * 200 + 2 * t,
    "after a spike at the start": lambda t: 4000 if t < 8 else 500 + 2 * t,
    "once an epoch": lambda t: 500 + t // 7 * 40,
    "under a sawtooth": lambda t: 500 + t % 6 * 50 + 5 * t,
    "that starts late": lambda t: 500 + max(0, t - 55) * 10,
    "freed at the very end": lambda t: 500 + 2 * t * (t < 97),
    "that speeds up": lambda t: 500 + t * t / 10,
}
NOT_LEAKS = {
    "flat": lambda t: 500,
    "quick start-up": lambda t: 300 + min(t, 10) * 200,
    "start-up for most of the run": lambda t: 300 + min(t, 65) * 50,
    "a cache that fills": lambda t: 3000 - 2500 * math.exp(-t / 15),
    "one step": lambda t: 500 + 2000 * (t > 70),
    "two steps": lambda t: 500 + 1000 * (t > 45) + 1000 * (t > 75),
    "shrinking": lambda t: 3000 - 10 * t,
    "creep": lambda t: 500 + t / 10,
}


def series(shape, seed):
    chance = random.Random(seed)
    return [Point(t, int((shape(t) + chance.uniform(0, 5)) * MIB)) for t in range(101)]


@pytest.mark.parametrize("name", [*LEAKS, *NOT_LEAKS])
def test_only_lasting_growth_is_a_leak(name):
    shape = (LEAKS | NOT_LEAKS)[name]
    assert {find_leak(series(shape, seed)) is not None for seed in range(20)} == {name in LEAKS}


def test_no_sawtooth_with_two_teeth_or_more_is_a_leak():
    chance = random.Random(0)
    for seed in range(500):
        period, phase, height = chance.uniform(1.2, 50), chance.random(), chance.uniform(50, 4000)
        points = series(lambda t: 500 + height * ((t / period + phase) % 1), seed)  # noqa: B023
        assert find_leak(points) is None, (period, phase)


def test_present_rate_follows_a_slope_and_ignores_a_spike():
    assert present_rate([Point(t, 3 * MIB * t) for t in range(30)]) == 3 * MIB
    assert present_rate([Point(t, 900 * MIB * (t == 29)) for t in range(30)]) == 0
    assert present_rate([Point(0, 0), Point(1, 900 * MIB)]) == 0


@pytest.mark.parametrize(
    ("readings", "verdict", "advice"),
    [
        ({"waiting": 0.6}, "waiting_for_data", "num_workers"),
        ({"waiting": 0.12, "gpu": 70}, "waiting_for_data", "num_workers"),
        ({"waiting": 0.6, "gpu": 99, "in_use": False}, "waiting_for_data", "num_workers"),
        ({"waiting": 0.6, "cpu_busy_percent": 40}, "waiting_for_data", "Raise num_workers"),
        ({"waiting": 0.6, "cpu_busy_percent": 97}, "waiting_for_data", "More workers will not help"),
        ({"waiting": 0.6, "cpu_busy_percent": 97, "cpu": 6}, "waiting_for_data", "Raise num_workers"),
        ({"waiting": 0.6, "gpu": 85}, "compute_bound", "mixed precision"),
        ({"waiting": 0.01, "gpu": 30}, "compute_bound", "larger batch"),
        ({"waiting": 0.12}, "compute_bound", "faster loader will not help"),
        ({"waiting": None}, "compute_bound", "counts as computing"),
        ({"waiting": None, "gpu": 30}, "unknown", "Monitor()"),
        ({"cpu": 0}, "unknown", "idle"),
        ({"mib": 7000, "waiting": 0.6}, "near_limit", "container's memory limit"),
    ],
)
def test_steady_runs_get_their_verdict(readings, verdict, advice):
    report = report_of(lambda t: sample(t, **readings))
    assert report.verdict == verdict
    assert advice in report.findings[0].fix


@pytest.mark.parametrize(
    ("state", "verdict"),
    [
        (lambda t: allocator(8, 15, split_gib=6), "fragmented"),
        (lambda t: allocator(5, 10, split_gib=4, retries=t), "fragmented"),
        (lambda t: allocator(2, 5, split_gib=2), "compute_bound"),  # There is room to spare.
        (lambda t: allocator(4, 15.5), "compute_bound"),  # A full cache is no trouble.
        (lambda t: allocator(15, 15.5), "near_limit"),
        (lambda t: allocator(4, 5, ooms=t > 50), "near_limit"),
        (lambda t: allocator(4, 5, ooms=3, retries=9), "compute_bound"),  # From before the run.
        (lambda t: allocator(2 + t / 20, 8), "leaking"),
    ],
)
def test_torchs_allocator_gets_its_verdict(state, verdict):
    assert report_of(lambda t: sample(t, gpu=95, allocators=(state(t),))).verdict == verdict


def test_wait_for_workers_to_start_is_not_waiting_for_data():
    assert report_of(lambda t: sample(t, waiting=min(1, 24 / (t or 1)))).verdict == "compute_bound"
    assert report_of(lambda t: sample(t, waiting=max(0, t - 50) / (t or 1) / 3)).verdict == "waiting_for_data"


def test_leak_is_placed_and_timed_and_comes_before_the_other_findings():
    report = report_of(lambda t: sample(t, mib=6000, worker_mib=10 * t, waiting=0.5))
    assert [finding.kind for finding in report.findings] == ["leaking", "near_limit", "waiting_for_data"]
    assert "at 600 MiB a minute. That rate leaves 119 s" in report.findings[0].evidence
    assert "SharedList" in report.findings[0].fix
    assert "loss.item()" in report_of(lambda t: sample(t, mib=10 * t)).findings[0].fix


def test_time_left_is_not_reckoned_from_the_room_that_ended_workers_gave_back():
    report = report_of(lambda t: sample(t, mib=192, worker_mib=70 * t * (t < 100)))
    assert "That rate leaves 15 s" in report.findings[0].evidence


def test_long_run_is_thinned_without_losing_its_peak_or_its_shape():
    saw = report_of(lambda t: sample(t, mib=7000 if t == 1234 else 500 + 900 * (t / 8.001 % 1)), seconds=4000)
    assert len(saw.samples) <= 1000
    assert (saw.samples[0].seconds, saw.seconds, saw.peak_bytes, saw.verdict) == (0, 4000, 7000 * MIB, "near_limit")
    assert report_of(lambda t: sample(t, mib=500 + t / 10), seconds=4000).verdict == "leaking"


def test_durations_take_a_fitting_unit():
    texts = [wording.duration(seconds) for seconds in (0, 0.00123, 0.5, 1, 90, 600, 9000, 864000)]
    assert texts == ["0 ms", "1.23 ms", "500 ms", "1.0 s", "90 s", "10 min", "2.5 h", "10 days"]


@pytest.mark.parametrize(("name", "advice"), [("ram", "what else holds memory"), ("commit", "Lower num_workers")])
def test_a_small_program_is_not_blamed_for_a_machine_that_others_fill(name, advice):
    report = report_of(lambda t: replace(sample(t), limits=(Limit(name, 64 * GIB, GIB),)))
    assert report.verdict == "near_limit" and advice in report.findings[0].fix
