import types
from collections import UserDict

import numpy as np
import pytest
import torch

from memsafe._inspection.leaves import data_bytes, leaves


@pytest.mark.parametrize(
    ("value", "size_bytes"),
    [
        ({"x": [torch.ones(3), (np.ones(2), "abc")], "y": 1}, 12 + 16 + 3 + 8),
        (UserDict(x=types.SimpleNamespace(image=torch.ones(5))), 20),
        (torch.ones(100, device="meta"), 0),
        (torch.eye(4).to_sparse(), 4 * (2 * 8 + 4)),
    ],
)
def test_a_batch_of_any_shape_is_sized(value, size_bytes):
    assert data_bytes(value, in_objects=True) == size_bytes


def test_leaves_come_in_order_and_a_cycle_ends():
    sample = types.SimpleNamespace(first=1, rest=[2, {"last": 3}])
    assert leaves(sample) == [1, 2, 3]
    sample.owner = sample
    assert leaves(sample)[:3] == [1, 2, 3]
