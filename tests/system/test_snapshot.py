import contextlib
import dataclasses
import mmap
import os
import pickle
import subprocess
import sys
import time
from typing import get_args

import psutil
import pytest

from memsafe._base.text import GIB, MIB
from memsafe._system import Limit, Snapshot, describe, memory_limits, process_usage, remedy, snapshot, trim_heap
from memsafe._system.limits import LimitName
from memsafe._system.processes import activity
from tests.system.helpers import linux_only, run_python

CONTAINER = Snapshot(
    limits=(Limit("ram", 64 * GIB, 50 * GIB), Limit("cgroup", 2 * GIB, 410 * MIB)),
    commit_limit_bytes=32 * GIB,
    commit_headroom_bytes=100 * MIB,
    swap_total_bytes=0,
    swap_free_bytes=0,
    shm_total_bytes=64 * MIB,
    shm_free_bytes=60 * MIB,
    open_files_limit=1024,
    usable_cpus=4,
    cuda_available=False,
)


def test_least_headroom_binds_and_unenforced_commit_does_not():
    assert (CONTAINER.binding.name, CONTAINER.headroom_bytes) == ("cgroup", 410 * MIB)
    assert (CONTAINER.ram_total_bytes, CONTAINER.ram_available_bytes) == (64 * GIB, 50 * GIB)


def test_table_names_the_limit_that_binds():
    assert str(CONTAINER).splitlines() == [
        "headroom    cgroup binds: this container has 410 MiB free of 2 GiB",
        "RAM         50 GiB free of 64 GiB",
        "cgroup      410 MiB free of 2 GiB",
        "commit      100 MiB free of 32 GiB, not enforced",
        "swap        none",
        "/dev/shm    60 MiB free of 64 MiB",
        "open files  at most 1024",
        "CPUs        4 usable, 1 rank on this node",
        "CUDA        not available",
    ]


@pytest.mark.parametrize("name", get_args(LimitName))
def test_every_limit_has_a_description_a_remedy_and_a_row(name):
    limit = Limit(name, 2 * GIB, 410 * MIB)
    assert describe(limit).endswith(" has 410 MiB free of 2 GiB")
    assert remedy(limit).startswith(("raise", "close", "add", "enlarge"))
    assert describe(limit) in str(Snapshot(limits=(CONTAINER.limits[0], limit)))


@pytest.mark.parametrize(("platform", "advice"), [("win32", "page file"), ("linux", "vm.overcommit_ratio")])
def test_remedy_for_commit_suits_the_os(monkeypatch, platform, advice):
    monkeypatch.setattr(sys, "platform", platform)
    assert advice in remedy(Limit("commit", GIB, 0))


def test_snapshot_is_frozen_and_can_be_sent_to_another_process():
    now = snapshot()
    assert pickle.loads(pickle.dumps(now)) == now
    with pytest.raises(dataclasses.FrozenInstanceError):
        now.usable_cpus = 0


def test_real_readings_agree_with_psutil():
    before, now, after = psutil.virtual_memory(), snapshot(), psutil.virtual_memory()
    assert now.ram_total_bytes == before.total
    low_bytes, high_bytes = sorted((before.available, after.available))
    assert low_bytes - 256 * MIB <= now.ram_available_bytes <= high_bytes + 256 * MIB
    assert 1 <= now.usable_cpus <= psutil.cpu_count()
    assert all(0 <= limit.headroom_bytes <= limit.total_bytes for limit in memory_limits())


def test_snapshot_is_silent_and_imports_only_what_it_needs():
    output = run_python("""
        import sys
        from memsafe._system import current, snapshot

        snapshot()
        print("torch" in sys.modules, "pynvml" in sys.modules and not current.host.has_nvidia_driver())
    """)
    assert output == "False False"


def test_process_has_no_usage_once_it_exits_even_before_it_is_reaped():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, "-uc", "import sys; print(); sys.stdin.read()"], **pipes) as child:
        child.stdout.readline()
        assert process_usage(child.pid) is not None
        child.stdin.close()
        deadline_seconds = time.monotonic() + 30
        while process_usage(child.pid) is not None and time.monotonic() < deadline_seconds:
            time.sleep(0.01)
        assert process_usage(child.pid) is None
    assert process_usage(child.pid) is None


def test_trimming_keeps_live_data_and_does_not_grow_the_process(still_heap):
    kept = b"x" * MIB
    before_bytes = process_usage(os.getpid()).private_bytes
    trim_heap()
    assert kept.count(b"x") == MIB
    assert process_usage(os.getpid()).private_bytes <= before_bytes + 8 * MIB


@linux_only
def test_growth_in_huge_pages_is_counted_though_it_takes_few_faults():
    before_bytes = activity()[0]
    with mmap.mmap(-1, 64 * MIB, mmap.MAP_PRIVATE) as block:
        with contextlib.suppress(OSError):  # A kernel without them.
            block.madvise(mmap.MADV_HUGEPAGE)
        block[:: mmap.PAGESIZE] = bytes(len(block) // mmap.PAGESIZE)
        assert activity()[0] - before_bytes > 48 * MIB
