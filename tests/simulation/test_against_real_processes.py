"""One table of scenarios for the fake workers and for real ones, since a fake is worth what the two have in common."""

import os
import signal
import time
from typing import NamedTuple

import numpy as np
import pytest
from torch.utils.data import IterableDataset

from memsafe import MemoryLimitError, SafeDataLoader
from memsafe._base.errors import SampleTimeoutError
from memsafe._base.text import MIB
from tests.datasets import first_time
from tests.oracle import needs_fork
from tests.simulation.loop import simulate
from tests.simulation.scenario import ALWAYS, SAMPLES_PER_BATCH, STALL_SECONDS, Cost, Fault, Loader, Scenario

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")]


class Outcome(NamedTuple):
    batches: int | None
    """None after an error, since how many come before it is a matter of timing."""
    restarts: bool
    replaced: tuple = ()
    error: type | None = None


LEAK = Cost(leak_bytes=8 * MIB)
TABLE = {
    "undisturbed": (Loader(), Outcome(12, False)),
    "kill": (Loader(workers=1, faults={5: Fault("kill")}), Outcome(12, True)),
    "kill, exact": (Loader(workers=1, faults={5: Fault("kill")}, exact=True), Outcome(None, False, (), RuntimeError)),
    "kill in a stream": (Loader(workers=1, shards=(12,), faults={5: Fault("kill")}), Outcome(12, True)),
    "stop": (Loader(workers=1, faults={5: Fault("stop")}), Outcome(12, True)),
    "hang": (Loader(faults={5: Fault("hang")}), Outcome(12, True)),
    "failed allocation": (Loader(faults={5: Fault("allocation")}), Outcome(12, True)),
    "crash, always": (Loader(faults={5: Fault("crash", ALWAYS)}), Outcome(None, True, (), RuntimeError)),
    "crash, replaced": (Loader(faults={5: Fault("crash", ALWAYS)}, replaces_samples=True), Outcome(12, True, (5,))),
    "hang, always": (
        Loader(faults={5: Fault("hang", ALWAYS)}, sample_timeout_seconds=0.5),
        Outcome(None, True, (), SampleTimeoutError),
    ),
    "leak": (Loader(cost=LEAK, budget_bytes=70 * MIB), Outcome(12, True)),
    "leak, exact": (Loader(cost=LEAK, budget_bytes=70 * MIB, exact=True), Outcome(None, False, (), MemoryLimitError)),
    "no room for one": (
        Loader(scratch_bytes=40 * MIB, budget_bytes=20 * MIB),
        Outcome(None, False, (), MemoryLimitError),
    ),
}


class Real:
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
            if fault.kind == "allocation":
                raise MemoryError
            if fault.kind == "crash":
                os._exit(3)
            if fault.kind == "hang":
                time.sleep(600)
            os.kill(os.getpid(), signal.SIGKILL if fault.kind == "kill" else signal.SIGSTOP)
        return index


class RealStream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


@pytest.mark.parametrize(("loader", "expected"), TABLE.values(), ids=TABLE)
def test_with_fake_workers(loader, expected):
    train = simulate(0, Scenario(train=loader)).train
    replaced = tuple(batch.job.position for batch in train.batches if batch.replaced)
    batches, error = (None, type(train.errors[0])) if train.errors else (len(train.batches), None)
    assert Outcome(batches, train.restarts > 0, replaced, error) == expected


@pytest.mark.parametrize(("loader", "expected"), TABLE.values(), ids=TABLE)
def test_with_real_workers(loader, expected, tmp_path, monkeypatch):
    if any(fault.kind in ("hang", "stop") and fault.times == 1 for fault in loader.faults.values()):
        monkeypatch.setenv("MEMSAFE_STALL_SECONDS", str(STALL_SECONDS))
    real = SafeDataLoader(
        RealStream(Real(loader, tmp_path)) if loader.shards else Real(loader, tmp_path),
        SAMPLES_PER_BATCH,
        num_workers=loader.workers,
        exact=loader.exact,
        memory_budget=loader.budget_bytes,
        on_error="replace" if loader.replaces_samples else "raise",
        sample_timeout=loader.sample_timeout_seconds,
    )
    try:
        batches, error = len(list(real)), None
    except Exception as raised:
        batches, error = None, type(raised)
    replaced = tuple(sample.index // SAMPLES_PER_BATCH for sample in real.stats().bad_samples)
    assert Outcome(batches, real.stats().restarts > 0, replaced, error) == expected
