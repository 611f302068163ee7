"""With no fault and no option, each process calls the user's code as it does under the stock loader, call for call."""

import contextlib
import functools
import multiprocessing
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import ConcatDataset, IterableDataset, Subset, default_collate, get_worker_info

from memsafe import DataLoader
from tests.oracle import Stock, assert_same, freeze, global_state, needs_fork, seed_all, seeds

ROWS = 24
_folder = None


def log(*call):
    info = get_worker_info()
    with open(_folder / str(info.id if info else "main"), "a") as file:
        print(*call, file=file)


class Counting:
    seen = 0

    def __init__(self, bad=None):
        self.bad = bad

    def __len__(self):
        log("len")
        return ROWS

    def __getitem__(self, index):
        log("getitem", index)
        self.seen += 1
        if index == self.bad:
            raise OSError("bad file")
        return torch.tensor([index, self.seen, random.random()])


class Batched(Counting):
    def __getitems__(self, indices):
        log("getitems", *indices)
        return [self[index] for index in indices]


class Overloaded(Counting):
    @functools.singledispatchmethod
    def __getitem__(self, name):
        raise KeyError(name)

    @__getitem__.register(int)
    @__getitem__.register(np.integer)
    def _(self, index):
        return Counting.__getitem__(self, index)


class Changing(Counting):
    """It becomes another class, which reads whole batches, once it has been read a few times."""

    def __getitem__(self, index):
        if self.seen == 3:
            self.__class__ = Batched
        return Counting.__getitem__(self, index)


class Forwarding:
    def __init__(self, dataset):
        self.dataset = dataset

    def __getattr__(self, name):
        return getattr(self.dataset, name)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        log("forwarded", index)
        return self.dataset[index]


class Shifted(Subset):
    def __getitem__(self, index):
        log("shifted", index)
        return super().__getitem__(index) + 1

    def __getitems__(self, indices):
        return [self[index] for index in indices]


WRAPPERS = [
    Forwarding,
    lambda dataset: Subset(dataset, range(ROWS - 1, -1, -1)),
    lambda dataset: Subset(dataset, np.arange(ROWS) // 2),
    lambda dataset: Shifted(dataset, list(range(ROWS))),
    lambda dataset: ConcatDataset([Subset(dataset, range(10)), Subset(dataset, range(10, ROWS))]),
]


class Row:
    """Nothing but `collate_fn` may look at it."""

    def __init__(self, value):
        self.value = value

    def __getattr__(self, name):
        log("row attribute", name)
        raise AttributeError(name)

    def __repr__(self):
        log("row repr")
        return "row"


class Stream(IterableDataset):
    def __init__(self, bad):
        self.bad = bad

    def __len__(self):
        log("stream len")
        return ROWS

    def __iter__(self):
        log("iter")
        for row in range(10):
            log("row", row)
            if row == self.bad:
                raise OSError("bad row")
            yield Row(torch.rand(2))


class Lazy:
    def __iter__(self):
        log("sampler iter")
        for start in range(0, ROWS, 8):
            log("sampler draws")
            yield from start + np.random.permutation(8)

    def __len__(self):
        log("sampler len")
        return ROWS


class Ragged(Lazy):
    def __iter__(self):
        order = [int(index) for index in super().__iter__()]
        while order:
            log("batch sampler draws")
            yield [order.pop() for _ in range(min(len(order), random.randint(1, 7)))]


def collate(samples):
    log("collate", len(samples))
    return default_collate([each.value if type(each) is Row else each for each in samples])


def build(rng, loader_class):
    bad, size = rng.choice([None, None, 5, 13]), {"batch_size": rng.choice([3, 8, 30]), "drop_last": rng.random() < 0.2}
    options = {"collate_fn": collate, "worker_init_fn": functools.partial(log, "init")}
    if workers := rng.choice([0, 0, 1, 2, 5]):
        options |= {"num_workers": workers, "persistent_workers": rng.random() < 0.4}
    if rng.random() < 0.2:
        return loader_class(Stream(bad), **size, **options)
    dataset = rng.choice([Counting, Batched, Overloaded, Changing])(bad)
    for _ in range(rng.randint(0, 3)):
        dataset = rng.choice(WRAPPERS)(dataset)
    order = rng.choice(
        [
            lambda: size,
            lambda: size | {"shuffle": True},
            lambda: size | {"sampler": data.RandomSampler(dataset, rng.random() < 0.5, rng.choice([None, 50]))},
            lambda: size | {"sampler": data.DistributedSampler(dataset, 2, 1)},
            lambda: size | {"sampler": Lazy()},
            lambda: {"batch_sampler": Ragged()},
        ]
    )
    return loader_class(dataset, **order(), **options)


def trace(seed, loader_class, folder):
    global _folder
    (_folder := folder).mkdir()
    seed_all(seed)
    rng, got = random.Random(seed), []
    loader, saves = build(rng, loader_class), rng.random() < 0.5
    for _ in range(2):
        # Stock's other workers race with their shutdown, so the calls for an epoch that they leave early vary.
        is_settled = loader.persistent_workers or not loader.num_workers
        batches, steps = iter(loader), rng.choice([1, 2, 99]) if is_settled and not got else 99
        for _ in range(steps):
            try:
                got.append(freeze(next(batches)))
            except StopIteration:
                break
            except OSError as error:
                got.append(type(error))
            torch.rand(1)
            if saves and loader_class is DataLoader:
                loader.state_dict()
        got.append("end")
    if loader.num_workers:
        batches._shutdown_workers()
    return got, global_state(), {path.name: path.read_text().splitlines() for path in folder.iterdir()}


@needs_fork
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", seeds(25, 400))
def test_a_random_program_makes_stocks_calls(seed, tmp_path):
    assert trace(seed, DataLoader, tmp_path / "ours") == trace(seed, Stock, tmp_path / "stock")


def open_own_copy(_):
    get_worker_info().dataset.dataset = range(100, 108)


def test_worker_init_fn_may_replace_what_a_subset_holds():
    assert_same(lambda kind: kind(Subset(range(8), range(8)), 4, num_workers=2, worker_init_fn=open_own_copy))


@needs_fork
@pytest.mark.parametrize("rows", [0, 1, 20])
def test_worker_init_fn_runs_in_all_workers_at_once_however_few_the_batches_and_the_cpus(rows):
    workers = len(os.sched_getaffinity(0)) + 2
    started, deadline = multiprocessing.Array("b", workers, lock=False), time.monotonic() + 60

    def meet(worker):
        started[worker] = 1
        while not all(started):
            assert time.monotonic() < deadline

    assert len(list(DataLoader(range(rows), num_workers=workers, worker_init_fn=meet))) == rows and all(started)


@needs_fork
def test_workers_that_move_to_other_cpus_are_not_held_to_the_callers():
    cpus = os.sched_getaffinity(0)
    if len(cpus) < 2:
        pytest.skip("needs two CPUs")
    with contextlib.ExitStack() as stack:
        os.sched_setaffinity(0, {min(cpus)})
        stack.callback(os.sched_setaffinity, 0, cpus)
        loader = DataLoader(range(40), num_workers=2, worker_init_fn=lambda _: os.sched_setaffinity(0, cpus))
        assert loader.plan.num_workers == 1
        assert len(list(loader)) == 40 and loader.plan.num_workers == 2


class Records(IterableDataset):
    def __init__(self, file):
        self.file = file

    def __iter__(self):
        return (self.file.read(1) for _ in range(4))


class NextRecords:
    def __init__(self, file):
        self.file = file

    def __len__(self):
        return 4

    def __getitem__(self, _):
        return self.file.read(1)


@needs_fork
@pytest.mark.parametrize("kind", [Records, NextRecords])
def test_one_worker_reads_on_in_an_inherited_file_from_epoch_to_epoch(kind):
    def program(loader_class):
        with open(__file__, "rb", buffering=0) as file:
            loader = loader_class(kind(file), 2, num_workers=1)
            yield from (*loader, *loader)

    assert_same(program)
