import asyncio
import dataclasses
import os
import random
import signal
import time
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, get_worker_info

import memsafe
from memsafe._base.text import KIB, MIB
from memsafe._tools.recommend import sweep
from memsafe._tools.shared import child
from tests.conftest import START_METHODS
from tests.oracle import HAS_FORK
from tests.scripts import eventually, is_running, run_script, start_script
from tests.tools.recommend.datasets import Cached, HangInWorkers, Rows, Stream, Touchy
from tests.warm import TORCH

pytestmark = pytest.mark.slow
forked = pytest.mark.skipif(not HAS_FORK, reason="needs fork, for processes that start at once or inherit memory")
STARTING_SECONDS = 0 if HAS_FORK else 40


def recommend(*arguments, time_limit=4, **options):
    time_limit += STARTING_SECONDS if time_limit else 0
    return memsafe.recommend(*arguments, time_limit=time_limit, progress=False, **options)


@pytest.fixture
def one_cpu(monkeypatch):
    """The first trial has up to eight workers for each CPU, and starting them must leave time to measure."""
    monkeypatch.setattr(sweep, "cpus_per_rank", lambda: 1)


@pytest.fixture(scope="module")
def result():
    return recommend(Rows(floats=256), 8, time_limit=10)


def test_kwargs_and_code_build_either_loader(result):
    dataset = Rows(floats=256)
    for loader_class in (DataLoader, memsafe.DataLoader):
        assert len(list(loader_class(dataset, **result.kwargs))) == 8
        pasted = eval(result.code, {"DataLoader": loader_class, "dataset": dataset})
        assert (pasted.batch_size, pasted.num_workers) == (8, result.kwargs["num_workers"])
    assert result.kwargs["shuffle"] and result.concurrent is None


def test_sizes_are_reported_in_bytes(result):
    assert (result.sample_bytes, result.batch_bytes) == (KIB, 8 * KIB)
    assert 0 <= result.loader_bytes < result.peak_bytes
    assert all(type(value) is int for name, value in vars(result).items() if name.endswith("_bytes"))
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.peak_bytes = 0


def test_it_prints_a_table_and_draws_a_chart(result):
    assert result.code in str(result) and str(result).count("(chosen)") == 1
    page = ElementTree.fromstring(dataclasses.replace(result, notes=("<b>&",))._repr_html_())
    assert "<b>&" in "".join(page.find("table").itertext())
    bars = page.findall(".//{http://www.w3.org/2000/svg}rect")
    assert len(bars) == sum(trial.problem is None for trial in result.trials)


def test_progress_goes_to_stderr(capsys):
    memsafe.recommend(Rows(), 8, num_workers=0, time_limit=10 + STARTING_SECONDS)
    output, errors = capsys.readouterr()
    assert not output and "trying 0 workers" in errors


@pytest.mark.parametrize("method", [each for each in ("fork", "spawn") if each in START_METHODS])
def test_the_callers_objects_and_random_state_are_untouched(method):
    dataset, generator = Touchy(), torch.Generator().manual_seed(1)

    def states():
        tensors = torch.get_rng_state().tolist(), generator.get_state().tolist()
        return tensors, random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]

    before = states()
    options = {"generator": generator, "multiprocessing_context": method, "num_workers": 1}
    found = recommend(dataset, 8, sampler=RandomSampler(range(64), generator=generator), time_limit=90, **options)
    assert found.trials[0].problem is None
    assert (dataset.reads, dataset.reads.is_shared(), dataset.handle, dataset.measured) == (0, False, None, False)
    assert states() == before


@forked
def test_an_open_file_keeps_its_position(tmp_path):
    (tmp_path / "rows").write_text("row\n" * 50)

    class Lines(IterableDataset):
        def __iter__(self):
            return iter(file.readline, "")

    with open(tmp_path / "rows") as file:
        recommend(Lines(), 5)
        assert len(file.readlines()) == 50


@forked
def test_slow_storage_gets_more_workers_and_is_named(one_cpu):
    found = recommend(Rows(100_000, fetch=lambda _: time.sleep(0.02)), 4, time_limit=10)
    assert found.kwargs["num_workers"] >= 4 and found.bottleneck == "storage"


@forked
def test_no_workers_is_not_advised_for_data_that_waits_when_none_could_be_measured():
    with pytest.raises(TimeoutError, match=r"workers should help.*Raise time_limit"):
        recommend(Rows(100_000, fetch=lambda index: time.sleep(0.5)), 4, time_limit=2)


@forked
def test_an_async_dataset_is_measured_with_memsafes_loader():
    class Awaited(Rows):
        async def __getitem__(self, index):
            return await asyncio.sleep(0.02, index)

    found = recommend(Awaited(100_000), 4, num_workers=1, time_limit=5)
    assert 0 < found.samples_per_second <= 50 and "must be awaited" in str(found)


@forked
def test_samples_that_wait_are_also_tried_with_concurrent_reads():
    dataset = Rows(100_000, fetch=lambda _: time.sleep(0.02))
    found = recommend(dataset, 8, num_workers=1, time_limit=10)
    assert found.concurrent.samples_per_second > 1.5 * found.samples_per_second and "thread-safe" in str(found)
    assert found.concurrent.kwargs == found.kwargs | {"fetch_concurrency": "auto"}
    assert len(next(iter(memsafe.DataLoader(dataset, **found.concurrent.kwargs)))) == 8
    assert DataLoader(dataset, **found.kwargs).num_workers == 1


@forked
def test_a_dataset_that_is_not_thread_safe_keeps_its_recommendation():
    reading = []

    def read_alone(index):
        reading.append(index)
        time.sleep(0.01)
        assert [reading.pop()] == [index] and not reading, "two reads at once"

    found = recommend(Rows(100_000, fetch=read_alone), 8, num_workers=1, time_limit=10)
    assert found.trials[0].problem is None and "two reads at once" in found.concurrent.problem


def test_a_slow_step_needs_no_workers():
    found = recommend(Rows(10_000), 4, step_seconds=10)
    assert [trial.num_workers for trial in found.trials] == [0] and "keeps up" in found.advice


def test_heavy_work_is_blamed_on_the_part_that_does_it():
    def spin(value):
        sum(range(200_000))
        return value

    assert recommend(Rows(fetch=spin), 8, num_workers=0, time_limit=10).bottleneck == "transform"
    assert recommend(Rows(), 8, num_workers=0, collate_fn=spin).bottleneck == "collation"


def test_given_arguments_are_kept_and_evaluation_does_not_shuffle():
    found = recommend(Rows(), 8, train=False, num_workers=1, prefetch_factor=3, collate_fn=len, exact=True)
    assert found.code.replace(", pin_memory=True", "") == (
        "DataLoader(dataset, batch_size=8, num_workers=1, collate_fn=collate_fn, prefetch_factor=3)"
    )
    assert found.kwargs["collate_fn"] is len


def test_arguments_that_need_workers_are_dropped_with_them():
    found = recommend(Rows(), 8, num_workers=0, timeout=5, prefetch_factor=4, persistent_workers=True)
    assert len(list(DataLoader(Rows(), **found.kwargs))) == 8


@pytest.mark.parametrize(
    ("dataset", "options", "batch_size", "batch_bytes"),
    [
        (Rows(1000), {}, 64, KIB),
        (Rows(1000), {"train": False}, 256, 4 * KIB),
        (Rows(5), {}, 4, 64),
        (Rows(8, MIB // 4), {"memory_budget": "64MiB"}, 4, 4 * MIB),
        (Rows(), {"batch_size": None}, None, 16),
        (Rows(), {"batch_sampler": BatchSampler(range(64), 5, False)}, "absent", 80),
    ],
)
def test_batch_size_is_chosen_only_when_it_is_left_out(dataset, options, batch_size, batch_bytes):
    found = recommend(dataset, num_workers=0, **options)
    assert (found.kwargs.get("batch_size", "absent"), found.batch_bytes) == (batch_size, batch_bytes)


def test_a_dataset_that_reads_many_samples_at_once_is_read_that_way():
    class Many(Rows):
        def __getitems__(self, indices):
            return torch.ones(len(indices), 4)

    assert recommend(Many(fetch=lambda _: 1 / 0), 8, collate_fn=lambda batch: batch, num_workers=0).batch_bytes == 128


@forked
def test_batches_slower_than_the_limit_are_measured_in_part():
    found = recommend(Rows(10_000, fetch=lambda _: time.sleep(0.02)), 1000, num_workers=0)
    assert found.batch_bytes == 16_000 and any("too slow" in note for note in found.notes)


def test_a_stream_that_does_not_shard_never_gets_a_second_worker():
    found = recommend(Stream(10**9, seconds=0.005), 4, time_limit=3)
    assert max(trial.num_workers for trial in found.trials) == 1 and "repeat its rows" in str(found)
    assert "shuffle" not in found.kwargs


@forked
def test_a_stream_that_shards_may_get_many_and_is_told_what_changes(one_cpu):
    found = recommend(Stream(10**9, sharded=True, seconds=0.01), 4, time_limit=8)
    assert found.kwargs["num_workers"] > 1 and "changes the order" in str(found)


def test_a_dataset_that_needs_its_worker_init_fn_gets_a_worker():
    def prepare(_):
        get_worker_info().dataset.fetch = None

    found = recommend(Rows(8, fetch=lambda _: 1 / 0), 8, worker_init_fn=prepare, time_limit=4 + 2 * STARTING_SECONDS)
    assert found.kwargs["num_workers"] == 1 and "ZeroDivisionError" in found.trials[0].problem


@forked
def test_a_budget_holds_the_workers_down_and_is_named(still_heap):
    found = recommend(Rows(100_000, MIB // 4, lambda _: time.sleep(0.05)), 4, memory_budget="100MiB", time_limit=20)
    assert found.loader_bytes <= 100 * MIB and found.bottleneck == "memory" and "memory_budget" in found.advice


@forked
@pytest.mark.parametrize("stalls_at", [None, 20, 160])
def test_a_leak_is_carried_to_the_end_of_the_epoch(stalls_at, still_heap):
    kept = [b"x" * (60 * KIB + number % 2) for number in range(3000)]
    del kept[:-1]  # The leak then fills freed heap, and commits nothing.

    def leak(_):
        kept.append(b"x" * (256 * KIB))
        time.sleep(0.6 if len(kept) == stalls_at else 0.002)

    found = recommend(Rows(2000, fetch=leak), 4, num_workers=0, time_limit=20)
    assert found.loader_bytes > 400 * MIB and "leak" in str(found)


@forked
def test_a_cache_that_fills_is_no_leak(still_heap):
    kept = []

    def warm_up(_):
        kept.extend([b"x" * (MIB + len(kept))] if len(kept) < 16 else [])
        time.sleep(0.002)

    found = recommend(Rows(2000, fetch=warm_up), 4, num_workers=0, time_limit=20)
    assert found.loader_bytes < 64 * MIB and "leak" not in str(found)


@forked
@pytest.mark.parametrize(
    ("floats", "seconds", "batch_size"), [(32768, 0.004, 16), (32768, 0.004, 256), (4096, 0.01, 8)]
)
def test_a_dataset_that_caches_gets_no_persistent_workers(floats, seconds, batch_size, still_heap):
    found = recommend(Cached(800, floats, seconds), batch_size, num_workers=2, time_limit=10)
    assert "persistent_workers" not in found.kwargs and "every sample" in str(found)


@forked
def test_persistent_workers_that_are_asked_for_are_each_charged_the_whole_cache(still_heap):
    options = {"num_workers": 4, "persistent_workers": True, "time_limit": 10}
    with pytest.raises(memsafe.MemoryLimitError, match="cache or a leak"):
        recommend(Cached(800, 32768, 0.004), 16, memory_budget="600MiB", **options)
    assert recommend(Cached(800, 32768, 0.004), 16, train=False, **options).loader_bytes < 400 * MIB


@forked
def test_a_stream_that_refuses_more_workers_than_shards_gets_fewer(one_cpu):
    class OneShard(Stream):
        def __iter__(self):
            if (info := get_worker_info()) and info.num_workers > 1 and info.id:
                raise ValueError("fewer shards than workers")
            return super().__iter__()

    found = recommend(OneShard(10**6, seconds=0.005), 4)
    assert found.kwargs["num_workers"] <= 1 and "ValueError: fewer shards" in found.trials[-1].problem
    with pytest.raises(ValueError, match="fewer shards"):
        recommend(OneShard(10**6), 4, num_workers=2)


@forked
def test_a_dataset_that_cannot_be_read_in_a_worker_gets_none():
    found = recommend(Rows(fetch=lambda _: get_worker_info() and 1 / 0), 8, time_limit=10)
    assert found.kwargs["num_workers"] == 0 and "ZeroDivisionError" in found.trials[-1].problem


def test_items_that_are_batches_are_not_batched_again():
    dataset = [(torch.ones(8, 3, 4, 4), torch.arange(8))] * 20
    found = recommend(dataset, num_workers=0)
    assert next(iter(DataLoader(dataset, **found.kwargs)))[0].shape == (8, 3, 4, 4)
    assert found.batch_bytes == 8 * (48 * 4 + 8) and "look like batches" in str(found)
    found = recommend(dataset, 2, num_workers=0)
    assert found.kwargs["batch_size"] == 2 and "pass batch_size=None" in str(found)


def test_a_batch_that_cannot_fit_is_refused_without_being_built():
    with pytest.raises(memsafe.MemoryLimitError, match="smaller batch_size"):
        recommend(Rows(10**6, MIB // 4), 10**5, memory_budget="64MiB")


def test_measuring_stops_when_the_headroom_runs_low(monkeypatch):
    limits = memsafe.snapshot().limits
    readings = iter([limits])
    starved = [dataclasses.replace(limit, headroom_bytes=0) for limit in limits]
    monkeypatch.setattr(child, "memory_limits", lambda: next(readings, starved))
    with pytest.raises(memsafe.MemoryLimitError, match="ran short of memory"):
        recommend(Rows(), 8)


@pytest.mark.parametrize(
    ("dataset", "options", "error", "text"),
    [
        (Rows(0), {}, ValueError, "empty"),
        (Stream(0), {}, ValueError, "empty"),
        (Rows(3), {"batch_size": 8, "drop_last": True}, ValueError, "drop_last"),
        (Rows(fetch=lambda index: {}[index]), {"train": False}, KeyError, r"dataset\[0\]"),
        (Rows(), {"collate_fn": lambda _: 1 / 0}, ZeroDivisionError, "collate_fn"),
        (Rows(fetch=lambda _: os._exit(3)), {}, RuntimeError, "exited with code 3"),
        pytest.param(
            Rows(fetch=lambda _: time.sleep(600)),
            {"train": False, "time_limit": 2},
            TimeoutError,
            r"dataset\[0\]",
            marks=forked,
        ),
        (Rows(), {"shuffle": True, "sampler": range(3)}, ValueError, "mutually exclusive"),
        (Rows(), {"batch_size": 0}, ValueError, "batch_size must be"),
        (Rows(), {"time_limit": 0}, ValueError, "time_limit"),
        (Rows(), {"step_seconds": "1"}, TypeError, "step_seconds"),
        (Rows(), {"memory_budget": "lots"}, ValueError, "memory_budget"),
        (Rows(), {"workers": 2}, TypeError, "num_workers"),
        (Rows, {}, TypeError, "dataset must be"),
        (DataLoader(Rows()), {}, TypeError, "loader.dataset"),
    ],
)
def test_what_cannot_be_measured_gets_a_clear_error(dataset, options, error, text):
    with pytest.raises(error, match=text):
        recommend(dataset, **options)


@forked
def test_workers_that_die_are_a_row():
    """Spawned ones would not be tried: they take longer to start than so few rows take to load."""
    found = recommend(Rows(8, fetch=lambda _: get_worker_info() and os._exit(1)), 8, time_limit=20)
    assert found.kwargs["num_workers"] == 0 and "exited unexpectedly" in found.trials[-1].problem


@forked
def test_workers_that_hang_are_ended_at_the_time_limit(tmp_path):
    found = recommend(Rows(fetch=HangInWorkers(tmp_path)), 8, time_limit=3)
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert found.kwargs["num_workers"] == 0 and pids and not any(map(is_running, pids))


@pytest.mark.parametrize("interrupts", [pytest.param(True, marks=forked), False], ids=["Ctrl-C", "kill"])
def test_nothing_outlives_the_caller(tmp_path, interrupts):
    source = """
        import signal, sys, tempfile, memsafe
        from tests.tools.recommend.datasets import Cached, HangInWorkers, Rows
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tempfile.tempdir = sys.argv[2]
        if __name__ == "__main__":
            memsafe.recommend(Rows(fetch=HangInWorkers(sys.argv[1])), 8, num_workers=2, time_limit=100)
    """
    (folder := tmp_path / "pids").mkdir()
    with start_script(tmp_path, source, folder, tmp_path) as process:
        try:
            assert eventually(lambda: len(list(folder.iterdir())) == 3, 60)
        finally:
            process.send_signal(signal.SIGINT) if interrupts else process.kill()
        process.communicate(timeout=60)
    assert eventually(lambda: not any(is_running(int(path.name)) for path in folder.iterdir()))
    assert not interrupts or not list(tmp_path.glob("memsafe*"))


def test_a_notebooks_classes_and_lambdas_reach_spawned_workers(tmp_path):
    source = """
        import multiprocessing, torch, memsafe
        del __file__
        class Cell(torch.utils.data.Dataset):
            rows = torch.ones(16, 4)
            __len__ = lambda self: 16
            __getitem__ = lambda self, index: self.rows[index]
        options = dict(collate_fn=lambda rows: torch.stack(rows), multiprocessing_context="spawn", num_workers=1)
        print(memsafe.recommend(Cell(), 4, time_limit=90, **options))
        multiprocessing.set_start_method("spawn")
    """
    output, _ = run_script(tmp_path, source, imported=TORCH)
    assert "64 B a batch" in output and "(chosen)" in output and "move them into a module" in output


def test_a_dataset_that_cannot_be_pickled_says_so():
    dataset = Touchy()
    dataset[0]
    with pytest.raises(TypeError, match=r"cannot pickle `dataset\.handle`.*lock"):
        recommend(dataset, 8, multiprocessing_context="spawn")


@forked
def test_it_imports_nothing_that_would_make_stock_workers_look_smaller(tmp_path):
    source = """
        import sys, torch, memsafe
        before = "numpy.random" in sys.modules
        memsafe.recommend(torch.ones(8, 2), 4, num_workers=1, multiprocessing_context="fork")
        print(before == ("numpy.random" in sys.modules))
    """
    assert run_script(tmp_path, source, imported=TORCH)[0] == "True\n"
