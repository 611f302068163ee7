"""Deals with what workers send back, and with their deaths."""

from typing import Any

from memsafe._core.estimate import Report
from memsafe._executors.processes import Crew, Worker
from memsafe._runtime import failures
from memsafe._runtime.dispatch import Dispatcher
from memsafe._runtime.governor import Governor
from memsafe._runtime.reporter import Reporter
from memsafe._transport import messages
from memsafe._transport.packing import Packed
from memsafe._transport.slabs import Slabs
from memsafe._worker.main_guard import MissingGuardError


class Intake:
    """What cannot be recovered from is raised."""

    def __init__(
        self, crew: Crew, slabs: Slabs, governor: Governor, dispatcher: Dispatcher, reporter: Reporter
    ) -> None:
        self._crew, self._slabs, self._governor = crew, slabs, governor
        self._dispatcher, self._reporter = dispatcher, reporter
        self._failed_starts = 0
        self.stalls: dict[Worker, str] = {}
        self.has_news = False
        """Whether the plan should be reviewed before the next order."""

    def handle(self, worker: Worker, message: Any) -> None:
        match message:
            case messages.Reply():
                self._reply(worker, message)
                return
            case messages.Ready():
                self._ready(worker, message.report)
                return
            case messages.Foretaste():
                self._governor.note_foretaste(message)
            case messages.Measured():
                worker.measuring = False
                self._note_report(worker, message.report)
            case messages.OpenedFiles():
                self._dispatcher.note_open_files()
            case messages.Stalled():
                self.stalls[worker] = (
                    f"DataLoader worker (pid {worker.pid}) has spent {message.seconds:.1f} s on one batch, here:\n"
                    f"{message.stack}"
                )
            case messages.CannotLoad():
                self._cannot_load(worker, message)
            case None:
                self._lost(worker)
        self.has_news = True

    def _ready(self, worker: Worker, report: Report | None) -> None:
        worker.ready, worker.report, worker.recipe_segment = True, report, None
        self._failed_starts = 0
        self._dispatcher.note_ready(worker)
        if report:
            self._dispatcher.starting_more = self._dispatcher.starting_more or not self._governor.estimate.started
            self._governor.note_start(report.usage)
            self.has_news = True

    def _reply(self, worker: Worker, reply: messages.Reply) -> None:
        governor, estimate, slabs = self._governor, self._governor.estimate, self._slabs
        task, lent_name = worker.orders[0]
        if reply.out_of_memory and governor.terms.request.may_restart:
            task.setbacks += 1
            if task.setbacks < failures.max_attempts(None):
                self._dispatcher.retire(worker)
                self._replace(f"a DataLoader worker (pid {worker.pid}) could not allocate memory")
                return
        for slab_ref in reply.new_slabs:
            try:
                worker.slab_names.add(slabs.adopt(worker.channel.attach(slab_ref)).name)
            except FileNotFoundError:  # On Windows it goes with a worker that has died.
                self._lost(worker)
                return
        worker.orders.popleft()
        worker.batches += 1
        lane = task.lane
        self._dispatcher.in_flight[lane] -= 1
        self.stalls.pop(worker, None)

        packed = task.batch = reply.packed and Packed._make(reply.packed)
        if lent_name and not (packed and lent_name in packed.used_bytes):
            slabs.take_back(lent_name)
        if packed:
            worker.whole_batches += 1
            slabs.note_filled(packed.used_bytes)
            self.has_news |= estimate.note_batch(packed.size_bytes, packed.slab_bytes)
            if reply.timing:
                self._dispatcher.note_timing(worker, *reply.timing)
                if governor.running < governor.terms.request.num_workers or not reply.timing[1]:
                    self.has_news |= estimate.note_timing(*reply.timing, governor.terms.cpus)
        if reply.error:
            task.error = failures.unwrap_error(reply.error, failures.memory_advice() if reply.out_of_memory else "")
        if reply.state_changes:
            lane.made = lane.made.updated(reply.state_changes)
        task.state_after = lane.made
        task.done = True
        task.ran_dry = lane.ran_dry = reply.ran_dry or lane.ran_dry
        if reply.evidence or reply.ran_dry:
            audit = self._reporter.audit
            for warning in audit.record(audit.epoch_number, lane.id or worker.number, reply.evidence):
                self._reporter.warn_once(*warning)
        if reply.report:
            self._note_report(worker, reply.report)
        if reply.halted:
            worker.halts += 1
            self._dispatcher.recall(worker, worker.lane and lane)
            worker.has_state = True
        governor.note_batch(worker)

    def _note_report(self, worker: Worker, report: Report) -> None:
        self._governor.estimate.note_report(report, worker.report)
        worker.report, worker.untrimmed = report, bool(worker.orders)
        self.has_news = True

    def _cannot_load(self, worker: Worker, message: messages.CannotLoad) -> None:
        self._dispatcher.retire(worker, 0)
        if message.out_of_memory:
            self._dispatcher.cannot_start(f"it ran out of memory while loading the dataset. {failures.memory_state()}")
        elif worker.by_value:
            raise failures.unwrap_error(message.error)
        else:
            self._crew.shipper.by_value = self._dispatcher.starting_more = True

    def _lost(self, worker: Worker) -> None:
        task = worker.orders[0][0] if worker.orders else None
        exit_code = self._dispatcher.retire(worker)
        what = failures.death(worker.pid, exit_code)
        self.stalls.pop(worker, None)
        if worker.note:
            raise MissingGuardError(worker.note)
        if not worker.ready:
            self._lost_at_start(what, exit_code)
        elif not self._governor.terms.request.may_restart:
            raise RuntimeError(f"{what}. {failures.likely_cause(exit_code)} {failures.KEPT_WORKERS}")
        else:
            if task:
                task.setbacks += 1
                if task.setbacks >= failures.max_attempts(exit_code):
                    raise RuntimeError(
                        f"{what}, and {task.setbacks} workers in a row have now died on the batch with indices "
                        f"{failures.show_indices(task.index)}. {failures.likely_cause(exit_code)}"
                    )
            self._replace(what)

    def _lost_at_start(self, what: str, exit_code: int | None) -> None:
        self._failed_starts += 1
        if failures.was_killed(exit_code) and self._failed_starts < failures.max_attempts(exit_code):
            return  # Its lane gets a new process when it needs one.
        others_started = any(worker.ready for worker in self._crew.workers)
        if not (others_started or failures.was_killed(exit_code) or not self._governor.decision.fits):
            raise RuntimeError(
                f"{what} before it could load anything; its own error is above. A spawned worker imports the main "
                'module again, so code that iterates over a loader must be under `if __name__ == "__main__":`.'
            )
        self._dispatcher.cannot_start(f"{what} while starting. {failures.memory_state()}")

    def _replace(self, what: str) -> None:
        self._governor.note_setback()
        self._reporter.restarts += 1
        self._reporter.note(f"{what}, and is being replaced")
        self._reporter.warn_of_new_process(f"{what}. A new one will redo its batches.")
        self.has_news = True
