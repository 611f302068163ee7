"""A resumed stream gives the rows that were still to come, or starts its epoch again and says so."""

import functools
import itertools
import json
import random
import signal
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from memsafe import DataLoader, MemsafeWarning
from memsafe._inspection import randomness
from tests import streams
from tests.checkpoint.test_resume import events, split, stored
from tests.datasets import worker_identity
from tests.oracle import freeze, seed_all

WAYS = {"direct": {}, "workers": {"num_workers": 2}, "persistent": {"num_workers": 2, "persistent_workers": True}}


def resumed(make_loader, state, epochs=1):
    """The batches, and what memsafe said."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loader = make_loader()
        loader.load_state_dict(state)
        batches = [batch for _ in range(epochs) for batch in loader]
    return batches, " ".join(str(each.message) for each in caught if each.category is MemsafeWarning)


@pytest.mark.filterwarnings("ignore:every worker draws")
@pytest.mark.parametrize("way", ["direct", "persistent"])
@pytest.mark.parametrize("make", streams.REPEATABLE)
@pytest.mark.parametrize("stream_resume", ["auto", "replay"])
def test_a_repeatable_stream_resumes_exactly_in_a_later_epoch(make, way, stream_resume):
    def make_loader():
        return DataLoader(make(), 3, stream_resume=stream_resume, **WAYS[way])

    loader = make_loader()
    list(loader), list(loader)
    batches = iter(loader)
    list(itertools.islice(batches, 6))
    state, callers_state = stored(loader.state_dict()), randomness.capture()
    expected = [*batches, *loader]
    randomness.restore(callers_state)
    got, said = resumed(make_loader, state, 2)
    assert freeze(got) == freeze(expected) and "rows are lost" not in said
    assert "resuming reads" not in said or stream_resume == "auto"


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
@pytest.mark.parametrize("make", streams.REPEATABLE)
def test_with_no_workers_every_place_resumes(make):
    seed_all(0)
    loader, expected, places = DataLoader(make(), 9), [], []
    for event in events(loader, 3):
        expected.append(event)
        places.append((stored(loader.state_dict()), randomness.capture()))
    for done, (state, callers_state) in enumerate(places, 1):
        loader = DataLoader(make(), 9)
        loader.load_state_dict(state)
        randomness.restore(callers_state)
        rest = list(events(loader, 3 - expected[:done].count("end")))
        assert rest[expected[done - 1] != "end" :] == expected[done:]


@pytest.mark.parametrize(("make", "replays"), [(streams.CountsStarts, False), (streams.CountsEnds, True)])
def test_reading_a_whole_epoch_again_to_start_the_next_is_warned_of(make, replays):
    list(loader := DataLoader(make(), 2))
    got, said = resumed(lambda: DataLoader(make(), 2), loader.state_dict())
    assert freeze(got) == freeze(list(loader)) and ("reads the last epoch" in said) == replays


def test_a_lossy_state_gives_way_to_replay_in_a_spawned_worker():
    state, rest = split(DataLoader(streams.Lossy(), 2, num_workers=1), 7)
    got, said = resumed(lambda: DataLoader(streams.Lossy(), 2, num_workers=1, multiprocessing_context="spawn"), state)
    assert freeze(got) == freeze(rest) and "The batches are unchanged" in said


def test_the_loops_own_draws_do_not_spoil_a_seek():
    loader = DataLoader(streams.Seeks(), 2)
    for _ in itertools.islice(loader, 8):
        torch.rand(1), random.random()
    got, said = resumed(lambda: DataLoader(streams.Seeks(), 2), loader.state_dict())
    assert got[0][0].tolist() == [16, 17] and not said


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_cannot_be_repeated_starts_its_epoch_again(workers):
    make = functools.partial(DataLoader, streams.Unseeded(), 2, num_workers=workers)
    state, rest = split(make(), 5)
    got, said = resumed(make, state)
    assert len(got) == 5 + len(rest) and said.count("epoch starts again") == 1 and "seed its shuffles" in said
    got, said = resumed(functools.partial(make, exact=False), state)
    assert len(got) == len(rest) and said.count("rows are lost") == 1
    with pytest.raises(RuntimeError, match="does not give the same rows"):
        resumed(functools.partial(make, exact=True), state)


class SharedShuffle(IterableDataset):
    """Each copy has an order of its own, which its workers share out. The first worker's shard is short."""

    def __init__(self, row=int):
        self.order, self.row = random.Random().sample(range(60), 60), row

    def __iter__(self):
        worker, workers = worker_identity()[:2]
        return map(self.row, self.order if workers < 2 else self.order[4:] if worker else self.order[:4])


def one_hot(number):
    return torch.zeros(50_000).index_fill_(0, torch.tensor([1 + 37 * number]), 1)


def test_an_epoch_that_starts_again_has_the_rows_of_workers_that_had_ended_and_can_be_saved():
    def make():
        return DataLoader(data, 2, num_workers=2)

    data = SharedShuffle()
    state, _ = split(make(), 9)
    data = SharedShuffle()
    (loader := make()).load_state_dict(state)
    with pytest.warns(MemsafeWarning):
        first = list(itertools.islice(batches := iter(loader), 3))
    got, _ = resumed(make, stored(loader.state_dict()))
    assert sorted(torch.cat(first + got).tolist()) == [*range(60)] and freeze(got) == freeze(list(batches))


def test_sparse_rows_in_another_order_are_noticed():
    state, _ = split(DataLoader(SharedShuffle(one_hot), 10), 3)
    got, said = resumed(lambda: DataLoader(SharedShuffle(one_hot), 10), state)
    assert len(set(torch.cat(got).argmax(1).tolist())) == 60 and "starts again" in said


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("shuffled", [False, True])
def test_unseeded_augmentations_go_on_only_if_a_varying_field_shows_the_same_order(shuffled, workers):
    def make():
        data = SharedShuffle(lambda row: (row, "constant", random.Random().random()))
        data.order = data.order if shuffled else range(60)
        return DataLoader(data, 4, num_workers=workers)

    got, said = resumed(make, split(make(), 5)[0])
    assert sorted(rows_of(got)) == [*range(0 if shuffled else 20, 60)]
    assert ("starts again" if shuffled else "same order") in said


@pytest.mark.parametrize("way", ["direct", "persistent"])
@pytest.mark.parametrize("place", ["class", "generator"])
def test_state_anywhere_carries_into_the_next_epoch_though_the_loop_draws(place, way):
    def make():
        class Passes(IterableDataset):
            passes = 0

            def __init__(self):
                self.rng = np.random.default_rng(0)

            def __iter__(self):
                Passes.passes += place == "class"
                for _ in range(20):
                    yield torch.rand(()) + 1000 * (Passes.passes if place == "class" else self.rng.integers(1000))

        return DataLoader(Passes(), 5, **WAYS[way])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loader = make()
        for _ in itertools.chain(loader, loader):
            torch.rand(1)
        state, random_state = stored(loader.state_dict()), randomness.capture()
        expected = list(loader)
    randomness.restore(random_state)
    assert freeze(resumed(make, state)[0]) == freeze(expected)


def test_a_stream_that_is_now_shorter_is_reported():
    class Numbers(IterableDataset):
        def __init__(self, rows):
            self.rows = rows

        def __iter__(self):
            return iter(range(self.rows))

    state, _ = split(DataLoader(Numbers(20), 2, num_workers=1), 5)
    got, said = resumed(lambda: DataLoader(Numbers(4), 2, num_workers=1), state)
    assert len(got) == 2 and "batch 3 is missing" in said


def test_replay_never_calls_the_hooks():
    class Broken(streams.Seeks):
        def state_dict(self):
            raise OSError("no place")

    with pytest.raises(RuntimeError, match=r"no place.*stream_resume"):
        split(DataLoader(Broken(), 2), 3)
    state, rest = split(DataLoader(Broken(), 2, stream_resume="replay"), 3)
    got, said = resumed(lambda: DataLoader(Broken(), 2, stream_resume="replay"), state)
    assert [batch[0].tolist() for batch in got] == [batch[0].tolist() for batch in rest] and not said
    with pytest.raises(ValueError, match='"auto" or "replay"'):
        DataLoader(Broken(), stream_resume="seek")


def test_a_state_saved_by_a_signal_handler_in_a_fetch_is_that_of_the_last_batch():
    class Signals(streams.Seeks):
        def make(self, row):
            if row == 16 and not states:
                signal.raise_signal(signal.SIGTERM)
            return row

    loader, states = DataLoader(Signals(), 3), []
    usual = signal.signal(signal.SIGTERM, lambda *_: states.append(loader.state_dict()))
    try:
        list(loader)
    finally:
        signal.signal(signal.SIGTERM, usual)
    got, said = resumed(lambda: DataLoader(Signals(), 3), states[0])
    assert torch.cat(got).tolist() == [*range(15, streams.ROWS)] and not said


@pytest.mark.parametrize("batches", [0, 7])
def test_a_global_generator_in_the_datasets_own_state_is_restored(batches):
    class SavesTorch(streams.Seeks):
        def make(self, row):
            return torch.rand(())

        def state_dict(self):
            return super().state_dict() | {"torch": torch.get_rng_state()}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            torch.set_rng_state(state["torch"])

    state, rest = split(DataLoader(SavesTorch(), 2), batches)
    python_state = random.getstate()
    assert freeze(resumed(lambda: DataLoader(SavesTorch(), 2), state)[0]) == freeze(rest)
    assert random.getstate() == python_state


def rows_of(batches):
    return [row for batch in batches for row in (batch["id"] if isinstance(batch, dict) else batch[0]).tolist()]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("shuffled", [False, True])
def test_hugging_face_streams_resume_exactly_and_their_next_epoch_is_whole(tmp_path, way, shuffled):
    datasets = pytest.importorskip("datasets")
    files = [tmp_path / f"{number}.jsonl" for number in range(4)]
    for number, file in enumerate(files):
        file.write_text("".join(json.dumps({"id": 50 * number + row}) + "\n" for row in range(50)))

    def make_loader():
        paths = {"paths": list(map(str, files))}
        data = datasets.IterableDataset.from_generator(read_lines, gen_kwargs=paths)
        return DataLoader(data.shuffle(seed=1, buffer_size=30) if shuffled else data, 10, **WAYS[way])

    loader = make_loader()
    whole, between = rows_of(loader), stored(loader.state_dict())
    state, rest = split(loader, 9)
    got, said = resumed(make_loader, state, 2)
    assert sorted(whole) == [*range(200)] and rows_of(got) == rows_of(rest) + whole
    assert 'stream_resume="replay"' in said if shuffled else not said
    got, said = resumed(make_loader, between)
    assert rows_of(got) == whole and not said


def read_lines(paths):
    for path in paths:
        with open(path) as file:
            yield from map(json.loads, file)


@pytest.mark.parametrize("way", ["direct", "persistent"])
@pytest.mark.parametrize("seeded", [False, True])
def test_webdataset_resumes_exactly_if_it_is_seeded_and_says_so_if_not(tmp_path, monkeypatch, way, seeded):
    webdataset = pytest.importorskip("webdataset")
    monkeypatch.chdir(tmp_path)  # It takes a Windows drive for a URL's scheme.
    for number in range(4):
        with webdataset.TarWriter(f"{number}.tar") as writer:
            for row in range(30 * number, 30 * number + 30):
                writer.write({"__key__": str(row), "cls": row})

    def make_loader():
        data = webdataset.WebDataset("{0..3}.tar", shardshuffle=4, detshuffle=True, seed=1)
        data = data.compose(webdataset.detshuffle(20, seed=1)) if seeded else data.shuffle(20)
        return DataLoader(data.decode().to_tuple("cls"), 10, **WAYS[way])

    loader = make_loader()
    list(loader), list(loader)
    between = stored(loader.state_dict())
    state, rest = split(loader, 5)
    got, said = resumed(make_loader, state)
    assert (rows_of(got) == rows_of(rest)) == seeded and ("starts again" in said) != seeded
    assert seeded or sorted(rows_of(got)) == [*range(120)]
    got, said = resumed(make_loader, between)
    assert sorted(rows_of(got)) == [*range(120)] and not said
    assert (rows_of(got[5:]) == rows_of(rest)) == seeded
