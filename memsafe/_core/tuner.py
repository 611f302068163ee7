"""Chooses how many workers `num_workers="auto"` runs: the fewest that keep the loop fed and repay their start."""

import math
import statistics
from collections import deque

MAX_WORKERS = 64
# This is what it costs each side to pass a batch on. A batch that costs little more is better made in the caller,
# above all where the workers would have to share a CPU with the loop.
_HANDOVER_SECONDS = 120e-6
_CHEAP_HANDOVERS = 2.5
# Quick, small batches are passed on in groups, which leaves this much for each.
_UNPACKING_SECONDS = 30e-6
_MAX_GROUP_BATCHES, _GROUP_SECONDS, _GROUP_BYTES = 16, 0.012, 1 << 20
_FEW_CPUS = 2
_WORKER_SLOWDOWN = 2.5
_NEGLIGIBLE_SHARE_OF_STEP = 0.01
_SPARE_CAPACITY = 1.25
_FORK_SECONDS, _SPAWN_SECONDS = 0.01, 3.0
_UNKNOWN_BATCHES_LEFT = 1000
_WINDOW_BATCHES, _SETTLING_BATCHES = 32, 5
_MAX_GROWTH_FACTOR = 32
_WORTHWHILE_GAIN = 1.1
_TUNING_SECONDS, _EAGER_STEPS = 0.05, 16
QUICK_BATCH_SECONDS = 0.002
# These are in multiples of the time that a worker takes to start.
_FIRST_WORKER_STARTS, _WARM_UP_STARTS, _SHORT_EPOCH_STARTS = 2, 4, 50


class Tuner:
    """Chooses a number of workers from timings. Zero means the caller's process. It lasts as long as its loader."""

    def __init__(self, cpus: int, forks: bool, suits_caller: bool | None) -> None:
        """`suits_caller` is None if a worker must first show that reading leaves the dataset as it was."""
        self._cpus, self._forks = cpus, forks
        self._suits_caller, self._has_other_threads = suits_caller, False
        self.is_quick = self.has_run_in_caller = False
        self.batch_bytes, self.most_group_batches = 0, 1
        self.has_news = True
        """Whether a batch has been timed since the last proposal."""
        self.steps_seen, self._tuned_at = 0, 0.0
        self._caller_growth_bytes = self._first_caller_bytes = 0
        self.workers = 0 if suits_caller else 1
        self.start_seconds = _FORK_SECONDS if forks else _SPAWN_SECONDS
        self._batches: deque[tuple[float, float]] = deque(maxlen=_WINDOW_BATCHES)
        self._steps: deque[float] = deque(maxlen=_WINDOW_BATCHES)
        self._batches_since_change = 0
        self._too_slow_in_caller, self._last_batch_seconds = False, math.inf
        self._before_growth: tuple[int, float] | None = None
        self._ceiling = max(MAX_WORKERS, cpus)

    def record_batch(self, seconds: float, waited_seconds: float, in_caller: bool = False) -> None:
        self._batches.append((seconds, waited_seconds))
        self._batches_since_change, self.has_news = self._batches_since_change + 1, True
        self.has_run_in_caller = self.has_run_in_caller or in_caller

    def record_step(self, seconds: float, now: float = 0.0) -> bool:
        """Record how long the loop's step took, and return whether it is time to tune again."""
        self._steps.append(seconds)
        self.steps_seen += 1
        if self.steps_seen > _EAGER_STEPS and now - self._tuned_at <= _TUNING_SECONDS:
            return False
        self._tuned_at = now
        return True

    def record_start(self, seconds: float) -> None:
        self.start_seconds = (self.start_seconds + seconds) / 2 if self._forks else seconds

    @property
    def may_use_caller(self) -> bool:
        return bool(self._suits_caller) and not self._has_other_threads

    @property
    def needs_caller_check(self) -> bool:
        return self._suits_caller is None and not self._has_other_threads

    def record_caller_check(self, suits_caller: bool) -> None:
        self._suits_caller = suits_caller

    def record_other_threads(self) -> None:
        """Have workers make the rest of this epoch, because other threads may draw from the global generators."""
        self._has_other_threads = True
        self.settle_on(self.workers or 1)

    def record_caller_growth(self, before_bytes: int, after_bytes: int) -> int:
        """Return the caller's growth so far. Growth counts if it came while batches were made, and stayed."""
        self._first_caller_bytes = self._first_caller_bytes or after_bytes
        growth_bytes = self._caller_growth_bytes + after_bytes - before_bytes
        self._caller_growth_bytes = max(0, min(growth_bytes, after_bytes - self._first_caller_bytes))
        return self._caller_growth_bytes

    def start_epoch(self) -> None:
        self._before_growth, self._ceiling = None, max(MAX_WORKERS, self._cpus)
        self._has_other_threads = False

    def is_short(self, batches: int | None) -> bool:
        """Return whether an epoch loads so quickly that one fork would be a noticeable part of it."""
        known = batches is not None and self._batches
        return bool(known) and (batches or 0) * self.batch_seconds < _SHORT_EPOCH_STARTS * self.start_seconds

    @property
    def has_settled(self) -> bool:
        return len(self._batches) >= _SETTLING_BATCHES

    @property
    def batch_seconds(self) -> float:
        return statistics.median_low(seconds for seconds, _ in self._batches) if self._batches else 0.0

    @property
    def group_batches(self) -> int:
        """How many batches a worker should be asked for at a time."""
        if self.most_group_batches == 1 or self.needs_caller_check or not self.batch_bytes:
            return 1
        fitting = min(int(_GROUP_SECONDS / max(1e-9, self._last_batch_seconds)), _GROUP_BYTES // self.batch_bytes)
        return max(1, min(_MAX_GROUP_BATCHES, self.most_group_batches, fitting))

    def propose(self, batches_left: int | None, started: int) -> int:
        """Return how many workers to run, given how many have been started already."""
        self.has_news = False
        if not self._batches or not self._steps:
            return self.workers or int(not self.may_use_caller)
        batch_seconds, step_seconds = self.batch_seconds, statistics.median_low(self._steps)
        self._last_batch_seconds = batch_seconds
        group = self.group_batches
        handover_seconds = _HANDOVER_SECONDS / group + _UNPACKING_SECONDS * (group > 1)
        self.is_quick = batch_seconds < QUICK_BATCH_SECONDS
        computes = self._to_fill_cpus() < 2 * self._cpus
        shares_cpus = computes and self._cpus <= _FEW_CPUS
        cheap_seconds = _CHEAP_HANDOVERS * (2 * _HANDOVER_SECONDS if shares_cpus else handover_seconds)
        # A worker's timing includes packing and cold caches, so a batch that may be cheap is tried in the caller.
        doubt = 1.0 if self._too_slow_in_caller or not computes else _WORKER_SLOWDOWN
        if self.workers == 0:
            self._too_slow_in_caller = self.has_settled and batch_seconds >= cheap_seconds
            doubt = 1 if self.has_settled else 4 * _WORKER_SLOWDOWN
        if self.may_use_caller and batch_seconds < max(cheap_seconds * doubt, _NEGLIGIBLE_SHARE_OF_STEP * step_seconds):
            return 0
        # A new worker's first batches say little, and a short epoch is over before it has warmed up.
        is_untried = self.may_use_caller and computes and not (self.has_run_in_caller or self.has_settled)
        is_short = batch_seconds < _WARM_UP_STARTS * _FORK_SECONDS and self.is_short(batches_left)
        if is_untried and (is_short or self.is_quick):
            return 0
        self._judge_growth(batch_seconds)
        to_keep_fed = math.ceil(_SPARE_CAPACITY * batch_seconds / (step_seconds + handover_seconds))
        wanted = max(1, min(to_keep_fed, self._to_fill_cpus(), self._ceiling))
        if wanted <= started:
            settled = self._batches_since_change >= _WINDOW_BATCHES
            return wanted if settled or wanted > self.workers else max(1, self.workers)
        # The first batches are slow for reasons that pass: after a fork, both sides copy each page that they write.
        warm_up_seconds = self.start_seconds * (_WARM_UP_STARTS if self._forks else 0.5)
        if not self.has_settled and len(self._batches) * batch_seconds < warm_up_seconds:
            return self.workers
        left = _UNKNOWN_BATCHES_LEFT if batches_left is None else batches_left

        def seconds_to_finish(workers: int) -> float:
            new = workers - started
            starting_seconds = self.start_seconds * (new if self._forks else math.ceil(new / self._cpus))
            if not workers:
                return left * (step_seconds + batch_seconds)
            # The first worker brings the template and the buffers with it, and all must be ended again.
            starting_seconds += _FIRST_WORKER_STARTS * self.start_seconds * (self._forks and not started)
            at_once = min(workers, self._cpus) if computes else workers
            return starting_seconds + left * (max(step_seconds, batch_seconds / at_once) + handover_seconds)

        most = min(wanted, max(1, started) * _MAX_GROWTH_FACTOR)
        best = min(range(max(started, int(not self.may_use_caller)), most + 1), key=seconds_to_finish)
        # The last worker is spare capacity for slow batches, which the estimate above leaves out.
        return most if best == most - 1 > 0 and left * batch_seconds > 100 * self.start_seconds else best

    def settle_on(self, workers: int) -> None:
        if workers != self.workers:
            readers = max(1, self.workers)  # With no workers, the caller is the one reader.
            if workers > readers and self._before_growth is None:
                self._before_growth = readers, self.batch_seconds
            if workers == 0:
                self._batches.clear()
            self.workers, self._batches_since_change = workers, 0

    def _to_fill_cpus(self) -> int:
        seconds, waited_seconds = map(sum, zip(*self._batches, strict=True))
        return math.floor(self._cpus / max(1e-3, 1 - waited_seconds / max(seconds, 1e-9)) + 0.25)

    def _judge_growth(self, batch_seconds: float) -> None:
        """Cap the number of workers if adding some only made each slower, since the storage is then at its limit."""
        if self._before_growth and self._batches_since_change >= _WINDOW_BATCHES:
            workers, seconds = self._before_growth
            if self.workers > self._cpus and self.workers * seconds < _WORTHWHILE_GAIN * workers * batch_seconds:
                self._ceiling = workers
            elif self.workers > self._cpus and batch_seconds > 2 * seconds:
                self._ceiling = max(workers, math.ceil(_SPARE_CAPACITY * self.workers * seconds / batch_seconds))
            self._before_growth = None
