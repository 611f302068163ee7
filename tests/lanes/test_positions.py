"""A dataset's `state_dict` is used where it is a position, seldom if it is slow, and never where it is the data."""

import functools
import io
import itertools
import time

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from memsafe import DataLoader
from memsafe._checkpoint import checkpoint
from memsafe._inspection import randomness
from memsafe._lanes import positions
from memsafe._lanes.time_budget import TimeBudget
from tests.datasets import die
from tests.mishaps import Faults, assert_undisturbed, said
from tests.oracle import assert_same_epochs, freeze, needs_fork, noise, seed_all


def stored(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def state_after(loader, batches):
    for _ in itertools.islice(loader, batches):
        state = loader.state_dict()
    return stored(state)


class Labels:
    """Its state is a copy of its data, and loading writes in place."""

    def __init__(self, labels):
        self.labels = labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return int(self.labels[index])

    def state_dict(self):
        return {"labels": self.labels * 1}

    def load_state_dict(self, state):
        self.labels[:] = state["labels"]


class LabelStream(Labels, IterableDataset):
    def __iter__(self):
        return iter(range(len(self)))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("kind", "memory"), [*itertools.product([Labels, LabelStream], ["file", "shared"]), (Labels, "private")]
)
def test_a_resume_never_writes_old_data_over_the_users(kind, memory, workers, tmp_path):
    labels = np.memmap(tmp_path / "labels", np.int64, "w+", shape=40) if memory == "file" else torch.zeros(40).long()
    labels = labels.share_memory_() if memory == "shared" else labels
    with said():
        state = state_after(DataLoader(kind(labels), 4, num_workers=workers), 3)
        labels[:] = 1
        (loader := DataLoader(kind(labels), 4, num_workers=workers)).load_state_dict(state)
        rest = torch.cat(list(loader))
    assert labels.sum() == 40 and (kind is LabelStream or rest.tolist() == [1] * 28)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_memory_mapped_tensordict_is_never_asked_for_its_state(workers, tmp_path, monkeypatch):
    TensorDict = pytest.importorskip("tensordict").TensorDict
    TensorDict({"y": torch.zeros(40)}, [40]).memmap(tmp_path)
    for name in ("state_dict", "load_state_dict"):
        monkeypatch.setattr(TensorDict, name, lambda *_: (tmp_path / "asked").touch())
    make = lambda: DataLoader(TensorDict.load_memmap(tmp_path), 4, num_workers=workers, collate_fn=len)  # noqa: E731
    (loader := make()).load_state_dict(state_after(make(), 3))
    assert list(loader) == [4] * 7 and not (tmp_path / "asked").exists()


def test_a_state_that_would_copy_a_large_tensor_is_given_up_before_it_does():
    class Large(Labels):
        calls = copies = 0

        def state_dict(self):
            self.calls += 1
            state = super().state_dict()
            self.copies += 1
            return state

    loader = DataLoader(dataset := Large(torch.zeros(1).expand(10**7)), 4)
    state_after(loader, 3), state_after(loader, 3)
    assert (dataset.calls, dataset.copies) == (1, 0)


def test_data_that_an_earlier_release_stored_is_not_loaded_into_a_file(tmp_path):
    labels = np.memmap(tmp_path / "labels", np.int64, "w+", shape=40)
    loader = DataLoader(Labels(labels), 4)
    saved = checkpoint.from_state(state_after(loader, 3))
    old = saved.without_workers._replace(
        dataset_state=positions.PickledState.of(lambda: {"labels": np.zeros(40, np.int64)})
    )
    labels[:] = 1
    with pytest.warns(UserWarning, match="could write over"):
        loader.load_state_dict(checkpoint.to_state(type(saved)(**vars(saved) | {"without_workers": old})))
    assert torch.cat(list(loader)).tolist() == [1] * 28


class Visits:
    """Its state is an array, which reading changes."""

    def __init__(self, faults=bool):
        self.visits, self.faults, self.calls = np.zeros(20, np.int64), faults, 0

    def __len__(self):
        return 60

    def __getitem__(self, index):
        self.visits[index % 20] += 1 + int(torch.randint(3, ()))
        self.faults(index)
        return self.visits.sum(), noise()

    def state_dict(self):
        self.calls += 1
        return {"visits": self.visits}

    def load_state_dict(self, state):
        self.visits = state["visits"].copy()


class Rows(Visits, IterableDataset):
    def __iter__(self):
        while (row := int(self.visits[0])) < 60:
            self.visits[0] += 1
            self.faults(row)
            yield row, noise()


@pytest.fixture(params=["every batch", "seldom", "never"])
def how_often(request, monkeypatch):
    """As if the hook were quick, slow or very slow."""
    period = {"every batch": 1, "seldom": 4, "never": 99}[request.param]
    calls = itertools.count(1)
    monkeypatch.setattr(TimeBudget, "has_time", lambda _: next(calls) % period == 0)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Visits, Rows])
@pytest.mark.parametrize("taken", [1, 6, 13])
def test_a_resume_is_exact_however_seldom_the_state_was_read(kind, workers, taken, how_often):
    seed_all()
    batches, loader = [], DataLoader(kind(), 3, num_workers=workers)
    with said():
        for step, batch in enumerate(loader, 1):
            batches.append(freeze(batch))
            if step == taken:
                state, random_state = stored(loader.state_dict()), randomness.capture()
        (loader := DataLoader(kind(), 3, num_workers=workers)).load_state_dict(state)
        randomness.restore(random_state)
        assert [*map(freeze, loader)] == batches[taken:]


@needs_fork
@pytest.mark.parametrize("kind", [Visits, Rows])
def test_a_killed_worker_is_restored_however_seldom_the_state_was_read(kind, how_often, tmp_path):
    loader, _ = assert_undisturbed(kind, Faults({20: die, 43: die}, tmp_path), 3, num_workers=2)
    assert loader.stats().restarts == 2


@pytest.mark.parametrize("kind", [Visits, Rows])
def test_a_slow_state_dict_is_called_only_at_the_ends_of_a_quick_epoch(kind):
    class Slow(kind):
        def state_dict(self):
            time.sleep(0.1)
            return super().state_dict()

    assert len(list(DataLoader(dataset := Slow(), None))) == 60 and dataset.calls <= 3


class Counter(Visits):
    """It also holds a shared epoch number, which is not data."""

    def __init__(self):
        super().__init__()
        self.epoch = torch.zeros(1).share_memory_()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_few_shared_numbers_do_not_keep_a_state_from_being_restored(workers):
    make = functools.partial(DataLoader, batch_size=3, num_workers=workers, collate_fn=lambda rows: int(rows[0][0]))
    state = state_after(make(Counter()), 10)
    (loader := make(Counter())).load_state_dict(state)
    assert next(iter(loader)) > 30


class Failing(Visits):
    def state_dict(self):
        raise OSError("no state")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("make", "why"), [(Failing, "no state"), (lambda: Labels(torch.zeros(40).share_memory_()), "the data itself")]
)
def test_a_resume_says_when_the_datasets_state_was_left_out(make, why, workers):
    state = state_after(DataLoader(make(), 4, num_workers=workers), 2)
    with pytest.warns(UserWarning, match=f"`state_dict` is not restored: .*{why}"):
        DataLoader(make(), 4, num_workers=workers).load_state_dict(state)


class Numbered(Labels):
    def state_dict(self):
        torch.rand(())
        return {"labels": self.labels[:]}


def test_a_state_dict_that_draws_changes_no_batch():
    assert_same_epochs(Numbered([1, 2, 3]), None, num_workers=1, collate_fn=lambda _: noise())


def test_with_no_workers_a_save_has_the_state_as_it_is_then():
    loader = DataLoader(dataset := Numbered([1, 2]))
    list(loader)
    dataset.labels[0] = 7
    (again := DataLoader(Numbered([1, 2]))).load_state_dict(loader.state_dict())
    assert next(iter(again)) == 7
