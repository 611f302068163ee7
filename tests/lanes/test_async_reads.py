"""An `async def __getitem__` gives the bits that stock gives for the same dataset without the awaits."""

import asyncio
import os
import threading

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset
from torch.utils.data import DataLoader as Stock

from memsafe import DataLoader
from memsafe._lanes import async_reads
from tests.datasets import die
from tests.mishaps import Faults, Samples, assert_undisturbed, fail, said
from tests.oracle import assert_same, needs_fork, noise, printed_error

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")]


@pytest.fixture(autouse=True)
def loop_is_ended():
    yield
    if threads := [each for each in threading.enumerate() if each.name == "memsafe-event-loop"]:
        loop = async_reads.event_loop(os.getpid())
        loop.call_soon_threadsafe(loop.stop)
        threads[0].join()
        loop.close()
        async_reads.event_loop.cache_clear()


class Awaited(Samples):
    async def __getitem__(self, index):
        await asyncio.gather(asyncio.sleep(0.001 * (-index % 4)), asyncio.sleep(0))
        sample = super().__getitem__(index)
        await asyncio.wait_for(asyncio.sleep(0), 60)
        return sample


class AwaitedTogether(Awaited):
    async def __getitems__(self, indices):
        return [await self[index] for index in indices]


@pytest.mark.parametrize(
    ("kind", "wrap", "workers", "options"),
    [
        (Awaited, lambda dataset: dataset, 0, {}),
        (Awaited, lambda dataset: Subset(dataset, range(3, 20)), 2, {"fetch_concurrency": 6}),
        (Awaited, lambda dataset: ConcatDataset([Samples(5, Faults()), dataset]), 0, {}),
        (AwaitedTogether, lambda dataset: dataset, 1, {"fetch_concurrency": "auto", "on_error": "replace"}),
    ],
)
def test_the_draws_are_those_of_one_sample_at_a_time(kind, wrap, workers, options):
    def program(loader_class):
        dataset = (Samples if loader_class is Stock else kind)(24, Faults())
        yield from loader_class(wrap(dataset), 4, shuffle=True, num_workers=workers)

    with said() as texts:
        assert_same(program, **options)
    assert not texts


class Counting:
    """All but the first sample, which runs alone, wait until four are in flight. Each says how many it saw."""

    def __init__(self):
        self.in_flight, self.most, self.loops = 0, 0, set()

    def __len__(self):
        return 32

    async def __getitem__(self, index):
        self.loops.add(asyncio.get_running_loop())
        self.in_flight += 1
        self.most = max(self.most, self.in_flight)
        for _ in range(200 * bool(index)):
            await asyncio.sleep(0.001 if self.most == 4 else 0.01)
            if self.most >= 4:
                break
        self.in_flight -= 1
        return self.most, len(self.loops), noise()


def test_fetch_concurrency_is_the_number_in_flight_on_one_loop():
    most, loops, _ = list(DataLoader(Counting(), 16, num_workers=1, fetch_concurrency=4))[-1]
    assert most.max() == 4 and loops.max() == 1


def test_it_works_inside_a_running_loop_and_keeps_one_loop_for_all_epochs():
    async def as_in_a_notebook():
        dataset, own = Counting(), (asyncio.get_running_loop(), asyncio.current_task())
        for _ in range(2):
            list(DataLoader(dataset, sampler=[0]))
        assert (asyncio.get_running_loop(), asyncio.current_task()) == own
        return len(dataset.loops)

    assert asyncio.run(as_in_a_notebook()) == 1


def test_a_killed_worker_is_restored_and_checked(tmp_path):
    def make(faults):
        return (Awaited if faults.by_key else Samples)(32, faults)

    loader, texts = assert_undisturbed(make, Faults({22: die}, tmp_path), 4, num_workers=1)
    assert loader.stats().restarts == 1 and len(texts) == 1


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_an_error_names_its_index_or_is_replaced():
    dataset = Awaited(8, Faults({5: fail}))
    text = printed_error(DataLoader(dataset, 4, num_workers=1, fetch_concurrency=4), OSError)
    assert "truncated" in text and "index 5" in text
    loader = DataLoader(dataset, 4, on_error="replace")
    assert len(list(loader)) == 2 and [each.index for each in loader.stats().bad_samples] == [5]


def test_a_collate_fn_that_awaits_by_itself_still_gets_the_coroutines():
    async def together(coroutines):
        return [index for index, _ in await asyncio.gather(*coroutines)]

    def collate(coroutines):
        return torch.tensor(asyncio.run(together(coroutines)))

    assert_same(lambda loader_class: loader_class(Awaited(8, Faults()), 4, collate_fn=collate))
