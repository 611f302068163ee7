"""Windows and macOS add swap when it is needed, so a loader counts on that before it merges workers or refuses.

The workers are real. The limits, the growth and each worker's commit are made up.
"""

import contextlib
import multiprocessing

import pytest
import torch
from torch.utils.data import IterableDataset

from memsafe import DataLoader, MemoryLimitError
from memsafe._base.text import GIB, MIB
from memsafe._core.state import PoolState
from memsafe._core.workers import STARTING
from memsafe._loader import config
from memsafe._runtime import machine as real_machine
from memsafe._system import Limit, ProcessUsage
from memsafe._system.current import host
from memsafe._system.limits import Space
from memsafe._worker import self_monitor
from tests.oracle import needs_fork

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")]
WORKER = ProcessUsage(8 * MIB, 2 * GIB)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(torch.zeros(8, 3))


class Hoarding(IterableDataset):
    def __iter__(self):
        kept = []
        for number in range(12):
            kept.append(b"x" * (4 * MIB))
            yield number


@pytest.fixture
def machine(monkeypatch):
    def set_up(limits, growth_bytes):
        monkeypatch.setattr(real_machine, "memory_limits", limits)
        monkeypatch.setattr(host, "swap", lambda: Space(GIB, 0))
        monkeypatch.setattr(host, "swap_growth_bytes", lambda: growth_bytes)

    monkeypatch.setattr(config, "cpus_per_rank", lambda: 16)
    return set_up


@pytest.fixture
def windows(machine, monkeypatch):
    def set_up(free_commit_bytes, growth_bytes):
        def limits():
            free_bytes = free_commit_bytes - len(multiprocessing.active_children()) * WORKER.commit_bytes
            return Limit("ram", 32 * GIB, 16 * GIB), Limit("commit", 34 * GIB, max(0, free_bytes))

        machine(limits, growth_bytes)

    monkeypatch.setattr(self_monitor, "process_usage", lambda pid: WORKER)
    monkeypatch.setattr(config, "expected_worker", lambda *_: WORKER)
    return set_up


@pytest.mark.parametrize(("growth_gib", "all_run"), [(60, True), (0, False)])
def test_workers_are_merged_only_if_the_page_file_cannot_grow(windows, growth_gib, all_run):
    windows(3 * GIB, growth_gib * GIB)
    loader = DataLoader(range(32), 2, num_workers=4)
    assert len(list(loader)) == 16 and (loader.plan.num_workers == 4) == all_run


@pytest.mark.parametrize("growth_gib", [60, 0])
def test_a_stream_is_refused_only_if_the_page_file_cannot_grow(windows, growth_gib):
    windows(3 * GIB, growth_gib * GIB)
    with contextlib.nullcontext() if growth_gib else pytest.raises(MemoryLimitError, match="commit limit"):
        assert len(list(DataLoader(Stream(), 2, num_workers=4))) == 16


@pytest.mark.parametrize(("free_gib", "most_at_once"), [(3, 1), (30, 4)])
def test_workers_that_need_a_larger_page_file_start_one_at_a_time(windows, monkeypatch, free_gib, most_at_once):
    def count_starting(state, *arguments):
        worker = start_worker(state, *arguments)
        starting.append(sum(each.state is STARTING for each in state.workers.active))
        return worker

    starting, start_worker = [], PoolState.start_worker
    monkeypatch.setattr(PoolState, "start_worker", count_starting)
    windows(free_gib * GIB, 60 * GIB)
    assert len(list(DataLoader(range(32), 2, num_workers=4))) == 16
    assert len(starting) == 4 and max(starting) == most_at_once


@pytest.mark.parametrize("growth_gib", [20, 0])
def test_a_growing_stream_is_refused_only_if_swap_cannot_grow(machine, growth_gib):
    machine(lambda: (Limit("ram", 16 * GIB, MIB),), growth_gib * GIB)
    with contextlib.nullcontext() if growth_gib else pytest.raises(MemoryLimitError):
        assert list(DataLoader(Hoarding(), None, num_workers=1)) == [*range(12)]
