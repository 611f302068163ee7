import math
import os
import random
import subprocess
import sys
from contextlib import contextmanager

import pytest

from memsafe._base.text import GIB, MIB
from memsafe._system import cgroups
from memsafe._system.members import Pages, beyond_owner_bytes
from memsafe._system.trees import PortableTree, ProcessTree
from tests.scripts import eventually, start_script
from tests.system.helpers import linux_only, write_tree

# Three forks share 100 MiB of heap and 40 MiB of shared memory with their parent, and each has 20 MiB of its own.
FAMILY = """
    import mmap, os, sys

    heap, shared = bytearray(b"x") * (100 << 20), mmap.mmap(-1, 40 << 20)
    shared.write(memoryview(heap)[: 40 << 20])
    waiting, held = os.pipe()
    for _ in range(3):
        if not os.fork():
            os.close(held)
            own = bytearray(b"y") * (20 << 20), shared.find(b"y", 0)
            os.write(1, b"ready\\n")
            os.read(waiting, 1)
            os._exit(0)
    for line in sys.stdin:
        exec(line)
        os.write(1, b"done\\n")
"""


@contextmanager
def family(folder):
    with start_script(folder, FAMILY, stdin=subprocess.PIPE) as process:

        def run(line):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n"

        assert [process.stdout.readline() for _ in range(3)] == ["ready\n"] * 3
        yield ProcessTree(process.pid), run


def sizes_mib(tree):
    return [process.memory_bytes / MIB for process in tree.read()]


def about(*sizes):
    """The interpreter takes a few MiB too."""
    return pytest.approx([size + 5 for size in sizes], abs=7)


@linux_only
def test_shared_pages_are_counted_once_with_or_without_a_walk(tmp_path):
    with family(tmp_path) as (tree, run):
        assert sizes_mib(tree) == about(140, 20, 20, 20)
        tree.count_shared_pages(math.inf)
        assert sizes_mib(tree) == about(140, 20, 20, 20)
        assert [process.worker for process in tree.read()] == [False, True, True, True]
        run("more = bytearray(b'z') * (50 << 20)")
        assert sizes_mib(tree) == about(190, 20, 20, 20)
        run("os.close(held), [os.wait() for _ in range(3)]")
        assert sizes_mib(tree) == about(190)
    assert tree.read() == ()


@linux_only
def test_copy_on_write_is_found_by_a_walk_that_waits_until_it_is_affordable(tmp_path):
    with family(tmp_path) as (tree, run):
        run("heap[::4096] = b'z' * len(heap[::4096])")  # The forks go on sharing the old copy.
        tree.count_shared_pages(0)
        assert sizes_mib(tree) == about(140, 20, 20, 20)
        tree.count_shared_pages(math.inf)
        assert sizes_mib(tree) == about(140, 53, 53, 53)


@pytest.mark.parametrize("seed", range(20))
def test_parts_add_up_to_the_pages_that_exist(seed):
    chance = random.Random(seed)
    forks, page_bytes = chance.randint(1, 6), 420_000
    everyone = range(forks + 1)
    pages = [everyone if chance.random() < 0.7 else [chance.choice(everyone)] for _ in range(200)]
    owner, *others = (
        Pages(
            sum(page_bytes for users in pages if each in users),
            sum(page_bytes // len(users) for users in pages if each in users),
        )
        for each in everyone
    )
    total_bytes = owner.resident_bytes + sum(beyond_owner_bytes(owner, others))
    assert total_bytes == pytest.approx(len(pages) * page_bytes, abs=forks)


@linux_only
def test_limits_are_those_of_the_watched_process_and_not_the_watchers(tmp_path):
    with family(tmp_path) as (tree, run):
        run("import resource; resource.setrlimit(resource.RLIMIT_AS, (1 << 30, resource.RLIM_INFINITY))")
        tree.read()
        limit = tree.limits()[-1]
        assert (limit.name, limit.total_bytes) == ("address_space", GIB)
        assert 500 * MIB < limit.headroom_bytes < GIB - 140 * MIB


@linux_only
@pytest.mark.parametrize(
    ("groups", "filesystem", "ceiling", "usage"),
    [
        ("0::/box", "cgroup2 cgroup2 rw", "memory.max", "memory.current"),
        ("4:memory:/box\n0::/other", "cgroup cgroup rw,memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    ],
)
def test_cgroup_of_another_process_is_found(tmp_path, groups, filesystem, ceiling, usage):
    write_tree(tmp_path, {"proc/77/cgroup": groups, f"sys/box/{ceiling}": GIB, f"sys/box/{usage}": 600 * MIB})
    write_tree(tmp_path, {"proc/self/mountinfo": f"1 1 0:1 / /sys rw - {filesystem}"})
    limit = cgroups.Cgroups(str(tmp_path), pid=77).memory_limit()
    assert (limit.total_bytes, limit.headroom_bytes) == (GIB, 424 * MIB)


@linux_only
def test_forks_of_a_shell_are_not_workers():
    with subprocess.Popen(["sh", "-c", "(read line; true); true"], stdin=subprocess.PIPE) as shell:
        tree = ProcessTree(shell.pid)
        assert eventually(lambda: len(tree.read()) == 2)
        assert not any(process.worker for process in tree.read())


def test_portable_tree_follows_a_child_from_start_to_exit():
    tree = PortableTree(os.getpid())
    with subprocess.Popen([sys.executable, "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE) as child:
        own_tree = PortableTree(child.pid)
        assert eventually(lambda: child.pid in [member.pid for member in tree.members()])
        assert own_tree.members()[0][:2] == (child.pid, os.getpid())
    assert child.pid not in [member.pid for member in tree.members()]
    assert own_tree.members() == []
