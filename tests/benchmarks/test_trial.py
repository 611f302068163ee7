import multiprocessing
import os
import sys

import psutil
import pytest
import torch

from benchmarks import tree
from benchmarks.trial import Result, Trial, median, run
from memsafe._base.text import MIB
from memsafe._system.segments import _new_descriptor

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and fork")


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_run_gives_every_figure():
    result = run(Trial("tests.benchmarks.factories:stream"))
    assert (result.status, result.samples, result.batch_size) == ("ok", 14, 3)
    assert result.samples_per_second == 14 / result.seconds
    assert 0 < result.first_batch_seconds <= result.seconds
    assert result.cpu_seconds >= 0
    assert result.peak_bytes >= result.baseline_bytes > MIB


def test_a_run_past_its_time_limit_is_a_result():
    assert run(Trial("slow"), timeout_seconds=0.05) == Result("timeout", "not finished after 0.05 s")


def test_a_run_that_hangs_is_cut_off():
    assert run(Trial("slow", scale=100), cut_off_seconds=0.05).status == "cut_off"


@linux_only
def test_a_killed_run_names_the_signal_and_leaves_no_orphan(tmp_path, monkeypatch):
    monkeypatch.setenv("PID_FILE", str(tmp_path / "pid"))
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    result = run(Trial("tests.benchmarks.factories:OrphansWorker", options=options))
    assert result.status == "failed"
    assert "SIGKILL" in result.error
    assert is_gone(int((tmp_path / "pid").read_text()))


def test_the_median_is_per_figure_and_one_failure_fails_it():
    runs = [Result("ok", seconds=seconds, cpu_seconds=cpu) for seconds, cpu in ((1, 5), (9, 4), (2, 3))]
    assert median(runs) == Result("ok", seconds=2, cpu_seconds=4)
    assert median([*runs, Result("timeout")]).status == "timeout"


@linux_only
def test_shared_memory_that_nobody_maps_is_counted():
    before_bytes = tree.memory_bytes(os.getpid())
    with open(_new_descriptor("batch"), "wb") as file:
        os.posix_fallocate(file.fileno(), 0, 128 * MIB)
        assert tree.memory_bytes(os.getpid()) - before_bytes == pytest.approx(128 * MIB, rel=0.2)


@linux_only
def test_pages_that_a_child_shares_are_counted_once():
    def hold():
        shared.numpy().max()
        touched.set()
        done.wait(60)

    context = multiprocessing.get_context("fork")
    touched, done = context.Event(), context.Event()
    before_bytes = tree.memory_bytes(os.getpid())
    shared = torch.ones(128 * MIB, dtype=torch.uint8).share_memory_()
    inherited = b"x" * (128 * MIB)
    child = context.Process(target=hold)
    child.start()
    try:
        assert touched.wait(60)
        expected_bytes = shared.numel() + len(inherited)
        assert tree.memory_bytes(os.getpid()) - before_bytes == pytest.approx(expected_bytes, rel=0.2)
    finally:
        done.set()
        child.join()


@linux_only
def test_a_killed_run_leaves_no_shared_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("NAME_FILE", str(tmp_path / "name"))
    assert run(Trial("tests.benchmarks.factories:DiesHoldingMemory")).status == "failed"
    assert (tmp_path / "name").read_text() not in os.listdir("/dev/shm")
