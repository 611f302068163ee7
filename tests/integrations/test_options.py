"""The options of `install` and `wrap`, and the figures of loaders that the program does not hold."""

import argparse
import ast
import contextlib
import copy
import gc
import inspect
import json
import pickle
import re
import warnings
import weakref

import pytest
import torch
from torch.utils.data import DataLoader as Stock
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import memsafe
from memsafe._cli import run
from memsafe._loader import history
from tests.integrations.loaders import Witnessed, epochs
from tests.scripts import ROOT

CLONES = [lambda loader: loader, copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))]


@pytest.fixture(params=["install", "wrap"])
def protect(request):
    def install(loader, **options):
        memsafe.install(**options)
        return loader

    yield install if request.param == "install" else memsafe.wrap
    memsafe.uninstall()


@pytest.fixture(autouse=True)
def no_loader_has_run(monkeypatch):
    monkeypatch.setattr(history, "_by_pid", {})


@contextlib.contextmanager
def notices():
    said = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield said
    said += [str(each.message) for each in caught if each.category is memsafe.MemsafeWarning]


class Corrupt(Dataset):
    def __init__(self, length=8):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if index == 5:
            raise OSError("truncated")
        return index


class Shards(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return iter(range(worker.id, 6, worker.num_workers) if worker else range(6))


def test_a_bad_sample_is_replaced_up_to_the_cap(protect):
    with notices():
        loader = protect(Stock(Corrupt(), 4), on_error="replace")
        assert [len(batch) for batch in loader] == [4, 4] and loader.stats().bad_samples[0].index == 5
        with pytest.raises(RuntimeError, match="max_bad_samples=0"):
            list(protect(Stock(Corrupt(), 4), on_error="replace", max_bad_samples=0))
        gc.collect()  # The iterator that failed warns as it goes.
    with pytest.raises(OSError, match="truncated"):
        list(protect(loader, on_error="raise"))


def test_concurrent_reads_and_a_timeout_keep_stocks_batches(protect):
    expected, _ = epochs(Stock(Witnessed(), 3, num_workers=1), 1)
    with notices() as said:
        loader = protect(Stock(Witnessed(), 3, num_workers=1), fetch_concurrency=4, sample_timeout=60)
        assert epochs(loader, 1)[0] == expected
    assert said == []


@pytest.mark.parametrize("settings", [{}, {"num_workers": 2, "persistent_workers": True}], ids=["direct", "persistent"])
def test_auto_gives_the_batches_of_memsafes_own_auto_and_leaves_the_loader_as_written(protect, settings):
    expected, _ = epochs(memsafe.DataLoader(Witnessed(), 3, shuffle=True, **settings | {"num_workers": "auto"}))
    loader = Stock(Witnessed(), 3, shuffle=True, **settings)
    written = loader.num_workers, loader.prefetch_factor
    assert epochs(loader)[0] != expected
    loader = Stock(Witnessed(), 3, shuffle=True, **settings)
    with notices() as said:
        assert epochs(protect(loader, num_workers="auto", sample_timeout=60)) == (expected, {True})
    assert (loader.num_workers, loader.prefetch_factor) == written and type(loader.num_workers) is int and not said


def test_a_stream_keeps_its_workers_and_each_option_that_is_left_out_gets_one_notice(protect):
    expected = [batch.tolist() for batch in Stock(Shards(), 2, num_workers=2)]
    with notices() as said:
        loader = protect(Stock(Shards(), 2, num_workers=2), num_workers="auto", on_error="replace", fetch_concurrency=4)
        assert [[batch.tolist() for batch in loader] for _ in range(2)] == [expected] * 2
    assert [text.partition(" is left out")[0] for text in said] == [
        'num_workers="auto"',
        "on_error",
        "fetch_concurrency",
    ]


def test_a_loader_that_is_built_for_each_epoch_gets_one_notice_and_the_options_that_fit():
    with memsafe.install(sample_timeout=5, on_error="replace"), notices() as said:
        for kind in (Stock, memsafe.DataLoader, Stock):
            assert len(list(kind(Corrupt(), 4))) == 2
        with pytest.raises(ValueError, match="needs a worker"):
            memsafe.DataLoader(Corrupt(), sample_timeout=5)
    assert sum("sample_timeout is left out" in text for text in said) == 1


def test_a_twin_that_is_rebuilt_without_workers_leaves_out_what_needs_them():
    twin = memsafe.wrap(Stock(range(4), num_workers=1), sample_timeout=5)
    with notices() as said:
        rebuilt = type(twin)(range(4))
        assert len(list(rebuilt)) == len(list(rebuilt)) == 4
    assert len(said) == 1 and "sample_timeout is left out" in said[0]


def test_memsafes_own_loader_keeps_its_number_of_workers_and_says_so():
    expected, _ = epochs(Stock(Witnessed()))
    with memsafe.install(num_workers="auto"), notices() as said:
        assert epochs(memsafe.DataLoader(Witnessed()))[0] == expected
    assert len(said) == 1 and 'Pass it "auto" itself' in said[0]


def test_leaving_a_block_ends_auto():
    expected, _ = epochs(Stock(Witnessed()))
    with memsafe.install():
        with memsafe.install(num_workers="auto"):
            pass
        assert epochs(Stock(Witnessed()))[0] == expected


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"on_error": "skip"}, "never skipped"),
        ({"sample_timeout": 0}, "positive number"),
        ({"max_bad_samples": -1}, "negative"),
        ({"fetch_concurrency": "many"}, "whole number"),
        ({"stream_resume": "seek"}, '"auto" or "replay"'),
        ({"num_workers": 4}, 'only be "auto"'),
        ({"exact": True, "on_error": "replace"}, "only one of them"),
    ],
)
def test_a_bad_option_is_refused(protect, options, said):
    with pytest.raises(ValueError, match=said):
        protect(Stock(range(4)), **options)
    assert not hasattr(Stock, "stats")


def test_an_unknown_option_is_refused_with_the_list_of_options(protect):
    with pytest.raises(TypeError, match=r"no option 'budget'.*memory_budget"):
        protect(Stock(range(4)), budget=1)


def options_in_messages():
    """Each of memsafe's own options that a message shows with a value. Docstrings are not messages."""
    ours = inspect.signature(memsafe.DataLoader).parameters.keys() - inspect.signature(Stock).parameters.keys()
    ours -= {"device", "in_order"}  # An older torch lacks the second.
    pattern = re.compile(rf"""\b({"|".join(ours)})=("\w+"|True|False|\d+)""")
    for path in (ROOT / "memsafe").rglob("*.py"):
        if pattern.search(source := path.read_text(encoding="utf-8")):
            nodes = list(ast.walk(ast.parse(source)))
            docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
            texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
            yield from ((name, ast.literal_eval(value)) for name, value in pattern.findall("\n".join(texts)))


def test_install_wrap_and_run_take_every_option_that_a_message_recommends():
    run.configure(parser := argparse.ArgumentParser())
    found = set(options_in_messages())
    assert ("stream_resume", "replay") in found
    assert {*memsafe.DataLoader(range(4))._options._fields, "num_workers"} == run._OPTIONS.keys()
    for name, value in found:
        assert getattr(memsafe.wrap(Stock(range(4), num_workers=1), **{name: value}), name) == value
        with memsafe.install(**{name: value}):
            assert getattr(memsafe.DataLoader(range(4), num_workers=1)._options, name) == value
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        arguments = parser.parse_args([flag if type(value) is bool else f"{flag}={value}"])
        assert json.loads(run._environment(arguments)["_MEMSAFE_RUN_OPTIONS"])[name] == value


class Hooked(Shards):
    def __init__(self):
        self.calls = torch.multiprocessing.Value("i", 0)

    def state_dict(self):
        self.calls.value += 1
        return {}

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize("settings", [{}, {"num_workers": 1, "persistent_workers": True}], ids=["direct", "persistent"])
def test_replay_keeps_the_engine_from_a_streams_hooks(protect, settings):
    for way in ("auto", "replay"):
        loader = protect(Stock(stream := Hooked(), 2, **settings), stream_resume=way)
        assert len([*loader, *loader]) == 6 and bool(stream.calls.value) == (way == "auto")


class Handling(Stock):
    """It had these names first."""

    fetch_concurrency = "all"

    def __init__(self, dataset, batch_size=1):
        super().__init__(dataset, batch_size)
        self.on_error = "replace"

    @property
    def sample_timeout(self):
        return -1


@pytest.mark.parametrize("clone", CLONES)
def test_a_loaders_own_attribute_is_not_taken_for_an_option_nor_overwritten_by_one(protect, clone):
    plain = Stock(Corrupt(), 4)
    plain.on_error = "replace"
    for loader in (Handling(Corrupt(), 4), plain):
        with pytest.raises(OSError, match="truncated"):
            list(clone(protect(loader)))
    for loader in (Handling(Corrupt(), 4), plain):
        loader.on_error = print
        with notices():
            protected = clone(protect(protect(loader, on_error="replace"), memory_budget="1GiB"))
            assert len(list(protected)) == 2 and protected.on_error is print
    protected = clone(protect(Handling(range(4))))
    assert (protected.fetch_concurrency, protected.sample_timeout) == ("all", -1)


def test_a_twin_that_is_rebuilt_keeps_both_its_own_attribute_and_the_option():
    rebuilt = type(memsafe.wrap(Handling(range(4)), on_error="replace", max_bad_samples=3))(Corrupt(), 4)
    with notices():
        assert len(list(rebuilt)) == 2
    assert (rebuilt.fetch_concurrency, rebuilt.sample_timeout, rebuilt.max_bad_samples) == ("all", -1, 3)


def test_loader_stats_outlast_the_loaders_and_keep_nothing_alive():
    with memsafe.install(on_error="replace"), notices():
        for _ in range(3):
            loader = Stock(Corrupt(), 4, num_workers=1, persistent_workers=True)
            list(loader)
            references = weakref.ref(loader), weakref.ref(loader.dataset)
            del loader
            gc.collect()
            assert [reference() for reference in references] == [None, None]
    [(name, stats)] = memsafe.loader_stats().items()
    assert (name, stats.batches, len(stats.bad_samples)) == ("Corrupt (8 samples, batches of 4)", 6, 1)
    assert stats.peak_bytes > 0


def test_loader_stats_are_each_loaders_own():
    train, validation = (memsafe.DataLoader(Shards(), 2) for _ in range(2))
    for loader in (train, validation, train):
        list(loader)
    expected = {"Shards (batches of 2)": train.stats(), "Shards (batches of 2) #2": validation.stats()}
    assert memsafe.loader_stats() == expected


def test_loader_stats_stay_few_and_lose_no_batch():
    for length in range(1, 101):
        list(memsafe.DataLoader(torch.arange(length), length))
        list(memsafe.DataLoader(type(f"Task{length}", (list,), {})([0])))
    found = memsafe.loader_stats()
    assert len(found) <= 21 and sum(stats.batches for stats in found.values()) == 200
    assert sum(len(group.live) for group in history.current().groups.values()) <= 2
