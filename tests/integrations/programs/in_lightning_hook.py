"""Lightning's DDP rebuilds a loader whose class was first imported inside `train_dataloader`. Each trial is a fork."""

import json
import multiprocessing
import sys
from pathlib import Path

import lightning
import torch
from torch.utils.data import DataLoader as Stock

import memsafe

ROWS = torch.arange(8.0)[:, None]
OPTIONS = {"memory_budget": "1GiB", "exact": True}


def subclass(base, **options):
    class Pairs(base):
        def __init__(self, dataset, **keywords):
            super().__init__(dataset, **{**keywords, "batch_size": 2})

    return Pairs(ROWS, shuffle=True, **options)


def installed():
    memsafe.install()
    return Stock(ROWS, 2, shuffle=True)


LOADERS = {
    "stock": lambda: Stock(ROWS, 2, shuffle=True),
    "safe": lambda: memsafe.DataLoader(ROWS, 2, shuffle=True, **OPTIONS),
    "auto": lambda: memsafe.DataLoader(ROWS, 2, shuffle=True, num_workers="auto", **OPTIONS),
    "subclass": lambda: subclass(memsafe.DataLoader, **OPTIONS),
    "wrapped": lambda: memsafe.wrap(Stock(ROWS, 2, shuffle=True), **OPTIONS),
    "wrapped, auto": lambda: memsafe.wrap(Stock(ROWS, 2, shuffle=True), num_workers="auto", **OPTIONS),
    "wrapped subclass": lambda: memsafe.wrap(subclass(Stock), **OPTIONS),
    "rewrapped": lambda: memsafe.wrap(memsafe.DataLoader(ROWS, 2, shuffle=True, memory_budget="2GiB"), **OPTIONS),
    "installed": installed,
    "subclass, made early": lambda: subclass(memsafe.DataLoader, **OPTIONS),
}


class Model(lightning.LightningModule):
    def __init__(self, name):
        super().__init__()
        self.layer, self.name, self.rows = torch.nn.Linear(1, 1), name, []
        self.early = LOADERS[name]() if name.endswith("made early") else None

    def train_dataloader(self):
        assert self.early or "memsafe._dataloader" not in sys.modules
        return self.early or LOADERS[self.name]()

    def training_step(self, batch, _):
        self.rows.append(batch.flatten().tolist())
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(name):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer, model = lightning.Trainer(accelerator="cpu", devices=1, strategy="ddp", max_epochs=1, **quiet), Model(name)
    trainer.fit(model)
    loader = trainer.train_dataloader
    seen = {
        "rows": model.rows,
        "sampler": type(loader.sampler).__name__,
        "options": [getattr(loader, option, None) for option in OPTIONS],
        "auto": "auto" in repr(loader),
        "by_engine": hasattr(loader, "stats") and loader.stats().batches == len(model.rows),
    }
    Path(name).write_text(json.dumps(seen))


if __name__ == "__main__":
    torch.optim.SGD([torch.ones(1)], 0.1)  # The first optimizer imports much of torch, which each fork would do again.
    for name in LOADERS:
        process = multiprocessing.get_context("fork").Process(target=fit, args=(name,))
        process.start()
        process.join()
        assert process.exitcode == 0, name
    Path("trials.json").write_text(json.dumps({name: json.loads(Path(name).read_text()) for name in LOADERS}))
