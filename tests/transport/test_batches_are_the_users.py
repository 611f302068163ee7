"""A batch that the user keeps, views or changes is never overwritten."""

import io
import mmap
import os
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from torch.utils.data import TensorDataset, default_collate

from memsafe import SafeDataLoader
from memsafe._lanes import batch_memory
from tests.datasets import Images, Rows
from tests.oracle import MIB, needs_fork
from tests.scripts import run_script


def holds_only(tensor, value):
    return bool((torch.as_tensor(tensor) == value).all())


KEEPERS = {
    "tensor": lambda images: images,
    "view": lambda images: images[0, 5:9],
    "numpy": lambda images: images.numpy()[:, ::2],
    "detached": lambda images: images.detach().T,
    "storage": lambda images: torch.empty(0).set_(images.untyped_storage()),
    "dlpack": np.from_dlpack,
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("keep", KEEPERS.values(), ids=KEEPERS)
def test_kept_batch_is_never_overwritten(workers, keep):
    kept = {}
    for step, (images, _) in enumerate(SafeDataLoader(Images(120, 0.3), num_workers=workers)):
        if step % 3 == 0:
            kept[step] = keep(images)
    assert all(holds_only(part, step) for step, part in kept.items())


MOVES = {
    "shared": torch.Tensor.share_memory_,
    "set": lambda tensor: tensor.set_(torch.zeros(1)),
    "data": lambda tensor: setattr(tensor, "data", torch.zeros(1)),
}


def three_sizes(index):
    """One is lent with its buffer, one is copied out of it, and one travels in the message."""
    return [torch.full((size,), float(index)) for size in (100_000, 10_000, 100)]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("view", "move"), [("numpy", "shared"), ("dlpack", "shared"), ("numpy", "set"), ("numpy", "data")]
)
def test_a_view_outlasts_its_tensors_move_to_other_memory(workers, view, move):
    kept = []
    for step, batch in enumerate(SafeDataLoader(Rows(24, three_sizes), num_workers=workers)):
        for tensor in batch if workers else batch[:1]:  # With no workers a small tensor is torch's own, as in stock.
            kept.append((step, KEEPERS[view](tensor)))
            MOVES[move](tensor)
    assert all(holds_only(array, step) for step, array in kept)


def test_a_view_can_be_read_after_the_loader_has_gone_and_at_exit(tmp_path):
    source = """
        import atexit, gc
        atexit.register(lambda: print(all((array == step).all() for step, array in enumerate(kept))))
        import torch, memsafe
        from multiprocessing.reduction import ForkingPickler

        if __name__ == "__main__":
            rows, kept = [torch.full((20_000,), float(step)) for step in range(12)], []
            for batch in memsafe.DataLoader(rows[:8], num_workers=1):
                kept.append(batch.numpy())
                ForkingPickler.loads(ForkingPickler.dumps(batch))  # As a queue does.
            del batch
            gc.collect()
            unfinished = iter(memsafe.DataLoader(rows[8:], num_workers=1))
            kept += [next(unfinished).numpy() for _ in range(3)]
    """
    assert run_script(tmp_path, source)[0] == "True\n"


def test_where_a_device_may_read_late_no_memory_is_written_twice(monkeypatch):
    monkeypatch.setattr(batch_memory, "MAY_REUSE", False)
    pages = []
    for step, batch in enumerate(SafeDataLoader(Rows(12, three_sizes), num_workers=1)):
        for tensor in batch:  # As Metal does, this holds the pages and not the tensor.
            pages.append((step, np.frombuffer(tensor.untyped_storage().memsafe_memory[:], np.float32)))
    assert all(holds_only(array, step) and isinstance(array.base.obj, mmap.mmap) for step, array in pages)
    [[own, _, _]] = SafeDataLoader(Rows(1, three_sizes))
    assert own.untyped_storage().resizable(), "with no workers the memory is torch's own, as in stock"


def buffers_in_the_worker(index):
    return torch.zeros(100_000), Path("/proc/self/maps").read_text().count("memfd:memsafe")


@pytest.mark.skipif(sys.platform != "linux", reason="counts mappings")
def test_a_worker_lets_go_of_buffers_that_are_not_used_again(monkeypatch):
    monkeypatch.setattr(batch_memory, "MAY_REUSE", False)
    assert max(int(mapped) for _, mapped in SafeDataLoader(Rows(100, buffers_in_the_worker), num_workers=1)) < 12


def test_kept_gathered_batch_is_never_overwritten():
    rows = torch.arange(20.0)[:, None].repeat(1, 100_000)
    kept = [batch[0, :4] for (batch,) in SafeDataLoader(TensorDataset(rows), num_workers=2)]
    assert all(holds_only(part, step) for step, part in enumerate(kept))


def array_of(index):
    return np.full(50_000, index)


def test_kept_array_is_never_overwritten():
    kept = [batch[0][:3] for batch in SafeDataLoader(Rows(40, array_of), collate_fn=list, num_workers=1)]
    assert all(holds_only(part, step) for step, part in enumerate(kept))


@pytest.mark.skipif(not batch_memory.MAY_REUSE, reason="a device may read a batch after it has gone")
@pytest.mark.parametrize("workers", [0, 1])
def test_memory_is_used_again_and_a_change_does_not_show_in_it(workers):
    addresses = set()
    for step, (images, _) in enumerate(SafeDataLoader(Images(50, 0.5), num_workers=workers)):
        assert holds_only(images, step) and images.data_ptr() % 64 == 0
        addresses.add(images.mul_(-1).data_ptr())
    assert len(addresses) <= 6


class RemembersLastBatch:
    last = None

    def __call__(self, samples):
        before, self.last = self.last, default_collate(samples)[0]
        return self.last, self.last if before is None else before


def test_a_batch_that_the_collate_function_keeps_is_not_overwritten():
    loader = SafeDataLoader(Images(20, 0.2), collate_fn=RemembersLastBatch(), num_workers=1, prefetch_factor=1)
    for step, (now, before) in enumerate(loader):
        assert holds_only(now, step) and holds_only(before, max(0, step - 1))
        now.fill_(-1)


@needs_fork
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_forked_child_keeps_its_batch_while_the_parent_goes_on():
    batches = iter(SafeDataLoader(Images(40, 0.05), num_workers=1))
    images = [next(batches) for _ in range(5)][-1][0].numpy()
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        os.read(reader, 1)
        os._exit(0 if (images == 4).all() else 1)
    del images
    assert sum(1 for _ in batches) == 35
    os.write(writer, b"x")
    os.close(reader), os.close(writer)
    assert os.waitpid(child, 0)[1] == 0


def collate_as_pyg_does(samples):
    """It leaves the last row as it was allocated."""
    rows = [image.flatten() for image, _ in samples]
    storage = rows[0]._typed_storage()._new_shared((len(rows) + 1) * len(rows[0]), device=rows[0].device)
    batch = rows[0].new(storage).resize_(len(rows) + 1, len(rows[0]))
    torch.stack(rows, out=batch[:-1])
    return batch, batch.is_shared()


def test_a_collate_function_that_asks_for_shared_memory_takes_none_of_dev_shm():
    options = {"dataset": Images(12, 0.1), "batch_size": 3, "num_workers": 1, "collate_fn": collate_as_pyg_does}
    for ours, stocks in zip(SafeDataLoader(**options), torch.utils.data.DataLoader(**options), strict=True):
        assert torch.equal(ours[0], stocks[0]) and (ours[1], stocks[1]) == (False, True)


def clip(index):
    return torch.full((8 * MIB,), index, dtype=torch.uint8)[:16]


def two_tensors(index):
    return torch.zeros(200_000), torch.zeros(40_000)


@pytest.mark.parametrize(("make", "batch_size"), [(clip, None), (two_tensors, 1)])
def test_a_saved_batch_holds_only_its_own_bytes(make, batch_size):
    for batch in SafeDataLoader(Rows(3, make), batch_size, num_workers=1):
        tensor = batch if batch_size is None else batch[1]
        torch.save(tensor, file := io.BytesIO())
        assert tensor.untyped_storage().nbytes() == tensor.nbytes and file.tell() < tensor.nbytes + 4096


@pytest.mark.skipif(sys.platform != "linux", reason="counts descriptors")
def test_any_number_of_batches_can_be_kept():
    before = psutil.Process().num_fds()
    kept = [images for _ in range(5) for images, _ in SafeDataLoader(Images(100, 0.05), num_workers=2)]
    assert psutil.Process().num_fds() - before <= 48
    assert all(holds_only(images, step % 100) for step, images in enumerate(kept))


class Growing:
    def __len__(self):
        return 1 << 30

    def __getitems__(self, indices):
        number = indices[0] // len(indices)
        return torch.full((int(8000 * 1.3**number),), number + 1)


@pytest.mark.parametrize("attempt", range(3))
def test_orders_that_wait_for_a_full_socket_get_their_own_buffers(attempt):
    batches = [list(range(60_000 * number, 60_000 * (number + 1))) for number in range(22)]
    options = {"num_workers": 2, "prefetch_factor": 8, "exact": True}
    loader = SafeDataLoader(Growing(), batch_sampler=batches, collate_fn=torch.as_tensor, **options)
    assert [holds_only(batch, number + 1) for number, batch in enumerate(loader)] == [True] * 22
