"""Lightning in one process, and in the ranks of DDP under torchrun."""

import os

import lightning
import torch
from torch.utils.data import DataLoader as Stock
from torch.utils.data import IterableDataset, get_worker_info

import memsafe
from tests.integrations.loaders import Graphs, Witnessed
from tests.integrations.programs import CONTEXT, WORKERS, trial
from tests.integrations.programs.ranks import run_on_two_ranks_and_on_one

STEPS_IN_EPOCH = 4


def ranks():
    return int(os.environ.get("WORLD_SIZE", 1))


class Steady(Witnessed):
    """Its rows owe nothing to the global generator, which Lightning does not restore."""

    def __getitem__(self, index):
        with torch.random.fork_rng():
            torch.manual_seed(index)
            return super().__getitem__(index)


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        rows = range(info.id, 8, info.num_workers) if info else range(8)
        return (Steady(8)[row] for row in rows)


class Model(lightning.LightningModule):
    def __init__(self, record, make_loader):
        super().__init__()
        self.layer, self.record, self.make_loader = torch.nn.Linear(4, 1), record, make_loader

    def train_dataloader(self):
        return self.make_loader()

    def training_step(self, batch, _):
        self.record.notes["budget"] = getattr(self.trainer.train_dataloader, "memory_budget", None)
        return self.record.loss(self.layer, *batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def fit(record, make_loader, *, in_hook=True, save_in=None, resume_from=None, **options):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(save_in, "{step}", save_top_k=-1, every_n_train_steps=1)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks(),
        strategy="ddp" if ranks() > 1 else "auto",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=bool(save_in),
        callbacks=[saver] * bool(save_in),
        **{"max_epochs": 2, **options},
    )
    trainer.fit(Model(record, make_loader), None if in_hook else make_loader(), ckpt_path=resume_from)


def maker(kind, dataset_class=Witnessed, *, seeded=False, **options):
    """A seeded loader takes its shuffles and its workers' seeds from a generator that its state holds."""
    options = {"num_workers": WORKERS, "multiprocessing_context": CONTEXT, **options}
    dataset = dataset_class(2 * STEPS_IN_EPOCH * ranks())
    return lambda: kind(
        dataset, 2, shuffle=True, generator=torch.Generator().manual_seed(1) if seeded else None, **options
    )


def resume_everywhere(name, make_loader, steps, **options):
    with trial(f"{name}/whole") as record:
        fit(record, make_loader, save_in=name, **options)
    for step in steps:
        with trial(f"{name}/{step}") as record:
            fit(record, make_loader, resume_from=f"{name}/step={step}.ckpt", **options)


def main():
    for in_hook in (True, False):
        for name, make_loader in {
            "stock": maker(Stock),
            "safe": maker(memsafe.DataLoader, memory_budget="1GiB"),
            "installed": maker(Stock),
            "subclass": maker(Graphs),
            "wrapped": lambda: memsafe.wrap(maker(Graphs)(), memory_budget="1GiB"),
        }.items():
            with trial(f"{name}/{'hook' if in_hook else 'argument'}", installed=name == "installed") as record:
                fit(record, make_loader, in_hook=in_hook)
    # With no workers, augmentations come from the global generator.
    safe = maker(memsafe.DataLoader, Witnessed if WORKERS else Steady, seeded=True)
    resume_everywhere("map", safe, (2, 4, 5))
    resume_everywhere("limited", safe, (2, 3), limit_train_batches=3, max_steps=6)
    resume_everywhere("auto", maker(memsafe.DataLoader, seeded=True, num_workers="auto"), (2,))
    options = {"num_workers": WORKERS, "multiprocessing_context": CONTEXT}
    resume_everywhere("stream", lambda: memsafe.DataLoader(Stream(), 2, **options), (2, 3, 4))


if __name__ == "__main__":
    run_on_two_ranks_and_on_one(main)
