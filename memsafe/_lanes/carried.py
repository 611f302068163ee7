"""The part of a dataset's state that can be carried to another process: generators, plain values and `state_dict`."""

from typing import Any

from memsafe._inspection import randomness
from memsafe._inspection.dataset_generators import DatasetGenerators
from memsafe._inspection.dataset_values import DatasetValues, Selection, Values
from memsafe._lanes.positions import PositionReader
from memsafe._lanes.state import LaneState, Replay
from memsafe._lanes.state_hooks import PickledState
from memsafe._lanes.streams.position import Carried

_MAX_FIRST_GENERATORS = 64


class CarriedState:
    """Reads and loads that state. Create it when a lane starts, after `worker_init_fn`."""

    def __init__(self, dataset: Any, collate_fn: Any, positions: PositionReader | None = None) -> None:
        self.generators, self.values = DatasetGenerators(dataset, collate_fn), DatasetValues(dataset, collate_fn)
        self._positions, self._generators_at_start = positions, self.generators.snapshot()
        self.state_at_start = positions.read_dataset() if positions else None
        self._reported_values: Values | None = {}
        self._reported_state: PickledState | None = None
        self.has_new_values = False
        """Whether the last call of `changes` found a value that had never changed before."""

    @property
    def has_values(self) -> bool:
        return bool(self._reported_values)

    @property
    def is_empty(self) -> bool:
        return not (self._positions or self._reported_values or self.generators.count)

    def changes(self, after_batch: bool = True) -> tuple[Any, Values | None, PickledState | None]:
        """Return the generators, the values and the `state_dict` for `Changes`, each None if it is as last reported."""
        self.has_new_values = after_batch and self.values.after_batch()
        values = self.values.state()
        state = self._positions.read_dataset() if self._positions and after_batch else self._reported_state
        changes = (
            self.generators.changes(),
            None if values == self._reported_values else values,
            None if state == self._reported_state else state,
        )
        self._reported_values, self._reported_state = values, state
        return changes

    def has_set_itself_up(self) -> bool:
        """Return whether the last batch made a generator, or changed a value that had never changed before."""
        return self.values.observe() | self.generators.made_unseeded_generator()

    def first_generators(self) -> dict[str, Any] | None:
        """Return the generators as they were at the start, where one may be unseeded. Very many are left out."""
        held, states, _ = self._generators_at_start
        pairs = zip(held, states, strict=True) if len(held) <= _MAX_FIRST_GENERATORS else ()
        return {each.path: (each.access.kind, state, each.addresses) for each, state in pairs} or None

    def report_against(self, known: LaneState) -> None:
        """Have the next call of `changes` return all that differs from a state which the pool knows."""
        self.generators.report_against(known.dataset_generators)
        self._reported_values, self._reported_state = known.dataset_values or {}, known.dataset_state

    def forget_reports(self) -> None:
        """Have the next call of `changes` return everything."""
        self.generators.report_against(None)
        self._reported_values = self._reported_state = None

    def load(
        self, state: LaneState | Replay | Carried, selection: Selection = Selection.USUAL, *, is_later: bool = False
    ) -> None:
        """Load a state, and put back what it lacks as it was at the start. See `DatasetValues.load` for `is_later`."""
        if self._positions:
            self._positions.load(getattr(state, "dataset_state", None) or self.state_at_start)
        self.values.observe()
        if not (is_later or selection is Selection.MOVING_AFTER_SETUP):
            self.generators.rewind(self._generators_at_start)
        self.generators.restore(state.dataset_generators)
        self.values.observe(by_reading=False)
        self.values.load(state.dataset_values, selection, is_later=is_later)

    def reset(self) -> None:
        with randomness.preserved():
            self.load(LaneState())
