import dataclasses
import random
import time
import types
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset

import memsafe
from memsafe import profile
from tests.oracle import HAS_FORK
from tests.tools.recommend.datasets import Rows, Stream, Touchy

TIME_LIMIT = 3 if HAS_FORK else 40


class Mixed(Rows):
    def __getitem__(self, index):
        label = sum(k * k for k in range(60_000)) % 10  # <slow>
        time.sleep(0.06 if index == 107 else 0)
        return torch.ones(4), label


def test_the_slow_line_and_the_slow_index_are_named():
    found = profile(DataLoader(Subset(Mixed(), range(100, 10_000)), 4), TIME_LIMIT)
    line = found.hot_lines[0]
    assert (line.file, line.source[-6:]) == (__file__, "<slow>") and line.share > 0.5
    assert found.slowest[0].index == 7 and found.compute_seconds > found.read_seconds and found.wait_share is None
    assert f"test_profile.py:{line.line}" in str(found) and repr(found) == str(found)
    assert "<slow>" in "".join(ElementTree.fromstring(found._repr_html_()).itertext())


def test_samples_that_draw_before_they_wait_cannot_overlap():
    found = profile(DataLoader(Rows(10_000, fetch=lambda _: time.sleep(0.01 + random.random() / 1000)), 8), TIME_LIMIT)
    assert found.change == "num_workers" and "Read first" in str(found)


def test_samples_that_wait_are_told_to_overlap():
    found = profile(
        DataLoader(Rows(10_000, fetch=lambda _: time.sleep(0.01) or torch.rand(1)), 8, num_workers=2), TIME_LIMIT
    )
    assert found.read_seconds >= 0.009 and found.change == "fetch_concurrency" and found.speedup > 2


def test_a_stream_and_its_collate_function_are_watched_too():
    def collate(rows):
        return np.unique(np.arange(600_000) % len(rows))

    found = profile(DataLoader(Stream(10**6, seconds=0.005), 2, collate_fn=collate), TIME_LIMIT)
    inside = {line.source: line.inside for line in found.hot_lines}
    assert inside["time.sleep(self.seconds)"] is None and found.collate_seconds > 0
    assert "return np.unique(np.arange(600_000) % len(rows))" in inside and found.change != "fetch_concurrency"


@pytest.mark.parametrize(("wait_seconds", "is_harmless"), [(0.1, True), (8.0, False)])
def test_the_loops_wait_decides_whether_anything_should_change(wait_seconds, is_harmless):
    class Used(memsafe.DataLoader):
        def stats(self):
            return types.SimpleNamespace(batches=1000, wait_seconds=wait_seconds, loop_seconds=10.0)

    found = profile(Used(Mixed(16), 4), TIME_LIMIT)
    assert found.wait_share == pytest.approx(wait_seconds / 10) and ("not the bottleneck" in str(found)) == is_harmless
    with pytest.raises(dataclasses.FrozenInstanceError):
        found.speedup = 0


def test_a_loop_that_does_nothing_but_wait_is_told_so():
    loader = memsafe.DataLoader(Rows(16, fetch=lambda _: time.sleep(0.005)), 4)
    assert len(list(loader)) == 4
    found = profile(loader, TIME_LIMIT)
    assert 0.5 < found.wait_share <= 1 and found.change != "none" and "of the loop" in str(found)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_profile_in_the_middle_of_an_epoch_changes_nothing(num_workers):
    def run(profiles):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        loader = memsafe.DataLoader(Rows(8), 2, shuffle=True, num_workers=num_workers, collate_fn=noisy)
        batches = []
        for batch in loader:
            batches.append(batch)
            if profiles and len(batches) == 2:
                profile(loader, TIME_LIMIT)
        return batches, noisy(None), loader.stats().batches

    assert run(True) == run(False)


def noisy(_):
    return torch.rand(1).item(), random.random(), np.random.rand()


def test_the_dataset_is_read_only_in_the_child():
    dataset = Touchy()
    assert profile(DataLoader(dataset, 8), TIME_LIMIT).samples == 64
    assert (dataset.reads, dataset.handle, dataset.measured) == (0, None, False)


@pytest.mark.parametrize(
    ("loader", "time_limit", "error", "words"),
    [
        (Rows(), 1, TypeError, "takes a DataLoader"),
        (DataLoader(Rows()), 0, ValueError, "time_limit"),
        (DataLoader(Rows(0)), TIME_LIMIT, ValueError, "empty"),
        (
            DataLoader(Rows(fetch=lambda index: {}[index])),
            TIME_LIMIT,
            KeyError,
            r"profile\(\) waited for `dataset\[0\]",
        ),
        (DataLoader(Rows(fetch=lambda _: time.sleep(600))), 1, TimeoutError, "time_limit=1 s"),
    ],
)
def test_what_cannot_be_profiled_gets_a_clear_error(loader, time_limit, error, words):
    with pytest.raises(error, match=words):
        profile(loader, time_limit)
