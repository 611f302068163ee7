"""Things that go wrong in a worker, and datasets in which they do."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import sys
import time
import warnings

import numpy as np
import pytest
from torch.utils.data import DataLoader as Stock
from torch.utils.data import Dataset, IterableDataset

from memsafe import MemsafeWarning
from tests.conftest import START_METHODS
from tests.datasets import first_time, worker_identity
from tests.oracle import MIB, assert_same, noise

UNFORKED = [name for name in START_METHODS if name != "fork"]
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
_leaked = []


def fail():
    raise OSError("image file is truncated")


def crash():
    faulthandler.disable()
    if sys.platform == "win32":
        os._exit(3)
    os.kill(os.getpid(), signal.SIGSEGV)


def hang():
    time.sleep(3600)


def hang_holding_the_gil():
    if sys.platform == "win32":
        ctypes.PyDLL("kernel32").Sleep(3_600_000)
    ctypes.PyDLL(None).sleep(3600)


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def leak(mib=2):
    _leaked.append(np.ones(mib * MIB, np.uint8))


class Faults:
    """What happens at which key: once if there is a folder to note it in, and else every time."""

    def __init__(self, by_key=(), folder=None):
        self.by_key, self.folder = dict(by_key), folder

    def __call__(self, key):
        if key in self.by_key and (not self.folder or first_time(self.folder, key)):
            self.by_key[key]()


class Samples(Dataset):
    """It draws before the fault, so that a failed attempt has moved the generators."""

    def __init__(self, length, faults):
        self.length, self.faults = length, faults

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = index, noise()
        self.faults(index)
        return sample


class Batches(Samples):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Faulty(IterableDataset):
    """Any stream, with faults at (epoch, worker, row)."""

    def __init__(self, stream, faults):
        self.stream, self.faults, self.epoch = stream, faults, -1

    def __iter__(self):
        self.epoch += 1
        for number, row in enumerate(self.stream):
            self.faults((self.epoch, worker_identity()[0], number))
            yield row


@contextlib.contextmanager
def said():
    """A list that ends up with the texts of memsafe's warnings."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield texts
    texts += [str(each.message) for each in caught if each.category is MemsafeWarning]


def assert_undisturbed(make_dataset, faults, *arguments, epochs=1, extra=None, **options):
    """The batches are those that stock gives with no faults. Returns the loader and its warnings."""

    def program(loader_class):
        is_stock = loader_class is Stock
        context = {"multiprocessing_context": None} if is_stock else {}  # The same batches, sooner.
        loader = loader_class(make_dataset(Faults() if is_stock else faults), *arguments, **options | context)
        for _ in range(epochs):
            yield from loader

    with said() as texts:
        [loader] = assert_same(program, **(extra or {}))
    return loader, texts
