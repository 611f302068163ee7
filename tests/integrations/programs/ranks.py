"""Runs a program on two ranks and then on one, with a single import of its framework."""

import contextlib
import multiprocessing
import os
import sys
from pathlib import Path

from tests.scripts import free_port


@contextlib.contextmanager
def inside(name):
    Path(name).mkdir()
    os.chdir(name)
    yield
    os.chdir("..")


def torchrun(main):
    """torchrun's own agent, so that the ranks find its variables and its store."""
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    meeting = {"rdzv_backend": "static", "rdzv_endpoint": f"127.0.0.1:{free_port()}", "rdzv_configs": {"rank": 0}}
    config = LaunchConfig(1, 1, nproc_per_node=2, run_id="trials", max_restarts=0, start_method="fork", **meeting)
    elastic_launch(config, main)()


def run_on_two_ranks_and_on_one(main):
    """Each run has a folder named for its number of ranks."""
    if sys.platform == "linux":
        with inside("2"):
            # In a process of its own, since the agent leaves its signal handlers behind.
            agent = multiprocessing.get_context("fork").Process(target=torchrun, args=(main,))
            agent.start()
            agent.join()
            assert agent.exitcode == 0
    with inside("1"):
        main()
