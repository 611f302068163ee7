"""The checked restore of a map-style lane: after a kill, a restart for memory, a move to another process or a resume.

No walk finds all of a dataset's state, so the result is checked by making a batch again and comparing its digest.
1. Load the last restore point and make its batch. If that matches, go on.
2. Otherwise make the lane's very first batch in a new worker. If that differs too, the data is not repeatable or has
   been changed. There are then no bits to keep, and the lane goes on with the right indices.
3. Otherwise the dataset has hidden state. Replay the lane from its start.
4. If that is impossible, raise. With `exact=False`, warn and go on.

`streams/rebuild.py` takes a stream through the same steps.
"""

import pickle
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._base.text import count
from memsafe._core.model import Check, Restored
from memsafe._inspection import randomness
from memsafe._inspection.dataset_contents import holds_live_source
from memsafe._inspection.dataset_values import Selection, selections
from memsafe._inspection.digests import whole_digest
from memsafe._inspection.randomness import RandomState
from memsafe._lanes.carried import CarriedState
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.state import LaneState, Replay

_PROGRESS_SECONDS = 10.0
_FEW_BATCHES = 8  # The checks could make as many, and so pass the restore point.
_HIDDEN_STATE = (
    "the dataset keeps state that memsafe cannot carry to another process, such as an iterator or a cached generator, "
    "and {}. Keep that state in plain attributes, or give the dataset `state_dict` and `load_state_dict`."
)
_NO_HISTORY = "the indices of the batches that built it up are not known, as when they are from earlier epochs"
_NO_MEMORY = "making its batches again would need the memory or the processes that have just run short"
_LATE_COPY = (
    "the dataset has been changed since this epoch began, and the copy from which new workers start has been lost, so "
    "going on would lose some rows and repeat others. Change the dataset only between epochs."
)
_UNKNOWN = (
    "the indices are right, but a batch came out differently when it was made again. If the dataset "
    "keeps state that memsafe cannot carry, such as an iterator, the batches differ from those of an unbroken run."
)
_CHANGED = (
    "the dataset no longer gives the batches that it gave before, so its data or its settings have been changed. It "
    "goes on with the right indices."
)


class NeedsNewWorker(Exception):
    """This process has made other batches, which may have left state behind, and the lane needs one that has not."""


class Context(NamedTuple):
    """What a restore needs from the process that it runs in."""

    spec: WorkerSpec
    make: Callable[[Any], Any]
    """Makes the batch of an index from the present state. It is valid until `on_progress` is called."""
    notify: Callable[[str, str], None]
    on_progress: Callable[[], None] = lambda: None


class Restore:
    """Brings one lane back to a state. The global generators are left for the caller to set."""

    def __init__(self, context: Context, carried: CarriedState, state: LaneState, random_at_start: RandomState) -> None:
        self._context, self._carried, self._state, self._random_at_start = context, carried, state, random_at_start
        point = state.replay
        if point and point.digest is None:  # A stored state may have listed batches and no digest.
            point = point._replace(dataset_state=state.dataset_state)
        self._point, self.made, self._in_caller = point, 0, False

    def run(self, check: Check, history: Sequence[bytes] | None, *, is_new: bool, in_caller: bool) -> Restored | None:
        """Take the steps that `check` asks for. `is_new` says that this process has made no batch yet.

        Raises:
            NeedsNewWorker: The next step cannot be taken in this worker.
        """
        if check is Check.NONE or not self._can_be_checked():
            self._carry_unchecked()
            return None
        if check is Check.PASSED and self._point and not (self._point.is_only_way or self._state.dataset_values):
            self._carried.load(self._state)
            return None
        if in_caller:
            return self._run_in_caller(history, is_new)
        if check in (Check.LAST_BATCH, Check.PASSED):
            if not self._carry():
                raise NeedsNewWorker
            return Restored.CARRIED if self._point and self._point.random else None  # A first batch proves nothing.
        if not is_new:
            raise NeedsNewWorker
        if not self._is_repeatable():
            return self._go_on_with_other_bits()
        if check is Check.FIRST_BATCH and len(history or ()) not in (1, 2):  # So few cost no more than a check.
            return self._give_up_on_state(_NO_MEMORY)
        return self._replay(history)

    def _run_in_caller(self, history: Sequence[bytes] | None, is_new: bool) -> Restored | None:
        """Take all steps in this process, since no other is to be had.

        The first batch comes first, while the dataset is still new. Each batch that is made for a check then stands in
        for one of a replay. That keeps counters and generators in step, and the replay's own check shows if it did not.
        """
        point, self._in_caller = self._point, True
        assert point
        if is_new and history and self._leads_here(history[:_FEW_BATCHES]):
            return self._replay(history)
        is_repeatable = is_new and self._is_repeatable()
        if self._carry():
            return None
        is_stable = self._is_stable(point)  # Then the loop has changed its dataset, as it may at any time.
        if not (is_new or is_stable):
            self._context.notify("other bits", _UNKNOWN)
        if is_stable and (is_repeatable or not history):  # Such as its epoch, which the loop has yet to set.
            self._carry_unchecked()
            return None
        if not is_repeatable:
            return self._go_on_with_other_bits()
        return self._replay(history)

    def _can_be_checked(self) -> bool:
        return bool(self._point and self._point.digest is not None) and self._may_read_again()

    def _may_read_again(self) -> bool:
        """A dataset that takes its rows from a queue would lose each one that is read again."""
        return not holds_live_source(self._context.spec.dataset)

    def _carry(self) -> bool:
        """Load the restore point and make its batch. If that matches, move on to the lane's state and return True."""
        point = self._point
        assert point
        for selection in selections(point.dataset_values):
            if self._make_from(point, selection) == point.digest:
                self._catch_up(point, selection)
                return True
        return False

    def _catch_up(self, point: Replay, selection: Selection) -> None:
        for index in point.indices[1:]:
            self._make(index, was_made=False)
        if not point.is_only_way:
            self._load_later(selection)

    def _load_later(self, selection: Selection) -> None:
        """Nothing checks this load, so of the values it sets only counters. Others stay as the batches left them."""
        self._carried.load(self._state, selection if selection is Selection.NONE else Selection.COUNTERS, is_later=True)

    def _carry_unchecked(self) -> None:
        """Values may describe a cache or a file, so with no digest only counters are loaded, and then run forward."""
        point = self._point
        if point and point.indices and (point.is_only_way or point.dataset_values) and self._may_read_again():
            self._make_from(point, Selection.COUNTERS)
            self._catch_up(point, Selection.COUNTERS)
        else:
            self._carried.load(self._state, Selection.NONE)

    def _is_repeatable(self) -> bool:
        first = self._state.first
        return first is not None and self._make_from(first) == first.digest

    def _is_stable(self, point: Replay) -> bool:
        return self._make_from(point) == self._make_from(point)

    def _leads_here(self, history: Sequence[bytes]) -> bool:
        """Return whether the lane's first batch starts `history`, and that of the restore point is in it."""
        first, point = self._state.first, self._point
        if not (first and point) or self._state.has_earlier_epochs:
            return False
        return _is_same(history[0], first) and any(_is_same(each, point) for each in reversed(history))

    def _replay(self, history: Sequence[bytes] | None) -> Restored | None:
        """Make the lane's batches after as many as have been made, and compare that of the restore point on the way."""
        point, first, made = self._point, self._state.first, self.made
        if not (point and first and history and self._leads_here(history)):
            return self._give_up_on_state(_NO_HISTORY)
        in_caller = self._in_caller
        if not made:
            self._load(first)
        else:
            text = f"the dataset keeps state that memsafe cannot carry, so {count(len(history), 'batch', 'batches')}"
            self._context.notify("replay lane", f"{text} are being made again to reach it.")
        is_matched = made == 1 and point.digest == first.digest
        shown_at = time.monotonic()
        for number in range(made, len(history)):
            is_checked = not is_matched and _is_same(history[number], point)
            if is_checked and in_caller:  # The loop's own draws and changes in between are not made again.
                self._load(point, Selection.MOVING_AFTER_SETUP)
            digest = self._make(pickle.loads(history[number]), was_made=is_checked)
            is_matched = is_matched or (is_checked and digest == point.digest)
            if time.monotonic() - shown_at > _PROGRESS_SECONDS:
                shown_at = time.monotonic()
                print(f"memsafe: made {number + 1:,} of {len(history):,} batches again", file=sys.stderr, flush=True)
        if is_matched:
            if in_caller and not point.is_only_way:
                self._load_later(Selection.USUAL)
            return None
        if not (in_caller and made):
            return self._go_on_with_other_bits()  # Only some of its batches are repeatable.
        return self._give_up_on_state("making its batches again did not lead back to it")

    def _go_on_with_other_bits(self) -> Restored:
        first = self._state.first
        if first and self._is_stable(first):
            if self._context.spec.is_late_copy and not self._state.has_earlier_epochs:
                return self._give_up(_LATE_COPY)
            self._context.notify("changed", _CHANGED)
        self._carry_unchecked()
        return Restored.OTHER_BITS

    def _give_up_on_state(self, why: str) -> Restored:
        """If the first batch still comes out right after all that was made, some samples are just not repeatable."""
        if self._point and not self._is_stable(self._point) and self._is_repeatable():
            self._context.notify("other bits", _UNKNOWN)
            self._carry_unchecked()
            return Restored.OTHER_BITS
        return self._give_up(_HIDDEN_STATE.format(why))

    def _give_up(self, why: str) -> Restored:
        if self._context.spec.exact is not False:
            raise RuntimeError(f"{why} To go on with the right indices and other batches, pass exact=False.")
        self._context.notify("other bits", f"the indices are right, but the batches may differ from here on: {why}")
        self._carry_unchecked()
        return Restored.OTHER_BITS

    def _make_from(self, point: Replay, selection: Selection = Selection.USUAL) -> int | None:
        self._load(point, selection)
        return self._make(point.indices[0], was_made=point.digest is not None)

    def _load(self, point: Replay, selection: Selection = Selection.USUAL) -> None:
        self._carried.load(point, selection)
        randomness.restore(point.random or self._random_at_start)

    def _make(self, index: Any, *, was_made: bool) -> int | None:
        """Make a batch. If it `was_made` without an error the first time, return its digest, or None if it fails."""
        self.made += 1
        try:
            batch = self._context.make(pickle.loads(pickle.dumps(index)))
            return whole_digest(batch) if was_made else None
        except Exception as error:
            if was_made and is_out_of_memory(error):
                raise
            return None
        finally:
            self._context.on_progress()


def _is_same(pickled_index: bytes, point: Replay) -> bool:
    return whole_digest(pickle.loads(pickled_index)) == whole_digest(point.indices[0])
