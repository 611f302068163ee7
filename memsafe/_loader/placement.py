"""Chooses where a loader with workers makes its batches, and opens and closes the pool or the lane in the caller."""

import functools
import weakref
from typing import Any

from torch.utils.data import DataLoader

from memsafe._checkpoint.checkpoint import length_of
from memsafe._core import wording
from memsafe._core.commands import LoadInCaller
from memsafe._core.model import Plan, PoolConfig
from memsafe._core.state import GRACE_SECONDS
from memsafe._core.tuner import Tuner
from memsafe._executors.base import Executor
from memsafe._executors.local.executor import LocalExecutor
from memsafe._inspection.stale_attributes import AttributeRecord
from memsafe._lanes.gather import is_stacked
from memsafe._lanes.index_history import IndexHistory
from memsafe._lanes.jobs import EpochInfo
from memsafe._lanes.spec import WorkerSpec
from memsafe._loader import auto_history
from memsafe._loader.config import device_of, read_config, window_batches
from memsafe._loader.grouping import Grouper
from memsafe._loader.iterator import BaseIterator
from memsafe._loader.settings import Settings
from memsafe._loader.state import LoaderState
from memsafe._loader.view import LoaderView
from memsafe._runtime.caller import CallerLane, has_threads_that_may_draw
from memsafe._runtime.caller_runner import CallerRunner
from memsafe._runtime.caller_stages import CallerStages
from memsafe._runtime.driver import Pool
from memsafe._runtime.machine import this_machine
from memsafe._runtime.stages import Stages
from memsafe._sampling import indices
from memsafe._sampling.schedule import Lane, Schedule
from memsafe._system import blas
from memsafe._system.signals import DeferredHandlers
from memsafe._torch import torch_private

# `"auto"` assumes that persistent workers serve this many epochs when it weighs their start-up cost against the gain.
_PERSISTENT_EPOCHS = 3
_GROUPS_IN_WINDOW = 8
INTERRUPTED_GRACE_SECONDS, _FAILED_GRACE_SECONDS = 0.2, 1.0
_PLAN_OF_AUTO = Plan(0, None, False, False, (wording.auto_choice(0),))
_PLAN_WITH_NO_WORKER = Plan(0, None, False, False, ("no worker can start",))


class PlacingIterator(BaseIterator):
    """Has either a pool of workers or a lane in the caller, never both at once. A subclass takes batches from them."""

    _pool: Pool | None = None
    _caller: CallerLane | None = None
    _history: IndexHistory | None = None
    _grouper = Grouper()
    _is_handing_over = False

    def __init__(
        self,
        loader: DataLoader[Any],
        state: LoaderState,
        settings: Settings,
        config: PoolConfig,
        *,
        is_config_old: bool = False,
    ) -> None:
        """`is_config_old` says that `config` is from an earlier epoch, and must be read again before a pool starts."""
        options, self._old_config_of = settings.options, loader if is_config_old else None
        self._window = window_batches(loader, config)
        if config.by_position and state.checkpoint and any(lane.state.random for lane in state.checkpoint.lanes):
            state.history_test.depends_on_history = True
        if config.by_position and state.history_test.depends_on_history:
            config = auto_history.with_one_worker(config)
        super().__init__(loader, state, settings, self._window)
        self._config = config
        self._context, self._device = loader.multiprocessing_context, device_of(loader)
        self._epoch_info = EpochInfo(0, 0, None, self._iterable, loader.batch_sampler is not None)
        self._attributes: AttributeRecord | None = None
        self._has_stock_sampler = settings.has_stock_sampler
        self._shutdown = self._has_shown_workers = False
        self._broken_by = ""
        if config.by_position and state.tuner is None:
            # Only a worker can honour these settings.
            needs_worker = loader.worker_init_fn or loader.timeout or options.needs_worker
            state.tuner = Tuner(config.cpus, config.forks, False if needs_worker else self._is_gathered or None)
            # Stock collation gives each batch of a group memory of its own.
            if config.in_order and not options.needs_worker and not loader.timeout and is_stacked(loader):
                state.tuner.most_group_batches = self._window // _GROUPS_IN_WINDOW
        self._tuner = state.tuner if config.by_position else None
        self._overrides = loader.overrides if isinstance(loader, LoaderView) else {}
        self._reset(loader, first_iter=True)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Start an epoch. With persistent workers, stock's `__iter__` passes the bare loader, so wrap it again."""
        if self._overrides and not isinstance(loader, LoaderView):
            loader = LoaderView(loader, self._overrides)
        super()._reset(loader, first_iter)

    def _open_epoch(
        self, loader: DataLoader[Any], schedule: Schedule, base_seed: int, datapipe_seed: int | None
    ) -> None:
        config = self._config
        number, _, _, iterable, batched, _ = self._epoch_info
        self._epoch_info = EpochInfo(number + 1, base_seed, datapipe_seed, iterable, batched, self._history)
        self._batches_to_come = self._count_batches() if self._tuner else None
        self._close_caller()
        if self._pool is None:
            kept = self._settings.caller_runner if self._tuner and not self._tuner.workers else None
            self._spec = kept.spec if kept else self._new_spec(loader, schedule.lanes[0], base_seed)
            if config.request.persistent_workers and not torch_private.is_datapipe(loader.dataset):
                self._attributes = AttributeRecord(loader.dataset)
        if tuner := self._tuner:
            tuner.start_epoch()
            if not self._is_gathered and has_threads_that_may_draw():
                tuner.record_other_threads()
            if self._pool is None and (tuner.has_news or tuner.workers):
                tuner.settle_on(tuner.propose(self._batches_to_come, 0))
        if self._pool is None and tuner and not tuner.workers:
            self._open_caller(tuner)
            return
        with self._using_pool():
            pool = self._start_pool(schedule)
            # A custom sampler might change the dataset before the first batch is requested.
            if not self._has_stock_sampler:
                pool.offer_template()

    def _new_spec(self, loader: DataLoader[Any], first_lane: Lane, base_seed: int) -> WorkerSpec:
        config, options = self._config, self._options
        if config.by_position and loader.worker_init_fn:  # A later or resumed pool must start as the first one did.
            base_seed = first_lane.delivered.init_seed or base_seed
            first_lane.delivered = first_lane.delivered._replace(init_seed=base_seed)
        spec = WorkerSpec.of(loader, base_seed, config.forks, options.exact)
        spec.lanes, spec.by_position = config.lanes, config.by_position
        spec.fills_cpus = config.lanes > max(1, config.cpus // 2)
        spec.times_samples = bool(options.sample_timeout)
        if config.by_position and not self._is_gathered:
            blas.libraries()
        spec.fetch_concurrency = options.fetch_concurrency if options.reads_ahead and not self._is_gathered else None
        return spec

    def _count_batches(self) -> int | None:
        """Return how many batches a worker that starts now can expect to make. Only `"auto"` needs this."""
        batches = indices.batch_count(
            self._index_sampler, length_of(self._dataset) if self._has_stock_sampler else None
        )
        return batches and batches * (_PERSISTENT_EPOCHS if self._persistent_workers else 1)

    def _start_pool(self, schedule: Schedule) -> Pool:
        if (loader := self._old_config_of) is not None:
            self._config, self._old_config_of = read_config(loader, self._options, id(self._state), starting=True), None
        config, reporter = self._config, self._reporter
        if self._pool is None:
            self._spec.datapipe_seed = self._epoch_info.datapipe_seed
            self._pool = Pool(
                executor=self._new_executor(),
                machine=this_machine,
                config=config,
                estimate=self._state.estimate,
                tuner=self._tuner,
                reporter=reporter,
                stages=Stages(reporter, config.accelerator, self._device),
            )
            self._finalizer = weakref.finalize(self, self._pool.close)
        ended = [lane.id for lane in schedule.lanes if lane.ended]
        self._pool.start_epoch([lane.delivered for lane in schedule.lanes], ended, self._batches_to_come)
        return self._pool

    def _new_executor(self) -> Executor:
        if self._options.executor != "ray":
            return LocalExecutor(weakref.ref(self._spec), self._context, self._config)
        from memsafe._executors.ray.executor import RayExecutor  # Ray is optional, and slow to import.

        is_first = not self._state.estimate.has_seen_batch
        return RayExecutor(self._spec, self._config, self._options.ray_actor_options or {}, is_first=is_first)

    def _open_caller(self, tuner: Tuner | None) -> None:
        """Start making batches in the caller. No `tuner` means that no worker can start, so it finishes the epoch."""
        config, stages = self._config, None
        if config.request.pin_memory or self._device:
            stages = CallerStages(config, self._state.estimate, self._reporter, self._device)
        else:
            self._reporter.adopt(_PLAN_OF_AUTO if tuner else _PLAN_WITH_NO_WORKER, 0)
        runner = self._settings.caller_runner if tuner else None
        if not (runner and runner.is_current()):
            runner = CallerRunner(self._spec, self._state.buffers, self._reporter.warn_once, is_checked=bool(tuner))
            self._settings.caller_runner = runner if tuner else None
        self._caller = CallerLane(runner, stages, tuner, self._is_gathered, self._batches_to_come, config.budget_bytes)

    def _move_to_caller(self, command: LoadInCaller) -> None:
        self._close_pool()
        self._open_caller(None if command.for_whole_epoch else self._tuner)

    @functools.cached_property
    def _handlers(self) -> DeferredHandlers:
        return DeferredHandlers()

    def _using_pool(self) -> "_PoolGuard":
        return _PoolGuard(self)

    def _close_broken_pool(self, error: BaseException) -> None:
        """Close a pool that `error` has left unusable. The next call to `next()` starts a new one."""
        if self._pass and self._epoch.schedule and self._is_handing_over:
            self._epoch.schedule.roll_back()
        self._broken_by, self._undelivered, self._is_handing_over = repr(error), None, False
        self._close_pool(_FAILED_GRACE_SECONDS if isinstance(error, Exception) else INTERRUPTED_GRACE_SECONDS)

    def _note_new_workers(self) -> None:
        if self._broken_by and not self._config.may_replace:
            raise RuntimeError(f"this epoch cannot go on after {self._broken_by}. {wording.EXACT}")
        self._warn_of_new_workers()

    def _warn_of_new_workers(self) -> None:
        if self._broken_by and not self._tuner:
            text = f"the workers ended with {self._broken_by:.100}, so new ones go on."
            self._reporter.warn_once("new process", text)

    def _warn_if_stale(self) -> None:
        attributes = self._attributes if self._reporter.plan.num_workers else None
        if attributes and (path := attributes.changed_path(self._dataset)):
            self._attributes = None
            self._reporter.warn_once(
                "stale",
                f"`{path}` has changed, but the persistent workers still have the value from when they started. The "
                "batches are as in stock. To fix it, keep that value in shared memory, such as a "
                "`multiprocessing.Value`, or set persistent_workers=False.",
            )

    @property
    def _workers(self) -> list[Any]:
        """Return the worker processes, like stock's attribute. Libraries terminate them before `_shutdown_workers`."""
        self._has_shown_workers = True
        return self._pool.processes() if self._pool else []

    def _shutdown_workers(self) -> None:
        self._shutdown = True
        self._close_pool()
        self._close_caller()
        if self._has_shown_workers:  # A library probably terminated them on purpose.
            self._reporter.withdraw("new process")

    def _close_pool(self, grace_seconds: float = GRACE_SECONDS) -> None:
        pool, self._pool = self._pool, None
        if pool:
            self._grouper = Grouper()
            self._finalizer.detach()
            pool.close(grace_seconds)

    def _close_caller(self) -> None:
        caller, self._caller = self._caller, None
        if caller:
            caller.close()


class _PoolGuard:
    """Defers signal handlers while the pool is in use. After an exception, it closes the pool only if it must."""

    __slots__ = ("_iterator",)

    def __init__(self, iterator: PlacingIterator) -> None:
        self._iterator = iterator

    def __enter__(self) -> None:
        self._iterator._handlers.begin()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        iterator = self._iterator
        try:
            # Python's default Ctrl-C handler is not deferred, so it may raise anywhere. It ends stock's workers too.
            is_ctrl_c = isinstance(error, KeyboardInterrupt) and id(error) != iterator._handlers.raised_id
            if error and iterator._pool and (is_ctrl_c or iterator._is_handing_over or not iterator._pool.is_usable):
                iterator._close_broken_pool(error)
        finally:
            iterator._handlers.end()
