import random

import numpy as np
import pytest
import torch

from memsafe._parity import randomness
from tests.oracle import global_state, seed_all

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
    rng, watcher = random.Random(seed), randomness.Watcher()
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
    watcher = randomness.Watcher()
    assert watcher.changes() and watcher.changes() is None
