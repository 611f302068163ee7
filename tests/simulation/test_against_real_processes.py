"""One table of scenarios for the fake workers and for real ones, since a fake is worth what the two have in common."""

from typing import NamedTuple

import pytest

from memsafe import MemoryLimitError, SafeDataLoader
from memsafe._base.errors import SampleTimeoutError
from memsafe._base.text import MIB
from tests.oracle import needs_fork
from tests.simulation.loop import simulate
from tests.simulation.real_dataset import RealDataset, RealStream
from tests.simulation.scenario import ALWAYS, SAMPLES_PER_BATCH, Cost, Fault, Loader, Scenario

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
    "slow": (Loader(faults={5: Fault("sleep")}), Outcome(12, False)),
    "stop": (Loader(workers=1, faults={5: Fault("stop")}, sample_timeout_seconds=0.5), Outcome(12, True)),
    "hang": (Loader(faults={5: Fault("hang")}, sample_timeout_seconds=0.5), Outcome(12, True)),
    "hang in a stream": (
        Loader(workers=1, shards=(12,), faults={5: Fault("hang")}, sample_timeout_seconds=0.5),
        Outcome(12, True),
    ),
    "deadlock": (Loader(faults={5: Fault("deadlock")}, sample_timeout_seconds=0.5), Outcome(12, True)),
    "failed allocation": (Loader(faults={5: Fault("allocation")}), Outcome(12, True)),
    "crash, always": (Loader(faults={5: Fault("crash", ALWAYS)}), Outcome(None, True, (), RuntimeError)),
    "crash, replaced": (Loader(faults={5: Fault("crash", ALWAYS)}, replaces_samples=True), Outcome(12, True, (5,))),
    "hang, always": (
        Loader(faults={5: Fault("hang", ALWAYS)}, sample_timeout_seconds=0.5),
        Outcome(None, True, (), SampleTimeoutError),
    ),
    "leak": (Loader(cost=LEAK, budget_bytes=70 * MIB), Outcome(12, True)),
    "leak, exact": (Loader(cost=LEAK, budget_bytes=70 * MIB, exact=True), Outcome(None, False, (), MemoryLimitError)),
    "too little memory for one": (
        Loader(scratch_bytes=40 * MIB, budget_bytes=20 * MIB),
        Outcome(None, False, (), MemoryLimitError),
    ),
}


@pytest.mark.parametrize(("loader", "expected"), TABLE.values(), ids=TABLE)
def test_with_fake_workers(loader, expected):
    train = simulate(0, Scenario(train=loader)).train
    replaced = tuple(batch.job.position for batch in train.batches if batch.replaced)
    batches, error = (None, type(train.errors[0])) if train.errors else (len(train.batches), None)
    assert Outcome(batches, train.reporter.restarts > 0, replaced, error) == expected


@pytest.mark.parametrize(("loader", "expected"), TABLE.values(), ids=TABLE)
def test_with_real_workers(loader, expected, tmp_path):
    real = SafeDataLoader(
        RealStream(RealDataset(loader, tmp_path)) if loader.shards else RealDataset(loader, tmp_path),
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
