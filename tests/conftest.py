import contextlib
import gc
import multiprocessing
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from tests import heap, warm
from tests.scripts import STARTUP

# Tests run side by side, and OpenMP's idle threads would spin on the cores that the others need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# The tests start Python hundreds of times, and each would compile the same modules again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

# A shell starts a background job with Ctrl-C ignored, and the scripts that are tested would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

LARGE_IMPORTS = re.compile(rb"importorskip\((?!.PIL)|torch\.compile\(|exec_module\(")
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
    warm.stop()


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
        return _read(f"/proc/{pid}/cmdline")


def _read(path):
    with open(path, "rb", buffering=0) as file:
        return file.read()


def _open_files():
    names = []
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            names.append(os.readlink(f"/proc/self/fd/{number}"))
    return names


def leftovers():
    """What a loader could leave behind."""
    found = [f"child {child.pid}" for child in multiprocessing.active_children()]
    found += [f"template {pid}" for pid in templates()]
    found += [f"thread {thread.name}" for thread in threading.enumerate() if thread.name.startswith("memsafe")]
    if sys.platform == "linux":
        maps, files = _read("/proc/self/maps"), _open_files()
        if b"memfd:memsafe" in maps:
            found += [line.decode() for line in maps.splitlines() if b"memfd:memsafe" in line]
        found += [name for name in files if "memfd:memsafe" in name]
        if any(name.startswith("socket:") for name in files):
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
    gc.freeze()
    heap.allow_huge_pages(False)
    yield
    heap.allow_huge_pages(True)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    heap.tidy()


def place_of(path):
    """A fork takes twice as long once the large libraries are loaded, so the files that load them come late."""
    if path.parent.name in ("base", "core", "system", "explainer", "doctor"):
        return 3  # Short, with few forks.
    if path.parent.name in ("estimate", "benchmarks"):
        return 2  # These load the most, and run real models.
    return int(bool(LARGE_IMPORTS.search(path.read_bytes())))


def pytest_collection_modifyitems(items):
    """Orders the files.

    Those that measure memory go first, since a worker's size depends on what earlier tests left in the heap. Among
    files of the same place, slow ones go early, so that xdist's processes end together.
    """
    measuring = {item.path for item in items if "still_heap" in item.fixturenames}
    places = {path: place_of(path) for path in {item.path for item in items}}
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path not in measuring, places[item.path], item.path not in slow))
