"""Real datasets that do what a simulated `Loader` describes, for tests that run real and fake workers side by side."""

import os
import signal
import threading
import time

import numpy as np
from torch.utils.data import IterableDataset

from tests.datasets import first_time
from tests.simulation.scenario import ALWAYS, SAMPLES_PER_BATCH, STALL_SECONDS


class RealDataset:
    """Each sample is an array that is filled with its index."""

    def __init__(self, loader, folder):
        self.loader, self.folder, self.kept = loader, folder, []

    def __len__(self):
        return self.loader.batches * SAMPLES_PER_BATCH

    def __getitem__(self, index):
        loader, (position, sample) = self.loader, divmod(index, SAMPLES_PER_BATCH)
        kept_bytes = loader.cost.leak_bytes // SAMPLES_PER_BATCH + (0 if self.kept else loader.scratch_bytes)
        self.kept.append(np.ones(kept_bytes, np.uint8))
        fault = loader.faults.get(position)
        if fault and fault.sample == sample and (fault.times == ALWAYS or first_time(self.folder, index)):
            _suffer(fault.kind)
        return np.full(max(1, loader.cost.batch_bytes // SAMPLES_PER_BATCH), index, np.uint8)


class RealStream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


def _suffer(kind):
    match kind:
        case "raise":
            raise ValueError("RAISED")
        case "allocation":
            raise MemoryError
        case "crash":
            os._exit(3)
        case "hang" | "sleep":
            time.sleep(600 if kind == "hang" else 1.5 * STALL_SECONDS)
        case "deadlock":
            with (lock := threading.Lock()):
                lock.acquire()
        case _:
            os.kill(os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGSTOP)
