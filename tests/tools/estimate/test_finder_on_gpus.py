"""The driver is a stand-in, and the real steps that would run on the GPU run on the CPU."""

import os
from dataclasses import replace

import pytest
import torch
from torch import nn

from memsafe import MemoryLimitError, MemsafeWarning, find_batch_size, tensor_budget
from memsafe._base.text import GIB
from memsafe._system import cuda
from memsafe._tools.estimate.probe import Probe
from tests.system.nvml_driver import NOT_SUPPORTED, install_driver
from tests.tools.estimate.helpers import needs_forked_probes

pytestmark = needs_forked_probes


@pytest.fixture(autouse=True)
def driver(monkeypatch):
    monkeypatch.setattr(cuda, "cuda_available", bool)
    run = Probe.run

    def run_on_the_cpu(probe, steps):
        probe._target, probe._child.start_method = replace(probe._target, device=torch.device("cpu")), "fork"
        return run(probe, steps)

    monkeypatch.setattr(Probe, "run", run_on_the_cpu)
    return install_driver(monkeypatch)


class Failing(nn.Linear):
    """In real steps, above `most` samples."""

    def __init__(self, most, message=""):
        super().__init__(4, 4)
        self.caller, self.most, self.message = os.getpid(), most, message

    def forward(self, x):
        if os.getpid() != self.caller and len(x) > self.most:
            raise RuntimeError(self.message)
        return super().forward(x)


def find(model, **arguments):
    return find_batch_size(model, torch.ones(2, 4), device="cuda", max_batch_size=12, **arguments)


@pytest.mark.parametrize(
    "message", ["cuDNN error: CUDNN_STATUS_NOT_SUPPORTED.", "input tensor must fit into 32-bit index math"]
)
def test_whatever_fails_at_a_large_size_only_lowers_the_size(message):
    assert 7 <= find(Failing(9, message)) <= 9


@pytest.mark.parametrize(
    ("message", "error", "words"),
    [
        ("mat1 and mat2 differ", ValueError, "rejects this batch.*At batch size 1: .*mat1"),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED", MemoryLimitError, "not even a batch of 1"),
    ],
)
def test_what_fails_at_every_size_is_named(message, error, words):
    with pytest.raises(error, match=words):
        find(Failing(0, message))


def test_a_gpu_in_exclusive_mode_gets_the_estimate_and_a_warning():
    with pytest.warns(MemsafeWarning, match="admits no second process"):
        assert find(Failing(0, "CUDA error: CUDA-capable device(s) is/are busy or unavailable")) == 12


def test_a_stated_capacity_is_enough_for_a_gpu_that_reports_no_memory(driver):
    driver.broken["GetMemoryInfo"] = NOT_SUPPORTED
    with pytest.raises(ValueError, match="state its size"):
        find(Failing(12))
    assert find(Failing(12), capacity="8GiB") == 12


def test_torch_is_asked_for_the_memory_that_nvml_does_not_report(driver, monkeypatch):
    driver.broken["GetMemoryInfo"] = NOT_SUPPORTED
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (100 * GIB, 120 * GIB))
    assert tensor_budget(torch.ones(4), device="cuda").available_bytes == 100 * GIB
