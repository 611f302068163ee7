"""The copy itself needs a GPU. Where there is none, a stand-in for the driver shows the rest."""

import multiprocessing
import threading

import pytest
import torch

from memsafe import MemsafeWarning, SafeDataLoader
from memsafe._core.planner import PINNED_AHEAD
from memsafe._loader import config
from memsafe._runtime import stages
from tests.datasets import Images
from tests.gpus import needs_gpu
from tests.oracle import assert_same_epochs, needs_fork
from tests.scripts import eventually


@pytest.fixture
def driver(monkeypatch):
    class Driver:
        refuses = is_capturing = False

        def __init__(self):
            self.threads = []

    def pin_memory(tensor, device=None):
        if driver.refuses:
            raise RuntimeError("CUDA error: out of memory")
        if driver.is_capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        driver.threads.append(threading.current_thread().name)
        pinned = tensor.clone()
        pinned.was_pinned = True
        return pinned

    driver = Driver()
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    monkeypatch.setattr(config, "_can_pin", lambda: True)
    monkeypatch.setattr(stages, "current_device", lambda: 0)
    monkeypatch.setattr(stages, "_use_device", lambda index: None)
    return driver


@pytest.mark.parametrize("workers", [0, 2])
def test_every_batch_is_pinned_once(driver, workers):
    batches = list(SafeDataLoader(Images(12, 0.1), num_workers=workers, pin_memory=True))
    assert all(images.was_pinned and images[0, 0] == step for step, (images, _) in enumerate(batches))
    assert len(driver.threads) == 2 * 12


def test_a_thread_pins_a_bounded_number_of_batches_ahead(driver):
    batches = iter(SafeDataLoader(Images(40, 0.1), num_workers=2, prefetch_factor=8, pin_memory=True))
    next(batches)
    assert eventually(lambda: len(driver.threads) == 2 * (1 + PINNED_AHEAD))
    assert not eventually(lambda: len(driver.threads) > 2 * (1 + PINNED_AHEAD), seconds=0.5)
    assert driver.threads[-1].startswith("memsafe-pinning")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_refusal_by_the_driver_means_going_on_unpinned(driver, workers):
    driver.refuses = True
    loader = SafeDataLoader(Images(12), num_workers=workers, pin_memory=True)
    with pytest.warns(MemsafeWarning, match="not pinning: the driver refused"):
        assert len(list(loader)) == 12
    assert not loader.plan.pin_memory and "driver refused" in loader.plan.reasons[0]


@pytest.mark.filterwarnings("error::memsafe.MemsafeWarning")
@pytest.mark.parametrize("workers", [0, 2])
def test_pinning_goes_on_after_the_capture_of_a_cuda_graph(driver, workers):
    loader, pinned = SafeDataLoader(Images(12, 0.1), num_workers=workers, pin_memory=True), []
    for step, (images, _) in enumerate(loader):
        driver.is_capturing = step < 5
        pinned.append(hasattr(images, "was_pinned"))
    assert len(pinned) == 12 and not all(pinned) and pinned[-1] and loader.plan.pin_memory


def test_the_loop_pins_if_no_thread_can_start(driver, monkeypatch):
    def start_unless_pinning(thread):
        if thread.name == "memsafe-pinning":
            raise RuntimeError("can't start new thread")
        start(thread)

    start = threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", start_unless_pinning)
    batches = list(SafeDataLoader(Images(12, 0.1), num_workers=2, pin_memory=True))
    assert len(batches) == 12 and all(images.was_pinned for images, _ in batches)


@needs_fork
@pytest.mark.parametrize("workers", [0, 2])
def test_batches_too_large_to_pin_are_not_pinned(driver, workers, still_heap):
    loader = SafeDataLoader(Images(8, 17), num_workers=workers, pin_memory=True, memory_budget="130MiB")
    with pytest.warns(MemsafeWarning, match="not pinning"):
        assert sum(1 for _ in loader) == 8
    assert not driver.threads


@needs_gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_pinned_batches_are_stocks(workers):
    loader = assert_same_epochs(Images(24, 0.5), 4, num_workers=workers, pin_memory=True)
    assert all(part.is_pinned() for batch in loader for part in batch)


@needs_gpu
def test_a_copy_that_is_still_queued_is_not_overwritten():
    square, on_gpu = torch.rand(8192, 8192, device="cuda"), []
    for images, _ in SafeDataLoader(Images(100, 4), num_workers=2, pin_memory=True):
        square @ square  # Keeps the stream behind the loop.
        on_gpu.append(images.to("cuda", non_blocking=True))
    assert all(bool((images == step).all()) for step, images in enumerate(on_gpu))


@needs_fork
@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_batches_that_were_being_pinned_arrive_though_the_driver_refuses_and_the_worker_dies(driver):
    got = []
    for batch in SafeDataLoader(range(20), num_workers=1, prefetch_factor=4, pin_memory=True):
        got.append(batch.item())
        if len(got) == 3:
            assert eventually(lambda: len(driver.threads) > 3)
            driver.refuses = True
            multiprocessing.active_children()[0].kill()
    assert got == [*range(20)]
