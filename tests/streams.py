"""Iterable datasets that keep their place in each of the usual ways."""

import random

import numpy as np
from torch.utils.data import IterableDataset

from tests.datasets import worker_identity
from tests.oracle import noise

ROWS = 23


def shard():
    return 100 * max(0, worker_identity()[0])


def buffered(rows, rng, size=5):
    buffer = []
    for row in rows:
        buffer.append(row)
        if len(buffer) == size:
            yield buffer.pop(rng.randrange(size))
    yield from buffer


class Plain(IterableDataset):
    def __iter__(self):
        return ((shard() + row, noise()) for row in range(ROWS))


class CountsStarts(IterableDataset):
    """As WebDataset's `detshuffle` does."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        yield from buffered(range(shard(), shard() + ROWS), random.Random(self.epoch))


class CountsEnds(IterableDataset):
    epoch = 0

    def __iter__(self):
        yield from buffered(range(shard(), shard() + ROWS), random.Random(self.epoch))
        self.epoch += 1


class HoldsGenerator(IterableDataset):
    def __init__(self):
        self.rng, self.order = np.random.default_rng(1), list(range(ROWS))

    def __iter__(self):
        self.rng.shuffle(self.order)
        return ((shard() + row, self.rng.random()) for row in self.order)


class Seeks(IterableDataset):
    """It goes on from a loaded state once, and otherwise starts again."""

    row = epoch = reads = 0
    resume = None

    def __iter__(self):
        self.row, self.resume = self.resume or 0, None
        while self.row < ROWS:
            self.row, self.reads = self.row + 1, self.reads + 1
            yield self.make(shard() + self.row - 1)
        self.row, self.epoch = 0, self.epoch + 1

    def make(self, row):
        return row, self.epoch, noise()

    def state_dict(self):
        return {"row": self.row, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.resume, self.epoch = state["row"], state["epoch"]


class Lossy(Seeks):
    """Its state leaves out the shuffle buffer, as Hugging Face's does."""

    def __iter__(self):
        return buffered(super().__iter__(), random.Random(0))


class SetsUpInIter(IterableDataset):
    def __iter__(self):
        self.place = {"row": shard(), "end": shard() + ROWS}
        return self

    def __next__(self):
        if self.place["row"] == self.place["end"]:
            raise StopIteration
        self.place["row"] += 1
        return self.place["row"], noise()

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place.update(state)


class SetsUpInGenerator(IterableDataset):
    """Its hooks fail until the first row has been asked for."""

    def __iter__(self):
        self.place = {"row": 0}
        for self.place["row"] in range(ROWS):
            yield shard() + self.place["row"]

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place.update(state)


class Raises(Plain):
    def __iter__(self):
        return map(lambda row: 60 // (row - 7), range(ROWS))  # noqa: C417  A generator would end at the error.


class Unseeded(IterableDataset):
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(10**6), ROWS))


REPEATABLE = [Plain, CountsStarts, CountsEnds, HoldsGenerator, Seeks, Lossy, SetsUpInIter, SetsUpInGenerator]
