"""The public interface on a real GPU."""

import pytest
import torch
from torch.utils.data import DataLoader

import memsafe
from memsafe._base.text import GIB
from tests.datasets import Images
from tests.gpus import needs_gpu


@needs_gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_on_the_device_are_stocks_pinned_and_copied(workers):
    stock = DataLoader(Images(24, 0.1), 4, num_workers=workers, pin_memory=True)
    expected = [[part.to("cuda", non_blocking=True) for part in batch] for batch in stock]
    got = list(memsafe.DataLoader(Images(24, 0.1), 4, num_workers=workers, pin_memory=True, device="cuda"))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


@needs_gpu
def test_the_size_found_fills_most_of_the_capacity_and_no_more():
    model = torch.nn.Sequential(torch.nn.Linear(256, 8192), torch.nn.ReLU(), torch.nn.Linear(8192, 10)).cuda()
    example = torch.ones(2, 256, device="cuda")
    size = memsafe.find_batch_size(model, example, optimizer=torch.optim.SGD, capacity="4GiB")
    before_bytes = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    model(torch.ones(size, 256, device="cuda")).mean().backward()
    assert 2 * GIB < torch.cuda.max_memory_allocated() - before_bytes < 4 * GIB
