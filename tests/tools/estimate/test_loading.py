import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import memsafe
from memsafe import tensor_budget
from memsafe._base.text import MIB
from memsafe._core.model import Footprint
from memsafe._core.planner import PoolSize


class Images(Dataset):
    """Of 1 MiB each."""

    reads = 0

    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        self.reads += 1
        return torch.rand(MIB // 4)


class Stream(IterableDataset):
    def __iter__(self):
        return (torch.zeros(1000) for _ in range(100))


def test_batches_and_pinned_copies_are_the_planners():
    budget = tensor_budget(Images(), batch_size=6, num_workers=3, prefetch_factor=4, pin_memory=True)
    batches_bytes = budget.breakdown["prefetched_batches"] + budget.breakdown["pinned_copies"]
    assert (
        batches_bytes == PoolSize(3, 3, 12, pinned=True).need_bytes(Footprint(batch_bytes=6 * MIB)) == (84 + 32) * MIB
    )
    assert budget.breakdown["workers"] >= 3 * 6 * MIB
    assert budget.total_bytes == sum(budget.breakdown.values())


def test_a_stock_loader_pins_its_whole_queue_as_recommend_has_it():
    budget = tensor_budget(DataLoader(Images(), 6, num_workers=3, prefetch_factor=4, pin_memory=True))
    assert (budget.breakdown["prefetched_batches"], budget.breakdown["pinned_copies"]) == (13 * 6 * MIB, 13 * 8 * MIB)


def test_no_more_batches_wait_than_an_epoch_has():
    assert (
        tensor_budget(Images(), batch_size=4, sampler=range(12), num_workers=8).breakdown["prefetched_batches"]
        == 12 * MIB
    )


def test_a_loader_is_measured_and_left_untouched():
    generator = torch.Generator()
    loader = memsafe.DataLoader(Images(), 4, shuffle=True, num_workers=2, generator=generator)
    states = torch.get_rng_state(), generator.get_state()
    assert tensor_budget(loader).breakdown["prefetched_batches"] == (4 + 2) * 4 * MIB
    assert loader.dataset.reads == 0
    assert all(map(torch.equal, states, (torch.get_rng_state(), generator.get_state())))


def test_a_loader_too_large_to_run_gets_suggestions():
    budget = tensor_budget(Images(), batch_size=32, num_workers=64, capacity="4GiB")
    assert not budget.fits
    assert any(each.fits and "workers" in each.change for each in budget.suggestions)
    assert budget.max_batch_size < 32


def test_a_stream_with_no_workers_holds_one_batch():
    assert tensor_budget(DataLoader(Stream(), 10)).breakdown["prefetched_batches"] == 40_000


def test_a_gathered_dataset_prefetches_in_the_workers_that_were_asked_for():
    loader = memsafe.DataLoader(TensorDataset(torch.zeros(100, 1000)), 10, num_workers=4)
    assert tensor_budget(loader).breakdown["prefetched_batches"] >= 4 * 2 * 40_000


@pytest.mark.parametrize(
    ("x", "arguments", "words"),
    [
        (Images(), {"batch_size": -1}, "batch_size must be"),
        (Images(), {"workers": 2}, r"tensor_budget\(\) got 'workers'"),
        (Images(), {"device": "cuda", "capacity": "1GiB"}, "the host's"),
        (DataLoader(Images()), {"batch_size": 2}, "its own settings"),
        (TensorDataset(torch.zeros(0)), {}, "empty"),
    ],
)
def test_bad_input_is_named(x, arguments, words):
    with pytest.raises((TypeError, ValueError), match=words):
        tensor_budget(x, **arguments)
