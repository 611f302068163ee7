"""Decides which task goes to which worker, and when, within the governor's plan."""

import multiprocessing
import time
from collections import Counter

from memsafe._base.text import count
from memsafe._core.ledger import ledger
from memsafe._executors.inline import InProcess
from memsafe._executors.processes import GRACE_SECONDS, Crew, Worker
from memsafe._parity.lane_state import LaneState
from memsafe._parity.schedule import Lane, Schedule, Task
from memsafe._parity.spec import WorkerSpec
from memsafe._runtime import failures, refusals, restarts
from memsafe._runtime.governor import Governor
from memsafe._runtime.reporter import Reporter
from memsafe._system.channel import ref
from memsafe._transport import messages
from memsafe._transport.slabs import Slabs

_MAX_QUEUED_ORDERS = 8
_LEAST_HOLD_SECONDS, _HOLD_BATCHES = 1.0, 3


class Dispatcher:
    """Processes are started only `by_caller`: a fork from another thread would catch the loop at any point."""

    def __init__(self, spec: WorkerSpec, crew: Crew, slabs: Slabs, governor: Governor, reporter: Reporter) -> None:
        self._spec, self._crew, self._slabs, self._governor, self._reporter = spec, crew, slabs, governor, reporter
        self.schedule = Schedule(iter(()), [], 0, True)
        self.in_flight: Counter[Lane] = Counter()
        self.process_cap = spec.lanes
        self.starting_more = False
        self._hosts: dict[Lane, Worker] = {}
        self._epoch = 0
        self._held_until = 0.0
        self._datapipe_seed: int | None = None
        self._in_process: InProcess | None = None

    def start_epoch(self, schedule: Schedule, datapipe_seed: int | None) -> None:
        self.schedule, self._datapipe_seed = schedule, datapipe_seed
        self._epoch += 1
        self.process_cap = self._spec.lanes
        self.review()
        self._come_to_rest()
        self._start_ahead()

    @property
    def has_room(self) -> bool:
        """Whether a task waits for nothing but a worker."""
        schedule = self.schedule
        return bool(schedule.unsent) and len(schedule.pending) - len(schedule.unsent) < self._governor.depth

    def review(self) -> None:
        governor, slabs = self._governor, self._slabs
        slabs.shed(governor.depth + 1)
        governor.review(self._crew.workers, slabs.held_bytes)
        self.announce_closed_slabs()

    def announce_closed_slabs(self) -> None:
        if names := self._slabs.closed_names:
            self._slabs.closed_names = []
            for worker in self._crew.workers:
                if known := worker.slab_names.intersection(names):
                    worker.slab_names -= known
                    worker.send(messages.Forget(list(known)))

    def dispatch(self, *, by_caller: bool, loop_waits: bool = False) -> None:
        schedule, governor = self.schedule, self._governor
        if by_caller and self.starting_more:
            self._start_ahead()
        if not schedule.unsent or ((governor.decision.frugal or governor.needs_rest) and not self._come_to_rest()):
            return
        if governor.doubts_growth and self._holds_back_for_second_batch(loop_waits):
            return
        unsent, skipped = schedule.unsent, 0
        blocked: set[Lane] = set()
        while skipped < len(unsent):
            task = unsent[skipped]
            awaited = loop_waits and (task is schedule.pending[0] if schedule.in_order else not self.in_flight.total())
            if task.lane.ran_dry:
                task.done = task.ran_dry = True
            elif not (awaited or self.has_room):
                break
            elif task.lane in blocked or not self._place(task, by_caller, awaited):
                if schedule.in_order:
                    break
                blocked.add(task.lane)
                skipped += 1
                continue
            del unsent[skipped]
            loop_waits = loop_waits and not task.done

    def drop_unsent(self) -> None:
        """Before an unfinished epoch is run to its end. Here every batch moves its lane's state, so none is dropped."""

    def note_step(self, seconds: float, now: float) -> None:
        """This and the next three are for a dispatcher that tunes itself."""

    def note_timing(self, worker: Worker, seconds: float, waited_seconds: float) -> None: ...

    def note_ready(self, worker: Worker) -> None: ...

    def note_open_files(self) -> None: ...

    def recall(self, worker: Worker, lane: Lane | None) -> None:
        """Take back the orders that a worker will not fill. It is left with the state of `lane`."""
        for task, slab_name in worker.orders:
            self.in_flight[task.lane] -= 1
            if slab_name:
                self._slabs.take_back(slab_name)
        self.schedule.send_again([task for task, _ in worker.orders])
        worker.orders.clear()
        if worker.lane is not lane:
            self._assign(worker, lane)

    def retire(self, worker: Worker, grace_seconds: float = GRACE_SECONDS) -> int | None:
        exit_code = self._crew.stop(worker, grace_seconds)
        self.recall(worker, None)  # Only now: until it had gone, it might have written to its slabs.
        return exit_code

    def dismiss(self, lane: Lane) -> None:
        """Let a lane's worker go if the lane has no more to do."""
        if (worker := self._hosts.get(lane)) and not worker.orders and (lane.ended or not lane.undelivered_batches):
            self._assign(worker, None)
            self._crew.dismiss(worker)

    def forget_workers(self) -> None:
        self._hosts.clear()
        self.in_flight.clear()
        self._in_process = None

    def cannot_start(self, why: str, cause: BaseException | None = None) -> None:
        if not self._governor.terms.request.may_restart:
            raise RuntimeError(
                f"cannot start a DataLoader worker: {why}. {failures.KEPT_WORKERS} Use fewer workers, or num_workers=0."
            ) from cause
        self.process_cap = len(self._crew.workers)
        where = count(self.process_cap, "process", "processes") if self.process_cap else "this process"
        message = f"loading in {where} for this epoch, since a worker cannot start: {why}"
        self._reporter.note(message)
        self._reporter.warn_of_new_process(f"{message}.")

    def _holds_back_for_second_batch(self, loop_waits: bool) -> bool:
        """Send one ahead of its turn, while the workers that have made nothing yet still leave it room."""
        schedule, used = self.schedule, [worker for worker in self._crew.workers if worker.whole_batches]
        if any(worker.orders for worker in used):
            return time.monotonic() < self._held_until  # It may be slow, or waiting for the others.
        task = next((task for task in schedule.unsent if any(self._may_make(each, task) for each in used)), None)
        if task and self.has_room and self._place(task, by_caller=False, awaited=False):
            schedule.unsent.remove(task)
            seconds = max(_LEAST_HOLD_SECONDS, _HOLD_BATCHES * self._governor.estimate.batch_seconds)
            self._held_until = time.monotonic() + min(seconds, self._crew.stall_seconds)
            return True
        # Once the loop has taken the first batch, there is room for the second, and its indices have been drawn.
        return bool(used) and not (loop_waits or schedule.exhausted)

    def _may_make(self, worker: Worker, task: Task) -> bool:
        return worker.lane is task.lane and not task.lane.ran_dry

    def _place(self, task: Task, by_caller: bool, awaited: bool) -> bool:
        governor, workers, lane = self._governor, self._crew.workers, task.lane
        worker = self._hosts.get(lane)
        if worker is None and self.in_flight[lane]:
            return False  # Its state is still on the way back.
        if self._has_slot(worker):
            refusals.check(worker, governor, self._slabs.held_bytes)
        if worker is None and len(workers) < min(governor.processes, self.process_cap):
            if not (by_caller and self._has_slot(None)):
                return False
            worker = self._start(lane)
        if worker is None and not workers:
            if awaited:
                self._in_this_process().run([task])
            return awaited
        worker = worker or min(workers, key=lambda each: (len(each.orders), each.lane is not None))
        if not (self._has_slot(worker) and self._may_queue(worker)):
            return False
        if worker.lane is not lane:
            if worker.lane is not None and governor.processes < self._spec.lanes:
                self._reporter.warn_of_new_process(governor.decision.warning)
            self._assign(worker, lane)
            worker.has_state = False
        self._send(worker, task, lane.id, None if worker.has_state else lane.made)
        worker.has_state = True
        return True

    def _has_slot(self, worker: Worker | None) -> bool:
        if worker and worker.orders:
            return True
        workers, running = self._crew.workers, self._governor.running
        return len(workers) - (worker is not None) < running or sum(bool(each.orders) for each in workers) < running

    def _may_queue(self, worker: Worker) -> bool:
        governor = self._governor
        pipelines = governor.estimate.measured and not (governor.decision.frugal or governor.doubts_growth)
        return len(worker.orders) < (_MAX_QUEUED_ORDERS if pipelines else 1)

    def _in_this_process(self) -> InProcess:
        self._in_process = self._in_process or InProcess(self._spec)
        return self._in_process

    def _batch_seed(self, task: Task) -> tuple[int, int] | None:
        return None

    def _send(self, worker: Worker, task: Task, worker_id: int, state: LaneState | None) -> None:
        governor = self._governor
        slab = (
            self._slabs.lend(governor.estimate.slab_bytes, worker.slab_names) if governor.estimate.slab_bytes else None
        )
        slab_name = slab.name if slab else None
        new_slabs = [slab] if slab and slab.name not in worker.slab_names else []
        worker.orders.append((task, slab_name))
        self.in_flight[task.lane] += 1
        order = messages.Order(
            worker_id,
            task.index,
            state,
            self._batch_seed(task),
            self._epoch,
            self._datapipe_seed,
            slab_name,
            ref(new_slabs[0]) if new_slabs else None,
            governor.ceiling_bytes(worker),
            governor.batch_ceiling_bytes,
            worker.halts,
            self._reporter.audit.wants(self._reporter.audit.epoch_number, worker_id),
        )
        worker.send(order, new_slabs)
        if slab_name:
            worker.slab_names.add(slab_name)
        worker.untrimmed = worker.untrimmed or not governor.decision.frugal

    def _assign(self, worker: Worker, lane: Lane | None) -> None:
        if worker.lane is not None:
            del self._hosts[worker.lane]
        worker.lane = lane
        if lane is not None:
            self._hosts[lane] = worker

    def _start_ahead(self) -> None:
        self.starting_more = False
        wanted = self._governor.startable()
        for lane in self.schedule.lanes:
            if len(self._crew.workers) >= min(wanted, self.process_cap):
                break
            if lane not in self._hosts and not lane.ran_dry and not self.in_flight[lane]:
                self._start(lane)

    def _start(self, lane: Lane | None) -> Worker | None:
        if multiprocessing.current_process().daemon:
            self.cannot_start("this is a daemonic process, and those may not have children")
            return None
        try:
            worker = self._crew.start()
        except (OSError, MemoryError) as error:
            self.cannot_start(f"{error}. {failures.memory_state()}", error)
            return None
        self._assign(worker, lane)
        return worker

    def _come_to_rest(self) -> bool:
        """Trim, and take whatever step the plan still calls for once nothing runs. True when orders may go out."""
        governor, workers = self._governor, self._crew.workers
        for worker in workers:
            if worker.untrimmed and not worker.orders and (governor.decision.frugal or governor.needs_rest):
                worker.untrimmed, worker.measuring = False, True
                worker.send(messages.Measure())
        if not governor.needs_rest:
            return True
        if any(worker.orders or worker.measuring for worker in workers):
            return False
        for _ in ("idle slabs", "idle workers"):
            self.review()
            if not governor.needs_rest:
                return True
            ledger.make_room(governor.account)
        self.review()
        governor.accept()
        while leaver := restarts.choose_leaver(workers, governor):
            restarts.announce(leaver, governor, self._reporter)
            self.retire(leaver)
            self.review()
            governor.accept()
        return True
