"""Three ranks run loops over uneven loaders, and write what each loop returned and warned of."""

import functools
import itertools
import json
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader as Stock
from torch.utils.data import IterableDataset

import memsafe
from memsafe._loader import even_ranks, uneven_ranks
from memsafe._torch import torch_private
from tests.integrations.programs.forked_ranks import run_ranks
from tests.scripts import eventually

COUNTS = (5, 3, 5)
SHORT_RANK = 1
CASES = {}
said = []
uneven_ranks.TICK_SECONDS = 0.03


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(torch.ones(self.length, 1))

    def __len__(self):
        raise AssertionError("stock does not ask for the length")


def make_loader(stream_class, length, kind=memsafe.DataLoader, **options):
    return kind(stream_class(length), **options)


def case(loop):
    CASES[loop.__name__] = loop
    return loop


def step(value=1):
    dist.all_reduce(total := torch.tensor(value))
    return int(total)


def dawdle(rank, slow_rank=SHORT_RANK):
    """Keep the other ranks waiting for several times as long as a warning takes."""
    time.sleep(12 * uneven_ranks.TICK_SECONDS * (rank == slow_rank))


def prefetched(loader):
    for batch, _ in itertools.pairwise(itertools.chain(batches := iter(loader), [None])):
        yield batch
    del batches


def hang(rank, loader, epochs=1):
    """The short rank answers the others' last collectives only after they have warned."""
    for _ in range(epochs):
        for _ in loader():
            step()
    if rank == SHORT_RANK:
        eventually(lambda: len(list(Path().glob("warned.*"))) == 2, 10)
        for _ in range(epochs * (COUNTS[0] - COUNTS[rank])):
            step()


@case
def hang_on_stream(rank, make):
    hang(rank, functools.partial(make, COUNTS[rank], num_workers=1))


@case
def hang_after_several_epochs(rank, make):
    hang(rank, functools.partial(make, COUNTS[rank]), epochs=2)


@case
def hang_behind_a_prefetcher(rank, make):
    for _ in prefetched(make(3 + (rank != SHORT_RANK))):
        step()
    if rank == SHORT_RANK:
        eventually(lambda: len(list(Path().glob("warned.*"))) == 2, 10)
        step()


@case
def hang_under_install_after_a_loader_on_one_rank(rank, make):
    with memsafe.install():
        for _ in make(7, Stock) if rank == 0 else ():
            pass
        hang(rank, functools.partial(make, COUNTS[rank], Stock))


@case
def harmless_loader_on_one_rank(rank, make):
    for _ in range(2):
        for _ in make(3):
            step()
        for _ in make(1) if rank == 0 else ():
            pass
        dawdle(rank, 0)


@case
def harmless_validation(rank, make):
    for number, _ in enumerate(loader := make(COUNTS[rank], num_workers=1, persistent_workers=True)):
        if number == 0:
            step()  # As DDP sends its buffers once.
    dawdle(rank)
    step()
    del loader


@case
def harmless_join(rank, make):
    model = DistributedDataParallel(torch.nn.Linear(1, 1))
    with model.join():
        for number, batch in enumerate(prefetched(make(COUNTS[rank]))):
            if number == 3:
                dawdle(rank, 2)
            model(batch).sum().backward()
    dawdle(rank)


@case
def harmless_flag(rank, make):
    batches = iter(make(COUNTS[rank]))
    while not step(int(next(batches, None) is None)):
        pass
    dawdle(rank)
    step()


@case
def harmless_cycle(rank, make):
    batches = itertools.chain.from_iterable(itertools.repeat(make(COUNTS[rank])))
    for number, _ in enumerate(itertools.islice(batches, 6)):
        if number == 4:
            dawdle(rank)
        step()


def trained(loader):
    """The number of batches, and the number of collectives."""
    before = torch_private.collectives_started()
    return sum(step() // 3 for _ in loader), torch_private.collectives_started() - before


@case
def even_with_each_kind_of_worker(rank, make):
    ways = {}, {"num_workers": 1}, {"num_workers": 1, "persistent_workers": True}
    return [trained(loader) for way in ways for loader in [make(COUNTS[rank], even_ranks=True, **way)] * 2]


@case
def even_with_no_collective(rank, make):
    return [sum(1 for _ in make(length, even_ranks=True)) for length in (COUNTS[rank], rank, 4)]


@case
def even_under_install_with_a_loader_on_one_rank(rank, make):
    counts, even_ranks.GRACE_SECONDS = [], 2
    with memsafe.install(even_ranks=True):
        counts.append(sum(1 for _ in make(7, Stock)) if rank == 0 else 7)
        step()
        counts.append(trained(make(COUNTS[rank], Stock))[0])
    return counts


def be_rank(rank):
    def show(message, category, *_, **__):
        if category is memsafe.MemsafeWarning:
            said.append(str(message))
            Path(f"warned.{rank}").touch()

    warnings.simplefilter("always")
    warnings.showwarning, results = show, {}
    dist.init_process_group("gloo")
    for name, loop in CASES.items():
        uneven_ranks._watchers.clear()  # A process warns only once.
        make = functools.partial(make_loader, type(name, (Stream,), {}))  # Counts are kept by the dataset's class.
        results[name] = loop(rank, make), dist.barrier() or said[:]
        said.clear()
        Path(f"warned.{rank}").unlink(missing_ok=True)
        dist.barrier()
    Path(f"rank{rank}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    memsafe.DataLoader(range(1))  # Imports the engine once.
    run_ranks(len(COUNTS), be_rank)
