import copy
import itertools
import json
import mmap
import os
import pickle
import random
import sys
import threading
import time
import warnings
from dataclasses import replace

import pytest
import torch

import memsafe
from memsafe import MemsafeWarning, Monitor
from memsafe._base.text import GIB, MIB
from memsafe._system import Limit
from memsafe._system.trees import ProcessTree
from memsafe._tools.monitor import session, verdict
from tests.scripts import eventually, run_script
from tests.system.helpers import linux_only
from tests.tools.monitor.samples import report_of

LOADERS = {"stock": torch.utils.data.DataLoader, "memsafe": memsafe.DataLoader}
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def touched(size_bytes):
    """Fresh pages. The C heap may have freed ones at hand, which would hide the growth."""
    private = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    block = mmap.mmap(-1, size_bytes, **private)
    block[:: mmap.PAGESIZE] = b"x" * (size_bytes // mmap.PAGESIZE)
    return block


class Items(torch.utils.data.Dataset):
    def __init__(self, seconds=0.0, leak_bytes=0):
        self.seconds, self.leak_bytes, self.kept = seconds, leak_bytes, []

    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        if self.seconds:
            time.sleep(self.seconds)
        if self.leak_bytes:
            self.kept.append(touched(self.leak_bytes))
        return index


@pytest.fixture
def used_percent(monkeypatch):
    """Sets how full the machine seems, and waits until a monitor has seen it."""
    level = [10]
    monkeypatch.setattr(ProcessTree, "limits", lambda tree: (Limit("ram", 100 * GIB, (100 - level[0]) * GIB),))

    def change(monitor, percent):
        level[0] = percent
        assert eventually(lambda: monitor.latest.used_percent == percent)
        seen_at = monitor.latest.seconds
        assert eventually(lambda: monitor.latest.seconds > seen_at)

    return change


def watch(batches, step=lambda: None, seconds=0.8):
    """The machine may be full of other programs, so the alarm is put out of the way."""
    with Monitor(interval_seconds=0.03, alarm_percent=100) as monitor:
        batches = iter(batches)  # Kept, or the workers' shutdown would be watched too.
        for _ in batches:
            step()
            if monitor.latest.seconds > seconds:
                break
    return monitor.report


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=needs_fork)])
def test_slow_dataset_is_waiting_for_data(loader, workers, still_heap):
    context = {"multiprocessing_context": "fork"} if workers else {}
    report = watch(LOADERS[loader](Items(seconds=0.02), 2, num_workers=workers, **context))
    assert report.verdict == "waiting_for_data"
    assert report.waiting_percent > 70
    assert max(sum(process.worker for process in sample.processes) for sample in report.samples) >= workers


@pytest.mark.parametrize("loader", LOADERS)
def test_heavy_step_is_compute_bound(loader, still_heap):
    weights = torch.randn(300, 300)
    report = watch(LOADERS[loader](Items(), 2), lambda: [(weights @ weights).sum() for _ in range(60)], seconds=1)
    assert report.verdict == "compute_bound"


def paced(make, number):
    """A step for each sample, judged as if they had come a second apart, so that a stall cannot bend the curve."""
    with Monitor(interval_seconds=0.01, alarm_percent=100) as monitor:
        samples = [monitor.latest]
        for step in range(number):
            make(step)
            for _ in range(2):  # The first sample may have been begun before the step.
                seen = monitor.latest
                assert eventually(lambda: monitor.latest is not seen)  # noqa: B023
            samples.append(monitor.latest)
    return report_of(lambda position: replace(samples[position], seconds=position), len(samples) - 1)


@linux_only
def test_real_leak_is_leaking(still_heap):
    kept = []
    report = paced(lambda step: kept.append(touched(3 * MIB)), 50)
    assert report.verdict == "leaking"
    assert "loss.item()" in report.findings[0].fix


@linux_only
def test_real_leak_in_a_worker_is_placed_there(still_heap):
    batches = iter(LOADERS["stock"](Items(leak_bytes=3 * MIB), num_workers=1, multiprocessing_context="fork"))
    report = paced(lambda step: next(batches), 50)
    assert report.verdict == "leaking"
    assert "SharedList" in report.findings[0].fix


@linux_only
@pytest.mark.parametrize("shape", ["start-up", "sawtooth"])
def test_real_growth_that_does_not_last_is_not_leaking(shape, still_heap):
    kept = []

    def step(number):
        if shape == "start-up" and number >= 12:
            return
        if number % 12 == 0:
            kept.clear()
        kept.append(touched(10 * MIB))

    report = paced(step, 40)
    assert report.peak_bytes - report.samples[0].memory_bytes > 80 * MIB
    assert report.verdict != "leaking"


@linux_only
def test_real_rlimit_sets_off_the_alarm_with_the_time_left_and_needs_no_torch(tmp_path):
    source = """
        import json, mmap, resource, sys, time
        import memsafe

        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        alarms, kept = [], []
        with memsafe.Monitor(interval_seconds=0.02, on_alarm=alarms.append) as monitor:
            while not alarms:
                kept.append(mmap.mmap(-1, 20 << 20))
                seen = monitor.latest
                while monitor.latest is seen:
                    time.sleep(0.005)
        (alarm,) = alarms
        facts = alarm.binding.name, alarm.used_percent, alarm.seconds_left / alarm.seconds, monitor.report.verdict
        print(json.dumps([*facts, monitor.report.findings[0].fix, "torch" in sys.modules]))
    """
    name, percent, time_left_share, verdict, fix, has_torch = json.loads(run_script(tmp_path, source)[0])
    assert (name, verdict, has_torch) == ("address_space", "near_limit", False)
    assert 80 <= percent < 90
    assert 0.02 < time_left_share < 2
    assert "ulimit" in fix


def test_alarm_sounds_once_for_each_crossing(used_percent):
    alarms = []
    with Monitor(interval_seconds=0.01, alarm_percent=60, on_alarm=alarms.append) as monitor:
        for percent in (59, 61, 70, 59, 62, 30, 65):
            used_percent(monitor, percent)
    assert [alarm.used_percent for alarm in alarms] == [61, 65]


def test_alarm_without_a_callback_is_a_warning_at_the_users_line(used_percent):
    with pytest.warns(MemsafeWarning, match="85% used") as caught, Monitor(interval_seconds=0.01) as monitor:
        used_percent(monitor, 85)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("error", [ValueError("boom"), SystemExit("boom")])
def test_failing_callback_stops_neither_the_loop_nor_the_monitor(used_percent, caplog, error):
    def fail(sample):
        raise error

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with Monitor(interval_seconds=0.01, on_alarm=fail) as monitor:
            used_percent(monitor, 90)
            used_percent(monitor, 20)
    assert "boom" in caplog.text


def test_callback_may_read_the_report_and_stop_the_monitor(used_percent):
    verdicts = []
    monitor = Monitor(alarm_percent=5, on_alarm=lambda _: (verdicts.append(monitor.report.verdict), monitor.stop()))
    with monitor:
        assert eventually(lambda: verdicts)
    assert (verdicts, monitor.report.finished) == (["near_limit"], True)


@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt(), StopIteration()])
def test_loops_exception_passes_through_untouched(error):
    threads = threading.enumerate()
    with pytest.raises(type(error)) as caught, Monitor(alarm_percent=100) as monitor, monitor.section("step"):
        raise error
    assert caught.value is error
    assert monitor.report.sections[0].calls == 1
    assert set(threading.enumerate()) <= set(threads)


def test_process_that_cannot_read_itself_still_watches_the_machine(used_percent, monkeypatch):
    monkeypatch.setattr(ProcessTree, "read", lambda tree: ())
    with Monitor(interval_seconds=0.01) as monitor:
        used_percent(monitor, 20)
    assert (monitor.report.peak_bytes, monitor.report.peak_used_percent) == (None, 20)


def test_failing_reading_is_told_once_and_outlived(used_percent, monkeypatch):
    failures, commit = itertools.count(), session.host.commit
    with pytest.warns(MemsafeWarning, match="missed a reading") as caught, Monitor(interval_seconds=0.01) as monitor:
        monkeypatch.setattr(session.host, "commit", lambda: commit() if next(failures) > 2 else 1 / 0)
        used_percent(monitor, 20)
    assert len(caught) == 1


def test_without_room_for_a_thread_the_start_and_the_end_are_sampled(used_percent, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.warns(MemsafeWarning, match="no room for a thread"), Monitor() as monitor:
        pass
    assert (len(monitor.report.samples), monitor.report.finished) == (2, True)


@needs_fork
def test_forked_children_leave_the_log_and_the_monitor_alone(tmp_path):
    with Monitor(interval_seconds=0.01, alarm_percent=100, log=tmp_path / "log") as monitor:
        for _ in range(10):
            with monitor.section("parent"):
                if not (pid := os.fork()):
                    try:
                        with monitor.section("child"):
                            monitor.stop()
                        os._exit(0 if str(monitor) else 1)
                    finally:
                        os._exit(1)
            assert os.waitpid(pid, 0)[1] == 0
    kinds = [json.loads(line)["type"] for line in (tmp_path / "log").read_text().splitlines()]
    assert kinds == ["header", *["sample"] * len(monitor.report.samples), "report"]
    assert Monitor.read(tmp_path / "log") == monitor.report


def test_sections_are_counted_and_nest():
    with Monitor(alarm_percent=100) as monitor:
        for _ in range(3):
            with monitor.section("outer"), monitor.section("inner"):
                time.sleep(0.01)
    with monitor.section("too late"):
        pass
    inner, outer = monitor.report.sections
    assert (inner.name, inner.calls, inner.cuda_seconds, outer.name) == ("inner", 3, None, "outer")
    assert 0.02 < inner.seconds <= outer.seconds


def test_endless_section_names_do_not_pile_up():
    with Monitor(alarm_percent=100) as monitor:
        for number in range(500):
            with monitor.section(f"step {number}"):
                pass
    assert [(section.name, section.calls) for section in monitor.report.sections[100:]] == [("(others)", 400)]


def test_prints_as_a_table_in_which_names_stay_text():
    monitor = Monitor(alarm_percent=100)
    assert "not started" in str(monitor)
    with monitor, monitor.section("<b>\x1b[2J"):
        assert "binding limit" in str(monitor.latest)
    assert str(monitor).startswith("verdict")
    assert "section <b>?[2J" in str(monitor)
    assert "section &lt;b&gt;" in monitor._repr_html_()
    assert "color" not in monitor._repr_html_()


def test_long_section_name_is_shortened_only_in_the_table():
    name = f"first{'-' * 300}last"
    with Monitor(alarm_percent=100) as monitor, monitor.section(name):
        pass
    label = str(monitor).splitlines()[-1].split()[1]
    assert (len(label), label[:5], label[-4:], monitor.report.sections[0].name) == (48, "first", "last", name)


def test_monitor_can_be_copied_and_used_again_but_not_twice_at_once():
    monitor = Monitor(alarm_percent=100)
    with pytest.raises(RuntimeError, match="has not started"):
        _ = monitor.report
    for name in ("first", "second"):
        with monitor, monitor.section(name):
            assert "not started" in str(pickle.loads(pickle.dumps(copy.deepcopy(monitor))))
            with pytest.raises(RuntimeError, match="already running"):
                monitor.start()
        assert [section.name for section in monitor.report.sections] == [name]


def test_programs_random_numbers_and_switch_interval_are_left_alone():
    before = random.getstate(), sys.getswitchinterval()
    with Monitor(alarm_percent=100) as monitor:
        assert eventually(lambda: len(monitor.report.samples) > 1)
    assert (random.getstate(), sys.getswitchinterval()) == before


@pytest.mark.parametrize(
    "arguments",
    [
        {"interval_seconds": 0},
        {"interval_seconds": float("nan")},
        {"interval_seconds": "1"},
        {"alarm_percent": 0.8},
        {"alarm_percent": 101},
        {"alarm_percent": True},
        {"on_alarm": "print"},
        {"log": 1},
    ],
    ids=str,
)
def test_bad_argument_is_named(arguments):
    with pytest.raises((TypeError, ValueError), match=next(iter(arguments))):
        Monitor(**arguments)


def test_a_flat_program_is_not_blamed_for_a_limit_that_others_fill(monkeypatch, still_heap):
    headroom_bytes = itertools.count(900 * GIB, -GIB)
    monkeypatch.setattr(ProcessTree, "limits", lambda tree: (Limit("ram", 1000 * GIB, next(headroom_bytes)),))
    with Monitor(interval_seconds=0.01) as monitor:
        assert eventually(lambda: len(monitor.report.samples) > 10)
    assert monitor.latest.own_growth_bytes_per_second == 0 < monitor.latest.seconds_left
    assert "the program is not growing, but other use of the limit adds" in str(monitor)


@linux_only
def test_more_workers_are_not_advised_when_every_core_is_busy(monkeypatch, still_heap):
    class Costly(Items):
        def __getitem__(self, index):
            return sum(range(500_000))

    monkeypatch.setattr(verdict, "_WORKING_PERCENT", 1)  # Other programs may be taking most of the core.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    try:
        report = watch(memsafe.DataLoader(Costly(), 2, num_workers=1, multiprocessing_context="fork"))
    finally:
        os.sched_setaffinity(0, cores)
    assert report.verdict == "waiting_for_data"
    assert report.findings[0].fix.startswith("More workers will not help")
