"""Datasets for the tests, at module level so that spawned workers can import them."""

import collections
import dataclasses
import os
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from tests.oracle import MIB, noise

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    contents: object


def worker_identity():
    info = get_worker_info()
    return (-1, -1, -1) if info is None else (info.id, info.num_workers, info.seed % 2**31)


def first_time(folder, name):
    """True once, across all processes."""
    try:
        Path(folder, str(name)).touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


HAS_SIGKILL = hasattr(signal, "SIGKILL")


def die():
    """On Windows the signal's number becomes the exit code."""
    os.kill(os.getpid(), signal.SIGKILL if HAS_SIGKILL else signal.SIGTERM)


class Rows(Dataset):
    def __init__(self, length, make):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Images(Dataset):
    def __init__(self, length, mib=0.01):
        self.length, self.mib = length, mib

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((int(self.mib * MIB) // 4,), float(index)), noise()


class Leaky(Images):
    def __getitem__(self, index):
        vars(self).setdefault("cache", []).append(np.ones(MIB, np.uint8))
        return super().__getitem__(index)


class Decoder(Images):
    """Each worker keeps a scratch buffer."""

    scratch_mib = 40

    def __getitem__(self, index):
        if "scratch" not in vars(self):
            self.scratch = np.ones(self.scratch_mib * MIB, np.uint8)
        return super().__getitem__(index)


class Pids(Dataset):
    def __init__(self, length, seconds=0.0):
        self.length, self.seconds = length, seconds

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return os.getpid()


class Shards(IterableDataset):
    """Each worker has a different number of rows."""

    def __init__(self, lengths, make=int):
        self.lengths, self.make = lengths, make

    def __iter__(self):
        shard = max(0, worker_identity()[0])
        for row in range(self.lengths[shard]):
            yield self.make(100 * shard + row), noise()


class Compiled:
    """Its class is like that of a Cython function, whose `__module__` is a slot and no string."""

    __module__ = property(lambda _: "compiled")

    def __reduce__(self):
        return _compiled, ()


def _compiled():
    return Compiled()
