"""Keeps a pool's plan in step with what its workers cost and what the machine has free.

A plan that would stop a worker is only a proposal until the pool has drained and calls `accept`. To drain is to wait
until no worker is making a batch, so that every figure is current.
"""

import sys
from collections.abc import Collection
from dataclasses import replace

from memsafe._base.text import KIB, MIB, count
from memsafe._core import shares, wording
from memsafe._core.estimate import FORKED_WORKER_BYTES, NOTHING, YOUNG_BATCHES, UsageEstimate, counted, larger, smaller
from memsafe._core.events import EarlyEstimate, Limits
from memsafe._core.model import Allowance, Decision, Footprint, PlannerInput, PoolConfig, Request
from memsafe._core.planner import BATCHES_IN_HAND, NEGLIGIBLE_SHARE_OF_BUDGET, PoolSize, decide, largest, pinned_bytes
from memsafe._core.shares import Reservation
from memsafe._core.workers import STARTING, STOPPING, Worker
from memsafe._system.limits import Limit, ProcessUsage

# An allowance must rise by this much to count, or noise in the readings would keep changing the plan.
_WIDENING_MARGIN = 1.1
_BATCH_TOLERANCE = 1.1
# A worker that has not been measured is assumed to be about to take this much, for this long.
_UNKNOWN_WORKER_BYTES = 256 * MIB
_UNKNOWN_WORKER_SECONDS = 5.0
_TEMPLATE_SHARE_OF_BUDGET = 0.06
# A worker has a socket and `multiprocessing`'s two pipes. A buffer has a mapping and its file. A pool has the
# template's socket and the progress page.
_WORKER_DESCRIPTORS, _BUFFER_DESCRIPTORS, _POOL_DESCRIPTORS = 3, 2, 3


def _descriptors(processes: int, buffers: int) -> int:
    return _POOL_DESCRIPTORS + processes * _WORKER_DESCRIPTORS + buffers * _BUFFER_DESCRIPTORS


def _with_tolerance(batch_bytes: int) -> int:
    return int(batch_bytes * _BATCH_TOLERANCE) + 64 * KIB


class MemoryController:
    def __init__(self, config: PoolConfig, estimate: UsageEstimate, reading: Limits) -> None:
        self.config, self.estimate, self.reading = config, estimate, reading
        self.request = config.request
        """The loader's arguments, changed by the tuner's choice and by what has turned out to be impossible."""
        self.processes = self.request.num_workers
        """How many processes the accepted plan has."""
        self.reservation = Reservation(config.loader_id)
        self.allowances: list[Allowance] = []
        self.running = self.max_in_flight = 0
        """How many workers run and how many batches are in flight. Both stay low until a first batch is measured."""
        self.holds_one_batch = False
        """Whether memory is so short that a batch is started only when the loop asks for it."""
        self.batch_ceiling_bytes = self.spare_bytes_per_worker = 0
        self._reason = ""
        self._new_worker = estimate.started or config.new_worker
        self._early: EarlyEstimate | None = None
        self._margin_bytes = self._share_bytes = 0
        self._trial_running = 1
        self._running_cap: int | None = None
        self._batches_since_failure = 0
        self._grown_before_short_bytes: int | None = None
        if self.request.num_workers:
            estimate.expect(self._new_worker)
        self.must_drain = False
        """Whether the pool must drain, so that it stops a worker or raises only on current figures."""
        self.replan(reading, (), ())

    @property
    def needs_leak_check(self) -> bool:
        """Whether the plan would break if each second batch left as much behind as the first did."""
        estimate = self.estimate
        is_open = estimate.awaits_second_batch and estimate.measured
        return is_open and self.decision.slack_bytes < self.processes * estimate.worker.private_bytes

    @property
    def is_near_refusal(self) -> bool:
        """Whether each batch is checked against what the budget has left, because no worker can be stopped."""
        return bool(self.config.budget_bytes) and not (self.decision.fits or self.request.may_share)

    @property
    def would_gain_from_others(self) -> bool:
        """Whether memory that another pool frees would help. Another loader's does not count against the budget."""
        size = PoolSize(self.processes)
        is_short = any(
            allowance.limit and size.need_bytes(allowance.footprint) > allowance.size_bytes
            for allowance in self.allowances
        )
        return is_short or any(other.owner == self.reservation.owner for other in self.reading.others)

    @property
    def lacks_descriptors(self) -> bool:
        return self._descriptors_left() < _descriptors(1, 1 + BATCHES_IN_HAND)

    @property
    def outsized_buffer_bytes(self) -> int:
        """The memory that one large batch has left in buffers that now carry smaller ones."""
        return max(0, self.reading.buffer_bytes - self.reading.buffers * _with_tolerance(self.estimate.batch_bytes))

    @property
    def has_slack_for_worker(self) -> bool:
        return self.decision.slack_bytes > self.estimate.worker.private_bytes + self._all_grown_bytes()

    @property
    def sample_limit_bytes(self) -> int:
        """The most memory that one sample can take within the budget."""
        return max(1, (self.config.budget_bytes or 0) - self.estimate.worker.private_bytes)

    @property
    def worker_allowances(self) -> list[Allowance]:
        """The allowances that the workers' own memory counts against."""
        return [allowance for allowance in self.allowances if not (allowance.limit and allowance.limit.per_process)]

    @property
    def grown_while_short_bytes(self) -> int:
        """The workers' growth since the plan stopped fitting. It shows a slow leak, but not a cache that was full."""
        before_bytes = self._grown_before_short_bytes
        return 0 if before_bytes is None else self._all_grown_bytes() - before_bytes

    def replan(
        self, reading: Limits, workers: Collection[Worker], busy: Collection[int], early_batches: int = 0
    ) -> None:
        config, estimate, self.reading = self.config, self.estimate, reading
        self._update_usage(workers)
        for worker in workers:
            if worker.id in busy or worker.has_worked_since_report:
                worker.unreported_bytes = max(worker.unreported_bytes, self._share_bytes)
        at_work_bytes = len(busy) * (estimate.working_bytes + estimate.batch_bytes)
        before = {allowance.limit.name: allowance.size_bytes for allowance in self.allowances if allowance.limit}
        self.allowances = []
        for limit in reading.limits:
            # Running workers may or may not be holding their working memory just now.
            terms = self.reservation, reading.others, limit, config.ranks, reading.most_free_bytes.get(limit.name, 0)
            least_bytes, most_bytes = shares.allowance_bytes(*terms), shares.allowance_bytes(*terms, at_work_bytes)
            allowance_bytes = min(before.get(limit.name, least_bytes), most_bytes)
            if least_bytes > allowance_bytes * _WIDENING_MARGIN or self.must_drain:
                allowance_bytes = max(allowance_bytes, least_bytes)
            self.allowances.append(Allowance(allowance_bytes, self._footprint(limit, workers, early_batches), limit))
        if config.budget_bytes:
            allowance_bytes = shares.budget_left_bytes(self.reservation, reading.others, config.budget_bytes)
            self.allowances.append(Allowance(allowance_bytes, self._footprint(None, workers, early_batches)))
        self.decision = self._explained(self._capped(self._decide(self.request, self.processes)))
        is_known = estimate.measured and estimate.has_seen_batch
        self.running = self.decision.plan.num_workers if is_known else self._trial_running
        self.max_in_flight = self.decision.max_in_flight if is_known else self._trial_running
        self.holds_one_batch = self.decision.trims_each_batch and not self.max_in_flight
        self._update_must_drain()
        self._set_ceilings()

    def accept(self) -> None:
        decision, request = self.decision, self.request
        plan, self.processes = decision.plan, decision.processes
        self._update_must_drain()
        if decision.fits or self._grown_before_short_bytes is None:
            self._grown_before_short_bytes = None if decision.fits else self._all_grown_bytes()
        size = PoolSize(
            decision.processes, plan.num_workers, decision.max_in_flight, plan.pin_memory, decision.trims_each_batch
        )
        running = min(request.num_workers, max(self.config.cpus, self.estimate.useful_concurrency))
        wanted = PoolSize(request.num_workers, running, running * (request.prefetch_factor or 1), False, False)
        self.reservation = self.reservation._replace(planned=self._need(size), wanted=self._need(wanted))

    def drop_reservation(self) -> None:
        """Reserve nothing more, because the pool will start no work until its loop comes back."""
        self.reservation = self.reservation._replace(planned=NOTHING, wanted=NOTHING, wanted_descriptors=0)

    def retarget(self, workers: int, prefetch_factor: int) -> bool:
        """Ask for another number of workers, or for as many of them as can run. Return whether that is a change."""
        before = self.request
        if (workers, prefetch_factor) == (before.num_workers, before.prefetch_factor):
            return False

        def asking(number: int) -> Request:
            return replace(before, num_workers=number, prefetch_factor=prefetch_factor)

        if workers > 1 and before.num_workers != workers:
            fitting = largest(workers, lambda number: self._decide(asking(number), number).plan.num_workers == number)
            workers = max(1, fitting, min(workers, before.num_workers))
        self.request = asking(workers)
        if self.request != before:
            self.processes = workers
        return self.request != before

    def stop_pinning(self, reason: str) -> None:
        self.request, self._reason = replace(self.request, pin_memory=False), reason

    def allow_restarts(self, allowed: bool) -> None:
        if allowed != self.request.may_restart:
            self.request = replace(self.request, may_restart=allowed)

    def usage(self, worker: Worker) -> ProcessUsage:
        if worker.report and (worker.report.batches or not worker.replies):
            return worker.report.usage
        if worker.replies or worker.report:
            return self.estimate.worker
        if worker.state is STARTING and not self.config.forks:
            return NOTHING
        return smaller(self._new_worker, self.estimate.worker) if self.estimate.measured else self._new_worker

    def grown_bytes(self, worker: Worker, commit: bool = False) -> int:
        return max(0, counted(self.usage(worker), commit) - counted(self.estimate.worker, commit))

    def ceiling_bytes(self, worker: Worker) -> int:
        resting_bytes = worker.report.usage.private_bytes if worker.report else 0
        return self._margin_bytes and self._margin_bytes + max(resting_bytes, self.estimate.worker.private_bytes)

    def startable(self) -> int:
        """Return how many processes to start before they have a task."""
        size = self._new_worker
        if not self.config.forks and not self.estimate.started:
            # A spawned worker also imports the main module, and whatever that loads.
            size = larger(size, self.config.parent)
        fitting = min(
            allowance.size_bytes // max(1, counted(size, allowance.counts_commit))
            for allowance in self.worker_allowances
        )
        # The first batch may need the whole budget.
        if self.config.budget_bytes and not (self.estimate.measured or self._early):
            fitting = min(
                fitting, 1 + int(NEGLIGIBLE_SHARE_OF_BUDGET * self.config.budget_bytes) // max(1, size.private_bytes)
            )
        return max(1, min(fitting, self.processes, self.decision.processes))

    def has_commit_for(self, size_bytes: int) -> bool:
        """Return whether this much can be committed, on top of one process for each worker."""
        size, allowances = (
            PoolSize(self.processes),
            [allowance for allowance in self.worker_allowances if allowance.counts_commit],
        )
        return all(
            size.need_bytes(allowance.footprint) + size_bytes <= allowance.size_bytes for allowance in allowances
        )

    def record_start(self, usage: ProcessUsage) -> None:
        self._new_worker = usage
        self.estimate.record_start(usage)

    def record_early_estimate(self, early: EarlyEstimate) -> None:
        """Let more workers run before the first batch is done, but only if each could cost twice this guess."""
        estimate, lanes, cpus = self.estimate, self.request.num_workers, self.config.cpus
        if not estimate.measured and self._spare_bytes() >= lanes * 2 * (early.working_bytes + early.batch_bytes):
            estimate.record_timing(early.seconds, early.waited_seconds, cpus)
            self._early = early
            self._trial_running = max(self._trial_running, min(lanes, max(cpus, estimate.useful_concurrency)))

    def record_blocked(self, running: int, private_bytes: int, seconds: float) -> None:
        """Let more workers run if memory allows, because the running ones may be waiting for one that is held back."""
        wanted = min(2 * running, self.request.num_workers)
        self.estimate.widen(wanted)
        self._running_cap = self._running_cap and max(self._running_cap, wanted)
        if not self.estimate.measured:
            each_bytes = max(1, private_bytes - self.estimate.worker.private_bytes)
            each_bytes += _UNKNOWN_WORKER_BYTES if seconds < _UNKNOWN_WORKER_SECONDS else 0
            self._trial_running = max(self._trial_running, min(wanted, self._spare_bytes() // each_bytes))

    def record_worker_failure(self) -> None:
        self._running_cap = self._trial_running = max(1, self.running // 2)
        self._batches_since_failure = 0

    def record_reply(self) -> None:
        if self._running_cap:
            self._batches_since_failure += 1
            if self._batches_since_failure >= 2 * self.request.num_workers:
                self._batches_since_failure = 0
                self._running_cap = 2 * self._running_cap if self._running_cap < self.processes else None

    def _update_must_drain(self) -> None:
        decision = self.decision
        is_short = self.estimate.measured and not decision.fits
        is_fewer = decision.processes < self.processes and (self.estimate.measured or decision.lacks_descriptors)
        self.must_drain = self.processes > 0 and (is_short or is_fewer)

    def _update_usage(self, workers: Collection[Worker]) -> None:
        reading, request = self.reading, self.request
        batches_bytes = reading.buffer_bytes
        if self.allowances and self.decision.plan.pin_memory:
            batches_bytes += pinned_bytes(self.estimate.batch_bytes)
        usages = [reading.template, *map(self.usage, workers)]
        wanted_buffers = min(request.num_workers, self.config.cpus) * (request.prefetch_factor or 0) + BATCHES_IN_HAND
        self.reservation = self.reservation._replace(
            held=ProcessUsage(*(batches_bytes + sum(counted(each, c) for each in usages) for c in (False, True))),
            mapped_bytes=reading.buffer_bytes,
            descriptors=_descriptors(len(workers), reading.buffers),
            wanted_descriptors=_descriptors(request.num_workers, wanted_buffers),
            can_release=bool(workers or reading.buffers),
        )

    def _footprint(self, limit: Limit | None, workers: Collection[Worker], early_batches: int) -> Footprint:
        estimate = self.estimate
        if limit and limit.per_process:  # All that workers add to the caller's own process is their batches.
            return Footprint(batch_bytes=estimate.batch_bytes)
        commit = bool(limit and limit.counts_commit)
        young = len(workers) < self.request.num_workers or any(worker.replies < YOUNG_BATCHES for worker in workers)
        usual = estimate.footprint(commit, young)
        grown_bytes, other_bytes, planned = 0, self._template_bytes(limit) + self.outsized_buffer_bytes, 0
        for worker in workers:
            planned += worker.state is not STOPPING
            if worker.state is STOPPING or planned > self.processes:
                other_bytes += self._peak_bytes(worker, usual, commit, is_busy=worker.left_a_task)
                other_bytes += usual.batch_bytes if worker.left_a_task else 0
            elif estimate.measured:
                grown_bytes += self.grown_bytes(worker, commit)
            # Under a machine's limit, the headroom already shows this growth.
            other_bytes += 0 if limit else worker.unreported_bytes
        return replace(
            usual,
            grown_bytes=grown_bytes,
            other_bytes=other_bytes,
            read_ahead_bytes=usual.batch_bytes if self.config.reads_ahead else 0,
            early_batches=early_batches,
        )

    def _template_bytes(self, limit: Limit | None) -> int:
        """Return the template's size. It is rarely measured, and soon holds the pages that the others have copied."""
        size_bytes = counted(self.reading.template, bool(limit and limit.counts_commit))
        if limit or not (size_bytes and self.config.forks):
            return size_bytes
        share_bytes = int(_TEMPLATE_SHARE_OF_BUDGET * (self.config.budget_bytes or 0))
        return max(size_bytes, min(FORKED_WORKER_BYTES, share_bytes))

    def _peak_bytes(self, worker: Worker, footprint: Footprint, commit: bool, is_busy: bool) -> int:
        """Return the most memory that a worker may come to hold if it is given no further batch."""
        size_bytes = counted(self.usage(worker), commit)
        if is_busy:
            size_bytes = max(size_bytes + footprint.growth_bytes, footprint.worker_bytes)
        elif worker.state is STARTING:
            size_bytes = max(size_bytes, footprint.worker_bytes)
        return size_bytes + (footprint.working_bytes if is_busy or worker.untrimmed else 0)

    def _descriptors_left(self) -> int:
        return shares.descriptors_left(self.reading.others, self.reading.descriptors)

    def _decide(self, request: Request, processes: int) -> Decision:
        config, estimate, left = self.config, self.estimate, self._descriptors_left()
        max_processes = max(1, (left - _descriptors(0, 1 + BATCHES_IN_HAND)) // _WORKER_DESCRIPTORS)
        spare = left - _descriptors(min(max_processes, request.num_workers), BATCHES_IN_HAND)
        max_batches = max(1, min(config.max_batches, spare // _BUFFER_DESCRIPTORS))
        facts = PlannerInput(
            allowances=tuple(self.allowances),
            cpus=config.cpus,
            useful_concurrency=sys.maxsize if config.by_position else max(config.cpus, estimate.useful_concurrency),
            accelerator=config.accelerator,
            ram_bytes=config.ram_bytes,
            max_batches=max_batches if estimate.buffer_bytes else sys.maxsize,
            processes=processes,
            max_processes=max_processes,
        )
        return decide(request, facts)

    def _capped(self, decision: Decision) -> Decision:
        cap, plan = self._running_cap, decision.plan
        if not cap or cap >= plan.num_workers:
            return decision
        reason = f"running {count(cap, 'worker')} at once for now: a worker died or could not allocate"
        lower = replace(plan, num_workers=cap, reasons=(reason, *plan.reasons))
        return replace(decision, max_in_flight=decision.max_in_flight * cap // plan.num_workers, plan=lower)

    def _explained(self, decision: Decision) -> Decision:
        reasons = [self._reason] if self._reason else []
        if self.config.by_position:
            reasons.append(wording.auto_choice(self.request.num_workers))
        plan = decision.plan
        return replace(decision, plan=replace(plan, reasons=(*reasons, *plan.reasons))) if reasons else decision

    def _set_ceilings(self) -> None:
        estimate, decision = self.estimate, self.decision
        # Each worker gets a small part of the slack, since it is offered more before the others report what they took.
        share_bytes = self.spare_bytes_per_worker = decision.slack_bytes // (4 * max(1, self.processes))
        if not estimate.knows_growth:  # The second batch may leave as much behind as the first.
            share_bytes = max(0, share_bytes - estimate.worker.private_bytes)
        self._share_bytes = share_bytes if estimate.measured else 0
        estimate.record_unreported(self._share_bytes)
        # The growth that the plan allows for is kept back, for the batch that first passes the ceiling.
        margin_bytes = 1 + share_bytes + (0 if decision.trims_each_batch else estimate.epoch_working_bytes)
        self._margin_bytes = margin_bytes if estimate.measured or self._early else 0
        batch_bytes = self._early.batch_bytes if self._early and not estimate.measured else estimate.batch_bytes
        self.batch_ceiling_bytes = _with_tolerance(batch_bytes)

    def _all_grown_bytes(self) -> int:
        return max(allowance.footprint.grown_bytes for allowance in self.allowances)

    def _spare_bytes(self) -> int:
        lanes = self.request.num_workers
        return min(
            allowance.size_bytes - lanes * allowance.footprint.worker_bytes for allowance in self.worker_allowances
        )

    def _need(self, size: PoolSize) -> ProcessUsage:
        return ProcessUsage(*(size.need_bytes(self.estimate.footprint(commit)) for commit in (False, True)))
