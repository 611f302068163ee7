"""Plain DDP that knows nothing of memsafe, for `memsafe run`."""

import contextlib
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from tests.integrations.loaders import Witnessed


def train():
    torch.manual_seed(0)
    dataset, model = Witnessed(16), torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    loader = DataLoader(dataset, 2, sampler=DistributedSampler(dataset), num_workers=2 * (sys.platform == "linux"))
    optimizer, losses, makers = torch.optim.SGD(model.parameters(), 0.1), [], set()
    for epoch in range(2):
        loader.sampler.set_epoch(epoch)
        for rows, labels, by_engine in loader:
            optimizer.zero_grad()
            loss = torch.nn.functional.mse_loss(model(rows), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
            makers |= set(by_engine.tolist())
    return {"losses": losses, "makers": sorted(makers), "warnings": []}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    trials = {"run": train()}
    with contextlib.suppress(KeyError):
        sys.modules["memsafe"].uninstall()
    trials["stock"] = train()
    Path(f"rank{dist.get_rank()}.json").write_text(json.dumps(trials))
    dist.destroy_process_group()
