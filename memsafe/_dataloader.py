"""Defines `memsafe.DataLoader`, the public subclass of torch's `DataLoader`."""

import dataclasses
import functools
import inspect
import multiprocessing.context
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch
from torch.utils.data import DataLoader as StockDataLoader
from torch.utils.data import Dataset, IterableDataset, Sampler

from memsafe._base import notices
from memsafe._checkpoint import checkpoint, distributed_checkpoint
from memsafe._core.model import Plan
from memsafe._integrations import lightning, rebuild_detection
from memsafe._lanes.spec import AutoWorkers
from memsafe._loader import service
from memsafe._loader.options import Options
from memsafe._loader.state import LoaderState
from memsafe._loader.without_workers import restore_between_epochs
from memsafe._runtime.device import checked_device
from memsafe._runtime.reporter import Stats
from memsafe._system import cpus_per_rank
from memsafe._torch import torch_private

_T_co = TypeVar("_T_co", covariant=True)
# Under "auto", the most that `num_workers` shows. A framework may build a stock loader from that attribute.
_AUTO_WORKERS = 8


class SafeDataLoader(StockDataLoader[_T_co]):
    """A `DataLoader` that gives the same batches as torch's, and uses only as much of the machine as is safe.

    The arguments that you pass define the batches, and the attributes keep those values. `plan` shows the settings that
    are in effect, which may be lower.

    Args:
        num_workers: As in torch, or `"auto"` to have it tuned while the loop runs. Each batch is then seeded from its
            position, so the batches are the same on any machine.
        memory_budget: The most memory that workers and waiting batches may hold together: bytes, or text such as
            `"2GiB"` or `"25%"`. The default comes from `MEMSAFE_MEMORY_BUDGET`. The machine's own limits always apply.
        exact: What happens when a worker is replaced or a state is resumed. By default the dataset's state is restored
            and checked, and it is an error if repeatable batches cannot be reached. False goes on with a warning in
            place of that error. True never replaces a worker or lets workers share a process.
        stream_resume: How an iterable dataset returns to a position. `"auto"` tries its `state_dict` first. `"replay"`
            never calls that, and reads the epoch again from its start. Either way the rows are checked.
        on_error: With `"replace"`, a bad sample of a map-style dataset is tried again and then replaced by another. A
            sample is bad if it raises, crashes, exceeds `sample_timeout` or alone overruns the budget. `stats()` lists
            them.
        sample_timeout: A worker that spends more than this many seconds on one sample is killed.
        max_bad_samples: How many samples may be replaced. The default is 1% of the dataset, within 100 to 10,000.
        outage_timeout: How many seconds `"replace"` waits for storage that has stopped answering. The default is 120.
        fetch_concurrency: How many samples each worker reads at once, or `"auto"`. The dataset must be thread-safe.
        even_ranks: End each epoch on all ranks as soon as one of them has no batch left. The others drop the rest.
        executor: With `"ray"`, each worker is an actor on the Ray cluster that this process is connected to. The
            default is local processes, and `"local"` asks for those even under `install(executor="ray")`.
        ray_actor_options: Each actor's `num_cpus` (1 by default), `num_gpus`, `memory`, `resources`, `label_selector`
            and `runtime_env`, as in Ray.
        device: The device on which batches arrive. With workers, they are copied there ahead of the loop.
    """

    # Defaults. A class that `wrap` creates overrides them, so that they survive when a framework rebuilds the loader.
    memory_budget: int | str | None = None
    exact: bool | None = None
    stream_resume: Literal["auto", "replay"] = "auto"
    on_error: Literal["raise", "replace"] = "raise"
    sample_timeout: float | None = None
    max_bad_samples: int | None = None
    outage_timeout: float | None = None
    fetch_concurrency: int | Literal["auto"] | None = None
    even_ranks: bool = False
    executor: Literal["local", "ray"] | None = None
    ray_actor_options: dict[str, Any] | None = None
    device: Any = None
    if not TYPE_CHECKING:
        pin_memory = rebuild_detection.PinMemory()

    def __init__(
        self,
        dataset: Dataset[_T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: str | multiprocessing.context.BaseContext | None = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        memory_budget: int | str | None = None,
        exact: bool | None = None,
        stream_resume: Literal["auto", "replay"] = "auto",
        on_error: Literal["raise", "replace"] = "raise",
        sample_timeout: float | None = None,
        max_bad_samples: int | None = None,
        outage_timeout: float | None = None,
        fetch_concurrency: int | Literal["auto"] | None = None,
        even_ranks: bool = False,
        executor: Literal["local", "ray"] | None = None,
        ray_actor_options: dict[str, Any] | None = None,
        device: torch.device | str | int | None = None,
        **newer_options: Any,
    ) -> None:
        _check_newer_options(newer_options)
        if isinstance(num_workers, str):
            if num_workers != "auto":
                raise TypeError(f'num_workers must be an integer or "auto", not {num_workers!r}')
            num_workers = AutoWorkers(
                1 if isinstance(dataset, IterableDataset) else min(cpus_per_rank(), _AUTO_WORKERS)
            )
        options = Options(
            memory_budget,
            exact,
            on_error,
            sample_timeout,
            max_bad_samples,
            fetch_concurrency,
            stream_resume,
            even_ranks,
            outage_timeout,
            executor=executor,
            ray_actor_options=ray_actor_options,
        ).checked()
        merged = options.over(rebuild_detection.options_of(type(self)))
        for name, value in rebuild_detection.as_attributes(merged, rebuild_detection.shadowed_options(self)).items():
            setattr(self, name, value)
        if device is not None:
            self._target_device, self.device = checked_device(device), device
        super().__init__(
            dataset,
            batch_size,
            shuffle,
            sampler,
            batch_sampler,
            num_workers,
            collate_fn,
            pin_memory,
            drop_last,
            timeout,
            worker_init_fn,
            multiprocessing_context,
            generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **newer_options,
        )
        rebuild_detection.correct_lightnings_record(self)
        self.in_order = in_order  # Not passed on, since torch before 2.6 does not take it.
        service.refuse_unsupported(self, options)
        service.make_first_plan(self, self._loader_state, self._options)

    @property
    def plan(self) -> Plan:
        """The settings in effect now, and the reason for each that is lower than asked."""
        return self._loader_state.reporter.plan

    def stats(self) -> Stats:
        """Return the batch count, waiting time, peak memory, restarts and plan changes since the loader was built."""
        return self._loader_state.reporter.stats()

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that the loop received, for `load_state_dict`."""
        if not service.is_available():
            return {}
        return distributed_checkpoint.with_own_copy(lightning.to_state(self._loader_state.position(self), self))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next batch, of whichever iterator, the one after a saved position.

        The global random state is left unchanged. A state that cannot apply raises `ValueError`, here or in `iter()`.
        """
        if service.is_available():
            self._loader_state.checkpoint = lightning.load(state_dict, self)
            restore_between_epochs(self, self._loader_state, self._options)
            if self._iterator is not None:
                self._iterator._loader_to_restart = self  # type: ignore[attr-defined]
        elif state_dict:
            raise RuntimeError(
                f"this loader state cannot be resumed: memsafe does not support torch {torch.__version__}. Upgrade "
                "memsafe, or use the torch that saved it."
            )

    def check_worker_number_rationality(self) -> None:
        """Do nothing, since the plan replaces stock's warning about too many workers."""

    def __iter__(self) -> Any:
        return torch_private.call_uncompiled(SafeDataLoader._start_iterating, self)

    def _start_iterating(self) -> Any:
        lightning.load_what_was_left_out()
        state: LoaderState = self._loader_state
        iterator: Any = self._iterator
        if state.checkpoint and iterator is not None:
            iterator._loader_to_restart = None
            if state.checkpoint_to_apply():
                iterator._shutdown_workers()
                self._iterator = None
            elif state.checkpoint.finished:
                state.checkpoint = iterator._checkpoint = None
            else:
                return iterator  # It has been resumed, and has not given a batch yet.
        return super().__iter__()

    def __copy__(self) -> "SafeDataLoader[_T_co]":
        """Return a copy that shares no measurements, position or workers, since it may be given other settings."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _loader_state=LoaderState(), _iterator=None)
        twin._loader_state.reporter.plan = self.plan
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """Return the settings and any loaded state as plain values. Workers and statistics are left out."""
        fields: dict[str, Any] = {**vars(self), "_iterator": None}
        loaded = self._loader_state.checkpoint
        fields["_loader_state"] = {
            "plan": dataclasses.astuple(self.plan),
            "loaded": loaded and checkpoint.to_state(loaded),
        }
        if isinstance(self.num_workers, AutoWorkers):
            fields["num_workers"], fields["_loader_state"]["is_auto"] = int(self.num_workers), True
        return fields

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        if type(stored := fields.get("_loader_state")) is dict:  # A subclass's own `__getstate__` may have omitted it.
            self._loader_state = LoaderState(checkpoint=stored["loaded"] and checkpoint.from_state(stored["loaded"]))
            self._loader_state.reporter.plan = Plan(*stored["plan"])
            if stored.get("is_auto"):
                vars(self)["num_workers"] = AutoWorkers(self.num_workers)

    def __repr__(self) -> str:
        settings = []
        for name, planned in self.plan._settings().items():
            asked = getattr(self, name)
            asked = "'auto'" if isinstance(asked, AutoWorkers) else asked
            settings.append(f"{name}={asked}" + f" (planned {planned})" * (planned != asked))
        return (
            f"{type(self).__name__}({type(self.dataset).__name__}, batch_size={self.batch_size}, {', '.join(settings)})"
        )

    def _get_iterator(self) -> Any:
        if lightning.is_imported():
            self._loader_state.make_prefetch = functools.partial(lightning.LightningPrefetch.of, weakref.ref(self))
        return self._loader_state.first_iterator(
            self, functools.partial(service.make_iterator, self, self._loader_state, self._options)
        )

    @functools.cached_property
    def _loader_state(self) -> LoaderState:
        """Return the loader's state.

        It is made on demand, since a subclass may call stock's constructor and not ours.
        """
        return LoaderState()

    @property
    def _options(self) -> Options:
        return rebuild_detection.options_of(self)


def _check_newer_options(options: dict[str, Any]) -> None:
    """Warn about keywords that a newer torch has added to its loader, and reject any others."""
    for name in options:
        if name not in inspect.signature(StockDataLoader.__init__).parameters:
            raise TypeError(f"DataLoader.__init__() got an unexpected keyword argument {name!r}")
        notices.warn(f"`{name}` is newer than this memsafe, which stores it but does not act on it. Upgrade memsafe.")


def _signature_without_var_keywords() -> inspect.Signature:
    """Frameworks rebuild a loader from the attribute of each parameter's name, so each must be a real one."""
    ours, stocks = (inspect.signature(kind.__init__) for kind in (SafeDataLoader, StockDataLoader))
    newer = [each for name, each in stocks.parameters.items() if name not in ours.parameters]
    named = [*ours.parameters.values()][:-1] + [each.replace(kind=each.KEYWORD_ONLY) for each in newer]
    return ours.replace(parameters=named)


SafeDataLoader.__init__.__signature__ = _signature_without_var_keywords()  # type: ignore[attr-defined]
SafeDataLoader.__module__ = "memsafe"  # Pickles name the public path.
setattr(SafeDataLoader, rebuild_detection.LIGHTNINGS_ASSIGNMENTS, rebuild_detection.OptionAssignments())
DataLoader = SafeDataLoader
