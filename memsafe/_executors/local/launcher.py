"""Starts worker processes so that even a late one gets the dataset as it was at `iter()`."""

import contextlib
import multiprocessing
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from memsafe._base.text import MIB
from memsafe._core.estimate import NOTHING
from memsafe._core.model import PoolConfig
from memsafe._executors.local import sigterm
from memsafe._executors.local.template import Template
from memsafe._lanes.spec import WorkerSpec
from memsafe._system import ProcessUsage, file_offsets, process_usage
from memsafe._transport.pickled_spec import PickledSpec
from memsafe._transport.progress_page import ProgressPage
from memsafe._worker import main, main_guard

SpecReference = Callable[[], WorkerSpec | None]
"""A weak reference. The dataset or `collate_fn` may hold the loader, which must still be collected with its workers."""

_NEW_TEMPLATE_BYTES = MIB
_TEMPLATE_READING_SECONDS = 5.0
_URGENT_PAUSE_IN_READINGS = 10


def start_method(context: Any) -> str:
    """Return the start method's name without fixing the default, which would break a later `set_start_method`."""
    if context is not None:
        return str(context.get_start_method())
    return multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]


class Launched(NamedTuple):
    """A worker process that has just been started."""

    process: Any
    pickled: PickledSpec | None
    """The pickled spec to send to the worker, or None if it was forked."""
    from_template: bool = False


class Launcher:
    """Starts workers by forking or spawning.

    For late workers it can keep a copy of the dataset: a pickle, or a template, which is an idle fork of the loop's
    process that forks them in turn.
    """

    def __init__(self, spec: SpecReference, context: Any, config: PoolConfig, page: ProgressPage) -> None:
        self._find_spec, self._context, self._config = spec, context or multiprocessing, config
        stall_seconds = min(config.stall_seconds, config.sample_timeout_seconds or config.stall_seconds)
        self._setup = main.Setup(page=page, stall_seconds=stall_seconds)
        self._template: Template | None = None
        self._template_usage, self._template_read_at, self._reading_seconds = NOTHING, 0.0, 0.0
        self._pickled: PickledSpec | None = None
        self._keeps_pickle, self._by_value = True, False
        self.fork_seconds = 0.0

    def can_launch_from_any_thread(self) -> bool:
        """Return whether a live template exists.

        Without one, only the loop's thread may start workers: a fork from another could copy the loop in mid-operation.
        """
        if self._template and not self._template.is_alive():
            self.close()
        return bool(self._template)

    def launch(self, connection: socket.socket, slot: int) -> Launched:
        if multiprocessing.current_process().daemon:
            raise ChildProcessError("this is a daemonic process, and those may not have children")
        if self._template and self.can_launch_from_any_thread():
            process = self._template.process(connection, slot)
            process.start()
            return Launched(process, None, from_template=True)
        if self._config.forks:
            process = self._context.Process(target=main.main, args=(connection, slot, self._forked()), daemon=True)
            started_at = time.perf_counter()
            process.start()
            self.fork_seconds = time.perf_counter() - started_at
            return Launched(sigterm.adopt(process), None)
        main_guard.refuse_while_importing()
        pickled = self._pickled or PickledSpec(self._spec, by_value=self._by_value)
        self._pickled = pickled if self._keeps_pickle else None
        arguments = connection, slot, replace(self._setup, handles=pickled.handles)
        process = self._context.Process(target=main.main, args=arguments, daemon=True)
        with main_guard.with_error_file(process):
            process.start()
        return Launched(sigterm.adopt(process), pickled)

    def send_by_value(self) -> None:
        """Pickle classes and functions by value from now on, because a worker could not import them by name."""
        if self._pickled and not self._pickled.by_value:
            self._pickled = None
        self._by_value = True

    def keep_template(self, keep: bool) -> None:
        if not self._config.forks:
            self._keeps_pickle = keep
            self._pickled = self._pickled if keep else None
        elif not keep:
            self.close()
        elif not (self._template or multiprocessing.current_process().daemon):
            setup = self._forked()
            with contextlib.suppress(OSError, MemoryError):
                self._template = Template(lambda connection, slot: main.main(connection, slot, setup))
                self._template_usage = ProcessUsage(_NEW_TEMPLATE_BYTES, self._config.parent.commit_bytes)
                self._template_read_at = time.monotonic()
        if spec := self._find_spec():
            spec.is_late_copy = True

    def template_usage(self, is_urgent: bool) -> ProcessUsage:
        if self._pickled:
            return ProcessUsage(self._pickled.segment.size_bytes, self._pickled.segment.size_bytes)
        now = time.monotonic()
        # A reading walks the page tables of a copy of the loop's process, which is slow, so even urgent ones are spaced
        # out.
        pause_seconds = _URGENT_PAUSE_IN_READINGS * self._reading_seconds if is_urgent else _TEMPLATE_READING_SECONDS
        if self._template and now - self._template_read_at > pause_seconds:
            self._template_usage = process_usage(self._template.pid) or NOTHING
            self._template_read_at = time.monotonic()
            self._reading_seconds = self._template_read_at - now
        return self._template_usage

    def begin_to_close(self) -> None:
        if self._template:
            self._template.kill()

    def close(self) -> None:
        template, self._template, self._template_usage = self._template, None, NOTHING
        if template:
            template.close()

    @property
    def _spec(self) -> WorkerSpec:
        if (spec := self._find_spec()) is None:
            raise ChildProcessError("the loader is being deleted")
        return spec

    def _forked(self) -> main.Setup:
        # A stream or a single worker may rely on continuing from the last epoch's file offset, as it can in stock.
        shares_offsets = self._spec.iterable or self._spec.lanes < 2
        return replace(self._setup, spec=self._spec, open_files=() if shares_offsets else file_offsets.record())
