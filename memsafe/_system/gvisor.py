"""gVisor, the sandbox of GKE Sandbox and others. Its /proc calls every page private, even one shared with a parent."""

import os
from dataclasses import replace

from memsafe._base.text import MIB
from memsafe._system.files import read
from memsafe._system.limits import ProcessUsage
from memsafe._system.linux import Linux

_UNSEEN_COPIES_BYTES = 8 * MIB
"""About what a forked interpreter copies by running at all. Copy-on-write changes no figure here."""


class GVisor(Linux):
    """A fork is measured from its size at its start."""

    def __init__(self) -> None:
        super().__init__()
        self._bytes_at_last_fork = self._inherited_bytes = 0
        os.register_at_fork(before=self._note_size, after_in_child=self._inherit)  # type: ignore[attr-defined,unused-ignore]

    def process_usage(self, pid: int) -> ProcessUsage | None:
        usage = super().process_usage(pid)
        if pid == os.getpid():
            inherited_bytes = self._inherited_bytes
        else:  # No flag marks a fork, but it keeps its parent's command line.
            inherited_bytes = self._bytes_at_last_fork * (read(f"/proc/{pid}/cmdline") == read("/proc/self/cmdline"))
        if usage is None or not inherited_bytes:
            return usage
        return replace(usage, private_bytes=max(0, usage.private_bytes - inherited_bytes) + _UNSEEN_COPIES_BYTES)

    def trim_heap(self) -> None:
        super().trim_heap()
        if self._inherited_bytes:  # Giving back the parent's free heap would otherwise hide as much growth.
            self._inherited_bytes = min(self._inherited_bytes, self._anonymous_bytes() or self._inherited_bytes)

    def _anonymous_bytes(self) -> int:
        return self._private_anonymous_bytes(os.getpid()) or 0

    def _note_size(self) -> None:
        self._bytes_at_last_fork = self._anonymous_bytes()

    def _inherit(self) -> None:
        self._inherited_bytes, self._bytes_at_last_fork = self._bytes_at_last_fork, 0
