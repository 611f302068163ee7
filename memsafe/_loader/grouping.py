"""Under `"auto"`, sends several quick batches to a worker as one job, since a message costs more than such a batch."""

import itertools
from collections import deque
from collections.abc import Callable

from memsafe._lanes.jobs import Job
from memsafe._runtime.driver import Delivery
from memsafe._sampling.schedule import Draw, Schedule


class Grouper:
    """Tracks which of a schedule's pending batches one pool has been given, and holds those that came in a group."""

    def __init__(self) -> None:
        self.made: deque[Delivery] = deque()
        self.has_grouped = False
        self.sent_until = 0
        """The position after the last batch that the pool has been given."""

    def jobs(self, schedule: Schedule, job_of: Callable[[Draw], Job], size: int, *, is_urgent: bool) -> list[Job]:
        """Return the jobs for the batches that have not been sent. A last, short group waits unless it `is_urgent`."""
        first = max(self.sent_until, next(iter(schedule.pending), schedule.pulled))
        last = schedule.pulled - (0 if is_urgent else (schedule.pulled - first) % size)
        draws = (schedule.pending.get(position) for position in range(first, last))
        jobs, waiting = [], filter(None, draws)
        while group := list(itertools.islice(waiting, size)):
            job = job_of(group[0])
            if len(group) == 1 or job.batches_to_check:
                jobs += [job, *map(job_of, group[1:])]
            else:
                jobs.append(job._replace(index=[draw.index for draw in group], batches=len(group)))
                self.has_grouped = True
        self.sent_until = max(self.sent_until, last)
        return jobs

    def split(self, delivery: Delivery) -> None:
        job, state, result, batches, _ = delivery
        for position, (index, batch) in enumerate(zip(job.index, batches, strict=True), job.position):
            self.made.append(Delivery(Job(position, job.lane, index, job.epoch), state, result, batch))
