"""With `on_error="replace"`, storage that is out for a while costs no sample, and a wrong path costs no wait."""

import functools
import multiprocessing
import time
import types

import pytest
import torch
from torch.utils.data import DataLoader as Stock

from memsafe import DataLoader
from memsafe._lanes import outages
from memsafe._lanes.progress import Progress
from tests.mishaps import said
from tests.oracle import needs_fork, seed_all

pytestmark = [needs_fork, pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")]


class Stored:
    """The first read of index 20 starts an outage. Indices in `missing` never work."""

    def __init__(self, seconds=0.0, missing=()):
        self.seconds, self.missing, self.until = seconds, missing, multiprocessing.Value("d", 0.0)

    def __len__(self):
        return 40

    def __getitem__(self, index):
        if index == 20 and not self.until.value:
            self.until.value = time.time() + self.seconds
        if time.time() < self.until.value or index in self.missing:
            raise OSError("503 Slow Down")
        return index + torch.rand(2)


class StoredInBatches(Stored):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


def epoch(loader):
    seed_all()
    return torch.cat(list(loader))


@pytest.mark.parametrize(
    ("kind", "workers", "options"),
    [(Stored, 0, {}), (StoredInBatches, 2, {}), (Stored, 2, {"fetch_concurrency": 4})],
)
def test_an_outage_leaves_stocks_bits(kind, workers, options):
    loader = DataLoader(kind(0.3), 4, num_workers=workers, on_error="replace", **options)
    assert torch.equal(epoch(loader), epoch(Stock(kind(), 4, num_workers=workers)))
    assert not loader.stats().bad_samples


def test_the_wait_is_announced_and_does_not_use_up_sample_timeout():
    loader = DataLoader(Stored(1.8), 4, num_workers=1, on_error="replace", sample_timeout=0.4)
    with said() as texts:
        assert len(list(loader)) == 10
    assert len(texts) == 1 and "120 s (outage_timeout)" in texts[0] and "503" in texts[0]
    assert loader.stats().restarts == 0 and not loader.stats().bad_samples


@pytest.mark.parametrize("workers", [0, 2])
def test_an_outage_at_the_start_of_a_later_epoch_is_waited_for(workers):
    loader = DataLoader(dataset := Stored(), 4, num_workers=workers, on_error="replace")
    expected = epoch(loader)
    dataset.until.value = time.time() + 0.5
    assert torch.equal(epoch(loader), expected)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_outage_that_lasts_is_an_error_that_names_the_option(workers):
    with pytest.raises(RuntimeError, match=r"unreadable for 0\.2 s.*outage_timeout.*index 20.*503"):
        list(DataLoader(Stored(600), 4, num_workers=workers, on_error="replace", outage_timeout=0.2))


@pytest.mark.parametrize(("missing", "bad"), [(range(40), None), (range(8, 24), 16), ([0, 39], 2)])
def test_a_wrong_path_or_a_run_of_bad_files_costs_no_pause(missing, bad, monkeypatch):
    monkeypatch.setattr(outages.Outage, "pause", lambda *_: pytest.fail("it paused"))
    loader = DataLoader(Stored(missing=missing), 4, on_error="replace")
    if bad is None:
        with pytest.raises(RuntimeError, match="Is the data where the dataset looks for it"):
            list(loader)
    else:
        assert len(list(loader)) == 10 and len(loader.stats().bad_samples) == bad


def test_pauses_grow_and_are_jittered(monkeypatch):
    pauses, outage = [], outages.Outage(600, Progress(), print)
    monkeypatch.setattr(time, "sleep", pauses.append)
    assert all(outage.pause("") for _ in range(20))
    assert pauses[:7] == sorted(pauses[:7]) and pauses[0] <= 0.1
    assert 4 <= min(pauses[7:]) < max(pauses[7:]) <= 8


def test_no_pause_passes_the_first_second_without_the_warning(monkeypatch):
    for _ in range(50):
        pauses, warnings = [], []
        clock = types.SimpleNamespace(monotonic=functools.partial(sum, pauses), sleep=pauses.append)
        monkeypatch.setattr(outages, "time", clock)
        outage = outages.Outage(600, Progress(), lambda _, text, warnings=warnings: warnings.append(text))
        while sum(pauses) < 3:
            outage.pause("")
            assert len(warnings) == (sum(pauses) >= 1)


@pytest.mark.parametrize("bad", [-1, float("nan"), "1", True])
def test_a_bad_outage_timeout_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match="outage_timeout must be"):
        DataLoader(range(4), on_error="replace", outage_timeout=bad)
