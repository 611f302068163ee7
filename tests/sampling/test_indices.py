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


@pytest.mark.parametrize("seed", range(60))
def test_torchs_other_samplers_have_stocks_order_and_draws(seed):
    def trace(iterate):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        rows, ranks = list(range(rng.randint(1, 12))), rng.randint(1, 30 if seed % 4 else 4)
        shared = DistributedSampler(rows, ranks, rng.randrange(ranks), rng.random() < 0.7, seed, rng.random() < 0.4)
        weighted = WeightedRandomSampler([1 + row for row in rows], len(rows), rng.random() < 0.5)
        sampler = rng.choice(
            [shared, shared, weighted, SubsetRandomSampler(range(*rng.choice([(3, 20, 2), (9, 0, -1)])))]
        )
        rows += rng.choice([[], [], [0]])  # The dataset may grow after the sampler was built.
        if rng.random() < 0.7:
            sampler = BatchSampler(sampler, rng.randint(1, 5), rng.random() < 0.5)
        try:
            source = iterate(sampler)
            shared.set_epoch(1)
            return [(index, type(index), torch.rand(()).item()) for index in source], torch.rand(()).item()
        except AssertionError:
            return "refused"

    assert trace(lambda sampler: indices.iterate(sampler, int)) == trace(iter)


@pytest.mark.parametrize("distributed", [False, True])
def test_a_giant_shuffle_builds_no_python_list(distributed):
    rows = range(2_000_000)
    options = {"sampler": DistributedSampler(rows, 8, 3)} if distributed else {"shuffle": True}
    torch.manual_seed(0)
    expected = next(iter(torch.utils.data.DataLoader(rows, 64, **options)))
    torch.manual_seed(0)
    tracemalloc.start()
    got = next(iter(SafeDataLoader(rows, 64, **options)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert torch.equal(got, expected) and peak_bytes < (1 + 4 * distributed) * MIB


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


@pytest.mark.parametrize("kind", [SequentialSampler, RandomSampler])
def test_a_batch_size_that_grows_in_mid_epoch_is_obeyed(kind):
    def trace(iterate):
        torch.manual_seed(0)
        sampler, batches = BatchSampler(kind(range(50)), 2, False), []
        for batch in iterate(sampler):
            batches.append(batch)
            sampler.batch_size += 3
        return batches

    assert trace(lambda sampler: indices.iterate(sampler, int)) == trace(iter)
