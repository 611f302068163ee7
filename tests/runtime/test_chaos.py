"""Every kind of fault at once, in real processes. MEMSAFE_SOAK=1 makes it over 500 faults in all."""

import contextlib
import functools
import multiprocessing
import os
import random
import signal

import psutil
import pytest
from torch.utils.data import IterableDataset

from memsafe import DataLoader
from tests.conftest import leftovers
from tests.datasets import die, worker_identity
from tests.mishaps import Faults, Samples, crash, fail, hang, hang_holding_the_gil, leak, needs_linux, stop
from tests.oracle import noise, observe

pytestmark = [needs_linux, pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning"), pytest.mark.timeout(900)]
ROUNDS = 8 if os.environ.get("MEMSAFE_SOAK") else 1
LANES, ROWS, EPOCHS, FAULTS = 3, 80, 2, 22
LEAK = functools.partial(leak, 30)
FATAL = [die, crash, die, crash, stop, hang, hang_holding_the_gil]


class Plain(IterableDataset):
    epoch = -1

    def __init__(self, faults):
        self.faults = faults

    def __iter__(self):
        self.epoch += 1
        return map(self.read, range(ROWS))

    def read(self, row):
        key = (self.epoch * LANES + worker_identity()[0]) * ROWS + row
        self.faults(key)
        return key, noise()


class Seekable(Plain):
    epoch = row = 0

    def __iter__(self):
        while self.row < ROWS:
            self.row += 1
            yield self.read(self.row - 1)
        self.epoch, self.row = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "row": self.row}

    def load_state_dict(self, state):
        vars(self).update(state)


def indexed(faults, bad):
    return Samples(LANES * ROWS, lambda index: (faults(index), bad(index)))


def run_round(kind, seed, folder):
    """Returns the number of faults."""
    rng, signalled = random.Random(seed), []
    folder.mkdir()
    # No two in one batch: three crashes in a row are an error. Replay cannot cure a leak.
    batches = rng.sample(range(LANES * ROWS * (1 if kind == "indexed" else EPOCHS) // 4), FAULTS)
    kinds = FATAL + [LEAK] * 3 * (kind != "plain") + [fail] * (kind == "indexed")
    keys = [4 * batch + rng.randrange(4) for batch in batches]
    faults = Faults({key: kinds[number % len(kinds)] for number, key in enumerate(keys)}, folder)
    bad = Faults(zip(rng.sample(sorted({*range(LANES * ROWS)} - {*keys}), 4), [fail, crash] * 2, strict=True))

    def program(is_disturbed):
        options = {"num_workers": LANES, "persistent_workers": True, "memory_budget": "150MiB", "sample_timeout": 0.7}
        once = faults if is_disturbed else Faults()
        if kind == "indexed":
            dataset = indexed(once, bad if is_disturbed else Faults(dict.fromkeys(bad.by_key, fail)))
            loader = DataLoader(dataset, 4, True, on_error="replace", **options)
        else:
            loader = DataLoader((Plain if kind == "plain" else Seekable)(once), 4, **options)
        for _ in range(EPOCHS):
            for batch in loader:
                yield batch
                if is_disturbed and rng.random() < 0.06 and (workers := multiprocessing.active_children()):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP])
                        signalled.append(psutil.Process(rng.choice(workers).pid).send_signal(number))
        assert {each.index for each in loader.stats().bad_samples} == set(bad.by_key if kind == "indexed" else ())

    assert observe(program, True) == observe(program, False), f"seed {seed}"
    assert len(os.listdir(folder)) == FAULTS
    return FAULTS + len(signalled)


@pytest.mark.parametrize("kind", ["indexed", "plain", "seekable"])
def test_the_batches_are_those_of_an_undisturbed_run_and_nothing_is_left(kind, tmp_path, monkeypatch, still_heap):
    monkeypatch.setenv("MEMSAFE_STALL_SECONDS", "0.2")
    before = leftovers()
    faults = sum(run_round(kind, seed, tmp_path / str(seed)) for seed in range(ROUNDS))
    print(f"{faults} faults")
    assert leftovers() <= before
