"""What a dataset holds: shared memory, pipes, and attributes that reading has changed."""

import gzip
import mmap
import os
import random
from collections import Counter, OrderedDict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from memsafe._inspection import dataset_contents
from memsafe._inspection.dataset_contents import DatasetSnapshot, holds_live_source, holds_writable_shared_memory
from memsafe._system.mappings import writable_mappings


def tensordict():
    return pytest.importorskip("tensordict")


def module_with(buffer):
    module = torch.nn.Module()
    module.register_buffer("table", buffer)
    return module


SHARED = {
    "memmap": lambda path: np.memmap(path, "u1", "r+"),
    "view of a memmap": lambda path: np.asarray(np.memmap(path, "u1", "r+"))[3:],
    "tensor on a memmap": lambda path: torch.from_numpy(np.memmap(path, "u1", "r+")),
    "array on mmap": lambda _: np.frombuffer(mmap.mmap(-1, 64), "u1"),
    "shared tensor": lambda _: torch.zeros(4).share_memory_(),
    "array on a shared tensor": lambda _: torch.zeros(4).share_memory_().numpy(),
    "from_file": lambda path: torch.from_file(str(path), shared=True, size=4),
    "MemoryMappedTensor": lambda _: tensordict().MemoryMappedTensor.from_tensor(torch.zeros(4)),
}
HOLDERS = {
    "TensorDict": lambda path: tensordict().TensorDict({"a": {"b": torch.zeros(4)}}, [4]).memmap_(path.parent / "td"),
    "last of many": lambda _: [*torch.zeros(99), torch.zeros(4).share_memory_()],
    "module": lambda _: module_with(torch.zeros(4).share_memory_()),
}
PRIVATE = {
    "plain": lambda _: [np.zeros(4), np.zeros(10**6)[5:], torch.zeros(4), torch.eye(2).to_sparse(), torch.zeros(0)],
    "read-only memmap": lambda path: np.memmap(path, "u1", "r"),
    "TensorDict": lambda _: tensordict().TensorDict({"a": torch.zeros(4)}, [4]),
}


@pytest.fixture
def path(tmp_path):
    (tmp_path / "data").write_bytes(bytes(64))
    return tmp_path / "data"


@pytest.fixture(params=["mappings are listed", "mappings are not listed"])
def any_system(request, monkeypatch):
    if "not" in request.param:
        monkeypatch.setattr(dataset_contents, "writable_mappings", lambda: None)


@pytest.mark.parametrize("make", (SHARED | HOLDERS).values(), ids=SHARED | HOLDERS)
def test_writable_shared_memory_is_found(make, path, any_system):
    assert holds_writable_shared_memory(SimpleNamespace(data={"x": make(path)}))


@pytest.mark.parametrize("make", PRIVATE.values(), ids=PRIVATE)
def test_private_memory_is_not_taken_for_shared(make, path, any_system):
    assert not holds_writable_shared_memory(SimpleNamespace(data=make(path)))


@pytest.mark.skipif(writable_mappings() is None, reason="this system does not list a process's mappings")
def test_borrowed_and_copy_on_write_memory_is_private(path):
    assert not holds_writable_shared_memory([torch.from_numpy(np.zeros(4)), np.memmap(path, "u1", "c")])


@pytest.mark.parametrize("make", SHARED.values(), ids=SHARED)
def test_restore_never_writes_to_shared_memory(make, path, any_system):
    snapshot = DatasetSnapshot(dataset := SimpleNamespace(data=make(path)))
    dataset.data[0] = 7
    snapshot.restore()
    assert dataset.data[0] == 7


def test_restore_undoes_changes_in_place():
    def make():
        containers = [1], {2}, deque([3]), Counter(a=4), OrderedDict(b=5)
        return SimpleNamespace(count=0, tensor=torch.zeros(1), array=np.zeros(1), containers=containers)

    snapshot = DatasetSnapshot(dataset := make())
    for container in dataset.containers:
        container.clear()
    dataset.count, dataset.tensor[0], dataset.array[0] = 1, 1, 1
    assert not snapshot.is_current()
    snapshot.restore()
    assert snapshot.is_current() and dataset == make()
    assert dataset.tensor.resize_(1000).numel() == 1000


@pytest.mark.parametrize("wrap", [lambda tensor: tensor, module_with, lambda tensor: torch.nn.Parameter(tensor, False)])
def test_one_element_changed_in_a_large_tensor_is_noticed(wrap):
    held = wrap(torch.zeros(10**6))
    snapshot = DatasetSnapshot(None, SimpleNamespace(held=held))
    assert snapshot.is_current()
    getattr(held, "table", held)[12345:12346].add_(1)
    assert not snapshot.is_current()


@pytest.mark.parametrize("generators", [False, True])
def test_generators_count_only_if_asked(generators):
    held = [random.Random(0), np.random.default_rng(0)]
    for generator in held:
        snapshot = DatasetSnapshot(held, generators=generators)
        assert snapshot.is_current()
        generator.random()
        assert snapshot.is_current() != generators


def test_a_pipe_is_found_under_layers_of_file_objects(path):
    reading, writing = os.pipe()
    with open(reading, "rb") as pipe, open(writing, "wb") as sink, gzip.open(pipe, "rt") as text, open(path) as file:
        assert holds_live_source([text])
        assert not holds_live_source([sink, file])
