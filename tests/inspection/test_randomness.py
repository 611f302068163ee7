import random
import threading

import numpy as np
import pytest
import torch

from memsafe import SafeDataLoader
from memsafe._inspection import randomness
from tests.oracle import global_state, noise, seed_all

DRAWS = [
    lambda: None,
    lambda: torch.randn(1),
    np.random.randn,
    np.random.rand,
    lambda: np.random.rand(624),
    random.random,
    lambda: random.gauss(0, 1),
    lambda: random.getrandbits(32 * 624),
]


@pytest.mark.parametrize("seed", range(5))
def test_the_changes_that_a_watcher_reports_add_up_to_the_real_state(seed):
    rng, watcher = random.Random(seed), randomness.ChangeTracker()
    seed_all(seed)
    state = randomness.RandomState(*watcher.changes())
    for _ in range(100):
        rng.choice(DRAWS)()
        expected = global_state()
        state = state.updated(watcher.changes() or (None,) * 3)
        assert global_state() == expected
        seed_all(99)
        randomness.restore(state)
        assert global_state() == expected


def test_a_watcher_reports_nothing_when_nothing_was_drawn():
    seed_all()
    watcher = randomness.ChangeTracker()
    assert watcher.changes() and watcher.changes() is None


@pytest.mark.parametrize("seed", range(3))
def test_rewinding_gives_the_same_draws_again(seed):
    rng = random.Random(seed)
    seed_all(seed)
    for _ in range(50):
        rng.choice(DRAWS)()
        expected, snapshot = global_state(), randomness.snapshot()
        noise()
        randomness.rewind(snapshot)
        assert global_state() == expected


def test_iterating_and_saving_leave_another_threads_draws_alone():
    loader, draws, stop = SafeDataLoader(range(4), 2), [], threading.Event()

    def draw():
        while not stop.is_set():
            draws.append(np.random.random(20_000)[0])  # Without the GIL.

    np.random.seed(1)
    thread = threading.Thread(target=draw)
    thread.start()
    try:
        while len(draws) < 300:
            for _ in loader:
                loader.state_dict()
    finally:
        stop.set()
        thread.join()
    own = np.random.RandomState(1)
    assert draws == [own.random(20_000)[0] for _ in draws]


def test_a_state_is_never_read_in_the_middle_of_a_draw():
    states = []
    thread = threading.Thread(target=lambda: states.append(randomness.capture()))
    with np.random.get_bit_generator().lock:
        thread.start()
        thread.join(0.05)
        assert not states
    thread.join()
    assert states == [randomness.capture()]


def test_another_bit_generator_behind_numpys_functions_is_restored():
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.Philox(0))
    try:
        np.random.randn()
        state, expected = randomness.capture(), np.random.randn(3).tolist()
        randomness.restore(state)
        assert np.random.randn(3).tolist() == expected
    finally:
        np.random.set_bit_generator(usual)


@pytest.mark.parametrize("part", ["numpy", "python"])
@pytest.mark.parametrize("damage", [lambda words: words[4:], lambda words: words[:-4] + b"\xff" * 4])
def test_a_damaged_state_is_refused_without_touching_the_generators(part, damage):
    state = randomness.capture()
    noise()
    expected = global_state()
    randomness.check(state)
    with pytest.raises(ValueError, match="Mersenne Twister"):
        randomness.check(state._replace(**{part: (damage(getattr(state, part)[0]), None)}))
    assert global_state() == expected
