"""Finds out, in a worker, where `"auto"` may make a dataset's batches, by making one of them twice.

Any process will do only if a batch does not depend on those that its process has made before. The caller's process
will do only if, beside that, reading leaves the dataset unchanged and leaves no file open for later forks to share.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from memsafe._base.text import MIB
from memsafe._inspection.dataset_contents import DatasetSnapshot
from memsafe._inspection.dataset_values import DatasetValues
from memsafe._inspection.digests import whole_digest
from memsafe._inspection.leaves import data_bytes
from memsafe._lanes.spec import WorkerSpec
from memsafe._system import processes

_MAX_BATCH_BYTES = 16 * MIB  # A larger batch is never cheap.


class HistoryCheck(NamedTuple):
    """The digest of a batch, and whether the same process gave another when it made the batch again."""

    digest: int
    differs: bool


class AutoCheck:
    """Checks one batch. Create it just before the batch, then call `record` and `make_again`."""

    def __init__(self, spec: WorkerSpec, values: DatasetValues) -> None:
        self._snapshot = DatasetSnapshot(spec.dataset, spec.collate_fn, generators=False)
        self._open_files, self._values = processes.open_file_count() or 0, values
        self.suits_caller = False

    def record(self, batch: Any, own_descriptors: int) -> None:
        has_opened = (processes.open_file_count() or 0) > self._open_files + own_descriptors
        is_unchanged = not (has_opened or self._values.state()) and self._snapshot.is_current()
        self.suits_caller, self._digest = is_unchanged and data_bytes(batch) <= _MAX_BATCH_BYTES, whole_digest(batch)

    def make_again(self, make: Callable[[], Any], batches_to_come: int) -> HistoryCheck:
        """A counter may matter only later, so the batch is also made as it would be at the end of the epoch."""
        try:
            before = self._values.state()
            differs = whole_digest(make()) != self._digest
            with self._values.advanced(before, batches_to_come) as has_counters:
                differs = differs or (has_counters and whole_digest(make()) != self._digest)
        except Exception:
            differs = True
        self.suits_caller = self.suits_caller and not differs
        return HistoryCheck(self._digest, differs)
