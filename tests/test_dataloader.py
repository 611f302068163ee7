"""The class as users meet it: arguments, plan, warnings and figures."""

import copy
import inspect
import logging
import multiprocessing
import pickle
import time
import warnings

import pytest
import torch
from torch.utils.data import DataLoader as Stock

import memsafe
from memsafe import MemsafeWarning, SafeDataLoader
from memsafe._loader import config
from tests.datasets import Images, Pids, Rows, Shards
from tests.oracle import MIB, global_state, needs_fork
from tests.scripts import run_script


def test_it_is_a_subclass_with_every_stock_argument_in_place():
    assert memsafe.DataLoader is SafeDataLoader and issubclass(SafeDataLoader, Stock)
    ours = inspect.signature(SafeDataLoader.__init__).parameters
    for position, (name, theirs) in enumerate(inspect.signature(Stock.__init__).parameters.items()):
        assert (list(ours).index(name), ours[name].default, ours[name].kind) == (position, theirs.default, theirs.kind)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"num_workers": "two"},
        {"num_workers": None},
        {"num_workers": 1.5},
        {"batch_size": 0},
        {"batch_size": 2.5},
        {"batch_size": None, "drop_last": True},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"num_workers": 1, "prefetch_factor": -1},
        {"num_workers": 1, "prefetch_factor": 0},
        {"num_workers": 1, "prefetch_factor": 1.5},
        {"persistent_workers": True},
        {"shuffle": True, "sampler": [0]},
        {"batch_size": 2, "batch_sampler": [[0]]},
        {"multiprocessing_context": "spawn"},
        {"num_workers": 1, "multiprocessing_context": "teleport"},
        {"num_workers": 1, "multiprocessing_context": 3},
        {"generator": 7},
        {"collate_fn": 7},
        {"sampler": 7},
        {"no_such_argument": 1},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*_MultiProcessingDataLoaderIter.__del__")  # Stock's, when it is half built.
def test_a_bad_argument_gets_stocks_exception_type(options):
    def error_type(loader_class):
        # A kept traceback would leave stock's queues to the collector, which can close their pipes twice.
        try:
            list(loader_class(Images(4), **options))
        except Exception as error:
            return type(error)
        pytest.fail("the argument was accepted")

    assert issubclass(error_type(SafeDataLoader), error_type(Stock))


def test_the_constructor_reads_nothing_draws_nothing_and_starts_nothing():
    read = []
    before, method = global_state(), multiprocessing.get_start_method(allow_none=True)
    SafeDataLoader(Rows(9, read.append), 2, shuffle=True, num_workers=3, pin_memory=True)
    assert (read, global_state(), multiprocessing.active_children()) == ([], before, [])
    assert multiprocessing.get_start_method(allow_none=True) == method


def test_importing_the_package_does_not_import_torch(tmp_path):
    output, errors = run_script(tmp_path, "import sys, memsafe; memsafe.snapshot(); print('torch' in sys.modules)")
    assert (output.strip(), errors) == ("False", "")


def test_attributes_keep_what_was_asked_and_repr_shows_the_plan_beside_it(monkeypatch):
    monkeypatch.setattr(config, "cpus_per_rank", lambda: 2)
    loader = SafeDataLoader(Images(9), 2, num_workers=6, prefetch_factor=3)
    assert (loader.num_workers, loader.plan.num_workers, loader.plan.prefetch_factor) == (6, 2, 3)
    assert "num_workers=6 (planned 2), prefetch_factor=3," in repr(loader)
    assert loader.plan.reasons == ("running 2 workers at once, not 6: this rank has 2 usable CPUs",)
    assert loader.plan.reasons[0] in str(loader.plan)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no accelerator")
def test_with_plenty_of_memory_it_is_silent_and_does_not_pin_without_an_accelerator(capfd):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.filterwarnings("ignore", "This process .* is multi-threaded")
        loader = SafeDataLoader(Images(24), 2, num_workers=4, pin_memory=True)
        assert len(list(loader)) == 12
    assert not loader.plan.pin_memory and "no accelerator" in loader.plan.reasons[0]
    assert capfd.readouterr() == ("", "")


def test_an_absurd_number_of_workers_is_pointed_out():
    with pytest.warns(MemsafeWarning, match="not 5000") as caught:
        SafeDataLoader(Images(4), num_workers=5000)
    assert len(caught) == 1


@needs_fork
def test_real_sizes_lower_the_prefetch_with_one_warning_at_the_users_line(caplog, still_heap):
    caplog.set_level(logging.INFO, "memsafe")
    loader = SafeDataLoader(Images(60, 2), 2, num_workers=2, prefetch_factor=30, memory_budget="100MiB")
    assert loader.plan.prefetch_factor == 30
    with pytest.warns(MemsafeWarning, match=r"prefetching \d+ batches, not 60. One batch is 4 MiB") as caught:
        for _ in range(2):
            assert sum(1 for _ in loader) == 30
    assert [each.filename for each in caught if each.category is MemsafeWarning] == [__file__]
    assert loader.plan.num_workers * loader.plan.prefetch_factor * 4 < 100 and loader.prefetch_factor == 30
    stats = loader.stats()
    assert (stats.batches, stats.restarts) == (60, 0) and 4 * MIB < stats.peak_bytes <= 1.1 * 100 * MIB
    assert "one batch is 4 MiB" in stats.plan_changes[0].reason and stats.plan_changes[0].reason in caplog.text


def test_stats_count_the_time_spent_waiting_and_not_the_step():
    loader = SafeDataLoader(Pids(3, seconds=0.05))
    started_at = time.perf_counter()
    for _ in loader:
        time.sleep(0.1)
    assert 0.13 <= loader.stats().wait_seconds <= time.perf_counter() - started_at - 0.27
    assert "waited for data" in str(loader.stats())


@pytest.mark.parametrize("budget", [0, -5, "lots", "2 parsecs", "150%", "", float("nan")])
def test_a_bad_budget_is_refused_at_once(budget):
    with pytest.raises(ValueError, match="memory_budget"):
        SafeDataLoader(Images(4), memory_budget=budget)


def test_the_environment_sets_the_default_budget(monkeypatch):
    monkeypatch.setenv("MEMSAFE_MEMORY_BUDGET", "a lot")
    with pytest.raises(ValueError, match="MEMSAFE_MEMORY_BUDGET"):
        SafeDataLoader(Images(4))
    assert SafeDataLoader(Images(4), memory_budget="1GiB").memory_budget == "1GiB"
    monkeypatch.setenv("MEMSAFE_MEMORY_BUDGET", "3 MiB")
    with pytest.raises(memsafe.MemoryLimitError, match="memory_budget is 3 MiB, but one worker and one batch need"):
        list(SafeDataLoader(Images(8, 2), 2, num_workers=1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_a_loader_can_be_copied_after_use(clone):
    loader = SafeDataLoader(Images(6), 2, num_workers=1)
    next(iter(loader))
    assert len(list(clone(loader))) == 3


def test_a_shallow_copy_keeps_its_own_position():
    loader = SafeDataLoader(range(6), 2)
    twin = copy.copy(loader)
    next(iter(loader))
    assert (loader.stats().batches, twin.stats().batches) == (1, 0)


def test_settings_changed_after_construction_take_effect():
    loader = SafeDataLoader(Pids(6), None, num_workers=2)
    loader.num_workers = 0
    assert set(loader) == {multiprocessing.current_process().pid} and loader.plan.num_workers == 0


def test_an_iterable_that_outruns_its_length_gets_stocks_warning():
    class Short(Shards):
        def __len__(self):
            return 2

    loader = SafeDataLoader(Short([4]), None)
    assert len(loader) == 2
    with pytest.warns(UserWarning, match="Length of IterableDataset .* was reported to be 2"):
        list(loader)


class WithOwnNames(SafeDataLoader):
    sample_timeout = "soon"

    def __init__(self, dataset, **options):
        super().__init__(dataset, **options)
        self.on_error = print


def test_a_subclass_keeps_attributes_that_have_the_names_of_newer_options():
    loader = WithOwnNames(range(3))
    assert len(list(loader)) == 3 and (loader.on_error, loader.sample_timeout) == (print, "soon")
    with pytest.warns(MemsafeWarning, match="replaced 1 bad sample"):
        assert len(list(WithOwnNames(Rows(3, lambda index: 1 / index), on_error="replace"))) == 3
