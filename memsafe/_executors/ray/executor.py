"""Runs lanes in Ray actors. It turns the core's commands into calls, and their results into events.

Ray places the actors and moves the data. Each actor has a placement group of its own, because only a group can say
whether Ray has found room for it, and because an actor in the group of a Ray Train worker would wait for ever.
"""

import contextlib
import functools
import pickle
import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import cloudpickle
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from memsafe._base.text import count
from memsafe._core import commands, events
from memsafe._core.estimate import NOTHING, Report
from memsafe._core.events import Exit
from memsafe._core.model import PoolConfig
from memsafe._executors import replies
from memsafe._executors.base import ExecutorUsage
from memsafe._executors.ray import arrival, cluster, failures, shipping
from memsafe._executors.ray.actor import Answer, DataLoaderWorker, Fetch
from memsafe._executors.ray.probing import Prober
from memsafe._executors.ray.status import Address, Status
from memsafe._lanes.jobs import Job
from memsafe._lanes.spec import WorkerSpec
from memsafe._transport import protocol
from memsafe._transport.shared_buffers import SharedBuffers

_LAST_STATUS_SECONDS = 10.0
_CHECK_SECONDS = 0.25
_LONGEST_QUIET_SECONDS = 0.5
_SHARE_OF_OBJECT_STORE = 0.5
# A crash can take the previous reply with it. A new actor is therefore sent its first requests one at a time, so that
# it gets past the batches that its predecessor lost.
_FIRST_REQUESTS = 4
_SMALLEST_BUNDLE = {"memory": 1.0}
_RemoteWorker: Any = ray.remote(DataLoaderWorker)


class _Call(NamedTuple):
    """A call whose result has not been handled yet."""

    reference: Any
    future: Future[Any]
    on_result: Callable[["_Actor", Any], None]
    task: int | None


@dataclass(eq=False)
class _Actor:
    """The executor's record of one worker."""

    id: int
    group: Any
    handle: Any
    has_init: bool
    since: float = field(default_factory=time.monotonic)
    """When the actor was started, last answered or died."""
    address: Address | None = None
    """None until it has loaded the dataset."""
    is_placed: bool = False
    is_stopping: bool = False
    held: deque[tuple[int | None, Any]] = field(default_factory=deque)
    """The messages that have not been sent yet, each with its task if it is a `Fetch`."""
    calls: deque[_Call] = field(default_factory=deque)
    unanswered: int = 0
    answered: int = 0
    """These two count calls with a `Fetch`."""
    dead_at_task: int | None = None
    is_dead: bool = False
    """Whether it has died, and its node is being asked at which sample."""

    @property
    def name(self) -> str:
        where = f" with pid {self.address.pid} on {self.address.host}" if self.address else ""
        return f"DataLoader worker (Ray actor{where})"


class RayExecutor:
    """The `Executor` for Ray. Batches are copied to this machine as they arrive, and count against its budget."""

    placement_seconds = 5.0
    """How long an actor waits for room. The last epoch's actors, or a dead one, may still be giving theirs back."""

    def __init__(self, spec: WorkerSpec, config: PoolConfig, options: cluster.ActorOptions, *, is_first: bool) -> None:
        """A loader's first pool needs room for every worker. A later one goes on with fewer, as after a lost node."""
        cluster.require_connection()
        self._config, self._options, self._connection = config, options, cluster.connection()
        self._required_starts = asked = config.request.num_workers * is_first
        if (fitting := cluster.capacity(options, asked)) < asked:
            what = f"the Ray cluster has room for {count(fitting, 'DataLoader worker')}, not {asked}"
            raise cluster.too_few_resources(what, options)
        shipment, self._shared_tensors = shipping.pack(spec)
        self._shipment, spec.is_late_copy = ray.put(shipment), True
        self._refreshed = shipping.Refresh({})
        self._epoch_number: int | None = None
        self._store_bytes = int(_SHARE_OF_OBJECT_STORE * cluster.object_store_bytes() / config.ranks)
        self._batch_bytes = self._unanswered = 0
        self._actors: dict[int, _Actor] = {}
        self._holding: set[_Actor] = set()
        self._required: set[int] = set()
        self._completed: queue.SimpleQueue[int] = queue.SimpleQueue()
        """The ids of the actors with a call that has completed. Ray's own thread adds to it."""
        self._buffers, self._prober = SharedBuffers(), Prober(options, config.sample_timeout_seconds)
        limit_seconds = min(config.stall_seconds, config.sample_timeout_seconds or config.stall_seconds)
        self._quiet_seconds = min(_LONGEST_QUIET_SECONDS, limit_seconds / 8)
        self._events: list[Any] = []
        self._checked_at = time.monotonic()

    def start(self, command: commands.Start) -> None:
        self._require_connection()
        options = {"num_cpus": 1, **self._options, "enable_task_events": False}
        labels = options.pop("label_selector", None)
        bundle = cluster.demand(options) or _SMALLEST_BUNDLE
        group = ray.util.placement_group([bundle], bundle_label_selector=[labels] if labels else None)
        try:
            in_group = PlacementGroupSchedulingStrategy(group, 0)
            handle = _RemoteWorker.options(**options, scheduling_strategy=in_group).remote()
        except BaseException:
            ray.util.remove_placement_group(group)
            raise
        actor = self._actors[command.worker] = _Actor(command.worker, group, handle, command.init_lane is not None)
        if len(self._required) < self._required_starts:
            self._required.add(actor.id)
        self._watch(actor, handle.load.remote(self._shipment), self._on_loaded)
        if self._refreshed.contents:
            self._send(actor.id, self._refreshed)
        if command.init_lane is not None:
            self._send(actor.id, protocol.Init(lane=command.init_lane))

    def submit(self, request: commands.Submit) -> None:
        job: Job = request.job  # type: ignore[assignment]
        if job.epoch.number != self._epoch_number:
            self._start_epoch(job.epoch.number)
        self._batch_bytes = request.buffer_bytes
        fetch = Fetch(replies.fetch_request(request, self._config.by_position), request.buffer_bytes)
        self._send(request.worker, fetch, request.task)

    def cancel(self, worker: int) -> None:
        if actor := self._actors.get(worker):
            actor.held = deque(each for each in actor.held if each[0] is None)
            self._send(worker, protocol.Resume())

    def trim(self, worker: int) -> None:
        self._send(worker, protocol.Trim())

    def stop(self, worker: int, *, kill: bool) -> None:
        if (actor := self._actors.get(worker)) is None:
            return
        # An actor that has not loaded the dataset has nothing to finish, unless it has a `worker_init_fn` to run.
        if kill or actor.is_dead or not (actor.address or (actor.has_init and self._is_placed(actor))):
            self._report_death(actor, Exit.KILLED, "was stopped")
        elif not actor.is_stopping:
            self._require_connection()
            actor.is_stopping = True
            self._drop_held(actor)
            for call in [call for call in actor.calls if call.task is not None][1:]:
                ray.cancel(call.reference)
            self._watch(actor, actor.handle.close.remote(), self._on_closed)

    def probe(self, command: commands.Probe) -> events.Probed:
        """Return the answers that have come since the last probe, and ask again about the workers that are quiet."""
        now, activities, quiet = time.monotonic(), {}, {}
        for actor in filter(None, map(self._actors.get, command.workers)):
            if actor.is_stopping or actor.is_dead:
                continue
            if activity := self._prober.take(actor.id):
                activities[actor.id] = activity
            if actor.address is None and now - actor.since >= self._config.stall_seconds:
                activities[actor.id] = events.Activity(is_runnable=True)  # The core can then warn of a slow start.
            elif actor.address and now - actor.since >= self._quiet_seconds:
                quiet[actor.id] = actor.address
        if quiet:
            self._require_connection()
            self._prober.ask(quiet, command.stacks_of)
        return events.Probed(activities)

    def poll(self, timeout_seconds: float, *, in_loop_thread: bool) -> list[Any]:
        self._send_held()
        self._receive(0 if self._events else timeout_seconds)
        # With concurrent reads, a request waits for the one that the loop is about to draw, and takes it along.
        if not (self._config.reads_ahead and in_loop_thread):
            self._send_held()
        self._events += self._prober.collect()
        if time.monotonic() - self._checked_at > _CHECK_SECONDS:
            self._check_overdue()
        found, self._events = self._events, []
        return found

    def keep_dataset_copy(self, keep: bool) -> None:
        """Do nothing. Late actors need the copy in the object store, which is Ray's memory and not the pool's."""

    def release_buffers(self, keep: int) -> None:
        self._buffers.shed(keep)
        self._buffers.take_closed_names()

    def usage(self, *, is_urgent: bool) -> ExecutorUsage:
        return ExecutorUsage(self._buffers.held_bytes, len(self._buffers), NOTHING)

    def processes(self) -> list[Any]:
        return []

    def close(self, grace_seconds: float) -> None:
        try:
            if grace_seconds and self._is_connected():
                for worker in list(self._actors):
                    self.stop(worker, kill=False)
                deadline = time.monotonic() + grace_seconds
                while (left := len(self._actors)) and (seconds := deadline - time.monotonic()) > 0:
                    self._receive(seconds)
                    if len(self._actors) < left:
                        deadline = time.monotonic() + grace_seconds
        finally:
            for actor in list(self._actors.values()):
                self._remove(actor)
            self._shipment = None
            self._events.clear()
            self._buffers.close()

    def _start_epoch(self, number: int) -> None:
        if self._epoch_number is not None and (refresh := self._shared_tensors.changes()):
            self._refreshed.contents.update(refresh.contents)
            for worker in self._actors:
                self._send(worker, refresh)
        self._epoch_number = number

    def _send(self, worker: int, message: Any, task: int | None = None) -> None:
        if (actor := self._actors.get(worker)) and not (actor.is_stopping or actor.is_dead):
            actor.held.append((task, message))
            self._holding.add(actor)
            self._send_held()

    def _send_held(self) -> None:
        """Send the messages that need wait no longer, those for the oldest task first."""
        while ready := [actor for actor in self._holding if self._may_send(actor)]:
            self._require_connection()
            actor = min(ready, key=lambda each: each.held[0][0] or 0)
            task, message = actor.held.popleft()
            if not actor.held:
                self._holding.remove(actor)
            if task is not None and self._config.reads_ahead:
                later = [each.request.lane_request for number, each in actor.held if number is not None]
                message = message._replace(upcoming=later)
            self._watch(actor, actor.handle.answer.remote(cloudpickle.dumps(message)), self._on_answer, task)

    def _may_send(self, actor: _Actor) -> bool:
        if actor.held[0][0] is None:
            return True
        if actor.unanswered and (self._config.reads_ahead or actor.answered < _FIRST_REQUESTS):
            return False
        # Each answer stays in the object store until it is polled, and a full store spills to disk.
        return not self._unanswered or (self._unanswered + 1) * self._batch_bytes <= self._store_bytes

    def _drop_held(self, actor: _Actor) -> None:
        actor.held.clear()
        self._holding.discard(actor)

    def _watch(
        self, actor: _Actor, reference: Any, on_result: Callable[[_Actor, Any], None], task: int | None = None
    ) -> None:
        """Have Ray fetch a result to this node as soon as it exists, whatever the loop is doing then."""
        future, completed, worker = reference.future(), self._completed, actor.id
        actor.calls.append(_Call(reference, future, on_result, task))
        actor.unanswered += task is not None
        self._unanswered += task is not None
        future.add_done_callback(lambda _: completed.put(worker))

    def _receive(self, timeout_seconds: float) -> None:
        """Handle the calls that have completed, in the order in which each actor was given them."""
        with contextlib.suppress(queue.Empty):
            while True:
                actor = self._actors.get(self._completed.get(timeout_seconds > 0, timeout_seconds))
                timeout_seconds = 0
                while actor and actor.calls and actor.calls[0].future.done():
                    self._complete(actor, actor.calls.popleft())

    def _complete(self, actor: _Actor, call: _Call) -> None:
        if call.task is not None:
            actor.unanswered, actor.answered, self._unanswered = (
                actor.unanswered - 1,
                actor.answered + 1,
                self._unanswered - 1,
            )
        if (error := call.future.exception()) is None:
            call.on_result(actor, call.future.result())
        elif not (actor.is_stopping and isinstance(error, ray.exceptions.TaskCancelledError)):
            self._on_failure(actor, call, error)

    def _on_loaded(self, actor: _Actor, loaded: tuple[Address, protocol.CannotLoad | None]) -> None:
        actor.address, failure = loaded
        if failure is None:
            seconds, actor.since = time.monotonic() - actor.since, time.monotonic()
            self._events.append(events.Ready(worker=actor.id, report=Report(NOTHING, 0, 0), start_seconds=seconds))
        elif failure.out_of_memory:
            self._report_no_start(actor, "it ran out of memory while loading the dataset", None)
        else:
            error = failures.to_error(actor.address.host, failure)
            self._report_no_start(actor, "it cannot load the dataset", error)

    def _on_answer(self, actor: _Actor, answer: Answer) -> None:
        if actor.is_stopping:
            return
        assert actor.address
        actor.since = time.monotonic()
        self._prober.discard(actor.id)
        for message in map(protocol.decode, pickle.loads(answer.pickled_messages)):
            if type(message) is protocol.Reply:
                reply = arrival.copy_out(message, answer, self._buffers)
                shared = [*map(shipping.storage_holding, answer.shared)]
                to_error = functools.partial(failures.to_error, actor.address.host)
                self._events.append(replies.finished(actor.id, reply, self._buffers, shared, to_error))
            else:
                self._events.append(replies.event_for(actor.id, message))

    def _on_closed(self, actor: _Actor, _: None) -> None:
        self._report_death(actor, Exit.CRASHED, "has exited")

    def _on_failure(self, actor: _Actor, call: _Call, error: BaseException) -> None:
        self._require_connection()
        how, what = failures.cause_of_death(error)
        if actor.is_dead:
            self._report_death(actor, Exit.KILLED, "was lost with its node")
        elif actor.address is None and (fatal := failures.setup_error(error)):
            self._report_no_start(actor, "a Ray actor could not start", fatal)
        elif how or actor.is_stopping or actor.address is None:
            self._report_death(actor, how or Exit.CRASHED, what)
        else:
            self._release(actor)
            actor.is_dead, actor.dead_at_task, actor.since = True, call.task, time.monotonic()
            self._watch(actor, self._prober.ask_about_dead(actor.address), self._on_last_status)

    def _on_last_status(self, actor: _Actor, last: Status | None) -> None:
        """Blame the oldest unanswered batch only if the actor was making it. It may have been idle, or further on."""
        if last and last.task == actor.dead_at_task:
            self._report_death(actor, Exit.CRASHED, "has crashed or been killed", last.sample_to_blame)
        else:
            self._report_death(actor, Exit.KILLED, "has crashed or been killed")

    def _check_overdue(self) -> None:
        self._require_connection()
        now = self._checked_at = time.monotonic()
        for actor in list(self._actors.values()):
            if actor.is_dead and now - actor.since > _LAST_STATUS_SECONDS:
                self._report_death(actor, Exit.KILLED, "was lost, and its node does not answer")
            elif not actor.address and now - actor.since > self.placement_seconds and not self._is_placed(actor):
                what = f"the Ray cluster has had no room for a DataLoader worker for {self.placement_seconds:g} s"
                error = cluster.too_few_resources(what, self._options) if actor.id in self._required else None
                self._report_no_start(actor, f"{what}: {cluster.describe_demand(self._options)}", error)

    def _is_placed(self, actor: _Actor) -> bool:
        actor.is_placed = actor.is_placed or ray.util.placement_group_table(actor.group)["state"] != "PENDING"
        return actor.is_placed

    def _report_no_start(self, actor: _Actor, why: str, fatal: Exception | None) -> None:
        self._remove(actor)
        self._events.append(events.CannotStart(worker=actor.id, why=why, error=fatal, is_fatal=fatal is not None))

    def _report_death(self, actor: _Actor, how: Exit, what: str, sample: int | None = None) -> None:
        self._remove(actor)
        self._events.append(events.Died(worker=actor.id, how=how, description=f"{actor.name} {what}", sample=sample))

    def _remove(self, actor: _Actor) -> None:
        self._release(actor)
        del self._actors[actor.id]

    def _release(self, actor: _Actor) -> None:
        """End an actor, give its resources back and forget its calls."""
        self._drop_held(actor)
        self._prober.discard(actor.id)
        actor.calls.clear()
        self._unanswered, actor.unanswered = self._unanswered - actor.unanswered, 0
        if actor.handle and self._is_connected():
            ray.kill(actor.handle)
            ray.util.remove_placement_group(actor.group)
        actor.handle = None

    def _is_connected(self) -> bool:
        return cluster.connection() == self._connection

    def _require_connection(self) -> None:
        """Raise before a call that, after `ray.shutdown()`, would start a new cluster."""
        if not self._is_connected():
            raise RuntimeError(
                "this loader's workers were Ray actors, and they ended with `ray.shutdown()`. Connect again and "
                "start a new epoch, or shut Ray down only after the loop."
            )
