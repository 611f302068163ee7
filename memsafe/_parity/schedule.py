"""Which batch belongs to which worker, and when its indices are drawn: exactly as in stock, whatever the plan.

A lane is one worker as asked for: its id, its seed and its random state. It need not have a process of its own.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from memsafe._parity import indices
from memsafe._parity.lane_state import LaneState


@dataclass(eq=False)
class Lane:
    id: int
    at_epoch_start: LaneState = field(default_factory=LaneState)
    made: LaneState = field(default_factory=LaneState)
    """After the last batch that came back from a worker."""
    delivered: LaneState = field(default_factory=LaneState)
    """After the last batch that the loop took."""
    delivered_batches: int = 0
    undelivered_batches: int = 0
    ran_dry: bool = False
    ended: bool = False
    """The loop has reached the point where this lane ran dry."""

    def start_epoch(self) -> None:
        self.at_epoch_start = self.made = self.delivered = self.delivered.for_next_epoch()
        self.delivered_batches = self.undelivered_batches = 0
        self.ran_dry = self.ended = False


@dataclass(eq=False, slots=True)
class Task:
    position: int
    lane: Lane
    index: Any
    done: bool = False
    ran_dry: bool = False
    batch: Any = None
    error: Any = None
    state_after: LaneState | None = None
    setbacks: int = 0
    """How often it has cost a worker its life."""

    def clear(self) -> None:
        self.done = self.ran_dry = False
        self.batch = self.error = self.state_after = None


class Schedule:
    def __init__(self, index_batches: Iterator[Any], lanes: list[Lane], window: int, in_order: bool) -> None:
        self.indices, self.lanes, self.window, self.in_order = index_batches, lanes, window, in_order
        self.pending: deque[Task] = deque()
        """Pulled and not yet handed over, in order."""
        self.unsent: deque[Task] = deque()
        """Those of the pending tasks that no worker has been given."""
        self.pulled = self.next_lane = 0
        self.exhausted = False
        self.first_index: Any = None
        self.base_seed = 0
        self.batches_to_come: int | None = None
        """How many batches the workers may expect to make from this epoch's start, if that is known."""

    @property
    def batches_left(self) -> int | None:
        return self.batches_to_come and max(0, self.batches_to_come - self.pulled) + len(self.unsent)

    def fill(self) -> None:
        for _ in range(self.window - len(self.pending)):
            self.pull()

    def pull(self) -> None:
        if len(self.pending) >= self.window:  # As when a state with a deeper prefetch is resumed.
            return
        try:
            index = next(self.indices)
        except StopIteration:
            self.exhausted = True
            return
        if lane := self._take_turn():
            index = indices.detached(index)
            self.add(Task(self.pulled, lane, index))
            if not self.pulled:
                self.first_index = index
            self.pulled += 1

    def add(self, task: Task) -> None:
        task.lane.undelivered_batches += 1
        self.pending.append(task)
        self.unsent.append(task)

    def next_done(self) -> Task | None:
        if self.in_order:
            return self.pending[0] if self.pending[0].done else None
        return next((task for task in self.pending if task.done), None)

    def hand_over(self, task: Task, *, refill: bool = True) -> None:
        self.pending.remove(task)
        lane = task.lane
        lane.undelivered_batches -= 1
        if lane.ended:
            return
        lane.delivered = task.state_after or lane.delivered
        lane.ended = task.ran_dry
        lane.delivered_batches += not task.ran_dry
        if refill:
            self.pull()

    def take_back(self, task: Task) -> None:
        """For a batch that was handed over and never reached the loop."""
        if task not in self.pending:
            task.lane.undelivered_batches += 1
            self.pending = deque(sorted([task, *self.pending], key=lambda each: each.position))

    def send_again(self, tasks: list[Task]) -> None:
        if tasks:
            self.unsent = deque(sorted([*tasks, *self.unsent], key=lambda task: task.position))

    def rewind(self) -> None:
        """Forget all work that the loop has not taken."""
        for task in self.pending:
            task.clear()
        for lane in self.lanes:
            lane.made, lane.ran_dry = lane.delivered, lane.ended
        self.unsent = self.pending.copy()

    def _take_turn(self) -> Lane | None:
        share = self.window if self.in_order else self.window // max(1, sum(not lane.ended for lane in self.lanes))
        for _ in self.lanes:
            lane = self.lanes[self.next_lane]
            self.next_lane = (self.next_lane + 1) % len(self.lanes)
            if not lane.ended and (self.in_order or lane.undelivered_batches < share):
                return lane
        return None
