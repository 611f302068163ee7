"""A resumed loader gives what an uninterrupted one would have."""

import collections
import io
import itertools
import random
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DistributedSampler, IterableDataset, TensorDataset

from memsafe import MemsafeWarning, SafeDataLoader
from memsafe._inspection import randomness
from tests.checkpoint import samplers
from tests.datasets import Decoder, Images, Rows, Shards, worker_identity
from tests.lanes.test_positions import Visits
from tests.lanes.test_restore import Counter
from tests.loader.test_same_batches import Restless
from tests.oracle import IS_SOAK, freeze, global_state, needs_fork, noise, seed_all, seeds
from tests.scripts import run_script
from tests.streams import HoldsGenerator

RELEASED = Path(__file__).parent.parent / "stored" / "checkpoints"


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


class Seekable(IterableDataset):
    """Its position and its epoch are on the dataset."""

    def __init__(self):
        self.row = self.epoch = 0

    def __iter__(self):
        shard = max(0, worker_identity()[0])
        while self.row < 5 + 3 * shard:
            self.row += 1
            yield self.epoch, shard, self.row, noise()
        self.row, self.epoch = 0, self.epoch + 1

    def state_dict(self):
        return {"row": np.int64(self.row), "epoch": np.array([self.epoch])}

    def load_state_dict(self, state):
        self.row, self.epoch = int(state["row"]), int(state["epoch"][0])


class Counted(Seekable):
    def __iter__(self):
        while self.row < 11:
            self.row += 1
            yield self.epoch, self.row
        self.row, self.epoch = 0, self.epoch + 1


class Cursor:
    row = 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.row == 7:
            raise StopIteration
        self.row += 1
        return self.row, noise()

    def state_dict(self):
        return {"row": self.row}

    def load_state_dict(self, state):
        self.row = state["row"]


class WithCursor(IterableDataset):
    def __iter__(self):
        return Cursor()


class OwnGenerator:
    def __init__(self):
        self.rng = np.random.default_rng(5)

    def __iter__(self):
        return iter(self.rng.permutation(17).tolist())


SETUPS = {
    "shuffled": lambda: {"dataset": Images(17), "shuffle": True},
    "generator": lambda: {"dataset": Images(18), "shuffle": True, "generator": torch.Generator().manual_seed(3)},
    "restless": lambda: {"dataset": Images(17), "sampler": Restless(17)},
    "own generator": lambda: {"dataset": Images(17), "sampler": OwnGenerator()},
    "tensors": lambda: {"dataset": TensorDataset(torch.arange(17)), "shuffle": True},
    "replayed": lambda: {"dataset": Shards([7, 2, 9])},
    "dataset hooks": lambda: {"dataset": Seekable()},
    "iterator hooks": lambda: {"dataset": WithCursor()},
}


def events(loader, epochs):
    """Three places to stop: before an epoch's first batch, after each batch, and between epochs."""
    for _ in range(epochs):
        batches = iter(loader)
        yield "start"
        for batch in batches:
            yield freeze((batch, noise()))
        yield "end"


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("seed", seeds(9, 40))
@pytest.mark.parametrize("setup", SETUPS.values(), ids=SETUPS)
def test_resuming_anywhere_gives_the_same_remaining_batches_and_later_epochs(setup, seed):
    rng = random.Random(f"{seed} {setup()['dataset'].__class__}")
    # Starting workers is most of the cost, so few seeds have any.
    workers = seed % 4 if IS_SOAK else {0: rng.choice([1, 2]), 1: rng.choice([2, 3])}.get(seed, 0)
    options = {"batch_size": rng.choice([2, 3]), "num_workers": workers}
    options["persistent_workers"] = bool(workers) and (rng.random() < 0.5 if IS_SOAK else seed == 1)
    seed_all(seed)
    expected = list(events(SafeDataLoader(**setup(), **options), 3))

    seed_all(seed)
    loader = SafeDataLoader(**setup(), **options)
    run, done = events(loader, 3), []
    for _ in range(2):  # The second state is taken from a loader that was itself resumed.
        done += itertools.islice(run, rng.randint(0, len(expected) // 3))
        state, callers_state = stored(loader.state_dict()), randomness.capture()
        seed_all(999)
        loader = SafeDataLoader(**setup(), **options)
        before = global_state()
        loader.load_state_dict(state)
        assert global_state() == before
        randomness.restore(callers_state)
        run = events(loader, 3 - done.count("end"))
        if done and done[-1] != "end":
            assert next(run) == "start"
    assert done + list(run) == expected


def test_a_new_process_goes_on_with_the_same_augmentations_and_reads_nothing_twice(tmp_path):
    source = """
        import sys, torch, memsafe
        from tests.oracle import noise

        class Unread:
            def __len__(self): return 20
            def __getitem__(self, index):
                assert str(index) not in sys.argv[2:]
                return index, noise()

        if __name__ == "__main__":
            loader = memsafe.DataLoader(Unread(), 2, shuffle=True, num_workers=2)
            loader.load_state_dict(torch.load(sys.argv[1], weights_only=True))
            print([noises.tolist() for _, noises in loader])
    """
    loader = SafeDataLoader(Rows(20, with_noise), 2, shuffle=True, num_workers=2)
    batches = iter(loader)
    read = [int(index) for indices, _ in itertools.islice(batches, 5) for index in indices]
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    output, _ = run_script(tmp_path, source, tmp_path / "state.pt", *read)
    assert output == f"{[noises.tolist() for _, noises in batches]}\n"


def with_noise(index):
    return index, noise()


def split(loader, batches_taken):
    batches = iter(loader)
    list(itertools.islice(batches, batches_taken))
    return stored(loader.state_dict()), list(batches)


@needs_fork
@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_a_state_resumes_with_less_memory(still_heap):
    state, rest = split(SafeDataLoader(Decoder(40), 2, shuffle=True, num_workers=4), 7)
    small = SafeDataLoader(Decoder(40), 2, shuffle=True, num_workers=4, memory_budget="70MiB")
    small.load_state_dict(state)
    assert freeze(list(small)) == freeze(rest) and small.plan.num_workers == 1


def test_a_state_can_be_taken_after_a_break():
    loader = SafeDataLoader(range(10), 2, num_workers=1)
    for _ in loader:
        break
    loader.load_state_dict(loader.state_dict())
    iter(loader)  # An iterator that is never used does not use up the state.
    assert torch.cat(list(loader)).tolist() == [*range(2, 10)] and len(list(loader)) == 5


@pytest.mark.parametrize("workers", [0, 2])
def test_only_a_replay_is_warned_of(workers):
    for dataset, expected in ((Shards([5, 5]), 1), (Seekable(), 0)):
        loader = SafeDataLoader(dataset, 2, num_workers=workers)
        loader.load_state_dict(split(loader, 2)[0])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(loader)
        assert sum("reads the first 2 batches" in str(each.message) for each in caught) == expected


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("seeded_alike", [True, False])
def test_a_rank_that_is_given_rank_zeros_state_stays_in_step_on_its_own_shard(workers, seeded_alike):
    def loader_of(rank, epoch):
        seed_all(0 if seeded_alike else rank)
        sampler = DistributedSampler(range(40), 2, rank)
        sampler.set_epoch(epoch)
        return SafeDataLoader(Rows(40, with_noise), 2, sampler=sampler, num_workers=workers)

    (state, others), (_, expected) = split(loader_of(0, 3), 4), split(loader_of(1, 3), 4)
    resumed = loader_of(1, 0)
    resumed.load_state_dict(state)
    got = list(resumed)
    assert [indices.tolist() for indices, _ in got] == [indices.tolist() for indices, _ in expected]
    assert not workers or torch.equal(got[0][1], others[0][1]) == seeded_alike


@pytest.mark.parametrize(("before", "after"), [(2, 0), (0, 2), (1, 3)])
def test_another_number_of_workers_keeps_the_indices(before, after):
    state, rest = split(SafeDataLoader(range(30), 2, shuffle=True, num_workers=before), 4)
    loader = SafeDataLoader(range(30), 2, shuffle=True, num_workers=after)
    with pytest.warns(MemsafeWarning, match=f"num_workers={before}, not {after}"):
        loader.load_state_dict(state)
    assert freeze(list(loader)) == freeze(rest)


def test_a_damaged_or_newer_state_gets_a_clear_error():
    loader = SafeDataLoader(Images(20), 2, shuffle=True, num_workers=2)
    state = split(loader, 3)[0]
    with pytest.raises(ValueError, match="upgrade memsafe"):
        loader.load_state_dict({**state, "version": state["version"] + 1})
    with pytest.raises(TypeError, match="state_dict"):
        loader.load_state_dict("state.pt")
    for key in state:
        for damaged in ({**state, key: -1.5}, {name: value for name, value in state.items() if name != key}):
            with pytest.raises(ValueError, match="damaged"):
                loader.load_state_dict(damaged)
    assert len(list(loader)) == 10


class Flawed(Images):
    """It draws from a generator of its own, and two of its samples cannot be read."""

    def __init__(self):
        super().__init__(18, 0)
        self.generator = np.random.default_rng(2)

    def __getitem__(self, index):
        if index in (1, 14):
            raise OSError("truncated")
        return index, self.generator.random(), noise()


class Pictures(IterableDataset):
    """Format 2 digested such rows by calling their methods."""

    def __iter__(self):
        for row in range(12):
            yield Image.new("L", (4, 4), row), types.MappingProxyType({"row": row})


def colours(rows):
    return collections.UserDict(colours=[image.getpixel((0, 0)) for image, _ in rows])


STORED = {
    "counter": lambda: SafeDataLoader(Counter(length=14), 2, num_workers=2),
    "direct-counter": lambda: SafeDataLoader(Counter(length=14), 2),
    "later-epoch": lambda: SafeDataLoader(HoldsGenerator(), 4),
    "shared-out": lambda: SafeDataLoader(range(50), 3, sampler=DistributedSampler(range(50), 3, 1)),
    "two-to-three": lambda: SafeDataLoader(range(50), 3, sampler=samplers.Backwards(range(50), 3, 1)),
    "other-order": lambda: SafeDataLoader(Rows(18, len), 2, sampler=["x" * size for size in range(18, 0, -1)]),
    "counting": lambda: SafeDataLoader(range(18), 2, sampler=samplers.CountsAtEnd(18)),
    "hooked": lambda: SafeDataLoader(Visits(), 3, num_workers=2),
    "direct-pictures": lambda: SafeDataLoader(Pictures(), 2, collate_fn=colours, exact=True),
    "flawed": lambda: SafeDataLoader(Flawed(), 2, num_workers=2, on_error="replace"),
    "direct-flawed": lambda: SafeDataLoader(Flawed(), 2, on_error="replace"),
    "map": lambda: SafeDataLoader(Images(18, 0), 2, True, num_workers=2, generator=torch.Generator().manual_seed(1)),
    "auto": lambda: SafeDataLoader(Images(18, 0), 2, True, num_workers="auto"),
    "stream": lambda: SafeDataLoader(Seekable(), 2, num_workers=2),
    "direct": lambda: SafeDataLoader(range(18), 2, True, generator=torch.Generator().manual_seed(1)),
    "direct-stream": lambda: SafeDataLoader(Counted(), 2),
    "direct-replayed": lambda: SafeDataLoader(Shards([11]), 2),
    "replayed": lambda: SafeDataLoader(Shards([7, 2, 9]), 2, num_workers=3),
    "persistent": lambda: SafeDataLoader(Seekable(), 2, num_workers=2, persistent_workers=True),
    "between": lambda: SafeDataLoader(Seekable(), 2, num_workers=2, persistent_workers=True),
    "direct-between": lambda: SafeDataLoader(Counted(), 2),
}


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.pt")), ids=lambda path: path.stem)
def test_a_state_from_each_released_format_resumes(path):
    """Each file holds a state after three batches or between epochs, and what came next. Never write one again."""
    saved = torch.load(path, weights_only=True)
    loader = STORED[path.stem.partition("-")[2]]()
    loader.load_state_dict(saved["state"])
    loader.load_state_dict(stored(loader.state_dict()))  # Through today's format too.
    seed_all(0)  # With no workers, augmentations draw from here.
    assert freeze([dict(each) if type(each) is collections.UserDict else each for each in loader]) == freeze(
        saved["rest"]
    )


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("name", ["flawed", "direct-flawed"])
def test_a_state_of_version_2_keeps_its_bad_samples(name):
    loader = STORED[name]()
    loader.load_state_dict(torch.load(RELEASED / f"v2-{name}.pt", weights_only=True)["state"])
    list(loader)
    assert sorted(bad.index for bad in loader.stats().bad_samples) == [1, 14]


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("smaller", [{"prefetch_factor": 1}, {"num_workers": 1}])
def test_an_unordered_epoch_loses_nothing_when_it_resumes_with_a_smaller_window(smaller):
    options = {"batch_size": None, "num_workers": 2, "prefetch_factor": 4, "in_order": False}
    state, rest = split(SafeDataLoader(range(40), **options), 9)
    loader = SafeDataLoader(range(40), **options | smaller)
    loader.load_state_dict(state)
    assert sorted(loader) == sorted(rest)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_batch_that_ctrl_c_kept_from_the_loop_is_not_skipped(workers):
    def interrupt_at(index, when):
        if index == when and not worker_identity()[1] > 0:
            raise KeyboardInterrupt
        return index

    # With a worker, the sampler is what runs in the loop's process between taking a batch and returning it.
    dataset = Rows(9, lambda index: interrupt_at(index, 3))
    sampler = (interrupt_at(index, 5) for index in range(9))
    loader, got = SafeDataLoader(dataset, None, sampler=sampler, num_workers=workers), []
    with pytest.raises(KeyboardInterrupt):
        got.extend(loader)
    resumed = SafeDataLoader(range(9), None, sampler=iter(range(9)), num_workers=workers)
    resumed.load_state_dict(loader.state_dict())
    assert got + list(resumed) == [*range(9)]


def test_a_state_does_not_move_with_the_dataset():
    class Counting(IterableDataset):
        row = None

        def __iter__(self):
            while self.row < 6:
                yield int(self.row.add_(1))

        def state_dict(self):
            return {"row": self.row}

        def load_state_dict(self, state):
            self.row = state["row"]

    loader = SafeDataLoader(Counting(), None)
    loader.dataset.row = torch.tensor(0)
    batches = iter(loader)
    next(batches)
    state, rest = loader.state_dict(), list(batches)
    for _ in range(2):
        loader.load_state_dict(state)
        assert list(loader) == rest
