"""All that needs a Ray cluster, on one: the tests of `executor="ray"`, the Ray Train example, and more trials there.

With arguments, which are pytest's, it runs only those tests: `python -m tests.integrations.programs.on_ray -x`.
"""

import contextlib
import functools
import io
import os
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader as Stock
from torch.utils.data import DistributedSampler

import memsafe
from examples import train_ray
from tests import warm_ray
from tests.scripts import ROOT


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
        ("actors", memsafe.DataLoader, True, {"executor": "ray"}),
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


def run_tests(*arguments):
    """They run here and not with the suite, whose many forks would share the sockets of a process that uses Ray."""
    files = [str(ROOT / "tests" / "executors" / name) for name in ("test_contract.py", "on_ray.py")]
    return pytest.main([*files, "-k", "ray", "-q", "-p", "no:cacheprovider", *arguments])


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        with stack.enter_context(warm_ray.server())():
            results = stack.enter_context(train_ray.private_cluster(cpus=6))
        if sys.argv[1:]:
            sys.exit(run_tests(*sys.argv[1:]))
        with Path("tests.txt").open("w") as report, contextlib.redirect_stdout(report):
            run_tests("-rA", "--show-capture=no")
        train_ray.fit(functools.partial(run_trials, os.getcwd()), results)
