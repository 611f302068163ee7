"""Every kind that a CPU can give, provoked for real with the stock loader."""

import json
import subprocess
import sys

import pytest

from memsafe import explain
from tests.scripts import run_script
from tests.warm import TORCH

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux's rlimits")

# torch is imported once, and each case runs in a fork of its own.
PROVOKE = """
import ctypes, json, mmap, multiprocessing.popen_fork, os, resource, signal, sys, tempfile, threading, time, traceback
import numpy, psutil, torch
from torch.utils.data import DataLoader
from memsafe import explain

class Rows:
    def __init__(self, make):
        self.make = make
    def __len__(self):
        return 500
    def __getitem__(self, index):
        return self.make()

def load(make, context="fork", **options):
    return list(DataLoader(Rows(make), num_workers=1, multiprocessing_context=context, **options))

def limit(name, value):
    resource.setrlimit(name, (value, value))

def leave_room(size_bytes):
    limit(resource.RLIMIT_AS, psutil.Process().memory_info().vms + size_bytes)

def torch_allocation():
    leave_room(1 << 29)
    torch.empty(1 << 30, dtype=torch.uint8)

def numpy_allocation():
    leave_room(1 << 29)
    numpy.empty(1 << 27)

def python_allocation():
    leave_room(1 << 29)
    bytearray(1 << 30)

def mapping():
    leave_room(1 << 29)
    mmap.mmap(-1, 1 << 30)

def torch_allocation_in_worker():
    load(torch_allocation)

def numpy_allocation_in_worker():
    load(numpy_allocation)

def bus_error():
    def touch_page_without_backing():
        with tempfile.TemporaryFile() as file:
            file.truncate(4096)
            pages = mmap.mmap(file.fileno(), 4096)
            file.truncate(0)
            pages[0] = 1
    load(touch_page_without_backing)

def no_room_to_share():
    limit(resource.RLIMIT_FSIZE, 1 << 20)
    torch.zeros(1 << 20).share_memory_()

def kept_batches():
    limit(resource.RLIMIT_NOFILE, 64)
    load(lambda: torch.zeros(1), timeout=30)

def killed_worker():
    load(lambda: os.kill(os.getpid(), signal.SIGKILL))

def exited_worker():
    load(lambda: os._exit(3))

def crashed_worker():
    load(lambda: ctypes.string_at(0))

def slow_worker():
    load(lambda: time.sleep(1), timeout=0.1)

def nested_loader():
    load(lambda: load(int))

def spawned_lambda():
    load(lambda: 0, "spawn")

def process_limit():
    if os.getuid() == 0:  # The limit does not hold for root.
        os.setuid(65534)
    limit(resource.RLIMIT_NPROC, 1)
    multiprocessing.get_context("fork").Process().start()

def no_room_for_a_thread():
    threading.stack_size(1 << 30)
    leave_room(1 << 29)
    threading.Thread().start()

def bad_key():
    load(lambda: {}["label"])

limit(resource.RLIMIT_CORE, 0)
for name in sys.argv[2:]:
    with open(os.path.join(sys.argv[1], name), "w") as log:
        if os.fork() == 0:
            os.dup2(log.fileno(), 2)
            try:
                globals()[name]()
            except Exception as error:
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # torch's handler would raise again in here.
                traceback.print_exc()
                result = explain(error)
                print(json.dumps([name, [result.kind, result.bytes_requested]]), flush=True)
            finally:
                for child in psutil.Process().children():
                    child.kill()
                os._exit(0)
        os.wait()
"""
EXPECTED = {
    "torch_allocation": ["cpu_allocator", 1 << 30],
    "torch_allocation_in_worker": ["cpu_allocator", 1 << 30],
    "python_allocation": ["cpu_allocator", None],
    "mapping": ["cpu_allocator", None],
    "numpy_allocation": ["numpy_memory", 1 << 30],
    "numpy_allocation_in_worker": ["numpy_memory", 1 << 30],
    "bus_error": ["shared_memory", None],
    "no_room_to_share": ["shared_memory", None],
    "kept_batches": ["too_many_open_files", None],
    "killed_worker": ["worker_killed", None],
    "exited_worker": ["worker_exited", None],
    "crashed_worker": ["worker_exited", None],
    "slow_worker": ["worker_timeout", None],
    "nested_loader": ["daemonic", None],
    "spawned_lambda": ["unpicklable", None],
    "process_limit": ["fork_failed", None],
    "no_room_for_a_thread": ["fork_failed", None],
    "bad_key": ["not_memory", None],
}


@pytest.fixture(scope="module")
def provoked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("provoked")
    output, _ = run_script(folder, PROVOKE, folder, *EXPECTED, imported=TORCH)
    return folder, dict(map(json.loads, output.splitlines()))


@pytest.mark.parametrize("name", EXPECTED)
def test_a_real_failure_is_known_from_its_exception_and_from_its_log(provoked, name):
    folder, live = provoked
    log = (folder / name).read_text()
    if name == "process_limit" and not log:
        pytest.skip("this sandbox does not enforce the limit on processes")
    assert live.get(name) == EXPECTED[name], log
    assert [explain(log).kind, explain(log).bytes_requested] == EXPECTED[name], log


def test_a_real_missing_guard_is_preferred_to_the_exit_that_it_causes(tmp_path):
    script = """
        from torch.utils.data import DataLoader
        list(DataLoader(range(4), num_workers=1, multiprocessing_context="spawn"))
    """
    _, log = run_script(tmp_path, script, exit_code=1, imported=TORCH)
    assert "exited unexpectedly" in log
    assert explain(log).kind == "missing_main_guard"


def test_a_shells_report_of_a_real_kill_is_known():
    command = ["sh", "-c", "sh -c 'kill -9 $$'; exit $?"]
    with pytest.raises(subprocess.CalledProcessError) as caught:
        subprocess.run(command, capture_output=True, text=True, check=True, env={"LC_ALL": "C", "PATH": "/bin"})
    assert explain(caught.value.stderr).kind == explain(caught.value).kind == "worker_killed"
