"""The iterator of a loader with workers. It draws indices on stock's schedule, and hands the batches to the loop."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader

from memsafe._checkpoint import lane_resume, resume
from memsafe._core.commands import LoadInCaller
from memsafe._lanes.index_history import IndexHistory
from memsafe._lanes.jobs import Job
from memsafe._lanes.streams.rebuild import StartEpochAgain
from memsafe._lanes.substitutes import NoSubstituteError
from memsafe._loader import auto_history
from memsafe._loader.grouping import Grouper
from memsafe._loader.iterator import draw_base_seed
from memsafe._loader.placement import INTERRUPTED_GRACE_SECONDS, PlacingIterator
from memsafe._runtime.caller import CallerLane
from memsafe._runtime.driver import Delivery, Pool
from memsafe._sampling import indices
from memsafe._sampling.epoch import Epoch
from memsafe._sampling.schedule import Draw, Lane, Schedule

_CHECKING_BATCHES = 8


class IteratorWithWorkers(PlacingIterator):
    """Takes its batches from a pool of workers, or from a lane in the caller.

    Only the schedule records how far the epoch has got. So the pool or the caller's lane can be closed at any point,
    and the pending batches given to a new one.
    """

    _unfinished: Schedule | None = None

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
            self._close_pool(INTERRUPTED_GRACE_SECONDS)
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
            self._reporter.warn_once("substitute", "restarting the workers, to look further for a substitute.")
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

    def _next_index(self) -> Any:
        assert self._epoch.schedule
        return next(self._epoch.schedule.indices)
