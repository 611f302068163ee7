import collections
import dataclasses
import enum
import functools
import io
import multiprocessing
import random
import types

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Subset

from memsafe._checkpoint import state_codec
from memsafe._inspection import reachable
from memsafe._inspection.dataset_generators import DatasetGenerators, merged

KINDS = {
    "torch": lambda seed: torch.Generator().manual_seed(seed),
    "python": random.Random,
    "RandomState": np.random.RandomState,
    "RandomState on PCG64": lambda seed: np.random.RandomState(np.random.PCG64(seed)),
    "Generator": np.random.default_rng,
    "Generator on MT19937": lambda seed: np.random.Generator(np.random.MT19937(seed)),
    "Generator on Philox": lambda seed: np.random.Generator(np.random.Philox(seed)),
    "SFC64": np.random.SFC64,
}
MODULE_RNG = None


def draw(generator):
    """Normal deviates, since some generators keep one in reserve."""
    if isinstance(generator, torch.Generator):
        return torch.randn((), generator=generator).item()
    if isinstance(generator, np.random.BitGenerator):
        return generator.random_raw()
    return generator.gauss(0, 1) if isinstance(generator, random.Random) else generator.standard_normal()


class Data:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.transform()


class Plain:
    def __init__(self, rng):
        self.rng = rng

    def __call__(self):
        return draw(self.rng)


@dataclasses.dataclass(slots=True, frozen=True)
class Slotted:
    rng: object

    def __call__(self):
        return draw(self.rng)


class Layer(torch.nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def forward(self, _):
        return draw(self.rng)


class Split(enum.Enum):
    TRAIN = 1


def on_class(rng):
    class Base:
        shared = rng

    class Transform(Base):
        def __call__(self):
            return draw(self.shared)

    return Transform()


def from_module():
    return next(draw(MODULE_RNG) for _ in range(1))


def in_module(rng):
    global MODULE_RNG
    MODULE_RNG = rng
    return lambda: from_module()


def in_other_module(rng):
    module = types.ModuleType("augmenting")
    module.RNG = rng
    return eval("lambda: draw(augmenting.RNG)", {"__name__": "script", "augmenting": module, "draw": draw})


def in_containers(rng):
    nest = {"a": [(collections.deque([types.SimpleNamespace(by={Split.TRAIN: rng})]),)]}
    return lambda: draw(nest["a"][0][0][0].by[Split.TRAIN])


PLACES = {
    "attribute": Plain,
    "slot": Slotted,
    "class": on_class,
    "closure": lambda rng: lambda: draw(rng),
    "default": lambda rng: lambda rng=rng: draw(rng),
    "partial": lambda rng: functools.partial(draw, rng),
    "method": lambda rng: Plain(rng).__call__,
    "module": in_module,
    "other module": in_other_module,
    "containers": in_containers,
    "layers": lambda rng: functools.partial(torch.nn.Sequential(Layer(rng)), None),
}


def through_a_checkpoint(state):
    torch.save(state_codec.encode(state, {}), file := io.BytesIO())
    return state_codec.revive(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


def assert_resumes(build, steps=5):
    """From the state after each sample, a new dataset goes on as the first did."""
    dataset = build()
    held, state, states, samples = DatasetGenerators(dataset), None, [], []
    for index in range(steps + 3):
        samples.append(dataset[index])
        states.append(state := merged(state, held.changes()))
    for done in range(1, steps):
        dataset = build()
        assert DatasetGenerators(dataset).restore(through_a_checkpoint(states[done - 1])) == []
        np.testing.assert_equal([dataset[index] for index in range(done, done + 3)], samples[done : done + 3])


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_kind_of_generator_resumes(kind):
    assert_resumes(lambda: Data(Plain(kind(0))))


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_generator_resumes_wherever_it_is_held(place):
    assert_resumes(lambda: Data(place(np.random.default_rng(0))))


def test_a_generator_behind_its_own_bound_method_resumes():
    assert_resumes(lambda: Data(random.Random(0).random))
    assert_resumes(lambda: Data(np.random.default_rng(0).random))


class Lazy:
    def __init__(self, kind, how, first_use=0):
        self.kind, self.how, self.first_use = kind, how, first_use
        self.rng, self.by_worker, self.listed = None, {}, []

    def __getitem__(self, index):
        if index < self.first_use:
            return 0
        if self.how == "none":
            self.rng = self.rng or self.kind(7)
            return draw(self.rng)
        if self.how == "list":
            self.listed += [] if self.listed else [self.kind(7)]
            return draw(self.listed[0])
        owner, key = (vars(self), "made") if self.how == "attribute" else (self.by_worker, 0)
        return draw(owner.setdefault(key, self.kind(7)))


@pytest.mark.parametrize("first_use", [0, 2])
@pytest.mark.parametrize("how", ["none", "attribute", "dict", "list"])
def test_a_generator_that_is_made_on_first_use_is_made_by_restoring(how, first_use):
    assert_resumes(lambda: Lazy(np.random.default_rng, how, first_use))


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_kind_can_be_made_by_restoring(kind):
    assert_resumes(lambda: Lazy(kind, "none"), steps=3)


def lazy_on_class():
    class Transform:
        rng = None

        def __call__(self):
            Transform.rng = Transform.rng or random.Random(7)
            return draw(self.rng)

    return Transform()


def lazy_in_closure():
    rng = None

    def transform():
        nonlocal rng
        return draw(rng := rng or random.Random(7))

    return transform


def lazy_in_module():
    def transform():
        global MODULE_RNG
        return draw(MODULE_RNG := MODULE_RNG or random.Random(7))

    in_module(None)
    return transform


class LazyInSlot:
    __slots__ = ("rng",)

    def __call__(self):
        self.rng = getattr(self, "rng", None) or random.Random(7)
        return draw(self.rng)


@pytest.mark.parametrize("build", [lazy_on_class, lazy_in_closure, lazy_in_module, LazyInSlot])
def test_a_generator_that_is_made_on_first_use_outside_the_dataset_resumes(build):
    assert_resumes(lambda: Data(build()))


class Replacing:
    """Its two transforms share a generator at some times and not at others."""

    def __init__(self):
        self.first = Plain(np.random.default_rng(0))
        self.second = Plain(self.first.rng)

    def __getitem__(self, index):
        if index % 4 == 1:
            self.second.rng = np.random.RandomState(self.first.rng.integers(99))
        if index % 4 == 3:
            self.first = Plain(np.random.default_rng(self.second.rng.randint(99)))
            self.second.rng = self.first.rng
        return self.first(), self.second()


def test_replaced_generators_and_their_aliases_resume():
    assert_resumes(Replacing, steps=10)


def test_a_generator_with_no_place_yet_is_named():
    dataset = Data(Plain(random.Random(0)))
    assert DatasetGenerators(Data(None)).restore(DatasetGenerators(dataset).state()) == ["dataset.transform.rng"]


def test_only_what_moved_is_a_change():
    dataset, collate_fn = Data(Plain(random.Random(0))), Plain(random.Random(1))
    held = DatasetGenerators(dataset, collate_fn)
    assert set(held.changes()) == {"dataset.transform.rng", "collate_fn.rng"}
    assert held.changes() is None
    collate_fn()
    assert set(held.changes()) == {"collate_fn.rng"}


def test_global_and_stateless_generators_are_not_held():
    others = [torch.default_generator, np.random.mtrand._rand, random.random, np.random.rand, random.SystemRandom()]
    assert DatasetGenerators(Data(others)).changes() is None


def state_in_new_process(queue):
    queue.put(DatasetGenerators(Data(in_module(random.Random(5))), on_class(np.random.default_rng(5))).state())


def test_paths_are_the_same_in_a_spawned_process():
    context = multiprocessing.get_context("spawn")
    process = context.Process(target=state_in_new_process, args=(queue := context.SimpleQueue(),))
    process.start()
    theirs = queue.get()
    process.join()
    state_in_new_process(queue)
    assert theirs == queue.get() and len(theirs) == 2
    queue.close(), process.close()


class Touchy:
    def __getattr__(self, name):
        pytest.fail(f"ran __getattr__ for {name}")

    @property
    def rng(self):
        pytest.fail("ran a property")


class TouchyList(list):
    def __iter__(self):
        pytest.fail("ran __iter__")

    __len__ = __getitem__ = __iter__


def test_none_of_the_datasets_code_runs():
    held = DatasetGenerators(Data([Touchy(), TouchyList([random.Random(0)])]))
    assert list(held.changes()) == ["dataset.transform[1][0]"] and held.changes() is None


def test_a_huge_dataset_is_sampled_and_all_its_parts_are_found():
    parts = [Data(Plain(random.Random(number))) for number in range(300)]
    records = [("file", {"label": [0]})] * 1_000_000
    for part in parts:
        part.records = records[:100]
    parts[0].records = records
    dataset = Subset(ConcatDataset(parts), range(9))
    assert len(DatasetGenerators(dataset).current()) == 300
    assert sum(1 for _ in reachable.walk({"dataset": dataset})) < 300 * 10


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_seeding_by_position_depends_on_nothing_else(kind):
    def draws(seeds, base_seed, position):
        parts = [Plain(kind(seed)) for seed in seeds]
        held = DatasetGenerators(parts)
        draw(parts[0].rng)
        held.seed_by_position(base_seed, position)
        return [part() for part in parts]

    assert draws([0, 1], 5, 3) == draws([8, 9], 5, 3)
    assert len({*draws([0, 1], 5, 3), *draws([0, 1], 5, 4), *draws([0, 1], 6, 3)}) == 6
    image, mask = draws([4, 4], 5, 3)
    assert image == mask


def test_a_batch_that_made_a_generator_is_to_be_made_again():
    dataset = Lazy(random.Random, "none", first_use=3)
    held, missed = DatasetGenerators(dataset), []
    for position in range(6):
        held.seed_by_position(0, position)
        dataset[position]
        missed.append(held.made_unseeded_generator())
    assert missed == [False, False, False, True, False, False]


class Flagged:
    def __init__(self):
        self.is_ready = False

    def __getitem__(self, index):
        if not self.is_ready:
            self.rng, self.is_ready = random.Random(0), True
        return draw(self.rng)


@pytest.mark.parametrize("build", [Replacing, Flagged, lambda: Lazy(random.Random, "dict", 2)])
def test_a_sample_that_is_tried_again_draws_the_same(build):
    dataset, undisturbed = build(), build()
    held = DatasetGenerators(dataset)
    for index in range(9):
        with held.preserved():
            dataset[index]
        assert dataset[index] == undisturbed[index]


class Augmented:
    def __init__(self, transform):
        self.transform = transform

    def __getitem__(self, index):
        image = np.random.default_rng(index).random((12, 12, 3), dtype=np.float32)
        return np.asarray(self.transform(image))


def with_albumentations():
    library = pytest.importorskip("albumentations")
    steps = [library.RandomCrop(8, 8), library.OneOf([library.HorizontalFlip(), library.GaussNoise()], p=1)]
    compose = library.Compose(steps, seed=7)
    return Augmented(lambda image: compose(image=image)["image"])


def with_monai():
    library = pytest.importorskip("monai.transforms")
    steps = [library.RandSpatialCrop((8, 2)), library.OneOf([library.RandFlip(0.5), library.RandGaussianNoise(1)])]
    return Augmented(library.Compose(steps).set_random_state(7))


def with_monai_reseeding_each_sample():
    images = [np.ones((1, 4, 4), np.float32)] * 20
    noise = pytest.importorskip("monai.transforms").RandGaussianNoise(1)
    dataset = pytest.importorskip("monai.data").ArrayDataset(images, noise).set_random_state(7)
    return Augmented(lambda _: dataset[0])


@pytest.mark.parametrize("build", [with_albumentations, with_monai, with_monai_reseeding_each_sample])
def test_augmentation_libraries_resume_and_are_seeded_by_position(build, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    assert_resumes(build)

    def at(positions):
        dataset, samples = build(), {}
        held = DatasetGenerators(dataset)
        for position in positions:
            while position not in samples or held.made_unseeded_generator():
                held.seed_by_position(1, position)
                samples[position] = dataset[0].tobytes()
        return samples

    assert at(range(8)) == at(reversed(range(8))) and len(set(at(range(8)).values())) > 4
