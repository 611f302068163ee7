"""Finds out what actors are doing, with Ray tasks that read their status files. Nothing here waits for an answer."""

import functools
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from memsafe._core import events
from memsafe._executors.ray import status
from memsafe._executors.ray.cluster import ActorOptions
from memsafe._executors.ray.status import Address, Status

_LEAST_PAUSE_SECONDS = 0.02
_remote = functools.cache(ray.remote)


class _Query(NamedTuple):
    workers: list[int | None]
    """None takes the place of a worker whose answer is no longer wanted."""
    asked_at: float
    reference: Any
    future: Future[Any]


@dataclass
class _Seen:
    progress: int
    since: float
    replays: int = 0


class Prober:
    """Keeps at most one query in flight for each node, and gives out each answer once."""

    def __init__(self, options: ActorOptions, sample_timeout_seconds: float | None) -> None:
        self._runtime_env, self._timeout_seconds = options.get("runtime_env"), sample_timeout_seconds or 0.0
        self._queries: dict[str, _Query] = {}
        self._fresh: dict[int, events.Activity] = {}
        self._seen: dict[int, _Seen] = {}

    def ask(self, addresses: Mapping[int, Address], stacks_of: Collection[int]) -> None:
        for node_id in {address.node_id for address in addresses.values()} - self._queries.keys():
            ours = {worker: address for worker, address in addresses.items() if address.node_id == node_id}
            pids = [address.pid for worker, address in ours.items() if worker in stacks_of]
            asked_at, reference = time.monotonic(), self._run(node_id, status.read, [*ours.values()], pids)
            self._queries[node_id] = _Query([*ours], asked_at, reference, reference.future())

    def ask_about_dead(self, address: Address) -> Any:
        """Return a reference to the status that a dead actor has left."""
        return self._run(address.node_id, status.read_last, address)

    def collect(self) -> list[events.Advanced]:
        """Take in the answers that have come. Return an event for each worker whose replay has moved on."""
        advanced, now = [], time.monotonic()
        for node_id, query in list(self._queries.items()):
            if query.future.done() and now - query.asked_at >= _LEAST_PAUSE_SECONDS:
                del self._queries[node_id]
                statuses = [] if query.future.exception() else query.future.result()
                for worker, found in zip(query.workers, statuses, strict=False):
                    if worker is not None and found and self._record(worker, found, query.asked_at, now):
                        advanced.append(events.Advanced(worker=worker, state_changes=None))
        return advanced

    def take(self, worker: int) -> events.Activity | None:
        return self._fresh.pop(worker, None)

    def discard(self, worker: int) -> None:
        """Drop the answers about a worker that has replied or gone, since they describe an earlier batch."""
        self._fresh.pop(worker, None)
        for query in self._queries.values():
            query.workers[:] = [None if each == worker else each for each in query.workers]

    def _record(self, worker: int, found: Status, asked_at: float, now: float) -> bool:
        activity, seen = found.activity, self._seen.setdefault(worker, _Seen(found.activity.progress, now))
        if seen.progress != activity.progress:
            seen.progress, seen.since = activity.progress, now
        # The core times a sample by when the answers arrive. A slow answer must not make it kill a sound worker.
        if self._timeout_seconds and asked_at - seen.since < self._timeout_seconds * activity.samples:
            activity.samples = 0
        self._fresh[worker] = activity
        before, seen.replays = seen.replays, found.replays
        return found.replays > before

    def _run(self, node_id: str, function: Any, *arguments: Any) -> Any:
        on_node = NodeAffinitySchedulingStrategy(node_id, soft=False)
        options = {"num_cpus": 0, "max_retries": 0, "runtime_env": self._runtime_env, "scheduling_strategy": on_node}
        return _remote(function).options(**options).remote(*arguments)
