import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests import heap
from tests.scripts import STARTUP

# Tests run side by side, and OpenMP's idle threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The tests start Python hundreds of times, and each would compile the same modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A shell starts a background job with Ctrl-C ignored, and the scripts that are tested would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

START_METHODS = [name for name in multiprocessing.get_all_start_methods() if (name, sys.platform) != ("fork", "darwin")]

# Python 3.14's default, forkserver, would import torch in each of thousands of workers. `start_method` covers it.
if sys.platform == "linux" and START_METHODS[0] != "fork":
    multiprocessing.set_start_method("fork", force=True)
if "forkserver" in START_METHODS:  # For the same reason. Scripts that the tests run have a server without this.
    multiprocessing.set_forkserver_preload(["torch"])


@pytest.fixture(scope="session", autouse=True)
def new_interpreters_import_quickly():
    """Not set at import, or xdist's processes would get it too, and freeze what a test has made."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(STARTUP), prepend=os.pathsep)
        yield


def templates():
    """Forks of this process that `multiprocessing` does not know of, and those that nobody has waited for."""
    if sys.platform != "linux":
        return []
    known, own_command, found = {child.pid for child in multiprocessing.active_children()}, _command("self"), []
    for path in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):
            found += map(int, path.read_text().split())
    return [pid for pid in found if pid not in known and _command(pid) in (own_command, b"")]


def _command(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_bytes()


def leftovers():
    """What a loader could leave behind."""
    found = [f"child {child.pid}" for child in multiprocessing.active_children()]
    found += [f"template {pid}" for pid in templates()]
    found += [f"thread {thread.name}" for thread in threading.enumerate() if thread.name.startswith("memsafe")]
    if sys.platform == "linux":
        found += [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:memsafe" in line]
        for link in Path("/proc/self/fd").iterdir():
            target = str(link.resolve())
            if "memfd:memsafe" in target:
                found.append(target)
        found += [f"socket {each.fd}" for each in psutil.Process().net_connections("unix") if not each.laddr]
    return set(found)


@pytest.fixture(autouse=True)
def nothing_is_left_behind(request):
    if request.path.parent.name in ("system", "core"):
        yield
        return
    before = leftovers()
    yield
    deadline = time.monotonic() + 5
    while (left := leftovers() - before) and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.02)
    assert not left


@pytest.fixture(params=START_METHODS)
def start_method(request):
    return request.param


@pytest.fixture
def still_heap():
    """For tests that measure memory, which two things would move at moments of their own.

    A full collection copies pages that a forked worker shares, and leaves the worker to pay for them. And where NumPy
    once had a large array, the kernel fills the heap's holes with huge pages, up to 16 MiB at a time.
    """
    heap.freeze_survivors()
    heap.allow_huge_pages(False)
    yield
    heap.allow_huge_pages(True)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Nearly all that the imports make will last, so collecting garbage meanwhile is wasted."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    heap.tidy()


def pytest_collection_modifyitems(items):
    """Orders the files.

    Those that measure memory go first, since a worker's size depends on what earlier tests left in the heap. Those that
    import an optional library go last, since a fork takes three times as long once they are loaded. Otherwise slow ones
    go early, so that xdist's processes end together.
    """
    measuring = {item.path for item in items if "still_heap" in item.fixturenames}
    importing = {path for path in {item.path for item in items} if b"importorskip(" in path.read_bytes()}
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in measuring, item.path in importing, item.path not in slow))
