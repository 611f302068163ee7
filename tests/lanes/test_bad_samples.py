"""Every failure names its sample, and `on_error="replace"` goes on without it."""

import functools
import os
import random
import re
import traceback
from itertools import chain

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, SubsetRandomSampler
from torch.utils.data import DataLoader as Stock

from memsafe import DataLoader
from tests.datasets import Rows, Shards, die
from tests.mishaps import UNFORKED, Batches, Faults, Samples, assert_undisturbed, crash, fail, hang, said
from tests.oracle import MIB, needs_fork, seed_all

pytestmark = pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
FORKED = pytest.param(2, marks=needs_fork)
# In each, the loader's index 517 is the one that fails.
WRAPPINGS = {
    "plain": lambda fault: Samples(528, Faults({517: fault})),
    "getitems": lambda fault: Batches(528, Faults({517: fault})),
    "subset": lambda fault: Subset(Samples(600, Faults({527: fault})), range(10, 538)),
    "subset of getitems": lambda fault: Subset(Batches(600, Faults({527: fault})), range(10, 538)),
    "concat": lambda fault: ConcatDataset([Samples(500, Faults()), Samples(28, Faults({17: fault}))]),
}
LAST = range(496, 528)


def replacing(*arguments, **options):
    return DataLoader(*arguments, on_error="replace", **options)


def epoch(loader):
    seed_all()
    return [batch[0].tolist() if torch.is_tensor(batch[0]) else [batch[0]] for batch in loader]


def kinds(loader):
    return {each.index: each.kind for each in loader.stats().bad_samples}


def assert_only_replaced(got, expected, bad):
    assert [*map(len, got)] == [*map(len, expected)]
    got, expected = [*chain(*got)], [*chain(*expected)]
    assert all(one == other for one, other in zip(got, expected, strict=True) if other not in bad)
    assert set(got) <= set(expected) - set(bad)


@pytest.mark.parametrize("workers", [0, FORKED])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_an_exception_keeps_its_type_and_text_and_its_traceback_has_the_index(wrapping, workers):
    with pytest.raises(OSError, match="image file is truncated") as caught:
        list(DataLoader(WRAPPINGS[wrapping](fail), 8, sampler=LAST, num_workers=workers))
    # Only by reading samples again could one index of a `__getitems__` call be blamed.
    place = r"indices \[[\d, ]*517" if "getitems" in wrapping else "index 517"
    assert type(caught.value) is OSError and re.search(place, "".join(traceback.format_exception(caught.value)))


@needs_fork
@pytest.mark.parametrize("fault", [crash, die])
@pytest.mark.parametrize("wrapping", ["plain", "subset of getitems"])
def test_a_crash_that_repeats_is_narrowed_to_its_sample(wrapping, fault):
    with pytest.raises(RuntimeError, match="at index 517"):
        list(DataLoader(WRAPPINGS[wrapping](fault), 8, sampler=LAST, num_workers=2))


@needs_fork
@pytest.mark.parametrize(("fault", "workers"), [(fail, 0), (fail, 2), (crash, 2)])
@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_it_replaces_through_wrappers(wrapping, fault, workers):
    loader = replacing(WRAPPINGS[wrapping](fault), 8, sampler=LAST, num_workers=workers)
    expected = epoch(Stock(WRAPPINGS[wrapping](int), 8, sampler=LAST))
    assert_only_replaced(epoch(loader), expected, [expected[2][5]])
    assert kinds(loader) == {517: "error" if fault is fail else "crash"}


@needs_fork
@pytest.mark.parametrize("kind", [Samples, Batches])
def test_each_kind_is_listed_and_one_warning_sums_them_up(kind):
    faults = Faults({3: fail, 14: crash, 15: die, 27: hang})
    loader = replacing(kind(40, faults), 2, True, num_workers=2, sample_timeout=0.5)
    with said() as texts:
        assert_only_replaced(epoch(loader), epoch(Stock(Samples(40, Faults()), 2, True)), faults.by_key)
        restarts = loader.stats().restarts
        list(loader)
    assert kinds(loader) == {3: "error", 14: "crash", 15: "crash", 27: "timeout"}
    messages = {each.index: each.message for each in loader.stats().bad_samples}
    assert (
        "truncated" in messages[3]
        and "SIGSEGV" in messages[14]
        and "SIGKILL" in messages[15]
        and "sample_timeout" in messages[27]
    )
    assert len(texts) == 1 and "4 bad samples" in texts[0], texts
    assert loader.stats().restarts == restarts, "a known crash was met again"


@pytest.mark.parametrize("method", UNFORKED)
def test_it_replaces_without_fork(method):
    faults = Faults({3: fail, 6: crash})
    loader = replacing(Samples(8, faults), 4, num_workers=1, multiprocessing_context=method, sample_timeout=1)
    assert epoch(loader) == epoch(replacing(Samples(8, Faults({3: fail, 6: fail})), 4))
    assert kinds(loader) == {3: "error", 6: "crash"}


def spike():
    np.ones(200 * MIB, np.uint8)


@needs_fork
@pytest.mark.parametrize("index", [0, 13])
def test_a_sample_that_alone_overruns_the_budget_is_replaced(index, still_heap):
    loader = replacing(Samples(32, Faults({index: spike})), 4, num_workers=2, memory_budget="100MiB")
    assert_only_replaced(epoch(loader), epoch(Stock(Samples(32, Faults()), 4)), [index])
    assert kinds(loader) == {index: "memory"}


@needs_fork
@pytest.mark.parametrize(
    ("bad", "batch_size"), [([0, 23], None), ([0, 1, 9], 1), ([0, 23], 4), ([0, 1], 2), ([8, 9, 10, 11], 4)], ids=str
)
def test_substitutes_depend_on_neither_the_workers_nor_the_kind_of_fault(bad, batch_size):
    def run(fault, **options):
        loader = replacing(Samples(24, Faults(dict.fromkeys(bad, fault))), batch_size, **options)
        batches = epoch(loader)
        assert sorted(kinds(loader)) == bad
        return batches

    expected = run(fail)
    assert_only_replaced(expected, epoch(Stock(Samples(24, Faults()), batch_size)), bad)
    assert run(fail, num_workers=3, prefetch_factor=5, persistent_workers=True) == expected
    assert run(fail, num_workers="auto") == expected
    assert run(crash, num_workers=1, prefetch_factor=1) == expected


@pytest.mark.parametrize("seed", range(5))
def test_a_substitute_is_never_from_outside_the_sampler(seed):
    rng = random.Random(seed)
    train = rng.sample(range(200), 60)
    bad, batch_size = rng.sample(train, 30), rng.choice([None, 1, 2, 7])
    loader = replacing(Samples(200, Faults(dict.fromkeys(bad, fail))), batch_size, sampler=SubsetRandomSampler(train))
    expected = epoch(Stock(Samples(200, Faults()), batch_size, sampler=SubsetRandomSampler(train)))
    assert_only_replaced(epoch(loader), expected, bad)


@pytest.mark.parametrize("workers", [0, FORKED])
@pytest.mark.parametrize("kind", [Samples, Batches])
def test_a_passing_error_leaves_stocks_bits_and_no_trace(kind, workers, tmp_path):
    faults, extra = Faults({0: fail, 7: fail, 20: fail}, tmp_path), {"on_error": "replace"}
    loader, texts = assert_undisturbed(functools.partial(kind, 32), faults, 4, num_workers=workers, extra=extra)
    assert len(os.listdir(tmp_path)) == 3 and not texts and not kinds(loader)


class Seeking:
    """A sampler that resumes from its own state."""

    start = given = 0

    def __iter__(self):
        self.given, self.start = self.start, 0
        while self.given < 120:
            self.given += 1
            yield self.given * 7 % 120

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.start = state["given"]


@pytest.mark.parametrize("workers", [0, FORKED])
@pytest.mark.parametrize("order", ["shuffled", "seeking"])
def test_substitutes_are_the_same_after_a_resume(order, workers):
    def make():
        dataset = Samples(120, Faults(dict.fromkeys(range(1, 120, 3), fail)))
        how = {"shuffle": True} if order == "shuffled" else {"sampler": Seeking()}
        return replacing(dataset, 1, num_workers=workers, **how)

    seed_all()
    batches = iter(loader := make())
    for _ in range(75):
        next(batches)
    state, rest = loader.state_dict(), [index.item() for index, _ in batches]
    (again := make()).load_state_dict(state)
    assert [index.item() for index, _ in again] == rest


@needs_fork
def test_the_checkpoint_remembers_a_crash():
    def make():
        return replacing(Samples(16, Faults({2: crash})), 4, num_workers=2)

    list(loader := make())
    (again := make()).load_state_dict(loader.state_dict())
    with said() as texts:
        assert len(list(again)) == 4
    assert kinds(again) == {2: "crash"} and again.stats().restarts == 0 and not texts


def every(step, index):
    return fail() if index % step == 0 else index


@pytest.mark.parametrize(("length", "given", "cap"), [(1000, None, 100), (15_000, None, 150), (100, 3, 3), (100, 0, 0)])
def test_one_sample_past_the_cap_is_an_error(length, given, cap):
    loader = replacing(Rows(length, functools.partial(every, 4)), 4, max_bad_samples=given)
    with pytest.raises(RuntimeError, match=rf"{cap + 1} samples are bad.*max_bad_samples={cap}\b.*truncated"):
        list(loader)
    assert loader.stats().batches == cap


@needs_fork
@pytest.mark.parametrize(
    ("fault", "workers", "batch_size"), [(fail, 0, None), (fail, 2, 256), (crash, 2, None), (hang, 2, 256)]
)
def test_a_dataset_that_fails_throughout_fails_at_its_first_batch(fault, workers, batch_size):
    timeout = {"sample_timeout": 0.05} if fault is hang else {}
    loader = replacing(Rows(10**7, lambda _: fault()), batch_size, num_workers=workers, **timeout)
    with pytest.raises(RuntimeError, match=r"truncated|fail throughout"):
        next(iter(loader))
    assert loader.stats().restarts < 50


@needs_fork
def test_many_crashes_in_a_large_first_batch_are_not_taken_for_a_broken_dataset():
    loader = replacing(Samples(128, Faults(dict.fromkeys(range(5, 128, 12), crash))), 128, num_workers=1)
    assert len(list(loader)) == 1 and len(kinds(loader)) == 11


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"on_error": "skip"}, "never skipped"),
        ({"on_error": None}, '"raise" or "replace"'),
        ({"on_error": "replace", "exact": True}, "exact=True forbids"),
        ({"on_error": "replace", "dataset": Shards([1])}, "needs a map-style dataset"),
        ({"sample_timeout": 1}, "needs a worker"),
        *(({"sample_timeout": bad, "num_workers": 1}, "positive number") for bad in (0, -1, np.nan, np.inf, "1", True)),
        *(({"max_bad_samples": bad}, "max_bad_samples") for bad in (-1, 0.01, "1%", True)),
    ],
)
def test_a_bad_option_is_refused_at_once(options, text):
    with pytest.raises((ValueError, TypeError), match=text):
        DataLoader(**{"dataset": range(4)} | options)
