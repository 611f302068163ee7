"""With workers: draws the indices on stock's schedule, and has a pool make the batches."""

import weakref
from typing import Any

from torch.utils.data import DataLoader

from memsafe._checkpoint.checkpoint import length_of
from memsafe._core import wording
from memsafe._core.model import PoolConfig
from memsafe._core.tuner import Tuner
from memsafe._inspection.stale_attributes import Fingerprint
from memsafe._lanes.jobs import EpochFacts, Job
from memsafe._lanes.spec import WorkerSpec
from memsafe._lanes.substitutes import NoSubstituteError
from memsafe._loader import resume
from memsafe._loader.config import device_of, for_gather, window_batches
from memsafe._loader.iterators import BaseIterator, draw_base_seed
from memsafe._loader.options import Options
from memsafe._loader.state import LoaderState
from memsafe._runtime.auto_pool import AutoPool
from memsafe._runtime.direct import DirectStages
from memsafe._runtime.driver import Delivery, Pool
from memsafe._runtime.gathering import GatheringPool
from memsafe._runtime.stages import Stages
from memsafe._sampling import indices
from memsafe._sampling.epoch import Epoch, SamplerSnapshot
from memsafe._sampling.schedule import Draw, Lane, Schedule
from memsafe._torch import torch_private

# Persistent workers are taken to serve this many epochs, when their start is weighed against what they save.
_PERSISTENT_EPOCHS = 3
_INTERRUPTED_GRACE_SECONDS = 0.2


class PooledIterator(BaseIterator):
    """The schedule alone says where the epoch is. A pool that fails or is interrupted is closed, and the next call
    gives what is pending to a new one."""

    _pool: Pool | GatheringPool | None = None

    def __init__(self, loader: DataLoader[Any], state: LoaderState, options: Options, config: PoolConfig) -> None:
        self._window = window_batches(loader, config)
        super().__init__(loader, state, options, self._window)
        self._config, self._options = config, options
        self._context, self._device = loader.multiprocessing_context, device_of(loader)
        self._facts = EpochFacts(0, 0, None, self._iterable, loader.batch_sampler is not None)
        self._fingerprint: Fingerprint | None = None
        self._is_shut_down = False
        self._broken_by = ""
        if config.by_position and state.tuner is None:
            # These ask for something that only a worker can honour.
            needs_worker = loader.worker_init_fn or loader.timeout or options._replace(memory_budget=None) != Options()
            may_inline = not needs_worker and (config.forks or not config.budget_bytes)
            state.tuner = Tuner(config.cpus, config.forks, may_inline)
        self._reset(loader, first_iter=True)

    def _start_epoch(self, loader: DataLoader[Any], first_iter: bool) -> Epoch:
        saved, config = self._checkpoint if first_iter else None, self._config
        self._is_shut_down, self._broken_by = False, ""
        lanes = [Lane(number) for number in range(1 if config.by_position else config.lanes)]
        base_seed, round_number = None, 0
        if not first_iter:
            lanes, base_seed, round_number = self._finish_epoch(), self._epoch.base_seed, self._epoch.round + 1
            self._warn_if_stale()
        elif saved and saved.finished:
            resume.between_epochs(loader, saved, lanes if saved.continues_pool else None)
            base_seed, round_number = (saved.base_seed, saved.round + 1) if saved.continues_pool else (None, 0)
        schedule = Schedule([lane.for_next_epoch() for lane in lanes], self._window, config.in_order)
        if saved and not saved.finished:
            epoch = resume.pooled(loader, saved, self._reporter, schedule, self._iterate_indices)
            self._open_epoch(loader, schedule, epoch.base_seed, epoch.datapipe_seed)
        else:
            epoch = self._draw_epoch(loader, schedule, None if config.by_position else base_seed)
            epoch.round = round_number
        schedule.fill()
        epoch.first_index = schedule.first_index if epoch.first_index is None else epoch.first_index
        self._add_pending(epoch)
        return epoch

    def _draw_epoch(self, loader: DataLoader[Any], schedule: Schedule, base_seed: int | None) -> Epoch:
        """With a `base_seed`, persistent workers go on from the last epoch."""
        is_new = base_seed is None
        if base_seed is None:
            datapipe_seed = self._draw_datapipe_seed(loader)
            indices.iterate(self._index_sampler)  # Stock does this twice, and a sampler may notice.
            base_seed = draw_base_seed(loader)
            self._open_epoch(loader, schedule, base_seed, datapipe_seed)  # Stock's workers copy the dataset here.
        start = SamplerSnapshot.capture(loader)
        schedule.indices = self._iterate_indices()
        later_datapipe_seed = self._draw_datapipe_seed(loader)
        if not is_new:
            self._open_epoch(loader, schedule, base_seed, datapipe_seed := later_datapipe_seed)
        return Epoch(base_seed, start, datapipe_seed, schedule)

    def _open_epoch(
        self, loader: DataLoader[Any], schedule: Schedule, base_seed: int, datapipe_seed: int | None
    ) -> None:
        config = self._config
        self._facts = self._facts._replace(
            number=self._facts.number + 1, base_seed=base_seed, datapipe_seed=datapipe_seed
        )
        self._batches_to_come = length_of(self._index_sampler) if config.by_position else None
        if self._batches_to_come and config.request.persistent_workers:
            self._batches_to_come *= _PERSISTENT_EPOCHS
        if self._pool is None:
            self._spec = WorkerSpec.of(loader, base_seed, config.forks)
            self._spec.fetch_concurrency = self._options.fetch_concurrency if self._options.reads_ahead else None
            if config.request.persistent_workers and not (self._gather or torch_private.is_datapipe(loader.dataset)):
                self._fingerprint = Fingerprint(loader.dataset)
        pool = self._start_pool(schedule)
        # Any other sampler might change the dataset before the first batch is asked for.
        if not indices.is_stock(self._index_sampler):
            pool.offer_template()

    def _start_pool(self, schedule: Schedule) -> Pool | GatheringPool:
        state, config = self._state, self._config
        if self._pool is None:
            if self._gather:
                is_plain = not (config.request.pin_memory or self._device)
                stages = DirectStages(for_gather(config), state.estimate, self._reporter, self._device)
                self._pool = GatheringPool(self._gather, self._spec, None if is_plain else stages)
            else:
                self._pool = (AutoPool if config.by_position else Pool)(
                    spec=self._spec,
                    context=self._context,
                    config=config,
                    estimate=state.estimate,
                    tuner=state.tuner if config.by_position else None,
                    reporter=self._reporter,
                    stages=Stages(self._reporter, config.accelerator, self._device),
                    buffers=self._buffers,
                )
            self._finalizer = weakref.finalize(self, self._pool.close)
        ended = [lane.id for lane in schedule.lanes if lane.ended]
        self._pool.start_epoch([lane.delivered for lane in schedule.lanes], ended, self._batches_to_come)
        return self._pool

    def _add_pending(self, epoch: Epoch) -> None:
        assert self._pool and epoch.schedule
        self._pool.add([self._job(epoch, draw) for draw in epoch.schedule.pending.values()])

    def _job(self, epoch: Epoch, draw: Draw) -> Job:
        position, lane, index = draw
        substitution = self._replacer.substitution(epoch, position, index) if self._replacer else None
        audit = self._state.audit
        # Only a lane's first batches are compared, and by position there are no lanes.
        is_early = position < 2 * self._config.lanes and not self._config.by_position
        return Job(position, lane, index, self._facts, substitution, is_early and audit.wants(audit.epoch_number, lane))

    def _finish_epoch(self) -> list[Lane]:
        """Make and discard what was drawn, as stock's persistent workers do. It moves their random state."""
        assert self._epoch.schedule
        schedule = self._epoch.schedule.committed()
        if pool := self._pool:
            pool.abandon_epoch()
            while pool.has_batches:
                delivery = pool.take()
                schedule.hand_over(delivery.job.position, delivery.state_after, delivery.result is not None)
                pool.confirm(None, sampler_ended=False)
        return schedule.lanes

    def _next_data(self) -> tuple[Any, Exception | None]:  # type: ignore[override]
        epoch, schedule = self._epoch, self._epoch.schedule
        assert schedule
        if schedule.uncommitted:  # Ctrl-C came at the last moment.
            self._break_off(schedule, "KeyboardInterrupt()", _INTERRUPTED_GRACE_SECONDS)
        while schedule.pending and not self._is_shut_down:
            if self._broken_by and not self._config.may_replace:
                raise RuntimeError(f"this epoch cannot go on after {self._broken_by}. {wording.EXACT}")
            try:
                delivery = self._take(epoch, schedule)
            except BaseException as error:
                is_error = isinstance(error, Exception)
                if not (is_error and self._pool and self._pool.survives(error)):
                    self._break_off(schedule, repr(error), 0 if is_error else _INTERRUPTED_GRACE_SECONDS)
                raise
            failure = self._hand_over(epoch, schedule, delivery)
            if delivery.result is not None:
                return delivery.batch, failure
            schedule.uncommitted = None
        if not self._config.request.persistent_workers:
            self._shutdown_workers()
        raise StopIteration

    def _take(self, epoch: Epoch, schedule: Schedule) -> Delivery:
        if self._pool is None:
            self._start_pool(schedule)
            self._add_pending(epoch)
        assert self._pool
        delivery = self._pool.take()
        replacer = self._replacer if type(delivery.error) is NoSubstituteError else None
        if replacer and replacer.look_further(delivery.job.position):
            self._break_off(schedule, "", 0)
            return self._take(epoch, schedule)
        if self._iterable:
            resume.report(delivery.state_after, self._reporter)
        if self._reporter.pending_warnings:
            self._reporter.flush_warnings()
        return delivery

    def _hand_over(self, epoch: Epoch, schedule: Schedule, delivery: Delivery) -> Exception | None:
        job, result, error, draw = delivery.job, delivery.result, delivery.error, None
        assert self._pool
        try:
            if job.audit and (result is None or result.audit_sample):
                audit = self._state.audit
                for topic, text in audit.record(audit.epoch_number, job.lane, result.audit_sample if result else None):
                    self._reporter.warn_once(topic, text)
            if result and result.bad_samples and self._replacer:
                error = self._replacer.record(result.bad_samples) or error
            if schedule.hand_over(job.position, delivery.state_after, result is not None):
                try:
                    draw = schedule.draw()
                except Exception as sampler_error:  # As in stock, it costs the loop this batch.
                    error = sampler_error
            self._pool.confirm(draw and self._job(epoch, draw), schedule.exhausted)
        except BaseException as interruption:
            self._break_off(schedule, repr(interruption), _INTERRUPTED_GRACE_SECONDS)
            raise
        return error

    def _break_off(self, schedule: Schedule, cause: str, grace_seconds: float) -> None:
        schedule.roll_back()
        self._broken_by = cause
        self._close_pool(grace_seconds)

    def _warn_if_stale(self) -> None:
        is_in_use = self._fingerprint and self._reporter.plan.num_workers
        if is_in_use and self._fingerprint and (path := self._fingerprint.changed_path(self._dataset)):
            self._fingerprint = None
            self._reporter.warn_once(
                "stale",
                f"`{path}` has changed, but the persistent workers still have the value from when they started. The "
                "batches are as in stock. To fix it, keep that value in shared memory, such as a "
                "`multiprocessing.Value`, or set persistent_workers=False.",
            )

    def _shutdown_workers(self) -> None:
        self._is_shut_down = True
        self._close_pool()

    def _close_pool(self, *grace_seconds: float) -> None:
        pool, self._pool = self._pool, None
        if pool:
            self._finalizer.detach()
            pool.close(*grace_seconds)
