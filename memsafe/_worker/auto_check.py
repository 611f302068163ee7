"""Finds out, in a worker, where `"auto"` may make a dataset's batches, by making a few samples of one twice.

Any process will do only if a batch does not depend on those that its process has made before. The caller's process
will do only if, beside that, reading leaves the dataset unchanged and leaves no file open for later forks to share.
"""

from collections.abc import Callable
from typing import NamedTuple

from memsafe._inspection.dataset_contents import DatasetSnapshot
from memsafe._inspection.digests import whole_digest
from memsafe._lanes.gather import as_list
from memsafe._lanes.jobs import LaneRequest, samples_in
from memsafe._lanes.runner import LaneRunner
from memsafe._system import processes

_SAMPLES = 4


class AutoCheck(NamedTuple):
    digest: int
    differs: bool
    """Whether the samples came out differently when the same process made them again."""
    suits_caller: bool


def check(runner: LaneRunner, request: LaneRequest, batches_to_come: int, discard: Callable[[], None]) -> AutoCheck:
    """Call this between `ready` and `make`. `discard` frees the memory of a batch that has been made for the check."""
    spec, lane, index = runner.spec, runner.lanes.current, as_list(request.index)
    assert lane and request.batch_seed
    # With `fetch_concurrency` each sample waits, and here they would wait one after another.
    few = index[: 1 if spec.fetch_concurrency else _SAMPLES] if spec.batched and type(index) is list else index
    seed, values = request.batch_seed, lane.carried.values

    def make() -> int:
        try:
            return whole_digest(runner.fetch(few)[0])
        finally:
            discard()
            runner.prepare_by_position(*seed)

    snapshot, files = DatasetSnapshot(spec.dataset, spec.collate_fn, generators=False), processes.open_file_count()
    digest = make()
    is_unchanged = processes.open_file_count() == files and not values.state() and snapshot.is_current()
    before = values.state()
    differs = make() != digest
    # A counter may matter only later, so the samples are also made as they would be at the end of the epoch.
    with values.advanced(before, batches_to_come * samples_in(index) // max(1, samples_in(few))) as has_counters:
        differs = differs or (has_counters and make() != digest)
    return AutoCheck(digest, differs, is_unchanged and not differs)
