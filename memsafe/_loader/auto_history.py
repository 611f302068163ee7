"""Decides whether `"auto"` may share a dataset's batches out among processes.

It may not if a batch depends on those that its process has made before, as through a counter. Such a dataset gets one
ordinary worker, so that its batches are the same on any machine. This is settled before the first batch is delivered.
"""

from dataclasses import dataclass, replace

from memsafe._core.model import PoolConfig

WARNING = (
    'num_workers="auto" runs one worker for this dataset, because its batches depend on those that the same process '
    "has made before, and would otherwise depend on the machine. For more workers, pass their number, or keep no "
    "counter or other state in the dataset."
)
_UNKNOWN_BATCHES = 1000


@dataclass
class HistoryTest:
    """A loader's answer to that question, which is None until it is known."""

    depends_on_history: bool | None = None
    _first_digest: int | None = None

    def batches_to_check(self, batches_to_come: int | None) -> int:
        return batches_to_come or _UNKNOWN_BATCHES

    def record(self, digest: int, differs: bool) -> None:
        """Take a worker's check of the first batch.

        A batch that changes within one process is either not repeatable, or the same in every new process.
        """
        if differs and self._first_digest is None:
            self._first_digest = digest
        else:
            self.depends_on_history = differs and digest == self._first_digest


def with_one_worker(config: PoolConfig) -> PoolConfig:
    return replace(config, by_position=False, lanes=1)
