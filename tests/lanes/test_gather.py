import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from memsafe import SafeDataLoader
from memsafe._lanes.fetch import Fetcher
from tests.loader.test_same_batches import DTYPES
from tests.oracle import Stock, assert_same, assert_same_epochs, freeze, needs_fork

BASE = torch.rand(12, 3, 4, 5, generator=torch.Generator().manual_seed(0))
PLAIN = TensorDataset(BASE, torch.arange(12))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return 2 * super().__getitem__(index)[0]


DATASETS = {
    "plain": PLAIN,
    "dtypes": TensorDataset(*((BASE * 100).to(dtype) for dtype in DTYPES)),
    "channels last": TensorDataset(BASE.contiguous(memory_format=torch.channels_last)),
    "permuted": TensorDataset(BASE.permute(0, 3, 2, 1), BASE[:, 0, 0, 0], BASE[:, :0], BASE[0, :1].expand(12, 4, 5)),
    "subset": Subset(PLAIN, [3, -1, 0, 7, 7, -12]),
    "nested subsets": Subset(Subset(PLAIN, torch.arange(11, 1, -1)), np.array([0, -2, 5, 1])),
    "overridden": Doubled(BASE),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", DATASETS.values(), ids=DATASETS)
def test_a_gather_gives_stocks_batches(dataset, workers):
    assert_same_epochs(dataset, 5, epochs=2, shuffle=True, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    "batches",
    [[[-1, 0]], [(1, 2)], [np.array([3, 1])], [torch.tensor([3, 1])], [[[0, 1], [2, 3]]], [[slice(2)]]],
    ids=str,
)
def test_unusual_indices_mean_what_they_do_in_stock(batches, workers):
    assert_same_epochs(PLAIN, batch_sampler=batches, num_workers=workers)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("index", [12, -13])
def test_an_index_out_of_range_is_an_index_error(index, workers):
    with pytest.raises(IndexError):
        list(SafeDataLoader(PLAIN, batch_sampler=[[0, index]], num_workers=workers))


def test_a_gather_runs_in_the_workers_that_were_asked_for_and_under_auto_needs_none():
    batches = iter(SafeDataLoader(PLAIN, 2, num_workers="auto"))
    assert len(next(batches)) == 2 and not multiprocessing.active_children()
    batches = iter(SafeDataLoader(PLAIN, 2, num_workers=2))
    assert len(multiprocessing.active_children()) == 2 and len(list(batches)) == 6


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=needs_fork)])
def test_a_change_in_the_middle_of_an_epoch_shows_when_it_does_in_stock(workers):
    def program(loader_class):
        whole = TensorDataset(torch.arange(40))
        part = Subset(whole, list(range(40)))
        for step, batch in enumerate(loader_class(part, 4, num_workers=workers)):
            yield batch
            whole.tensors[0].copy_(whole.tensors[0].roll(1))
            if step == 3:
                whole.tensors, part.indices = (-whole.tensors[0],), part.indices[::-1]

    assert_same(program)


class Odd(int):
    """It is not the row that its value says."""

    def __index__(self):
        return 0


NOT_PLAIN = [True, np.True_, torch.tensor(True), torch.tensor(1, dtype=torch.uint8), np.array(True), 1.0, None, Odd(1)]


@pytest.mark.parametrize("through_subset", [False, True])
@pytest.mark.parametrize("index", NOT_PLAIN, ids=repr)
def test_an_index_that_is_no_plain_integer_takes_stocks_path(index, through_subset):
    def outcome(loader_class):
        dataset, batch = (Subset(PLAIN, [2, index]), [0, 1]) if through_subset else (PLAIN, [2, index])
        try:
            return freeze(list(loader_class(dataset, batch_sampler=[batch])))
        except (RuntimeError, IndexError) as error:
            return type(error), str(error)

    assert outcome(SafeDataLoader) == outcome(Stock)


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_no_row_is_read_singly(workers, shuffle, monkeypatch):
    monkeypatch.setattr(Fetcher, "fetch_samples", lambda *_: pytest.fail("a row was read"))
    assert len(list(SafeDataLoader(PLAIN, 5, shuffle, num_workers=workers))) == 3


def test_a_patched_tensor_dataset_is_read_through_the_patch(monkeypatch):
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda _, index: -index)
    assert_same_epochs(PLAIN, 5)
