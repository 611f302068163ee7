"""Finds out, in a worker, where `"auto"` may make a dataset's batches, by making a few samples of one twice.

Any process will do only if a batch does not depend on those that its process has made before. The caller's process
will do only if, beside that, reading leaves the dataset unchanged and leaves no file open for later forks to share.
"""

import contextlib
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from memsafe._inspection.dataset_contents import DatasetSnapshot, holds_live_source
from memsafe._inspection.digests import whole_digest
from memsafe._lanes.gather import as_list
from memsafe._lanes.jobs import LaneRequest, samples_in
from memsafe._lanes.runner import LaneRunner
from memsafe._system import processes

_SAMPLES = 4
_MAX_CALLER_SECONDS = 0.02  # A slower batch is not worth making twice more.


class AutoCheck(NamedTuple):
    digest: int
    differs: bool
    """Whether the few samples came out differently when the same process made them again."""
    has_spoiled_worker: bool
    """Whether the check may have changed what this worker gives, as by a transform that works in place."""
    suits_caller: bool


def check(runner: LaneRunner, request: LaneRequest, batches_to_come: int, discard: Callable[[], None]) -> AutoCheck:
    """Call this between `ready` and `make`. `discard` frees the memory of a batch that has been made for the check."""
    spec, index = runner.spec, as_list(request.index)
    if holds_live_source(spec.dataset):  # Each row that is read is gone.
        return AutoCheck(0, False, False, False)
    # With `fetch_concurrency` each sample waits, and here they would wait one after another.
    few = index[: 1 if spec.fetch_concurrency else _SAMPLES] if spec.batched and type(index) is list else index
    for chosen in (few,) if few is index else (few, index):  # A `collate_fn` may need a whole batch.
        with contextlib.suppress(Exception):  # If the error is the dataset's, the batch itself will raise it.
            found = _check(runner, request, chosen, batches_to_come, discard)
            return found if chosen is few else found._replace(has_spoiled_worker=True)
    return AutoCheck(0, False, True, False)


def _check(
    runner: LaneRunner, request: LaneRequest, few: Any, batches_to_come: int, discard: Callable[[], None]
) -> AutoCheck:
    spec, lane, index, seed = runner.spec, runner.lanes.current, request.index, request.batch_seed
    assert lane and seed
    values, times = lane.carried.values, samples_in(index) // max(1, samples_in(few))

    def make(chosen: Any) -> int:
        try:
            return whole_digest(runner.fetch(chosen)[0])
        finally:
            discard()
            runner.prepare_by_position(*seed)

    def is_unchanged() -> bool:
        return processes.open_file_count() == files and not values.state() and snapshot.is_current()

    snapshot, files = DatasetSnapshot(spec.dataset, spec.collate_fn, generators=False), processes.open_file_count()
    digest, before, started_at = make(few), values.state(), _running_seconds()
    differs = make(few) != digest
    is_quick = (_running_seconds() - started_at) * times < _MAX_CALLER_SECONDS
    # A counter may matter only later, so the samples are also made as they would be at the end of the epoch.
    with values.advanced(before, batches_to_come * times) as has_counters:
        differs = differs or (has_counters and make(few) != digest)
    if differs or not (is_quick and is_unchanged()) or spec.fetch_concurrency:
        return AutoCheck(digest, differs, differs, False)
    # A transform may work in place on only some samples, so the caller's data is trusted to no less than a batch.
    is_spoiled = times > 1 and make(index) != make(index)
    return AutoCheck(digest, False, is_spoiled, not is_spoiled and is_unchanged())


def _running_seconds() -> float:
    """Return a clock that leaves out waits for a CPU, so that a busy machine does not make samples look slow."""
    return time.perf_counter() - processes.queued_seconds()
