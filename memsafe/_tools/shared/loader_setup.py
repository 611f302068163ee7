"""A dataset with the loader arguments that the user set, and the arguments that follow from those."""

import inspect
import math
import multiprocessing
import numbers
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, SequentialSampler

_NEED_WORKERS = ("prefetch_factor", "persistent_workers", "timeout", "multiprocessing_context")
_AS_THE_LOADER_HAS_THEM = (
    "num_workers",
    "collate_fn",
    "pin_memory",
    "worker_init_fn",
    "multiprocessing_context",
    "prefetch_factor",
    "persistent_workers",
)
_LOADER_ARGUMENTS = tuple(inspect.signature(DataLoader).parameters)[1:]


@dataclass(frozen=True)
class LoaderSetup:
    dataset: Any
    given: dict[str, Any]
    """The stock loader's arguments that the caller set. These are kept, and the rest are chosen."""
    train: bool
    keeps_samples: bool = False
    """A worker then gains from each epoch, until it has its own copy of every sample, so it must not persist."""

    @classmethod
    def checked(
        cls, tool: str, dataset: Any, batch_size: object, train: object, arguments: dict[str, Any]
    ) -> "LoaderSetup":
        """Even `len(dataset)` may open a lazy handle, so whatever needs the dataset is checked in the child."""
        if isinstance(dataset, DataLoader):
            raise TypeError(f"{tool} takes a dataset, not a loader. Pass `loader.dataset`.")
        if isinstance(dataset, type | str) or not (
            isinstance(dataset, IterableDataset) or hasattr(type(dataset), "__getitem__")
        ):
            raise TypeError(
                f"dataset must be an object with `__getitem__` or an IterableDataset, not {type(dataset).__name__}"
            )
        if not isinstance(train, bool):
            raise TypeError(f"train must be True or False, not {train!r}")
        # Lightning and others spell "not set" as None.
        given = {name: value for name, value in arguments.items() if value is not None}
        if given.get("num_workers") == "auto":
            del given["num_workers"]
        if batch_size != "auto":
            given["batch_size"] = batch_size
        for name, least in (("batch_size", 1), ("num_workers", 0), ("prefetch_factor", 1)):
            value = given.get(name)
            if value is not None and (isinstance(value, bool) or not isinstance(value, int) or value < least):
                raise ValueError(f"{name} must be an int of at least {least}, not {value!r}. Or leave it out")
        for name in arguments:
            if name not in _LOADER_ARGUMENTS:
                raise TypeError(f"{tool} got {name!r}, which is not one of {', '.join(_LOADER_ARGUMENTS)}")
        return cls(dataset, given, train)

    @classmethod
    def of(cls, loader: DataLoader[Any]) -> "LoaderSetup":
        given = {name: value for name in _AS_THE_LOADER_HAS_THEM if (value := getattr(loader, name)) is not None}
        if loader.batch_sampler is not None and loader.batch_size is None:
            given["batch_sampler"] = loader.batch_sampler
        else:
            given |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            if not isinstance(loader.dataset, IterableDataset):
                given["sampler"] = loader.sampler
        return cls(loader.dataset, given, False)

    def informed(self, items_are_batches: bool, keeps_samples: bool) -> "LoaderSetup":
        """By what reading some samples has shown. A `collate_fn` or `drop_last` says that batching is meant."""
        expects_batching = "collate_fn" in self.given or self.given.get("drop_last")
        unbatched = (
            {"batch_size": None} if items_are_batches and self.chooses_batch_size and not expects_batching else {}
        )
        return replace(self, given=self.given | unbatched, keeps_samples=keeps_samples)

    @property
    def iterable(self) -> bool:
        return isinstance(self.dataset, IterableDataset)

    @property
    def chooses_batch_size(self) -> bool:
        return "batch_size" not in self.given and "batch_sampler" not in self.given

    @property
    def forks(self) -> bool:
        # Not the engine's helper: importing the engine imports `numpy.random`, which stock's workers otherwise each
        # import for themselves. They would then measure smaller and quicker to start than in the user's script.
        context = self.given.get("multiprocessing_context") or multiprocessing.get_start_method(allow_none=True)
        method = context.get_start_method() if isinstance(context, multiprocessing.context.BaseContext) else context
        return (method or multiprocessing.get_all_start_methods()[0]) == "fork"

    @property
    def workers_meet_every_sample(self) -> bool:
        """Sooner or later, as persistent ones do when each epoch has another order."""
        kwargs = self.kwargs(1, 1, 1, False)
        sampler = kwargs.get("sampler", kwargs.get("batch_sampler"))
        reorders = kwargs.get("shuffle") or not isinstance(sampler, SequentialSampler | None)
        return bool(kwargs.get("persistent_workers") and (reorders or self.iterable))

    def kwargs(self, batch_size: int, num_workers: int, prefetch_factor: int, pin_memory: bool) -> dict[str, Any]:
        """All that the stock loader needs besides the dataset, in the order of its signature."""
        chosen: dict[str, Any] = {"num_workers": num_workers, "prefetch_factor": prefetch_factor}
        if self.chooses_batch_size:
            chosen["batch_size"] = batch_size
        if pin_memory:
            chosen["pin_memory"] = True
        # A stream is often told its epoch through an attribute, which a persistent worker would not see.
        if self.train and not self.iterable:
            if not self.keeps_samples:
                chosen["persistent_workers"] = True
            if not {"sampler", "batch_sampler"} & self.given.keys():
                chosen["shuffle"] = True
        merged = {**chosen, **self.given, "num_workers": num_workers}
        names = (name for name in _LOADER_ARGUMENTS if name in merged and (num_workers or name not in _NEED_WORKERS))
        return {name: merged[name] for name in names}


def positive_seconds(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be a finite number of seconds above zero, not {value!r}")
    return float(value)
