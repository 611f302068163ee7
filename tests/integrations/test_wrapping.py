import copy
import pickle

import pytest
from torch.utils.data import DataLoader as Stock
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter

import memsafe
from memsafe import SafeDataLoader, wrap
from tests.datasets import Images
from tests.integrations.loaders import Endless, Graphs, Negating, OwnIterator, OwnLoop, Threads, Witnessed, epochs
from tests.oracle import HAS_FORK

WORKERS = 2 if HAS_FORK else 0


@pytest.mark.parametrize("kind", [Stock, Graphs, Negating])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=["direct", "workers"])
def test_a_twin_has_the_same_batches_and_class_and_the_original_is_left_alone(kind, options):
    original = kind(Witnessed(), 3, shuffle=True, **options)
    twin = wrap(original)
    (rows, makers), (stock_rows, stock_makers) = epochs(twin), epochs(original)
    assert rows == stock_rows and (makers, stock_makers) == ({True}, {False})
    assert isinstance(twin, kind) and isinstance(twin, SafeDataLoader) and type(original) is kind
    assert twin.stats().batches == 8 and wrap(twin) is twin


@pytest.mark.parametrize("kind", [Stock, Graphs, Negating, SafeDataLoader])
@pytest.mark.parametrize(
    "clone",
    [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: type(x)(x.dataset, x.batch_size)],
    ids=["copy", "deepcopy", "pickle", "rebuild"],
)
def test_protection_and_options_outlast_copying_and_rebuilding(kind, clone):
    twin = clone(wrap(wrap(kind(Witnessed(), 3), memory_budget="1GiB"), exact=True))
    assert epochs(twin) == (epochs(kind(Witnessed(), 3))[0], {True})
    assert (twin.memory_budget, twin.exact) == ("1GiB", True) and isinstance(twin, kind)


def test_a_budget_is_kept_to():
    with pytest.raises(memsafe.MemoryLimitError, match="memory_budget is 3 MiB"):
        list(wrap(Stock(Images(8, 2), 2, num_workers=1), memory_budget="3MiB"))


def test_a_twin_can_resume():
    twin, other = (wrap(Graphs(Witnessed(), 3, num_workers=WORKERS)) for _ in range(2))
    next(iter(twin))
    other.load_state_dict(twin.state_dict())
    assert len(list(memsafe.wrap(other, exact=True))) == len(list(other)) == 3


class Summing(Stock):
    def __init__(self, dataset):
        self.scale = 1
        super().__init__(dataset, 2, collate_fn=self.collate)

    def collate(self, samples):
        return sum(samples) * self.scale


def test_a_loaders_own_method_follows_the_twins_attributes():
    original = Summing(range(4))
    twin = wrap(original)
    twin.scale = 10
    assert (list(twin), list(pickle.loads(pickle.dumps(twin))), list(original)) == ([10, 50], [10, 50], [1, 5])


class Shell(Stock):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return self.loader.__iter__()


class Holder(Shell):
    def __init__(self, loader):
        Stock.__init__(self, loader.dataset)
        self.loader = loader


class PartlyOwn(Stock):
    def __iter__(self):
        return super().__iter__() if self.num_workers else _SingleProcessDataLoaderIter(self)


class Final(Stock):
    def __init_subclass__(cls):
        raise TypeError("no subclasses")


class Planner(Stock):
    plan = "its own"


class Closing(Stock):
    def __del__(self):
        pass


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: Witnessed(), "takes a torch DataLoader, not Witnessed"),
        (lambda: OwnIterator(Witnessed()), "iterator of its own"),
        (lambda: OwnLoop(Witnessed()), "iterator of its own"),
        (lambda: PartlyOwn(Witnessed()), "iterator of its own"),
        (lambda: Shell(Stock(Witnessed())), "only passes for a loader"),
        (lambda: Holder(Stock(Witnessed())), "another loader that it holds"),
        (lambda: Final(Witnessed()), "cannot be subclassed"),
        (lambda: Endless(Witnessed()), "running iterator"),
        (lambda: Planner(Witnessed()), "its own `plan`"),
        (lambda: Closing(Witnessed()), "cannot be copied"),
        (lambda: Stock(Witnessed(), num_workers=1, multiprocessing_context=Threads()), "does not start processes"),
    ],
)
def test_what_cannot_be_served_faithfully_is_refused_with_the_reason(build, reason):
    with pytest.raises(TypeError, match=reason):
        wrap(build())


@pytest.mark.parametrize("kind", [Stock, SafeDataLoader])
def test_persistent_workers_that_have_started_are_refused_since_their_random_state_is_out_of_reach(kind):
    loader = kind(Witnessed(2), num_workers=1, persistent_workers=True)
    list(loader)
    with pytest.raises(TypeError, match="before its first use"):
        wrap(loader, exact=True)


def test_a_bad_option_is_refused():
    with pytest.raises(ValueError, match="memory_budget"):
        wrap(Stock(Witnessed()), memory_budget="lots")
