import copy
import gzip
import multiprocessing
import os
import pickle
import random
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from memsafe import SafeDataLoader, SharedList
from memsafe._system import process_usage
from tests.oracle import MIB, assert_same_epochs, freeze, needs_fork

ITEMS = [None, "", "text", {"a": [1, 2.5]}, np.arange(3), torch.ones(2), b"\0" * 7]


@pytest.mark.parametrize("seed", range(10))
def test_it_reads_like_the_list_it_was_made_from(seed):
    rng = random.Random(seed)
    items = rng.choices(ITEMS, k=seed)
    shared = SharedList(iter(items))
    assert len(shared) == len(items) and freeze(list(shared)) == freeze(items)
    for index in range(-seed, seed):
        assert freeze(shared[np.int64(index)]) == freeze(items[index])
    cut = slice(rng.randint(-12, 12), rng.randint(-12, 12), rng.choice([1, 2, -1]))
    assert freeze(shared[cut]) == freeze(items[cut])
    for index in (seed, -seed - 1):
        with pytest.raises(IndexError):
            shared[index]


def test_it_cannot_be_changed():
    shared = SharedList([[1]])
    shared[0].append(2)
    with pytest.raises(TypeError):
        shared[0] = 3
    assert shared[0] == [1]


def test_an_unpicklable_item_is_named():
    with pytest.raises(TypeError, match="item 1"):
        SharedList([0, (x for x in ())])


def test_a_pickle_holds_the_contents():
    data = pickle.dumps(SharedList("abc"))
    assert list(pickle.loads(data)) == list(copy.deepcopy(SharedList("abc"))) == ["a", "b", "c"]
    assert b"_shared_list" not in data, "a stored pickle must not depend on a private module"


def test_it_serves_as_a_dataset_under_every_start_method(start_method):
    assert_same_epochs(SharedList(range(9)), 2, shuffle=True, num_workers=1, multiprocessing_context=start_method)


def exit_with_sum(numbers):
    sys.exit(sum(numbers))


@pytest.mark.skipif(sys.platform != "win32", reason="elsewhere the child holds a descriptor from its start")
def test_it_reaches_a_process_though_the_parent_has_let_go_of_it():
    process = multiprocessing.Process(target=exit_with_sum, args=(SharedList([20, 22]),))
    process.start()
    process.join()
    assert process.exitcode == 42


class Growth:
    """How much private memory a worker holds once it has read every row."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return 1

    def __getitem__(self, _):
        sum(len(row["text"]) for row in self.rows)
        return process_usage(os.getpid()).private_bytes


@pytest.mark.skipif(sys.platform == "darwin", reason="a macOS footprint may count shared pages")
@pytest.mark.parametrize("method", [pytest.param("fork", marks=needs_fork), "spawn"])
def test_workers_do_not_copy_it(method, still_heap):
    def worker_bytes(rows):
        return next(iter(SafeDataLoader(Growth(rows), None, num_workers=1, multiprocessing_context=method)))

    rows = [{"text": str(number).rjust(400)} for number in range(100_000)]
    shared_bytes = worker_bytes(SharedList(rows))
    assert shared_bytes < worker_bytes([]) + 8 * MIB and shared_bytes < worker_bytes(rows) - 30 * MIB


def test_a_row_of_a_tensor_does_not_bring_the_whole_tensor():
    table = torch.rand(200, 1000)
    shared = SharedList(zip(table, range(200), strict=True))
    assert torch.equal(shared[7][0], table[7]) and len(pickle.dumps(shared)) < 1.2 * table.nbytes


def test_lists_that_an_earlier_release_pickled_keep_their_items():
    stored = Path(__file__).parent / "stored" / "shared-lists-0.2.0.pickle.gz"
    pickled, expected = pickle.loads(gzip.decompress(stored.read_bytes()))
    lists = pickle.loads(pickled)
    assert [list(each) for each in lists] == expected and list(map(len, lists)) == [0, 1, 3]
