import copy
import pickle
import warnings

import pytest
from torch.utils.data import DataLoader as Stock
from torch.utils.data.dataloader import _BaseDataLoaderIter

import memsafe
from tests.datasets import Images
from tests.integrations.loaders import Endless, Graphs, Negating, OwnIterator, Witnessed, epochs


@pytest.fixture(autouse=True)
def torch_is_left_as_it_was():
    def members():
        return [{k: v for k, v in vars(kind).items() if k != "__slotnames__"} for kind in (Stock, _BaseDataLoaderIter)]

    before = members()
    yield
    memsafe.uninstall()
    assert members() == before


@pytest.mark.parametrize("kind", [Stock, Graphs, Negating])
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=["direct", "workers"])
def test_stock_loaders_and_their_subclasses_get_the_engine_and_keep_their_batches(kind, options):
    expected, _ = epochs(kind(Witnessed(), 3, shuffle=True, **options))
    with memsafe.install(), warnings.catch_warnings():
        warnings.simplefilter("error", memsafe.MemsafeWarning)
        loader = kind(Witnessed(), 3, shuffle=True, **options)
        assert epochs(loader) == (expected, {True})
        assert type(loader) is kind and loader.stats().batches == 8 and not loader.plan.pin_memory
        assert not hasattr(loader, "state_dict")


def test_a_loader_that_starts_as_it_is_built_is_served():
    memsafe.install()
    assert epochs(Endless(Witnessed()), 1)[1] == {True}


def test_installing_twice_is_undone_by_one_uninstall():
    loader = Stock(Witnessed())
    memsafe.install()
    memsafe.install()
    assert epochs(loader)[1] == {True}
    memsafe.uninstall()
    assert epochs(loader)[1] == {False} and not hasattr(loader, "plan")


def test_leaving_a_block_puts_back_what_held_before_it():
    heavy = Stock(Images(4, 2), 2, num_workers=1)
    memsafe.install()
    with memsafe.install(memory_budget="3MiB"), pytest.raises(memsafe.MemoryLimitError):
        memsafe.install()
        list(heavy)
    assert len(list(heavy)) == 2 and heavy.stats().batches >= 2


@pytest.mark.parametrize("build", [memsafe.DataLoader, lambda *args, **kwargs: memsafe.wrap(Stock(*args, **kwargs))])
def test_the_budget_reaches_safe_loaders_that_have_none_until_it_is_undone(build):
    with memsafe.install(memory_budget="3MiB"), pytest.raises(memsafe.MemoryLimitError, match="3 MiB"):
        loader = build(Images(4, 2), 2, num_workers=1)
        assert len(list(memsafe.wrap(loader, memory_budget="1GiB"))) == 2
        list(loader)
    assert len(list(loader)) == 2


def test_installing_again_changes_only_the_options_that_are_given():
    memsafe.install(memory_budget="1GiB", exact=True)
    memsafe.install(memory_budget="2GiB")
    assert memsafe.DataLoader(range(4))._options[:2] == ("2GiB", True)
    memsafe.install(exact=False)
    assert memsafe.DataLoader(range(4))._options[:2] == ("2GiB", False)


def test_leaving_a_block_installs_again_what_was_undone_inside_it():
    memsafe.install()
    with memsafe.install():
        memsafe.uninstall()
    assert epochs(Stock(Witnessed()))[1] == {True}


def test_persistent_workers_that_started_earlier_get_one_warning():
    loader = Stock(Witnessed(2), num_workers=1, persistent_workers=True)
    list(loader)
    memsafe.install()
    with pytest.warns(memsafe.MemsafeWarning, match="started before install.*before its first epoch") as caught:
        assert epochs(loader)[1] == {False}
    assert len(caught) == 1


def test_a_bad_option_is_refused_and_installs_nothing():
    with pytest.raises(TypeError, match="exact"):
        memsafe.install(exact="yes")
    assert epochs(Stock(Witnessed()))[1] == {False}


def test_copies_and_pickles_carry_nothing_of_memsafe():
    memsafe.install()
    loader = Stock(range(4))
    list(loader)
    assert copy.copy(loader).stats().batches == copy.deepcopy(loader).stats().batches == 0
    assert b"memsafe." not in pickle.dumps(loader) and loader.stats().batches == 4


def test_a_loaders_own_attribute_wins_over_plan():
    memsafe.install()
    loader = Stock(range(4))
    loader.plan = "mine"
    assert len(list(loader)) == 4 and loader.plan == "mine"


def test_a_loader_that_goes_round_the_engine_gets_one_warning():
    memsafe.install()
    with pytest.warns(memsafe.MemsafeWarning, match="not protected for this OwnIterator") as caught:
        assert epochs(OwnIterator(Witnessed()))[1] == {False}
    assert len(caught) == 1
