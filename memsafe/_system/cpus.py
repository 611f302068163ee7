"""How many CPUs there are to use, and each rank's share of them."""

from memsafe._system.current import host
from memsafe._system.environment import for_this_node, number, slurm_tasks
from memsafe._system.ranks import local_ranks


def usable_cpus() -> int:
    """The CPUs that this process may keep busy. Other ranks on the node may be using the same ones."""
    limits = (
        host.cpus(),
        number("SLURM_CPUS_ON_NODE") or for_this_node("SLURM_JOB_CPUS_PER_NODE"),
        number("SLURM_CPUS_PER_TASK") * (slurm_tasks() or 1),
    )
    return min((limit for limit in limits if limit), default=1)


def cpus_per_rank() -> int:
    """This rank's share of the CPUs. Dividing is not enough: srun may have bound each task to its share already."""
    cpus, ranks = usable_cpus(), local_ranks()
    if ranks == slurm_tasks():
        allotted = number("SLURM_CPUS_PER_TASK") or number("SLURM_CPUS_ON_NODE") // ranks
        if allotted:
            return min(cpus, allotted)
    return max(1, cpus // ranks)
