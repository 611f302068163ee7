"""A read that never returns costs a wait, and not the run."""

import functools
import logging
import os
import re
import threading
import time

import psutil
import pytest
from torch.utils.data import DataLoader as Stock

from memsafe import DataLoader
from tests.datasets import Rows
from tests.inspection.test_what_datasets_hold import Augmented, Jitter, reseed
from tests.mishaps import (
    UNFORKED,
    Batches,
    Faults,
    Samples,
    assert_undisturbed,
    crash,
    hang,
    hang_holding_the_gil,
    needs_linux,
    said,
    stop,
)
from tests.oracle import needs_fork, seed_all
from tests.scripts import run_script

STALL_SECONDS = 0.4
samples = functools.partial(Samples, 32)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("MEMSAFE_STALL_SECONDS", str(STALL_SECONDS))


@needs_fork
@pytest.mark.parametrize("fault", [hang, hang_holding_the_gil])
def test_a_backup_makes_the_batch_and_one_warning_has_the_index_and_the_stack(fault, tmp_path):
    loader, [text] = assert_undisturbed(samples, Faults({21: fault}, tmp_path), 4, True, num_workers=2)
    assert "index 21" in text and f"in {fault.__name__}\n" in text and "backup" in text
    assert loader.stats().restarts >= 1


@pytest.mark.parametrize("method", UNFORKED)
def test_without_fork_a_hang_is_shown_and_heals_and_held_generators_go_on(method, tmp_path):
    faults = Faults({21: hang_holding_the_gil}, tmp_path)
    options = {"num_workers": 1, "worker_init_fn": reseed, "multiprocessing_context": method}
    _, [text] = assert_undisturbed(functools.partial(Augmented, Jitter), faults, 4, **options)
    assert "index 21" in text and "in hang_holding_the_gil\n" in text


@needs_fork
@pytest.mark.parametrize("index", [0, 31])
def test_a_stopped_worker_is_replaced(index, tmp_path):
    _, [text] = assert_undisturbed(samples, Faults({index: stop}, tmp_path), 4, num_workers=2)
    assert f"index {index}" in text


@needs_fork
@pytest.mark.parametrize("options", [{"persistent_workers": True}, {"extra": {"fetch_concurrency": 4}}])
def test_two_workers_may_hang_at_once(options, tmp_path):
    faults = Faults({9: hang, 13: hang}, tmp_path)
    assert_undisturbed(samples, faults, 4, num_workers=2, epochs=2, **options)


@needs_fork
def test_a_backup_that_hangs_too_gets_another(tmp_path):
    assert_undisturbed(samples, Faults({8: hang, 9: hang}, tmp_path), 4, num_workers=1)


@needs_fork
def test_a_hang_heals_though_a_look_at_the_workers_takes_longer_than_the_pause_between_looks(tmp_path, monkeypatch):
    status = psutil.Process.status
    monkeypatch.setattr(psutil.Process, "status", lambda process: time.sleep(0.1) or status(process))
    assert_undisturbed(samples, Faults({21: hang}, tmp_path), 4, num_workers=2)


@needs_fork
def test_a_hang_heals_though_a_later_sample_of_its_batch_ends_every_backup(tmp_path):
    once, always = Faults({8: hang}, tmp_path), Faults({10: crash})
    loader = DataLoader(samples(lambda index: (once(index), always(index))), 4, num_workers=2, on_error="replace")
    with said():
        assert len(list(loader)) == 8
    assert [each.index for each in loader.stats().bad_samples] == [10]


@needs_fork
def test_auto_heals(tmp_path):
    def epoch(faults):
        seed_all()
        loader = DataLoader(samples(faults), 4, num_workers="auto", worker_init_fn=int)
        return [values.tolist() for _, values in loader]

    with said():
        assert epoch(Faults({21: hang}, tmp_path)) == epoch(Faults())


def note_reader(folder, wait):
    (folder / str(os.getpid())).touch()
    wait(4 * STALL_SECONDS)


def compute(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


@needs_fork
def test_a_slow_but_sound_sample_always_arrives(tmp_path):
    faults = Faults({21: functools.partial(note_reader, tmp_path, time.sleep)})
    loader, _ = assert_undisturbed(samples, faults, 4, num_workers=2)
    assert len(list(tmp_path.iterdir())) > 1 and loader.stats().restarts == 0


@needs_fork
@pytest.mark.parametrize(("wait", "exact"), [(compute, False), (time.sleep, True)])
def test_a_busy_worker_or_an_exact_loader_gets_only_the_warning(wait, exact, tmp_path):
    faults = Faults({21: functools.partial(note_reader, tmp_path, wait)})
    _, [text] = assert_undisturbed(samples, faults, 4, num_workers=2, extra={"exact": exact})
    assert "index 21" in text and "backup" not in text and len(list(tmp_path.iterdir())) == 1


@needs_fork
def test_timeout_is_stocks_error_with_the_index_and_the_stack(tmp_path):
    loader = DataLoader(samples(Faults({21: hang_holding_the_gil}, tmp_path)), 4, num_workers=2, timeout=1.5)
    with pytest.raises(RuntimeError, match=r"(?s)^DataLoader timed out after 1.5 s.*index 21.*in hang_holding_the_gil"):
        list(loader)


@needs_fork
@pytest.mark.parametrize("kind", [Samples, Batches])
def test_sample_timeout_alone_raises_with_the_index(kind, monkeypatch):
    monkeypatch.delenv("MEMSAFE_STALL_SECONDS")
    with said(), pytest.raises(RuntimeError, match=r"(?s)index 21 took more than sample_timeout.*in hang\n"):
        list(DataLoader(kind(32, Faults({21: hang})), 2, num_workers=2, sample_timeout=0.4))


@pytest.mark.parametrize("text", ["0", "-1", "soon", "nan"])
def test_a_bad_stall_time_is_refused(text, monkeypatch):
    monkeypatch.setenv("MEMSAFE_STALL_SECONDS", text)
    with pytest.raises(ValueError, match="MEMSAFE_STALL_SECONDS must be a positive number"):
        iter(DataLoader(range(4), num_workers=1))


class Unregistered(logging.StreamHandler):
    """Like a third party's handler: Python renews the locks of its own after a fork."""

    def createLock(self):
        self.lock = threading.RLock()


HANDLER = Unregistered()


def logs(index):
    with HANDLER.lock:
        return index


@needs_linux
def test_a_lock_that_another_thread_held_at_the_fork_moves_the_loader_to_spawn():
    held, done = threading.Event(), threading.Event()

    def hold():
        with HANDLER.lock:
            held.set()
            done.wait()

    threading.Thread(target=hold).start()
    held.wait()
    loader = DataLoader(Rows(8, logs), None, num_workers=1)
    with said() as texts:
        batches = iter(loader)
        done.set()
        assert list(batches) == list(Stock(range(8), None))
    assert "with HANDLER.lock" in texts[0] and "now spawns" in texts[-1]


UNGUARDED = """
    import threading, torch, memsafe
    print("started", flush=True)
    LOCK = threading.Lock()

    class Locks:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            with LOCK:
                return index + torch.rand(())

    def epochs(loader_class):
        torch.manual_seed(0)
        loader = loader_class(Locks(), 2, num_workers=1, persistent_workers=True, multiprocessing_context="fork")
        return torch.cat([*loader, *loader])

    expected = epochs(torch.utils.data.DataLoader)
    LOCK.acquire()
    print(torch.equal(epochs(memsafe.DataLoader), expected))
"""


@needs_linux
def test_the_move_to_spawn_never_runs_an_unguarded_script_again(tmp_path):
    output, errors = run_script(tmp_path, UNGUARDED)
    assert output == "started\nTrue\n" and "now spawns" in errors


@needs_linux
def test_a_deadlocked_dataset_that_cannot_be_spawned_raises_with_the_locks_line():
    class Locks(Rows):
        def __getitem__(self, index):
            with lock:
                return index

    lock, dataset = threading.Lock(), Locks(8, (row for row in ()))
    with lock, said(), pytest.raises(RuntimeError) as caught:
        list(DataLoader(dataset, num_workers=2))
    assert re.search(r"(?s)with lock:.*cannot be spawned.*dataset\.make.*Release that lock", str(caught.value))
