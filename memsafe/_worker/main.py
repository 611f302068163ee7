"""A worker process's main loop. It answers requests for batches until its socket closes or its parent dies."""

import contextlib
import gc
import itertools
import os
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from memsafe._base.out_of_memory import is_out_of_memory
from memsafe._inspection import connections
from memsafe._lanes import collation
from memsafe._lanes.jobs import LaneRequest
from memsafe._lanes.progress import Progress
from memsafe._lanes.spec import WorkerSpec
from memsafe._system import file_offsets, forks, processes
from memsafe._system.channel import Channel, HasDescriptor
from memsafe._system.segments import Segment
from memsafe._torch import torch_private
from memsafe._transport import pickled_spec, protocol, shared_storages
from memsafe._transport.errors import wrap_error
from memsafe._transport.packing import Packer
from memsafe._transport.progress_page import ProgressPage
from memsafe._transport.protocol import FetchRequest
from memsafe._worker import main_guard
from memsafe._worker.batches import BatchMaker
from memsafe._worker.self_monitor import SelfMonitor
from memsafe._worker.watchdog import Watchdog


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A worker's arguments.

    A worker that is not forked gets no `spec`, but is sent a pickle that refers to `handles`.
    """

    page: ProgressPage
    stall_seconds: float
    spec: WorkerSpec | None = None
    handles: Sequence[Any] = ()
    open_files: Sequence[file_offsets.OpenFile] = ()


def main(connection: socket.socket, slot: int, setup: Setup) -> None:
    # Otherwise the garbage collector would write to every object inherited from the parent, and so copy its page.
    gc.freeze()
    progress = setup.page.progress(slot)
    try:
        _set_up_process(setup, progress)
        if spec := setup.spec:
            # A stream's first worker may be the only one that reads its socket.
            is_alone = spec.lanes < 2 or (spec.iterable and slot == 0)
            connections.unshare({"dataset": spec.dataset, "collate_fn": spec.collate_fn}, keeps_bare_sockets=is_alone)
            del spec
        with contextlib.closing(Channel(connection, blocking=True)) as channel:
            _Server(channel, progress, setup).serve()
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        progress.record_out_of_memory()  # There may not be enough memory even to send a message.
        os._exit(1)


def _set_up_process(setup: Setup, progress: Progress) -> None:
    main_guard.take_usual_name()
    file_offsets.unshare(list(setup.open_files))
    torch_private.set_worker_signal_handlers()
    # These signals reach the whole process group, and the parent decides how to respond.
    signal.signal(signal.SIGINT, lambda *_: None)
    signal.signal(signal.SIGTERM, lambda *_: progress.record_sigterm())
    processes.volunteer_for_oom_kill()
    set_up_for_batches()


def set_up_for_batches() -> None:
    """Set up the allocator and torch, as any process needs that does nothing but make batches."""
    processes.keep_freed_heap()
    torch.set_num_threads(1)
    if torch_private.collate_fn_map.get(torch.Tensor) is torch_private.stock_collate_tensors:
        # This covers collate functions that call `default_collate`, which would allocate in /dev/shm.
        torch_private.collate_fn_map[torch.Tensor] = collation.stack_privately
    torch_private.keep_new_storages_private()


class _Server:
    """Receives the pool's messages and answers them in order."""

    def __init__(self, channel: Channel, progress: Progress, setup: Setup) -> None:
        self._channel, self._progress, self._setup = channel, progress, setup
        self._sending = threading.Lock()
        self._unhandled: deque[Any] = deque()
        self._requests: deque[FetchRequest] = deque()
        self._is_paused = False
        self._packer, self._monitor = Packer(), SelfMonitor()
        self._watchdog = Watchdog(
            setup.stall_seconds,
            progress,
            lambda stack: self._send(protocol.Stack(text=stack)),
            is_forked=bool(setup.spec),
        )
        forks.abandon_in_children(self)

    def abandon(self) -> None:
        self._channel.close()

    def serve(self) -> None:
        if self._setup.spec:
            self._adopt(self._setup.spec, None)
        try:
            while True:
                if self._unhandled:
                    self._handle(self._unhandled.popleft())
                elif not self._requests or (self._maker.runner.concurrent and self._channel.has_data()):
                    self._receive()
                else:
                    self._answer()
        finally:
            if maker := vars(self).get("_maker"):
                maker.close()
                torch_private.swap_worker_info(None)
                self._watchdog.stuck_thread = lambda: None

    def _receive(self) -> None:
        self._unhandled.extend(map(protocol.decode, self._channel.receive()))

    def _upcoming(self) -> list[LaneRequest]:
        """Return the requests that are waiting. New messages are read, but not handled until this batch is done."""
        if self._channel.has_data():
            with contextlib.suppress(EOFError):  # This is not the sample's error, and `serve` will get it again.
                self._receive()
        arrived = itertools.takewhile(lambda each: isinstance(each, FetchRequest), self._unhandled)
        return [LaneRequest._make(each.lane_request) for each in (*self._requests, *arrived)]

    def _handle(self, message: Any) -> None:
        match message:
            case FetchRequest():
                if message.new_buffer:
                    # On Windows, a cancelled request's buffer may be gone.
                    with contextlib.suppress(FileNotFoundError):
                        buffer = self._packer.buffers[message.new_buffer[0]] = self._channel.attach(message.new_buffer)
                        buffer.stop_sharing()
                if not self._is_paused:
                    self._requests.append(message)
            case protocol.Init():
                self._watchdog.busy_since = time.monotonic()
                self._maker.start_lane(message.lane)
                self._watchdog.busy_since = None
            case protocol.Resume():
                self._is_paused = False
            case protocol.Load():
                self._load(self._channel.attach(message.segment))
            case protocol.Forget():
                self._packer.forget(message.buffer_names)
                processes.forget_peak()
            case protocol.Trim():
                self._send(protocol.Measured(report=self._maker.report()))

    def _answer(self) -> None:
        self._watchdog.busy_since = time.monotonic()
        reply = self._maker.make(self._requests.popleft(), self._upcoming)
        self._watchdog.busy_since = None
        if reply.paused:
            self._is_paused = True
            self._requests.clear()
        for handles in shared_storages.handles(self._packer.shared):
            self._send(protocol.SharedStorages(handles), handles)
        self._packer.shared.clear()
        self._send(reply, self._packer.created)
        for buffer in self._packer.created:
            buffer.stop_sharing()

    def _send(self, message: tuple[Any, ...], segments: Sequence[HasDescriptor] = ()) -> None:
        with self._sending:
            self._channel.send(protocol.encode(message), segments)

    def _load(self, segment: Segment) -> None:
        try:
            spec = pickled_spec.load(segment, list(self._setup.handles))
        except Exception as error:
            wrapped = wrap_error("while a DataLoader worker loaded the dataset")
            self._send(protocol.CannotLoad(error=wrapped, out_of_memory=is_out_of_memory(error)))
            raise EOFError from None
        segment.close()
        self._adopt(spec, self._monitor.report())

    def _adopt(self, spec: WorkerSpec, report: Any) -> None:
        self._maker = BatchMaker(spec, self._packer, self._monitor, self._progress, self._send)
        if concurrent := self._maker.runner.concurrent:
            self._watchdog.stuck_thread = concurrent.stuck_thread
        self._modes = spec.modes.applied()  # These stay applied for the rest of the process's life.
        try:
            self._send(protocol.Ready(report=report, stack_path=self._watchdog.stack_path))
        except ConnectionError:  # The epoch is already over, but `worker_init_fn` must still run.
            self._is_paused = True
