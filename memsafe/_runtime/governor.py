"""Keeps a pool's plan in step with what its workers cost and what the machine has free.

It reads and decides; the pool acts. A plan that would cost a worker its process is only a proposal until the pool
has let its workers come to rest and calls `accept`.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from memsafe._base.text import KIB, MIB, count
from memsafe._core.estimate import NOTHING, YOUNG_BATCHES, UsageEstimate, counted, larger
from memsafe._core.ledger import Account, ledger
from memsafe._core.model import Decision, Room
from memsafe._core.planner import Shape, largest, pinned_bytes
from memsafe._executors.processes import Worker
from memsafe._runtime.reporter import Reporter
from memsafe._runtime.terms import Terms
from memsafe._system import Limit, ProcessUsage, memory_limits, process_usage
from memsafe._system.processes import rough_own_usage
from memsafe._transport.messages import Foretaste

# An allowance must rise by this much to count, or noise in the readings would keep changing the plan.
_WIDENING_MARGIN = 1.1
_BATCH_TOLERANCE = 1.1
# What a worker that has shown nothing yet is assumed to be about to take.
_UNKNOWN_WORKER_BYTES = 256 * MIB
_PATIENCE_SECONDS = 5.0


class Governor:
    def __init__(self, terms: Terms, estimate: UsageEstimate, reporter: Reporter, give_way: Callable[[], None]) -> None:
        self.terms, self.estimate, self._reporter = terms, estimate, reporter
        self.decision = terms.first_decision(estimate)
        self.processes = terms.request.num_workers
        """How many processes the accepted plan has."""
        self.account = Account(estimate, give_way)
        self._new_worker = terms.new_worker()
        self._rooms: list[Room] = []
        self._foretaste: Foretaste | None = None
        self._leeway_bytes = self.batch_ceiling_bytes = 0
        self._trial_running = 1
        self._running_cap: int | None = None
        self._batches_since_setback = 0
        self._grown_before_short_bytes: int | None = None
        ledger.accounts.append(self.account)

    def close(self) -> None:
        if self.account in ledger.accounts:
            ledger.accounts.remove(self.account)

    @property
    def running(self) -> int:
        return self.decision.plan.num_workers if self.estimate.measured else self._trial_running

    @property
    def depth(self) -> int:
        return self.decision.depth if self.estimate.measured else self._trial_running

    @property
    def needs_rest(self) -> bool:
        """Whether the workers must come to rest, so that a drastic step is taken on true figures or not at all."""
        decision = self.decision
        return (
            self.estimate.measured and self.processes > 0 and (decision.processes < self.processes or not decision.fits)
        )

    @property
    def doubts_growth(self) -> bool:
        """Whether the plan would break if each second batch left as much behind as the first did."""
        estimate = self.estimate
        is_open = estimate.awaits_second_batch and estimate.measured
        return is_open and self.decision.slack_bytes < self.running * estimate.worker.private_bytes

    @property
    def tree_rooms(self) -> list[Room]:
        """Those that the workers' own memory counts against."""
        return [room for room in self._rooms if not (room.limit and room.limit.per_process)]

    @property
    def grown_while_short_bytes(self) -> int:
        """Since the plan stopped fitting. This shows a leak however slow, and not a cache that had filled by then."""
        before_bytes = self._grown_before_short_bytes
        return 0 if before_bytes is None else self._all_grown_bytes() - before_bytes

    def review(self, workers: Sequence[Worker], slab_bytes: int) -> None:
        terms, estimate = self.terms, self.estimate
        running = sum(bool(worker.orders) for worker in workers)
        self.take_stock(workers, slab_bytes)
        at_work_bytes = running * (estimate.working_bytes + estimate.batch_bytes)
        self._reporter.peak_bytes = max(
            self._reporter.peak_bytes, self.account.held.private_bytes + running * estimate.working_bytes
        )
        before = {room.limit.name: room.allowance_bytes for room in self._rooms if room.limit}
        self._rooms = []
        for limit in memory_limits():
            # Running workers may or may not be holding their working memory just now.
            least_bytes = ledger.allowance_bytes(self.account, limit, terms.ranks)
            most_bytes = ledger.allowance_bytes(self.account, limit, terms.ranks, at_work_bytes)
            allowance_bytes = min(before.get(limit.name, least_bytes), most_bytes)
            if least_bytes > allowance_bytes * _WIDENING_MARGIN or self.needs_rest:
                allowance_bytes = max(allowance_bytes, least_bytes)
            self._rooms.append(self._room(allowance_bytes, limit, workers))
        if terms.budget_bytes:
            self._rooms.append(self._room(ledger.budget_bytes(self.account, terms.budget_bytes), None, workers))
        self.decision = self._capped(terms.decide(estimate, self._rooms, self.processes))
        if (estimate.measured or terms.auto) and not self.needs_rest:
            self.accept()
        self._set_ceilings()

    def take_stock(self, workers: Sequence[Worker], slab_bytes: int) -> None:
        batches_bytes = slab_bytes + (pinned_bytes(self.estimate.batch_bytes) if self.decision.plan.pin_memory else 0)
        usages = [self.usage(worker) for worker in workers]
        self.account.held = ProcessUsage(*(batches_bytes + sum(counted(u, c) for u in usages) for c in (False, True)))
        self.account.mapped_bytes = slab_bytes

    def accept(self) -> None:
        decision, request, reporter = self.decision, self.terms.request, self._reporter
        plan = decision.plan
        self.processes = decision.processes
        if decision.fits or self._grown_before_short_bytes is None:
            self._grown_before_short_bytes = None if decision.fits else self._all_grown_bytes()
        self.account.planned = self._need(
            Shape(decision.processes, plan.num_workers, decision.depth, plan.pin_memory, decision.frugal)
        )
        running = min(request.num_workers, max(self.terms.cpus, self.estimate.width))
        self.account.wanted = self._need(
            Shape(request.num_workers, running, running * (request.prefetch_factor or 1), frugal=False)
        )
        if not reporter.adopt(plan, decision.processes) or not decision.warning or self.terms.auto:
            return
        footprint = decision.tightest.footprint
        growing = footprint.grown_bytes > decision.processes * footprint.batch_bytes + footprint.worker_bytes
        # A lower plan on the way to a restart is not worth a warning of its own.
        if decision.processes == request.num_workers and not (growing and request.may_restart):
            reporter.warn_of_lower_plan(decision.warning)

    def retarget(self, workers: int, prefetch_factor: int) -> bool:
        """Ask for another number of workers, or for as many of them as can all run. True if that is a change."""
        terms = self.terms

        def asking(number: int) -> Terms:
            return replace(terms, request=replace(terms.request, num_workers=number, prefetch_factor=prefetch_factor))

        if workers > 1 and terms.request.num_workers != workers:
            fitting = largest(workers, lambda n: asking(n).decide(self.estimate, self._rooms, n).plan.num_workers == n)
            workers = max(1, fitting, min(workers, terms.request.num_workers))
        self.terms = asking(workers)
        if self.terms.request == terms.request:
            return False
        self.processes = workers
        return True

    def go_idle(self) -> None:
        self.account.planned = self.account.wanted = NOTHING

    def is_overdrawn(self) -> bool:
        return any(ledger.is_overdrawn(limit, self.terms.ranks) for limit in memory_limits() if not limit.per_process)

    def usage(self, worker: Worker) -> ProcessUsage:
        if worker.report and (worker.report.batches or not worker.batches):
            return worker.report.usage
        if worker.batches or worker.report:
            return self.estimate.worker
        return self._new_worker if self.terms.forks or worker.ready else NOTHING

    def grown_bytes(self, worker: Worker, commit: bool = False) -> int:
        return max(0, counted(self.usage(worker), commit) - counted(self.estimate.worker, commit))

    def ceiling_bytes(self, worker: Worker) -> int:
        """The size past which a worker must measure itself. Zero asks for a measurement, and for a foretaste."""
        resting_bytes = worker.report.usage.private_bytes if worker.report else 0
        return self._leeway_bytes and self._leeway_bytes + max(resting_bytes, self.estimate.worker.private_bytes)

    def _set_ceilings(self) -> None:
        estimate, decision = self.estimate, self.decision
        # A small part of the slack, since each worker is offered it again before the others have said what they took.
        share_bytes = decision.slack_bytes // (4 * max(1, self.processes))
        if not estimate.knows_growth:  # The second batch may leave as much behind as the first.
            share_bytes = max(0, share_bytes - estimate.worker.private_bytes)
        # The growth that the plan allows for is kept for the batch after the last one that stayed below.
        leeway_bytes = 1 + share_bytes + (0 if decision.frugal else estimate.working_bytes)
        self._leeway_bytes = leeway_bytes if estimate.measured or self._foretaste else 0
        batch_bytes = self._foretaste.batch_bytes if self._foretaste and not estimate.measured else estimate.batch_bytes
        self.batch_ceiling_bytes = int(batch_bytes * _BATCH_TOLERANCE) + 64 * KIB

    def startable(self) -> int:
        """How many processes to start ahead of need."""
        size = self._new_worker
        if not self.terms.forks and not self.estimate.started:
            size = larger(size, rough_own_usage())  # It will run the main module too, and whatever that loads.
        fitting = min(room.allowance_bytes // max(1, counted(size, room.counts_commit)) for room in self.tree_rooms)
        return max(1, min(fitting, self.processes))

    def note_start(self, usage: ProcessUsage) -> None:
        self._new_worker = self.estimate.started = usage
        if not self.estimate.measured:
            self.estimate.worker = usage

    def note_foretaste(self, foretaste: Foretaste) -> None:
        """It is only a guess, so it widens the start only if every worker could cost twice as much."""
        estimate, lanes = self.estimate, self.terms.request.num_workers
        if not estimate.measured and self._spare_bytes() >= lanes * 2 * (
            foretaste.working_bytes + foretaste.batch_bytes
        ):
            estimate.note_timing(foretaste.seconds, foretaste.waited_seconds, self.terms.cpus)
            self._foretaste = foretaste
            self._trial_running = max(self._trial_running, min(lanes, max(self.terms.cpus, estimate.width)))

    def note_waiting(self, running: Sequence[Worker], seconds: float) -> None:
        """Every running worker is blocked, perhaps on one that is not running. Admit more, if memory allows."""
        wanted = min(2 * len(running), self.terms.request.num_workers)
        self.estimate.width = max(self.estimate.width, wanted)
        self._running_cap = self._running_cap and max(self._running_cap, wanted)
        if not self.estimate.measured:
            usage = process_usage(running[0].pid) or NOTHING
            each_bytes = max(1, usage.private_bytes - self.estimate.worker.private_bytes)
            each_bytes += _UNKNOWN_WORKER_BYTES if seconds < _PATIENCE_SECONDS else 0
            self._trial_running = max(self._trial_running, min(wanted, self._spare_bytes() // each_bytes))

    def note_setback(self) -> None:
        self._running_cap = self._trial_running = max(1, self.running // 2)
        self._batches_since_setback = 0

    def note_batch(self, worker: Worker) -> None:
        if worker.whole_batches > 1:
            self.estimate.awaits_second_batch = False
        if self._running_cap:
            self._batches_since_setback += 1
            if self._batches_since_setback >= 2 * self.terms.request.num_workers:
                self._batches_since_setback = 0
                self._running_cap = 2 * self._running_cap if self._running_cap < self.processes else None

    def _room(self, allowance_bytes: int, limit: Limit | None, workers: Sequence[Worker]) -> Room:
        commit = bool(limit and limit.counts_commit)
        grown_bytes = sum(self.grown_bytes(worker, commit) for worker in workers) if self.estimate.measured else 0
        young = len(workers) < self.terms.request.num_workers or any(each.batches < YOUNG_BATCHES for each in workers)
        return Room(allowance_bytes, self.estimate.footprint(limit, grown_bytes, young), limit)

    def _all_grown_bytes(self) -> int:
        return max(room.footprint.grown_bytes for room in self._rooms)

    def _spare_bytes(self) -> int:
        lanes = self.terms.request.num_workers
        return min(room.allowance_bytes - lanes * room.footprint.worker_bytes for room in self.tree_rooms)

    def _need(self, shape: Shape) -> ProcessUsage:
        return ProcessUsage(*(shape.need_bytes(self.estimate.counted_footprint(commit)) for commit in (False, True)))

    def _capped(self, decision: Decision) -> Decision:
        cap, plan = self._running_cap, decision.plan
        if not cap or cap >= plan.num_workers:
            return decision
        reason = f"running {count(cap, 'worker')} at once for now: a worker died or could not allocate"
        depth = decision.depth * cap // plan.num_workers
        return replace(decision, depth=depth, plan=replace(plan, num_workers=cap, reasons=(reason, *plan.reasons)))
