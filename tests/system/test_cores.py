import os

import psutil
import pytest

from memsafe._system.cores import visible_cores


@pytest.mark.parametrize(("physical", "allowed", "expected"), [(8, 16, 8), (8, 3, 3), (None, 3, 3)])
def test_cores_are_physical_and_within_the_affinity_mask(monkeypatch, physical, allowed, expected):
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: physical)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(allowed)), raising=False)
    assert visible_cores() == expected
