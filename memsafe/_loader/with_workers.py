"""The iterator of a loader with workers. It draws indices on stock's schedule, and chooses where batches are made."""

import functools
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from memsafe._checkpoint import lane_resume, resume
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
from memsafe._lanes.jobs import EpochInfo, Job
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.streams.rebuild import StartEpochAgain
from memsafe._lanes.substitutes import NoSubstituteError
from memsafe._loader import auto_history
from memsafe._loader.config import device_of, read_config, window_batches
from memsafe._loader.grouping import Grouper
from memsafe._loader.iterator import BaseIterator, draw_base_seed
from memsafe._loader.settings import Settings
from memsafe._loader.state import LoaderState
from memsafe._loader.view import LoaderView
from memsafe._runtime.caller import CallerLane, has_threads_that_may_draw
from memsafe._runtime.caller_runner import CallerRunner
from memsafe._runtime.caller_stages import CallerStages
from memsafe._runtime.driver import Delivery, Pool
from memsafe._runtime.machine import this_machine
from memsafe._runtime.stages import Stages
from memsafe._sampling import indices
from memsafe._sampling.epoch import Epoch
from memsafe._sampling.schedule import Draw, Lane, Schedule
from memsafe._system import blas
from memsafe._system.signals import DeferredHandlers
from memsafe._torch import torch_private

# `"auto"` assumes that persistent workers serve this many epochs when it weighs their start-up cost against the gain.
_PERSISTENT_EPOCHS = 3
_CHECKING_BATCHES, _GROUPS_IN_WINDOW = 8, 8
_INTERRUPTED_GRACE_SECONDS, _FAILED_GRACE_SECONDS = 0.2, 1.0
_PLAN_OF_AUTO = Plan(0, None, False, False, (wording.auto_choice(0),))
_PLAN_WITH_NO_WORKER = Plan(0, None, False, False, ("no worker can start",))


class IteratorWithWorkers(BaseIterator):
    """Takes its batches either from a pool of workers or from a lane in the caller, never from both at once.

    Only the schedule records how far the epoch has got. So the pool or the caller's lane can be closed at any point,
    and the pending batches given to a new one.
    """

    _pool: Pool | None = None
    _caller: CallerLane | None = None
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
        self._unfinished: Schedule | None = None
        self._shutdown = self._has_shown_workers = False
        self._broken_by = ""
        self._overrides = loader.overrides if isinstance(loader, LoaderView) else {}
        if config.by_position and state.tuner is None:
            # Only a worker can honour these settings.
            needs_worker = loader.worker_init_fn or loader.timeout or options.needs_worker
            state.tuner = Tuner(config.cpus, config.forks, False if needs_worker else self._is_gathered or None)
            # Stock collation gives each batch of a group memory of its own.
            if config.in_order and not options.needs_worker and not loader.timeout and is_stacked(loader):
                state.tuner.most_group_batches = self._window // _GROUPS_IN_WINDOW
        self._tuner = state.tuner if config.by_position else None
        self._reset(loader, first_iter=True)

    def _reset(self, loader: Any, first_iter: bool = False) -> None:
        """Start an epoch. With persistent workers, stock's `__iter__` passes the bare loader, so wrap it again."""
        if self._overrides and not isinstance(loader, LoaderView):
            loader = LoaderView(loader, self._overrides)
        super()._reset(loader, first_iter)

    def _start_epoch(self, loader: DataLoader[Any], first_iter: bool) -> Epoch:
        saved, config = self._checkpoint if first_iter else None, self._config
        self._shutdown, self._undelivered = False, None
        self._warn_of_new_workers()
        self._broken_by = ""
        lanes = [Lane(number) for number in range(1 if config.by_position else config.lanes)]
        base_seed, round_number = None, 0
        if not first_iter:
            lanes, base_seed, round_number = self._finish_epoch(), self._epoch.base_seed, self._epoch.round + 1
            self._warn_if_stale()
        elif saved and saved.finished:
            resume.between_epochs(loader, saved, lanes if saved.continues_pool else None)
            base_seed, round_number = (saved.base_seed, saved.round + 1) if saved.continues_pool else (None, 0)
        schedule = Schedule([lane.for_next_epoch() for lane in lanes], self._window, config.in_order)
        # With `in_order=False`, timing decides which lane gets a batch.
        can_be_replayed = config.in_order and not (self._iterable or self._is_gathered)
        self._history = IndexHistory(len(lanes)) if can_be_replayed else None
        if saved and not saved.finished:
            self._iterate_indices.history = self._history
            epoch = resume.with_workers(loader, saved, self._reporter, schedule, self._iterate_indices)
            self._open_epoch(loader, schedule, epoch.base_seed, epoch.datapipe_seed)
        else:
            epoch = self._draw_epoch(loader, schedule, None if config.by_position else base_seed)
            epoch.round = round_number
        schedule.fill()
        epoch.first_index = schedule.first_index if epoch.first_index is None else epoch.first_index
        self._unfinished = None
        if self._pool:
            with self._using_pool():
                self._add_pending(self._pool, epoch, schedule)
        return epoch

    def _draw_epoch(self, loader: DataLoader[Any], schedule: Schedule, base_seed: int | None) -> Epoch:
        """Start a new epoch, drawing its seeds in stock's order. Persistent workers pass their existing `base_seed`."""
        is_new = base_seed is None
        if base_seed is None:
            datapipe_seed = self._draw_datapipe_seed(loader)
            # Stock calls `iter(sampler)` twice, and a sampler may depend on that.
            indices.iterate(self._index_sampler, self._state.record_dataset_length)
            base_seed = draw_base_seed(loader)
            self._open_epoch(loader, schedule, base_seed, datapipe_seed)  # Stock's workers copy the dataset here.
        start = self._settings.samplers.snapshot(loader)
        schedule.indices = self._iterate_indices()
        later_datapipe_seed = self._draw_datapipe_seed(loader)
        if not is_new:
            self._open_epoch(loader, schedule, base_seed, datapipe_seed := later_datapipe_seed)
        return Epoch(base_seed, start, datapipe_seed, schedule)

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

    def _add_pending(self, pool: Pool, epoch: Epoch, schedule: Schedule) -> None:
        tuner, self._grouper = self._tuner, Grouper()
        # The worker that checks the dataset for "auto" may be gone after a few batches, and then needs no template.
        self._template_due_at = _CHECKING_BATCHES if tuner and tuner.needs_caller_check else None
        pool.add(self._unsent_jobs(epoch, schedule, is_urgent=True), offers_template=self._template_due_at is None)

    def _unsent_jobs(self, epoch: Epoch, schedule: Schedule, *, is_urgent: bool) -> list[Job]:
        size, job_of = self._tuner.group_batches if self._tuner else 1, functools.partial(self._job, epoch)
        return self._grouper.jobs(schedule, job_of, size, is_urgent=is_urgent or schedule.exhausted)

    def _pending_jobs(self, epoch: Epoch, schedule: Schedule) -> Iterator[Job]:
        return (self._job(epoch, draw) for draw in schedule.pending.values())

    def _job(self, epoch: Epoch, draw: Draw) -> Job:
        position, lane, index = draw
        substitution = self._replacer.substitution(epoch, position, index) if self._replacer else None
        if self._history and not self._config.by_position:
            self._history.record_at(position, index)
        audit = self._state.audit
        # The audit compares only each lane's first batches, and position-seeded batches have no lanes to compare.
        is_early = position < 2 * self._config.lanes and not self._config.by_position
        job = Job(
            position, lane, index, self._epoch_info, substitution, is_early and audit.wants(audit.epoch_number, lane)
        )
        if position or self._state.history_test.depends_on_history is not None or not self._tuner or self._is_gathered:
            return job
        return job._replace(batches_to_check=self._state.history_test.batches_to_check(self._batches_to_come))

    def _finish_epoch(self) -> list[Lane]:
        """Make and discard the last epoch's pending batches, as stock's persistent workers do.

        This advances their state.
        """
        assert self._epoch.schedule
        schedule = self._unfinished = self._unfinished or self._epoch.schedule.committed()
        self._grouper.made.clear()
        with self._using_pool():
            if self._pool:
                self._pool.abandon_epoch()
            while self._pool and self._pool.has_batches:
                answer = self._pool.take(self._while_waiting)
                if isinstance(answer, LoadInCaller):
                    self._move_to_caller(answer)
                else:
                    schedule.hand_over(answer.job.position, answer.state_after, answer.result is not None)
                    self._pool.confirm(None, sampler_ended=False)
        while self._caller and not self._tuner and schedule.pending:  # Under "auto" there is no state to advance.
            delivery = self._caller.take(self._pending_jobs(self._epoch, schedule), schedule.lanes)
            assert delivery
            schedule.hand_over(delivery.job.position, delivery.state_after, True)
            self._caller.confirm()
        return schedule.lanes

    def _next_batch(self) -> tuple[Any, Exception | None]:
        epoch, schedule = self._epoch, self._epoch.schedule
        assert schedule
        if self._undelivered:  # An exception interrupted the last call just before it could return this batch.
            return self._undelivered
        while schedule.pending and not self._shutdown:
            if self._caller:
                self._take_from_caller(epoch, schedule, self._caller)
            elif self._grouper.made:
                self._take_from_group(schedule)
            else:
                with self._using_pool():
                    self._take_from_pool(epoch, schedule)
            if self._undelivered:
                return self._undelivered
        if not self._persistent_workers:
            self._shutdown_workers()
        raise StopIteration

    def _take_from_caller(self, epoch: Epoch, schedule: Schedule, caller: CallerLane) -> None:
        try:
            delivery = (
                caller.made[0] if caller.made else caller.take(self._pending_jobs(epoch, schedule), schedule.lanes)
            )
            if delivery is None:
                self._close_caller()
            elif not (delivery.error and self._retries_with_later_indices(delivery)):
                caller.confirm()
                self._hand_over(schedule, delivery)
        except BaseException:
            schedule.roll_back()
            self._undelivered = None
            self._close_caller()
            raise

    def _take_from_group(self, schedule: Schedule) -> None:
        try:
            self._hand_over(schedule, self._grouper.made.popleft())
        except BaseException:
            schedule.roll_back()
            self._undelivered = None
            self._close_pool(_INTERRUPTED_GRACE_SECONDS)
            raise

    def _take_from_pool(self, epoch: Epoch, schedule: Schedule) -> None:
        if self._pool is None:
            self._note_new_workers()
            self._add_pending(self._start_pool(schedule), epoch, schedule)
        assert self._pool
        if self._grouper.sent_until < schedule.pulled:
            self._pool.extend(self._unsent_jobs(epoch, schedule, is_urgent=not self._pool.has_batches))
        if self._template_due_at is not None and epoch.batches >= self._template_due_at:
            self._template_due_at = None
            self._pool.offer_template()
        try:
            answer = self._pool.take(self._while_waiting)
        except RuntimeError:
            if self._pool.is_usable or not self._stop_grouping():
                raise
            return
        if isinstance(answer, LoadInCaller):
            self._move_to_caller(answer)
        elif answer.job.batches > 1:
            if not (answer.error and self._stop_grouping()):
                self._grouper.split(answer)
                self._pool.confirm(None, schedule.exhausted and self._grouper.sent_until == schedule.pulled)
        elif not (self._retries_with_later_indices(answer) or self._starts_again(answer, epoch, schedule)):
            if self._iterable:
                lane_resume.report(answer.state_after, self._reporter)
            self._while_waiting()
            if self._pool is None:  # A signal handler has shut the workers down.
                return
            self._is_handing_over = True
            draw = self._hand_over(schedule, answer)
            is_sent = draw and draw.position == self._grouper.sent_until
            job = (
                self._job(epoch, draw)
                if draw and is_sent and not (self._tuner and self._tuner.group_batches > 1)
                else None
            )
            self._grouper.sent_until += job is not None
            self._pool.confirm(job, schedule.exhausted and self._grouper.sent_until == schedule.pulled)
            self._is_handing_over = False

    def _stop_grouping(self) -> bool:
        """After an error in a group, have its batches made one by one, so that it comes in its place and names them."""
        if not (self._tuner and self._grouper.has_grouped):
            return False
        self._tuner.most_group_batches = 1
        self._close_pool()
        return True

    def _move_to_caller(self, command: LoadInCaller) -> None:
        self._close_pool()
        self._open_caller(None if command.for_whole_epoch else self._tuner)

    def _starts_again(self, delivery: Delivery, epoch: Epoch, schedule: Schedule) -> bool:
        """If this answer means that new workers must make the pending batches, arrange that and return True."""
        if type(delivery.error) is StartEpochAgain:
            self._close_pool()
            lane_resume.warn_of_new_start(delivery.error, self._reporter)
            schedule.start_again()
            epoch.batches = 0
            return True
        test, check = self._state.history_test, delivery.result and delivery.result.history_check
        if not check:
            return False
        digest, differs, has_spoiled_worker = check
        if delivery.job.batches_to_check:
            test.record(digest, differs)
        if not has_spoiled_worker:
            return False
        self._close_pool()
        if test.depends_on_history:
            self._config, self._tuner = auto_history.with_one_worker(self._config), None
            self._spec = replace(self._spec, by_position=False, lanes=1, is_late_copy=False)
            self._reporter.warn_once("one worker", auto_history.WARNING)
        return True

    def _retries_with_later_indices(self, delivery: Delivery) -> bool:
        """If a batch found no substitute, arrange to make it again with later indices as candidates, and return True.

        This closes the pool or the caller's lane, so all pending batches are made again.
        """
        replacer = self._replacer if type(delivery.error) is NoSubstituteError else None
        if not (replacer and replacer.add_later_indices(delivery.job.position)):
            return False
        self._close_pool()
        self._close_caller()
        if not self._tuner:
            self._reporter.warn_once("new process", "restarting the workers, to look further for a substitute.")
        return True

    def _hand_over(self, schedule: Schedule, delivery: Delivery) -> Draw | None:
        """Mark a batch as delivered, and return the indices that are drawn to replace it, if any."""
        job, result, error, draw = delivery.job, delivery.result, delivery.error, None
        if job.audit and (result is None or result.audit_sample):
            audit = self._state.audit
            for topic, text in audit.record(audit.epoch_number, job.lane, result.audit_sample if result else None):
                self._reporter.warn_once(topic, text)
        if result and self._replacer:
            error = self._replacer.record(None if error else job.index, result.bad_samples) or error
        if schedule.hand_over(job.position, delivery.state_after, result is not None):
            try:
                draw = schedule.draw() if self._has_stock_sampler else self._handlers.undeferred(schedule.draw)
            except Exception as sampler_error:  # As in stock, the sampler's error replaces this batch.
                error = sampler_error
        if result is None:
            schedule.uncommitted = None
        else:
            self._undelivered = delivery.batch, error
        return draw

    def _while_waiting(self) -> None:
        """Show warnings and run deferred signal handlers.

        Either may raise, which is safe here: the pool is consistent.
        """
        if self._reporter.pending_warnings:
            self._reporter.flush_warnings()
        self._handlers.run_pending()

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
        self._close_pool(_FAILED_GRACE_SECONDS if isinstance(error, Exception) else _INTERRUPTED_GRACE_SECONDS)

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

    def _next_index(self) -> Any:
        assert self._epoch.schedule
        return next(self._epoch.schedule.indices)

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

    def __init__(self, iterator: IteratorWithWorkers) -> None:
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
