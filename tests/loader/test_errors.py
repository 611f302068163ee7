import inspect
import re
import time
import traceback

import pytest
import torch
from torch.utils.data import DataLoader as Stock

from memsafe import MemsafeWarning, SafeDataLoader
from tests.datasets import Images, Pids, Rows
from tests.oracle import assert_same, needs_fork


class NeedsTwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


class Faulty(Images):
    def __init__(self, error):
        super().__init__(6)
        self.error = error

    def __getitem__(self, index):
        if index == 3:
            raise self.error[0](*self.error[1:])
        return super().__getitem__(index)


@pytest.mark.parametrize("error", [(ValueError, "bad row"), (KeyError, "label")])
def test_a_workers_exception_has_stocks_type_and_the_workers_traceback(error):
    with pytest.raises(Exception) as stock:
        list(batches := iter(Stock(Faulty(error), num_workers=2)))
    batches._shutdown_workers()  # Left to the collector, it takes seconds.
    with pytest.raises(Exception) as ours:
        list(SafeDataLoader(Faulty(error), num_workers=2))
    assert ours.type is stock.type
    assert str(ours.value).splitlines()[0] == str(stock.value).splitlines()[0]
    assert "in __getitem__" in str(ours.value) and __file__ in str(ours.value)


@needs_fork
def test_an_exception_that_stock_cannot_construct_keeps_its_type_and_fields():
    class Local(NeedsTwoArguments):
        pass

    with pytest.raises(Local) as caught:
        list(SafeDataLoader(Faulty((Local, 1, 2)), num_workers=2))
    text = "".join(traceback.format_exception(caught.value))
    assert re.search(r"(?s)Caught Local in DataLoader worker process 1.*in __getitem__", text)
    assert caught.value.args == (1, 2)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loop_can_go_on_after_an_exception(workers):
    def program(loader_class):
        batches = iter(loader_class(Faulty((ValueError, "bad row")), num_workers=workers))
        for _ in range(7):
            try:
                yield next(batches, "end")
            except ValueError:
                yield "error"

    assert_same(program)


def refuse(worker_id):
    raise LookupError(f"no credentials for {worker_id}")


def test_an_exception_in_worker_init_fn_arrives():
    with pytest.raises(LookupError, match="no credentials for 0"):
        list(SafeDataLoader(Images(4), num_workers=2, worker_init_fn=refuse))


def generator_of(index):
    return (index for _ in ())


def test_a_batch_that_cannot_be_pickled_is_an_error_and_not_a_hang():
    with pytest.raises(TypeError, match="pickle"):
        list(SafeDataLoader(Rows(2, generator_of), None, num_workers=1))


@needs_fork
def test_a_timeout_shows_where_the_worker_is_stuck():
    with pytest.raises(RuntimeError, match=r"(?s)DataLoader timed out after 3 seconds.*time\.sleep"):
        list(SafeDataLoader(Pids(4, seconds=600), num_workers=2, timeout=3))


@needs_fork
def test_a_batch_that_takes_a_little_too_long_times_out():
    with pytest.raises(RuntimeError, match="timed out"):
        list(SafeDataLoader(Pids(1, seconds=4.3), num_workers=1, timeout=3))


@needs_fork
def test_a_timeout_counts_only_waiting():
    batches = iter(SafeDataLoader(Pids(8), num_workers=1, timeout=3))
    next(batches)
    time.sleep(3.2)
    assert len(list(batches)) == 7


def test_a_stalled_workers_stack_is_shown_once(monkeypatch):
    monkeypatch.setenv("MEMSAFE_STALL_SECONDS", "0.2")
    with pytest.warns(MemsafeWarning, match=r"(?s)on one batch.*time\.sleep") as caught:
        assert len(list(SafeDataLoader(Pids(3, seconds=0.8), num_workers=1))) == 3
    assert sum(each.category is MemsafeWarning for each in caught) == 1


class WaitsForTheRest:
    def __init__(self, context):
        self.release = context.Event()

    def __call__(self, index):
        if index == 0:
            self.release.wait(60)
        return index


@pytest.mark.skipif("in_order" not in inspect.signature(Stock.__init__).parameters, reason="an older torch")
def test_out_of_order_batches_pass_a_slow_one():
    make = WaitsForTheRest(torch.multiprocessing)
    order = []
    for index in SafeDataLoader(Rows(10, make), None, num_workers=2, in_order=False):
        order.append(index)
        if len(order) == 8:
            make.release.set()
    assert order == [1, 3, 4, 5, 6, 7, 8, 9, 0, 2]


def too_large(index):
    return torch.empty(1 << 60, dtype=torch.uint8)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_memory_error_keeps_its_type_and_gains_one_explanation(num_workers):
    with pytest.raises(RuntimeError, match="DefaultCPUAllocator") as caught:
        list(SafeDataLoader(Rows(2, too_large), num_workers=num_workers, exact=True))
    printed = "".join(traceback.format_exception(caught.value))
    assert caught.type is RuntimeError and printed.count("cpu_allocator") == 1
    assert "fix 1" in printed and " free of " in printed
    del caught  # Its traceback holds the iterator.


def test_any_other_error_keeps_its_text_and_gains_only_its_index():
    with pytest.raises(ValueError) as caught:
        list(SafeDataLoader(Faulty((ValueError, "bad row"))))
    assert str(caught.value) == "bad row"
    printed = "".join(traceback.format_exception(caught.value))
    assert printed.count("index 3") == 1 and "fix 1" not in printed
