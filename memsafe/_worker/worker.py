"""The worker process: takes orders, makes batches, and ends when its socket closes or its parent dies."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from typing import Any

import torch

from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._base.text import KIB
from memsafe._parity import audits, collation, torch_private
from memsafe._parity.lane_runner import LaneRunner
from memsafe._parity.leaves import data_bytes
from memsafe._parity.spec import WorkerSpec
from memsafe._runtime.failures import wrap_error
from memsafe._system import forks, processes
from memsafe._system.channel import Channel, ref
from memsafe._system.segments import DESCRIPTORS_PER_SEGMENT, Segment
from memsafe._transport import messages
from memsafe._transport.messages import Order
from memsafe._transport.packing import Packed, Packer
from memsafe._worker import main_guard
from memsafe._worker.self_monitor import SelfMonitor

_TASTED_SAMPLES = 2
_WATCH_SECONDS = 0.5
_WATCHER_STACK_BYTES = 512 * KIB


def main(connection: socket.socket, spec: WorkerSpec | None, stall_seconds: float, parcel: object) -> None:
    """A worker that was not forked is sent its spec. `parcel` has done its work by being pickled."""
    # The collector would otherwise write to, and so copy, every object inherited from the parent.
    gc.freeze()
    main_guard.take_usual_name()
    # Ctrl-C reaches the whole process group, and it is the parent that decides what follows.
    signal.signal(signal.SIGINT, lambda *_: None)
    torch_private.set_worker_signal_handlers()
    processes.volunteer_for_oom_kill()
    processes.keep_freed_heap()
    torch.set_num_threads(1)
    if torch_private.collate_fn_map.get(torch.Tensor) is torch_private.stock_collate_tensors:
        # For collate functions that call the default one, which would allocate in /dev/shm.
        torch_private.collate_fn_map[torch.Tensor] = collation.stack_privately
    torch_private.keep_new_storages_private()
    with (
        contextlib.suppress(EOFError, ConnectionError),
        contextlib.closing(Channel(connection, blocking=True)) as channel,
    ):
        worker = _Worker(channel, stall_seconds)
        try:
            worker.serve(spec)
        finally:
            vars(worker).pop("_runner", None)  # So that an unfinished `__iter__` runs its `finally` blocks.


class _Worker:
    def __init__(self, channel: Channel, stall_seconds: float) -> None:
        self._channel, self._stall_seconds = channel, stall_seconds
        self._sending = threading.Lock()
        self._busy_since: float | None = None
        self._halts = 0
        self._packer, self._meter = Packer(), SelfMonitor()
        self._init_error: Any = None
        forks.abandon_in_children(self)

    def abandon(self) -> None:
        self._channel.close()

    def serve(self, spec: WorkerSpec | None) -> None:
        self._start_watching()
        if spec:
            self._adopt(spec, None)
        while True:
            for message in map(messages.decode, self._channel.receive()):
                match message:
                    case Order():
                        self._fill(message)
                    case messages.Load():
                        self._load(self._channel.attach(message.segment))
                    case messages.Forget():
                        self._packer.forget(message.slab_names)
                        processes.forget_peak()
                    case messages.Measure():
                        self._send(messages.Measured(self._meter.report()))

    def _send(self, message: tuple[Any, ...], segments: list[Segment] | tuple[()] = ()) -> None:
        with self._sending:
            self._channel.send(messages.encode(message), segments)

    def _load(self, segment: Segment) -> None:
        try:
            spec = pickle.loads(segment.memory)
        except Exception as error:
            self._send(
                messages.CannotLoad(wrap_error("while a DataLoader worker loaded the dataset"), is_out_of_memory(error))
            )
            raise EOFError from None
        segment.close()
        self._adopt(spec, self._meter.report())

    def _adopt(self, spec: WorkerSpec, report: Any) -> None:
        self._runner = LaneRunner(spec, collation.Stacker(self._packer.empty), self._replayed)
        self._modes = spec.modes.applied()  # For the rest of this process's life.
        self._send(messages.Ready(report))

    def _fill(self, order: Order) -> None:
        packer, meter = self._packer, self._meter
        if order.new_slab:
            with contextlib.suppress(FileNotFoundError):  # On Windows, the slab of a void order may have gone.
                slab = packer.slabs[order.new_slab[0]] = self._channel.attach(order.new_slab)
                slab.stop_sharing()
        if order.halts != self._halts:
            return
        self._busy_since = time.monotonic()
        meter.start(order.ceiling_bytes)
        packed = error = evidence = None
        ran_dry = out_of_memory = False
        try:
            packed, evidence = self._make(order)
        except Exception as raised:
            ran_dry = isinstance(raised, StopIteration) and self._runner.spec.iterable
            if not ran_dry:
                error = wrap_error(f"in DataLoader worker process {order.lane}")
                out_of_memory = is_out_of_memory(raised)
            packer.forget([slab.name for slab in packer.created])
            packer.begin(None)
        timing = meter.lap()
        meter.batches += 1
        report, halted = self._check(order, packed)
        self._busy_since = None
        reply = messages.Reply(
            packed and tuple(packed),
            error,
            ran_dry,
            out_of_memory,
            [ref(slab) for slab in packer.created],
            None if order.batch_seed else self._runner.changes(),
            timing,
            report,
            halted,
            evidence,
        )
        self._send(reply, packer.created)
        for slab in packer.created:
            slab.stop_sharing()

    def _make(self, order: Order) -> tuple[Packed, Any]:
        runner, packer = self._runner, self._packer
        packer.begin(order.slab_name)
        self._slab_name = order.slab_name
        if order.state and not self._meter.batches:
            torch.manual_seed(runner.spec.base_seed + order.lane)  # Accelerators' generators too, as in stock.
        if self._init_error:
            raise self._init_error
        try:
            if order.batch_seed:
                runner.prepare_by_position(order.lane, *order.batch_seed)
            else:
                runner.prepare(order.lane, order.state, order.epoch, order.datapipe_seed)
        except Exception as error:
            self._init_error = error
            raise
        audit = audits.BatchAudit(runner.spec.dataset, runner.spec.collate_fn) if order.audit else None
        taste = _Taster(self, order.indices) if order.ceiling_bytes == 0 and runner.spec.batched else None
        open_files = processes.open_file_count() if order.batch_seed and not self._meter.batches else None
        packed = packer.pack(runner.fetch(order.indices, taste))
        own_files = DESCRIPTORS_PER_SEGMENT * len(packer.created)
        if open_files and (processes.open_file_count() or 0) > open_files + own_files:
            self._send(messages.OpenedFiles())
        return packed, audit and audit.evidence(order.indices, packer.digest(packed))

    def _replayed(self) -> None:
        packer = self._packer
        packer.forget([slab.name for slab in packer.created])
        packer.begin(self._slab_name)
        self._busy_since = time.monotonic()

    def _check(self, order: Order, packed: Packed | None) -> tuple[Any, bool]:
        """A report if one is due, and whether the next batch could break the plan."""
        meter = self._meter
        outsized = packed is not None and packed.size_bytes > order.batch_bytes
        if not outsized and not meter.is_due(order.ceiling_bytes):
            return None, False
        before, report = meter.last, meter.report()
        rise_bytes = max(0, report.usage.private_bytes - before.usage.private_bytes)
        gain_bytes = rise_bytes // (report.batches - before.batches)
        halted = outsized or report.usage.private_bytes + report.working_bytes + gain_bytes > order.ceiling_bytes
        self._halts += halted
        return report, halted

    def _start_watching(self) -> None:
        usual_bytes = threading.stack_size(_WATCHER_STACK_BYTES)  # A default stack would commit 8 MiB.
        with contextlib.suppress(RuntimeError):  # With no room for a thread, the closing socket must do.
            threading.Thread(target=self._watch, args=(threading.get_ident(),), daemon=True).start()
        threading.stack_size(usual_bytes)

    def _watch(self, main_thread: int) -> None:
        parent, first_parent_pid = multiprocessing.parent_process(), os.getppid()
        shown = None
        while parent and parent.is_alive() and os.getppid() == first_parent_pid:
            parent.join(min(_WATCH_SECONDS, self._stall_seconds / 2))
            since = self._busy_since
            if since and since != shown and (seconds := time.monotonic() - since) > self._stall_seconds:
                shown = since
                frames = traceback.extract_stack(sys._current_frames()[main_thread])
                ours = max(number for number, frame in enumerate(frames) if frame.filename == __file__)
                with contextlib.suppress(OSError):
                    self._send(messages.Stalled(seconds, "".join(traceback.format_list(frames[ours + 1 :]))))
        os._exit(1)


class _Taster:
    """Tells the pool what the first samples cost, so that other workers need not wait for the whole first batch."""

    def __init__(self, worker: _Worker, indices: Any) -> None:
        self._worker = worker
        self._length = len(indices) if hasattr(indices, "__len__") else 0
        self._growths_bytes: list[int] = []

    def __call__(self, sample: Any) -> None:
        if len(self._growths_bytes) >= _TASTED_SAMPLES or self._length <= _TASTED_SAMPLES:
            return
        meter = self._worker._meter
        timing = meter.lap() or (0.0, 0.0)
        self._growths_bytes.append(meter.possible_growth_bytes)
        if len(self._growths_bytes) == _TASTED_SAMPLES:
            first_bytes, both_bytes = self._growths_bytes
            batch_bytes = self._length * data_bytes(sample)
            working_bytes = first_bytes + max(batch_bytes, self._length * (both_bytes - first_bytes))
            self._worker._send(messages.Foretaste(working_bytes, batch_bytes, *timing))
