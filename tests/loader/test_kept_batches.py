"""A loop that keeps its batches is told so when memory runs out, and before."""

import itertools
import traceback

import pytest
import torch

from memsafe import DataLoader
from memsafe._loader import kept_batches
from memsafe._system import Limit
from tests.datasets import Rows
from tests.mishaps import said


def runs_out(index):
    return torch.ones(1 << 60 if index == 50 else 1000)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("keeps", [False, True])
def test_a_memory_error_says_whether_the_loop_keeps_its_batches(keeps, workers):
    loader = DataLoader(Rows(60, runs_out), 1, num_workers=workers)
    with said(), pytest.raises((MemoryError, RuntimeError)) as caught:
        for _ in itertools.cycle(loader) if keeps else loader:
            pass
    assert ("keeping its batches" in "".join(traceback.format_exception(caught.value))) == keeps
    del caught


@pytest.mark.parametrize(("keeps", "free_bytes", "warnings_due"), [(True, 1000, 1), (False, 1000, 0), (True, 10**9, 0)])
def test_it_is_warned_if_as_many_again_would_not_fit(keeps, free_bytes, warnings_due, monkeypatch):
    monkeypatch.setattr(kept_batches, "_LEAST_WARNED_BYTES", 0)
    monkeypatch.setattr(kept_batches, "memory_limits", lambda: (Limit("ram", 10**10, free_bytes),))
    with said() as texts:
        (list if keeps else sum)(DataLoader(Rows(50, runs_out), 1))
    assert sum("keeping its batches" in text for text in texts) == warnings_due
