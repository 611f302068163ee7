import os
import sys
from types import SimpleNamespace

import pytest
import torch

from memsafe import Monitor
from memsafe._base.text import GIB, MIB
from memsafe._tools.monitor import views
from memsafe._tools.monitor.samples import Allocator
from memsafe._tools.monitor.session import Session, Settings
from memsafe._tools.monitor.subjects import OtherProcess
from tests.gpus import needs_gpu
from tests.scripts import eventually, run_script
from tests.system.nvml_driver import ERRORS, NOT_SUPPORTED, install_driver


class Cuda:
    """`torch.cuda` in a program that uses only `cuda:1`, which is NVML's third device. Each event takes 7 ms."""

    def __init__(self):
        self.initialized, self.capturing, self.caught_up, self.failed = True, False, True, False
        self.event_devices, self.waits = [], 0

    def is_initialized(self):
        return self.initialized

    def device_count(self):
        assert self.initialized
        return 2

    def current_device(self):
        assert self.initialized
        return 0

    def get_device_properties(self, index):
        return SimpleNamespace(total_memory=16 * GIB, uuid=("aa11", "bb33")[index])

    def memory_reserved(self, index):
        return self.memory_stats(index)["reserved_bytes.all.current"]

    def memory_stats(self, index):
        sizes = {"allocated": 3, "active": 4, "inactive_split": 1, "reserved": 7}
        figures = {f"{name}_bytes.all.current": size * GIB for name, size in sizes.items()}
        figures |= {"allocated_bytes.all.peak": 6 * GIB, "reserved_bytes.all.peak": 8 * GIB}
        figures |= {"num_ooms": 2, "num_alloc_retries": 5}
        return figures if index == 1 else dict.fromkeys(figures, 0)

    def is_current_stream_capturing(self):
        return self.capturing

    def current_stream(self, index):
        return SimpleNamespace(record_event=lambda event: self.event_devices.append(index) or event)

    def Event(self, enable_timing):
        def synchronize():
            self.waits += 1
            if self.failed:
                raise RuntimeError("CUDA error: device-side assert triggered")

        return SimpleNamespace(query=lambda: self.caught_up, synchronize=synchronize, elapsed_time=lambda end: 7.0)


@pytest.fixture
def driver(monkeypatch):
    driver = install_driver(monkeypatch)
    yield driver
    assert driver.users == 0


@pytest.fixture
def cuda(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.cuda", Cuda())
    return sys.modules["torch.cuda"]


def test_stand_in_has_only_what_torch_has():
    assert all(hasattr(torch.cuda, name) for name in vars(Cuda) if not name.startswith("_"))


def test_allocator_is_read_and_only_its_gpu_is_judged(driver, cuda):
    driver.busy_percent = {0: 0, 1: 0, 2: 93}
    with Monitor(interval_seconds=0.05, alarm_percent=100) as monitor:
        assert eventually(lambda: monitor.report.verdict != "unknown")
    assert monitor.latest.allocators == (
        Allocator(
            index=1,
            total_bytes=16 * GIB,
            allocated_bytes=3 * GIB,
            reserved_bytes=7 * GIB,
            peak_bytes=6 * GIB,
            inactive_split_bytes=GIB,
            releasable_bytes=2 * GIB,
            ooms=2,
            retries=5,
        ),
    )
    assert (monitor.report.verdict, monitor.report.gpu_busy_percent) == ("compute_bound", pytest.approx(93))
    assert "2 OOMs, 5 retries; empty_cache() would give back 2 GiB" in str(monitor)


def test_cuda_is_not_touched_before_the_program_initialises_it(driver, cuda):
    cuda.initialized = False
    with Monitor(alarm_percent=100) as monitor, monitor.section("step"):
        pass
    assert (monitor.latest.allocators, monitor.report.gpu_busy_percent, cuda.event_devices) == ((), None, [])


def test_unsupported_columns_and_a_lost_gpu_show_dashes(driver):
    driver.broken = {"GetPowerUsage": NOT_SUPPORTED, "GetFieldValues": NOT_SUPPORTED}
    with Monitor(alarm_percent=100) as monitor:
        assert "pwr -, gtemp 61C, mtemp -, sm 40%, mem 7%, enc 3%, dec 5%, mclk 9501MHz, pclk 1710MHz" in str(monitor)
        heading, line = views.heading(monitor.latest), views.lines(monitor.latest)[2]
        assert heading.endswith("gpu   pwr gtemp mtemp    sm   mem   enc   dec  mclk  pclk      used")
        assert line.endswith("  2     -    61     -    40     7     3     5  9501  1710  3.71 GiB")
        driver.broken = dict.fromkeys(vars(type(driver)).keys() - {"Shutdown"}, ERRORS["GPU is lost"])
    assert "sm -, mem -, enc -, dec -, mclk -, pclk -, - used of -" in str(monitor)


def test_from_outside_a_gpu_is_in_use_if_the_tree_has_a_context_on_it(driver):
    driver.pids = {0: [1], 1: [1, os.getpid()]}
    for pid, in_use in ((os.getpid(), [False, True, False]), (None, [True, True, False])):
        subject = OtherProcess(pid)
        subject.visible_devices = None
        session = Session(subject, Settings(interval_seconds=1, alarm_percent=80, log_path=None), pytest.fail)
        session.close()
        assert [gpu.in_use for gpu in session.latest.gpus] == in_use


def test_sections_use_events_on_the_used_device_and_wait_only_at_the_end(cuda):
    with Monitor(alarm_percent=100) as monitor:
        for cuda.caught_up, cuda.capturing in ((True, False), (True, True), (False, False), (False, False)):
            with monitor.section("step"):
                pass
        assert cuda.waits == 0
    (section,) = monitor.report.sections
    assert (section.calls, section.cuda_seconds, cuda.event_devices) == (4, pytest.approx(0.021), [1] * 6)
    assert "by CUDA events" in str(monitor)


def test_cuda_error_in_an_event_does_not_hide_the_loops_own(cuda):
    cuda.caught_up, cuda.failed = False, True
    with pytest.raises(KeyError), Monitor(alarm_percent=100) as monitor, monitor.section("step"):
        raise KeyError
    assert monitor.report.sections[0].cuda_seconds is None


@needs_gpu
def test_real_gpu_is_read_and_timed_without_being_initialised_to_look(tmp_path):
    source = """
        import memsafe, torch

        with memsafe.Monitor() as monitor, monitor.section("look"):
            pass
        assert not torch.cuda.is_initialized()
        with memsafe.Monitor() as monitor:
            weights, spare = torch.randn(2048, 2048, device="cuda"), torch.empty(1 << 26, device="cuda")
            with monitor.section("step"):
                weights @ weights
            del spare
        (allocator,) = monitor.latest.allocators
        assert allocator.allocated_bytes == torch.cuda.memory_allocated()
        assert monitor.report.sections[0].cuda_seconds > 0
        torch.cuda.empty_cache()
        print(allocator.releasable_bytes, allocator.reserved_bytes - torch.cuda.memory_reserved())
    """
    promised_bytes, given_bytes = map(int, run_script(tmp_path, source)[0].split())
    assert given_bytes >= 256 * MIB
    assert promised_bytes == pytest.approx(given_bytes, abs=32 * MIB)
