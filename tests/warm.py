"""Runs Python programs in forks of an interpreter that has made the large imports, which take seconds.

That interpreter has not imported memsafe or done anything else. It does not suit a test of what gets imported, of a
variable that torch reads when it loads, or of a program that replaces itself, as `memsafe run` does.
"""

import contextlib
import os
import subprocess
import sys
from importlib.util import find_spec
from multiprocessing import Pipe
from pathlib import Path

import psutil

TORCH = ("torch",)
OPTIMIZERS = ("torch", "torch._dynamo")
"""The first optimizer imports as much again as torch does."""
FRAMEWORKS = (*OPTIMIZERS, "lightning", "transformers.trainer", "datasets")

IS_AVAILABLE = sys.platform == "linux" and not os.environ.get("MEMSAFE_SOAK")
_SERVER = Path(__file__).parent / "startup" / "warm_python.py"
_READ_AT_START = ("PYTHONPATH", "OMP_NUM_THREADS", "HF_HUB_OFFLINE")
_servers = {}


class _Server:
    def __init__(self, modules, environment):
        (requests, self.requests), (self.replies, replies) = Pipe(duplex=False), Pipe(duplex=False)
        installed = [name for name in modules if find_spec(name.partition(".")[0])]
        with requests, replies:
            theirs = requests.fileno(), replies.fileno()
            command = [sys.executable, _SERVER, *map(str, theirs), *installed]
            self.process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, pass_fds=theirs)

    def stop(self):
        for each in [*psutil.Process(self.process.pid).children(recursive=True), self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()
        self.process.wait()
        self.requests.close()
        self.replies.close()


def run(modules, arguments, folder, environment, timeout):
    """The exit code, output and errors of `python ARGUMENTS`, in which `modules` are imported already."""
    key = modules, *map(environment.get, _READ_AT_START)
    if key not in _servers:
        _servers[key] = _Server(modules, environment)
    try:
        _servers[key].requests.send(([*map(str, arguments)], str(folder), environment))
        if not _servers[key].replies.poll(timeout):
            raise subprocess.TimeoutExpired(arguments, timeout)
        return _servers[key].replies.recv()
    except BaseException:
        _servers.pop(key).stop()
        raise


def stop():
    while _servers:
        _servers.popitem()[1].stop()
