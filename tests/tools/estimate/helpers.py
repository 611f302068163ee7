import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from benchmarks.budget_accuracy import Setup, measured_bytes
from benchmarks.budget_models import Case
from memsafe._system import torch_has_gpu_support

needs_forked_probes = pytest.mark.skipif(
    sys.platform != "linux" or torch_has_gpu_support(), reason="real steps are forked only on Linux, with a CPU build"
)


def mlp(width=256):
    return nn.Sequential(nn.Linear(32, width), nn.ReLU(), nn.Dropout(), nn.Linear(width, 10))


def labels_loss(size):
    labels = torch.arange(size) % 10
    return lambda output: functional.cross_entropy(output, labels)


def real_peak_bytes(model, batch, optimizer=None, loss=lambda output: output.sum(), autocast=False):
    """By torch's profiler, which shares no code with the estimate."""
    return measured_bytes(Setup(Case(model, batch, loss), optimizer, autocast, "cpu"))


class Branching(nn.Module):
    """Fake tensors cannot tell which way it goes."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(1024)

    def forward(self, x):
        output = self.layers(x)
        return output * 2 if output.abs().sum() > 0 else output
