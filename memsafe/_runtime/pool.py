"""A pool of workers, from the loop's side: it gives the schedule's batches in order, whatever happens to the workers.

One lock covers the pool. The loop's thread holds it while it asks for a batch, and the keeper takes it in between.
Times are `perf_counter`'s: on Windows before Python 3.13, `monotonic` moves in steps longer than many a batch.
"""

import os
import threading
import time
from dataclasses import replace
from typing import Any

from memsafe._core.estimate import UsageEstimate
from memsafe._core.tuner import Tuner
from memsafe._executors.processes import GRACE_SECONDS, Crew, stall_seconds
from memsafe._parity.schedule import Schedule, Task
from memsafe._parity.spec import WorkerSpec
from memsafe._runtime import failures
from memsafe._runtime.auto import AutoDispatcher
from memsafe._runtime.dispatch import Dispatcher
from memsafe._runtime.governor import Governor
from memsafe._runtime.intake import Intake
from memsafe._runtime.keeper import Keeper
from memsafe._runtime.outlet import Outlet
from memsafe._runtime.pinning import Pinner
from memsafe._runtime.reporter import Reporter
from memsafe._runtime.rounds import REVIEW_SECONDS, Rounds
from memsafe._runtime.terms import Terms
from memsafe._transport.messages import Reply
from memsafe._transport.packing import Packed
from memsafe._transport.slabs import Slabs

_LISTEN_SECONDS = 0.02
_QUICKEST_TENDING_SECONDS = 0.001
_KEEPER_PATIENCE_SECONDS = 2 * GRACE_SECONDS


class Pool:
    def __init__(
        self,
        spec: WorkerSpec,
        context: Any,
        timeout: float,
        terms: Terms,
        estimate: UsageEstimate,
        reporter: Reporter,
        tuner: Tuner | None,
    ) -> None:
        self._timeout_seconds, self._reporter, self._pid = timeout, reporter, os.getpid()
        self._crew, self._slabs = Crew(spec, context, stall_seconds(timeout)), Slabs()
        self._governor = Governor(terms, estimate, reporter, self._give_way)
        parts = spec, self._crew, self._slabs, self._governor, reporter
        self._dispatcher = AutoDispatcher(*parts, tuner) if tuner else Dispatcher(*parts)
        self._intake = Intake(self._crew, self._slabs, self._governor, self._dispatcher, reporter)
        self._rounds = Rounds(self._crew, self._governor, self._dispatcher, self._intake)
        self._pinner = Pinner(reporter)
        self._outlet = Outlet(self._slabs, self._pinner)
        self._lock = threading.RLock()
        self._keeper: Keeper | None = None
        self._failure: BaseException | None = None
        self._closed = self._idle = self._broken_off = self._timed_out = False
        self._asked_at = self._handed_over_at = 0.0

    def finish_epoch(self) -> None:
        """Make and discard what was pulled, as stock's persistent workers do. It moves their random state."""
        with self._lock:
            schedule = self._dispatcher.schedule
            self._dispatcher.drop_unsent()
            while schedule.pending and not self._broken_off:
                task = self._await_batch()
                self._outlet.open(task, pins=False)
                schedule.hand_over(task, refill=False)
            if self._broken_off:
                self._stop_work(0)
                self._failure, self._broken_off = None, False

    def start_epoch(self, schedule: Schedule, datapipe_seed: int | None) -> None:
        with self._lock:
            self._idle, self._handed_over_at = False, 0.0
            self._dispatcher.start_epoch(schedule, datapipe_seed)
            if self._governor.terms.accelerator:
                self._pinner.follow_device()

    def fill(self) -> None:
        with self._lock:
            self._dispatcher.schedule.fill()
            self._advance()

    def next_task(self) -> Task | None:
        with self._lock:
            schedule = self._dispatcher.schedule
            if task := self._made_here():
                schedule.hand_over(task)
                self._asked_at = self._handed_over_at = time.perf_counter()
                return task
            if self._handed_over_at and schedule.pending:
                now = time.perf_counter()
                self._dispatcher.note_step(now - self._handed_over_at, now)
            while schedule.pending:
                task = self._await_batch()
                self._hand_over(task)
                if not task.ran_dry:
                    self._handed_over_at = time.perf_counter()
                    return task
            return None

    def close(self) -> None:
        if os.getpid() != self._pid:  # A forked child is letting go of its copy.
            return
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._governor.close()
            try:
                self._stop_work(0 if self._timed_out else GRACE_SECONDS)
            finally:
                self._stop_threads()

    def _made_here(self) -> Task | None:
        """The next batch, if it was made in this process and there is nothing else to see to."""
        pending = self._dispatcher.schedule.pending
        if self._crew.workers or self._pins or len(pending) < 2:
            return None
        task = pending[0]
        return task if task.done and type(task.batch) is not Packed and not task.ran_dry else None

    def _await_batch(self) -> Task:
        schedule = self._dispatcher.schedule
        asked_at = self._asked_at = time.perf_counter()
        try:
            while (task := schedule.next_done()) is None:
                if self._failure:
                    raise self._failure
                self._dispatcher.dispatch(by_caller=True, loop_waits=True)
                if task := schedule.next_done():
                    break
                now = self._listen(0 if self._dispatcher.starting_more else _LISTEN_SECONDS)
                if self._timeout_seconds and now - max(asked_at, self._rounds.replied_at) > self._timeout_seconds:
                    break
                if self._reporter.pending_warnings:
                    self._speak_while_waiting()
        except _Spoken as spoken:
            raise spoken.args[0] from None
        except BaseException as error:
            self._break_off(error)
            raise
        self._timed_out = task is None
        if task is None:
            stalls = "".join(f"\n{stall}" for stall in self._intake.stalls.values())
            raise RuntimeError(f"DataLoader timed out after {self._timeout_seconds} seconds{stalls}")
        return task

    def _hand_over(self, task: Task) -> None:
        schedule, lane = self._dispatcher.schedule, task.lane
        before = lane.delivered, lane.delivered_batches, lane.ended
        try:
            self._outlet.open(task, self._pins)
            self._reporter.flush_warnings()
            schedule.hand_over(task)
            self._broken_off = False
            # A worker that was not forked may own CUDA memory that the loop is still using.
            is_ending = task.ran_dry or (schedule.exhausted and self._crew.forks)
            if is_ending and not self._governor.terms.request.persistent_workers:
                self._dispatcher.dismiss(lane)
            self._advance()
        except Exception:  # The sampler's own, or a warning that the user has made an error.
            raise
        except BaseException as interruption:
            lane.delivered, lane.delivered_batches, lane.ended = before
            schedule.take_back(task)
            self._break_off(interruption)
            raise

    def _speak_while_waiting(self) -> None:
        try:
            self._reporter.flush_warnings()
        except Warning as warning:  # The user has made warnings errors, which is no reason to stop the workers.
            raise _Spoken(warning) from None

    def _advance(self) -> None:
        """Send out what may go now. An error waits until the loop has had the batches that are ready."""
        if self._failure:
            return
        try:
            dispatcher = self._dispatcher
            self._rounds.make(time.perf_counter())
            dispatcher.dispatch(by_caller=True)
            if dispatcher.has_room or self._pins:
                self._listen(0)
                dispatcher.dispatch(by_caller=True)
            if not dispatcher.schedule.pending:
                self._go_idle()
            self._keeper = self._keeper or Keeper(self._tend)
        except Exception as error:
            self._failure = error

    def _listen(self, timeout_seconds: float) -> float:
        replied = False
        for worker, message in self._crew.listen(timeout_seconds):
            replied = replied or type(message) is Reply
            self._intake.handle(worker, message)
        now = time.perf_counter()
        if replied:
            self._rounds.note_reply(now)
        if self._intake.stalls and not self._timeout_seconds:
            self._reporter.warn_once("stall", f"{self._intake.stalls.popitem()[1]}Set `timeout` to make this an error.")
        if self._pinner.refusal and self._governor.terms.accelerator:
            self._governor.terms = self._governor.terms.without_pinning(self._pinner.refusal)
            self._intake.has_news = True
        self._rounds.make(now)
        if self._pins:
            self._outlet.pin_ahead(self._dispatcher.schedule)
        return now

    def _tend(self) -> float:
        loop_is_quick = time.perf_counter() - self._asked_at < _QUICKEST_TENDING_SECONDS
        if loop_is_quick or not self._lock.acquire(blocking=False):
            return _LISTEN_SECONDS
        try:
            if self._closed or self._failure:
                return REVIEW_SECONDS
            if self._idle:
                if self._governor.is_overdrawn():
                    self._give_way()
                return REVIEW_SECONDS
            before = self._rounds.replied_at
            now = self._listen(0)
            self._dispatcher.dispatch(by_caller=False)
            if not self._dispatcher.in_flight.total() or not (self._dispatcher.has_room or self._pins):
                return REVIEW_SECONDS
            # A worker that finishes must be given its next task, or have its batch pinned.
            pause_seconds = max(self._governor.estimate.batch_seconds, now - before) / 8
            return min(_LISTEN_SECONDS, max(_QUICKEST_TENDING_SECONDS, pause_seconds))
        except Exception as error:
            self._failure = error
            return REVIEW_SECONDS
        finally:
            self._lock.release()

    @property
    def _pins(self) -> bool:
        return self._governor.decision.plan.pin_memory

    def _go_idle(self) -> None:
        governor = self._governor
        self._idle = True
        governor.go_idle()
        if governor.terms.request.persistent_workers and not governor.decision.plan.persistent_workers:
            self._stop_work(GRACE_SECONDS)
        governor.take_stock(self._crew.workers, self._slabs.held_bytes)

    def _give_way(self) -> None:
        """Another pool, or the rest of the machine, needs the room."""
        # An idle pool's lock is its keeper's, which may be freeing the room already. A busy pool's is its loop's.
        if not self._lock.acquire(timeout=_KEEPER_PATIENCE_SECONDS if self._idle else 0):
            return
        try:
            governor, held_bytes = self._governor, self._slabs.held_bytes
            self._slabs.shed(0)
            self._dispatcher.announce_closed_slabs()
            if not self._idle:
                self._dispatcher.review()
            elif self._slabs.held_bytes == held_bytes and self._crew.workers and governor.terms.request.may_restart:
                self._stop_work(GRACE_SECONDS)
                if governor.terms.request.persistent_workers:
                    what = f"stopping idle persistent workers until the next epoch. {failures.memory_state()}"
                    self._reporter.restarts += 1
                    self._reporter.adopt(replace(self._reporter.plan, persistent_workers=False, reasons=(what,)), 0)
                    self._reporter.warn_of_new_process(f"{what}.")
            governor.take_stock(self._crew.workers, self._slabs.held_bytes)
        finally:
            self._lock.release()

    def _break_off(self, error: BaseException) -> None:
        """After Ctrl-C or a failure, nothing is left running, and map-style data can still go on where it was."""
        self._broken_off = True
        self._stop_threads()
        self._stop_work(0 if isinstance(error, Exception) else 0.2)
        self._governor.go_idle()
        self._governor.take_stock([], 0)
        self._failure = None
        if not self._governor.terms.request.may_restart:
            self._failure = RuntimeError(f"this epoch cannot go on after {error!r}. {failures.KEPT_WORKERS}")

    def _stop_threads(self) -> None:
        keeper, self._keeper = self._keeper, None
        self._pinner.close()
        if keeper:
            keeper.stop()

    def _stop_work(self, grace_seconds: float) -> None:
        try:
            self._crew.stop_all(grace_seconds)
        finally:
            self._dispatcher.forget_workers()
            self._dispatcher.schedule.rewind()
            self._intake.stalls.clear()
            self._slabs.close()


class _Spoken(Exception):
    """Carries a warning that was raised as an error past the handling of failures."""
