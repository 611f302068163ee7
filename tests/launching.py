"""Starts whole programs as a user would: with a launcher, and in a folder of their own."""

import os
import subprocess
import sys
from importlib.util import find_spec

import psutil
import pytest

from tests.scripts import PYTHONPATH, free_port

needs_torchrun = pytest.mark.skipif(sys.platform != "linux", reason="torchrun with gloo is dependable on Linux only")


def two_ranks():
    """What follows `python` or `memsafe run` to start two ranks that meet on this machine."""
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]


def launch(folder, *arguments):
    """The output of `python ARGUMENTS`, which must succeed."""
    return launch_for_both_streams(folder, *arguments)[0]


def launch_for_both_streams(folder, *arguments):
    environment = {**os.environ, "PYTHONPATH": PYTHONPATH, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command, pipes = [sys.executable, *map(str, arguments)], {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=environment, text=True, errors="replace", **pipes) as process:
        try:
            output, errors = process.communicate(timeout=220)
        except BaseException:
            for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                each.kill()
            raise
    assert process.returncode == 0, errors
    return output, errors


def needs(*packages):
    missing = [name for name in packages if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")
