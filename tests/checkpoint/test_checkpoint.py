"""The stored state: what it holds for map-style data and samplers, and what is refused."""

import itertools
import json
import random

import pytest
import torch

from memsafe import DataLoader, MemsafeWarning
from memsafe._checkpoint import checkpoint, state_codec
from memsafe._inspection import randomness
from memsafe._lanes.state import LaneState, Replay
from memsafe._lanes.streams.position import Carried, RestorePoint, StreamPosition
from memsafe._sampling.layout import Layout
from memsafe._sampling.ledger import Drawn, Mark
from memsafe._sampling.rest import Part, Rest, StockOrder
from memsafe._sampling.samplers import SamplerSnapshot
from memsafe._sampling.tally import PackedTally
from tests import streams
from tests.checkpoint.test_resume import RELEASED, STORED, split, stored
from tests.datasets import Shards, die, first_time
from tests.oracle import freeze


class Visits:
    count = 0

    def __len__(self):
        return 12

    def __getitem__(self, index):
        self.count += 1
        return index, self.count

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Shifting:
    """Each pass has another order, by a counter that only its state shows."""

    passes = given = skip = 0

    def __iter__(self):
        self.passes += 1
        self.given, self.skip = self.skip, 0
        return self.indices()

    def indices(self):
        while self.given < 12:
            self.given += 1
            yield (self.given + 5 * self.passes) % 12

    def state_dict(self):
        return {"passes": self.passes}

    def load_state_dict(self, state):
        self.passes = state["passes"]


class Skipping(Shifting):
    """Its state is how far it got, as that of torchdata's distributed sampler is."""

    def __iter__(self):
        self.passes = -1
        return super().__iter__()

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.skip = state["given"]


@pytest.mark.filterwarnings("error::memsafe.MemsafeWarning")
@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}], ids=["direct", "workers"])
@pytest.mark.parametrize("sampler", [Shifting, Skipping])
@pytest.mark.parametrize("stop", ["inside", "between", "after a peek"])
def test_the_own_state_of_map_style_data_and_of_a_sampler_comes_back(options, sampler, stop):
    loader = DataLoader(Visits(), 2, sampler=sampler(), **options)
    list(loader)
    if stop == "after a peek":
        next(iter(loader))
    state, rest = (stored(loader.state_dict()), []) if stop == "between" else split(loader, 3)
    resumed = DataLoader(Visits(), 2, sampler=sampler(), **options)
    resumed.load_state_dict(state)
    assert freeze([*(resumed if rest else ()), *resumed]) == freeze([*rest, *loader])


class Fragile(Visits):
    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, index):
        if index == 7 and first_time(self.folder, "death"):
            die()
        return super().__getitem__(index)


@pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")
def test_a_new_worker_is_given_the_own_state_of_map_style_data(tmp_path):
    expected = list(torch.utils.data.DataLoader(Visits(), 2, num_workers=2))
    assert freeze(list(DataLoader(Fragile(tmp_path), 2, num_workers=2))) == freeze(expected)


def test_a_global_generator_in_map_style_datas_own_state_gives_the_next_shuffle():
    class SavesTorch(Visits):
        state_dict, load_state_dict = staticmethod(torch.get_rng_state), staticmethod(torch.set_rng_state)

    list(loader := DataLoader(SavesTorch(), 2, shuffle=True))
    resumed = DataLoader(SavesTorch(), 2, shuffle=True)
    resumed.load_state_dict(loader.state_dict())
    assert [batch[0].tolist() for batch in loader] == [batch[0].tolist() for batch in resumed]


def test_an_empty_state_starts_the_epoch_afresh():
    loader = DataLoader(range(10), 2)
    loader.load_state_dict(split(loader, 3)[0])
    with pytest.warns(MemsafeWarning, match="no position"):
        loader.load_state_dict({})
    assert len(list(loader)) == 5


def test_a_state_of_plain_values_outlasts_json():
    state, rest = split(loader := DataLoader(streams.Seeks(), 2, num_workers=2), 11)
    loader.load_state_dict(json.loads(json.dumps(state, sort_keys=True)))
    assert freeze(list(loader)) == freeze(rest)


def damages(value):
    """The value with one part changed or cut, in every way."""
    if type(value) in (int, bool):
        yield value + 1 if type(value) is int else not value
    elif type(value) is dict:
        for key in value:
            yield {name: item for name, item in value.items() if name != key}
            yield from ({**value, key: damaged} for damaged in damages(value[key]))
    elif type(value) in (list, tuple):
        for at, item in enumerate(value):
            yield [*value[:at], *value[at + 1 :]]
            yield from ([*value[:at], damaged, *value[at + 1 :]] for damaged in damages(item))


@pytest.mark.parametrize("dataset", [range(40), streams.Seeks()], ids=["map", "stream"])
def test_any_change_to_a_state_is_refused(dataset):
    state, _ = split(loader := DataLoader(dataset, 4, num_workers=2), 3)
    for damaged in random.Random(0).sample(list(damages(state)), 100):
        with pytest.raises(ValueError, match=r"damaged|newer"):
            loader.load_state_dict(damaged)


@pytest.mark.parametrize("name", ["map", "stream", "persistent"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda state: {"pending": state["pending"][:-1]},
        lambda state: {"pending": state["pending"][1:2] + state["pending"][1:]},
        lambda state: {"pulled": state["pulled"] + 1},
        lambda state: {"batches": state["batches"] + 1},
        lambda state: {"lanes": state["lanes"][:1]},
        lambda state: {"lanes": [{**lane, "ended": True} for lane in state["lanes"]]},
        lambda state: {"lanes": [{**lane, "batches": 9} for lane in state["lanes"]]},
        lambda state: {"finished": True, "continues_pool": True, "lanes": ()},
    ],
)
def test_a_state_of_version_1_whose_parts_disagree_is_refused(name, damage):
    state = torch.load(RELEASED / f"v1-{name}.pt", weights_only=True)["state"]
    with pytest.raises(ValueError, match="damaged"):
        STORED[name]().load_state_dict(state | damage(state))


@pytest.mark.parametrize("in_order", [True, False])
@pytest.mark.parametrize("dataset", [range(9), Shards([1, 9, 0])], ids=["map", "stream"])
def test_every_sound_state_is_accepted_and_checked_without_the_global_generators(dataset, in_order, monkeypatch):
    loader = DataLoader(dataset, None, num_workers=3, in_order=in_order)
    states = [loader.state_dict() for _ in itertools.chain([0], loader)] + [loader.state_dict()]
    monkeypatch.delattr(randomness, "restore")
    monkeypatch.delattr(randomness, "rewind")
    for state in states:
        loader.load_state_dict(state)
        assert loader.state_dict() == state


STORED_KEYS = {
    "Checkpoint": "shape num_workers rank initial_seed members finished continues_pool base_seed datapipe_seed start "
    "first_pull first_index batches pulled exhausted pending next_lane lanes without_workers sampler_states round "
    "bad_samples random_at_save random_before_read_ahead layout drawn rest counters dataset_sizes",
    "Layout": "ranks world_size classes stock in_order",
    "Drawn": "delivered pulled seen other_rank",
    "Mark": "batches samples digest",
    "PackedTally": "length bit_planes key_steps",
    "Rest": "parts is_shared",
    "Part": "tally order taken skipped",
    "StockOrder": "length generator",
    "SavedLane": "state batches ended",
    "SamplerSnapshot": "random members own_states numbers",
    "LaneState": "random own_state stream held replay dataset_values first has_earlier_epochs init_seed",
    "Replay": "random held indices dataset_values own_state digest is_only_way",
    "Carried": "held dataset_values",
    "StreamPosition": "fetches dry batch_size digest trail first_row own_state recent own_state_at_start "
    "random_at_start random_at_first_row earlier_epochs first_epoch previous stateless settled lossy tolerant notice "
    "old_digests whole_digests carried_at_start carried_at_end fields first_fields",
    "RestorePoint": "digest own_state random fields",
}


@pytest.mark.parametrize(
    "record",
    [
        checkpoint.Checkpoint({}, 0, 0, "", {}),
        checkpoint.SavedLane(),
        SamplerSnapshot(None, {}),
        Layout(),
        Drawn(Mark(), Mark()),
        Mark(),
        PackedTally(0, b""),
        Rest(()),
        Part(),
        StockOrder(0),
        LaneState(),
        Replay(),
        Carried(),
        StreamPosition(),
        RestorePoint(0, None, None),
    ],
    ids=lambda record: type(record).__name__,
)
def test_stored_keys_do_not_follow_a_fields_new_name(record):
    stored = state_codec.encode(record, {})
    assert list(stored) == STORED_KEYS[type(record).__name__].split()
    with pytest.raises(ValueError, match="unknown key 'renamed'"):
        state_codec.decode(type(record), stored | {"renamed": 1})


@pytest.mark.parametrize("damage", [lambda it: it[24:25].add_(1), lambda it: it.resize_(10)], ids=["bit", "cut"])
def test_a_damaged_tensor_is_refused(damage):
    loader = DataLoader(range(8), 2, True, generator=torch.Generator())
    state = stored(loader.state_dict())
    loader.load_state_dict(state)
    damage(state["contents"][1]["members"]["generator"])
    with pytest.raises(ValueError, match="checksum"):
        loader.load_state_dict(state)


def test_a_tensors_checksum_follows_its_values_and_not_its_strides():
    tensors = [torch.tensor(1.0), torch.zeros(0), torch.eye(2).to_sparse(), torch.ones(2, dtype=torch.bfloat16)]
    tensors += [table := torch.arange(4).view(2, 2), table.T, table.flatten(), table.int()]
    assert len({*map(state_codec.checksum, tensors)}) == len(tensors)
    assert state_codec.checksum(table.T) == state_codec.checksum(table.T.contiguous())
