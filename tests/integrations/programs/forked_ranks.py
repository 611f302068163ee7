"""Forks gloo ranks from a process that has already imported what they need."""

import multiprocessing
import multiprocessing.connection
import os

from tests.scripts import free_port


def run_ranks(ranks, main, *arguments):
    """Call `main(rank, *arguments)` in each rank, with torchrun's variables. One rank's failure ends the others."""
    port, fork = free_port(), multiprocessing.get_context("fork")

    def be_rank(rank):
        if ranks > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        main(rank, *arguments)

    processes = [fork.Process(target=be_rank, args=(rank,)) for rank in range(ranks)]
    for process in processes:
        process.start()
    while not any(each.exitcode for each in processes) and (live := [it.sentinel for it in processes if it.is_alive()]):
        multiprocessing.connection.wait(live)
    for process in processes:
        process.kill()
        process.join()
    assert [process.exitcode for process in processes] == [0] * ranks
