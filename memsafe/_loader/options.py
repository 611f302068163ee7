"""The arguments that stock does not have, and that `install` and `wrap` can give any loader."""

import math
import numbers
from typing import Any, Literal, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from memsafe._base.sizes import parse_size_bytes
from memsafe._base.text import GIB

MAX_FETCH_CONCURRENCY = 1024


class Options(NamedTuple):
    memory_budget: int | str | None = None
    exact: bool = False
    on_error: Literal["raise", "replace"] = "raise"
    sample_timeout: float | None = None
    max_bad_samples: int | None = None
    fetch_concurrency: int | Literal["auto"] | None = None

    def checked(self) -> "Options":
        if not isinstance(self.exact, bool):
            raise TypeError(f"exact must be True or False, not {self.exact!r}")
        if self.memory_budget is not None:
            parse_size_bytes(self.memory_budget, GIB, "memory_budget")
        if self.on_error not in ("raise", "replace"):
            why = ". Samples are never skipped, since a short batch would stall other ranks" * (self.on_error == "skip")
            raise ValueError(f'on_error must be "raise" or "replace", not {self.on_error!r}{why}')
        _check_number("sample_timeout", self.sample_timeout, numbers.Real, "a positive number of seconds")
        if self.sample_timeout is not None and not 0 < self.sample_timeout < math.inf:
            raise ValueError(f"sample_timeout must be a positive number of seconds, or None, not {self.sample_timeout}")
        _check_number("max_bad_samples", self.max_bad_samples, numbers.Integral, "a number of samples")
        if self.max_bad_samples is not None and self.max_bad_samples < 0:
            raise ValueError(f"max_bad_samples cannot be negative, but is {self.max_bad_samples}")
        if self.fetch_concurrency not in (None, "auto"):
            expected = f'a whole number from 1 to {MAX_FETCH_CONCURRENCY}, or "auto"'
            _check_number("fetch_concurrency", self.fetch_concurrency, numbers.Integral, expected)
            if not 1 <= int(self.fetch_concurrency) <= MAX_FETCH_CONCURRENCY:
                raise ValueError(f"fetch_concurrency must be {expected}, not {self.fetch_concurrency}")
        return self

    def over(self, fallback: "Options") -> "Options":
        """An option that is at its default takes the fallback's value."""
        return Options._make(
            theirs if ours == default else ours for ours, theirs, default in zip(self, fallback, Options(), strict=True)
        )

    def misfits(self, loader: DataLoader[Any]) -> dict[str, str]:
        """The options that are set and cannot work with this loader, each with the reason and the fix."""
        is_stream, found = isinstance(loader.dataset, IterableDataset), {}
        if self.on_error == "replace" and is_stream:
            found["on_error"] = (
                'on_error="replace" needs a map-style dataset: a stream that has raised cannot go on. Catch the error '
                "inside its `__iter__`"
            )
        elif self.on_error == "replace" and self.exact:
            found["on_error"] = 'on_error="replace" changes batches, which exact=True forbids. Pass only one of them'
        if self.sample_timeout is not None and not loader.num_workers:
            found["sample_timeout"] = "sample_timeout needs a worker that it can stop. Set num_workers above 0"
        if self.reads_ahead and is_stream:
            found["fetch_concurrency"] = (
                "fetch_concurrency needs a map-style dataset: a stream gives its rows one by one. Use more workers"
            )
        elif self.reads_ahead and not loader.num_workers:
            found["fetch_concurrency"] = 'fetch_concurrency works inside workers. Set num_workers above 0, or to "auto"'
        return found

    @property
    def reads_ahead(self) -> bool:
        return self.fetch_concurrency not in (None, 1)


def _check_number(name: str, value: object, kind: type, expected: str) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, kind)):
        raise (ValueError if isinstance(value, str) else TypeError)(f"{name} must be {expected}, not {value!r}")
