"""Calls the `state_dict` and `load_state_dict` hooks of a dataset, iterator or sampler, as torchdata defines them."""

import contextlib
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from memsafe._inspection import randomness, reachable
from memsafe._integrations import hugging_face_streams

_MARKER_SEED = 0x5EED5EED


class PickledState(NamedTuple):
    """The pickled result of a `state_dict` call, or the error that prevented it."""

    pickled: bytes | None
    error: str = ""

    @classmethod
    def of(cls, ask: Callable[[], Any]) -> "PickledState":
        try:
            return cls(pickle.dumps(ask()))
        except Exception as error:  # Stock never calls `state_dict`, so an error in it must not fail a batch.
            return cls(None, repr(error))

    def value(self) -> Any:
        if self.pickled is None:
            raise RuntimeError(f"the dataset's `state_dict` failed: {self.error}")
        return pickle.loads(self.pickled)


def has_hooks(thing: object) -> bool:
    """Return whether an object has `state_dict` and `load_state_dict` methods that may describe a position.

    Modules and mappings do not count: a module's state is its weights, and a `TensorDict`'s state is its data.
    """
    kind, attributes = type(thing), reachable.attributes_of(thing) or {}
    return not issubclass(kind, torch.nn.Module | Mapping) and all(
        callable(getattr(kind, name, None)) or callable(attributes.get(name))
        for name in ("state_dict", "load_state_dict")
    )


def stream_state(fetcher: Any) -> dict[str, Any]:
    """Return the `state_dict`s of a stream's dataset and iterator, and whether the fetcher has ended."""
    holders = {"iterator": fetcher.dataset_iter}
    if fetcher.dataset is not fetcher.dataset_iter:
        holders["dataset"] = fetcher.dataset
    return {"ended": fetcher.ended} | {name: it.state_dict() for name, it in holders.items() if has_hooks(it)}


def open_stream(
    dataset: Any, make_fetcher: Callable[[], Any], state: PickledState, new_epoch: bool, generators_set: set[str]
) -> Any:
    """Return a fetcher that continues from `state`, or that starts the following epoch if `new_epoch`.

    The names of any global generators that `load_state_dict` sets are added to `generators_set`.
    """
    saved = state.value()
    is_own_iterator = "iterator" in saved and hasattr(dataset, "__next__") and has_hooks(dataset)
    if is_own_iterator:
        # Load before and after `__iter__`, which may either read the state or create the objects that receive it.
        with contextlib.suppress(Exception):
            generators_set |= _load(dataset, saved["iterator"])
    elif "dataset" in saved:
        generators_set |= _load(dataset, saved["dataset"])
    fetcher = make_fetcher()
    if not new_epoch:
        fetcher.ended = saved["ended"]
        if "iterator" in saved and not (is_own_iterator and PickledState.of(lambda: stream_state(fetcher)) == state):
            generators_set |= _load(fetcher.dataset_iter, state.value()["iterator"])
    return fetcher


def load_sampler(sampler: Any, state: PickledState) -> None:
    """Load a state that was saved between epochs into a sampler, so that its next iteration is a full epoch.

    Some samplers then start the next epoch, while others first finish the old one and yield nothing. So iterate once,
    and load the state again if that gave an index.
    """
    sampler.load_state_dict(state.value())
    for _ in sampler:
        sampler.load_state_dict(state.value())
        return


def _load(holder: Any, state: Any) -> set[str]:
    """Call `load_state_dict`, and return the names of the global generators that it set."""
    hugging_face_streams.record_load(holder)
    before = randomness.capture()
    randomness.seed_lane(_MARKER_SEED, 0)  # Reseed, to detect even a generator that is set to its current state.
    marked = randomness.capture()
    try:
        holder.load_state_dict(state)
    finally:
        after = randomness.capture()._asdict()
        moved = {name: part for name, part in after.items() if part != getattr(marked, name)}
        randomness.restore(before._replace(**moved))
    return set(moved)
