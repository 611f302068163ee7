"""Workers start wherever they can, and the loader carries on where they cannot."""

import errno
import multiprocessing
import os
import sys
import threading
import time

import pytest
import torch
from torch.utils.data import DataLoader as Stock

from memsafe import MemsafeWarning, SafeDataLoader, SharedList
from memsafe._loader import config
from memsafe._system.limits import Space
from memsafe._transport import pickled_spec
from tests.datasets import Box, Images, Pids, Rows, Shards
from tests.oracle import MIB, assert_same, needs_fork
from tests.scripts import run_script
from tests.warm import TORCH


def test_lambdas_and_local_classes_work_under_spawn():
    class Local(Box):
        pass

    factors = torch.tensor([1]), SharedList([2])
    dataset = Rows(4, lambda index: int(factors[0]) * factors[1][0] * index)
    batches = list(SafeDataLoader(dataset, 2, num_workers=1, collate_fn=Local, multiprocessing_context="spawn"))
    assert batches == [Local([0, 2]), Local([4, 6])]


def test_a_class_that_a_spawned_worker_cannot_find_by_name_is_sent_to_it(tmp_path):
    source = """
        import collections, memsafe
        if __name__ == "__main__":
            Pair = collections.namedtuple("Pair", "a b")
            class Cell:
                def __len__(self): return 2
                def __getitem__(self, index): return Pair(index, 5)
            [batch] = memsafe.DataLoader(Cell(), 2, num_workers=2, multiprocessing_context="spawn")
            print(type(batch) is Pair, batch.a.tolist())
    """
    assert run_script(tmp_path, source, imported=TORCH) == ("True [0, 1]\n", "")


def test_an_unpicklable_member_is_named_by_its_path():
    dataset = Images(4)
    dataset.stages = [abs, {"cache": Box(threading.Lock())}]
    dataset.stages.insert(0, dataset)
    with pytest.raises(TypeError, match=r"`dataset\.stages\[2\]\['cache'\]\.contents`"):
        iter(SafeDataLoader(dataset, num_workers=2, multiprocessing_context="spawn"))


def test_spawned_workers_start_side_by_side_and_say_nothing_of_module_level_loaders(tmp_path):
    source = """
        import os, pathlib, time, memsafe
        unused = memsafe.DataLoader(range(4), num_workers=5000)
        if __name__ == "__main__":
            big = [str(number) for number in range(100_000)]
            print(len(list(memsafe.DataLoader(big, 50_000, num_workers=2, multiprocessing_context="spawn"))))
        else:  # Neither worker finishes its imports until both have begun.
            folder = pathlib.Path(__file__).parent
            (folder / f"{os.getpid()}.started").touch()
            while len(list(folder.glob("*.started"))) < 2:
                time.sleep(0.01)
    """
    output, errors = run_script(tmp_path, source, imported=TORCH)
    assert output == "2\n" and errors.count("MemsafeWarning") == 1


class Meeting:
    def __init__(self, context, workers):
        self.barrier = context.Barrier(workers)

    def __call__(self, index):
        self.barrier.wait(120)
        return index


def test_workers_that_wait_for_each_other_are_all_admitted(start_method, monkeypatch):
    monkeypatch.setattr(config, "cpus_per_rank", lambda: 1)
    dataset = Rows(6, Meeting(multiprocessing.get_context(start_method), 3))
    assert list(SafeDataLoader(dataset, None, num_workers=3, multiprocessing_context=start_method)) == [*range(6)]


def test_a_datasets_tensors_need_no_room_in_dev_shm(monkeypatch):
    monkeypatch.setattr(pickled_spec.host, "shm", lambda: Space(MIB, MIB))
    rows = torch.arange(float(MIB)).view(4, -1)
    batches = list(SafeDataLoader(rows, 2, num_workers=1, multiprocessing_context="spawn"))
    assert torch.equal(torch.cat(batches), rows) and not rows.is_shared()


def test_a_daemonic_parent_loads_in_its_own_process_and_keeps_its_dataset_unread(monkeypatch):
    class Lazy(Pids):
        def __getitem__(self, index):
            self.handle = object()
            return super().__getitem__(index)

    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with pytest.warns(MemsafeWarning, match="loading in this process .* daemonic"):
        assert set(SafeDataLoader(dataset := Lazy(4), None, num_workers=2)) == {os.getpid()}
    assert not hasattr(dataset, "handle") and torch.utils.data.get_worker_info() is None


@pytest.mark.parametrize("options", [{"dataset": Shards([1, 1])}, {"dataset": Images(4), "exact": True}])
def test_a_daemonic_parent_is_an_error_where_batches_could_change(options, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with pytest.raises(RuntimeError, match=r"daemonic.*num_workers=0"):
        list(SafeDataLoader(num_workers=2, **options))


@needs_fork
@pytest.mark.parametrize("allowed", [0, 1])
def test_a_failing_fork_leaves_the_lanes_to_the_processes_that_there_are(allowed, monkeypatch):
    real_fork = os.fork

    def fork():
        if len(multiprocessing.active_children()) >= allowed:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        return real_fork()

    def program(loader_class):
        loader = loader_class(Images(12), 2, shuffle=True, num_workers=3, multiprocessing_context="fork")
        monkeypatch.setattr(os, "fork", real_fork if loader_class is Stock else fork)
        yield from loader
        monkeypatch.undo()
        yield from loader

    with pytest.warns(MemsafeWarning, match="Cannot allocate memory"):
        assert_same(program)


class Busy:
    """Counts the workers that compute at once."""

    def __init__(self):
        self.now, self.most = multiprocessing.RawArray("b", 8), multiprocessing.RawValue("i")

    def __call__(self, index):
        lane = torch.utils.data.get_worker_info().id
        self.now[lane] = 1
        until = time.process_time() + 0.01
        while time.process_time() < until:
            self.most.value = max(self.most.value, sum(self.now))
        self.now[lane] = 0
        return os.getpid()


@pytest.mark.skipif(sys.platform != "linux", reason="needs the scheduler's figures")
def test_computing_workers_are_limited_to_the_cpus_but_keep_their_processes(monkeypatch):
    monkeypatch.setattr(config, "cpus_per_rank", lambda: 2)

    def most_at_once():
        busy = Busy()
        assert len(set(SafeDataLoader(Rows(32, busy), None, num_workers=8))) == 8
        return busy.most.value

    # A worker that the machine happens to block is rightly taken for one that waits, which admits more.
    assert any(2 <= most_at_once() <= 4 for _ in range(3))


@needs_fork
def test_waiting_workers_are_admitted_up_to_the_number_asked(monkeypatch):
    monkeypatch.setattr(config, "cpus_per_rank", lambda: 1)
    loader = SafeDataLoader(Pids(120, seconds=0.01), 4, num_workers=6)
    assert loader.plan.num_workers == 1
    list(loader)
    assert loader.plan.num_workers == 6


class Particular(Images):
    """Opens a file that only it may close, and keeps it out of pickles."""

    def __init__(self):
        super().__init__(4)
        self.file = open(__file__, "rb")  # noqa: SIM115

    def __getstate__(self):
        return {**vars(self), "file": None}

    def __getitem__(self, index):
        return self.file.closed


class Closing(Particular):
    def __del__(self):
        self.file.close()


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("kind", [Particular, Closing])
def test_loading_in_this_process_neither_pickles_nor_finalizes_the_dataset(kind, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    loader = SafeDataLoader(dataset := kind(), None, num_workers=2)
    assert [*loader, *loader] == [False] * 8
    dataset.file.close()
