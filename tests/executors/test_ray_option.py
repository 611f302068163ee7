"""What `executor="ray"` does with no cluster. `on_ray.py` has the tests that need one."""

import pickle
import sys
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader as Stock

import memsafe
from memsafe import DataLoader, _cli
from memsafe._executors.ray import cluster

OPTIONS = {"executor": "ray", "ray_actor_options": {"num_cpus": 2}}


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"executor": "dask"}, '"local" or "ray"'),
        ({"executor": "ray", "num_workers": 0}, "Set num_workers above 0"),
        ({"ray_actor_options": 2}, "must be a dict"),
        ({"ray_actor_options": {"max_restarts": 3}}, "takes num_cpus.*not 'max_restarts'"),
        ({"ray_actor_options": {"num_cpus": -1}}, "zero or more"),
        ({"ray_actor_options": {"resources": {"disk": "1"}}}, "must be a number"),
        ({"ray_actor_options": {"label_selector": {"zone": 1}}}, "strings"),
    ],
)
def test_a_bad_value_is_refused_when_the_loader_is_built(options, text):
    with pytest.raises((TypeError, ValueError), match=text):
        DataLoader(range(4), **{"num_workers": 1, **options})


def test_without_ray_the_loader_is_built_and_its_first_epoch_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    loader = DataLoader(range(4), num_workers=40, **OPTIONS)
    assert loader.plan.num_workers == 40
    with pytest.raises(ImportError, match=r"memsafe\[ray\]"):
        iter(loader)


@pytest.mark.parametrize(("address", "connects"), [("", []), ("local", []), ("auto", ["auto"])])
def test_no_cluster_is_ever_started(monkeypatch, address, connects):
    calls = []
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(is_initialized=lambda: False, init=calls.append))
    monkeypatch.setenv("RAY_ADDRESS", address)
    with pytest.raises(RuntimeError, match=r"not connected.*ray\.init"):
        iter(DataLoader(range(4), num_workers=1, executor="ray"))
    assert calls == connects


def test_the_options_are_attributes_that_outlast_wrap_and_a_pickle():
    loader = pickle.loads(pickle.dumps(memsafe.wrap(Stock(range(4), num_workers=1), **OPTIONS)))
    assert {name: getattr(loader, name) for name in OPTIONS} == OPTIONS


def test_under_install_a_loader_can_stay_local():
    with memsafe.install(**OPTIONS):
        assert len(list(DataLoader(range(4), num_workers=1, executor="local"))) == 4
        with pytest.warns(memsafe.MemsafeWarning, match="executor is left out"):
            assert len(list(Stock(range(4)))) == 4


def test_memsafe_run_takes_the_options():
    arguments = _cli.parse(["run", "--executor", "ray", "--ray-actor-options", '{"num_cpus": 2}', "train.py"])
    assert {name: getattr(arguments, name) for name in OPTIONS} == OPTIONS


@pytest.mark.parametrize(
    ("condition", "matches"), [("a", True), ("b", False), ("!a", False), ("in(b, a)", True), ("!in(b,c)", True)]
)
def test_nodes_are_counted_by_rays_label_conditions(condition, matches):
    assert cluster._matches({"zone": "a"}, {"zone": condition}) is matches
