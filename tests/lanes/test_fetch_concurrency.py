"""`fetch_concurrency` through a real loader, with the stock loader as the oracle."""

import copy
import itertools
import os
import random
import signal
import threading
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader as Stock
from torch.utils.data import get_worker_info

from memsafe import MemsafeWarning, SafeDataLoader
from tests.datasets import Rows, Shards, die, first_time
from tests.oracle import MIB, assert_same, assert_same_epochs, freeze, needs_fork, noise, seed_all, seeds

DRAWS = [lambda: 0.0, random.random, np.random.randn, lambda: float(torch.rand(())), lambda: random.gauss(0, 1)]


class Mixed:
    """Each sample waits and draws in an order of its own."""

    def __init__(self, seed, length=48):
        self.seed, self.length, self.rng = seed, length, np.random.default_rng(seed)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        total = 0.0
        for step in range(3):
            choice = hash((self.seed, index, step))
            time.sleep(choice % 3 / 1000)
            total += DRAWS[choice % len(DRAWS)]() + (self.rng.random() if choice % 7 == 0 else 0)
        return index, total


class Together(Mixed):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def jitter(samples):
    return torch.utils.data.default_collate(samples), noise()


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("seed", seeds(6, 40))
def test_any_concurrency_gives_stocks_bits(seed):
    rng = random.Random(seed)
    options = {"num_workers": rng.randint(1, 3), "prefetch_factor": rng.choice([1, 2, 6]), "shuffle": True}
    options |= {"batch_size": rng.choice([None, 3, 8]), "persistent_workers": rng.random() < 0.5}
    options["collate_fn"] = jitter if options["batch_size"] and rng.random() < 0.5 else None
    dataset, extra = rng.choice([Mixed, Mixed, Together])(seed), {"fetch_concurrency": rng.choice([2, 7, 32, "auto"])}
    assert_same_epochs(dataset, epochs=2, extra=extra, **options)


class Counting:
    """Gives the most reads that were ever under way at once in its process."""

    def __init__(self, length, scratch_bytes=0):
        self.length, self.scratch_bytes, self.now, self.most = length, scratch_bytes, set(), 0

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.now.add(index)
        scratch = np.ones(self.scratch_bytes, np.uint8)
        time.sleep(0.02)
        self.most = max(self.most, len(self.now))
        self.now.remove(index)
        return self.most + scratch[:0].sum(dtype=int)


@pytest.mark.parametrize(("asked", "least", "most"), [(12, 9, 12), ("auto", 9, 128)])
def test_reads_overlap_across_batches(asked, least, most):
    loader = SafeDataLoader(Counting(320), 4, num_workers=1, prefetch_factor=8, fetch_concurrency=asked)
    assert least <= torch.cat(list(loader)).max() <= most


class WaitingForTheNextBatch:
    """Gives whether the next batch of two began while this sample was being read."""

    def __init__(self):
        self.furthest = 0

    def __len__(self):
        return 40

    def __getitem__(self, index):
        self.furthest, deadline = max(self.furthest, index), time.monotonic() + 0.3
        while self.furthest // 2 <= index // 2 and time.monotonic() < deadline:
            time.sleep(0.005)
        return self.furthest // 2 > index // 2


def test_a_request_that_arrives_during_a_read_starts_at_once():
    overlapped = []
    for batch in SafeDataLoader(WaitingForTheNextBatch(), 2, num_workers=1, fetch_concurrency=8):
        overlapped.append(bool(batch.all()))
        time.sleep(0.02)
    assert sum(overlapped) >= 15  # Not the first few, which are measured, nor the last.


@needs_fork
@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize(("workers", "killed_at"), [(1, None), (1, 40), ("auto", None)])
def test_the_budget_limits_the_reads(still_heap, tmp_path, workers, killed_at):
    """A new worker's check, and that of "auto", read samples before the one that is measured."""

    class Dying(Counting):
        def __getitem__(self, index):
            return die() if index == killed_at and first_time(tmp_path, "kill") else super().__getitem__(index)

    loader = SafeDataLoader(Dying(80, 20 * MIB), 16, num_workers=workers, fetch_concurrency=32, memory_budget="150MiB")
    assert 2 <= torch.cat(list(loader)).max() <= 7


def seen_by_position(index):
    seed = get_worker_info().seed % 2**31
    time.sleep(0.002)
    return seed, noise()


def test_auto_workers_give_the_same_batches_and_seeds_with_it():
    def epoch(**options):
        seed_all()
        return freeze(list(SafeDataLoader(Rows(120, seen_by_position), 4, True, num_workers="auto", **options)))

    assert epoch(fetch_concurrency=16) == epoch()


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_a_killed_worker_and_a_resume_change_nothing(tmp_path):
    class Dying(Mixed):
        def __getitem__(self, index):
            return die() if self.mortal and index == 17 and first_time(tmp_path, "kill") else super().__getitem__(index)

    def program(loader_class):
        dataset = Dying(0)
        dataset.mortal = loader_class is not Stock
        loader = loader_class(dataset, 4, num_workers=2)
        yield from itertools.islice(batches := iter(loader), 7)
        if dataset.mortal:
            state, loader = loader.state_dict(), loader_class(dataset, 4, num_workers=2)
            loader.load_state_dict(state)
            batches = iter(loader)
        yield from batches

    assert assert_same(program, fetch_concurrency=8)[0].stats().restarts == 1


def damaged(index):
    time.sleep(0.002)
    if index == 5:
        raise OSError("truncated")
    if index == 22:
        os.kill(os.getpid(), signal.SIGILL)
    time.sleep(600 if index == 41 else 0)
    return index, noise()


@needs_fork
@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_bad_samples_are_replaced_as_without_it():
    def epoch(**options):
        seed_all()
        loader = SafeDataLoader(Rows(48, damaged), 4, num_workers=2, on_error="replace", sample_timeout=1, **options)
        return freeze(list(loader)), sorted(sample[:2] for sample in loader.stats().bad_samples)

    batches, bad = epoch(fetch_concurrency=8)
    assert bad == [(5, "error"), (22, "crash"), (41, "timeout")] and (batches, bad) == epoch()


def test_an_error_names_its_sample_and_the_loop_goes_on_as_in_stock():
    def program(loader_class):
        batches = iter(loader_class(Rows(20, damaged), 4, num_workers=1))
        for _ in range(5):
            try:
                yield next(batches)
            except OSError as error:
                assert loader_class is Stock or "index 5" in str(error)
                yield "error"
        # Left to the collector, stock's iterator waits 5 s for its worker, and then ends it without a `join`.
        assert next(batches, None) is None

    assert_same(program, fetch_concurrency=8)


def drawing_unseen(index):
    time.sleep(0.002)
    drawn = []
    if index > 10:
        thread = threading.Thread(target=lambda: drawn.append(float(torch.rand(()))))
        thread.start()
        thread.join()
    return sum(drawn) + random.random()


class Deriving:
    """Its numbers come from copies and children of its generators."""

    def __init__(self, also):
        self.also, self.rng, self.torch = also, np.random.default_rng(1), torch.Generator().manual_seed(1)

    def __len__(self):
        return 24

    def __getitem__(self, index):
        time.sleep(0.002 * (index * 7 % 5))
        twin, torch_twin = copy.deepcopy(self.rng), torch.Generator().set_state(self.torch.get_state())
        drawn = [torch.rand((), generator=each) for each in (self.torch, torch_twin)]
        return *drawn, self.rng.spawn(1)[0].random(), self.rng.random(), twin.random(), self.also(index)


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("also", [int, drawing_unseen], ids=["overlapped", "made again serially"])
def test_copying_and_spawning_generators_gives_stocks_bits(also):
    assert_same_epochs(Deriving(also), 8, num_workers=1, extra={"fetch_concurrency": 8})


def drawing_first(index):
    drawn = random.random()
    time.sleep(0.01)
    return drawn


@pytest.mark.parametrize(
    ("make", "said"), [(drawing_unseen, "one sample at a time"), (drawing_first, r"test_fetch_concurrency.py:\d+")]
)
def test_what_cannot_overlap_keeps_its_bits_and_is_reported(make, said):
    with pytest.warns(MemsafeWarning, match=said):
        assert_same_epochs(Rows(48, make), 4, num_workers=1, extra={"fetch_concurrency": 8})


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"num_workers": 0}, ValueError, "Set num_workers above 0"),
        ({"dataset": Shards([4])}, ValueError, "map-style"),
        ({"fetch_concurrency": 0}, ValueError, "from 1 to 1024"),
        ({"fetch_concurrency": 10**6}, ValueError, "from 1 to 1024"),
        ({"fetch_concurrency": "many"}, ValueError, "auto"),
        ({"fetch_concurrency": 2.5}, TypeError, "whole number"),
        ({"fetch_concurrency": True}, TypeError, "whole number"),
    ],
)
def test_where_it_cannot_work_it_is_refused_at_once(options, error, cause):
    with pytest.raises(error, match=cause):
        SafeDataLoader(**{"dataset": range(4), "num_workers": 1, "fetch_concurrency": 4, **options})
