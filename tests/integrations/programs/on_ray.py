"""The Ray Train example, and then more trials on its two workers."""

import contextlib
import functools
import io
import os

import torch
from torch.utils.data import DataLoader as Stock
from torch.utils.data import DistributedSampler

import memsafe
from examples import train_ray


def run_trials(folder):
    from ray.train.torch import prepare_data_loader

    from tests.integrations.loaders import Witnessed
    from tests.integrations.programs import WORKERS, trial

    def read(record, kind, *, own_sampler=False, **options):
        dataset, model = Witnessed(24), torch.nn.Linear(4, 1)
        order = {"sampler": DistributedSampler(dataset)} if own_sampler else {"shuffle": True}
        loader = prepare_data_loader(kind(dataset, 2, **order, **{"num_workers": WORKERS, **options}))
        for batch in loader:
            record.loss(model, *batch)
        record.notes["batches"] = loader.stats().batches if hasattr(loader, "stats") else None

    os.chdir(folder)
    with trial("example") as record, contextlib.redirect_stdout(io.StringIO()) as output:
        train_ray.train()
        memsafe.uninstall()
        record.notes["output"] = output.getvalue()
    for name, kind, installed, options in [
        ("stock", Stock, False, {}),
        ("installed", Stock, True, {}),
        ("safe", memsafe.DataLoader, True, {}),
        ("auto", memsafe.DataLoader, True, {"num_workers": "auto"}),
        ("own sampler", memsafe.DataLoader, False, {"own_sampler": True}),
        ("own sampler, installed", memsafe.DataLoader, True, {"own_sampler": True}),
        ("dropped", memsafe.DataLoader, False, {}),
    ]:
        with trial(name, installed=installed) as record:
            read(record, kind, **options)
    with trial("budget", installed=True) as record:
        try:
            read(record, memsafe.DataLoader, memory_budget=1000)
        except memsafe.MemoryLimitError as error:
            record.notes["refusal"] = str(error)
    with trial("shared") as record:
        shared = memsafe.SharedList.on_node("rows", lambda: [os.getpid()])
        torch.distributed.barrier()
        record.notes["builder"] = shared[0]


if __name__ == "__main__":
    train_ray.main(functools.partial(run_trials, os.getcwd()))
