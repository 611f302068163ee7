"""The options that memsafe adds to stock's arguments. `install` and `wrap` can apply them to any loader."""

from typing import Any, Literal, NamedTuple

from torch.utils.data import DataLoader, IterableDataset

from memsafe._base.option_checks import check_option

_EXACT_FORBIDS_REPLACING = 'on_error="replace" changes batches, which exact=True forbids. Pass only one of them'


class Options(NamedTuple):
    """The values of memsafe's options for one loader. `SafeDataLoader` documents each."""

    memory_budget: int | str | None = None
    exact: bool | None = None
    on_error: Literal["raise", "replace"] = "raise"
    sample_timeout: float | None = None
    max_bad_samples: int | None = None
    fetch_concurrency: int | Literal["auto"] | None = None
    stream_resume: Literal["auto", "replay"] = "auto"
    even_ranks: bool = False
    outage_timeout: float | None = None
    executor: Literal["local", "ray"] | None = None
    ray_actor_options: dict[str, Any] | None = None

    def __hash__(self) -> int:
        """Leave out the dict, since `wrap` caches its classes by their options."""
        return hash(self._replace(ray_actor_options=None)[:])

    def checked(self) -> "Options":
        for name, value in zip(self._fields, self, strict=True):
            check_option(name, value)
        return self

    def over(self, fallback: "Options") -> "Options":
        """Return these options, with the value from `fallback` for each that is at its default."""
        return Options._make(
            theirs if ours == default else ours for ours, theirs, default in zip(self, fallback, Options(), strict=True)
        )

    def updated(self, **given: Any) -> "Options":
        """Return these options, updated with the arguments of `install` or `wrap`. None leaves an option as it is."""
        for name in given.keys() - {*self._fields}:
            raise TypeError(
                f"there is no option {name!r} here. The options are num_workers, {', '.join(self._fields)}. Pass any "
                "other argument where the loader is built."
            )
        if given.get("exact") is True and given.get("on_error") == "replace":
            raise ValueError(f"{_EXACT_FORBIDS_REPLACING}.")
        return self._replace(**{name: value for name, value in given.items() if value is not None}).checked()

    def supported_by(self, loader: DataLoader[Any]) -> tuple["Options", list[str]]:
        """Return these options without those that this loader does not support, and a warning for each one removed."""
        if not (unsupported := self.unsupported(loader)):
            return self, []
        notices = [left_out(name, loader, reason) for name, reason in unsupported.items()]
        return self._replace(**{name: self._field_defaults[name] for name in unsupported}), notices

    def unsupported(self, loader: DataLoader[Any]) -> dict[str, str]:
        """Return the options that are set but that this loader does not support, each with the reason and the fix."""
        is_stream, found = isinstance(loader.dataset, IterableDataset), {}
        if self.on_error == "replace" and is_stream:
            found["on_error"] = (
                'on_error="replace" needs a map-style dataset: a stream that has raised cannot go on. Catch the error '
                "inside its `__iter__`"
            )
        elif self.on_error == "replace" and self.exact:
            found["on_error"] = _EXACT_FORBIDS_REPLACING
        if self.sample_timeout is not None and not loader.num_workers:
            found["sample_timeout"] = "sample_timeout needs a worker that it can stop. Set num_workers above 0"
        if self.reads_ahead and is_stream:
            found["fetch_concurrency"] = (
                "fetch_concurrency needs a map-style dataset: a stream gives its rows one by one. Use more workers"
            )
        elif self.reads_ahead and not loader.num_workers:
            found["fetch_concurrency"] = 'fetch_concurrency works inside workers. Set num_workers above 0, or to "auto"'
        if self.executor == "ray" and not loader.num_workers:
            found["executor"] = 'executor="ray" runs the workers on Ray. Set num_workers above 0, or to "auto"'
        return found

    @property
    def needs_worker(self) -> bool:
        """Whether an option is set that `"auto"` could not honour if it made the batches in the caller."""
        options = self._replace(memory_budget=None, stream_resume="auto", even_ranks=False, ray_actor_options=None)
        return options not in (Options(), Options(executor="local"))

    @property
    def reads_ahead(self) -> bool:
        return self.fetch_concurrency not in (None, 1)


def left_out(option: str, loader: DataLoader[Any], reason: str) -> str:
    return f"{option} is left out for the loader of this {type(loader.dataset).__name__}: {reason}."
