"""Limits other than a budget, and what the rest of the program must be left."""

import multiprocessing
import random
import threading

import numpy as np
import psutil
import pytest
import torch

import memsafe
from memsafe import DataLoader, MemoryLimitError
from tests.datasets import Images, Rows
from tests.mishaps import needs_linux, said
from tests.oracle import needs_fork, seed_all
from tests.scripts import run_script
from tests.warm import TORCH

pytestmark = pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")


@needs_fork
@pytest.mark.parametrize("drawer", ["main thread", "other thread"])
def test_auto_beside_another_thread_changes_neither_ones_numbers(drawer):
    def load():
        generator = torch.Generator().manual_seed(0)
        loader = DataLoader(Rows(8000, lambda _: random.random()), 8, num_workers="auto", generator=generator)
        batches.extend(batch.tolist() for batch in loader)
        done.set()

    def draw():
        while not done.wait(0.0002):
            draws.append((random.random(), np.random.random(), torch.rand(()).item()))

    batches, draws, done = [], [], threading.Event()
    load()
    alone, batches = batches, []
    done.clear()
    seed_all()
    first, second = (load, draw) if drawer == "main thread" else (draw, load)
    (thread := threading.Thread(target=first)).start()
    second()
    thread.join()
    seed_all()
    assert batches == alone
    assert draws and draws == [(random.random(), np.random.random(), torch.rand(()).item()) for _ in draws]


MANY_LOADERS = """
    import multiprocessing, resource, torch, memsafe
    from tests.datasets import Rows, Shards

    def row(_):
        return torch.zeros(20_000)

    multiprocessing.set_start_method("fork")
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    for dataset, workers in ((Rows(32, row), 4), (Shards([16] * 2, row), 2)):
        loaders = [memsafe.DataLoader(dataset, 4, num_workers=workers) for _ in range(12)]
        print(sum(1 for _ in zip(*loaders)))
"""


@needs_linux
def test_twelve_loaders_share_256_descriptors(tmp_path):
    assert run_script(tmp_path, MANY_LOADERS, imported=TORCH)[0] == "8\n8\n"


def test_a_huge_prefetch_factor_is_refused_at_once():
    with pytest.raises(ValueError, match=r"prefetch_factor=1000000 .* Lower it"):
        iter(DataLoader(range(10**7), 32, num_workers=2, prefetch_factor=10**6))
    with pytest.raises(MemoryLimitError, match="Lower prefetch_factor or raise memory_budget"):
        iter(DataLoader(range(10**7), 1024, num_workers=2, prefetch_factor=10**6, memory_budget="100MiB"))


@needs_fork
def test_a_huge_prefetch_factor_is_harmless_for_a_short_epoch():
    assert len(list(DataLoader(range(8), 2, num_workers=2, prefetch_factor=10**9))) == 4


CYCLED = """
    import itertools, resource, psutil, torch, memsafe

    class Cycled(torch.utils.data.IterableDataset):
        def __iter__(self):
            return itertools.cycle(str(row).ljust(100_000) for row in range(10**5))

    memsafe.DataLoader
    limit = psutil.Process().memory_info().vms + 300 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    for _ in range(3):  # Which allocation fails varies from run to run.
        try:
            for _ in memsafe.DataLoader(Cycled(), 8, num_workers=2, collate_fn=len, multiprocessing_context="fork"):
                pass
        except (memsafe.MemoryLimitError, MemoryError):
            print("memory")
"""


@needs_linux
def test_a_stream_that_leaks_up_to_an_address_space_limit_is_said_to_have_run_out_of_memory(tmp_path):
    assert run_script(tmp_path, CYCLED, imported=TORCH)[0].split() == ["memory"] * 3


@pytest.mark.parametrize("has_gpu_support", [False, True])
def test_neither_the_constructor_nor_install_initialises_an_accelerator(has_gpu_support, monkeypatch):
    calls = []
    monkeypatch.setattr(torch.version, "cuda", "12.8" if has_gpu_support else None)
    for owner, names in [
        (torch._C, ["_get_accelerator", "_accelerator_getAccelerator", "_cuda_getDeviceCount", "_cuda_init"]),
        (torch.cuda, ["is_available", "_lazy_init", "init", "current_device", "mem_get_info"]),
    ]:
        for name in names:
            monkeypatch.setattr(owner, name, lambda *_, name=name: calls.append(name), raising=False)
    for options in ({}, {"num_workers": 2}, {"num_workers": "auto"}, {"device": "cuda"}):
        repr(DataLoader(range(4), pin_memory=True, **options))
    memsafe.install()
    try:
        torch.utils.data.DataLoader(range(4), num_workers=2, pin_memory=True)
    finally:
        memsafe.uninstall()
    assert not calls


NO_SHM = """
    import _multiprocessing, errno, shutil, torch, memsafe

    def missing(*_, **__):
        raise FileNotFoundError(errno.ENOENT, "No such file or directory")

    usage = shutil.disk_usage
    shutil.disk_usage = lambda path: missing() if "/dev/shm" in str(path) else usage(path)
    _multiprocessing.SemLock = torch.UntypedStorage._share_fd_cpu_ = torch.UntypedStorage._new_using_fd_cpu = missing

    if __name__ == "__main__":
        rows = list(torch.arange(8.0).repeat_interleave(100_000).view(8, -1))
        loader = memsafe.DataLoader(rows, 2, num_workers=1, multiprocessing_context="spawn")
        print(torch.equal(torch.cat(list(loader)), torch.stack(rows)), loader.plan.num_workers)
"""


@needs_linux
def test_spawned_workers_need_no_dev_shm_at_all(tmp_path):
    assert run_script(tmp_path, NO_SHM, imported=TORCH) == ("True 1\n", "")


@pytest.mark.parametrize(("budget", "rank", "notices"), [("25%", "0", 1), ("25%", "1", 0), ("10%", "0", 0)])
def test_budgets_that_add_up_to_more_than_the_node_get_one_notice(budget, rank, notices, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    monkeypatch.setenv("LOCAL_RANK", rank)
    with said() as texts:
        loader = DataLoader(range(2), num_workers=1, memory_budget=budget)
        iter(loader), iter(loader)
    assert sum("8 ranks of this node" in text for text in texts) == notices


def buffers_of(pid):
    return {each.path for each in psutil.Process(pid).memory_maps(False) if "memfd:memsafe" in each.path}


@needs_linux
def test_batches_are_not_copied_however_many_epochs_ended_with_one_held():
    """A persistent pool whose workers go at each epoch's end must still count the loop's batches rightly."""
    loader = DataLoader(Images(3, 1), num_workers=1, persistent_workers=True)
    for _ in range(20):
        kept = [image for image, _ in loader]
        multiprocessing.active_children()[0].kill()
    shared = [each.addr.split("-") for each in psutil.Process().memory_maps(False) if "memfd:memsafe" in each.path]
    assert any(int(start, 16) <= kept[-1].data_ptr() < int(end, 16) for start, end in shared) and len(shared) < 12


@needs_linux
def test_a_worker_that_starts_while_the_loop_holds_a_batch_does_not_keep_it():
    batches = iter(DataLoader(Images(40, 1), num_workers=1))
    kept = [next(batches)[0] for _ in range(4)]
    first = multiprocessing.active_children()[0]
    first.kill()
    for _ in range(6):
        next(batches)
    [late] = multiprocessing.active_children()
    held = {
        each.path
        for each in psutil.Process().memory_maps(False)
        for start, end in [each.addr.split("-")]
        if any(int(start, 16) <= image.data_ptr() < int(end, 16) for image in kept)
    }
    assert late is not first and len(held) == 4 and not held & buffers_of(late.pid)
