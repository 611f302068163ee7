"""A slow worker is waited for, a deadlocked one raises, and only `sample_timeout` kills."""

import contextlib
import ctypes
import functools
import logging
import multiprocessing
import os
import queue
import signal
import sys
import threading
import time

import psutil
import pytest
from torch.utils.data import DataLoader as Stock

from memsafe import DataLoader
from memsafe._core import stalls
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
from tests.oracle import assert_same, needs_fork, seed_all
from tests.scripts import eventually, start_script

STALL_SECONDS = 0.4
samples = functools.partial(Samples, 32)


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("MEMSAFE_STALL_SECONDS", str(STALL_SECONDS))


PATIENT = {"sample_timeout": 0.8}


def compute(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


def sleep_holding_the_gil(seconds):
    if sys.platform == "win32":
        ctypes.PyDLL("kernel32").Sleep(int(1000 * seconds))
    else:
        ctypes.PyDLL(None).usleep(int(1e6 * seconds))


def read_slowly(folder, wait):
    (folder / str(os.getpid())).touch()
    wait(5 * STALL_SECONDS)


@needs_fork
@pytest.mark.parametrize("wait", [time.sleep, compute, sleep_holding_the_gil])
def test_a_slow_sample_is_read_once_and_one_warning_has_the_index_the_stack_and_the_option(wait, tmp_path):
    faults = Faults({21: functools.partial(read_slowly, tmp_path, wait)})
    loader, [text] = assert_undisturbed(samples, faults, 4, True, num_workers=2)
    assert "index 21" in text and "in read_slowly\n" in text and "`sample_timeout`" in text
    assert len(list(tmp_path.iterdir())) == 1 and loader.stats().restarts == 0


@pytest.mark.parametrize("method", UNFORKED)
def test_without_fork_a_hang_is_shown_and_sample_timeout_heals_it_and_held_generators_go_on(method, tmp_path):
    faults = Faults({21: hang_holding_the_gil}, tmp_path)
    options = {"num_workers": 1, "worker_init_fn": reseed, "multiprocessing_context": method}
    _, [shown, healed] = assert_undisturbed(
        functools.partial(Augmented, Jitter), faults, 4, extra={"sample_timeout": 2}, **options
    )
    assert "index 21" in shown and "in hang_holding_the_gil\n" in shown and "index 21 took more than" in healed


@needs_fork
@pytest.mark.parametrize("index", [0, 31])
def test_sample_timeout_replaces_a_stopped_worker(index, tmp_path):
    _, texts = assert_undisturbed(samples, Faults({index: stop}, tmp_path), 4, num_workers=2, extra=PATIENT)
    assert f"index {index} took more than sample_timeout" in texts[-1]


@needs_fork
@pytest.mark.parametrize(("options", "extra"), [({"persistent_workers": True}, {}), ({}, {"fetch_concurrency": 4})])
def test_two_workers_may_hang_at_once(options, extra, tmp_path):
    faults = Faults({9: hang, 13: hang}, tmp_path)
    assert_undisturbed(samples, faults, 4, num_workers=2, epochs=2, extra=PATIENT | extra, **options)


@needs_fork
def test_a_hang_heals_though_a_probe_takes_longer_than_the_pause_between_probes(tmp_path, monkeypatch):
    status = psutil.Process.status
    monkeypatch.setattr(psutil.Process, "status", lambda process: time.sleep(0.1) or status(process))
    assert_undisturbed(samples, Faults({21: hang}, tmp_path), 4, num_workers=2, extra=PATIENT)


@needs_fork
def test_a_hang_heals_though_a_later_sample_of_its_batch_always_crashes(tmp_path):
    once, always = Faults({8: hang}, tmp_path), Faults({10: crash})
    dataset = samples(lambda index: (once(index), always(index)))
    loader = DataLoader(dataset, 4, num_workers=2, on_error="replace", **PATIENT)
    with said():
        assert len(list(loader)) == 8
    assert [each.index for each in loader.stats().bad_samples] == [10]


@needs_fork
def test_sample_timeout_heals_a_hang_in_collate_fn(tmp_path):
    def program(loader_class):
        faults = Faults({} if loader_class is Stock else {4: hang}, tmp_path)
        return loader_class(range(8), 2, num_workers=1, collate_fn=lambda rows: faults(rows[0]) or rows)

    with said():
        assert assert_same(program, sample_timeout=0.4)[0].stats().restarts == 1


@needs_fork
def test_auto_heals(tmp_path):
    def epoch(faults):
        seed_all()
        return [values.tolist() for _, values in DataLoader(samples(faults), 4, num_workers="auto", **PATIENT)]

    with said():
        assert epoch(Faults({21: hang}, tmp_path)) == epoch(Faults())


SUSPENDED = """
    import time, memsafe

    class Slow:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            if index == 1:
                print("reading", flush=True)
                for _ in range(20):
                    time.sleep(0.02)
            return index

    loader = memsafe.DataLoader(Slow(), None, num_workers=1, sample_timeout=2, multiprocessing_context="fork")
    print(list(loader), loader.stats().restarts)
"""


@needs_fork
def test_time_during_which_the_job_was_suspended_is_charged_to_no_sample(tmp_path):
    with start_script(tmp_path, SUSPENDED, start_new_session=True) as job:
        assert job.stdout.readline() == "reading\n"
        time.sleep(0.2)
        os.killpg(job.pid, signal.SIGSTOP)
        time.sleep(2.5)
        os.killpg(job.pid, signal.SIGCONT)
        assert job.communicate(timeout=60)[0] == "[0, 1, 2] 0\n"


@needs_fork
def test_a_dropped_iterator_gives_its_worker_as_long_as_stock_does_to_finish_a_sample(tmp_path):
    def write(index):
        if index == 1:
            (tmp_path / "begun").touch()
            time.sleep(3.5)
            (tmp_path / "whole").touch()

    with said():
        for _ in DataLoader(samples(write), num_workers=1):
            assert eventually((tmp_path / "begun").exists)
            break
    assert (tmp_path / "whole").exists()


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


@contextlib.contextmanager
def held_by_another_thread(lock):
    held, done = threading.Event(), threading.Event()

    def hold():
        with lock:
            held.set()
            done.wait()

    (thread := threading.Thread(target=hold)).start()
    held.wait()
    yield
    done.set()
    thread.join()


@needs_linux
@pytest.mark.parametrize(
    "options",
    [{}, {"worker_init_fn": logs}, {"sample_timeout": 100, "on_error": "replace"}],
    ids=["sample", "worker_init_fn", "sample_timeout"],
)
def test_a_lock_that_was_held_at_the_fork_raises_with_its_line_whatever_the_stall_time(options, monkeypatch):
    monkeypatch.setenv("MEMSAFE_STALL_SECONDS", "1000")
    with held_by_another_thread(HANDLER.lock):
        batches = iter(DataLoader(Rows(8, logs), None, num_workers=2, **options))
    with (
        said(),
        pytest.raises(RuntimeError, match=r'(?s)deadlocked.*with HANDLER.lock:.*multiprocessing_context="spawn"'),
    ):
        list(batches)


@needs_linux
def test_a_loop_that_stops_before_a_deadlocked_batch_never_meets_it(monkeypatch):
    monkeypatch.setattr(stalls, "_DEADLOCK_SECONDS", 0.1)
    faults = Faults({0: lambda: time.sleep(1), 1: threading.Event().wait})
    batches = iter(DataLoader(samples(faults), None, num_workers=2))
    with said():
        assert next(batches)[0] == 0
        with pytest.raises(RuntimeError, match="deadlocked, at index 1"):
            next(batches)


def wait_for_a_thread():
    threading.Timer(1, (done := threading.Event()).set).start()
    done.wait()


def wait_for_an_alarm():
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 1)
    with contextlib.suppress(KeyboardInterrupt):
        threading.Event().wait()


def take_turns_with_a_thread():
    there, back, deadline = queue.SimpleQueue(), queue.SimpleQueue(), time.monotonic() + 1
    threading.Thread(target=lambda: [back.put(item) for item in iter(there.get, None)]).start()
    while time.monotonic() < deadline:
        there.put(1), back.get()
    there.put(None)


@needs_linux
@pytest.mark.parametrize("how", [wait_for_a_thread, wait_for_an_alarm, take_turns_with_a_thread, "shared lock"])
def test_a_wait_that_can_end_is_no_deadlock(how, monkeypatch):
    monkeypatch.setattr(stalls, "_DEADLOCK_SECONDS", 0.2)
    if how == "shared lock":
        how = (lock := multiprocessing.Semaphore(0)).acquire
        threading.Timer(1, lock.release).start()
    with said():
        assert len(list(DataLoader(samples(Faults({1: how})), 8, num_workers=1))) == 4
