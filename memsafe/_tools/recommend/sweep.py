"""Runs the trials that the search asks for, within the time and the memory that there are."""

from memsafe._base.notices import MemoryLimitError
from memsafe._base.text import count, format_bytes
from memsafe._core.estimate import expected_worker
from memsafe._runtime.failures import memory_advice, unwrap_error
from memsafe._system import cpus_per_rank, torch_has_gpu_support
from memsafe._system.processes import rough_own_usage
from memsafe._tools.recommend import messages
from memsafe._tools.recommend.bench import Bench, Died, OutOfRoom, OutOfTime
from memsafe._tools.recommend.job import Job
from memsafe._tools.recommend.memory import Model, Need, Room, Shortage
from memsafe._tools.recommend.progress import Progress
from memsafe._tools.recommend.search import Search, make_ladder

# As shares of the time limit.
_PROFILE_SHARE, _TRIAL_SHARE, _BATCH_SHARE, _PATIENCE_SHARE, _STALL_SHARE = 0.04, 0.05, 0.04, 0.25, 0.4
_OUT_OF_TIME = "no time was left"


class Sweep:
    def __init__(self, job: Job, bench: Bench, room: Room, time_limit: float, step_seconds: float | None) -> None:
        """Profiles the dataset, since every choice depends on that."""
        self.job, self.room, self._bench, self._time_limit = job, room, bench, time_limit
        order = messages.ProfileOrder(time_limit * _PROFILE_SHARE, time_limit * _PATIENCE_SHARE, room.allowance_bytes)
        profile = bench.ask(order)
        if not isinstance(profile, messages.Profile):
            raise self._error(profile)
        self.profile = profile
        cpus = cpus_per_rank()
        fixed = job.given.get("num_workers")
        ladder = make_ladder(profile, cpus, job.iterable) if fixed is None else [fixed]
        self.search = Search(profile, cpus, step_seconds, ladder, 0.0 if job.forks else bench.start_seconds)
        self.model = Model(
            profile,
            expected_worker(job.forks, torch_has_gpu_support(), rough_own_usage()),
            trial_batch_size=max(1, min(profile.batch_size, int(time_limit * _BATCH_SHARE / profile.seconds))),
            pin_memory=bool(job.given.get("pin_memory", True) and room.machine.cuda_available),
        )
        self.prefetch_factors: dict[int, int] = {}
        self.shortages: dict[int, Shortage] = {}
        self._seconds_per_worker = 0.0
        """To start and to stop one, going by the last trial that had more of them than CPUs."""
        self.cut_short = False
        """Whether time ran out with a setting still to try."""

    def run(self, progress: Progress) -> None:
        search = self.search
        while (num_workers := search.next_workers()) is not None:
            if not self._admit(num_workers):
                continue
            seconds = self._trial_seconds(num_workers)
            if seconds > self._bench.seconds_left:
                if num_workers in search.readings:
                    break
                self._give_up_on(num_workers)
                continue
            progress.show(f"trying {count(num_workers, 'worker')}")
            self._try(num_workers)
        if not search.readings:
            raise self._nothing_worked()

    def need(self, num_workers: int) -> Need:
        readings = self.search.readings
        alike = [run for each, runs in readings.items() if each and num_workers for run in runs]
        return self.model.need(num_workers, self.prefetch_factors[num_workers], readings.get(num_workers, alike))

    def _admit(self, num_workers: int) -> bool:
        """Find a prefetch factor that fits, or rule the setting out."""
        given = self.job.given.get("prefetch_factor")
        for factor in (given,) if given else (2, 1):
            self.prefetch_factors[num_workers] = factor
            if (shortage := self.room.shortage(self.need(num_workers))) is None:
                return True
        assert shortage
        self.shortages[num_workers] = shortage
        self._rule_out(num_workers, shortage.problem)
        return False

    def _trial_seconds(self, num_workers: int) -> float:
        """The least that a useful run takes: the start, and two batches from each worker."""
        profile, search = self.profile, self.search
        crowding = max(1.0, num_workers / search.cpus)
        round_seconds = self.model.trial_batch_size * (profile.waiting_seconds + profile.cpu_seconds * crowding)
        launch_seconds = max(search.launch_seconds(num_workers), num_workers * self._seconds_per_worker)
        return launch_seconds + max(2 * round_seconds, self._time_limit * _TRIAL_SHARE)

    def _try(self, num_workers: int) -> None:
        order = messages.TrialOrder(
            num_workers,
            self.prefetch_factors[num_workers],
            self.model.trial_batch_size,
            self.model.trial_batch_size < self.profile.batch_size,
            self._time_limit * _TRIAL_SHARE,
            most_seconds=self._bench.seconds_left * (0.75 if num_workers else 0.25),
        )
        answer = self._bench.ask(order)
        if isinstance(answer, messages.Reading):
            self.search.readings.setdefault(num_workers, []).append(answer)
            if num_workers > self.search.cpus:
                self._seconds_per_worker = 2 * answer.start_seconds / num_workers
            self._admit(num_workers)  # It may have proved larger than predicted.
        elif isinstance(answer, OutOfTime):
            if not num_workers and answer.stalled and answer.stalled.seconds > self._time_limit * _STALL_SHARE:
                raise self._error(answer)
            if num_workers not in self.search.readings:
                self._give_up_on(num_workers)
        elif isinstance(answer, OutOfRoom) or (isinstance(answer, messages.Failed) and answer.out_of_memory):
            self.shortages[num_workers] = Shortage("ran short of memory", "free some memory")
            self._rule_out(num_workers, "ran short of memory")
        elif isinstance(answer, Died) and num_workers:
            self._rule_out(num_workers, f"the process {answer.how}")
        elif isinstance(answer, messages.Failed) and (not answer.in_dataset or self._may_need_worker(num_workers)):
            self._rule_out(num_workers, answer.summary)
        else:
            raise self._error(answer)

    def _may_need_worker(self, num_workers: int) -> bool:
        """These were profiled as a worker would run them, and may count on that."""
        return not num_workers and ("worker_init_fn" in self.job.given or self.profile.shards)

    def _give_up_on(self, num_workers: int) -> None:
        self.cut_short = True
        if num_workers:
            self._rule_out(num_workers, _OUT_OF_TIME)
        else:  # The profile was taken with no workers too.
            self.search.readings[0] = [messages.Reading(0.0, self.profile.seconds, None, 0, None, None)]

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
                f"no setting fits: with batches of {format_bytes(self.profile.batch_bytes)}, "
                f"num_workers={num_workers} {problem}. Use a smaller batch_size or smaller samples, "
                f"or {shortage.remedy}."
            )
        if problem == _OUT_OF_TIME:
            return TimeoutError(
                f"num_workers={num_workers} could not be measured within time_limit={self._time_limit:g} s. Raise it."
            )
        return RuntimeError(f"no setting could be measured. With num_workers={num_workers}: {problem}")

    def _error(self, answer: object) -> Exception:
        limit = f"time_limit={self._time_limit:g} s"
        match answer:
            case messages.Rejected():
                return answer.error
            case messages.Failed(out_of_memory=False):
                return unwrap_error(answer.wrapped)
            case OutOfTime(started=False):
                return TimeoutError(f"the measuring process took all of {limit} to start. Raise time_limit.")
            case OutOfTime():
                task = answer.stalled.task if answer.stalled else "a sample"
                return TimeoutError(
                    f"recommend() was still waiting for {task} at the end of {limit}. If samples are that slow, raise "
                    "time_limit. If not, look for a lock or a network read that never returns."
                )
            case Died(started=False):
                return RuntimeError(
                    f"the measuring process {answer.how} as it started. Where processes are spawned it imports the "
                    'main script, so call recommend() under `if __name__ == "__main__":`.'
                )
            case Died():
                return RuntimeError(
                    f"the measuring process {answer.how} while it read the dataset. That is a crash in native code, "
                    "which `python -X faulthandler` will show, or with SIGKILL a lack of memory."
                )
        return MemoryLimitError(f"reading the dataset in a single process ran short of memory. {memory_advice()}")
