"""The logic runs on any OS against a stand-in for libSystem."""

import ctypes
import mmap
import os
import shutil
import sys
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest

from memsafe._base.text import GIB, MIB
from memsafe._system import Limit, ProcessUsage, macos
from memsafe._system.limits import Space
from memsafe._system.macos import MacOS
from memsafe._system.segments import Segment


def test_usage_is_the_physical_footprint(monkeypatch):
    def proc_pid_rusage(pid, flavor, pointer):
        words = (ctypes.c_uint64 * 12)()
        words[9] = 123 * MIB
        ctypes.memmove(pointer, words, ctypes.sizeof(words))
        return 0

    monkeypatch.setattr(macos, "_libsystem", lambda: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    assert ctypes.sizeof(macos._ResourceUsage) == 96
    assert MacOS().process_usage(os.getpid()) == ProcessUsage(123 * MIB, 123 * MIB)


class LibSystem:
    """A footprint of 1,000 pages. A region has its protection, its inheritance, and its dirty and compressed pages."""

    REGIONS = ((3, 1, 500, 50), (3, 0, 300, 20), (1, 0, 0, 0), (3, 0, 100, 0))  # Heap, buffer, file, shared list.
    UNTOUCHED_PAGES = 4000

    def __init__(self, has_setting):
        self.has_setting, self.counts_own_pages, self.walked = has_setting, 0, []

    def proc_pid_rusage(self, pid, flavor, usage):
        usage._obj.phys_footprint = 1000 * mmap.PAGESIZE
        return 0

    def sysctlbyname(self, name, old, old_size, new, new_size):
        if name != b"vm.self_region_footprint" or not self.has_setting:
            return -1
        if old:
            old._obj.value = self.counts_own_pages
        self.counts_own_pages = new._obj.value
        return 0

    def mach_task_self(self):
        return 515

    def mach_vm_region(self, task, address, size, flavor, words, count, name):
        position = max(0, -(-address._obj.value >> 40) - 1)
        if position >= len(self.REGIONS):
            return 1
        protection, inheritance, dirty, compressed = self.REGIONS[position]
        address._obj.value, size._obj.value = position + 1 << 40, 1 << 33
        if flavor == 9:
            words._obj[:3] = protection, 7, inheritance
        elif flavor == 13:
            self.walked.append(position)
            words._obj[4:6] = compressed, dirty + self.UNTOUCHED_PAGES * (not self.counts_own_pages)
        return 0


@pytest.mark.parametrize(("has_setting", "pages", "walked"), [(True, 580, [1, 3]), (False, 1000, [])])
def test_shared_memory_that_a_process_has_touched_is_not_its_own(monkeypatch, has_setting, pages, walked):
    library = LibSystem(has_setting)
    monkeypatch.setattr(macos, "_libsystem", lambda: library)
    assert MacOS().process_usage(os.getpid()).private_bytes == pages * mmap.PAGESIZE
    assert (library.walked, library.counts_own_pages) == (walked, 0)


@pytest.mark.skipif(sys.platform != "darwin", reason="makes the real calls")
def test_a_real_segment_is_not_private():
    data = b"x" * (64 * MIB)
    before_bytes = MacOS().process_usage(os.getpid()).private_bytes
    with closing(Segment.holding(data)):
        assert MacOS().process_usage(os.getpid()).private_bytes == pytest.approx(before_bytes, abs=16 * MIB)


@pytest.mark.parametrize("library", [None, SimpleNamespace(proc_pid_rusage=lambda *arguments: -1)])
def test_usage_falls_back_to_resident_size(monkeypatch, library):
    monkeypatch.setattr(macos, "_libsystem", lambda: library)
    resident_bytes = psutil.Process().memory_info().rss
    assert MacOS().process_usage(os.getpid()).private_bytes == pytest.approx(resident_bytes, abs=8 * MIB)


def test_trimming_asks_every_zone_for_everything(monkeypatch):
    calls = []
    library = SimpleNamespace(malloc_zone_pressure_relief=lambda zone, goal: calls.append((zone, goal.value)))
    monkeypatch.setattr(macos, "_libsystem", lambda: library)
    MacOS().trim_heap()
    assert calls == [(None, 0)]


@pytest.mark.parametrize(
    ("limit_bytes", "expected"),
    [(None, ()), (900, (Limit("address_space", 900, 400, per_process=True),)), (100, ())],
    ids=["none", "enforced", "already exceeded"],
)
def test_address_space_limit_counts_only_if_it_is_enforced(monkeypatch, limit_bytes, expected):
    monkeypatch.setattr(macos, "soft_limit", lambda name: limit_bytes)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=80, available=50))
    monkeypatch.setattr(psutil, "Process", lambda: SimpleNamespace(memory_info=lambda: SimpleNamespace(vms=500)))
    assert MacOS().memory_limits() == (Limit("ram", 80, 50), *expected)


def test_swap_is_unknown_when_the_probe_fails(monkeypatch):
    def refuse():
        raise RuntimeError("host_statistics failed")

    monkeypatch.setattr(psutil, "swap_memory", refuse)
    assert MacOS().swap() == Space()


@pytest.mark.parametrize(
    ("free_gib", "growth_gib"),
    [({"/System/Volumes/VM": 40}, 20), ({"/private/var/vm": 900}, 97), ({}, 0)],
    ids=["little disk", "most files", "another Unix"],
)
def test_swap_may_grow_into_a_part_of_its_volume(monkeypatch, free_gib, growth_gib):
    def disk_usage(folder):
        if folder not in free_gib:
            raise FileNotFoundError(folder)
        return SimpleNamespace(free=free_gib[folder] * GIB)

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=3 * GIB, free=GIB))
    assert MacOS().swap_growth_bytes() == growth_gib * GIB
