"""No process and no shared memory outlives its use. The fixture in conftest.py checks the same after every test."""

import gc
import itertools
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback

import numpy as np
import psutil
import pytest
from torch.utils.data import DataLoader as Stock

from memsafe import SafeDataLoader
from tests.conftest import leftovers
from tests.datasets import Images, Pids, Shards
from tests.oracle import assert_same, needs_fork
from tests.scripts import eventually, is_running, run_script, start_script

STUCK = """
    import os, sys, time, torch, memsafe

    class Stuck:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            time.sleep(600 if index > 1 else 0)
            return torch.zeros(100_000), os.getpid()

    if __name__ == "__main__":
        for _, pid in memsafe.DataLoader(Stuck(), None, num_workers=2, multiprocessing_context=sys.argv[1]):
            print(pid, flush=True)
"""


def test_a_dropped_iterator_stops_its_workers_without_a_collection():
    before = leftovers()
    loader = SafeDataLoader(Images(100, 0.2), num_workers=2)
    for _ in loader:
        break
    del _
    assert leftovers() == before


def test_a_dropped_loader_stops_its_persistent_workers():
    loader = SafeDataLoader(Pids(4), None, num_workers=2, persistent_workers=True)
    pids = set(loader)
    assert set(loader) == pids and len(multiprocessing.active_children()) == 2
    del loader
    assert not any(map(is_running, pids))


def test_workers_end_with_a_killed_parent_even_in_the_middle_of_a_sample(tmp_path, start_method):
    with start_script(tmp_path, STUCK, start_method) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        parent.kill()
    assert eventually(lambda: not any(map(is_running, pids)))


@needs_fork
def test_ctrl_c_gives_one_traceback_and_leaves_nothing(tmp_path):
    with start_script(tmp_path, STUCK, "fork", start_new_session=True) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        os.killpg(parent.pid, signal.SIGINT)
        errors = parent.communicate(timeout=30)[1]
    assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n")
    assert not any(map(is_running, pids))


class Held(Images):
    """One sample waits for as long as a file exists."""

    def __init__(self, path):
        super().__init__(12, 0.1)
        self.path = path

    def __getitem__(self, index):
        while index == 5 and self.path.exists():
            time.sleep(0.01)
        return super().__getitem__(index)


def interrupt_the_wait():
    def is_waiting():
        stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
        return any(frame.f_code.co_name == "take" for frame, _ in stack)

    eventually(is_waiting)
    time.sleep(0.1)
    signal.raise_signal(signal.SIGINT)


def test_after_a_caught_ctrl_c_no_worker_runs_and_the_epoch_can_go_on(tmp_path):
    def program(loader_class):
        if loader_class is not Stock:
            (tmp_path / "hold").touch()
        batches = iter(loader_class(Held(tmp_path / "hold"), num_workers=2))
        yield from (next(batches) for _ in range(5))
        if loader_class is not Stock:
            with pytest.raises(KeyboardInterrupt):
                threading.Thread(target=interrupt_the_wait).start()
                next(batches)
            assert not multiprocessing.active_children()
            (tmp_path / "hold").unlink()
        yield from batches

    assert_same(program)


def test_a_live_persistent_loader_does_not_hold_up_the_exit(tmp_path):
    source = """
        import memsafe
        if __name__ == "__main__":
            loader = memsafe.DataLoader(range(1000), num_workers=2, persistent_workers=True)
            print(int(next(iter(loader))))
    """
    assert run_script(tmp_path, source) == ("0\n", "")


def test_a_worker_whose_shard_has_ended_is_let_go():
    batches = iter(SafeDataLoader(Shards([1, 50]), None, num_workers=2))
    for _ in range(6):
        next(batches)
    assert eventually(lambda: len(multiprocessing.active_children()) == 1)


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors and mappings")
@pytest.mark.parametrize("persistent", [False, True])
def test_nothing_builds_up_over_many_epochs(persistent, still_heap):
    """MEMSAFE_SOAK=1 makes it 200 epochs of 500 batches."""
    epochs, length = (200, 500) if os.environ.get("MEMSAFE_SOAK") else (30, 100)
    loader = SafeDataLoader(Images(length, 0.05), shuffle=True, num_workers=2, persistent_workers=persistent)
    this = psutil.Process()

    def after(epochs):
        for _ in range(epochs):
            assert sum(1 for _ in loader) == length
        tree = [this, *(psutil.Process(child.pid) for child in multiprocessing.active_children())]
        counts = np.sum([(p.num_fds(), len(p.memory_maps(False)), p.num_threads()) for p in tree], 0)
        # A leak may first fill the heap's holes. In a worker that copies pages, and here it shows as more blocks.
        workers_bytes = sum(worker.memory_full_info().uss for worker in tree[1:])
        gc.collect()
        return this.memory_info().rss, workers_bytes, sys.getallocatedblocks(), *counts

    # A leak shows in each of the three stretches. What is loaded on first use shows in one.
    rises = np.diff([after(tenths * epochs // 10) for tenths in (1, 3, 3, 3)], axis=0)
    batches = 3 * epochs // 10 * length
    assert all(rises.min(axis=0) <= (batches * 512, batches * 512, batches / 2, 2, 4, 0)), rises


class Tidy(Shards):
    def __iter__(self):
        with tempfile.TemporaryDirectory(dir=self.make):
            yield from range(100)


def test_an_iterable_that_is_cut_short_cleans_up_after_itself(tmp_path):
    assert [*itertools.islice(SafeDataLoader(Tidy([], tmp_path), None, num_workers=1), 3)] == [0, 1, 2]
    assert not list(tmp_path.iterdir())
