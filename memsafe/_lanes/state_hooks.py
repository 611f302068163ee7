"""The `state_dict` and `load_state_dict` of a dataset, its iterator or a sampler, as torchdata defines them."""

import contextlib
import pickle
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from memsafe._inspection import dataset_contents, randomness, reachable

_MARKER_SEED = 0x5EED5EED
_loaded_into: "weakref.WeakSet[Any]" = weakref.WeakSet()


class OwnState(NamedTuple):
    """A copy of what the hooks gave, or why they gave nothing."""

    pickled: bytes | None
    error: str = ""

    @classmethod
    def of(cls, ask: Callable[[], Any]) -> "OwnState":
        try:
            return cls(pickle.dumps(ask()))
        except Exception as error:  # Stock never calls the hooks, so they may fail a checkpoint, never a batch.
            return cls(None, repr(error))

    def value(self) -> Any:
        if self.pickled is None:
            raise RuntimeError(f"the dataset's `state_dict` failed: {self.error}")
        return pickle.loads(self.pickled)


def has_hooks(thing: object) -> bool:
    """A module's state is its weights and a mapping's, such as a `TensorDict`'s, is its data. Neither is a position."""
    kind, attributes = type(thing), reachable.attributes_of(thing) or {}
    return not issubclass(kind, torch.nn.Module | Mapping) and all(
        callable(getattr(kind, name, None)) or callable(attributes.get(name))
        for name in ("state_dict", "load_state_dict")
    )


def stream_state(fetcher: Any) -> dict[str, Any]:
    """Call the hooks of a stream's dataset and of its iterator."""
    holders = {"iterator": fetcher.dataset_iter}
    if fetcher.dataset is not fetcher.dataset_iter:
        holders["dataset"] = fetcher.dataset
    return {"ended": fetcher.ended} | {name: it.state_dict() for name, it in holders.items() if has_hooks(it)}


def open_stream(
    dataset: Any, make_fetcher: Callable[[], Any], state: OwnState, new_epoch: bool, generators_set: set[str]
) -> Any:
    """A fetcher that goes on from `state`, or with the epoch after it. Notes the global generators that it holds."""
    saved = state.value()
    is_own_iterator = "iterator" in saved and hasattr(dataset, "__next__") and has_hooks(dataset)
    if is_own_iterator:
        # `__iter__` may read what is loaded, or only then set up what it is loaded into.
        with contextlib.suppress(Exception):
            generators_set |= _load(dataset, saved["iterator"])
    elif "dataset" in saved:
        generators_set |= _load(dataset, saved["dataset"])
    fetcher = make_fetcher()
    if not new_epoch:
        fetcher.ended = saved["ended"]
        if "iterator" in saved and not (is_own_iterator and OwnState.of(lambda: stream_state(fetcher)) == state):
            generators_set |= _load(fetcher.dataset_iter, state.value()["iterator"])
    return fetcher


def forget_loaded(dataset: Any) -> None:
    """A Hugging Face stream would start every later epoch from the state that it was given, too."""
    for stream in dataset_contents.hugging_face_streams(dataset) if _loaded_into else ():
        if stream in _loaded_into:
            _loaded_into.discard(stream)
            stream.load_state_dict(None)


def load_sampler(sampler: Any, state: OwnState) -> None:
    """From a state taken between epochs, one sampler starts the next and another finishes the last, empty-handed."""
    sampler.load_state_dict(state.value())
    for _ in sampler:
        sampler.load_state_dict(state.value())
        return


def _load(holder: Any, state: Any) -> set[str]:
    _loaded_into.update(dataset_contents.hugging_face_streams(holder))
    before = randomness.capture()
    randomness.seed_lane(_MARKER_SEED, 0)  # So that a generator which is set to where it was shows too.
    marked = randomness.capture()
    try:
        holder.load_state_dict(state)
    finally:
        after = randomness.capture()._asdict()
        moved = {name: part for name, part in after.items() if part != getattr(marked, name)}
        randomness.restore(before._replace(**moved))
    return set(moved)
