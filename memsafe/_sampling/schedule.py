"""Decides which lane makes each batch and when its indices are drawn. This matches stock, whatever the plan.

A lane is one worker as the user asked for it: an id, a seed and a state. It need not have a process of its own.

A signal handler may save the position between any two calls. So each update is a series of plain assignments with no
call between them, and a batch counts as delivered only once `uncommitted` has been cleared.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, NamedTuple

from memsafe._lanes.state import LaneState
from memsafe._sampling import indices

MAX_WINDOW_BATCHES = 32_768


@dataclass(eq=False, slots=True)
class Lane:
    """A lane's progress, counting only the batches that the loop has received."""

    id: int
    delivered: LaneState = field(default_factory=LaneState)
    """The lane's state after the last batch that the loop received."""
    delivered_batches: int = 0
    ended: bool = False
    """True once the loop has reached the end of this lane's stream."""

    def for_next_epoch(self) -> "Lane":
        return Lane(self.id, self.delivered.for_next_epoch())


class Draw(NamedTuple):
    """One batch's indices, with its position in the epoch and the lane that must make it."""

    position: int
    lane: int
    index: Any


class Schedule:
    """Draws up to `window` batches of indices ahead of the loop, and assigns them to lanes in turn."""

    def __init__(self, lanes: list[Lane], window: int, in_order: bool) -> None:
        self.lanes, self.window, self.in_order = lanes, window, in_order
        self.indices: Iterator[Any] = iter(())
        self.pending: dict[int, Draw] = {}
        """The batches that have been drawn but not yet delivered, by position."""
        self.pulled = self.next_lane = 0
        self.exhausted = self.is_drawing = False
        self.first_index: Any = None
        self.uncommitted: tuple[Draw, LaneState, int, bool] | None = None
        """The batch that is being returned to the loop, and its lane's previous fields, for `roll_back`."""

    def fill(self) -> None:
        for _ in range(min(self.window, MAX_WINDOW_BATCHES + 1) - len(self.pending)):
            self.draw()
            if self.exhausted and isinstance(self.indices, GeneratorType):  # Other iterators might start again.
                break

    def draw(self) -> Draw | None:
        if len(self.pending) >= self.window:  # This happens after resuming a state with a deeper prefetch.
            return None
        self.is_drawing = True
        try:
            index = indices.detached(next(self.indices))
        except StopIteration:
            self.exhausted, self.is_drawing = True, False
            return None
        position, lane = self.pulled, self._next_turn()
        if lane is None:
            self.is_drawing = False
            return None
        draw, next_lane = Draw(position, lane, index), (lane + 1) % len(self.lanes)
        if not position:
            self.first_index = index
        self.pending[position], self.pulled, self.next_lane, self.is_drawing = draw, position + 1, next_lane, False
        return draw

    def hand_over(self, position: int, state_after: LaneState, is_batch: bool) -> bool:
        """Mark a batch as delivered, and return whether stock would draw the next indices now."""
        draw = self.pending[position]
        lane = self.lanes[draw.lane]
        was_live = not lane.ended
        self.uncommitted = draw, lane.delivered, lane.delivered_batches, lane.ended
        del self.pending[position]
        if was_live:
            lane.delivered, lane.ended = state_after, not is_batch
            lane.delivered_batches += is_batch
        return was_live

    def roll_back(self) -> None:
        """Undo `hand_over` for a batch that never reached the loop."""
        if self.uncommitted:
            draw, *before = self.uncommitted
            lane = self.lanes[draw.lane]
            lane.delivered, lane.delivered_batches, lane.ended = before  # type: ignore[assignment]
            self.pending = dict(sorted({**self.pending, draw.position: draw}.items()))
            self.uncommitted = None

    def start_again(self) -> None:
        """Go back to the start of a stream's epoch. Its indices are all alike, so the same iterator serves."""
        self.lanes = [Lane(lane.id, lane.delivered.at_epoch_start()) for lane in self.lanes]
        self.pending, self.pulled, self.next_lane = {}, 0, 0
        self.fill()

    def committed(self) -> "Schedule":
        """Return a copy in which the batch that is being returned to the loop is still pending."""
        twin = copy.copy(self)
        twin.lanes, twin.pending = [*map(copy.copy, self.lanes)], dict(self.pending)
        twin.roll_back()
        return twin

    def _next_turn(self) -> int | None:
        lanes = self.lanes
        if self.in_order and not lanes[self.next_lane].ended:
            return self.next_lane
        share = self.window // max(1, sum(not lane.ended for lane in lanes))
        busy = [] if self.in_order else [draw.lane for draw in self.pending.values()]
        turns = (lanes[(self.next_lane + step) % len(lanes)] for step in range(len(lanes)))
        return next((lane.id for lane in turns if not lane.ended and busy.count(lane.id) < max(1, share)), None)
