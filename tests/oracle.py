"""Runs the same program on the stock loader and on memsafe, and compares everything that it could observe."""

import dataclasses
import os
import random
import sys
import traceback
import warnings
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader as Stock

from memsafe import SafeDataLoader

MIB = 1 << 20
HAS_FORK = sys.platform == "linux"
"""Whether workers are forked unless a test says otherwise. macOS has the call, but it is not safe there."""
IS_SOAK = bool(os.environ.get("MEMSAFE_SOAK"))

needs_fork = pytest.mark.skipif(not HAS_FORK, reason="needs fork, for workers that start at once or inherit memory")


def seed_all(seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def noise():
    """A draw from each generator that stock seeds. The normal ones leave a deviate in reserve."""
    return torch.tensor([torch.rand(()).item(), random.gauss(0, 1), np.random.randn()], dtype=torch.float64)


def global_state():
    return freeze((torch.get_rng_state(), random.getstate(), np.random.get_state()))


def freeze(value):
    """A value that is equal only for the same types, layouts and bits."""
    kind = type(value)
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            return kind, "nested", [freeze(part.clone()) for part in value.unbind()]
        if value.layout is not torch.strided:
            return kind, value.layout, freeze(value.to_dense())
        flat = torch.empty(value.shape, dtype=value.dtype).copy_(value.detach()).reshape(-1)
        bits = flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""
        return kind, value.dtype, tuple(value.shape), value.stride(), value.requires_grad, bits
    if isinstance(value, np.ndarray):
        contents = value.tolist() if value.dtype.hasobject else value.tobytes()
        return kind, value.dtype, value.shape, value.strides, value.flags.writeable, contents
    if isinstance(value, Mapping):
        return kind, [(key, freeze(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return kind, [freeze(item) for item in value]
    if dataclasses.is_dataclass(value):
        return kind, freeze(vars(value))
    return kind, repr(value)


def observe(program, loader_class, seed=0):
    seed_all(seed)
    return [freeze(batch) for batch in program(loader_class)], global_state()


def assert_same(program, seed=0, **extra):
    """`program` takes a loader class and yields batches. Returns the memsafe loaders that it built."""
    built = []

    def build(*arguments, **options):
        built.append(SafeDataLoader(*arguments, **options, **extra))
        return built[-1]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        expected, expected_state = observe(program, Stock, seed)
    got, state = observe(program, build, seed)
    assert expected, "the program yields nothing"
    assert len(got) == len(expected)
    differing = [number for number, pair in enumerate(zip(got, expected, strict=True)) if pair[0] != pair[1]]
    assert not differing, f"batch {differing[0]}:\n{got[differing[0]]!r:.600}\n{expected[differing[0]]!r:.600}"
    assert state == expected_state, "the global random state differs afterwards"
    return built


def assert_same_epochs(dataset, *arguments, epochs=1, extra=None, **options):
    def program(loader_class):
        loader = loader_class(dataset, *arguments, **options)
        for _ in range(epochs):
            yield from loader

    return assert_same(program, **(extra or {}))[0]


def seeds(usual, soak):
    """The seeds of a property test that starts real workers."""
    if not HAS_FORK:
        return range(1 + usual // 10)  # A spawned worker takes seconds to start.
    return range(soak if IS_SOAK else usual)


def printed_error(batches, kind=Exception):
    """The traceback of the error that ends them. Python 3.10 shows a note above the error, and later ones below."""
    with pytest.raises(kind) as caught:
        list(batches)
    return "".join(traceback.format_exception(caught.value))
