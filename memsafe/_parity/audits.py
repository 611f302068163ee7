"""Spots mistakes that spoil a run without any error. Each is reported once, and the batches are left as they are."""

import contextlib
import itertools
import pickle
import random
import types
import weakref
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler

from memsafe._runtime.reporter import Reporter

AUDITED_LANES = 2
AUDITED_BATCHES = 2
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_MAX_OBJECTS, _MAX_ITEMS = 500, 32


class HeldGenerators:
    """In a worker: the generators that the dataset holds, and their state before a batch."""

    def __init__(self, dataset: object) -> None:
        self._before = []
        with contextlib.suppress(Exception):  # The dataset may hold anything, and an audit must never fail a batch.
            for path, value in itertools.islice(_members(dataset), _MAX_OBJECTS):
                if _is_own_generator(value):
                    self._before.append((path, value, _fingerprint(value)))

    def used(self) -> set[tuple[str, int]]:
        """Those that can be seeded again for each sample are told apart by their state afterwards too."""
        return {
            (path, before if isinstance(generator, np.random.Generator) else before << 32 | after)
            for path, generator, before in self._before
            if (after := _fingerprint(generator)) != before
        }


class WorkerAudit:
    """In the parent: compares the first batches of the first workers."""

    def __init__(self, reporter: Reporter, lanes: int, iterable: bool) -> None:
        self._reporter, self._lanes, self._iterable = reporter, lanes, iterable
        self._digests: dict[int, list[int | None]] = defaultdict(list)
        self._generators: dict[int, set[tuple[str, int]]] = defaultdict(set)

    def wants(self, lane: int) -> bool:
        return self._lanes > 1 and lane < AUDITED_LANES and len(self._digests[lane]) < AUDITED_BATCHES

    def note(self, lane: int, evidence: tuple[int, set[tuple[str, int]]] | None) -> None:
        digest, generators = evidence or (None, set())
        self._digests[lane].append(digest)
        self._generators[lane] |= generators
        if shared := self._generators[0] & self._generators[1]:
            self._reporter.warn_once(
                "held generator",
                f"every worker draws the same random numbers: each has a copy of `{min(shared)[0]}` in the same state. "
                "The batches are unchanged. To fix it, seed that generator in a worker_init_fn from "
                "`torch.utils.data.get_worker_info().seed`.",
            )
        first, second = self._digests[0], self._digests[1]
        # Rows that never vary are the same in every worker however well they are sharded.
        if self._iterable and first == second and len(set(first)) == AUDITED_BATCHES and first[0] is not None:
            self._reporter.warn_once(
                "unsharded",
                f"every worker of this iterable dataset gives the same rows, so each row comes {self._lanes} times. "
                "The batches are unchanged. To fix it, have `__iter__` pick its shard by "
                "`torch.utils.data.get_worker_info()`, or use one worker.",
            )


class EpochAudit:
    """A shuffling `DistributedSampler` repeats its order unless it is told the epoch."""

    def __init__(self) -> None:
        self._passes = 0.0

    def note_start(self, loader: DataLoader[Any], reporter: Reporter, batches: int, finished: bool) -> None:
        """`batches` and `finished` describe the pass before this one."""
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if not isinstance(sampler, DistributedSampler) or not sampler.shuffle:
            return
        if sampler.epoch != 0:
            self._passes = float("-inf")
        # A look at the first batch is no epoch, and one short pass may be a trial.
        self._passes += 1 if finished or batches >= len(loader) else 0.5 * (batches > 1)
        if self._passes >= 1:
            reporter.warn_once(
                "set_epoch",
                "this epoch has the same order as the last, because the DistributedSampler's `set_epoch` was not "
                "called. The batches are unchanged. To fix it, call `sampler.set_epoch(epoch)` before each epoch.",
            )


def _is_own_generator(value: object) -> bool:
    if isinstance(value, random.SystemRandom) or not isinstance(value, _GENERATORS):
        return False
    return value is not torch.default_generator and value is not np.random.mtrand._rand


def _fingerprint(generator: Any) -> int:
    if isinstance(generator, torch.Generator):
        return zlib.crc32(generator.get_state().numpy().tobytes())
    if isinstance(generator, np.random.Generator):
        return zlib.crc32(pickle.dumps(generator.bit_generator.state))
    return zlib.crc32(
        pickle.dumps(generator.getstate() if isinstance(generator, random.Random) else generator.get_state(False))
    )


def _members(dataset: object) -> Iterator[tuple[str, object]]:
    """Nearest first, without running a property and without reading far into a large container."""
    queue, seen = [("dataset", dataset)], {id(dataset)}
    for path, value in queue:
        yield path, value
        children: Any = ()
        if type(value) in (list, tuple):
            children = ((f"[{number}]", item) for number, item in enumerate(value[:_MAX_ITEMS]))  # type: ignore[index]
        elif isinstance(value, dict):
            children = ((f"[{key!r}]", item) for key, item in itertools.islice(dict.items(value), _MAX_ITEMS))
        elif type(value).__dictoffset__ and not isinstance(value, type | types.ModuleType | torch.Tensor):
            children = ((f".{name}", item) for name, item in object.__getattribute__(value, "__dict__").items())
        for step, child in children:
            if id(child) not in seen and type(child) not in (str, int, float, bytes, *weakref.ProxyTypes):
                seen.add(id(child))
                queue.append((path + step, child))
