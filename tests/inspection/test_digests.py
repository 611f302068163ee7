"""A batch's digest tells batches apart, and is the same in every run."""

import collections
import dataclasses
import datetime
import io
import pathlib
import types

import numpy as np
import pytest
import torch

from memsafe._inspection.digests import digest
from tests.datasets import Box, Point


@dataclasses.dataclass(slots=True)
class Row:
    value: object


def image(n):
    return pytest.importorskip("PIL.Image").new("RGB", (40, 30), (n, 0, 0))


def lazy_image(n):
    image(50 * n).save(file := io.BytesIO(), "JPEG")
    return pytest.importorskip("PIL.Image").open(file)


KINDS = {
    "tensor": lambda n: torch.full((3,), n),
    "large, turned": lambda n: torch.arange(2**18).reshape(512, 512).T + n,
    "one row of many": lambda n: torch.zeros(64, 4096).index_fill_(0, torch.tensor(37), n),
    "bfloat16": lambda n: torch.full((3,), n, dtype=torch.bfloat16),
    "gradient": lambda n: torch.full((3,), float(n), requires_grad=True),
    "array of objects": lambda n: np.array([None, n], object),
    "scalar": np.float32,
    "text": lambda n: ["same", str(n) * 10**5],
    "nested": lambda n: {"a": [Point(0, {"b": b"%d" % n})]},
    "object": lambda n: Box(torch.tensor(n)),
    "set": lambda n: {"x", "y", str(n)},
    "date": lambda n: datetime.date(2000, 1, n),
    "path": lambda n: pathlib.PurePath(str(n)),
    "dataclass": lambda n: Row(torch.tensor(n)),
    "namespace": lambda n: types.SimpleNamespace(x=n),
    "UserDict": lambda n: collections.UserDict(x=torch.tensor(n)),
    "mapping proxy": lambda n: types.MappingProxyType({"x": n}),
    "deque": lambda n: collections.deque([torch.tensor(n)]),
    "parameter": lambda n: torch.nn.Parameter(torch.tensor(float(n))),
    "TensorDict": lambda n: pytest.importorskip("tensordict").TensorDict({"x": torch.full((3,), n)}, [3]),
    "data frame": lambda n: pytest.importorskip("pandas").DataFrame({"x": [n]}),
    "image": image,
    "lazy image": lazy_image,
}


@pytest.mark.parametrize("make", KINDS.values(), ids=KINDS)
def test_a_digest_follows_the_contents(make):
    assert digest(make(1)) == digest(make(1)) != digest(make(2))


def test_addresses_and_the_order_of_keys_do_not_count():
    first, second = {"a": object(), "b": 1}, {"b": 1, "a": object()}
    first["self"], second["self"] = first, second
    assert digest(first) == digest(second)


def test_digests_are_those_that_checkpoints_hold():
    """A change here makes every saved stream look as if it had diverged."""
    batch = {"x": torch.arange(10**5), "y": [("text", b"bytes", 1.5, None), {"a", "b"}], "z": np.ones(3, "f4")}
    assert digest(batch) == digest(batch, calls_methods=True) == 1726759393


def test_format_2_has_its_own_digests_of_other_objects():
    batch = [make(1) for name, make in KINDS.items() if name not in ("lazy image", "TensorDict")]
    assert digest(batch, calls_methods=True) == 2006775128


def test_a_digest_changes_nothing():
    tensors, lazy = [torch.ones(3), torch.ones(3, requires_grad=True)], lazy_image(1)
    digest([tensors, lazy])
    assert lazy.tile and all(tensor.untyped_storage().resizable() for tensor in tensors)
