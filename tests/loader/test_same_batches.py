"""The stock loader is the oracle: the same batches, bit for bit, and the same global random state afterwards."""

import collections
import itertools
import multiprocessing
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils import data

from memsafe._core import memory
from memsafe._core.planner import decide
from tests.datasets import Box, Images, Point, Rows, Shards, worker_identity
from tests.oracle import assert_same, assert_same_epochs, noise, seeds

DTYPES = [
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.uint16, torch.uint32),
    *(torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.float8_e4m3fn, torch.float8_e5m2),
]


def scalars(i):
    return i, float(i), i % 2 == 0, f"row {i}", b"raw", np.float32(i), np.int16(i), noise()


def containers(i):
    inner = collections.OrderedDict(b=Point(torch.rand(2), [i, i + 1]), a=(np.arange(3) * i,))
    return {"inner": inner, "who": worker_identity(), "noise": noise()}


def every_dtype(i):
    return [(torch.rand(size) * 100).to(dtype) for dtype in DTYPES for size in (3, 9000)]


def large(i):
    return torch.rand(3, 150, 150), np.random.rand(70, 70), i


def layouts(i):
    picture = torch.rand(90, 80, 3)
    gray = torch.rand(200, 200, 1).permute(2, 0, 1)
    return (
        picture.permute(2, 0, 1),
        gray,
        picture[:, ::2],
        torch.rand(4).expand(3, 4),
        torch.empty(0, 5),
        torch.rand(()),
    )


def varying(i):
    return torch.rand(1 + (i * 7919) % 40_000)


def uncollatable(i):
    dense = torch.rand(70, 90).round()
    return {
        "sparse": [dense.to_sparse(), torch.zeros(3, 3).to_sparse()],
        "parameter": torch.nn.Parameter(torch.rand(3)),
        "leaf": torch.rand(5000, requires_grad=True),
        "arrays": [np.asfortranarray(np.random.rand(70, 60)), np.random.rand(90, 90)[::2], np.array(["a", "bc"])],
        "objects": Box(np.array([None, i])),
        "text": "x" * 30_000,
    }


class Batched(Rows):
    def __getitems__(self, indices):
        return [self.make(index) for index in reversed(indices)]


class Restless(data.Sampler):
    """Draws from every global generator, both when iteration starts and as it goes."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        offset = np.random.randint(self.length) + random.randrange(self.length)
        return ((offset + int(torch.randint(self.length, ()))) % self.length for _ in range(self.length))


def keep_as_list(samples):
    return samples


def box_and_jitter(samples):
    return Box(data.default_collate(samples)), noise()


def reseed(worker_id):
    np.random.seed(worker_id + int(torch.randint(1000, ())))


def draw_loader(rng):
    """A function that builds one loader, the same for either class."""
    make = rng.choice([scalars, containers, every_dtype, large, layouts, varying, uncollatable])
    workers, length, seed = rng.choice([0, 1, 2, 3, 5]), rng.randint(1, 24), rng.randrange(1000)
    options = {"num_workers": workers, "batch_size": rng.choice([None, 1, 2, 3, 7])}
    if workers:
        options |= {"prefetch_factor": rng.choice([None, 1, 3]), "persistent_workers": rng.random() < 0.5}
        options["worker_init_fn"] = rng.choice([None, reseed])
    if options["batch_size"]:
        options["drop_last"] = rng.random() < 0.3
        ragged = make in (varying, uncollatable)
        options["collate_fn"] = keep_as_list if ragged else rng.choice([None, None, keep_as_list, box_and_jitter])
    kind = rng.choice(["map", "map", "batched", "subset", "tensors", "iterable"])
    order = rng.choice(["plain", "shuffle", "shuffle", "restless", "weighted", "oversampled", "batches"])
    shards = [rng.randint(0, 9) for _ in range(max(1, workers))]
    has_generator = rng.random() < 0.4

    def build(loader_class):
        generator = torch.Generator().manual_seed(seed) if has_generator else None
        if kind == "iterable":
            return loader_class(Shards(shards, make), generator=generator, **options)
        dataset = {
            "map": lambda: Rows(length, make),
            "batched": lambda: Batched(length, make),
            "subset": lambda: data.Subset(Rows(2 * length, make), range(0, 2 * length, 2)),
            "tensors": lambda: data.TensorDataset(torch.rand(length, 4, 5), torch.arange(length)),
        }[kind]()
        ordering = {
            "plain": dict,
            "shuffle": lambda: {"shuffle": True},
            "restless": lambda: {"sampler": Restless(length)},
            "weighted": lambda: {"sampler": data.WeightedRandomSampler(range(1, length + 1), length)},
            "oversampled": lambda: {"sampler": data.RandomSampler(dataset, False, 2 * length + 1, generator)},
            "batches": lambda: {"batch_sampler": [[0, length - 1], [0], [length // 2] * 3], "batch_size": 1},
        }[order]()
        if order == "batches":
            ordering |= {"drop_last": False, "collate_fn": keep_as_list}
        return loader_class(dataset, generator=generator, **(options | ordering))

    # How far stock's workers run ahead of a `break` depends on timing once one of them has run dry.
    may_break = not (kind == "iterable" and options.get("persistent_workers"))
    return build, may_break, not options.get("persistent_workers")


def draw_program(seed):
    rng = random.Random(seed)
    build, may_break, may_interleave = draw_loader(rng)
    stops = [rng.choice([None, None, 1, 3]) if may_break else None for _ in range(rng.randint(1, 3))]
    interleaves = may_interleave and rng.random() < 0.25

    def program(loader_class):
        loader = build(loader_class)
        for stop in stops:
            batches = zip(loader, loader, strict=True) if interleaves else loader
            for batch in itertools.islice(batches, stop):
                yield batch, noise()  # The loop draws too.
            yield loader.generator and loader.generator.get_state()

    return program


@pytest.mark.parametrize("seed", seeds(30, 150))
def test_any_loader_gives_stocks_batches(seed):
    assert_same(draw_program(seed), seed)


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("seed", seeds(16, 80))
def test_any_loader_gives_stocks_batches_under_a_plan_that_keeps_changing(seed, monkeypatch):
    """Steps 1 to 3 of giving way, and the way back, at moments that the planner would seldom choose."""
    rng = random.Random(seed)

    def whim(request, situation):
        decision = decide(request, situation)
        if not request.num_workers:
            return decision
        processes = rng.randint(1, request.num_workers) if request.may_share else request.num_workers
        restart = request.may_restart and rng.random() < 0.2
        return replace(
            decision,
            plan=replace(decision.plan, num_workers=rng.randint(1, processes)),
            processes=processes,
            max_in_flight=rng.randint(0, 4),
            trims_each_batch=rng.random() < 0.5,
            restart=restart,
            fits=not restart,
            slack_bytes=0,
        )

    monkeypatch.setattr(memory, "decide", whim)
    assert_same(draw_program(1000 + seed), seed)


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("seed", seeds(10, 40))
def test_any_map_style_loader_gives_stocks_batches_in_the_callers_process(seed, monkeypatch):
    program = draw_program(2000 + seed)

    def as_daemon(loader_class):
        def build(dataset, **options):
            loader = loader_class(dataset, **options)
            daemonic = hasattr(loader, "plan") and not isinstance(dataset, Shards)
            monkeypatch.setattr(multiprocessing.current_process(), "daemon", daemonic)
            return loader

        return program(build)

    assert_same(as_daemon, seed)


@pytest.mark.parametrize("dataset", [Rows(9, large), Shards([4, 1], containers)], ids=["map", "iterable"])
def test_every_start_method_gives_stocks_batches(start_method, dataset):
    options = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": reseed}
    # Stock's batches are the same however its workers start, and each spawned one would import torch.
    assert_same_epochs(dataset, 2, epochs=2, extra={"multiprocessing_context": start_method}, **options)


@pytest.mark.parametrize("dataset", [Images(40), Shards([30, 30, 30])], ids=["map", "iterable"])
def test_persistent_workers_finish_what_they_had_prefetched_before_a_break(dataset):
    def program(loader_class):
        loader = loader_class(dataset, 2, num_workers=3, persistent_workers=True)
        for stop in (1, 0, 4, None):
            yield from itertools.islice(loader, stop)

    assert_same(program)


@pytest.mark.parametrize("workers", [0, 2])
def test_datapipes_are_shuffled_and_sharded_as_in_stock(workers):
    pipe = data.datapipes.iter.IterableWrapper(range(30)).shuffle().sharding_filter()
    assert_same_epochs(pipe, 4, epochs=3, shuffle=True, num_workers=workers, persistent_workers=bool(workers))


def mixed(i):
    return torch.ones(70_000, dtype=torch.float64 if i % 2 else torch.float32)


def with_gradient(i):
    return torch.ones(70_000, requires_grad=True) * i


@pytest.mark.parametrize("make", [mixed, with_gradient])
def test_samples_pass_on_a_wider_dtype_or_a_gradient_with_no_workers(make):
    assert_same_epochs(Rows(4, make), 2)


def squared(_):
    square = torch.rand(4, 4)
    return square @ square, torch.is_grad_enabled()


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("daemonic", [False, True])
def test_a_late_process_does_not_take_on_the_modes_of_the_step(daemonic, monkeypatch):
    def program(loader_class):
        loader = loader_class(Rows(12, squared), num_workers=1)
        monkeypatch.setattr(multiprocessing.current_process(), "daemon", daemonic and hasattr(loader, "plan"))
        batches = iter(loader)
        for child in multiprocessing.active_children() if hasattr(loader, "plan") else ():
            child.kill()
        with torch.autocast("cpu"), torch.no_grad():
            yield from list(batches)

    assert_same(program)
