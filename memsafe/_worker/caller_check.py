"""Checks, in a worker, whether `"auto"` may safely read the dataset in the caller's process.

In the caller, any change that reading makes would affect the user's own dataset, and later forks would share any file
that it opens. So one batch must leave the dataset unchanged, leave no file open, and be identical when made again.
"""

from collections.abc import Callable
from typing import Any

from memsafe._base.text import MIB
from memsafe._inspection.dataset_contents import DatasetSnapshot
from memsafe._inspection.digests import digest
from memsafe._inspection.leaves import data_bytes
from memsafe._lanes.positions import WHOLE
from memsafe._lanes.spec import WorkerSpec
from memsafe._system import processes

_MAX_BATCH_BYTES = 16 * MIB  # A larger batch is never cheap, so it is not worth making twice.


class CallerCheck:
    """Checks one batch. Create it just before the batch, then call `record` and `passes`."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._snapshot = DatasetSnapshot(spec.dataset, spec.collate_fn, generators=False)
        self._open_files = processes.open_file_count() or 0
        self._digest: int | None = None

    def record(self, batch: Any, own_descriptors: int) -> None:
        has_opened = (processes.open_file_count() or 0) > self._open_files + own_descriptors
        is_suitable = not has_opened and data_bytes(batch) <= _MAX_BATCH_BYTES and self._snapshot.is_current()
        self._digest = digest(batch, WHOLE) if is_suitable else None

    def passes(self, make_again: Callable[[], Any]) -> bool:
        """Return whether all checks pass. Making the batch again reveals in-place changes that the snapshot misses."""
        try:
            return self._digest is not None and digest(make_again(), WHOLE) == self._digest
        except Exception:
            return False
