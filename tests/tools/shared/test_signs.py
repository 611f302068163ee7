"""What is concluded from a few samples."""

import types

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from memsafe._base.text import KIB
from memsafe._tools.shared.growth import Weighing, growth
from memsafe._tools.shared.prebatched import prebatched


class Stream(IterableDataset):
    def __init__(self, **members):
        vars(self).update(members)

    def __iter__(self):
        return iter(())


@pytest.mark.parametrize(
    ("dataset", "item", "answer"),
    [
        ([], (torch.ones(3, 8, 8), 1), "no"),
        ([], (torch.ones(8, 8, 3), torch.ones(8, 8)), "no"),
        ([], torch.ones(16, 3, 8, 8), "no"),
        ([], {}, "no"),
        (Stream(config=types.SimpleNamespace(batch_size=32)), {"ids": np.ones(32), "mask": np.ones(32)}, "no"),
        (Stream(batch_size=32), {"ids": np.ones(128)}, "no"),
        (Stream(), (torch.ones(50, 80), torch.ones(50)), "maybe"),
        (Stream(batch_size=50), (torch.ones(50, 80), torch.ones(50)), "yes"),
        (Stream(inner=Stream(batch_size=4)), {"text": ["a"] * 4}, "yes"),
        (Stream(batch_size=3), [{"x": 1}] * 3, "yes"),
        ([], {"image": np.ones((8, 3, 4, 4)), "name": ["a"] * 8}, "yes"),
    ],
)
def test_items_that_are_batches_are_told_from_samples(dataset, item, answer):
    assert prebatched(dataset, item) == answer


def test_a_batched_webdataset_is_known_by_its_stage():
    webdataset = pytest.importorskip("webdataset")
    rows = webdataset.DataPipeline(lambda: ((number,) for number in range(9)))
    for stage in (webdataset.batched(4), webdataset.batched(batchsize=4)):
        assert prebatched(rows.compose(stage), next(iter(rows.compose(stage)))) == "yes"


@pytest.mark.parametrize(
    ("private_kib", "size_kib", "answer"),
    [
        ([0, 100, 200, 300, 400], [0, 100, 200, 300, 400], (10 * KIB, True)),
        ([0, 100, 200, 300, 400], [0] * 5, (0, False)),
        ([0] * 5, [0, 100, 200, 300, 400], (0, False)),
        ([0, 100, 800, 900, 1300], [0, 100, 800, 900, 1300], (0, False)),
    ],
    ids=["cache", "a few copied pages", "mapped file", "noise"],
)
def test_small_growth_counts_only_if_it_is_new_memory_and_steady(private_kib, size_kib, answer):
    assert growth([Weighing(10 * n, private_kib[n] * KIB, size_kib[n] * KIB) for n in range(5)]) == answer
