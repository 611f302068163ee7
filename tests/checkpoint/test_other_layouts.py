"""An epoch that goes on with other ranks, another batch size or other workers has each sample once."""

import itertools
import random
from collections import Counter

import pytest
import torch
from torch.utils.data import DistributedSampler, RandomSampler, SubsetRandomSampler

from memsafe import DataLoader, MemsafeWarning
from memsafe._checkpoint import checkpoint
from memsafe._loader import state as loader_state
from memsafe._sampling.samplers import samplers
from tests.checkpoint import samplers as kinds
from tests.checkpoint.test_resume import RELEASED, split, stored
from tests.datasets import Shards
from tests.oracle import HAS_FORK, needs_fork, seed_all, seeds

pytestmark = pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")


def distributed(kind=DistributedSampler, alone=None, **options):
    def order(rows, size, ranks, rank):
        if ranks == 1 and alone is not None:
            return {"batch_size": size, **alone(rows)}
        return {"batch_size": size, "sampler": kind(range(rows), ranks, rank, **options)}

    return order


def by_batch(rows, size, ranks, rank):
    if ranks == 1:
        return {"batch_size": size, "sampler": kinds.Shuffle(rows)}
    return {"batch_sampler": kinds.EveryNthBatch(kinds.Shuffle(rows), size, ranks, rank)}


ORDERS = {
    "stock": distributed(seed=5),
    "shuffle alone": distributed(alone=lambda rows: {"shuffle": True}),
    "generator alone": distributed(alone=lambda rows: {"shuffle": True, "generator": torch.Generator().manual_seed(1)}),
    "in order alone": distributed(alone=lambda rows: {}),
    "unseeded alone": distributed(alone=lambda rows: {"sampler": kinds.Unseeded(rows)}),
    "unshuffled": distributed(shuffle=False),
    "backwards": distributed(kinds.Backwards),
    "blocks": distributed(kinds.Blocks),
    "held": distributed(lambda *arguments: kinds.Holder(DistributedSampler(*arguments))),
    "sharding": distributed(
        lambda rows, *share: kinds.Sharding(kinds.Shuffle(len(rows)), *share),
        alone=lambda rows: {"sampler": kinds.Shuffle(rows)},
    ),
    "by batch": by_batch,
}


def build(order, rows, size, ranks, rank, workers=0, epoch=3, **options):
    loader = DataLoader(range(rows), **order(rows, size, ranks, rank), num_workers=workers, **options)
    set_epoch(loader, epoch)
    return loader


def set_epoch(loader, epoch):
    for sampler in samplers(loader):
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(epoch)


def lists(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("seed", seeds(3, 20))
@pytest.mark.parametrize("name", ORDERS)
def test_each_sample_arrives_once_through_any_changes_of_layout(name, seed):
    rng = random.Random(f"{name} {seed}")
    rows, seen, states, layout = rng.randint(120, 200), Counter(), [], None
    stages = rng.randint(2, 4)
    for stage in range(1, stages + 1):
        if not layout or rng.random() < 0.8:
            layout = rng.randint(1, 4), rng.randint(1, 4), int(HAS_FORK and rng.random() < 0.04)
        (size, ranks, workers), steps = layout, rng.randint(0, 2) if stage < stages else None
        loaded, states, counts = states and rng.choice(states), [], set()
        for rank in range(ranks):
            seed_all(stage * 10 + rank)
            loader = build(ORDERS[name], rows, size, ranks, rank, workers)
            if loaded:
                loader.load_state_dict(loaded)
            batches = lists(itertools.islice(iter(loader), steps))
            assert all(len(batch) == size for batch in batches[:-1])
            seen.update(itertools.chain(*batches))
            counts.add(len(batches))
            states.append(stored(loader.state_dict()))
        assert len(counts) == 1
    assert sorted(seen) == list(range(rows))
    assert seen.total() - rows < (ranks * size if name == "by batch" else ranks)
    if ranks > 1:
        set_epoch(loader, 4)
        assert lists(loader) == lists(build(ORDERS[name], rows, size, ranks, rank, epoch=4))


@pytest.mark.parametrize(
    ("name", "layouts"),
    [
        ("stock", [(5, 2), (5, 2), (5, 2)]),
        ("blocks", [(2, 3), (None, 2), (4, 1)]),
        ("blocks", [(None, 4), (2, 3)]),
        ("generator alone", [(2, 3), (2, 1), (2, 2)]),
    ],
)
def test_a_state_that_came_from_another_rank_or_layout_can_be_handed_on(name, layouts):
    seen, state = [], None
    for stage, (size, ranks) in enumerate(layouts, 1):
        for rank in reversed(range(ranks)):
            seed_all(stage * 10 + rank)
            loader = build(ORDERS[name], 60, size, ranks, (rank + stage) % ranks)
            if state:
                loader.load_state_dict(state)
            batches = itertools.islice(loader, 3 if stage < len(layouts) else None)
            seen += [index for batch in batches for index in torch.as_tensor(batch).view(-1).tolist()]
        state = loader.state_dict()
    assert sorted(seen) == list(range(60))


@pytest.mark.parametrize("name", ["stock", "backwards", "by batch"])
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=needs_fork)])
def test_the_rest_of_an_epoch_resumes_with_the_same_batches(name, workers):
    loader = build(ORDERS[name], 101, 3, 3, 1, workers)
    loader.load_state_dict(split(build(ORDERS[name], 101, 4, 2, 0), 3)[0])
    state, rest = split(loader, 2)
    (again := build(ORDERS[name], 101, 3, 3, 1, workers)).load_state_dict(state)
    assert lists(again) == lists(rest) and len(rest) == 7


@pytest.mark.parametrize(("size", "ranks"), [(5, 1), (4, 2)])
def test_a_large_state_of_one_of_torchs_samplers_lists_no_samples_and_needs_none(size, ranks, monkeypatch):
    monkeypatch.setattr(loader_state, "_MAX_SPARE_TALLY_BYTES", 0)
    order = distributed(
        lambda rows, *share: kinds.Sharding(SubsetRandomSampler(rows), *share),
        alone=lambda rows: {"sampler": SubsetRandomSampler(range(rows))},
    )
    state, rest = split(build(order, 60, 4, 1, 0), 3)
    assert checkpoint.from_state(state).drawn.seen is None
    seen = []
    for rank in range(ranks):
        (loader := build(order, 60, size, ranks, rank)).load_state_dict(state)
        seen += torch.cat(list(loader)).tolist()
    assert sorted(seen) == sorted(torch.cat(rest).tolist())


def test_the_change_is_reported_at_the_users_line():
    loader = build(ORDERS["stock"], 40, 5, 3, 0)
    with pytest.warns(MemsafeWarning, match="batch_size was 2 and is 5; the number of ranks was 2 and is 3") as caught:
        loader.load_state_dict(split(build(ORDERS["stock"], 40, 2, 2, 0), 3)[0])
    assert [each.filename for each in caught] == [__file__]


def test_another_batch_size_keeps_the_order_in_one_process():
    state, rest = split(DataLoader(range(50), 4, True), 3)
    (loader := DataLoader(range(50), 5, True, drop_last=True)).load_state_dict(state)
    assert lists(loader) == torch.cat(rest)[:35].view(-1, 5).tolist()


def test_a_sampler_that_drops_its_tail_repeats_nothing():
    order = distributed(drop_last=True)
    state, _ = split(build(order, 41, 4, 2, 0), 2)
    seen = [index for rank in range(2) for index in list(build(order, 41, 4, 2, rank).sampler)[:8]]
    for rank in range(3):
        (loader := build(order, 41, 4, 3, rank)).load_state_dict(state)
        seen += torch.cat(list(loader)).tolist()
    assert len(seen) == len(set(seen)) == 40


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_a_custom_batch_sampler_keeps_its_limit_and_the_ranks_get_equally_many_batches(ranks):
    def order(rows, budget, ranks, rank):
        return {"batch_sampler": kinds.ByBudget(DistributedSampler(range(rows), ranks, rank), budget)}

    first = [build(order, 90, 14, 2, rank) for rank in range(2)]
    batches = [batch for loader in first for batch in lists(itertools.islice(loader, 4))]
    shares = []
    for rank in range(ranks):
        (loader := build(order, 90, 9, ranks, rank)).load_state_dict(stored(first[1].state_dict()))
        shares.append(lists(loader))
    assert len(set(map(len, shares))) == 1
    assert all(sum(index % 5 + 1 for index in batch) <= 9 for share in shares for batch in share)
    assert sorted(itertools.chain(*batches, *itertools.chain(*shares))) == list(range(90))


class ChoosesOnce(DistributedSampler):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.share = sorted(super().__iter__())

    def __iter__(self):
        return iter(self.share)


class Endless(DistributedSampler):
    def __iter__(self):
        return itertools.cycle(super().__iter__())


@pytest.mark.parametrize(("kind", "cause"), [(ChoosesOnce, "no telling which samples"), (Endless, "not seem to end")])
def test_a_sampler_that_cannot_be_shared_out_again_is_refused(kind, cause):
    list(itertools.islice(first := build(distributed(kind), 40, 2, 2, 0), 3))
    loader = build(distributed(kind), 40, 2, 3, 0)
    with pytest.raises(ValueError, match=f"{cause}.*old settings"):
        loader.load_state_dict(first.state_dict())
        iter(loader)


def test_a_rank_with_a_fixed_share_can_still_change_its_batch_size():
    state, rest = split(build(distributed(ChoosesOnce), 40, 2, 2, 1), 3)
    (loader := build(distributed(ChoosesOnce), 40, 7, 2, 1)).load_state_dict(state)
    assert lists(loader) == torch.cat(rest).view(-1, 7).tolist()


@needs_fork
def test_ranks_that_took_batches_out_of_order_are_refused():
    state, _ = split(build(ORDERS["stock"], 40, 2, 2, 0, workers=1, in_order=False), 3)
    with pytest.raises(ValueError, match="in_order=False"):
        build(ORDERS["stock"], 40, 2, 3, 0).load_state_dict(state)


def test_a_state_that_does_not_name_its_layout_is_refused_for_another():
    state = torch.load(RELEASED / "v2-direct.pt", weights_only=True)["state"]
    with pytest.raises(ValueError, match=r"batch_size was 2 and is 3.*earlier memsafe"):
        DataLoader(range(18), 3, True).load_state_dict(state)


@pytest.mark.parametrize(
    ("options", "world_size", "cause"),
    [({"batch_size": 3}, 2, "batch_size"), ({"num_workers": 1}, 2, "num_workers"), ({}, 3, "ranks was 2 and is 3")],
)
def test_a_stream_is_refused_in_mid_epoch_and_not_between_epochs(options, world_size, cause, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    state, _ = split(first := DataLoader(Shards([12]), 2), 2)
    between = first.state_dict()
    monkeypatch.setenv("WORLD_SIZE", str(world_size))
    loader = DataLoader(Shards([12]), **{"batch_size": 2} | options)
    with pytest.raises(ValueError, match=f"{cause}.*stream cannot be shared out"):
        loader.load_state_dict(state)
    loader.load_state_dict(between)
    assert len(list(loader)) == 12 // loader.batch_size


@pytest.mark.parametrize("replacement", [False, True])
def test_another_ranks_state_is_refused_if_this_ranks_order_is_lost(replacement, monkeypatch):
    def loader_of(rank, **options):
        monkeypatch.setenv("RANK", str(rank))
        seed_all(rank)
        return DataLoader(range(40), 4, sampler=RandomSampler(range(40), replacement), **options)

    monkeypatch.setenv("WORLD_SIZE", "2")
    state, _ = split(loader_of(0), 3)
    if not replacement:
        with pytest.raises(ValueError, match=r"from rank 0.*a state on each rank.*exact=False"):
            loader_of(1, exact=True).load_state_dict(state)
    (loader := loader_of(1, exact=replacement)).load_state_dict(state)
    assert len(list(loader)) == 7
