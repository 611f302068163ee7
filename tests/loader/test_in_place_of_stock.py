"""What programs and libraries do with a loader besides looping: copy it, compile around it, or reach into it."""

import copy
import functools
import gc
import inspect
import multiprocessing
import pickle
import pickletools

import pytest
import torch
from torch.utils.data import IterableDataset

import memsafe
from memsafe import DataLoader
from tests.mishaps import said
from tests.oracle import Stock, assert_same, freeze, needs_fork
from tests.scripts import run_script
from tests.warm import TORCH


class Theirs(Stock):
    pass


LOADERS = {
    "persistent": lambda: DataLoader(range(12), 4, num_workers=2, persistent_workers=True, memory_budget="1GiB"),
    "auto": lambda: DataLoader(range(12), 4, num_workers="auto"),
    "wrapped": lambda: memsafe.wrap(Theirs(range(12), 4, num_workers=1, persistent_workers=True), on_error="replace"),
}


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_used_loader_can_be_copied_and_pickled(make, duplicate):
    loader = make()
    expected = freeze(list(loader))
    twin = duplicate(loader)
    assert type(twin) is type(loader) and repr(twin) == repr(loader) and twin._options == loader._options
    assert freeze(list(twin)) == freeze(list(loader)) == expected


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_pickle_keeps_a_loaded_state_and_names_no_private_module(make):
    loader = make()
    next(iter(loader))
    (again := make()).load_state_dict(loader.state_dict())
    pickled = pickle.dumps(again)
    assert not [text for _, text, _ in pickletools.genops(pickled) if str(text).startswith("memsafe._")]
    assert [batch[0] for batch in pickle.loads(pickled)] == [4, 8]


def epoch(loader):
    total = torch.zeros(())
    for batch in loader:
        total = total + batch.sin().sum()
    return total


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("installed", [False, True])
def test_a_compiled_function_may_loop_over_a_loader(workers, installed):
    torch.compiler.reset()
    graphs = []

    def backend(graph, _):
        graphs.append(graph.code)
        return graph

    expected = epoch(Stock(torch.arange(16.0), 4))
    with memsafe.install():
        loader = (Stock if installed else DataLoader)(torch.arange(16.0), 4, num_workers=workers)
        assert torch.equal(torch.compile(epoch, backend=backend)(loader), expected)
        batches, step = iter(loader), torch.compile(lambda each: next(each).sum(), backend=backend)
        assert sum(int(step(batches)) for _ in range(4)) == 120
    assert graphs and not any("torch.stack" in code or "random_" in code for code in graphs)


def test_iterators_that_are_alive_at_exit_print_nothing(tmp_path):
    source = """
        import memsafe, os
        if __name__ == "__main__":
            os.kept = [iter(memsafe.DataLoader(range(99), num_workers=workers)) for workers in (0, 1, "auto")]
            for each in os.kept:
                next(each)
    """
    assert run_script(tmp_path, source, imported=TORCH) == ("", "")


def endless(base):
    class Endless(base):
        """As Ultralytics has it: one iterator for good, whose workers are terminated one by one."""

        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            once = self.batch_sampler
            vars(self)["batch_sampler"] = (batch for _ in iter(int, 1) for batch in once)
            self.iterator = super().__iter__()

        def close(self):
            for worker in self.iterator._workers:
                if worker.is_alive():
                    worker.terminate()
            self.iterator._shutdown_workers()

    return Endless


@needs_fork
def test_a_subclass_can_end_its_workers_through_stocks_private_names():
    with said() as texts:
        loader = endless(DataLoader)(range(6), 3, num_workers=2)
        assert [next(loader.iterator).tolist() for _ in range(3)] == [[0, 1, 2], [3, 4, 5], [0, 1, 2]]
        assert {each.pid for each in loader.iterator._workers} == {
            each.pid for each in multiprocessing.active_children()
        }
        loader.close()
        assert not multiprocessing.active_children() and loader.iterator._shutdown
        del loader
    assert not texts


@pytest.mark.parametrize("workers", [0, 1])
def test_private_names_of_the_iterator_have_stocks_values(workers):
    names = "_base_seed _num_workers _drop_last _timeout _persistent_workers _auto_collation _pin_memory"

    def program(loader_class):
        batches = iter(loader := loader_class(range(40), 4, True, num_workers=workers))
        yield batches._next_data(), batches._next_data()
        yield next(batches), batches._next_index(), next(batches._sampler_iter), len(batches)
        yield [getattr(batches, name) for name in names.split()], hasattr(batches, "_workers")
        yield batches._dataset is loader.dataset, batches._collate_fn is loader.collate_fn
        yield from batches
        yield next(batches := iter(loader)), batches._num_yielded

    assert_same(program)


class Counted(IterableDataset):
    def __iter__(self):
        return iter(range(8))


@pytest.mark.parametrize("dataset", [range(8), Counted()])
def test_a_fetcher_can_be_called_and_replaced(dataset):
    def program(loader_class):
        batches = iter(loader_class(dataset, 2))
        yield (fetcher := batches._dataset_fetcher).fetch([7, 6])
        batches._dataset_fetcher = type(fetcher)(fetcher.dataset, True, sum, False)
        yield from batches

    assert_same(program)


def test_a_keyword_of_a_later_torch_is_passed_on_with_a_warning(monkeypatch):
    stock_init = Stock.__init__

    @functools.wraps(stock_init)
    def init(self, *arguments, worker_method="process", **options):
        stock_init(self, *arguments, **options)
        self.worker_method = worker_method

    signature = inspect.signature(stock_init)
    added = inspect.Parameter("worker_method", inspect.Parameter.KEYWORD_ONLY, default="process")
    init.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    monkeypatch.setattr(Stock, "__init__", init)
    with pytest.warns(memsafe.MemsafeWarning, match="`worker_method` is newer"):
        assert DataLoader(range(4), worker_method="thread").worker_method == "thread"
    with pytest.raises(TypeError, match="unexpected keyword argument 'workers'"):
        DataLoader(range(4), workers=2)


class Flushing:
    def __init__(self, path):
        self.path, self.was_read = path, False

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.was_read = True
        return index

    def __del__(self):
        if self.was_read:
            self.path.touch()


def test_a_worker_that_is_not_forked_finalises_its_dataset(tmp_path):
    method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
    list(DataLoader(Flushing(tmp_path / "flushed"), num_workers=1, multiprocessing_context=method))
    assert (tmp_path / "flushed").exists()


class DataModule:
    def __init__(self):
        self.loader = DataLoader(range(8), 2, num_workers=1, persistent_workers=True, collate_fn=self.collate)

    def collate(self, rows):
        return rows


@needs_fork
def test_persistent_workers_end_with_an_owner_that_their_collate_fn_holds():
    assert len(list(DataModule().loader)) == 4
    gc.collect()
    assert not multiprocessing.active_children()
