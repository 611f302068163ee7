import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from memsafe._inspection.stale_attributes import AttributeRecord


class Resize:
    __slots__ = ("size",)

    def __init__(self, size):
        self.size = size

    def __call__(self, sample):
        return sample


class Data:
    def __init__(self):
        self.epoch, self.mode, self.scale, self.mosaic = 0, "train", float("nan"), None
        self.steps, self.files = [Resize((8, 8))], [f"{number}.jpg" for number in range(10_000)]
        self.shared, self.array = torch.zeros(()).share_memory_(), np.zeros(3)
        self.value, self.teacher = multiprocessing.RawValue("i"), torch.nn.Linear(1, 1)
        self.reads, self.cache, self.seen, self.handle, self._length = 0, {}, [], None, None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.reads += 1
        self.cache[index] = self.open()
        self.seen.append(index)
        return index

    def open(self):
        self.handle = 3


def changed_by(change):
    dataset = Subset(ConcatDataset([Data(), Data()]), [0, 1])
    fingerprint = AttributeRecord(dataset)
    change(dataset.dataset.datasets[1])
    return fingerprint.changed_path(dataset)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("epoch", lambda data: setattr(data, "epoch", 1)),
        ("epoch", lambda data: setattr(data, "epoch", np.int64(1))),
        ("mode", lambda data: setattr(data, "mode", "test")),
        ("mosaic", lambda data: setattr(data, "mosaic", Resize(1))),
        ("files", lambda data: data.files.reverse()),
        ("steps", lambda data: data.steps.pop()),
        ("steps[0].size", lambda data: setattr(data.steps[0], "size", (8, 9))),
    ],
)
def test_a_changed_attribute_is_named_through_wrappers(name, change):
    assert changed_by(change) == f"dataset.dataset.datasets[1].{name}"


HARMLESS = {
    "nothing": lambda data: None,
    "shared tensor": lambda data: data.shared.add_(1),
    "array": lambda data: data.array.fill(1),
    "shared value": lambda data: setattr(data.value, "value", 1),
    "equal again": lambda data: setattr(data, "steps", [Resize((8, 8))]),
    "a look at a sample": lambda data: data[0],
    "private cache": lambda data: setattr(data, "_length", 4),
    "a model's mode": lambda data: data.teacher.eval(),
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_a_change_that_reaches_the_workers_or_is_nothing_to_them_is_not_named(change):
    assert changed_by(change) is None


def test_hugging_faces_set_epoch_is_not_named():
    stream = pytest.importorskip("datasets").Dataset.from_dict({"x": range(8)}).to_iterable_dataset(2).shuffle(seed=0)
    fingerprint = AttributeRecord(stream)
    stream.set_epoch(1)
    next(iter(stream))
    assert fingerprint.changed_path(stream) is None
