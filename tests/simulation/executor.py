"""The fake executors. `tests/executors/test_contract.py` holds them and the real one to the same contract."""

from memsafe._base.text import MIB
from memsafe._core import events
from memsafe._core.estimate import NOTHING
from memsafe._core.events import Exit
from memsafe._executors.base import ExecutorUsage
from memsafe._system.limits import ProcessUsage
from tests.simulation.workers import Process, RemoteProcess, SharedBuffer

TEMPLATE_BYTES = MIB


class FakeExecutor:
    """Implements `Executor` with fake processes on the fake machine, as `LocalExecutor` does with real ones."""

    worker_class = Process

    def __init__(self, machine, dataset):
        self.machine, self.dataset, self.loader = machine, dataset, dataset.loader
        self.workers, self.has_template, self._keeps_template = {}, False, False
        self.buffers, self.idle_buffers = [], []
        """The buffers that no opened batch uses, and the idle ones among them."""
        self.leased_buffers = []
        self.results = set()
        """The results that `poll` has returned, and that have been neither opened nor discarded."""
        self.initialized_lanes = set()
        self.on_allocation = machine.enforce_limit
        self._events = []
        machine.executors.append(self)

    def start(self, command):
        worker = self.workers[command.worker] = self.worker_class(self, command)
        if self.has_template:
            self._launch(worker)

    def submit(self, request):
        if worker := self.workers.get(request.worker):
            assert not worker.is_leaving, "a request went to a worker that was told to go"
            if request.buffer_bytes:
                worker.lent[request.task] = self._lend(request.buffer_bytes)
            worker.send(request)

    def cancel(self, worker):
        if found := self.workers.get(worker):
            self._take_back_buffers(found)
            found.send("resume")

    def trim(self, worker):
        if found := self.workers.get(worker):
            found.send("trim")

    def stop(self, worker, *, kill):
        if found := self.workers.get(worker):
            found.hang_up(kill)

    def probe(self, command):
        found = filter(None, map(self.workers.get, command.workers))
        return events.Probed({w.id: w.activity(command) for w in found if w.is_launched and not w.is_leaving})

    def poll(self, timeout_seconds, *, in_loop_thread):
        if in_loop_thread:
            for worker in [each for each in self.workers.values() if not (each.is_launched or each.is_leaving)]:
                self._launch(worker)
        if timeout_seconds:
            self.machine.sleep(timeout_seconds, until=lambda: self._events or self._with_news())
        ready = self._with_news()
        self.machine.rng.shuffle(ready)
        for worker in ready:
            said, worker.outbox = [] if worker.is_leaving else worker.outbox, []
            for event in said:
                if type(event) is events.Finished:
                    self._receive(worker, event)
            self._events += said
            if worker.exit:
                self._take_back_buffers(self.workers.pop(worker.id))
                died = events.Died(worker=worker.id, how=worker.exit, description="it died", sample=worker.sample)
                self._events.append(died)
                self.keep_dataset_copy(self._keeps_template)
        found, self._events = self._events, []
        return found

    def keep_dataset_copy(self, keep):
        self._keeps_template = keep
        self.has_template = (keep and self.loader.forks) or bool(self._template_workers)

    def release_buffers(self, keep):
        while self.idle_buffers and len(self.buffers) > keep:
            self.buffers.remove(self.idle_buffers.pop(0))

    def usage(self, *, is_urgent):
        template = ProcessUsage(TEMPLATE_BYTES, 300 * MIB) if self.has_template else NOTHING
        buffers = len(self.buffers) + len(self.leased_buffers)
        return ExecutorUsage(self._buffer_bytes, buffers, template, self._template_workers)

    def processes(self):
        return [worker for worker in self.workers.values() if worker.is_launched and not worker.is_leaving]

    def close(self, grace_seconds):
        def count_living():
            return sum(worker.is_alive for worker in self.workers.values())

        for worker in self.workers.values():
            worker.hang_up(kill=False)
        living = float("inf")
        while 0 < count_living() < living:
            living = count_living()
            self.machine.sleep(grace_seconds, until=lambda before=living: count_living() < before)
        for worker in self.workers.values():
            worker.die(Exit.KILLED)
        self.workers, self.buffers, self.idle_buffers, self.has_template = {}, [], [], False
        self.machine.executors.remove(self)

    # The rest is for the fake machine, the fake workers and the checks. The driver is not shown it.

    @property
    def held_bytes(self):
        workers_bytes = sum([worker.private_bytes for worker in self.workers.values()])
        return workers_bytes + self._buffer_bytes + self.has_template * TEMPLATE_BYTES

    @property
    def descriptors(self):
        return 3 + 3 * len(self.workers) + 2 * (len(self.buffers) + len(self.leased_buffers))

    @property
    def _buffer_bytes(self):
        return sum([buffer.touched_bytes for buffer in self.buffers])

    @property
    def _template_workers(self):
        return [worker.id for worker in self.workers.values() if worker.is_from_template]

    def _with_news(self):
        return [each for each in self.workers.values() if each.exit or (each.outbox and not each.is_leaving)]

    def _launch(self, worker):
        forks_caller = self.loader.forks and not self.has_template
        assert not (forks_caller and self.machine.is_in_background), "the background thread forked the loop's process"
        trouble = self.dataset.next_start()
        if trouble == "refused" or self.machine.free_descriptors < 0:
            self._take_back_buffers(self.workers.pop(worker.id))
            self._events.append(events.CannotStart(worker=worker.id, why="refused", error=OSError("refused")))
        else:
            worker.is_from_template = self.has_template
            worker.launch(trouble)

    def _lend(self, needed_bytes):
        for buffer in [buffer for buffer in self.idle_buffers if buffer.size_bytes < needed_bytes]:
            self.idle_buffers.remove(buffer)
            self.buffers.remove(buffer)
        if self.idle_buffers:
            return self.idle_buffers.pop()
        self.buffers.append(SharedBuffer(needed_bytes))
        return self.buffers[-1]

    def _receive(self, worker, event):
        lent, used = worker.lent.pop(event.task, None), event.result and event.result.buffer
        if event.result:
            self.results.add(event.result)
        if used and used is not lent:
            worker.made_buffer_bytes = max(0, worker.made_buffer_bytes - used.size_bytes)
            self.buffers.append(used)
        if lent and lent is not used:
            self.idle_buffers.append(lent)

    def _take_back_buffers(self, worker):
        self.idle_buffers += worker.lent.values()
        worker.lent.clear()


class RemoteExecutor(FakeExecutor):
    """Runs its workers on other machines, as a Ray executor would. It forks nothing and has no buffers."""

    worker_class = RemoteProcess

    def start(self, command):
        super().start(command)
        self._launch(self.workers[command.worker])

    def processes(self):
        return []
