"""Whatever state a dataset keeps, a kill, a resume or a shared process gives stock's batches or an error."""

import functools
import gc
import itertools
import multiprocessing
import os
import queue
import random
import signal
import types
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, get_worker_info
from torch.utils.data import DataLoader as Stock

from memsafe import DataLoader
from memsafe._core import memory
from memsafe._core.tuner import Tuner
from memsafe._lanes.time_budget import TimeBudget
from tests.datasets import Leaky, Rows, die, worker_identity
from tests.lanes.test_positions import stored
from tests.mishaps import Faults, fail, said
from tests.oracle import MIB, freeze, needs_fork, noise, seed_all

pytestmark = needs_fork
total = 0


class Data:
    """A subclass keeps its state in `step`."""

    def __init__(self, faults=bool, length=48):
        self.faults, self.length = faults, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        sample = index, float(self.step(index)), noise()
        self.faults(index)
        return sample


class Counter(Data):
    seen = 0

    def step(self, _):
        self.seen += 1
        return self.seen


class LateCurriculum(Counter):
    """No batch shows its counter until later."""

    def step(self, index):
        return super().step(index) > 19


class Closure(Data):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        seen, by_class = 0.5, {}

        def step(index):
            nonlocal seen
            seen, by_class[index % 3] = seen * 1.01, by_class.get(index % 3, 0) + 1
            return seen + by_class[index % 3]

        self.step = step


class Global(Data):
    def __init__(self, *arguments):
        global total
        super().__init__(*arguments)
        total = 0

    def step(self, index):
        global total
        total += index
        return total


class Slots(Data):
    class Tally:
        __slots__ = ("seen",)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.tally = self.Tally()

    def step(self, _):
        self.tally.seen = getattr(self.tally, "seen", 0) + 1
        return self.tally.seen


class SeededOnFirstUse(Data):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.is_seeded, self.rng = False, random.Random(0)

    def step(self, _):
        if not self.is_seeded:
            self.is_seeded = True
            self.rng.seed(worker_identity()[0])
        return self.rng.random()


class SeededInEachProcess(Data):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.pid, self.rng = 0, np.random.default_rng(0)

    def step(self, _):
        if self.pid != os.getpid():
            self.pid, self.rng = os.getpid(), np.random.default_rng(torch.initial_seed() if get_worker_info() else 1)
        return self.rng.random()


class OpensOnFirstUse(Counter):
    """Its flag and its descriptor would be wrong in another process."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.is_open, self.table, self.other = False, None, types.SimpleNamespace(handle=None)

    def step(self, index):
        if not self.is_open:
            self.is_open, self.table = True, np.arange(999)
        if self.other.handle is None:
            self.other.handle = os.getpid()
        assert self.other.handle == os.getpid()
        return self.table[index] + super().step(index)


class CachesAShard(Data):
    """Its shard's number is worth nothing without the buffer, which changes in place."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.number, self.shard = -1, np.zeros(2000)

    def step(self, index):
        if self.number != index % 2:
            self.number, self.shard[:] = index % 2, index % 2 + 1
        return self.shard[0]


class NativeCounter(Data):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.count = itertools.count()

    def step(self, _):
        return next(self.count)


class CachedGenerator(Data):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.rng = functools.cache(lambda: random.Random(1))

    def step(self, _):
        return self.rng().random()


class Unseeded(Data):
    def step(self, _):
        return random.Random().random()


CARRIED = [Counter, LateCurriculum, Closure, Global, Slots, SeededOnFirstUse, SeededInEachProcess]
CARRIED += [OpensOnFirstUse, CachesAShard]
HIDDEN = [NativeCounter, CachedGenerator]


def indices_of(batches):
    return [index for batch in batches for index in batch[0].tolist()]


def run(kind, make_data, *, saves=(), epochs=1, kills=(), folder=None, **options):
    """Return the batches. After each number of them in `saves`, a new loader on new data takes over."""

    def build():
        data = make_data(Faults(dict.fromkeys(kills, die), folder))
        return kind(data, generator=torch.Generator().manual_seed(1), **{"batch_size": 2} | options)

    seed_all()
    batches, loader, epoch = [], build(), 0
    while epoch < epochs:
        for batch in loader:
            batches.append(batch)
            noise()
            if len(batches) in saves:
                state, loader = stored(loader.state_dict()), None
                (loader := build()).load_state_dict(state)
                break
        else:
            epoch += 1
    return batches


@pytest.fixture
def rare_restore_points(monkeypatch):
    """Call it with a period, as if batches were large or the state slow to read."""

    def patch(period):
        calls = itertools.count(1)
        monkeypatch.setattr(TimeBudget, "has_time", lambda _: next(calls) % period == 0)

    return patch


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("kind", CARRIED + HIDDEN)
def test_random_kills_and_saves_change_no_batch(kind, seed, tmp_path, rare_restore_points):
    rng = random.Random(f"{kind.__name__} {seed}")
    options = {"num_workers": seed, "shuffle": rng.random() < 0.7}
    epochs = 1 if kind in HIDDEN else 2
    options["persistent_workers"] = bool(seed) and rng.random() < 0.5
    expected = run(Stock, kind, epochs=epochs, **options)
    rare_restore_points(rng.choice([1, 1, 3, 5]))
    kills, saves = rng.sample(range(48), 2 * bool(seed)), rng.sample(range(1, 24 * epochs), 2)
    with said() as texts:
        got = run(DataLoader, kind, epochs=epochs, saves=saves, kills=kills, folder=tmp_path, **options)
    assert freeze(got) == freeze(expected)
    assert kind in HIDDEN or not any("cannot carry" in text or "been changed" in text for text in texts), texts


@pytest.mark.parametrize("workers", [0, 2])
def test_data_that_is_not_repeatable_goes_on_with_the_right_indices(workers, tmp_path):
    class Counts(Unseeded, CachesAShard):
        seen = 0

        def __getitem__(self, index):
            self.seen += 1
            return *super().__getitem__(index), self.seen, CachesAShard.step(self, index // 20)

    with said() as texts:
        got = run(DataLoader, Counts, saves=[11], kills=[30] * bool(workers), folder=tmp_path, num_workers=workers)
    assert indices_of(got) == [*range(48)] and len(texts) == bool(workers)
    expected = run(Stock, Counts, num_workers=workers)
    assert freeze([batch[3:] for batch in got]) == freeze([batch[3:] for batch in expected])


@pytest.mark.parametrize("workers", [0, 1])
def test_hidden_state_from_an_earlier_epoch_raises_unless_exact_is_false(workers):
    options = {"saves": [34], "epochs": 2, "num_workers": workers, "persistent_workers": bool(workers)}
    with pytest.raises(RuntimeError, match=r"(?s)cannot carry.*earlier epochs.*exact=False"):
        run(DataLoader, NativeCounter, **options)
    with said() as texts:
        assert indices_of(run(DataLoader, NativeCounter, exact=False, **options)) == 2 * [*range(48)]
    assert sum("batches may differ" in text for text in texts) == 1


@pytest.mark.parametrize("workers", [0, 1])
def test_changed_data_goes_on_and_says_so(workers):
    class Table(Data):
        def step(self, _):
            return len(versions)

    versions = []
    with said() as texts:
        got = run(DataLoader, lambda faults: versions.append(1) or Table(faults), saves=[12], num_workers=workers)
    assert indices_of(got) == [*range(48)] and sum("been changed" in text for text in texts) == 1


def test_a_setting_that_the_loop_changes_is_not_the_datasets_state():
    class Resets(Counter):
        def set_epoch(self, epoch):
            self.epoch, self.seen, self.rng = epoch, 0, np.random.default_rng(epoch)

        def step(self, index):
            return super().step(index) + 100 * self.epoch + self.rng.random()

    def epoch(loader, number):
        loader.dataset.set_epoch(number)
        return [batch[1].tolist() for batch in loader]

    loader, resumed = DataLoader(Resets(), 4), DataLoader(Resets(), 4)
    epoch(loader, 0), epoch(loader, 1)
    resumed.dataset.set_epoch(0)
    with said() as texts:
        resumed.load_state_dict(stored(loader.state_dict()))
        assert epoch(resumed, 2) == epoch(loader, 2)
    assert not texts


def test_a_save_in_mid_batch_has_the_state_from_before_it():
    loader, states = DataLoader(Closure(Faults({14: lambda: signal.raise_signal(signal.SIGTERM)})), 4), []
    usual = signal.signal(signal.SIGTERM, lambda *_: states.append(loader.state_dict()))
    try:
        expected = [batch[1].tolist() for batch in loader]
    finally:
        signal.signal(signal.SIGTERM, usual)
    (loader := DataLoader(Closure(), 4)).load_state_dict(stored(states[0]))
    assert [batch[1].tolist() for batch in loader] == expected[3:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_resume_reads_only_the_batches_that_it_checks(workers):
    reads = multiprocessing.Value("i")

    def count(index):
        with reads.get_lock():
            reads.value += 1
        return index, noise()

    for step, _ in enumerate(loader := DataLoader(Rows(2000, count), 4, num_workers=workers), 1):
        if step == 490:
            state = loader.state_dict()
    reads.value, loader = 0, DataLoader(Rows(2000, count), 4, num_workers=workers)
    loader.load_state_dict(state)
    assert len(list(loader)) == 10 and reads.value == 4 * (10 + 2)


class Window(Data):
    """Its first shard is loaded already, so its number first changes in mid-epoch."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.number, self.shard = 0, np.zeros(2000)

    def step(self, index):
        if self.number != index // 20:
            self.number = self.shard[:] = index // 20
        return self.shard[0]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("on_error", ["raise", "replace"])
def test_a_shards_number_is_never_restored_without_the_shard(on_error, workers, rare_restore_points):
    def make(_):
        data = Window(Faults({19: fail, 21: fail} if on_error == "replace" else {}))
        data.rng = random.Random(0)  # Its state is then read after every batch.
        return data

    for period in (1, 99):
        rare_restore_points(period)
        with said():
            got = run(DataLoader, make, saves=[11, 13], num_workers=workers, on_error=on_error)
        assert all(batch[1].tolist() == (batch[0] // 20).tolist() for batch in got) and len(got) == 24


@pytest.mark.parametrize("workers", [0, 1])
def test_data_that_is_random_only_here_and_there_resumes_in_a_later_epoch(workers):
    class Partly(Data):
        def step(self, index):
            return index > 1 and random.Random().random()

    with said():
        got = run(DataLoader, Partly, saves=[34], epochs=2, num_workers=workers, persistent_workers=bool(workers))
    assert indices_of(got) == 2 * [*range(48)]


def test_an_unseeded_generator_is_carried_from_before_the_first_batch():
    class Holds(Data):
        def __init__(self):
            super().__init__()
            self.rng = random.Random()

        def step(self, _):
            return self.rng.random()

    next(batches := iter(loader := DataLoader(Holds(), 2, num_workers=2)))
    next(batches)
    (resumed := DataLoader(Holds(), 2, num_workers=2)).load_state_dict(stored(loader.state_dict()))
    with said() as texts:
        assert freeze(list(resumed)) == freeze(list(batches))
    assert not any("changed" in text and "unchanged" not in text for text in texts)


@pytest.mark.parametrize("workers", [0, "auto"])
def test_data_that_the_loop_replaces_is_freed(workers, monkeypatch):
    monkeypatch.setattr(Tuner, "propose", lambda *_: 0)
    (data := Rows(40, float)).parts = {"x": np.ones(10)}
    old, loader = weakref.ref(data.parts["x"]), DataLoader(data, 2, num_workers=workers)
    list(loader)
    data.parts = {"x": np.ones(10)}
    list(loader)
    gc.collect()
    assert old() is None


def test_no_row_of_a_queue_is_spent_on_a_check():
    class Queued(Data):
        def step(self, _):
            return self.rows.get()

    (data := Queued()).rows = queue.SimpleQueue()
    for row in range(48):
        data.rows.put(row)
    next(iter(loader := DataLoader(data, 24)))
    (resumed := DataLoader(data, 24)).load_state_dict(loader.state_dict())
    assert [batch[1].tolist() for batch in resumed] == [[*range(24, 48)]]


def test_a_sample_that_asks_for_too_much_costs_the_worker_no_state():
    def outcomes(kind):
        batches, found = iter(kind(Counter(Faults({3: lambda: np.empty(1 << 60, np.uint8)}), 8), num_workers=1)), []
        for _ in range(8):
            try:
                found.append(int(next(batches)[1]))
            except (MemoryError, RuntimeError):
                found.append(None)
        return found

    with said():
        assert outcomes(DataLoader) == outcomes(Stock) == [1, 2, 3, None, 5, 6, 7, 8]


@pytest.fixture
def two_processes(monkeypatch):
    """As if descriptors were short."""
    real = memory.decide
    monkeypatch.setattr(memory, "decide", lambda request, facts: real(request, replace(facts, max_processes=2)))


class Shards(Data):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.files = list(range(100))

    def step(self, index):
        return self.files[index % len(self.files)]


def take_shard(worker):
    data = get_worker_info().dataset
    data.files = data.files[worker::4]


class ShardOnFirstUse(Data):
    shard = None

    def step(self, _):
        self.shard = np.full(1, worker_identity()[0]) if self.shard is None else self.shard
        return self.shard[0]


@pytest.mark.parametrize("kind", [*CARRIED, Shards, ShardOnFirstUse])
def test_lanes_that_share_a_process_keep_their_own_state(kind, two_processes):
    options = {"num_workers": 4, "worker_init_fn": take_shard if kind is Shards else None, "shuffle": True}
    with said() as texts:
        got = run(DataLoader, kind, **options)
    assert freeze(got) == freeze(run(Stock, kind, **options)) and any("process" in text for text in texts)


@pytest.mark.parametrize("kind", HIDDEN)
def test_lanes_with_hidden_state_do_not_share_a_process(kind, two_processes):
    expected, got = run(Stock, kind, num_workers=4), []
    with said(), pytest.raises(RuntimeError, match=r"(?s)cannot carry.*exact=False"):
        seed_all()
        got.extend(DataLoader(kind(), 2, num_workers=4, generator=torch.Generator().manual_seed(1)))
    assert got and freeze(got) == freeze(expected[: len(got)])


def test_hidden_state_is_not_replayed_after_a_leak():
    class Both(Leaky):
        count = itertools.count()

        def __getitem__(self, index):
            return super().__getitem__(index), next(self.count)

    with said(), pytest.raises(RuntimeError, match=r"(?s)cannot carry.*memory"):
        list(DataLoader(Both(200), 4, num_workers=1, memory_budget=60 * MIB))


def test_many_generators_are_not_read_after_every_batch(monkeypatch):
    class Part(Data):
        def __init__(self, seed):
            super().__init__(length=1)
            self.rng = np.random.RandomState(seed)

        def step(self, _):
            return self.rng.rand()

    def make(_=None):
        return ConcatDataset([Part(seed) for seed in range(300)])

    loader = DataLoader(make(), 2)
    states = {id(loader._loader_state.dataset_record.state.dataset_generators): None for _ in loader}
    assert len(states) < 50
    with said():
        assert freeze(run(DataLoader, make, saves=[77], num_workers=1)) == freeze(run(Stock, make, num_workers=1))
