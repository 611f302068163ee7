"""Finds out in a worker whether `"auto"` may read the dataset in the caller's process.

There, anything that reading changes would change the user's own dataset, and a file that it opens would be shared by
later forks. So one batch must leave the dataset as it was, leave no file open, and come out the same a second time.
"""

from collections.abc import Callable
from typing import Any

from memsafe._inspection.dataset_contents import DatasetSnapshot
from memsafe._inspection.digests import digest
from memsafe._lanes.positions import WHOLE
from memsafe._lanes.spec import WorkerSpec
from memsafe._system import processes


class CallerCheck:
    """Build it just before the batch."""

    def __init__(self, spec: WorkerSpec) -> None:
        self._snapshot = DatasetSnapshot(spec.dataset, spec.collate_fn, generators=False)
        self._open_files = processes.open_file_count() or 0
        self._digest: int | None = None

    def record(self, batch: Any, own_descriptors: int) -> None:
        has_opened = (processes.open_file_count() or 0) > self._open_files + own_descriptors
        self._digest = None if has_opened or not self._snapshot.is_current() else digest(batch, WHOLE)

    def passes(self, make_again: Callable[[], Any]) -> bool:
        """The second batch shows a change in place that the snapshot cannot see, as in a large NumPy array."""
        try:
            return self._digest is not None and digest(make_again(), WHOLE) == self._digest
        except Exception:
            return False
