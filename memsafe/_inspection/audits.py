"""Warn of mistakes that spoil a run without raising an error. The batches are left as they are.

The mistakes are a generator that repeats in every worker or epoch, an iterable dataset that is not sharded, and a
forgotten `set_epoch`. A worker gathers `Evidence` about its first batches, and the caller's process compares it.
"""

import math
import sys
import zlib
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler, IterDataPipe, MapDataPipe

from memsafe._inspection import generators, passive
from memsafe._inspection.dataset_generators import DatasetGenerators
from memsafe._inspection.digests import digest

_AUDITED_EPOCHS, _AUDITED_LANES, _AUDITED_BATCHES = 3, 2, 2
_MAX_GENERATORS = 64
_TRACED_DRAWS = 50_000  # How far a Mersenne Twister is run forward, to see whether it reaches a later state.
_FIX = (
    "The batches are unchanged. To fix it, seed that generator in a worker_init_fn from "
    "`torch.utils.data.get_worker_info().seed`."
)
_SAME_ORDER = (
    "this epoch has the same order as the last, because the {}'s `set_epoch` was not called. The batches are "
    "unchanged. To fix it, call `set_epoch(epoch)` on it before each epoch."
)

Finding = tuple[str, str]
"""The topic of a warning, and its text. Each topic is reported once."""


class Use(NamedTuple):
    """What a batch did to a generator. The states are checksums."""

    before: int
    after: int
    only_drew: bool
    """False if it may have been seeded, as by a dataset that seeds it from each index."""


class Evidence(NamedTuple):
    batch_digest: int
    indices_digest: int
    uses: dict[str, Use]


class BatchAudit:
    """Gathers evidence about one batch in a worker. Create it just before a batch that `LoaderAudit.wants`."""

    def __init__(self, dataset: object, collate_fn: object, held: DatasetGenerators | None = None) -> None:
        self._held = held or DatasetGenerators(dataset, collate_fn)
        # A datapipe shuffles alike in all workers on purpose, and then takes its shard.
        is_datapipe = any(passive.inherits(kind, type(dataset)) for kind in (IterDataPipe, MapDataPipe))
        audited = [] if is_datapipe else self._held.current()[:_MAX_GENERATORS]
        self._before = [(each, each.access.read()) for each in audited]

    def evidence(self, indices: object, batch_digest: int) -> Evidence:
        still_held = {each.access for each in self._held.current()}
        uses = {
            each.path: Use(_checksum(before), _checksum(after), _only_drew(each.access.kind, before, after))
            for each, before in self._before
            if each.access in still_held and (after := each.access.read()) != before
        }
        return Evidence(batch_digest, digest(indices), uses)


class LoaderAudit:
    """Compares the first batches of the first workers and epochs. Each loader has one, in the caller's process."""

    def __init__(self) -> None:
        self.epoch_number = 0
        """The number of the latest epoch. A pass that ends after its first batch does not count as one."""
        self._lanes, self._iterable = 0, False
        self._passes_in_one_order = 0.0
        self._last_order: tuple[Any, ...] = ()
        self._evidence: dict[tuple[int, int], list[Evidence | None]] = defaultdict(list)

    def start_epoch(self, lanes: int, is_iterable: bool, batches: int, finished: bool) -> None:
        """`batches` and `finished` describe the previous pass."""
        self._lanes, self._iterable = int(lanes), is_iterable
        if finished or batches > 1:
            self.epoch_number += 1
        elif self.epoch_number < _AUDITED_EPOCHS:
            for lane in range(_AUDITED_LANES):
                self._evidence.pop((self.epoch_number, lane), None)

    def wants(self, epoch_number: int, lane: int) -> bool:
        if epoch_number >= _AUDITED_EPOCHS or lane >= (1 if epoch_number else _AUDITED_LANES):
            return False
        return len(self._evidence[epoch_number, lane]) < _AUDITED_BATCHES

    def record(self, epoch_number: int, lane: int, evidence: Evidence | None) -> list[Finding]:
        """Take the evidence of a lane's next batch, or None if its stream has ended, and return any warnings."""
        if not self.wants(epoch_number, lane):
            return []
        self._evidence[epoch_number, lane].append(evidence)
        if epoch_number:
            if path := self._repeated((epoch_number - 1, 0), (epoch_number, 0)):
                message = f"every epoch draws the same random numbers: each starts with `{path}` in the same state."
                return [("held generator", f"{message} {_FIX}")]
            return []
        findings = self._unsharded()
        if path := self._repeated((0, 0), (0, 1)):
            message = f"every worker draws the same random numbers: each has a copy of `{path}` in the same state."
            findings.append(("held generator", f"{message} {_FIX}"))
        return findings

    def _repeated(self, *runs: tuple[int, int]) -> str | None:
        """Return the path of a generator that gave the same numbers in two runs. A run is an epoch and a lane."""
        first, second = ([each for each in self._evidence[run] if each] for run in runs)
        if self._iterable and min(len(first), len(second)) < _AUDITED_BATCHES:
            return None
        for ours, theirs in zip(first, second, strict=False):
            for path, use in ours.uses.items():
                other = theirs.uses.get(path)
                uses = [each.uses.get(path) for each in first + second]
                # A stream that draws only as it starts is shuffling its shards, which all workers must do alike.
                if other is None or use.before != other.before or (self._iterable and None in uses):
                    continue
                if all(each.only_drew for each in uses if each):
                    return path
                # A generator that is seeded from each index would not end in the same state after other indices.
                if use.after == other.after and ours.indices_digest != theirs.indices_digest:
                    return path
        return None

    def _unsharded(self) -> list[Finding]:
        first, second = ([each and each.batch_digest for each in self._evidence[0, lane]] for lane in (0, 1))
        # Rows that never vary are the same in every worker however well they are sharded.
        if not self._iterable or first != second or len(set(first)) < _AUDITED_BATCHES or first[0] is None:
            return []
        message = (
            f"every worker of this iterable dataset gives the same rows, so each row comes {self._lanes} times. "
            "The batches are unchanged. To fix it, have `__iter__` pick its shard by "
            "`torch.utils.data.get_worker_info()`, or use one worker."
        )
        return [("unsharded", message)]

    def forgotten_set_epoch(self, loader: DataLoader[Any], batches: int, finished: bool) -> str:
        """A shuffling `DistributedSampler` repeats its order unless it is told the epoch."""
        sampler = passive.attribute(loader.batch_sampler, "sampler", loader.sampler)
        if not passive.inherits(DistributedSampler, type(sampler)) or not _number(sampler, "shuffle"):
            return ""
        if _number(sampler, "epoch") != 0:
            self._passes_in_one_order = float("-inf")
        # One short pass may be a trial.
        is_whole = finished or batches >= _batch_count(sampler, loader.batch_sampler)
        self._passes_in_one_order += 1 if is_whole else 0.5 * (batches > 1)
        return _SAME_ORDER.format("DistributedSampler") if self._passes_in_one_order >= 1 else ""

    def repeated_order(self, samplers: list[Any], numbers: dict[str, Any], first_index: Any) -> str:
        """Call this when a pass has ended. Any other sampler with `set_epoch` is judged by the order that it gave."""
        before, self._last_order = self._last_order, (numbers, first_index)
        is_shuffled = type(first_index) is list and sorted(first_index) != first_index != sorted(first_index)[::-1]
        if before != self._last_order or not is_shuffled:
            return ""
        owners = [each for each in samplers if passive.class_attribute(type(each), "set_epoch") is not passive.MISSING]
        if any(passive.attribute(each, "shuffle", True) is False for each in samplers):
            return ""
        return _SAME_ORDER.format(passive.class_name(type(owners[0])))


def _batch_count(sampler: object, batch_sampler: object) -> float:
    """Work out `len(loader)` for a `DistributedSampler` without calling a `__len__` of the user's."""
    samples = _number(sampler, "num_samples")
    batch_size = 1 if batch_sampler is None else _number(batch_sampler, "batch_size")
    if not samples or not batch_size:
        return math.inf
    return samples // batch_size if _number(batch_sampler, "drop_last") else math.ceil(samples / batch_size)


def _number(owner: object, name: str) -> int | None:
    value = passive.attribute(owner, name)
    return int(value) if passive.is_a(value, (int, np.integer)) and passive.plain_repr(value) else None


def _checksum(state: object) -> int:
    return zlib.crc32(repr(state).encode())


def _only_drew(kind: str, before: Any, after: Any) -> bool:
    """Return whether drawing alone, with no seeding, can have led from one state to the other."""
    if kind == "torch":
        return bool(before[:8] == after[:8])  # Its state starts with its seed.
    if isinstance(before, dict):
        # Seeding sets PCG's increment and Philox's key, and drawing leaves them.
        numbers, later = before.get("state"), after.get("state")
        return isinstance(numbers, dict) and any(numbers[key] == later[key] for key in {"inc", "key"} & numbers.keys())
    if before[0][:-4] == after[0][:-4]:
        return int.from_bytes(before[0][-4:], sys.byteorder) <= int.from_bytes(after[0][-4:], sys.byteorder)
    twister = generators.access(np.random.MT19937(0))
    twister.write((after[0], None))
    sequel = twister.generator.random_raw(4).tobytes()
    twister.write((before[0], None))
    return sequel in twister.generator.random_raw(_TRACED_DRAWS).tobytes()
