import random
import sys
import tracemalloc

import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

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

    assert trace(lambda sampler: indices.iterate(sampler, int)) == trace(iter)


def test_a_giant_shuffle_builds_no_python_list():
    torch.manual_seed(0)
    expected = next(iter(torch.utils.data.DataLoader(range(2_000_000), 64, shuffle=True)))
    torch.manual_seed(0)
    tracemalloc.start()
    got = next(iter(SafeDataLoader(range(2_000_000), 64, shuffle=True)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert torch.equal(got, expected) and peak_bytes < MIB


@pytest.mark.parametrize("samples", [10**12, sys.maxsize, 10**100])
def test_an_endless_shuffle_gives_its_first_pass_at_once(samples):
    batches = iter(SafeDataLoader(range(50), 10, sampler=RandomSampler(range(50), num_samples=samples)))
    assert sorted(torch.cat([next(batches) for _ in range(5)]).tolist()) == list(range(50))


@pytest.mark.parametrize("seed", range(30))
def test_the_count_of_batches_is_stocks_wherever_it_is_known(seed):
    rng = random.Random(seed)
    rows = range(rng.randint(1, 30))
    for sampler in (
        SequentialSampler(rows),
        RandomSampler(rows, True, rng.choice([None, 7])),
        DistributedSampler(rows, 3, 1, drop_last=rng.random() < 0.5),
        SubsetRandomSampler(list(rows)[::2]),
        WeightedRandomSampler([1] * len(rows), 9),
    ):
        batches = BatchSampler(sampler, rng.randint(1, 8), rng.random() < 0.5)
        assert [indices.batch_count(each, len(rows)) for each in (sampler, batches)] == [len(sampler), len(batches)]
