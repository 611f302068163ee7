"""The tally and the ledger, against a `Counter` and a list."""

import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from memsafe import DataLoader
from memsafe._sampling import ledger
from memsafe._sampling.ledger import Ledger, Mark
from memsafe._sampling.tally import Tally
from tests.oracle import MIB


@pytest.mark.parametrize("seed", range(30))
def test_a_tally_is_a_multiset_whether_its_keys_are_dense_sparse_or_often_repeated(seed):
    rng, tally, expected = random.Random(seed), Tally(), Counter()

    def keys():
        low, high = rng.choice([(0, 2), (0, 50), (0, 50), (0, 5000), (-(2**63), 2**63)])
        return [rng.randrange(low, high) for _ in range(rng.choice([0, 5, 600]))]

    for _ in range(4):
        expected.update(added := keys())
        tally = Tally.unpack(tally.plus(np.array(added, np.int64)).pack())
        assert Counter(tally.keys().tolist()) == expected
    order, is_unseen = keys() + added, []
    for key in order:
        is_unseen.append(expected[key] <= 0)
        expected[key] -= 1
    assert tally.cross_off(np.array(order, np.int64)).tolist() == is_unseen
    assert Counter(tally.keys().tolist()) == +expected


@pytest.mark.parametrize("seed", range(10))
def test_folding_does_not_change_what_a_ledger_says(seed, monkeypatch):
    monkeypatch.setattr(ledger, "_KEPT_BATCHES", 0)
    rng, record, batches = random.Random(seed), Ledger(batched=True), []
    for pulled in range(1, 30):
        batches.append([rng.randrange(40) for _ in range(rng.randint(0, 4))])
        record.record(batches[-1])
        pending = [position for position in range(max(0, pulled - 4), pulled) if rng.random() < 0.6]
        if rng.random() < 0.3:
            record.fold(pulled - 4)
        drawn = record.summary(pulled, pending)
        assert drawn.pulled == Mark().after(pulled, np.array([key for batch in batches for key in batch], np.int64))
        received = [key for position, batch in enumerate(batches) if position not in pending for key in batch]
        assert Tally.unpack(drawn.seen).keys().tolist() == sorted(received)


class Echo:
    def __getitems__(self, indices):
        return indices


def test_the_record_of_an_endless_sampler_does_not_grow():
    batch = list(range(64))
    batches = iter(DataLoader(Echo(), batch_sampler=iter(lambda: batch, None), collate_fn=len))
    tracemalloc.start()
    samples = sum(next(batches) for _ in range(16_000))
    held_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert samples > 10**6 and held_bytes < 3 * MIB
