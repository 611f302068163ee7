"""Accelerate, the Trainer and `datasets`, in one process and in the ranks under torchrun."""

import os
import pickle

import accelerate
import datasets
import torch
import transformers
from torch.utils.data import DataLoader as Stock
from torchdata.stateful_dataloader import StatefulDataLoader

import memsafe
from tests.integrations.loaders import Witnessed, engine_is_running, epochs
from tests.integrations.programs import CONTEXT, WORKERS, trial
from tests.integrations.programs.ranks import run_on_two_ranks_and_on_one

OPTIONS = {"num_workers": WORKERS, "multiprocessing_context": CONTEXT}


def loop(record, loader, after_prepare=lambda loader: loader):
    accelerator, model = accelerate.Accelerator(cpu=True), torch.nn.Linear(4, 1)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)
    loader = after_prepare(loader)
    for _ in range(2):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(record.loss(model, *batch))
            optimizer.step()
    return loader


def collate(samples):
    rows = torch.tensor([sample["row"] for sample in samples])
    return rows + torch.rand(rows.shape), rows[:, :1], torch.full((len(rows),), engine_is_running())


def table():
    return datasets.Dataset.from_dict({"number": range(24)}).map(lambda row: {"row": [row["number"] / 24] * 4})


def stream():
    return table().to_iterable_dataset(num_shards=4).filter(lambda row: row["number"] != 5)


def plain_loop(record, loader):
    model = torch.nn.Linear(4, 1)
    for epoch in range(2):
        if hasattr(loader.dataset, "set_epoch"):
            loader.dataset.set_epoch(epoch)
        for batch in loader:
            record.loss(model, *batch)


class Model(torch.nn.Module):
    def __init__(self, record):
        super().__init__()
        self.layer, self.record = torch.nn.Linear(4, 1), record

    def forward(self, rows, labels, by_engine):
        return {"loss": self.record.loss(self.layer, rows, labels, by_engine)}


def steady_columns(samples):
    """With no augmentation: the Trainer skips batches on resume without making them, on stock too."""
    rows = torch.tensor([sample["row"] for sample in samples])
    return {"rows": rows, "labels": rows[:, :1], "by_engine": torch.full((len(rows),), engine_is_running())}


class OwnLoaderTrainer(transformers.Trainer):
    def get_train_dataloader(self):
        return self.accelerator.prepare(memsafe.DataLoader(self.train_dataset, 3, collate_fn=steady_columns, **OPTIONS))


def train(record, dataset, resume_from=None, kind=transformers.Trainer):
    arguments = transformers.TrainingArguments(
        "trainer",
        per_device_train_batch_size=3,
        max_steps=10,
        learning_rate=0.1,
        save_steps=3,
        use_cpu=True,
        dataloader_num_workers=WORKERS,
        remove_unused_columns=False,
        disable_tqdm=True,
        report_to=[],
    )
    kind(Model(record), arguments, steady_columns, dataset).train(resume_from)


def try_accelerate():
    for name, kind in (("stock", Stock), ("dropped", memsafe.DataLoader), ("installed", memsafe.DataLoader)):
        with trial(f"accelerate/{name}", installed=name == "installed") as record:
            loop(record, kind(Witnessed(), 2, shuffle=True, **OPTIONS))
    with trial("accelerate/wrapped") as record:
        safe = memsafe.DataLoader(Witnessed(), 2, shuffle=True, memory_budget="1GiB", **OPTIONS)
        prepared = loop(record, safe, memsafe.wrap)
        record.notes = {"budget": prepared.memory_budget, "batches": prepared.stats().batches}
    with trial("accelerate/pickled") as record:
        wrapped = memsafe.wrap(accelerate.data_loader.DataLoaderShard(Witnessed(), batch_size=6), memory_budget="1GiB")
        copied = pickle.loads(pickle.dumps(wrapped))
        record.notes = {"budget": copied.memory_budget, "makers": [*epochs(copied)[1]]}
    for name, after_prepare in (("stock", lambda loader: loader), ("wrapped", memsafe.wrap)):
        with trial(f"accelerate stream/{name}") as record:
            loop(record, Stock(stream(), 2, collate_fn=collate, **OPTIONS), after_prepare)


def try_trainer(name, dataset):
    for how in ("stock", "installed"):
        with trial(f"{name}/{how}", installed=how == "installed") as record:
            train(record, dataset)
    with trial(f"{name}/resumed", installed=True) as record:
        train(record, dataset, "trainer/checkpoint-3")


def try_datasets():
    for name, kind in (("stock", Stock), ("safe", memsafe.DataLoader)):
        with trial(f"mapped/{name}") as record:
            plain_loop(record, kind(table(), 4, shuffle=True, collate_fn=collate, **OPTIONS))
        with trial(f"streaming/{name}") as record:
            plain_loop(record, kind(stream().shuffle(seed=1, buffer_size=5), 4, collate_fn=collate, **OPTIONS))
    with trial("streaming/resumed") as record:
        first, second = (memsafe.DataLoader(stream(), 4, collate_fn=collate, **OPTIONS) for _ in range(2))
        whole, states = zip(*((batch[1].tolist(), first.state_dict()) for batch in first), strict=True)
        second.load_state_dict(states[2])
        record.notes = {"whole": whole, "rest": [batch[1].tolist() for batch in second]}


def try_what_needs_no_ranks():
    try_datasets()
    try_trainer("trainer stream", stream())
    with trial("trainer/dropped") as record:
        train(record, table(), kind=OwnLoaderTrainer)
    with trial("accelerate/budget", installed=True) as record:
        try:
            loop(record, memsafe.DataLoader(Witnessed(), 2, num_workers=1, memory_budget=1000))
        except memsafe.MemoryLimitError as error:
            record.notes["refusal"] = str(error)
    with trial("torchdata") as record:
        try:
            memsafe.wrap(StatefulDataLoader(Witnessed()))
        except TypeError as error:
            record.notes["refusal"] = str(error)
        with memsafe.install():
            plain_loop(record, StatefulDataLoader(Witnessed()))


def main():
    try_accelerate()
    try_trainer("trainer", table())
    if "RANK" not in os.environ:
        try_what_needs_no_ranks()


if __name__ == "__main__":
    run_on_two_ranks_and_on_one(main)
