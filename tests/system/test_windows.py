"""The logic runs on any OS against a stand-in for kernel32. The last tests make the real calls."""

import ctypes
import mmap
import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from memsafe._base.text import GIB, MIB
from memsafe._system import Limit, ProcessUsage, win32, windows
from memsafe._system.limits import Space, with_growth
from memsafe._system.page_files import PageFiles
from memsafe._system.segments import Segment
from memsafe._system.windows import Windows

RAM = Limit("ram", 8000 * MIB, 5000 * MIB)
SYSTEM_COMMIT = Limit("commit", 9000 * MIB, 1000 * MIB)
# Each structure's size, and where the fields that are read lie in it.
LAYOUTS = [
    (win32.MemoryStatus, 64, {"ullTotalPhys": 8, "ullAvailPhys": 16, "ullTotalPageFile": 24, "ullAvailPageFile": 32}),
    (
        win32.Performance,
        104,
        {"CommitTotal": 8, "CommitLimit": 16, "PhysicalTotal": 32, "PhysicalAvailable": 40, "PageSize": 80},
    ),
    (
        win32.ProcessMemory,
        96,
        {"PageFaultCount": 4, "PeakWorkingSetSize": 8, "WorkingSetSize": 16, "PagefileUsage": 56}
        | {"PeakPagefileUsage": 64, "PrivateUsage": 72, "PrivateWorkingSetSize": 80},
    ),
    (win32.PageFile, 32, {"TotalSize": 8, "TotalInUse": 16}),
    (
        win32.JobLimits,
        144,
        {"LimitFlags": 16, "ActiveProcessLimit": 40, "ProcessMemoryLimit": 112, "JobMemoryLimit": 120},
    ),
    (win32.JobMemory, 16, {"JobMemory": 0}),
    (win32.JobProcesses, 8 + 8 * 1024, {"NumberOfProcessIdsInList": 4, "ProcessIdList": 8}),
    (win32.JobCpuRate, 8, {"ControlFlags": 0, "CpuRate": 4}),
]


def fill(pointer, source):
    if source is not None:
        ctypes.memmove(pointer, ctypes.byref(source), ctypes.sizeof(source))
    return source is not None


class Kernel32:
    def __init__(self):
        self.status = win32.MemoryStatus(64, 0, 8000 * MIB, 5000 * MIB, 9000 * MIB, 1000 * MIB)
        self.performance = win32.Performance(0, 8000, 9000, 0, 8000, 5000, PageSize=MIB)
        self.job = []
        self.commit_mib = {os.getpid(): 100, 1: 250}
        self.working_set_mib, self.private_mib, self.most_counter_bytes = 120, 80, 96
        self.exited = set()
        self.handles = []
        self.page_files = None

    def GlobalMemoryStatusEx(self, pointer):
        return fill(pointer, self.status)

    def K32GetPerformanceInfo(self, pointer, size):
        return fill(pointer, self.performance)

    def QueryInformationJobObject(self, job, information_class, pointer, size, returned):
        return fill(pointer, next((fact for fact in self.job if fact.information_class == information_class), None))

    def OpenProcess(self, access, inherit, pid):
        if pid not in self.commit_mib:
            return None
        self.handles.append(pid)
        return pid

    def WaitForSingleObject(self, handle, timeout_ms):
        return 0 if handle.value in self.exited else 0x102

    def K32GetProcessMemoryInfo(self, handle, pointer, size):
        counters = win32.ProcessMemory(
            PagefileUsage=self.commit_mib[handle.value] * MIB,
            WorkingSetSize=self.working_set_mib * MIB,
            PrivateWorkingSetSize=self.private_mib * MIB,
        )
        return size <= self.most_counter_bytes and ctypes.memmove(pointer, ctypes.byref(counters), size)

    def CloseHandle(self, handle):
        self.handles.remove(handle.value)

    def K32EnumPageFilesW(self, callback, context):
        return self.page_files is not None and all(callback(None, ctypes.pointer(f), None) for f in self.page_files)


@pytest.fixture
def kernel32(monkeypatch):
    kernel32 = Kernel32()
    monkeypatch.setattr(win32, "_kernel32", lambda: kernel32)
    yield kernel32
    assert kernel32.handles == []


@pytest.mark.skipif(sys.maxsize < 1 << 32, reason="sizes are those of 64-bit Windows")
@pytest.mark.parametrize(("structure", "size_bytes", "offsets"), LAYOUTS, ids=[row[0].__name__ for row in LAYOUTS])
def test_a_structure_is_laid_out_as_microsoft_documents_it(structure, size_bytes, offsets):
    assert ctypes.sizeof(structure) == size_bytes
    assert {name: getattr(structure, name).offset for name in offsets} == offsets


def test_job_facts_are_asked_for_by_their_documented_numbers():
    structures = (win32.JobProcesses, win32.JobLimits, win32.JobCpuRate, win32.JobMemory)
    assert [structure.information_class for structure in structures] == [3, 9, 15, 28]


def test_commit_always_applies(kernel32):
    assert Windows().memory_limits() == (RAM, SYSTEM_COMMIT)


def test_job_figures_count_only_with_their_flags(kernel32):
    kernel32.job = [win32.JobLimits(LimitFlags=0x2000, JobMemoryLimit=MIB, ActiveProcessLimit=3)]
    assert (Windows().memory_limits(), Windows().process_limit()) == ((RAM, SYSTEM_COMMIT), None)
    kernel32.job[0].LimitFlags |= 0x8
    assert Windows().process_limit() == 3


def test_job_limits_are_told_apart_from_the_system_commit_limit(kernel32):
    kernel32.status.ullTotalPageFile, kernel32.status.ullAvailPageFile = 400 * MIB, 300 * MIB
    kernel32.job = [
        win32.JobLimits(LimitFlags=0x300, JobMemoryLimit=600 * MIB, ProcessMemoryLimit=400 * MIB),
        win32.JobMemory(JobMemory=450 * MIB, PeakJobMemoryUsed=590 * MIB),
    ]
    whole, each = Limit("job", 600 * MIB, 150 * MIB), Limit("job", 400 * MIB, 300 * MIB, per_process=True)
    assert Windows().memory_limits() == (RAM, SYSTEM_COMMIT, whole, each)


def test_job_usage_falls_back_to_the_sum_of_its_processes(kernel32):
    kernel32.job = [win32.JobLimits(LimitFlags=0x200, JobMemoryLimit=600 * MIB)]
    assert Windows().memory_limits()[-1].headroom_bytes == 500 * MIB
    kernel32.job.append(win32.JobProcesses(3, 3, (os.getpid(), 1, 2)))
    assert Windows().memory_limits()[-1].headroom_bytes == 250 * MIB


def test_failed_calls_raise_nothing(kernel32):
    kernel32.status = None
    assert Windows().memory_limits() == (RAM,)
    kernel32.performance = None
    assert [limit.name for limit in Windows().memory_limits()] == ["ram"]
    assert Windows().commit() == Windows().swap() == Space()
    assert Windows().swap_growth_bytes() == 0


@pytest.mark.parametrize("older", [{"private_mib": 0}, {"most_counter_bytes": 80}], ids=["left empty", "refused"])
def test_without_a_private_working_set_the_lesser_figure_stands_for_it(kernel32, older):
    vars(kernel32).update(older)
    assert Windows().process_usage(1) == ProcessUsage(120 * MIB, 250 * MIB)
    assert Windows().process_usage(os.getpid()) == ProcessUsage(100 * MIB, 100 * MIB)


@pytest.mark.parametrize(("resident", "commit", "freed"), [(700, 1700, 300), (1000, 500, 0), (100, 2000, 0)])
def test_only_memory_that_was_touched_and_then_freed_is_working_memory(resident, commit, freed):
    peaks = {"PeakWorkingSetSize": 1000, "PeakPagefileUsage": 2000}
    assert win32.ProcessMemory(WorkingSetSize=resident, PagefileUsage=commit, **peaks).bytes_below_peak() == freed


def test_usage_is_the_private_working_set_and_commit_until_the_process_exits(kernel32):
    assert Windows().process_usage(1) == ProcessUsage(80 * MIB, 250 * MIB)
    kernel32.exited.add(1)
    assert Windows().process_usage(1) is None
    assert Windows().process_usage(2) is None


def test_swap_is_the_sum_of_the_page_files(kernel32):
    kernel32.page_files = [win32.PageFile(TotalSize=100, TotalInUse=30), win32.PageFile(TotalSize=50, TotalInUse=5)]
    assert Windows().swap() == Space(150 * mmap.PAGESIZE, 115 * mmap.PAGESIZE)


def test_the_page_files_growth_raises_the_commit_limit_and_no_other(kernel32, monkeypatch):
    monkeypatch.setattr(windows, "page_files", lambda ram_bytes: PageFiles(True, 0, 3 * ram_bytes, 500 * GIB))
    kernel32.page_files = [win32.PageFile(TotalSize=1000 * MIB // mmap.PAGESIZE)]
    kernel32.job = [win32.JobLimits(LimitFlags=0x200, JobMemoryLimit=600 * MIB)]
    ram, commit, job = with_growth(Windows().memory_limits(), Windows().swap_growth_bytes())
    assert (ram, job) == (RAM, Limit("job", 600 * MIB, 500 * MIB))
    assert (commit.total_bytes, commit.headroom_bytes) == (32_000 * MIB, 24_000 * MIB)
    assert commit.present_headroom_bytes == SYSTEM_COMMIT.headroom_bytes


@pytest.mark.parametrize(
    ("flags", "rate", "cpus"),
    [(0x0, 2500, 8), (0x3, 5, 8), (0x4, 2500, 8), (0x5, 2500, 4), (0xD, 2500, 4), (0x11, 1250 << 16 | 100, 2)],
)
def test_only_a_hard_cap_or_a_maximum_rate_lowers_the_cpu_count(kernel32, monkeypatch, flags, rate, cpus):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(psutil, "Process", lambda: SimpleNamespace(cpu_affinity=lambda: range(8)))
    kernel32.job = [win32.JobCpuRate(flags, rate)]
    assert Windows().cpus() == cpus


@pytest.mark.skipif(sys.platform != "win32", reason="makes the real calls")
def test_real_calls_agree_with_psutil():
    assert win32.performance().PageSize == mmap.PAGESIZE
    assert win32.memory_status().ullTotalPhys == psutil.virtual_memory().total
    assert win32.own_memory().WorkingSetSize == pytest.approx(psutil.Process().memory_info().rss, abs=8 * MIB)
    private_bytes = psutil.Process().memory_info().vms
    assert private_bytes > MIB
    assert Windows().process_usage(os.getpid()).commit_bytes == pytest.approx(private_bytes, abs=8 * MIB)


@pytest.mark.skipif(sys.platform != "win32", reason="makes the real calls")
def test_readings_leave_no_handle_open():
    def next_handle():
        """Windows gives out a number that is free, so leaks would push it up."""
        import _winapi

        _winapi.CloseHandle(handle := _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, os.getpid()))
        return handle

    segment, before = Segment.create(MIB), next_handle()
    for _ in range(5000):
        win32.process_memory(os.getpid())
        Segment(segment.name, MIB, None).close()
    assert next_handle() < before + 4 * 2500
