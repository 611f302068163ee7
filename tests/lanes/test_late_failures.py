"""A sample that fails after its read, in collation or on its way out of the worker, is named or replaced."""

import functools
import re
import threading

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from memsafe import DataLoader
from tests.datasets import Rows
from tests.oracle import needs_fork, printed_error

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")]


def usual(index):
    return {"index": index, "image": torch.ones(3, 2), "name": "cat"}


ODD = {
    "shape": (
        {"image": torch.ones(1, 2)},
        r"`sample\['image'\]` has shape \(1, 2\), where 3 other samples have \(3, 2\)",
    ),
    "none": ({"image": None}, "has type NoneType"),
    "lock": ({"name": threading.Lock()}, "holds a lock, which cannot be pickled"),
}


def with_odd(changes, at, index):
    return usual(index) | (changes if index in at else {})


def assert_replaces(loader, bad):
    got = [int(index) for batch in loader for index in batch["index"]]
    assert sorted(each.index for each in loader.stats().bad_samples) == bad
    assert len(got) == 16 and set(got) == set(range(16)) - set(bad)


@pytest.mark.parametrize(("kind", "workers"), [("shape", 0), ("shape", 1), ("none", 0), ("lock", 1)])
def test_the_error_gives_the_index_and_the_difference(kind, workers):
    changes, text = ODD[kind]
    dataset = Rows(16, functools.partial(with_odd, changes, [9]))
    assert re.search(f"At index 9, .*{text}", printed_error(DataLoader(dataset, 4, num_workers=workers)))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("shape", {}),
        ("none", {}),
        ("shape", {"num_workers": 1, "fetch_concurrency": 4}),
        ("lock", {"num_workers": 2}),
        ("lock", {"num_workers": 1, "fetch_concurrency": 4}),
    ],
)
def test_odd_samples_are_replaced(kind, options):
    dataset = Rows(16, functools.partial(with_odd, ODD[kind][0], [1, 9, 10]))
    assert_replaces(DataLoader(dataset, 8, on_error="replace", **options), [1, 9, 10])


def test_in_a_batch_of_two_the_neighbours_show_which_is_odd():
    dataset = Rows(16, functools.partial(with_odd, ODD["shape"][0], [8]))
    assert_replaces(DataLoader(dataset, 2, on_error="replace"), [8])
    assert re.search(r"indices \[8, 9\].*has shape \(3, 2\).*first has \(1, 2\)", printed_error(DataLoader(dataset, 2)))


def padded(samples):
    return {"index": [each.pop("index") for each in samples], "rows": pad_sequence([each["rows"] for each in samples])}


def test_a_sample_that_only_looks_odd_is_kept():
    def make(index):
        return {"index": index, "rows": torch.ones(3 if index == 2 else 5, 1 + 2 * (index in (5, 6)) + 1)}

    assert_replaces(DataLoader(Rows(16, make), 8, collate_fn=padded, on_error="replace"), [5, 6])


def test_a_fault_of_collate_fn_itself_is_raised():
    def broken(samples):
        raise LookupError("a bug")

    loader = DataLoader(Rows(16, functools.partial(with_odd, {"image": None}, [1])), 4, collate_fn=broken)
    loader.on_error = "replace"
    text = printed_error(loader)
    assert "LookupError: a bug" in text and "indices [0, 1, 2, 3]" in text
    assert not loader.stats().bad_samples
