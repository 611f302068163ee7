"""Datasets that a spawned process can import."""

import os
import threading
import time
from pathlib import Path

import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info


class Rows(Dataset):
    def __init__(self, length=64, floats=4, fetch=None):
        self.length, self.floats, self.fetch = length, floats, fetch

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.fetch:
            self.fetch(index)
        return torch.ones(self.floats)


class Touchy(Rows):
    """Shows any read: it counts in a tensor, and opens a handle that cannot be pickled."""

    def __init__(self):
        super().__init__()
        self.reads, self.handle, self.measured = torch.zeros(()), None, False

    def __len__(self):
        self.measured = True
        return self.length

    def __getitem__(self, index):
        self.handle = self.handle or threading.Lock()
        self.reads += 1
        return torch.rand(4)


class Cached(Rows):
    def __init__(self, length, floats, seconds):
        super().__init__(length)
        self.cache, self.size_bytes, self.seconds = {}, 8 * floats, seconds

    def __getitem__(self, index):
        if index not in self.cache:
            time.sleep(self.seconds)
            self.cache[index] = b"x" * self.size_bytes
        return torch.ones(4)


class Stream(IterableDataset):
    def __init__(self, length, sharded=False, seconds=0.0):
        self.length, self.sharded, self.seconds = length, sharded, seconds

    def __iter__(self):
        info = get_worker_info()
        first, stride = (info.id, info.num_workers) if info and self.sharded else (0, 1)
        for number in range(first, self.length, stride):
            time.sleep(self.seconds)
            yield number


class HangInWorkers:
    """Leaves the id of each process that reads in a folder."""

    def __init__(self, folder):
        self.folder = folder

    def __call__(self, index):
        if get_worker_info():
            Path(self.folder, str(os.getppid())).touch()
            Path(self.folder, str(os.getpid())).touch()
            time.sleep(600)
