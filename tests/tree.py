"""What a loader's workers and buffers hold at one moment, read from /proc without memsafe's own code.

An exact reading of one worker takes so long that others finish a batch meanwhile, and a sum of such readings counts
memory that was never held at once. So only what a worker still shares with its parent, which can only shrink, is read
slowly. The rest comes from counters, for all of the tree within milliseconds.
"""

import contextlib
import mmap
import multiprocessing
import os
import re
import time
from pathlib import Path

_MAPPING = re.compile(rb"Private_Clean: +(\d+).*?Private_Dirty: +(\d+).*?Anonymous: +(\d+)", re.DOTALL)
_MOMENT_SECONDS = 0.01
_MOMENTS_PER_SLOW_READING = 20


class Tree:
    """This process's buffers, and the children that it starts from now on."""

    def __init__(self):
        self._parent = os.getpid()
        self._bystanders = self._children()

    def held_bytes(self, moments=1):
        """The most seen of the workers' anonymous memory that is theirs alone, plus every buffer once."""
        inherited_bytes = {}
        for pid in self._children() - self._bystanders - {os.getpid()}:
            with contextlib.suppress(OSError):
                inherited_bytes[pid] = self._inherited_bytes(pid)
        return max(self._moment_bytes(inherited_bytes) for _ in range(moments))

    def _children(self):
        """And theirs: a late worker is a child of the template."""
        found = [self._parent]
        for pid in found:
            with contextlib.suppress(OSError):  # The process may end at any point, and so may a thread of it.
                for thread in os.listdir(f"/proc/{pid}/task"):
                    with contextlib.suppress(OSError):
                        found += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split())
        return set(found[1:])

    def _inherited_bytes(self, pid):
        mappings = _MAPPING.findall(Path(f"/proc/{pid}/smaps").read_bytes())
        return 1024 * sum(max(0, int(anonymous) - int(clean) - int(dirty)) for clean, dirty, anonymous in mappings)

    def _moment_bytes(self, inherited_bytes):
        """The lesser of two readings of a part is no more than it held between them, whether it rose or fell."""
        while True:
            buffers = self._buffer_links()
            started_at = time.perf_counter()
            first, second = (self._parts_bytes(inherited_bytes, buffers) for _ in range(2))
            if time.perf_counter() - started_at < _MOMENT_SECONDS:
                return sum(min(size_bytes, second.get(part, 0)) for part, size_bytes in first.items())

    def _buffer_links(self):
        links = {}
        for link in Path(f"/proc/{self._parent}/fd").iterdir():
            with contextlib.suppress(OSError):
                if "memfd:memsafe" in (name := os.readlink(link)):
                    links[name] = link
        return links.values()

    def _parts_bytes(self, inherited_bytes, buffers):
        parts = {}
        for pid, shared_bytes in inherited_bytes.items():
            with contextlib.suppress(OSError):
                _, resident_pages, file_pages, *_ = map(int, Path(f"/proc/{pid}/statm").read_bytes().split())
                parts["worker", pid] = max(0, (resident_pages - file_pages) * mmap.PAGESIZE - shared_bytes)
        for link in buffers:
            with contextlib.suppress(OSError):
                status = link.stat()
                parts["buffer", status.st_ino] = status.st_blocks * 512
        return parts


@contextlib.contextmanager
def watched_tree():
    """Yields a value that another process keeps at the tree's peak."""
    tree, context = Tree(), multiprocessing.get_context("fork")
    peak, done = context.RawValue("q"), context.Event()

    def watch():
        while not done.is_set():
            peak.value = max(peak.value, tree.held_bytes(_MOMENTS_PER_SLOW_READING))

    watcher = context.Process(target=watch)
    watcher.start()
    try:
        yield peak
    finally:
        done.set()
        watcher.join()
    assert watcher.exitcode == 0
