"""Starts whole programs as a user would: with a launcher, and in a folder of their own."""

import sys
from importlib.util import find_spec

import pytest

from tests.scripts import free_port, run_python

needs_torchrun = pytest.mark.skipif(sys.platform != "linux", reason="torchrun with gloo is dependable on Linux only")


def two_ranks():
    """What follows `python` or `memsafe run` to start two ranks that meet on this machine."""
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]


def launch(folder, *arguments, imported=()):
    """The output of `python ARGUMENTS`, which must succeed. For `imported`, see `tests/warm.py`."""
    return launch_for_both_streams(folder, *arguments, imported=imported)[0]


def launch_for_both_streams(folder, *arguments, imported=()):
    code, output, errors = run_python(arguments, folder, imported=imported, HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1")
    assert code == 0, errors
    return output, errors


def needs(*packages):
    missing = [name for name in packages if not find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")
