import pytest

from memsafe._core.tuner import Tuner


def settled(batch_seconds, step_seconds, *, waiting=0.0, cpus=8, forks=True, batches=10_000, storage_lanes=1000):
    """Where the tuner ends up, on storage that serves so many requests at once."""
    tuner = Tuner(cpus, forks, suits_caller=True)
    for done in range(min(batches, 400)):
        queued_seconds = batch_seconds * max(0, tuner.workers / storage_lanes - 1)
        tuner.record_batch(batch_seconds + queued_seconds, waiting * batch_seconds + queued_seconds)
        tuner.record_step(step_seconds)
        tuner.settle_on(tuner.propose(batches - done, tuner.workers))
    return tuner.workers


@pytest.mark.parametrize(
    ("arguments", "workers"),
    [
        ({"batch_seconds": 50e-6, "step_seconds": 0}, 0),
        ({"batch_seconds": 0.001, "step_seconds": 0.5}, 0),
        ({"batch_seconds": 0.05, "step_seconds": 0.1}, 1),
        ({"batch_seconds": 0.22, "step_seconds": 0.1}, 3),
        ({"batch_seconds": 0.2, "step_seconds": 0.001}, 8),
        ({"batch_seconds": 0.2, "step_seconds": 0.001, "waiting": 0.75, "cpus": 2}, 8),
        ({"batch_seconds": 0.2, "step_seconds": 0.001, "waiting": 0.999, "cpus": 2}, 64),
        ({"batch_seconds": 0.02, "step_seconds": 0.001, "forks": False, "batches": 50}, 0),
        ({"batch_seconds": 0.02, "step_seconds": 0.001, "forks": False}, 8),
    ],
    ids=str,
)
def test_it_runs_the_fewest_workers_that_keep_the_loop_fed_and_repay_their_start(arguments, workers):
    assert settled(**arguments) == workers


def test_it_does_not_pile_workers_on_storage_that_is_at_its_limit():
    assert 4 <= settled(0.2, 0.001, waiting=0.99, cpus=2, storage_lanes=4) <= 8


def after_cold_batches(seconds, batches_left):
    tuner = Tuner(cpus=2, forks=True, suits_caller=None)
    tuner.record_caller_check(True)
    for done, each in enumerate(seconds):
        tuner.record_batch(each, 0.0, in_caller=not tuner.workers)
        tuner.record_step(0.0)
        tuner.settle_on(tuner.propose(batches_left - done, tuner.workers))
    return tuner.workers


def test_a_slow_first_batch_starts_no_second_worker():
    assert after_cold_batches([0.012], batches_left=3000) == 1
    assert after_cold_batches([0.2], batches_left=3000) == 2


def test_a_short_epoch_is_tried_in_place_and_stays_there_through_its_cold_batches():
    assert after_cold_batches([0.012], batches_left=20) == 0
    assert after_cold_batches([0.012, 0.01, 0.01, 0.0006, 0.0006, 0.0006], batches_left=20) == 0


def test_a_short_epoch_of_dear_batches_goes_back_to_workers():
    assert after_cold_batches([0.02] * 4, batches_left=24) == 2
