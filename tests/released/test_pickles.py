"""What memsafe 0.2.0 pickled opens, and gives the batches that it gave there."""

import copy
import gzip
import pickle

import pytest

import memsafe
from tests.released.write_pickles import FOLDER, LOADERS, two_epochs
from tests.scripts import run_script

pytestmark = pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")


def load(name):
    pickled, expected = pickle.loads(gzip.decompress((FOLDER / f"{name}.pickle.gz").read_bytes()))
    return pickle.loads(pickled), expected


@pytest.mark.parametrize("name", LOADERS)
def test_a_loader_gives_the_same_batches(name):
    loader, expected = load(name)
    assert two_epochs(loader) == expected


@pytest.mark.parametrize("name", ["checkpoint-direct", "wrapped-options", "prepared-wrapped"])
def test_it_can_be_pickled_again_and_wrapped(name):
    loader, expected = load(name)
    assert two_epochs(memsafe.wrap(copy.deepcopy(loader), on_error="replace")) == expected


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint-stream"])
def test_a_checkpoint_that_it_holds_can_be_saved_again(name):
    loader, expected = load(name)
    loader.load_state_dict(loader.state_dict())
    assert two_epochs(loader) == expected and len(expected[0]) == 3


def test_options_and_figures_are_kept():
    for name in ("options", "wrapped-options"):
        loader, _ = load(name)
        assert (loader.memory_budget, loader.exact) == ("1GiB", True)
    assert loader.on_error == "log"
    assert memsafe.wrap(load("prepared")[0]).memory_budget == "1GiB"
    assert "num_workers='auto'" in repr(load("auto")[0])
    loader, _ = load("used-direct")
    list(loader)
    assert loader.stats().batches == 8 and loader.stats().bad_samples == ()


def test_shared_lists_keep_their_items():
    lists, expected = load("lists")
    assert [list(each) for each in lists] == expected and list(map(len, lists)) == [0, 1, 3]


def test_stats_and_plan_print_as_they_did():
    for name in ("plan", "stats"):
        value, text = load(name)
        assert str(value) == text and value == copy.deepcopy(value)
    assert value.plan_changes[0].plan.num_workers == 1 and value.bad_samples == ()


def test_a_plan_opens_in_a_process_that_has_imported_nothing(tmp_path):
    source = """
        import gzip, pickle, sys
        pickled, text = pickle.load(gzip.open(sys.argv[1]))
        print(str(pickle.loads(pickled)) == text)
    """
    assert run_script(tmp_path, source, FOLDER / "plan.pickle.gz") == ("True\n", "")
