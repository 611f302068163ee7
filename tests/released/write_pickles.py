"""Writes `pickles/`. Run it with `python -m`, and memsafe 0.2.0 (de877ce) in place of this one.

Each file holds a pickle, and the batches that 0.2.0 itself gave after opening it.
"""

import gzip
import pickle
from pathlib import Path

import torch
from torch.utils.data import DataLoader as Stock

import memsafe

FOLDER = Path(__file__).parent / "pickles"


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return 1000 * index + int(torch.randint(1000, ()))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(12))


class Theirs(Stock):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.on_error = "log"


def two_epochs(loader):
    torch.manual_seed(0)
    return [[batch.tolist() for batch in loader] for _ in range(2)]


def build(dataset=None, **options):
    return memsafe.DataLoader(dataset or Noisy(), 3, **{"shuffle": dataset is None, "num_workers": 2} | options)


def used(loader):
    list(loader)
    return loader


def with_checkpoint(*arguments, **options):
    first, second = build(*arguments, **options), build(*arguments, **options)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    return second


def installed():
    with memsafe.install():
        return used(Stock(Noisy(), 3, shuffle=True))


def prepared(*, then_wrapped):
    import accelerate

    loader = accelerate.Accelerator(cpu=True).prepare(build(memory_budget="1GiB", num_workers=0, shuffle=False))
    return (memsafe.wrap(loader) if then_wrapped else loader).base_dataloader


LOADERS = {
    "plain": build,
    "auto": lambda: build(num_workers="auto"),
    "used": lambda: used(build()),
    "used-auto": lambda: used(build(num_workers="auto")),
    "used-direct": lambda: used(build(num_workers=0)),
    "checkpoint": with_checkpoint,
    "checkpoint-auto": lambda: with_checkpoint(num_workers="auto"),
    "checkpoint-direct": lambda: with_checkpoint(num_workers=0),
    "checkpoint-stream": lambda: with_checkpoint(Stream(), num_workers=1),
    "options": lambda: build(memory_budget="1GiB", exact=True),
    "wrapped": lambda: memsafe.wrap(Stock(Noisy(), 3)),
    "wrapped-options": lambda: memsafe.wrap(Theirs(Noisy(), 3), memory_budget="1GiB", exact=True),
    "installed": installed,
    "prepared": lambda: prepared(then_wrapped=False),
    "prepared-wrapped": lambda: prepared(then_wrapped=True),
    "shared-list": lambda: build(memsafe.SharedList(range(12))),
}


def write(name, value, expected):
    (FOLDER / f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps((pickle.dumps(value), expected)), mtime=0))


def main():
    assert not hasattr(memsafe, "loader_stats"), "this memsafe is too new"
    FOLDER.mkdir(exist_ok=True)
    for name, make in LOADERS.items():
        loader = make()
        write(name, loader, two_epochs(pickle.loads(pickle.dumps(loader))))
    lists = [memsafe.SharedList(items) for items in ([], ["a"], [{"box": [1.5, 2]}, None, b"abc"])]
    write("lists", lists, [list(each) for each in lists])
    loader = used(build())
    loader.num_workers = 1
    used(loader)
    assert loader.stats().plan_changes
    write("stats", loader.stats(), str(loader.stats()))
    write("plan", loader.plan, str(loader.plan))


if __name__ == "__main__":
    from tests.released import write_pickles  # So that the classes are not pickled as those of `__main__`.

    write_pickles.main()
