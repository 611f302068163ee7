"""Real workers die real deaths."""

import multiprocessing
import os
import random
import signal
import sys
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader as Stock

from memsafe import MemsafeWarning, SafeDataLoader
from memsafe._system import process_usage
from memsafe._system.channel import Channel
from tests.datasets import HAS_SIGKILL, Images, Leaky, Pids, Rows, Shards, die, first_time
from tests.oracle import HAS_FORK, MIB, assert_same, needs_fork
from tests.scripts import eventually, is_running, run_script

DEATH, ATTEMPTS = ("killed by signal: .*SIGKILL", 8) if HAS_SIGKILL else ("exited with code 15", 3)


class Mishaps(Images):
    def __init__(self, folder, mishap):
        super().__init__(24, 0.1)
        self.folder, self.mishap = folder, mishap

    def __getitem__(self, index):
        sample = super().__getitem__(index)
        if self.folder and index in (0, 9, 10) and first_time(self.folder, index):
            self.mishap()
        return sample


def ask_torch_for_too_much():
    torch.empty(1 << 60, dtype=torch.uint8)


def ask_numpy_for_too_much():
    np.empty(1 << 60, np.uint8)


@pytest.mark.parametrize("mishap", [die, ask_torch_for_too_much, ask_numpy_for_too_much, sys.exit])
def test_a_lost_workers_batches_are_redone_exactly(mishap, tmp_path):
    def program(loader_class):
        yield from loader_class(Mishaps(None if loader_class is Stock else tmp_path, mishap), 2, num_workers=3)

    with pytest.warns(MemsafeWarning, match="redo its batches") as caught:
        [loader] = assert_same(program)
    assert loader.stats().restarts == 3 and sum(each.category is MemsafeWarning for each in caught) == 1
    assert any(change.plan.num_workers == 1 for change in loader.stats().plan_changes)


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_a_persistent_worker_killed_between_epochs_is_replaced():
    def program(loader_class):
        loader = loader_class(Images(8), 2, num_workers=2, persistent_workers=True)
        yield from loader
        if loader_class is not Stock:
            multiprocessing.active_children()[0].kill()
        yield from loader

    assert_same(program)


def deadly(index):
    return die() if index in (5, 105) else index


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_a_sample_that_always_kills_its_worker_is_named():
    with pytest.raises(RuntimeError, match=rf"{DEATH}.* {ATTEMPTS} workers in a row .* indices \[4, 5\]"):
        list(SafeDataLoader(Rows(12, deadly), 2, num_workers=2))
    assert not multiprocessing.active_children()


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_an_allocation_that_always_fails_keeps_its_type_and_names_the_limit():
    with pytest.raises(MemoryError, match=r"(?s)Unable to allocate.* free of .*batch_size"):
        list(SafeDataLoader([1 << 60], None, collate_fn=allocate, num_workers=1))


def allocate(size_bytes):
    return np.empty(size_bytes, np.uint8)


@pytest.mark.parametrize("dataset", [Shards([9, 9], deadly), Rows(9, deadly)])
def test_where_batches_could_change_a_death_names_the_signal_the_limit_and_the_fix(dataset):
    loader = SafeDataLoader(dataset, num_workers=2, exact=True)
    with pytest.raises(RuntimeError, match=rf"{DEATH}.* free of .*smaller batch_size"):
        list(loader)
    assert loader.stats().restarts == 0 and not multiprocessing.active_children()


@needs_fork
@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_a_death_is_noticed_though_another_process_holds_the_socket(tmp_path):
    def die_leaving_a_child(index):
        if first_time(tmp_path, "death"):
            for descriptor in range(3, 256):
                if os.path.exists(f"/dev/fd/{descriptor}"):
                    os.set_inheritable(descriptor, True)
            (tmp_path / "pid").write_text(str(os.posix_spawnp("sleep", ["sleep", "100"], os.environ)))
            die()
        return index

    try:
        assert list(SafeDataLoader(Rows(2, die_leaving_a_child), None, num_workers=1, timeout=30)) == [0, 1]
    finally:
        os.kill(pid := int((tmp_path / "pid").read_text()), signal.SIGKILL)
    assert eventually(lambda: not is_running(pid))


@needs_fork
@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_two_hundred_kills_at_random_points_lose_repeat_and_change_nothing(monkeypatch):
    """From outside at any moment, and from inside: in a sample, while stacking, and partway through a message."""
    parent, real_write, real_stack = os.getpid(), Channel._write, torch.stack
    draws = multiprocessing.RawValue("i")

    def fate():
        """A generator that the dataset held would be put back after each death, and bring the same one again."""
        draws.value += 1
        return random.Random(draws.value)

    def doomed():
        return os.getpid() != parent and fate().random() < 0.04

    def write(channel, data, segments):
        if doomed():
            real_write(channel, data[: fate().randrange(1, len(data))], segments)
            die()
        return real_write(channel, data, segments)

    def stack(samples, out):
        if doomed():
            out[:1].fill_(-1)
            die()
        return real_stack(samples, out=out)

    class Doomed(Images):
        def __getitem__(self, index):
            return die() if self.mortal and doomed() else super().__getitem__(index)

    def program(loader_class):
        dataset = Doomed(2 * 800, 0.02)
        dataset.mortal = loader_class is not Stock
        if dataset.mortal:
            monkeypatch.setattr(Channel, "_write", write)
            monkeypatch.setattr(torch, "stack", stack)
        killer = random.Random(1)
        for batch in loader_class(dataset, 2, shuffle=True, num_workers=3):
            yield batch
            if dataset.mortal and killer.random() < 0.12 and (children := multiprocessing.active_children()):
                time.sleep(killer.random() / 1000)
                killer.choice(children).kill()

    [loader] = assert_same(program)
    assert loader.stats().restarts >= 200


@pytest.mark.skipif(sys.platform != "linux", reason="needs an enforced address-space limit")
def test_a_leak_that_meets_a_real_limit_is_survived(tmp_path):
    source = """
        import resource, psutil, memsafe
        from tests.datasets import Leaky

        def limit(_):
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (100 << 20),) * 2)

        loader = memsafe.DataLoader(Leaky(600), 4, num_workers=2, worker_init_fn=limit, multiprocessing_context="fork")
        print([int(images[0, 0]) for images, _ in loader] == [*range(0, 600, 4)], loader.stats().restarts > 1)
    """
    assert run_script(tmp_path, source)[0] == "True True\n"


def own_bytes(_):
    return process_usage(os.getpid()).private_bytes


@pytest.mark.skipif(HAS_FORK, reason="test_memory_pressure.py shows this and more, with forked workers")
def test_a_spawned_worker_that_leaks_is_restarted_within_its_budget():
    [worker_bytes] = SafeDataLoader(Rows(1, own_bytes), None, num_workers=1)
    loader = SafeDataLoader(Leaky(400), 4, num_workers=1, memory_budget=worker_bytes + 250 * MIB)
    with pytest.warns(MemsafeWarning, match="restarting a worker that has grown"):
        assert [int(images[0, 0]) for images, _ in loader] == [*range(0, 400, 4)]
    assert loader.stats().peak_bytes <= 1.1 * loader.memory_budget


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernel_is_told_to_kill_a_worker_first():
    batches = iter(SafeDataLoader(Pids(9), None, num_workers=1))
    with open(f"/proc/{next(batches)}/oom_score_adj") as score:
        assert int(score.read()) == 1000
