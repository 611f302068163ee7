import shutil

import pytest

from memsafe._base.text import MIB
from memsafe._system import cgroups
from memsafe._system.cgroups import Cgroups
from tests.system.helpers import in_mib, write_tree

V1_UNLIMITED = 9223372036854771712


def mount(directory="/cg", group="/", controllers=None):
    filesystem = f"cgroup cgroup rw,{controllers}" if controllers else "cgroup2 cgroup2 rw,nsdelegate"
    return f"36 27 0:32 {group} {directory} rw,relatime shared:9 - {filesystem}"


def stat(**sizes_mib):
    return "\n".join(f"{name} {size * MIB}" for name, size in sizes_mib.items())


def v2(directory, limit_mib, used_mib, **stat_mib):
    return {
        f"{directory}/memory.max": "max" if limit_mib is None else limit_mib * MIB,
        f"{directory}/memory.high": "max",
        f"{directory}/memory.current": used_mib * MIB,
        f"{directory}/memory.stat": stat(**stat_mib),
    }


def v1(directory, limit_mib, used_mib, **stat_mib):
    return {
        f"{directory}/memory.limit_in_bytes": V1_UNLIMITED if limit_mib is None else limit_mib * MIB,
        f"{directory}/memory.usage_in_bytes": used_mib * MIB,
        f"{directory}/memory.use_hierarchy": 1,
        f"{directory}/memory.stat": stat(**stat_mib),
    }


@pytest.fixture
def build(tmp_path):
    def build(membership, mounts, files):
        mountinfo = "\n".join(["22 1 8:1 / / rw - ext4 /dev/sda1 rw", *mounts])
        write_tree(tmp_path, {"proc/self/cgroup": membership, "proc/self/mountinfo": mountinfo, **files})
        return Cgroups(str(tmp_path))

    return build


V1_MEMORY = mount(controllers="memory")
LAYOUTS = {
    "v2": ("0::/a/b", [mount()], v2("cg/a/b", 600, 100), (600, 500)),
    "v2 without a limit": ("0::/a", [mount()], v2("cg/a", None, 100), None),
    "v2 limit on an ancestor": ("0::/a/b", [mount()], v2("cg/a", 600, 400) | v2("cg/a/b", None, 100), (600, 200)),
    "v2 larger ancestor filled by siblings": (
        "0::/a/b",
        [mount()],
        v2("cg/a", 2000, 1950) | v2("cg/a/b", 600, 100),
        (2000, 50),
    ),
    "v2 high below max": ("0::/a", [mount()], v2("cg/a", 600, 100) | {"cg/a/memory.high": 300 * MIB}, (300, 200)),
    "v2 usage past the limit": ("0::/a", [mount()], v2("cg/a", 600, 700), (600, 0)),
    "v2 controller off in our group": ("0::/a/b", [mount()], v2("cg/a", 600, 100), (600, 500)),
    "v2 namespace": ("0::/", [mount()], v2("cg", 600, 100), (600, 500)),
    "v2 moved out of the namespace": ("0::/../other", [mount()], v2("cg", 600, 100) | v2("other", 50, 0), None),
    "v2 mount of someone else's group": ("0::/ab", [mount(group="/a")], v2("cg", 600, 100), None),
    "v2 space in the mount point": ("0::/a", [mount(r"/c\040g")], v2("c g/a", 600, 100), (600, 500)),
    "v2 mounted twice": (
        "0::/a/b",
        [mount("/own", "/a/b"), mount()],
        v2("own", None, 100) | v2("cg/a", 600, 400),
        (600, 200),
    ),
    "v2 mount hidden by a later one": ("0::/a", [mount(), mount(group="/a")], v2("cg", 600, 100), (600, 500)),
    "v1": ("4:memory:/a", [V1_MEMORY], v1("cg", None, 900) | v1("cg/a", 600, 100), (600, 500)),
    "v1 without a limit": ("4:memory:/a", [V1_MEMORY], v1("cg/a", None, 100), None),
    "v1 limit on an ancestor": (
        "4:memory:/a/b",
        [V1_MEMORY],
        v1("cg/a", 600, 400) | v1("cg/a/b", None, 100),
        (600, 200),
    ),
    "v1 ancestor that leaves out its children": (
        "4:memory:/a/b",
        [V1_MEMORY],
        v1("cg/a", 600, 400) | v1("cg/a/b", None, 100) | {"cg/a/memory.use_hierarchy": 0},
        None,
    ),
    "v1 container": (
        "4:memory:/docker/c0ffee",
        [mount(group="/docker/c0ffee", controllers="memory")],
        v1("cg", 600, 100),
        (600, 500),
    ),
    "v1 colon in the group's name": (
        "4:memory:/pod:cri:c0ffee",
        [mount(group="/pod:cri:c0ffee", controllers="memory")],
        v1("cg", 600, 100),
        (600, 500),
    ),
    "v1 limit above the container's mount": (
        "4:memory:/",
        [V1_MEMORY],
        v1("cg", None, 100, hierarchical_memory_limit=600),
        (600, 500),
    ),
    "hybrid with memory in v1": (
        "4:memory:/a\n1:name=systemd:/b\n0::/b",
        [mount("/unified"), mount("/systemd", controllers="name=systemd"), V1_MEMORY],
        v1("cg/a", 600, 100) | v2("unified/b", 50, 0),
        (600, 500),
    ),
    "hybrid with memory in v2": (
        "3:cpu,cpuacct:/a\n0::/b",
        [mount(controllers="cpu,cpuacct"), mount("/unified")],
        v2("unified/b", 600, 100),
        (600, 500),
    ),
    "not mounted": ("0::/a", [], v2("cg/a", 600, 100), None),
}


@pytest.mark.parametrize(("membership", "mounts", "files", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_tightest_memory_limit_is_found(build, membership, mounts, files, expected):
    assert in_mib(build(membership, mounts, files).memory_limit()) == expected


@pytest.mark.parametrize(
    ("stat_mib", "headroom_mib"),
    [
        ({"file": 500, "inactive_file": 200, "active_file": 300, "file_mapped": 500}, 510),
        ({"file": 500, "shmem": 500, "inactive_anon": 500}, 10),
        ({"file": 500, "unevictable": 500}, 10),
        ({"file": 500, "inactive_file": 500, "file_dirty": 100, "file_writeback": 50}, 360),
        ({"slab_reclaimable": 200, "slab_unreclaimable": 100}, 210),
        ({"inactive_file": 900}, 600),
    ],
    ids=["mapped dataset", "shared memory", "locked", "unwritten", "inodes", "stale counters"],
)
def test_only_what_the_kernel_can_drop_is_headroom(build, stat_mib, headroom_mib):
    assert in_mib(build("0::/", [mount()], v2("cg", 600, 590, **stat_mib)).memory_limit()) == (600, headroom_mib)


def test_v1_cache_is_read_from_the_totals_that_include_children(build):
    files = v1("cg", 600, 590, inactive_file=1, total_inactive_file=200, total_active_file=100, total_dirty=50)
    assert in_mib(build("4:memory:/", [V1_MEMORY], files).memory_limit()) == (600, 260)


def test_usage_is_read_on_every_call(build, tmp_path):
    groups = build("0::/", [mount()], v2("cg", 600, 100))
    assert in_mib(groups.memory_limit()) == (600, 500)
    write_tree(tmp_path, v2("cg", 600, 450))
    assert in_mib(groups.memory_limit()) == (600, 150)


def test_changed_limit_and_changed_group_are_noticed(build, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_REFRESH_SECONDS", 0)
    groups = build("0::/a", [mount()], v2("cg/a", None, 100) | v2("cg/b", 300, 0))
    assert groups.memory_limit() is None
    write_tree(tmp_path, v2("cg/a", 600, 100))
    assert in_mib(groups.memory_limit()) == (600, 500)
    write_tree(tmp_path, {"proc/self/cgroup": "0::/b"})
    assert in_mib(groups.memory_limit()) == (300, 300)


def test_limit_is_kept_while_proc_cannot_be_read(build, tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_REFRESH_SECONDS", 0)
    groups = build("0::/", [mount()], v2("cg", 600, 100))
    groups.memory_limit()
    shutil.rmtree(tmp_path / "proc")
    assert in_mib(groups.memory_limit()) == (600, 500)


@pytest.mark.parametrize("garbage", [b"", b"\xff\xfe\x00 - cgroup", b"-5 x\n::\n", b"1e9\nactive_file \n"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("proc/self/cgroup", None),
        ("proc/self/mountinfo", None),
        ("cg/memory.max", None),
        ("cg/memory.current", (600, 600)),
        ("cg/memory.stat", (600, 500)),
    ],
)
def test_garbage_loses_only_its_own_figure(build, name, expected, garbage):
    groups = build("0::/", [mount()], v2("cg", 600, 100) | {name: garbage, "cg/cpu.max": garbage})
    assert (in_mib(groups.memory_limit()), groups.cpu_quota()) == (expected, None)


@pytest.mark.parametrize(
    ("own", "parent", "expected"),
    [
        ("max 100000", "max 100000", None),
        ("150000 100000", "max 100000", 1.5),
        ("400000 100000", "100000 50000", 2),
        ("100000 0", "100000", None),
    ],
)
def test_v2_cpu_quota_is_the_least_in_the_lineage(build, own, parent, expected):
    assert build("0::/a/b", [mount()], {"cg/a/b/cpu.max": own, "cg/a/cpu.max": parent}).cpu_quota() == expected


def test_v1_cpu_quota_is_found_in_a_shared_hierarchy(build):
    files = {"cg/a/cpu.cfs_quota_us": -1, "cg/cpu.cfs_quota_us": 250000, "cg/cpu.cfs_period_us": 100000}
    mounts = [mount("/cpuset", controllers="cpuset"), mount(controllers="cpu,cpuacct")]
    assert build("5:cpuset:/\n3:cpu,cpuacct:/a", mounts, files).cpu_quota() == 2.5


def test_process_limit_is_the_least_in_the_lineage(build):
    files = {"cg/a/b/pids.max": "max", "cg/a/pids.max": 64, "cg/pids.max": 4096}
    assert build("0::/a/b", [mount()], files).process_limit() == 64


@pytest.mark.parametrize(("machine_mib", "headroom_mib"), [(2000, 500), (150, 250)])
def test_v1_kernel_memory_is_headroom_as_far_as_it_can_be_caches(build, machine_mib, headroom_mib):
    files = {"cg/a/memory.kmem.usage_in_bytes": 400 * MIB, "proc/meminfo": f"SReclaimable: {machine_mib << 10} kB"}
    groups = build("4:memory:/a", [V1_MEMORY], v1("cg/a", 600, 500) | files)
    assert in_mib(groups.memory_limit()) == (600, headroom_mib)
