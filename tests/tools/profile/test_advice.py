"""The choice of a change, for made-up loops."""

import random
from dataclasses import replace

import pytest

from memsafe._tools.profile.advice import Loop, advise
from memsafe._tools.profile.lines import HotLine
from memsafe._tools.shared.sample_costs import SampleCosts

COMPUTING = SampleCosts(10, 100_000, 100, 1000, 0.0, 0.01, 0.0, 0, 0.0, None, False, False)
WAITING = replace(COMPUTING, waiting_seconds=0.1, transform_seconds=0.001)
LINE = HotLine("data.py", 7, 0.8, None)


def advice_for(costs, workers, *, wait=None, step=0.0, start=0.0, reads=1, iterable=False, most_workers=99):
    loop = Loop(costs, 4, workers, reads, False, start, step)
    return advise(loop, wait, LINE, iterable=iterable, fits=lambda number: number <= most_workers)


@pytest.mark.parametrize(
    ("costs", "workers", "options", "change", "words", "speedup"),
    [
        (COMPUTING, 4, {"wait": 0.001, "step": 0.1}, "none", "not the bottleneck", 1),
        (COMPUTING, 1, {}, "num_workers", "num_workers=4,", 4),
        (COMPUTING, 1, {"wait": 0.04, "step": 0.06}, "num_workers", "num_workers=2,", 1.67),
        (COMPUTING, 0, {"wait": 0.1, "step": 0.1}, "num_workers", "num_workers=1,", 2),
        (COMPUTING, 4, {}, "hot_line", "data.py:7", 1.66),
        (COMPUTING, 4, {"wait": 0.05, "step": 0.01}, "hot_line", "data.py:7", 1.66),
        (COMPUTING, 1, {"most_workers": 1}, "hot_line", "data.py:7", 1.66),
        (COMPUTING, 1, {"iterable": True}, "hot_line", "data.py:7", 1.66),
        (COMPUTING, 4, {"wait": 1.0, "step": 0.1}, "none", "moving batches", 1),
        (replace(COMPUTING, transform_seconds=1e-6), 0, {}, "hot_line", "data.py:7", 1.66),
        (replace(COMPUTING, epoch_samples=200), 4, {"start": 5.0}, "persistent_workers", "=True", 9.6),
        (WAITING, 2, {}, "fetch_concurrency", "thread-safe", 16),
        (WAITING, 0, {}, "fetch_concurrency", "num_workers=4", 64),
        (replace(WAITING, shards=True), 2, {"iterable": True}, "num_workers", "order will change", 8),
    ],
)
def test_the_simplest_change_that_helps_most_is_chosen(costs, workers, options, change, words, speedup):
    advice = advice_for(costs, workers, **options)
    assert (advice.change, words in advice.text, advice.speedup) == (change, True, pytest.approx(speedup, rel=0.05))


def test_a_dataset_that_keeps_its_samples_is_not_given_persistent_workers():
    costs = replace(COMPUTING, epoch_samples=200, growth_bytes_per_sample=1e6)
    assert advice_for(costs, 4, start=5.0).change != "persistent_workers"


def test_the_first_start_is_not_taken_for_a_lasting_wait():
    loop = Loop(COMPUTING, 4, 4, 1, False, 5.0)
    assert loop.lasting_wait_seconds(5.0 / 20 + 0.01, 20) == pytest.approx(5.0 / 10_000 + 0.01)
    assert loop.lasting_wait_seconds(0.01, 30_000) == 0.01


def test_no_change_is_said_to_save_more_than_the_loop_waited():
    chance = random.Random(0)
    for _ in range(500):
        waiting, computing, wait, step, start = (10 ** chance.uniform(-5, 0) for _ in range(5))
        costs = replace(COMPUTING, waiting_seconds=waiting, transform_seconds=computing, epoch_samples=500)
        advice = advice_for(costs, chance.randrange(9), wait=wait, step=step, start=start)
        assert 1 <= advice.speedup <= (1 + wait / step) * (1 + 1e-9)
