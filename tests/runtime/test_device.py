import collections
import contextlib
import ctypes
import dataclasses
import random
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

from memsafe import SafeDataLoader
from memsafe._inspection.leaves import leaves
from memsafe._runtime import device
from memsafe._runtime.device import DeviceCopier, checked_device
from tests.datasets import Images
from tests.gpus import needs_gpu
from tests.scripts import eventually, run_script
from tests.warm import TORCH

META = torch.device("meta")
Pair = collections.namedtuple("Pair", "x name")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: object
    name: str


class Hiding:
    """Moves in place, and keeps its tensor where no walk looks."""

    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x

    def to(self, device, non_blocking=False):
        self.x = self.x.to(device, non_blocking=non_blocking)
        return self


class Plain(Hiding):
    def to(self, device):
        self.x = self.x.to(device)


class Stream:
    """Does its work as late as it may: when something waits for it."""

    def __init__(self):
        self.work, self.done = [], 0

    def run(self, until):
        while self.done < until:
            self.done += 1
            self.work[self.done - 1]()

    def synchronize(self):
        self.run(len(self.work))

    def record_event(self):
        at = len(self.work)
        return types.SimpleNamespace(query=lambda: self.done >= at, synchronize=lambda: self.run(at))

    def wait_event(self, event):
        self.work.append(event.synchronize)


class LateDevice(TorchFunctionMode):
    """Stands in for `torch.cuda`. A meta tensor's bytes are in a block, which is reused as CUDA's allocator would."""

    def __init__(self, pinned):
        self.pinned, self.current, self.side = pinned, Stream(), Stream()
        self.blocks, self.free = {}, []

    def current_device(self):
        return 0

    def Stream(self, _):
        return self.side

    def current_stream(self, _):
        return self.current

    def device(self, _):
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def stream(self, stream):
        previous, self.current = self.current, stream
        yield
        self.current = previous

    def read(self, tensor, into):
        block = self.blocks[id(tensor)]
        self.current.work.append(lambda: into.append(block.contents))

    def __torch_function__(self, func, kinds, args=(), kwargs=None):
        if func is torch.Tensor.is_pinned:
            return self.pinned
        result = func(*args, **(kwargs or {}))
        if func is torch.Tensor.to:
            self._copy(args[0].data_ptr(), args[0].nbytes, result)
            if not (kwargs or {}).get("non_blocking"):
                self.current.synchronize()
        return result

    def _copy(self, address, size, result):
        ready = (number for number, block in enumerate(self.free) if all(event.query() for event in block.events))
        number = next(ready, None)
        block = types.SimpleNamespace(contents=None) if number is None else self.free.pop(number)
        block.users, self.blocks[id(result)] = [], block
        self.current.work.append(lambda: setattr(block, "contents", ctypes.string_at(address, size)))
        weakref.finalize(result, self._free, block)

    def _free(self, block):
        block.events = [stream.record_event() for stream in block.users]
        self.free.append(block)


@pytest.fixture(params=[True, False], ids=["pinned", "pageable"])
def late(request, monkeypatch):
    with LateDevice(request.param) as stand_in:
        monkeypatch.setattr(device, "_backend_with_streams", lambda _: stand_in)
        monkeypatch.setattr(device, "_side_streams", {})
        monkeypatch.setattr(
            torch.Tensor, "record_stream", lambda x, stream: stand_in.blocks[id(x)].users.append(stream)
        )
        yield stand_in


class Buffers:
    """Like the loader's: one is written again as soon as its tensor has gone."""

    def __init__(self):
        self.all, self.free = [], []

    def tensor(self, value):
        if not self.free:
            self.all.append(np.empty(4, np.uint8))
            self.free.append(self.all[-1])
        buffer = self.free.pop()
        buffer[:] = value
        weakref.finalize(view := buffer[:], self.free.append, buffer)
        return torch.from_numpy(view)


@pytest.mark.parametrize("seed", range(8))
def test_late_copies_and_late_steps_see_the_right_batch(late, seed):
    chance, copier, buffers = random.Random(seed), DeviceCopier(META), Buffers()
    ahead, seen = collections.deque(), []
    for number in range(60):
        ahead.append(copier.start(chance.choice([Hiding, Plain, lambda x: Pair(x, "")])(buffers.tensor(number))))
        while len(ahead) > (chance.randrange(3) if number < 59 else 0):
            late.read(ahead.popleft().finish().x, seen)
        if chance.random() < 0.3:
            chance.choice([late.side, late.current]).synchronize()
    late.current.synchronize()
    assert seen == [bytes([number] * 4) for number in range(60)]
    assert len(buffers.all) < 30, "sources are held after their copies have ended"


def test_only_pinned_sources_are_held_and_only_until_closing(late):
    copier, buffers = DeviceCopier(META), Buffers()
    copier.start(buffers.tensor(1)).finish()
    assert (late.side.done, len(buffers.free)) == ((0, 0) if late.pinned else (1, 1))
    copier.close()
    assert (late.side.done, len(buffers.free)) == (1, 1)


def test_a_failure_leaves_no_copy_under_way(late):
    with pytest.raises(AttributeError):
        DeviceCopier(META).start([torch.ones(1), Hiding(None)])
    assert late.side.done == 1


def test_a_sparse_batch_is_copied_on_the_loops_stream(late):
    DeviceCopier(META).start([torch.ones(2), torch.eye(2).to_sparse()])
    assert not late.side.work


def test_all_loaders_and_epochs_share_one_side_stream(late):
    made = []
    late.Stream = lambda on: made.append(on) or late.side
    for loader in [SafeDataLoader(range(4), 2, device="meta") for _ in range(2)] * 2:
        assert len(list(loader)) == 2
    assert len(made) == 1


def nested(x):
    ordinary = [{"x": x}, (x, 1), Pair(x, "a"), Record([x], "b"), collections.deque([x], 3), types.SimpleNamespace(x=x)]
    mappings = [collections.OrderedDict(x=x), collections.defaultdict(list, x=x), types.MappingProxyType({"x": x})]
    return [*ordinary, *mappings, collections.UserDict(x=[x]), collections.UserList([x])]


def test_any_nesting_keeps_its_types_and_the_original():
    x = torch.ones(2)
    batch = nested(x)
    moved = DeviceCopier(META).start(batch).finish()
    assert repr(moved) == repr(nested(x.to(META))) and repr(batch) == repr(nested(x))
    assert list(map(type, moved)) == list(map(type, batch))


def test_other_leaves_are_left_alone():
    others = ["text", b"bytes", None, 1.5, np.ones(2), range(3), {1}, object(), Record, ["a"], torch.Size([2])]
    *moved, x = DeviceCopier(META).start([*others, torch.ones(1)]).finish()
    assert x.is_meta and all(new is old for new, old in zip(moved, others, strict=True))


def test_an_object_moves_itself():
    batch = [Hiding(torch.ones(1)), Plain(torch.ones(1)), pack_sequence([torch.ones(2)])]
    hiding, plain, packed = DeviceCopier(META).start(batch).finish()
    assert hiding.x.is_meta and plain.x.is_meta and packed.data.is_meta
    assert packed.batch_sizes.is_cpu and batch[0].x.is_cpu


def test_a_batch_encoding_stays_one():
    kind = pytest.importorskip("transformers.tokenization_utils_base").BatchEncoding
    batch = kind({"ids": torch.ones(2), "boxes": [torch.ones(1)], "text": ["a"]}, n_sequences=2)
    moved = DeviceCopier(META).start(batch).finish()
    assert type(moved) is kind and moved.n_sequences == 2 and moved["text"] == ["a"]
    assert moved.ids.is_meta and moved["boxes"][0].is_meta and batch.ids.is_cpu


def test_the_cpu_costs_no_copy():
    batch = nested(torch.ones(1))
    assert DeviceCopier(torch.device("cpu")).start(batch).finish() is batch


@pytest.mark.parametrize("name", ["cpu", "meta", "mps", "xpu", "cuda", "cuda:7"])
def test_checking_a_device_does_not_look_for_it(name, monkeypatch):
    for function in ("_lazy_init", "is_available", "device_count"):
        monkeypatch.setattr(torch.cuda, function, pytest.fail)
    assert checked_device(name) == checked_device(torch.device(name)) == torch.device(name)


@pytest.mark.parametrize("value", ["gpu", "", "cuda:x", "cuda:-1", "cuda:256", "CUDA", -1, 2**70, True, 1.0, ["cuda"]])
def test_a_bad_device_is_refused(value):
    with pytest.raises((TypeError, ValueError), match=r'^device.*such as "cuda"'):
        checked_device(value)


@pytest.mark.parametrize("name", ["cuda:99", "xpu:99", "mps:99", "hpu", "xla"])
def test_an_absent_device_is_named(name):
    with pytest.raises(RuntimeError, match=f'device="{name}" is not available'):
        DeviceCopier(checked_device(name))


@needs_gpu
@pytest.mark.parametrize("pinned", [True, False])
def test_batches_reach_a_busy_gpu_intact(pinned):
    copier, matrix, sums = DeviceCopier(torch.device("cuda")), torch.rand(4096, 4096, device="cuda"), []

    def start(number):
        return copier.start({"x": torch.full((1 << 22,), number, pin_memory=pinned)})

    with ThreadPoolExecutor(1) as thread, torch.cuda.stream(torch.cuda.Stream()):
        ahead = collections.deque(thread.submit(start, number) for number in range(2))
        for number in range(40):
            batch = ahead.popleft().result().finish()
            matrix @ matrix
            sums.append(batch["x"].sum())
            del batch
            ahead.append(thread.submit(start, number + 2))
    copier.close()
    torch.cuda.synchronize()
    assert [int(total) for total in sums] == [number << 22 for number in range(40)]


@needs_gpu
def test_any_nesting_reaches_the_gpu():
    batch = [nested(torch.ones(2)), torch.eye(2).to_sparse()]
    for part in batch:
        moved = DeviceCopier(torch.device("cuda")).start(part).finish()
        assert {leaf.device.type for leaf in leaves(moved) if isinstance(leaf, torch.Tensor)} == {"cuda"}


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize(
    "dataset", [Images(12, 0.1), TensorDataset(torch.rand(12, 3), torch.rand(12))], ids=["images", "tensors"]
)
def test_a_loader_delivers_every_batch_on_its_device(dataset, workers):
    loader = SafeDataLoader(dataset, 3, num_workers=workers, device="meta")
    got = [(part.device.type, part.shape) for batch in loader for part in batch]
    assert got == [("meta", part.shape) for batch in DataLoader(dataset, 3) for part in batch]


def test_a_loader_starts_its_copies_a_bounded_way_ahead_on_a_thread(monkeypatch):
    threads, start = [], DeviceCopier.start
    monkeypatch.setattr(DeviceCopier, "start", lambda *both: threads.append(threading.get_ident()) or start(*both))
    batches = iter(SafeDataLoader(Images(40), num_workers=2, prefetch_factor=8, device="meta"))
    next(batches)
    assert eventually(lambda: len(threads) == 3) and not eventually(lambda: len(threads) > 3, seconds=0.3)
    assert threads[-1] != threading.get_ident()


COUNTS_THREADS = """
    import threading, torch, memsafe
    from concurrent.futures import ThreadPoolExecutor
    from memsafe._runtime.device import DeviceCopier
    from tests.scripts import eventually

    def count_and_start(copier, batch):
        if threading.current_thread().name == "memsafe-pinning":
            on_side.add(torch.get_num_threads())
        return start(copier, batch)

    def train():  # A new thread has done no parallel work, so it has no count of its own yet.
        for _ in memsafe.DataLoader(range(6), num_workers=1, device="cpu"):
            eventually(lambda: on_side)
        return torch.get_num_threads()

    def on_new_thread(function):
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(function).result()

    if __name__ == "__main__":
        on_side, start, DeviceCopier.start = set(), DeviceCopier.start, count_and_start
        torch.set_num_threads(2)
        print(on_new_thread(train), on_new_thread(torch.get_num_threads), on_side)
"""


def test_only_the_copying_thread_is_held_to_one_core(tmp_path):
    assert run_script(tmp_path, COUNTS_THREADS, imported=TORCH)[0] == "2 2 {1}\n"


OUTLIVES_MAIN = """
    import atexit, threading, time, memsafe

    def started():
        next(batches := iter(memsafe.DataLoader(range(20), num_workers=1, device="meta")))
        return batches

    def finish(name, batches):
        if name == "thread":
            threading.main_thread().join()
        print(name, sum(time.sleep(0.01) or batch.is_meta for batch in batches))

    if __name__ == "__main__":
        threading.Thread(target=finish, args=["thread", started()]).start()
        atexit.register(finish, "hook", started())
"""


def test_batches_are_prepared_after_the_main_thread_has_ended(tmp_path):
    assert run_script(tmp_path, OUTLIVES_MAIN, imported=TORCH) == ("thread 19\nhook 19\n", "")


def test_a_subclass_keeps_a_device_attribute_of_its_own():
    class Own(SafeDataLoader):
        def __init__(self, dataset):
            self.device = "meta"
            super().__init__(dataset)

    loader = Own(range(2))
    assert loader.device == "meta" and [batch.device.type for batch in loader] == ["cpu"] * 2
