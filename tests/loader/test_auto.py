import inspect
import itertools
import multiprocessing
import os
import random
import socket
import statistics
import threading
import time
from multiprocessing.pool import ThreadPool

import numpy as np
import pytest
import threadpoolctl
import torch
from torch.utils.data import get_worker_info

from memsafe import SafeDataLoader
from memsafe._core.tuner import Tuner
from memsafe._loader import config
from memsafe._loader.grouping import Grouper
from memsafe._runtime import caller
from memsafe._runtime.driver import Pool
from memsafe._system import processes
from tests import mishaps
from tests.datasets import Decoder, Images, Pids, Rows, Shards, die, first_time, worker_identity
from tests.lanes import test_restore as restore
from tests.loader.test_same_batches import Restless, keep_as_list
from tests.mishaps import Samples, leak
from tests.oracle import HAS_FORK, MIB, assert_same, freeze, global_state, needs_fork, noise, seed_all


@pytest.fixture(autouse=True)
def earlier_threads_do_not_count(monkeypatch):
    """A thread of the test runner's, or one from another file's tests, would keep every batch in workers."""
    earlier, may_draw = set(threading.enumerate()), caller._may_draw
    monkeypatch.setattr(caller, "_may_draw", lambda thread: thread not in earlier and may_draw(thread))


def sample(index):
    return index, noise(), worker_identity(), torch.rand(9000)


def two_epochs(**options):
    seed_all()
    loader = SafeDataLoader(Rows(90, sample), 2, sampler=Restless(90), num_workers="auto", **options)
    batches = [freeze((batch, noise())) for stop in (30, None) for batch in itertools.islice(loader, stop)]
    return batches, global_state()


@pytest.mark.parametrize("seed", range(8 if HAS_FORK else 1))
def test_batches_are_the_same_at_any_concurrency(seed, monkeypatch):
    rng = random.Random(seed)
    options = {"collate_fn": rng.choice([None, keep_as_list])}
    monkeypatch.setattr(Tuner, "propose", lambda *_: 0)
    expected = two_epochs(**options)
    monkeypatch.setattr(Tuner, "propose", lambda *_: rng.randint(0, 4))
    monkeypatch.setattr(config, "cpus_per_rank", lambda: 1 + seed)
    assert two_epochs(persistent_workers=seed % 2 == 1, **options) == expected


def set_up(worker):
    data = get_worker_info().dataset
    data.offset = worker + np.random.rand() + get_worker_info().num_workers


class SetUp(restore.Data):
    def step(self, _):
        return self.offset


class Spawns(restore.Data):
    rng = np.random.default_rng(1)

    def step(self, _):
        return self.rng.spawn(1)[0].random()


class Statistics(restore.Counter):
    def step(self, index):
        return bool(super().step(index))


def with_workers(workers, kind, monkeypatch, **options):
    monkeypatch.setattr(Tuner, "propose", lambda *_: workers)
    options |= {"num_workers": "auto", "epochs": 2, "worker_init_fn": set_up if kind is SetUp else None}
    with mishaps.said() as texts:
        batches = restore.run(SafeDataLoader, kind, **options)
    return freeze(batches), " ".join(texts)


@needs_fork
@pytest.mark.parametrize("kind", [SetUp, Spawns, Statistics, restore.SeededInEachProcess, restore.SeededOnFirstUse])
def test_how_a_process_sets_itself_up_changes_no_batch(kind, monkeypatch):
    expected, texts = with_workers(0, kind, monkeypatch, persistent_workers=True)
    assert with_workers(3, kind, monkeypatch, persistent_workers=True, saves=[30]) == (expected, texts)
    assert "one worker" not in texts


@needs_fork
@pytest.mark.parametrize("kind", [restore.Counter, restore.LateCurriculum, restore.NativeCounter])
def test_batches_that_depend_on_earlier_ones_are_those_of_one_worker(kind, monkeypatch):
    got, texts = with_workers(3, kind, monkeypatch, saves=[9])
    assert got == freeze(restore.run(torch.utils.data.DataLoader, kind, num_workers=1, epochs=2))
    assert texts.count("runs one worker") == 1


@needs_fork
def test_data_that_is_not_repeatable_keeps_its_workers(monkeypatch):
    monkeypatch.setattr(Tuner, "propose", lambda *_: 2)
    data = Rows(40, lambda _: (os.getpid(), random.Random().random(), time.sleep(0.005) or 0))
    assert len({pid for pid, _, _ in SafeDataLoader(data, None, num_workers="auto")}) > 1


def in_groups(monkeypatch, size, faults=(), folder=None, **options):
    """Return each batch or the type and text of its error, the second epoch resumed, and the sizes of the jobs."""
    monkeypatch.setattr(Tuner, "propose", lambda *_: 2)
    monkeypatch.setattr(Tuner, "group_batches", property(lambda tuner: min(size, tuner.most_group_batches)))
    sizes, split, seen = [], Grouper.split, []
    monkeypatch.setattr(Grouper, "split", lambda self, made: sizes.append(made.job.batches) or split(self, made))
    seed_all()
    loader = SafeDataLoader(Samples(701, mishaps.Faults(faults, folder)), 2, num_workers="auto", **options)
    for stop in (37, 11, None):
        batches = iter(loader)
        for _ in range(stop or 340):
            try:
                seen.append(freeze(next(batches)))
            except OSError as error:
                seen.append(str(error).splitlines()[-2:])
        if stop == 11:
            loader.load_state_dict(loader.state_dict())
    return seen, sizes


@needs_fork
@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("persistent", [False, True])
def test_quick_batches_come_in_groups_that_change_nothing(persistent, monkeypatch, tmp_path):
    expected, _ = in_groups(monkeypatch, 1, {600: mishaps.fail})
    faults = {600: mishaps.fail, 201: lambda: first_time(tmp_path, "death") and die()}
    got, grouped = in_groups(monkeypatch, 5, faults, persistent_workers=persistent)
    assert got == expected and grouped.count(5) > 50


@needs_fork
@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_a_sample_that_crashes_in_a_group_is_named(monkeypatch):
    with pytest.raises(RuntimeError, match=r"indices \[44, 45\], at index 45"):
        in_groups(monkeypatch, 5, {45: die})


@needs_fork
def test_the_batch_that_is_checked_is_never_in_a_group(monkeypatch):
    monkeypatch.setattr(Tuner, "propose", lambda *_: 2)
    monkeypatch.setattr(Tuner, "group_batches", 4)
    with mishaps.said() as texts:
        list(SafeDataLoader(restore.Counter(), 2, num_workers="auto"))
    assert "runs one worker" in texts[0]


@needs_fork
@pytest.mark.parametrize("is_unseeded", [False, True])
def test_the_check_shows_in_no_batch_and_spares_the_users_data(is_unseeded, monkeypatch):
    monkeypatch.setattr(Tuner, "propose", lambda tuner, *_: int(not tuner.may_use_caller))
    table = np.ones((4000, 2))

    def halve(index):
        table[index] /= 2 if is_unseeded or index % 16 == 9 else 1
        return table[index, 0], random.Random().random() * is_unseeded

    first = torch.cat([batch[0] for batch in SafeDataLoader(Rows(320, halve), 16, num_workers="auto")])
    assert table.min() == 1 and first.min() == 0.5


@needs_fork
def test_a_collate_fn_that_needs_whole_batches_is_checked_with_one():
    def collate(samples):
        return torch.tensor([sample[1] for sample in samples]).view(2, 4)

    with mishaps.said() as texts:
        got = list(SafeDataLoader(restore.Counter(), 8, num_workers="auto", collate_fn=collate))
    assert torch.cat(got).view(-1).tolist() == [*range(1, 49)] and "runs one worker" in texts[0]


@needs_fork
def test_an_option_that_is_set_between_epochs_applies(monkeypatch):
    monkeypatch.setattr(Tuner, "propose", lambda tuner, *_: int(not tuner.may_use_caller))
    loader = SafeDataLoader(Samples(60, faults := mishaps.Faults()), 2, num_workers="auto")
    list(loader)
    loader.on_error, faults.by_key[31] = "replace", mishaps.fail
    with mishaps.said():
        assert len(list(loader)) == 30


def blas_threads(_):
    return max(each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas")


@needs_fork
@pytest.mark.parametrize("workers", [0, 1])
def test_blas_has_one_thread_while_a_batch_is_made(workers, monkeypatch):
    monkeypatch.setattr(Tuner, "propose", lambda *_: workers)
    with threadpoolctl.threadpool_limits(2, "blas"):
        assert {*SafeDataLoader(Rows(12, blas_threads), None, num_workers="auto")} == {1}
        assert blas_threads(0) == 2 and {*SafeDataLoader(Rows(1, blas_threads), None, num_workers=1)} == {2}


@needs_fork
@pytest.mark.parametrize("threads", [1, 2])
def test_blas_threads_in_workers_that_fill_the_cpus_are_reported(threads, monkeypatch):
    monkeypatch.setattr(config, "cpus_per_rank", lambda: 2)
    matrix = np.ones((400, 400))
    with threadpoolctl.threadpool_limits(threads, "blas"), mishaps.said() as texts:
        list(SafeDataLoader(Rows(64, lambda _: (matrix @ matrix).sum()), 2, num_workers=2))
    assert sum("native threads" in text for text in texts) == threads - 1


def test_a_transform_that_the_loop_puts_in_between_epochs_is_seeded_in_the_caller_too(monkeypatch):
    def second_epoch(workers):
        monkeypatch.setattr(Tuner, "propose", lambda *_: workers)
        seed_all()
        list(loader := SafeDataLoader(data := Rows(40, float), 2, num_workers="auto"))
        rng = np.random.default_rng(0)
        vars(data).update({name: lambda _: rng.random() for name, value in vars(data).items() if value is float})
        return freeze(list(loader))

    assert second_epoch(0) == second_epoch(1)


def test_no_two_batches_or_epochs_or_generators_draw_the_same_numbers():
    def draws(_):
        return torch.tensor([int(torch.randint(2**31, ())), np.random.randint(2**31), random.getrandbits(31)])

    loader = SafeDataLoader(Rows(200, draws), None, num_workers="auto", persistent_workers=True)
    assert torch.cat([*loader, *loader]).unique().numel() == 1200


def test_a_framework_can_rebuild_it_from_its_attributes():
    loader = SafeDataLoader(Images(8), 2, num_workers="auto")
    names = set(inspect.signature(SafeDataLoader).parameters) - {"shuffle", "batch_sampler"}
    rebuilt = SafeDataLoader(**{name: getattr(loader, name) for name in names})
    assert isinstance(rebuilt.num_workers, int) and "num_workers='auto'" in repr(rebuilt)


def test_an_iterable_gets_one_lane():
    def program(loader_class):
        workers = 1 if loader_class is torch.utils.data.DataLoader else "auto"
        yield from loader_class(Shards([7]), 2, num_workers=workers)

    assert_same(program)


def test_cheap_samples_are_loaded_in_this_process():
    loader = SafeDataLoader(range(3000), None, num_workers="auto")
    assert [*loader] == [*range(3000)] and loader.plan.num_workers == 0


@needs_fork
def test_slow_storage_gets_more_workers_than_cores(monkeypatch):
    monkeypatch.setattr(config, "cpus_per_rank", lambda: 2)
    assert len(set(SafeDataLoader(Pids(200, seconds=0.05), None, num_workers="auto"))) > 4


@needs_fork
def test_a_slow_step_gets_no_more_workers_than_keep_it_fed():
    pids = set()
    for pid in SafeDataLoader(Pids(12, seconds=0.02), None, num_workers="auto"):
        pids.add(pid)
        time.sleep(0.15)
    assert len(pids) == 1


def compute(index):
    return sum(range(50_000))


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=needs_fork)])
def test_a_cpu_clock_as_coarse_as_windows_does_not_make_computing_look_like_waiting(workers, monkeypatch):
    tick_seconds, waits = 1 / 64, []
    monkeypatch.setattr(processes, "CPU_TICK_SECONDS", tick_seconds)
    for real in (time.process_time, time.thread_time):
        monkeypatch.setattr(time, real.__name__, lambda real=real: real() // tick_seconds * tick_seconds)
    monkeypatch.setattr(processes, "activity", lambda: (0, None))
    monkeypatch.setattr(Tuner, "propose", lambda *_: workers)
    monkeypatch.setattr(
        Tuner, "record_batch", lambda _, seconds, waited_seconds, in_caller=False: waits.append(waited_seconds)
    )
    list(SafeDataLoader(Rows(40, compute), None, num_workers="auto"))
    assert statistics.median(waits) == 0


def test_under_spawn_one_worker_checks_the_dataset_and_cheap_epochs_then_need_none(monkeypatch):
    monkeypatch.setattr("memsafe._core.tuner._CHEAP_HANDOVERS", 10_000)
    loader = SafeDataLoader(Pids(40), None, num_workers="auto", multiprocessing_context="spawn")
    assert len(set(loader) - {os.getpid()}) == 1 and set(loader) == {os.getpid()}


def test_with_no_workers_or_in_the_caller_no_pool_thread_or_socket_is_made(monkeypatch):
    monkeypatch.setattr("memsafe._core.tuner._CHEAP_HANDOVERS", 10_000)
    loaders = [SafeDataLoader(Images(40), 2, num_workers=workers) for workers in (0, "auto")]
    list(loaders[1])
    for owner, name in ((Pool, "__init__"), (threading.Thread, "start"), (socket.socket, "__init__"), (os, "fork")):
        monkeypatch.setattr(owner, name, lambda *_, name=name, **__: pytest.fail(f"{name} was called"), raising=False)
    assert [len(list(loader)) for loader in loaders] == [20, 20]


class InPlace:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return 200

    def __getitem__(self, index):
        row = self.data[index]
        row /= 255
        return row[:2]


@needs_fork
@pytest.mark.parametrize("full", [torch.full, np.full])
def test_a_transform_that_works_in_place_never_reaches_the_callers_data(full, monkeypatch):
    monkeypatch.setattr("memsafe._core.tuner._CHEAP_HANDOVERS", 10_000)
    loader = SafeDataLoader(InPlace(data := full((200, 1000), 255.0)), 4, num_workers="auto")
    assert all((torch.cat(list(loader)) == 1).all() for _ in range(2)) and (data == 255).all()


@needs_fork
def test_a_thread_pool_keeps_it_in_workers(monkeypatch):
    monkeypatch.setattr("memsafe._core.tuner._CHEAP_HANDOVERS", 10_000)
    loader = SafeDataLoader(Pids(40), None, num_workers="auto")
    assert os.getpid() in set(loader)
    with ThreadPool(1):
        assert os.getpid() not in set(loader)


class Reader:
    file = None

    def __call__(self, index):
        self.file = self.file or open(__file__, "rb", buffering=0)  # noqa: SIM115
        return os.getpid()


@needs_fork
def test_a_dataset_that_opens_files_on_first_use_stays_in_workers():
    assert os.getpid() not in set(SafeDataLoader(Rows(3000, Reader()), None, num_workers="auto"))


@needs_fork
def test_a_leak_is_moved_out_of_this_process(monkeypatch):
    monkeypatch.setattr("memsafe._core.tuner._CHEAP_HANDOVERS", 10_000)
    monkeypatch.setattr("memsafe._runtime.caller._MAX_GROWTH_BYTES", 20 * MIB)
    loader = SafeDataLoader(Samples(300, lambda _: leak(1)), None, num_workers="auto")
    list(loader)
    mishaps._leaked.clear()
    assert loader.stats().plan_changes[0].plan.num_workers == 0 < loader.plan.num_workers


class SlowDecoder(Decoder):
    def __getitem__(self, index):
        time.sleep(0.02)
        return super().__getitem__(index)


@needs_fork
def test_memory_caps_the_workers(still_heap):
    for _ in SafeDataLoader(SlowDecoder(100), num_workers="auto", memory_budget="170MiB"):
        assert len(multiprocessing.active_children()) <= 3


def reseed(_):
    info = get_worker_info()
    info.dataset.make = np.random.default_rng(info.seed).random


def test_worker_init_fn_runs_in_workers_only_and_each_has_its_own_seed(monkeypatch):
    monkeypatch.setattr(Tuner, "propose", lambda *_: 3)
    batches = list(SafeDataLoader(Rows(60, None), None, sampler=[1] * 60, num_workers="auto", worker_init_fn=reseed))
    assert torch.cat(batches).unique().numel() == 60


@pytest.mark.parametrize("taken", [0, 7, 20])
def test_it_resumes_on_another_machine(taken, monkeypatch):
    batches = iter(loader := SafeDataLoader(Images(40), 2, shuffle=True, num_workers="auto"))
    list(itertools.islice(batches, taken))
    state = loader.state_dict()
    monkeypatch.setattr("memsafe._dataloader.cpus_per_rank", lambda: 5)
    resumed = SafeDataLoader(Images(40), 2, shuffle=True, num_workers="auto")
    resumed.load_state_dict(state)
    assert freeze(list(resumed)) == freeze(list(batches))
