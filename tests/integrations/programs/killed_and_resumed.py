"""Two ranks of Lightning or of the Trainer run unbroken, run until SIGKILL, and resume.

Ranks are forked from this process, to spare them the imports. One case of each framework is killed. The others resume,
also in new processes, from the checkpoints of their unbroken runs.
"""

import contextlib
import functools
import json
import multiprocessing
import os
import random
import signal
import socket
import time
import warnings
from pathlib import Path
from unittest import mock

import datasets
import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from transformers import Trainer, TrainingArguments

import memsafe
from memsafe._integrations import prepared_loaders

RANKS, STEPS_IN_EPOCH, EPOCHS, KILLED_AFTER_STEP = 2, 4, 3, 6
ROWS = 2 * RANKS * STEPS_IN_EPOCH


class Run:
    """What one rank saw. It is written as it happens, since the rank may be killed."""

    def __init__(self, case, name, rank):
        self.case, self.name, self.rank, self.steps = case, name, rank, 0
        self.folder = f"{case}/{name}"
        self.resumes_at = int(name) if name.isdecimal() else None
        self.source = f"{case}/{'killed' if case.endswith('-workers') else 'whole'}"

    def note(self, kind, value):
        with open(f"{self.case}/{self.name}.{self.rank}.jsonl", "a") as file:
            file.write(json.dumps([kind, value]) + "\n")

    def step(self, layer, rows):
        if self.name == "killed" and self.steps == KILLED_AFTER_STEP:
            torch.distributed.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        self.steps += 1
        self.note("batches", rows.tolist())
        return layer(torch.nn.functional.dropout(rows.float())).square().mean()


class Augmented(Dataset):
    def __init__(self, run):
        self.note, self.held = run.note, np.random.default_rng(run.rank)

    def __len__(self):
        return ROWS

    def __getitem__(self, index):
        self.note("reads", index)
        draws = [torch.rand(()).item(), np.random.rand(), random.random(), self.held.random()]
        return {"rows": torch.tensor([index, *draws], dtype=torch.float64)}


class Stream(IterableDataset):
    """It can seek, and each epoch has other rows."""

    def __init__(self, run, length):
        self.length, self.epoch, self.given = length, 0, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        info = get_worker_info()
        rows = range(info.id, self.length, info.num_workers) if info else range(self.length)
        for row in rows[self.given :]:
            self.given += 1
            yield {"rows": torch.tensor([row, self.epoch, torch.rand(()).item(), np.random.rand(), random.random()])}
        self.given = 0

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.given = state["given"]


class OddStream(Stream):
    def state_dict(self):
        return {"given": self.given, "not plain": Path()}


class Module(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.layer = run, torch.nn.Linear(5, 1)

    def on_train_start(self):
        torch.rand(1)

    def training_step(self, batch, _):
        if not self.run.rank and self.run.case == "lightning-workers":
            self.trainer.train_dataloader.state_dict()  # It must wait for no other rank.
        if self.run.case == "lightning-error" and self.global_step == 2:
            raise ZeroDivisionError
        return self.run.step(
            self.layer, torch.cat([each["rows"] for each in batch]) if type(batch) is list else batch["rows"]
        )

    def validation_step(self, *_):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1e-3)


def on_lightning(
    run, dataset=Augmented, every_step=True, kind=memsafe.DataLoader, callbacks=(), trainer_options=(), **loader_options
):
    lightning.seed_everything(7 + run.rank, workers=True)
    saver = ModelCheckpoint(run.folder, "{step}", save_top_k=-1, every_n_train_steps=1 if every_step else None)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=RANKS,
        strategy="ddp",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[saver, *callbacks],
        max_epochs=EPOCHS,
        **dict(trainer_options),
    )
    loader = kind(dataset(run), 2, shuffle=dataset is Augmented, **loader_options)
    path = run.resumes_at and f"{run.source}/step={run.resumes_at}.ckpt"
    if run.case == "lightning-two-loaders":  # The shorter starts again within each epoch.
        loader = [loader, kind(torch.utils.data.Subset(Augmented(run), range(ROWS - 4)), 2, shuffle=True)]
    validation = torch.utils.data.DataLoader(range(2)) if run.case == "lightning-validated" else None
    trainer.fit(Module(run), loader, validation, ckpt_path=path, weights_only=True)


def on_lightning_installed(run, **options):
    """The last resume is without memsafe."""
    with memsafe.install() if run.resumes_at != 11 else contextlib.nullcontext():
        on_lightning(run, kind=torch.utils.data.DataLoader, **options)


class JoinsTheBarrier(lightning.Callback):
    def on_exception(self, trainer, *_):
        trainer.strategy.barrier()


def on_lightning_with_an_error(run):
    """Only rank 0 saves."""
    with contextlib.suppress(ZeroDivisionError):
        on_lightning(
            run, every_step=False, callbacks=[JoinsTheBarrier() if run.rank else OnExceptionCheckpoint(run.folder)]
        )


class Model(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.layer = run, torch.nn.Linear(5, 1)

    def forward(self, rows):
        return {"loss": self.run.step(self.layer, rows) if self.training else rows.sum()}


def on_trainer(run, dataset=Augmented, workers=2, accumulated=1, auto=None, **options):
    arguments = TrainingArguments(
        run.folder,
        per_device_train_batch_size=2 // accumulated,
        gradient_accumulation_steps=accumulated,
        max_steps=EPOCHS * STEPS_IN_EPOCH,
        save_steps=1,
        seed=7 + run.rank,
        data_seed=0,
        use_cpu=True,
        dataloader_num_workers=workers,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    trainer = Trainer(Model(run), arguments, None, dataset(run), [{"rows": torch.ones(5)}] * 2)
    with memsafe.install(num_workers=auto):
        trainer.train(run.resumes_at and f"{run.source}/checkpoint-{run.resumes_at}")


def on_trainer_without_one_file(run):
    """The rank that has no file looks for it first in one resume, and last in the other."""
    read = prepared_loaders.read

    def read_late(*arguments):
        time.sleep(0.5 * (run.rank == run.resumes_at % 2))
        return read(*arguments)

    if run.resumes_at:
        Path(f"{run.source}/checkpoint-{run.resumes_at}/loader_state_1.pth").unlink(missing_ok=True)
    with mock.patch.object(prepared_loaders, "read", read_late):
        on_trainer(run, functools.partial(Stream, length=2 * ROWS), workers=0)


def shuffled_table(run):
    def augment(row):
        return {"rows": torch.tensor([row["number"], *torch.rand(4)])}

    rows = datasets.Dataset.from_dict({"number": range(ROWS)}).to_iterable_dataset(num_shards=4)
    return rows.shuffle(seed=0, buffer_size=3).map(augment, remove_columns="number")


def case(train, *steps, **options):
    return functools.partial(train, **options), steps


PERSISTENT = {"num_workers": 2, "persistent_workers": True}
RANKS_STREAM, WHOLE_STREAM = (functools.partial(Stream, length=length) for length in (ROWS // RANKS, ROWS - 2))
CASES = {
    "lightning-workers": case(on_lightning, 4, 6, num_workers=2),
    "lightning-persistent": case(on_lightning, 6, **PERSISTENT),
    "lightning-direct": case(on_lightning, 2, 4),
    "lightning-auto": case(on_lightning, 6, num_workers="auto"),
    "lightning-epoch-end": case(on_lightning, 4, every_step=False, num_workers=1),
    "lightning-validated": case(on_lightning, 4, 6, every_step=False, trainer_options={"val_check_interval": 2}),
    "lightning-two-loaders": case(on_lightning, 3, 4),
    "lightning-limited": case(on_lightning, 3, trainer_options={"limit_train_batches": 3}, **PERSISTENT),
    "lightning-stream": case(on_lightning, 4, 6, dataset=RANKS_STREAM, num_workers=1),
    "lightning-direct-stream": case(on_lightning, 3, dataset=RANKS_STREAM),
    "lightning-installed": case(on_lightning_installed, 4, 6, 11, **PERSISTENT),
    "lightning-installed-stream": case(on_lightning_installed, 6, dataset=RANKS_STREAM),
    "lightning-installed-odd": case(on_lightning_installed, 2, dataset=functools.partial(OddStream, length=8)),
    "lightning-error": case(on_lightning_with_an_error),
    "trainer-workers": case(on_trainer, 4, 6, eval_strategy="epoch"),
    "trainer-persistent": case(on_trainer, 4, 6, accumulated=2, dataloader_persistent_workers=True),
    "trainer-direct": case(on_trainer, 3, 6, workers=0),
    "trainer-auto": case(on_trainer, 6, workers=0, auto="auto"),
    "trainer-stream": case(on_trainer, 3, 4, 6, dataset=WHOLE_STREAM, workers=0),
    "trainer-datasets": case(on_trainer, 6, dataset=shuffled_table),
    "trainer-missing": case(on_trainer_without_one_file, 2, 3),
}


def be_rank(rank, port, runs):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    for name, run_name in runs:
        run = Run(name, run_name, rank)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            CASES[name][0](run)
        for each in caught:
            if each.category is memsafe.MemsafeWarning and "dataset.held" not in str(each.message):
                run.note("warnings", str(each.message))
        torch.distributed.barrier()


def launch(runs, exit_code=0):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=be_rank, args=(rank, port, runs)) for rank in range(RANKS)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [exit_code] * RANKS, runs


if __name__ == "__main__":
    memsafe.DataLoader(range(1))  # Imports the engine once.
    for name in CASES:
        os.mkdir(name)
    for framework in ("lightning", "trainer"):
        names = [name for name in CASES if name.startswith(framework)]
        launch([(name, "whole") for name in names])
        launch([(f"{framework}-workers", "killed")], -signal.SIGKILL)
        launch([(name, str(step)) for name in names for step in CASES[name][1]])
