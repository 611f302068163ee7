"""Lightning, the Trainer and a loop on Accelerate save on two ranks, and resume on three, one and two.

Each case runs once on each number of ranks in its plan, from a checkpoint of the run before.
"""

import contextlib
import gc
import json
import random
import warnings
from pathlib import Path
from typing import NamedTuple

import accelerate
import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader as Stock
from torch.utils.data import Dataset, IterableDataset
from transformers import Trainer, TrainerCallback, TrainingArguments

import memsafe
from tests.integrations.programs.forked_ranks import run_ranks

ROWS, EPOCHS = 48, 2
LAUNCHES = (2, 3, 1, 2)


class Rows(Dataset):
    def __init__(self, length=ROWS):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"rows": torch.tensor([range(self.length)[index], torch.rand(()).item()]), "input_ids": torch.ones(1)}


class Stream(IterableDataset):
    def __init__(self, rank=0, ranks=1):
        self.rows = range(rank, ROWS, ranks)

    def __iter__(self):
        return map(Rows().__getitem__, self.rows)


class Unseeded(Stream):
    def __len__(self):
        return ROWS

    def __iter__(self):
        return map(Rows().__getitem__, random.SystemRandom().sample(range(ROWS), ROWS))


class Run(NamedTuple):
    folder: Path
    source: Path | None
    step: int | None
    saves_at: int
    rank: int
    ranks: int
    seen: list

    def train_on(self, layer, rows):
        self.seen.append(rows.tolist())
        return layer(rows).square().mean() * 0


class Module(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.layer = run, torch.nn.Linear(2, 1)

    def training_step(self, batch, _):
        return self.run.train_on(self.layer, batch["rows"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def on_lightning(run, size, workers=0, kind=Stock, stream=None, is_uneven=False):
    lightning.seed_everything(0, verbose=False)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=run.ranks,
        strategy="ddp" if run.ranks > 1 else "auto",
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        callbacks=[ModelCheckpoint(run.folder, "{step}", save_top_k=-1, every_n_train_steps=run.saves_at)],
        max_epochs=EPOCHS,
        use_distributed_sampler=not is_uneven,
    )
    data = stream(run.rank, run.ranks) if stream else Rows(ROWS - size * run.rank * is_uneven)
    with memsafe.install(even_ranks=is_uneven) if kind is Stock else contextlib.nullcontext():
        loader = kind(data, size, shuffle=not stream, num_workers=workers)
        trainer.fit(Module(run), loader, ckpt_path=run.source and run.source / f"step={run.step}.ckpt")


class Model(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.layer = run, torch.nn.Linear(2, 1)

    def forward(self, rows):
        return {"loss": self.run.train_on(self.layer, rows)}


class Saver(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_save = state.global_step == self.step


def on_trainer(run, size, workers=0, accumulated=1, stream=None, max_steps=-1, length=ROWS, **options):
    arguments = TrainingArguments(
        run.folder,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=accumulated,
        dataloader_num_workers=workers,
        num_train_epochs=EPOCHS,
        max_steps=max_steps,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    trainer = Trainer(Model(run), arguments, train_dataset=stream() if stream else Rows(length))
    trainer.add_callback(Saver(run.saves_at))
    with memsafe.install():
        trainer.train(run.source and str(run.source / f"checkpoint-{run.step}"))


def on_accelerate(run, size, workers=0, skips=None, stream=None):
    """`skips` is "helper" for `skip_first_batches`, and "by hand" for `continue`. Evaluations are cut short."""
    torch.manual_seed(0)
    with memsafe.install():
        accelerator, model = accelerate.Accelerator(cpu=True), Model(run)
        data = stream() if stream else Rows()
        loader = Stock(data, size, shuffle=not stream, num_workers=workers, persistent_workers=workers > 0)
        model, _, loader, evaluation = accelerator.prepare(
            model, torch.optim.SGD(model.parameters(), 0.1), loader, Stock(range(ROWS), 2)
        )
        step, first_epoch, done = run.step or 0, 0, 0
        if run.source:
            accelerator.load_state(str(run.source / str(step)))
            first_epoch, done = json.loads((run.source / f"{step}.json").read_text())
        for epoch in range(first_epoch, EPOCHS):
            batches = accelerator.skip_first_batches(loader, done) if done and skips == "helper" else loader
            for number, batch in enumerate(batches, 1 + done * (skips != "by hand")):
                if skips == "by hand" and number <= done:
                    continue
                accelerator.backward(model(batch["rows"])["loss"])
                with torch.random.fork_rng():
                    assert next(iter(evaluation)).tolist() == [2 * run.rank, 2 * run.rank + 1]
                if (step := step + 1) == run.saves_at:
                    accelerator.save_state(str(run.folder / str(step)))
                    (run.folder / f"{step}.json").write_text(json.dumps([epoch, number]))
            done = 0


def plan(train, first, *later, **options):
    """`later` has, for each resume: the launch, the step of the checkpoint, and the settings."""
    return [(train, launch, step, options | settings) for launch, step, settings in [(0, None, first), *later]]


def size(batch_size, **others):
    return {"size": batch_size, **others}


TO_3, TO_1, TO_2 = 1, 2, 3
PLANS = {
    "lightning 2-3": plan(on_lightning, size(4), (TO_3, 3, size(2, workers=1)), kind=memsafe.DataLoader),
    "lightning 2-1-2": plan(on_lightning, size(4), (TO_1, 3, size(6)), (TO_2, 5, size(3))),
    "lightning 2-3 late": plan(on_lightning, size(3), (TO_3, 14, size(4))),
    "lightning 2-1 at the end": plan(on_lightning, size(8), (TO_1, 3, size(8)), kind=memsafe.DataLoader),
    "lightning stream": plan(on_lightning, size(8), (TO_1, 2, size(16)), stream=Stream),
    "lightning unseeded": plan(on_lightning, size(12), (TO_2, 2, size(12)), stream=Unseeded),
    "lightning uneven": plan(on_lightning, size(12), is_uneven=True),
    "trainer 2-3": plan(on_trainer, size(4), (TO_3, 3, size(4, workers=1))),
    "trainer 2-1-2": plan(on_trainer, size(4), (TO_1, 3, size(2, accumulated=3)), (TO_2, 5, size(3))),
    "trainer 2-3 late": plan(on_trainer, size(3), (TO_3, 14, size(4))),
    "trainer 2-1 at the end": plan(on_trainer, size(8), (TO_1, 3, size(8))),
    "trainer 2-1 by steps": plan(on_trainer, size(8, max_steps=3), (TO_1, 2, size(16, max_steps=6))),
    "trainer grouped": plan(on_trainer, size(4), (TO_3, 3, size(8)), train_sampling_strategy="group_by_length"),
    "trainer dispatched": plan(on_trainer, size(4, max_steps=4), (TO_3, 3, size(4, max_steps=9)), stream=Stream),
    "trainer stream": plan(on_trainer, size(8, max_steps=2), (TO_1, 2, size(16, max_steps=8)), stream=Stream),
    "trainer unseeded": plan(on_trainer, size(6), (TO_2, 2, size(6)), stream=Unseeded),
    "trainer other data": plan(on_trainer, size(12), (TO_2, 1, size(12, length=2 * ROWS))),
    "accelerate": plan(on_accelerate, size(8), (TO_2, 2, size(8))),
    "accelerate skipping": plan(on_accelerate, size(8), (TO_2, 1, size(8)), skips="helper", workers=1),
    "accelerate skipping to the end": plan(on_accelerate, size(8), (TO_2, 3, size(8)), skips="helper"),
    "accelerate stream": plan(on_accelerate, size(8), (TO_2, 1, size(8)), skips="helper", stream=Stream),
    "accelerate 2-3-1": plan(on_accelerate, size(6), (TO_3, 1, size(4)), (TO_1, 2, size(12)), skips="helper"),
    "accelerate 2-1": plan(on_accelerate, size(8), (TO_1, 1, size(16))),
    "accelerate by hand": plan(on_accelerate, size(4), (TO_2, 2, size(4)), skips="by hand"),
}


def be_rank(rank, launch):
    for name, runs in PLANS.items():
        for number, (train, own_launch, step, settings) in enumerate(runs):
            if own_launch != launch:
                continue
            source = Path(name, str(number - 1)) if number else None
            saves_at = runs[number + 1][2] if runs[number + 1 :] else 0
            run = Run(Path(name, str(number)), source, step, saves_at, rank, LAUNCHES[launch], [])
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                train(run, **settings)
            said = [str(each.message) for each in caught if each.category is memsafe.MemsafeWarning]
            kept = (saves_at - (step or 0)) * settings.get("accumulated", 1) if saves_at else len(run.seen)
            notes = {"kept": run.seen[:kept], "later": run.seen[kept:], "warnings": said}
            Path(name, f"{number}.{rank}.json").write_text(json.dumps(notes))
            accelerate.state.AcceleratorState._reset_state(True)


if __name__ == "__main__":
    memsafe.DataLoader(range(1))  # Imports the engine once.
    torch.optim.SGD([torch.ones(1)])  # And what an optimizer imports.
    gc.freeze()  # A rank's collections would copy all of this process's pages.
    for name in PLANS:
        Path(name).mkdir()
    for launch, ranks in enumerate(LAUNCHES):
        run_ranks(ranks, be_rank, launch)
