"""Training programs on real frameworks. Each runs in a process of its own, and writes what it saw as JSON.

The frameworks take seconds to import and leave threads behind, so one process runs many trials.
"""

import contextlib
import json
import os
import sys
import warnings
from pathlib import Path

import torch

import memsafe
from tests import heap
from tests.oracle import HAS_FORK, seed_all

# A spawned worker would import the framework again, which no trial has time for. The examples cover that.
WORKERS = 2 if HAS_FORK and sys.platform == "linux" else 0
CONTEXT = "fork" if WORKERS else None
_trials = {}


class Record:
    def __init__(self):
        self.losses, self.makers, self.warnings, self.notes = [], set(), [], {}

    def loss(self, model, rows, labels, by_engine):
        loss = torch.nn.functional.mse_loss(model(rows), labels)
        self.losses.append(loss.item())
        self.makers |= set(by_engine.tolist())
        return loss


@contextlib.contextmanager
def trial(name, *, installed=False):
    heap.tidy()
    seed_all()
    record = Record()
    with warnings.catch_warnings(record=True) as caught, memsafe.install() if installed else contextlib.nullcontext():
        warnings.simplefilter("always")
        yield record
    record.warnings = [str(each.message) for each in caught if each.category is memsafe.MemsafeWarning]
    _trials[name] = {**vars(record), "makers": sorted(record.makers)}
    Path(f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(_trials))
