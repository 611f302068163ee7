"""Runs the trials that the search asks for, within the time and the memory that there are."""

import functools
import re
from dataclasses import replace

from memsafe._base.errors import MemoryLimitError
from memsafe._base.text import count, format_bytes
from memsafe._system import cpus_per_rank
from memsafe._system.processes import describe_exit
from memsafe._tools.recommend.progress import Progress
from memsafe._tools.recommend.result import ConcurrentReads
from memsafe._tools.recommend.search import Search, make_ladder
from memsafe._tools.recommend.trial import FIRST_BATCH, Reading, TrialSettings, run_trial
from memsafe._tools.shared.child import Died, Failure, GuardedChild, OutOfTime
from memsafe._tools.shared.child_main import OutOfMemory, Raised
from memsafe._tools.shared.dataset_child import error_for
from memsafe._tools.shared.loader_memory import Allowance, MemoryModel, Need, Observed, Shortage
from memsafe._tools.shared.loader_setup import LoaderSetup
from memsafe._tools.shared.sample_costs import measure_costs

# As shares of the time limit.
_SAMPLING_SHARE, _TRIAL_SHARE, _BATCH_SHARE, _STALL_SHARE = 0.04, 0.05, 0.04, 0.4
_CONCURRENT_SHARE = 0.2
_OUT_OF_TIME = "no time was left"
_WORKERS_GAVE_OUT = re.compile(
    r"DataLoader worker \(pid|shared memory|No space left|Too many open files|ancdata|DataLoader timed out"
    r"|forked subprocess"
)


class Sweep:
    def __init__(
        self,
        setup: LoaderSetup,
        child: GuardedChild,
        allowance: Allowance,
        time_limit: float,
        step_seconds: float | None,
    ) -> None:
        """Reads some samples, since every choice depends on what they cost."""
        self.allowance, self._child, self._time_limit = allowance, child, time_limit
        self.costs = costs = measure_costs(child, time_limit, time_limit * _SAMPLING_SHARE, allowance.most_bytes)
        self.setup = setup.informed(costs.prebatched == "yes", costs.keeps_samples)
        self.turned_batching_off = setup.chooses_batch_size and not self.setup.chooses_batch_size
        cpus = cpus_per_rank()
        fixed = setup.given.get("num_workers")
        ladder = make_ladder(costs, cpus, setup.iterable) if fixed is None else [fixed]
        self.search = Search(costs, cpus, step_seconds, ladder, 0.0 if setup.forks else child.start_seconds)
        self.trial_batch_size = max(1, min(costs.batch_size, int(time_limit * _BATCH_SHARE / costs.seconds)))
        pin_memory = bool(setup.given.get("pin_memory", True) and allowance.machine.cuda_available)
        model = MemoryModel.of(self.setup, costs, pin_memory)
        self.model = replace(model, unread_samples=costs.batch_size - self.trial_batch_size)
        self.prefetch_factors: dict[int, int] = {}
        self.shortages: dict[int, Shortage] = {}
        self._seconds_per_worker = 0.0
        """To start and to stop one, going by the last trial that had more of them than CPUs."""
        self.cut_short = False
        """Whether time ran out with a setting still to try."""
        self._may_overlap_reads = costs.mostly_waits and not (setup.iterable or costs.reads_many or fixed == 0)
        self.concurrent: ConcurrentReads | None = None

    def run(self, progress: Progress) -> None:
        search = self.search
        while (num_workers := search.next_workers()) is not None:
            if not self._admit(num_workers):
                continue
            seconds = self._trial_seconds(num_workers)
            if seconds > self._child.seconds_left:
                if num_workers in search.readings:
                    break
                self._give_up_on(num_workers)
                continue
            progress.show(f"trying {count(num_workers, 'worker')}")
            self._try(num_workers)
            if any(
                search.readings
            ):  # The largest gain is measured as soon as there is an answer, before any finer one.
                self._try_concurrent_reads(progress)
        if not search.readings:
            raise self._nothing_worked()
        self._refuse_to_guess()
        self._try_concurrent_reads(progress)
        if search.keeps_up(search.best()):
            self.concurrent = None

    def _refuse_to_guess(self) -> None:
        """With data that waits, "no workers" is no answer if it has won only because no worker could be measured."""
        search = self.search
        unmeasured = [each for each, problem in search.problems.items() if each and problem == _OUT_OF_TIME]
        if unmeasured and search.needs_workers and not any(search.readings):
            raise TimeoutError(
                f"the samples mostly wait, so workers should help, but not even num_workers={min(unmeasured)} could be "
                f"measured within time_limit={self._time_limit:g} s. A sample takes {self.costs.seconds:.3g} s, and a "
                f"process needs {search.launch_seconds(1) + self.costs.setup_seconds:.3g} s to start. Raise time_limit."
            )

    def _try_concurrent_reads(self, progress: Progress) -> None:
        """Only memsafe's loader has them, so they are no rival to the settings for stock."""
        if self.concurrent or not self._may_overlap_reads or self.search.keeps_up(self.search.best()):
            return
        progress.show("trying fetch_concurrency")
        given, cpus, option = self.setup.given, self.search.cpus, {"fetch_concurrency": "auto"}
        num_workers = given.get("num_workers", min(cpus, self.costs.epoch_batches or cpus))
        start_seconds = min(self.costs.setup_seconds, self._child.seconds_left)
        most_seconds = start_seconds + 0.6 * (self._child.seconds_left - start_seconds)
        trial = replace(
            self._settings(num_workers, given.get("prefetch_factor", 2), most_seconds),
            seconds=self._time_limit * _CONCURRENT_SHARE / 2,  # It starts with one read at a time.
            memsafe_options=option | {"memory_budget": self.allowance.budget_bytes},
        )
        answer: Reading | Failure = self._child.run(functools.partial(run_trial, trial))
        kwargs = self.setup.kwargs(self.costs.batch_size, num_workers, trial.prefetch_factor, self.model.pin_memory)
        if isinstance(answer, Reading):
            self.concurrent = ConcurrentReads(kwargs | option, self.search.epoch_rate([answer]), None)
        else:
            self.concurrent = ConcurrentReads(kwargs | option, None, _problem(answer))

    def need(self, num_workers: int) -> Need:
        return self.model.need(num_workers, self.prefetch_factors[num_workers], self.observed(num_workers))

    def observed(self, num_workers: int) -> list[Observed]:
        readings = self.search.readings
        alike = [run for each, runs in readings.items() if each and num_workers for run in runs]
        return [run.memory for run in readings.get(num_workers, alike)]

    def _admit(self, num_workers: int) -> bool:
        """Find a prefetch factor that fits, or rule the setting out."""
        given = self.setup.given.get("prefetch_factor")
        for factor in (given,) if given else (2, 1):
            self.prefetch_factors[num_workers] = factor
            if (shortage := self.allowance.shortage(self.need(num_workers))) is None:
                return True
        assert shortage
        self.shortages[num_workers] = shortage
        self._rule_out(num_workers, shortage.problem)
        return False

    def _trial_seconds(self, num_workers: int) -> float:
        """The least that a useful run takes: the start, and two batches from each worker."""
        costs, search = self.costs, self.search
        crowding = max(1.0, num_workers / search.cpus)
        round_seconds = self.trial_batch_size * (costs.waiting_seconds + costs.cpu_seconds * crowding)
        launch_seconds = max(search.launch_seconds(num_workers), num_workers * self._seconds_per_worker)
        return launch_seconds + costs.setup_seconds + max(2 * round_seconds, self._time_limit * _TRIAL_SHARE)

    def _settings(self, num_workers: int, prefetch_factor: int, most_seconds: float) -> TrialSettings:
        return TrialSettings(
            num_workers,
            prefetch_factor,
            self.trial_batch_size,
            cut_short=self.trial_batch_size < self.costs.batch_size,
            seconds=self._time_limit * _TRIAL_SHARE,
            most_seconds=most_seconds,
            unbatched=self.turned_batching_off,
            memsafe_options={"memory_budget": self.allowance.budget_bytes} if self.costs.is_async else {},
        )

    def _try(self, num_workers: int) -> None:
        most_seconds = self._child.seconds_left * (0.75 if num_workers else 0.25)
        trial = self._settings(num_workers, self.prefetch_factors[num_workers], most_seconds)
        answer: Reading | Failure = self._child.run(functools.partial(run_trial, trial))
        if isinstance(answer, Reading):
            self.search.readings.setdefault(num_workers, []).append(answer)
            if num_workers > self.search.cpus:
                self._seconds_per_worker = 2 * max(0, answer.start_seconds - self.costs.setup_seconds) / num_workers
            self._admit(num_workers)  # It may have proved larger than predicted.
        elif isinstance(answer, OutOfTime):
            if not num_workers and answer.stalled and answer.stalled.seconds > self._time_limit * _STALL_SHARE:
                raise error_for(answer, self._child.tool, self._time_limit)
            if num_workers not in self.search.readings:
                self._give_up_on(num_workers)
        elif isinstance(answer, OutOfMemory):
            self.shortages[num_workers] = Shortage(_problem(answer), "free some memory")
            self._rule_out(num_workers, _problem(answer))
        elif num_workers if isinstance(answer, Died) else self._is_due_to_setting(answer, num_workers):
            self._rule_out(num_workers, _problem(answer))
        else:
            raise error_for(answer, self._child.tool, self._time_limit)

    def _is_due_to_setting(self, raised: Raised, num_workers: int) -> bool:
        """As opposed to an error that the user would meet with any number of workers."""
        if not num_workers:  # These were sampled as a worker would run them, and may count on that.
            return "worker_init_fn" in self.setup.given or self.costs.shards
        # The samples could be read by an only worker. Some streams refuse more workers than they have shards, and
        # some handles cannot be used from a worker at all.
        if "num_workers" not in self.setup.given and (
            raised.activity == FIRST_BATCH or (self.setup.iterable and num_workers > 1)
        ):
            return True
        return "in DataLoader worker process" not in raised.message or bool(_WORKERS_GAVE_OUT.search(raised.message))

    def _give_up_on(self, num_workers: int) -> None:
        self.cut_short = True
        if num_workers:
            self._rule_out(num_workers, _OUT_OF_TIME)
        else:  # The samples were read with no workers too.
            self.search.readings[0] = [Reading(0.0, self.costs.seconds)]

    def _rule_out(self, num_workers: int, problem: str) -> None:
        self.search.readings.pop(num_workers, None)
        self.search.problems[num_workers] = problem

    def _nothing_worked(self) -> Exception:
        problems = self.search.problems
        # A dataset that needs a worker fails without one, and that is not why nothing worked.
        num_workers = min(problems, key=lambda each: (problems[each] != _OUT_OF_TIME, each))
        problem = problems[num_workers]
        if shortage := self.shortages.get(num_workers):
            return MemoryLimitError(
                f"no setting fits: with batches of {format_bytes(self.costs.batch_bytes)}, "
                f"num_workers={num_workers} {problem}. Use a smaller batch_size or smaller samples, "
                f"or {shortage.remedy}." + f" {self.costs.growth_note}" * bool(self.costs.growth_bytes_per_sample)
            )
        if problem == _OUT_OF_TIME:
            return TimeoutError(
                f"num_workers={num_workers} could not be measured within time_limit={self._time_limit:g} s. Raise it."
            )
        return RuntimeError(f"no setting could be measured. With num_workers={num_workers}: {problem}")


def _problem(failure: Failure) -> str:
    if isinstance(failure, Raised):  # A worker's traceback is in the message.
        words = failure.message.rpartition(f"\n{failure.type_name}: ")[2].partition("\n")[0]
        return f"{failure.type_name}: {words}"[:160]
    if isinstance(failure, Died):
        return f"the process {describe_exit(failure.exit_code)}"
    return _OUT_OF_TIME if isinstance(failure, OutOfTime) else "ran short of memory"
