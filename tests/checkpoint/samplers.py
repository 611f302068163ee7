"""Samplers of the kinds that people write, for one process and for several ranks."""

import random

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, Sampler


class Shuffle(Sampler):
    """Repeats its order, by the epoch that it is given."""

    epoch = 0

    def __init__(self, rows):
        self.rows, self.epoch = rows, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return self.rows

    def __iter__(self):
        return iter(np.random.default_rng(self.epoch).permutation(self.rows))


class CountsAtStart:
    passes = 0

    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        self.passes += 1
        yield from random.Random(self.passes).sample(range(self.rows), self.rows)


class CountsAtEnd(CountsAtStart):
    def __iter__(self):
        yield from torch.randperm(self.rows, generator=torch.Generator().manual_seed(self.passes))
        self.passes += 1


class Lazy(CountsAtStart):
    """Shuffles each bucket as it gets there, from a generator that the loop draws from too."""

    def __iter__(self):
        for bucket in torch.arange(self.rows).split(7):
            yield from bucket[torch.randperm(len(bucket))].tolist()


class Unseeded(CountsAtStart):
    def __iter__(self):
        return iter(np.random.default_rng().permutation(self.rows))


class InPlace:
    def __init__(self, rows):
        self.order = list(range(rows))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class ByBudget:
    """A batch sampler whose number of batches depends on the order. It refills one list."""

    def __init__(self, sampler, budget):
        self.sampler, self.budget = sampler, budget

    def __iter__(self):
        batch = []
        for index in self.sampler:
            if batch and sum(int(each) % 5 + 1 for each in [*batch, index]) > self.budget:
                yield batch
                batch.clear()
            batch.append(index)
        yield from [batch] if batch else []


class Backwards(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Blocks(DistributedSampler):
    """Gives each rank one stretch of the order."""

    def __iter__(self):
        order = np.resize(np.random.default_rng(self.epoch).permutation(len(self.dataset)), self.total_size)
        return iter(order[self.rank * self.num_samples :][: self.num_samples])


class Holder(Sampler):
    def __init__(self, inner):
        self.inner = inner

    def __iter__(self):
        yield from self.inner


class AsDataset:
    def __init__(self, sampler):
        self._sampler = sampler

    def __len__(self):
        return len(self._sampler)


class Sharding(DistributedSampler):
    """Shuffles and shares out another sampler's order, as Lightning does."""

    def __init__(self, sampler, ranks, rank):
        super().__init__(AsDataset(sampler), ranks, rank)

    def __iter__(self):
        order = list(self.dataset._sampler)
        return (order[place] for place in super().__iter__())


class EveryNthBatch:
    """Shares out whole batches, and fills the last step from the first batches, as Accelerate does."""

    def __init__(self, sampler, batch_size, ranks, rank):
        self.batch_sampler = BatchSampler(sampler, batch_size, False)
        self.batch_size, self.num_processes, self.process_index = batch_size, ranks, rank

    def __iter__(self):
        order = [index for batch in self.batch_sampler for index in batch]
        order = np.resize(order, len(order) + -len(order) % (self.batch_size * self.num_processes))
        return iter(order.reshape(-1, self.num_processes, self.batch_size)[:, self.process_index].tolist())
