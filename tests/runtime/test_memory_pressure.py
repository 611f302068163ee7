"""At native speed, the process tree stays within its budget and the batches stay stock's."""

import contextlib
import gc
import itertools
import mmap
import multiprocessing
import os
import re
import sys
import time

import numpy as np
import pytest
import torch

from memsafe import MemoryLimitError, MemsafeWarning, SafeDataLoader
from memsafe._core import admission
from memsafe._loader import config
from memsafe._runtime import machine
from memsafe._system import Limit
from tests.datasets import Decoder, Images, Leaky, Rows, Shards, die, first_time
from tests.oracle import MIB, assert_same, assert_same_epochs, seed_all
from tests.tree import Tree, watched_tree

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="measures the tree through /proc"),
    pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning"),
    pytest.mark.usefixtures("still_heap"),
]


@pytest.fixture(autouse=True)
def many_cpus(monkeypatch):
    """So that it is memory, and not this machine's CPUs, that holds the workers back."""
    monkeypatch.setattr(config, "cpus_per_rank", lambda: 16)


class Annotations:
    def __init__(self):
        rows = [{"file": str(number).rjust(400)} for number in range(200_000)]
        # The first half fills the gaps that earlier tests left, which would spread the rows over more pages.
        self.filler, self.rows = rows[:100_000], rows[100_000:]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return len(self.rows[index]["file"]) + index, index


def decode(index):
    return torch.ones(40 * MIB, dtype=torch.uint8)[:4] * index, index


def jumping(index):
    return torch.full((MIB // 50 if index < 60 else 2 * MIB,), index, dtype=torch.int32), index


def digests(loader):
    seed_all()
    return [(float(first.reshape(-1)[0]), second.tolist()) for first, second in loader]


PRESSURES = {
    "deep prefetch": (lambda: Images(140, 2), {"batch_size": 4, "prefetch_factor": 16}, 120, 0),
    "leak": (lambda: Leaky(320), {"batch_size": 4, "shuffle": True}, 120, 0),
    "copy on write": (Annotations, {"batch_size": 1000, "shuffle": True}, 90, 0),
    "scratch": (lambda: Decoder(64), {"batch_size": 4}, 120, 0),
    "working memory": (lambda: Rows(24, decode), {"batch_size": 1}, 120, 0),
    # The batch that the loop holds is seen here, and is no longer the loader's.
    "one worker and one batch": (lambda: Images(24, 4), {"batch_size": 4}, 52, 16),
    # The jump may cost each of the four running workers one batch and its sample.
    "hundredfold jump": (lambda: Rows(124, jumping), {"batch_size": 1, "prefetch_factor": 16}, 80, 4 * 16),
}


@pytest.mark.parametrize(("make", "options", "budget_mib", "excused_mib"), PRESSURES.values(), ids=PRESSURES)
def test_the_tree_stays_within_its_budget(make, options, budget_mib, excused_mib):
    dataset, options = make(), {"num_workers": 4, "multiprocessing_context": "fork", **options}
    expected = digests(torch.utils.data.DataLoader(dataset, **options))
    loader = SafeDataLoader(dataset, memory_budget=budget_mib * MIB, **options)
    with watched_tree() as peak:
        assert digests(loader) == expected
    assert budget_mib / 4 < peak.value / MIB <= 1.05 * budget_mib + excused_mib, loader.stats()


@pytest.mark.parametrize(
    "options", [{"num_workers": 4}, {"num_workers": 4, "prefetch_factor": 1}, {"num_workers": "auto"}]
)
def test_a_leak_is_known_before_every_worker_makes_a_second_batch(options):
    """The budget has room for four first batches, and not for the four that follow."""
    loader = SafeDataLoader(Leaky(32 * 12), 32, memory_budget="180MiB", multiprocessing_context="fork", **options)
    with watched_tree() as peak:
        assert [int(images[0, 0]) for images, _ in loader] == [*range(0, 32 * 12, 32)]
    assert peak.value / MIB <= 1.05 * 180, loader.stats()


def test_an_error_is_not_taken_for_a_second_batch():
    class Flawed(Leaky):
        def __getitem__(self, index):
            return 1 / 0 if index == 4 * 32 else super().__getitem__(index)

    with watched_tree() as peak:
        batches = iter(SafeDataLoader(Flawed(32 * 12), 32, num_workers=4, memory_budget="180MiB"))
        assert len(list(itertools.islice(batches, 4))) == 4
        with pytest.raises(ZeroDivisionError):
            next(batches)
        assert len(list(batches)) == 7
    assert peak.value / MIB <= 1.05 * 180


@pytest.mark.parametrize(("least_hold_seconds", "timeout"), [(0.2, 0), (600, 10)])
def test_a_second_batch_that_waits_for_other_workers_is_not_left_alone(monkeypatch, least_hold_seconds, timeout):
    monkeypatch.setattr(admission, "_LEAST_LEAK_CHECK_SECONDS", least_hold_seconds)
    second_batches = multiprocessing.get_context("fork").Barrier(3)

    class Meeting(Decoder):
        def __getitem__(self, index):
            if index >= 3:
                second_batches.wait(60)
            return super().__getitem__(index)

    assert len(list(SafeDataLoader(Meeting(6), num_workers=3, timeout=timeout, memory_budget="220MiB"))) == 6


@pytest.mark.parametrize("at_once", [1, 3])
def test_the_watcher_adds_up_only_what_is_held_at_once(at_once):
    context = multiprocessing.get_context("fork")
    turns, together = context.Semaphore(at_once), context.Barrier(at_once)

    def take_turns():
        gc.disable()  # It would copy the parent's objects.
        for _ in range(10):
            with turns, mmap.mmap(-1, 40 * MIB, mmap.MAP_PRIVATE) as scratch:
                scratch[:: mmap.PAGESIZE] = bytes(len(scratch) // mmap.PAGESIZE)
                together.wait()
                time.sleep(0.05)

    with watched_tree() as peak:
        children = [context.Process(target=take_turns) for _ in range(3)]
        for child in children:
            child.start()
        for child in children:
            child.join()
    assert 0 <= peak.value / MIB - 40 * at_once < 20


@pytest.mark.parametrize(
    ("make", "batch_size", "budget", "advice"),
    [(Annotations, 250, "70MiB", "SharedList"), (lambda: Leaky(400), 4, "100MiB", "a cache or a leak")],
)
def test_a_restart_is_explained_once(make, batch_size, budget, advice):
    """The budget must have room for two new workers, or the one warning may say that they share a process."""
    blocks = [np.ones(60_000, np.uint8) for _ in range(2000)]
    del blocks[:-1]  # A leak then fills freed heap, and commits nothing.
    loader = SafeDataLoader(make(), batch_size, shuffle=True, num_workers=2, memory_budget=budget)
    with pytest.warns(MemsafeWarning) as caught:
        list(loader)
    [warning] = [str(each.message) for each in caught if each.category is MemsafeWarning]
    assert re.match(f"restarting a worker that has grown by .*{advice}.*carried over and checked", warning)
    assert loader.stats().restarts > 0


def test_a_restart_names_what_grew():
    loader = SafeDataLoader(Leaky(120), 4, num_workers=1, memory_budget="70MiB")
    with pytest.warns(MemsafeWarning, match=r"restarting .* What grew: dataset\.cache: \d+ items, \+[\d.]+ MiB"):
        list(loader)


@pytest.mark.parametrize("is_refused", [False, True])
def test_an_outlier_is_not_planned_for_once_an_epoch_has_gone_without_it(is_refused):
    outliers = {20}
    dataset = Rows(40, lambda index: int(np.ones(100 * MIB if index in outliers else 1, np.uint8)[0]))
    loader = SafeDataLoader(dataset, None, num_workers=3, memory_budget="70MiB" if is_refused else "170MiB")
    with pytest.raises(MemoryLimitError) if is_refused else contextlib.nullcontext():
        list(loader)
    assert loader.plan.num_workers == 1
    outliers.clear()
    assert len([*loader, *loader]) == 80
    assert (loader.plan.num_workers, loader.plan.prefetch_factor) == (3, 2)


def test_kills_and_crashes_are_counted_apart(tmp_path):
    def make(index):
        for attempt, kind in enumerate(["kill"] * 7 + ["crash"] * 2 + ["allocation"] * 2 if index == 3 else ()):
            if first_time(tmp_path, attempt):
                if kind == "allocation":
                    raise MemoryError
                die() if kind == "kill" else os._exit(3)
        return index

    loader = SafeDataLoader(Rows(6, make), None, num_workers=1)
    assert list(loader) == [*range(6)] and loader.stats().restarts == 11


class Fragmenting(Images):
    def __getitem__(self, index):
        blocks = [np.ones(60_000, np.uint8) for _ in range(600)]
        vars(self).setdefault("kept", []).append(blocks[-1])
        return super().__getitem__(index)


def test_freed_heap_is_handed_back_and_not_taken_for_a_leak():
    loader = assert_same_epochs(Fragmenting(40), num_workers=4, extra={"memory_budget": "100MiB", "exact": True})
    assert loader.stats().restarts == 0


def test_heap_that_the_parent_has_freed_is_not_charged_to_its_workers():
    blocks = [np.ones(60_000, np.uint8) for _ in range(2000)]
    del blocks[:-1]
    loader = SafeDataLoader(Images(8), num_workers=1, memory_budget="40MiB", multiprocessing_context="fork")
    assert len(list(loader)) == 8


def test_a_stream_runs_fewer_workers_at_once_and_loses_no_shard():
    loader = assert_same_epochs(Shards([3, 1, 2, 4, 2], decode), num_workers=5, extra={"memory_budget": "130MiB"})
    assert loader.plan.num_workers <= 2


@pytest.mark.parametrize("budget_mib", [80, 81, 82, 83])
def test_an_exact_loader_raises_where_another_would_restart(budget_mib):
    """A batch leaks 4 MiB, so the last one that is let in all but fills one of these budgets."""
    with watched_tree() as peak, pytest.raises(MemoryLimitError, match=r"hold .* need .* exact=True.*raise memory_b"):
        list(SafeDataLoader(Leaky(600), 4, num_workers=2, exact=True, memory_budget=budget_mib * MIB))
    assert peak.value <= 1.05 * budget_mib * MIB


def test_a_budget_too_small_for_one_worker_says_what_would_do():
    with pytest.raises(MemoryLimitError) as error:
        list(SafeDataLoader(Decoder(8), 2, num_workers=2, memory_budget="20MiB"))
    needed_mib = float(re.search(r"one batch need ([\d.]+) MiB", str(error.value))[1])
    assert len(list(SafeDataLoader(Decoder(8), 2, num_workers=2, memory_budget=f"{needed_mib + 2}MiB"))) == 4


@pytest.fixture
def container(monkeypatch):
    """A limit that is smaller than the machine's and that nothing enforces. What counts against it is real."""

    class Container:
        free_mib = most_held_bytes = 0

    tree = Tree()

    def limits():
        held_bytes = tree.held_bytes()
        Container.most_held_bytes = max(Container.most_held_bytes, held_bytes)
        return (Limit("cgroup", 4096 * MIB, max(0, Container.free_mib * MIB - held_bytes)),)

    monkeypatch.setattr(machine, "memory_limits", limits)
    return Container


def test_the_plan_narrows_under_pressure_and_widens_when_it_ends(container):
    seen = []

    def program(loader_class):
        container.free_mib = 2000
        loader = loader_class(Decoder(300), 2, num_workers=4, prefetch_factor=3)
        batches = iter(loader)
        for container.free_mib in (2000, 80, 2000):
            yield from itertools.islice(batches, 20)
            time.sleep(0.3)  # Long enough for the change to be read.
            yield from itertools.islice(batches, 20)
            if hasattr(loader, "plan"):
                seen.append((len(multiprocessing.active_children()), loader.plan.num_workers))

    assert_same(program)
    assert seen == [(4, 4), (1, 1), (4, 4)]


@pytest.mark.parametrize("is_looking", [False, True])
def test_an_idle_persistent_pool_makes_way_for_another_loader(container, monkeypatch, is_looking):
    container.free_mib = 400  # Too little for two pools, and ample for one whatever its workers copy from here.
    if is_looking:  # Its own thread is then nearly always in the middle of reading the limits.
        monkeypatch.setattr("memsafe._core.shares.is_overdrawn", lambda *_: time.sleep(0.5))

    def program(loader_class):
        options = {"batch_size": 4, "num_workers": 4, "persistent_workers": True}
        loaders = loader_class(Decoder(32), shuffle=True, **options), loader_class(Decoder(24), **options)
        for loader in loaders * 2:
            for batch in loader:
                yield batch
                assert not hasattr(loader, "plan") or loader.plan.persistent_workers
            assert not hasattr(loader, "plan") or len(multiprocessing.active_children()) == 4

    train, _ = assert_same(program)
    assert any("idle persistent workers" in change.reason for change in train.stats().plan_changes)


def test_an_abandoned_persistent_epoch_makes_way_for_another_loader(container):
    container.free_mib = 400
    options = {"batch_size": 4, "num_workers": 4, "persistent_workers": True}
    validation, train = SafeDataLoader(Decoder(80), **options), SafeDataLoader(Decoder(48), **options)
    assert len(list(itertools.islice(validation, 9))) == 9
    abandoned = set(multiprocessing.active_children())
    assert len(abandoned) == 4 and len(list(train)) == 12
    assert train.plan.persistent_workers and not abandoned & set(multiprocessing.active_children())
    assert len(list(validation)) == 20


def test_a_prediction_alone_refuses_nothing(container):
    container.free_mib = 0
    assert_same_epochs(Images(12, 1), 2, num_workers=3)


@pytest.mark.parametrize("leak_bytes", [MIB, MIB // 6], ids=["fast", "slow"])
def test_a_stream_that_leaks_is_stopped_short_of_the_limit(container, leak_bytes):
    container.free_mib, cache = 70, []
    stream = Shards([240, 240], lambda row: cache.append(np.ones(leak_bytes, np.uint8)) or row)
    with pytest.raises(MemoryLimitError, match="container's memory limit"):
        list(SafeDataLoader(stream, 4, num_workers=2, multiprocessing_context="fork"))
    assert 40 < container.most_held_bytes / MIB < 68


def test_a_stream_that_has_stopped_growing_goes_on_when_others_fill_the_container(container):
    container.free_mib, cache = 2000, []
    stream = Shards([80, 80], lambda row: (len(cache) < 12 and cache.append(np.ones(MIB, np.uint8))) or row)
    for number, _ in enumerate(SafeDataLoader(stream, 2, num_workers=2, multiprocessing_context="fork")):
        if number == 64:
            container.free_mib = 0
            time.sleep(0.6)  # Long enough for the change to be read.
    assert number == 79


def test_a_one_off_spike_is_not_held_against_a_stream_that_fills_a_small_cache(container):
    container.free_mib, cache = 2000, []

    def make(row):
        cache.append(np.ones(MIB // 2 if 16 <= len(cache) < 22 else 1, np.uint8))
        return int(np.ones(150 * MIB, np.uint8)[0]) if len(cache) == 1 else row

    for number, _ in enumerate(SafeDataLoader(Shards([26, 26], make), None, num_workers=2)):
        if number == 20:
            container.free_mib = 140
            time.sleep(0.6)  # Long enough for the change to be read.
    assert number == 51


def test_a_mapped_file_larger_than_the_budget_is_no_pressure(tmp_path):
    np.save(tmp_path / "rows.npy", np.ones((200, MIB), np.uint8))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    loader = SafeDataLoader(Rows(200, lambda index: int(rows[index].max())), 4, num_workers=2, memory_budget="60MiB")
    assert len(list(loader)) == 50 and not loader.stats().plan_changes
