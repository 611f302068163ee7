import mmap
import os
import platform
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from memsafe._base.text import KIB, MIB
from memsafe._system import ProcessUsage, linux, segments, snapshot
from memsafe._system.limits import Space
from memsafe._system.linux import Linux
from tests.system.helpers import in_mib, linux_only, run_python, write_tree


def meminfo(**sizes_mib):
    return "\n".join(f"{name}:  {size * KIB} kB" for name, size in sizes_mib.items())


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr(linux, "soft_limit", lambda name: None)

    def build(files):
        write_tree(tmp_path, files)
        return Linux(str(tmp_path))

    return build


@pytest.mark.parametrize(("mode", "names"), [(0, ["ram"]), (1, ["ram"]), (2, ["ram", "commit"]), ("?", ["ram"])])
def test_commit_is_always_reported_but_binds_only_when_strict(build, mode, names):
    host = build(
        {
            "proc/meminfo": meminfo(MemTotal=4000, MemAvailable=3000, CommitLimit=1000, Committed_AS=600),
            "proc/sys/vm/overcommit_memory": mode,
        }
    )
    assert [limit.name for limit in host.memory_limits()] == names
    assert host.commit() == Space(1000 * MIB, 400 * MIB)


@pytest.mark.parametrize(("size_mib", "headroom_mib"), [(320, 400 - 8 - 10), (32000, 400 - 8 - 128)])
def test_kernel_reserves_are_not_commit_headroom(build, size_mib, headroom_mib):
    host = build(
        {
            "proc/meminfo": meminfo(MemTotal=4000, MemAvailable=3000, CommitLimit=1000, Committed_AS=600),
            "proc/self/statm": f"{size_mib * MIB // mmap.PAGESIZE} 0 0 0 0 0 0",
            "proc/sys/vm/overcommit_memory": 2,
            "proc/sys/vm/admin_reserve_kbytes": 8 * KIB,
            "proc/sys/vm/user_reserve_kbytes": 128 * KIB,
        }
    )
    assert in_mib(host.memory_limits()[1]) == (1000, headroom_mib)


def test_available_ram_is_estimated_where_the_kernel_gives_none(build):
    host = build({"proc/meminfo": meminfo(MemTotal=4000, MemFree=100, **{"Active(file)": 20, "Inactive(file)": 3})})
    assert in_mib(host.memory_limits()[0]) == (4000, 123)


def test_swap_is_read(build):
    host = build({"proc/meminfo": meminfo(SwapCached=1, SwapTotal=2000, SwapFree=1500)})
    assert host.swap() == Space(2000 * MIB, 1500 * MIB)


@linux_only
def test_without_proc_only_ram_and_cpus_are_known(build):
    host = build({})
    assert [limit.total_bytes for limit in host.memory_limits()] == [snapshot().ram_total_bytes]
    assert host.cpus() == len(os.sched_getaffinity(0))
    assert host.swap() == host.commit() == Space()
    assert host.process_usage(os.getpid()) is None


@pytest.mark.parametrize("total_bytes", [0, (1 << 63) - 4096])
def test_a_missing_shm_has_no_room_and_an_unlimited_one_no_limit(build, monkeypatch, total_bytes):
    assert build({}).shm() == Space(0, 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=total_bytes, free=total_bytes))
    assert build({}).shm() == Space()


@pytest.mark.parametrize(("quota_us", "cpus"), [(50000, 1), (250000, 3), (6400000, 8)])
def test_cpus_are_the_lesser_of_affinity_and_quota_rounded_up(build, monkeypatch, quota_us, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    mountinfo = "1 0 0:1 / /cg rw - cgroup2 none rw"
    host = build({"proc/self/cgroup": "0::/", "proc/self/mountinfo": mountinfo, "cg/cpu.max": f"{quota_us} 100000"})
    assert host.cpus() == cpus


def test_usage_falls_back_to_statm(build):
    host = build({"proc/7/statm": "900 500 200 1 0 700 0", "proc/8/statm": "a b c d e f g"})
    assert host.process_usage(7) == ProcessUsage(300 * mmap.PAGESIZE, 700 * mmap.PAGESIZE)
    assert host.process_usage(8) is None


@pytest.mark.parametrize(("path", "found"), [("dev/nvidiactl", True), ("dev/dxg", True), ("dev/null0", False)])
def test_nvidia_driver_is_known_by_its_device(build, path, found):
    assert build({path: ""}).has_nvidia_driver() is found


@linux_only
@pytest.mark.skipif(not shutil.which("df") or not os.path.isdir("/dev/shm"), reason="needs df and /dev/shm")
def test_shm_size_agrees_with_df():
    size_kib = subprocess.check_output(["df", "-Pk", "/dev/shm"], text=True).splitlines()[1].split()[1]
    assert (snapshot().shm_total_bytes or 0) == int(size_kib) * KIB


@linux_only
@pytest.mark.parametrize("rlimit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_headroom_under_an_rlimit_is_what_can_be_allocated(rlimit):
    output = run_python(f"""
        import mmap, resource
        from memsafe._system import snapshot

        resource.setrlimit(resource.{rlimit}, (200 << 20, 200 << 20))
        binding = snapshot().binding
        print(binding.name, binding.total_bytes >> 20, binding.per_process)
        for extra_mib in (-4, 4):
            try:
                mmap.mmap(-1, binding.headroom_bytes + (extra_mib << 20), flags=mmap.MAP_PRIVATE).close()
                print("fits")
            except OSError:
                print("refused")
    """)
    assert output.split() == ["address_space", "200", "True", "fits", "refused"]


@linux_only
def test_file_process_and_cpu_limits_are_those_in_force():
    output = run_python("""
        import os, resource
        from memsafe._system import snapshot

        resource.setrlimit(resource.RLIMIT_NOFILE, (77, 99))
        resource.setrlimit(resource.RLIMIT_NPROC, (5, 9))
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        now = snapshot()
        print(now.open_files_limit, now.process_limit, now.usable_cpus)
    """)
    assert output == "77 5 1"


@linux_only
def test_snapshot_holds_no_descriptor_and_survives_having_none():
    output = run_python("""
        import os, resource
        from memsafe._system import snapshot

        before = os.listdir("/proc/self/fd")
        total_bytes = snapshot().ram_total_bytes
        print(os.listdir("/proc/self/fd") == before)
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
        print(snapshot().ram_total_bytes == total_bytes)
    """)
    assert output.split() == ["True", "True"]


@linux_only
def test_readings_do_not_wait_for_a_busy_thread():
    output = run_python("""
        import os, sys, threading, time
        from memsafe._system import memory_limits, process_usage

        def spin():
            while True:
                pass

        memory_limits()
        sys.setswitchinterval(0.2)
        threading.Thread(target=spin, daemon=True).start()
        started_seconds = time.monotonic()
        for _ in range(3):
            memory_limits(), process_usage(os.getpid())
        print(time.monotonic() - started_seconds, flush=True)
        os._exit(0)
    """)
    assert float(output) < 0.6


@linux_only
@pytest.mark.parametrize(
    ("action", "private_mib", "commit_mib"),
    [
        ("inherited.count(1)", 0, 0),
        ("touch(inherited)", 64, 0),
        ("kept = bytearray(b'x') * SIZE", 64, 64),
        ("kept = mmap.mmap(-1, SIZE, flags=mmap.MAP_PRIVATE)", 0, 64),
        ("touch(kept := mmap.mmap(buffer, SIZE))", 0, 0),
        ("touch(kept := mmap.mmap(file.fileno(), SIZE))", 0, 0),
        ("touch(kept := mmap.mmap(file.fileno(), SIZE, flags=mmap.MAP_PRIVATE))", 64, 64),
    ],
    ids=["read", "copy on write", "heap", "untouched", "buffer", "shared file", "private file"],
)
def test_forked_child_is_charged_only_for_its_own_memory(tmp_path, action, private_mib, commit_mib):
    output = run_python(f"""
        import mmap, os
        from memsafe._system import process_usage
        from memsafe._system.segments import _new_descriptor

        def touch(buffer):
            for offset in range(0, SIZE, mmap.PAGESIZE):
                buffer[offset] = 1

        SIZE = 64 << 20
        inherited = bytearray(b"x") * SIZE
        buffer = _new_descriptor("buffer")
        os.ftruncate(buffer, SIZE)
        with open({str(tmp_path / "data")!r}, "w+b") as file:
            file.truncate(SIZE)
            if os.fork() == 0:
                before = process_usage(os.getpid())
                {action}
                after = process_usage(os.getpid())
                print(before.private_bytes, after.private_bytes, after.commit_bytes - before.commit_bytes, flush=True)
                os._exit(0)
            os.wait()
    """)
    idle_mib, after_mib, committed_mib = (int(word) / MIB for word in output.split())
    assert idle_mib < 10
    assert after_mib - idle_mib == pytest.approx(private_mib, abs=5)
    assert committed_mib == pytest.approx(commit_mib, abs=5)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is known to keep these blocks")
def test_trimming_returns_freed_blocks():
    output = run_python("""
        import os
        from memsafe._system import process_usage, trim_heap

        blocks = [b"x" * (64 * 1024 + n) for n in range(1024)]
        blocks = blocks[63::64]  # What is kept stops the heap from shrinking by itself.
        before_bytes = process_usage(os.getpid()).private_bytes
        trim_heap()
        print(before_bytes - process_usage(os.getpid()).private_bytes)
    """)
    assert int(output) > 48 * MIB


@linux_only
def test_shared_buffers_stay_off_the_disk_in_a_python_that_lacks_memfd_create(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    with open(segments._new_descriptor("buffer"), "rb") as file:
        assert os.readlink(f"/proc/self/fd/{file.fileno()}").startswith("/memfd:buffer")
        assert not os.get_inheritable(file.fileno())
