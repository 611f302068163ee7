"""What `recommend` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from memsafe._base.text import Tabular, count, format_bytes
from memsafe._tools.recommend.chart import Bar, bar_chart

Bottleneck = Literal["storage", "transform", "collation", "transfer", "memory"]


@dataclass(frozen=True, kw_only=True)
class Trial(Tabular):
    """One setting that was tried, or ruled out."""

    num_workers: int
    prefetch_factor: int | None
    samples_per_second: float | None
    """Over one epoch with no training step, start-up included. None if there is a `problem`."""
    peak_bytes: int
    problem: str | None
    """Why the setting was not run or did not finish."""

    def _rows(self) -> Sequence[tuple[str, str]]:
        label = count(self.num_workers, "worker")
        if self.samples_per_second is None:
            return [(label, f"ruled out: {self.problem}")]
        return [(label, f"{_format_rate(self.samples_per_second)}, peak {format_bytes(self.peak_bytes)}")]


@dataclass(frozen=True)
class ConcurrentReads(Tabular):
    """A trial of memsafe's loader with `fetch_concurrency`, which needs a thread-safe dataset."""

    kwargs: dict[str, Any]
    """For `memsafe.DataLoader` alone."""
    samples_per_second: float | None
    problem: str | None

    def _rows(self) -> Sequence[tuple[str, str]]:
        if self.samples_per_second is None:
            return [("concurrent", f"fetch_concurrency could not be measured: {self.problem}")]
        rate = _format_rate(self.samples_per_second)
        return [("concurrent", f"{rate}, only if the dataset is thread-safe: memsafe.{_as_code(self.kwargs)}")]


@dataclass(frozen=True, kw_only=True, repr=False)
class Recommendation(Tabular):
    """Loader settings for one dataset on this machine, and the measurements behind them."""

    kwargs: dict[str, Any]
    """For `DataLoader(dataset, **kwargs)`, torch's or memsafe's. The arguments that were passed in are included."""
    samples_per_second: float
    sample_bytes: int
    batch_bytes: int
    worker_bytes: int
    """What each worker holds by itself. Zero with no workers."""
    loader_bytes: int
    """The most that the loader adds: its workers and a full queue of batches. This must fit in the headroom."""
    peak_bytes: int
    """The calling process as it is now, plus `loader_bytes`. Shared pages count once, and mapped files not at all."""
    headroom_bytes: int
    bottleneck: Bottleneck
    advice: str
    notes: tuple[str, ...]
    trials: tuple[Trial, ...]
    concurrent: ConcurrentReads | None = None
    """Tried where samples mostly wait."""

    @property
    def code(self) -> str:
        """A line to paste."""
        return _as_code(self.kwargs)

    def __repr__(self) -> str:
        return str(self)

    def _rows(self) -> Sequence[tuple[str, str]]:
        sizes = f"{format_bytes(self.sample_bytes)} a sample, {format_bytes(self.batch_bytes)} a batch"
        peak = (
            f"{format_bytes(self.peak_bytes)} with this process. The loader adds {format_bytes(self.loader_bytes)}, "
            f"and the headroom is {format_bytes(self.headroom_bytes)}"
        )
        trials = (
            (label, text + " (chosen)" * self._is_chosen(trial))
            for trial in self.trials
            for label, text in trial._rows()
        )
        return [
            ("use", self.code),
            ("sizes", sizes + f", {format_bytes(self.worker_bytes)} a worker" * bool(self.worker_bytes)),
            ("peak", peak),
            *trials,
            *(self.concurrent._rows() if self.concurrent else ()),
            ("bottleneck", f"{self.bottleneck}: {self.advice}"),
            *(("note", note) for note in self.notes),
        ]

    def _repr_html_(self) -> str:
        bars = [
            Bar(count(trial.num_workers, "worker"), rate, _format_rate(rate), self._is_chosen(trial))
            for trial in self.trials
            if (rate := trial.samples_per_second)
        ]
        return f"<div>{super()._repr_html_()}{bar_chart('Samples a second, by number of workers', bars)}</div>"

    def _is_chosen(self, trial: Trial) -> bool:
        return bool(trial.num_workers == self.kwargs.get("num_workers"))


def _format_rate(samples_per_second: float) -> str:
    return f"{samples_per_second:{',.0f' if samples_per_second >= 100 else '.3g'}} samples/s"


def _as_code(kwargs: dict[str, Any]) -> str:
    """An object, such as a sampler, is written as a variable with its argument's name."""
    parts = (
        f"{name}={repr(value) if isinstance(value, int | float | str | None) else name}"
        for name, value in kwargs.items()
    )
    return f"DataLoader(dataset, {', '.join(parts)})"
