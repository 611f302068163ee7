"""Data for the scripts beside it, which know nothing of memsafe."""

import os
import signal
import time

import torch

CORRUPT, HUNG, KILLED, LENGTH = 5, 10, 19, 32


def is_first_time(name):
    """Among all the processes of the job."""
    try:
        os.mkdir(name)
    except FileExistsError:
        return False
    return True


class Faulty(torch.utils.data.Dataset):
    def __len__(self):
        return LENGTH

    def __getitem__(self, index):
        if index == CORRUPT:
            raise OSError("image file is truncated")
        if index == HUNG and is_first_time("hung"):
            time.sleep(600)
        if index == KILLED and is_first_time("killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return {"rows": torch.rand(4), "labels": torch.tensor([float(index)])}


def note(labels):
    with open(f"seen{torch.distributed.get_rank()}.txt", "a") as file:
        print(*labels.flatten().int().tolist(), file=file)
