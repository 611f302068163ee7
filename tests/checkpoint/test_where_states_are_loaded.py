"""A state applies whenever it is loaded, to one iterator, and through `torch.distributed.checkpoint` too."""

import gc
import itertools
import json
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp

from memsafe import DataLoader
from tests.checkpoint.test_other_layouts import lists
from tests.checkpoint.test_resume import split
from tests.oracle import needs_fork
from tests.scripts import run_script

OPTIONS = [
    pytest.param({}, id="direct"),
    pytest.param({"num_workers": 1}, id="worker", marks=needs_fork),
    pytest.param({"num_workers": 1, "persistent_workers": True}, id="persistent", marks=needs_fork),
]


def shuffled(**options):
    return DataLoader(range(24), 4, True, generator=torch.Generator().manual_seed(0), **options)


@pytest.mark.parametrize("options", OPTIONS)
def test_a_state_that_is_loaded_after_iter_applies_to_that_iterator(options):
    state, rest = split(first := shuffled(**options), 2)
    between, following = first.state_dict(), lists(first)
    batches = iter(loader := shuffled(**options))
    for loaded, expected in ((state, lists(rest)), (between, following), (state, lists(rest))):
        loader.load_state_dict(loaded)
        assert lists(itertools.islice(batches, 3)) == expected[:3]
    assert lists(batches) == lists(rest)[3:]
    loader.load_state_dict(between)
    assert lists(batches) == [] and lists(loader) == following


@pytest.mark.parametrize("options", OPTIONS)
def test_an_iterator_takes_a_state_though_its_loader_is_dropped_and_then_lets_go_of_it(options):
    state, rest = split(shuffled(**options), 2)
    batches = iter(loader := shuffled(**options))
    loader.load_state_dict(state)
    gone = weakref.ref(loader)
    gc.disable()
    try:
        del loader
        assert lists(batches) == lists(rest)
        del batches
        assert gone() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("options", OPTIONS)
def test_two_iterators_after_a_state_from_between_epochs_are_those_of_an_unbroken_run(options):
    list(loader := shuffled(**options))
    (again := shuffled(**options)).load_state_dict(loader.state_dict())
    assert [*map(lists, zip(again, again, strict=True))] == [*map(lists, zip(loader, loader, strict=True))]


@pytest.mark.parametrize("first_asked", [0, 1])
def test_only_the_iterator_that_is_asked_first_goes_on_in_mid_epoch(first_asked):
    state, rest = split(loader := shuffled(), 2)
    loader.load_state_dict(state)
    iterators = [iter(loader), iter(loader)]
    assert lists(iterators.pop(first_asked)) == lists(rest)
    assert sorted(itertools.chain(*lists(iterators.pop()))) == list(range(24))


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("options", OPTIONS[:2])
@pytest.mark.parametrize("as_dict", [False, True])
def test_distributed_checkpoint_saves_and_loads_a_loader(options, as_dict, tmp_path):
    next(batches := iter(loader := shuffled(**options)))
    dcp.save({"loader": loader.state_dict() if as_dict else loader}, checkpoint_id=tmp_path)
    again = shuffled(**options)
    dcp.load(loaded := {"loader": again.state_dict() if as_dict else again}, checkpoint_id=tmp_path)
    if as_dict:
        again.load_state_dict(loaded["loader"])
    assert lists(again) == lists(batches)


DDP = """
    import json, multiprocessing, os, sys, warnings
    import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    import torch._dynamo  # DDP imports it, which would take seconds in each rank.
    from memsafe import DataLoader

    def train(run, rank, ranks, batch_size):
        folder = sys.argv[1]
        dist.init_process_group("gloo", f"file://{folder}/store-{run}", rank=rank, world_size=ranks)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        sampler = torch.utils.data.DistributedSampler(range(61)) if ranks > 1 else None
        shared = DataLoader(range(61), batch_size, shuffle=ranks == 1, sampler=sampler)
        torch.manual_seed(rank)
        loaders = {"shared": shared, "own": DataLoader(range(32), 4, shuffle=True)}  # No other rank's state fits this.
        if run != "first":
            dcp.load(dict(loaders) if ranks == 2 else {"shared": shared}, checkpoint_id=f"{folder}/saved")
        seen, own = {"before": [], "after": []}, iter(loaders["own"])
        for step, batch in enumerate(shared, 1):
            model(batch.float()[:, None]).sum().backward()  # It would hang if a rank had more batches.
            seen["before" if run == "first" and step <= 3 else "after"] += batch.tolist()
            if run == "first" and step == 3:
                next(own)
                dcp.save(loaders, checkpoint_id=f"{folder}/saved")
        with open(f"{folder}/{run}-{rank}.json", "w") as file:
            json.dump(seen | {"own": torch.cat(list(own)).tolist()}, file)
        dist.barrier()
        os._exit(0)  # torch can deadlock if DDP holds the last reference to a gloo group.

    if __name__ == "__main__":
        warnings.simplefilter("ignore")
        for run, (ranks, batch_size) in {"first": (2, 4), "two": (2, 4), "three": (3, 5), "one": (1, 6)}.items():
            start = multiprocessing.get_context("fork").Process
            processes = [start(target=train, args=(run, rank, ranks, batch_size)) for rank in range(ranks)]
            for process in processes:
                process.start()
            for process in processes:
                process.join()
                assert process.exitcode == 0
"""


@needs_fork
def test_a_ddp_loop_goes_on_from_two_real_ranks_with_two_three_and_one(tmp_path):
    def seen(run, key):
        paths = sorted(tmp_path.glob(f"{run}-*.json"))
        return [index for path in paths for index in json.loads(path.read_text())[key]]

    run_script(tmp_path, DDP, tmp_path)
    before = seen("first", "before")
    assert len(before) == 24
    assert seen("two", "after") == seen("first", "after") and seen("two", "own") == seen("first", "own")
    assert sorted(before + seen("one", "after")) == list(range(61))
    assert set(before + seen("three", "after")) == set(range(61)) and len(seen("three", "after")) == 39
