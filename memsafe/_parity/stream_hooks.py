"""An iterable dataset's own `state_dict` and `load_state_dict`, on the dataset or its iterator, as in torchdata."""

import itertools
from collections.abc import Callable
from typing import Any


def has_hooks(thing: object) -> bool:
    return callable(getattr(thing, "state_dict", None)) and callable(getattr(thing, "load_state_dict", None))


def can_save(fetcher: Any) -> bool:
    return has_hooks(fetcher.dataset) or has_hooks(fetcher.dataset_iter)


def save(fetcher: Any) -> dict[str, Any]:
    holders = {"dataset": fetcher.dataset, "iterator": fetcher.dataset_iter}
    return {name: holder.state_dict() for name, holder in holders.items() if has_hooks(holder)} | {
        "ended": fetcher.ended
    }


def open_at(dataset: Any, make_fetcher: Callable[[], Any], saved: dict[str, Any] | None) -> Any:
    """A fetcher that goes on from `saved`."""
    if saved and "dataset" in saved:
        dataset.load_state_dict(saved["dataset"])
    fetcher = make_fetcher()
    if saved and saved.get("between_epochs"):
        fetcher.dataset_iter = (
            _Restarting(dataset, fetcher.dataset_iter) if "dataset" in saved else fetcher.dataset_iter
        )
    elif saved:
        if "iterator" in saved:
            fetcher.dataset_iter.load_state_dict(saved["iterator"])
        fetcher.ended = saved["ended"]
    return fetcher


class _Restarting:
    """From a state taken at its end, one dataset starts its next epoch and another finishes the last, empty-handed."""

    def __init__(self, dataset: Any, iterator: Any) -> None:
        self._dataset, self._iterator = dataset, iterator

    def __next__(self) -> Any:
        dataset, self._dataset = self._dataset, None
        if dataset is not None:
            for sample in itertools.islice(self._iterator, 1):
                return sample
            self._iterator = iter(dataset)
        return next(self._iterator)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._iterator, name)
