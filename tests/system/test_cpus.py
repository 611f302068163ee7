import os

import pytest

from memsafe._system import cpus_per_rank, local_ranks, usable_cpus
from memsafe._system.current import host

JOB = ("RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_ADDR")


@pytest.fixture
def launch(monkeypatch):
    def launch(variables, allowed_cpus=32):
        for name in list(os.environ):
            if name.startswith(("SLURM_", "OMPI_", "MPI_", "MV2_", "LOCAL_", "CUDA_VISIBLE", "KUBERNETES_", *JOB)):
                monkeypatch.delenv(name)
        for assignment in variables.split():
            monkeypatch.setenv(*assignment.split("="))
        monkeypatch.setattr(host, "has_nvidia_driver", lambda: False)
        monkeypatch.setattr(host, "cpus", lambda: allowed_cpus)

    return launch


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ("", 1),
        ("LOCAL_WORLD_SIZE=8", 8),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4", 4),
        ("MPI_LOCALNRANKS=3", 3),
        ("LOCAL_WORLD_SIZE=8 SLURM_STEP_TASKS_PER_NODE=1(x2)", 8),
        ("LOCAL_WORLD_SIZE=many MPI_LOCALNRANKS=3", 3),
        ("SLURM_NTASKS_PER_NODE=4", 4),
        ("SLURM_TASKS_PER_NODE=24(x2)", 24),
        ("SLURM_TASKS_PER_NODE=4(x2),3,2 SLURM_NODEID=1", 4),
        ("SLURM_TASKS_PER_NODE=4(x2),3,2 SLURM_NODEID=2", 3),
        ("SLURM_TASKS_PER_NODE=4(x2),3,2 SLURM_NODEID=9", 2),
        ("SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_TASKS_PER_NODE=8 SLURM_STEP_TASKS_PER_NODE=2", 2),
        ("SLURM_JOB_ID=7 SLURM_TASKS_PER_NODE=24", 1),
        ("LOCAL_SIZE=4 WORLD_SIZE=16", 4),
        ("WORLD_SIZE=8", 1),
        ("WORLD_SIZE=8 LOCAL_RANK=0 NODE_RANK=0", 8),
        ("WORLD_SIZE=8 LOCAL_RANK=0 MASTER_ADDR=127.0.0.1 CUDA_VISIBLE_DEVICES=0", 8),
        ("WORLD_SIZE=8 LOCAL_RANK=0 MASTER_ADDR=localhost SLURM_TASKS_PER_NODE=1", 8),
        ("WORLD_SIZE=16 LOCAL_RANK=0 NODE_RANK=1", 8),
        ("WORLD_SIZE=16 LOCAL_RANK=0 MASTER_ADDR=node0 CUDA_VISIBLE_DEVICES=0,1,2,3", 4),
        ("WORLD_SIZE=16 LOCAL_RANK=2 MASTER_ADDR=node0 CUDA_VISIBLE_DEVICES=2", 3),
        ("WORLD_SIZE=16 RANK=3 MASTER_ADDR=node0 CUDA_VISIBLE_DEVICES=0,1 SLURM_TASKS_PER_NODE=1(x16)", 1),
        ("WORLD_SIZE=16 RANK=3 MASTER_ADDR=pod0", 1),
        ("WORLD_SIZE=16 RANK=0 MASTER_ADDR=localhost KUBERNETES_SERVICE_HOST=cluster", 1),
    ],
)
def test_local_ranks_come_from_the_innermost_launcher(launch, variables, ranks):
    launch(variables)
    assert local_ranks() == ranks


@pytest.mark.parametrize("value", ["", "0", "-2", "2.5", "two", "4(x", "(x2)", "4,,2", "²"])
def test_bad_values_are_ignored(launch, value):
    names = ("LOCAL_WORLD_SIZE", "SLURM_TASKS_PER_NODE", "SLURM_CPUS_PER_TASK", "SLURM_JOB_CPUS_PER_NODE")
    launch(" ".join(f"{name}={value}" for name in names))
    assert (local_ranks(), usable_cpus(), cpus_per_rank()) == (1, 32, 32)


@pytest.mark.parametrize(
    ("variables", "allowed", "usable", "share"),
    [
        ("LOCAL_WORLD_SIZE=4", 32, 32, 8),
        ("LOCAL_WORLD_SIZE=8", 2, 2, 1),
        ("SLURM_CPUS_ON_NODE=12", 32, 12, 12),
        ("SLURM_CPUS_ON_NODE=64", 32, 32, 32),
        ("SLURM_JOB_CPUS_PER_NODE=24(x2),16 SLURM_NODEID=2", 32, 16, 16),
        ("SLURM_CPUS_PER_TASK=16 SLURM_TASKS_PER_NODE=1 LOCAL_WORLD_SIZE=4", 32, 16, 4),
        ("SLURM_CPUS_PER_TASK=6 SLURM_TASKS_PER_NODE=4", 32, 24, 6),
        ("SLURM_CPUS_PER_TASK=6 SLURM_TASKS_PER_NODE=4", 6, 6, 6),
        ("SLURM_CPUS_ON_NODE=24 SLURM_TASKS_PER_NODE=4", 6, 6, 6),
    ],
)
def test_cpus_are_capped_by_slurm_and_shared_out_once(launch, variables, allowed, usable, share):
    launch(variables, allowed)
    assert (usable_cpus(), cpus_per_rank()) == (usable, share)
