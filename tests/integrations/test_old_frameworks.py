"""Versions that cannot resume exactly still train, and say so once when they resume. Stand-ins play their loops."""

import sys
import types
import warnings

import pytest
from torch.utils.data import DataLoader as Stock

import memsafe
from memsafe import _integrations

LIGHTNING = """
class FitLoop:
    epoch_progress = None

    def run(self, loader):
        return [len(list(loader)) for _ in range(2)]
"""
# Before 0.34, a prepared loader was itself a `DataLoader`, and held none.
ACCELERATE = """
from torch.utils.data import DataLoader

class DataLoaderShard(DataLoader):
    skip_batches = 0

    def __iter__(self):
        yield from super().__iter__()

class DataLoaderDispatcher(DataLoader): ...
class SkipBatchSampler: ...
"""
TRANSFORMERS = """
class TrainerCallback: ...

class Trainer:
    def _inner_training_loop(self, resume_from_checkpoint):
        return [len(list(self.callback_handler.train_dataloader)) for _ in range(2)]
"""
FRAMEWORK_MODULES = "trainer_resume", "prepared_loaders"


@pytest.fixture
def stand_in(monkeypatch):
    def add(source, *names):
        module = types.ModuleType(names[0])
        exec(source, vars(module))
        for name in names:
            monkeypatch.setitem(sys.modules, name, module)
        return module

    return add


@pytest.fixture
def trainer_resume_is_imported_afresh(monkeypatch):
    """These modules bind the frameworks' classes as they are imported, so no other test may see these copies."""
    for name in FRAMEWORK_MODULES:
        monkeypatch.delitem(sys.modules, f"{_integrations.__name__}.{name}", raising=False)
        monkeypatch.delattr(_integrations, name, raising=False)
    yield
    for name in FRAMEWORK_MODULES:
        del sys.modules[f"{_integrations.__name__}.{name}"], vars(_integrations)[name]


def warnings_of(train):
    with memsafe.install(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert train() == [3, 3]
    return [str(each.message) for each in caught if each.category is memsafe.MemsafeWarning]


@pytest.mark.parametrize("loader_class", [Stock, memsafe.DataLoader])
@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
@pytest.mark.parametrize(
    ("version", "path", "warns"),
    [
        ("2.1.4", "a", True),
        ("2.4.0", "a", True),
        ("2.4.0", None, False),
        ("2.5.0rc0", "a", False),
        ("2.10.0", "a", False),
    ],
)
def test_an_old_lightning_gets_one_warning_when_it_resumes(stand_in, loader_class, package, version, path, warns):
    stand_in(f"__version__ = {version!r}", package)
    fit_loop = stand_in(LIGHTNING, f"{package}.loops.fit_loop").FitLoop()
    fit_loop.trainer = types.SimpleNamespace(ckpt_path=path)
    said = warnings_of(lambda: fit_loop.run(loader_class(range(3))))
    assert len(said) == warns and all(version in text and "Lightning 2.5 or newer" in text for text in said)


@pytest.mark.parametrize("folder", [None, "checkpoint-2"])
def test_a_trainer_runs_on_an_old_accelerate(stand_in, trainer_resume_is_imported_afresh, folder):
    accelerate = stand_in(ACCELERATE, "accelerate.data_loader", "accelerate")
    trainer = stand_in(TRANSFORMERS, "transformers.trainer", "transformers").Trainer()
    trainer.args = types.SimpleNamespace(ignore_data_skip=False)
    trainer.callback_handler = types.SimpleNamespace(train_dataloader=accelerate.DataLoaderShard(range(3)))
    said = warnings_of(lambda: trainer._inner_training_loop(folder))
    assert len(said) == bool(folder) and all("Accelerate 0.34.2 or newer" in text for text in said)
