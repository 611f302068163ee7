"""Stands in for a pool where one gather makes the batch, so that indices are still drawn on stock's schedule."""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from memsafe._core.commands import Submit
from memsafe._core.workers import INLINE
from memsafe._executors.base import Result
from memsafe._executors.inline import InlineExecutor
from memsafe._lanes import collation
from memsafe._lanes.gather import Gather
from memsafe._lanes.jobs import Job
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import LaneState
from memsafe._runtime.direct import DirectStages
from memsafe._runtime.driver import Delivery
from memsafe._sampling import indices

_GATHERED = Result()


class GatheringPool:
    """A gather draws no random numbers and holds no memory, so there is nothing for the core to decide."""

    def __init__(self, gather: Gather, spec: WorkerSpec, stages: DirectStages | None) -> None:
        self._gather, self._spec, self._stages = gather, spec, stages
        self._jobs: deque[Job] = deque()
        self._states: Sequence[LaneState] = ()

    def start_epoch(self, states: Sequence[LaneState], exhausted: Sequence[int], batches_to_come: int | None) -> None:
        self._states = states

    def offer_template(self) -> None:
        pass

    def add(self, jobs: Iterable[Job]) -> None:
        self._jobs.extend(jobs)

    def take(self) -> Delivery:
        job = self._jobs[0]
        try:
            batch = self._gather.fetch(job.index) or self._fetch_as_stock(job)
            return Delivery(
                job, self._states[job.lane], _GATHERED, self._stages.apply(batch) if self._stages else batch
            )
        except Exception as error:
            return Delivery(job, self._states[job.lane], _GATHERED, None, error.with_traceback(None))

    def confirm(self, next_job: Job | None, sampler_ended: bool) -> None:
        self._jobs.popleft()
        if next_job:
            self._jobs.append(next_job)

    def abandon_epoch(self) -> None:
        self._jobs.clear()

    @property
    def has_batches(self) -> bool:
        return bool(self._jobs)

    def survives(self, error: BaseException) -> bool:
        return True

    def close(self, grace_seconds: float = 0) -> None:
        if self._stages:
            self._stages.close()

    def _fetch_as_stock(self, job: Job) -> Any:
        inline, job = (
            InlineExecutor(self._spec, False, collation.Buffers()),
            job._replace(index=indices.as_list(job.index)),
        )
        inline.submit(Submit(worker=INLINE, task=0, job=job, lane=job.lane, state=LaneState()))
        return inline.poll(0)[0].result.open()
