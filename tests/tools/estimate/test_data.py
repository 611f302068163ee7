import math
import random

import numpy as np
import pytest
import torch

from memsafe import snapshot, tensor_budget
from memsafe._base.text import GIB, MIB
from memsafe._system import Gpu, Snapshot
from memsafe._tools.estimate import target


@pytest.mark.parametrize(
    ("shape", "dtype", "expected_bytes"),
    [
        ((64, 3, 224, 224), None, 38_535_168),
        ([10, 10], torch.bfloat16, 200),
        (torch.Size([7]), "torch.int64", 56),
        ((np.int32(70_000), np.int32(70_000)), np.uint8, 4_900_000_000),
        (5, "half", 10),
        ((), float, 8),
        ((0, 9), bool, 0),
    ],
)
def test_a_shape_takes_its_elements_times_their_size(shape, dtype, expected_bytes):
    assert tensor_budget(shape, dtype=dtype).total_bytes == expected_bytes


def test_the_largest_first_dimension_fits_and_the_next_does_not():
    chance = random.Random(0)
    for _ in range(50):
        rows, *rest = (chance.randint(1, 40) for _ in range(chance.randint(1, 4)))
        capacity = chance.randint(1, 10**6)
        budget = tensor_budget((rows, *rest), capacity=capacity)
        assert budget.max_batch_size == capacity // (4 * math.prod(rest))
        assert budget.fits == (rows <= budget.max_batch_size)


def test_shared_storage_is_counted_once():
    x, array = torch.zeros(100, 10), np.zeros(50)
    batch = {"x": x, "views": [x[:5], x.t(), x.numpy()], "deep": ({"a": array[::-2]}, torch.from_numpy(array)), "n": 3}
    assert tensor_budget(batch).total_bytes == 4000 + 400


def test_expanded_sparse_and_meta_tensors_take_what_they_store():
    assert tensor_budget(torch.zeros(1).expand(10**6, 10**6)).total_bytes == 4
    assert tensor_budget(np.broadcast_to(np.zeros(3), (10**6, 3))).total_bytes == 24
    assert tensor_budget(torch.eye(100).to_sparse()).total_bytes == 100 * (2 * 8 + 4)
    meta = torch.empty(10**6, 10**6, device="meta")
    budget = tensor_budget([meta, meta[0], torch.empty(5, device="meta")])
    assert (budget.total_bytes, budget.fits) == (4 * 10**12 + 20, False)


def test_the_default_is_the_hosts_headroom():
    assert tensor_budget((1,)).available_bytes == pytest.approx(snapshot().headroom_bytes, rel=0.5)


def test_cuda_adds_rounding_and_the_context():
    budget = tensor_budget([torch.zeros(1), torch.empty(11 * MIB // 4, device="meta")], device="cuda", capacity="24GiB")
    assert budget.breakdown == {"tensors": 4 + 11 * MIB, "rounding": 508 + MIB, "context": target.CONTEXT_BYTES}
    assert budget.available_bytes == 24 * GIB


def test_a_gpu_is_judged_by_its_free_memory(monkeypatch):
    gpus = Gpu(0, "A", None, 8 * GIB, 7 * GIB, 0), Gpu(1, "B", None, 8 * GIB, GIB, 0)
    monkeypatch.setattr(target, "snapshot", lambda: Snapshot(limits=snapshot().limits, gpus=gpus))
    assert tensor_budget((GIB,), device="cuda:0").fits
    assert not tensor_budget((GIB,), device=1).fits
    assert tensor_budget((1,), device="cuda", capacity="50%").available_bytes == 4 * GIB


def test_a_result_prints_as_a_table():
    budget = tensor_budget((64, 1024), capacity="128KiB")
    assert "no, by 128 KiB" in str(budget)
    assert "a first dimension of 32" in budget._repr_html_()


@pytest.mark.parametrize(
    ("x", "arguments", "error", "words"),
    [
        ((4, -1), {}, ValueError, "negative"),
        ((4, 2.5), {}, TypeError, "ints"),
        ((None, 2), {}, TypeError, "ints"),
        ((4,), {"dtype": "float17"}, ValueError, "unknown dtype 'float17'"),
        ((4,), {"dtype": object}, ValueError, "unknown dtype"),
        ((4,), {"capacity": "lots"}, ValueError, "capacity"),
        ((4,), {"capacity": -1}, ValueError, "capacity"),
        ((4,), {"device": "tpu"}, ValueError, "device must be"),
        ((4,), {"device": "cuda:99"}, ValueError, "capacity="),
        ((4,), {"optimizer": torch.optim.SGD}, TypeError, "optimizer applies only"),
        ((4,), {"num_workers": 2}, TypeError, "only a dataset"),
        (torch.zeros(1), {"dtype": torch.half}, TypeError, "dtype applies only"),
        ("text", {}, TypeError, "none of them"),
    ],
)
def test_bad_input_is_named(x, arguments, error, words):
    with pytest.raises(error, match=words):
        tensor_budget(x, **arguments)
