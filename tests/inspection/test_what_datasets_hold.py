"""Generators, open files and plain attributes, through a real loader."""

import io
import os
import random
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader as Stock
from torch.utils.data import Dataset, Subset, get_worker_info

from memsafe import DataLoader
from memsafe._inspection.digests import digest
from memsafe._inspection.growth import Growth
from tests.datasets import Compiled, Rows, die
from tests.mishaps import Faults, assert_undisturbed, said
from tests.oracle import assert_same, assert_same_epochs, freeze, needs_fork

pytestmark = pytest.mark.filterwarnings("ignore::memsafe.MemsafeWarning")


class Jitter:
    def __init__(self):
        self.seed(0)

    def seed(self, seed):
        self.rngs = np.random.default_rng(seed), random.Random(seed), torch.Generator().manual_seed(seed)

    def __call__(self, image):
        return image + self.rngs[0].random() + self.rngs[1].gauss(0, 1) + torch.rand((), generator=self.rngs[2]).item()


class Albumentations:
    def __init__(self):
        library = pytest.importorskip("albumentations")
        self.transform = library.Compose([library.RandomCrop(4, 4), library.HorizontalFlip()], seed=7)

    def seed(self, seed):
        self.transform.set_random_seed(seed)

    def __call__(self, image):
        return self.transform(image=image)["image"].copy()


class Monai:
    def __init__(self):
        library = pytest.importorskip("monai.transforms")
        self.transform = library.Compose([library.RandFlip(0.5, 0), library.RandGaussianNoise(1.0)])
        self.seed(7)

    def seed(self, seed):
        self.transform.set_random_state(seed)

    def __call__(self, image):
        return self.transform(image).as_tensor()


@pytest.fixture(params=[Jitter, Albumentations, Monai])
def transform(request, monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    return request.param


class Augmented(Dataset):
    def __init__(self, transform, faults=None):
        self.transforms, self.faults = {"train": [transform()]}, faults or Faults()

    def __len__(self):
        return 32

    def __getitem__(self, index):
        image = self.transforms["train"][0](np.arange(index, index + 64, dtype=np.float32).reshape(8, 8, 1))
        self.faults(index)
        return image


def reseed(_):
    info = get_worker_info()
    info.dataset.transforms["train"][0].seed(info.seed % 2**32)


@needs_fork
@pytest.mark.parametrize("init", [None, reseed])
def test_generators_are_carried_over_restarts(transform, init, tmp_path):
    faults = Faults({0: die, 13: die, 30: die}, tmp_path)
    options = {"num_workers": 2, "worker_init_fn": init, "persistent_workers": True}
    assert_undisturbed(lambda faults: Augmented(transform, faults), faults, 4, epochs=2, **options)


@needs_fork
@pytest.mark.parametrize("init", [None, reseed])
def test_lanes_that_share_a_process_keep_their_own_generators(transform, init, monkeypatch):
    def program(loader_class):
        if loader_class is not Stock:
            forks, fork = iter([True]), os.fork
            monkeypatch.setattr(os, "fork", lambda: fork() if next(forks, False) else refuse())
        yield from loader_class(Augmented(transform), 4, num_workers=3, worker_init_fn=init)

    def refuse():
        raise BlockingIOError("no more processes")

    assert any("1 process" in change.reason for change in assert_same(program)[0].stats().plan_changes)


def seeded(dataset, **options):
    return DataLoader(dataset, 4, True, generator=torch.Generator().manual_seed(1), **options)


@needs_fork
@pytest.mark.parametrize(("workers", "init"), [(0, None), (2, None), (2, reseed), ("auto", None), ("auto", reseed)])
def test_a_resume_is_exact_and_so_is_the_next_epoch(transform, workers, init):
    def make():
        return seeded(Augmented(transform), num_workers=workers, worker_init_fn=init)

    batches = iter(loader := make())
    for _ in range(3):
        next(batches)
    state, rest = loader.state_dict(), freeze([*batches, *loader])
    (again := make()).load_state_dict(state)
    assert freeze([*again, *again]) == rest


@needs_fork
def test_auto_is_the_same_here_and_in_workers_that_die(transform, tmp_path):
    here = list(seeded(Augmented(transform), num_workers="auto"))
    there = seeded(Augmented(transform, Faults({13: die}, tmp_path)), num_workers="auto", worker_init_fn=reseed)
    assert freeze(list(there)) == freeze(here)


def zip_reader(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for number, member in enumerate(members):
            archive.writestr(str(number), member)
    archive = zipfile.ZipFile(path)
    return archive, lambda index: archive.read(str(index))


def tar_reader(path, members):
    with tarfile.open(path, "w") as archive:
        for number, member in enumerate(members):
            (info := tarfile.TarInfo(str(number))).size = len(member)
            archive.addfile(info, io.BytesIO(member))
    archive = tarfile.open(path)  # noqa: SIM115
    infos = archive.getmembers()
    return archive, lambda index: archive.extractfile(infos[index]).read()


@needs_fork
@pytest.mark.parametrize("make", [zip_reader, tar_reader])
def test_an_archive_opened_before_the_fork_gives_the_right_members_in_late_workers_too(make, tmp_path):
    members = [random.Random(number).randbytes(3000) for number in range(120)]
    archive, read = make(tmp_path / "archive", members)
    faults = Faults({0: die, 41: die, 80: die}, tmp_path)
    with archive:
        read(0)
        loader = DataLoader(Rows(120, lambda index: faults(index) or read(index)), None, num_workers=3)
        for step, member in enumerate(loader):
            assert member == members[step] and read(119 - step) == members[119 - step]
    assert step == 119 and loader.stats().restarts == 3


@needs_fork
@pytest.mark.parametrize("persistent", [False, True])
def test_persistent_workers_with_a_stale_dataset_are_pointed_out_once(persistent):
    dataset = Rows(4, int)
    loader = DataLoader(Subset(dataset, range(4)), num_workers=1, persistent_workers=persistent)
    with said() as texts:
        for dataset.epoch in range(3):
            list(loader)
    assert ["`dataset.dataset.epoch` has changed" in text for text in texts] == [True] * persistent


def test_a_cython_function_can_be_sent_measured_and_digested():
    dataset = Rows(8, int)
    dataset.functions = [Compiled()]
    assert_same_epochs(dataset, 4, num_workers=1, extra={"multiprocessing_context": "spawn"})
    growth = Growth(dataset)
    dataset.functions += [(Compiled(), bytes(100_000) + b"%d" % number) for number in range(200)]
    assert "dataset.functions" in growth.describe()
    assert digest([Compiled(), 1]) != digest([Compiled(), 2])
