"""The workloads, and that every loader delivers the same tensors from them."""

import pickle
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch

from benchmarks import arguments, workloads
from benchmarks.consumers import Reader, rows
from benchmarks.loaders import LOADERS
from benchmarks.trial import Trial, run


def checksum(batches):
    reader = Reader()
    for batch in batches:
        if batch is not None:
            reader.take(batch)
    return reader.finish()


@pytest.mark.parametrize("name", workloads.WORKLOADS)
def test_a_pickled_workload_gives_the_same_samples_in_any_order(name):
    if reason := workloads.why_unavailable(name):
        pytest.skip(reason)
    workload = replace(workloads.load(name, scale=1e-9), batch_size=5, epochs=1)
    copy = pickle.loads(pickle.dumps(workload))
    assert checksum(LOADERS["stock"](workload, shuffle=False)) == checksum(LOADERS["memsafe"](copy))


def test_the_command_line_knows_every_workload():
    assert tuple(workloads.WORKLOADS) == arguments.BUILT_IN


def test_missing_fashion_mnist_says_how_to_get_it(tmp_path, monkeypatch):
    pytest.importorskip("PIL")
    monkeypatch.setattr(workloads, "FASHION_FOLDER", tmp_path)
    with pytest.raises(workloads.Unavailable, match="apt install dataset-fashion-mnist"):
        workloads.fashion()


def test_the_checksum_sees_values_types_and_shapes():
    batch = torch.arange(12.0).reshape(2, 6)
    others = (batch, batch + torch.eye(2, 6), batch.double(), batch.reshape(2, 2, 3), batch[:1], {"x": batch})
    assert len({checksum([other]) for other in others}) == len(others)


@pytest.mark.parametrize("batch", [torch.ones(3, 2), ("a", "b", "c"), [["a", "b", "c"], 1], {"x": torch.ones(3)}])
def test_samples_are_counted_in_any_default_batch(batch):
    assert rows(batch) == 3


@pytest.mark.parametrize("peer", ["torchdata", "spdl", "grain"])
def test_a_peer_delivers_the_tensors_that_stock_does(peer):
    """On threads: with processes, torchdata now and then never finishes."""
    if find_spec(peer) is None:
        pytest.skip(f"{peer} is not installed")
    result = run(Trial("tokens", peer, {"threads": 2}, epochs=2, scale=0.002), memory=False)
    expected = checksum(LOADERS["stock"](replace(workloads.tokens(0.002), epochs=2)))
    assert (result.error, result.checksum) == (None, expected)
