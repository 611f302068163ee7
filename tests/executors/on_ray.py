"""`executor="ray"` on a real cluster of six CPUs. `tests/integrations/programs/on_ray.py` starts it and runs this."""

import contextlib
import ctypes
import functools
import importlib
import itertools
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
import types
import warnings

import numpy as np
import pytest
import ray
import torch
from torch.utils.data import DataLoader as Stock

import memsafe
from memsafe import DataLoader
from memsafe._core.events import Exit
from memsafe._executors.ray import cluster, failures, status
from memsafe._executors.ray.executor import RayExecutor
from memsafe._executors.ray.probing import Prober
from tests import test_docs
from tests.datasets import Rows, Shards, die, first_time
from tests.oracle import MIB, assert_same, assert_same_epochs, freeze, noise
from tests.scripts import eventually, is_running

RAY = {"executor": "ray"}
pytestmark = pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")


@pytest.fixture(autouse=True)
def no_actor_outlives_its_loader():
    yield
    groups = ray.util.placement_group_table
    assert eventually(lambda: all(group["state"] == "REMOVED" for group in groups().values()))
    assert eventually(lambda: ray.available_resources().get("CPU") == 6)


def varied(index):
    return {"large": torch.rand(3, 64, 64), "array": np.full(9000, index), "noise": noise(), "name": f"row {index}"}


def dies_once(folder, at, index):
    if index == at and folder and first_time(folder, "died"):
        die()
    return torch.rand(20_000) + index


def seeded(kind, dataset, *arguments, **options):
    return kind(dataset, *arguments, generator=torch.Generator().manual_seed(0), **{"num_workers": 2, **options})


def frozen(batches):
    return [freeze(batch) for batch in batches]


def test_batches_are_stocks_and_stay_so_when_they_are_kept_and_changed():
    def program(kind):
        loader = kind(Rows(44, varied), 4, True, num_workers=3, persistent_workers=True)
        kept = [*itertools.islice(loader, 3), *loader]
        kept[0]["large"].add_(1)
        return kept

    [loader] = assert_same(program, **RAY)
    assert loader.stats().batches == 14 and loader.plan.num_workers == 3  # More than this machine may have CPUs for.


def test_a_stream_is_stocks():
    assert_same_epochs(Shards([7, 2]), 2, num_workers=2, extra=RAY)


class Witness:
    def __init__(self, folder):
        self.table, self.folder, self.pid = np.zeros(50_000), folder, os.getpid()
        self.rows = list(torch.zeros(1000, 100))  # Views of one storage.

    def __len__(self):
        return 8

    def __getstate__(self):
        self.pickled = getattr(self, "pickled", 0) + 1
        return vars(self)

    def __getitem__(self, index):
        self.table[index] = 1
        signal.signal(signal.SIGALRM, signal.SIG_DFL)  # Only the main thread may.
        is_one_storage = self.rows[0].untyped_storage() is self.rows[1].untyped_storage()
        return os.getpid(), bool(ray.get_runtime_context().get_actor_id()), os.environ["RANK"], is_one_storage

    def __del__(self):
        if os.getpid() != self.pid:
            first_time(self.folder, os.getpid())


def test_the_dataset_is_sent_once_is_writable_and_is_released_with_the_actors(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    rows = list(DataLoader(dataset := Witness(tmp_path), None, num_workers=2, device="cpu", **RAY))
    pids = {pid for pid, *_ in rows}
    assert [row[1:] for row in rows] == [[True, "3", True]] * 8 and dataset.pickled == 1
    assert len(pids) == 2 and {int(path.name) for path in tmp_path.iterdir()} == pids
    assert eventually(lambda: not any(map(is_running, pids)))


def test_persistent_actors_see_a_shared_tensor_change_between_epochs():
    def program(kind):
        epoch = torch.zeros(()).share_memory_()
        loader = kind(Rows(4, functools.partial(torch.add, epoch)), 2, num_workers=1, persistent_workers=True)
        for number in range(3):
            epoch.fill_(number // 2 * 10)
            yield from loader

    assert_same(program, **RAY)


@pytest.mark.parametrize("is_stream", [False, True])
def test_a_killed_actor_costs_no_batch_and_a_state_moves_both_ways(tmp_path, is_stream):
    def build(kind, folder=None, **options):
        make = functools.partial(dies_once, folder, 4)
        return seeded(kind, Shards([16, 16], make) if is_stream else Rows(32, make), 2, **options)

    got, state, restarts = [], None, []
    for options in (RAY, {}, RAY):
        loader = build(DataLoader, tmp_path, **options)
        if state:
            loader.load_state_dict(state)
        got += itertools.islice(batches := iter(loader), 6)
        state = loader.state_dict()
        restarts.append(loader.stats().restarts)
        del batches
    assert frozen(got) == frozen(build(Stock)) and restarts == [1, 0, 0]


def test_hidden_state_is_replayed_in_a_new_actor(tmp_path):
    def build(kind, folder=None, **options):
        calls = itertools.count()  # No walk over the dataset can carry this.

        def make(index):
            return dies_once(folder, 10, index) + next(calls)

        return seeded(kind, Rows(12, make), num_workers=1, **options)

    assert frozen(build(DataLoader, tmp_path, **RAY)) == frozen(build(Stock))


def test_a_replay_is_reported_while_it_runs(tmp_path):
    file, prober = status.StatusFile(str(tmp_path)), Prober({}, None)
    address = status.Address(ray.get_runtime_context().get_node_id(), "", os.getpid(), file.path, "")
    for replays in (0, 2, 0):
        for _ in range(replays):
            file.record_replay()
        prober.ask({1: address}, ())
        advanced = []
        assert eventually(lambda: advanced.extend(prober.collect()) or prober.take(1), 60)  # noqa: B023
        assert [each.worker for each in advanced] == [1] * bool(replays)


def troubled(index):
    if index == 3:
        raise ValueError("corrupt")
    if index == 9:
        os._exit(1)
    if index == 14:
        ctypes.PyDLL(None).sleep(600)  # This holds the GIL.
    return index


def test_samples_that_raise_crash_or_hang_are_replaced():
    loader = DataLoader(Rows(16, troubled), 4, num_workers=2, on_error="replace", sample_timeout=0.5, **RAY)
    rows = torch.cat(list(loader)).tolist()
    assert [index for index, row in enumerate(rows) if row != index] == [3, 9, 14]
    bad = sorted((each.index, each.kind) for each in loader.stats().bad_samples)
    assert bad == [(3, "error"), (9, "crash"), (14, "timeout")]


class Overlapping:
    """Each sample gives how many were being read when it began."""

    reading = 0

    def __len__(self):
        return 48

    def __getitem__(self, index):
        type(self).reading += 1
        others = self.reading
        time.sleep(0.02)
        type(self).reading -= 1
        return index, others


def test_concurrent_reads_reach_into_later_batches():
    batches = list(DataLoader(Overlapping(), 2, num_workers=1, prefetch_factor=4, fetch_concurrency=8, **RAY))
    indices, at_once = (torch.cat(column) for column in zip(*batches, strict=True))
    assert indices.tolist() == [*range(48)] and at_once.max() > 2


def test_auto_gives_the_batches_that_it_gives_locally():
    there, here = (seeded(DataLoader, Rows(24, varied), 4, num_workers="auto", **options) for options in (RAY, {}))
    assert frozen(there) == frozen(here) and there.plan.num_workers >= 1


def test_auto_adds_actors_for_slow_data_but_no_more_than_fit():
    rows = Rows(120, lambda index: time.sleep(0.03) or os.getpid())
    loader = DataLoader(
        rows, None, num_workers="auto", ray_actor_options={"num_cpus": 2}, persistent_workers=True, **RAY
    )
    with warnings.catch_warnings():
        warnings.simplefilter("error", memsafe.MemsafeWarning)
        assert 2 <= len(set(loader)) <= 3


def stamped(folder, index):
    first_time(folder, index)
    return torch.zeros(MIB)


def test_batches_in_flight_respect_the_budget(tmp_path):
    rows = Rows(24, functools.partial(stamped, tmp_path))
    loader = DataLoader(rows, None, num_workers=2, prefetch_factor=8, memory_budget="26MiB", **RAY)
    ahead = [len(os.listdir(tmp_path)) - number for number, _ in enumerate(loader, 1) if not time.sleep(0.02)]
    assert len(ahead) == 24 and max(ahead) <= 4 and loader.stats().peak_bytes <= 26 * MIB


def test_unanswered_requests_take_at_most_half_of_the_object_store(monkeypatch):
    most, watch = [], RayExecutor._watch
    monkeypatch.setattr(RayExecutor, "_watch", lambda self, *rest: (watch(self, *rest), most.append(self._unanswered)))
    monkeypatch.setattr(cluster, "object_store_bytes", lambda: 17 * MIB)
    batches = DataLoader(Rows(24, lambda index: torch.full((MIB,), index * 1.0)), None, num_workers=3, **RAY)
    assert [batch[-1].item() for batch in batches] == [*range(24)] and max(most) == 2


@pytest.mark.parametrize("way", ["install", "wrap"])
def test_a_stock_loader_gets_actors_with_the_users_options(way):
    options = RAY | {"ray_actor_options": {"num_cpus": 0.5, "runtime_env": {"env_vars": {"GREETING": "hello"}}}}

    def describe(_):
        return ray.get_runtime_context().get_assigned_resources()["CPU"], os.environ["GREETING"]

    loader = Stock(Rows(1, describe), None, num_workers=1)
    with memsafe.install(**options) if way == "install" else contextlib.nullcontext():
        assert list(loader if way == "install" else memsafe.wrap(loader, **options)) == [[0.5, "hello"]]


def test_a_module_that_the_node_cannot_find_is_sent_and_a_scripts_class_comes_back_as_itself(tmp_path, monkeypatch):
    (tmp_path / "only_here").mkdir()
    (tmp_path / "only_here" / "maths.py").write_text("def double(index):\n    return 2 * index\n")
    monkeypatch.syspath_prepend(tmp_path)
    script = types.ModuleType("__main__")
    script.double = importlib.import_module("only_here.maths").double
    monkeypatch.setitem(sys.modules, "__main__", script)
    exec("class Row:\n    def __init__(self, index):\n        self.value = double(index)", vars(script))
    init = script.Row.__init__
    rows = list(DataLoader(Rows(3, script.Row), None, num_workers=1, **RAY))
    assert [(type(row), row.value) for row in rows] == [(script.Row, 2 * index) for index in range(3)]
    assert script.Row.__init__ is init


class NeedsPackage:
    def __reduce__(self):
        return importlib.import_module, ("not_on_that_node",)


@pytest.mark.parametrize(
    ("make", "kind", "text"),
    [
        (functools.partial(max, threading.Lock()), TypeError, r"cannot pickle `dataset.make.args\[0\]`.*first use"),
        (functools.partial(max, multiprocessing.Value("i")), TypeError, "only on the machine that made it"),
        (functools.partial(max, NeedsPackage()), ModuleNotFoundError, "not_on_that_node.*actor on.*runtime_env"),
        (lambda index: open("/no/such/file").close(), FileNotFoundError, "/no/such/file.*actor on.*shared storage"),
    ],
)
def test_what_cannot_reach_another_node_is_named_with_the_fix(make, kind, text):
    with pytest.raises(kind, match=re.compile(text, re.DOTALL)):
        list(DataLoader(Rows(1, make), num_workers=1, **RAY))


@pytest.mark.parametrize(
    ("workers", "options", "room"), [(7, {}, 6), (2, {"num_cpus": 4}, 1), (1, {"label_selector": {"zone": "in(a)"}}, 0)]
)
def test_a_cluster_that_is_too_small_is_an_error_at_once(workers, options, room):
    with pytest.raises(RuntimeError, match=f"room for {room} DataLoader workers?, not {workers}.*Lower num_workers"):
        iter(DataLoader(range(8), num_workers=workers, ray_actor_options=options, **RAY))


def test_a_full_cluster_is_an_error_at_first_and_later_costs_no_batch(monkeypatch):
    loader, stock = seeded(DataLoader, Rows(8, varied), 2, **RAY), seeded(Stock, Rows(8, varied), 2)
    assert frozen(loader) == frozen(stock)
    group = ray.util.placement_group([{"CPU": 5}])
    assert group.wait(60)
    monkeypatch.setattr(RayExecutor, "placement_seconds", 0.5)
    try:
        with pytest.warns(memsafe.MemsafeWarning, match="has had no room"):
            assert frozen(loader) == frozen(stock)
        with pytest.raises(RuntimeError, match=r"has had no room.*ray status"):
            list(DataLoader(range(8), num_workers=2, **RAY))
    finally:
        ray.util.remove_placement_group(group)


def test_a_loader_calls_no_function_of_ray_once_it_is_disconnected(monkeypatch):
    batches = iter(DataLoader(range(100), num_workers=1, **RAY))
    next(batches)
    [actor] = batches._pool._executor._actors.values()
    with monkeypatch.context() as patch:
        patch.setattr(cluster, "connection", lambda: None)
        patch.setattr(ray, "kill", None)
        with pytest.raises(RuntimeError, match=r"ended with `ray.shutdown\(\)`"):
            list(batches)
    ray.util.remove_placement_group(actor.group)


@pytest.mark.parametrize(
    ("error", "how"),
    [
        (ray.exceptions.OutOfMemoryError("low"), Exit.OUT_OF_MEMORY),
        (ray.exceptions.ObjectLostError("00", None, ""), Exit.KILLED),
        (ray.exceptions.RayActorError(error_msg="The actor died because its node has died."), Exit.KILLED),
        (ray.exceptions.ActorUnavailableError("the connection broke", None), None),
    ],
)
def test_rays_exceptions_say_how_an_actor_ended(error, how):
    assert failures.cause_of_death(error)[0] is how


def test_the_code_in_the_manual_runs(monkeypatch, capsys):
    monkeypatch.setattr(ray, "init", lambda address: None)  # This process is connected already.
    monkeypatch.setitem(sys.modules, "__main__", script := types.ModuleType("__main__"))
    try:
        exec("\n".join(test_docs.blocks("docs/ray.md", "python")), vars(script))
    finally:
        memsafe.uninstall()
        vars(script).clear()
    assert "16 batches" in capsys.readouterr().out
