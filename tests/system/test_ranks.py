"""Real processes, started as launchers that state no local count start them."""

import os
import sys

import pytest

from tests.scripts import run_script
from tests.warm import TORCH


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "LOCAL_", "MASTER_", "RANK", "WORLD_SIZE")):
            monkeypatch.delenv(name)


def test_ranks_that_the_first_rank_starts_are_counted_on_one_node_of_several(tmp_path):
    """As Lightning's DDP does it."""
    script = """
        import os, subprocess, sys, memsafe

        if "LOCAL_RANK" in os.environ:
            sys.stdin.readline()
            print(memsafe.snapshot().local_ranks, flush=True)
            sys.stdin.read()
            sys.exit()
        print(memsafe.snapshot().local_ranks)
        os.environ.update(MASTER_ADDR="node0", NODE_RANK="0", LOCAL_RANK="0", WORLD_SIZE="12")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, __file__]
        others = [subprocess.Popen(command, env=os.environ | {"LOCAL_RANK": n}, **pipes) for n in "12"]
        print(memsafe.snapshot().local_ranks)
        for other in others:
            print(file=other.stdin, flush=True)
            print(other.stdout.readline())
        for other in others:
            other.communicate()
        print("torch" in sys.modules)
    """
    assert run_script(tmp_path, script)[0].split() == ["1", "3", "3", "3", "False"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks, so that torch is imported once")
def test_ranks_of_a_process_group_are_counted_with_no_variable_set(tmp_path):
    script = """
        import os, torch, memsafe

        def rank(index):
            before = memsafe.snapshot().local_ranks
            torch.distributed.init_process_group("gloo", f"file://{__file__}.store", rank=index, world_size=3)
            os.write(1, f"{before}-{memsafe.snapshot().local_ranks} ".encode())
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()

        os.environ["CUDA_VISIBLE_DEVICES"] = "0"
        torch.multiprocessing.start_processes(rank, nprocs=3, start_method="fork")
    """
    assert run_script(tmp_path, script, imported=TORCH)[0].split() == ["1-3"] * 3
