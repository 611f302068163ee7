"""A resume gives an unbroken run's batches where the sampler allows it, and loses no sample where it does not."""

import collections
import dataclasses
import itertools
import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from memsafe import DataLoader, MemsafeWarning
from memsafe._inspection import randomness
from memsafe._sampling import ledger
from tests.checkpoint import samplers as kinds
from tests.checkpoint.test_resume import split, stored
from tests.datasets import Rows
from tests.oracle import HAS_FORK, needs_fork, seed_all, seeds

REPEATABLE = {
    "counts at start": kinds.CountsAtStart,
    "counts at end": kinds.CountsAtEnd,
    "subset": lambda rows: SubsetRandomSampler(range(0, rows, 2)),
    "weighted": lambda rows: WeightedRandomSampler([1.0] * rows, rows),
    "two passes": lambda rows: RandomSampler(range(rows), num_samples=2 * rows),
    "held": lambda rows: kinds.Holder(kinds.CountsAtStart(rows)),
}
UNREPEATABLE = {
    "lazy": kinds.Lazy,
    "unseeded": kinds.Unseeded,
    "in place": kinds.InPlace,
    "twice over": lambda rows: RandomSampler(range(rows), num_samples=2 * rows, generator=torch.default_generator),
}


def plain(samples):
    return [int(index) for index in samples]


def epochs_with_resumes(make, saves):
    """Return three epochs. After each step in `saves`, a new loader takes over as it would in a new process."""
    seed_all(0)
    loader, epochs, steps = make(), [], itertools.count()

    def resumed():
        state, callers = stored(loader.state_dict()), randomness.capture()
        seed_all(99)
        (new := make()).load_state_dict(state)
        randomness.restore(callers)
        return new

    for _ in range(3):
        epochs.append([])
        batches = iter(loader)
        while (batch := next(batches, None)) is not None:
            epochs[-1].append(batch)
            torch.rand(1)
            if next(steps) in saves:
                batches = iter(loader := resumed())
        if next(steps) in saves:
            loader = resumed()
    return epochs


@pytest.mark.parametrize("seed", seeds(4, 20))
@pytest.mark.parametrize("name", [*REPEATABLE, *UNREPEATABLE])
def test_any_sampler_resumes_with_the_same_batches_or_else_the_same_samples(name, seed, monkeypatch):
    monkeypatch.setattr(ledger, "_MIN_LOG_KEYS", 4)
    monkeypatch.setattr(ledger, "_KEPT_BATCHES", 0)
    rng, kind = random.Random(f"{name} {seed}"), (REPEATABLE | UNREPEATABLE)[name]
    rows, size, by_budget = rng.randint(20, 40), rng.randint(2, 5), rng.random() < 0.3

    def make():
        order = {"sampler": kind(rows), "batch_size": size}
        order = {"batch_sampler": kinds.ByBudget(kind(rows), 3 * size)} if by_budget else order
        return DataLoader(range(rows), **order, collate_fn=plain, num_workers=int(HAS_FORK and not seed))

    expected = epochs_with_resumes(make, ())
    steps = sum(map(len, expected)) + 3
    saves = {*rng.sample(range(steps), 3), rng.choice([len(expected[0]), steps])}
    with warnings.catch_warnings():
        warnings.simplefilter("error" if name in REPEATABLE else "ignore", MemsafeWarning)
        got = epochs_with_resumes(make, saves)
    if name in REPEATABLE:
        assert got == expected
    assert [sorted(itertools.chain(*epoch)) for epoch in got] == [sorted(itertools.chain(*it)) for it in expected]
    assert by_budget or list(map(len, got)) == list(map(len, expected))


@dataclasses.dataclass
class Clip:
    video: str
    frame: int


Pair = collections.namedtuple("Pair", "row flip")
INDEX_TYPES = {
    "numpy": np.int32,
    "tensor": torch.tensor,
    "negative": lambda row: -row,
    "sparse": lambda row: row * 10**12,
    "huge": lambda row: row * 10**30,
    "text": str,
    "tuple": lambda row: Pair(np.int64(row), True),
    "dict": lambda row: {"row": row},
    "object": lambda row: Clip("a", row),
}


@pytest.mark.parametrize("batch_size", [None, 4])
@pytest.mark.parametrize("make_index", INDEX_TYPES.values(), ids=INDEX_TYPES)
def test_the_samples_not_yet_seen_follow_whatever_the_type_of_an_index(make_index, batch_size):
    def make():
        order = [make_index(row) for row in random.SystemRandom().sample(range(60), 60)]
        return DataLoader(Rows(60, repr), batch_size, sampler=order, collate_fn=np.atleast_1d)

    seen = list(itertools.islice(loader := make(), 9))
    (again := make()).load_state_dict(stored(loader.state_dict()))
    with pytest.warns(MemsafeWarning, match="another order.*had not been delivered") as caught:
        seen += again
    assert sorted(np.concatenate(seen)) == sorted(repr(make_index(row)) for row in range(60))
    assert [each.filename for each in caught] == [__file__]


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize(
    "order",
    [
        lambda: {"sampler": iter(kinds.Unseeded(60)), "batch_size": 4},
        lambda: {"batch_sampler": torch.tensor(list(kinds.Unseeded(60))).split(4)},
        lambda: {"sampler": BatchSampler(kinds.Unseeded(60), 4, False), "batch_size": None},
    ],
    ids=["used up by one pass", "tensors as batches", "lists as indices"],
)
def test_nothing_is_lost_however_the_batches_are_given(order):
    def make():
        return DataLoader(np.arange(60), **order(), collate_fn=plain)

    seen = list(itertools.islice(loader := make(), 6))
    (again := make()).load_state_dict(loader.state_dict())
    assert sorted(itertools.chain(*seen, *again)) == list(range(60))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=needs_fork)])
def test_an_epoch_with_fewer_batches_than_had_been_drawn_loses_nothing(workers):
    def make(budget):
        return DataLoader(range(24), batch_sampler=kinds.ByBudget(range(24), budget), num_workers=workers)

    state, rest = split(make(5), 8)
    (same := make(5)).load_state_dict(state)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert [batch.tolist() for batch in same] == [batch.tolist() for batch in rest]
    (shorter := make(30)).load_state_dict(state)
    with pytest.warns(MemsafeWarning, match="another order"):
        assert torch.equal(torch.cat(list(shorter)), torch.cat(rest))


def test_a_setting_that_the_user_changes_is_not_taken_for_a_counter():
    def make(budget):
        return DataLoader(range(24), batch_sampler=kinds.ByBudget(kinds.CountsAtStart(24), budget))

    list(loader := make(5))
    loader.batch_sampler.budget = 9
    list(loader)
    (again := make(30)).load_state_dict(loader.state_dict())
    loader.batch_sampler.budget = 30
    assert [batch.tolist() for batch in again] == [batch.tolist() for batch in loader]


class Files:
    def __init__(self, count):
        self.table = {"paths": 0}
        self.paths = list(range(count))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return index


@pytest.mark.parametrize("dataset", [range, Files, lambda rows: torch.utils.data.Subset(Files(99), range(rows))])
@pytest.mark.parametrize("sampler", [lambda rows: None, kinds.Shuffle, kinds.Unseeded])
@pytest.mark.parametrize("rows", [18, 22])
def test_another_dataset_length_is_refused_in_mid_epoch_and_not_between_epochs(dataset, sampler, rows):
    state, _ = split(first := DataLoader(dataset(20), 2, sampler=sampler(20)), 3)
    loader = DataLoader(dataset(rows), 2, sampler=sampler(rows))
    with pytest.raises(ValueError, match=f"length was 20 and is {rows}.*same data"):
        loader.load_state_dict(state)
    loader.load_state_dict(first.state_dict())
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(rows))


def test_a_sampler_over_part_of_the_dataset_is_not_taken_for_another_length():
    state, rest = split(loader := DataLoader(range(99), 2, sampler=RandomSampler(range(20))), 3)
    loader.load_state_dict(state)
    assert torch.equal(torch.cat(list(loader)), torch.cat(rest))


def test_a_stock_shuffle_with_another_seed_is_refused_unless_it_need_not_be_exact():
    def make(seed, **options):
        return DataLoader(
            range(40), 4, sampler=torch.utils.data.DistributedSampler(range(40), 1, 0, seed=seed), **options
        )

    state, _ = split(make(0), 3)
    (strict := make(1, exact=True)).load_state_dict(state)
    with pytest.raises(ValueError, match=r"another order.*exact=False"):
        iter(strict)
    (loose := make(1, exact=False)).load_state_dict(state)
    with pytest.warns(MemsafeWarning, match="may repeat or miss"):
        assert len(list(loose)) == 7
