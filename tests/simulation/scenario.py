"""What a simulated run is made of, and how a seed chooses it."""

import random
from dataclasses import dataclass, field
from typing import NamedTuple

from memsafe._base.text import KIB, MIB

SAMPLES_PER_BATCH = 4
ALWAYS = 10**9
FORKED_BYTES, SPAWNED_BYTES = 6 * MIB, 170 * MIB
STALL_SECONDS = 0.25
REMOTE_CPUS = 64
AMPLE_BYTES, AMPLE_DESCRIPTORS = 64 * 1024 * MIB, 1000


class Fault(NamedTuple):
    """It strikes when a worker comes to one sample of a batch.

    `raise`, `crash`, `allocation`, `hang` and `deadlock` are the sample's doing. A `livelock` is a hang in which the
    threads wait on locks but keep waking, and `sleep` is a long but sound read. `kill`, `stop` and `pause` (SIGSTOP,
    then SIGCONT) are sent to any of the loader's workers.
    """

    kind: str
    times: int = 1
    sample: int = 1
    leaks: bool = True
    """Whether the batch has left its leak behind by then."""


class Cost(NamedTuple):
    """Of one batch."""

    batch_bytes: int = 0
    working_bytes: int = 0
    leak_bytes: int = 0


@dataclass(kw_only=True)
class Loader:
    workers: int | str = 2
    prefetch_factor: int = 2
    batches: int = 12
    shards: tuple[int, ...] | None = None
    """For a stream, how many batches each worker has."""
    can_seek: bool = False
    persistent: bool = False
    in_order: bool = True
    exact: bool = False
    forks: bool = True
    is_remote: bool = False
    """Whether the workers run on other machines, which have `REMOTE_CPUS` together."""
    worker_init: str = ""
    """`plain`, or `barrier` for a `worker_init_fn` that waits until every worker has come to it."""
    suits_caller: bool = True
    """Whether `"auto"` may read the dataset in the caller's process."""
    pins: bool = False
    budget_bytes: int | None = None
    replaces_samples: bool = False
    sample_timeout_seconds: float | None = None
    timeout_seconds: float = 0

    batch_seconds: float = 0.005
    waits: bool = False
    """Whether that time is spent waiting, as for a network."""
    estimates_early: bool = True
    scratch_bytes: int = 0
    """What a worker keeps from its first batch on."""
    cost: Cost = Cost(KIB)  # noqa: RUF009
    jump: Cost = Cost()  # noqa: RUF009
    jump_at: range = range(0)
    """The batches that cost `jump` more, which nothing foretells."""
    faults: dict[int, Fault] = field(default_factory=dict)
    holds_lock_at_fork: bool = False
    has_hidden_state: bool = False
    failed_starts: dict[int, str] = field(default_factory=dict)
    """By the order of starting: `refused`, `kill` or `stop`."""

    @property
    def may_share(self):
        return not (self.exact or self.shards)

    @property
    def lanes(self):
        return 1 if self.workers == "auto" else self.workers

    @property
    def worker_bytes(self):
        """At rest, after its first batch."""
        return (FORKED_BYTES if self.forks else SPAWNED_BYTES) + self.scratch_bytes + self.cost.leak_bytes

    @property
    def least_bytes(self):
        """What one worker and one batch take on this machine."""
        return 0 if self.is_remote else self.worker_bytes + self.cost.working_bytes + self.cost.batch_bytes

    def cost_at(self, position):
        return Cost(*map(sum, zip(self.cost, self.jump, strict=True))) if position in self.jump_at else self.cost


@dataclass(kw_only=True)
class Scenario:
    train: Loader
    validation: Loader | None = None
    validates_at: int | None = None
    """In the middle of each epoch, after this many batches. Otherwise between epochs."""
    epochs: int = 1
    break_after: int | None = None
    step_seconds: float = 0.002
    cpus: int = 4
    free_bytes: int = AMPLE_BYTES
    neighbour: dict[int, int] = field(default_factory=dict)
    """What another program holds, from the moment that the loop has had so many batches."""
    descriptors: int = AMPLE_DESCRIPTORS
    slowness: float = 1.0
    """The machine holds up any process, now and then, by up to this factor."""
    suspensions: dict[float, float] = field(default_factory=dict)
    """For how many seconds the whole job is suspended, by the time for which it has run."""
    interrupts: float = 0.0
    """The chance that a signal handler raises, each time that the waiting loop lets handlers run."""

    @property
    def is_ample(self):
        return self.free_bytes == AMPLE_BYTES and self.descriptors == AMPLE_DESCRIPTORS


def generate(seed):
    rng = random.Random(seed)
    train = _loader(rng, rng.randint(1, 36))
    scenario = Scenario(
        train=train,
        epochs=rng.choice([1, 1, 2, 3]),
        step_seconds=rng.choice([0.0, 0.002, 0.002, 0.03]),
        cpus=rng.choice([1, 2, 4, 16]),
        slowness=rng.choice([1, 1, 5, 30]),
    )
    if rng.random() < 0.2:
        scenario.validation = _loader(rng, rng.randint(1, 10))
        scenario.validates_at = rng.choice([None, 3])
    if rng.random() < 0.2:
        scenario.break_after = rng.randint(0, 8)
    if rng.random() < 0.2:
        scenario.suspensions = {rng.expovariate(10): rng.choice([0.5, 10, 3600]) for _ in range(rng.randint(1, 4))}
    if rng.random() < 0.2:
        scenario.interrupts = rng.choice([0.02, 0.3])
    loaders = [each for each in (train, scenario.validation) if each]
    if any(loader.worker_init == "barrier" for loader in loaders):  # It needs a process for every worker.
        return scenario
    if rng.random() < 0.3:
        least_bytes = sum(loader.least_bytes + sum(loader.jump) for loader in loaders)
        scenario.free_bytes = int(least_bytes * rng.uniform(2, 8)) + 32 * MIB
        if rng.random() < 0.6:
            most_bytes = scenario.free_bytes - 2 * least_bytes - 32 * MIB
            scenario.neighbour = {rng.randrange(30): rng.choice([0, most_bytes // 2, most_bytes]) for _ in range(3)}
    if rng.random() < 0.1:
        scenario.descriptors = rng.randint(30, 60)
    return scenario


def _loader(rng, batches):
    def chance(share):
        return rng.random() < share

    loader = Loader(
        workers=rng.choice([1, 2, 2, 3, 4, 4, 6, "auto"]),
        prefetch_factor=rng.choice([1, 2, 2, 4, 12]),
        batches=batches,
        persistent=chance(0.4),
        forks=chance(0.8),
        pins=chance(0.1),
        batch_seconds=rng.choice([0.0002, 0.003, 0.02]),
        waits=chance(0.3),
        estimates_early=chance(0.7),
        scratch_bytes=rng.choice([0, 0, 40 * MIB]),
        cost=Cost(
            batch_bytes=rng.choice([KIB, MIB, 8 * MIB, 30 * MIB]),
            working_bytes=rng.choice([0, 4 * MIB, 40 * MIB]),
            leak_bytes=rng.choice([0, 0, 0, MIB, 8 * MIB, 32 * MIB]),
        ),
    )
    if chance(0.1):
        loader.is_remote, loader.forks, loader.estimates_early = True, False, False
    loader.worker_init, loader.suits_caller = "plain" * chance(0.2), chance(0.8)
    if loader.workers != "auto":
        loader.exact, loader.in_order = chance(0.1), chance(0.85)
        if chance(0.25):
            loader.shards = tuple(rng.randint(0, 2 * batches // loader.workers) for _ in range(loader.workers))
            loader.can_seek = chance(0.5)
    if chance(0.15):
        loader.jump = Cost()._replace(**{rng.choice(Cost._fields): rng.choice([10, 50, 300]) * MIB})
        loader.jump_at = range(start := rng.randrange(batches), rng.choice([start + 1, batches]))
    loader.holds_lock_at_fork = loader.forks and chance(0.03)
    if chance(0.7):
        loader.budget_bytes = int(loader.least_bytes * rng.choice([rng.uniform(0.8, 3), rng.uniform(2, 12)]))
        loader.budget_bytes = max(loader.budget_bytes, 20 * MIB)  # Of less, the template's first MiB is over 5%.
    loader.replaces_samples = loader.may_share and chance(0.25)
    loader.sample_timeout_seconds = 2 * STALL_SECONDS if chance(0.3) else None
    if chance(0.05) or (loader.exact and chance(0.5)):
        loader.timeout_seconds = 4.0
    if chance(0.5):
        loader.faults = {rng.randrange(batches): _fault(rng, loader) for _ in range(rng.randint(1, 4))}
    if loader.workers != "auto" and chance(0.05):
        loader.worker_init, loader.budget_bytes = "barrier", None
    elif chance(0.1):
        kinds = ["refused", "kill"] * 15 + ["stop"]  # Such a start takes a minute to be reported.
        loader.failed_starts = dict.fromkeys(
            range(start := rng.randrange(5), start + rng.randint(1, 3)), rng.choice(kinds)
        )
    loader.has_hidden_state = chance(0.1)
    return loader


def _fault(rng, loader):
    kinds = ["raise", "crash", "allocation", "kill", "kill", "pause", "sleep"]
    if loader.sample_timeout_seconds or rng.random() < 0.3:  # Without it, these end the epoch.
        kinds += ["hang", "livelock", "deadlock", "stop"]
    kind = rng.choice(kinds)
    lasts = kind not in ("kill", "pause", "stop") and rng.random() < (0.7 if loader.replaces_samples else 0.2)
    return Fault(kind, ALWAYS if lasts else 1, rng.randrange(SAMPLES_PER_BATCH))
