"""Loaders of the kinds that libraries define, and a way to tell who made a batch."""

import multiprocessing.context
import threading
import traceback

import torch
from torch.utils.data import DataLoader, Dataset
from torch.utils.data.dataloader import _SingleProcessDataLoaderIter


def engine_is_running():
    """Whether memsafe's engine called this, in a worker or in the loop's process."""
    return any(
        frame.f_globals["__name__"].startswith(("memsafe._loader.iterator", "memsafe._worker."))
        for frame, _ in traceback.walk_stack(None)
    )


class Witnessed(Dataset):
    """A row with a random augmentation, its label, and whether the engine asked for it."""

    def __init__(self, length=12):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.full((4,), index / self.length) + torch.rand(4), torch.tensor([index % 2.0]), engine_is_running()


def epochs(loader, count=2):
    """Every row of some seeded epochs, and the set of who made them."""
    torch.manual_seed(0)
    batches = [batch for _ in range(count) for batch in loader]
    return [batch[0].tolist() for batch in batches], {flag for batch in batches for flag in batch[-1].tolist()}


class Graphs(DataLoader):
    """Like PyG's and MONAI's: arguments of its own, and a collate function that it picks."""

    def __init__(self, dataset, batch_size=1, scale=2, **options):
        self.scale = scale
        options.pop("collate_fn", None)
        super().__init__(dataset, batch_size, collate_fn=Scaled(scale), **options)


class Scaled:
    def __init__(self, scale):
        self.scale = scale

    def __call__(self, samples):
        rows, *others = torch.utils.data.default_collate(samples)
        return [rows * self.scale, *others]


class Negating(DataLoader):
    """Calls stock's constructor by name, and changes each batch on its way out."""

    def __init__(self, *arguments, **options):
        DataLoader.__init__(self, *arguments, **options)

    def __iter__(self):
        return self._negated()

    def _negated(self):
        for rows, *others in super().__iter__():
            yield [-rows, *others]


class Endless(DataLoader):
    """Like timm's and Ultralytics': starts its iterator as it is built."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.iterator = super().__iter__()

    def __iter__(self):
        return self.iterator


class OwnIterator(DataLoader):
    def _get_iterator(self):
        return _SingleProcessDataLoaderIter(self)


class OwnLoop(DataLoader):
    def __iter__(self):
        return (self.collate_fn([self.dataset[index] for index in batch]) for batch in self.batch_sampler)


class Threads(multiprocessing.context.SpawnContext):
    """As MONAI's thread workers have it."""

    Process = threading.Thread
