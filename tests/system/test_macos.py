"""The logic runs on any OS against a stand-in for libSystem."""

import ctypes
import os
from types import SimpleNamespace

import psutil
import pytest

from memsafe._base.text import MIB
from memsafe._system import Limit, ProcessUsage, macos
from memsafe._system.limits import Space
from memsafe._system.macos import MacOS


def test_usage_is_the_physical_footprint(monkeypatch):
    def proc_pid_rusage(pid, flavor, pointer):
        words = (ctypes.c_uint64 * 12)()
        words[9] = 123 * MIB
        ctypes.memmove(pointer, words, ctypes.sizeof(words))
        return 0

    monkeypatch.setattr(macos, "_libsystem", lambda: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))
    assert ctypes.sizeof(macos._ResourceUsage) == 96
    assert MacOS().process_usage(os.getpid()) == ProcessUsage(123 * MIB, 123 * MIB)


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
