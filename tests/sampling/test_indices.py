import random
import tracemalloc

import pytest
import torch
from torch.utils.data import BatchSampler, RandomSampler

from memsafe import SafeDataLoader
from memsafe._sampling import indices
from tests.oracle import MIB


@pytest.mark.parametrize("seed", range(60))
def test_a_shuffle_has_stocks_order_and_draws_at_stocks_moments(seed):
    def trace(iterate):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        generator = rng.choice([None, torch.default_generator])
        sampler = RandomSampler(range(rng.randint(1, 12)), False, rng.choice([None, rng.randint(1, 40)]), generator)
        if rng.random() < 0.8:
            sampler = BatchSampler(sampler, rng.randint(1, 15), rng.random() < 0.5)
        return [(index, torch.rand(()).item()) for index in iterate(sampler)], torch.rand(()).item()

    assert trace(indices.iterate) == trace(iter)


def test_a_giant_shuffle_builds_no_python_list():
    torch.manual_seed(0)
    expected = next(iter(torch.utils.data.DataLoader(range(2_000_000), 64, shuffle=True)))
    torch.manual_seed(0)
    tracemalloc.start()
    got = next(iter(SafeDataLoader(range(2_000_000), 64, shuffle=True)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert torch.equal(got, expected) and peak_bytes < MIB
