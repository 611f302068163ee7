"""An array on a mapped file reaches a worker that is not forked as a map, if that gives the same values."""

import pickle

import numpy as np
import pytest

from memsafe import DataLoader
from memsafe._lanes.spec import WorkerSpec
from memsafe._transport import pickled_spec

VIEWS = {
    "whole": lambda array: array,
    "plain": np.asarray,
    "backwards": lambda array: array[900:3:-2, 1::3],
    "transposed": lambda array: array.T,
    "bytes": lambda array: array[5].view(np.uint8) if array.flags.c_contiguous else array[5],
}


def sent(array):
    """Return the array as a worker gets it, and the size of the pickle."""
    pickled = pickled_spec.PickledSpec(WorkerSpec.of(DataLoader([array]), 0), by_value=False)
    try:
        return pickled_spec.load(pickled.segment, pickled.handles).dataset[0], pickled.segment.size_bytes
    finally:
        pickled.segment.close()


@pytest.fixture(params=["C", "F"])
def path(request, tmp_path):
    np.save(tmp_path / "rows.npy", np.asarray(np.arange(100_000.0).reshape(1000, 100), order=request.param))
    return tmp_path / "rows.npy"


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_it_arrives_as_a_map_and_writes_never_reach_the_file(path, view, mode):
    array = view(np.load(path, mmap_mode=mode))
    got, size_bytes = sent(array)
    assert size_bytes < 8192 and type(got) is type(pickle.loads(pickle.dumps(array))) and np.array_equal(got, array)
    got[...] = 0
    assert array.any() and np.load(path).sum() == np.arange(100_000.0).sum()


@pytest.mark.parametrize("change", ["private", "deleted", "replaced", "computed"])
def test_it_is_copied_if_the_file_does_not_hold_its_values(path, change):
    array = np.load(path, mmap_mode="c" if change == "private" else "r")
    if change == "private":
        array[500] = -1
    elif change == "computed":
        array = array.copy() + 1
    else:
        try:
            path.unlink()
        except PermissionError:
            pytest.skip("a mapped file cannot be deleted here")
        if change == "replaced":
            np.save(path, np.zeros_like(array))
    assert np.array_equal(sent(array)[0], array)
