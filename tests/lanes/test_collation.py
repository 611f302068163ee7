"""Random batches, sound and unsound, against `default_collate`, as it is with no workers and in one."""

import collections
import contextlib
import ctypes
import pickle
import random
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from memsafe import SafeDataLoader
from memsafe._lanes import collation
from memsafe._torch import torch_private
from memsafe._transport.packing import Packer, unpack
from tests.oracle import freeze

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
not_under_wine = pytest.mark.skipif(
    sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version"),
    reason="there, stock's own collation crashes on some unsound batches",
)
Pair = collections.namedtuple("Pair", "left right")
NUMPY_TYPES = [np.int64, np.int32, np.int16, np.int8, np.uint8, np.uint16, np.uint64, np.bool_]
NUMPY_TYPES += [np.float64, np.float32, np.float16, np.complex64]
SHAPES = [
    (),
    (1,),
    (5,),
    (0, 2),
    (3, 1),
    (2, 3, 4),
    (1, 3, 1),
    (2, 3, 2, 2),
    (1, 1, 2, 1),
    (3, 110, 110),
    (2, 3, 70, 70),
]
ODDITIES = [None, 2**63, -(2**63), 1.5, True, "text", b"raw", float("nan"), -0.0, np.float32("inf"), (), {}, range(2)]
ODDITIES += [np.array(["text"]), np.zeros(5, ">f4"), np.ma.zeros(5), np.zeros(5).view(np.matrix), torch.tensor(3)]
LAYOUTS = [
    lambda array: array,
    lambda array: array,
    lambda array: np.array(array, order="F"),
    lambda array: np.moveaxis(np.moveaxis(array, 1, -1).copy(), -1, 1) if array.ndim > 1 else array,
    lambda array: np.moveaxis(np.moveaxis(array, 0, -1).copy(), -1, 0) if array.ndim else array,
    lambda array: np.repeat(array, 2, -1)[..., ::2] if array.ndim else array,
]


def leaf_maker(rng):
    """Each call of the result gives a value of one kind, or now and then one that differs in a single way."""
    numbers = np.random.default_rng(rng.getrandbits(32))
    form = rng.choice(["python", "scalar", "array", "array", "tensor", "tensor"])
    choices = [NUMPY_TYPES, SHAPES, LAYOUTS, [int, float, bool, str]]
    usual = [rng.choice(each) for each in choices]

    def make():
        if rng.random() < 0.02:
            return rng.choice(ODDITIES)
        traits = zip(usual, choices, strict=True)
        dtype, shape, layout, kind = (rng.choice(others) if rng.random() < 0.03 else each for each, others in traits)
        if form in ("python", "scalar"):
            return (kind if form == "python" else dtype)(rng.choice([0, 100 * rng.random()]))
        array = layout(np.asarray(100 * numbers.random(shape)).astype(dtype))
        if form == "array":
            return array[::-1] if array.ndim and rng.random() < 0.03 else array
        tensor = torch.from_numpy(array)
        return tensor.requires_grad_(tensor.is_floating_point() and rng.random() < 0.05)

    return make


def sample_maker(rng, depth=2):
    if not depth or rng.random() < 0.4:
        return leaf_maker(rng)
    makers = [sample_maker(rng, depth - 1) for _ in range(rng.choice([0, 1, 2, 2, 3]))]
    forms = [list, tuple, lambda items: dict(enumerate(items)), lambda items: collections.OrderedDict(enumerate(items))]
    usual = rng.choice([*forms, *forms[:3], lambda items: Pair(items, 1)])

    def make():
        items = [each() for each in makers][rng.random() < 0.02 :]
        return (rng.choice(forms) if rng.random() < 0.02 else usual)(items)

    return make


def outcome(collate, samples):
    try:
        return freeze(collate(samples))
    except Exception as error:
        return type(error), str(error)


def batches(seed):
    rng = random.Random(seed)
    for _ in range(250):
        make = sample_maker(rng)
        yield [make() for _ in range(rng.choice([1, 2, 4]))]


def as_stock_delivers(samples):
    """A column that starts with text is passed on as it is, and pickling may lay out an array in it anew."""

    def sent(value):
        if isinstance(value, np.ndarray):
            return pickle.loads(pickle.dumps(value))
        if isinstance(value, dict):
            return type(value)((key, sent(item)) for key, item in value.items())
        if isinstance(value, list | tuple):
            return getattr(value, "_make", type(value))(map(sent, value))
        return value

    return sent(default_collate(samples))


@contextlib.contextmanager
def as_in_a_worker():
    previous = torch_private.swap_worker_info(torch_private.make_worker_info(0, 1, 0, None))
    try:
        yield
    finally:
        torch_private.swap_worker_info(previous)


@not_under_wine
@pytest.mark.parametrize("seed", range(3))
def test_with_no_workers_results_and_errors_are_stocks(seed):
    collate = collation.collate_with(collation.Buffers().stack)
    outcomes = [(outcome(collate, samples), outcome(default_collate, samples)) for samples in batches(seed)]
    assert [pair for pair in outcomes if pair[0] != pair[1]] == []
    assert 20 < sum(issubclass(ours[0], Exception) for ours, _ in outcomes) < 125


@not_under_wine
@pytest.mark.parametrize("seed", range(3, 6))
def test_through_a_buffer_results_and_errors_are_stocks(seed):
    packer = Packer()
    collate = collation.collate_with(collation.Stacker(packer.empty))

    def delivered(samples):
        packer.forget([*packer.buffers])
        packer.begin(None)
        return unpack(packer.pack(collate(samples)), lambda *_: None, packer.view)

    with as_in_a_worker():
        for samples in batches(seed):
            ours, stocks = outcome(delivered, samples), outcome(as_stock_delivers, samples)
            # Stock's buffer is too small where later samples are smaller. Our error names that cause.
            if stocks == (RuntimeError, "Trying to resize storage that is not resizable"):
                assert ours[0] is RuntimeError and ours[1].startswith("stack")
            else:
                assert ours == stocks
    packer.forget([*packer.buffers])


@pytest.mark.parametrize("kind", [int, float, str, list, dict, np.ndarray, np.float32, np.generic, object])
def test_a_function_that_the_user_registers_is_used(kind, monkeypatch):
    monkeypatch.setitem(torch_private.collate_fn_map, kind, lambda batch, collate_fn_map: "registered")
    rows = [(1, True, 2.0, np.float64(2), "text", [1], {"a": 1}, np.zeros(2), np.float32(1))] * 2
    assert freeze(*SafeDataLoader(rows, 2)) == freeze(default_collate(rows))


def test_scalars_and_arrays_go_to_the_default_device():
    with torch.device("meta"):
        batch = collation.collate_with(collation.Buffers().stack)([(1, 2.0, np.zeros(2))] * 2)
    assert [each.device.type for each in batch] == ["meta"] * 3


def test_small_batches_can_be_resized_as_stocks_can():
    [batch] = SafeDataLoader([(1, np.zeros(2))] * 2, 2)
    assert [len(each.resize_(99)) for each in batch] == [99, 99]
