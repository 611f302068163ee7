import random
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler, IterableDataset, Subset, get_worker_info

from memsafe import MemsafeWarning, SafeDataLoader
from tests.datasets import Box, Images, Rows, Shards
from tests.oracle import assert_same, assert_same_epochs


def said(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run()
    return [str(each.message) for each in caught if each.category is MemsafeWarning]


class Unsharded(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("rows", [range(20), range(3), torch.rand(9, 5000)])
def test_an_iterable_that_gives_every_worker_the_same_rows_is_reported_once(rows):
    [message] = said(lambda: assert_same_epochs(Unsharded(rows), 4, epochs=2, num_workers=3))
    assert "each row comes 3 times" in message


@pytest.mark.parametrize(("dataset", "workers"), [(Shards([9, 9]), 2), (Unsharded(range(9)), 1), (Unsharded([]), 2)])
def test_a_correct_iterable_is_not_reported(dataset, workers):
    assert not said(lambda: list(SafeDataLoader(dataset, 2, num_workers=workers)))


class Jittered(Images):
    def __init__(self, draws=True):
        super().__init__(12)
        self.draws, self.steps = draws, [Box(np.random.default_rng(0))]

    def __getitem__(self, index):
        return index + (self.steps[0].contents.random() if self.draws else 0)


def reseed(_):
    info = get_worker_info()
    info.dataset.steps[0].contents = np.random.default_rng(info.seed)


def test_a_generator_that_all_workers_share_is_reported_once_by_its_path():
    [message] = said(lambda: assert_same_epochs(Subset(Jittered(), range(12)), 2, epochs=2, num_workers=2))
    assert "`dataset.dataset.steps[0].contents`" in message


@pytest.mark.parametrize(
    "options",
    [{"dataset": Jittered(), "worker_init_fn": reseed}, {"dataset": Jittered(draws=False)}],
    ids=["reseeded", "unused"],
)
def test_a_harmless_generator_is_not_reported(options):
    assert not said(lambda: list(SafeDataLoader(batch_size=2, num_workers=2, **options)))


class Drawing:
    def __init__(self, kind):
        self.generator = kind(0)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.generator.random()


def reseed_and_draw(_):
    """After one draw, the next few change only a Mersenne Twister's position, which is the same in every worker."""
    info = get_worker_info()
    info.dataset.generator.seed(info.seed % 2**32)
    info.dataset.generator.random()


@pytest.mark.parametrize("kind", [np.random.RandomState, random.Random])
@pytest.mark.parametrize(("init", "warnings_due"), [(None, 1), (reseed_and_draw, 0)])
def test_generators_are_told_apart_by_their_seed_and_not_their_position(kind, init, warnings_due):
    loader = SafeDataLoader(Drawing(kind), 2, num_workers=2, worker_init_fn=init)
    assert len(said(lambda: list(loader))) == warnings_due


@pytest.mark.parametrize(
    ("shuffle", "sets_epoch", "warnings_due"), [(True, False, 1), (True, True, 0), (False, False, 0)]
)
def test_a_forgotten_set_epoch_is_reported_once(shuffle, sets_epoch, warnings_due):
    def program(loader_class):
        sampler = DistributedSampler(range(20), 2, 0, shuffle)
        loader = loader_class(range(20), 2, sampler=sampler)
        yield next(iter(loader))
        for epoch in range(3):
            if sets_epoch:
                sampler.set_epoch(epoch)
            yield from loader

    assert ["set_epoch" in message for message in said(lambda: assert_same(program))] == [True] * warnings_due


@pytest.mark.parametrize(
    ("shuffles", "sets_epoch", "warnings_due"), [(True, False, 1), (True, True, 0), (False, False, 0)]
)
def test_a_forgotten_set_epoch_of_any_sampler_is_reported_once(shuffles, sets_epoch, warnings_due):
    class Balanced:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            rows = np.random.default_rng(self.epoch).permutation(40) if shuffles else np.arange(40)
            return iter(rows.reshape(5, 8).tolist())

    def program(loader_class):
        loader = loader_class(range(40), batch_sampler=Balanced())
        for epoch in range(3):
            if sets_epoch:
                loader.batch_sampler.set_epoch(epoch)
            yield from loader

    texts = said(lambda: assert_same(program))
    assert ["Balanced's `set_epoch`" in text for text in texts] == [True] * warnings_due


class SeededByIndex(Images):
    def __init__(self):
        super().__init__(12)
        self.generators = torch.Generator(), np.random.RandomState(0), random.Random(0)

    def __getitem__(self, index):
        self.generators[0].manual_seed(index), self.generators[1].seed(index), self.generators[2].seed(index)
        self.dead = weakref.proxy(Box(None))
        return index


def test_a_generator_that_is_seeded_for_each_sample_is_not_reported():
    assert not said(lambda: list(SafeDataLoader(SeededByIndex(), 2, num_workers=2)))


MODULE_RNG = np.random.default_rng(0)


class OnClass:
    rng = np.random.RandomState(0)

    def __call__(self, _):
        return self.rng.random()


def from_module(_):
    return MODULE_RNG.random()


def in_closure():
    rng = random.Random(0)
    return lambda index: sum(rng.random() for _ in range(200 * index + 1))


def two_epochs(dataset, **options):
    loader = SafeDataLoader(dataset, 2, **options)
    return said(lambda: [list(loader), list(loader)])


@pytest.mark.parametrize(("workers", "what"), [(2, "every worker"), (1, "every epoch")])
@pytest.mark.parametrize(
    ("make", "name"), [(OnClass(), "OnClass.rng`"), (from_module, ".MODULE_RNG`"), (in_closure(), ".rng`")]
)
def test_a_generator_on_a_class_in_a_module_or_in_a_closure_is_reported(make, name, workers, what):
    [message] = two_epochs(Rows(12, make), num_workers=workers, shuffle=True)
    assert name in message and message.startswith(what)


def seed_by_id(worker_id):
    get_worker_info().dataset.generator.seed(worker_id)


@pytest.mark.parametrize(
    ("options", "warnings_due"),
    [
        ({"worker_init_fn": seed_by_id, "num_workers": 2}, 1),
        ({"worker_init_fn": reseed_and_draw, "num_workers": 1}, 0),
        ({"persistent_workers": True, "num_workers": 1}, 0),
        ({"num_workers": 0}, 0),
    ],
)
def test_a_generator_is_reported_only_if_an_epoch_really_repeats(options, warnings_due):
    assert len(two_epochs(Drawing(random.Random), **options)) == warnings_due


def test_a_look_at_the_first_batch_is_not_a_repeated_epoch():
    loader = SafeDataLoader(dataset := Drawing(random.Random), 2, num_workers=1)

    def run():
        next(iter(loader))
        for epoch in range(2):
            dataset.generator.seed(epoch)
            list(loader)

    assert not said(run)


class SeedsThenDraws(SeededByIndex):
    def __getitem__(self, index):
        self.fresh = np.random.default_rng(super().__getitem__(index))
        first, second, third = self.generators
        return torch.rand((), generator=first) + second.rand() + third.random() + self.fresh.random()


class ShufflesShards(IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        info = get_worker_info()
        return iter(self.rng.sample(range(20), 20)[info.id :: info.num_workers])


@pytest.mark.parametrize("dataset", [SeedsThenDraws(), ShufflesShards()], ids=["by index", "shards"])
def test_numbers_that_are_meant_to_repeat_are_not_reported(dataset):
    assert not two_epochs(dataset, num_workers=2)
