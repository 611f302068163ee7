"""Marks the tests that `python run.py gpu` runs."""

import pytest

from memsafe._system import snapshot


def needs_gpu(test):
    """Does not ask torch, which would start CUDA and so spoil it for every later fork."""
    return pytest.mark.gpu(pytest.mark.skipif(not snapshot().cuda_available, reason="needs a GPU")(test))
